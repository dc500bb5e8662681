"""The transformers Trainer."""

from collections.abc import Iterator, Mapping
from functools import partial
from itertools import islice
from typing import Any

import torch
from torch.utils.data import IterableDataset

from stoker.integrations.accelerate import PreparedLoader, gather_for_metrics
from stoker.loader import Loader


class TrainerMixin:
    """Makes a Trainer load with stoker: `class MyTrainer(TrainerMixin, Trainer)`.

    It takes the batch sizes, the seed and the `dataloader_` settings from the TrainingArguments.
    Batches of (images, labels) reach the model as `pixel_values` and `labels`.
    """

    args: Any
    accelerator: Any
    data_collator: Any
    train_dataset: Any
    eval_dataset: Any
    _train_batch_size: int
    gather_function: Any

    def make_loader(self, dataset: Any, training: bool, **options: Any) -> Loader:
        """Override this to pass further `options` to the Loader."""
        args, indexed = self.args, not isinstance(dataset, IterableDataset)
        # The default collator takes only mappings, and Loader's own stacks those as well.
        is_default = getattr(self.data_collator, "__name__", "") == "default_data_collator"
        usual = {
            "batch_size": self._train_batch_size if training else args.eval_batch_size,
            "shuffle": training and indexed,
            "drop_last": args.dataloader_drop_last,
            "seed": args.seed if args.data_seed is None else args.data_seed,
            "distributed": indexed or None,
            "num_workers": args.dataloader_num_workers or None,
            "collate_fn": None if is_default else self.data_collator,
            "pin_memory": args.dataloader_pin_memory and args.device.type == "cuda",
            "prefetch_factor": args.dataloader_prefetch_factor,
            "persistent_workers": args.dataloader_persistent_workers,
        }
        return Loader(dataset, **usual | options)

    def get_train_dataloader(self) -> Any:
        return _ForTrainer(self.accelerator, self.make_loader(self.train_dataset, True), move=False)

    def get_resumed_dataloader(self, dataloader: Any, num_batches: int) -> Any:
        dataloader.skips = num_batches
        return dataloader

    def get_eval_dataloader(self, eval_dataset: Any = None) -> Any:
        own = self.eval_dataset
        chosen = own[eval_dataset] if isinstance(eval_dataset, str) else eval_dataset
        return self.get_test_dataloader(own if chosen is None else chosen)

    def get_test_dataloader(self, test_dataset: Any) -> Any:
        return _ForTrainer(self.accelerator, self.make_loader(test_dataset, False), move=False)

    def evaluation_loop(self, dataloader: Any, *arguments: Any, **options: Any) -> Any:
        self.gather_function = partial(_gather, self.accelerator, dataloader)
        return super().evaluation_loop(dataloader, *arguments, **options)  # type: ignore[misc]


class _ForTrainer(PreparedLoader):
    skips = 0  # steps that the next loop passes over
    rows = 0  # of the batch just delivered

    def __iter__(self) -> Iterator[Any]:
        from accelerate.utils import find_batch_size

        skips, self.skips = self.skips, 0
        if skips and not isinstance(self.dataset, IterableDataset):
            self.loader.set_epoch(self.epoch, step=skips)
            skips = 0
        for batch in islice(super().__iter__(), skips, None):
            inputs = _named(batch)
            self.rows = find_batch_size(inputs)
            yield inputs


def _named(batch: Any) -> Any:
    if not isinstance(batch, Mapping):
        images, labels = batch
        return {"pixel_values": images, "labels": labels}
    # As the default collator does.
    return {
        "labels" if key in ("label", "label_ids") else key: value for key, value in batch.items()
    }


def _gather(accelerator: Any, loader: _ForTrainer, values: Any) -> Any:
    # The Trainer repeats a batch's mean loss for a full batch, however short this one is.
    if isinstance(values, torch.Tensor) and values.ndim == 1 and len(values) == loader.batch_size:
        values = values[: loader.rows]
    return gather_for_metrics(accelerator, loader, values)

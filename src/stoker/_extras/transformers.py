"""Support for the Trainer of transformers."""

from collections.abc import Iterator, Mapping
from functools import partial
from typing import TYPE_CHECKING, Any

import torch
from torch.utils.data import IterableDataset, default_collate

from stoker._base.names import step_name
from stoker._extras.accelerate import PreparedLoader, gather_for_metrics
from stoker._loader.loader import Loader
from stoker._sources.tables.frames import is_frame
from stoker._sources.tables.hugging_face import RowKeys, is_dataset

if TYPE_CHECKING:
    _Trainer = Any
else:
    _Trainer = object

_IMAGES = "pixel_values"
_DEFAULT_COLLATORS = ("default_data_collator", "torch_default_data_collator", "DefaultDataCollator")


class TrainerMixin(_Trainer):  # type: ignore[misc]
    """Makes a Trainer load with stoker: `class MyTrainer(TrainerMixin, Trainer)`.

    It takes the batch sizes, the seed and the `dataloader_` settings from the TrainingArguments.
    Samples of (image, label) reach the model as `pixel_values` and `labels`. So does the image of a
    Hugging Face dataset, if `make_loader` passes a `transform`. An IterableDataset is left to the
    Trainer, which knows how to share one out.
    """

    def make_loader(self, dataset: Any, training: bool, **options: Any) -> Loader:
        """Override this to pass further `options` to the Loader."""
        args = self.args
        dataset, collate_fn = self._with_collator(dataset, options.get("transform") is not None)
        usual = {
            "batch_size": self._train_batch_size if training else args.eval_batch_size,
            "shuffle": training,
            "drop_last": args.dataloader_drop_last,
            "seed": args.seed if args.data_seed is None else args.data_seed,
            "distributed": True,
            "num_workers": args.dataloader_num_workers or None,
            "collate_fn": collate_fn,
            "pin_memory": args.dataloader_pin_memory and args.device.type == "cuda",
            "prefetch_factor": args.dataloader_prefetch_factor,
            "persistent_workers": args.dataloader_persistent_workers,
        }
        return Loader(dataset, **usual | options)

    def get_train_dataloader(self) -> Any:
        if _is_left_to_trainer(self.train_dataset):
            return super().get_train_dataloader()
        return _ForTrainer(self.accelerator, self.make_loader(self.train_dataset, True))

    def get_resumed_dataloader(self, dataloader: Any, num_batches: int) -> Any:
        if not isinstance(dataloader, _ForTrainer):
            return super().get_resumed_dataloader(dataloader, num_batches)
        dataloader.first_step = num_batches
        return dataloader

    def get_eval_dataloader(self, eval_dataset: Any = None) -> Any:
        chosen = self.eval_dataset[eval_dataset] if isinstance(eval_dataset, str) else eval_dataset
        chosen = self.eval_dataset if chosen is None else chosen
        if _is_left_to_trainer(chosen):
            return super().get_eval_dataloader(eval_dataset)
        return self.get_test_dataloader(chosen)

    def get_test_dataloader(self, test_dataset: Any) -> Any:
        if _is_left_to_trainer(test_dataset):
            return super().get_test_dataloader(test_dataset)
        return _ForTrainer(self.accelerator, self.make_loader(test_dataset, False))

    def evaluation_loop(self, dataloader: Any, *arguments: Any, **options: Any) -> Any:
        if isinstance(dataloader, _ForTrainer):
            self.gather_function = partial(_gather, self.accelerator, dataloader)
        return super().evaluation_loop(dataloader, *arguments, **options)

    def _with_collator(self, dataset: Any, has_transform: bool) -> tuple[Any, Any]:
        """As in the Trainer, columns that the model does not take are removed."""
        is_default = step_name(self.data_collator) in _DEFAULT_COLLATORS
        if is_dataset(dataset):
            if not (has_transform and (keys := RowKeys.of(dataset))):
                return self._remove_unused_columns(dataset), self.data_collator
            self._set_signature_columns_if_needed()
            if keys.image not in self._signature_columns and _IMAGES not in dataset.column_names:
                dataset = dataset.rename_column(keys.image, _IMAGES)
            # Without a collate_fn, the core writes the images straight into the batch.
            is_native = is_default and dataset.format["type"] is None
            return self._remove_unused_columns(dataset), None if is_native else self.data_collator
        has_samples = hasattr(dataset, "__getitem__") and not is_frame(dataset)
        if has_samples and len(dataset) and isinstance(dataset[0], Mapping):
            return dataset, self._get_collator_with_removed_columns(self.data_collator)
        return dataset, None if is_default else self.data_collator  # It takes only mappings.


class _ForTrainer(PreparedLoader):
    first_step = 0  # of the next epoch
    rows = 0  # of the batch just delivered

    def __init__(self, accelerator: Any, loader: Loader) -> None:
        super().__init__(accelerator, loader, move=False)

    def __iter__(self) -> Iterator[Any]:
        from accelerate.utils import find_batch_size

        step, self.first_step = self.first_step, 0
        if step:
            self.loader.set_epoch(self.epoch, step=step)
        loader = self.loader
        has_rows = is_dataset(loader.dataset) and loader.transform is not None
        has_no_collator = has_rows and loader.collate_fn is default_collate
        for batch in super().__iter__():
            if not isinstance(batch, Mapping):
                inputs: Any = dict(zip((_IMAGES, "labels"), batch, strict=True))
            else:
                inputs = _as_the_default_collator_gives(batch) if has_no_collator else batch
            self.rows = find_batch_size(inputs)
            yield inputs


def _as_the_default_collator_gives(batch: Mapping[str, Any]) -> dict[str, Any]:
    """Turns a batch from torch's default_collate into one from transformers' own."""

    def tensor(value: Any) -> torch.Tensor:
        if isinstance(value, list):  # torch has a tensor for each position in the rows' lists.
            return torch.stack(list(map(tensor, value)), dim=1)
        return value.float() if value.dtype == torch.float64 else value  # type: ignore[no-any-return]

    inputs = {}
    for name, value in batch.items():
        if name in ("label", "label_ids"):
            labels = tensor(value)
            inputs["labels"] = labels if labels.is_floating_point() else labels.long()
        elif not (isinstance(value, list) and isinstance(value[0], str)):
            inputs[name] = tensor(value)
    return inputs


def _is_left_to_trainer(dataset: Any) -> bool:
    """Whether the Trainer makes the loader: for a stream, or to raise if there is no dataset."""
    return dataset is None or isinstance(dataset, IterableDataset)


def _gather(accelerator: Any, loader: _ForTrainer, values: Any) -> Any:
    # The Trainer repeats a batch's mean loss for a full batch, however short this one is.
    if isinstance(values, torch.Tensor) and values.ndim == 1 and len(values) == loader.batch_size:
        values = values[: loader.rows]
    return gather_for_metrics(accelerator, loader, values)

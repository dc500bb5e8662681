"""Support for Accelerate, whose `prepare` ignores anything but a DataLoader."""

from collections.abc import Iterator
from typing import Any

import torch

from stoker._loader.loader import ARGUMENTS, Loader


class PreparedLoader:
    """Wraps a Loader as Accelerate wraps a DataLoader. Other attributes are the Loader's."""

    remainder = -1  # Accelerate has nothing to trim.
    end_of_dataloader = False

    def __init__(self, accelerator: Any, loader: Loader, move: bool = True) -> None:
        vars(self).update(loader=loader, _accelerator=accelerator, _move=move)

    def __getattr__(self, name: str) -> Any:
        if "loader" not in vars(self):  # It is being copied.
            raise AttributeError(name)
        return getattr(self.loader, name)

    def __setattr__(self, name: str, value: Any) -> None:
        if hasattr(Loader, name) or name in ARGUMENTS:
            setattr(self.loader, name, value)
        else:
            super().__setattr__(name, value)

    def __len__(self) -> int:
        return len(self.loader)

    def __iter__(self) -> Iterator[Any]:
        from accelerate.utils import send_to_device

        # `accumulate` looks there for the last batch, after which it steps whatever the count.
        gradient_state = self._accelerator.gradient_state
        gradient_state._add_dataloader(self)
        try:
            batches = iter(self.loader)
            for batch in batches:
                self.end_of_dataloader = batches.is_last
                yield (
                    send_to_device(batch, self._accelerator.device, self.pin_memory)
                    if self._move
                    else batch
                )
        finally:
            self.end_of_dataloader = False
            gradient_state._remove_dataloader(self)


def prepare(accelerator: Any, loader: Loader) -> Any:
    """Replaces `accelerator.prepare(loader)`, for a loader made with `distributed=True`.

    Batches come on the accelerator's device, `accumulate` sees the end of each epoch, and
    `save_state` and `load_state` include the loader.
    """
    accelerator.register_for_checkpointing(loader)
    return PreparedLoader(accelerator, loader, accelerator.device_placement)


def gather_for_metrics(accelerator: Any, loader: Any, values: Any) -> Any:
    """Replaces `accelerator.gather_for_metrics(values)`, and gives each sample's row once.

    `values` is a tensor with a row for each sample of the batch just delivered, or a tuple, list or
    dict of such. The ranks' batches may differ in size.
    """
    from accelerate.utils import recursively_apply

    def gathered(rows: torch.Tensor) -> torch.Tensor:
        own = rows[: len(rows) - loader.padding]
        counts = accelerator.gather(torch.tensor([len(own)], device=rows.device)).tolist()
        padded = torch.cat([own, own.new_zeros(max(counts) - len(own), *own.shape[1:])])
        shares = accelerator.gather(padded).split(max(counts))
        return torch.cat([share[:count] for share, count in zip(shares, counts, strict=False)])

    return recursively_apply(gathered, values, error_on_other_type=True)

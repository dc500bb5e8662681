"""A loader's `sampler` and `batch_sampler`, in the forms that code for DataLoader expects."""

from collections.abc import Iterator
from typing import Any

from torch.utils.data import (
    BatchSampler,
    IterableDataset,
    RandomSampler,
    Sampler,
    SequentialSampler,
)

from stoker._sampling.buckets import BucketOrder
from stoker._sampling.index_sampler import IndexSampler, size_of
from stoker._sampling.order import Schedule
from stoker._sampling.streams import StreamOrder
from stoker._sampling.user_sampler import SamplerOrder


class _View:
    """Shows part of an IndexSampler. It refuses assignments that the loader would not see."""

    _index_sampler: IndexSampler

    def __init__(self, index_sampler: IndexSampler) -> None:
        vars(self)["_index_sampler"] = index_sampler

    def __setattr__(self, name: str, value: Any) -> None:
        if getattr(getattr(type(self), name, None), "fset", None) is None:
            raise AttributeError(
                f"setting {name} on the loader's own sampler would have no effect; "
                "use loader.set_epoch, or pass a sampler of your own"
            )
        super().__setattr__(name, value)

    def _batches(self, whole: bool) -> Iterator[list[int]]:
        index_sampler = self._index_sampler
        order = index_sampler.order(whole)
        if isinstance(order, StreamOrder):
            raise TypeError("an IterableDataset has no indices")
        seed, epoch = index_sampler.seed(), index_sampler.current_state().current_epoch
        if isinstance(order, SamplerOrder):
            return (step.keys() for step in order.unrecorded_steps(seed, epoch))
        return (step.keys() for step in order.steps(seed, epoch, 0))


class EpochSampler(_View, Sampler[int]):
    """Yields this rank's indices for the loader's current epoch, without moving the loader."""

    @property
    def data_source(self) -> Any:
        return self._index_sampler.dataset

    def __len__(self) -> int:
        order = self._index_sampler.order(whole=True)
        if isinstance(order, BucketOrder):
            return sum(map(len, self._batches(whole=True)))
        if not isinstance(order, Schedule):
            return size_of(self.data_source)  # Counting would use up the user's sampler.
        return order.sharding.count_own(order.picks.size)

    def __iter__(self) -> Iterator[int]:
        return (index for batch in self._batches(whole=True) for index in batch)

    def set_epoch(self, epoch: int) -> None:
        self._index_sampler.set_epoch(epoch)


class SequentialEpochSampler(EpochSampler, SequentialSampler):  # type: ignore[override]
    """The sampler of a loader that does not shuffle. Frameworks tell that from its type."""


class RandomEpochSampler(EpochSampler, RandomSampler):  # type: ignore[override]
    """The sampler of a loader that shuffles."""

    replacement = False
    _num_samples = None

    @property
    def generator(self) -> Any:
        return self._index_sampler.generator


class EpochBatchSampler(_View, BatchSampler):
    """Yields the same indices batch by batch. Its attributes can be set, as BatchSampler's can."""

    @property
    def own_sampler(self) -> EpochSampler:
        """The sampler of the loader's own order, which is the same object each time."""
        options, kind = self._index_sampler.options, EpochSampler
        is_stream = isinstance(self._index_sampler.dataset, IterableDataset)
        if options.own_sampler is None and not is_stream:
            kind = RandomEpochSampler if options.shuffle else SequentialEpochSampler
        if type(vars(self).get("_own_sampler")) is not kind:
            vars(self)["_own_sampler"] = kind(self._index_sampler)
        sampler: EpochSampler = vars(self)["_own_sampler"]
        return sampler

    @property
    def sampler(self) -> Any:
        """Lightning calls `set_epoch` on this, and the call has to reach the loader."""
        given = self._index_sampler.options.sampler
        return given if hasattr(given, "set_epoch") else self.own_sampler

    @sampler.setter
    def sampler(self, sampler: Any) -> None:
        if sampler is not self.own_sampler:
            self._index_sampler.change(sampler=sampler, shuffle=False)

    @property
    def batch_size(self) -> Any:
        return self._index_sampler.options.batch_size

    @batch_size.setter
    def batch_size(self, batch_size: int) -> None:
        if not isinstance(batch_size, int) or batch_size < 1:
            raise ValueError(f"batch_size must be 1 or more, not {batch_size!r}")
        self._index_sampler.change(batch_size=batch_size)

    @property
    def drop_last(self) -> bool:
        return self._index_sampler.options.drop_last

    @drop_last.setter
    def drop_last(self, drop_last: bool) -> None:
        self._index_sampler.change(drop_last=bool(drop_last))

    def __len__(self) -> int:
        return len(self._index_sampler.order())

    def __iter__(self) -> Iterator[list[int]]:
        return self._batches(whole=False)

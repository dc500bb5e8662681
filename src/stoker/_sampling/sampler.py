"""The loader's order, in the shapes that training code expects of its samplers."""

from collections.abc import Iterator
from typing import Any

from torch.utils.data import BatchSampler, Sampler

from stoker._sampling.index_sampler import IndexSampler
from stoker._sampling.schedule import Schedule
from stoker._sampling.streams import StreamOrder


class EpochSampler(Sampler[int]):
    """Yields this rank's indices for the loader's current epoch, without moving the loader."""

    def __init__(self, index_sampler: IndexSampler) -> None:
        self._index_sampler = index_sampler

    def __len__(self) -> int:
        order = self._index_sampler.order(whole=True)
        if not isinstance(order, Schedule):
            return self._index_sampler.size  # Counting would use up the user's sampler.
        return order.sharing.count_own(order.picks.size)

    def __iter__(self) -> Iterator[int]:
        return (index for batch in _batches(self._index_sampler, whole=True) for index in batch)

    def set_epoch(self, epoch: int) -> None:
        self._index_sampler.set_epoch(epoch)


class EpochBatchSampler(BatchSampler):
    """The same, batch by batch."""

    def __init__(self, index_sampler: IndexSampler, sampler: Any, batch_size: int) -> None:
        super().__init__(sampler, batch_size, index_sampler.ordering.drop_last)
        self._index_sampler = index_sampler

    def __len__(self) -> int:
        return len(self._index_sampler.order())

    def __iter__(self) -> Iterator[list[int]]:
        return _batches(self._index_sampler, whole=False)


def shown_samplers(index_sampler: IndexSampler) -> tuple[Any, Any]:
    """The loader's `sampler` and `batch_sampler`: the user's own, where there are any.

    Lightning calls `set_epoch` on the first and on the second's sampler, and one has to arrive.
    """
    asked, ours = index_sampler.ordering, EpochSampler(index_sampler)
    sampler = ours if asked.sampler is None else asked.sampler
    if asked.batch_size is None or index_sampler.size_controller:
        return sampler, asked.batch_sampler
    inner = sampler if hasattr(sampler, "set_epoch") else ours
    return sampler, EpochBatchSampler(index_sampler, inner, asked.batch_size)


def _batches(index_sampler: IndexSampler, whole: bool) -> Iterator[list[int]]:
    order = index_sampler.order(whole)
    if isinstance(order, StreamOrder):
        raise TypeError("an IterableDataset has no indices")
    index_sampler.follow_sampler()
    return (
        step.keys()
        for step in order.steps(index_sampler.seed(), index_sampler.progress.current_epoch, 0)
    )

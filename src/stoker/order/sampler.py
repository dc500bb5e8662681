"""The loader's order, in the shapes that training code expects of its samplers."""

from collections.abc import Iterator
from typing import Any

from torch.utils.data import BatchSampler, Sampler

from stoker.order.course import Course
from stoker.order.schedule import Schedule
from stoker.order.streamed import Streamed


class EpochSampler(Sampler[int]):
    """Yields this rank's indices for the loader's current epoch, without moving the loader."""

    def __init__(self, course: Course) -> None:
        self._course = course

    def __len__(self) -> int:
        order = self._course.order(whole=True)
        if not isinstance(order, Schedule):
            return self._course.size  # Counting would use up the user's sampler.
        return order.sharing.count_own(order.picks.size)

    def __iter__(self) -> Iterator[int]:
        return (index for batch in _batches(self._course, whole=True) for index in batch)

    def set_epoch(self, epoch: int) -> None:
        self._course.set_epoch(epoch)


class EpochBatchSampler(BatchSampler):
    """The same, batch by batch."""

    def __init__(self, course: Course, sampler: Any, batch_size: int) -> None:
        super().__init__(sampler, batch_size, course.ordering.drop_last)
        self._course = course

    def __len__(self) -> int:
        return len(self._course.order())

    def __iter__(self) -> Iterator[list[int]]:
        return _batches(self._course, whole=False)


def shown_samplers(course: Course) -> tuple[Any, Any]:
    """The loader's `sampler` and `batch_sampler`: the user's own, where there are any.

    Lightning calls `set_epoch` on the first and on the second's sampler, and one has to arrive.
    """
    asked, ours = course.ordering, EpochSampler(course)
    sampler = ours if asked.sampler is None else asked.sampler
    if asked.batch_size is None or course.pacer:
        return sampler, asked.batch_sampler
    inner = sampler if hasattr(sampler, "set_epoch") else ours
    return sampler, EpochBatchSampler(course, inner, asked.batch_size)


def _batches(course: Course, whole: bool) -> Iterator[list[int]]:
    order = course.order(whole)
    if isinstance(order, Streamed):
        raise TypeError("an IterableDataset has no indices")
    course.follow_sampler()
    return (step.keys() for step in order.steps(course.seed(), course.progress.current_epoch, 0))

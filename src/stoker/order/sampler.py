"""The loader's order, in the shape that training code expects of `loader.sampler`."""

from collections.abc import Iterator, Sized

from torch.utils.data import Sampler

from stoker.order.progress import Progress
from stoker.order.schedule import Schedule

_CHUNK = 1 << 12


class EpochSampler(Sampler[int]):
    """Yields the indices of the loader's current epoch, without moving the loader."""

    def __init__(self, dataset: Sized, shuffle: bool, progress: Progress) -> None:
        self._dataset = dataset
        self._shuffle = shuffle
        self._progress = progress

    def __len__(self) -> int:
        return len(self._dataset)

    def __iter__(self) -> Iterator[int]:
        schedule = Schedule(len(self), _CHUNK, self._shuffle, drop_last=False)
        span = schedule.span_from(self._progress.seed, self._progress.current_epoch, 0)
        while span:
            yield from schedule.indices(span)
            span = schedule.after(span)

    def set_epoch(self, epoch: int) -> None:
        self._progress.set_epoch(epoch)

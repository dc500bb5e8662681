"""From (seed, epoch, step) to indices."""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from stoker import _core


class Span(NamedTuple):
    """The positions `start` to `stop` of an epoch's order: one batch."""

    seed: int
    epoch: int
    start: int
    stop: int


@dataclass(frozen=True)
class Schedule:
    size: int
    batch_size: int
    shuffle: bool
    drop_last: bool

    def __len__(self) -> int:
        whole, rest = divmod(self.size, self.batch_size)
        return whole + (rest > 0 and not self.drop_last)

    def span_from(self, seed: int, epoch: int, start: int) -> Span | None:
        """The batch that begins at a position; None if the epoch is over."""
        stop = min(start + self.batch_size, self.size)
        if stop - start < (self.batch_size if self.drop_last else 1):
            return None
        return Span(seed, epoch, start, stop)

    def span_at(self, seed: int, epoch: int, step: int) -> Span:
        span = self.span_from(seed, epoch, step * self.batch_size) if step >= 0 else None
        if span is None:
            raise IndexError(f"there is no step {step} in an epoch of {len(self)} steps")
        return span

    def after(self, span: Span) -> Span | None:
        """The next batch of the same epoch."""
        return self.span_from(span.seed, span.epoch, span.stop)

    def index_array(self, span: Span) -> NDArray[np.int64]:
        indices = np.arange(span.start, span.stop, dtype=np.int64)
        if self.shuffle:
            _core.shuffle_into(indices, self.size, span.seed, span.epoch, span.start)
        return indices

    def indices(self, span: Span) -> list[int]:
        indices: list[int] = self.index_array(span).tolist()
        return indices

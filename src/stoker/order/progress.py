"""How far a run has come, and where its next loop starts."""

import operator
from typing import SupportsIndex

from stoker.order.schedule import Schedule, Span


def checked_epoch(epoch: SupportsIndex) -> int:
    number = operator.index(epoch)
    if not 0 <= number < 1 << 63:
        raise ValueError(f"epochs count from 0, so there is no epoch {number}")
    return number


class Progress:
    """`epoch` and `position` are what has been delivered, and so what a state holds.

    The position counts samples, not steps, so it means the same at any batch size.
    """

    def __init__(self, seed: int) -> None:
        self.seed = seed
        self.epoch = 0
        self.position = 0
        self._loop: object = None  # The newest loop: the only one that moves the position.
        self._loaded = False  # A loaded state has not been used yet.
        self._skips_rest = False  # The next loop starts the next epoch.

    @property
    def current_epoch(self) -> int:
        """That of the running loop, or else of the next one."""
        return self.epoch + (self._skips_rest and self._loop is None)

    def next_start(self) -> tuple[int, int]:
        """The epoch and position at which a loop would start now."""
        return (self.epoch + 1, 0) if self._skips_rest else (self.epoch, self.position)

    def set_epoch(self, epoch: SupportsIndex) -> None:
        number = checked_epoch(epoch)
        if self._loaded and number == self.epoch:
            self._skips_rest = False
        else:
            self._move_to(number, 0)

    def load(self, seed: int, epoch: int, position: int, schedule: Schedule) -> None:
        self.seed = seed
        self._move_to(epoch, position)
        self._loaded = True
        self._skips_rest = position > 0 and schedule.span_from(seed, epoch, position) is None

    def begin(self, loop: object) -> None:
        """A loop is about to deliver its first batch."""
        self._loop, self._loaded, self._skips_rest = loop, False, True

    def deliver(self, loop: object, span: Span) -> None:
        if loop is self._loop:
            self.epoch, self.position = span.epoch, span.stop

    def end(self, loop: object, epoch: int) -> None:
        """A loop has run to the end of its epoch."""
        if loop is self._loop:
            self._move_to(epoch + 1, 0)

    def _move_to(self, epoch: int, position: int) -> None:
        self.epoch, self.position = epoch, position
        self._loop, self._loaded, self._skips_rest = None, False, False

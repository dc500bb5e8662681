"""How far a run has come, and where its next loop starts."""

import operator
from typing import SupportsIndex

from stoker._sampling.streams import Carried, StreamState


def checked_epoch(epoch: SupportsIndex) -> int:
    number = operator.index(epoch)
    if not 0 <= number < 1 << 63:
        raise ValueError(f"epochs count from 0, so there is no epoch {number}")
    return number


class SamplerState:
    """`epoch` and `position` are what has been delivered, and so what a state holds.

    The position counts samples, not steps, so it means the same at any batch size.
    """

    def __init__(self, seed: int) -> None:
        self.seed = seed
        self.epoch = 0
        self.position = 0
        self.streams: StreamState | None = None  # for an IterableDataset
        self._loop: object = None  # The newest loop: the only one that moves the position.
        self._displaced: object = None
        self._streams_are_live = False  # The dataset's copies are already in those states.
        self.epoch_was_set = False  # by `set_epoch`, for the next loop
        self._loaded = False  # A loaded state has not been used yet.
        self._pinned = False  # `set_epoch` has asked for the loaded epoch.
        self._skips_rest = False  # The next loop starts the next epoch.

    @property
    def current_epoch(self) -> int:
        """That of the running loop, or else of the next one."""
        return self.epoch + (self._skips_rest and self._loop is None)

    @property
    def has_loop(self) -> bool:
        return self._loop is not None

    def next_start(self) -> tuple[int, int, StreamState | None]:
        """Where a loop would start now."""
        if self._skips_rest:
            return self.epoch + 1, 0, None
        return self.epoch, self.position, None if self._streams_are_live else self.streams

    def set_epoch(self, epoch: SupportsIndex) -> None:
        number = checked_epoch(epoch)
        if self._loaded and number == self.epoch:
            self._skips_rest, self._pinned = False, True
        else:
            running = (self._loop or self._displaced) if number == self.epoch else None
            self._move_to(number, 0)
            self._displaced = running
        self.epoch_was_set = True

    def has_displaced(self, loop: object) -> bool:
        """Whether `set_epoch` has named the epoch that this loop was already running."""
        return loop is self._displaced

    def load(
        self, seed: int, epoch: int, position: int, streams: StreamState | None, is_over: bool
    ) -> None:
        self.seed = seed
        self._move_to(epoch, position)
        self.streams, self._loaded, self._skips_rest = streams, True, position > 0 and is_over

    def pass_over_loaded_epoch(self, carried: Carried) -> bool:
        """For one that has turned out to have nothing left. False if it has been asked for."""
        if not self._loaded or self._pinned or self._skips_rest or self.position == 0:
            return False
        self._move_to(self.epoch + 1, 0)
        self.streams, self._streams_are_live = carried
        return True

    def begin(self, loop: object) -> None:
        """A loop is about to deliver its first batch."""
        self._loop, self._displaced, self._loaded, self._skips_rest = loop, None, False, True
        self.epoch_was_set = False

    def deliver(self, loop: object, epoch: int, position: int, streams: StreamState | None) -> None:
        if loop is self._loop:
            self.epoch, self.position, self.streams = epoch, position, streams

    def end(self, loop: object, epoch: int, carried: Carried) -> None:
        """A loop has run to the end of its epoch."""
        if loop is self._loop:
            self._move_to(epoch + 1, 0)
            self.streams, self._streams_are_live = carried

    def _move_to(self, epoch: int, position: int) -> None:
        self.epoch, self.position, self.streams = epoch, position, None
        self._loop = self._displaced = None
        self._loaded = self._pinned = self._skips_rest = self._streams_are_live = False

"""How far a run has come, and where its next iterator starts.

Epochs and steps count from 0. Each `for` loop over the loader is the next epoch, also after a
`break`. An iterator takes its epoch at its first `next`, so one that is never used changes nothing.

A peek such as `next(iter(loader))` uses up no epoch. An iterator is a peek if the line that asks
for its first batch calls `next`, directly or through `enumerate`, tqdm or `stoker.prefetch`. It
becomes an epoch when it is asked for a second batch. Until then the next loop starts where it would
have without the peek, and a state counts the peek's batch only while its iterator is alive.

The first two peeks in a row give the batch that comes next. Further ones, and those made while
another iterator is in use, take the first batch of a later epoch, so that a program that trains on
peeks gets new batches. If you go on with such an iterator, the loader is then in that later epoch.

A state taken at an epoch's last batch continues with the next epoch. If you call `set_epoch` with
the finished epoch, that loop is empty, so that nothing comes twice. The end of a stream, or of a
sampler with no length, is not known in advance. There `loader.epoch` is still the finished epoch,
so a loop over `range(loader.epoch, epochs)` begins with one epoch that has no batches.
"""

import enum
import operator
from typing import NamedTuple, SupportsIndex

from stoker._sampling.streams import Carried, StreamState


def checked_epoch(epoch: SupportsIndex) -> int:
    number = operator.index(epoch)
    if not 0 <= number < 1 << 63:
        raise ValueError(f"epochs count from 0, so there is no epoch {number}")
    return number


class Position(NamedTuple):
    """What has been delivered. It counts samples, so it means the same at any batch size."""

    epoch: int = 0
    samples: int = 0
    streams: StreamState | None = None  # for an IterableDataset
    streams_are_live: bool = False  # The dataset's copies are already in those states.


class Progress(NamedTuple):
    """The positions before and after the batch that was delivered last."""

    before: Position
    after: Position


class Peeks(NamedTuple):
    """What it takes to give new batches to a program that peeks again and again."""

    in_a_row: int = 0
    last_epoch: int = 0  # The highest epoch that a peek has taken its batch from.


class Phase(enum.Enum):
    READY = "the next iterator starts at the position"
    EPOCH_SET = "the same, and set_epoch has chosen the position"
    LOADED = "a state has been loaded; if its epoch proves to be over, the next one follows"
    LOADED_AT_END = "a state from an epoch's last batch has been loaded; the next epoch follows"
    PINNED = "a state has been loaded, and its epoch is asked for even if nothing is left of it"
    RUNNING = "an iterator is delivering an epoch"
    LEFT = "an iterator was dropped before its end; the next one starts the next epoch"


class SamplerState:
    """The seed and the position of a loader.

    Iterators are numbered at their first batch, and only the newest one moves the position.

    An iterator whose first batch was asked for with `next` is a peek, and moves nothing, until it
    is asked for a second. Since it may become an epoch, it starts where an epoch would. Only if
    that would repeat batches again and again does it take its batch from a later epoch.
    """

    def __init__(self, seed: int) -> None:
        self.seed = seed
        self.phase = Phase.READY
        self.peeks = Peeks()
        self._progress = Progress(Position(), Position())
        self._iterators = 0
        self._newest = 0  # This iterator moves the position, and older ones no longer can.
        self._open_peeks: dict[int, Progress] = {}  # Those whose iterators are still alive.

    @property
    def epoch(self) -> int:
        return self._progress.after.epoch

    @property
    def current_epoch(self) -> int:
        """The epoch of the latest iterator if that has not ended, or else of the next one."""
        if peek := self._peek_at_next_start():
            return peek.after.epoch
        return self.epoch + (self.phase is Phase.LOADED_AT_END)

    @property
    def progress(self) -> Progress:
        """What a checkpoint records. A peek counts as long as its iterator can still go on."""
        return self._peek_at_next_start() or self._progress

    @property
    def peeks_to_save(self) -> Peeks | None:
        return self.peeks if self.peeks.last_epoch > self.next_start().epoch else None

    @property
    def is_iterating(self) -> bool:
        return self.phase is Phase.RUNNING

    @property
    def epoch_was_set(self) -> bool:
        return self.phase in (Phase.EPOCH_SET, Phase.PINNED)

    def show_epoch(self) -> int:
        """Returns `current_epoch` for the user, who may count the epochs that are left from it.

        Whether a loaded epoch of a stream has anything left shows only when the stream is read.
        Once the user has been told that epoch, the next loop has to be that epoch, even if empty.
        """
        if self.phase is Phase.LOADED:
            self.phase = Phase.PINNED
        return self.current_epoch

    def next_start(self, is_peek: bool = False) -> Position:
        """Returns the position at which an iterator would start now."""
        start = self._progress.after
        if self.phase in (Phase.RUNNING, Phase.LEFT, Phase.LOADED_AT_END):
            start = Position(start.epoch + 1)
        if is_peek and self.is_iterating:
            return Position(max(start.epoch, self.peeks.last_epoch + 1))
        if is_peek and (self._open_peeks or self.peeks.in_a_row > 1):
            return Position(max(start.epoch, self.peeks.last_epoch) + 1)
        return Position(
            start.epoch, start.samples, None if start.streams_are_live else start.streams
        )

    def set_epoch(self, epoch: SupportsIndex) -> None:
        number = checked_epoch(epoch)
        if number < self.epoch:
            self.forget_peeks()
        is_loaded = self.phase in (Phase.LOADED, Phase.LOADED_AT_END, Phase.PINNED)
        if is_loaded and number == self.epoch:
            self._move_to(self._progress.after, Phase.PINNED)
        else:
            self._move_to(Position(number), Phase.EPOCH_SET)

    def load(
        self, seed: int, epoch: int, position: int, streams: StreamState | None, is_over: bool
    ) -> None:
        self.seed = seed
        self.forget_peeks()
        phase = Phase.LOADED_AT_END if position > 0 and is_over else Phase.LOADED
        self._move_to(Position(epoch, position, streams), phase)

    def forget_peeks(self) -> None:
        self.peeks, self._open_peeks = Peeks(), {}

    def pass_over_loaded_epoch(self, carried: Carried) -> bool:
        """Moves on from a loaded epoch that has nothing left. Returns False if that is pinned."""
        if self.phase is not Phase.LOADED or self._progress.after.samples == 0:
            return False
        self._move_to(Position(self.epoch + 1, 0, *carried), Phase.READY)
        return True

    def begin(self, start: Position, is_peek: bool) -> int:
        """Returns the number of an iterator that is about to deliver its first batch."""
        number = self._new_number()
        if not is_peek:
            self._run(number, Progress(start, start))
            return number
        self._open_peeks[number] = Progress(start, start)
        in_a_row, last_epoch = self.peeks
        self.peeks = Peeks(in_a_row + (not self.is_iterating), max(last_epoch, start.epoch))
        # The dataset's copies are leaving their states, and will have to be put back.
        before, after = self._progress
        self._progress = Progress(before, after._replace(streams_are_live=False))
        return number

    def go_on(self, iterator: int, progress: Progress) -> None:
        """Makes an epoch of a peek that is asked for a second batch."""
        # Lightning may fetch a batch, and only then call set_epoch with that batch's epoch.
        was_set_to_it = self.epoch_was_set and progress.before[:2] == self.next_start()[:2]
        if iterator > self._newest or was_set_to_it:
            self._run(iterator, progress)

    def deliver(self, iterator: int, progress: Progress) -> None:
        if iterator in self._open_peeks:
            self._open_peeks[iterator] = progress
        elif iterator == self._newest:
            self._progress = progress

    def end(self, iterator: int, carried: Carried) -> None:
        """Notes that an iterator has reached the end of its epoch."""
        if iterator == self._newest:
            self._move_to(Position(self.epoch + 1, 0, *carried), Phase.READY)

    def drop(self, iterator: int) -> None:
        """Notes that an iterator will deliver no more."""
        self._open_peeks.pop(iterator, None)
        if iterator == self._newest:
            self.phase = Phase.LEFT

    def _peek_at_next_start(self) -> Progress | None:
        peeks = () if self.is_iterating else list(self._open_peeks.values())
        return next((peek for peek in peeks if peek.after.epoch == self.next_start().epoch), None)

    def _new_number(self) -> int:
        self._iterators += 1
        return self._iterators

    def _run(self, iterator: int, progress: Progress) -> None:
        self.phase, self._progress, self._newest = Phase.RUNNING, progress, iterator
        self.peeks = self.peeks._replace(in_a_row=0)
        self._open_peeks = {n: peek for n, peek in list(self._open_peeks.items()) if n > iterator}

    def _move_to(self, position: Position, phase: Phase) -> None:
        self._run(self._new_number(), Progress(position, position))
        self.phase = phase

"""How far a run has come, and where its next iterator starts."""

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


class Phase(enum.Enum):
    READY = "the next iterator starts at the position"
    EPOCH_SET = "the same, and set_epoch has chosen the position"
    LOADED = "a state has been loaded; if its epoch proves to be over, the next one follows"
    LOADED_AT_END = "a state from an epoch's last batch has been loaded; the next epoch follows"
    PINNED = "a state has been loaded, and its epoch is asked for even if nothing is left of it"
    FIRST_BATCH = "next() has taken one batch from an iterator, which may prove to be a peek"
    RUNNING = "an iterator is delivering an epoch"
    PEEKED = "an iterator was dropped after one batch; the next one starts where that one did"
    LEFT = "an iterator was dropped before its end; the next one starts the next epoch"


class Event(enum.Enum):
    LOAD = enum.auto()
    LOAD_AT_END = enum.auto()
    SET_EPOCH = enum.auto()
    SET_SAME_EPOCH = enum.auto()
    SHOW_EPOCH = enum.auto()
    BEGIN = enum.auto()
    BEGIN_FOR_LOOP = enum.auto()
    DELIVER_MORE = enum.auto()
    PEEK = enum.auto()
    LEAVE = enum.auto()
    END = enum.auto()


# The phase that an event leads to, by the phase before it. None stands for every other phase, and
# a phase that has no entry stays as it is.
_TRANSITIONS: dict[Event, dict[Phase | None, Phase]] = {
    Event.LOAD: {None: Phase.LOADED},
    Event.LOAD_AT_END: {None: Phase.LOADED_AT_END},
    Event.SET_EPOCH: {None: Phase.EPOCH_SET},
    Event.SET_SAME_EPOCH: {
        Phase.LOADED: Phase.PINNED,
        Phase.LOADED_AT_END: Phase.PINNED,
        Phase.PINNED: Phase.PINNED,
        None: Phase.EPOCH_SET,
    },
    Event.SHOW_EPOCH: {Phase.LOADED: Phase.PINNED},
    Event.BEGIN: {None: Phase.FIRST_BATCH},
    Event.BEGIN_FOR_LOOP: {None: Phase.RUNNING},
    Event.DELIVER_MORE: {Phase.FIRST_BATCH: Phase.RUNNING},
    Event.PEEK: {Phase.FIRST_BATCH: Phase.PEEKED},
    Event.LEAVE: {Phase.FIRST_BATCH: Phase.LEFT, Phase.RUNNING: Phase.LEFT},
    Event.END: {None: Phase.READY},
}
_ITERATING = (Phase.FIRST_BATCH, Phase.RUNNING)


class _Snapshot(NamedTuple):
    phase: Phase
    at: Position
    iterator: object


class SamplerState:
    """The seed and the position of a loader.

    Iterators are known by tokens. Only the newest one that has delivered moves the position.

    An iterator that is dropped after one call of `next` is a peek, and uses up no epoch. Further
    peeks in a row do move on, so that a program that trains on them gets new batches.
    """

    def __init__(self, seed: int) -> None:
        self.seed = seed
        self.phase = Phase.READY
        self.at = Position()
        self.before_last_batch = self.at
        self._iterator: object = None
        self._before_iterator = _Snapshot(self.phase, self.at, None)
        self._peeks = 0  # in a row, between epochs
        self._inner_peeks = 0  # since the running epoch began

    @property
    def epoch(self) -> int:
        return self.at.epoch

    @property
    def position(self) -> int:
        return self.at.samples

    @property
    def streams(self) -> StreamState | None:
        return self.at.streams

    @property
    def current_epoch(self) -> int:
        """The epoch of the latest iterator if that has not ended, or else of the next one."""
        return self.epoch + (self.phase is Phase.LOADED_AT_END)

    @property
    def is_iterating(self) -> bool:
        return self.phase in _ITERATING

    @property
    def epoch_was_set(self) -> bool:
        return self.phase in (Phase.EPOCH_SET, Phase.PINNED)

    def show_epoch(self) -> int:
        """Returns `current_epoch` for the user, who may count the epochs that are left from it."""
        self._apply(Event.SHOW_EPOCH)
        return self.current_epoch

    def next_start(self) -> tuple[int, int, StreamState | None]:
        """Returns the epoch, the position and the streams at which an iterator would start now."""
        phase, at, _ = self._without_peek()
        if phase in (*_ITERATING, Phase.LEFT, Phase.LOADED_AT_END):
            return at.epoch + 1 + self._inner_peeks * (phase in _ITERATING), 0, None
        return at.epoch, at.samples, None if at.streams_are_live else at.streams

    def set_epoch(self, epoch: SupportsIndex) -> None:
        number = checked_epoch(epoch)
        self.phase, self.at, _ = self._without_peek()
        self._apply(Event.SET_SAME_EPOCH if number == self.epoch else Event.SET_EPOCH)
        self._move_to(self.at if self.phase is Phase.PINNED else Position(number))

    def load(
        self, seed: int, epoch: int, position: int, streams: StreamState | None, is_over: bool
    ) -> None:
        self.seed = seed
        self._apply(Event.LOAD_AT_END if position > 0 and is_over else Event.LOAD)
        self._move_to(Position(epoch, position, streams))

    def pass_over_loaded_epoch(self, carried: Carried) -> bool:
        """Moves on from a loaded epoch that has nothing left. Returns False if that is pinned."""
        phase, at, _ = self._without_peek()
        if phase is not Phase.LOADED or at.samples == 0:
            return False
        self._apply(Event.END)
        self._move_to(Position(at.epoch + 1, 0, *carried))
        return True

    def begin(self, iterator: object, is_for_loop: bool) -> None:
        """Notes that an iterator is about to deliver its first batch."""
        phase, at, outer = self._without_peek()
        # The dataset's copies are about to leave their states, and would have to be put back.
        self._before_iterator = _Snapshot(phase, at._replace(streams_are_live=False), outer)
        self._iterator = iterator
        self._apply(Event.BEGIN_FOR_LOOP if is_for_loop else Event.BEGIN)

    def deliver(self, iterator: object, before: Position, after: Position, is_first: bool) -> None:
        if iterator is not self._iterator:
            return
        if not is_first:
            self._apply(Event.DELIVER_MORE)
        if self.phase is Phase.RUNNING:
            self._peeks = 0
        self.before_last_batch, self.at = before, after

    def end(self, iterator: object, epoch: int, carried: Carried) -> None:
        """Notes that an iterator has reached the end of its epoch."""
        if iterator is self._iterator:
            self._apply(Event.END)
            self._move_to(Position(epoch + 1, 0, *carried))

    def drop(self, iterator: object) -> None:
        """Notes that an iterator will deliver no more."""
        if iterator is self._before_iterator.iterator:
            self._before_iterator = self._before_iterator._replace(phase=Phase.LEFT, iterator=None)
        if iterator is not self._iterator:
            return
        self._iterator = None
        if self.phase is not Phase.FIRST_BATCH:
            self._apply(Event.LEAVE)
            return
        if self._before_iterator.phase in _ITERATING:  # It was a peek inside another epoch.
            self.phase, self.at, self._iterator = self._before_iterator
            self._inner_peeks += 1
        else:
            self._apply(Event.LEAVE if self._peeks else Event.PEEK)
            self._peeks += 1

    def _without_peek(self) -> _Snapshot:
        if self.phase is Phase.PEEKED:
            return self._before_iterator
        return _Snapshot(self.phase, self.at, self._iterator)

    def _apply(self, event: Event) -> None:
        targets = _TRANSITIONS[event]
        self.phase = targets.get(self.phase, targets.get(None, self.phase))

    def _move_to(self, position: Position) -> None:
        self.at = self.before_last_batch = position
        self._iterator, self._peeks, self._inner_peeks = None, 0, 0

"""`stoker.AdaptiveBatchSize`: its rule, its record of sizes, and the steps that it cuts."""

import math
import operator
import zlib
from collections import deque
from collections.abc import Callable, Iterator, Mapping
from contextlib import nullcontext
from dataclasses import dataclass, replace
from functools import partial
from numbers import Real
from typing import Any, Literal, NamedTuple

from stoker._sampling.group import RankCheck
from stoker._sampling.order import BatchIndices, Order, Ranks, Schedule, Sharding, Share
from stoker._sampling.user_sampler import SamplerOrder

# A difference in the used share that is more than noise.
_MARGIN = 0.02
# A settled size ignores this many readings in a row that are just over the threshold.
_PATIENCE = 8
# Batches until a size that was too large is tried again, and the factor for each further try.
_FIRST_WAIT, _BACKOFF = 4, 16
# A state has the record of only the latest epochs, so that it stays small.
_MAX_STORED_RUNS = 256
_RECENT_READINGS = 32
_CHUNK = 256

# The record of one epoch: pairs of a global batch size and the number of steps in a row with it.
Runs = list[list[int]]


@dataclass(frozen=True)
class AdaptiveBatchSize:
    """A value for `batch_size` that follows the free memory.

    The size is multiplied by `factor` while the used share of memory is under `threshold`, and
    divided by it above. A size that proved too large is not tried again until memory eases, and
    brief spikes are ignored, so it settles. Every sample comes once, with the pixels that it has at
    any fixed size. All ranks follow the one whose memory is fullest, which needs a process group.

    The state records the latest epochs' sizes, so resuming works, and so does `batch_at` for steps
    that have been delivered. `len(loader)` raises TypeError, since a framework that trusted it
    would cut the epoch short. No batch is copied to the device ahead, and the learning rate is
    yours to scale.

    Args:
        start: The first size.
        minimum: The smallest size.
        maximum: The largest size.
        threshold: The used share of memory, from 0 to 1, above which the size shrinks.
        factor: The ratio of one size to the next.
        memory: What is asked once for each batch. "host" is the fuller of the machine and the
            container, without the page cache. "device" is the peak since the last batch, other
            processes included, and resets torch's peak statistics. A function returns the used
            share.
    """

    start: int = 32
    minimum: int = 1
    maximum: int = 128
    threshold: float = 0.8
    factor: float = 1.2
    memory: Literal["host", "device"] | Callable[[], float] = "host"

    def __post_init__(self) -> None:
        for name in ("start", "minimum", "maximum"):
            if not hasattr(value := getattr(self, name), "__index__"):
                raise TypeError(f"{name} must be a whole number, not {value!r}")
            object.__setattr__(self, name, operator.index(value))
        if not 1 <= self.minimum <= self.start <= self.maximum:
            sizes = f"{self.minimum}, {self.start} and {self.maximum}"
            raise ValueError(f"expected 1 <= minimum <= start <= maximum, not {sizes}")
        if not 0 < self.threshold <= 1:
            raise ValueError(f"threshold is a share above 0 and up to 1, not {self.threshold!r}")
        if not 1 < self.factor < float("inf"):
            raise ValueError(f"factor must be above 1, not {self.factor!r}")
        if not callable(self.memory) and self.memory not in ("host", "device"):
            raise ValueError(f"memory is 'host', 'device' or a function, not {self.memory!r}")


class SizeState(NamedTuple):
    """The batch size, and what is known about the memory limit. A loader's state stores it."""

    size: int
    grown_from: int = 0  # if the last change was growth, and has yet to be judged
    used: float = 0.0  # the latest reading under the threshold
    too_large: int = 0  # the ceiling, if there is one
    eased_below: float = 0.0  # A reading under this shows that more has changed than the size.
    calm: int = 0  # readings under the threshold since the ceiling was set
    strikes: int = 0  # readings in a row just over it
    wait: int = _FIRST_WAIT

    def after(self, used: float, rule: AdaptiveBatchSize) -> "SizeState":
        """Returns the next state. `used` is the reading after a batch of this size."""
        return self._over(used, rule) if used > rule.threshold else self._under(used, rule)

    def within(self, rule: AdaptiveBatchSize) -> "SizeState":
        """Fits a stored state to the rule, and drops its history if its sizes are out of range."""
        size = min(max(int(self.size), rule.minimum), rule.maximum)
        grown_from = int(self.grown_from)
        are_kept = (size, grown_from) == (self.size, self.grown_from)
        if not are_kept or (grown_from and not rule.minimum <= grown_from < size):
            return SizeState(size)
        return self._replace(size=size, grown_from=grown_from)

    def _over(self, used: float, rule: AdaptiveBatchSize) -> "SizeState":
        if self.grown_from:
            return SizeState(
                self.grown_from,
                0,
                0,
                self.size,
                self.used - _MARGIN,
                1,
                0,
                self.wait,
            )
        if self.calm and used <= rule.threshold + _MARGIN and self.strikes + 1 < _PATIENCE:
            return self._replace(strikes=self.strikes + 1)
        smaller = max(rule.minimum, min(self.size - 1, round(self.size / rule.factor)))
        # Shrinking explains a fall in proportion at the most.
        eased_below = used * smaller / self.size - _MARGIN
        return SizeState(smaller, 0, 0, self.size, eased_below, wait=self.wait)

    def _under(self, used: float, rule: AdaptiveBatchSize) -> "SizeState":
        larger = min(rule.maximum, max(self.size + 1, int(self.size * rule.factor)))
        held = self._replace(grown_from=0, used=used, calm=self.calm + 1, strikes=0)
        if larger == self.size or used == rule.threshold:
            return held
        if not self.too_large or used < self.eased_below:
            return SizeState(larger, self.size, used, wait=self.wait)
        # A brief spike looks like a real limit, and only trying again tells them apart.
        if self.calm >= self.wait and used * larger / self.size < rule.threshold - _MARGIN:
            return SizeState(larger, self.size, used, wait=self.wait * _BACKOFF)
        return held


class BatchSizeController:
    """Decides each batch size from memory readings, and records the sizes for replaying."""

    def __init__(
        self, rule: AdaptiveBatchSize, read_memory: Callable[[], float], samples: int
    ) -> None:
        self.rule = rule
        self.pace = SizeState(rule.start)
        self.readings: deque[float] = deque(maxlen=_RECENT_READINGS)
        self._read_memory = read_memory
        self._samples = samples
        self._rank_check = RankCheck(
            f"adaptive/{samples}/{rule.start}/{rule.minimum}/{rule.maximum}"
        )
        self._record: dict[int, Runs] = {}

    def decide(self, epoch: int, position: int, with_ranks: bool) -> None:
        """Takes a reading, and decides the size of the batch at this position.

        An epoch's first batch keeps the size, since none of its batches has used memory yet. The
        exception is an epoch after one of a single batch, where the size could never change.
        """
        is_used = position > 0 or (
            self._samples > 0 and self._record.get(epoch - 1) == [[self._samples, 1]]
        )
        used: Any = self._read_memory()
        if not (isinstance(used, Real) or hasattr(used, "item")) or not 0 <= float(used) <= 1:
            raise ValueError(f"memory must return the used share from 0 to 1, not {used!r}")
        used = float(used)
        if is_used and with_ranks:
            used = self._rank_check.highest(used, f"epoch {epoch}, position {position}")
        self.readings.append(used)
        self.pace = self.pace.after(used, self.rule) if is_used else self.pace

    def record_step(self, epoch: int, start: int, stop: int) -> None:
        """Records a step that has been taken. An epoch that is run again replaces its record."""
        runs = _up_to(self._record.pop(epoch, []), start)
        if runs is None:
            return
        if runs and runs[-1][0] == stop - start:
            runs[-1][1] += 1
        else:
            runs.append([stop - start, 1])
        self._record[epoch] = runs

    def bounds(self, epoch: int, step: int) -> tuple[int, int]:
        start, left = 0, step
        for count, steps in self._record.get(epoch, []):
            if 0 <= left < steps:
                return start + left * count, start + (left + 1) * count
            start, left = start + steps * count, left - steps
        raise IndexError(
            f"step {step} of epoch {epoch} is not on record; with an adaptive batch size, "
            "only steps that have been delivered can be made again"
        )

    def to_dict(self) -> dict[str, Any]:
        record: dict[str, Runs] = {}
        room = _MAX_STORED_RUNS
        for epoch, runs in reversed(self._record.items()):
            if (room := room - len(runs)) < 0 and record:
                break
            record[str(epoch)] = [list(run) for run in runs]
        return {"pace": self.pace._asdict(), "record": dict(reversed(record.items()))}

    def load(self, stored: Mapping[str, Any] | None) -> None:
        """Restores the result of `to_dict`. None, from a fixed batch size, changes nothing."""
        if stored is None:
            return
        try:
            pace = SizeState(**stored["pace"])
            record = {
                int(epoch): [[int(count), int(steps)] for count, steps in runs]
                for epoch, runs in stored["record"].items()
            }
            counts = [n for runs in record.values() for run in runs for n in run]
            if not all(map(math.isfinite, pace)) or min(counts, default=1) < 1:
                raise ValueError("a number is out of range")
        except (KeyError, TypeError, ValueError, AttributeError, OverflowError) as error:
            raise ValueError(f"the state is damaged: its 'sizes' cannot be read: {error}") from None
        self.pace, self._record = pace.within(self.rule), record


def _up_to(runs: Runs, position: int) -> Runs | None:
    """Returns the record up to a position, or None if no step ends there."""
    kept = []
    for count, steps in runs:
        if taken := min(steps, position // count):
            kept.append([count, taken])
        position -= taken * count
        if taken < steps:
            break
    return None if position else kept


class AdaptiveSteps:
    """Cuts an order into batches, whose sizes are decided when the training loop asks for them.

    Batches ahead are planned as if memory stayed as it is, and planned again if that proves wrong.
    """

    def __init__(
        self,
        size_controller: BatchSizeController,
        order: Order,
        seed: int,
        epoch: int,
        position: int,
    ) -> None:
        assert isinstance(order, Schedule | SamplerOrder)
        self._size_controller = size_controller
        self._order = order
        self._epoch = epoch
        self._window = _Window(order, seed, epoch, position)
        self._position = position  # of the step that is due
        self._is_decided = False
        self._before = size_controller.pace.size  # of the step before it
        self._planned: deque[SizeState] = deque()

    @property
    def position(self) -> int:
        return self._position

    def decide(self) -> bool:
        """Decides the next size. Returns False if the planned steps have to be dropped."""
        if not self._is_decided and self._share(self._position, self._before, self._before):
            self._size_controller.decide(self._epoch, self._position, self._order.ranks > 1)
            self._is_decided = True
            if not self._planned or self._planned[0].size != self._size_controller.pace.size:
                self._planned.clear()
                return False
        return True

    def steps(self, position: int) -> Iterator[BatchIndices]:
        """Yields the steps from the one that is due, or from the end of those planned."""
        while True:
            before = self._planned[-1].size if self._planned else self._before
            pace = self._expected_state()
            if (share := self._share(position, before, pace.size)) is None:
                return
            self._planned.append(pace)
            yield self._window.step(position, share)
            position += share.end

    def mark_delivered(self, step: BatchIndices) -> None:
        self._size_controller.record_step(self._epoch, self._position, step.reached)
        self._before, self._is_decided = self._planned.popleft().size, False
        self._window.forget(step.reached)
        self._position = step.reached

    def _expected_state(self) -> SizeState:
        size_controller = self._size_controller
        if not self._planned and (self._is_decided or not size_controller.readings):
            return size_controller.pace
        last = self._planned[-1] if self._planned else size_controller.pace
        return last.after(size_controller.readings[-1], size_controller.rule)

    def _share(self, position: int, before: int, size: int) -> Share | None:
        """With drop_last, the size `before` says whether there is another step."""
        drop_last, ranks = self._order.sharding.drop_last, self._order.sharding.ranks
        left = self._window.fill(position, (max(size, before) + 1) * ranks.size)
        if drop_last and left < before * ranks.size:
            return None
        size = min(size, left // ranks.size) if drop_last else size
        return Sharding(size, drop_last, ranks).share(0, left)


def recorded_step(
    size_controller: BatchSizeController, order: Order, seed: int, epoch: int, step: int
) -> BatchIndices:
    """Returns a past step. Its global batch is the recorded one, on any number of ranks."""
    assert isinstance(order, Schedule | SamplerOrder)
    start, stop = size_controller.bounds(epoch, step)
    ranks, window = order.sharding.ranks, _Window(order, seed, epoch, start)
    with order.sampler.at_epoch(epoch) if isinstance(order, SamplerOrder) else nullcontext():
        count = window.fill(start, stop - start)
    if (share := Sharding(-(-count // ranks.size) or 1, False, ranks).share(0, count)) is None:
        raise IndexError(f"there is no step {step} in epoch {epoch} any more")
    return window.step(start, share)


class _Window:
    """Buffers an epoch's indices. Each is taken once, since a sampler may not repeat itself."""

    def __init__(
        self, order: Schedule | SamplerOrder, seed: int, epoch: int, position: int
    ) -> None:
        self._chunks_from = partial(
            replace(order, sharding=Sharding(_CHUNK, False, Ranks())).steps, seed, epoch
        )
        self._is_compared = isinstance(order, SamplerOrder) and order.sharding.ranks.size > 1
        self._chunks: Iterator[BatchIndices] | None = None
        self._first = position
        self._indices: list[Any] = []
        self._last: BatchIndices | None = None
        self._repeats = 0  # at the end of those taken so far

    def fill(self, position: int, count: int) -> int:
        """Returns how many of the `count` indices from there on exist."""
        while (end := self._first + len(self._indices)) < position + count:
            # A generator that has raised would look like the end of the epoch.
            chunks, self._chunks = self._chunks or self._chunks_from(end), None
            chunk, self._chunks = next(chunks, None), chunks
            if chunk is None:
                break
            self._indices += chunk.keys()
            self._last, self._repeats = chunk, self._repeats + chunk.padding
        return max(0, min(count, end - position))

    def step(self, position: int, share: Share) -> BatchIndices:
        assert self._last is not None
        whole = self._indices[position - self._first :][: share.end]
        own = whole[share.start : share.stop]
        surplus = position + share.stop - (self._last.reached - self._repeats)
        return self._last._replace(
            start=position + share.start,
            indices=own,
            reached=position + share.end,
            padding=len(own) if share.is_repeat else min(max(surplus, 0), len(own)),
            checksum=zlib.crc32(repr(whole).encode()) if self._is_compared else 0,
        )

    def forget(self, before: int) -> None:
        del self._indices[: before - self._first]
        self._first = before

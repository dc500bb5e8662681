"""Holds an adaptive batch size through a run: its readings, its pace, and the record of sizes."""

import math
from collections import deque
from collections.abc import Callable, Mapping
from numbers import Real
from typing import Any

from stoker._sampling.adaptive import AdaptiveBatchSize, Pace
from stoker._sampling.group import RankCheck

# A state has the record of only the latest epochs, so that it stays small.
_MAX_STORED_RUNS = 256
_RECENT = 32

Runs = list[list[int]]  # of one epoch: the samples in a global batch, and how many steps had that


class BatchSizeController:
    def __init__(self, rule: AdaptiveBatchSize, gauge: Callable[[], float], samples: int) -> None:
        self.rule = rule
        self.pace = Pace(rule.start)
        self.readings: deque[float] = deque(maxlen=_RECENT)
        self._gauge = gauge
        self._samples = samples
        self._pact = RankCheck(f"adaptive/{samples}/{rule.start}/{rule.minimum}/{rule.maximum}")
        self._record: dict[int, Runs] = {}

    def decide(self, epoch: int, position: int, with_ranks: bool) -> None:
        """An epoch's first batch keeps the size: no batch of this loop has used memory yet.

        If the epoch before was just one batch, though, there would never be another chance.
        """
        judges = position > 0 or (
            self._samples > 0 and self._record.get(epoch - 1) == [[self._samples, 1]]
        )
        used: Any = self._gauge()
        if not (isinstance(used, Real) or hasattr(used, "item")) or not 0 <= float(used) <= 1:
            raise ValueError(f"memory must return the used share from 0 to 1, not {used!r}")
        used = float(used)
        if judges and with_ranks:
            used = self._pact.highest(used, f"epoch {epoch}, position {position}")
        self.readings.append(used)
        self.pace = self.pace.after(used, self.rule) if judges else self.pace

    def note(self, epoch: int, start: int, stop: int) -> None:
        """Of a step that has been taken. An epoch that is run again replaces its record."""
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
        """None, from a loader with a fixed size, leaves the size as it is."""
        if stored is None:
            return
        try:
            pace = Pace(**stored["pace"])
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
    """None if no step ends there."""
    kept = []
    for count, steps in runs:
        if taken := min(steps, position // count):
            kept.append([count, taken])
        position -= taken * count
        if taken < steps:
            break
    return None if position else kept

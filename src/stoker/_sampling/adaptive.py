"""`stoker.AdaptiveBatchSize`, and the rule by which it goes from one size to the next."""

import operator
from collections.abc import Callable
from dataclasses import dataclass
from typing import Literal, NamedTuple

# A difference in the used share that is more than noise.
_MARGIN = 0.02
# Readings just over the threshold that a settled size sits out.
_PATIENCE = 8
# Batches until a size that was too large is tried again, and the factor for each further try.
_FIRST_WAIT, _BACKOFF = 4, 16


@dataclass(frozen=True)
class AdaptiveBatchSize:
    """A batch size that grows by `factor` while memory is under `threshold`, and shrinks above it.

    Args:
        memory: "host", "device", or a function that returns the used share from 0 to 1. It is asked
            once for each batch.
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


class Pace(NamedTuple):
    """The size, and what has been learnt of the edge. A loader's state holds these fields."""

    size: int
    grown_from: int = 0  # if the last change was growth, and has yet to be judged
    used: float = 0.0  # the latest reading under the threshold
    too_large: int = 0  # the ceiling, if there is one
    eased_below: float = 0.0  # A reading under this shows that more has changed than the size.
    calm: int = 0  # readings under the threshold since the ceiling was set
    strikes: int = 0  # readings in a row just over it
    wait: int = _FIRST_WAIT

    def after(self, used: float, rule: AdaptiveBatchSize) -> "Pace":
        """`used` is the reading that a batch of this size has led to."""
        return self._over(used, rule) if used > rule.threshold else self._under(used, rule)

    def within(self, rule: AdaptiveBatchSize) -> "Pace":
        """For a stored pace. What it has learnt is dropped if its sizes do not fit the rule."""
        size = min(max(int(self.size), rule.minimum), rule.maximum)
        grown_from = int(self.grown_from)
        are_kept = (size, grown_from) == (self.size, self.grown_from)
        if not are_kept or (grown_from and not rule.minimum <= grown_from < size):
            return Pace(size)
        return self._replace(size=size, grown_from=grown_from)

    def _over(self, used: float, rule: AdaptiveBatchSize) -> "Pace":
        if self.grown_from:
            return Pace(self.grown_from, 0, 0, self.size, self.used - _MARGIN, 1, 0, self.wait)
        if self.calm and used <= rule.threshold + _MARGIN and self.strikes + 1 < _PATIENCE:
            return self._replace(strikes=self.strikes + 1)
        smaller = max(rule.minimum, min(self.size - 1, round(self.size / rule.factor)))
        # Shrinking explains a fall in proportion at the most.
        return Pace(smaller, 0, 0, self.size, used * smaller / self.size - _MARGIN, wait=self.wait)

    def _under(self, used: float, rule: AdaptiveBatchSize) -> "Pace":
        larger = min(rule.maximum, max(self.size + 1, int(self.size * rule.factor)))
        held = self._replace(grown_from=0, used=used, calm=self.calm + 1, strikes=0)
        if larger == self.size or used == rule.threshold:
            return held
        if not self.too_large or used < self.eased_below:
            return Pace(larger, self.size, used, wait=self.wait)
        # A passing spike looks like a cliff, and only trying again tells them apart.
        if self.calm >= self.wait and used * larger / self.size < rule.threshold - _MARGIN:
            return Pace(larger, self.size, used, wait=self.wait * _BACKOFF)
        return held

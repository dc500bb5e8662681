"""The arithmetic of a blend: which sample of which part comes at any place, with no table."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from fractions import Fraction
from functools import cached_property
from typing import Any

import numpy as np

from stoker import _core
from stoker._base.indices import Indices
from stoker._base.seeding import Use, derived


def apportioned(length: int, weights: Sequence[float]) -> tuple[int, ...]:
    """Splits a length in proportion to the weights. What is left goes to the largest remainders."""
    total = sum(map(Fraction, weights))
    exact = [length * Fraction(weight) / total for weight in weights]
    counts = list(map(math.floor, exact))
    by_remainder = sorted(range(len(exact)), key=lambda part: counts[part] - exact[part])
    for part in by_remainder[: length - sum(counts)]:
        counts[part] += 1
    return tuple(counts)


@dataclass(frozen=True)
class Shares:
    """An endless sequence of samples, in which every epoch has a fixed count from each part.

    A sample's index counts through the parts, one after another. Each part gives its samples in
    rounds: all of them once, in an order that is new for each round. Rounds run on across epochs.
    """

    parts: "tuple[int | Shares, ...]"  # Each is a number of samples, or another blend.
    counts: tuple[int, ...]

    @cached_property
    def length(self) -> int:
        """The number of places in an epoch."""
        return sum(self.counts)

    @cached_property
    def size(self) -> int:
        """The number of samples in all parts together."""
        return sum(map(_size_of, self.parts))

    @cached_property
    def has_whole_rounds(self) -> bool:
        """Whether every epoch has the same samples, each of them equally often."""
        return all(
            part.has_whole_rounds and count % part.length == 0
            if isinstance(part, Shares)
            else count % part == 0
            for part, count in zip(self.parts, self.counts, strict=True)
        )

    @property
    def most_visits(self) -> int:
        """No sample comes more often than this in an epoch, which may begin and end in a round."""
        each = zip(self.parts, self.counts, strict=True)
        return max(n if isinstance(part, Shares) else (n - 2) // part + 2 for part, n in each)

    @property
    def name(self) -> str:
        each = zip(self.parts, self.counts, strict=True)
        names = (f"{n} of ({p.name})" if isinstance(p, Shares) else str(n) for p, n in each)
        return "a blend of " + " + ".join(names)

    def at(self, start: int, offsets: Indices, seed: int | None) -> Indices:
        """Returns the indices at the places `start + offsets` of the sequence.

        With no seed, the parts take turns evenly, and their rounds have fixed orders.
        """
        indices = np.empty_like(offsets)
        for epoch, slots, places in _by_period(start, offsets, self.length):
            length, first = self.length, 0
            for number, (part, count) in enumerate(zip(self.parts, self.counts, strict=True)):
                key = derived(seed or 0, 0, number, Use.BLEND)
                own_seed = None if seed is None else key
                is_own, before = _turns(places, count, length, own_seed, epoch)
                indices[slots[is_own]] = first + (
                    part.at(epoch * count, before[is_own], own_seed)
                    if isinstance(part, Shares)
                    else _in_rounds(epoch * count, before[is_own], part, key)
                )
                # The later parts share out the places that this one has left.
                slots, places = slots[~is_own], (places - before)[~is_own]
                length, first = length - count, first + _size_of(part)
        return indices


def _size_of(part: int | Shares) -> int:
    return part.size if isinstance(part, Shares) else part


def _turns(
    places: Indices, count: int, length: int, seed: int | None, epoch: int
) -> tuple[Any, Indices]:
    """Cuts `length` places into `count` stretches, and gives a part one place in each.

    Returns whether each place is the part's, and how many earlier places are.
    """
    wide: Any = places if length < 1 << 31 else places.astype(object)  # The products must fit.
    stretch = ((wide + 1) * count - 1) // length
    begin, end = (((stretch + n) * length // count).astype(np.int64) for n in (0, 1))
    stretch, fraction = stretch.astype(np.int64), np.full(len(places), 0.5)
    if seed is not None:
        _core.draw_uniform(stretch, fraction, seed, epoch % (1 << 64))
    chosen = begin + (fraction * (end - begin)).astype(np.int64)
    return places == chosen, stretch + (places > chosen)


def _in_rounds(start: int, offsets: Indices, size: int, key: int) -> Indices:
    rows = np.empty_like(offsets)
    for number, slots, places in _by_period(start, offsets, size):
        _core.shuffle_in_place(places, size, key, number % (1 << 64))
        rows[slots] = places
    return rows


def _by_period(start: int, offsets: Indices, period: int) -> Iterator[tuple[int, Indices, Indices]]:
    """Groups the numbers `start + offsets` by their quotient.

    Yields each quotient, with the slots of its numbers in `offsets` and their remainders.
    """
    first, rest = divmod(start, period)
    quotients, remainders = np.divmod(offsets + rest, period)
    order = np.argsort(quotients, kind="stable")
    for slots in np.split(order, np.flatnonzero(np.diff(quotients[order])) + 1):
        if len(slots):
            yield first + int(quotients[slots[0]]), slots, remainders[slots]

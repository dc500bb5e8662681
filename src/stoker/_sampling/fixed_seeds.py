"""Draws that belong to a sample instead of to a position, for a cache of finished samples."""

from typing import Any, NamedTuple

from stoker import _core
from stoker._base.indices import checked_indices
from stoker._sampling.batch_indices import Indices


class FixedSeeds(NamedTuple):
    """Each sample has the draws of epoch 0, whether or not the cache has room for it."""

    seed: int
    size: int  # of the dataset
    period: int  # Samples that are this far apart are the same.
    shuffled: bool

    def numbers(self, indices: Indices | list[Any]) -> Indices:
        return checked_indices(indices, self.size) % self.period

    def positions(self, indices: Indices | list[Any]) -> Indices:
        numbers = self.numbers(indices)
        if self.shuffled:
            _core.unshuffle_in_place(numbers, self.period, self.seed, 0)
        return numbers

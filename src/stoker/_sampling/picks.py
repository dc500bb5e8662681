"""Which sample an epoch has at each place. None of these has to go through the earlier places."""

from dataclasses import dataclass
from typing import Any, ClassVar

import numpy as np
import torch
from numpy.typing import NDArray

from stoker import _core
from stoker._sampling.batch_indices import Indices


@dataclass(frozen=True)
class InSequence:
    name: ClassVar = "sequence"
    size: int

    def at(self, seed: int, epoch: int, places: Indices) -> Indices:
        return places


@dataclass(frozen=True)
class Shuffled:
    name: ClassVar = "shuffle"
    size: int

    def at(self, seed: int, epoch: int, places: Indices) -> Indices:
        _core.shuffle_in_place(places, self.size, seed, epoch)
        return places


class Weighted:
    """The distribution of torch's WeightedRandomSampler."""

    def __init__(self, weights: Any, size: int, replacement: bool) -> None:
        values = torch.as_tensor(weights, dtype=torch.float64).detach().cpu().numpy()
        if not (np.isfinite(values).all() and (values >= 0).all() and values.sum() > 0):
            raise ValueError("a sampler's weights must be finite, not negative and not all zero")
        if not replacement and size > np.count_nonzero(values):
            raise ValueError(f"fewer than {size} samples have a weight; pass replacement=True")
        self.name = "weights" if replacement else "weights without replacement"
        self.size = size
        self._weights = values
        self._sums = np.cumsum(values) if replacement else None
        self._sorted: tuple[tuple[int, int], Indices] | None = None

    def at(self, seed: int, epoch: int, places: Indices) -> Indices:
        if self._sums is None:
            return self._without_replacement(seed, epoch)[places]
        points = _uniform(seed, epoch, places) * self._sums[-1]
        return np.asarray(np.searchsorted(self._sums, points, side="right"), np.int64)

    def _without_replacement(self, seed: int, epoch: int) -> Indices:
        """Each sample waits for an exponential time, whose rate is its weight."""
        if self._sorted is None or self._sorted[0] != (seed, epoch):
            (candidates,) = np.nonzero(self._weights)
            waits = -np.log1p(-_uniform(seed, epoch, candidates)) / self._weights[candidates]
            self._sorted = (seed, epoch), candidates[np.argsort(waits, kind="stable")]
        return self._sorted[1]


Picks = InSequence | Shuffled | Weighted


def _uniform(seed: int, epoch: int, places: Indices) -> NDArray[np.float64]:
    numbers = np.empty(len(places))
    _core.draw_uniform(places, numbers, seed, epoch)
    return numbers

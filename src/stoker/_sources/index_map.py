"""Maps the indices of subsets, concatenations and repetitions to the datasets inside them."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch

from stoker._base.indices import Indices, checked_indices


@dataclass(frozen=True)
class Whole:
    part: int
    size: int

    def resolve(self, indices: Indices) -> tuple[Indices, Indices]:
        """Returns, for each index, the number of its inner dataset and its row there."""
        return np.full(len(indices), self.part), indices


@dataclass(frozen=True)
class Selected:
    inner: "IndexMap"
    indices: Any  # a list, a range, an array or a tensor: the user's own, never copied

    @property
    def size(self) -> int:
        return len(self.indices)

    def resolve(self, indices: Indices) -> tuple[Indices, Indices]:
        return self.inner.resolve(self.inner_indices(indices))

    def inner_indices(self, indices: Indices) -> Indices:
        if isinstance(self.indices, np.ndarray | torch.Tensor):
            return checked_indices(self.indices[indices].tolist(), self.inner.size)
        return checked_indices([self.indices[i] for i in indices.tolist()], self.inner.size)


@dataclass(frozen=True)
class Cycled:
    inner: "IndexMap"
    size: int

    def resolve(self, indices: Indices) -> tuple[Indices, Indices]:
        return self.inner.resolve(indices % self.inner.size)


class Joined:
    size: int

    def __init__(self, inners: Sequence["IndexMap"]) -> None:
        self.inners = inners
        self._starts = np.cumsum([0, *(inner.size for inner in inners)])
        self.size = int(self._starts[-1])

    def resolve(self, indices: Indices) -> tuple[Indices, Indices]:
        which = np.searchsorted(self._starts, indices, side="right") - 1
        parts, rows = np.empty_like(indices), np.empty_like(indices)
        for number in np.unique(which).tolist():
            chosen = which == number
            inside = indices[chosen] - self._starts[number]
            parts[chosen], rows[chosen] = self.inners[number].resolve(inside)
        return parts, rows


IndexMap = Whole | Selected | Cycled | Joined

"""How the indices of subsets, concatenations and repetitions lead to the data sets inside."""

import operator
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

Indices = NDArray[np.int64]


@dataclass(frozen=True)
class Whole:
    part: int
    size: int

    def resolve(self, indices: Indices) -> tuple[Indices, Indices]:
        """For each index, the number of its part and its row there."""
        return np.full(len(indices), self.part), indices


@dataclass(frozen=True)
class Selected:
    inner: "Arrangement"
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
    inner: "Arrangement"
    size: int

    def resolve(self, indices: Indices) -> tuple[Indices, Indices]:
        return self.inner.resolve(indices % self.inner.size)


class Joined:
    size: int

    def __init__(self, inners: Sequence["Arrangement"]) -> None:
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


Arrangement = Whole | Selected | Cycled | Joined


def checked_indices(keys: Indices | list[Any], size: int) -> Indices:
    """A user's indices. Negative ones count from the end, as they do for a list."""
    try:
        indices = (
            keys
            if isinstance(keys, np.ndarray)
            else np.fromiter(map(operator.index, keys), np.int64, len(keys))
        )
    except TypeError as error:
        raise TypeError(f"this data set takes whole numbers for indices: {error}") from None
    if indices.view(np.uint64).max(initial=0) < size:
        return indices
    if len(outside := indices[(indices < -size) | (indices >= size)]):
        raise IndexError(f"there is no sample {outside[0]} in a data set of {size}")
    return indices % size

"""Arrays of dataset indices."""

import operator
from typing import Any

import numpy as np
from numpy.typing import NDArray

Indices = NDArray[np.int64]


def checked_indices(keys: Indices | list[Any], size: int) -> Indices:
    """A user's indices. Negative ones count from the end, as they do for a list."""
    try:
        indices = (
            keys
            if isinstance(keys, np.ndarray)
            else np.fromiter(map(operator.index, keys), np.int64, len(keys))
        )
    except TypeError as error:
        raise TypeError(f"this dataset takes whole numbers for indices: {error}") from None
    if indices.view(np.uint64).max(initial=0) < size:
        return indices
    if len(outside := indices[(indices < -size) | (indices >= size)]):
        raise IndexError(f"there is no sample {outside[0]} in a dataset of {size}")
    return indices % size

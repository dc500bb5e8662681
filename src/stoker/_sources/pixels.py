"""Converts stored arrays to the H x W x 3 uint8 pixels that a record holds."""

from typing import Any

import numpy as np
from numpy.typing import NDArray


def as_bytes(values: Any) -> NDArray[np.uint8]:
    """Converts an array to uint8. Raises ValueError if that would change a value."""
    array = np.asarray(values)
    if array.dtype == np.uint8:
        return array
    with np.errstate(invalid="ignore"):
        pixels = array.astype(np.uint8)
    if not np.array_equal(pixels, array):
        raise ValueError(f"its {array.dtype} values are not all whole numbers from 0 to 255")
    return pixels


def as_rgb(pixels: NDArray[np.uint8]) -> NDArray[np.uint8]:
    """Converts H x W pixels, or H x W x C with one or three channels, to H x W x 3."""
    planes = pixels[:, :, np.newaxis] if pixels.ndim == 2 else pixels
    if planes.ndim != 3 or planes.shape[2] not in (1, 3):
        raise ValueError(f"its pixels have the shape {pixels.shape}, with neither 1 nor 3 channels")
    return planes if planes.shape[2] == 3 else planes.repeat(3, axis=2)

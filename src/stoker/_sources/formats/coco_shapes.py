"""Checks COCO's segmentations. pycocotools trusts them, and a bad one can kill the process."""

import operator
import re
from typing import Any

import numpy as np

from stoker._codecs import pillow

# Each run is a few characters of five bits, of which all but the last have a sixth bit set.
_PACKED_RUNS = re.compile(r"([P-o]{0,5}[0-O])+")
# In pixels: how far a polygon may lie outside its image, and how long its outline may be.
_MAX_OUTSIDE, _MAX_OUTLINE = 1 << 16, 1 << 22


def check(shape: Any, height: int, width: int) -> None:
    """Raises ValueError, TypeError or KeyError unless it is a shape in an image of that size."""
    if min(height, width) <= 0 or height * width > min(pillow.pixel_limit(), 1 << 31):
        raise ValueError(f"its image cannot be {width} x {height}")
    if isinstance(shape, list):
        for polygon in shape:
            _check_polygon(polygon, max(height, width) + _MAX_OUTSIDE)
    elif shape["size"] != [height, width]:
        raise ValueError(f"its size is {shape['size']}, and its image's {[height, width]}")
    elif not _are_runs(shape["counts"], height * width):
        raise ValueError("its run lengths do not fill the image")


def _check_polygon(polygon: Any, farthest: int) -> None:
    if not isinstance(polygon, list):
        raise ValueError("a polygon is no list")
    outline = sum(map(abs, map(operator.sub, polygon, polygon[2:])))
    if not (outline < _MAX_OUTLINE and max(map(abs, polygon), default=0) < farthest):
        raise ValueError("a polygon lies far outside its image")


def _are_runs(counts: Any, pixels: int) -> bool:
    if isinstance(counts, str):
        counts = _unpacked(counts) if _PACKED_RUNS.fullmatch(counts) else []
    return all(type(count) is int and count >= 0 for count in counts) and sum(counts) == pixels


def _unpacked(text: str) -> Any:
    """A run's last character has a sign. From the fourth on, runs are stored as differences."""
    digits = np.frombuffer(text.encode(), np.uint8).astype(np.int64) - ord("0")
    ends = np.flatnonzero(digits < 32)
    starts = np.append(0, ends[:-1] + 1)
    shifts = 5 * (np.arange(len(digits)) - np.repeat(starts, ends + 1 - starts))
    digits[ends] -= 2 * (digits[ends] & 16)
    runs = np.add.reduceat(np.where(digits < 32, digits, digits - 32) << shifts, starts)
    for first in (1, 2):
        runs[first::2] = runs[first::2].cumsum()
    return runs.tolist()

"""The pickled batches of CIFAR and cuda-convnet: a dict with "data" and "labels"."""

import math
from typing import Any

import numpy as np
from numpy.typing import NDArray

from stoker._sources import unpickling, zips
from stoker._sources.pixels import as_bytes
from stoker._storage.storage import decompressed

Batch = dict[str, Any]


def read_batch(raw: bytes) -> Batch:
    """The first cuda-convnet could gzip or zip its files, and left their names as they were."""
    if raw.startswith(b"PK\3\4"):
        raw = zips.InMemory(raw).read("data")
    return unpickling.with_text_keys(unpickling.measured(decompressed(raw)))


def field(batch: Batch, name: str) -> Any:
    if name not in batch:
        raise ValueError(f"it has no {name!r}, only {', '.join(map(repr, batch))}")
    return batch[name]


def image_shape(values: int) -> tuple[int, int, int] | None:
    """Channels, height and width. No number is both a square and three times one."""
    for channels in (3, 1):
        if values and channels * (side := math.isqrt(values // channels)) ** 2 == values:
            return channels, side, side
    return None


def is_in_columns(data: np.ndarray, count: int | None, values: int | None, usually: bool) -> bool:
    """By the number of labels or the values in an image; where both axes fit, as is usual."""
    fits = [
        count in (None, data.shape[axis]) and values in (None, data.shape[1 - axis])
        for axis in range(2)
    ]
    if not any(fits):
        expected = f"{count or 'some'} images" + (f" of {values} values" if values else "")
        raise ValueError(f"expected {expected}; its data has the shape {data.shape}")
    return usually if all(fits) else fits[1]


def planes(rows: np.ndarray) -> NDArray[np.uint8]:
    """N x C x H x W, from a row for each image."""
    if (shape := image_shape(rows.shape[1])) is None:
        raise ValueError(f"{rows.shape[1]} values make no square image, in colour or in grey")
    return as_bytes(rows).reshape(len(rows), *shape)


def flat_labels(labels: Any) -> NDArray[np.int64]:
    values = np.asarray(labels).reshape(-1)
    if not np.array_equal(whole := values.astype(np.int64), values):
        raise ValueError("its labels are not whole numbers")
    return whole

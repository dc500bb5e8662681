"""Finds the samples of a dataset that have exactly the same pixels, whatever their files' bytes."""

import hashlib
from collections.abc import Iterator, Sequence
from functools import partial
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from stoker._base.errors import sample_error
from stoker._base.progress import progress
from stoker._cli.data import Split
from stoker._cli.samples import SampleReader, name_of, windows


class Copy(NamedTuple):
    split: Split
    number: int
    name: str
    label: int | None  # if its target is one


def equal_images(
    splits: Sequence[Split], hints: Sequence[NDArray[np.int64]], threads: int
) -> Iterator[list[Copy]]:
    """Yields each group of equal images, in the order of the splits and of their samples.

    `hints` has a number for each sample of each split, which is the same for equal images, or 0 to
    leave the sample out. Only the samples that share theirs with another are decoded.
    """
    values, counts = np.unique(np.concatenate(hints), return_counts=True)
    repeated = values[(counts > 1) & (values != 0)]
    groups: dict[bytes, list[Copy]] = {}
    for split, own in zip(splits, hints, strict=True):
        suspects = np.flatnonzero(np.isin(own, repeated)).tolist()
        with (
            SampleReader(split.source, threads) as reader,
            progress(f"Comparing {split.title}", len(suspects), transient=True) as advance,
        ):
            for window in windows(suspects):
                for digest, copy in reader.map(partial(_identified, split, reader), window):
                    groups.setdefault(digest, []).append(copy)
                    advance(1)
    return (group for group in groups.values() if len(group) > 1)


def _identified(split: Split, reader: SampleReader, index: int) -> tuple[bytes, Copy]:
    try:
        image, target, name = reader.record(index)
        pixels, _ = reader.pixels(image)
    except Exception as error:  # It could be read a moment ago.
        raise sample_error(index, name_of(split.source, index), error) from error
    digest = hashlib.sha256(repr(pixels.shape).encode())
    digest.update(np.ascontiguousarray(pixels).data)
    label = int(target) if isinstance(target, int | np.integer) and target >= 0 else None
    return digest.digest(), Copy(split, index, name, label)

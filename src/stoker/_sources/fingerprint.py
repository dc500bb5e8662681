"""Recognises a dataset again, wherever it has been moved to."""

import hashlib
import zlib
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from stoker._sources.index_map import IndexMap, Joined, Selected, Whole
from stoker._sources.source_set import SourceSet
from stoker._sources.stored import Stored

_PROBES = 4
_CHUNK = 1 << 14
# Of more than a chunk, only this many entries are hashed, since millions would take seconds.
_SPOT_CHECKS = 1 << 10


@dataclass(frozen=True)
class Fingerprint:
    size: int
    listing: (
        str | None
    )  # a hash of the relative paths, labels and subsets' indices, if there are any
    probes: tuple[int | None, ...]  # checksums of a few images; None for one that cannot be read

    def difference(self, saved: "Fingerprint") -> str | None:
        """Why a state with the `saved` fingerprint is not from this data; None if it is."""
        if saved.size != self.size:
            return f"it was saved for {saved.size} samples, and this dataset has {self.size}"
        if saved.listing and self.listing and saved.listing != self.listing:
            return "the file names, their order, their labels or the subset taken differ"
        # Repairing a damaged file must not invalidate a checkpoint, so one match is enough.
        pairs = [pair for pair in zip(saved.probes, self.probes, strict=False) if None not in pair]
        if len(pairs) > 1 and all(ours != theirs for ours, theirs in pairs):
            return f"the contents differ in all {len(pairs)} images compared"
        return None


def take_fingerprint(
    size: int, index_map: IndexMap | None, source_set: SourceSet | None, in_full: bool
) -> Fingerprint:
    """States of format version 1 have their listing hashed `in_full`."""
    try:
        listing = _hash_index_map(index_map, source_set, in_full) if index_map else None
    except (TypeError, IndexError):  # A Subset may have keys that are not positions.
        listing = None
    if source_set is None:
        return Fingerprint(size, listing, ())
    indices = sorted({size * i // _PROBES for i in range(_PROBES)}) if size else []
    return Fingerprint(size, listing, tuple(_checksum(source_set, index) for index in indices))


def _hash_index_map(index_map: IndexMap, source_set: SourceSet | None, in_full: bool) -> str | None:
    if isinstance(index_map, Whole):
        source = source_set.sources[index_map.part] if source_set else None
        return _hash_listing(source, in_full) if isinstance(source, Stored) else None
    inners = index_map.inners if isinstance(index_map, Joined) else [index_map.inner]
    described = [(inner.size, _hash_index_map(inner, source_set, in_full)) for inner in inners]
    digest = hashlib.sha256(repr(described).encode())
    if isinstance(index_map, Selected):
        for chunk in _chunks(index_map.size, in_full):
            digest.update(index_map.inner_indices(np.array(chunk)).astype("<i8").tobytes())
    return digest.hexdigest()[:32]


def _hash_listing(source: Stored, in_full: bool) -> str:
    digest = hashlib.sha256()
    for chunk in _chunks(len(source), in_full):
        names, targets = source.listing(chunk)
        digest.update(b"\0".join(names))
        # Other kinds of target have no form that is sure to be the same in the next process.
        labels = [target if isinstance(target, int | np.integer) else -1 for target in targets]
        labels = [label if -(1 << 63) <= label < 1 << 63 else -1 for label in labels]
        digest.update(np.array(labels, "<i8").tobytes())
    return digest.hexdigest()[:32]


def _chunks(size: int, in_full: bool) -> list[Sequence[int]]:
    if in_full or size <= _CHUNK:
        return [range(start, min(start + _CHUNK, size)) for start in range(0, size, _CHUNK)]
    return [[(size - 1) * i // (_SPOT_CHECKS - 1) for i in range(_SPOT_CHECKS)]]


def _checksum(source_set: SourceSet, index: int) -> int | None:
    try:
        source, row = source_set.locate([index]).place(0)
        image = source.record(row).image
        return zlib.crc32(image.tobytes() if isinstance(image, np.ndarray) else image)
    except Exception:  # A bad sample is reported with its batch; it must not block a checkpoint.
        return None

"""Recognises a dataset again, wherever it has been moved to."""

import contextlib
import hashlib
import itertools
import operator
import os
import weakref
import zlib
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import torch

from stoker._sources.arrays import Arrays, targets_of
from stoker._sources.index_map import IndexMap, Joined, Selected, Whole
from stoker._sources.source_set import SourceSet
from stoker._sources.stored import FileSource, Stored, StoredDataset

_PROBES = 4
_CHUNK = 1 << 14
_SPOT_CHECKS = 1 << 10
# A subset that is a longer range than this is hashed by its bounds.
_MAX_EXPANDED_RANGE = 1 << 27
_WHY = (
    ". If the files are unchanged, an earlier release may have read them differently. For that "
    "reading, pass stoker.open extensions= ImageFolder's endings if there are other images, "
    "classes= a split's own sorted names if it lacks some, numbered=False if the folders are "
    "numbers, or labels='folders' or 'none' if there is a label file. To go on with the data as "
    "it is now, use set_epoch"
)


@dataclass(frozen=True)
class Fingerprint:
    """What packs and all versions of the loader's state store about a dataset.

    `listing` is a hash of relative paths, integer labels and the indices of subsets. In a state of
    version 2 it covers only 1,024 rows of a large dataset, and `Digests` cover the others.
    `probes` are the checksums of a few images, with None for one that cannot be read.
    """

    size: int
    listing: str | None
    probes: tuple[int | None, ...]

    def difference(self, saved: "Fingerprint") -> str | None:
        """Returns why `saved` is not a fingerprint of this data, or None if it is."""
        if saved.size != self.size:
            return f"it was saved for {saved.size} samples, and this dataset has {self.size}{_WHY}"
        if saved.listing and self.listing and saved.listing != self.listing:
            return "the file names, their order, their labels or the subset taken differ" + _WHY
        # Repairing a damaged file must not invalidate a checkpoint, so one match is enough.
        pairs = [pair for pair in zip(saved.probes, self.probes, strict=False) if None not in pair]
        if len(pairs) > 1 and all(ours != theirs for ours, theirs in pairs):
            return f"the contents differ in all {len(pairs)} images compared"
        return None


class Digests(NamedTuple):
    """Hashes of every row. Each is None if the dataset does not show such data without loading."""

    paths: str | None = None  # with the indices of subsets
    labels: str | None = None

    def difference(self, saved: "Digests") -> str | None:
        if saved.paths and self.paths and saved.paths != self.paths:
            return "the file names, their order or the subset taken differ"
        if saved.labels and self.labels and saved.labels != self.labels:
            return "the labels differ"
        return None


# The datasets that `stoker.open` returns cannot be edited, so each is hashed once.
_digests_of: "weakref.WeakKeyDictionary[StoredDataset, Digests]" = weakref.WeakKeyDictionary()


def hash_rows(index_map: IndexMap, source_set: SourceSet | None, in_full: bool) -> str | None:
    """Returns a fingerprint's `listing`, for which no image is read."""
    try:
        return _hash_index_map(index_map, source_set, in_full)
    except (TypeError, IndexError):  # A Subset may have keys that are not positions.
        return None


def take_fingerprint(
    size: int, index_map: IndexMap | None, source_set: SourceSet | None, in_full: bool
) -> Fingerprint:
    """Packs and states of version 1 have their listing hashed `in_full`."""
    listing = hash_rows(index_map, source_set, in_full) if index_map else None
    if source_set is None:
        return Fingerprint(size, listing, ())
    indices = sorted({size * i // _PROBES for i in range(_PROBES)}) if size else []
    return Fingerprint(size, listing, tuple(_checksum(source_set, index) for index in indices))


def take_digests(index_map: IndexMap | None, source_set: SourceSet | None) -> Digests:
    if index_map is None:
        return Digests()
    if isinstance(index_map, Whole):
        return _source_digests(source_set.sources[index_map.part] if source_set else None)
    inners = index_map.inners if isinstance(index_map, Joined) else [index_map.inner]
    paths, labels = zip(*(take_digests(inner, source_set) for inner in inners), strict=True)
    chosen = _index_bytes(index_map.indices) if isinstance(index_map, Selected) else b""
    return Digests(
        _short(hashlib.sha256(repr(paths).encode() + chosen)) if chosen or any(paths) else None,
        _short(hashlib.sha256(repr(labels).encode())) if any(labels) else None,
    )


def _index_bytes(indices: Any) -> bytes:
    if isinstance(indices, range) and len(indices) > _MAX_EXPANDED_RANGE:
        return repr(indices).encode()
    if isinstance(indices, range):
        indices = np.arange(indices.start, indices.stop, indices.step)
    return b"".join(_canonical(indices))


def _source_digests(source: Any) -> Digests:
    if isinstance(source, Arrays):
        chunks = (targets_of(source)[c.start : c.stop] for c in _all_chunks(len(source)))
        return _digests((None, targets) for targets in chunks)
    if isinstance(source, StoredDataset):
        if source not in _digests_of:
            _digests_of[source] = _digests(_listings(source))
        return _digests_of[source]
    return _digests(_listings(source)) if isinstance(source, Stored) else Digests()


def _listings(source: Stored) -> Iterator[tuple[bytes, Any]]:
    """Yields the relative paths, each after a NUL, and the targets of one chunk after another."""
    prefix = b"\0" + os.fsencode(os.path.join(source.root, ""))
    for chunk in _all_chunks(len(source)):
        if isinstance(source, FileSource) and type(source).listing is FileSource.listing:
            # These are the names that `listing` gives, in a fraction of its time.
            paths, targets = source.locate(chunk)
            yield (b"\0" + _joined(paths)).replace(prefix, b"\0"), targets
        else:
            names, targets = source.listing(chunk)
            yield b"\0" + b"\0".join(names), targets


def _joined(paths: list[Any]) -> bytes:
    try:
        return b"\0".join(paths) if isinstance(paths[0], bytes) else os.fsencode("\0".join(paths))
    except TypeError:  # They are Path objects, or of mixed types.
        return b"\0".join(map(os.fsencode, paths))


def _digests(chunks: Iterator[tuple[bytes | None, Any]]) -> Digests:
    paths, labels, has_paths, has_labels = hashlib.sha256(), hashlib.sha256(), False, False
    for names, targets in chunks:
        paths.update(names or b"")
        has_paths |= names is not None
        if not all(map(operator.is_, targets, itertools.repeat(None))):
            labels.update(b"".join(_canonical(targets)))
            has_labels = True
    return Digests(_short(paths) if has_paths else None, _short(labels) if has_labels else None)


def _canonical(value: Any) -> Iterator[bytes]:
    """Yields bytes that are equal for equal numbers and text, whatever type they are held in.

    Other objects have no form that is sure to be the same in the next process, and are left out.
    """
    if isinstance(value, torch.Tensor):
        value = value.detach().cpu()
        value = (value.double() if value.is_floating_point() else value).to_dense().numpy()
    if isinstance(value, list | tuple) and value and isinstance(value[0], int | float | np.number):
        with contextlib.suppress(ValueError, TypeError, RuntimeError):  # They are of mixed kinds.
            numbers = np.array(value)
            value = numbers if numbers.dtype.kind in "biuf" else value
    if isinstance(value, int | float | np.number | np.bool_):
        value = np.array(value)
    if isinstance(value, np.ndarray) and value.dtype.kind in "biuf":
        yield value.astype("<f8" if value.dtype.kind == "f" else "<i8", copy=False).tobytes()
    elif isinstance(value, str):
        yield value.encode(errors="surrogatepass") + b"\0"
    elif isinstance(value, Mapping):
        yield from _canonical(sorted(value.items(), key=lambda item: str(item[0])))
    elif isinstance(value, list | tuple) or (isinstance(value, np.ndarray) and value.ndim):
        for item in value:
            yield from _canonical(-1 if item is None else item)


def _short(digest: Any) -> str:
    return str(digest.hexdigest()[:12])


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
        labels = [target if isinstance(target, int | np.integer) else -1 for target in targets]
        labels = [label if -(1 << 63) <= label < 1 << 63 else -1 for label in labels]
        digest.update(np.array(labels, "<i8").tobytes())
    return digest.hexdigest()[:32]


def _chunks(size: int, in_full: bool) -> Sequence[Sequence[int]]:
    if in_full or size <= _CHUNK:
        return _all_chunks(size)
    return [[(size - 1) * i // (_SPOT_CHECKS - 1) for i in range(_SPOT_CHECKS)]]


def _all_chunks(size: int) -> list[range]:
    return [range(start, min(start + _CHUNK, size)) for start in range(0, size, _CHUNK)]


def _checksum(source_set: SourceSet, index: int) -> int | None:
    try:
        source, row = source_set.locate([index]).place(0)
        image = source.record(row).image
        return zlib.crc32(image.tobytes() if isinstance(image, np.ndarray) else image)
    except Exception:  # A bad sample is reported with its batch; it must not block a checkpoint.
        return None

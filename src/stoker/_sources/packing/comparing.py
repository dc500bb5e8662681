"""Tells whether a pack still matches a dataset, and reads few of its images to do so."""

import functools
import hashlib
import json
import zlib
from concurrent.futures import ThreadPoolExecutor
from typing import Any, NamedTuple

import numpy as np

from stoker._base.errors import sample_error, sample_label
from stoker._base.indices import Indices
from stoker._codecs import pillow
from stoker._sources.arrays import as_rgb
from stoker._sources.containers.container import Container, taken
from stoker._sources.formats import packed
from stoker._sources.packing.samples import plain_target
from stoker._sources.source import Record, Source
from stoker._sources.source_set import Locations, SourceSet
from stoker._sources.stored import Stored
from stoker._storage import local
from stoker._storage.cache import tables
from stoker._storage.cache.tables import Table

_SAMPLES_AT_ONCE = 1024
_ALWAYS_READ = 64
_THREADS = 16  # On a network, a `stat` mostly waits.
_UNKNOWN = -1


class Pack(NamedTuple):
    source: Source
    table: Table
    path: str  # of its database


class _Known(NamedTuple):
    """What is known about one sample. If that leaves doubt, the sample is read."""

    target: str | None = None  # as JSON, in which NaN equals itself
    size: int = _UNKNOWN
    checksum: int = _UNKNOWN
    is_in_doubt: bool = False


def file_versions(source_set: SourceSet) -> list[str]:
    """Hashes the files' versions for each run of samples. Call it before they are read."""
    with ThreadPoolExecutor(_THREADS) as pool:
        return list(pool.map(functools.partial(_versions, source_set), _runs(source_set)))


def difference(source_set: SourceSet, pack: Pack, versions: list[str]) -> str | None:
    """Returns the first difference from a pack that has as many samples, or None.

    Samples are read unless their files have the `versions` that were packed, or that an earlier
    comparison has found equal to the pack.
    """
    key = f"compared with {pack.path} {local.file_version(pack.path)}"
    equal = {*pack.table["packed"].get("versions", ()), *(tables.load(key) or {}).get("equal", ())}
    are_new = [version not in equal for version in versions]
    pool = ThreadPoolExecutor(_THREADS)
    try:
        compare = functools.partial(_first_difference, source_set, pack)
        why = next(filter(None, pool.map(compare, _runs(source_set), are_new)), None)
    finally:
        pool.shutdown(wait=False, cancel_futures=True)
    if why is None and any(are_new):
        tables.save(key, {"equal": versions})
    return why


def _runs(source_set: SourceSet) -> list[Indices]:
    size = source_set.index_map.size
    return np.split(np.arange(size), range(_SAMPLES_AT_ONCE, size, _SAMPLES_AT_ONCE))


def _versions(source_set: SourceSet, indices: Indices) -> str:
    locations, version_at = source_set.locate(indices), functools.cache(local.file_version)
    versions: list[Any] = [int(indices[0]), locations.parts.tolist(), locations.rows.tolist()]
    for part, slots in locations.groups():
        source, rows = locations.sources[part], locations.rows[slots]
        if isinstance(source, Container):
            for file in source.unfetched_batch(rows).files:
                versions.append(
                    version_at(file.path)
                    if type(file.storage) is local.LocalStorage
                    else file.version
                )
        elif isinstance(source, Stored):
            versions += map(version_at, source.record_batch(rows.tolist()).paths)
    return hashlib.sha256(repr(versions).encode()).hexdigest()[:16]


def _first_difference(
    source_set: SourceSet, pack: Pack, indices: Indices, are_new: bool
) -> str | None:
    locations, known = source_set.locate(indices), dict[int, _Known]()
    for part, slots in locations.groups():
        rows = locations.rows[slots].tolist()
        some = _known_without_reading(locations.sources[part], rows, are_new)
        known.update(zip(slots.tolist(), some, strict=True))
    spans, targets = pack.table["spans"][indices], taken(packed.targets_of(pack.table), indices)
    step = -(-source_set.index_map.size // _ALWAYS_READ)
    for slot, index in enumerate(indices.tolist()):
        what = _what_differs(known[slot], targets[slot], spans[slot])
        if not what and (known[slot].is_in_doubt or index % step == 0):
            image, target, _ = _record(locations, slot, index)
            what = _what_differs(_of_record(image, target), targets[slot], spans[slot])
            what = what or ("image" if _pixels_differ(image, pack, index) else None)
        if what:
            return f"the {what} of {sample_label(index, locations.name(slot))} differs"
    return None


def _record(locations: Locations, slot: int, index: int) -> Record:
    source, row = locations.place(slot)
    try:
        return source.record(row)
    except Exception as error:
        raise sample_error(index, locations.name(slot), error) from error


def _what_differs(ours: _Known, target: Any, span: np.void) -> str | None:
    if ours.target not in (None, json.dumps(plain_target(target))):
        return "target"
    is_same = ours.size in (_UNKNOWN, span["size"])
    return None if is_same and ours.checksum in (_UNKNOWN, span["checksum"]) else "image"


def _known_without_reading(source: Source, rows: list[int], are_new: bool) -> list[_Known]:
    if not isinstance(source, Stored):
        return [_Known(is_in_doubt=True)] * len(rows)
    if not isinstance(source, Container):
        targets = source.record_batch(rows).targets
        return [_Known(_as_json(target), is_in_doubt=are_new) for target in targets]
    batch = source.unfetched_batch(np.array(rows, np.int64))
    return [
        _Known(_as_json(target), checksum=checksum, is_in_doubt=are_new and checksum == _UNKNOWN)
        for target, checksum in zip(batch.targets, batch.table["checksum"].tolist(), strict=True)
    ]


def _of_record(image: Any, target: Any) -> _Known:
    if isinstance(image, bytes):
        return _Known(_as_json(target), len(image), zlib.crc32(image))
    return _Known(_as_json(target))


def _pixels_differ(image: Any, pack: Pack, index: int) -> bool:
    """Compares decoded pixels: some are stored as PNG, whose bytes depend on the encoder."""
    if isinstance(image, bytes):
        return False
    stored = pack.source.record(index).image
    if isinstance(stored, bytes):
        return not np.array_equal(as_rgb(image), np.asarray(pillow.rgb_image(stored)))
    return not np.array_equal(image, stored)


def _as_json(target: Any) -> str | None:
    """Returns None for a placeholder, whose real target is known only once the record is read."""
    try:
        return None if target is None else json.dumps(plain_target(target))
    except TypeError:
        return None

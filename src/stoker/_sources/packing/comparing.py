"""Tells whether a pack still matches a dataset, and reads few of its images to do so."""

import functools
import json
import os
import zlib
from concurrent.futures import ThreadPoolExecutor
from typing import Any, NamedTuple

import numpy as np

from stoker._base.errors import sample_error, sample_label
from stoker._base.indices import Indices
from stoker._codecs import pillow
from stoker._sources.arrays import as_rgb
from stoker._sources.container import taken
from stoker._sources.formats import packed
from stoker._sources.packing.samples import plain_target
from stoker._sources.source import Record, Source
from stoker._sources.source_set import Locations, SourceSet
from stoker._sources.stored import FilePath, Stored
from stoker._storage.cache.tables import Table

_SAMPLES_AT_ONCE = 1024
_ALWAYS_READ = 64
_THREADS = 16  # On a network, a `stat` mostly waits.
_UNKNOWN = -1


class Pack(NamedTuple):
    source: Source
    table: Table
    written: int  # in nanoseconds, as a file's time


class _Known(NamedTuple):
    """What is known about one sample. If that leaves doubt, the sample is read."""

    target: str | None = None  # as JSON, in which NaN equals itself
    size: int = _UNKNOWN
    checksum: int = _UNKNOWN
    is_in_doubt: bool = False


def difference(source_set: SourceSet, pack: Pack) -> str | None:
    """Returns the first difference from a pack that has as many samples, or None."""
    size = source_set.index_map.size
    parts = np.split(np.arange(size), range(_SAMPLES_AT_ONCE, size, _SAMPLES_AT_ONCE))
    pool = ThreadPoolExecutor(_THREADS)
    try:
        found = pool.map(functools.partial(_first_difference, source_set, pack), parts)
        return next(filter(None, found), None)
    finally:
        pool.shutdown(wait=False, cancel_futures=True)


def _first_difference(source_set: SourceSet, pack: Pack, indices: Indices) -> str | None:
    locations, known = source_set.locate(indices), dict[int, _Known]()
    for part, slots in locations.groups():
        some = _known_without_reading(
            locations.sources[part], locations.rows[slots].tolist(), pack.written
        )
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


def _known_without_reading(source: Source, rows: list[int], written: int) -> list[_Known]:
    if not isinstance(source, Stored):
        return [_Known(is_in_doubt=True)] * len(rows)
    if source.is_remote:  # A record batch would start to fetch them.
        return [_Known(_as_json(target)) for target in source.listing(rows)[1]]
    record_batch, stat = source.record_batch(rows), functools.cache(_size_and_time)
    spans = [None] * len(rows) if record_batch.spans is None else record_batch.spans.tolist()
    containers = [file.path for file in getattr(record_batch, "files", ())] or record_batch.paths
    known = []
    columns = record_batch.targets, record_batch.paths, containers, spans
    for target, path, container, span in zip(*columns, strict=True):
        _, length, inner_size, checksum, _, _ = span or [_UNKNOWN] * 6
        size, modified = stat(path) if path else (_UNKNOWN, stat(container)[1])
        if path and length >= 0:
            size = inner_size
        is_in_doubt = checksum == _UNKNOWN and not 0 < modified < written
        known.append(_Known(_as_json(target), size, checksum, is_in_doubt))
    return known


def _size_and_time(path: FilePath) -> tuple[int, int]:
    try:
        stat = os.stat(path)
    except OSError:  # Reading it will say why.
        return _UNKNOWN, _UNKNOWN
    # A program can put the modification time back, but not the change time.
    return stat.st_size, max(stat.st_mtime_ns, stat.st_ctime_ns)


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

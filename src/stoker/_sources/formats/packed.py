"""Reads the database that `stoker.pack` writes.

Version 1 of the format is an LMDB database with no pickle in it. It has these keys:

- `stoker` is JSON with the `version`, the number of `samples`, the `classes`, the `shape` of raw
  pixels, the names' common start `origin`, the fingerprint of the `source`, `targets_stay_whole`,
  the `shards` that start the names if there were several, a hash of the files' `versions` for every
  1,024 samples, `targets_are_rows` if they are float32 arrays such as multi-hot rows, `upright` if
  EXIF orientation is applied, and the CRC-32 of each of the `chunks`.
- `chunk/%012d` is JSON for 4,096 samples: their `names`, `targets`, `sizes` and CRC-32 `checksums`.
- `image/%012d` is the original file, of that size, followed by its seek index and that index's
  checksum if it has one. Arrays of one `shape` are stored as raw pixels, and other pixels as PNG.
"""

import math
import os
import re
import zlib
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from stoker._base import limits
from stoker._base.errors import ChoiceNeeded, printable, reading
from stoker._base.strings import Strings
from stoker._codecs.wide import checked_value_range
from stoker._sources.arrays import Arrays, NamedArrays
from stoker._sources.classes import Classes, as_map, names_of, with_classes
from stoker._sources.containers.container import Column, Container
from stoker._sources.containers.lmdb_pages import Value
from stoker._sources.containers.spans import Contents, make_spans, unframed
from stoker._sources.targets import JsonColumn, Vectors
from stoker._storage.cache.tables import Table
from stoker._storage.location import Location
from stoker._storage.storage import Blob

VERSION = 1
FACTS_KEY = b"stoker"
SAMPLES_IN_A_CHUNK = 4096
_FACTS: dict[str, Any] = {
    "samples": int,
    "classes": list,
    "shape": list | None,
    "origin": str,
    "targets_stay_whole": bool,
}


def image_key(index: int) -> bytes:
    return b"image/%012d" % index


def chunk_key(number: int) -> bytes:
    return b"chunk/%012d" % number


class Packed(Container):
    """A pack. Its samples keep their names, so a loader's state fits the source and the pack."""

    origin = ""
    shard_paths: frozenset[bytes] = frozenset()  # They start the names, if there were several.

    def listing(self, rows: Sequence[int]) -> tuple[list[bytes], list[Any]]:
        names, targets = super().listing(rows)
        prefix = self.origin.encode(errors="surrogateescape")
        if not self.shard_paths:
            return [name.removeprefix(prefix) for name in names], targets
        return list(map(self._within_shard, names)), targets

    def _within_shard(self, name: bytes) -> bytes:
        ends = (slash.end() for slash in re.finditer(b"/", name))
        return name[next((end for end in ends if name[:end] in self.shard_paths), 0) :]


def scan(values: dict[bytes, Value], read: Callable[[Value], bytes]) -> Table:
    facts = limits.from_json(read(values[FACTS_KEY]))
    if facts["version"] > VERSION:
        raise ValueError(f"it has version {facts['version']} of the format; upgrade stoker")
    _check_facts(facts)
    columns: dict[str, list[Any]] = {"names": [], "targets": [], "sizes": [], "checksums": []}
    for number, checksum in enumerate(facts["chunks"]):
        key = chunk_key(number)
        if key not in values or zlib.crc32(chunk := read(values[key])) != checksum:
            raise ValueError(f"the record {key!r} is missing or damaged")
        for name, column in limits.from_json(chunk).items():
            columns[name] += column
    if {len(column) for column in columns.values()} != {facts["samples"]}:
        raise ValueError(f"it does not describe {facts['samples']:,} samples, as it says")
    keys = [image_key(index) for index in range(facts["samples"])]
    if missing := [key for key in keys if key not in values]:
        raise ValueError(f"the record {missing[0]!r} is missing")
    spans = make_spans(
        [values[key].offset for key in keys],
        [values[key].size for key in keys],
        size=columns["sizes"],
        checksum=columns["checksums"],
    )
    if (spans["size"] < 0).any() or (spans["size"] > spans["length"]).any():
        raise ValueError("a record is shorter than its image")
    if facts["shape"] and set(columns["sizes"]) != {math.prod(facts["shape"])}:
        raise ValueError(f"its images do not have the shape {facts['shape']}")
    return {
        "packed": facts,
        "spans": spans,
        "names": Strings.of(columns["names"]),
        "targets": _stored_targets(columns["targets"], facts),
    }


def _stored_targets(targets: list[Any], facts: dict[str, Any]) -> np.ndarray | Strings:
    if facts.get("targets_are_rows") is True:
        return np.array(targets, np.float32).reshape(len(targets), -1)
    are_labels = all(type(target) is int and abs(target) < 1 << 63 for target in targets)
    return np.array(targets, np.int64) if are_labels else JsonColumn.strings_of(targets)


def _check_facts(facts: dict[str, Any]) -> None:
    """Checks the pack's description of itself, which no checksum covers."""
    for name, kind in _FACTS.items():
        if not isinstance(facts.get(name, ...), kind):
            raise ValueError(f"the record {FACTS_KEY!r} is damaged at {name!r}")
    if not all(isinstance(facts.get(name, []), list) for name in ("shards", "versions")):
        raise ValueError(f"the record {FACTS_KEY!r} is damaged at 'shards' or 'versions'")
    shape = [1, 1, 1] if facts["shape"] is None else facts["shape"]
    is_shape = all(type(side) is int and side > 0 for side in shape) and shape[2:] in ([1], [3])
    if not is_shape or not all(isinstance(name, str) for name in facts["classes"]):
        raise ValueError(f"the record {FACTS_KEY!r} is damaged at 'shape' or 'classes'")
    os.fsencode(facts["origin"])  # It has to be the start of a name.


def open(location: Location, blob: Blob, table: Table, classes: Classes | None) -> Packed | Arrays:
    facts = table["packed"]
    targets, names = targets_of(table), facts["classes"]
    if isinstance(targets, np.ndarray) and classes is not None:
        targets, names = with_classes(location, targets, names, classes)
    if isinstance(targets, Vectors) and classes and names_of(as_map(classes)) != names:
        raise ChoiceNeeded(f"{printable(location)} has other classes; pack with that classes=")
    if facts["shape"]:
        all_targets = targets.take(np.arange(facts["samples"]))
        return NamedArrays(
            location, _pixels(location, blob, table), all_targets, names, layout="NHWC"
        )
    contents = Contents(table["spans"], table["names"], [blob], ["", ""])
    source = Packed(location, contents, targets, names, remark="packed, with its seek indexes")
    source.origin = facts["origin"]
    source.shard_paths = frozenset(os.fsencode(str(start)) for start in facts.get("shards", ()))
    source.upright = facts.get("upright") is True
    source.value_range = checked_value_range(facts.get("value_range"))
    return source


def targets_of(table: Table) -> Column:
    if isinstance(targets := table["targets"], np.ndarray):
        return Vectors(targets) if targets.ndim == 2 else targets
    return JsonColumn(targets, table["packed"]["targets_stay_whole"])


def _pixels(location: Location, blob: Blob, table: Table) -> np.ndarray:
    pixels = np.empty((len(table["spans"]), *table["packed"]["shape"]), np.uint8)
    with blob.open() as file:
        for index, span in enumerate(table["spans"]):
            with reading(f"{location} (sample {index})"):
                file.seek(span["offset"])
                data = unframed(file.read(span["length"]), span, location)
                pixels[index] = np.frombuffer(data, np.uint8).reshape(pixels.shape[1:])
    return pixels

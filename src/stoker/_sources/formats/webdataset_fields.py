"""Targets other than labels, decoded from the members that lie around a sample's image."""

import io
import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
from numpy.lib import format as npy

from stoker._base import limits
from stoker._sources import unpickling, zips
from stoker._sources.formats.webdataset_groups import (
    NUMBERS,
    TEXTS,
    Numbers,
    ending,
)
from stoker._sources.targets import Fields, whole
from stoker._storage.cache.tables import Table


def _array(data: bytes) -> np.ndarray:
    """NumPy makes room for whatever the header announces."""
    major, _ = npy.read_magic(file := io.BytesIO(data))
    shape, _, kind = (npy.read_array_header_1_0 if major == 1 else npy.read_array_header_2_0)(file)
    if not kind.hasobject and math.prod(shape) * max(kind.itemsize, 1) > len(data):
        raise ValueError(f"it is too short for an array of shape {shape}")
    return npy.read_array(io.BytesIO(data))


def _arrays(data: bytes) -> dict[str, Any]:
    archive = zips.InMemory(data)
    return {name.removesuffix(".npy"): _array(archive.read(name)) for name in archive.names}


_DECODERS: dict[str, Callable[[bytes], Any]] = {
    **dict.fromkeys(NUMBERS, int),
    **dict.fromkeys(TEXTS, bytes.decode),
    **dict.fromkeys(("json", "jsn"), limits.from_json),
    **dict.fromkeys(("pyd", "pkl", "pickle"), unpickling.measured),
    "npy": _array,
    "npz": _arrays,
}


class Companions(NamedTuple):
    """Of one shard's samples. All are rows of its table."""

    url: str
    table: Table
    images: Numbers
    firsts: Numbers  # the member at which each span starts
    others: Numbers
    owners: Numbers  # for each of the others, its sample


class _Note(NamedTuple):
    """Where in a span's bytes its members are."""

    image: slice
    fields: dict[str, slice]
    only: str | bool  # the field that is the target, if that is not a dict
    identity: dict[str, str]


@dataclass(frozen=True)
class Notes:
    shards: list[Companions]
    ends: Numbers
    only: str | bool

    def take(self, rows: Numbers) -> list[_Note]:
        numbers = np.searchsorted(self.ends, rows, side="right").tolist()
        # Negative rows count from a shard's end.
        inside = (rows - self.ends[numbers]).tolist()
        return [self._note(self.shards[n], row) for n, row in zip(numbers, inside, strict=True)]

    def _note(self, shard: Companions, row: int) -> _Note:
        table, row = shard.table, row + len(shard.images)
        offsets, sizes = table["offsets"], table["sizes"]
        start = int(offsets[shard.firsts[row]])

        def part(member: int) -> slice:
            return slice(at := int(offsets[member]) - start, at + int(sizes[member]))

        low, high = shard.owners.searchsorted((row, row + 1))
        fields = {table["fields"][table["kinds"][m]]: part(m) for m in shard.others[low:high]}
        identity = {}
        if not self.only:
            name = table["names"].texts([shard.images[row]])[0]
            dots = table["fields"][table["kinds"][shard.images[row]]].count(".") + 1
            identity = {"__key__": name.rsplit(".", dots)[0], "__url__": shard.url}
        return _Note(part(shard.images[row]), fields, self.only, identity)


def unwrap(data: bytes, note: _Note) -> tuple[bytes, Any]:
    values = {field: _decoded(field, data[part]) for field, part in note.fields.items()}
    if not isinstance(note.only, str):
        return data[note.image], Fields(values | note.identity)
    missing: Any = "" if ending(note.only) in TEXTS else {}
    return data[note.image], whole(values.get(note.only, missing))


def _decoded(field: str, data: bytes) -> Any:
    try:
        return _DECODERS.get(ending(field), bytes)(data)
    except Exception as error:
        raise ValueError(f"its field {field!r} cannot be read: {error}") from error

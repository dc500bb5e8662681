"""Finds the finished samples of a batch, and tells when one is out of date."""

import os
import zlib
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple

from stoker._base.indices import Indices, checked_indices
from stoker._engine.cache.samples import UNREACHABLE, Packed, Samples, Stamp
from stoker._engine.marking import tags_of
from stoker._sampling.fixed_seeds import FixedSeeds
from stoker._sources.index_map import IndexMap
from stoker._sources.source import Source
from stoker._sources.stored import FileSource


class Entry(NamedTuple):
    number: int
    stamp: Stamp
    found: Packed | None


@dataclass(frozen=True)
class Replayed:
    samples: Samples
    frozen: FixedSeeds
    index_map: IndexMap
    sources: tuple[Source | str, ...]  # by part; text for a dataset that makes its own samples

    def entries(self, keys: Indices | list[Any]) -> list[Entry]:
        pairs = zip(self.frozen.numbers(keys).tolist(), self._stamps(keys), strict=True)
        return [Entry(number, stamp, self.samples.find(number, stamp)) for number, stamp in pairs]

    def _stamps(self, keys: Indices | list[Any]) -> Iterator[Stamp]:
        parts, rows = self.index_map.resolve(checked_indices(keys, self.index_map.size))
        for part, row, tag in zip(parts, rows.tolist(), tags_of(parts, rows).tolist(), strict=True):
            source = self.sources[part]
            yield _of_file(source, row, tag) if isinstance(source, FileSource) else Stamp(tag, 0)


def _of_file(source: FileSource, row: int, tag: int) -> Stamp:
    (name,), (target,) = source.listing([row])
    tag ^= zlib.crc32(name + (b" %d" % target if isinstance(target, int) else b""))
    try:
        status = os.stat(os.path.join(os.fsencode(source.root), name))
    except OSError:
        return Stamp(tag, UNREACHABLE)
    return Stamp(tag, abs(hash((status.st_ino, status.st_size, status.st_mtime_ns))) >> 1)

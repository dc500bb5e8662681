"""The sources inside a dataset, and where a batch's samples are in them."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from stoker._base.errors import portable, transient_error
from stoker._base.indices import Indices, checked_indices
from stoker._sources.arrays import Arrays, rows_of
from stoker._sources.index_map import IndexMap
from stoker._sources.source import Record, SerialSource, Source
from stoker._sources.stored import RecordBatch, Stored


class NoLongerCached(Exception):
    """A record was not read because a cache had it, and now it has not. It has to be read again."""


@dataclass(frozen=True)
class Locations:
    """Where the samples of a batch are: for each slot, the number of a source and a row in it."""

    sources: Sequence[Source] | Mapping[int, Source]
    parts: Indices
    rows: Indices
    marks: Indices | None = None  # For a cache: each record's number, tag, and if it is a file.
    held: NDArray[np.bool_] | None = None  # Whether the cache has it, so it need not be fetched.

    @property
    def has_users_source(self) -> bool:
        return any(isinstance(self.sources[part], SerialSource) for part, _ in self.groups())

    def groups(self) -> Iterator[tuple[int, Indices]]:
        """Yields the number of each source, with the slots of its samples."""
        if len(self.sources) == 1:
            return iter([(int(self.parts[0]), np.arange(len(self.rows)))])
        return (
            (part, np.flatnonzero(self.parts == part)) for part in np.unique(self.parts).tolist()
        )

    def place(self, slot: int) -> tuple[Source, int]:
        return self.sources[int(self.parts[slot])], int(self.rows[slot])

    def name(self, slot: int) -> str:
        """Returns a sample's name, or an empty string if only its record has that."""
        source, row = self.place(slot)
        return source.name(row) if isinstance(source, Stored | RecordBatch) else ""

    def with_record_batches(self) -> "Locations":
        """Puts a RecordBatch in place of each stored source, and starts remote reads."""
        return self._replaced(_record_batch)

    def detached(self) -> "Locations":
        """Returns a copy that can be read without touching the dataset or its handles."""
        return self.with_record_batches()._replaced(_portable_copy)

    def _replaced(self, narrow: Callable[[Source, Indices, list[bool]], Source]) -> "Locations":
        """`narrow` returns the source itself, or a new one of just those rows."""
        sources, rows = {}, self.rows.copy()
        for part, slots in self.groups():
            held = [False] * len(slots) if self.held is None else self.held[slots].tolist()
            sources[part] = narrow(self.sources[part], self.rows[slots], held)
            if sources[part] is not self.sources[part]:
                rows[slots] = np.arange(len(slots))
        return replace(self, sources=sources, rows=rows)


@dataclass(frozen=True)
class SourceSet:
    """The sources inside a dataset, and the map from its indices to their rows."""

    sources: tuple[Source, ...]
    index_map: IndexMap

    @property
    def is_all_stored(self) -> bool:
        return all(isinstance(source, Stored) for source in self.sources)

    @property
    def has_users_source(self) -> bool:
        return any(isinstance(source, SerialSource) for source in self.sources)

    @property
    def is_remote(self) -> bool:
        return any(isinstance(source, Stored) and source.is_remote for source in self.sources)

    def some_names(self) -> list[str]:
        """Returns the names of a few samples from all over the dataset. Some may be empty."""
        size = self.index_map.size
        try:
            locations = self.locate(np.linspace(0, size - 1, min(size, 16), dtype=np.int64))
            return list(map(locations.name, range(len(locations.rows))))
        except Exception:
            return []  # The error belongs to that sample's batch.

    def locate(self, keys: Indices | list[Any]) -> Locations:
        indices = checked_indices(keys, self.index_map.size)
        return Locations(self.sources, *self.index_map.resolve(indices))


@dataclass(frozen=True)
class _Records:
    outcomes: list[Record | Exception]

    def __len__(self) -> int:
        return len(self.outcomes)

    def record(self, index: int) -> Record:
        if isinstance(outcome := self.outcomes[index], Exception):
            raise outcome
        return outcome


def _record_batch(source: Source, rows: Indices, held: list[bool]) -> Source:
    return source.record_batch(rows.tolist(), held) if isinstance(source, Stored) else source


def _portable_copy(source: Source, rows: Indices, held: list[bool]) -> Source:
    if isinstance(source, RecordBatch):
        return source.settled()
    if isinstance(source, Arrays):
        return rows_of(source, rows)
    lost = NoLongerCached("the cache no longer has it")
    pairs = zip(rows.tolist(), held, strict=True)
    return _Records([lost if is_held else _outcome(source, row) for row, is_held in pairs])


def _outcome(source: Source, row: int) -> Record | Exception:
    try:
        return source.record(row)
    except Exception as error:
        return portable(transient_error(error) or error)  # Pickling drops the causes.

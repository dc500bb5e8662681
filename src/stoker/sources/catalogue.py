"""The sources inside a data set, and where a batch's samples are in them."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from stoker.errors import passing_fault, portable
from stoker.sources.arrangement import Arrangement, Indices, checked_indices
from stoker.sources.arrays import Arrays, rows_of
from stoker.sources.source import Record, Source
from stoker.sources.stored import Excerpt, Stored


@dataclass(frozen=True)
class Located:
    """For each slot of a batch, the number of a source and a row of that."""

    sources: Sequence[Source] | Mapping[int, Source]
    parts: Indices
    rows: Indices

    def groups(self) -> Iterator[tuple[int, Indices]]:
        """Each part, with its slots."""
        if len(self.sources) == 1:
            return iter([(int(self.parts[0]), np.arange(len(self.rows)))])
        return (
            (part, np.flatnonzero(self.parts == part)) for part in np.unique(self.parts).tolist()
        )

    def place(self, slot: int) -> tuple[Source, int]:
        return self.sources[int(self.parts[slot])], int(self.rows[slot])

    def name(self, slot: int) -> str:
        """Empty unless it is known without the record."""
        source, row = self.place(slot)
        return source.name(row) if isinstance(source, Stored | Excerpt) else ""

    def excerpted(self) -> "Located":
        """With an excerpt in place of each stored source. Remote samples start to be fetched."""
        return self._replaced(
            lambda s, rows: s.excerpt(rows.tolist()) if isinstance(s, Stored) else s
        )

    def detached(self) -> "Located":
        """For another process, which then never touches the data set or its handles."""
        return self.excerpted()._replaced(_portable_copy)

    def _replaced(self, replace: Callable[[Source, Indices], Source]) -> "Located":
        """`replace` returns the source itself, or a new one of just those rows."""
        sources, rows = {}, self.rows.copy()
        for part, slots in self.groups():
            sources[part] = replace(self.sources[part], self.rows[slots])
            if sources[part] is not self.sources[part]:
                rows[slots] = np.arange(len(slots))
        return Located(sources, self.parts, rows)


@dataclass(frozen=True)
class Catalogue:
    sources: tuple[Source, ...]
    arrangement: Arrangement

    @property
    def is_all_stored(self) -> bool:
        return all(isinstance(source, Stored) for source in self.sources)

    @property
    def is_remote(self) -> bool:
        return any(isinstance(source, Stored) and source.is_remote for source in self.sources)

    def locate(self, keys: Indices | list[Any]) -> Located:
        indices = checked_indices(keys, self.arrangement.size)
        return Located(self.sources, *self.arrangement.resolve(indices))


@dataclass(frozen=True)
class _Records:
    outcomes: list[Record | Exception]

    def __len__(self) -> int:
        return len(self.outcomes)

    def record(self, index: int) -> Record:
        if isinstance(outcome := self.outcomes[index], Exception):
            raise outcome
        return outcome


def _portable_copy(source: Source, rows: Indices) -> Source:
    if isinstance(source, Excerpt):
        return source.settled()
    if isinstance(source, Arrays):
        return rows_of(source, rows)
    return _Records([_outcome(source, row) for row in rows.tolist()])


def _outcome(source: Source, row: int) -> Record | Exception:
    try:
        return source.record(row)
    except Exception as error:
        return portable(passing_fault(error) or error)  # Pickling drops the causes.

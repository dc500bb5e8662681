"""The sources inside a data set, and where a batch's samples are in them."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from stoker.errors import passing_fault, portable
from stoker.sources.arrangement import Arrangement, Indices, checked_indices
from stoker.sources.arrays import Arrays, rows_of
from stoker.sources.source import FilePath, FileSource, Record, Source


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

    def detached(self) -> "Located":
        """For another process, which then never touches the data set or its handles."""
        sources, rows = {}, np.empty_like(self.rows)
        for part, slots in self.groups():
            sources[part] = _excerpt(self.sources[part], self.rows[slots])
            rows[slots] = np.arange(len(slots))
        return Located(sources, self.parts, rows)


@dataclass(frozen=True)
class Catalogue:
    sources: tuple[Source, ...]
    arrangement: Arrangement

    @property
    def has_only_files(self) -> bool:
        return all(isinstance(source, FileSource) for source in self.sources)

    def locate(self, keys: Indices | list[Any]) -> Located:
        indices = checked_indices(keys, self.arrangement.size)
        return Located(self.sources, *self.arrangement.resolve(indices))


@dataclass(frozen=True)
class _Files(FileSource):
    paths: list[FilePath]
    targets: list[Any]

    def __len__(self) -> int:
        return len(self.paths)

    def locate(self, indices: Sequence[int]) -> tuple[list[FilePath], list[Any]]:
        return [self.paths[i] for i in indices], [self.targets[i] for i in indices]


@dataclass(frozen=True)
class _Records:
    outcomes: list[Record | Exception]

    def __len__(self) -> int:
        return len(self.outcomes)

    def record(self, index: int) -> Record:
        if isinstance(outcome := self.outcomes[index], Exception):
            raise outcome
        return outcome


def _excerpt(source: Source, rows: Indices) -> Source:
    if isinstance(source, FileSource):
        return _Files(*source.locate(rows.tolist()))
    if isinstance(source, Arrays):
        return rows_of(source, rows)
    return _Records([_outcome(source, row) for row in rows.tolist()])


def _outcome(source: Source, row: int) -> Record | Exception:
    try:
        return source.record(row)
    except Exception as error:
        return portable(passing_fault(error) or error)  # Pickling drops the causes.

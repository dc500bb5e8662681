"""Millions of short strings in two flat arrays."""

import os
from collections.abc import Iterable, Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

Rows = Sequence[int] | NDArray[np.integer]


@dataclass(frozen=True, eq=False)
class Strings:
    """Unlike a list, they stay small, and stay shared after a fork."""

    data: bytes
    starts: NDArray[np.int64]  # and where the last one ends

    @classmethod
    def of(cls, items: Iterable[str | bytes]) -> "Strings":
        encoded = list(map(os.fsencode, items))
        return cls(b"".join(encoded), np.cumsum([0, *map(len, encoded)], dtype=np.int64))

    @classmethod
    def joined(cls, parts: Sequence["Strings"]) -> "Strings":
        bases = np.cumsum([0, *(len(part.data) for part in parts)], dtype=np.int64)
        starts = [part.starts[:-1] + base for part, base in zip(parts, bases, strict=False)]
        return cls(b"".join(part.data for part in parts), np.concatenate([*starts, bases[-1:]]))

    def __len__(self) -> int:
        return len(self.starts) - 1

    def take(self, rows: Rows) -> list[bytes]:
        at, data = np.asarray(rows, np.int64), self.data
        bounds = zip(self.starts[at].tolist(), self.starts[at + 1].tolist(), strict=True)
        return [data[start:stop] for start, stop in bounds]

    def texts(self, rows: Rows) -> list[str]:
        return list(map(os.fsdecode, self.take(rows)))

"""A compact list of strings, for datasets with millions of paths or captions."""

import io
import os
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from itertools import islice
from typing import Any

import numpy as np
from numpy.typing import NDArray

Rows = Sequence[int] | NDArray[np.integer]

_CHUNK, _COMPARED = 4096, 1 << 18


@dataclass(frozen=True, eq=False)
class Strings:
    """Strings in two flat arrays. Unlike a list, they stay shared between forked workers."""

    data: bytes
    starts: NDArray[np.int64]  # with one more entry, for the end of the last string

    @classmethod
    def of(cls, items: Iterable[str | bytes]) -> "Strings":
        """Encodes strings as file names, a chunk at a time, so an iterator needs little memory."""
        data, lengths, rest = io.BytesIO(), io.BytesIO(), iter(items)
        lengths.write(bytes(8))
        while chunk := list[Any](islice(rest, _CHUNK)):
            kinds = set(map(type, chunk))
            if kinds == {str} and (text := "".join(chunk)).isascii():
                data.write(text.encode())
            else:
                chunk = chunk if kinds == {bytes} else list(map(os.fsencode, chunk))
                data.write(b"".join(chunk))
            lengths.write(np.fromiter(map(len, chunk), np.int64, len(chunk)).data)
        return cls(data.getvalue(), np.frombuffer(lengths.getbuffer(), np.int64).cumsum())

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

    def start_with(self, prefix: bytes) -> NDArray[np.bool_]:
        """Tells which strings have the prefix, with no Python for each."""
        found, size = np.diff(self.starts) >= len(prefix), len(prefix)
        if found.any():
            heads = np.ndarray(len(self.data) - size + 1, f"V{size}", self.data, strides=1)
            for first in range(0, len(self), _COMPARED):
                some = found[first : first + _COMPARED]
                some[some] = heads[self.starts[first : first + len(some)][some]] == np.void(prefix)
        return found

    def texts(self, rows: Rows) -> list[str]:
        return list(map(os.fsdecode, self.take(rows)))

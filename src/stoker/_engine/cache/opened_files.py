"""The cache of the JPEG files that the user's own code opens.

Nothing says which files a sample will open, or how many. So a record is found by the file itself,
and not by the sample's index.
"""

import io
import os
import stat
import struct
from typing import IO, NamedTuple

import numpy as np

from stoker import _core
from stoker._engine.cache.settings import LEVELS, Level
from stoker._engine.cache.stores import StoreFile
from stoker._storage.local import seconds_to_settle

# A record of a file's bytes starts with its tag, and with the size and the times that the file had.
_PREFACE = struct.Struct("<QQQQ")
_WORD = (1 << 64) - 1


class FileCache(NamedTuple):
    """What a worker is sent so that it can use the cache."""

    file: StoreFile
    level: Level


class OpenedFiles:
    """One worker's use of a FileCache.

    The level "encoded" finds a file by its inode, and spares its read while the file is unchanged.
    The other levels find it by a hash of its bytes, wherever those came from, and spare decoding.
    """

    def __init__(self, cache: FileCache, simd: str) -> None:
        self.store = cache.file.store
        self.level = LEVELS.index(cache.level)
        self._keeps_bytes = cache.level == "encoded"
        self._simd = simd
        self._hits = self._misses = 0

    def key(self, content: bytes) -> tuple[int, int] | None:
        """Returns the number and the tag under which the core keeps what it makes of a file."""
        return None if self._keeps_bytes else self._key_of(content)

    def read(self, file: IO[bytes]) -> bytes:
        """Returns all the bytes of an open file."""
        status = _status(file) if self._keeps_bytes else None
        key = status and self._key_of(b"%d %d" % (status.st_dev, status.st_ino))
        if status is None or key is None:
            return _read(file)
        number, tag = key
        preface = _preface(tag, status)
        if (record := self.store.find(number)) is not None:
            if record[: _PREFACE.size].tobytes() == preface:
                self._hits += 1
                return record[_PREFACE.size :].tobytes()
            del record  # Its room is given back only once nothing reads it.
            self.store.drop(number)
        self._misses += 1
        # A file that has only just been written could change again and keep its times.
        is_settled, content = not seconds_to_settle(status), _read(file)
        if is_settled and len(content) == status.st_size:
            self.store.put(number, [np.frombuffer(part, np.uint8) for part in (preface, content)])
        return content

    def take_counts(self) -> tuple[int, int]:
        """Returns the hits and the misses of `read` since the last call."""
        counts, self._hits, self._misses = (self._hits, self._misses), 0, 0
        return counts

    def _key_of(self, identity: bytes) -> tuple[int, int] | None:
        start, tag = _core.digest(self._simd, identity)
        number = self.store.number_for(start, tag)
        return None if number < 0 else (number, tag)


def _status(file: IO[bytes]) -> os.stat_result | None:
    """Returns None for a wrapper such as GzipFile, whose bytes are not those of its descriptor."""
    if type(file) is not io.BufferedReader or type(file.raw) is not io.FileIO:
        return None
    status = os.fstat(file.fileno())
    return status if stat.S_ISREG(status.st_mode) else None


def _preface(tag: int, status: os.stat_result) -> bytes:
    times = (status.st_mtime_ns & _WORD, status.st_ctime_ns & _WORD)
    return _PREFACE.pack(tag, status.st_size, *times)


def _read(file: IO[bytes]) -> bytes:
    file.seek(0)
    return file.read()

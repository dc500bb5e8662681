"""The interface of a storage, files at a known version, and compressed files."""

import bz2
import contextlib
import gzip
import io
import lzma
import zlib
from collections.abc import Callable, Iterator
from typing import IO, Any, NamedTuple, Protocol

from stoker._base import limits
from stoker._base.errors import FileChanged
from stoker._base.urls import shown

_READ_AHEAD = 4 << 20
_BZIP2_BLOCK = _PIECE = 1 << 20
_COMPRESSIONS: dict[bytes, Callable[[IO[bytes]], Any]] = {
    b"\x1f\x8b\x08": gzip.open,
    b"BZh": bz2.open,
    b"\xfd7zXZ\0": lzma.open,
}


class Entry(NamedTuple):
    """What a storage knows about a file or a folder."""

    name: str
    is_folder: bool
    size: int = -1  # -1 if it is unknown
    version: str = ""  # changes with the content; empty if unknown
    stamp: int = 0  # as in the core's Span; 0 if it is not to be checked
    has_ranges: bool = True  # If not, it has to be downloaded before parts of it are read.


class Reader(Protocol):
    """What a blob's bytes are read from."""

    def read(self, blob: "Blob", offset: int, length: int) -> bytes:
        """Reads a range. A negative `length` reads the whole file, within the size of a record."""

    def open(self, blob: "Blob") -> IO[bytes]: ...


class Storage(Reader, Protocol):
    """A local or remote file system."""

    def stat(self, path: str) -> Entry | None: ...

    def entries(self, path: str, most: int | None = None) -> list[Entry]:
        """Lists a folder. The entries' sizes and versions may be missing."""

    def join(self, path: str, name: str) -> str: ...


class Blob(NamedTuple):
    """A file as it was when the dataset was opened. Its path may hold a secret."""

    storage: Reader
    path: str
    size: int = -1
    version: str = ""
    stamp: int = 0

    def __repr__(self) -> str:
        return f"Blob({shown(self.path)!r}, size={self.size})"

    def read(self, offset: int = 0, length: int = -1) -> bytes:
        if 0 <= self.size < offset + length:
            raise cut_off(self.size, offset + length)
        return checked(self.storage.read(self, offset, length), offset, length) if length else b""

    def open(self) -> IO[bytes]:
        return self.storage.open(self)


class Stream(io.RawIOBase):
    """A file object that reads just what it is asked for."""

    def __init__(self, blob: Blob) -> None:
        self._blob = blob
        self._position = 0

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = io.SEEK_SET, /) -> int:
        self._position = max(0, offset + (0, self._position, self._blob.size)[whence])
        return self._position

    def read(self, size: int = -1, /) -> bytes:
        left = max(0, self._blob.size - self._position)
        length = left if size < 0 else min(size, left)
        data = self._blob.read(self._position, length) if length else b""
        self._position += length
        return data

    def readall(self) -> bytes:
        return self.read()

    def readinto(self, buffer: memoryview, /) -> int:  # type: ignore[override]
        data = self.read(len(buffer))
        buffer[: len(data)] = data
        return len(data)


def buffered(blob: Blob) -> IO[bytes]:
    return io.BufferedReader(Stream(blob), _READ_AHEAD)


def is_compressed(head: bytes) -> bool:
    return head.startswith(tuple(_COMPRESSIONS))


def pieces(file: IO[bytes], size: int = _PIECE) -> Iterator[bytes]:
    """Decompresses a gzip, bzip2 or xz file, piece by piece."""
    room = limits.Unpacking(file.seek(0, io.SEEK_END))
    file.seek(0)
    head = file.read(8)
    file.seek(0)
    with next(how for magic, how in _COMPRESSIONS.items() if head.startswith(magic))(file) as plain:
        while piece := plain.read(size):
            room.spend(len(piece))
            yield piece


def decompressed(data: bytes) -> bytes:
    """Decompresses the data if it is compressed, and returns it as it is otherwise."""
    if not is_compressed(data):
        return data
    plain = io.BytesIO()
    plain.writelines(pieces(io.BytesIO(data)))
    return plain.getvalue()


def first_bytes(blob: Blob, count: int) -> bytes:
    """The start of a file, decompressed if need be. A damaged file gives as much as it can."""
    head = blob.read(0, min(blob.size, count))
    if head.startswith(b"BZh"):  # It gives nothing before it has read a whole block.
        head = blob.read(0, min(blob.size, _BZIP2_BLOCK))
    if not is_compressed(head):
        return head
    found, data = pieces(io.BytesIO(head), 512), b""
    with contextlib.suppress(OSError, EOFError, zlib.error, lzma.LZMAError):
        while len(data) < count and (more := next(found, b"")):
            data += more
    return data[:count]


def checked(data: bytes, offset: int, length: int) -> bytes:
    if len(data) < length:
        raise cut_off(offset + len(data), offset + length)
    return data


def cut_off(size: int, needed: int) -> ValueError:
    return ValueError(f"the file is cut off: it has {size:,} bytes, and {needed:,} are needed")


def changed() -> FileChanged:
    return FileChanged("the file has changed since the dataset was opened; open it again")

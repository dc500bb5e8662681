"""Files in the cache folder that are checked at every read: unpacked containers and copies.

Such a file is its data, and then a checksum for each block. csrc/cache/checksums.h defines them.
"""

import contextlib
import io
import os
from typing import IO

from stoker import _core
from stoker._base.errors import printable
from stoker._storage.cache.folder import file_name
from stoker._storage.local import LocalStorage
from stoker._storage.storage import Blob, Stream

_CHECKSUM_BYTES = 8


class LostCacheFile(ValueError):
    """A file in the cache folder was deleted or damaged, and has to be made again."""


def key_of(path: str) -> int:
    """Returns the key of a file's checksums. It is negative, as the core's Span expects."""
    return -1 - (int(file_name(os.path.basename(path)), 16) >> 1)


def stored_size(size: int) -> int:
    """Returns the size of the file that holds this much data."""
    return size + _CHECKSUM_BYTES * -(-size // _core.CHECKSUM_BLOCK)


def checksums(path: str, data: bytes, offset: int = 0) -> bytes:
    """Returns the checksums of data that starts a block, at that offset in the file."""
    return _core.block_checksums(key_of(path), offset // _core.CHECKSUM_BLOCK, data)


def read_checked(path: str, offset: int = 0, length: int = -1) -> bytes:
    """Reads a range of the data, or all of it. A damaged file is deleted."""
    try:
        descriptor = os.open(path, os.O_RDONLY | os.O_NONBLOCK)
    except FileNotFoundError:
        raise LostCacheFile(f"its cached copy {printable(path)} has been deleted") from None
    try:
        status = os.fstat(descriptor)
        data = _core.read_checksummed(descriptor, status.st_size, key_of(path), offset, length)
        if data is not None:
            return data
        with contextlib.suppress(OSError):
            if os.path.samestat(os.stat(path), status):  # Another job may have replaced it.
                os.remove(path)
    finally:
        os.close(descriptor)
    raise LostCacheFile(f"its cached copy {printable(path)} is damaged")


class ChecksummedStorage(LocalStorage):
    """The storage of a Blob that is such a file. The Blob's size is that of the data."""

    def __init__(self, hold: object = None) -> None:
        self._hold = hold

    def __reduce__(self) -> tuple[type["ChecksummedStorage"], tuple[()]]:
        """Blobs go to the workers with every batch, and a hold each time would be slow."""
        return ChecksummedStorage, ()

    def read(self, blob: Blob, offset: int, length: int) -> bytes:
        return read_checked(blob.path, offset, length)

    def open(self, blob: Blob) -> IO[bytes]:
        return io.BufferedReader(Stream(blob), 8 * _core.CHECKSUM_BLOCK)

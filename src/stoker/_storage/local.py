"""Local files, and how to tell whether one is still the same file."""

import itertools
import os
import stat
import time
from typing import IO

from stoker import _core
from stoker._base import limits
from stoker._storage.storage import Blob, Entry, changed

# What `file_version` returns for a file that is missing. No existing file has this version.
UNREACHABLE = _core.UNREACHABLE


class LocalStorage:
    """The storage of paths that the operating system can open."""

    def stat(self, path: str) -> Entry | None:
        try:
            status = os.stat(path)
        except (FileNotFoundError, NotADirectoryError):
            return None
        is_folder = stat.S_ISDIR(status.st_mode)
        return Entry("", is_folder, status.st_size, version_of(status), _stamp(status))

    def entries(self, path: str, most: int | None = None) -> list[Entry]:
        with os.scandir(path) as found:
            return [Entry(entry.name, is_folder(entry)) for entry in itertools.islice(found, most)]

    def join(self, path: str, name: str) -> str:
        return os.path.join(path, name)

    def read(self, blob: Blob, offset: int, length: int) -> bytes:
        with self.open(blob) as file:
            status = os.fstat(file.fileno())
            if length < 0:  # A device has the size 0, and may have no end.
                limits.check_record(length := status.st_size)
            if offset:
                file.seek(offset)
            data = file.read(min(length, max(0, status.st_size - offset))) or b""
            # A write sets the file's times first, so this also sees one that overlapped the read.
            if blob.stamp and _stamp(os.fstat(file.fileno())) != blob.stamp:
                raise changed()
            return data

    def open(self, blob: Blob) -> IO[bytes]:
        return open(blob.path, "rb", opener=_open_without_blocking)


LOCAL = LocalStorage()


def read_file(path: str | bytes) -> bytes:
    return Blob(LOCAL, os.fsdecode(path)).read()


def is_folder(entry: os.DirEntry[str]) -> bool:
    try:
        return entry.is_dir()
    except OSError:  # It is a link that cannot be followed.
        return False


def file_version(path: str | bytes) -> int:
    """Returns the version that a cache keeps a file's sample under, or UNREACHABLE."""
    return _core.version_at(path)


def version_of(status: os.stat_result) -> str:
    """Returns the version of a file or a folder as text."""
    return str(_stamp(status))


def current_stamp(path: str) -> int:
    """Returns the stamp that a Blob of this file would get now, or UNREACHABLE."""
    try:
        return _stamp(os.stat(path))
    except OSError:
        return UNREACHABLE


def seconds_to_settle(status: os.stat_result) -> float:
    """Returns for how long a further change could fall on the same clock tick, and go unnoticed."""
    tick = 0.02 if status.st_ctime_ns % 10**9 else 2.0
    return min(tick, max(0.0, status.st_ctime + tick - time.time()))


def _stamp(status: os.stat_result) -> int:
    """csrc/base/file.h defines it. A time beyond the year 2262 wraps around, as it does there."""
    modified = (status.st_mtime_ns + (1 << 63)) % (1 << 64) - (1 << 63)
    return _core.file_version(status.st_ino, status.st_size, modified, status.st_ctime_ns)


def _open_without_blocking(path: str, flags: int) -> int:
    """A pipe under an image's name then reads as empty, instead of hanging."""
    return os.open(path, flags | os.O_NONBLOCK)

"""What has been found out about a folder or a container, kept so that it opens at once."""

import contextlib
import glob
import json
import math
import os
import shutil
import tempfile
import zipfile
from collections.abc import Callable
from typing import IO, Any

import numpy as np
from filelock import FileLock
from numpy.lib.format import read_array, read_array_header_1_0, read_magic

from stoker._base.errors import DataError, cause_of, printable
from stoker._base.strings import Strings
from stoker._storage.cache.folder import cache_folder, file_name, writable_folder
from stoker._storage.local import LOCAL
from stoker._storage.storage import Blob

# Each value is an array, Strings, or something that JSON can hold.
Table = dict[str, Any]

# Raised whenever a table of any format changes its meaning. Older ones are then built again.
_VERSION = 2


class Unpacked:
    """A file in the cache, for what cannot be read at random where it is. Made on first use."""

    def __init__(self, path: str) -> None:
        self.path = path
        self.size = 0
        self._file: IO[bytes] | None = None

    def add(self, data: bytes | memoryview) -> int:
        """Returns its offset."""
        try:
            self._file = self._file or open(self.path + ".partial", "wb")  # noqa: SIM115
            written = self._file.write(data)
            self._file.flush()
        except OSError as error:
            raise DataError(
                f"cannot unpack into {printable(os.path.dirname(self.path))}: {cause_of(error)}; "
                "set STOKER_CACHE_DIR to a disk with room"
            ) from error
        self.size += written
        return self.size - written

    def reopened(self) -> IO[bytes]:
        """To read what has been added."""
        return open(self._file.name if self._file else os.devnull, "rb")

    def finish(self) -> None:
        if self._file:
            os.fsync(self._file.fileno())
            os.replace(self._file.name, self.path)

    def close(self) -> None:
        if self._file:
            with contextlib.suppress(OSError):
                self._file.close()
            with contextlib.suppress(OSError):
                os.remove(self._file.name)


def saved(identity: str, version: str, build: Callable[[Unpacked], Table], *, source: str = "", verify: bool = False) -> Table:
    """The table of something at one version. Of several ranks one builds it, and the others wait.

    Its "unpacked" is the path and the size of what `build` has unpacked, if anything.
    """
    if table := _current(identity, version):
        return table
    stem = os.path.join(writable_folder("tables"), file_name(identity))
    with contextlib.ExitStack() as stack:
        with contextlib.suppress(OSError):  # A full disk must not keep a dataset from opening.
            stack.enter_context(FileLock(stem + ".lock"))
        if table := _current(identity, version):
            return table
        for outdated in glob.glob(glob.escape(stem) + ".*.unpacked*"):
            os.remove(outdated)
        unpacked = Unpacked(f"{stem}.{file_name(version)}.unpacked")
        stack.callback(unpacked.close)
        table = build(unpacked)
        unpacked.finish()
        table |= {"version": version, "unpacked": unpacked.size and [unpacked.path, unpacked.size]}
        save(identity, table)
        return table


def unpacked_blob(table: Table) -> Blob:
    return Blob(LOCAL, *(table["unpacked"] or (os.devnull, 0)))


def load(identity: str) -> Table | None:
    """None if there is none, or if it is damaged, which the archive's checksums show."""
    try:
        with zipfile.ZipFile(_path(identity)) as archive:
            _check_members(archive, os.path.getsize(_path(identity)))
            table: Table = json.loads(archive.read("facts"))
            arrays = {name: _array(archive, name + ".npy") for name in table.pop("arrays")}
            for name in table.pop("strings"):
                table[name] = Strings(archive.read(name), arrays.pop(name + ".starts"))
    except Exception:
        return None
    return table | arrays


def save(identity: str, table: Table) -> None:
    """Failing to save costs only time."""
    strings = {name: value for name, value in table.items() if isinstance(value, Strings)}
    arrays: Table = {name: value for name, value in table.items() if isinstance(value, np.ndarray)}
    facts = {name: table[name] for name in table.keys() - strings.keys() - arrays.keys()}
    arrays |= {name + ".starts": value.starts for name, value in strings.items()}
    facts |= {"strings": [*strings], "arrays": [*arrays]}
    path = _path(identity)
    with contextlib.suppress(OSError):
        os.makedirs(os.path.dirname(path), exist_ok=True)
        # What a killed process has left. A live one that loses its draft has only lost a race.
        for earlier in glob.glob(glob.escape(path) + ".*"):
            shutil.rmtree(earlier, ignore_errors=True)
        parent, start = os.path.split(path + ".")
        with tempfile.TemporaryDirectory(dir=parent, prefix=start) as folder:
            np.savez(draft := os.path.join(folder, "draft.npz"), **arrays)
            with zipfile.ZipFile(draft, "a") as archive:  # As bytes, they load without a copy.
                archive.writestr("facts", json.dumps(facts))
                for name, value in strings.items():
                    archive.writestr(name, value.data)
            os.replace(draft, path)


def _check_members(archive: zipfile.ZipFile, size: int) -> None:
    """No checksum covers the directory, and zipfile claims as much memory as that says."""
    for member in archive.infolist():
        if member.compress_type != zipfile.ZIP_STORED or member.compress_size > size:
            raise ValueError("the archive's directory is damaged")


def _array(archive: zipfile.ZipFile, name: str) -> np.ndarray:
    """The checksum is only checked at the member's end, so the shape has to lead just there."""
    with archive.open(member := archive.getinfo(name)) as file:
        read_magic(file)
        shape, _, dtype = read_array_header_1_0(file)
        if file.tell() + math.prod(shape) * dtype.itemsize != member.compress_size:
            raise ValueError("the array's header is damaged")
        file.seek(0)
        return read_array(file)


def _path(identity: str) -> str:
    return os.path.join(cache_folder("tables"), f"{file_name(identity)}.v{_VERSION}.npz")


def _current(identity: str, version: str) -> Table | None:
    table = load(identity)
    if table is None or table["version"] != version:
        return None
    if table["unpacked"]:
        path, size = table["unpacked"]
        return table if os.path.isfile(path) and os.path.getsize(path) == size else None
    return table

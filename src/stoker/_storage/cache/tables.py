"""Saved tables: what a scan of a folder or a container has found, so that it opens at once.

An entry is `<identity>.<version>.npz`, and `.unpacked` beside it if the scan has unpacked data.
"""

import contextlib
import errno
import functools
import hashlib
import json
import math
import os
import secrets
import threading
import zipfile
from collections.abc import Callable
from pathlib import Path
from typing import IO, Any, NamedTuple

import numpy as np
from numpy.lib.format import read_array, read_array_header_1_0, read_magic, write_array

from stoker import _core
from stoker._base import urls
from stoker._base.errors import DataError, cause_of, printable
from stoker._base.strings import Strings
from stoker._storage.cache import checksummed, eviction
from stoker._storage.cache.folder import (
    TABLE_BUDGET,
    cache_folder,
    file_name,
    open_private,
    private_folder,
    size_of,
    spare_disk,
    table_budget,
    writable_folder,
)
from stoker._storage.cache.locks import Hold, exclusive
from stoker._storage.local import LOCAL
from stoker._storage.storage import Blob

# Each value is an array, Strings, or something that JSON can hold.
Table = dict[str, Any]

_PIECE = 1 << 20
_MAX_ALLOWANCE = 256 << 20
# The most that the zip and .npy headers of one member take.
_MEMBER_OVERHEAD = 512
_MOVE_THE_CACHE = "set STOKER_CACHE_DIR to a disk with room"


class UnpackedFile(NamedTuple):
    """A table's "unpacked" value. The file is not evicted while this or its Blob exists."""

    path: str
    size: int
    storage: checksummed.ChecksummedStorage


class Unpacked:
    """Writes what cannot be read at random where it is into the cache. The file is made on use."""

    def __init__(self, stem: str) -> None:
        self.path = stem + ".unpacked"
        self.size = 0
        self._stem = stem
        self._draft: _Draft | None = None
        self._pending = bytearray()  # It starts a block, and is not in the checksums yet.
        self._checksums = bytearray()

    def add(self, data: bytes | memoryview) -> int:
        """Appends the data, and returns its offset."""
        offset, before = self.size, len(self._pending)
        self._pending += data
        self.size += len(self._pending) - before
        if len(self._pending) >= _PIECE:
            self._flush(len(self._pending) // _core.CHECKSUM_BLOCK * _core.CHECKSUM_BLOCK)
        return offset

    def reopened(self) -> IO[bytes]:
        """Opens what has been added for reading. Nothing more may be added."""
        self._flush(len(self._pending))
        return open(self._draft.path if self._draft else os.devnull, "rb")

    def finish(self) -> None:
        """Gives the file its name. A power cut may leave it damaged, which the checksums show."""
        self._flush(len(self._pending))
        if self._draft:
            self._write(bytes(self._checksums))
            try:
                self._draft.publish(self.path)
            except FileNotFoundError:
                raise checksummed.LostCacheFile("the cache folder was deleted meanwhile") from None
            except OSError as error:
                raise self._error(error) from error

    def close(self) -> None:
        if self._draft:
            self._draft.close()

    def _flush(self, count: int) -> None:
        if data := bytes(memoryview(self._pending)[:count]):
            offset = self.size - len(self._pending)
            self._checksums += checksummed.checksums(self.path, data, offset)
            del self._pending[:count]
            self._write(data)

    def _write(self, data: bytes) -> None:
        try:
            _budget().spend(self._stem, len(data), is_needed=True, starts=not self._draft)
            self._draft = self._draft or _Draft(self._stem)
            self._draft.file.write(data)
            self._draft.file.flush()
        except FileNotFoundError:
            raise checksummed.LostCacheFile("the cache folder was deleted meanwhile") from None
        except OSError as error:
            raise self._error(error) from error

    def _error(self, error: OSError) -> DataError:
        remedy = "raise it" if isinstance(error, _OverBudget) else _MOVE_THE_CACHE
        folder = printable(os.path.dirname(self.path))
        return DataError(f"cannot unpack into {folder}: {cause_of(error)}; {remedy}")


def saved(
    identity: str,
    version: str,
    build: Callable[[Unpacked], Table],
    *,
    source: str = "",
    verify: bool = False,
) -> Table:
    """Returns the table of one version of some data. One rank builds it while the others wait.

    The table's "unpacked" is an UnpackedFile if `build` has unpacked anything, and otherwise None.

    Args:
        source: The local path of the data. Once that is gone, the entry is deleted.
        verify: Checks all unpacked data now, for a caller that will map the file.
    """
    name = _entry_name(identity, version)
    if table := _current(os.path.join(private_folder("tables"), name), verify):
        return table
    stem, hold = os.path.join(writable_folder("tables"), name), Hold(name)
    with exclusive(stem + ".lock"), contextlib.closing(Unpacked(stem)) as unpacked:
        if table := _current(stem, verify):
            return table
        table = build(unpacked)
        unpacked.finish()
        _write(stem, table | {"unpacked": unpacked.size}, source)
    file = UnpackedFile(unpacked.path, unpacked.size, checksummed.ChecksummedStorage(hold))
    return table | {"unpacked": file if file.size else None}


def unpacked_blob(table: Table) -> Blob:
    """Returns the data that was unpacked for a table, which may be empty."""
    if not (file := table["unpacked"]):
        return Blob(LOCAL, os.devnull, 0)
    name = os.path.basename(file.path)
    return Blob(file.storage, file.path, file.size, name, checksummed.key_of(file.path))


def hold_on(blob: Blob) -> Hold | None:
    """Returns a new hold on an unpacked file, or None for any other Blob."""
    return Hold(os.path.basename(blob.path).removesuffix(".unpacked")) if blob.stamp < 0 else None


def load(identity: str) -> Table | None:
    """Returns what `save` has stored, or None if that is missing or damaged."""
    return _read(_path(identity))


def save(identity: str, table: Table) -> None:
    """Stores a table that has no version. A failure costs only time, so it is not reported."""
    _write(os.path.join(private_folder("tables"), _entry_name(identity, "")), table, "")


def _entry_name(identity: str, version: str) -> str:
    return f"{file_name(identity)}.{file_name(f'{_code_version()} {version}')}"


@functools.cache
def _code_version() -> str:
    """Hashes the code that writes and reads tables, so that no other code ever reads one."""
    package, digest = Path(__file__).parents[2], hashlib.sha256()
    for part in ("_sources", "_storage"):
        for path in sorted((package / part).rglob("*.py")):
            digest.update(path.read_bytes())
    return digest.hexdigest()


def _path(identity: str) -> str:
    return os.path.join(cache_folder("tables"), _entry_name(identity, "") + ".npz")


def _current(stem: str, verify: bool) -> Table | None:
    if (table := _read(stem + ".npz")) is None:
        return None
    if not (size := table.get("unpacked")):
        return table | {"unpacked": None}
    path, hold = stem + ".unpacked", Hold(os.path.basename(stem))
    if size_of(path) != checksummed.stored_size(size):
        with contextlib.suppress(OSError):
            os.remove(path)
        return None
    try:
        for offset in range(0, size if verify else 0, _PIECE):
            checksummed.read_checked(path, offset, min(_PIECE, size - offset))
    except checksummed.LostCacheFile:
        return None
    return table | {"unpacked": UnpackedFile(path, size, checksummed.ChecksummedStorage(hold))}


def _read(path: str) -> Table | None:
    """Returns None if the file is missing or damaged, which the zip format's checksums show."""
    try:
        with zipfile.ZipFile(path) as archive:
            _check_members(archive, os.path.getsize(path))
            table: Table = json.loads(archive.read("facts"))
            arrays = {name: _array(archive, name + ".npy") for name in table.pop("arrays")}
            for name in table.pop("strings"):
                table[name] = Strings(archive.read(name), arrays.pop(name + ".starts"))
                # A member whose size and checksum are both zeroed passes as an empty one.
                if len(table[name].data) < table[name].starts[-1]:
                    return None
    except Exception:
        return None
    with contextlib.suppress(OSError):
        os.utime(path)  # Eviction goes by this time.
    return table | arrays


def _check_members(archive: zipfile.ZipFile, size: int) -> None:
    """No checksum covers the directory, and zipfile claims as much memory as that says."""
    for member in archive.infolist():
        if member.compress_type != zipfile.ZIP_STORED or member.compress_size > size:
            raise ValueError("the archive's directory is damaged")


def _array(archive: zipfile.ZipFile, name: str) -> np.ndarray:
    """zipfile checks the checksum only at a member's end, so the shape must lead exactly there."""
    with archive.open(member := archive.getinfo(name)) as file:
        read_magic(file)
        shape, _, dtype = read_array_header_1_0(file)
        if file.tell() + math.prod(shape) * dtype.itemsize != member.compress_size:
            raise ValueError("the array's header is damaged")
        file.seek(0)
        return read_array(file)


def _write(stem: str, table: Table, source: str) -> None:
    """Saves a table, unless there is no room or it holds a URL that may be signed."""
    strings = {name: value for name, value in table.items() if isinstance(value, Strings)}
    arrays: Table = {name: value for name, value in table.items() if isinstance(value, np.ndarray)}
    facts = {name: table[name] for name in table.keys() - strings.keys() - arrays.keys()}
    arrays |= {name + ".starts": value.starts for name, value in strings.items()}
    facts |= {"strings": [*strings], "arrays": [*arrays]}
    # As plain bytes, the strings load without a copy.
    texts = {"facts": json.dumps(facts).encode()} | {n: value.data for n, value in strings.items()}
    if any(map(urls.may_hold_secrets, texts.values())):
        return
    size = sum(map(len, texts.values())) + sum(array.nbytes for array in arrays.values())
    size += len(source) + _MEMBER_OVERHEAD * (len(texts) + len(arrays))
    with contextlib.suppress(OSError):
        _budget().spend(stem, size, is_needed=bool(table.get("unpacked")), starts=True)
        with contextlib.closing(_Draft(stem)) as draft:
            with zipfile.ZipFile(draft.file, "w") as archive:
                archive.comment = os.fsencode(source)
                for name, array in arrays.items():
                    with archive.open(name + ".npy", "w", force_zip64=True) as member:
                        write_array(member, array, allow_pickle=False)
                for name, text in texts.items():
                    archive.writestr(name, text)
            draft.publish(stem + ".npz")


class _Draft:
    """A file that is being written under a name of its own, since two jobs may write at once."""

    def __init__(self, stem: str) -> None:
        stem = f"{stem}.{secrets.token_hex(4)}"
        self._hold = Hold(os.path.basename(stem))
        self.path = stem + ".partial"
        self.file = open(self.path, "xb", opener=open_private)  # noqa: SIM115

    def publish(self, path: str) -> None:
        self.file.close()
        os.replace(self.path, path)

    def close(self) -> None:
        with contextlib.suppress(OSError):
            self.file.close()
        with contextlib.suppress(OSError):
            os.remove(self.path)
        self._hold.release()


class _OverBudget(OSError):
    pass


class _Budget:
    """Keeps one process's writes within the budget and the disk's reserve.

    A look at the whole folder is slow if it has thousands of entries. So each look grants an
    allowance, in bytes and in new files.
    """

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._granted_for = ("", 0)  # the folder and the limit
        self._bytes = 0
        self._files = 0

    def spend(self, stem: str, size: int, *, is_needed: bool, starts: bool) -> None:
        """Makes room for more bytes of an entry, or raises OSError.

        Args:
            is_needed: The dataset cannot be read without them, so the default budget gives way.
            starts: They are the first of a file.
        """
        (folder, name), limit = os.path.split(stem), table_budget()
        with self._lock:
            self._files -= starts
            is_granted = self._granted_for == (folder, limit) and self._files >= 0
            if not is_granted or size > min(self._bytes, spare_disk(folder)):
                wanted = max(size, min(_MAX_ALLOWANCE, limit // 256))
                entries = eviction.without_dead_tables(eviction.entries_in(folder), name)
                gives_way = is_needed and not os.environ.get(TABLE_BUDGET)
                is_possible = size <= limit or gives_way
                room = eviction.make_room(folder, entries, limit, wanted if is_possible else 0)
                self._granted_for, self._files = (folder, limit), len(entries) // 16
                self._bytes = wanted if gives_way else min(wanted, room)
            if size > spare_disk(folder):
                raise OSError(errno.ENOSPC, "the disk is nearly full")
            if size > self._bytes:
                raise _OverBudget(f"the data in use exceeds {TABLE_BUDGET}")
            self._bytes -= size


_budgets: dict[int, _Budget] = {}  # by process


def _budget() -> _Budget:
    return _budgets.setdefault(os.getpid(), _Budget())

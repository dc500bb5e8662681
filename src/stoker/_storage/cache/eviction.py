"""What the cache folder holds, and how room is made within the budgets of its parts."""

import contextlib
import fcntl
import os
import re
import shutil
import zipfile
from collections import defaultdict
from collections.abc import Callable
from typing import NamedTuple

from stoker._storage.cache.folder import size_of, spare_disk
from stoker._storage.cache.locks import held_names

# The files of each part, with those of earlier releases. Nothing else is ever counted or deleted.
_HASH = "[0-9a-f]{16}"
_NAMES = {
    "index": re.compile(rf"(?P<entry>{_HASH}-\d+\.v\d+\.index)"),
    "copies": re.compile(rf"(?P<entry>{_HASH}(\.{_HASH})?)"),
    "tables": re.compile(
        rf"(?P<entry>{_HASH}(\.{_HASH}(\.[0-9a-f]{{8}})?|\.v\d+)?)"
        r"\.(npz(\.\w+)?|lock|partial|unpacked(\.partial)?)"
    ),
}
# Whether a smaller table's data still exists is not worth a look at what may be a slow disk.
_WORTH_CHECKING = 1 << 16


class Entry(NamedTuple):
    """The files that are stored for one dataset or container, and are deleted together."""

    name: str
    paths: list[str]
    bytes: int
    last_used: float

    @property
    def has_unpacked_data(self) -> bool:
        return any(".unpacked" in os.path.basename(path) for path in self.paths)


def entries_in(folder: str, measure: Callable[[str], int] = size_of) -> list[Entry]:
    """Lists a part of the cache folder, with the least recently used entry first."""
    groups: dict[str, list[str]] = defaultdict(list)
    with contextlib.suppress(FileNotFoundError, NotADirectoryError):
        pattern = _NAMES[os.path.basename(folder)]
        for match in filter(None, map(pattern.fullmatch, os.listdir(folder))):
            groups[match["entry"]].append(os.path.join(folder, match[0]))
    entries = []
    for name, paths in groups.items():
        times = []
        for path in paths:
            with contextlib.suppress(FileNotFoundError):  # Another job has just deleted it.
                times.append(os.lstat(path).st_mtime)
        if times:
            entries.append(Entry(name, paths, sum(map(measure, paths)), max(times)))
    return sorted(entries, key=lambda entry: entry.last_used)


def remove_if_unused(entry: Entry, held: set[str]) -> bool:
    """Deletes an entry unless a job is using it. `held` is the result of `held_names`."""
    if entry.name in held or any(map(_is_locked, entry.paths)):
        return False
    for path in entry.paths:
        with contextlib.suppress(FileNotFoundError):
            (shutil.rmtree if os.path.isdir(path) and not os.path.islink(path) else os.remove)(path)
    return True


def make_room(folder: str, entries: list[Entry], limit: int, wanted: int) -> int:
    """Deletes unused entries, oldest first, until `wanted` more bytes fit the limit and the disk.

    Returns how many bytes the limit then leaves, which is negative if it is exceeded.
    """
    room, held = limit - sum(entry.bytes for entry in entries), held_names()
    for entry in entries:
        if min(room, spare_disk(folder)) >= wanted:
            break
        if _try_to_remove(entry, held):
            room += entry.bytes
    return room


def without_dead_tables(entries: list[Entry], being_written: str) -> list[Entry]:
    """Deletes the entries of `tables` that no run will ask for again, and returns the others.

    Those are drafts of killed jobs, older versions, and what was made from data that is gone.
    """
    held = held_names()
    names = [entry.name for entry in entries if _table_of(entry)] + [being_written]
    newest = {name.partition(".")[0]: name for name in names}

    def is_dead(entry: Entry) -> bool:
        if not (table := _table_of(entry)):
            # An earlier release, which takes no holds, may be reading its unpacked data.
            return not entry.has_unpacked_data
        if newest[entry.name.partition(".")[0]] != entry.name:
            return True
        return (entry.has_unpacked_data or entry.bytes > _WORTH_CHECKING) and _is_orphan(table)

    def is_removed(entry: Entry) -> bool:
        return entry.name not in held and is_dead(entry) and _try_to_remove(entry, held)

    return [entry for entry in entries if not is_removed(entry)]


def _table_of(entry: Entry) -> str | None:
    tables = (path for path in entry.paths if path.endswith(".npz"))
    return None if ".v" in entry.name else next(iter(tables), None)


def _is_orphan(table: str) -> bool:
    """A table's zip comment is the path of the local data that it was made from, if any."""
    try:
        with zipfile.ZipFile(table) as archive:
            source = archive.comment
        return bool(source) and not os.path.exists(source)
    except Exception:
        return False  # Whoever needs a damaged table replaces it.


def _try_to_remove(entry: Entry, held: set[str]) -> bool:
    try:
        return remove_if_unused(entry, held)
    except OSError:
        return False


def _is_locked(path: str) -> bool:
    """The core marks an index as in use with a shared flock."""
    try:
        # NFS gives an exclusive lock only to a writer.
        flags = os.O_RDONLY if os.path.isdir(path) else os.O_RDWR
        descriptor = os.open(path, flags | os.O_NOFOLLOW | os.O_NONBLOCK)
        try:
            fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
        finally:
            os.close(descriptor)
    except OSError as error:
        return isinstance(error, BlockingIOError)
    return False

"""How the ranks on a host come to have the same cache, though its file has no name.

Each lists the address of its descriptor in a small file, where the next one looks.
"""

import contextlib
import json
import os
import socket
from collections.abc import Callable
from pathlib import Path

from filelock import FileLock

from stoker._engine.cache.stores import Dimensions, StoreFile, reopened
from stoker._storage.cache.folder import file_name, writable_folder

_Entry = tuple[str, int, int, bool, list[int]]  # address, device, inode, mapped, dimensions


def shared(token: int, make: Callable[[], StoreFile]) -> StoreFile:
    """That of another process which has asked with this token, or else a new one."""
    folder = Path(writable_folder("shared"))
    host = file_name(socket.gethostname())
    with contextlib.ExitStack() as stack:
        with contextlib.suppress(OSError):  # Without the list it is only not shared.
            stack.enter_context(FileLock(folder / f"{host}.lock"))
        listing = folder / f"{host}.json"
        entries = [entry for entry in _read(listing) if _is_alive(entry)]
        joined = (_join(entry) for entry in entries if entry[4][0] == token)
        file = next(filter(None, joined), None) or make()
        status = os.stat(file.address)
        own = (file.address, status.st_dev, status.st_ino, file.mapped, list(file.dimensions))
        with contextlib.suppress(OSError):
            listing.write_text(json.dumps([*entries, own]))
    return file


def _read(listing: Path) -> list[_Entry]:
    try:
        return [(a, b, c, d, e) for a, b, c, d, e in json.loads(listing.read_text())]
    except (OSError, ValueError, TypeError):
        return []


def _is_alive(entry: _Entry) -> bool:
    """Process numbers and descriptors are used again."""
    try:
        status = os.stat(entry[0])
    except OSError:
        return False
    return (status.st_dev, status.st_ino, status.st_uid) == (*entry[1:3], os.geteuid())


def _join(entry: _Entry) -> StoreFile | None:
    try:
        return reopened(entry[0], entry[3], Dimensions(*entry[4]))
    except (OSError, RuntimeError):
        return None

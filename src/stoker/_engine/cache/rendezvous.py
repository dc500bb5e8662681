"""How the ranks on a host come to share one cache, although its file has no name.

Each rank lists the address of its descriptor in a small file, where the next one finds it.
"""

import contextlib
import json
import os
import socket
from collections.abc import Callable
from typing import NamedTuple

from stoker._engine.cache.stores import Dimensions, StoreFile, reopened
from stoker._storage.cache.folder import file_name, open_private, writable_folder
from stoker._storage.cache.locks import exclusive


class _Listed(NamedTuple):
    address: str
    device: int
    inode: int
    mapped: bool
    dimensions: list[int]


def shared(token: int, make: Callable[[], StoreFile]) -> StoreFile:
    """Returns the file of another process that has asked with this token, or else a new one."""
    stem = os.path.join(writable_folder("shared"), file_name(socket.gethostname()))
    with exclusive(stem + ".lock"):
        others = [listed for listed in _read(stem + ".json") if _is_alive(listed)]
        joined = (_join(listed) for listed in others if listed.dimensions[0] == token)
        file = next(filter(None, joined), None) or make()
        status = os.stat(file.address)
        own = _Listed(file.address, status.st_dev, status.st_ino, file.mapped, [*file.dimensions])
        # If the list cannot be written, each rank has its own cache.
        with contextlib.suppress(OSError), open(stem + ".json", "w", opener=open_private) as out:
            json.dump([*others, own], out)
    return file


def _read(path: str) -> list[_Listed]:
    try:
        with open(path) as file:
            return [_Listed(*fields) for fields in json.load(file)]
    except (OSError, ValueError, TypeError):
        return []


def _is_alive(listed: _Listed) -> bool:
    """Process numbers and descriptors are used again, so the address alone proves nothing."""
    try:
        status = os.stat(listed.address)
    except OSError:
        return False
    found = status.st_dev, status.st_ino, status.st_uid
    return found == (listed.device, listed.inode, os.geteuid())


def _join(listed: _Listed) -> StoreFile | None:
    try:
        return reopened(listed.address, listed.mapped, Dimensions(*listed.dimensions))
    except (OSError, RuntimeError):
        return None

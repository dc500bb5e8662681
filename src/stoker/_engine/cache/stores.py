"""The files behind caches of samples: in memory with no name, or in a user's directory."""

import contextlib
import glob
import os
import shutil
import stat
import tempfile
import warnings
import weakref
from typing import Any, NamedTuple

from stoker import _core
from stoker._base import host
from stoker._base.errors import cause_of, printable
from stoker._base.host import instruction_set
from stoker._storage.cache.folder import file_name

_SAFE_SHARE = 0.4
# Left free for the user's checkpoints.
_RESERVED_DISK = 1 << 30

_in_memory: "weakref.WeakSet[StoreFile]" = weakref.WeakSet()


class Dimensions(NamedTuple):
    """Those of the core's Shelf::Settings."""

    token: int
    numbers: int
    max_bytes: int
    max_records: int


class StoreFile:
    """Owns an open descriptor. Pickled, it opens the same file in another process of this host."""

    def __init__(self, descriptor: int, path: str, mapped: bool, dimensions: Dimensions) -> None:
        weakref.finalize(self, os.close, descriptor)
        self.mapped = mapped
        self.dimensions = dimensions
        self._descriptor = descriptor
        self._path = path
        self._stores: dict[int, _core.Shelf] = {}
        if mapped and self.store:
            _in_memory.add(self)

    def __reduce__(self) -> tuple[Any, ...]:
        return reopened, (self.address, self.mapped, self.dimensions)

    @property
    def address(self) -> str:
        """A path for as long as this lives. Through Linux's /proc, the file needs no name."""
        with contextlib.suppress(OSError):
            return f"/proc/{os.readlink('/proc/self')}/fd/{self._descriptor}"
        return self._path

    @property
    def store(self) -> _core.Shelf:
        """A forked child opens its own, since it could have inherited a lock that is held."""
        if os.getpid() not in self._stores:
            opened = _core.Shelf.open(
                instruction_set(), self.address, self.mapped, *self.dimensions
            )
            self._stores = {os.getpid(): opened}
        return self._stores[os.getpid()]

    shelf = store  # Until the engine uses the new name.


def reopened(address: str, mapped: bool, dimensions: Dimensions) -> StoreFile:
    return StoreFile(os.open(address, os.O_RDWR), address, mapped, dimensions)


def safe_memory() -> int:
    """What this process's other caches have yet to fill counts as taken."""
    promised = sum(file.dimensions.max_bytes - file.store.bytes for file in list(_in_memory))
    return int(_SAFE_SHARE * max(0, host.free_memory() - promised))


def in_memory(dimensions: Dimensions) -> StoreFile:
    """It takes no room in /dev/shm, and goes with the last process that has it open."""
    if not (hasattr(os, "memfd_create") and os.path.isdir("/proc/self/fd")):
        return _temporary(None, True, dimensions)
    return StoreFile(os.memfd_create("stoker-cache"), "", True, dimensions)


def on_disk(
    directory: str, stem: str | None, dimensions: Dimensions, asked_bytes: int | None
) -> StoreFile:
    """With a `stem`, later runs find it again, and it replaces older versions of itself."""
    try:
        return _in_directory(directory, stem, dimensions, asked_bytes)
    except OSError as error:
        warnings.warn(
            f"cannot keep a cache in {printable(directory)}: {cause_of(error)}; "
            "the loader goes on without one",
            stacklevel=2,
        )
    return in_memory(dimensions._replace(max_bytes=0))


def _in_directory(
    directory: str, stem: str | None, dimensions: Dimensions, asked_bytes: int | None
) -> StoreFile:
    os.makedirs(directory, exist_ok=True)
    start = os.path.join(directory, f"stoker-{os.getuid()}-{file_name(stem or '')}-")
    path = f"{start}{dimensions.token:016x}.cache"
    for older in set(glob.glob(glob.escape(start) + "*.cache")) - {path} if stem else ():
        with contextlib.suppress(OSError):
            os.remove(older)
    disk = shutil.disk_usage(directory)
    own = os.path.getsize(path) if stem and os.path.exists(path) else 0
    room = own + max(0, disk.free - min(_RESERVED_DISK, disk.total // 20))
    most = max(own, room // 2) if asked_bytes is None else min(asked_bytes, room)
    dimensions = dimensions._replace(max_bytes=most)
    if stem is None:
        return _temporary(directory, False, dimensions)
    return StoreFile(_open_own(path), path, False, dimensions)


def _open_own(path: str) -> int:
    """Targets are kept as pickles, so a file that someone else could have written is refused."""
    descriptor = os.open(path, os.O_RDWR | os.O_CREAT | os.O_NOFOLLOW, 0o600)
    status = os.fstat(descriptor)
    if status.st_uid != os.geteuid() or not stat.S_ISREG(status.st_mode):
        os.close(descriptor)
        raise PermissionError(f"{path} belongs to another user")
    return descriptor


def _temporary(directory: str | None, mapped: bool, dimensions: Dimensions) -> StoreFile:
    descriptor, path = tempfile.mkstemp(".cache", "stoker-", directory)
    file = StoreFile(descriptor, path, mapped, dimensions)
    if file.address == path:
        weakref.finalize(file, _remove, path, os.getpid())
    else:
        os.remove(path)
    return file


def _remove(path: str, owner: int) -> None:
    if os.getpid() == owner:
        with contextlib.suppress(OSError):
            os.remove(path)

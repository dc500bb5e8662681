"""The files behind sample caches, which are in memory with no name or in a user's directory."""

import contextlib
import glob
import os
import resource
import stat
import tempfile
import warnings
import weakref
from typing import Any, NamedTuple

import psutil

from stoker import _core
from stoker._base import host
from stoker._base.errors import cause_of, printable
from stoker._base.host import instruction_set
from stoker._storage.cache.folder import file_name, make_folder, spare_disk
from stoker._storage.cache.locks import Hold, held_names

_SAFE_SHARE = 0.4
# Until a cache has its first record, it counts on this much for each: a large photo's pixels.
_LARGE_RECORD = 32 << 20
_PAGE = 4096

_in_memory: "weakref.WeakSet[StoreFile]" = weakref.WeakSet()


class Dimensions(NamedTuple):
    """The fields of the core's CacheStore::Settings."""

    token: int
    numbers: int
    max_bytes: int
    max_records: int


class StoreFile:
    """The open file of a cache. A pickled copy opens it again in another process on this host."""

    def __init__(self, descriptor: int, path: str, mapped: bool, dimensions: Dimensions) -> None:
        weakref.finalize(self, os.close, descriptor)
        self.mapped = mapped
        self.dimensions = dimensions
        self.hold: Hold | None = None
        self._descriptor = descriptor
        self._path = path
        self._stores: dict[int, _core.CacheStore] = {}
        if mapped and self.store:
            _in_memory.add(self)

    def __reduce__(self) -> tuple[Any, ...]:
        return reopened, (self.address, self.mapped, self.dimensions)

    @property
    def address(self) -> str:
        """A path that is valid while this lives. With Linux's /proc, the file needs no name."""
        with contextlib.suppress(OSError):
            return f"/proc/{os.readlink('/proc/self')}/fd/{self._descriptor}"
        return self._path

    @property
    def store(self) -> _core.CacheStore:
        """The records. A forked child opens them anew, since it may have inherited a held lock."""
        if os.getpid() not in self._stores:
            opened = _core.CacheStore.open(
                instruction_set(), self.address, self.mapped, *self.dimensions
            )
            self._stores = {os.getpid(): opened}
        return self._stores[os.getpid()]

    def bytes_to_come(self) -> int:
        """Estimates what it will take beyond its present records, from their mean size."""
        _, numbers, max_bytes, max_records = self.dimensions
        records, used = self.store.records, self.store.bytes
        each = used // records if records else _LARGE_RECORD
        return max(0, min(max_bytes - used, (min(numbers, max_records) - records) * each))


def reopened(address: str, mapped: bool, dimensions: Dimensions) -> StoreFile:
    return StoreFile(os.open(address, os.O_RDWR), address, mapped, dimensions)


def safe_memory() -> int:
    """Returns the default size of a cache in memory: a share of what others will leave free."""
    claimed = sum(file.bytes_to_come() for file in list(_in_memory))
    return int(_SAFE_SHARE * max(0, host.free_memory() - claimed))


def in_memory(dimensions: Dimensions) -> StoreFile:
    """Makes a file that takes no room in /dev/shm, and goes with the last process that has it.

    Its size is kept within `ulimit -v` and `ulimit -f`, which both apply to such a file.
    """
    address_space = _limit(resource.RLIMIT_AS) - psutil.Process().memory_info().vms
    allowed = min(int(_SAFE_SHARE * address_space), _limit(resource.RLIMIT_FSIZE) - _PAGE)
    dimensions = dimensions._replace(max_bytes=max(0, min(dimensions.max_bytes, allowed)))
    try:
        if not (hasattr(os, "memfd_create") and os.path.isdir("/proc/self/fd")):
            return _temporary(None, True, dimensions)
        return StoreFile(os.memfd_create("stoker-cache"), "", True, dimensions)
    except RuntimeError as error:
        raise MemoryError(
            f"cannot set up a cache for {dimensions.numbers:,} samples: {error}; raise "
            "`ulimit -v` and `ulimit -f`, or leave out cache="
        ) from error


def _limit(kind: int) -> int:
    soft, _ = resource.getrlimit(kind)
    return 1 << 62 if soft == resource.RLIM_INFINITY else soft


def on_disk(
    directory: str, stem: str | None, dimensions: Dimensions, asked_bytes: int | None
) -> StoreFile:
    """Opens a cache in a directory.

    With a `stem`, later runs find it again, and it replaces its older versions that are not in use.
    """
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
    make_folder(directory)
    if stem is None:
        return _temporary(directory, False, _within_disk(directory, 0, dimensions, asked_bytes))
    start = os.path.join(directory, f"stoker-{os.getuid()}-{file_name(stem)}-")
    path, in_use = f"{start}{dimensions.token:016x}.cache", held_names()
    for older in set(glob.glob(glob.escape(start) + "*.cache")) - {path}:
        if os.path.basename(older) not in in_use:
            with contextlib.suppress(OSError):
                os.remove(older)
    own = os.path.getsize(path) if os.path.exists(path) else 0
    dimensions = _within_disk(directory, own, dimensions, asked_bytes)
    file = StoreFile(_open_own(path), path, False, dimensions)
    store = file.store
    is_too_large = store.bytes > dimensions.max_bytes or store.records > dimensions.max_records
    if is_too_large and os.path.basename(path) not in in_use:
        with contextlib.suppress(FileNotFoundError):
            os.remove(path)
        file = StoreFile(_open_own(path), path, False, dimensions)
    file.hold = Hold(os.path.basename(path))
    return file


def _within_disk(directory: str, own: int, dimensions: Dimensions, asked: int | None) -> Dimensions:
    """`own` is the size of the file that an earlier run has left."""
    room = own + spare_disk(directory)
    return dimensions._replace(max_bytes=max(own, room // 2) if asked is None else min(asked, room))


def _open_own(path: str) -> int:
    """Targets are kept as pickles, so a file that someone else could have written is refused."""
    descriptor = os.open(path, os.O_RDWR | os.O_CREAT | os.O_NOFOLLOW, 0o600)
    status = os.fstat(descriptor)
    if status.st_uid != os.geteuid() or not stat.S_ISREG(status.st_mode):
        os.close(descriptor)
        raise PermissionError(f"{path} belongs to another user")
    with contextlib.suppress(OSError):
        os.fchmod(descriptor, 0o600)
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

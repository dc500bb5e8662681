"""The bounded local copy of remote samples: a folder for each dataset, and a file for each."""

import contextlib
import fcntl
import hashlib
import os
import secrets
import shutil
import weakref
from collections.abc import Iterator

from stoker._base.limits import budget
from stoker._storage.cache.folder import cache_folder, file_name

_BLOCK = 4096
# Left free for the user's checkpoints.
_RESERVED_DISK = 1 << 30
# How much is written between looks at the disk and at the other datasets.
_MAX_ALLOWANCE = 16 << 20
_LEDGER = "used"


def copy_budget() -> int:
    """For all datasets together."""
    return budget("STOKER_COPY_BUDGET", "50GB")


class Copies:
    """Once full it keeps what it has, since under a shuffle no sample is likelier than another.

    Room is made only by removing datasets that no process has open, longest unused first.
    """

    def __init__(self, identity: str, version: str = "") -> None:
        self.folder = os.path.join(cache_folder("copies"), file_name(identity))
        self._budget = copy_budget()
        self._allowances: dict[int, int] = {}  # by process, since a fork would double one
        self._token = secrets.token_hex(4)  # Jobs in containers can have one process number.
        self._hold()

    def __setstate__(self, state: dict[str, object]) -> None:
        vars(self).update(state, _allowances={}, _token=secrets.token_hex(4))
        self._hold()

    def path(self, key: str) -> str:
        name = hashlib.blake2b(os.fsencode(key), digest_size=16).hexdigest()
        return f"{self.folder}/{name[:2]}/{name}"

    @staticmethod
    def has(path: str, length: int) -> bool:
        """A power cut can leave a file short. A negative length is an unknown one."""
        try:
            size = os.stat(path).st_size
        except OSError:
            return False
        return size == length if length >= 0 else size > 0

    def keep(self, path: str, data: bytes) -> None:
        """If there is room. One thread of a process may call it at a time."""
        draft = f"{path}.{self._token}.{os.getpid()}"
        try:
            if self._spend(-(-len(data) // _BLOCK) * _BLOCK):
                _write(draft, data)
                os.replace(draft, path)
        except OSError:
            with contextlib.suppress(OSError):
                os.remove(draft)

    def _hold(self) -> None:
        """The folder's shared lock says that it is in use, and its time when it last was."""
        with contextlib.suppress(OSError):
            if self._budget:
                os.makedirs(self.folder, exist_ok=True)
                descriptor = os.open(self.folder, os.O_RDONLY)
                weakref.finalize(self, os.close, descriptor)
                fcntl.flock(descriptor, fcntl.LOCK_SH | fcntl.LOCK_NB)
                os.utime(self.folder)

    def _spend(self, size: int) -> bool:
        left = self._allowances.get(os.getpid(), 0)
        if left < size <= self._budget:
            left += self._reserve(max(size - left, min(_MAX_ALLOWANCE, self._budget // 256)))
        self._allowances[os.getpid()] = left - size if left >= size else left
        return left >= size

    def _reserve(self, wanted: int) -> int:
        """Enters up to that many bytes in the ledger, which all processes share."""
        parent = os.path.dirname(self.folder)
        os.makedirs(self.folder, exist_ok=True)
        with _locked(parent, fcntl.LOCK_EX):
            folders = sorted(os.scandir(parent), key=lambda entry: entry.stat().st_mtime)
            used = {entry.path: _used(entry.path) for entry in folders}
            for other in [folder for folder in used if folder != self.folder]:
                if self._room(sum(used.values())) < wanted and _remove_if_unused(other):
                    del used[other]
            granted = max(0, min(wanted, self._room(sum(used.values()))))
            if granted:
                with open(os.path.join(self.folder, _LEDGER), "w") as ledger:
                    ledger.write(str(used[self.folder] + granted))
            return granted

    def _room(self, used: int) -> int:
        disk = shutil.disk_usage(self.folder)
        return min(self._budget - used, disk.free - min(_RESERVED_DISK, disk.total // 20))


def _write(path: str, data: bytes) -> None:
    """In few system calls: at each, the thread that makes all the requests gives up the GIL."""
    flags = os.O_WRONLY | os.O_CREAT | os.O_TRUNC
    try:
        descriptor = os.open(path, flags, 0o666)
    except FileNotFoundError:
        os.makedirs(os.path.dirname(path), exist_ok=True)
        descriptor = os.open(path, flags, 0o666)
    try:
        rest = memoryview(data)
        while rest:
            rest = rest[os.write(descriptor, rest) :]
    finally:
        os.close(descriptor)


@contextlib.contextmanager
def _locked(folder: str, how: int) -> Iterator[None]:
    descriptor = os.open(folder, os.O_RDONLY)
    try:
        fcntl.flock(descriptor, how)
        try:
            yield
        finally:
            fcntl.flock(descriptor, fcntl.LOCK_UN)  # A child forked meanwhile would keep it.
    finally:
        os.close(descriptor)


def _used(folder: str) -> int:
    try:
        with open(os.path.join(folder, _LEDGER)) as ledger:
            return int(ledger.read())
    except (OSError, ValueError):
        paths = (os.path.join(top, name) for top, _, names in os.walk(folder) for name in names)
        return sum(map(os.path.getsize, paths))


def _remove_if_unused(folder: str) -> bool:
    try:
        with _locked(folder, fcntl.LOCK_EX | fcntl.LOCK_NB):
            shutil.rmtree(folder)
    except OSError:
        return False
    return True

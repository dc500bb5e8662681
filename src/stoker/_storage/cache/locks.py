"""How jobs that share a cache folder take turns, and tell each other what they are using.

Nothing here waits for a job that has been stopped or killed, and nothing needs `flock`.
"""

import contextlib
import fcntl
import os
import re
import secrets
import socket
import threading
import time
import weakref
from collections import Counter
from collections.abc import Iterator

from stoker._storage.cache.folder import cache_folder, file_name, open_private, private_folder

_HEARTBEAT_SECONDS = 0.25
_PATIENCE_SECONDS = 3.0
# Without flock, nothing shows whether a job on another host is still running.
_FOREIGN_LEASE_SECONDS = 31 * 24 * 60 * 60
_LEASE_NAME = re.compile(r"(?P<owner>[0-9a-f]{16}-\d+)-[0-9a-f]{8}\.lock")


@contextlib.contextmanager
def exclusive(path: str) -> Iterator[None]:
    """Lets one process or thread at a time do some slow work, while the others wait for it.

    The holder keeps touching the lock file. When that ends for a few seconds, or if the file cannot
    be made, a waiter goes ahead. So the work must still be safe when two do it at once.
    """
    try:
        descriptor = _acquire(path)
    except OSError:
        descriptor = None
    if descriptor is None:
        yield
        return
    is_done = threading.Event()
    heartbeat = threading.Thread(target=_keep_touching, args=(descriptor, is_done), daemon=True)
    try:
        heartbeat.start()
        yield
    finally:
        is_done.set()
        if heartbeat.is_alive():
            heartbeat.join()
        _remove_if_same(path, os.fstat(descriptor))
        os.close(descriptor)


def _acquire(path: str) -> int:
    last_seen, since, pause = None, 0.0, 0.001
    while True:
        with contextlib.suppress(FileExistsError):
            descriptor = open_private(path, os.O_WRONLY | os.O_EXCL)
            with contextlib.suppress(OSError):
                os.write(descriptor, _this_process().encode())
            return descriptor
        try:  # NFS refreshes a file's times when it is opened.
            with open(path, "rb") as file:
                owner, status = file.read(100).decode("latin-1"), os.fstat(file.fileno())
        except FileNotFoundError:
            if os.path.islink(path):
                raise
            continue
        if (status.st_ino, status.st_mtime_ns) != last_seen:
            last_seen, since = (status.st_ino, status.st_mtime_ns), time.monotonic()
        if _is_running(owner) is False or time.monotonic() - since > _PATIENCE_SECONDS:
            if not _remove_if_same(path, status) and os.path.exists(path):
                if time.monotonic() - since > 2 * _PATIENCE_SECONDS:
                    raise PermissionError(f"cannot remove {path}")
            else:
                continue
        time.sleep(pause := min(2 * pause, 0.05))


def _keep_touching(descriptor: int, is_done: threading.Event) -> None:
    while not is_done.wait(_HEARTBEAT_SECONDS):
        with contextlib.suppress(OSError):
            os.utime(descriptor)


def _remove_if_same(path: str, status: os.stat_result) -> bool:
    with contextlib.suppress(OSError):
        if os.path.samestat(os.stat(path), status):
            os.remove(path)
            return True
    return False


class Hold:
    """Marks an entry of the cache as in use, until this is released or collected.

    A copy that is unpickled holds the entry for its own process.
    """

    def __init__(self, name: str) -> None:
        self._name = name
        key = os.getpid(), cache_folder("leases")
        lease = _leases.get(key) or _leases.setdefault(key, _Lease())
        lease.add(name)
        self.release = weakref.finalize(self, lease.discard, name)

    def __reduce__(self) -> tuple[type["Hold"], tuple[str]]:
        return Hold, (self._name,)


def held_names() -> set[str]:
    """Returns the names that any running job holds, and deletes the leases of ended jobs."""
    folder, names = cache_folder("leases"), set[str]()
    for (process, its_folder), lease in list(_leases.items()):
        if (process, its_folder) == (os.getpid(), folder):
            names.update(lease.names())  # Its file may have been deleted, or never written.
    with contextlib.suppress(OSError):
        for match in filter(None, map(_LEASE_NAME.fullmatch, os.listdir(folder))):
            with contextlib.suppress(OSError):
                names.update(_read_lease(os.path.join(folder, match[0]), match["owner"]))
    return names


class _Lease:
    """The file that lists what one process holds, so that thousands of shards cost one descriptor.

    It is a log of "+name" and "-name" lines, and exists only while something is held.
    """

    def __init__(self) -> None:
        self._process = os.getpid()
        self._lock = threading.RLock()  # A finalizer may run on a thread that has it.
        self._counts: Counter[str] = Counter()
        self._path = ""
        self._descriptor: int | None = None

    def names(self) -> list[str]:
        return list(self._counts)

    def add(self, name: str) -> None:
        with self._lock, contextlib.suppress(OSError):  # Others may then evict what is in use.
            self._counts[name] += 1
            if self._descriptor is None or not os.path.exists(self._path):
                self._open()
            elif self._counts[name] == 1:
                self._write(f"+{name}\n")

    def discard(self, name: str) -> None:
        if os.getpid() != self._process:  # A forked child leaves its parent's holds alone.
            return
        with self._lock, contextlib.suppress(OSError):
            self._counts[name] -= 1
            if self._counts[name] == 0:
                del self._counts[name]
                self._write(f"-{name}\n") if self._counts else self._close()

    def _open(self) -> None:
        self._close()
        name = f"{_this_process()}-{secrets.token_hex(4)}.lock"
        self._path = os.path.join(private_folder("leases"), name)
        self._descriptor = open_private(self._path, os.O_RDWR | os.O_APPEND)
        with contextlib.suppress(OSError):
            fcntl.flock(self._descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
        self._write("".join(f"+{name}\n" for name in self.names()))

    def _write(self, lines: str) -> None:
        if self._descriptor is not None:
            os.write(self._descriptor, lines.encode())

    def _close(self) -> None:
        descriptor, self._descriptor = self._descriptor, None
        if descriptor is not None:
            with contextlib.suppress(OSError):
                os.remove(self._path)
            os.close(descriptor)


_leases: dict[tuple[int, str], _Lease] = {}  # by process and folder


def _read_lease(path: str, owner: str) -> set[str]:
    names = set[str]()
    with open(path, encoding="latin-1") as file:
        lines = file.read().splitlines()
        if lines and not _is_in_force(file.fileno(), owner):  # An empty one is not locked yet.
            os.remove(path)
            return names
    for line in lines:
        (names.add if line.startswith("+") else names.discard)(line[1:])
    return names


def _is_in_force(descriptor: int, owner: str) -> bool:
    try:
        fcntl.flock(descriptor, fcntl.LOCK_SH | fcntl.LOCK_NB)
    except BlockingIOError:
        return True
    except OSError:
        if (is_running := _is_running(owner)) is not None:
            return is_running
        return time.time() - os.fstat(descriptor).st_mtime < _FOREIGN_LEASE_SECONDS
    return False


def _this_process() -> str:
    return f"{_this_host()}-{os.getpid()}"


def _this_host() -> str:
    """Containers may share a host's name, and still number their processes separately."""
    try:
        numbering = os.readlink("/proc/self/ns/pid")
    except OSError:
        numbering = ""
    return file_name(f"{socket.gethostname()} {numbering}")


def _is_running(owner: str) -> bool | None:
    """Returns whether that process exists, or None if it is not one of this host's."""
    host, _, process = owner.partition("-")
    if host != _this_host() or not process.isdecimal():
        return None
    try:
        os.kill(int(process), 0)
    except (OSError, OverflowError):
        return False
    return True

"""The cache folder, in which stoker keeps what it learns about your data.

It is `STOKER_CACHE_DIR`, which by default is the user's cache folder, such as `~/.cache/stoker`.
Each part has a budget for all datasets together, and `0` keeps nothing:

- `index/` holds seek indexes, within `STOKER_INDEX_BUDGET` (20GB).
- `tables/` holds folder listings, containers' offsets and what was unpacked from compressed
  containers, within `STOKER_TABLE_BUDGET` (100GB).
- `copies/` holds copies of remote samples, within `STOKER_COPY_BUDGET` (50GB).
- `leases/` and `shared/` hold a few bytes for each running job.

stoker also leaves the disk's last GiB free, or its last 5% if that is less. To make room it deletes
what was unpacked from files that have changed, and then the least recently used entries, but
nothing that a job has open. Jobs that write at once can each overshoot a budget by 1/64 of it. With
no room left, stoker goes on without saving. A compressed container cannot be read without
unpacking, so it may exceed the default table budget; a value that you set is a hard limit, and
passing it is a DataError, as is a full disk.

Everything has checksums, and a file that is deleted or damaged is made again. One job scans or
unpacks a container while the others wait, and if it is stopped another takes over after three
seconds. No part needs `flock`, but without it an index, or what a job on another host has open, is
evicted only after 31 days.

Folders have the mode 0700 and files 0600, and files are named by hashes. If the folder also holds
other files, is another user's or is sticky like `/tmp`, its own mode is left alone. If it holds
another user's cache, yours goes into `user-<uid>/` inside it.
"""

import contextlib
import functools
import glob
import hashlib
import os
import re
import shutil
import stat
import tempfile
from typing import NamedTuple

import platformdirs

from stoker import _core
from stoker._base.limits import budget

TABLE_BUDGET = "STOKER_TABLE_BUDGET"

_PARTS = ("index", "tables", "copies", "shared", "leases")
# STOKER_CACHE_DIR may name a folder that also has the user's own files. Only these names are ours.
_OUR_NAME = re.compile(r"[0-9a-f]{16}([.-].*)?")
# This much is left free for the user's checkpoints. The core's index store has the same rule.
_RESERVED_DISK = 1 << 30


def cache_folder(part: str) -> str:
    """Returns the path of a part of the cache folder, or with "" of the whole. It may not exist."""
    named = os.environ.get("STOKER_CACHE_DIR") or platformdirs.user_cache_dir("stoker")
    root = os.path.abspath(os.path.expanduser(named))
    if any(_belongs_to_another(os.path.join(root, each)) for each in _PARTS):
        root = os.path.join(root, f"user-{os.geteuid()}")
    return os.path.join(root, part) if part else root


def private_folder(part: str) -> str:
    """Returns `cache_folder(part)`, after making it, if that is possible, and making it private."""
    folder = cache_folder(part)
    with contextlib.suppress(OSError):
        make_folder(folder)
    _close_to_others(os.path.dirname(folder))
    return folder


def writable_folder(part: str) -> str:
    """Returns `private_folder(part)`, or if that is read-only, one that ends with this process."""
    if not _is_writable(folder := private_folder(part)):
        make_folder(folder := os.path.join(_temporary().name, part))
    return folder


def make_folder(path: str) -> None:
    """Makes a folder and its missing parents with the mode 0700, whatever the umask is."""
    if os.path.isdir(path):
        return
    if not os.path.lexists(parent := os.path.dirname(path)):
        make_folder(parent)
    with contextlib.suppress(FileExistsError):
        os.mkdir(path, 0o700)
        with contextlib.suppress(OSError):  # Some file systems have no modes.
            os.chmod(path, 0o700)


def open_private(path: str, flags: int) -> int:
    """Opens a file, which is made with the mode 0600 if need be. It is an `opener` for `open`."""
    descriptor = os.open(path, flags | os.O_CREAT | os.O_NOFOLLOW, 0o600)
    with contextlib.suppress(OSError):
        os.fchmod(descriptor, 0o600)
    return descriptor


def index_budget() -> int:
    """Returns the bytes for all seek indexes. ImageNet's training set needs about 5 GB."""
    return budget("STOKER_INDEX_BUDGET", "20GB")


def copy_budget() -> int:
    """Returns the bytes for all copies of remote samples."""
    return budget("STOKER_COPY_BUDGET", "50GB")


def table_budget() -> int:
    """Returns the bytes for all tables and unpacked containers."""
    return budget(TABLE_BUDGET, "100GB")


def size_of(path: str) -> int:
    """Returns the bytes in a file, or in all files below a folder."""
    total = 0
    below = (os.path.join(top, name) for top, _, names in os.walk(path) for name in names)
    for file in below if os.path.isdir(path) else [path]:
        with contextlib.suppress(FileNotFoundError):
            total += os.lstat(file).st_size
    return total


def spare_disk(folder: str) -> int:
    """Returns how many bytes may be written there before the disk's reserve is touched."""
    disk = shutil.disk_usage(folder)
    if disk.total == 0:  # Some network and FUSE file systems do not say.
        return 1 << 62
    return max(0, disk.free - min(_RESERVED_DISK, disk.total // 20))


def file_name(identity: str) -> str:
    """Returns a hash to name a file by, which shows nothing of a path or a URL."""
    return hashlib.sha256(os.fsencode(identity)).hexdigest()[:16]


def _is_writable(folder: str) -> bool:
    return os.path.isdir(folder) and os.access(folder, os.W_OK)


def _belongs_to_another(path: str) -> bool:
    try:
        return os.stat(path).st_uid != os.geteuid()
    except OSError:
        return False


def _close_to_others(root: str) -> None:
    """Earlier releases left the folder and its files open to all users."""
    with contextlib.suppress(OSError):
        mode = os.stat(root).st_mode
        is_for_others = mode & stat.S_ISVTX or _belongs_to_another(root)  # as /tmp or a mount is
        if mode & 0o077 and not is_for_others and set(os.listdir(root)) <= set(_PARTS):
            _restrict(root)
    for part in _PARTS:
        if os.path.isdir(folder := os.path.join(root, part)) and _restrict(folder):
            with contextlib.suppress(OSError):
                for name in filter(_OUR_NAME.fullmatch, os.listdir(folder)):
                    _restrict_tree(os.path.join(folder, name))


def _restrict_tree(path: str) -> None:
    if not os.path.islink(path):
        _restrict(path)
        for name in os.listdir(path) if os.path.isdir(path) else ():
            _restrict_tree(os.path.join(path, name))


def _restrict(path: str) -> bool:
    """Takes all permissions from the group and from others. Returns whether the mode changed."""
    try:
        if (mode := stat.S_IMODE(os.stat(path).st_mode)) & 0o077:
            os.chmod(path, mode & 0o700)
            return not os.stat(path).st_mode & 0o077
    except OSError:
        pass
    return False


@functools.cache
def _temporary() -> "tempfile.TemporaryDirectory[str]":
    return tempfile.TemporaryDirectory(prefix="stoker-")


def index_folder() -> str:
    return cache_folder("index")


class IndexLocation(NamedTuple):
    """Names an index file. Indexes are found by content, so two datasets may safely share one."""

    identity: str
    samples: int

    def open(self, simd: str) -> _core.IndexStore:
        stem = os.path.join(private_folder("index"), file_name(self.identity))
        return _core.IndexStore(simd, stem, self.samples, index_budget())

    def stored_bytes(self) -> int:
        stem = os.path.join(index_folder(), file_name(self.identity))
        return sum(map(size_of, glob.glob(f"{glob.escape(stem)}-*")))

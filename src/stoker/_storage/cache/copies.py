"""The local copies of remote samples: a folder for each dataset, and a file for each sample."""

import contextlib
import hashlib
import os
import secrets
import weakref
from typing import Any

from stoker._storage.cache import checksummed
from stoker._storage.cache.eviction import entries_in, make_room
from stoker._storage.cache.folder import (
    copy_budget,
    file_name,
    make_folder,
    open_private,
    private_folder,
    size_of,
    spare_disk,
)
from stoker._storage.cache.locks import Hold, held_names

_BLOCK = 4096
# This much is written between looks at the disk and at the other datasets.
_MAX_ALLOWANCE = 16 << 20
# Once there is no room, this many samples pass before the next look.
_PAUSE_WHEN_FULL = 256
# Each process appends what it takes and gives back to this file, so no lock is needed.
_LEDGER = "used"


class Copies:
    """The copies of one version of a dataset.

    When the budget is full it keeps what it has, since under a shuffle no sample is likelier than
    another. Room is made only by deleting the folders that no job is using. A new version of a
    dataset takes over the unchanged samples of the last, so that only outdated copies stay behind.
    """

    def __init__(self, identity: str, version: str = "") -> None:
        name = f"{file_name(identity)}.{file_name(version)}"
        self.folder = os.path.join(private_folder("copies"), name)
        self._budget = copy_budget()
        self._hold = Hold(name) if self._budget else None
        self._allowances: dict[int, _Allowance] = {}  # by process, since a fork would double one
        self._earlier = self._earlier_version()
        with contextlib.suppress(OSError):
            os.utime(self.folder)

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_allowances": {}}

    def path(self, key: str) -> str:
        name = hashlib.blake2b(os.fsencode(key), digest_size=16).hexdigest()
        return f"{self.folder}/{name[:2]}/{name}"

    def has(self, path: str, length: int) -> bool:
        """Returns whether there is a copy of that length. A negative length is an unknown one."""
        try:
            size = os.stat(path).st_size
        except OSError:
            return bool(self._earlier) and self._take_over(path)
        return size == checksummed.stored_size(length) if length >= 0 else size > 0

    def keep(self, path: str, data: bytes) -> None:
        """Stores a copy, if there is room."""
        draft = f"{path}.{secrets.token_hex(4)}"
        try:
            if data and self._spend(checksummed.stored_size(len(data))):
                _write(draft, data + checksummed.checksums(path, data))
                os.replace(draft, path)
        except OSError:
            with contextlib.suppress(OSError):
                os.remove(draft)

    @staticmethod
    def read(path: str) -> bytes | None:
        """Returns a copy's bytes, or None if it has been deleted or is damaged."""
        size = size_of(path)
        try:
            return checksummed.read_checked(path)
        except checksummed.LostCacheFile:
            if size and not os.path.exists(path):
                _enter(os.path.dirname(os.path.dirname(path)), -_on_disk(size))
            return None

    def _earlier_version(self) -> str | None:
        parent, name = os.path.split(self.folder)
        start, spared = name.partition(".")[0] + ".", held_names() | {name}
        with contextlib.suppress(OSError):
            for entry in reversed(entries_in(parent, lambda _: 0)):
                if entry.name.startswith(start) and entry.name not in spared:
                    return entry.paths[0]
        return None

    def _take_over(self, path: str) -> bool:
        """A key names the version of its object, so a copy under the same key is still right."""
        assert self._earlier is not None
        earlier = self._earlier + path.removeprefix(self.folder)
        try:
            size = _on_disk(os.stat(earlier).st_size)
            make_folder(os.path.dirname(path))
            os.rename(earlier, path)
        except OSError:
            return False
        _enter(self._earlier, -size)
        _enter(self.folder, size)
        return True

    def _spend(self, size: int) -> bool:
        if os.getpid() not in self._allowances:
            self._allowances = {os.getpid(): _Allowance(self.folder, self._budget)}
            weakref.finalize(self, self._allowances[os.getpid()].give_back)
        return self._allowances[os.getpid()].spend(_on_disk(size))


class _Allowance:
    """The bytes that one process has entered in a ledger, and has yet to write."""

    def __init__(self, folder: str, budget: int) -> None:
        self._folder = folder
        self._budget = budget
        self._process = os.getpid()
        self._left = 0
        self._pause = 0

    def spend(self, size: int) -> bool:
        if self._left < size <= self._budget:
            self._pause -= 1
            if self._pause < 0:
                self._reserve(max(size - self._left, min(_MAX_ALLOWANCE, self._budget // 256)))
                self._pause = _PAUSE_WHEN_FULL if self._left < size else 0
        if self._left < size:
            return False
        self._left -= size
        return True

    def give_back(self) -> None:
        if self._left and self._process == os.getpid():
            _enter(self._folder, -self._left)

    def _reserve(self, wanted: int) -> None:
        make_folder(self._folder)
        parent = os.path.dirname(self._folder)
        room = make_room(parent, entries_in(parent, _used), self._budget, wanted)
        if (granted := min(wanted, room, spare_disk(parent))) > 0:
            _enter(self._folder, granted)
            self._left += granted


def _on_disk(size: int) -> int:
    return -(-size // _BLOCK) * _BLOCK


def _enter(folder: str, size: int) -> None:
    with (
        contextlib.suppress(OSError),
        open(os.path.join(folder, _LEDGER), "a", opener=open_private) as ledger,
    ):
        ledger.write(f" {size}")


def _used(folder: str) -> int:
    try:
        with open(os.path.join(folder, _LEDGER)) as ledger:
            return max(0, sum(map(int, ledger.read().split())))
    except (OSError, ValueError):
        return size_of(folder)


def _write(path: str, data: bytes) -> None:
    """It makes few system calls, since at each the thread of all requests gives up the GIL."""
    flags = os.O_WRONLY | os.O_CREAT | os.O_EXCL
    try:
        descriptor = os.open(path, flags, 0o600)
    except FileNotFoundError:
        make_folder(os.path.dirname(path))
        descriptor = os.open(path, flags, 0o600)
    try:
        rest = memoryview(data)
        while rest:
            rest = rest[os.write(descriptor, rest) :]
    finally:
        os.close(descriptor)

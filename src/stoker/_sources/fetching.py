"""Brings remote samples ahead of need, by way of the local copy."""

import os
import secrets
import weakref
from concurrent.futures import Future
from functools import partial
from typing import Any

from stoker._base.errors import printable
from stoker._sources.spans import Contents
from stoker._storage.cache.copies import Copies
from stoker._storage.local import read_file
from stoker._storage.location import Location, url_identity
from stoker._storage.remote import RemoteStorage
from stoker._storage.storage import Blob


class Fetch:
    """A read under way. It is called off when the last batch that wants it is dropped."""

    def __init__(self, future: "Future[bytes]") -> None:
        self._future = future
        self._process = os.getpid()

    def __del__(self) -> None:
        if self._process == os.getpid():
            self._future.cancel()

    @property
    def can_be_shared(self) -> bool:
        failed = self._future.done() and self._future.exception() is not None
        return self._process == os.getpid() and not failed

    def result(self) -> bytes:
        return self._future.result()


class Fetcher:
    def __init__(self, copies: Copies) -> None:
        self._copies = copies
        # At an epoch's end, the next may ask for a sample that is still on its way for this one.
        self._under_way: weakref.WeakValueDictionary[str, Fetch] = weakref.WeakValueDictionary()

    def __reduce__(self) -> tuple[Any, ...]:
        return Fetcher, (self._copies,)

    @classmethod
    def if_needed(cls, location: Location, contents: Contents) -> "Fetcher | None":
        loose = contents.loose if contents.loose and _is_remote(contents.loose) else None
        if not loose and not any(map(_is_remote, contents.blobs)):
            return None
        # Files that have no versions could have changed since any earlier run made its copies.
        unversioned = loose and not (loose.versions and loose.versions.data)
        return cls(Copies(location.identity + (secrets.token_hex() if unversioned else "")))

    def find(self, file: Blob, offset: int, length: int) -> str | Fetch | None:
        """The path of the local copy, or the read that will bring it; None for a local file."""
        if not isinstance(file.storage, RemoteStorage):
            return None
        # A versioned file is the same under any token in its URL.
        place = url_identity(file.path) if file.version else file.path
        path = self._copies.path(f"{place} {file.version} {offset} {length}")
        fetch = self._under_way.get(path)
        if self._copies.has(path, length):
            return path
        if fetch is None or not fetch.can_be_shared:
            future = file.storage.fetch(file, offset, length, partial(self._copies.keep, path))
            fetch = self._under_way[path] = Fetch(future)
        return fetch

    @staticmethod
    def copy_at(path: str, length: int) -> bytes | None:
        """None if it has been removed meanwhile."""
        try:
            data = read_file(path)
        except FileNotFoundError:
            return None
        return data if len(data) >= length else None

    def remark(self) -> str:
        return f"fetched ahead, with a local copy in {printable(self._copies.folder)}"


def _is_remote(files: Any) -> bool:
    return isinstance(files.storage, RemoteStorage)

"""Fetches remote samples before they are needed, and keeps local copies of them."""

import hashlib
import os
import secrets
import sys
import weakref
from collections.abc import Callable
from concurrent.futures import Future
from functools import partial
from typing import Any

from stoker._base.errors import printable
from stoker._base.urls import url_identity
from stoker._sources.containers.spans import Contents
from stoker._storage.cache.copies import Copies
from stoker._storage.location import Location
from stoker._storage.remote import RemoteStorage
from stoker._storage.storage import Blob


class Fetch:
    """A remote read under way. It is cancelled when the last batch that wants it is dropped."""

    def __init__(self, future: "Future[bytes]") -> None:
        self._future = future
        self._process = os.getpid()

    def __del__(self, is_exiting: Callable[[], bool] = sys.is_finalizing) -> None:
        # The module's globals may be gone by the time the interpreter exits.
        if not is_exiting() and self._process == os.getpid():
            self._future.cancel()

    @property
    def can_be_shared(self) -> bool:
        failed = self._future.done() and self._future.exception() is not None
        return self._process == os.getpid() and not failed

    def result(self) -> bytes:
        return self._future.result()


class Fetcher:
    """Finds a remote sample's local copy, or starts to fetch it."""

    def __init__(self, copies: Copies) -> None:
        self._copies = copies
        # At an epoch's end, the next may ask for a sample that is still being fetched for this one.
        self._under_way: weakref.WeakValueDictionary[str, Fetch] = weakref.WeakValueDictionary()

    def __reduce__(self) -> tuple[Any, ...]:
        return Fetcher, (self._copies,)

    @classmethod
    def if_needed(cls, location: Location, contents: Contents) -> "Fetcher | None":
        loose = contents.loose if contents.loose and _is_remote(contents.loose) else None
        if not loose and not any(map(_is_remote, contents.blobs)):
            return None
        # Files that have no versions could have changed since any earlier run made its copies.
        salt = secrets.token_hex() if loose and not loose.has_versions else ""
        versions = hashlib.sha256(repr([blob.version for blob in contents.blobs]).encode())
        versions.update(loose.versions.data if loose and loose.versions else b"")
        return cls(Copies(location.identity + salt, versions.hexdigest()))

    def find(self, file: Blob, offset: int, length: int) -> str | Fetch | None:
        """Returns the local copy's path, the read that will bring it, or None for a local file."""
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

    def remark(self) -> str:
        return f"fetched ahead, with a local copy in {printable(self._copies.folder)}"


def _is_remote(files: Any) -> bool:
    return isinstance(files.storage, RemoteStorage)

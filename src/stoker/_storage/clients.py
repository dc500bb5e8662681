"""The client for any of fsspec's file systems, and the base of those for HTTP and S3.

A client makes single requests, on fsspec's event loop. `Session` schedules and retries them.
"""

import asyncio
import errno
import weakref
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from datetime import datetime
from functools import partial
from typing import Any, NamedTuple, Protocol

from stoker._base import limits
from stoker._base.errors import import_extra
from stoker._storage.storage import Blob, Entry, changed, checked

CONNECTIONS = 64
# A client of these protocols is one connection to the server that the URL names.
SERVER_PROTOCOLS = ("ftp", "sftp", "ssh")

# Where the file systems report an object's version, best first.
_VALIDATORS = (
    *("ETag", "etag", "generation", "blob_id", "sha"),
    *("LastModified", "last_modified", "mtime", "modificationTime", "modify", "created"),
)
_KINDS = {"ETag": "etag", "LastModified": "modified"}
_THREADS = 16
_DOWNLOAD_PIECE = 32 << 20


class Page(NamedTuple):
    """One request's part of a recursive listing."""

    files: list[Entry]
    cursors: list[str]  # Each leads to another page.


class Client(Protocol):
    """Paths are whole URLs, and the names of entries are relative to the path."""

    async def stat(self, path: str) -> Entry | None: ...

    async def entries(self, path: str) -> list[Entry]: ...

    async def page(self, path: str, cursor: str) -> Page:
        """Lists some of the files below a folder. The first page has the empty cursor."""

    async def glob(self, pattern: str) -> list[str]: ...

    async def read(self, blob: Blob, offset: int, length: int) -> bytes:
        """Returns just those bytes of the blob's version, or raises. See `Storage.read`."""

    async def download(self, blob: Blob, write: Callable[[bytes], object]) -> None:
        """Passes the whole content to `write`, in pieces."""


class FsspecClient:
    def __init__(self, protocol: str, options: dict[str, Any]) -> None:
        fsspec = import_extra("fsspec", "remote")
        # A dataset that is opened again must be listed again.
        uncached = {"skip_instance_cache": True, "use_listings_cache": False}
        if protocol in ("sftp", "ssh"):
            del uncached["use_listings_cache"]  # They have none, and would hand this to paramiko.
        self.fs = fsspec.filesystem(protocol, **(uncached | options))
        self._pool = ThreadPoolExecutor(1 if protocol in SERVER_PROTOCOLS else _THREADS)
        self._checks: weakref.WeakValueDictionary[str, _VersionCheck]
        self._checks = weakref.WeakValueDictionary()

    async def stat(self, path: str) -> Entry | None:
        try:
            return entry_of("", await self._call("info", path))
        except FileNotFoundError:
            return None

    async def entries(self, path: str) -> list[Entry]:
        return self._below(path, await self._call("ls", path, detail=True))

    async def page(self, path: str, cursor: str) -> Page:
        return Page(self._below(path, (await self._call("find", path, detail=True)).values()), [])

    async def glob(self, pattern: str) -> list[str]:
        return [self.fs.unstrip_protocol(path) for path in await self._call("glob", pattern)]

    async def read(self, blob: Blob, offset: int, length: int) -> bytes:
        """fsspec does not say which version it has read, so the object is looked up afterwards."""
        is_whole = length < 0
        if is_whole:
            limits.check_record(blob.size)
        part = {} if is_whole else {"start": offset, "end": offset + length}
        data: bytes = await self._call("cat_file", self.fs._strip_protocol(blob.path), **part)
        if validator_of(blob) or not is_whole:
            check = self._checks.setdefault(blob.path, _VersionCheck())
            await check.run(blob, partial(self._call, "info", blob.path))
        if is_whole:
            limits.check_record(len(data))
            if 0 <= blob.size != len(data):
                raise changed()
        elif len(data) > length:
            raise ConnectionError(f"the server sent {len(data):,} bytes when asked for {length:,}")
        return checked(data, offset, length)

    async def download(self, blob: Blob, write: Callable[[bytes], object]) -> None:
        if blob.size < 0:
            write(await self.read(blob, 0, -1))
        for offset in range(0, blob.size, _DOWNLOAD_PIECE):
            write(await self.read(blob, offset, min(_DOWNLOAD_PIECE, blob.size - offset)))

    async def _call(self, method: str, *arguments: Any, **options: Any) -> Any:
        if self.fs.async_impl:
            return await getattr(self.fs, "_" + method)(*arguments, **options)
        call = partial(getattr(self.fs, method), *arguments, **options)
        return await asyncio.get_running_loop().run_in_executor(self._pool, call)

    def _below(self, path: str, infos: Any) -> list[Entry]:
        prefix = self.fs._strip_protocol(path).strip("/")
        named = ((info["name"].lstrip("/").removeprefix(prefix), info) for info in infos)
        # Web consoles make an empty object with a slash at its end, to stand for a folder.
        return [
            entry_of(name.strip("/"), info)
            for name, info in named
            if name.strip("/") and (info["type"] == "directory" or not name.endswith("/"))
        ]


class _VersionCheck:
    """Looks one object up after reads of it. One lookup serves all reads that ended before it."""

    def __init__(self) -> None:
        self._lock = asyncio.Lock()
        self._reads = self._reads_covered = 0
        self._info: dict[str, Any] = {}

    async def run(self, blob: Blob, look_up: Callable[[], Any]) -> None:
        self._reads = read = self._reads + 1
        async with self._lock:
            if self._reads_covered < read:
                reads = self._reads
                self._info, self._reads_covered = await look_up(), reads
        expected, size = validator_of(blob), self._info.get("size")
        if size is not None and 0 <= blob.size != size:
            raise changed()
        if expected and expected not in _validators(self._info):
            raise changed()


def validator(kind: str, value: object) -> str:
    """What tells one version of an object from the next, such as its ETag, in one spelling."""
    if isinstance(value, datetime):
        value = int(value.timestamp()) if kind == "modified" else value.timestamp()
    text = str(value)
    if kind == "etag":
        # Servers mark an ETag in these ways when they compress an answer.
        text = text.removeprefix("W/").strip('"').removesuffix("-gzip")
    return f"{kind}:{text}"


def validator_of(blob: Blob) -> str:
    """A remote version is a size, a space and a validator. Empty if the store gave none."""
    return blob.version.partition(" ")[2]


def entry_of(name: str, info: dict[str, Any]) -> Entry:
    """Describes an object. One with no version is not to be read in ranges, as it could change."""
    size = -1 if info.get("size") is None else info["size"]
    best = next(iter(_validators(info)), "")
    version = best and f"{size} {best}"
    return Entry(name, info["type"] == "directory", size, version, has_ranges=bool(best))


def no_such_object() -> FileNotFoundError:
    return FileNotFoundError(errno.ENOENT, "the server has no such file")


def _validators(info: dict[str, Any]) -> list[str]:
    present = (key for key in _VALIDATORS if info.get(key) not in (None, "", '""'))
    return [validator(_KINDS.get(key, key), info[key]) for key in present]

"""One request to any of fsspec's file systems. These run on fsspec's event loop."""

import asyncio
import errno
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from typing import Any

from stoker._base import limits
from stoker._base.errors import import_extra
from stoker._storage.storage import Blob, Entry

CONNECTIONS = 64

# Each file system has its own word for it.
_VERSIONS = ("ETag", "etag", "generation", "blob_id", "LastModified", "mtime", "created")
_ONE_AT_A_TIME = ("ftp", "sftp", "ssh")
_THREADS = 16


class Client:
    def __init__(self, protocol: str, options: dict[str, Any]) -> None:
        fsspec = import_extra("fsspec", "remote")
        # A dataset that is opened again must be listed again.
        uncached = {"skip_instance_cache": True, "use_listings_cache": False}
        if protocol in _ONE_AT_A_TIME[1:]:
            del uncached["use_listings_cache"]  # It has none, and would hand this on to paramiko.
        self.fs = fsspec.filesystem(protocol, **(uncached | options))
        self._pool = ThreadPoolExecutor(1 if protocol in _ONE_AT_A_TIME else _THREADS)

    @staticmethod
    def join(path: str, name: str) -> str:
        return f"{path.removesuffix('/')}/{name}"

    async def stat(self, path: str) -> Entry | None:
        try:
            return _entry("", await self._call("info", path))
        except FileNotFoundError:
            return None

    async def entries(self, path: str) -> list[Entry]:
        return self._below(path, await self._call("ls", path, detail=True))

    async def walk(self, path: str) -> list[Entry]:
        return self._below(path, (await self._call("find", path, detail=True)).values())

    async def glob(self, pattern: str) -> list[str]:
        return [self.fs.unstrip_protocol(path) for path in await self._call("glob", pattern)]

    async def read(self, blob: Blob, offset: int, length: int) -> bytes:
        part = {"start": offset, "end": offset + length} if length >= 0 else {}
        try:
            data: bytes = await self._call("cat_file", blob.path, **part)
        except FileNotFoundError:
            raise no_such_object() from None
        if length < 0:
            limits.check_record(len(data))
        return data

    async def download(self, path: str, write: Callable[[bytes], object]) -> None:
        write(await self._call("cat_file", path))

    async def _call(self, method: str, *arguments: Any, **options: Any) -> Any:
        if self.fs.async_impl:
            return await getattr(self.fs, "_" + method)(*arguments, **options)
        call = partial(getattr(self.fs, method), *arguments, **options)
        return await asyncio.get_running_loop().run_in_executor(self._pool, call)

    def _below(self, path: str, infos: Any) -> list[Entry]:
        prefix = self.fs._strip_protocol(path).strip("/")
        named = ((info["name"].lstrip("/").removeprefix(prefix), info) for info in infos)
        # Consoles make an empty object with a slash at its end, to stand for a folder.
        return [
            _entry(name.strip("/"), info)
            for name, info in named
            if name.strip("/") and (info["type"] == "directory" or not name.endswith("/"))
        ]


def options_in(protocol: str, url: str) -> dict[str, Any]:
    """Where a client is for one server, that and the user come from the URL."""
    if protocol not in _ONE_AT_A_TIME:
        return {}
    found = import_extra("fsspec.utils", "remote").infer_storage_options(url)
    return {name: found[name] for name in ("host", "port", "username", "password") if name in found}


def no_such_object() -> FileNotFoundError:
    return FileNotFoundError(errno.ENOENT, "the server has no such file")


def _entry(name: str, info: dict[str, Any]) -> Entry:
    size = -1 if info.get("size") is None else info["size"]
    version = next((str(info[key]).strip('"') for key in _VERSIONS if info.get(key)), "")
    return Entry(name, info["type"] == "directory", size, version and f"{size} {version}")

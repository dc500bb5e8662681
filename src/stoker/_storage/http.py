"""Web servers. fsspec's own reads cannot tell whether a range was honoured, so these are ours."""

import asyncio
import html
import re
from collections.abc import AsyncIterator, Callable
from contextlib import asynccontextmanager
from typing import Any
from urllib.parse import quote, unquote, urljoin, urlsplit

from stoker._base import limits
from stoker._base.errors import import_extra
from stoker._storage.clients import CONNECTIONS, Client, no_such_object
from stoker._storage.storage import Blob, Entry, changed

_LINK = re.compile(r"""<a\s[^>]*?href=(["'])(.*?)\1""", re.IGNORECASE)
_CONNECT_SECONDS, _SILENT_SECONDS = 10, 30
# A link to a folder above it makes a tree without end.
_MAX_DEPTH = 16


class HttpClient(Client):
    """A folder is an index page, as most servers can make."""

    def __init__(self, protocol: str, options: dict[str, Any]) -> None:
        timeout = import_extra("aiohttp", "remote").ClientTimeout(
            sock_connect=_CONNECT_SECONDS, sock_read=_SILENT_SECONDS
        )
        settings = {"timeout": timeout, **options.get("client_kwargs", {})}
        super().__init__(protocol, options | {"client_kwargs": settings})

    @staticmethod
    def join(path: str, name: str) -> str:
        parts = urlsplit(path)
        tail = quote(name, errors="surrogateescape")
        return parts._replace(path=f"{parts.path.removesuffix('/')}/{tail}").geturl()

    async def stat(self, path: str) -> Entry | None:
        try:
            async with self._get(path, range_header(0, 1)) as response:
                headers, has_ranges = response.headers, _is_part(response)
                size = _whole_size(response)
                version = headers.get("ETag") or headers.get("Last-Modified")
                version = f"{size} {version}" if version else ""
                is_page = response.content_type == "text/html"
                return Entry("", is_page, size, version, has_ranges=has_ranges and size >= 0)
        except FileNotFoundError:
            # Not every server redirects to a folder's name with the slash.
            found = await self.stat(folder) if (folder := self.join(path, "")) != path else None
            return found if found and found.is_folder else None

    async def entries(self, path: str) -> list[Entry]:
        async with self._get(self.join(path, "")) as response:
            base, page = str(response.url), await response.text(errors="replace")
        folder = unquote(urljoin(base, "."), errors="surrogateescape")
        found = {}
        for _, link in _LINK.findall(page):
            target = urlsplit(urljoin(base, html.unescape(link)))._replace(query="", fragment="")
            name = unquote(target.geturl(), errors="surrogateescape").removeprefix(folder)
            if name and "/" not in name.removesuffix("/"):
                found[name] = Entry(name.removesuffix("/"), name.endswith("/"))
        return list(found.values())

    async def walk(self, path: str) -> list[Entry]:
        files, folders, turns = [], [""], asyncio.Semaphore(CONNECTIONS)

        async def listed(folder: str) -> list[Entry]:
            async with turns:
                entries = await self.entries(self.join(path, folder))
            return [entry._replace(name=folder + entry.name) for entry in entries]

        for _ in range(_MAX_DEPTH):
            level = [one for some in await asyncio.gather(*map(listed, folders)) for one in some]
            files += [entry for entry in level if not entry.is_folder]
            if not (folders := [entry.name + "/" for entry in level if entry.is_folder]):
                return files
        raise ValueError(f"its folders are more than {_MAX_DEPTH} deep")

    async def read(self, blob: Blob, offset: int, length: int) -> bytes:
        async with self._get(blob.path, part_header(blob, offset, length)) as response:
            return await body_of(response, blob, offset, length)

    async def download(self, path: str, write: Callable[[bytes], object]) -> None:
        async with self._get(path) as response:
            async for chunk in response.content.iter_any():
                write(chunk)

    @asynccontextmanager
    async def _get(self, url: str, headers: dict[str, str] | None = None) -> AsyncIterator[Any]:
        session, options = await self.fs.set_session(), dict(self.fs.kwargs)
        headers = {**options.pop("headers", {}), "Accept-Encoding": "identity", **(headers or {})}
        async with session.get(self.fs.encode_url(url), headers=headers, **options) as response:
            check_status(response)
            yield response


def range_header(offset: int, length: int) -> dict[str, str]:
    return {"Range": f"bytes={offset}-{offset + length - 1}"}


def part_header(blob: Blob, offset: int, length: int) -> dict[str, str]:
    return {} if length < 0 or length == blob.size else range_header(offset, length)


def check_status(response: Any) -> None:
    answer = f"the server answered {response.status} {response.reason}"
    if response.status in (404, 410):
        raise no_such_object()
    if response.status in (401, 403):
        raise PermissionError(answer)
    if response.status not in (200, 206, 416):
        raise ConnectionError(answer)


async def body_of(response: Any, blob: Blob, offset: int, length: int) -> bytes:
    if not _is_part(response) and part_header(blob, offset, length):
        raise ConnectionError("the server sent the whole file when asked for a part")
    data: bytes = await (response.read() if length >= 0 else _whole_record(response))
    size = _whole_size(response)
    if response.status == 416 or (min(size, blob.size) >= 0 and size != blob.size):
        raise changed()
    return data


async def _whole_record(response: Any) -> bytes:
    """A server need not say how much it is going to send."""
    limits.check_record(_whole_size(response))
    chunks, size = [], 0
    async for chunk in response.content.iter_any():
        limits.check_record(size := size + len(chunk))
        chunks.append(chunk)
    return b"".join(chunks)


def _is_part(response: Any) -> bool:
    """Some servers answer 200 where they should say 206."""
    return response.status != 200 or "Content-Range" in response.headers


def _whole_size(response: Any) -> int:
    if not _is_part(response):
        encoded = response.headers.get("Content-Encoding", "identity") != "identity"
        return -1 if encoded or response.content_length is None else int(response.content_length)
    size = response.headers.get("Content-Range", "").rpartition("/")[2]
    return int(size) if size.isdigit() else -1

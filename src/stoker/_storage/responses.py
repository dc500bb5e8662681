"""Checks an HTTP response against the request and the object's version, and decodes its body.

The clients for web servers and for S3 differ in how they send a GET. Both read through here.
"""

import re
import zlib
from collections.abc import AsyncIterator, Callable, Iterator, Mapping
from contextlib import AbstractAsyncContextManager, suppress
from datetime import datetime, timezone
from email.utils import parsedate_to_datetime
from http import HTTPStatus
from typing import Any, NamedTuple

from stoker._base import limits
from stoker._base.errors import printable
from stoker._storage.clients import no_such_object, validator, validator_of
from stoker._storage.storage import Blob, Entry, changed

_CONTENT_RANGE = re.compile(r"bytes[ =](?:(\d+)-(\d+)|\*)/(\d+|\*)", re.IGNORECASE)
_ZLIB_ENCODINGS = ("gzip", "x-gzip", "deflate")
# Stores repeat whatever was set at upload, such as "aws-chunked" or "utf-8". That is ignored.
_ENCODINGS = (*_ZLIB_ENCODINGS, "br", "zstd", "compress", "x-compress")
_PIECE = 1 << 20


class Response(NamedTuple):
    status: int
    headers: Mapping[str, str]  # It can be indexed by names in lower case.
    body: AsyncIterator[bytes]  # It is not decoded.
    url: Any = None  # It is where redirects have led, as a yarl URL.


# Sends a GET for a URL, with some more headers. An error status raises.
Get = Callable[[str, dict[str, str]], AbstractAsyncContextManager[Response]]
_SizeCheck = Callable[[int], None]


class StatusError(ConnectionError):
    """The server has answered with a status that a retry may cure."""

    def __init__(self, status: int, headers: Mapping[str, str]) -> None:
        super().__init__(_answered(status))
        self.status, self.headers = status, headers


def check_status(status: int, headers: Mapping[str, str], hint: str = "") -> None:
    """Raises for an error status. The hint is added if the server has refused access."""
    if status in (404, 410):
        raise no_such_object()
    if status in (401, 403) and "retry-after" not in headers:
        raise PermissionError(_answered(status) + hint)
    if status not in (200, 206, 416):
        raise StatusError(status, headers)


def range_header(offset: int, length: int) -> dict[str, str]:
    return {"Range": f"bytes={offset}-{offset + length - 1}"}


def http_date(text: str | None) -> datetime | None:
    with suppress(TypeError, ValueError, OverflowError):
        date = parsedate_to_datetime(text or "")
        return date if date.tzinfo else date.replace(tzinfo=timezone.utc)
    return None


def encodings_of(headers: Mapping[str, str]) -> list[str]:
    """The compressions that Content-Encoding names."""
    if not (header := headers.get("content-encoding")):
        return []
    return [name for name in header.lower().replace(",", " ").split() if name in _ENCODINGS]


def entry_of_probe(response: Response) -> Entry:
    """Describes a file from the response to a request for its first byte.

    Two kinds of file can only be read whole. The ranges of an encoded one count its compressed
    bytes, and those of one with no version could come from different uploads.
    """
    headers = response.headers
    size = -1 if encodings_of(headers) else _total_size(response)
    found = _validator_in(headers, "etag") or _validator_in(headers, "modified")
    if not found or is_too_new(headers):
        return Entry("", False, size, has_ranges=False)
    has_ranges = size >= 0 and "content-range" in headers
    return Entry("", False, size, f"{size} {found}", has_ranges=has_ranges)


def is_too_new(headers: Mapping[str, str]) -> bool:
    """Whether a file's only version is a date in this very second, in which it may change again."""
    modified = http_date(headers.get("last-modified"))
    has_etag = bool(_validator_in(headers, "etag"))
    return not has_etag and modified is not None and modified == http_date(headers.get("date"))


async def read(get: Get, blob: Blob, offset: int, length: int, *, as_stored: bool = False) -> bytes:
    """Reads a range of a blob, or with a negative length all of it, as one record.

    With `as_stored`, Content-Encoding is metadata of the stored bytes, which sizes and ranges
    count, as in S3. A range is then never decoded.
    """
    pieces: list[bytes] = []
    if length < 0:
        await download(get, blob, pieces.append, check_size=limits.check_record)
        return b"".join(pieces)
    if length == blob.size and not as_stored:  # This way needs no support for ranges.
        await download(get, blob, pieces.append, check_size=_at_most(length))
        if len(data := b"".join(pieces)) != length:
            raise changed()
        return data
    end = offset + length
    while offset < end:  # A server may send only the start of a range.
        async with get(blob.path, range_header(offset, end - offset)) as response:
            is_encoded = bool(encodings_of(response.headers)) and not as_stored
            _check_version(response, blob, has_size=not is_encoded)
            if is_encoded:
                raise ConnectionError("the server compressed a part of a file that it stores plain")
            count = _count_in_range(response, offset, end)
            pieces += [piece async for piece in _body(response, count)]
        offset += count
    return b"".join(pieces)


async def download(
    get: Get, blob: Blob, write: Callable[[bytes], object], check_size: _SizeCheck | None = None
) -> None:
    """Passes a blob's decoded content to `write`. `check_size` sees how much there is so far."""
    async with get(blob.path, {}) as response:
        _check_version(response, blob, has_size=not encodings_of(response.headers))
        await read_whole(response, write, check_size, blob.size)


async def read_whole(
    response: Response,
    write: Callable[[bytes], object],
    check_size: _SizeCheck | None,
    known_size: int = -1,
) -> None:
    """Passes the decoded body of a response that must hold a whole file to `write`."""
    size, encodings = _total_size(response), encodings_of(response.headers)
    is_part = response.status != 200 or "content-range" in response.headers
    if is_part and _count_in_range(response, 0, size) != size:
        raise ConnectionError("the server sent a part when asked for the whole file")
    pieces = _body(response, known_size if size < 0 and not encodings else size)
    for encoding in reversed(encodings):
        pieces = _decoded(pieces, encoding)
    # Once the size is known and has been checked, the body cannot exceed it.
    if check_size and size >= 0 and not encodings:
        check_size(size)
        check_size = None
    total = 0
    async for piece in pieces:
        if check_size:
            check_size(total := total + len(piece))
        write(piece)


def _answered(status: int) -> str:
    """The server's own phrase is left out, since it could repeat the request."""
    phrase = next((known.phrase for known in HTTPStatus if known == status), "")
    return f"the server answered {status} {phrase}".rstrip()


def _at_most(most: int) -> _SizeCheck:
    def check(size: int) -> None:
        if size > most:
            raise changed()

    return check


def _validator_in(headers: Mapping[str, str], kind: str) -> str:
    if kind == "etag":
        return validator(kind, tag) if (tag := headers.get("etag", "")).strip('"') else ""
    if not (text := headers.get("last-modified")):
        return ""
    return validator(kind, http_date(text) or text)


def _check_version(response: Response, blob: Blob, has_size: bool) -> None:
    if response.status == 416:  # The range was inside the file when that was opened.
        raise changed()
    size = _total_size(response) if has_size else -1
    if min(size, blob.size) >= 0 and size != blob.size:
        raise changed()
    if expected := validator_of(blob):
        found = _validator_in(response.headers, expected.partition(":")[0])
        if not found:
            raise ConnectionError("the server no longer says which version of the file it sends")
        if found != expected:
            raise changed()


def _total_size(response: Response) -> int:
    """The size of the whole file as it is sent, or -1 if the server does not say."""
    # Some servers answer 200 where they should say 206, so the header decides.
    if response.status == 200 and "content-range" not in response.headers:
        size = response.headers.get("content-length", "")
    else:
        size = response.headers.get("content-range", "").rpartition("/")[2]
    return int(size) if size.isdecimal() else -1


def _count_in_range(response: Response, offset: int, end: int) -> int:
    """How many bytes the response holds. They must start at `offset` and not pass `end`."""
    header = response.headers.get("content-range")
    if header is None and response.status == 200:
        if offset == 0 and _total_size(response) == end:
            return end
        raise ConnectionError("the server sent the whole file when asked for a part")
    match = _CONTENT_RANGE.fullmatch(header or "")
    if not match or not match[1]:
        raise ConnectionError("the server did not say which part of the file it sent")
    first, last = int(match[1]), int(match[2])
    if first != offset or not first <= last < end:
        raise ConnectionError(
            f"the server sent bytes {first} to {last} when asked for {offset} to {end - 1}"
        )
    return last + 1 - first


async def _body(response: Response, size: int) -> AsyncIterator[bytes]:
    """The body, which must have `size` bytes unless that is negative."""
    count = 0
    async for piece in response.body:
        count += len(piece)
        if 0 <= size < count:
            raise ConnectionError(f"the server sent more than the {size:,} bytes that were due")
        yield piece
    if count < size:
        raise ConnectionError(f"the server sent {count:,} of {size:,} bytes")


async def _decoded(pieces: AsyncIterator[bytes], encoding: str) -> AsyncIterator[bytes]:
    """aiohttp could do this, but it would take a stream that is cut off for a whole one."""
    if encoding not in _ZLIB_ENCODINGS:
        raise ValueError(
            f"it has Content-Encoding: {printable(encoding)}; store it plain or with gzip"
        )
    inflater, packed, unpacked = _Inflater(), 0, 0
    async for piece in pieces:
        room = limits.Unpacking(packed := packed + len(piece))
        try:
            for plain in inflater.feed(piece):
                room.check(unpacked := unpacked + len(plain))
                yield plain
        except zlib.error as error:
            raise ValueError(f"its Content-Encoding is {encoding}, but: {error}") from None
    if packed and not inflater.is_at_end:
        raise ConnectionError(f"the server's {encoding} stream is cut off")


class _Inflater:
    """Decompresses gzip members or a zlib stream, in pieces of bounded size."""

    _ANY_HEADER = zlib.MAX_WBITS | 32

    def __init__(self) -> None:
        self._stream = zlib.decompressobj(self._ANY_HEADER)

    @property
    def is_at_end(self) -> bool:
        return self._stream.eof

    def feed(self, data: bytes) -> Iterator[bytes]:
        while data:
            if self._stream.eof:
                self._stream = zlib.decompressobj(self._ANY_HEADER)
            yield self._stream.decompress(data, _PIECE)
            data = self._stream.unused_data if self._stream.eof else self._stream.unconsumed_tail

"""Object stores and web servers, read like a file system from any thread.

Samples are fetched by ranged requests, at least 256 ahead of need and over up to 64 connections. A
folder is listed at every opening, and on a web server it is an index page. Of a zip file only the
directory is read. Tar, Parquet and folder2lmdb files are read through once, to find the offsets and
the labels.

A file is downloaded whole if its server serves no ranges, if it has no version, or if it is stored
with a `Content-Encoding`. stoker decodes `gzip` and `deflate`, while `br` and `zstd` are errors.

An object's version is its size with its `ETag`, or else with its `Last-Modified` date. Every answer
is checked against the range that was asked for, and against the version at the time of opening. If
the object has been replaced, the read fails whatever `on_error` says, and nothing is cached. A date
has whole seconds, so stoker waits up to a second before it opens a file that has only just been
written. Stores other than S3 and web servers do not say which version they have read, so their
objects are looked up again after a read. The images that a file list or an index page names have no
version, and each is read whole, as it is at that moment.
"""

import os
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Mapping
from concurrent.futures import Future
from functools import partial
from typing import IO, Any, TypeVar

from stoker._base.errors import import_extra
from stoker._base.urls import authority_of, is_web, origin_of, protocol_of
from stoker._storage import http
from stoker._storage.clients import SERVER_PROTOCOLS, Client, FsspecClient, Page, validator_of
from stoker._storage.s3 import S3Client
from stoker._storage.session import Request, Session
from stoker._storage.storage import Blob, Entry, buffered

_T = TypeVar("_T")
Options = dict[str, Any]

_ALIASES = {"s3a": "s3", "gs": "gcs", "ssh": "sftp"}
_LOCAL = "file://"
_SECRET_OPTIONS = ("key", "secret", "token", "password", "headers", "cookies", "auth", "params")

# Sessions by process and settings. They are never freed: a forked child would close one that is
# garbage, wait for an event loop that does not run there, and disturb its parent's connections.
_sessions: dict[tuple[int, str], Session] = {}
_SETTINGS = (
    *("AWS_", "AZURE_", "GOOGLE_", "HF_", "FSSPEC_"),
    *("HTTP_PROXY", "HTTPS_PROXY", "ALL_PROXY", "NO_PROXY"),
)


class RemoteStorage:
    """Reads URLs of any protocol and host. Each process makes its own connections, on first use.

    Options belong to a scope, which is the origin of a web or FTP server, or the protocol of an
    object store. A URL in another scope is read without them.
    """

    def __init__(self, options_by_scope: dict[str, Options]) -> None:
        self._options = options_by_scope
        self._sessions: dict[str, Session] = {}

    @classmethod
    def given_for(cls, urls: Iterable[str], options: Options | None) -> "RemoteStorage":
        """The storage for `storage_options` that the user has passed along with these URLs."""
        return cls(_by_scope(set(map(scope_of, urls)), options or {}))

    @classmethod
    def named_by_local_file(cls, urls: Iterable[str], options: Options | None) -> "RemoteStorage":
        """The storage for URLs in a local list, beside which there may be local paths.

        If the URLs are in several scopes, nothing says which of them the options were meant for.
        """
        scopes: set[str] = set()
        known: tuple[str, ...] = ()
        for url in urls:
            if not url.startswith(known) and (scope := scope_of(url)) != _LOCAL:
                scopes.add(scope)
                known = (f"{url.partition('://')[0]}://{authority_of(url)}/",)
                if len(scopes) > 1:
                    scopes.clear()
                    break
        return cls(_by_scope(scopes, options or {}) | {_LOCAL: {}})

    def __reduce__(self) -> tuple[Any, ...]:
        return RemoteStorage, (self._options,)

    def __repr__(self) -> str:
        return "RemoteStorage()"

    def stat(self, path: str) -> Entry | None:
        return self._start(path, lambda client: client.stat(path)).result()

    def entries(self, path: str, most: int | None = None) -> list[Entry]:
        return self._start(path, lambda client: client.entries(path)).result()[:most]

    def walk(self, path: str) -> list[Entry]:
        """All files below a folder, named by their paths from there."""

        def ask(cursor: str) -> "Future[Page]":
            return self._start(path, lambda client: client.page(path, cursor))

        files: list[Entry] = []
        pages = deque([ask("")])
        try:
            while pages:
                page = pages.popleft().result()
                files += page.files
                pages += map(ask, page.cursors)
        finally:
            for unwanted in pages:
                unwanted.cancel()
        return files

    def glob(self, pattern: str) -> list[str]:
        return self._start(pattern, lambda client: client.glob(pattern)).result()

    def join(self, path: str, name: str) -> str:
        return http.join(path, name) if is_web(path) else f"{path.removesuffix('/')}/{name}"

    def read(self, blob: Blob, offset: int, length: int) -> bytes:
        return self.fetch(blob, offset, length).result()

    def fetch(
        self, blob: Blob, offset: int, length: int, keep: Callable[[bytes], None] | None = None
    ) -> "Future[bytes]":
        """Starts a read, which fails unless the object still has the blob's version.

        `keep` gets the bytes once they are checked, always on one thread, before the future does.
        """
        return self._start(blob.path, partial(_read, blob, offset, length, keep))

    def download(self, blob: Blob, write: Callable[[bytes], object]) -> None:
        """Passes on the content of a file that can only be read from its start, in pieces."""
        self._start(blob.path, _Download(blob, write)).result()

    def open(self, blob: Blob) -> IO[bytes]:
        return buffered(blob)

    def _start(self, url: str, request: Request[_T]) -> "Future[_T]":
        # One client serves all web servers, since it has to follow redirects among them.
        name = protocol_of(url) or "file"
        if name in SERVER_PROTOCOLS:
            name += f" {authority_of(url)}"
        session = self._sessions.get(name)
        if session is None or session.process != os.getpid():
            session = self._sessions[name] = self._shared_session(url)
        return session.start(request, url)

    def _shared_session(self, url: str) -> Session:
        protocol, options = protocol_of(url) or "file", self._options.get(scope_of(url), {})
        make: Callable[[Options], Client] = partial(FsspecClient, protocol)
        if is_web(url):
            protocol, make = "http", http.HttpClient
            options = {s: o for s, o in self._options.items() if is_web(s) or s == http.ANY_ORIGIN}
        elif scope_of(url) == "s3://":
            make = partial(S3Client, protocol)
        elif protocol in SERVER_PROTOCOLS:
            options = _login_in(url) | options
        elif protocol == "file" and _LOCAL not in self._options:
            raise ValueError("a remote dataset cannot name a local file")
        environment = sorted(i for i in os.environ.items() if i[0].upper().startswith(_SETTINGS))
        configured = import_extra("fsspec.config", "remote").conf
        key = os.getpid(), repr((protocol, options, environment, configured))
        if key not in _sessions:
            _sessions.setdefault(key, Session(make(options), _secrets_in(options)))
        return _sessions[key]


class _Download:
    """A request for a whole file. A retry passes on only what the earlier tries did not."""

    def __init__(self, blob: Blob, write: Callable[[bytes], object]) -> None:
        self._blob, self._write = blob, write
        self._written = self._position = 0

    async def __call__(self, client: Client) -> None:
        if self._written and not validator_of(self._blob):
            raise ConnectionError("the download broke off, and has no version to resume it by")
        self._position = 0
        await client.download(self._blob, self._take)

    def _take(self, piece: bytes) -> None:
        if new := piece[max(0, self._written - self._position) :]:
            self._write(new)
            self._written += len(new)
        self._position += len(piece)


def scope_of(url: str) -> str:
    """What options can be given for: `https://example.org:8443`, `ftp://example.org` or `s3://`."""
    protocol = protocol_of(url) or "file"
    if is_web(url) or protocol in SERVER_PROTOCOLS:
        return origin_of(url)
    return f"{_ALIASES.get(protocol, protocol)}://"


def _by_scope(scopes: set[str], options: Options) -> dict[str, Options]:
    """Options under a URL as their key are for that URL's scope, and the rest for `scopes`."""
    keyed = {scope_of(name): own for name, own in options.items() if protocol_of(name)}
    plain = {name: value for name, value in options.items() if not protocol_of(name)}
    found = {scope: plain | keyed.get(scope, {}) for scope in sorted(scopes)}
    if all(map(is_web, scopes)):
        found[http.ANY_ORIGIN] = plain
    return keyed | found


def _login_in(url: str) -> Options:
    found = import_extra("fsspec.utils", "remote").infer_storage_options(url)
    return {name: found[name] for name in ("host", "port", "username", "password") if name in found}


def _secrets_in(value: object, is_secret: bool = False) -> Iterator[str]:
    """The strings in some options that could be credentials."""
    if isinstance(value, Mapping):
        for name, inner in value.items():
            is_named_so = any(word in str(name).lower() for word in _SECRET_OPTIONS)
            yield from _secrets_in(inner, is_secret or (is_named_so and "://" not in str(name)))
    elif is_secret and isinstance(value, str):
        yield from value.split()[-1:]  # A header may start with a word such as "Bearer".


async def _read(
    blob: Blob, offset: int, length: int, keep: Callable[[bytes], None] | None, client: Client
) -> bytes:
    data = await client.read(blob, offset, length) if length else b""
    if keep:
        keep(data)
    return data

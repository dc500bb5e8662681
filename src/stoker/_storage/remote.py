"""Object stores and web servers, read like a file system from any thread."""

import os
from collections.abc import Callable
from concurrent.futures import Future
from functools import partial
from typing import IO, Any, TypeVar

from stoker._base.errors import import_extra
from stoker._storage.clients import Client
from stoker._storage.http import HttpClient
from stoker._storage.s3 import S3Client
from stoker._storage.session import Request, Session
from stoker._storage.storage import Blob, Entry, buffered, checked

_T = TypeVar("_T")

_CLIENTS: dict[str, type[Client]] = {
    **dict.fromkeys(("http", "https"), HttpClient),
    **dict.fromkeys(("s3", "s3a"), S3Client),
}

# By process and settings, and never freed. Were one garbage at a fork, the child would close it:
# it would wait for an event loop that does not run there, and disturb the parent's connections.
_sessions: dict[tuple[int, str], Session] = {}
_SETTINGS = ("AWS_", "AZURE_", "GOOGLE_", "HF_", "FSSPEC_")


class RemoteStorage:
    """Paths are whole URLs. Each process makes its own connections, on first use."""

    def __init__(self, protocol: str, options: dict[str, Any]) -> None:
        self.protocol = protocol
        self._options = options
        self._kind = _CLIENTS.get(protocol, Client)
        self._session: Session | None = None

    def __reduce__(self) -> tuple[Any, ...]:
        return RemoteStorage, (self.protocol, self._options)

    def stat(self, path: str) -> Entry | None:
        return self._start(lambda client: client.stat(path)).result()

    def entries(self, path: str, most: int | None = None) -> list[Entry]:
        return self._start(lambda client: client.entries(path)).result()[:most]

    def walk(self, path: str) -> list[Entry]:
        """All files below a folder, named by their paths from there."""
        return self._start(lambda client: client.walk(path)).result()

    def glob(self, pattern: str) -> list[str]:
        return self._start(lambda client: client.glob(pattern)).result()

    def join(self, path: str, name: str) -> str:
        return self._kind.join(path, name)

    def read(self, blob: Blob, offset: int, length: int) -> bytes:
        return self.fetch(blob, offset, length).result()

    def fetch(
        self, blob: Blob, offset: int, length: int, keep: Callable[[bytes], None] | None = None
    ) -> "Future[bytes]":
        """Starts a read. `keep` gets the bytes, always on one thread, before the future does."""
        return self._start(partial(_read, blob, offset, length, keep))

    def download(self, path: str, write: Callable[[bytes], object]) -> None:
        """For a file that can only be read from its start. It is tried once."""
        self._start(lambda client: client.download(path, write), retries=False).result()

    def open(self, blob: Blob) -> IO[bytes]:
        return buffered(blob)

    def _start(self, request: Request[_T], retries: bool = True) -> "Future[_T]":
        session = self._session
        if session is None or session.process != os.getpid():
            session = self._session = self._shared_session()
        return session.start(request, retries)

    def _shared_session(self) -> Session:
        environment = sorted(item for item in os.environ.items() if item[0].startswith(_SETTINGS))
        configured = import_extra("fsspec.config", "remote").conf
        key = os.getpid(), repr((self.protocol, self._options, environment, configured))
        if key not in _sessions:
            _sessions.setdefault(key, Session(self._kind(self.protocol, self._options)))
        return _sessions[key]


async def _read(
    blob: Blob, offset: int, length: int, keep: Callable[[bytes], None] | None, client: Client
) -> bytes:
    data = checked(await client.read(blob, offset, length), offset, length) if length else b""
    if keep:
        keep(data)
    return data

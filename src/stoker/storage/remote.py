"""Object stores and web servers: many requests at once, each tried a few times."""

import asyncio
import os
import random
from collections.abc import Awaitable, Callable
from concurrent.futures import Future
from typing import IO, Any, TypeVar

from stoker.errors import cause_of, import_extra
from stoker.storage.clients import CONNECTIONS, Client
from stoker.storage.http import HttpClient
from stoker.storage.s3 import S3Client
from stoker.storage.storage import Blob, Entry, buffered, checked

_T = TypeVar("_T")

_CLIENTS: dict[str, type[Client]] = {
    **dict.fromkeys(("http", "https"), HttpClient),
    **dict.fromkeys(("s3", "s3a"), S3Client),
}
_PAUSES = (0.05, 0.2, 0.8)

# A forked child has its parent's clients, whose event loop does not run there. Were they freed,
# they would wait for it.
_inherited: list[object] = []


class RemoteStorage:
    """Paths are whole URLs. Each process makes its own connections, on first use."""

    def __init__(self, protocol: str, options: dict[str, Any]) -> None:
        self.protocol = protocol
        self._options = options
        self._kind = _CLIENTS.get(protocol, Client)
        self._session: _Session | None = None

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

        async def read(client: Client) -> bytes:
            data = (
                checked(await client.read(blob, offset, length), offset, length) if length else b""
            )
            if keep:
                keep(data)
            return data

        return self._start(read)

    def download(self, path: str, write: Callable[[bytes], object]) -> None:
        """For a file that can only be read from its start. It is tried once."""
        self._start(lambda client: client.download(path, write), pauses=()).result()

    def open(self, blob: Blob) -> IO[bytes]:
        return buffered(blob)

    def _start(
        self, request: Callable[[Client], Awaitable[_T]], pauses: tuple[float, ...] = _PAUSES
    ) -> "Future[_T]":
        session = self._session
        if session is None or session.process != os.getpid():
            _inherited.extend([session] if session else [])
            session = self._session = _Session(self._kind(self.protocol, self._options))
        return asyncio.run_coroutine_threadsafe(session.run(request, pauses), session.loop)


class _Session:
    def __init__(self, client: Client) -> None:
        self.process = os.getpid()
        self.loop = import_extra("fsspec.asyn", "remote").get_loop()
        self._client = client
        self._turns = asyncio.Semaphore(CONNECTIONS)

    async def run(
        self, request: Callable[[Client], Awaitable[_T]], pauses: tuple[float, ...]
    ) -> _T:
        """Whatever is not plainly the file's own fault ends as a ConnectionError, never skipped."""
        tries = 0
        async with self._turns:
            while True:
                try:
                    return await request(self._client)
                except Exception as error:
                    if type(error) in (FileNotFoundError, ValueError, ImportError):
                        raise
                    if isinstance(error, PermissionError) or tries == len(pauses):
                        tried = f" (tried {tries + 1} times)" if tries else ""
                        raise ConnectionError(cause_of(error) + tried) from error
                await asyncio.sleep(pauses[tries] * _jitter.uniform(0.5, 1.5))
                tries += 1


# Not the global generator, whose draws belong to the user.
_jitter = random.SystemRandom()

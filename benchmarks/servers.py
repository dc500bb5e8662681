"""A real S3 and web server on loopback, behind a proxy that adds delay and failures.

The server is rclone, version 1.65 or newer.
"""

import asyncio
import contextlib
import os
import shutil
import socket
import subprocess
import threading
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

KEY, SECRET = "local-key", "local-secret"
_FAULTS = {
    "500": b"HTTP/1.1 500 Internal Server Error\r\nContent-Length: 0\r\n\r\n",
    "503": b"HTTP/1.1 503 Service Unavailable\r\nContent-Length: 0\r\n\r\n",
    "drop": b"",
}


def has_rclone() -> bool:
    if not shutil.which("rclone"):
        return False
    return b" s3 " in subprocess.run(["rclone", "serve", "--help"], capture_output=True).stdout


def s3_options(port: int) -> dict[str, Any]:
    return {"key": KEY, "secret": SECRET, "endpoint_url": f"http://127.0.0.1:{port}"}


@contextlib.contextmanager
def rclone(protocol: str, root: Path, *options: str) -> Iterator[int]:
    """Serves a folder as "s3", whose buckets are its folders, or as "http". Gives the port."""
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        port = probe.getsockname()[1]
    command = ["rclone", "serve", protocol, str(root), f"--addr=127.0.0.1:{port}", *options]
    command += [f"--auth-key={KEY},{SECRET}"] if protocol == "s3" else []
    command += ["--read-only", "--quiet", f"--config={os.devnull}"]
    with subprocess.Popen(command, stderr=subprocess.DEVNULL) as server:
        try:
            _wait_for(port, server)
            yield port
        finally:
            server.kill()


def _wait_for(port: int, server: "subprocess.Popen[bytes]") -> None:
    while server.poll() is None:
        with contextlib.suppress(OSError), socket.create_connection(("127.0.0.1", port)):
            return
        time.sleep(0.02)
    raise RuntimeError("rclone did not start")


class Proxy:
    """Delays requests and makes some fail.

    `fault` gets each request's head, and returns "500", "503", "drop", "cut", "hang" or None.
    """

    def __init__(self, upstream: int, delay: float = 0) -> None:
        self.upstream = upstream
        self.delay = delay
        self.fault: Callable[[str], str | None] = lambda request: None
        self.requests: list[str] = []
        self.waiting = self.most_waiting = 0
        self.loop = asyncio.new_event_loop()
        listening = self.loop.create_server(lambda: _Client(self), "127.0.0.1", 0, backlog=512)
        self._server = self.loop.run_until_complete(listening)
        self.port = self._server.sockets[0].getsockname()[1]
        threading.Thread(target=self.loop.run_forever, daemon=True).start()

    def close(self) -> None:
        self.fault = lambda request: "drop"
        self.loop.call_soon_threadsafe(self._server.close)


class _Pipe(asyncio.Protocol):
    """Passes what it receives to the other end."""

    transport: Any = None
    other: Any = None
    is_cut = False  # If so, it passes on all but the last byte of the next piece, and hangs up.

    def connection_made(self, transport: Any) -> None:
        self.transport = transport

    def data_received(self, data: bytes) -> None:
        self.other.transport.write(data[:-1] if self.is_cut else data)
        if self.is_cut:
            self.transport.close()

    def connection_lost(self, error: Exception | None) -> None:
        if self.other and self.other.transport:
            self.other.transport.close()


class _Client(_Pipe):
    def __init__(self, proxy: Proxy) -> None:
        self._proxy = proxy
        self._head = b""

    def data_received(self, data: bytes) -> None:
        self._head += data
        if self._head.endswith(b"\r\n\r\n"):  # No request has a body.
            head, self._head = self._head, b""
            self._task = self._proxy.loop.create_task(self._answer(head))

    async def _answer(self, head: bytes) -> None:
        proxy = self._proxy
        proxy.requests.append(head.decode())
        proxy.waiting += 1
        proxy.most_waiting = max(proxy.most_waiting, proxy.waiting)
        await asyncio.sleep(proxy.delay)
        proxy.waiting -= 1
        if (fault := proxy.fault(head.decode())) in (None, "cut"):
            await self._pass_on(head, is_cut=fault == "cut")
        elif fault != "hang":
            self.transport.write(_FAULTS[fault])
            self.transport.close()

    async def _pass_on(self, head: bytes, is_cut: bool) -> None:
        if self.other is None:
            connect = self._proxy.loop.create_connection
            _, self.other = await connect(_Pipe, "127.0.0.1", self._proxy.upstream)
            self.other.other = self
        self.other.is_cut = is_cut
        self.other.transport.write(head)

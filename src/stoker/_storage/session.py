"""One process's requests to one store: a bounded number at once, each tried a few times."""

import asyncio
import os
import random
from collections import deque
from collections.abc import Awaitable, Callable
from concurrent.futures import Future
from functools import partial
from typing import Any, TypeVar

from stoker._base.errors import cause_of, import_extra
from stoker._base.limits import LimitError
from stoker._storage.clients import CONNECTIONS, Client

_T = TypeVar("_T")
Request = Callable[[Client], Awaitable[_T]]

_PAUSES = (0.05, 0.2, 0.8)
# Not the global generator, whose draws belong to the user.
_jitter = random.SystemRandom()


class Session:
    """A request becomes a task only when its turn comes.

    A waiting task is dozens of objects, which live long enough to count as old. The more of those,
    the more often the garbage collector stops the training loop to go through the whole heap.
    """

    def __init__(self, client: Client) -> None:
        self.process = os.getpid()
        self._loop = import_extra("fsspec.asyn", "remote").get_loop()
        self._client = client
        self._waiting: deque[tuple[Future[Any], Request[Any], bool]] = deque()
        self._running: set[asyncio.Task[Any]] = set()

    def start(self, request: Request[_T], retries: bool) -> "Future[_T]":
        """From any thread. Cancelling the future calls the request off."""
        future: Future[_T] = Future()
        self._waiting.append((future, request, retries))
        if len(self._running) < CONNECTIONS:  # Otherwise the next one to finish lets it in.
            self._loop.call_soon_threadsafe(self._admit)
        return future

    def _admit(self) -> None:
        while self._waiting and len(self._running) < CONNECTIONS:
            future, request, retries = self._waiting.popleft()
            if not future.cancelled():
                task = self._loop.create_task(self._run(request, _PAUSES if retries else ()))
                self._running.add(task)
                task.add_done_callback(partial(self._finish, future))
                future.add_done_callback(partial(self._call_off, task))

    def _call_off(self, task: "asyncio.Task[_T]", future: "Future[_T]") -> None:
        if future.cancelled():
            self._loop.call_soon_threadsafe(task.cancel)

    def _finish(self, future: "Future[_T]", task: "asyncio.Task[_T]") -> None:
        self._running.remove(task)
        self._admit()
        if task.cancelled():
            future.cancel()
            return
        error = task.exception()  # Even if nobody waits for it, or asyncio would print it.
        if not future.set_running_or_notify_cancel():
            return
        if error is None:
            future.set_result(task.result())
        else:
            future.set_exception(error)

    async def _run(self, request: Request[_T], pauses: tuple[float, ...]) -> _T:
        """Whatever is not plainly the file's own fault ends as a ConnectionError, never skipped."""
        tries = 0
        while True:
            try:
                return await request(self._client)
            except Exception as error:
                if type(error) in (FileNotFoundError, ValueError, LimitError, ImportError):
                    raise
                if isinstance(error, PermissionError) or tries == len(pauses):
                    tried = f" (tried {tries + 1} times)" if tries else ""
                    raise ConnectionError(cause_of(error) + tried) from error
            await asyncio.sleep(pauses[tries] * _jitter.uniform(0.5, 1.5))
            tries += 1

"""Schedules one process's requests to one store: a bounded number at once, with retries.

- An answer of 429 or 503, or an error with `Retry-After`, pauses all requests to that server. The
  pause is what `Retry-After` says, or else doubles from 0.05 s up to 10 s, and one request then
  tests whether it is over. Throttling that lasts ten seconds is logged once, to the logger
  `stoker`. After six minutes the read fails.
- Any other failure, or a wrong range or length, is tried three more times in about a second.
- An answer of 401 or 403 fails at once.
- An answer of 404 or 410 makes a bad sample. It is the only failure that `on_error` can skip.
"""

import asyncio
import logging
import os
import random
import time
from collections import deque
from collections.abc import Awaitable, Callable, Iterable, Mapping
from concurrent.futures import Future
from datetime import datetime, timezone
from functools import partial
from typing import Any, NamedTuple, TypeVar

from stoker._base.errors import DataError, FileChanged, Refused, cause_of, causes_of, import_extra
from stoker._base.limits import LimitError
from stoker._base.urls import origin_of, scrubbed
from stoker._storage.clients import CONNECTIONS, Client, no_such_object
from stoker._storage.responses import http_date

_T = TypeVar("_T")
Request = Callable[[Client], Awaitable[_T]]

THROTTLING_STATUSES = (429, 503)

# The pauses before the retries of a request that has failed, in seconds.
_PAUSES = (0.05, 0.2, 0.8)
# How long throttling is waited out. Some rate limits count requests in windows of five minutes.
_PATIENCE = 360
_FIRST_PAUSE, _LONGEST_PAUSE = 0.05, 10.0
_WORTH_LOGGING = 10
# Throttling that resumes after this long a silence starts a new back-off.
_FORGOTTEN_AFTER = 60
# These errors are the file's own fault or the installation's, and a retry would not change them.
_FINAL = (ValueError, FileChanged, LimitError, ImportError, DataError)
# Besides 401 and 403, servers answer these when a signature does not fit the path.
_REFUSALS = (400, 405)
_NEVER_RETRIED = (FileNotFoundError, PermissionError)

# The global generator's numbers belong to the user.
_jitter = random.SystemRandom()
_now, _sleep = time.monotonic, asyncio.sleep
_log = logging.getLogger("stoker")


class Backoff:
    """The pause that all requests to a server share while that server is throttling them."""

    def __init__(self, now: float) -> None:
        self.since = self.until = now
        self.cause = ""
        self._pause = _FIRST_PAUSE

    def extend(self, now: float, retry_after: float, cause: str) -> None:
        """Notes a refusal. Only one of a request that has waited makes the next pause longer."""
        if now > self.until + _FORGOTTEN_AFTER:
            self.since, self._pause = now, _FIRST_PAUSE
        pause = 0.0
        if now >= self.until:
            pause, self._pause = self._pause, min(2 * self._pause, _LONGEST_PAUSE)
        # The jitter keeps the ranks of a job from all coming back at one moment.
        pause = max(retry_after, pause) + pause * _jitter.uniform(0, 0.5)
        self.until, self.cause = max(self.until, now + pause), cause

    def seconds_to_wait(self, now: float, since: float = float("inf")) -> float:
        """Raises if the wait would be too long, for the server or for a request refused `since`."""
        start = min(self.since, since)
        if self.until > max(now, start + _PATIENCE):
            raise ConnectionError(
                f"{self.cause}; it has throttled requests for {now - start:.0f} s and wants "
                f"{self.until - now:.0f} s more, but stoker waits at most {_PATIENCE} s"
            )
        return max(0.0, self.until - now)


class _Job(NamedTuple):
    future: "Future[Any]"
    request: Request[Any]
    url: str


class _Throttle:
    """A server's back-off. After each pause, one request finds out whether it is over."""

    def __init__(self) -> None:
        self.backoff = Backoff(_now())
        self.turn = asyncio.Lock()
        self.is_logged = False


class Session:
    """Runs requests on fsspec's event loop. A request becomes a task only when its turn comes.

    A waiting task is dozens of objects, which live long enough to count as old. The more of those,
    the more often the garbage collector stops the training loop to go through the whole heap.
    """

    def __init__(self, client: Client, secrets: Iterable[str] = ()) -> None:
        """`secrets` are removed from any error, in case a library or a server repeats them."""
        self.process = os.getpid()
        self._loop = import_extra("fsspec.asyn", "remote").get_loop()
        self._client = client
        self._secrets = list(secrets)
        self._waiting: deque[_Job] = deque()
        self._running: set[asyncio.Task[Any]] = set()
        self._throttles: dict[str, _Throttle] = {}  # by origin

    def start(self, request: Request[_T], url: str) -> "Future[_T]":
        """Queues a request about a URL, from any thread. Cancelling the future cancels it."""
        future: Future[_T] = Future()
        self._waiting.append(_Job(future, request, url))
        if len(self._running) < CONNECTIONS:  # Otherwise the next one to finish lets it in.
            self._loop.call_soon_threadsafe(self._admit)
        return future

    def _admit(self) -> None:
        while self._waiting and len(self._running) < CONNECTIONS:
            future, request, url = self._waiting.popleft()
            if not future.cancelled():
                task = self._loop.create_task(self._run(request, url))
                self._running.add(task)
                task.add_done_callback(partial(self._finish, future))
                future.add_done_callback(partial(self._cancel, task))

    def _cancel(self, task: "asyncio.Task[_T]", future: "Future[_T]") -> None:
        if future.cancelled():
            self._loop.call_soon_threadsafe(task.cancel)

    def _finish(self, future: "Future[_T]", task: "asyncio.Task[_T]") -> None:
        self._running.remove(task)
        self._admit()
        if task.cancelled():
            future.cancel()
            return
        error = task.exception()  # It is fetched even if nobody waits, or asyncio would print it.
        if not future.set_running_or_notify_cancel():
            return
        if error is None:
            future.set_result(task.result())
        else:
            future.set_exception(error)

    async def _run(self, request: Request[_T], url: str) -> _T:
        """Retries the request. Whatever is not the file's own fault ends as a ConnectionError."""
        failures, throttled_since = 0, float("inf")
        while True:
            throttle = await self._wait_for_turn(url, throttled_since) if self._throttles else None
            try:
                result = await request(self._client)
            except Exception as caught:
                retry_after = retry_after_of(caught)
                is_final = type(caught) in _FINAL or isinstance(caught, _NEVER_RETRIED)
                error = self._safe_error(caught, url, 1 if is_final else failures + 1)
                if retry_after is not None:
                    throttled_since = min(throttled_since, _now())
                    self._note_throttling(url, retry_after, self._cause(caught, url))
                    continue
                self._lift(url, throttle)
            else:
                self._lift(url, throttle)
                return result
            finally:
                if throttle:
                    throttle.turn.release()
            # It is raised out here so that the original error is not even its context.
            if is_final or failures == len(_PAUSES):
                raise error
            await _sleep(_PAUSES[failures] * _jitter.uniform(0.5, 1.5))
            failures += 1

    async def _wait_for_turn(self, url: str, throttled_since: float) -> _Throttle | None:
        """Waits out a server's back-off. If it returns one, the caller holds its turn."""
        origin = origin_of(url)
        while throttle := self._throttles.get(origin):
            await throttle.turn.acquire()
            try:
                while self._throttles.get(origin) is throttle:
                    if not (seconds := throttle.backoff.seconds_to_wait(_now(), throttled_since)):
                        return throttle
                    await _sleep(seconds)
            except BaseException:
                throttle.turn.release()
                raise
            throttle.turn.release()
        return None

    def _note_throttling(self, url: str, retry_after: float, cause: str) -> None:
        if (origin := origin_of(url)) not in self._throttles:
            self._throttles[origin] = _Throttle()
        throttle = self._throttles[origin]
        throttle.backoff.extend(_now(), retry_after, cause)
        is_long = throttle.backoff.until - throttle.backoff.since >= _WORTH_LOGGING
        if is_long and not throttle.is_logged:
            throttle.is_logged = True
            _log.warning("stoker is waiting for %r, which is throttling it: %s", origin, cause)

    def _lift(self, url: str, throttle: _Throttle | None) -> None:
        """Ends a back-off whose trial request was not refused, unless another has extended it."""
        if throttle and throttle.backoff.until <= _now():
            del self._throttles[origin_of(url)]

    def _cause(self, error: Exception, url: str) -> str:
        return scrubbed(cause_of(error), url, self._secrets)

    def _safe_error(self, error: Exception, url: str, tries: int) -> Exception:
        """A new error without secrets or causes. Libraries quote whole URLs in theirs."""
        safe: Exception
        if isinstance(error, FileNotFoundError):
            safe = no_such_object()
        elif type(error) in _FINAL:
            safe = type(error)(self._cause(error, url))
        else:
            tried = f" (tried {tries} times)" if tries > 1 else ""
            is_refusal = isinstance(error, PermissionError) or http_status_of(error)[0] in _REFUSALS
            safe = (Refused if is_refusal else ConnectionError)(self._cause(error, url) + tried)
        return safe.with_traceback(error.__traceback__)


def http_status_of(error: BaseException) -> tuple[int, Mapping[str, str]]:
    """The status and the headers behind an error of any HTTP library, or 0 if there are none."""
    for cause in causes_of(error):
        response = getattr(cause, "response", None)
        if isinstance(response, dict):  # botocore's
            facts = response.get("ResponseMetadata", {})
            return facts.get("HTTPStatusCode", 0), facts.get("HTTPHeaders", {})
        for holder in (cause, response):
            for name in ("status", "status_code", "code"):
                if isinstance(status := getattr(holder, name, None), int):
                    return status, getattr(holder, "headers", None) or {}
    return 0, {}


def retry_after_of(error: BaseException) -> float | None:
    """The seconds that a throttling server asks for, or None if the error is not throttling."""
    status, headers = http_status_of(error)
    text = (headers.get("retry-after") or headers.get("Retry-After") or "").strip()
    if status not in THROTTLING_STATUSES and not (text and status >= 403 and status != 404):
        return None
    if text.replace(".", "", 1).isdecimal():
        return float(text)
    if date := http_date(text):
        now = http_date(headers.get("date")) or datetime.now(timezone.utc)  # Clocks may differ.
        return max(0.0, (date - now).total_seconds())
    return 0.0

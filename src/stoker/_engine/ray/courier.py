"""The thread that deals steps out to the actors and takes their batches in."""

import bisect
import contextlib
import itertools
import os
import queue
import threading
import time
import weakref
from collections import defaultdict, deque
from collections.abc import Callable
from concurrent.futures import Future
from dataclasses import dataclass
from functools import partial
from typing import Any

from stoker._base.errors import WorkersStopped
from stoker._engine.processes.outcomes import Outcome
from stoker._engine.ray import sightings
from stoker._engine.ray.cluster import Cluster, words_of
from stoker._engine.ray.report import Report
from stoker._engine.ray.roster import Member, Roster
from stoker._engine.ray.settings import RayExecutor, Team

_POLL_SECONDS = 0.5
_JOIN_SECONDS = 2.0
# A batch that crashes its actor must not go on to crash one after another for ever.
_MAX_LOSSES = 3


@dataclass(frozen=True)
class Terms:
    """What the steps of one loop have in common."""

    call: Callable[[Member, bytes], "Future[Any]"]
    receive: Callable[[Any], Report]
    share: int  # how many an actor may have at a time


@dataclass(eq=False)
class _Errand:
    number: int
    label: str
    step: bytes
    terms: Terms
    future: "weakref.ref[Future[Outcome]]"  # dead once the loop has dropped the batch
    losses: int = 0
    lost_at: float = 0


class Courier:
    """A step goes to the actor that has the fewest, so a slow host gets less to do.

    Other threads only post events. All else is the courier's alone, and needs no lock.
    """

    def __init__(
        self,
        owner: object,
        cluster: Cluster,
        executor: RayExecutor,
        team: Team,
        index_bytes: dict[str, int],
    ) -> None:
        """It stops when `owner` is dropped, and keeps `index_bytes` up to date, by host."""
        self.warnings: deque[str] = deque()  # for the consumer's thread to give
        self._cluster = cluster
        self._index_bytes = index_bytes
        self._roster = Roster(cluster, executor, team, self._follow, self.warnings.append)
        self._events: queue.SimpleQueue[Callable[[], None]] = queue.SimpleQueue()
        self._numbers = itertools.count()
        self._waiting: list[_Errand] = []  # oldest first
        self._dealt: defaultdict[Member, list[_Errand]] = defaultdict(list)
        self._process = os.getpid()
        self._lock = threading.Lock()  # No errand is posted after the last has been failed.
        self._failure: BaseException | None = None  # why it has stopped
        self._thread = threading.Thread(target=self._run, name="stoker-courier", daemon=True)
        self._finalizer = weakref.finalize(owner, self.stop)
        self._thread.start()

    @property
    def running(self) -> bool:
        """False in a forked child too, whose actors these are not."""
        return self._failure is None and self._process == os.getpid()

    def submit(self, label: str, step: bytes, terms: Terms) -> "Future[Outcome]":
        future: Future[Outcome] = Future()
        errand = _Errand(next(self._numbers), label, step, terms, weakref.ref(future))
        with self._lock:
            if self._failure is None:
                self._events.put(partial(self._line_up, errand))
            else:
                future.set_exception(self._failure)
        return future

    def stop(self) -> None:
        if self._process != os.getpid():
            return
        self._failure = self._failure or WorkersStopped(
            "the loader was closed while a batch was being made"
        )
        self._events.put(lambda: None)
        # The garbage collector may call this on the courier itself.
        if self._thread is not threading.current_thread():
            self._thread.join(_JOIN_SECONDS)

    def _run(self) -> None:
        try:
            self._roster.start()
            while self._failure is None:
                self._serve()
        except BaseException as error:
            self._failure = self._failure or error
        try:
            self._roster.dismiss()
        finally:
            with self._lock:
                self._fail_all()
            self._finalizer.detach()  # It holds the failure, whose traceback holds the loader.

    def _serve(self) -> None:
        with contextlib.suppress(queue.Empty):
            self._events.get(timeout=_POLL_SECONDS)()
        self._waiting = [errand for errand in self._waiting if errand.future()]
        if self._failure is None and (self._waiting or any(self._dealt.values())):
            self._cluster.check_connected()
            self._deal()
            self._roster.check_strength()

    def _follow(self, future: "Future[Any]", then: Callable[["Future[Any]"], None]) -> None:
        future.add_done_callback(lambda done: self._post(partial(self._if_running, then, done)))

    def _post(self, event: Callable[[], None]) -> None:
        if self._failure is None:  # A batch that nobody takes out would stay in Ray's store.
            self._events.put(event)

    def _if_running(self, then: Callable[["Future[Any]"], None], done: "Future[Any]") -> None:
        if self._failure is None:
            self._cluster.check_connected()
            then(done)

    def _line_up(self, errand: _Errand) -> None:
        bisect.insort(self._waiting, errand, key=lambda own: own.number)

    def _deal(self) -> None:
        while self._waiting and (members := self._roster.running()):
            member, errand = min(members, key=lambda m: len(self._dealt[m])), self._waiting[0]
            if len(self._dealt[member]) >= errand.terms.share:
                return
            self._dealt[member].append(self._waiting.pop(0))
            answer = errand.terms.call(member, errand.step)
            self._follow(answer, partial(self._answered, member, errand))

    def _answered(self, member: Member, errand: _Errand, answer: "Future[Any]") -> None:
        if member not in self._roster:
            return
        if error := answer.exception():
            return self._lose(member, error)
        member.heard_at = time.monotonic()
        if future := errand.future():
            try:
                future.set_result(self._outcome(member, errand.terms.receive(answer.result())))
            except Exception as error:
                future.set_exception(error)
        self._dealt[member].remove(errand)

    def _outcome(self, member: Member, report: Report) -> Outcome:
        sightings.compare(report.sightings, member.name)
        if report.index_bytes is not None and member.host is not None:
            self._index_bytes[member.host] = report.index_bytes
        return report.outcome

    def _lose(self, member: Member, error: BaseException) -> None:
        errands = [errand for errand in self._dealt.pop(member) if errand.future()]
        for errand in errands:
            # An actor that has been silent since the last loss may have gone along with that one.
            errand.losses += member.heard_at > errand.lost_at
            errand.lost_at = time.monotonic()
            self._line_up(errand)
        if doomed := [errand.label for errand in errands if errand.losses >= _MAX_LOSSES]:
            raise WorkersStopped(
                f"{_MAX_LOSSES} actors in turn were lost while making {' or '.join(doomed)}; "
                f"the last was {member.name} ({words_of(error)})"
            ) from error
        self._roster.replace(member, error)

    def _fail_all(self) -> None:
        while not self._events.empty():
            self._events.get()()  # By now they only line errands up.
        for errand in itertools.chain(self._waiting, *self._dealt.values()):
            if (future := errand.future()) and not future.done():
                future.set_exception(self._failure)
        self._waiting.clear()
        self._dealt.clear()

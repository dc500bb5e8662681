"""Shares tasks out among the actors, and gives those of a lost actor to another."""

import bisect
import contextlib
import itertools
import queue
import time
from collections import defaultdict, deque
from collections.abc import Callable
from concurrent.futures import Future
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple

from stoker._base.errors import WorkersStopped
from stoker._engine.executors.dispatcher import POLL_SECONDS, Outcome, Request
from stoker._engine.executors.parallelism import Parallelism
from stoker._engine.executors.ray import files
from stoker._engine.executors.ray.actor import Reply
from stoker._engine.executors.ray.cluster import ActorGroup, Cluster, RemoteActor, one_line
from stoker._engine.executors.ray.settings import RayExecutor

# A batch that crashes its actor must not go on to crash one after another for ever.
_MAX_LOSSES = 3


class ActorCall(NamedTuple):
    """One call of `Actor.make`."""

    label: str
    arguments: tuple[Any, ...]
    receive: Callable[[Any], Reply]
    most_at_once: int  # How many calls an actor may have at a time.


@dataclass(eq=False)
class _Pending:
    number: int
    request: Request[ActorCall]
    losses: int = 0
    lost_at: float = 0


class RayTransport:
    """Gives each call to the actor that has the fewest, so a slow host gets less to do.

    Other threads only post events. All else belongs to the dispatcher's thread, and needs no lock.
    """

    def __init__(self, cluster: Cluster, settings: RayExecutor, parallelism: Parallelism) -> None:
        self.warnings: deque[str] = deque()  # For the consumer's thread to give.
        self.index_bytes: dict[str, int] = {}  # By host.
        self._cluster = cluster
        self._actors = ActorGroup(
            cluster, settings, parallelism, self._when_done, self.warnings.append
        )
        self._events: queue.SimpleQueue[Callable[[], None]] = queue.SimpleQueue()
        self._events.put(self._actors.start)
        self._numbers = itertools.count()
        self._waiting: list[_Pending] = []  # Oldest first.
        self._assigned: defaultdict[RemoteActor, list[_Pending]] = defaultdict(list)
        self._is_stopping = False

    def send(self, request: Request[ActorCall]) -> None:
        self._waiting.append(_Pending(next(self._numbers), request))
        self._assign()

    def poll(self) -> None:
        with contextlib.suppress(queue.Empty):
            self._events.get(timeout=POLL_SECONDS)()
        self._assign()

    def wake(self, to_stop: bool) -> None:
        self._is_stopping |= to_stop
        self._events.put(lambda: None)

    def close(self) -> None:
        self._is_stopping = True
        self._waiting.clear()
        self._assigned.clear()
        while not self._events.empty():  # A batch that nobody takes out stays in Ray's store.
            self._events.get()
        self._actors.close()

    def reap(self) -> None:
        """Does nothing, since Ray ends a killed actor by itself."""

    def _when_done(self, future: "Future[Any]", then: Callable[["Future[Any]"], None]) -> None:
        future.add_done_callback(partial(self._post, then))

    def _post(self, then: Callable[["Future[Any]"], None], done: "Future[Any]") -> None:
        if not self._is_stopping:
            self._events.put(partial(self._if_running, then, done))

    def _if_running(self, then: Callable[["Future[Any]"], None], done: "Future[Any]") -> None:
        if not self._is_stopping:
            self._cluster.check_connected()
            then(done)

    def _assign(self) -> None:
        self._waiting = [pending for pending in self._waiting if pending.request.is_wanted]
        if self._is_stopping or not (self._waiting or any(self._assigned.values())):
            return
        self._cluster.check_connected()
        while self._waiting and (actors := self._actors.running()):
            actor, pending = min(actors, key=lambda own: len(self._assigned[own])), self._waiting[0]
            call = pending.request.message
            if len(self._assigned[actor]) >= call.most_at_once:
                break
            self._assigned[actor].append(self._waiting.pop(0))
            answer = actor.call("make", *call.arguments)
            self._when_done(answer, partial(self._answered, actor, pending))
        self._actors.check_size()

    def _answered(self, actor: RemoteActor, pending: _Pending, answer: "Future[Any]") -> None:
        if actor not in self._actors:
            return
        if error := answer.exception():
            return self._lose(actor, error)
        actor.heard_at = time.monotonic()
        if (request := pending.request).is_wanted:
            request.answer(partial(self._outcome, actor, request.message, answer.result()))
        self._assigned[actor].remove(pending)

    def _outcome(self, actor: RemoteActor, call: ActorCall, pieces: Any) -> Outcome:
        reply = call.receive(pieces)
        files.compare(reply.statuses, actor.name)
        if reply.index_bytes is not None and actor.host is not None:
            self.index_bytes[actor.host] = reply.index_bytes
        return reply.outcome

    def _lose(self, actor: RemoteActor, error: BaseException) -> None:
        lost = [pending for pending in self._assigned.pop(actor) if pending.request.is_wanted]
        for pending in lost:
            # An actor that has been silent since the last loss may have gone along with that one.
            pending.losses += actor.heard_at > pending.lost_at
            pending.lost_at = time.monotonic()
            bisect.insort(self._waiting, pending, key=lambda own: own.number)
        if labels := [own.request.message.label for own in lost if own.losses >= _MAX_LOSSES]:
            raise WorkersStopped(
                f"{_MAX_LOSSES} actors in turn were lost while making {' or '.join(labels)}; "
                f"the last was {actor.name} ({one_line(error)})"
            ) from error
        self._actors.replace(actor, error)

"""Every call to Ray, and a group of actors in which each one that is lost is replaced."""

import itertools
import time
from collections.abc import Callable
from concurrent.futures import Future
from dataclasses import dataclass
from functools import cache, partial
from typing import Any

from stoker._base.errors import WorkersStopped, import_extra, printable
from stoker._engine.executors.parallelism import Parallelism
from stoker._engine.executors.ray.actor import Actor, HostInfo, actor_name, releases
from stoker._engine.executors.ray.settings import RayExecutor

# The calls that an actor takes at once. Each starts its reads as soon as it has been taken.
_CONCURRENCY = 16
# A node may be lost just as an actor starts on it. More failures than this will not go away.
_MAX_FAILED_STARTS = 3
_NEEDS = ("num_cpus", "num_gpus", "memory", "resources", "label_selector")

# Has a function called with a future, on the dispatcher's thread, once the future is done.
WhenDone = Callable[["Future[Any]", Callable[["Future[Any]"], None]], None]


class Cluster:
    """The cluster to which this process is connected, for as long as that connection lasts."""

    def __init__(self) -> None:
        self._ray = import_extra("ray", "ray")
        self._session = self._current_session()
        if self._session is None:
            raise RuntimeError(
                "executor needs a connection to Ray; call ray.init(address='auto') before iterating"
            )

    @property
    def is_connected(self) -> bool:
        return self._current_session() == self._session

    def check_connected(self) -> None:
        """Without a connection, most of Ray's functions would start a new cluster on this host."""
        if not self.is_connected:
            raise WorkersStopped("Ray was shut down while the loader was using it")

    def free_resources(self) -> dict[str, float]:
        return dict(self._ray.available_resources())

    def node_cores(self) -> list[int]:
        alive = (node for node in self._ray.nodes() if node["Alive"])
        return [cores for node in alive if (cores := int(node["Resources"].get("CPU", 0)))]

    def put(self, value: Any) -> Any:
        return self._ray.put(value)

    def check_options(self, options: dict[str, Any]) -> None:
        _actor_class(self._ray).options(**options)

    def start_actor(self, number: int, options: dict[str, Any]) -> Any:
        actor = _actor_class(self._ray).options(max_concurrency=_CONCURRENCY, **options)
        return actor.remote(number)

    def kill(self, handle: Any) -> None:
        if self.is_connected:
            self._ray.kill(handle)

    def _current_session(self) -> tuple[str, str] | None:
        if not self._ray.is_initialized():
            return None
        context = self._ray.get_runtime_context()
        return context.get_node_id(), context.get_job_id()


@dataclass(eq=False)
class RemoteActor:
    """One actor, as the consumer's process knows it."""

    number: int
    handle: Any
    failed_starts: int  # How many actors of this number failed to start before it.
    host: str | None = None  # None until it has started.
    heard_at: float = 0

    @property
    def name(self) -> str:
        return actor_name(self.number, self.host or "")

    def call(self, method: str, *arguments: Any) -> "Future[Any]":
        """Returns a future, so that no thread of ours is inside Ray when it is shut down."""
        future: Future[Any] = getattr(self.handle, method).remote(*arguments).future()
        return future


class ActorGroup:
    """Starts the actors, and a new one for each that is lost.

    Ray's own restarts would hold an actor's batches back until it had a place again.
    """

    def __init__(
        self,
        cluster: Cluster,
        settings: RayExecutor,
        parallelism: Parallelism,
        when_done: WhenDone,
        warn: Callable[[str], None],
    ) -> None:
        self._cluster = cluster
        # Naming a strategy also keeps the actors out of a placement group that the consumer is in.
        defaults = {"num_cpus": parallelism.threads, "scheduling_strategy": "SPREAD"}
        self._options: dict[str, Any] = {**defaults, **settings.options}
        self._start_timeout = settings.start_timeout
        self._size = parallelism.workers
        self._when_done = when_done
        self._warn = warn
        self._releases = releases()
        self._actors: list[RemoteActor] = []
        self._changed_at = time.monotonic()
        self._has_warned_of_shortage = False
        self._last_loss = ""
        cluster.check_options(self._options)

    def __contains__(self, actor: RemoteActor) -> bool:
        return actor in self._actors

    def running(self) -> list[RemoteActor]:
        return [actor for actor in self._actors if actor.host is not None]

    def start(self) -> None:
        for number in range(self._size):
            self._add(number)

    def replace(self, actor: RemoteActor, error: BaseException) -> None:
        self._last_loss = f"{actor.name} was lost ({one_line(error)})"
        self._warn(f"{self._last_loss}; its batches are made again")
        self._remove(actor)
        self._add(actor.number)

    def check_size(self) -> None:
        """Raises if no actor has started in time, and warns if only some have."""
        running = len(self.running())
        if running == self._size or time.monotonic() - self._changed_at < self._start_timeout:
            return
        if running == 0:
            raise WorkersStopped("; ".join(filter(None, [self._shortage(0), self._last_loss])))
        if not self._has_warned_of_shortage:
            self._has_warned_of_shortage = True
            self._warn(self._shortage(running))

    def close(self) -> None:
        for actor in list(self._actors):
            self._remove(actor)

    def _add(self, number: int, failed_starts: int = 0) -> None:
        actor = RemoteActor(number, self._cluster.start_actor(number, self._options), failed_starts)
        self._actors.append(actor)
        self._changed_at = time.monotonic()
        self._when_done(actor.call("host_info"), partial(self._started, actor))

    def _remove(self, actor: RemoteActor) -> None:
        self._actors.remove(actor)
        self._cluster.kill(actor.handle)

    def _started(self, actor: RemoteActor, info: "Future[HostInfo]") -> None:
        if error := info.exception():
            return self._retry(actor, error)
        actor.host, theirs = info.result()
        actor.heard_at = time.monotonic()
        for name, ours in self._releases.items():
            if theirs[name] != ours:
                raise WorkersStopped(
                    f"{actor.name} has {name} {theirs[name]}, and this host has {ours}, so its "
                    "samples could differ; install the same release there, or name it in "
                    "RayExecutor(options={'runtime_env': ...})"
                )

    def _retry(self, actor: RemoteActor, error: BaseException) -> None:
        self._remove(actor)
        if actor.failed_starts + 1 < _MAX_FAILED_STARTS:
            return self._add(actor.number, actor.failed_starts + 1)
        self._last_loss = f"Ray actor {actor.number} cannot be started ({one_line(error)})"
        if not self._actors:
            raise WorkersStopped(self._last_loss) from error
        self._warn(f"{self._last_loss}; the others go on without it")

    def _shortage(self, running: int) -> str:
        options, free = self._options, self._cluster.free_resources()
        needs = ", ".join(f"{key}={options[key]}" for key in _NEEDS if key in options)
        names = itertools.chain(["CPU"], options.get("resources") or ())
        amounts = ", ".join(f"{free.get(name, 0):g} {name}" for name in names)
        return (
            f"{running} of {self._size} Ray actors are running after start_timeout "
            f"({self._start_timeout:g} seconds); each needs {needs}, and the cluster has "
            f"{amounts} free"
        )


def one_line(error: BaseException) -> str:
    """Returns one of Ray's messages, which run over many lines, as one."""
    return printable(f"{type(error).__name__}: {' '.join(str(error).split())}")


@cache
def _actor_class(ray: Any) -> Any:
    return ray.remote(Actor)

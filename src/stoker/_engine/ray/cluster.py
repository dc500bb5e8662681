"""Every call to Ray."""

from concurrent.futures import Future
from functools import cache
from typing import Any

from stoker._base.errors import WorkersStopped, import_extra, printable
from stoker._engine.ray.actor import Actor
from stoker._engine.ray.settings import RayExecutor

# Calls that an actor has in hand at once. Each starts its reads as soon as it has been taken.
_CONCURRENCY = 16


class Cluster:
    """The one to which this process is connected, for as long as that connection lasts."""

    def __init__(self) -> None:
        self._ray = import_extra("ray", "ray")
        self._session = self._current_session()
        if self._session is None:
            raise RuntimeError(
                "executor needs a connection to Ray; call ray.init(address='auto') before the loop"
            )

    @property
    def is_connected(self) -> bool:
        return self._current_session() == self._session

    def check_connected(self) -> None:
        """Most of Ray's functions would otherwise start a new cluster on this host."""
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

    def start_actor(self, number: int, options: dict[str, Any]) -> "Handle":
        actor = _actor_class(self._ray).options(max_concurrency=_CONCURRENCY, **options)
        return Handle(self, actor.remote(number))

    def kill(self, actor: Any) -> None:
        if self.is_connected:
            self._ray.kill(actor)

    def _current_session(self) -> tuple[str, str] | None:
        if not self._ray.is_initialized():
            return None
        context = self._ray.get_runtime_context()
        return context.get_node_id(), context.get_job_id()


class Handle:
    """Results come as futures, so no thread of ours is inside Ray when the user shuts it down."""

    def __init__(self, cluster: Cluster, actor: Any) -> None:
        self._cluster = cluster
        self._actor = actor

    def call(self, method: str, *arguments: Any) -> "Future[Any]":
        future: Future[Any] = getattr(self._actor, method).remote(*arguments).future()
        return future

    def kill(self) -> None:
        self._cluster.kill(self._actor)


def actor_options(executor: RayExecutor, threads: int) -> dict[str, Any]:
    """Naming a strategy also keeps the actors out of a placement group that the consumer is in."""
    return {"num_cpus": threads, "scheduling_strategy": "SPREAD", **executor.options}


def words_of(error: BaseException) -> str:
    """Ray's messages run over many lines."""
    return printable(f"{type(error).__name__}: {' '.join(str(error).split())}")


@cache
def _actor_class(ray: Any) -> Any:
    return ray.remote(Actor)

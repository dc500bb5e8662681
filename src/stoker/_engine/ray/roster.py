"""Starts a loader's actors, and a new one for each that is lost."""

import itertools
import time
from collections.abc import Callable, Iterator
from concurrent.futures import Future
from dataclasses import dataclass
from functools import partial
from typing import Any

from stoker._base.errors import WorkersStopped
from stoker._engine.ray.actor import Greeting, actor_name, releases
from stoker._engine.ray.cluster import Cluster, Handle, actor_options, words_of
from stoker._engine.ray.settings import RayExecutor, Team

# A node may be lost just as an actor starts on it. More than that is a fault that will stay.
_MAX_FAILED_STARTS = 3
_NEEDS = ("num_cpus", "num_gpus", "memory", "resources", "label_selector")

# Has a function called with a future, once that is done.
Follow = Callable[["Future[Any]", Callable[["Future[Any]"], None]], None]


@dataclass(eq=False)
class Member:
    number: int
    handle: Handle
    failed_starts: int  # of those before it
    host: str | None = None  # until it has started
    heard_at: float = 0

    @property
    def name(self) -> str:
        return actor_name(self.number, self.host or "")


class Roster:
    """Ray's own restarts would hold an actor's batches back until it had a place again."""

    def __init__(
        self,
        cluster: Cluster,
        executor: RayExecutor,
        team: Team,
        follow: Follow,
        warn: Callable[[str], None],
    ) -> None:
        self._cluster = cluster
        self._options = actor_options(executor, team.threads)
        self._patience = executor.start_timeout
        self._size = team.actors
        self._follow = follow
        self._warn = warn
        self._releases = releases()
        self._members: list[Member] = []
        self._changed_at = time.monotonic()
        self._has_told_of_shortage = False
        self._last_loss = ""
        cluster.check_options(self._options)

    def __contains__(self, member: Member) -> bool:
        return member in self._members

    def running(self) -> list[Member]:
        return [member for member in self._members if member.host is not None]

    def start(self) -> None:
        for number in range(self._size):
            self._recruit(number)

    def replace(self, member: Member, error: BaseException) -> None:
        self._last_loss = f"{member.name} was lost ({words_of(error)})"
        self._warn(f"{self._last_loss}; its batches are made again")
        self._remove(member)
        self._recruit(member.number)

    def check_strength(self) -> None:
        """While there is work to do."""
        running = len(self.running())
        if running == self._size or time.monotonic() - self._changed_at < self._patience:
            return
        if running == 0:
            raise WorkersStopped("; ".join(filter(None, [self._shortage(0), self._last_loss])))
        if not self._has_told_of_shortage:
            self._has_told_of_shortage = True
            self._warn(self._shortage(running))

    def dismiss(self) -> None:
        for member in list(self._members):
            self._remove(member)

    def _recruit(self, number: int, failed_starts: int = 0) -> None:
        member = Member(number, self._cluster.start_actor(number, self._options), failed_starts)
        self._members.append(member)
        self._changed_at = time.monotonic()
        self._follow(member.handle.call("greet"), partial(self._greeted, member))

    def _remove(self, member: Member) -> None:
        self._members.remove(member)
        member.handle.kill()

    def _greeted(self, member: Member, greeting: "Future[Greeting]") -> None:
        if error := greeting.exception():
            return self._retry(member, error)
        member.host, theirs = greeting.result()
        member.heard_at = time.monotonic()
        for name, ours in self._releases.items():
            difference = f"{member.name} has {name} {theirs[name]}, and this host has {ours}"
            if theirs[name] != ours and name == "stoker":
                raise WorkersStopped(difference)
            if theirs[name] != ours:
                self._warn(f"{difference}; what it does to a sample could differ")

    def _retry(self, member: Member, error: BaseException) -> None:
        self._remove(member)
        if member.failed_starts + 1 < _MAX_FAILED_STARTS:
            return self._recruit(member.number, member.failed_starts + 1)
        self._last_loss = f"Ray actor {member.number} cannot be started ({words_of(error)})"
        if not self._members:
            raise WorkersStopped(self._last_loss) from error
        self._warn(f"{self._last_loss}; the others go on without it")

    def _shortage(self, running: int) -> str:
        needs = ", ".join(f"{key}={self._options[key]}" for key in _NEEDS if key in self._options)
        free = ", ".join(_amounts(self._cluster.free_resources(), self._options))
        return (
            f"{running} of {self._size} Ray actors are running after start_timeout "
            f"({self._patience:g} seconds); each needs {needs}, and the cluster has {free} free"
        )


def _amounts(free: dict[str, float], options: dict[str, Any]) -> Iterator[str]:
    names = itertools.chain(["CPU"], options.get("resources") or ())
    return (f"{free.get(name, 0):g} {name}" for name in names)

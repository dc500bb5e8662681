"""The class that Ray runs on other hosts."""

import importlib.metadata
import pickle
import socket
import threading
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from typing import NamedTuple

from stoker._base.errors import printable
from stoker._base.memory import BatchMemory
from stoker._engine.processes.outcomes import Failure
from stoker._engine.ray import sightings
from stoker._engine.ray.bench import SPARE_BATCHES, Bench
from stoker._engine.ray.brief import Bytes, Heading, opened_brief
from stoker._engine.ray.report import Report, packed


class Greeting(NamedTuple):
    host: str
    releases: dict[str, str]


def releases() -> dict[str, str]:
    """Of what makes pixels. A build for CPUs, as in "2.6.0+cpu", is the same release."""
    names = ("stoker", "torch", "torchvision", "pillow")
    return {name: importlib.metadata.version(name).partition("+")[0] for name in names}


def actor_name(number: int, host: str) -> str:
    return f"Ray actor {number} on {printable(host)}"


class Actor:
    """Ray calls `make` on several threads, so that making and sending overlap.

    The user's code stays on one thread, the hand, since the generators that it draws from are
    global, and what it opens may be bound to a thread.
    """

    def __init__(self, number: int) -> None:
        self._number = number
        self._name = actor_name(number, socket.gethostname())
        self._hand = ThreadPoolExecutor(1, "stoker-hand")
        self._lock = threading.Lock()
        self._briefed: tuple[Heading, Bench] | None = None

    def greet(self) -> Greeting:
        return Greeting(socket.gethostname(), releases())

    def make(self, heading: Heading, step: bytes, *brief: Bytes) -> list[Bytes]:
        """It returns the user's errors, so whatever Ray raises is a fault of the cluster."""
        try:
            with self._lock:
                finish = self._bench(heading, brief).start(pickle.loads(step))
                report = self._hand.submit(_packed, finish)
            return report.result()
        except Exception as error:
            return packed(Report(Failure.of(error, self._name), sightings.of_error(error)))

    def _bench(self, heading: Heading, brief: Sequence[Bytes]) -> Bench:
        if self._briefed is None or not heading.is_served_by(self._briefed[0]):
            self._briefed = None  # Or the old dataset and the new would both be held.
            self._briefed = heading, self._hand.submit(self._new_bench, heading, brief).result()
        return self._briefed[1]

    def _new_bench(self, heading: Heading, brief: Sequence[Bytes]) -> Bench:
        setup, source_set = opened_brief(heading, brief)
        replace(setup, seed=heading.seed).apply(self._number, BatchMemory(False, SPARE_BATCHES))
        return Bench(setup, source_set, heading.threads, self._name)


def _packed(finish: Callable[[], Report]) -> list[Bytes]:
    return packed(finish())

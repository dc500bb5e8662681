"""What comes back from a worker for each batch, and how the consumer waits for it."""

import concurrent.futures
import traceback
import weakref
from collections.abc import Callable
from concurrent.futures import Future
from functools import partial
from typing import NamedTuple

import torch

from stoker._base.errors import DataError, portable, timed_out
from stoker._base.fields import GeometryFound
from stoker._engine.device.transfer import streams_of
from stoker._engine.handover import pinned
from stoker._engine.made import Made
from stoker._engine.work import Recipe, Work


class WorkerTraceback(Exception):
    """Shows, as an error's cause, where in the worker it was raised."""


class Failure(NamedTuple):
    error: Exception
    worker: str
    whole: str  # the traceback, with those of its causes
    frames: str

    @classmethod
    def of(cls, error: Exception, worker: str) -> "Failure":
        frames = "".join(traceback.format_tb(error.__traceback__))
        return cls(portable(error), worker, "".join(traceback.format_exception(error)), frames)

    def exception(self) -> Exception:
        """As with DataLoader, a message of the user's own gains the sample and the traceback."""
        error = self.error
        if not isinstance(error, DataError) and error.args in ((), (str(error),)):
            where = ", ".join([*getattr(error, "__notes__", ()), f"in {self.worker}"])
            error.args = (f"{error}\n\nRaised {where}:\n{self.frames}".strip(),)
        error.__cause__ = WorkerTraceback(f"in {self.worker}\n{self.whole}")
        return error


Outcome = Made | Failure | GeometryFound


class Awaited:
    """The outcomes that the consumer has asked for and not yet taken."""

    def __init__(self) -> None:
        self._futures: weakref.WeakSet[Future[Outcome]] = weakref.WeakSet()

    @property
    def ready(self) -> int:
        return sum(future.done() for future in self._futures)

    def add(self, future: "Future[Outcome]") -> None:
        self._futures.add(future)

    def take(self, future: "Future[Outcome]", timeout: float, give_up: Callable[[], None]) -> Made:
        if not concurrent.futures.wait([future], timeout or None).done:
            give_up()
            raise timed_out(timeout)
        self._futures.discard(future)
        outcome = future.result()
        if isinstance(outcome, Failure):
            raise outcome.exception()
        if isinstance(outcome, GeometryFound):
            raise outcome
        return outcome


def pinning_device(work: Work) -> torch.device | None:
    """A new thread would pin through device 0, and so take memory there for a context."""
    if not work.recipe.output.pinned:
        return None
    transfer = work.handover.transfer
    device = transfer.device if transfer and streams_of(transfer.device) else torch.device("cuda")
    index = streams_of(device).current_device() if device.index is None else device.index
    return torch.device(device.type, index)


def pinning(work: Work) -> Callable[[Outcome], Outcome]:
    """For another thread."""
    return partial(_pinned, work.recipe, pinning_device(work))


def _pinned(recipe: Recipe, device: torch.device | None, outcome: Outcome) -> Outcome:
    if device is not None and isinstance(outcome, Made):
        streams_of(device).set_device(device)
        outcome.batch = pinned(recipe, outcome.batch)
    return outcome

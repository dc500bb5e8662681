"""The thread that talks to workers in other processes, so that the consumer does not have to."""

import concurrent.futures
import copy
import os
import queue
import threading
import traceback
import weakref
from collections.abc import Callable
from concurrent.futures import Future
from functools import partial
from typing import Any, Generic, NamedTuple, Protocol, TypeVar

import torch
from torch.utils.data._utils.pin_memory import pin_memory

from stoker._base.errors import DataError, WorkersStopped, portable, timed_out
from stoker._base.tensors import streams_of
from stoker._engine.plan import ExecutionPlan
from stoker._engine.results import BatchResult, PendingBatch

POLL_SECONDS = 0.5
_JOIN_SECONDS = 2.0

_Message = TypeVar("_Message")


class WorkerTraceback(Exception):
    """Shows, as an error's cause, where in the worker it was raised."""


class Failure(NamedTuple):
    """An error in a worker, in a form that can be pickled."""

    error: Exception
    worker: str
    whole: str  # The traceback, with those of its causes.
    frames: str

    @classmethod
    def of(cls, error: Exception, worker: str) -> "Failure":
        frames = "".join(traceback.format_tb(error.__traceback__))
        return cls(portable(error), worker, "".join(traceback.format_exception(error)), frames)

    def exception(self) -> Exception:
        """As with DataLoader, a message of the user's own gains the sample and the traceback."""
        # The traceback will lead to this object, so raising its own error would make a cycle.
        error = copy.copy(self.error)
        if not isinstance(error, DataError) and error.args in ((), (str(error),)):
            where = ", ".join([*getattr(error, "__notes__", ()), f"in {self.worker}"])
            error.args = (f"{error}\n\nRaised {where}:\n{self.frames}".strip(),)
        error.__cause__ = WorkerTraceback(f"in {self.worker}\n{self.whole}")
        return error


Outcome = BatchResult | Failure


class Request(Generic[_Message]):
    """A message for a worker, and the place for its answer. It is cancelled by being dropped."""

    def __init__(self, message: _Message, future: "Future[Outcome]") -> None:
        self.message = message
        self._future = weakref.ref(future)

    @property
    def is_wanted(self) -> bool:
        return self._future() is not None

    def answer(self, receive: Callable[[], Outcome]) -> None:
        """Hands the consumer the result of the function, or its error."""
        try:
            outcome = receive()
        except Exception as error:
            return self.fail(error)
        if future := self._future():
            future.set_result(outcome)

    def fail(self, error: Exception) -> None:
        if future := self._future():
            future.set_exception(error)


class Transport(Protocol[_Message]):
    """Carries requests to workers. An error from it means that the workers have stopped."""

    def send(self, request: Request[_Message]) -> None: ...

    def poll(self) -> None:
        """Answers the requests that are done. It waits up to POLL_SECONDS for something to do."""

    def close(self) -> None:
        """Tells the workers to end."""

    # Only these two are called from other threads.

    def wake(self, to_stop: bool) -> None:
        """Makes `poll` return; and `send` too, if the dispatcher is to stop."""

    def reap(self) -> None:
        """Waits for the workers to end. It may be called more than once."""


class Dispatcher(Generic[_Message]):
    """Runs a transport on a thread of its own, and gives the consumer futures to wait on."""

    def __init__(self, transport: Transport[_Message]) -> None:
        self._transport = transport
        self._requests: queue.SimpleQueue[Request[_Message]] = queue.SimpleQueue()
        self._futures: weakref.WeakSet[Future[Outcome]] = weakref.WeakSet()
        self._lock = threading.Lock()  # No future is added after the last has been failed.
        self._failure: BaseException | None = None  # Why it has stopped.
        self._process = os.getpid()
        self._thread = threading.Thread(target=self._run, name="stoker-dispatcher", daemon=True)

    @property
    def running(self) -> bool:
        """False in a forked child too, whose workers these are not."""
        return self._failure is None and self._process == os.getpid()

    @property
    def ready(self) -> int:
        with self._lock:
            return sum(future.done() for future in self._futures)

    def start(self) -> None:
        self._thread.start()

    def submit(self, message: _Message, timeout: float) -> PendingBatch:
        future: Future[Outcome] = Future()
        with self._lock:
            if self._failure is None:
                self._futures.add(future)
                self._requests.put(Request(message, future))
            else:
                future.set_exception(self._failure)
        self._transport.wake(to_stop=False)
        return partial(self._wait, future, timeout)

    def stop(self) -> None:
        if self._process != os.getpid():
            return
        self._failure = self._failure or WorkersStopped(
            "the loader was closed while a batch was being made"
        )
        self._transport.wake(to_stop=True)
        if self._thread.ident is None:
            self._transport.close()
        # The garbage collector may call this on the dispatcher's own thread.
        elif self._thread is not threading.current_thread():
            self._thread.join(_JOIN_SECONDS)
        self._transport.reap()

    def _wait(self, future: "Future[Outcome]", timeout: float) -> BatchResult:
        if not concurrent.futures.wait([future], timeout or None).done:
            self.stop()
            raise timed_out(timeout)
        with self._lock:
            self._futures.discard(future)
        if future.exception() is self._failure is not None:
            raise _copy_of(self._failure)
        outcome = future.result()
        if isinstance(outcome, Failure):
            raise outcome.exception()
        return outcome

    def _run(self) -> None:
        try:
            while self._failure is None:
                self._transport.poll()
                while self._failure is None and not self._requests.empty():
                    if (request := self._requests.get()).is_wanted:
                        self._transport.send(request)
        except BaseException as error:
            self._failure = self._failure or error
        try:
            self._transport.close()
        finally:
            with self._lock:
                for future in [future for future in self._futures if not future.done()]:
                    future.set_exception(self._failure)


def _copy_of(failure: BaseException) -> BaseException:
    """Raising the kept error itself would keep the consumer's frames, and so the loader, alive."""
    error = type(failure).__new__(type(failure), *failure.args)
    error.args, error.__cause__ = failure.args, failure.__cause__
    return error.with_traceback(failure.__traceback__)


class Pinner(NamedTuple):
    """Pins batches on the dispatcher's thread, for the device that the consumer uses."""

    device: torch.device

    @classmethod
    def of(cls, plan: ExecutionPlan) -> "Pinner | None":
        """This initialises CUDA, so it has to come after the workers have been forked."""
        if not plan.spec.output.pinned:
            return None
        transfer = plan.transfer
        has_streams = transfer and streams_of(transfer.device)
        device = transfer.device if transfer and has_streams else torch.device("cuda")
        index = streams_of(device).current_device() if device.index is None else device.index
        return cls(torch.device(device.type, index))

    def prepare_thread(self) -> None:
        # A new thread would pin through device 0, and so take memory there for a context.
        streams_of(self.device).set_device(self.device)
        # As in DataLoader's pinning thread, this keeps the copy from taking every core.
        if torch.get_num_threads() != 1:
            torch.set_num_threads(1)

    def pinned(self, outcome: Any) -> Any:
        if isinstance(outcome, BatchResult):
            self.prepare_thread()
            outcome.batch = pin_memory(outcome.batch)
        return outcome

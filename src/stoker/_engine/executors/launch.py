"""Starts a worker. Lambdas and a notebook's classes reach it under any start method."""

import contextlib
import fcntl
import io
import multiprocessing
import os
import pickle
import signal
import socket
import sys
import threading
import weakref
from collections.abc import Callable, Iterator
from multiprocessing.connection import Connection
from multiprocessing.context import BaseContext
from multiprocessing.process import BaseProcess
from multiprocessing.reduction import ForkingPickler
from typing import Any

import cloudpickle
import torch

_one_at_a_time = threading.Lock()
# The writing ends of pipes that only this process may hold. See `die_with_parent`.
_parent_pipes: "weakref.WeakSet[Connection]" = weakref.WeakSet()


def _after_fork_in_child() -> None:
    _one_at_a_time._at_fork_reinit()  # type: ignore[attr-defined]
    for pipe in list(_parent_pipes):
        pipe.close()


os.register_at_fork(after_in_child=_after_fork_in_child)


class Payload:
    """A worker's argument. It is inherited under fork, and otherwise unpickled by the worker.

    The worker can then report a failure to unpickle it, where multiprocessing would only die.
    """

    def __init__(self, content: Any, pickled: bytes | None = None) -> None:
        self._content = content
        self._pickled = pickled

    def __reduce__(self) -> tuple[Any, ...]:
        # multiprocessing calls this while it spawns, the only time that its locks and queues agree.
        file = io.BytesIO()
        _PayloadPickler(file).dump(self._content)
        return Payload, (None, file.getvalue())

    def open(self) -> Any:
        pickled, self._pickled = self._pickled, None
        return self._content if pickled is None else pickle.loads(pickled)


class WorkerProcess:
    """A worker process and the parent's ends of its connections.

    It exists before the process does, so that a signal during `start` cannot strand a worker.
    """

    def __init__(self, number: int) -> None:
        self.number = number
        self.socket, self._their_socket = socket.socketpair()
        self.socket.setblocking(True)  # Someone may have set a default timeout for all sockets.
        self.process: BaseProcess | None = None
        self._parent_pipe: Connection | None = None

    def start(self, context: BaseContext | None, main: Callable[..., None], content: Any) -> None:
        """Has the process call `main(socket, parent_pipe, number, payload)`."""
        starter: Any = context or _default_context()
        with (
            _one_at_a_time,
            _signals_held(parents_signals() if forks(context) else {signal.SIGINT}),
            contextlib.nullcontext() if forks(context) else _no_main(),
            self._their_socket,
        ):
            theirs, self._parent_pipe = multiprocessing.Pipe(duplex=False)
            _parent_pipes.add(self._parent_pipe)
            with theirs:
                arguments = (self._their_socket, theirs, self.number, Payload(content))
                self.process = starter.Process(
                    target=main, args=arguments, name=f"stoker-{self.number}", daemon=True
                )
                self.process.start()

    def hang_up(self) -> None:
        """Asks the worker to end. Closing would not: later forks have a copy of this socket."""
        with contextlib.suppress(OSError):
            self.socket.shutdown(socket.SHUT_RDWR)

    def reap(self, patience: float, after_kill: float) -> None:
        """Waits for the process to end, and kills it if it does not."""
        if (process := self.process) is not None and process.pid is not None:
            process.join(patience)
            if process.is_alive():
                process.kill()
                process.join(after_kill)
            if not process.is_alive():
                process.close()
        self._their_socket.close()
        if self._parent_pipe is not None:
            self._parent_pipe.close()


def die_with_parent(parent_pipe: Connection) -> None:
    """Has Linux kill this process when the parent's end of the pipe is closed.

    That needs no Python, so it works on a worker that is stuck with the GIL. PR_SET_PDEATHSIG would
    fire when the thread that forked ends, and under forkserver it would watch the server.
    """
    if hasattr(fcntl, "F_SETSIG"):
        fcntl.fcntl(parent_pipe, fcntl.F_SETOWN, os.getpid())
        fcntl.fcntl(parent_pipe, fcntl.F_SETSIG, signal.SIGKILL)
        fcntl.fcntl(parent_pipe, fcntl.F_SETFL, os.O_ASYNC)


def parents_signals() -> set[signal.Signals]:
    """Returns the signals that are meant for the script, and not for its workers."""
    return {signal.SIGINT, *(own for own in signal.Signals if callable(signal.getsignal(own)))}


def forks(context: BaseContext | None) -> bool:
    return (context or _default_context()).get_start_method() == "fork"


def _default_context() -> BaseContext:
    """Asking in the usual way would stop the user from setting the start method later."""
    chosen = multiprocessing.get_start_method(allow_none=True)
    return multiprocessing.get_context(chosen or multiprocessing.get_all_start_methods()[0])


@contextlib.contextmanager
def _signals_held(signals: set[signal.Signals]) -> Iterator[None]:
    """The worker inherits the mask, so none reaches it before it has chosen to ignore them."""
    before = signal.pthread_sigmask(signal.SIG_BLOCK, signals)
    try:
        yield
    finally:
        signal.pthread_sigmask(signal.SIG_SETMASK, before)


@contextlib.contextmanager
def _no_main() -> Iterator[None]:
    """Keeps the worker from running the user's script again, which then needs no main guard."""
    names = vars(sys.modules["__main__"])
    hidden: dict[str, Any] = {
        name: names[name] for name in ("__file__", "__spec__") if name in names
    }
    names |= dict.fromkeys(hidden)
    try:
        yield
    finally:
        names.update(hidden)


class _PayloadPickler(cloudpickle.Pickler):  # type: ignore[misc]
    """It sends multiprocessing's handles, but does not move the user's tensors into /dev/shm."""

    def reducer_override(self, value: Any) -> Any:
        reducer = ForkingPickler._extra_reducers.get(type(value))  # type: ignore[attr-defined]
        if reducer and (not reducer.__module__.startswith("torch") or _is_shared(value)):
            return reducer(value)
        return super().reducer_override(value)


def _is_shared(value: Any) -> bool:
    if isinstance(value, torch.Tensor):
        return value.layout == torch.strided and value.is_shared()
    storage = getattr(value, "_untyped_storage", value)
    return isinstance(storage, torch.UntypedStorage) and bool(storage.is_shared())

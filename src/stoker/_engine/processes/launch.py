"""Starts a worker. Lambdas and a notebook's classes reach it under any start method."""

import contextlib
import io
import multiprocessing
import os
import pickle
import signal
import socket
import sys
import threading
from collections.abc import Callable, Iterator
from multiprocessing.context import BaseContext
from multiprocessing.process import BaseProcess
from multiprocessing.reduction import ForkingPickler
from typing import Any

import cloudpickle
import torch

_one_at_a_time = threading.Lock()
os.register_at_fork(after_in_child=_one_at_a_time._at_fork_reinit)  # type: ignore[attr-defined]


class Parcel:
    """Under fork it is just inherited. Otherwise the worker opens it, and can report a failure."""

    def __init__(self, content: Any, pickled: bytes | None = None) -> None:
        self._content = content
        self._pickled = pickled

    def __reduce__(self) -> tuple[Any, ...]:
        # multiprocessing calls this while it spawns, the only time that its locks and queues agree.
        file = io.BytesIO()
        _ParcelPickler(file).dump(self._content)
        return Parcel, (None, file.getvalue())

    def open(self) -> Any:
        pickled, self._pickled = self._pickled, None
        return self._content if pickled is None else pickle.loads(pickled)


def launch(
    context: BaseContext | None, main: Callable[..., None], number: int, content: Any
) -> tuple[BaseProcess, socket.socket]:
    """Has a new process call `main(wire, number, parcel)`."""
    starter: Any = context or _default_context()
    with (
        _one_at_a_time,
        _interrupts_held(),
        contextlib.nullcontext() if forks(context) else _no_main(),
    ):
        ours, theirs = socket.socketpair()
        with theirs:
            arguments = (theirs, number, Parcel(content))
            process = starter.Process(
                target=main, args=arguments, name=f"stoker-{number}", daemon=True
            )
            try:
                process.start()
            except BaseException:
                ours.close()
                raise
    ours.setblocking(True)  # Someone may have set a default timeout for all sockets.
    return process, ours


def forks(context: BaseContext | None) -> bool:
    return (context or _default_context()).get_start_method() == "fork"


def _default_context() -> BaseContext:
    """Asking in the usual way would stop the user from setting the start method later."""
    chosen = multiprocessing.get_start_method(allow_none=True)
    return multiprocessing.get_context(chosen or multiprocessing.get_all_start_methods()[0])


@contextlib.contextmanager
def _interrupts_held() -> Iterator[None]:
    """The worker inherits this, so Ctrl-C cannot reach it before it has chosen to ignore that."""
    before = signal.pthread_sigmask(signal.SIG_BLOCK, {signal.SIGINT})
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


class _ParcelPickler(cloudpickle.Pickler):  # type: ignore[misc]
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

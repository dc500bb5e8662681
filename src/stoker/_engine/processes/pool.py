"""The parent's end of some worker processes."""

import contextlib
import os
import pickle
import queue
import selectors
import signal
import socket
import threading
import time
from collections import deque
from collections.abc import Callable
from concurrent.futures import Future
from dataclasses import dataclass, field
from multiprocessing.context import BaseContext
from multiprocessing.process import BaseProcess
from typing import Any

from stoker._base.errors import WorkersStopped, portable
from stoker._engine.processes import child, wire
from stoker._engine.processes.launch import launch
from stoker._engine.processes.packing import unpack
from stoker._engine.processes.pickling import pickle_task
from stoker._engine.processes.setup import Setup

_POLL_SECONDS = 0.5
_JOIN_SECONDS = 1.0


@dataclass
class _Worker:
    number: int
    process: BaseProcess
    socket: socket.socket
    awaited: "deque[Future[Any]]" = field(default_factory=deque)
    returned: deque[int] = field(default_factory=deque)


class Pool:
    """One thread, the courier, does all the talking, so that none of it holds up the consumer.

    It prepares each task, answers the workers' questions, and unpacks and finishes their results.
    """

    def __init__(self, answer: Callable[[list[Any]], Any], finish: Callable[[Any], Any]) -> None:
        self._answer = answer
        self._finish = finish
        self._workers: list[_Worker] = []
        self._tasks = queue.SimpleQueue[tuple[_Worker, Callable[[], Any], Future[Any]]]()
        self._bell, self._clapper = socket.socketpair()
        self._clapper.setblocking(False)
        self._courier = threading.Thread(target=self._run, name="stoker-courier", daemon=True)
        self._process = os.getpid()
        self._lock = threading.Lock()
        self._failure: BaseException | None = None  # why it has stopped

    @property
    def running(self) -> bool:
        """False in a forked child too, whose workers these are not."""
        return self._failure is None and self._process == os.getpid()

    def start(self, count: int, context: BaseContext | None, setup: Setup) -> None:
        for number in range(count):
            self._workers.append(_Worker(number, *launch(context, child.main, number, setup)))
        self._courier.start()

    def submit(self, worker: int, prepare: Callable[[], Any]) -> "Future[Any]":
        future: Future[Any] = Future()
        with self._lock:
            if self._failure is not None:
                future.set_exception(self._failure)
                return future
            self._tasks.put((self._workers[worker], prepare, future))
        self._ring()
        return future

    def stop(self) -> None:
        if self._process != os.getpid():
            return
        self._failure = self._failure or WorkersStopped(
            "the loader was closed while a batch was being made"
        )
        self._hang_up()
        self._ring()
        deadline = time.monotonic() + _JOIN_SECONDS
        # The garbage collector may call this on the courier itself.
        if self._courier.is_alive() and self._courier is not threading.current_thread():
            self._courier.join(_JOIN_SECONDS)
        for worker in self._workers:
            worker.process.join(max(0, deadline - time.monotonic()))
            if worker.process.is_alive():
                worker.process.kill()
                worker.process.join(_JOIN_SECONDS)
            if not worker.process.is_alive():
                worker.process.close()
        if self._courier.ident is None:
            self._close_sockets()

    def _ring(self) -> None:
        with contextlib.suppress(OSError):  # It is closed, or rung so often that it is full.
            self._clapper.send(b"!")

    def _run(self) -> None:
        try:
            with selectors.DefaultSelector() as selector:
                selector.register(self._bell, selectors.EVENT_READ)
                for worker in self._workers:
                    selector.register(worker.socket, selectors.EVENT_READ, worker)
                while self._failure is None:
                    self._serve(selector)
        except BaseException as error:
            self._failure = self._failure or error
        with self._lock:
            self._fail_all()
        self._close_sockets()

    def _serve(self, selector: selectors.BaseSelector) -> None:
        ready = selector.select(_POLL_SECONDS)
        for key, _ in ready:
            if key.data is None:
                self._bell.recv(4096)
            else:
                self._receive(key.data)
        while not self._tasks.empty() and self._failure is None:
            self._dispatch(*self._tasks.get())
        for worker in () if ready else self._workers:
            if not worker.process.is_alive():  # A child of its own may be keeping its socket open.
                raise _death(worker)

    def _dispatch(self, worker: _Worker, prepare: Callable[[], Any], future: "Future[Any]") -> None:
        try:
            content = prepare()
            returned = [worker.returned.popleft() for _ in range(len(worker.returned))]
            message = pickle_task(wire.Task(content, returned))
        except Exception as error:
            return future.set_exception(error)
        worker.awaited.append(future)
        self._send(worker, message)

    def _send(self, worker: _Worker, message: bytes) -> None:
        try:
            wire.send(worker.socket, message)
        except ConnectionError:
            raise _death(worker) from None

    def _receive(self, worker: _Worker) -> None:
        try:
            data, descriptors = wire.receive(worker.socket)
        except (EOFError, ConnectionError):
            raise self._failure or _death(worker) from None
        message = pickle.loads(data)
        if isinstance(message, wire.Question):
            return self._send(worker, self._answer_to(message))
        future = worker.awaited.popleft()
        try:
            future.set_result(self._finish(unpack(message, descriptors, worker.returned.append)))
        except Exception as error:
            future.set_exception(error)

    def _answer_to(self, question: wire.Question) -> bytes:
        try:
            return pickle_task(wire.Answer(self._answer(question.indices)))
        except Exception as error:
            return pickle_task(wire.Answer(portable(error)))

    def _fail_all(self) -> None:
        waiting = [future for worker in self._workers for future in worker.awaited]
        while not self._tasks.empty():
            waiting.append(self._tasks.get()[2])
        for future in waiting:
            future.set_exception(self._failure)

    def _hang_up(self) -> None:
        """Closing would not tell the workers: every process forked since has a copy of our end."""
        for worker in self._workers:
            with contextlib.suppress(OSError):
                worker.socket.shutdown(socket.SHUT_RDWR)

    def _close_sockets(self) -> None:
        self._hang_up()
        for end in (self._bell, self._clapper, *(worker.socket for worker in self._workers)):
            end.close()


def _death(worker: _Worker) -> WorkersStopped:
    worker.process.join(_JOIN_SECONDS)
    how = _ending(worker.process.exitcode)
    return WorkersStopped(
        f"worker {worker.number} (process {worker.process.pid}) has died: it {how}"
    )


def _ending(code: int | None) -> str:
    if code is None:
        return "closed its connection"
    if code >= 0:
        return f"exited with status {code}"
    name = next((known.name for known in signal.Signals if known == -code), f"signal {-code}")
    hint = "; that is often the system, out of memory" if name == "SIGKILL" else ""
    return f"was killed by {name}{hint}"

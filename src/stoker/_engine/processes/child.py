"""A worker process."""

import contextlib
import gc
import multiprocessing
import os
import pickle
import queue
import signal
import socket
import threading
import time
from multiprocessing.connection import wait
from typing import Any

from stoker._engine.processes import wire
from stoker._engine.processes.blocks import Blocks
from stoker._engine.processes.duties import Duties
from stoker._engine.processes.files import unshare_file_positions
from stoker._engine.processes.launch import Parcel
from stoker._engine.processes.outcomes import Failure
from stoker._engine.processes.packing import pack
from stoker._engine.processes.setup import Setup

_POLL_SECONDS = 0.5
_GRACE_SECONDS = 0.2  # to leave in good order, before a sample that is still being made is cut off


def main(connection: socket.socket, number: int, parcel: Parcel) -> None:
    _leave_signals_to_the_parent()
    gc.freeze()  # Collecting would write to every inherited object, and so copy its page.
    unshare_file_positions()
    line, blocks = _Line(connection), Blocks()
    duties: Duties | Failure
    try:
        setup: Setup = parcel.open()
        duties = Duties(setup, number, blocks, line.ask)
    except Exception as error:
        duties = Failure.of(error, f"worker {number}")
    with contextlib.suppress(ConnectionError, _ParentGone):
        while True:
            message, descriptors = _result(line.next_task(), duties, blocks, number)
            wire.send(connection, pickle.dumps(message), descriptors)


def _result(
    task: wire.Task | Exception, duties: Duties | Failure, blocks: Blocks, number: int
) -> tuple[Any, list[int]]:
    try:
        if isinstance(task, Exception):
            raise task
        blocks.take_back(task.returned)
        return pack(duties if isinstance(duties, Failure) else duties.do(task.content), blocks)
    except Exception as error:
        return pack(Failure.of(error, f"worker {number}"), blocks)


def _leave_signals_to_the_parent() -> None:
    """Its handlers, such as one that saves a checkpoint, must not also run here.

    A handler that does nothing is not SIG_IGN, which programs started from here would inherit.
    """
    signal.set_wakeup_fd(-1)
    for number in signal.Signals:
        if number == signal.SIGINT or callable(signal.getsignal(number)):
            signal.signal(number, lambda *_: None)
    signal.pthread_sigmask(signal.SIG_UNBLOCK, {signal.SIGINT})


class _ParentGone(BaseException):
    pass


class _Line:
    """A thread takes in whatever the parent sends, and ends the process when that is gone."""

    def __init__(self, connection: socket.socket) -> None:
        connection.setblocking(True)
        self._connection = connection
        self._tasks: queue.SimpleQueue[bytearray | None] = queue.SimpleQueue()
        self._held: list[Any] = []  # tasks that came before an answer
        threading.Thread(target=self._listen, name="stoker-listener", daemon=True).start()

    def next_task(self) -> wire.Task | Exception:
        task: wire.Task | Exception = self._held.pop(0) if self._held else self._next()
        return task

    def ask(self, indices: list[Any]) -> Any:
        wire.send(self._connection, pickle.dumps(wire.Question(indices)))
        while not isinstance(message := self._next(), wire.Answer):
            self._held.append(message)
        if isinstance(message.content, Exception):
            raise message.content
        return message.content

    def _next(self) -> Any:
        if (data := self._tasks.get()) is None:
            raise _ParentGone
        try:
            return pickle.loads(data)
        except Exception as error:
            return error

    def _listen(self) -> None:
        parent, first_parent = multiprocessing.parent_process(), os.getppid()
        assert parent is not None
        with contextlib.suppress(EOFError, OSError):
            # Under fork, other processes hold the parent's ends, so its death may close nothing.
            while os.getppid() == first_parent and parent.is_alive():
                if wait([self._connection], _POLL_SECONDS):
                    self._tasks.put(wire.receive(self._connection)[0])
        self._tasks.put(None)
        time.sleep(_GRACE_SECONDS)
        os._exit(0)

"""The main function of a worker process, and the messages that it exchanges with its parent."""

import contextlib
import fcntl
import gc
import os
import pickle
import queue
import signal
import socket
import stat
import threading
import time
from multiprocessing.connection import Connection, wait
from typing import Any, NamedTuple

from stoker._engine.executors import shared_memory
from stoker._engine.executors.config import WorkerConfig
from stoker._engine.executors.dispatcher import Failure, Outcome
from stoker._engine.executors.launch import Payload, die_with_parent, parents_signals
from stoker._engine.executors.shared_memory import ReturnedBlock, SharedMemory
from stoker._engine.native.threads import NativeThreads
from stoker._engine.plan import Fetch
from stoker._engine.worker import BatchWorker, Task, WorkerResources
from stoker._sources.source_set import Locations

# The time that a worker has to end in good order, before a sample in the making is cut off.
_GRACE_SECONDS = 0.2
_DESCRIPTORS = "/proc/self/fd"


class TaskMessage(NamedTuple):
    task: Task
    locations: Locations | None  # The task's samples, if they come from sources.
    returned: list[ReturnedBlock]


class LocateRequest(NamedTuple):
    """Asks the parent for samples that are to be tried again, or are to replace others."""

    indices: Any


class LocateReply(NamedTuple):
    locations: Locations | Exception


class StartMessage(NamedTuple):
    config: WorkerConfig
    first_seed: int


def main(connection: socket.socket, parent_pipe: Connection, number: int, payload: Payload) -> None:
    die_with_parent(parent_pipe)
    _leave_signals_to_the_parent()
    gc.freeze()  # Collecting would write to every inherited object, and so copy its page.
    _unshare_file_positions()
    parent, memory, name = _Parent(connection, parent_pipe), SharedMemory(), f"worker {number}"
    worker: BatchWorker | Failure
    try:
        worker = _new_worker(payload.open(), number, memory, parent)
    except Exception as error:
        worker = Failure.of(error, name)
    with contextlib.suppress(ConnectionError, _ParentGone):
        while True:
            try:
                result, descriptors = memory.share(_next_outcome(worker, parent, memory))
            except Exception as error:
                result, descriptors = memory.share(Failure.of(error, name))
            shared_memory.send(connection, pickle.dumps(result), descriptors)


def _new_worker(
    start: StartMessage, number: int, memory: SharedMemory, parent: "_Parent"
) -> BatchWorker:
    config, threads = start.config, None
    config.apply(number, start.first_seed, memory)
    if config.fetch is Fetch.NATIVE:
        threads = NativeThreads(config.spec, 0, memory, config.cache)
    resources = WorkerResources(
        memory, True, config.dataset, parent.locate, threads, config.files, memory.lend
    )
    return BatchWorker(config.spec, config.fetch, resources)


def _next_outcome(
    worker: BatchWorker | Failure, parent: "_Parent", memory: SharedMemory
) -> Outcome:
    task, returned = parent.next_task()
    memory.take_back(returned)
    return worker if isinstance(worker, Failure) else worker.start(task)()


class _ParentGone(BaseException):
    pass


class _Parent:
    """The parent, as a worker sees it.

    A thread takes in whatever the parent sends, and ends the process when the parent hangs up.
    """

    def __init__(self, connection: socket.socket, parent_pipe: Connection) -> None:
        connection.setblocking(True)
        self._connection = connection
        self._parent_pipe = parent_pipe
        self._messages: queue.SimpleQueue[bytearray | None] = queue.SimpleQueue()
        self._held: list[Any] = []  # Tasks that came while a reply was awaited.
        self._locations: Locations | None = None  # Those that came with the latest task.
        threading.Thread(target=self._listen, name="stoker-listener", daemon=True).start()

    def next_task(self) -> tuple[Task, list[ReturnedBlock]]:
        message = self._held.pop(0) if self._held else self._next()
        if isinstance(message, Exception):
            raise message
        task, self._locations, returned = message
        return task, returned

    def locate(self, indices: Any) -> Locations:
        """The first call for a task is for its own samples, which came with it."""
        if (locations := self._locations) is not None:
            self._locations = None
            return locations
        shared_memory.send(self._connection, pickle.dumps(LocateRequest(indices)))
        while not isinstance(message := self._next(), LocateReply):
            self._held.append(message)
        if isinstance(message.locations, Exception):
            raise message.locations
        return message.locations

    def _next(self) -> Any:
        if (data := self._messages.get()) is None:
            raise _ParentGone
        try:
            return pickle.loads(data)
        except Exception as error:
            return error

    def _listen(self) -> None:
        with contextlib.suppress(EOFError, OSError):
            # Nothing is written to the pipe, so it is ready only when the parent has gone.
            while self._parent_pipe not in wait([self._connection, self._parent_pipe]):
                self._messages.put(shared_memory.receive(self._connection)[0])
        self._messages.put(None)
        time.sleep(_GRACE_SECONDS)
        os._exit(0)


def _leave_signals_to_the_parent() -> None:
    """The script's handlers, such as one that saves a checkpoint, must not also run here.

    They become handlers that do nothing. Programs started from here would inherit SIG_IGN.
    """
    signal.set_wakeup_fd(-1)
    held = parents_signals()
    for number in held:
        signal.signal(number, lambda *_: None)
    signal.pthread_sigmask(signal.SIG_UNBLOCK, held)


def _unshare_file_positions() -> None:
    """Gives each inherited file that is open for reading a position of its own, on Linux.

    Workers that seek and read in one archive would otherwise get each other's bytes.
    """
    for name in os.listdir(_DESCRIPTORS) if os.path.isdir(_DESCRIPTORS) else ():
        with contextlib.suppress(OSError):
            _reopen(int(name))


def _reopen(descriptor: int) -> None:
    flags = fcntl.fcntl(descriptor, fcntl.F_GETFL)
    if flags & os.O_ACCMODE != os.O_RDONLY or not stat.S_ISREG(os.fstat(descriptor).st_mode):
        return
    position = os.lseek(descriptor, 0, os.SEEK_CUR)
    own = os.open(f"{_DESCRIPTORS}/{descriptor}", flags & ~os.O_NOFOLLOW)
    try:
        os.lseek(own, position, os.SEEK_SET)
        os.dup2(own, descriptor, inheritable=os.get_inheritable(descriptor))
    finally:
        os.close(own)

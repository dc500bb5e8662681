"""The executor whose workers are processes on this host.

- Each epoch starts its own workers, so changes to the dataset take effect. Persistent workers keep
  their copy of the dataset until a transform or a setting is replaced. They survive `break` and
  exceptions, while Ctrl-C, `close()` and dropping the loader stop them.
- Under spawn and forkserver, lambdas and a notebook's classes are sent by value, and your script is
  not run again, so it needs no main guard. Pillow's settings and plugins are sent too. Anything
  else that the script sets up in other modules has to be set up again in `worker_init_fn`.
- Batches cross in anonymous shared memory, so `/dev/shm` is not used. The tensors that a
  `collate_fn` gets may share one block, so clone any that it keeps for long.
- torch and OpenCV are set to one thread in each worker, which `worker_init_fn` can change.
- The list of a native dataset's files stays in the loader's process, so it is held once.
- On Linux, a file that is open for reading gets its own position in each forked worker. Sockets and
  database handles do not, so open those in the worker.
- An exception keeps its type, and arrives with the worker's traceback. A dead worker or a `timeout`
  is a RuntimeError, and a further `next` tries the same batch with new workers.
- Workers ignore Ctrl-C and any signal that your script handles. They end when your process does,
  also if it is killed.
"""

import contextlib
import itertools
import pickle
import selectors
import signal
import socket
import time
from collections import deque
from dataclasses import dataclass, field
from functools import partial
from multiprocessing.util import Finalize
from typing import NamedTuple

from stoker._base.errors import WorkersStopped, portable
from stoker._engine.executors import child, shared_memory
from stoker._engine.executors.config import EpochSetup, WorkerConfig, first_worker_seed
from stoker._engine.executors.dispatcher import POLL_SECONDS, Dispatcher, Outcome, Pinner, Request
from stoker._engine.executors.launch import WorkerProcess, forks
from stoker._engine.executors.pickling import pickle_task
from stoker._engine.executors.shared_memory import ReturnedBlock, SharedResult
from stoker._engine.native.fetcher import Locator
from stoker._engine.results import PendingBatch
from stoker._engine.streams import StreamTask
from stoker._engine.worker import Task
from stoker._sources.source_set import Locations

_JOIN_SECONDS = 1.0


class _Order(NamedTuple):
    """A task for one worker, with what the dispatcher needs to see it through."""

    worker: int
    task: Task
    locations: Locations | None
    locate: Locator | None
    pinner: Pinner | None


class ProcessPool:
    """Some worker processes and their dispatcher. Dropping it stops them."""

    def __init__(self, setup: EpochSetup, first_seed: int) -> None:
        context = setup.plan.workers.context
        transport = _SocketTransport(setup.parallelism.workers)
        self.dispatcher = Dispatcher(transport)
        # Unlike weakref's, this finalizer runs before multiprocessing joins its children at exit.
        self.close = Finalize(self, self.dispatcher.stop, exitpriority=10)
        start = child.StartMessage(WorkerConfig.of(setup, forks(context)), first_seed)
        try:
            for worker in transport.workers:
                worker.process.start(context, child.main, start)
            self.dispatcher.start()
        except BaseException:
            self.close()
            raise

    @property
    def running(self) -> bool:
        return self.dispatcher.running


class ProcessExecutor:
    """Gives whole batches to its workers in turn."""

    def __init__(self, setup: EpochSetup, seed: int, epoch: int, pool: ProcessPool | None) -> None:
        plan = setup.plan
        self.workers = pool or ProcessPool(setup, first_worker_seed(plan, seed, epoch))
        self._turns = itertools.cycle(range(setup.parallelism.workers))
        self._locate = setup.locate if plan.source_set else None
        self._pinner = Pinner.of(plan)
        self._timeout = plan.workers.timeout

    @property
    def running(self) -> bool:
        return self.workers.running

    @property
    def ready(self) -> int:
        return self.workers.dispatcher.ready

    def submit(self, task: Task) -> PendingBatch:
        if isinstance(task, StreamTask):
            order = _Order(task.worker, task, None, None, self._pinner)
        else:
            # This starts remote reads. The dispatcher would fetch one batch after another.
            locations = self._locate(task.indices).with_record_batches() if self._locate else None
            order = _Order(next(self._turns), task, locations, self._locate, self._pinner)
        return self.workers.dispatcher.submit(order, self._timeout)

    def start_next_epoch(self, batches: int) -> None:
        """Does nothing, since the user's code must not run before its epoch."""


@dataclass
class _Worker:
    process: WorkerProcess
    awaited: deque[Request[_Order]] = field(default_factory=deque)
    returned: deque[ReturnedBlock] = field(default_factory=deque)


class _SocketTransport:
    """Sends each worker its tasks over a socket, answers its questions, and unpacks its results."""

    def __init__(self, count: int) -> None:
        self.workers = [_Worker(WorkerProcess(number)) for number in range(count)]
        self._unreaped = [worker.process for worker in self.workers]
        self._woken, self._waker = socket.socketpair()
        self._waker.setblocking(False)
        self._selector = selectors.PollSelector()  # Unlike epoll, it shares nothing with a fork.
        self._selector.register(self._woken, selectors.EVENT_READ)
        for worker in self.workers:
            self._selector.register(worker.process.socket, selectors.EVENT_READ, worker)

    def send(self, request: Request[_Order]) -> None:
        order = request.message
        worker = self.workers[order.worker]
        try:
            locations = order.locations and order.locations.detached()
            returned = [worker.returned.popleft() for _ in range(len(worker.returned))]
            message = pickle_task(child.TaskMessage(order.task, locations, returned))
        except Exception as error:
            return request.fail(error)
        request.message = order._replace(locations=None)  # Fetched bytes need not be kept.
        worker.awaited.append(request)
        _send(worker, message)

    def poll(self) -> None:
        ready = self._selector.select(POLL_SECONDS)
        for key, _ in ready:
            if key.data is None:
                self._woken.recv(4096)
            else:
                _receive(key.data)
        for worker in () if ready else self.workers:
            # A child of its own may be keeping a dead worker's socket open.
            if not (worker.process.process and worker.process.process.is_alive()):
                raise _death(worker.process)

    def wake(self, to_stop: bool) -> None:
        for worker in self.workers if to_stop else ():
            worker.process.hang_up()
        with contextlib.suppress(OSError):  # It is closed, or so full that `poll` will return.
            self._waker.send(b"!")

    def close(self) -> None:
        for worker in self.workers:
            worker.process.hang_up()
            worker.process.socket.close()
            worker.awaited.clear()
        self._woken.close()
        self._waker.close()

    def reap(self) -> None:
        processes, self._unreaped = self._unreaped, []
        deadline = time.monotonic() + _JOIN_SECONDS
        for process in processes:
            process.reap(max(0, deadline - time.monotonic()), _JOIN_SECONDS)


def _send(worker: _Worker, message: bytes) -> None:
    try:
        shared_memory.send(worker.process.socket, message)
    except ConnectionError:
        raise _death(worker.process) from None


def _receive(worker: _Worker) -> None:
    try:
        data, descriptors = shared_memory.receive(worker.process.socket)
    except (EOFError, ConnectionError):
        raise _death(worker.process) from None
    message = pickle.loads(data)
    if isinstance(message, child.LocateRequest):
        return _send(worker, _reply(worker.awaited[0].message, message))
    request = worker.awaited.popleft()
    request.answer(partial(_outcome, worker, request.message.pinner, message, descriptors))


def _reply(order: _Order, request: child.LocateRequest) -> bytes:
    assert order.locate is not None
    try:
        return pickle_task(child.LocateReply(order.locate(request.indices).detached()))
    except Exception as error:
        return pickle_task(child.LocateReply(portable(error)))


def _outcome(
    worker: _Worker, pinner: Pinner | None, result: SharedResult, descriptors: list[int]
) -> Outcome:
    outcome: Outcome = result.unpickled(descriptors, worker.returned.append)
    return pinner.pinned(outcome) if pinner else outcome


def _death(worker: WorkerProcess) -> WorkersStopped:
    assert worker.process is not None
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
    hint = "; the system often does that when it is out of memory" if name == "SIGKILL" else ""
    return f"was killed by {name}{hint}"

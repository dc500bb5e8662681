"""One epoch's use of a loader's Ray actors, and the pool that keeps them between epochs."""

import os
import sys
import warnings
import weakref
from functools import partial
from typing import Any, NamedTuple

from stoker._base.memory import BatchMemory
from stoker._engine.executors.config import EpochSetup, WorkerKey, first_worker_seed
from stoker._engine.executors.dispatcher import Dispatcher, Pinner
from stoker._engine.executors.parallelism import RayCapacity
from stoker._engine.executors.pickling import pickle_task
from stoker._engine.executors.ray.actor import Reply
from stoker._engine.executors.ray.cluster import Cluster
from stoker._engine.executors.ray.config import Bytes, ConfigHeader, pickled_config
from stoker._engine.executors.ray.transport import ActorCall, RayTransport
from stoker._engine.plan import ExecutionPlan
from stoker._engine.results import BatchResult, PendingBatch
from stoker._engine.worker import Task
from stoker._sampling.order import BatchIndices
from stoker._sampling.streams import StreamOrder

_MAX_DEFAULT_CORES = 32
_MAX_DEFAULT_THREADS = 4


class _SentConfig(NamedTuple):
    header: ConfigHeader
    pieces: tuple[Any, ...]  # References into Ray's store.
    key: WorkerKey


class _Actors:
    """A number of actors on one connection to Ray. Dropping it ends them."""

    def __init__(self, setup: EpochSetup) -> None:
        assert setup.plan.workers.ray is not None
        self.size = (setup.parallelism.workers, setup.parallelism.threads)
        self.cluster = Cluster()
        self.transport = RayTransport(self.cluster, setup.plan.workers.ray, setup.parallelism)
        self.dispatcher = Dispatcher(self.transport)
        self.close = weakref.finalize(self, self.dispatcher.stop)
        self._sent: _SentConfig | None = None

    def suit(self, setup: EpochSetup) -> bool:
        size = (setup.parallelism.workers, setup.parallelism.threads)
        return size == self.size and self.dispatcher.running and self.cluster.is_connected

    def config_for(self, setup: EpochSetup, first_seed: int) -> _SentConfig:
        """Puts the parts of the config that have changed into Ray's store."""
        plan, last = setup.plan, self._sent
        if last and plan.workers.persistent and last.key == setup.worker_key:
            return last
        pieces = pickled_config(setup)
        stored = dict(zip(last.header.digests, last.pieces, strict=True)) if last else {}
        for digest, data in pieces:
            if digest not in stored:
                stored[digest] = self.cluster.put(data)
        digests = tuple(piece.digest for piece in pieces)
        has_state = plan.calls_users_code or plan.workers.init is not None
        header = ConfigHeader(
            digests,
            last.header.edition + has_state if last else 0,
            first_seed,
            setup.parallelism.threads,
            os.getcwd(),
            tuple(map(os.path.abspath, sys.path)),
        )
        self._sent = _SentConfig(header, tuple(map(stored.get, digests)), setup.worker_key)
        if last is None:  # A config that cannot be pickled starts no actors.
            self.dispatcher.start()
        return self._sent


class ActorPool:
    """Keeps a loader's actors from one epoch to the next, since each takes seconds to start."""

    def __init__(self) -> None:
        self.capacity: RayCapacity | None = None
        self._actors: _Actors | None = None
        self._index_bytes: dict[str, int] = {}

    @property
    def index_bytes(self) -> int:
        """The size of the seek index on all the hosts together."""
        if self._actors:
            self._index_bytes |= self._actors.transport.index_bytes.copy()
        return sum(self._index_bytes.values())

    def measure_capacity(self, plan: ExecutionPlan) -> None:
        """Asks the cluster only once, since what is free then shrinks by the actors' own share.

        It leaves half, for a further loader such as that of the validation data.
        """
        if self.capacity is None:
            assert not isinstance(plan.order, StreamOrder)
            cluster = Cluster()
            cores = int(cluster.free_resources().get("CPU", 0)) // (2 * plan.order.ranks)
            threads = min(cluster.node_cores(), default=1) // 2
            self.capacity = RayCapacity(
                min(cores, _MAX_DEFAULT_CORES), min(threads, _MAX_DEFAULT_THREADS)
            )

    def actors_for(self, setup: EpochSetup) -> _Actors:
        if self._actors is None or not self._actors.suit(setup):
            self._end_actors()
            self._actors = _Actors(setup)
        return self._actors

    def close(self) -> None:
        self.capacity = None
        self._end_actors()

    def _end_actors(self) -> None:
        actors, self._actors = self._actors, None
        if actors is not None:
            self._index_bytes |= actors.transport.index_bytes.copy()
            actors.close()


class ActorExecutor:
    """Has Ray actors make the batches.

    Unlike worker processes they have the sources themselves, so no file passes through this host.
    """

    workers = None  # The actors belong to the ActorPool. Dropping a pending batch cancels it.

    def __init__(self, setup: EpochSetup, seed: int, epoch: int, pool: ActorPool) -> None:
        plan, parallelism = setup.plan, setup.parallelism
        actors = pool.actors_for(setup)
        self._config = actors.config_for(setup, first_worker_seed(plan, seed, epoch))
        self._dispatcher, self._transport = actors.dispatcher, actors.transport
        self._timeout = plan.workers.timeout
        self._most_at_once = -(-(parallelism.depth + 1) // parallelism.workers)
        pinner = Pinner.of(plan)
        memory = BatchMemory(pinner is not None, spares=parallelism.depth + 2)
        self._receive = partial(_received, memory, pinner)

    @property
    def running(self) -> bool:
        return self._dispatcher.running

    @property
    def ready(self) -> int:
        return self._dispatcher.ready

    def submit(self, task: Task) -> PendingBatch:
        assert isinstance(task, BatchIndices)
        label = f"the batch at position {task.start} of epoch {task.epoch}"
        arguments = (self._config.header, pickle_task(task), *self._config.pieces)
        call = ActorCall(label, arguments, self._receive, self._most_at_once)
        return partial(self._wait, self._dispatcher.submit(call, self._timeout))

    def start_next_epoch(self, batches: int) -> None:
        """Does nothing, since the actors could not tell if the files changed in between."""

    def _wait(self, pending: PendingBatch) -> BatchResult:
        result = pending()
        while self._transport.warnings:
            warnings.warn(self._transport.warnings.popleft(), stacklevel=2)
        return result


def _received(memory: BatchMemory, pinner: Pinner | None, pieces: list[Bytes]) -> Reply:
    if pinner is None:
        return Reply.from_pieces(pieces, memory)
    pinner.prepare_thread()
    reply = Reply.from_pieces(pieces, memory)
    return reply._replace(outcome=pinner.pinned(reply.outcome))

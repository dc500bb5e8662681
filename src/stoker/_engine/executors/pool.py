"""The Executor protocol, the executor in this process, and the workers kept between epochs."""

from collections.abc import Iterator
from itertools import islice
from typing import Any, Protocol

from stoker._base.memory import BatchMemory
from stoker._engine.executors.config import EpochSetup, WorkerKey
from stoker._engine.executors.parallelism import ExecutorKind
from stoker._engine.executors.processes import ProcessExecutor
from stoker._engine.executors.ray.executor import ActorExecutor, ActorPool
from stoker._engine.native.threads import NativeThreads
from stoker._engine.plan import Fetch
from stoker._engine.results import PendingBatch
from stoker._engine.worker import BatchWorker, Task, WorkerResources
from stoker._sampling.buckets import BucketOrder
from stoker._sampling.order import BatchIndices, Schedule, Weighted


class Workers(Protocol):
    """Threads or processes that may outlast an epoch. Dropping them stops them."""

    @property
    def running(self) -> bool: ...

    def close(self) -> Any: ...


class Executor(Protocol):
    """Runs a BatchWorker for one epoch."""

    @property
    def workers(self) -> Workers | None:
        """What the pool may hand to a later epoch's executor."""

    @property
    def running(self) -> bool: ...

    @property
    def ready(self) -> int:
        """How many batches are finished and waiting."""

    def submit(self, task: Task) -> PendingBatch: ...

    def start_next_epoch(self, batches: int) -> None:
        """May start that many of the next epoch's first batches, since this one has no more."""


class LocalExecutor:
    """Runs the core on threads, or inline if there are none, and Python on the caller's thread."""

    def __init__(
        self, setup: EpochSetup, seed: int, epoch: int, threads: NativeThreads | None
    ) -> None:
        plan, parallelism = setup.plan, setup.parallelism
        # At an epoch's end, all the batches in flight may come back before one is needed.
        memory = BatchMemory(plan.spec.output.pinned, spares=parallelism.depth + 2)
        if plan.fetch is Fetch.NATIVE:
            threads = threads or NativeThreads(
                plan.spec, parallelism.workers, memory, setup.cache_client, plan.workers.timeout
            )
        self.workers = threads
        self._locate = locate = setup.locate if plan.source_set else None
        resources = WorkerResources(memory, False, plan.dataset, locate, threads, setup.file_cache)
        self._worker = BatchWorker(plan.spec, plan.fetch, resources)
        self._next_epoch = _steps_of_next_epoch(setup, seed, epoch)

    @property
    def running(self) -> bool:
        return self.workers is None or self.workers.running

    @property
    def ready(self) -> int:
        return self.workers.ready if self.workers else 0

    def submit(self, task: Task) -> PendingBatch:
        return self._worker.start(task)

    def start_next_epoch(self, batches: int) -> None:
        if (threads := self.workers) and (locate := self._locate):
            for step in islice(self._next_epoch, max(batches - threads.started_early, 0)):
                threads.submit_early(step, locate(step.indices))


def _steps_of_next_epoch(setup: EpochSetup, seed: int, epoch: int) -> Iterator[BatchIndices]:
    """Only files can be checked for changes later, so only they are read across an epoch's end."""
    plan, order, cache = setup.plan, setup.plan.order, setup.cache
    schedule = order.schedule if isinstance(order, BucketOrder) else order
    is_known = isinstance(schedule, Schedule) and not isinstance(schedule.picks, Weighted)
    # While a cache fills, a sample could be started again before it has been kept the first time.
    cache_allows = cache is None or (cache.client and cache.samples.usage().samples)
    if not (is_known and cache_allows and plan.source_set and plan.source_set.is_all_stored):
        return iter(())
    assert isinstance(order, Schedule | BucketOrder)
    return iter(()) if plan.size_controller else order.steps(seed, epoch + 1, 0)


class ExecutorPool:
    """Makes each epoch's executor, and keeps the workers that a later epoch may reuse.

    An epoch owns its workers, so leaving it early stops them. Threads that have finished an epoch
    are kept. Persistent processes and Ray actors belong to the pool all along.
    """

    def __init__(self) -> None:
        self.actors = ActorPool()
        self._kept: tuple[WorkerKey, Any] | None = None

    def __reduce__(self) -> tuple[type, tuple[()]]:
        return ExecutorPool, ()

    def acquire(self, setup: EpochSetup, seed: int, epoch: int) -> Executor:
        key, kind = setup.worker_key, setup.parallelism.kind
        if self._kept and not (self._kept[0] == key and self._kept[1].running):
            self._close_kept()
        (_, workers), self._kept = self._kept or (key, None), None
        if kind is ExecutorKind.RAY:
            return ActorExecutor(setup, seed, epoch, self.actors)
        if kind is not ExecutorKind.PROCESSES:
            return LocalExecutor(setup, seed, epoch, workers)
        executor = ProcessExecutor(setup, seed, epoch, workers)
        if setup.plan.workers.persistent:
            self._kept = key, executor.workers
        return executor

    def release(
        self, setup: EpochSetup, executor: Executor, finished: bool, stop_workers: bool
    ) -> None:
        workers = executor.workers
        is_persistent = self._kept is not None and self._kept[1] is workers
        if workers is None or (is_persistent and not stop_workers):
            return
        if finished and setup.parallelism.is_in_this_process:
            self._close_kept()
            self._kept = setup.worker_key, workers
        else:
            workers.close()

    def close(self) -> None:
        self.actors.close()
        self._close_kept()

    def _close_kept(self) -> None:
        kept, self._kept = self._kept, None
        if kept is not None:
            kept[1].close()

"""What a loader keeps between epochs: its workers and its cache."""

from stoker._engine.cache.contents import contents_of
from stoker._engine.cache.sample_cache import CacheOwner
from stoker._engine.cache.samples import Usage
from stoker._engine.epoch import Epoch, IndexTasks, Stages, Tasks
from stoker._engine.executors.config import EpochSetup
from stoker._engine.executors.parallelism import (
    ExecutorKind,
    Parallelism,
    for_epoch,
    for_one_batch,
    uses_ray,
)
from stoker._engine.executors.pool import ExecutorPool
from stoker._engine.plan import ExecutionPlan
from stoker._engine.results import BatchResult
from stoker._engine.streams import StreamTasks
from stoker._sampling.order import BatchIndices
from stoker._sampling.streams import StreamOrder, StreamState


class Engine:
    """Runs epochs and single batches. A copy of it has no workers and an empty cache."""

    def __init__(self, loader_kind: str) -> None:
        """`loader_kind` is equal for loaders on different ranks that may share a cache."""
        self.executors = ExecutorPool()
        self._cache = CacheOwner(loader_kind)

    def parallelism(self, plan: ExecutionPlan) -> Parallelism:
        """Returns how an epoch would run. It has no Ray actors until one has started."""
        return for_epoch(plan, self.executors.actors.capacity)

    def start_epoch(
        self, plan: ExecutionPlan, seed: int, epoch: int, position: int, streams: StreamState | None
    ) -> Epoch:
        self._fit_cache(plan)
        if uses_ray(plan):
            self.executors.actors.measure_capacity(plan)
        parallelism = self.parallelism(plan)
        tasks: Tasks
        if isinstance(plan.order, StreamOrder):
            stay = parallelism.kind is not ExecutorKind.PROCESSES or plan.workers.persistent
            tasks = StreamTasks(plan.order, seed, epoch, streams, parallelism.dataset_copies, stay)
        else:
            tasks = IndexTasks(plan, plan.order, seed, epoch, position, parallelism.depth)
        return Epoch(EpochSetup(plan, parallelism, self._cache.opened), self.executors, tasks)

    def make_batch(self, plan: ExecutionPlan, step: BatchIndices) -> BatchResult:
        """Makes one batch with workers of its own, so that a running epoch is not disturbed."""
        self._fit_cache(plan)
        stages = Stages(EpochSetup(plan, for_one_batch(plan), self._cache.opened), ExecutorPool())
        try:
            result = stages.submit(step)()
            if arrival := stages.device.start(step, result):
                result.batch = arrival()
        finally:
            stages.release(stop_workers=True)
        return result

    def index_bytes(self, plan: ExecutionPlan) -> int:
        """Returns the size of the dataset's seek index, on the hosts that make the batches."""
        if uses_ray(plan):
            return self.executors.actors.index_bytes
        return plan.spec.index.stored_bytes() if plan.spec.index else 0

    def cache_usage(self) -> Usage:
        return self._cache.opened.samples.usage() if self._cache.opened else Usage()

    def close(self) -> None:
        self.executors.close()
        self._cache.close()

    def _fit_cache(self, plan: ExecutionPlan) -> None:
        """The cache starts anew if the data or the way of making samples has changed."""
        contents = contents_of(plan) if plan.cache else None
        if self._cache.opened and self._cache.opened.contents != contents:
            self.close()  # Idle workers would hold its memory while the next one is being sized.
        if contents and not self._cache.opened:
            self._cache.open(plan, contents)

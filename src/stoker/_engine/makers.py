"""The makers that work inside the consumer's process."""

import weakref
from collections import deque
from collections.abc import Callable, Iterator
from functools import partial
from itertools import islice

from stoker._base.memory import BatchMemory
from stoker._engine import from_sources
from stoker._engine.from_dataset import batch_from_container, batch_from_dataset, batch_from_tensors
from stoker._engine.job import Job
from stoker._engine.made import Made
from stoker._engine.threads import Threads
from stoker._engine.work import Place, Work
from stoker._sampling.batch_indices import BatchIndices
from stoker._sources.source_set import SourceSet


class OnCaller:
    """Asks the dataset for each batch when it is due."""

    running = True
    ready = 0

    def __init__(self, work: Work) -> None:
        self._work = work

    def submit(self, step: BatchIndices) -> Callable[[], Made]:
        work = self._work
        if work.tensor_rows:
            return partial(batch_from_tensors, work.recipe, work.tensor_rows, step)
        make = batch_from_dataset if work.calls_users_code else batch_from_container
        return partial(make, work.recipe, work.dataset, step)

    def adopt(self, work: Work, first: BatchIndices | None) -> bool:
        return False

    def close(self) -> None:
        pass


class InCore:
    """Native threads; with no workers, the same code on the caller's.

    The threads hold no reference to it, so dropping it stops them, as does the interpreter's exit.
    """

    def __init__(self, work: Work) -> None:
        self._work = work
        self._anticipated: deque[Job] = deque()
        # At an epoch's end, all the batches that were in flight may come back before one is needed.
        memory = BatchMemory(work.recipe.output.pinned, spares=work.depth + 2)
        self._threads = Threads(work.recipe, work.crew.count, memory)
        self._stop = weakref.finalize(self, self._threads.stop)
        self._threads.start()

    @property
    def running(self) -> bool:
        return self._threads.running

    @property
    def ready(self) -> int:
        return self._threads.ready

    def submit(self, step: BatchIndices) -> Callable[[], Made]:
        return partial(
            self._finish, self._anticipated.popleft() if self._anticipated else self._start(step)
        )

    def anticipate(self, steps: Iterator[BatchIndices], count: int) -> None:
        """Keeps that many of the next epoch's first batches in the making."""
        self._anticipated += map(self._start, islice(steps, max(count - len(self._anticipated), 0)))

    def adopt(self, work: Work, first: BatchIndices | None) -> bool:
        same = work.recipe.for_the_core() == self._work.recipe.for_the_core()
        if not (self.running and same and work.source_set and work.place is not Place.PROCESSES):
            return False
        if self._anticipated and not (
            first and self._has_anticipated(work, work.source_set, first)
        ):
            return False
        self._work = work
        return True

    def close(self) -> None:
        self._stop()

    def _has_anticipated(self, work: Work, source_set: SourceSet, first: BatchIndices) -> bool:
        head = self._anticipated[0].step
        return (
            work.order == self._work.order
            and (head.seed, head.epoch, head.start, head.reached)
            == (first.seed, first.epoch, first.start, first.reached)
            and source_set.is_all_stored
            and not any(
                self._threads.is_stale(job, source_set.locate(job.step.indices))
                for job in self._anticipated
            )
        )

    def _start(self, step: BatchIndices) -> Job:
        return self._threads.submit(step, self._work.locate(step.indices))

    def _finish(self, job: Job) -> Made:
        self._threads.wait_for(job, self._work.crew.timeout)
        problem = self._threads.index_problem
        return from_sources.finish(self._work.recipe, job, self._work.locate, problem)

"""One epoch's pipeline: sampler, prefetcher, cache stage, executor and device stage."""

from collections.abc import Callable, Iterator
from functools import partial
from typing import Any, Protocol

from stoker._base.errors import WorkersStopped
from stoker._engine.assembly import Assembler
from stoker._engine.cache.stage import CacheStage
from stoker._engine.device.stage import DeviceStage
from stoker._engine.executors.config import EpochSetup
from stoker._engine.executors.pool import Executor, ExecutorPool
from stoker._engine.plan import ExecutionPlan
from stoker._engine.prefetcher import Node, Prefetcher
from stoker._engine.results import BatchResult, Delivery, PendingBatch
from stoker._engine.worker import Task
from stoker._sampling.adaptive import AdaptiveSteps
from stoker._sampling.order import BatchIndices, Order
from stoker._sampling.streams import Carried


class Tasks(Node[Any], Protocol):
    """The tasks of one epoch. There is a kind for indexed datasets, and one for streams."""

    keeps_workers_after_errors: bool

    @property
    def carried(self) -> Carried:
        """The state that the dataset takes into the next epoch."""

    def replan(self) -> bool:
        """Is called before each batch. Returns True if the tasks given so far are void."""

    def restart(self) -> None:
        """Is called when the tasks that are due will go to a new executor."""

    def addressed(self, task: Any) -> Task:
        """Returns the task as it is to be submitted."""

    def completed(self, task: Any, result: BatchResult) -> tuple[BatchIndices, Delivery] | None:
        """Returns the batch's keys and its place in the epoch, or None if it is no batch."""

    def passed(self, task: Any) -> None:
        """Is called once a task's batch has been handed on, or has failed."""


class IndexTasks:
    """The batches of indices that a sampler gives, from some position to the end of the epoch."""

    keeps_workers_after_errors = False
    carried = Carried()

    def __init__(
        self, plan: ExecutionPlan, order: Order, seed: int, epoch: int, position: int, depth: int
    ) -> None:
        controller = plan.size_controller
        self._order = order
        self._adaptive = controller and AdaptiveSteps(controller, order, seed, epoch, position)
        self._steps_from = (
            self._adaptive.steps if self._adaptive else partial(order.steps, seed, epoch)
        )
        # With nothing made ahead, only asking for another step shows that one was the last.
        self._looks_ahead = depth == 0 and (plan.spec.on_error != "raise" or bool(controller))
        self._start_at(position)

    @property
    def is_finished(self) -> bool:
        return self._steps is None and not self._ahead

    def next(self) -> BatchIndices | None:
        if self._ahead and isinstance(self._ahead[0], Exception):
            raise self._ahead.pop()
        step = self._ahead.pop() if self._ahead else self._take()
        if step and (self._looks_ahead or self._order.is_over(self._taken)):
            try:
                self._ahead += filter(None, [self._take()])
            except Exception as error:
                self._ahead.append(error)
        return step

    def replan(self) -> bool:
        if not self._adaptive or self._adaptive.decide():
            return False
        self._start_at(self._adaptive.position)
        return True

    def restart(self) -> None:
        pass

    def addressed(self, task: BatchIndices) -> BatchIndices:
        return task

    def completed(self, task: BatchIndices, result: BatchResult) -> tuple[BatchIndices, Delivery]:
        return task, Delivery(result, task.reached, checksum=task.checksum)

    def passed(self, task: BatchIndices) -> None:
        if self._adaptive:
            self._adaptive.mark_delivered(task)

    def _start_at(self, position: int) -> None:
        self._steps: Iterator[BatchIndices] | None = self._steps_from(position)
        self._taken = position
        self._ahead: list[Any] = []  # At most one step, or the error that came in its place.

    def _take(self) -> BatchIndices | None:
        if self._steps is None:
            return None
        try:
            step = next(self._steps, None)
        except BaseException:
            # A generator that has raised would look like the end of the epoch.
            self._steps = self._steps_from(self._taken)
            raise
        if step is None:
            self._steps = None
        else:
            self._taken = step.reached
        return step


class Stages:
    """Takes a task through the cache stage, the executor and the device stage.

    It acquires its executor when the first task needs one, so a full cache starts no workers.
    """

    def __init__(self, setup: EpochSetup, pool: ExecutorPool) -> None:
        plan, cache = setup.plan, setup.cache
        self.executor: Executor | None = None
        self._setup = setup
        self._pool = pool
        self._assembler = Assembler(plan.spec)
        self._cache = None
        if not plan.spec.output.collated:
            assert cache is not None
            self._cache = CacheStage(plan, self._assembler, cache.samples)
        # The cache stage keeps the results of the hook, and so runs it itself.
        self.device = DeviceStage(plan, None if self._cache else plan.batch_hook)

    def submit(self, task: Task) -> PendingBatch:
        if not isinstance(task, BatchIndices):
            return self._executor_for(task).submit(task)
        if len(task.indices) == 0:
            return partial(_empty_batch, self._assembler, task)
        if self._cache is None:
            self._executor_for(task)  # A failure to start workers is no one batch's error.
        try:
            return self._cache.start(task, self._submit) if self._cache else self._submit(task)
        except (IndexError, TypeError, ValueError) as error:
            return partial(_raise, [error])  # A bad index is raised when its batch is due.

    def release(self, finished: bool = False, stop_workers: bool = False) -> None:
        executor, self.executor = self.executor, None
        if executor is not None:
            self._pool.release(self._setup, executor, finished, stop_workers)

    def _submit(self, task: BatchIndices) -> PendingBatch:
        return self._executor_for(task).submit(task)

    def _executor_for(self, task: Task) -> Executor:
        if self.executor is None:
            self.executor = self._pool.acquire(self._setup, task.seed, task.epoch)
        return self.executor


class Epoch:
    """Delivers the rest of an epoch, in order. Dropping it stops the workers that it owns.

    After a bad sample it goes on with the next batch. If its workers stop or it is interrupted,
    new workers make the same batch.
    """

    def __init__(self, setup: EpochSetup, pool: ExecutorPool, tasks: Tasks) -> None:
        self.parallelism = setup.parallelism
        self._batches = _Batches(Stages(setup, pool), tasks, setup.parallelism.depth)
        self._tasks = tasks
        self._deliveries: Node[Delivery] = self._batches
        if setup.plan.transfer:
            self._deliveries = Prefetcher(self._batches, _awaiting, setup.plan.device_depth)

    @property
    def is_finished(self) -> bool:
        return self._deliveries.is_finished

    @property
    def carried(self) -> Carried:
        return self._tasks.carried

    def next(self) -> Delivery | None:
        try:
            return self._deliveries.next()
        except BaseException as error:
            self._batches.recover_from(error)
            raise

    def stop(self) -> None:
        self._batches.stop()


class _Batches:
    """The batches of an epoch, up to the start of their copy to a device."""

    def __init__(self, stages: Stages, tasks: Tasks, depth: int) -> None:
        self._stages = stages
        self._tasks = tasks
        # Not a method, since a reference cycle would keep a dropped epoch's workers alive.
        self._prefetcher = Prefetcher(tasks, partial(_start, stages, tasks), depth)

    @property
    def is_finished(self) -> bool:
        return self._prefetcher.is_finished

    def next(self) -> Delivery | None:
        delivery = None
        try:
            while delivery is None and not self.is_finished:
                delivery = self._step()
        except BaseException as error:
            self.recover_from(error)
            raise
        if self.is_finished:
            # This cannot wait for StopIteration: some frameworks ask for only len() batches.
            self._stages.release(finished=True)
        return delivery

    def recover_from(self, error: BaseException) -> None:
        """The traceback keeps the epoch alive, so dropping it would not stop the workers."""
        is_interrupt = not isinstance(error, Exception)
        ends_workers = is_interrupt or isinstance(error, WorkersStopped)
        if ends_workers or not self._tasks.keeps_workers_after_errors:
            self.stop(stop_workers=is_interrupt)

    def stop(self, stop_workers: bool = False) -> None:
        self._prefetcher.restart()
        self._tasks.restart()
        self._stages.release(stop_workers=stop_workers)

    def _step(self) -> Delivery | None:
        stages, prefetcher = self._stages, self._prefetcher
        if self._tasks.replan():
            prefetcher.clear()
        ready = stages.executor.ready if stages.executor else 0
        if stages.executor and not stages.executor.running:
            self.stop()
        prefetcher.fill()
        if stages.executor and self._tasks.is_finished:
            stages.executor.start_next_epoch(prefetcher.room)
        if delivery := prefetcher.take():
            delivery.ready = ready
        return delivery


def _start(stages: Stages, tasks: Tasks, task: Task) -> Callable[[], Delivery | None]:
    return partial(_finish, stages.device, tasks, task, stages.submit(tasks.addressed(task)))


def _finish(
    device: DeviceStage, tasks: Tasks, task: Task, pending: PendingBatch
) -> Delivery | None:
    delivery = None
    try:
        if completed := tasks.completed(task, pending()):
            step, delivery = completed
            delivery.arrival = device.start(step, delivery.result)
    except Exception as error:
        if not isinstance(error, WorkersStopped):
            tasks.passed(task)
        raise
    tasks.passed(task)
    return delivery


def _awaiting(delivery: Delivery) -> Callable[[], Delivery]:
    return partial(_arrived, delivery)


def _arrived(delivery: Delivery) -> Delivery:
    if delivery.arrival:
        delivery.result.batch = delivery.arrival()
    return delivery


def _empty_batch(assembler: Assembler, step: BatchIndices) -> BatchResult:
    return BatchResult(assembler.empty_batch(step), 0)


def _raise(errors: list[Exception]) -> BatchResult:
    raise errors.pop()  # Popped, so that its traceback does not lead back to it.

"""Keeps a bounded number of batches in the making, ahead of the consumer."""

from collections import deque
from collections.abc import Callable, Iterator
from contextlib import ExitStack, closing
from dataclasses import replace
from functools import partial

from stoker._base.errors import WorkersStopped
from stoker._engine.assembly import empty_batch
from stoker._engine.handover import hand_over
from stoker._engine.made import Delivery, Made, Maker
from stoker._engine.makers import InCore
from stoker._engine.replaying import Submit, submit_lacking
from stoker._engine.work import Place, Work
from stoker._engine.workforce import Workforce
from stoker._sampling.batch_indices import BatchIndices, Order
from stoker._sampling.paced import PacedSteps
from stoker._sampling.picks import Weighted
from stoker._sampling.schedule import Schedule
from stoker._sampling.streams import Carried


class Lookahead:
    """Delivers the rest of an epoch, in order. If its workers stop, new ones take over."""

    carried = Carried()  # Only streams take anything into the next epoch.

    def __init__(
        self, work: Work, order: Order, workforce: Workforce, seed: int, epoch: int, position: int
    ) -> None:
        self._work = work
        self._order = order
        self._workforce = workforce
        self._paced = work.size_controller and PacedSteps(
            work.size_controller, order, seed, epoch, position
        )
        self._steps_from = self._paced.steps if self._paced else partial(order.steps, seed, epoch)
        self._steps: Iterator[BatchIndices] | None = self._steps_from(position)
        self._taken = position  # how far the steps have been taken from the order
        self._following = _following_steps(work, seed, epoch)
        self._due: deque[BatchIndices] = deque()
        self._started: deque[Callable[[], Made]] = deque()  # for the first of those
        self._maker: Maker | None = None

    @property
    def is_finished(self) -> bool:
        return not self._due and self._steps is None

    def next(self) -> Delivery | None:
        """After a bad sample it goes on with the next batch. An interrupted one is not lost."""
        try:
            self._decide_size()
            self._take_steps()
            delivery = self._deliver() if self._due else None
        except BaseException as error:
            # The traceback keeps the loop alive, so dropping that would not stop the workers.
            self.stop(for_good=not isinstance(error, Exception))
            raise
        if self.is_finished:
            # Not left until StopIteration: some frameworks never ask for more than len() batches.
            self._release(finished=True)
        return delivery

    def stop(self, for_good: bool = False) -> None:
        if for_good and self._maker is not None:
            self._maker.close()
        self._release(finished=False)

    def _decide_size(self) -> None:
        if self._paced and not self._paced.decide():
            self._due.clear()
            self._started.clear()
            self._taken = self._paced.position
            self._steps = self._steps_from(self._taken)

    def _take_steps(self) -> None:
        # One more than the depth: the batch about to be delivered is not ahead.
        while self._steps is not None and (len(self._due) <= self._work.depth or self._must_peek()):
            try:
                step = next(self._steps, None)
            except BaseException:
                # A generator that has raised would look like the end of the epoch.
                self._steps = self._steps_from(self._taken)
                raise
            if step is None:
                self._steps = None
            else:
                self._due.append(step)
                self._taken = step.reached

    def _must_peek(self) -> bool:
        """With nothing made ahead, only asking for another step shows that this one is the last."""
        has_to_know = self._work.recipe.on_error != "raise" or self._paced is not None
        return len(self._due) == 1 and (has_to_know or self._order.is_over(self._taken))

    def _deliver(self) -> Delivery:
        step, ready = self._due[0], self._maker.ready if self._maker else 0
        self._start_all(step)
        try:
            made = self._started.popleft()()
            arrival = hand_over(self._work, step, made)
        except Exception as error:
            if not isinstance(error, WorkersStopped):
                self._pass_on()
            raise
        self._pass_on()
        return Delivery(made, step.reached, None, step.mark, ready, arrival)

    def _pass_on(self) -> None:
        step = self._due.popleft()
        if self._paced:
            self._paced.pass_on(step)

    def _start_all(self, first: BatchIndices) -> None:
        if self._maker is not None and not self._maker.running:
            self.stop()
        if not self._work.replayed:  # A full cache needs no workers.
            self._hired(first)
        while len(self._started) < len(self._due):
            self._started.append(self._submit(self._due[len(self._started)]))
        if self._steps is None and self._following and isinstance(self._maker, InCore):
            self._maker.anticipate(self._following, self._work.depth + 1 - len(self._due))

    def _hired(self, first: BatchIndices) -> Maker:
        if self._maker is None:
            self._maker = self._workforce.hire(self._work, first.seed, first.epoch, first)
        return self._maker

    def _submit(self, step: BatchIndices) -> Callable[[], Made]:
        try:
            return _submitted(self._work, step, lambda own: self._hired(own).submit(own))
        except (IndexError, TypeError, ValueError) as error:
            return partial(_raise, error)  # A bad index is an error of its batch, when that is due.

    def _release(self, finished: bool) -> None:
        maker, self._maker = self._maker, None
        self._started.clear()
        if maker is not None:
            self._workforce.release(maker, finished)


def make_one_batch(work: Work, step: BatchIndices) -> Made:
    """In this process, unless the dataset may count on its worker_init_fn."""
    crew = work.crew
    in_process = crew.init is not None and work.place is Place.PROCESSES
    count = 1 if in_process else crew.count if work.place is Place.THREADS else 0
    alone = replace(work, crew=replace(crew, count=count, persistent=False))
    with ExitStack() as makers:

        def submit(own: BatchIndices) -> Callable[[], Made]:
            maker = Workforce().hire(alone, own.seed, own.epoch, own)
            return makers.enter_context(closing(maker)).submit(own)

        made = _submitted(work, step, submit)()
        if arrival := hand_over(work, step, made):
            made.batch = arrival()
    return made


def _submitted(work: Work, step: BatchIndices, submit: Submit) -> Callable[[], Made]:
    if len(step.indices) == 0:
        return partial(empty_batch, work.recipe, step)
    return submit_lacking(work, step, submit) if work.replayed else submit(step)


def _raise(error: Exception) -> Made:
    raise error


def _following_steps(work: Work, seed: int, epoch: int) -> Iterator[BatchIndices] | None:
    """Only files can be checked for changes later, so only they are read across an epoch's end."""
    order, files = work.order, work.source_set and work.source_set.is_all_stored
    # While a cache fills, a sample could be started again before its first visit has been kept.
    if (
        work.size_controller
        or work.replayed
        or (work.marker and not work.marker.file.shelf.records)
    ):
        return None
    if files and isinstance(order, Schedule) and not isinstance(order.picks, Weighted):
        return order.steps(seed, epoch + 1, 0)
    return None

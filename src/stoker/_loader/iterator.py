"""What a loader and its iterators share, and the iterator over one epoch."""

import time
import weakref
from typing import Any, NamedTuple

from stoker._base import stopwatch
from stoker._engine.device.transfer import for_any_mode
from stoker._engine.engine import Engine
from stoker._engine.epoch import Epoch
from stoker._engine.plan import ExecutionPlan
from stoker._engine.results import Delivery
from stoker._loader.checks import EpochChecks, check_timeout
from stoker._loader.metrics import Metrics
from stoker._loader.planning import LoaderOptions, plan_epoch
from stoker._sampling.index_sampler import IndexSampler
from stoker._sampling.streams import Carried
from stoker._sources.fingerprint import Fingerprint
from stoker._transforms.plan.mixing import plan_mix


class LoaderState:
    """All that a loader has. The Loader is its public face, and iterators work on it."""

    def __init__(
        self, dataset: Any, options: LoaderOptions, mix: Any, sampler: IndexSampler
    ) -> None:
        self.dataset = dataset
        self.options = options
        self.sampler = sampler
        self.mix = mix
        self.mix_is_on = True
        self.engine = Engine(_loader_kind(sampler))
        self.metrics = Metrics()
        self.fingerprint: Fingerprint | None = None  # None until it is needed in this epoch.
        self.padding = 0  # That of the batch just delivered.
        self.iterators: weakref.WeakSet[LoaderIterator] = weakref.WeakSet()
        self._plan: ExecutionPlan | None = None

    def __getstate__(self) -> dict[str, Any]:
        return {
            name: value for name, value in vars(self).items() if name not in ("iterators", "_plan")
        }

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state, iterators=weakref.WeakSet(), _plan=None)

    @property
    def mix_switch(self) -> Any:
        """timm's mixer, which has a `mixup_enabled` of its own, or None."""
        mixers = (self.mix, self.options.output.collate_fn)
        return next((mixer for mixer in mixers if hasattr(mixer, "mixup_enabled")), None)

    @property
    def mixup_enabled(self) -> bool:
        if switch := self.mix_switch:
            return bool(switch.mixup_enabled)
        return self.mix is not None and self.mix_is_on

    def count_steps(self) -> int:
        if self.sampler.size_controller:
            raise TypeError("with an adaptive batch size, the number of steps is not known ahead")
        return len(self.sampler.order())

    def plan(self) -> ExecutionPlan:
        """Plans anew each time, since the dataset or its transform may have been changed."""
        mix = plan_mix(self.mix, self.mixup_enabled)
        plan = plan_epoch(self.dataset, self.options, mix, self.sampler)
        check_timeout(plan, self.engine.parallelism(plan))
        self._plan = plan
        return plan

    def latest_plan(self) -> ExecutionPlan:
        return self._plan or self.plan()

    def close(self) -> None:
        for iterator in list(self.iterators):
            iterator.close()
        self.engine.close()


def _loader_kind(sampler: IndexSampler) -> str:
    """Is the same on all ranks, and differs for a loader that one of them makes for itself."""
    options = sampler.ordering
    return f"{sampler.size} {bool(options.distributed)} {type(options.own_sampler).__name__}"


class _ClosedEpoch(NamedTuple):
    """What an iterator keeps of its epoch once it has been closed."""

    is_finished: bool
    carried: Carried


class LoaderIterator:
    """An iterator over one epoch. It takes its epoch and its plan at its first `next`.

    It owns its workers until its last batch, so leaving it early stops them. After an error, a
    further `next` goes on with the following batch, as DataLoader's iterator does.
    """

    def __init__(self, state: LoaderState) -> None:
        self._state = state
        self._progress = state.sampler.progress
        self._pipeline: Epoch | _ClosedEpoch | None = None
        self._checks: EpochChecks | None = None
        self._token = object()  # Stands for this iterator without keeping it alive.
        self._epoch = 0
        self._resumed = False
        self._begun = False
        self._closed = False
        self._last_delivery = 0.0

    def __iter__(self) -> "LoaderIterator":
        return self

    def __len__(self) -> int:
        return self._state.count_steps()

    def __next__(self) -> Any:
        asked = time.perf_counter()
        # Lightning fetches a batch ahead if there is no length, and only then calls set_epoch.
        if self._progress.has_displaced(self._token) and not self._has_length():
            self._begin()
        while True:
            with stopwatch.collected() as python_seconds:
                delivery = self._next_delivery(asked)
            if delivery is None:
                break
            self._state.metrics.count_result(delivery.result, python_seconds)
            self._take(delivery)
            if not delivery.result.is_skipped:
                return self._hand_over(delivery, asked)
        if self._resumed and not self._begun:
            self._begin()  # A resumed epoch with nothing left still has to end.
        assert self._pipeline is not None
        self._progress.end(self._token, self._epoch, self._pipeline.carried)
        raise StopIteration

    @property
    def is_last(self) -> bool:
        """Whether it is known that the batch just delivered was the epoch's last."""
        return self._pipeline is not None and self._pipeline.is_finished

    def close(self) -> None:
        """The user may keep the iterator, so it lets go of all that leads to batches or a cache."""
        self._closed = True
        if isinstance(pipeline := self._pipeline, Epoch):
            pipeline.stop()
            self._pipeline = _ClosedEpoch(pipeline.is_finished, pipeline.carried)
            self._checks = None

    def _next_delivery(self, now: float) -> Delivery | None:
        pipeline = self._pipeline or self._start(now)
        if pipeline.is_finished and (self._begun or self._closed):
            return None
        if self._closed or isinstance(pipeline, _ClosedEpoch):
            raise RuntimeError("the loader was closed in the middle of this epoch")
        try:
            with for_any_mode():
                delivery = pipeline.next()
        except StopIteration as error:
            raise RuntimeError("a transform or dataset raised StopIteration") from error
        is_empty = delivery is None and not self._begun
        if is_empty and self._progress.pass_over_loaded_epoch(pipeline.carried):
            self._pipeline = None
            return self._next_delivery(now)
        return delivery

    def _start(self, now: float) -> Epoch:
        state = self._state
        state.sampler.prepare_loop()
        state.fingerprint = None  # The user's dataset may have been edited.
        plan = state.plan()
        self._epoch, position, streams = self._progress.next_start()
        pipeline = state.engine.start_epoch(
            plan, self._progress.seed, self._epoch, position, streams
        )
        self._pipeline = pipeline
        self._checks = EpochChecks(state.sampler, plan, self._epoch, position)
        self._resumed = position > 0
        self._last_delivery = now
        state.metrics.start_epoch(plan, pipeline.parallelism)
        state.iterators.add(self)
        return pipeline

    def _take(self, delivery: Delivery) -> None:
        try:
            if self._checks:
                self._checks.check(delivery, self.is_last)
        except BaseException:
            self.close()
            raise
        if not self._begun:
            self._begin()
        self._progress.deliver(self._token, self._epoch, delivery.reached, delivery.streams)

    def _hand_over(self, delivery: Delivery, asked: float) -> Any:
        state, now = self._state, time.perf_counter()
        since_last, self._last_delivery = now - self._last_delivery, now
        state.metrics.count_delivery(delivery, now - asked, since_last)
        state.padding = delivery.result.padding
        if advice := state.metrics.take_advice_on_workers():
            state.sampler.warn_once(advice)
        return delivery.result.batch

    def _has_length(self) -> bool:
        try:
            return len(self) >= 0
        except TypeError:
            return False

    def _begin(self) -> None:
        self._begun = True
        self._progress.begin(self._token)

"""What a loader and its iterators share, and the iterator over one epoch."""

import time
import weakref
from dataclasses import replace
from typing import Any, NamedTuple

from torch.utils.data import Subset

from stoker._base import stopwatch
from stoker._base.callers import LightningFetcher, is_called_by_next
from stoker._engine.device.transfer import for_any_mode
from stoker._engine.engine import Engine
from stoker._engine.epoch import Epoch
from stoker._engine.plan import ExecutionPlan
from stoker._engine.results import Delivery
from stoker._loader.checks import EpochChecks, check_timeout
from stoker._loader.lightning import adapt_to_trainer
from stoker._loader.metrics import Metrics
from stoker._loader.planning import LoaderOptions, plan_epoch
from stoker._sampling.index_sampler import IndexSampler
from stoker._sampling.state import Position, Progress
from stoker._sampling.streams import Carried
from stoker._sources.blending import indexed
from stoker._sources.fingerprint import Digests, Fingerprint, take_digests, take_fingerprint
from stoker._sources.source import is_source
from stoker._sources.subsets import has_own_inside
from stoker._sources.unwrapping import unwrap_dataset
from stoker._transforms.plan.mixing import plan_mix


class LoaderState:
    """The dataset, options, sampler and engine that a Loader and its iterators share."""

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
        self.lightning = LightningFetcher()
        self.padding = 0  # That of the batch just delivered.
        self.iterators: weakref.WeakSet[LoaderIterator] = weakref.WeakSet()
        self._fingerprints: tuple[Fingerprint, Digests] | None = None
        self._plan: ExecutionPlan | None = None
        self._replaceable: list[str] = []
        self.plan()  # A mistake should show here, not at the first batch.
        # If such a dataset is given a transform later, it applies that in place of the loader's.
        self._replaceable = [
            name
            for name in ("transform", "target_transform")
            if (hasattr(dataset, name) or is_source(dataset) or type(dataset) is Subset)
            and not has_own_inside(dataset, name)
        ]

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
        replaced: Any = dict.fromkeys(filter(self.is_replaced, self._replaceable))
        output = self.options.output
        if output.batch_size is not None:  # It can be changed through `loader.batch_sampler`.
            output = replace(output, batch_size=self.sampler.options.batch_size)
        options = replace(self.options, output=output, **replaced)
        plan = plan_epoch(indexed(self.dataset), options, mix, self.sampler)
        check_timeout(plan, self.engine.parallelism(plan))
        self._plan = plan
        return plan

    def is_replaced(self, name: str) -> bool:
        """Whether the dataset has been given a transform that takes the place of the loader's."""
        return name in self._replaceable and has_own_inside(self.dataset, name)

    def latest_plan(self) -> ExecutionPlan:
        return self._plan or self.plan()

    def change(self, **changes: Any) -> None:
        """Changes options for the next epoch. If they do not fit, it raises and changes nothing."""
        before, self.options = self.options, replace(self.options, **changes)
        try:
            self.plan()
        except Exception:
            self.options = before
            raise

    def fingerprints(self) -> tuple[Fingerprint, Digests]:
        """Returns what a state says about the data. It is computed at most once in an epoch."""
        size = self.sampler.size
        if self._fingerprints is None or self._fingerprints[0].size != size:
            data = unwrap_dataset(indexed(self.dataset))
            rows = data.index_map, data.source_set
            self._fingerprints = take_fingerprint(size, *rows, in_full=False), take_digests(*rows)
        return self._fingerprints

    def forget_fingerprints(self) -> None:
        self._fingerprints = None

    def close(self) -> None:
        for iterator in list(self.iterators):
            iterator.close()
        self.engine.close()


def _loader_kind(sampler: IndexSampler) -> str:
    """Returns a name that is the same on all ranks, unless one makes a loader for itself."""
    options = sampler.options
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
        self._sampler_state = state.sampler.state
        self._pipeline: Epoch | _ClosedEpoch | None = None
        self._checks: EpochChecks | None = None
        self._number: int | None = None  # The sampler's state gives it one at its first batch.
        self._progress = Progress(Position(), Position())
        self._is_peek = False
        self._closed = False
        self._last_delivery = 0.0

    def __iter__(self) -> "LoaderIterator":
        return self

    def __len__(self) -> int:
        return self._state.count_steps()

    def __next__(self) -> Any:
        asked = time.perf_counter()
        if self._number is None:
            self._is_peek = is_called_by_next()
        elif self._is_peek:
            self._is_peek = False
            self._sampler_state.go_on(self._number, self._progress)
        while True:
            with stopwatch.Collected() as python_seconds:
                delivery = self._next_delivery(asked)
            if delivery is None:
                break
            self._state.metrics.count_result(delivery.result, python_seconds)
            self._take(delivery)
            if not delivery.result.is_skipped:
                return self._hand_over(delivery, asked)
        self._end()
        raise StopIteration

    @property
    def is_last(self) -> bool:
        """Whether it is known that the batch just delivered was the epoch's last."""
        return self._pipeline is not None and self._pipeline.is_finished

    def close(self) -> None:
        """Stops the epoch, and releases its batches and the cache even if the iterator is kept."""
        self._closed = True
        if isinstance(pipeline := self._pipeline, Epoch):
            pipeline.stop()
            self._pipeline = _ClosedEpoch(pipeline.is_finished, pipeline.carried)
            self._checks = None

    def _next_delivery(self, now: float) -> Delivery | None:
        pipeline = self._pipeline or self._start(now)
        if pipeline.is_finished and (self._number is not None or self._closed):
            return None
        if self._closed or isinstance(pipeline, _ClosedEpoch):
            raise RuntimeError("the loader was closed in the middle of this epoch")
        try:
            with for_any_mode():
                delivery = pipeline.next()
        except StopIteration as error:
            raise RuntimeError("a transform or dataset raised StopIteration") from error
        is_empty = delivery is None and self._number is None
        if is_empty and self._sampler_state.pass_over_loaded_epoch(pipeline.carried):
            self._pipeline = None
            return self._next_delivery(now)
        return delivery

    def _start(self, now: float) -> Epoch:
        state = self._state
        state.lightning.find()
        adapt_to_trainer(state.sampler)
        state.sampler.prepare_epoch()
        state.forget_fingerprints()  # The user's dataset may have been edited.
        plan = state.plan()
        epoch, position, streams, _ = start = self._sampler_state.next_start(self._is_peek)
        self._progress = Progress(start, start)
        pipeline = state.engine.start_epoch(
            plan, self._sampler_state.seed, epoch, position, streams
        )
        self._pipeline = pipeline
        self._checks = EpochChecks(state.sampler, plan, epoch, position)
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
        before, latest = self._progress
        if self._number is None:
            self._number = self._sampler_state.begin(latest, self._is_peek)
            weakref.finalize(self, self._sampler_state.drop, self._number).atexit = False
        # A peek keeps its start, also if it has had to pass over batches that were skipped.
        after = Position(latest.epoch, delivery.reached, delivery.streams)
        self._progress = Progress(before if self._is_peek else latest, after)
        self._sampler_state.deliver(self._number, self._progress)

    def _end(self) -> None:
        assert self._pipeline is not None
        state, latest = self._sampler_state, self._progress.after
        if self._number is None and latest.samples:  # A resumed epoch had nothing left.
            self._number = state.begin(latest, is_peek=False)
        elif self._number is not None and self._is_peek:  # All of its samples were skipped.
            state.go_on(self._number, self._progress)
        self._is_peek = False
        if self._number is not None:
            state.end(self._number, self._pipeline.carried)

    def _hand_over(self, delivery: Delivery, asked: float) -> Any:
        state, now = self._state, time.perf_counter()
        since_last, self._last_delivery = now - self._last_delivery, now
        state.metrics.count_delivery(delivery, now - asked, since_last)
        state.padding = delivery.result.padding
        if advice := state.metrics.take_advice_on_workers():
            state.sampler.warn_once(advice)
        return delivery.result.batch

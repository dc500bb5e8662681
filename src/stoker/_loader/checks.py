"""Checks each step of an epoch: that the ranks agree, and that not too many samples fail."""

from collections import deque

from stoker._engine.error_policy import too_many_failures
from stoker._engine.executors.parallelism import Parallelism
from stoker._engine.plan import ExecutionPlan
from stoker._engine.results import BatchResult, Delivery
from stoker._sampling.buckets import BucketOrder
from stoker._sampling.index_sampler import IndexSampler
from stoker._sampling.order import Schedule

# The ranks compare their places after the first step, which one of them may peek at alone. They do
# so again later if one was late.
_COMPARED_STEPS = (1, 64)

# "Most samples fail" is judged over this many, so that one bad folder does not end a long run.
_WINDOW = 1024
_MIN_SHARE = 8  # A rank that has fewer samples in an epoch may just have been unlucky.


def check_timeout(plan: ExecutionPlan, parallelism: Parallelism) -> None:
    """Refuses a timeout that could not be kept, since nothing can interrupt the caller's thread."""
    on_caller = plan.workers.count == 0 or plan.calls_users_code
    if plan.workers.timeout and parallelism.is_in_this_process and on_caller:
        raise ValueError(
            "timeout needs workers, and these batches would be made on the caller's thread; "
            "pass num_workers=1 or more, or leave timeout out"
        )


class EpochChecks:
    """All the checks of one epoch."""

    def __init__(
        self, index_sampler: IndexSampler, plan: ExecutionPlan, epoch: int, position: int
    ) -> None:
        self._index_sampler = index_sampler
        self._ranks = _RankChecks(index_sampler, plan, epoch, position)
        self._failures = _FailureChecks(index_sampler, plan, position)
        if isinstance(plan.order, BucketOrder):
            _warn_of_dropped_samples(index_sampler, plan.order)

    def check(self, delivery: Delivery, is_last: bool) -> None:
        if delivery.result.was_random:
            warn_of_frozen_draws(self._index_sampler)
        self._ranks.check(delivery, is_last)
        self._failures.check(delivery.result, is_last)


class _RankChecks:
    def __init__(
        self, index_sampler: IndexSampler, plan: ExecutionPlan, epoch: int, position: int
    ) -> None:
        self._index_sampler = index_sampler
        self._pads_by_itself = isinstance(plan.order, Schedule | BucketOrder)
        self._start = (epoch, position)
        self._epoch_was_set = index_sampler.state.epoch_was_set
        self._steps = 0
        self._place: str | None = None  # None once the ranks have compared it.

    def check(self, delivery: Delivery, is_last: bool) -> None:
        if self._steps == 0:
            self._place = self._index_sampler.place_to_compare(*self._start, delivery.checksum)
        if self._place and (self._steps in _COMPARED_STEPS or (self._steps == 0 and is_last)):
            self._compare(self._place)
        if self._pads_by_itself and delivery.result.padding and not delivery.result.changes:
            self._index_sampler.warn_once(
                "a step has fewer samples than there are ranks, so this rank repeats one; "
                "loader.padding counts the repeats in each batch"
            )
        self._steps += 1

    def _compare(self, place: str) -> None:
        rank_check = self._index_sampler.rank_check
        assert rank_check is not None
        if rank_check.compare(place, self, self._epoch_was_set):
            self._place = None


class _FailureChecks:
    def __init__(self, index_sampler: IndexSampler, plan: ExecutionPlan, position: int) -> None:
        self._index_sampler = index_sampler
        self._spec = plan.spec
        self._from_start = position == 0
        self._recent: deque[tuple[int, int]] = deque()  # the failed and all samples of each step
        self._failed = self._samples = 0
        self._failures: dict[str, str] = {}  # of the latest step that had any

    def check(self, result: BatchResult, is_last: bool) -> None:
        if self._spec.on_error == "raise":
            return
        if result.failures:
            self._failures = result.failures
            label, cause = next(iter(result.failures.items()))
            done = "skipped" if self._spec.on_error == "skip" else "replaced"
            message = f"{label} is {done}: {cause}; loader.stats() lists any further ones"
            self._index_sampler.warn_once(message, kind="failure")
        self._count(result)
        enough = _WINDOW
        if is_last and self._from_start:
            enough = _MIN_SHARE if self._spec.must_deliver else 1
        if self._samples >= enough and 2 * self._failed > self._samples:
            raise too_many_failures(
                f"{self._failed} of the last {self._samples} have", self._failures
            )

    def _count(self, result: BatchResult) -> None:
        tried = result.samples + sum(index is None for index in result.changes.values())
        self._recent.append((len(result.changes), tried))
        self._failed, self._samples = self._failed + len(result.changes), self._samples + tried
        while self._samples - self._recent[0][1] >= _WINDOW:
            failed, samples = self._recent.popleft()
            self._failed, self._samples = self._failed - failed, self._samples - samples


def _warn_of_dropped_samples(index_sampler: IndexSampler, order: BucketOrder) -> None:
    size, whole = order.schedule.picks.size, order.sharding.whole
    if order.sharding.drop_last and whole <= size and 2 * (kept := len(order) * whole) < size:
        index_sampler.warn_once(
            f"drop_last leaves out {size - kept:,} of each epoch's {size:,} samples, since the "
            f"aspect buckets have too few for steps of {whole:,}; use fewer sizes, a smaller batch "
            "or drop_last=False"
        )


def warn_of_frozen_draws(index_sampler: IndexSampler) -> None:
    index_sampler.warn_once(
        "the transform is random, and the cache level 'transformed' has frozen it: each sample "
        "will look the same in every epoch; with 'decoded' the augmentation stays fresh"
    )

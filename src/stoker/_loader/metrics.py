"""The running counts behind `stats()`. They cost a few additions for each batch."""

from collections import Counter, deque

import psutil

from stoker._base import host
from stoker._engine.cache.samples import Usage
from stoker._engine.device.memory import allocated_bytes
from stoker._engine.executors.parallelism import Parallelism
from stoker._engine.plan import ExecutionPlan
from stoker._engine.results import BatchMetrics, BatchResult, Delivery
from stoker._loader.diagnosis import Setting, Times, advice_on_workers, diagnose
from stoker._loader.stats import Stats
from stoker._transforms.lazy import LazyCounts

_MAX_LISTED = 100_000
_RECENT = 32


class Metrics:
    """Totals over all the batches that a loader has delivered."""

    def __init__(self) -> None:
        self._batches = self._samples = self._ready = self._failed_samples = 0
        self._loop_seconds = self._wait_seconds = self._start_seconds = 0.0
        self._consumer_seconds: dict[str, float] = {}
        self._setting = Setting()  # That of the latest epoch.
        self._is_starting = False
        self._has_advised = False
        self._totals = BatchMetrics()
        self._lazy = LazyCounts()
        self._pillow_reasons: Counter[str] = Counter()
        self._pillow_files: dict[str, str] = {}
        self._failures: dict[str, str] = {}
        self._sizes: deque[int] = deque(maxlen=_RECENT)

    def start_epoch(self, plan: ExecutionPlan, parallelism: Parallelism) -> None:
        self._setting, self._is_starting = Setting.of(plan, parallelism), True

    def count_result(self, result: BatchResult, consumer_seconds: dict[str, float]) -> None:
        totals, own = self._totals, result.metrics
        totals.index_hits += own.index_hits
        totals.index_misses += own.index_misses
        totals.cache_hits += own.cache_hits
        totals.cache_misses += own.cache_misses
        totals.index_problem = own.index_problem
        totals.core_seconds_in_python += own.core_seconds_in_python
        if own.lazy:
            self._lazy += own.lazy
        _add(totals.stage_seconds, own.stage_seconds)
        _add(totals.python_seconds, own.python_seconds)
        _add(self._consumer_seconds, consumer_seconds)
        for name, reason in own.fallbacks:
            self._pillow_reasons[reason] += 1
            if len(self._pillow_files) < _MAX_LISTED:
                self._pillow_files[name] = reason
        self._failed_samples += len(result.changes)
        if len(self._failures) < _MAX_LISTED:
            self._failures |= result.failures

    def count_delivery(self, delivery: Delivery, waited: float, since_last: float) -> None:
        self._batches += 1
        self._samples += delivery.result.samples
        self._sizes.append(delivery.result.samples)
        self._ready += min(delivery.ready, self._setting.depth)
        self._wait_seconds += waited
        self._loop_seconds += since_last
        if self._is_starting:
            self._start_seconds, self._is_starting = self._start_seconds + since_last, False

    def take_advice_on_workers(self) -> str | None:
        """Returns it once, when the user's code has held the loop up for want of `num_workers`."""
        if self._has_advised or not self._setting.lacks_num_workers or self._batches < 2:
            return None
        advice = advice_on_workers(self._times(), self._setting)
        self._has_advised = advice is not None
        return advice

    def stats(
        self, plan: ExecutionPlan, parallelism: Parallelism, cache: Usage, index_bytes: int
    ) -> Stats:
        totals, python_seconds = self._totals, dict(self._totals.python_seconds)
        _add(python_seconds, self._consumer_seconds)
        diagnosis = diagnose(self._times(), self._setting)
        return Stats(
            batches=self._batches,
            samples=self._samples,
            loop_seconds=self._loop_seconds,
            wait_seconds=self._wait_seconds,
            workers=parallelism.cores,
            queue_depth=self._ready / max(self._batches, 1),
            queue_capacity=parallelism.depth,
            index_hits=totals.index_hits,
            index_misses=totals.index_misses,
            index_bytes=index_bytes,
            index_problem=totals.index_problem,
            cache_hits=totals.cache_hits,
            cache_misses=totals.cache_misses,
            cache_samples=cache.samples,
            cache_bytes=cache.bytes,
            cache_max_bytes=cache.max_bytes,
            cache_problem=cache.problem,
            pillow_reasons=dict(self._pillow_reasons),
            pillow_files=dict(self._pillow_files),
            lazy_opened=self._lazy.opened,
            lazy_stayed=self._lazy.stayed_lazy,
            lazy_declined=self._lazy.by_pillow,
            lazy_forced=[
                {"call": call, "file": file, "line": line, "advice": advice, "images": count}
                for (call, file, line, advice), count in self._lazy.forced.most_common()
            ],
            opencv_calls=self._lazy.opencv_calls.total(),
            opencv_decoded=self._lazy.opencv_calls[True],
            lazy_problem=self._lazy.turned_off,
            stage_seconds=dict(totals.stage_seconds),
            python_seconds=python_seconds,
            failed_samples=self._failed_samples,
            failures=dict(self._failures),
            batch_sizes=list(self._sizes),
            memory_readings=list(plan.size_controller.readings) if plan.size_controller else [],
            memory_share=host.used_memory_share(),
            process_bytes=psutil.Process().memory_info().rss,
            device_bytes=allocated_bytes(plan.transfer.device if plan.transfer else None),
            bottleneck=diagnosis.bottleneck,
            verdict=str(diagnosis),
        )

    def _times(self) -> Times:
        return Times(
            *(self._loop_seconds, self._wait_seconds, self._start_seconds),
            *(self._totals.stage_seconds, self._totals.python_seconds, self._consumer_seconds),
            *(self._totals.core_seconds_in_python, self._lazy),
        )


def _add(totals: dict[str, float], seconds: dict[str, float]) -> None:
    for name, own in seconds.items():
        totals[name] = totals.get(name, 0.0) + own

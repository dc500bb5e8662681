"""The running counts behind `stats()`. They cost a few additions for each batch."""

from collections import Counter, deque

import psutil
import torch

from stoker._base import host
from stoker._engine.cache.samples import Usage
from stoker._engine.device.memory import allocated_bytes
from stoker._engine.made import Costs, Delivery, Made
from stoker._engine.work import Place, Work
from stoker._loader.stats import Stats
from stoker._loader.verdict import Setting, Times, judge
from stoker._sampling.streams import StreamOrder
from stoker._storage.cache.index import IndexLocation

_MAX_LISTED = 100_000
_RECENT = 32


class Tally:
    def __init__(self) -> None:
        self._batches = self._samples = self._ready = self._capacity = self._failed_samples = 0
        self._loop_seconds = self._wait_seconds = self._start_seconds = 0.0
        self._consumer_seconds: dict[str, float] = {}
        self._setting = Setting()
        self._is_starting = False
        self._costs = Costs()
        self._pillow_reasons: Counter[str] = Counter()
        self._pillow_files: dict[str, str] = {}
        self._failures: dict[str, str] = {}
        self._sizes: deque[int] = deque(maxlen=_RECENT)
        self._index: IndexLocation | None = None
        self._device: torch.device | None = None

    @property
    def index_problem(self) -> str:
        return self._costs.index_problem

    def note_work(self, work: Work) -> None:
        transfer = work.handover.transfer
        self._index, self._device = work.recipe.index, transfer.device if transfer else None
        self._capacity, self._setting, self._is_starting = work.depth, _setting_of(work), True

    def count_made(self, made: Made, python_seconds: dict[str, float]) -> None:
        """`python_seconds` are those on the consumer's thread."""
        total, costs = self._costs, made.costs
        total.index_hits += costs.index_hits
        total.index_misses += costs.index_misses
        total.cache_hits += costs.cache_hits
        total.cache_misses += costs.cache_misses
        total.index_problem = costs.index_problem
        _add(total.stage_seconds, costs.stage_seconds)
        _add(total.python_seconds, costs.python_seconds)
        _add(self._consumer_seconds, python_seconds)
        for name, reason in costs.declined:
            self._pillow_reasons[reason] += 1
            if len(self._pillow_files) < _MAX_LISTED:
                self._pillow_files[name] = reason
        self._failed_samples += len(made.changes)
        if len(self._failures) < _MAX_LISTED:
            self._failures |= made.failures

    def count_delivery(self, delivery: Delivery, waited: float, since_last: float) -> None:
        self._batches += 1
        self._samples += delivery.made.samples
        self._sizes.append(delivery.made.samples)
        self._ready += min(delivery.ready, self._capacity)
        self._wait_seconds += waited
        self._loop_seconds += since_last
        if self._is_starting:
            self._start_seconds, self._is_starting = self._start_seconds + since_last, False

    def snapshot(self, workers: int, cache: Usage, memory_readings: list[float]) -> Stats:
        costs, python_seconds = self._costs, dict(self._costs.python_seconds)
        _add(python_seconds, self._consumer_seconds)
        waits = (self._loop_seconds, self._wait_seconds, self._start_seconds)
        times = Times(*waits, costs.stage_seconds, costs.python_seconds, self._consumer_seconds)
        verdict = judge(times, self._setting._replace(cores=host.default_workers()))
        return Stats(
            batches=self._batches,
            samples=self._samples,
            loop_seconds=self._loop_seconds,
            wait_seconds=self._wait_seconds,
            workers=workers,
            queue_depth=self._ready / max(self._batches, 1),
            queue_capacity=self._capacity,
            index_hits=costs.index_hits,
            index_misses=costs.index_misses,
            index_bytes=self._index.stored_bytes() if self._index else 0,
            index_problem=costs.index_problem,
            cache_hits=costs.cache_hits,
            cache_misses=costs.cache_misses,
            cache_samples=cache.samples,
            cache_bytes=cache.bytes,
            cache_max_bytes=cache.max_bytes,
            cache_problem=cache.problem,
            pillow_reasons=dict(self._pillow_reasons),
            pillow_files=dict(self._pillow_files),
            stage_seconds=dict(costs.stage_seconds),
            python_seconds=python_seconds,
            failed_samples=self._failed_samples,
            failures=dict(self._failures),
            batch_sizes=list(self._sizes),
            memory_readings=memory_readings,
            memory_share=host.used_memory_share(),
            process_bytes=psutil.Process().memory_info().rss,
            device_bytes=allocated_bytes(self._device),
            bottleneck=verdict.bottleneck,
            verdict=str(verdict),
        )


def _setting_of(work: Work) -> Setting:
    return Setting(
        workers=work.crew.count,
        restarts_processes=work.place is Place.PROCESSES and not work.crew.persistent,
        has_actors=work.place is Place.ACTORS,
        is_remote=bool(work.source_set and work.source_set.is_remote),
        is_stream=isinstance(work.order, StreamOrder),
        cache=work.cache.level if work.cache else "",
        cache_is_on_disk=bool(work.cache and work.cache.directory),
    )


def _add(totals: dict[str, float], seconds: dict[str, float]) -> None:
    for name, own in seconds.items():
        totals[name] = totals.get(name, 0.0) + own

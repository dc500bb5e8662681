"""What a loader has done so far."""

from collections import Counter, defaultdict
from dataclasses import asdict, dataclass
from itertools import islice
from typing import Any

from stoker.engine.made import Made

_MAX_LISTED = 100_000
_MAX_PRINTED = 20


@dataclass(frozen=True)
class Stats:
    """Totals over the batches delivered since the loader was made."""

    batches: int
    samples: int
    loop_seconds: float  # from each loop's first request to its latest batch
    wait_seconds: float  # the part of that which the consumer spent inside the loader
    workers: int
    index_hits: int
    index_misses: int  # JPEGs whose whole scan had to be walked first
    index_problem: str  # why new indexes are not being kept; empty if they are
    pillow_reasons: dict[str, int]  # samples that the fast decoder declined, by reason
    stage_seconds: dict[str, float]  # summed over the workers
    failed_samples: int  # skipped or replaced
    failures: dict[str, str]  # the cause for each of those, by its name and index

    @property
    def samples_per_second(self) -> float:
        return self.samples / self.loop_seconds if self.loop_seconds else 0.0

    @property
    def wait_share(self) -> float:
        return self.wait_seconds / self.loop_seconds if self.loop_seconds else 0.0

    def as_dict(self) -> dict[str, Any]:
        return asdict(self) | {
            "samples_per_second": self.samples_per_second,
            "wait_share": self.wait_share,
        }

    def __str__(self) -> str:
        lines = [
            f"{self.samples:,} samples in {self.batches:,} batches, "
            f"{self.samples_per_second:,.0f} a second, with {self.workers} worker(s)",
            f"the consumer waited {self.wait_share:.0%} of the time",
            f"seek index: {self.index_hits:,} hits, {self.index_misses:,} misses",
        ]
        if self.index_problem:
            lines.append(f"new indexes are not kept: {self.index_problem}")
        lines += [f"decoded by Pillow: {n:,} ({why})" for why, n in self.pillow_reasons.items()]
        if self.samples and self.stage_seconds:
            times = (f"{k} {v / self.samples * 1e6:.0f}" for k, v in self.stage_seconds.items())
            lines.append(f"microseconds a sample: {', '.join(times)}")
        if self.failures:
            lines.append(f"{self.failed_samples:,} samples were skipped or replaced:")
            lines += [f"  {k}: {v}" for k, v in islice(self.failures.items(), _MAX_PRINTED)]
            lines += ["  and more, in `failures`"] * (len(self.failures) > _MAX_PRINTED)
        return "\n".join(lines)


class Tally:
    """The running counts behind Stats."""

    def __init__(self) -> None:
        self._batches = self._samples = self._index_hits = self._index_misses = 0
        self._loop_seconds = self._wait_seconds = 0.0
        self._index_problem = ""
        self._pillow_reasons: Counter[str] = Counter()
        self._stage_seconds: defaultdict[str, float] = defaultdict(float)
        self._failed_samples = 0
        self._failures: dict[str, str] = {}

    def count_made(self, made: Made) -> None:
        self._failed_samples += len(made.changes)
        if len(self._failures) < _MAX_LISTED:
            self._failures |= made.failures
        if costs := made.costs:
            self._index_hits += costs.index_hits
            self._index_misses += costs.index_misses
            self._index_problem = costs.index_problem
            self._pillow_reasons.update(costs.pillow_reasons)
            for stage, seconds in costs.stage_seconds.items():
                self._stage_seconds[stage] += seconds

    def count_delivery(self, samples: int, waited: float, since_last: float) -> None:
        self._batches += 1
        self._samples += samples
        self._wait_seconds += waited
        self._loop_seconds += since_last

    def snapshot(self, workers: int) -> Stats:
        return Stats(
            batches=self._batches,
            samples=self._samples,
            loop_seconds=self._loop_seconds,
            wait_seconds=self._wait_seconds,
            workers=workers,
            index_hits=self._index_hits,
            index_misses=self._index_misses,
            index_problem=self._index_problem,
            pillow_reasons=dict(self._pillow_reasons),
            stage_seconds=dict(self._stage_seconds),
            failed_samples=self._failed_samples,
            failures=dict(self._failures),
        )

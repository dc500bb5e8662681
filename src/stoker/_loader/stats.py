"""What a loader has done so far."""

from collections.abc import Iterator
from dataclasses import asdict, dataclass
from itertools import chain, groupby, islice
from typing import Any

from stoker._base.errors import printable
from stoker._base.limits import size_text
from stoker._loader.display import Sections, as_html

_MAX_PRINTED = 20
_MAX_CALLS = 5
_DERIVED = ("samples_per_second", "wait_share", "index_hit_rate", "cache_hit_rate", "lazy_share")


@dataclass(frozen=True, repr=False)
class Stats:
    """Totals over the batches delivered since the loader was made, and its memory right now."""

    batches: int
    samples: int
    loop_seconds: float  # from each epoch's first request to its latest batch
    wait_seconds: float  # the part of that which the consumer spent inside the loader
    workers: int
    queue_depth: float  # batches that were ready when one was asked for, on average
    queue_capacity: int
    index_hits: int
    index_misses: int  # JPEGs whose whole scan had to be walked first
    index_bytes: int  # on disk, for this dataset
    index_problem: str  # why new indexes are not being kept; empty if they are
    cache_hits: int
    cache_misses: int
    cache_samples: int
    cache_bytes: int
    cache_max_bytes: int
    cache_problem: str  # why it has stopped growing before it was full
    pillow_reasons: dict[str, int]  # samples that the fast decoder declined, by reason
    pillow_files: dict[str, str]  # the reason for each of those, by name
    lazy_opened: int  # image files whose pixels the user's code has asked for
    lazy_stayed: int  # those for which the core did all the pixel work
    lazy_declined: int  # those that Pillow decoded, such as PNG files
    # For each call that needed pixels early: "call", "file", "line", "advice" and "images".
    lazy_forced: list[dict[str, Any]]
    lazy_problem: str  # why lazy images have been turned off; empty if they have not
    opencv_calls: int  # of cv2.imread and cv2.imdecode, in the user's code
    opencv_decoded: int  # those that the core served
    stage_seconds: dict[str, float]  # in the core, summed over the workers
    python_seconds: dict[
        str, float
    ]  # in each Python step, hook or dataset, with the core's work for it
    failed_samples: int  # skipped or replaced
    failures: dict[str, str]  # the cause for each of those, by its name and index
    batch_sizes: list[int]  # the latest, oldest first
    memory_readings: list[float]  # the latest of an adaptive batch size
    memory_share: float  # used, of the host's or the container's
    process_bytes: int  # resident, without worker processes
    device_bytes: int  # that torch has allocated on the loader's device
    bottleneck: str  # "model", "start", "disk", "decoding", "transform" or "python"; or empty
    verdict: str  # the same in words, with the change that is most likely to help

    @property
    def samples_per_second(self) -> float:
        return _share(self.samples, self.loop_seconds)

    @property
    def wait_share(self) -> float:
        return _share(self.wait_seconds, self.loop_seconds)

    @property
    def index_hit_rate(self) -> float:
        return _share(self.index_hits, self.index_hits + self.index_misses)

    @property
    def cache_hit_rate(self) -> float:
        return _share(self.cache_hits, self.cache_hits + self.cache_misses)

    @property
    def lazy_share(self) -> float:
        return _share(self.lazy_stayed, self.lazy_opened)

    def as_dict(self) -> dict[str, Any]:
        return asdict(self) | {name: getattr(self, name) for name in _DERIVED}

    def __repr__(self) -> str:
        return "\n".join(chain(*self._sections().values()))

    def _repr_html_(self) -> str:
        return as_html(self._sections())

    def _sections(self) -> Sections:
        return {
            "speed": self._pace(),
            "storage": self._stores(),
            "your code": lazy_lines(self),
            "time": self._times(),
            "files": self._files(),
            "verdict": [self.verdict],
        }

    def _pace(self) -> Iterator[str]:
        yield (
            f"{self.samples:,} samples in {self.batches:,} batches, "
            f"{self.samples_per_second:,.0f} a second, with {self.workers} worker(s)"
        )
        ready = f"; {self.queue_depth:.1f} of {self.queue_capacity} batches were ready"
        yield f"the consumer waited {self.wait_share:.0%} of the time" + ready * bool(
            self.queue_capacity
        )
        if len(set(self.batch_sizes)) > 1:
            runs = ((size, len([*run])) for size, run in groupby(self.batch_sizes))
            shown = (f"{size} ({count} times)" if count > 1 else str(size) for size, count in runs)
            yield f"latest batch sizes: {', '.join(shown)}"

    def _stores(self) -> Iterator[str]:
        if self.index_hits or self.index_misses:
            counts = _hits(self.index_hits, self.index_misses)
            yield f"seek index: {counts}; {size_text(self.index_bytes)}"
        if self.index_problem:
            yield f"new indexes are not kept: {printable(self.index_problem)}"
        if self.cache_hits or self.cache_misses:
            held = f"{size_text(self.cache_bytes)} of {size_text(self.cache_max_bytes)}"
            counts = _hits(self.cache_hits, self.cache_misses)
            yield f"cache: {counts}; {self.cache_samples:,} samples in {held}"
        if self.cache_problem:
            yield f"the cache has stopped growing: {printable(self.cache_problem)}"
        on_device = f", {size_text(self.device_bytes)} on the device" * bool(self.device_bytes)
        own = f"{size_text(self.process_bytes)} in this process{on_device}"
        yield f"memory: {own}; the host's is {self.memory_share:.0%} full"

    def _times(self) -> Iterator[str]:
        for place, seconds in (("the core", self.stage_seconds), ("Python", self.python_seconds)):
            each = {name: _share(total, self.samples) * 1e6 for name, total in seconds.items()}
            each.pop("python" if "pillow" in each else "", None)
            if shown := [f"{printable(name)} {t:.0f}" for name, t in each.items() if t >= 0.5]:
                yield f"microseconds a sample in {place}: {', '.join(shown)}"

    def _files(self) -> Iterator[str]:
        examples = {why: name for name, why in reversed(self.pillow_files.items()) if name}
        for why, count in self.pillow_reasons.items():
            example = f", such as {printable(examples[why])}" if why in examples else ""
            yield f"decoded by Pillow: {count:,} ({why}){example}"
        if self.failures:
            yield f"{self.failed_samples:,} samples were skipped or replaced:"
            yield from (f"  {k}: {v}" for k, v in islice(self.failures.items(), _MAX_PRINTED))
            yield from ["  and more, in `failures`"] * (len(self.failures) > _MAX_PRINTED)


def lazy_lines(stats: Stats) -> Iterator[str]:
    """Says what has become of the lazy images so far."""
    if stats.lazy_problem:
        yield f"lazy images are off, because {printable(stats.lazy_problem)}"
    if stats.opencv_calls:
        calls = f"{stats.opencv_decoded:,} of {stats.opencv_calls:,} calls"
        rest = "; it takes only sound JPEG files, read at full size and not turned grey"
        yield f"stoker decoded {calls} of cv2.imread and cv2.imdecode" + rest * (
            stats.opencv_decoded < stats.opencv_calls
        )
    if not stats.lazy_opened:
        return
    declined = f"; Pillow decoded {stats.lazy_declined:,}" * bool(stats.lazy_declined)
    yield f"{stats.lazy_share:.0%} of {stats.lazy_opened:,} images stayed lazy{declined}"
    for own in stats.lazy_forced[:_MAX_CALLS]:
        place = f"{own['call']} at {printable(own['file'])}:{own['line']}"
        yield f"{place} needed the pixels of {own['images']:,} early; {own['advice']}"


def _hits(hits: int, misses: int) -> str:
    return f"{hits:,} hits, {misses:,} misses ({_share(hits, hits + misses):.0%} hit)"


def _share(part: float, whole: float) -> float:
    return part / whole if whole else 0.0

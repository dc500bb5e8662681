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
    """What `Loader.stats()` returns: totals since the loader was made, and its memory right now.

    Print it for a summary that ends in a verdict. `as_dict()` returns all the attributes in a form
    that JSON takes. Waiting is measured on the host, so queued CUDA kernels can hide a wait.

    Attributes:
        batches (int): The batches that have been delivered.
        samples (int): The samples in those.
        samples_per_second (float): The samples for each of `loop_seconds`.
        loop_seconds (float): The time from each epoch's first request to its latest batch.
        wait_seconds (float): The part of that time which your loop spent inside the loader.
        wait_share (float): The same as a share, from 0 to 1.
        bottleneck (str): What sets the pace: `"model"`, `"start"` (of worker processes), `"disk"`,
            `"decoding"`, `"transform"` (the native steps) or `"python"`. It is the model if the
            loop waits less than a tenth of its time, and empty if there are too few batches.
        verdict (str): The same in words, with the change that is most likely to help.
        workers (int): The threads or processes, or the threads of all Ray actors. It is 0 if the
            caller's thread does the work.
        queue_depth (float): The batches that were ready when one was asked for, on average.
        queue_capacity (int): How many could be.
        stage_seconds (dict): The time in each stage of the core, such as `"read"` or `"resize"`,
            summed over the workers. `"source"` and `"pillow"` are the two parts of `"python"`.
        python_seconds (dict): The time in each Python step, hook or dataset, by name, including the
            core's work for its lazy images. Steps that share a name also get their place, as in
            `"Lambda (train.py:12)"`. Native steps after a Python step are `"native steps"`.
        lazy_opened (int): The image files whose pixels your code asked for. Images that the core
            had decoded before your code got them, as after a native crop, are not counted.
        lazy_stayed (int): Those for which the core did all the pixel work.
        lazy_share (float): The same as a share.
        lazy_declined (int): Those that Pillow decoded, such as WebP files.
        lazy_forced (list): A dict of `call`, `file`, `line`, `advice` and `images` for each call
            that needed pixels early, with the most frequent first.
        lazy_problem (str): Why lazy images have turned themselves off, if they have.
        opencv_calls (int): Your code's calls of `cv2.imread` and `cv2.imdecode`.
        opencv_decoded (int): Those that the core decoded.
        index_hits (int): The JPEGs that were decoded with a stored seek index.
        index_misses (int): Those that had none, so that the whole file had to be scanned.
        index_hit_rate (float): The share of hits.
        index_bytes (int): The size of this dataset's seek indexes on disk.
        index_problem (str): Why new indexes are not being kept, if they are not.
        cache_hits (int): How often the loader's cache had the sample.
        cache_misses (int): How often it did not.
        cache_hit_rate (float): The share of hits.
        cache_samples (int): The samples that it holds now.
        cache_bytes (int): Their size.
        cache_max_bytes (int): Its limit.
        cache_problem (str): Why it stopped growing before it was full, if it did.
        pillow_reasons (dict): The number of samples that the core left to Pillow, by reason.
        pillow_files (dict): The reason for each of those, by name, for up to 100,000.
        failed_samples (int): The samples that were skipped or replaced.
        failures (dict): The cause for each of those, by name and index, for up to 100,000.
        batch_sizes (list): The sizes of the latest 32 batches, oldest first.
        memory_readings (list): The latest readings of an `AdaptiveBatchSize`.
        memory_share (float): The used share of the host's memory, or of the container's.
        process_bytes (int): The resident memory of this process, without its worker processes.
        device_bytes (int): The memory that torch has allocated on the loader's device.
    """

    batches: int
    samples: int
    loop_seconds: float
    wait_seconds: float
    workers: int
    queue_depth: float
    queue_capacity: int
    index_hits: int
    index_misses: int
    index_bytes: int
    index_problem: str
    cache_hits: int
    cache_misses: int
    cache_samples: int
    cache_bytes: int
    cache_max_bytes: int
    cache_problem: str
    pillow_reasons: dict[str, int]
    pillow_files: dict[str, str]
    lazy_opened: int
    lazy_stayed: int
    lazy_declined: int
    lazy_forced: list[dict[str, Any]]
    lazy_problem: str
    opencv_calls: int
    opencv_decoded: int
    stage_seconds: dict[str, float]
    python_seconds: dict[str, float]
    failed_samples: int
    failures: dict[str, str]
    batch_sizes: list[int]
    memory_readings: list[float]
    memory_share: float
    process_bytes: int
    device_bytes: int
    bottleneck: str
    verdict: str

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
        waited = f"the loop waited {self.wait_share:.0%} of the time, counting each epoch's start"
        yield waited + ready * bool(self.queue_capacity)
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

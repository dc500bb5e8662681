"""Says from measured times what holds a run up, and what is most likely to help."""

from collections.abc import Iterator, Mapping
from itertools import dropwhile
from typing import Literal, NamedTuple

from stoker._base import host
from stoker._base.errors import printable
from stoker._base.stopwatch import IN_THE_DATASET, NATIVE_STEPS
from stoker._engine.executors.parallelism import ExecutorKind, Parallelism
from stoker._engine.plan import ExecutionPlan, Fetch
from stoker._transforms.lazy import LazyCounts

Bottleneck = Literal["", "model", "start", "disk", "decoding", "transform", "python"]

# Under this share of the time, a loader with no cost at all would hardly be noticed.
_NOTICEABLE = 0.1
_DECODING = (
    "look up",
    "index",
    "tables",
    "huffman",
    "idct",
    "inflate",
    "unfilter",
    "colour",
    "pillow",
)
_AFTER_DECODING = ("resize", "augment", "output", "masks", "mix")
_NO_STEPS = ("collate_fn", "sample_hook", "batch_hook", "mix")
_SHARDING = " The stream has to shard itself by get_worker_info(), or each worker gives all of it."
# The user's code has to have cost this much, and this share of the loop, before a warning is given.
_SECONDS_BEFORE_ADVICE, _SHARE_BEFORE_ADVICE = 1.0, 0.25
_HANDLING = "the handling of batches"
_UNDER_WAY = "after an epoch's first batch"


class Setting(NamedTuple):
    """How a loader runs, as far as that decides the advice."""

    workers: int = 0  # That run the core.
    python_workers: int = 0  # That run the user's code. It is 0 if the caller's thread does.
    cores: int = 1  # That this rank may use.
    depth: int = 0
    lacks_num_workers: bool = False  # The user's code runs on the caller's thread by default.
    restarts_processes: bool = False
    is_remote: bool = False
    has_actors: bool = False
    is_stream: bool = False
    cache: str = ""
    cache_is_on_disk: bool = False
    # The first Python step, if native steps come after it, and so cannot limit the decoding.
    blocking_step: str = ""
    has_lazy_images: bool = False

    @classmethod
    def of(cls, plan: ExecutionPlan, parallelism: Parallelism) -> "Setting":
        is_here, is_processes = parallelism.is_in_this_process, ExecutorKind.PROCESSES
        return cls(
            workers=parallelism.cores,
            python_workers=0 if is_here else parallelism.workers,
            cores=host.default_workers(),
            depth=parallelism.depth,
            lacks_num_workers=is_here and plan.calls_users_code and plan.workers.count is None,
            restarts_processes=parallelism.kind is is_processes and not plan.workers.persistent,
            is_remote=bool(plan.source_set and plan.source_set.is_remote),
            has_actors=parallelism.kind is ExecutorKind.RAY,
            is_stream=plan.fetch is Fetch.STREAM,
            cache=plan.cache.level if plan.cache else "",
            cache_is_on_disk=bool(plan.cache and plan.cache.directory),
            blocking_step=_blocking_step(plan),
            has_lazy_images=plan.spec.lazy_images,
        )


def _blocking_step(plan: ExecutionPlan) -> str:
    for own in plan.spec.plans if plan.fetch is Fetch.NATIVE else ():
        later = list(dropwhile(lambda placement: placement.native, own.placements))
        if any(placement.native for placement in later):
            return later[0].step
    return ""


class Times(NamedTuple):
    """What has been measured, in seconds."""

    loop: float
    wait: float
    starts: float  # The part of the wait that was for each epoch's first batch.
    stages: Mapping[str, float]  # In the core, summed over the workers.
    in_workers: Mapping[str, float]  # Python code that `num_workers` can share out, by name.
    in_consumer: Mapping[str, float]  # Python code that always runs on the consumer's thread.
    core_in_python: float = 0.0  # This much of `stages` is also in `in_workers`.
    lazy: LazyCounts | None = None


class Diagnosis(NamedTuple):
    bottleneck: Bottleneck
    finding: str
    advice: str

    def __str__(self) -> str:
        return f"verdict: {self.finding}. {self.advice}"


class _Cost(NamedTuple):
    """One kind of work, in terms of the consumer's time."""

    seconds: float
    bottleneck: Bottleneck
    what: str
    advice: str
    workers: int | None = None  # How many share it, or None if more would not help.


def diagnose(times: Times, setting: Setting) -> Diagnosis:
    steady = times.loop - times.starts
    if steady <= 0:
        return Diagnosis("", "too few batches to tell", "Ask again after some more.")
    share = (times.wait - times.starts) / steady
    if share >= _NOTICEABLE:
        _, bottleneck, what, advice, workers = _largest_cost(times, setting)
        if setting.has_actors:
            advice = "Give the executor more actors; if they are idle, look at the network."
        elif workers is not None and workers < setting.cores:
            advice = f"Raise num_workers to {setting.cores}, since cores are idle."
            advice += _SHARDING * setting.is_stream
        finding = f"{_UNDER_WAY}, the model waits {share:.0%} of the time, for {what}"
        return Diagnosis(bottleneck, finding, advice)
    if setting.restarts_processes and times.starts >= _NOTICEABLE * times.loop:
        finding = (
            f"the model waits {times.starts / times.loop:.0%} of the time, for workers to start"
        )
        return Diagnosis("start", finding, "Pass persistent_workers=True.")
    finding = f"{_UNDER_WAY}, the model sets the pace"
    return Diagnosis("model", finding, "A faster loader would not help.")


def advice_on_workers(times: Times, setting: Setting) -> str | None:
    """Returns a warning if the user's code, on the caller's thread, is holding the loop up."""
    seconds = sum(times.in_workers.values())
    enough = max(_SECONDS_BEFORE_ADVICE, _SHARE_BEFORE_ADVICE * times.loop)
    if seconds < enough or setting.cores < 2:
        return None
    return (
        f"the loop spends {min(seconds / times.loop, 1):.0%} of its time in your dataset or "
        "transforms, which run in this process unless num_workers is given, as with DataLoader; "
        f"pass num_workers={setting.cores} to run them in parallel, or num_workers=0 to keep them "
        f"here.{_SHARDING * setting.is_stream}"
    )


def _largest_cost(times: Times, setting: Setting) -> _Cost:
    stages, waited = times.stages, times.wait - times.starts

    def spent(*names: str) -> float:
        return sum(stages.get(name, 0.0) for name in names) / max(setting.workers, 1)

    python = list(_python_costs(times, setting))
    # Worker processes get remote samples ready-fetched, so that wait is on nobody's clock.
    unexplained = waited - spent(*stages.keys() - {"python"}) - sum(own.seconds for own in python)
    reading = spent("read", "source", *("cache",) * setting.cache_is_on_disk)
    reading += max(unexplained, 0) * setting.is_remote
    place, workers = "the network" if setting.is_remote else "the disk", setting.workers
    transforms = "the native transforms"
    costs = [
        _Cost(reading, "disk", place, _for_disk(setting)),
        _Cost(spent(*_DECODING), "decoding", "decoding", _for_decoding(stages, setting), workers),
        _Cost(spent(*_AFTER_DECODING), "transform", transforms, _for_transforms(setting), workers),
        *python,
    ]
    largest = max(costs, key=lambda cost: cost.seconds)
    if largest.seconds < _NOTICEABLE * waited:
        return _Cost(0, "python", _HANDLING, "Use larger batches, or a quicker sampler.")
    if largest.bottleneck == "decoding" and setting.blocking_step:
        return largest._replace(advice=f"{_for_blocking(setting.blocking_step)} {largest.advice}")
    if largest.bottleneck == "decoding" and (forced := _for_forced(times.lazy)):
        return largest._replace(advice=f"{forced} {largest.advice}")
    return largest


def _python_costs(times: Times, setting: Setting) -> Iterator[_Cost]:
    for name, seconds in times.in_consumer.items():
        yield _Cost(seconds, "python", _python_name(name), _for_python(name))
    workers, blocking = setting.python_workers, setting.blocking_step
    # The core's time is not known for each step, so all give up the same share.
    in_all = sum(times.in_workers.values())
    own_share = max(0.0, 1 - times.core_in_python / in_all) if in_all else 1.0
    for name, total in times.in_workers.items():
        seconds = total * own_share / max(workers, 1)
        if name != NATIVE_STEPS:
            advice = _for_lazy_images(name, times.lazy, setting) or _for_python(name)
            yield _Cost(seconds, "python", _python_name(name), advice, workers)
        elif blocking:
            what = f"the native steps that {_python_name(blocking)} holds back"
            yield _Cost(seconds, "python", what, _for_blocking(blocking), workers)
        else:
            yield _Cost(
                seconds, "transform", "the native transforms", _for_transforms(setting), workers
            )


def _for_blocking(step: str) -> str:
    return (
        f"Remove {printable(step)} or move it last: until then each image is decoded whole, and "
        "the steps after it are called from Python."
    )


def _python_name(name: str) -> str:
    if name == IN_THE_DATASET:
        return "the dataset's own Python code"
    return f"the Python {'function' if name in _NO_STEPS else 'transform'} {printable(name)}"


def _for_disk(setting: Setting) -> str:
    if not setting.cache:
        return "Pass cache='encoded', so that later epochs read from memory."
    if setting.cache_is_on_disk:
        return "Keep the cache in memory, or on a faster disk."
    return "Once the cache has filled, give it more room if it still misses."


def _for_decoding(stages: Mapping[str, float], setting: Setting) -> str:
    total = sum(stages.get(name, 0.0) for name in _DECODING)
    if stages.get("index", 0.0) > total / 2:
        return (
            "Files are being indexed, so later epochs will be faster; `stoker index` does it ahead."
        )
    if setting.cache not in ("", "encoded"):
        return "Once the cache has filled, give it more room if it still misses."
    if stages.get("pillow", 0.0) > total / 2:
        return "Most of that is Pillow's, for files listed above; pass cache='decoded'."
    if stages.get("inflate", 0.0) > total / 2:
        return "Most of that is inflating PNG files; pass cache='decoded' if the pixels fit."
    return "Pass cache='coefficients', or 'decoded' if the pixels fit into memory."


def _for_transforms(setting: Setting) -> str:
    if setting.cache == "transformed":
        return "Once the cache has filled, give it more room if it still misses."
    return "Use more cores; or, if the transform is not random, pass cache='transformed'."


def _for_lazy_images(name: str, counts: LazyCounts | None, setting: Setting) -> str:
    """Returns the advice for slow Python code that does pixel work in Pillow, or ""."""
    if name in _NO_STEPS:
        return ""
    if not setting.has_lazy_images:
        return "If it calls Pillow, leave lazy_images on."
    if counts is None:
        return ""
    if counts.turned_off:
        return f"Lazy images are off, because {printable(counts.turned_off)}."
    if 2 * counts.by_pillow > counts.opened:
        return (
            "Pillow decodes most of its files; a path or a stoker.Source can use cache='decoded'."
        )
    if (forced := _for_forced(counts)) or not counts.opened or name != IN_THE_DATASET:
        return forced
    return "Its images stay lazy; only a path or a stoker.Source, which needs no Python, is faster."


def _for_forced(counts: LazyCounts | None) -> str:
    for forced, images in counts.forced.most_common(1) if counts else ():
        if counts and images >= _NOTICEABLE * counts.opened:
            place = f"{forced.call} at {printable(forced.file)}:{forced.line}"
            return f"{place} needs the pixels early: {forced.advice}."
    return ""


def _for_python(name: str) -> str:
    if name == IN_THE_DATASET:
        return "Profile its __getitem__; for images, a path or a stoker.Source needs no Python."
    if name in _NO_STEPS:
        return "Make it quicker; for a validation set, cache='transformed' keeps what hooks make."
    return "Replace it with a native step; explain() says why it is not one."

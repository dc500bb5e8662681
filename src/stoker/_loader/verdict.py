"""Says from measured times what holds a run up, and what is most likely to help."""

from collections.abc import Mapping
from typing import Literal, NamedTuple

from stoker._base.errors import printable
from stoker._base.stopwatch import IN_THE_DATA_SET

Bottleneck = Literal["", "model", "start", "disk", "decoding", "transform", "python"]

# Under this share of the time, a loader with no cost at all would hardly be noticed.
_NOTICEABLE = 0.1
_DECODING = ("look up", "index", "tables", "huffman", "idct", "colour", "pillow")
_AFTER_DECODING = ("resize", "augment", "output", "mix")
_NO_STEPS = ("collate_fn", "sample_hook", "batch_hook", "mix")
_SHARDING = " The stream has to shard itself by get_worker_info(), or each worker gives all of it."


class Setting(NamedTuple):
    """What the loader could do otherwise."""

    workers: int = 0
    cores: int = 1  # that this rank may use
    restarts_processes: bool = False
    is_remote: bool = False
    has_actors: bool = False
    is_stream: bool = False
    cache: str = ""
    cache_is_on_disk: bool = False


class Times(NamedTuple):
    """In seconds."""

    loop: float
    wait: float
    starts: float  # the part of the wait that was for each loop's first batch
    stages: Mapping[str, float]
    in_workers: Mapping[str, float]  # Python code by name, summed over the workers
    in_consumer: Mapping[str, float]


class Verdict(NamedTuple):
    bottleneck: Bottleneck
    finding: str
    advice: str

    def __str__(self) -> str:
        return f"verdict: {self.finding}. {self.advice}"


def judge(times: Times, setting: Setting) -> Verdict:
    steady = times.loop - times.starts
    if steady <= 0:
        return Verdict("", "too few batches to tell", "Ask again after some more.")
    share = (times.wait - times.starts) / steady
    if share >= _NOTICEABLE:
        bottleneck, culprit, advice = _largest_cost(times, setting)
        if setting.has_actors:
            advice = "Give the executor more actors; if they are idle, look at the network."
        elif setting.workers < setting.cores and not _is_serial(culprit, times, setting):
            advice = f"Raise num_workers to {setting.cores}, since cores are idle."
            advice += _SHARDING * setting.is_stream
        return Verdict(
            bottleneck, f"the model waits {share:.0%} of the time, for {culprit}", advice
        )
    if setting.restarts_processes and times.starts >= _NOTICEABLE * times.loop:
        finding = (
            f"the model waits {times.starts / times.loop:.0%} of the time, for workers to start"
        )
        return Verdict("start", finding, "Pass persistent_workers=True.")
    return Verdict("model", "the model sets the pace", "A faster loader would not help.")


def _largest_cost(times: Times, setting: Setting) -> tuple[Bottleneck, str, str]:
    """In terms of the consumer's time: work that is shared out counts for that much less."""
    stages, workers = times.stages, max(setting.workers, 1)

    def spent(*names: str) -> float:
        return sum(stages.get(name, 0.0) for name in names) / workers

    python = {name: seconds / workers for name, seconds in times.in_workers.items()}
    python |= {name: python.get(name, 0.0) + own for name, own in times.in_consumer.items()}
    on_disk = ("cache",) * setting.cache_is_on_disk
    # Worker processes get remote samples ready-fetched, so that wait is on nobody's clock.
    unexplained = (
        times.wait - times.starts - spent(*stages.keys() - {"python"}) - sum(python.values())
    )
    reading = spent("read", "source", *on_disk) + max(unexplained, 0) * setting.is_remote
    costs: list[tuple[float, Bottleneck, str, str]] = [
        (reading, "disk", "the network" if setting.is_remote else "the disk", _for_disk(setting)),
        (spent(*_DECODING), "decoding", "decoding", _for_decoding(stages, setting)),
        (spent(*_AFTER_DECODING), "transform", "the native transforms", _for_transforms(setting)),
        *((own, "python", _python_name(name), _for_python(name)) for name, own in python.items()),
    ]
    seconds, *largest = max(costs, key=lambda cost: cost[0])
    if seconds < _NOTICEABLE * (times.wait - times.starts):
        return "python", "the handling of batches", "Use larger batches, or a quicker sampler."
    return largest[0], largest[1], largest[2]  # type: ignore[return-value]


def _is_serial(culprit: str, times: Times, setting: Setting) -> bool:
    """Whether more workers would be of no use."""
    in_consumer = setting.workers > 0 and culprit in map(_python_name, times.in_consumer)
    return in_consumer or culprit in ("the disk", "the network", "the handling of batches")


def _python_name(name: str) -> str:
    if name == IN_THE_DATA_SET:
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
    return "Pass cache='coefficients', or 'decoded' if the pixels fit into memory."


def _for_transforms(setting: Setting) -> str:
    if setting.cache == "transformed":
        return "Once the cache has filled, give it more room if it still misses."
    return "Use more cores; or, if the transform is not random, pass cache='transformed'."


def _for_python(name: str) -> str:
    if name == IN_THE_DATA_SET:
        return "Give the loader a path or a stoker.Source, or call stoker.decode in the dataset."
    if name in _NO_STEPS:
        return "Make it quicker; for a validation set, cache='transformed' keeps what hooks make."
    return "Replace it with a native step; explain() says why it is not one."

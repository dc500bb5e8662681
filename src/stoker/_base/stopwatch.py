"""Times the Python code that runs for a batch, by name, on whichever thread runs it."""

import threading
from collections import defaultdict
from collections.abc import Callable
from time import perf_counter
from typing import Any, TypeVar

IN_THE_DATA_SET = "the dataset"
NATIVE_STEPS = "native steps"  # that are called from among Python steps

_T = TypeVar("_T")


class _Laps(threading.local):
    def __init__(self) -> None:
        self.seconds: defaultdict[str, float] = defaultdict(float)
        self.running = False


_laps = _Laps()


def timed(name: str, function: Callable[..., _T], *arguments: Any) -> _T:
    """What it calls in turn counts as its own time."""
    if _laps.running:
        return function(*arguments)
    _laps.running, start = True, perf_counter()
    try:
        return function(*arguments)
    finally:
        _laps.running = False
        _laps.seconds[name] += perf_counter() - start


def take_laps() -> dict[str, float]:
    """This thread's seconds since the last call."""
    seconds, _laps.seconds = _laps.seconds, defaultdict(float)
    return dict(seconds)


def start_afresh() -> None:
    """A forked worker has inherited its parent's."""
    _laps.__init__()  # type: ignore[misc]

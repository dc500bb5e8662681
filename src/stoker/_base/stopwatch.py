"""Times the Python code that runs for a batch, by name, on whichever thread runs it."""

import threading
from collections.abc import Callable
from time import perf_counter
from typing import Any, TypeVar

IN_THE_DATASET = "the dataset"
NATIVE_STEPS = "native steps"  # Those that are called from among Python steps.

_T = TypeVar("_T")


class _Clock(threading.local):
    def __init__(self) -> None:
        self.seconds: dict[str, float] | None = None  # None unless times are being collected.


_clock = _Clock()


class Collected:
    """A context that gives a dict, which gains the seconds of this thread's `timed` calls."""

    def __enter__(self) -> dict[str, float]:
        seconds: dict[str, float] = {}
        self._outer, _clock.seconds = _clock.seconds, seconds
        return seconds

    def __exit__(self, *exception: object) -> None:
        _clock.seconds = self._outer


def timed(name: str, function: Callable[..., _T], *arguments: Any) -> _T:
    """Calls a function and counts its time, with that of any timed call inside it."""
    if (seconds := _clock.seconds) is None:
        return function(*arguments)
    _clock.seconds, start = None, perf_counter()
    try:
        return function(*arguments)
    finally:
        _clock.seconds = seconds
        seconds[name] = seconds.get(name, 0.0) + perf_counter() - start

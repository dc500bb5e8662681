"""Times the Python code that runs for a batch, by name, on whichever thread runs it."""

import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from time import perf_counter
from typing import Any, TypeVar

IN_THE_DATASET = "the dataset"
NATIVE_STEPS = "native steps"  # Those that are called from among Python steps.

_T = TypeVar("_T")


class _Clock(threading.local):
    def __init__(self) -> None:
        self.seconds: dict[str, float] | None = None  # None unless times are being collected.


_clock = _Clock()


@contextmanager
def collected() -> Iterator[dict[str, float]]:
    """Yields a dict that gains the seconds of this thread's `timed` calls, by name."""
    outer, seconds = _clock.seconds, dict[str, float]()
    _clock.seconds = seconds
    try:
        yield seconds
    finally:
        _clock.seconds = outer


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

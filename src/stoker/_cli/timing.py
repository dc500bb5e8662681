"""Fair timing on a noisy machine."""

import os
import statistics
import tempfile
import time
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import stoker

Measurement = Callable[[], float]

_MIN_SECONDS = 1.0
_SETTLE_SECONDS = 0.1


def medians(
    measurements: Mapping[str, Measurement], rounds: int, done: Callable[[], None] = lambda: None
) -> dict[str, float]:
    """Interleaves the measurements, so that a busy period of the machine affects them all."""
    results: dict[str, list[float]] = {name: [] for name in measurements}
    for _ in range(rounds):
        for name, measure in measurements.items():
            results[name].append(measure())
            time.sleep(_SETTLE_SECONDS)  # A loader that works ahead finishes doing so.
            done()
    return {name: statistics.median(values) for name, values in results.items()}


def steady_rate(loader: Iterable[Any], seconds: float | None = None) -> float:
    """Measures images a second over whole epochs.

    Untimed epochs come first. They start the workers, and use up any batches that were made ahead
    while the loader was idle, which would otherwise count as free.
    """
    seconds = seconds or _MIN_SECONDS
    _run_epochs(loader, seconds / 4)
    return _run_epochs(loader, seconds)


def first_epoch_rate(make_loader: Callable[[], stoker.Loader[Any]]) -> float:
    """Measures images a second from making the loader to the end of its first, cold epoch."""
    with empty_cache():
        start = time.perf_counter()
        with make_loader() as loader:
            return sum(len(images) for images, _ in loader) / (time.perf_counter() - start)


@contextmanager
def empty_cache() -> Iterator[None]:
    """Gives loaders that start inside it a cache of their own, which is then removed."""
    before = os.environ.get("STOKER_CACHE_DIR")
    with tempfile.TemporaryDirectory() as folder:
        os.environ["STOKER_CACHE_DIR"] = folder
        try:
            yield
        finally:
            del os.environ["STOKER_CACHE_DIR"]
            if before is not None:
                os.environ["STOKER_CACHE_DIR"] = before


def _run_epochs(loader: Iterable[Any], seconds: float) -> float:
    count, start = 0, time.perf_counter()
    while count == 0 or time.perf_counter() - start < seconds:
        count += sum(len(images) for images, _ in loader)
    return count / (time.perf_counter() - start)

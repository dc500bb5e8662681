"""Fair timing on a noisy machine."""

import os
import statistics
import tempfile
import time
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager, nullcontext
from typing import Any

import stoker
from stoker._cli.report import Columns

Measurement = Callable[[], float]
_RunEpoch = Callable[[Iterable[Any]], int]  # It returns the number of samples.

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


def count_images(loader: Iterable[Any]) -> int:
    return sum(len(images) for images, _ in loader)


def steady_rate(
    loader: Iterable[Any], seconds: float | None = None, run_epoch: _RunEpoch = count_images
) -> float:
    """Measures images a second over whole epochs.

    Untimed epochs come first. They start the workers, and use up any batches that were made ahead
    while the loader was idle, which would otherwise count as free.
    """
    seconds = seconds or _MIN_SECONDS
    _run_epochs(loader, seconds / 4, run_epoch)
    return _run_epochs(loader, seconds, run_epoch)


def first_epoch_rate(
    make_loader: Callable[[], Iterable[Any]], run_epoch: _RunEpoch = count_images
) -> float:
    """Measures images a second from making the loader to the end of its first, cold epoch."""
    with empty_cache():
        start = time.perf_counter()
        loader = make_loader()
        with loader if isinstance(loader, stoker.Loader) else nullcontext():
            return run_epoch(loader) / (time.perf_counter() - start)


def compared(work: str, theirs: float, ours: float) -> dict[str, Any]:
    return {"work": work, "dataloader": theirs, "stoker": ours, "ratio": ours / theirs}


def table(rates: Iterable[dict[str, Any]]) -> Columns:
    """Lays out results of `compared`."""
    rows = [
        [row["work"], f"{row['dataloader']:,.0f}", f"{row['stoker']:,.0f}", f"{row['ratio']:.1f}x"]
        for row in rates
    ]
    return Columns(["Images a second", "DataLoader", "stoker", "Ratio"], rows)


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


def _run_epochs(loader: Iterable[Any], seconds: float, run_epoch: _RunEpoch) -> float:
    count, start = 0, time.perf_counter()
    while count == 0 or time.perf_counter() - start < seconds:
        count += run_epoch(loader)
    return count / (time.perf_counter() - start)

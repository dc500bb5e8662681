"""`stoker bench`."""

import tempfile
from collections import Counter
from functools import partial
from pathlib import Path

import PIL
import torch
from rich.console import Console
from rich.progress import Progress
from rich.table import Table
from torchvision.datasets.folder import pil_loader

import stoker
from stoker.cli import timing
from stoker.cli.synthetic import write_photo
from stoker.cli.workloads import EVALUATE, TRAIN, TRAIN_FLOAT, Samples, Workload, list_samples

_WORKLOADS = (TRAIN, TRAIN_FLOAT, EVALUATE)
_FIRST_EPOCH = "crop and flip, first epoch (no index yet)"
# With fewer, DataLoader's workers would spend much of each epoch idle.
_BATCHES_PER_WORKER = 4
_COMPARED_IMAGES = 256


def run_bench(
    path: Path | None, workers: int | None, batch_size: int, images: int | None, rounds: int
) -> bool:
    """Prints the comparison, and returns whether the pixels were the same."""
    console = Console(markup=False, highlight=False, emoji=False)
    workers = workers or stoker.Loader([]).num_workers
    images = images or _BATCHES_PER_WORKER * workers * batch_size
    with (
        timing.empty_cache(),
        _progress_bar() as progress,
        tempfile.TemporaryDirectory() as scratch,
    ):
        samples = list_samples(path or _generate(Path(scratch), images, progress), images)
        notes = _describe(samples, path, batch_size, workers)
        compared = _compare_pixels(samples, batch_size, workers, progress)
        table = _time(samples, batch_size, workers, rounds, progress)
    for note in notes:
        console.print(note, soft_wrap=True)
    console.print(table)
    console.print(_verdict(compared), soft_wrap=True)
    return set(compared) == {0}


def _progress_bar() -> Progress:
    console = Console(stderr=True)
    return Progress(
        console=console, transient=True, refresh_per_second=2, disable=not console.is_terminal
    )


def _generate(root: Path, count: int, progress: Progress) -> Path:
    for number in progress.track(range(count), description="Making JPEGs"):
        write_photo(root, number)
    return root


def _describe(samples: Samples, path: Path | None, batch_size: int, workers: int) -> list[str]:
    """Also reads every file once, so that a bad one gives its error before any timing."""
    with TRAIN.stoker(samples, batch_size, workers) as loader:
        for _ in loader:
            pass
    kilobytes = sum(Path(name).stat().st_size for name, _ in samples) / len(samples) / 1000
    origin = (
        f"images from {str(path)!r}" if path else "synthetic JPEGs (give a PATH to time your own)"
    )
    notes = [f"{len(samples):,} {origin}, {kilobytes:,.0f} kB on average, in the page cache"]
    notes += [f"{n:,} decoded by Pillow: {why}" for why, n in loader.stats().pillow_reasons.items()]
    return [*notes, f"{workers} worker(s) for each loader, batches of {batch_size}"]


def _compare_pixels(
    samples: Samples, batch_size: int, workers: int, progress: Progress
) -> Counter[float]:
    """How many images have each largest difference."""
    differences: Counter[float] = Counter()
    for workload in progress.track(_WORKLOADS, description="Comparing pixels"):
        differences.update(_differences(workload, samples[:_COMPARED_IMAGES], batch_size, workers))
    return differences


def _differences(
    workload: Workload, samples: Samples, batch_size: int, workers: int
) -> list[float]:
    differences = []
    with workload.stoker(samples, batch_size, workers) as loader:
        for step, (images, _) in enumerate(loader):
            for ours, trace in zip(images, loader.trace(0, step), strict=True):
                theirs = workload.redo(pil_loader(trace.name), trace.draws)
                same = torch.equal(ours, theirs)
                differences.append(
                    0 if same else (ours.float() - theirs.float()).abs().max().item()
                )
    return differences


def _time(
    samples: Samples, batch_size: int, workers: int, rounds: int, progress: Progress
) -> Table:
    table = Table("Images a second")
    for heading in ("DataLoader", "stoker", "Ratio"):
        table.add_column(heading, justify="right")
    task = progress.add_task("Timing", total=rounds * (2 * len(_WORKLOADS) + 1))
    for workload in _WORKLOADS:
        make_ours = partial(workload.stoker, samples, batch_size, workers)
        with make_ours() as ours:
            measurements: dict[str, timing.Measurement] = {
                "DataLoader": partial(
                    timing.steady_rate, workload.dataloader(samples, batch_size, workers)
                ),
                workload.title: partial(timing.steady_rate, ours),
            }
            if workload is TRAIN:
                measurements[_FIRST_EPOCH] = partial(timing.first_epoch_rate, make_ours)
            rates = timing.medians(measurements, rounds, partial(progress.advance, task))
        theirs = rates.pop("DataLoader")
        for title, rate in rates.items():
            table.add_row(title, f"{theirs:,.0f}", f"{rate:,.0f}", f"{rate / theirs:.1f}x")
    return table


def _verdict(differences: Counter[float]) -> str:
    total = differences.total()
    if differences[0] == total:
        return f"Pixels: all {total:,} images compared are identical to torchvision's."
    return (
        f"Pixels: {total - differences[0]:,} of {total:,} images differ from torchvision's, by up "
        f"to {max(differences):.3g}. stoker gives Pillow 13's pixels (this is Pillow "
        f"{PIL.__version__}), and scales 16-bit grey where Pillow clips it."
    )

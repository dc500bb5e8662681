"""Users' own Datasets and transforms, unchanged, under DataLoader and under stoker.

Usage: python benchmarks/field.py FOLDER [--rows NAME ...] [--workers N] [--rounds N] [--cpu]

The recipes are in field_recipes.py. Both loaders get the same arguments and persistent workers, and
are timed in turns over whole epochs. With --cpu, each runs in this process and the figures are CPU
time, which other work on the machine disturbs much less.
"""

import argparse
import itertools
import os
import statistics
import tempfile
import time
from collections.abc import Callable, Iterable
from functools import partial
from pathlib import Path
from typing import Any

import torch
from field_recipes import PILLOW_RECIPES, RECIPES, Files, Job, Recipe
from standard import list_samples
from torch.utils.data import DataLoader

import stoker
from stoker._cli.timing import empty_cache, medians

FIRST_EPOCH = "first-epoch"
FIRST_EPOCH_BATCHES = 32  # Enough that starting the workers is a small part of the epoch.


def dataloader(job: Job, batch_size: int, workers: int) -> Iterable[Any]:
    return DataLoader(
        job.dataset, batch_size, num_workers=workers, persistent_workers=workers > 0, **job.options
    )


def stoker_loader(job: Job, batch_size: int, workers: int) -> stoker.Loader:
    dataset, transform = job.apart or (job.dataset, None)
    options = job.options | {"num_workers": workers, "persistent_workers": workers > 0}
    return stoker.Loader(dataset, batch_size, transform=transform, **options)


def seconds_an_epoch(loader: Iterable[Any], clock: Callable[[], float], least: float = 0) -> float:
    """Runs whole epochs for at least `least` seconds."""
    start = clock()
    for epochs in itertools.count(1):
        for _ in loader:
            pass
        if clock() - start >= least:
            return (clock() - start) / epochs


def steady(job: Job, batch_size: int, arguments: argparse.Namespace) -> dict[str, float]:
    """Measures seconds an epoch, once the workers have started and the files are indexed."""
    theirs = dataloader(job, batch_size, arguments.workers)
    epoch = partial(seconds_an_epoch, clock=arguments.clock, least=1 if arguments.workers else 0)

    def our_epoch() -> float:
        if arguments.workers:  # Batches that were made while the loader was idle are not free.
            epoch(ours, least=0)
        return epoch(ours)

    with stoker_loader(job, batch_size, arguments.workers) as ours:
        for loader in theirs, ours:
            epoch(loader, least=0)
        return medians({"theirs": partial(epoch, theirs), "ours": our_epoch}, arguments.rounds)


def cold(job: Job, batch_size: int, arguments: argparse.Namespace) -> dict[str, float]:
    """Measures seconds for the first epoch of a new loader, with an empty cache."""

    def theirs() -> float:
        return seconds_an_epoch(dataloader(job, batch_size, arguments.workers), arguments.clock)

    def ours() -> float:
        with empty_cache(), stoker_loader(job, batch_size, arguments.workers) as loader:
            return seconds_an_epoch(loader, arguments.clock)

    return medians({"theirs": theirs, "ours": ours}, arguments.rounds)


def distinct_copies(samples: list[tuple[str, int]], folder: Path) -> list[tuple[str, int]]:
    """Copies each file with its number appended, so that no two share a seek index."""
    copies = []
    for number, (path, label) in enumerate(samples):
        copy = folder / f"{number}{Path(path).suffix}"
        copy.write_bytes(Path(path).read_bytes() + b"%d" % number)
        copies.append((str(copy), label))
    return copies


def measure(row: str, arguments: argparse.Namespace) -> float:
    """Prints a row of the table, and returns its ratio."""
    if row == FIRST_EPOCH:
        crop = RECIPES["crop"]
        recipe = Recipe(f"{crop.title}, first epoch", crop.build, batches=FIRST_EPOCH_BATCHES)
    else:
        recipe = RECIPES[row]
    count = recipe.batch_size * recipe.batches
    samples = list(itertools.islice(itertools.cycle(list_samples(arguments.folder, count)), count))
    with empty_cache(), tempfile.TemporaryDirectory() as scratch:
        if row == FIRST_EPOCH:
            samples = distinct_copies(samples, Path(scratch))
        job = recipe.build(Files(arguments.folder, samples, Path(scratch)))
        seconds = (cold if row == FIRST_EPOCH else steady)(job, recipe.batch_size, arguments)
    theirs, ours = (
        1e6 * seconds[name] / count if arguments.cpu else count / seconds[name]
        for name in ("theirs", "ours")
    )
    ratio = seconds["theirs"] / seconds["ours"]
    print(f"| {recipe.title} | {theirs:,.0f} | {ours:,.0f} | {ratio:.2f}x |", flush=True)
    return ratio


def parse_arguments() -> argparse.Namespace:
    rows = [*PILLOW_RECIPES, FIRST_EPOCH, *(row for row in RECIPES if row not in PILLOW_RECIPES)]
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path, help="a folder of class folders")
    parser.add_argument("--rows", nargs="+", choices=rows, default=rows)
    parser.add_argument("--workers", type=int, default=2)
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--cpu", action="store_true", help="CPU time a sample, with no workers")
    arguments = parser.parse_args()
    arguments.clock = time.process_time if arguments.cpu else time.perf_counter
    if arguments.cpu:
        arguments.workers = 0
    return arguments


def main() -> None:
    arguments = parse_arguments()
    os.environ["NO_ALBUMENTATIONS_UPDATE"] = "1"  # Or importing it asks PyPI for its last version.
    if arguments.cpu:
        torch.set_num_threads(1)  # As in a worker.
    unit = "CPU microseconds a sample" if arguments.cpu else "samples a second"
    print(f"| Work | DataLoader, {unit} | stoker | Ratio |\n|---|--:|--:|--:|")
    ratios = {row: measure(row, arguments) for row in arguments.rows}
    if pillow := [ratio for row, ratio in ratios.items() if row in PILLOW_RECIPES]:
        mean = statistics.geometric_mean(pillow)
        print(f"| Geometric mean of the {len(pillow)} Pillow recipes | | | {mean:.2f}x |")


if __name__ == "__main__":
    main()

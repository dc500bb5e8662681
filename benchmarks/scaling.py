"""Crop and flip with from one worker to one for each core, beside DataLoader.

stoker runs ImageFolder on threads, and a Dataset of your own in worker processes. As many separate
programs, which share nothing, show what the machine itself allows.

Usage: python benchmarks/scaling.py FOLDER [--workers N] [--rounds N] [--seconds S]
"""

import argparse
import itertools
import math
import multiprocessing
import sys
import time
from collections.abc import Iterable, Iterator
from functools import partial
from pathlib import Path
from typing import Any

from field_recipes import Photos
from standard import TRAIN, build_indexes, list_samples, repeated
from torch.utils.data import DataLoader

import stoker
from stoker._base.errors import cause_of
from stoker._base.host import usable_cores
from stoker._cli.timing import count_images, empty_cache, medians
from stoker._cli.workloads import Samples

BATCH_SIZE = 64
MOST_FILES = 4096
EPOCH = 200_000  # samples, so that the ends of epochs hardly count


def doubling_up_to(most: int) -> list[int]:
    return [*(2**power for power in range((most - 1).bit_length())), most]


def rate(loader: Iterable[Any], workers: int, seconds: float) -> float:
    """Measures images a second, after a warm-up.

    Worker processes finish their batches at about the same time, so it takes as many from each.
    """
    batches = itertools.chain.from_iterable(itertools.repeat(loader))
    for least in (seconds / 2, seconds):
        count, start = 0, time.perf_counter()
        while count == 0 or time.perf_counter() - start < least:
            count += count_images(itertools.islice(batches, max(workers, 1)))
    return count / (time.perf_counter() - start)


def arguments_for(workers: int) -> dict[str, Any]:
    return {"batch_size": BATCH_SIZE, "shuffle": True, "num_workers": workers}


def rate_of_dataloader(dataset: Any, workers: int, seconds: float) -> float:
    try:
        return rate(DataLoader(dataset, **arguments_for(workers)), workers, seconds)
    except RuntimeError as error:  # Containers often have too little shared memory for it.
        print(f"DataLoader failed with {workers} worker(s): {cause_of(error)}", file=sys.stderr)
        return math.nan


def rate_of_stoker(dataset: Any, workers: int, seconds: float) -> float:
    with stoker.Loader(dataset, **arguments_for(workers)) as loader:
        return rate(loader, workers, seconds)


def rate_of_programs(dataset: Any, workers: int, seconds: float) -> float:
    with multiprocessing.get_context("fork").Pool(workers) as pool:
        return sum(pool.starmap(rate_of_stoker, [(dataset, 0, seconds)] * workers, chunksize=1))


def report(samples: Samples, counts: list[int], rounds: int, seconds: float) -> Iterator[str]:
    folder = TRAIN.dataset(repeated(samples, EPOCH))
    own = Photos(folder.samples, folder.transform)
    for dataset in (folder, own):
        build_indexes(dataset, len(samples))
    columns = {
        "DataLoader": partial(rate_of_dataloader, folder),
        "stoker": partial(rate_of_stoker, folder),
        "stoker, your own Dataset": partial(rate_of_stoker, own),
        "stoker, separate programs": partial(rate_of_programs, folder),
    }
    turns = {
        f"{title} {workers}": partial(measure, workers, seconds)
        for title, measure in columns.items()
        for workers in counts
    }
    rates = medians(turns, rounds)
    yield "Images a second, and in brackets the gain over one worker.\n"
    yield f"| Workers | {' | '.join(columns)} | stoker to DataLoader |"
    yield "|--:" * (len(columns) + 2) + "|"
    for workers in counts:
        row = {title: rates[f"{title} {workers}"] for title in columns}
        cells = [f"{row[title]:,.0f} ({row[title] / rates[f'{title} 1']:.2f}x)" for title in row]
        cells.append(f"{row['stoker'] / row['DataLoader']:.1f}x")
        shown = ("failed" if cell.startswith("nan") else cell for cell in cells)
        yield f"| {workers} | {' | '.join(shown)} |"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--workers", type=int, default=usable_cores(), help="the most")
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--seconds", type=float, default=1, help="for each timing")
    arguments = parser.parse_args()
    samples, counts = list_samples(arguments.folder, MOST_FILES), doubling_up_to(arguments.workers)
    with empty_cache():
        print(*report(samples, counts, arguments.rounds, arguments.seconds), sep="\n")


if __name__ == "__main__":
    main()

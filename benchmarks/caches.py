"""Each cache level beside its peers, and the memory that it takes.

Usage: python benchmarks/caches.py FOLDER [--workers N] [--rounds N]
"""

import multiprocessing
import os
import tempfile
from collections.abc import Iterable, Iterator
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from pathlib import Path

import psutil
import torch
from compare import BATCH_SIZE, HEADER, parse_arguments, report
from recipes import Batch, Epochs
from rivals import FFCV_RAW
from rivals.job import Job
from standard import EVALUATE, TRAIN, list_samples

import stoker
from stoker._cli.timing import empty_cache, medians, steady_rate
from stoker._cli.workloads import NORMALISE, Samples, Workload

LEVELS = ("encoded", "coefficients", "decoded")
VALIDATE = Workload("validation, float32", (*EVALUATE.steps[:-1], *NORMALISE), shuffle=False)
# Repeating the files makes the cache far larger than the CPU's, as it is in a real run.
REPEATS = 8


def cached(work: Workload, samples: Samples, workers: int, cache: object) -> stoker.Loader:
    options = {"num_workers": workers, "seed": 0, "cache": cache}
    return stoker.Loader(work.dataset(samples), BATCH_SIZE, work.shuffle, **options)


def compare_training(samples: Samples, workers: int, rounds: int, scratch: Path) -> None:
    many = samples * REPEATS
    peers = {"DataLoader": TRAIN.dataloader(samples * 2, BATCH_SIZE, workers)}
    if FFCV_RAW.version:
        peers[FFCV_RAW.name] = FFCV_RAW.loader(Job("W1", many, workers, scratch))
    ours = {level: cached(TRAIN, many, workers, level) for level in LEVELS}
    rates = medians({k: partial(steady_rate, each) for k, each in (peers | ours).items()}, rounds)
    file_bytes = sum(os.path.getsize(path) for path, _ in many)
    for level, loader in ours.items():
        title = f"from '{level}', {loader.stats().cache_bytes / file_bytes:.2f} times the files"
        for name in peers:
            report(title, name, rates[name], rates[level])


def copying(batches: list[Batch]) -> Iterable[Batch]:
    """With torch's own threads, into memory that is used again."""
    spares = [torch.empty_like(batches[0][0]) for _ in range(4)]

    def epoch() -> Iterator[Batch]:
        for step, (images, labels) in enumerate(batches):
            yield spares[step % len(spares)][: len(images)].copy_(images), labels

    return Epochs(epoch)


def compare_validation(samples: Samples, workers: int, rounds: int) -> None:
    torch.set_num_threads(workers)
    for work in (EVALUATE, VALIDATE):
        ours = cached(work, samples * REPEATS, workers, "transformed")
        loaders = {"copy": copying(list(ours)), "ours": ours}
        rates = medians({k: partial(steady_rate, each) for k, each in loaders.items()}, rounds)
        title = f"{work.title}, from 'transformed'"
        report(title, "copying the batch", rates["copy"], rates["ours"])


def peak_bytes(samples: Samples, workers: int, cache: stoker.Cache | None) -> tuple[int, int]:
    """Of the whole process, and of the cache."""
    loader, process = cached(EVALUATE, samples, workers, cache), psutil.Process()
    peak = max(process.memory_info().rss for _ in range(2) for _ in loader)
    return peak, loader.stats().cache_bytes


def in_a_new_process(samples: Samples, workers: int, cache: stoker.Cache | None) -> tuple[int, int]:
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        return pool.submit(peak_bytes, samples, workers, cache).result()


def compare_memory(samples: Samples, workers: int) -> None:
    """Even as files, the data is ten times the budget."""
    many = samples * 8 * REPEATS
    budget = sum(os.path.getsize(path) for path, _ in many) // 10
    uncached, _ = in_a_new_process(many, workers, None)
    print(f"\nNo cache: {uncached / 1e6:.0f} MB. With a budget of {budget / 1e6:.0f} MB:")
    for level in (*LEVELS, "transformed"):
        peak, held = in_a_new_process(many, workers, stoker.Cache(level, size=f"{budget}B"))
        print(f"{level}: holds {held / 1e6:.0f} MB, and adds {(peak - uncached) / 1e6:.0f} MB")


def main() -> None:
    arguments = parse_arguments(__doc__, rounds=7)
    samples, settings = list_samples(arguments.folder), (arguments.workers, arguments.rounds)
    print(HEADER)
    with empty_cache(), tempfile.TemporaryDirectory() as scratch:
        compare_training(samples, *settings, Path(scratch))
        compare_validation(samples, *settings)
        compare_memory(samples, arguments.workers)


if __name__ == "__main__":
    main()

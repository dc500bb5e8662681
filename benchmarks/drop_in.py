"""Python datasets and transforms beside DataLoader; resuming and memory at ten million samples.

Usage: python benchmarks/drop_in.py FOLDER [--workers N] [--rounds N]
"""

import copy
import itertools
import multiprocessing
import os
import statistics
import tempfile
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import psutil
import torch
from compare import BATCH_SIZE, HEADER, parse_arguments, report
from PIL import Image
from standard import CROP_AND_FLIP, list_samples
from torch.utils.data import DataLoader, Dataset, TensorDataset
from torchvision import transforms as T
from torchvision.datasets import ImageFolder

import stoker
from stoker._cli.timing import empty_cache, medians, steady_rate
from stoker._cli.workloads import NORMALISE

EPOCH = 1024  # Files are listed over again up to this, so that starting workers is not all of it.
MANY = 10_000_000


class HandWritten(Dataset[Any]):
    def __init__(self, samples: list[tuple[str, int]], load: Callable[[str], Any]) -> None:
        self.samples, self.load = samples, load

    def __len__(self) -> int:
        return len(self.samples)

    def __getitem__(self, index: int) -> Any:
        path, label = self.samples[index]
        return self.load(path), label


def compare(
    title: str, theirs: Any, ours: Any, batch_size: int, rounds: int, **options: Any
) -> None:
    loaders = {
        "theirs": DataLoader(theirs, batch_size, shuffle=True, **options),
        "ours": stoker.Loader(ours, batch_size, shuffle=True, **options),
    }
    rates = medians(
        {name: partial(steady_rate, loader) for name, loader in loaders.items()}, rounds
    )
    workers = f"{options['num_workers']} {'persistent ' * options.get('persistent_workers', False)}"
    report(title, f"DataLoader, {workers}workers", rates["theirs"], rates["ours"])


def compare_all(folder: Path, workers: int, rounds: int) -> None:
    dataset = ImageFolder(folder, T.Compose([*CROP_AND_FLIP, T.PILToTensor(), lambda x: 255 - x]))
    dataset.samples = list(itertools.islice(itertools.cycle(dataset.samples), EPOCH))
    middle = copy.copy(dataset)
    middle.transform = T.Compose([*CROP_AND_FLIP, lambda image: image.rotate(180), *NORMALISE])
    floats = T.Compose([*CROP_AND_FLIP, *NORMALISE])
    pillow = HandWritten(dataset.samples, lambda path: floats(Image.open(path).convert("RGB")))
    decoding = HandWritten(dataset.samples, partial(stoker.decode, transform=floats))
    for persistent in (False, True):
        run = partial(
            compare,
            batch_size=BATCH_SIZE,
            rounds=rounds,
            num_workers=workers,
            persistent_workers=persistent,
        )
        run("A Dataset with Pillow inside", pillow, pillow)
        run("Crop, flip, uint8, a lambda", dataset, dataset)
        run("Crop, flip, a lambda, normalised float32", middle, middle)
    run("The Dataset with `stoker.decode` in place of Pillow", pillow, decoding)
    rows = TensorDataset(torch.rand(100_000, 100), torch.arange(100_000))
    for count in (0, workers):
        compare("`TensorDataset`", rows, rows, 256, rounds, num_workers=count)


def ten_million(folder: Path, listing: Path) -> Any:
    """From a list that names each real file many times."""
    lines = [f"{os.path.relpath(path, folder)},{label}\n" for path, label in list_samples(folder)]
    listing.write_text("".join(lines) * (MANY // len(lines)))
    return stoker.open(listing, root=folder)


def time_resuming(source: Any, workers: int, rounds: int) -> None:
    make = partial(
        stoker.Loader, source, BATCH_SIZE, True, transform=CROP_AND_FLIP, num_workers=workers
    )
    state = make().state_dict()

    def first_batch(share: float) -> float:
        started = time.perf_counter()
        with make() as loader:
            if share:
                loader.load_state_dict(state | {"position": int(share * len(source))})
            next(batches := iter(loader))
            seconds = time.perf_counter() - started
        del batches
        return seconds

    times = medians({share: partial(first_batch, share) for share in (0, 0.9)}, rounds)
    print(f"\nFirst batch: {times[0] * 1e3:.0f} ms at 0%, {times[0.9] * 1e3:.0f} ms resumed at 90%")


def watch_memory(source: Any, title: str, transform: list[Any]) -> None:
    def megabytes() -> float:
        pids = [None, *(child.pid for child in multiprocessing.active_children())]
        return sum(psutil.Process(pid).memory_full_info().pss for pid in pids) / 1e6

    before, readings = megabytes(), []
    with stoker.Loader(source, 256, True, transform=transform, num_workers=4) as loader:
        for step, _ in enumerate(itertools.islice(loader, 600)):
            readings += [megabytes() - before] * (step % 20 == 19)
    thirds = ", ".join(f"{statistics.median(readings[i : i + 10]):.0f}" for i in (0, 10, 20))
    print(f"{title}: {thirds} MB more, in each third of 150,000 samples")


def main() -> None:
    arguments = parse_arguments(__doc__, rounds=7)
    print(HEADER)
    with empty_cache(), tempfile.TemporaryDirectory() as scratch:
        compare_all(arguments.folder, arguments.workers, arguments.rounds)
        source = ten_million(arguments.folder, Path(scratch, "list.csv"))
        time_resuming(source, arguments.workers, arguments.rounds)
        watch_memory(source, "4 threads", [T.RandomCrop(32, pad_if_needed=True)])
        watch_memory(
            source, "4 processes", [T.RandomCrop(32, pad_if_needed=True), lambda image: image]
        )


if __name__ == "__main__":
    main()

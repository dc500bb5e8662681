"""stoker beside DataLoader, in one interleaved run. table.py has the other loaders.

Usage: python benchmarks/compare.py FOLDER [--workers N] [--rounds N]
"""

import argparse
import tempfile
import time
from collections.abc import Callable, Iterable
from functools import partial
from pathlib import Path
from typing import Any

import torch
from PIL import Image
from standard import EVALUATE, TRAIN, TRAIN_FLOAT, list_samples
from torch.utils.data import DataLoader
from torchvision.datasets import ImageFolder
from torchvision.datasets.folder import pil_loader
from torchvision.transforms import Compose, v2

import stoker
from stoker._base.host import default_workers
from stoker._cli.timing import empty_cache, first_epoch_rate, medians, steady_rate
from stoker._cli.workloads import NORMALISE, Samples, Workload

BATCH_SIZE = 64
HEADER = "| Work | Peer | Its images a second | stoker's | Ratio |\n|---|---|--:|--:|--:|"

# As torchvision's docs advise, the image becomes a tensor first, and is resized by torch.
_ON_TENSOR = (
    *(v2.ToImage(), v2.ToDtype(torch.uint8, scale=True)),
    *(v2.RandomResizedCrop(224), v2.RandomHorizontalFlip()),
)
_TO_FLOATS = (
    v2.ToDtype(torch.float32, scale=True),
    v2.Normalize(NORMALISE[1].mean, NORMALISE[1].std),
)
TENSOR_FIRST = (
    Workload("crop and flip after ToImage(), uint8", _ON_TENSOR),
    Workload("crop and flip after ToImage(), normalised float32", (*_ON_TENSOR, *_TO_FLOATS)),
)


def report(title: str, peer: str, theirs: float, ours: float) -> None:
    print(f"| {title} | {peer} | {theirs:,.0f} | {ours:,.0f} | {ours / theirs:.2f}x |", flush=True)


def compare_main_job(samples: Samples, workers: int, rounds: int) -> None:
    make_ours = partial(TRAIN.stoker, samples, BATCH_SIZE, workers)
    measurements = {
        "theirs": partial(steady_rate, TRAIN.dataloader(samples, BATCH_SIZE, workers)),
        "indexed": partial(steady_rate, make_ours()),
        "first": partial(first_epoch_rate, make_ours),
    }
    rates = medians(measurements, rounds)
    report(TRAIN.title, "DataLoader", rates["theirs"], rates["indexed"])
    report("the same, first epoch with no index", "DataLoader", rates["theirs"], rates["first"])


def compare(title: str, workload: Workload, samples: Samples, workers: int, rounds: int) -> None:
    loaders = {
        "theirs": workload.dataloader(samples, BATCH_SIZE, workers),
        "ours": workload.stoker(samples, BATCH_SIZE, workers),
    }
    rates = medians(
        {name: partial(steady_rate, loader) for name, loader in loaders.items()}, rounds
    )
    report(title, "DataLoader", rates["theirs"], rates["ours"])


def resaved(samples: Samples, folder: Path) -> Samples:
    copies = [(str(folder / f"{i}.jpg"), label) for i, (_, label) in enumerate(samples)]
    for (original, _), (copy, _) in zip(samples, copies, strict=True):
        pil_loader(original).save(copy, quality=75, subsampling="4:2:0")
    return copies


def partly_progressive(samples: Samples, folder: Path) -> Samples:
    """Every tenth, as on the web. The copy keeps its quantisers and its subsampling."""
    mixed = list(samples)
    for i in range(0, len(samples), 10):
        mixed[i] = (str(folder / f"progressive-{i}.jpg"), samples[i][1])
        with Image.open(samples[i][0]) as image:
            image.save(mixed[i][0], quality="keep", progressive=True)
    return mixed


def seconds_to_first_batch(make_loader: Callable[[], Iterable[Any]]) -> float:
    with empty_cache():
        start = time.perf_counter()
        batches = iter(make_loader())
        next(batches)
        return time.perf_counter() - start


def compare_start(folder: Path, workers: int, rounds: int) -> None:
    dataset = ImageFolder(folder, Compose(TRAIN.steps))
    options = {"batch_size": BATCH_SIZE, "shuffle": True, "num_workers": workers}
    makers = {
        "theirs": partial(DataLoader, dataset, persistent_workers=True, **options),
        "ours": partial(stoker.Loader, dataset, **options),
    }
    seconds = medians(
        {k: partial(seconds_to_first_batch, make) for k, make in makers.items()}, rounds
    )
    print("\nTo the first batch: DataLoader {theirs:.3f} s, stoker {ours:.3f} s".format(**seconds))


def parse_arguments(description: str, rounds: int = 15) -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=description)
    parser.add_argument("folder", type=Path, help="of class folders")
    parser.add_argument("--workers", type=int, default=default_workers())
    parser.add_argument("--rounds", type=int, default=rounds)
    return parser.parse_args()


def main() -> None:
    arguments = parse_arguments(__doc__)
    samples, settings = list_samples(arguments.folder), (arguments.workers, arguments.rounds)
    print(HEADER)
    with empty_cache(), tempfile.TemporaryDirectory() as scratch:
        compare_main_job(samples, *settings)
        for workload in (TRAIN_FLOAT, EVALUATE, *TENSOR_FIRST):
            compare(workload.title, workload, samples, *settings)
        smaller = resaved(samples, Path(scratch))
        compare("crop and flip, re-saved at quality 75, 4:2:0", TRAIN, smaller, *settings)
        mixed = partly_progressive(samples, Path(scratch))
        compare("crop and flip, a tenth progressive", TRAIN, mixed, *settings)
        compare_start(arguments.folder, *settings)


if __name__ == "__main__":
    main()

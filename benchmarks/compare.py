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

import numpy as np
import torch
from PIL import Image, ImageOps
from standard import EVALUATE, TRAIN, TRAIN_FLOAT, list_samples
from torch.utils.data import DataLoader
from torchvision.datasets import ImageFolder
from torchvision.datasets.folder import pil_loader
from torchvision.transforms import CenterCrop, Compose, PILToTensor, Resize, v2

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
LARGE = Workload(
    "photos of 12 megapixels, resized to 512", (Resize(512), CenterCrop(512), PILToTensor())
)


def report(title: str, peer: str, theirs: float, ours: float) -> None:
    print(f"| {title} | {peer} | {theirs:,.0f} | {ours:,.0f} | {ours / theirs:.2f}x |", flush=True)


def compare_with_first_epoch(
    workload: Workload, samples: Samples, workers: int, rounds: int, batch_size: int = BATCH_SIZE
) -> None:
    make_ours = partial(workload.stoker, samples, batch_size, workers)
    measurements = {
        "theirs": partial(steady_rate, workload.dataloader(samples, batch_size, workers)),
        "indexed": partial(steady_rate, make_ours()),
        "first": partial(first_epoch_rate, make_ours),
    }
    rates = medians(measurements, rounds)
    report(workload.title, "DataLoader", rates["theirs"], rates["indexed"])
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


def camera_photos(samples: Samples, folder: Path, count: int) -> Samples:
    """Files like a phone's: 4032 x 3024, 4:2:0, the standard Huffman codes, and about 3 MB.

    Each is a grid of 16 real photos, enlarged to a lens's softness, with a sensor's noise.
    """
    rng, tile = np.random.default_rng(0), (1008, 756)
    grain = rng.normal(0, 2, (tile[1], tile[0], 1)).round().astype(np.int16)
    photos = [(str(folder / f"camera-{i}.jpg"), 0) for i in range(count)]
    for path, _ in photos:
        photo = Image.new("RGB", (4 * tile[0], 4 * tile[1]))
        for i, chosen in enumerate(rng.integers(len(samples), size=16)):
            pixels = np.asarray(ImageOps.fit(pil_loader(samples[chosen][0]), tile)) + grain
            part = Image.fromarray(pixels.clip(0, 255).astype(np.uint8))
            photo.paste(part, (i % 4 * tile[0], i // 4 * tile[1]))
        photo.save(path, quality=92, subsampling="4:2:0")
    return photos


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
    arguments = parse_arguments(__doc__, rounds=4)
    samples, settings = list_samples(arguments.folder), (arguments.workers, arguments.rounds)
    print(HEADER)
    with empty_cache(), tempfile.TemporaryDirectory() as scratch:
        compare_with_first_epoch(TRAIN, samples, *settings)
        for workload in (TRAIN_FLOAT, EVALUATE, *TENSOR_FIRST):
            compare(workload.title, workload, samples, *settings)
        smaller = resaved(samples, Path(scratch))
        compare("crop and flip, re-saved at quality 75, 4:2:0", TRAIN, smaller, *settings)
        mixed = partly_progressive(samples, Path(scratch))
        compare("crop and flip, a tenth progressive", TRAIN, mixed, *settings)
        # Each of DataLoader's workers gets a batch of its own.
        large = camera_photos(samples, Path(scratch), 4 * max(arguments.workers, 1))
        compare_with_first_epoch(LARGE, large, *settings, batch_size=4)
        compare_start(arguments.folder, *settings)


if __name__ == "__main__":
    main()

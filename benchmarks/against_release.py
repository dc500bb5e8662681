"""Times this checkout beside another one, in turns, on the work of the other benchmarks.

Usage: python benchmarks/against_release.py FOLDER OTHER [--workers N] [--rounds N] [--only WORD]

OTHER is a folder from which the other stoker can be imported, such as one that
`pip install --no-deps --target OTHER path/to/clone` has filled. Each runs in a process of its own,
and only the public names are used.
"""

import argparse
import multiprocessing
import os
import statistics
import sys
import tempfile
import time
from collections.abc import Callable
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any

import numpy as np
import torch
from PIL import Image
from timm.data import create_transform
from torch.utils.data import TensorDataset
from torchvision import transforms as T
from torchvision.datasets import ImageFolder

SECONDS = 0.5
FIRST_EPOCH = "Crop and flip, first epoch"
CROP = [T.RandomResizedCrop(224), T.RandomHorizontalFlip()]
CENTRE = [T.Resize(256), T.CenterCrop(224)]
NORMALISE = [T.ToTensor(), T.Normalize((0.485, 0.456, 0.406), (0.229, 0.224, 0.225))]


class OwnDataset(torch.utils.data.Dataset[Any]):
    def __init__(self, load: Callable[[int], Any], size: int) -> None:
        self.load, self.size = load, size

    def __len__(self) -> int:
        return self.size

    def __getitem__(self, index: int) -> Any:
        return self.load(index), index


def workloads(folder: Path, workers: int) -> dict[str, Callable[[], Any]]:
    import stoker

    def photos(steps: list[Any], times: int = 1, **options: Any) -> Callable[[], Any]:
        dataset = ImageFolder(folder, T.Compose(steps))
        dataset.samples *= times
        return loader(dataset, **options)

    def loader(dataset: Any, size: int = 64, **options: Any) -> Callable[[], Any]:
        options = {"shuffle": True, "num_workers": workers, **options}
        return lambda: stoker.Loader(dataset, size, persistent_workers=True, **options)

    paths, floats = [path for path, _ in ImageFolder(folder).samples], T.Compose(CROP + NORMALISE)
    timm = create_transform(
        224, is_training=True, interpolation="bicubic", auto_augment="rand-m9-mstd0.5", re_prob=0.2
    )
    pixels = np.random.default_rng(0).integers(0, 256, (50_000, 32, 32, 3), np.uint8)
    cifar = stoker.sources.Arrays(pixels, np.arange(50_000) % 10)
    cifar_steps = [T.RandomCrop(32, 4), T.RandomHorizontalFlip(), *NORMALISE]
    rows = TensorDataset(torch.rand(100_000, 100), torch.arange(100_000))
    kept = {"times": 4, "cache": "transformed", "shuffle": False}
    return {
        "Crop and flip": photos([*CROP, T.PILToTensor()]),
        FIRST_EPOCH: photos([*CROP, T.PILToTensor()]),
        "Crop and flip, float32": photos(CROP + NORMALISE),
        "Centre crop": photos([*CENTRE, T.PILToTensor()]),
        "Colour jitter": photos([*CROP, T.ColorJitter(0.4, 0.4, 0.4, 0.2), *NORMALISE]),
        "timm's recipe": photos(timm.transforms),
        "CIFAR in memory": loader(cifar, 512, transform=cifar_steps),
        **{
            f"Cache '{level}'": photos([*CROP, T.PILToTensor()], 4, cache=level)
            for level in ("encoded", "coefficients", "decoded")
        },
        "Cache 'transformed'": photos([*CENTRE, T.PILToTensor()], **kept),
        "Cache 'transformed', a lambda": photos([*CENTRE, T.PILToTensor(), lambda x: x], **kept),
        "A lambda last": photos([*CROP, T.PILToTensor(), lambda x: 255 - x], 4),
        "A lambda in the middle": photos([*CROP, lambda x: x.rotate(180), *NORMALISE], 4),
        "A Dataset with Pillow": loader(
            OwnDataset(lambda i: floats(Image.open(paths[i]).convert("RGB")), len(paths))
        ),
        "A Dataset with stoker.decode": loader(
            OwnDataset(lambda i: stoker.decode(paths[i % len(paths)], floats), 4 * len(paths))
        ),
        "A Dataset with no images": loader(OwnDataset(lambda i: torch.zeros(8), 8192)),
        "TensorDataset": loader(rows, 256),
    }


def rate(loader: Any, seconds: float) -> float:
    count, start = 0, time.perf_counter()
    while count == 0 or time.perf_counter() - start < seconds:
        count += sum(len(images) for images, _ in loader)
    return count / (time.perf_counter() - start)


def serve(package: Path, folder: Path, workers: int, requests: Connection) -> None:
    """Answers each title with one timing of that work."""
    sys.path.insert(0, str(package))
    multiprocessing.set_start_method("fork", force=True)
    makers, current, loader = workloads(folder, workers), "", None
    requests.send(list(makers))
    with tempfile.TemporaryDirectory() as scratch:
        while title := requests.recv():
            if title != current or title == FIRST_EPOCH:
                if loader is not None:
                    loader.close()
                os.environ["STOKER_CACHE_DIR"] = tempfile.mkdtemp(dir=scratch)
                current, loader = title, makers[title]()
            if title != FIRST_EPOCH:
                rate(loader, 0)  # This uses up the batches that were made while it was idle.
            requests.send(rate(loader, 0 if title == FIRST_EPOCH else SECONDS))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path, help="of class folders")
    parser.add_argument("other", type=Path)
    parser.add_argument("--workers", type=int, default=2)
    parser.add_argument("--rounds", type=int, default=9)
    parser.add_argument("--only", default="", help="a word in the titles to run")
    arguments = parser.parse_args()
    sides = []
    for package in (arguments.other, Path(__file__).resolve().parents[1] / "src"):
        ours, theirs = multiprocessing.Pipe()
        settings = (package, arguments.folder, arguments.workers, theirs)
        multiprocessing.get_context("spawn").Process(target=serve, args=settings).start()
        theirs.close()
        sides.append(ours)

    def timed(side: Connection, title: str) -> float:
        time.sleep(0.05)  # The other side finishes the batches that it makes ahead.
        side.send(title)
        return float(side.recv())

    titles, _ = (side.recv() for side in sides)
    print("| Work | The other | This | Ratio | Quartiles |\n|---|--:|--:|--:|--:|")
    for title in (title for title in titles if arguments.only in title):
        pairs = [[timed(side, title) for side in sides] for _ in range(arguments.rounds)]
        other, this = map(statistics.median, zip(*pairs, strict=True))
        low, ratio, high = statistics.quantiles([ours / theirs for theirs, ours in pairs])
        figures = f"{other:,.0f} | {this:,.0f} | {ratio:.2f} | {low:.2f} to {high:.2f}"
        print(f"| {title} | {figures} |", flush=True)
    for side in sides:
        side.send("")


if __name__ == "__main__":
    main()

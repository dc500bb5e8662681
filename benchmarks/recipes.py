"""Whole augmentation recipes beside DataLoader, and CIFAR beside batched torch code.

Usage: python benchmarks/recipes.py FOLDER [--workers N] [--rounds N]
"""

from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from typing import Any

import numpy as np
import torch
from compare import HEADER, compare, parse_arguments, report
from PIL import Image
from standard import CROP_AND_FLIP, list_samples
from timm.data import create_transform
from torch.utils.data import DataLoader
from torchvision import transforms as T
from torchvision.datasets import CIFAR10

import stoker
from stoker._cli.timing import empty_cache, medians, steady_rate
from stoker._cli.workloads import NORMALISE, Samples, Workload

CIFAR_IMAGES, CIFAR_BATCH, SIDE, PADDING = 50_000, 512, 32, 4

JITTER = Workload("colour jitter", (*CROP_AND_FLIP, T.ColorJitter(0.4, 0.4, 0.4, 0.2), *NORMALISE))
TIMM = Workload(
    "timm's RandAugment recipe",
    create_transform(
        224,
        is_training=True,
        interpolation="bicubic",
        auto_augment="rand-m9-mstd0.5",
        re_prob=0.2,
        re_mode="pixel",
    ).transforms,
)

Batch = tuple[torch.Tensor, Any]


class Epochs:
    def __init__(self, epoch: Callable[[], Iterator[Batch]]) -> None:
        self._epoch = epoch

    def __iter__(self) -> Iterator[Batch]:
        return self._epoch()


def small_images(samples: Samples) -> CIFAR10:
    """torchvision's own class, filled with the photos at CIFAR's size and number."""
    pictures = [Image.open(path).convert("RGB").resize((SIDE, SIDE)) for path, _ in samples]
    dataset = CIFAR10.__new__(CIFAR10)
    dataset.data = np.resize(np.stack(pictures), (CIFAR_IMAGES, SIDE, SIDE, 3))
    dataset.targets = [index % 10 for index in range(CIFAR_IMAGES)]
    dataset.transform = T.Compose(
        [T.RandomCrop(SIDE, PADDING), T.RandomHorizontalFlip(), *NORMALISE]
    )
    dataset.target_transform = None
    return dataset


def batched_gather(dataset: CIFAR10) -> Iterable[Batch]:
    """Keeps the padded bytes and their mirror images, and gathers a batch's windows in one step."""
    padded = torch.nn.functional.pad(
        torch.from_numpy(dataset.data).permute(0, 3, 1, 2), [PADDING] * 4
    )
    both = torch.cat([padded, padded.flip(-1)]).contiguous()
    windows = both.unfold(2, SIDE, 1).unfold(3, SIDE, 1).permute(0, 2, 3, 1, 4, 5)
    labels = torch.tensor(dataset.targets)
    mean, std = (255 * torch.tensor(v).view(3, 1, 1) for v in (NORMALISE[1].mean, NORMALISE[1].std))

    def epoch() -> Iterator[Batch]:
        for rows in torch.randperm(len(labels)).split(CIFAR_BATCH):
            top, left = torch.randint(2 * PADDING + 1, (2, len(rows)))
            flipped = torch.randint(2, (len(rows),))
            images = windows[rows + len(labels) * flipped, top, left]
            yield images.float().sub_(mean).mul_(1 / std), labels[rows]

    return Epochs(epoch)


def just_writing(workers: int) -> Iterable[Batch]:
    """Fills an epoch's worth of float32 batches with a constant, in as few buffers as stoker's."""
    buffers = [np.empty((CIFAR_BATCH, 3, SIDE, SIDE), np.float32) for _ in range(4)]
    pool = ThreadPoolExecutor(workers)

    def fill(worker: int) -> None:
        for step in range(CIFAR_IMAGES // CIFAR_BATCH):
            np.array_split(buffers[step % len(buffers)], workers)[worker].fill(1.5)

    def epoch() -> Iterator[Batch]:
        list(pool.map(fill, range(workers)))
        return iter([(torch.from_numpy(buffers[0]), None)] * (CIFAR_IMAGES // CIFAR_BATCH))

    return Epochs(epoch)


def compare_cifar(samples: Samples, workers: int, rounds: int) -> None:
    torch.set_num_threads(workers)
    dataset = small_images(samples)
    options = {"batch_size": CIFAR_BATCH, "shuffle": True, "num_workers": workers}
    # Its rate does not depend on the length, and whole epochs of it take long.
    shorter = torch.utils.data.Subset(dataset, range(20 * CIFAR_BATCH))
    peers = {
        "DataLoader": DataLoader(shorter, persistent_workers=True, **options),
        "batched torch gather": batched_gather(dataset),
        "just writing the output": just_writing(workers),
    }
    loaders = peers | {"ours": stoker.Loader(dataset, **options)}
    rates = medians(
        {name: partial(steady_rate, loader) for name, loader in loaders.items()}, rounds
    )
    for name in peers:
        report("CIFAR in memory", name, rates[name], rates["ours"])


def main() -> None:
    arguments = parse_arguments(__doc__)
    samples, settings = list_samples(arguments.folder), (arguments.workers, arguments.rounds)
    print(HEADER)
    with empty_cache():
        for workload in (JITTER, TIMM):
            compare(workload.title, workload, samples, *settings)
        compare_cifar(samples, *settings)


if __name__ == "__main__":
    main()

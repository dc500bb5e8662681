"""The workloads, and the facts about them that every loader is set up from."""

import math
import random
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from recipes import CIFAR_BATCH, small_images
from torch.utils.data import DataLoader, Subset
from torchvision.datasets import CIFAR10

from stoker._cli.workloads import NORMALISE, Samples

WORKLOADS = {
    "W1": "crop and flip",
    "W1f": "normalised",
    "W2": "centre crop",
    "W3": "RandAugment",
    "W4": "colour jitter",
    "W5": "CIFAR",
}
SIDE, RESIZED = 224, 256
JITTER, HUE = 0.4, 0.2
RAND_AUGMENT = "rand-m9-mstd0.5"
MEAN, STD = 255 * np.float32([NORMALISE[1].mean, NORMALISE[1].std])

Box = tuple[int, int, int, int]  # Left, top, width, height.


@dataclass(frozen=True)
class Job:
    workload: str
    samples: Samples
    workers: int
    scratch: Path  # For a loader's own format. Jobs share it.

    @property
    def batch_size(self) -> int:
        return CIFAR_BATCH if self.workload == "W5" else 64

    @property
    def shuffle(self) -> bool:
        return self.workload != "W2"

    @property
    def normalised(self) -> bool:
        return self.workload in ("W1f", "W4", "W5")

    def cifar(self) -> CIFAR10:
        return small_images(self.samples[:64])

    def stored(self, suffix: str) -> Path:
        """Where these samples go in a loader's own format."""
        return self.scratch / f"{'cifar' if self.workload == 'W5' else len(self.samples)}.{suffix}"

    def dataloader(self, dataset: Any) -> DataLoader[Any]:
        if self.workload == "W5":  # Whole epochs take long, and give the same rate.
            dataset = Subset(dataset, range(8 * self.batch_size))
        options = {"num_workers": self.workers, "persistent_workers": True}
        return DataLoader(dataset, self.batch_size, self.shuffle, **options)


def random_box(columns: int, rows: int) -> Box:
    """Drawn as RandomResizedCrop draws, without torch's overhead."""
    for _ in range(10):
        side = math.sqrt(rows * columns * random.uniform(0.08, 1))
        stretch = (4 / 3) ** random.uniform(-0.5, 0.5)
        width, height = round(side * stretch), round(side / stretch)
        if 0 < width <= columns and 0 < height <= rows:
            left, top = random.randint(0, columns - width), random.randint(0, rows - height)
            return left, top, width, height
    width, height = min(columns, rows * 4 // 3), min(rows, columns * 4 // 3)
    return (columns - width) // 2, (rows - height) // 2, width, height


def centre_crop(columns: int, rows: int) -> tuple[tuple[int, int], tuple[int, int]]:
    """W2 as torchvision rounds it: the size after resizing and the crop's corner, as (x, y)."""
    width, height = (RESIZED * side // min(columns, rows) for side in (columns, rows))
    return (width, height), (round((width - SIDE) / 2), round((height - SIDE) / 2))

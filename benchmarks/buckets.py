"""Aspect buckets of about 512 x 512, beside the sampler and Pillow code of a diffusion script.

Usage: python benchmarks/buckets.py FOLDER [--workers N] [--rounds N]
"""

import math
import random
import tempfile
from collections import defaultdict
from collections.abc import Iterator
from functools import partial
from pathlib import Path

import torch
from compare import HEADER, parse_arguments, report
from PIL import Image
from standard import list_samples
from torch.utils.data import DataLoader, Dataset, Sampler
from torchvision import transforms as T
from torchvision.datasets.folder import pil_loader

import stoker
from stoker._cli.timing import empty_cache, medians, steady_rate
from stoker._cli.workloads import Samples

BATCH_SIZE = 8
SIZES = stoker.AspectBuckets.sizes_for(512 * 512, 64)
FINISH = [T.RandomHorizontalFlip(), T.ToTensor(), T.Normalize([0.5], [0.5])]
LARGE_PHOTOS, LARGE_SIDE = 128, 1024

Key = tuple[int, tuple[int, int]]  # an index and its bucket's size


class BucketSampler(Sampler[list[Key]]):
    def __init__(self, samples: Samples) -> None:
        self.buckets = defaultdict(list)
        for index, (path, _) in enumerate(samples):
            with Image.open(path) as image:
                ratio = image.height / image.width
            size = min(SIZES, key=lambda size: abs(math.log(size[0] / size[1] / ratio)))
            self.buckets[size].append((index, size))

    def __iter__(self) -> Iterator[list[Key]]:
        batches = []
        for keys in self.buckets.values():
            random.shuffle(keys)
            batches += [keys[at : at + BATCH_SIZE] for at in range(0, len(keys), BATCH_SIZE)]
        random.shuffle(batches)
        return iter(batches)


class BucketDataset(Dataset[tuple[torch.Tensor, int]]):
    def __init__(self, samples: Samples, interpolation: str) -> None:
        self.samples = samples
        self.filter = Image.Resampling[interpolation.upper()]
        self.finish = T.Compose(FINISH)

    def __getitem__(self, key: Key) -> tuple[torch.Tensor, int]:
        index, (height, width) = key
        path, label = self.samples[index]
        image = Image.open(path).convert("RGB")
        scale = max(height / image.height, width / image.width)
        image = image.resize((round(image.width * scale), round(image.height * scale)), self.filter)
        top, left = random.randint(0, image.height - height), random.randint(0, image.width - width)
        return self.finish(image.crop((left, top, left + width, top + height))), label


def enlarged(samples: Samples, folder: Path) -> Samples:
    """Photos of the size that diffusion datasets have, which are scaled down to their buckets."""
    copies = []
    for number, (path, _) in enumerate(samples[:: -(-len(samples) // LARGE_PHOTOS)]):
        copies.append((str(folder / f"{number}.jpg"), -1))
        T.Resize(LARGE_SIDE)(pil_loader(path)).save(copies[-1][0], quality=90)
    return copies


def loaders(
    folder: Path, samples: Samples, interpolation: str, workers: int
) -> dict[str, DataLoader | stoker.Loader]:
    options = {"num_workers": workers, "persistent_workers": True}
    dataset = BucketDataset(samples, interpolation)
    resize = stoker.ops.ResizeToBucket("random", interpolation=interpolation)
    buckets = stoker.AspectBuckets(BATCH_SIZE, SIZES)
    return {
        "theirs": DataLoader(dataset, batch_sampler=BucketSampler(samples), **options),
        "ours": stoker.Loader(folder, buckets, True, transform=[resize, *FINISH], **options),
    }


def main() -> None:
    arguments = parse_arguments(__doc__, rounds=5)
    samples = list_samples(arguments.folder)
    print(HEADER)
    with empty_cache(), tempfile.TemporaryDirectory() as scratch:
        large = enlarged(samples, Path(scratch))
        for title, folder, files, interpolation in [
            ("the photos as they are", arguments.folder, samples, "bilinear"),
            ("the photos as they are", arguments.folder, samples, "lanczos"),
            (f"{LARGE_SIDE} pixels on the short side", Path(scratch), large, "lanczos"),
        ]:
            both = loaders(folder, files, interpolation, arguments.workers)
            measurements = {name: partial(steady_rate, loader) for name, loader in both.items()}
            rates = medians(measurements, arguments.rounds)
            report(f"buckets, {interpolation}, {title}", "DataLoader", *rates.values())


if __name__ == "__main__":
    main()

"""PNG photos, and JPEG photos with PNG masks in the user's own Dataset, beside other loaders.

Usage: python benchmarks/png.py FOLDER [--workers N] [--rounds N]

The PNG files are FOLDER's photos as Pillow saves them. DALI is left out unless it is installed.
"""

import importlib.util
import tempfile
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path
from typing import Any

import albumentations as A
import cv2
import numpy as np
from compare import BATCH_SIZE, HEADER, parse_arguments, report
from mask_recipes import IGNORED, MEAN, STD, Pairs, Recipes
from PIL import Image, ImageFilter
from recipes import Epochs
from standard import TRAIN, list_samples
from torch.utils.data import DataLoader, Dataset
from torchvision.datasets.folder import pil_loader
from torchvision.transforms import Compose

import stoker
from stoker._cli.timing import empty_cache, first_epoch_rate, medians, steady_rate
from stoker._cli.workloads import Samples

PAIRS, PAIRS_A_BATCH = 128, 16


def as_png(samples: Samples, folder: Path) -> Samples:
    copies = [(str(folder / f"{i}.png"), label) for i, (_, label) in enumerate(samples)]
    with ThreadPoolExecutor() as pool:
        list(pool.map(lambda old, new: pil_loader(old[0]).save(new[0]), samples, copies))
    return copies


def with_masks(samples: Samples, folder: Path) -> list[tuple[Path, Path]]:
    """Gives each photo a palette mask of a few regions, which takes a few kB as Pascal VOC's do."""
    pairs = [(Path(path), folder / f"mask {i}.png") for i, (path, _) in enumerate(samples)]
    for photo, path in pairs:
        smooth = pil_loader(photo).convert("L").filter(ImageFilter.GaussianBlur(12))
        mask = smooth.point(lambda level: level // 48)
        mask.putpalette(bytes(range(256)) * 3)
        mask.save(path)
    return pairs


class WithOpenCV(Dataset[Any]):
    """Reads a photo, and a mask if the target is a path, for albumentations."""

    def __init__(self, samples: list[Any], steps: list[Any]) -> None:
        self.samples, self.transform = samples, A.Compose([*steps, A.ToTensorV2()])

    def __len__(self) -> int:
        return len(self.samples)

    def __getitem__(self, index: int) -> Any:
        path, target = self.samples[index]
        image = cv2.imread(str(path), cv2.IMREAD_COLOR_RGB | cv2.IMREAD_IGNORE_ORIENTATION)
        if not isinstance(target, Path):
            return self.transform(image=image)["image"], target
        made = self.transform(image=image, mask=np.array(Image.open(target)))
        return made["image"], made["mask"].long()


def dali(samples: Samples, workers: int) -> Epochs:
    from rivals.dali import make
    from rivals.job import Job

    return make(Job("W1", samples, workers, Path()))


def compare_photos(samples: Samples, workers: int, rounds: int) -> None:
    options = {"batch_size": BATCH_SIZE, "shuffle": True, "num_workers": workers}
    options["persistent_workers"] = True
    theirs = partial(DataLoader, **options)
    crop_and_flip = [A.RandomResizedCrop((224, 224)), A.HorizontalFlip()]
    peers = {
        "DataLoader": TRAIN.dataloader(samples, BATCH_SIZE, workers),
        "albumentations": theirs(WithOpenCV(samples, crop_and_flip)),
    }
    if importlib.util.find_spec("nvidia") and importlib.util.find_spec("nvidia.dali"):
        peers["DALI on the CPU"] = dali(samples, workers)
    make_ours = partial(TRAIN.stoker, samples, BATCH_SIZE, workers)
    own = stoker.Loader(Photos(samples), **options)
    loaders = {**peers, "ours": make_ours(), "own": own}
    measurements = {name: partial(steady_rate, each) for name, each in loaders.items()}
    rates = medians({**measurements, "first": partial(first_epoch_rate, make_ours)}, rounds)
    for peer in peers:
        report("PNG photos, crop and flip", peer, rates[peer], rates["ours"])
    report("the same, first epoch with no index", "DataLoader", rates["DataLoader"], rates["first"])
    report("the same in the user's own Dataset", "DataLoader", rates["DataLoader"], rates["own"])


class Photos(Dataset[Any]):
    def __init__(self, samples: Samples) -> None:
        self.samples, self.transform = samples, Compose(TRAIN.steps)

    def __len__(self) -> int:
        return len(self.samples)

    def __getitem__(self, index: int) -> Any:
        path, label = self.samples[index]
        return self.transform(Image.open(path).convert("RGB")), label


def compare_pairs(pairs: list[tuple[Path, Path]], workers: int, rounds: int) -> None:
    options = {"batch_size": PAIRS_A_BATCH, "shuffle": True, "num_workers": workers}
    options["persistent_workers"] = True
    theirs = partial(DataLoader, **options)
    recipes = Recipes()
    steps = [
        A.SmallestMaxSize(list(range(*recipes.sides))),
        A.HorizontalFlip(),
        A.RandomCrop(recipes.crop, recipes.crop, pad_if_needed=True, fill_mask=IGNORED),
        A.Normalize(MEAN, STD),
    ]
    for number, (name, work) in enumerate(recipes.ways.items()):
        with stoker.Loader(Pairs(pairs, work), **options) as ours:
            loaders = {"DataLoader": theirs(Pairs(pairs, work)), "ours": ours}
            if number == 0:
                loaders["albumentations"] = theirs(WithOpenCV(pairs, steps))
            rates = medians({k: partial(steady_rate, v, 0.5) for k, v in loaders.items()}, rounds)
        for peer in sorted(loaders.keys() - {"ours"}):
            report(f"own Dataset with masks, {name}", peer, rates[peer], rates["ours"])


def main() -> None:
    arguments = parse_arguments(__doc__, rounds=3)
    samples, settings = list_samples(arguments.folder, 256), (arguments.workers, arguments.rounds)
    cv2.setNumThreads(0)
    print(HEADER)
    with empty_cache(), tempfile.TemporaryDirectory() as scratch:
        compare_photos(as_png(samples, Path(scratch)), *settings)
        compare_pairs(with_masks(samples[:PAIRS], Path(scratch)), *settings)


if __name__ == "__main__":
    main()

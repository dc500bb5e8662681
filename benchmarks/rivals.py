"""Other fast JPEG loaders, each set up for a random resized crop to 224 and a flip.

None of them gives torchvision's pixels. A rival that is not installed is left out.
"""

import importlib.util
import math
import multiprocessing
import os
import random
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch.utils.data import BatchSampler, DataLoader, RandomSampler
from torchvision.datasets.folder import pil_loader

from stoker.cli.workloads import Samples

SIDE = 224
Rival = Callable[[Samples, int, int, Path], Iterable[Any]]


def installed() -> dict[str, Rival]:
    rivals = {"cv2": ("OpenCV loop", opencv), "ffcv": ("FFCV", ffcv), "nvidia.dali": ("DALI", dali)}
    return dict(rival for module, rival in rivals.items() if _is_installed(module))


def _is_installed(module: str) -> bool:
    try:
        return importlib.util.find_spec(module) is not None
    except ModuleNotFoundError:
        return False


class _OpenCvBatches(torch.utils.data.Dataset):
    """Fills whole batches and resizes without antialiasing: OpenCV at its fastest."""

    def __init__(self, samples: Samples) -> None:
        self.samples = samples

    def __getitem__(self, indices: list[int]) -> tuple[np.ndarray, list[int]]:
        import cv2

        cv2.setNumThreads(1)
        batch = np.empty((len(indices), SIDE, SIDE, 3), np.uint8)
        for slot, index in zip(batch, indices, strict=True):
            flags = cv2.IMREAD_COLOR_RGB | cv2.IMREAD_IGNORE_ORIENTATION
            cv2.resize(_random_crop(cv2.imread(self.samples[index][0], flags)), (SIDE, SIDE), slot)
            if random.getrandbits(1):
                cv2.flip(slot, 1, slot)
        return batch, [self.samples[index][1] for index in indices]


def _random_crop(image: np.ndarray) -> np.ndarray:
    rows, columns = image.shape[:2]
    for _ in range(10):
        side = math.sqrt(rows * columns * random.uniform(0.08, 1))
        stretch = (4 / 3) ** random.uniform(-0.5, 0.5)
        height, width = round(side / stretch), round(side * stretch)
        if 0 < height <= rows and 0 < width <= columns:
            top, left = random.randint(0, rows - height), random.randint(0, columns - width)
            return image[top : top + height, left : left + width]
    return image


def opencv(samples: Samples, batch_size: int, workers: int, scratch: Path) -> Iterable[Any]:
    batches = BatchSampler(RandomSampler(samples), batch_size, drop_last=False)
    return DataLoader(
        _OpenCvBatches(samples), None, sampler=batches, num_workers=workers, persistent_workers=True
    )


def _write_beton(samples: Samples, path: str, mode: str) -> None:
    from ffcv.fields import IntField, RGBImageField
    from ffcv.writer import DatasetWriter

    fields = {"image": RGBImageField(write_mode=mode, jpeg_quality=90), "label": IntField()}
    images = {name: pil_loader(name) for name in dict(samples)}
    decoded = [(images[name], label) for name, label in samples]
    largest = max(3 * image.width * image.height for image, _ in decoded)
    page_size = max(1 << 23, 1 << largest.bit_length())
    DatasetWriter(path, fields, page_size, num_workers=1).from_indexed_dataset(decoded)
    os._exit(0)  # FFCV's writer keeps a process from exiting normally.


def ffcv(
    samples: Samples, batch_size: int, workers: int, scratch: Path, mode: str = "jpg"
) -> Iterable[Any]:
    """From its own format, which has the images "raw", or re-encoded at quality 90."""
    from ffcv import transforms
    from ffcv.fields.decoders import IntDecoder, RandomResizedCropRGBImageDecoder
    from ffcv.loader import Loader, OrderOption

    path = str(scratch / f"{mode}.beton")
    writer = multiprocessing.get_context("fork").Process(
        target=_write_beton, args=(samples, path, mode)
    )
    writer.start()
    writer.join()
    crop = RandomResizedCropRGBImageDecoder((SIDE, SIDE))
    pipelines = {
        "image": [crop, transforms.RandomHorizontalFlip(), transforms.ToTensor()],
        "label": [IntDecoder(), transforms.ToTensor()],
    }
    return Loader(
        path, batch_size, workers, order=OrderOption.RANDOM, pipelines=pipelines, drop_last=False
    )


class _DaliEpochs:
    def __init__(self, pipeline: Any, steps: int) -> None:
        self.pipeline = pipeline
        self.steps = steps

    def __iter__(self) -> Iterator[Any]:
        return (self.pipeline.run() for _ in range(self.steps))


def dali(samples: Samples, batch_size: int, workers: int, scratch: Path) -> Iterable[Any]:
    """On the CPU, decoding only the crop, and without the copy into torch tensors."""
    from nvidia.dali import Pipeline, fn

    files, labels = map(list, zip(*samples, strict=True))
    pipeline = Pipeline(batch_size, workers, device_id=None)
    with pipeline:
        encoded, targets = fn.readers.file(files=files, labels=labels, shuffle_after_epoch=True)
        crops = fn.decoders.image_random_crop(encoded, random_area=[0.08, 1])
        resized = fn.resize(crops, size=[SIDE, SIDE])
        pipeline.set_outputs(fn.flip(resized, horizontal=fn.random.coin_flip()), targets)
    return _DaliEpochs(pipeline, math.ceil(len(samples) / batch_size))

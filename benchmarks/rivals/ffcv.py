"""FFCV, from its own format: full-size images, raw or encoded again at quality 90.

Its colour jitter has no hue.
"""

import multiprocessing
import os
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import numpy as np
from ffcv import transforms
from ffcv.fields import IntField, RGBImageField, decoders
from ffcv.loader import Loader, OrderOption
from ffcv.writer import DatasetWriter
from recipes import PADDING
from torchvision.datasets.folder import pil_loader

from rivals.job import JITTER, MEAN, RESIZED, SIDE, STD, Job


def _pixels(job: Job) -> list[tuple[np.ndarray, int]]:
    if job.workload == "W5":
        cifar = job.cifar()
        return list(zip(cifar.data, cifar.targets, strict=True))
    images = {name: np.array(pil_loader(name)) for name in dict(job.samples)}
    return [(images[name], label) for name, label in job.samples]


def _write(job: Job, mode: str, path: Path) -> None:
    pixels, draft = _pixels(job), path.with_suffix(".draft")
    fields = {"image": RGBImageField(write_mode=mode, jpeg_quality=90), "label": IntField()}
    largest = max(image.nbytes for image, _ in pixels)
    page_size = max(1 << 23, 1 << largest.bit_length())  # A sample cannot span pages.
    DatasetWriter(str(draft), fields, page_size, job.workers).from_indexed_dataset(pixels)
    draft.rename(path)
    os._exit(0)  # FFCV's writer keeps a process from exiting normally.


def _beton(job: Job, mode: str) -> Path:
    path = job.stored(f"{mode}.beton")
    if not path.exists():
        writer = multiprocessing.get_context("fork").Process(target=_write, args=(job, mode, path))
        writer.start()
        writer.join()
    return path


def _steps(job: Job) -> list[Any]:
    if job.workload == "W2":
        return [decoders.CenterCropRGBImageDecoder((SIDE, SIDE), SIDE / RESIZED)]
    if job.workload == "W5":
        steps = [decoders.SimpleRGBImageDecoder(), transforms.RandomTranslate(PADDING)]
    else:
        steps = [decoders.RandomResizedCropRGBImageDecoder((SIDE, SIDE))]
    steps.append(transforms.RandomHorizontalFlip())
    if job.workload == "W4":
        kinds = transforms.RandomBrightness, transforms.RandomContrast, transforms.RandomSaturation
        steps += [kind(JITTER, p=1) for kind in kinds]
    if job.normalised:
        steps.append(transforms.NormalizeImage(MEAN, STD, np.float32))
    return steps


def make(job: Job, decoded: bool = False) -> Iterable[Any]:
    return Loader(
        str(_beton(job, "raw" if decoded else "jpg")),
        job.batch_size,
        job.workers,
        order=OrderOption.RANDOM if job.shuffle else OrderOption.SEQUENTIAL,
        pipelines={
            "image": [*_steps(job), transforms.ToTensor()],
            "label": [decoders.IntDecoder(), transforms.ToTensor()],
        },
        drop_last=False,
    )

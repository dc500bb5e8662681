"""What is measured of one loader on one job: its rate, and how far its pixels are from Pillow's."""

import itertools
import time
from collections.abc import Iterator
from typing import Any

import numpy as np
import torch
from recipes import SIDE as CIFAR_SIDE
from torchvision import transforms as T
from torchvision.datasets.folder import pil_loader

from rivals import Rival
from rivals.job import MEAN, RESIZED, SIDE, STD, Job

WARM_UP_BATCHES, COMPARED_BATCHES = 2, 4
MIN_SECONDS = 0.75


def pillows_pixels(job: Job) -> np.ndarray:
    """W2 of the first images, as (image, row, column, channel)."""
    crop = T.Compose([T.Resize(RESIZED), T.CenterCrop(SIDE)])
    samples = job.samples[: COMPARED_BATCHES * job.batch_size]
    return np.stack([crop(pil_loader(path)) for path, _ in samples])


def trial(rival: Rival, job: Job, rounds: int, reference: np.ndarray | None) -> Iterator[Any]:
    """Yields None when warm, then each round's images a second, then the distance or None.

    A round goes on from the batch where the last one stopped, and stops at that place in a later
    epoch. It so holds whole epochs' work, their starts included.
    """
    torch.set_num_threads(1)
    loader = rival.loader(job)
    batches = (batch for _ in itertools.count() for batch in enumerate(loader))
    kept = []
    for _ in range(WARM_UP_BATCHES if reference is None else COMPARED_BATCHES):
        place, (images, _) = next(batches)
        kept.append(_copied(images, job))
    yield None
    for _ in range(rounds):
        yield _rate(batches, place)
    yield None if reference is None else _distance(kept, reference)


def _rate(batches: Iterator[Any], place: int) -> float:
    count, start = 0, time.perf_counter()
    while True:
        step, (images, _) = next(batches)
        count += len(images)
        seconds = time.perf_counter() - start
        if step == place and seconds >= MIN_SECONDS:
            return count / seconds


def _copied(images: Any, job: Job) -> np.ndarray | None:
    """Checks the batch. Only W2's is copied: meanwhile, a loader could work ahead for free."""
    array = np.asarray(images.as_tensor() if hasattr(images, "as_tensor") else images)
    array = array.transpose(0, 2, 3, 1) if array.shape[1] == 3 else array
    side = CIFAR_SIDE if job.workload == "W5" else SIDE
    if array.shape[1:] != (side, side, 3) or (job.normalised and array.dtype != np.float32):
        raise ValueError(f"{job.workload} gave a batch of {array.shape} {array.dtype}")
    return array.copy("K") if job.workload == "W2" else None


def _distance(batches: list[np.ndarray], reference: np.ndarray) -> tuple[float, int]:
    """The mean and the most, in levels of 255."""
    gaps = [
        np.abs(_levels(image) - expected)
        for image, expected in zip(itertools.chain(*batches), reference, strict=False)
    ]
    return float(np.mean([gap.mean() for gap in gaps])), int(max(gap.max() for gap in gaps))


def _levels(image: np.ndarray) -> np.ndarray:
    return (image if image.dtype == np.uint8 else np.rint(image * STD + MEAN)).astype(np.int16)

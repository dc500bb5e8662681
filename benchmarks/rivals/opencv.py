"""OpenCV at its fastest: DataLoader's workers fill whole batches, and do not antialias."""

import random
from collections.abc import Iterable
from typing import Any

import cv2
import numpy as np
from recipes import PADDING
from recipes import SIDE as CIFAR_SIDE
from torch.utils.data import BatchSampler, DataLoader, Dataset, RandomSampler

from rivals.job import HUE, JITTER, MEAN, SIDE, STD, Job, centre_crop, random_box

_LEVELS = np.arange(256, dtype=np.float32)
_NORMALISED = (_LEVELS.reshape(1, 256, 1) - MEAN) / STD


def _factor() -> float:
    return random.uniform(1 - JITTER, 1 + JITTER)


def _brightness(image: np.ndarray) -> np.ndarray:
    return cv2.convertScaleAbs(image, alpha=_factor())


def _contrast(image: np.ndarray) -> np.ndarray:
    factor, grey = _factor(), np.dot(cv2.mean(image)[:3], (0.299, 0.587, 0.114))
    return cv2.addWeighted(image, factor, image, 0, (1 - factor) * grey)


def _saturation(image: np.ndarray) -> np.ndarray:
    factor, grey = _factor(), cv2.cvtColor(image, cv2.COLOR_RGB2GRAY)
    return cv2.addWeighted(image, factor, cv2.merge([grey] * 3), 1 - factor, 0)


def _hue(image: np.ndarray) -> np.ndarray:
    hsv = cv2.cvtColor(image, cv2.COLOR_RGB2HSV_FULL)
    hsv[..., 0] += round(256 * random.uniform(-HUE, HUE)) % 256  # Bytes wrap round, as hues do.
    return cv2.cvtColor(hsv, cv2.COLOR_HSV2RGB_FULL)


def _maybe_flipped(image: np.ndarray) -> np.ndarray:
    return cv2.flip(image, 1) if random.getrandbits(1) else image


def _photo(path: str, workload: str) -> np.ndarray:
    image = cv2.imread(path, cv2.IMREAD_COLOR_RGB | cv2.IMREAD_IGNORE_ORIENTATION)
    rows, columns, _ = image.shape
    if workload == "W2":
        size, (left, top) = centre_crop(columns, rows)
        return cv2.resize(image, size)[top : top + SIDE, left : left + SIDE]
    left, top, width, height = random_box(columns, rows)
    image = _maybe_flipped(cv2.resize(image[top : top + height, left : left + width], (SIDE, SIDE)))
    if workload == "W4":
        for change in random.sample([_brightness, _contrast, _saturation, _hue], 4):
            image = change(image)
    return image


def _shifted(padded: np.ndarray) -> np.ndarray:
    top, left = divmod(random.randrange((2 * PADDING + 1) ** 2), 2 * PADDING + 1)
    return _maybe_flipped(padded[top : top + CIFAR_SIDE, left : left + CIFAR_SIDE])


class _Batches(Dataset):
    def __init__(self, job: Job) -> None:
        self.job = job
        if job.workload == "W5":
            cifar, border = job.cifar(), (PADDING, PADDING)
            self.inputs = np.pad(cifar.data, [(0, 0), border, border, (0, 0)])
            self.labels, self.side = np.array(cifar.targets), CIFAR_SIDE
        else:
            self.inputs = [path for path, _ in job.samples]
            self.labels, self.side = np.array([label for _, label in job.samples]), SIDE

    def __getitem__(self, indices: list[int]) -> tuple[np.ndarray, np.ndarray]:
        workload, normalised = self.job.workload, self.job.normalised
        shape = (len(indices), self.side, self.side, 3)
        batch = np.empty(shape, np.float32 if normalised else np.uint8)
        for slot, index in zip(batch, indices, strict=True):
            given = self.inputs[index]
            image = _shifted(given) if workload == "W5" else _photo(given, workload)
            if normalised:
                cv2.LUT(image, _NORMALISED, slot)
            else:
                np.copyto(slot, image)
        return batch, self.labels[indices]


def make(job: Job) -> Iterable[Any]:
    cv2.setNumThreads(1)
    batches = _Batches(job)
    order = range(len(batches.labels))
    sampler = BatchSampler(RandomSampler(order) if job.shuffle else order, job.batch_size, False)
    return DataLoader(
        batches, None, sampler=sampler, num_workers=job.workers, persistent_workers=True
    )

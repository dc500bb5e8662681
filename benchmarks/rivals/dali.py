"""NVIDIA DALI on the CPU. It decodes only the crop, and is spared the copy into torch tensors.

W3 is its own RandAugment, and W4 is `color_twist`: one matrix in place of four steps.
"""

import math
from collections.abc import Iterable, Iterator
from typing import Any

import numpy as np
from nvidia.dali import fn, pipeline_def, types
from nvidia.dali import math as dali_math
from nvidia.dali.auto_aug.rand_augment import rand_augment
from recipes import CIFAR_IMAGES, PADDING, Epochs
from recipes import SIDE as CIFAR_SIDE

from rivals.job import HUE, JITTER, MEAN, RESIZED, SIDE, STD, Job


def _flip_and_normalise(images: Any) -> Any:
    return fn.crop_mirror_normalize(
        images, mirror=fn.random.coin_flip(), mean=MEAN.tolist(), std=STD.tolist()
    )


def _centre_crop(encoded: Any) -> Any:
    """Decodes and resizes only the window, rounded as torchvision rounds it."""
    shape = fn.peek_image_shape(encoded, adjust_orientation=False, dtype=types.INT32)[:2]
    resized = shape * RESIZED // dali_math.min(shape[0], shape[1])
    spare = resized - SIDE
    corner = spare // 2 + (spare & (spare // 2) & 1)  # Halves go to even.
    scale = shape / resized
    start, end = corner * scale, (corner + SIDE) * scale
    # The filter reaches beyond the window.
    first = fn.cast(dali_math.max(start - scale - 1, 0), dtype=types.INT32)
    last = fn.cast(dali_math.min(end + scale + 1, shape), dtype=types.INT32)
    window = fn.decoders.image_slice(
        encoded, start=first, end=last, axes=[0, 1], adjust_orientation=False
    )
    return fn.resize(window, size=[SIDE, SIDE], roi_start=start - first, roi_end=end - first)


def _augmented(encoded: Any, job: Job) -> Any:
    crops = fn.decoders.image_random_crop(encoded, random_area=[0.08, 1], adjust_orientation=False)
    kernel = types.INTERP_CUBIC if job.workload == "W3" else types.INTERP_LINEAR
    images = fn.resize(crops, size=[SIDE, SIDE], interp_type=kernel)
    if job.workload == "W4":
        factors = {
            name: fn.random.uniform(range=[1 - JITTER, 1 + JITTER])
            for name in ("brightness", "contrast", "saturation")
        }
        degrees = fn.random.uniform(range=[-360 * HUE, 360 * HUE])
        images = fn.color_twist(images, hue=degrees, **factors)
    if job.normalised:
        return _flip_and_normalise(images)
    images = fn.flip(images, horizontal=fn.random.coin_flip())
    return rand_augment(images, n=2, m=9, shape=[SIDE, SIDE]) if job.workload == "W3" else images


def _photos(job: Job) -> tuple[Any, Any]:
    files, labels = [path for path, _ in job.samples], [label for _, label in job.samples]
    encoded, targets = fn.readers.file(files=files, labels=labels, shuffle_after_epoch=job.shuffle)
    return _centre_crop(encoded) if job.workload == "W2" else _augmented(encoded, job), targets


def _cifar(job: Job) -> tuple[Any, Any]:
    cifar = job.cifar()
    labels, generator = np.array(cifar.targets), np.random.default_rng()

    def draw() -> tuple[np.ndarray, np.ndarray]:
        rows = generator.integers(len(labels), size=job.batch_size)
        return cifar.data[rows], labels[rows]

    images, targets = fn.external_source(draw, num_outputs=2, layout=["HWC", ""])
    shifts = list(range(-PADDING, PADDING + 1))
    corner = fn.random.uniform(values=shifts, shape=[2], dtype=types.INT32)
    crops = fn.slice(
        images, start=corner, shape=[CIFAR_SIDE] * 2, axes=[0, 1], out_of_bounds_policy="pad"
    )
    return _flip_and_normalise(crops), targets


def make(job: Job) -> Iterable[Any]:
    graph, count = (_cifar, CIFAR_IMAGES) if job.workload == "W5" else (_photos, len(job.samples))
    pipeline = pipeline_def(
        graph,
        batch_size=job.batch_size,
        num_threads=job.workers,
        device_id=None,
        enable_conditionals=job.workload == "W3",
    )(job)

    def epoch() -> Iterator[Any]:
        for _ in range(math.ceil(count / job.batch_size)):
            yield pipeline.run()

    return Epochs(epoch)

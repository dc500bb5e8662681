"""stoker, given the datasets and transforms that torchvision and timm are given."""

from collections.abc import Iterable
from typing import Any

from timm.data import create_transform
from torchvision import transforms as T

import stoker
from rivals import torchvision_pillow
from rivals.job import RAND_AUGMENT, SIDE, Job


def make(job: Job, decoded: bool = False) -> Iterable[Any]:
    dataset = torchvision_pillow.dataset(job)
    if job.workload == "W3":
        recipe = create_transform(
            SIDE, is_training=True, interpolation="bicubic", auto_augment=RAND_AUGMENT
        )
        *augment, _to_float, _normalise = recipe.transforms
        dataset.transform = T.Compose([*augment, T.PILToTensor()])
    options = {"num_workers": job.workers, "seed": 0, "cache": "decoded" if decoded else None}
    loader = stoker.Loader(dataset, job.batch_size, job.shuffle, **options)
    for _ in loader:  # Builds the index and fills the cache, as others write their files first.
        pass
    return loader

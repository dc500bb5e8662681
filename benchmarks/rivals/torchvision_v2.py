"""DataLoader with `decode_image` and v2 transforms, which stay in uint8 until the last step."""

from collections.abc import Iterable
from functools import partial
from typing import Any

import torch
from recipes import PADDING
from recipes import SIDE as CIFAR_SIDE
from torchvision.io import decode_image
from torchvision.transforms import v2

from rivals.job import HUE, JITTER, MEAN, RESIZED, SIDE, STD, Job
from stoker._cli.workloads import Workload


class _Tensors(torch.utils.data.Dataset):
    def __init__(self, job: Job) -> None:
        cifar = job.cifar()
        self.images = torch.from_numpy(cifar.data).permute(0, 3, 1, 2).contiguous()
        self.labels = cifar.targets
        self.transform = v2.Compose(_steps(job))

    def __getitem__(self, index: int) -> tuple[torch.Tensor, int]:
        return self.transform(self.images[index]), self.labels[index]


def _steps(job: Job) -> list[Any]:
    crop, flip = v2.RandomResizedCrop(SIDE), v2.RandomHorizontalFlip()
    normalise = [v2.ToDtype(torch.float32), v2.Normalize(MEAN.tolist(), STD.tolist(), inplace=True)]
    return {
        "W1": [crop, flip],
        "W1f": [crop, flip, *normalise],
        "W2": [v2.Resize(RESIZED), v2.CenterCrop(SIDE)],
        "W3": [
            v2.RandomResizedCrop(SIDE, interpolation=v2.InterpolationMode.BICUBIC),
            flip,
            v2.RandAugment(2, 9, interpolation=v2.InterpolationMode.BILINEAR),
        ],
        "W4": [crop, flip, v2.ColorJitter(JITTER, JITTER, JITTER, HUE), *normalise],
        "W5": [v2.RandomCrop(CIFAR_SIDE, PADDING), flip, *normalise],
    }[job.workload]


def make(job: Job) -> Iterable[Any]:
    if job.workload == "W5":
        return job.dataloader(_Tensors(job))
    dataset = Workload(job.workload, ()).dataset(job.samples)
    dataset.loader = partial(decode_image, mode="RGB")
    dataset.transform = v2.Compose(_steps(job))
    return job.dataloader(dataset)

"""DataLoader over ImageFolder, with the classic transforms. W3 is torchvision's own RandAugment."""

from collections.abc import Iterable
from typing import Any

import recipes
from standard import EVALUATE, TRAIN, TRAIN_FLOAT
from torchvision import transforms as T

from rivals.job import SIDE, Job
from stoker._cli.workloads import Workload

_BICUBIC = T.InterpolationMode.BICUBIC
_RAND_AUGMENT = Workload(
    "RandAugment",
    (
        T.RandomResizedCrop(SIDE, interpolation=_BICUBIC),
        T.RandomHorizontalFlip(),
        T.RandAugment(2, 9, interpolation=_BICUBIC),
        T.PILToTensor(),
    ),
)
_WORK = {"W1": TRAIN, "W1f": TRAIN_FLOAT, "W2": EVALUATE, "W3": _RAND_AUGMENT, "W4": recipes.JITTER}


def dataset(job: Job) -> Any:
    return job.cifar() if job.workload == "W5" else _WORK[job.workload].dataset(job.samples)


def make(job: Job) -> Iterable[Any]:
    return job.dataloader(dataset(job))

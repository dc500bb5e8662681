"""TurboLoader, from a tar of the files or from its table of pixels squashed to 256 x 256.

Its fast path gives only float32, and has no centre crop: W2 is the middle of the squashed image.
"""

import itertools
import os
import tarfile
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

import numpy as np
import turboloader
from recipes import Epochs

from rivals.job import RESIZED, SIDE, Job


def _tar(job: Job) -> Path:
    path, draft = job.stored("tar"), job.stored(f"{os.getpid()}.tar")
    if not path.exists():
        # Without `dereference`, a file that comes again would be stored as a link.
        with tarfile.open(draft, "w", format=tarfile.USTAR_FORMAT, dereference=True) as archive:
            for number, (name, _) in enumerate(job.samples):
                archive.add(name, f"{number:09}.jpg")
        draft.rename(path)
    return path


def _table(job: Job) -> Path:
    path, draft = job.stored("tbl"), job.stored(f"{os.getpid()}.tbl")
    if not path.exists():
        turboloader.preprocess_to_tbl(str(_tar(job)), str(draft), RESIZED)
        draft.rename(path)
    return path


def make(job: Job, decoded: bool = False) -> Iterable[Any]:
    size = RESIZED if job.workload == "W2" else SIDE
    loader = turboloader.DataLoader(
        str(_table(job) if decoded else _tar(job)),
        job.batch_size,
        job.workers,
        job.shuffle,
        transform=turboloader.ImageNetNormalize(),
        image_size=size,
        output_format="pytorch",
        train_aug=job.workload == "W1f",
    )
    middle = slice((size - SIDE) // 2, (size + SIDE) // 2)
    labels, numbers = np.array([label for _, label in job.samples]), itertools.count()

    def epoch() -> Iterator[Any]:
        loader.set_epoch(next(numbers))
        for images, about in loader:
            yield images[..., middle, middle], labels[about["indices"]]

    return Epochs(epoch)

"""The jobs and the files that the benchmarks share."""

import itertools
import os
from pathlib import Path
from typing import Any

import stoker
from stoker._base.host import default_workers
from stoker._cli.timing import count_images
from stoker._cli.workloads import Samples, plain_workloads, records_of, spread_over

TRAIN, TRAIN_FLOAT, EVALUATE = plain_workloads()
CROP_AND_FLIP = TRAIN.steps[:2]


def list_samples(path: Path, most: int | None = None) -> Samples:
    """Files spread evenly over a folder."""
    source = stoker.open(path)
    samples = [(name, target) for _, target, name in records_of(source, spread_over(source, most))]
    if not all(os.path.isfile(name) for name, _ in samples):
        raise ValueError(f"{str(path)!r} is no folder of images, which ImageFolder needs")
    return samples


def repeated(samples: Samples, count: int) -> Samples:
    """The same files over again, for an epoch of that many samples."""
    return list(itertools.islice(itertools.cycle(samples), count))


def build_indexes(dataset: Any, files: int) -> None:
    """Loads the first samples, which leaves their seek indexes as an earlier epoch would have."""
    with stoker.Loader(dataset, 32, sampler=range(files), num_workers=default_workers()) as loader:
        count_images(loader)

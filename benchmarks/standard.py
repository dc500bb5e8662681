"""The jobs and the files that the benchmarks share."""

import os
from pathlib import Path

import stoker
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

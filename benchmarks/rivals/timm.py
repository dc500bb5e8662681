"""timm's `create_loader`."""

from collections.abc import Iterable
from typing import Any

import torch
from timm.data import create_loader

from rivals.job import HUE, JITTER, RAND_AUGMENT, RESIZED, SIDE, Job
from stoker._cli.workloads import Workload


def make(job: Job) -> Iterable[Any]:
    loader = create_loader(
        Workload(job.workload, ()).dataset(job.samples),
        (3, SIDE, SIDE),
        job.batch_size,
        is_training=job.shuffle,
        interpolation="bicubic" if job.workload == "W3" else "bilinear",
        auto_augment=RAND_AUGMENT if job.workload == "W3" else None,
        color_jitter=(JITTER, JITTER, JITTER, HUE) if job.workload == "W4" else None,
        crop_pct=SIDE / RESIZED,
        num_workers=job.workers,
        use_prefetcher=not job.normalised,
        device=torch.device("cpu"),
    )
    # The prefetcher would make floats on the device. The loader inside it gives the bytes.
    return loader if job.normalised else loader.loader

"""CIFAR in plain torch, a whole batch at a time."""

from collections.abc import Iterable
from typing import Any

import torch
from recipes import batched_gather

from rivals.job import Job


def make(job: Job) -> Iterable[Any]:
    torch.set_num_threads(job.workers)
    return batched_gather(job.cifar())

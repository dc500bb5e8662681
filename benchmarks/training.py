"""Trains ResNet-50 for a few seconds under each loader, and gives the share of time that it waited.

The model is first timed alone, on one batch that stays on the device. Whatever a run takes beyond
that time for its steps is waiting: for a batch, for its copy, or for a core to launch kernels on.

Usage: python benchmarks/training.py FOLDER [--workers N ...] [--seconds S]
"""

import argparse
import gc
import itertools
import os
import sys
import time
from collections.abc import Callable, Iterable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple
from unittest import mock

import torch
from standard import build_indexes, list_samples, repeated
from torch.utils.data import DataLoader, default_collate
from torchvision.models import resnet50

import stoker
from stoker._base.errors import cause_of
from stoker._cli.timing import empty_cache
from stoker._cli.workloads import Samples, plain_workloads

CLASSES = 1000
MOST_FILES = 4096
EPOCH = 500_000  # samples, so that no epoch ends during a run
WARM_UP_STEPS = 8

Batch = tuple[torch.Tensor, torch.Tensor]


class Setting(NamedTuple):
    device: torch.device
    batch_size: int
    side: int
    seconds: float


class Trainer:
    """The usual loop for one GPU: channels last, bfloat16 where it is fast, and SGD."""

    def __init__(self, model: torch.nn.Module, device: torch.device) -> None:
        self.device = device
        self.model = model.to(device, memory_format=torch.channels_last).train()
        self.optimizer = torch.optim.SGD(self.model.parameters(), lr=0.001, momentum=0.9)
        self.is_mixed = device.type == "cuda" and torch.cuda.get_device_capability(device) >= (8, 0)

    def step(self, images: torch.Tensor, labels: torch.Tensor) -> torch.Tensor:
        """Queues a step. It does not wait for the device, so neither does the next `next`."""
        images = images.to(self.device, non_blocking=True)
        images = images.contiguous(memory_format=torch.channels_last)
        labels = labels.to(self.device, non_blocking=True)
        with torch.autocast(self.device.type, torch.bfloat16, enabled=self.is_mixed):
            loss = torch.nn.functional.cross_entropy(self.model(images), labels)
        self.optimizer.zero_grad()
        loss.backward()
        self.optimizer.step()
        return loss.detach()

    def rate(self, batches: Iterable[Batch], seconds: float, workers: int = 1) -> float:
        """Measures images a second.

        DataLoader's workers finish their batches at about the same time. So the warm-up uses up the
        first batch of each, and the timing covers the same number from each.
        """
        iterator = iter(batches)
        self._run(iterator, workers + WARM_UP_STEPS)
        self._finish()
        count, start = 0, time.perf_counter()
        while count == 0 or time.perf_counter() - start < seconds:
            count += self._run(iterator, workers)
        self._finish()
        return count / (time.perf_counter() - start)

    def _run(self, iterator: Iterator[Batch], steps: int) -> int:
        count = 0
        for _ in range(steps):
            images, labels = next(iterator)
            self._loss = self.step(images, labels)
            count += len(labels)
        return count

    def _finish(self) -> None:
        torch.get_device_module(self.device).synchronize(self.device)
        if not self._loss.isfinite():
            raise FloatingPointError(f"the loss is {self._loss.item()}")


@contextmanager
def with_no_indexes(make: Callable[[], stoker.Loader]) -> Iterator[stoker.Loader]:
    """The files repeat, so a first epoch's work is had by never keeping their seek indexes."""
    with empty_cache(), mock.patch.dict(os.environ, STOKER_INDEX_BUDGET="0"), make() as loader:
        yield loader


def loaders(
    dataset: Any, setting: Setting, workers: int
) -> dict[str, Callable[[], AbstractContextManager[Iterable[Batch]]]]:
    """Returns a function that makes each loader. They all get DataLoader's arguments."""
    arguments = {
        "dataset": dataset,
        "batch_size": setting.batch_size,
        "shuffle": True,
        "num_workers": workers,
        "pin_memory": setting.device.type == "cuda",
        "drop_last": True,
    }
    ours = partial(stoker.Loader, **arguments)
    return {
        "DataLoader": lambda: nullcontext(DataLoader(**arguments)),
        "stoker": ours,
        "stoker, with no seek indexes yet": partial(with_no_indexes, ours),
        "stoker, with `device=`": partial(ours, device=setting.device),
    }


def report(
    model: torch.nn.Module, samples: Samples, setting: Setting, counts: list[int]
) -> Iterator[str]:
    """Yields the lines of a table, each when it is known. A loader that fails does not end it."""
    workload = plain_workloads(setting.side)[1]
    samples = [(name, label % CLASSES) for name, label in samples]
    dataset = workload.dataset(repeated(samples, EPOCH))
    build_indexes(dataset, len(samples))
    images, labels = default_collate([dataset[index] for index in range(setting.batch_size)])
    resident = images.to(setting.device), labels.to(setting.device)
    trainer = Trainer(model, setting.device)
    alone = max(trainer.rate(itertools.repeat(resident), setting.seconds / 2) for _ in range(2))
    precision = "bfloat16" if trainer.is_mixed else "float32"
    yield f"Batches of {setting.batch_size} at {setting.side} pixels, computed in {precision}."
    yield f"With no loader, the model takes {alone:,.0f} images a second.\n"
    yield "| Workers | Loader | Images a second | The GPU waited |\n|--:|---|--:|--:|"
    failures = []
    for workers in counts:
        for title, make in loaders(dataset, setting, workers).items():
            gc.collect()  # A forked worker would crash if it freed a CUDA tensor in a cycle.
            try:
                with make() as loader:
                    rate = trainer.rate(loader, setting.seconds, workers)
            except Exception as error:  # Such as DataLoader with too little shared memory.
                failures.append(f"{title}, with {workers} worker(s): {cause_of(error)}")
                yield f"| {workers} | {title} | failed | |"
            else:
                yield f"| {workers} | {title} | {rate:,.0f} | {max(0, 1 - rate / alone):.0%} |"
    if failures:
        raise RuntimeError("\n".join(failures))


def usual_batch_size(device: torch.device) -> int:
    """Returns 256, or less for a GPU that would not hold that many."""
    if device.type != "cuda":
        return 8
    free, _ = torch.cuda.mem_get_info(device)
    return 256 if free > 30e9 else 64 if free > 8e9 else 16


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--workers", type=int, nargs="+", default=[2, 4, 8, 16])
    parser.add_argument("--seconds", type=float, default=6, help="for each row")
    parser.add_argument("--device", type=torch.device, default="cuda:0")
    parser.add_argument("--batch-size", type=int)
    parser.add_argument("--side", type=int, default=224)
    arguments = parser.parse_args()
    device = arguments.device
    if device.type == "cuda" and not torch.cuda.is_available():
        sys.exit("torch finds no CUDA device; --device cpu runs without one")
    torch.backends.cudnn.benchmark = True
    batch_size = arguments.batch_size or usual_batch_size(device)
    setting = Setting(device, batch_size, arguments.side, arguments.seconds)
    samples = list_samples(arguments.folder, MOST_FILES)
    with empty_cache():
        for line in report(resnet50(num_classes=CLASSES), samples, setting, arguments.workers):
            print(line, flush=True)


if __name__ == "__main__":
    main()

"""`stoker bench` for the user's own dataset or transform, which both loaders get unchanged."""

import itertools
import re
import traceback
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import torch
from torch.utils.data import DataLoader, IterableDataset, Subset, default_collate

import stoker
from stoker._base.progress import progress
from stoker._cli import timing
from stoker._cli.agreement import Agreement, agreement
from stoker._cli.report import Block, Report, counted
from stoker._cli.user_code import UserData, check_is_no_transform
from stoker._cli.workloads import spread_over

_COMPARED_SAMPLES = 128
# The lines of `explain` that give the order and temporary folders.
_ONLY_OF_THE_BENCHMARK = re.compile(r"order|index|data +[\d,]+ samples? in ")
_PLACE = re.compile(r'File "(.*)", line (\d+)')


@dataclass(frozen=True)
class _Job:
    """The work that both loaders do."""

    data: UserData
    workers: int
    batch_size: int
    batches: int  # in an epoch, at most

    @property
    def is_stream(self) -> bool:
        return isinstance(self.data.dataset, IterableDataset)

    def dataloader(self, **changes: Any) -> DataLoader[Any]:
        return DataLoader(**self._arguments(changes), generator=torch.Generator())

    def stoker(self, **changes: Any) -> stoker.Loader[Any]:
        return stoker.Loader(**self._arguments(changes), seed=0, distributed=False)

    def run_epoch(self, loader: Iterable[Any]) -> int:
        """Returns the number of samples. A batch can have any form, so they are not counted."""
        if self.is_stream:
            return self.batch_size * sum(1 for _ in itertools.islice(loader, self.batches))
        for _ in loader:
            pass
        return len(self.data.dataset)

    def _arguments(self, changes: dict[str, Any]) -> dict[str, Any]:
        return {
            "dataset": self.data.dataset,
            "batch_size": self.batch_size,
            "shuffle": not self.is_stream,
            "num_workers": self.workers,
            "collate_fn": self.data.collate_fn,
            "worker_init_fn": self.data.worker_init_fn,
            "persistent_workers": changes.get("num_workers", self.workers) > 0,
        } | changes


def bench_user_data(
    data: UserData, transform: str | None, workers: int, batch_size: int, most: int, rounds: int
) -> Report:
    if not isinstance(data.dataset, IterableDataset):
        data = data._replace(dataset=Subset(data.dataset, spread_over(data.dataset, most)))
    job = _Job(data, workers, batch_size, -(-most // batch_size))
    first = _first_samples(job)
    if transform:
        check_is_no_transform(first[0][0] if isinstance(first[0], tuple) else None, transform)
    if is_listed := data.collate_fn is None and not _can_be_stacked(first):
        job = replace(job, data=data._replace(collate_fn=list))
    with timing.empty_cache():
        rates, explanation = _time(job, rounds)
        # This comes last, since it also runs the dataset here. Files that it then opened would be
        # shared by all the workers forked afterwards.
        results = _compare(job)
    facts = {
        "path": data.title,
        "transform": transform,
        "images": job.batches * batch_size if job.is_stream else len(data.dataset),
        "workers": workers,
        "batch_size": batch_size,
        "batches_are_lists": is_listed,
        "rates": rates,
        "results": results._asdict(),
        "explain": explanation,
    }
    return Report(facts, list(_blocks(facts, results)), is_fine=not results.difference)


def _first_samples(job: _Job) -> list[Any]:
    """Loads a batch in a worker of DataLoader, so that a fault of the dataset is told as one."""
    loader = job.dataloader(num_workers=1, shuffle=False, collate_fn=list, persistent_workers=False)
    try:
        samples: list[Any] = next(iter(loader), [])
    except Exception as error:
        # This ends the worker now. Left to the garbage collector, it takes seconds to stop.
        traceback.clear_frames(error.__traceback__)
        text = str(error).strip()
        place = "".join(f" at {file}:{line}" for file, line in _PLACE.findall(text)[-1:])
        cause = text.rpartition("\n")[2]
        raise RuntimeError(f"{job.data.title} fails under DataLoader{place}: {cause}") from error
    if not samples:
        raise ValueError(f"{job.data.title} has no samples")
    return samples


def _can_be_stacked(samples: list[Any]) -> bool:
    try:
        default_collate(samples)
    except (TypeError, RuntimeError, KeyError):
        return False
    return True


def _time(job: _Job, rounds: int) -> tuple[list[dict[str, Any]], str]:
    steady = partial(timing.steady_rate, run_epoch=job.run_epoch)
    first = partial(timing.first_epoch_rate, run_epoch=job.run_epoch)
    with job.stoker() as ours, progress("Timing", 4 * rounds, transient=True) as advance:
        measurements: dict[str, timing.Measurement] = {
            "DataLoader, later epochs": partial(steady, job.dataloader()),
            "stoker, later epochs": partial(steady, ours),
            "DataLoader, first epoch": partial(first, job.dataloader),
            "stoker, first epoch": partial(first, job.stoker),
        }
        rates = timing.medians(measurements, rounds, partial(advance, 1))
        explanation = ours.explain()
    rows = [
        timing.compared(work, rates[f"DataLoader, {work}"], rates[f"stoker, {work}"])
        for work in ("later epochs", "first epoch")
    ]
    return rows, explanation


def _compare(job: _Job) -> Agreement:
    batches = min(job.batches, -(-_COMPARED_SAMPLES // job.batch_size))
    # Each worker of a stream may start anywhere, so only one process gives one order.
    workers = 0 if job.is_stream else job.workers
    return agreement(
        job.data.dataset,
        partial(job.dataloader, shuffle=False, num_workers=0),
        partial(job.stoker, shuffle=False, num_workers=workers),
        batches,
    )


def _blocks(facts: dict[str, Any], results: Agreement) -> Iterator[Block]:
    transformed = f", through {facts['transform']}" * bool(facts["transform"])
    yield f"{counted(facts['images'], 'sample')} from {facts['path']}{transformed}"
    lists = ", left as lists since torch cannot stack them" * facts["batches_are_lists"]
    workers = counted(facts["workers"], "worker")
    yield from [f"{workers} for each loader, batches of {facts['batch_size']}{lists}", ""]
    yield timing.table(facts["rates"])
    yield from ["", f"Results: {results.summary()}", ""]
    yield from itertools.filterfalse(_ONLY_OF_THE_BENCHMARK.match, facts["explain"].splitlines())

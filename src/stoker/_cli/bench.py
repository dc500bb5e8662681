"""`stoker bench`: times stoker beside DataLoader on the same data, and compares their pixels."""

import io
import os
import tempfile
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import ExitStack
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import torch
from PIL import Image
from torchvision.datasets.folder import pil_loader

import stoker
from stoker._base.host import default_workers
from stoker._base.limits import size_text
from stoker._base.progress import progress
from stoker._cli import timing
from stoker._cli.data import Request, Split, holds_images
from stoker._cli.report import Block, Report, counted
from stoker._cli.user_bench import bench_user_data
from stoker._cli.user_code import IsTransform, UserData, user_data, user_steps
from stoker._cli.workloads import (
    Samples,
    SourcePart,
    Workload,
    in_colour,
    plain_workloads,
    records_of,
    spread_over,
    write_photo,
)

# With fewer, DataLoader's workers would spend much of each epoch idle.
_BATCHES_PER_WORKER = 4
_BATCH_SIZE = 64
_COMPARED_IMAGES = 256
_OF_LOOSE_FILES = ("folder", "list", "coco")


class _Setting(NamedTuple):
    samples: Samples | SourcePart
    batch_size: int
    workers: int


class BenchOptions(NamedTuple):
    recipe: str | None
    resolution: int | None
    transform: str | None  # as module:name
    workers: int | None
    batch_size: int | None
    images: int | None
    rounds: int


def run_bench(request: Request, wanted: BenchOptions) -> Report:
    try:
        data = user_data(request.paths[0], wanted.transform) if request.names_code else None
    except IsTransform:
        return run_bench(Request([]), wanted._replace(transform=request.paths[0]))
    workers, rounds = wanted.workers or default_workers(), wanted.rounds
    batch_size = wanted.batch_size or (data and data.batch_size) or _BATCH_SIZE
    images = wanted.images or _BATCHES_PER_WORKER * workers * batch_size
    if data:
        return bench_user_data(data, wanted.transform, workers, batch_size, images, rounds)
    workloads = _workloads(wanted)
    with ExitStack() as stack:
        # The user's data is opened with the real cache, which may have its offsets.
        split = request.open_one() if request.paths else _generate(stack, images)
        are_files = not request.paths or request.found_format() in _OF_LOOSE_FILES
        if wanted.transform:
            # ImageFolder would drop boxes and masks, and moving them is part of the work.
            are_files &= not getattr(split.source, "fields", None)
            dataset = workloads[0].dataset(_choose(split.source, images, are_files)[0])
            data = UserData(request.place if request.paths else "synthetic JPEGs", dataset)
            return bench_user_data(data, wanted.transform, workers, batch_size, images, rounds)
        stack.enter_context(timing.empty_cache())
        samples, mean_bytes = _choose(split.source, images, are_files)
        setting = _Setting(samples, batch_size, workers)
        reasons = _pillow_reasons(setting)
        example = _original(samples, 0)
        workloads = [replace(each, steps=in_colour(example, each.steps)) for each in workloads]
        pixels = _compare_pixels(workloads, setting)
        with progress("Timing", rounds * (2 * len(workloads) + 1), transient=True) as advance:
            rates = list(_time(workloads, setting, rounds, partial(advance, 1)))
    facts = {
        "path": request.place if request.paths else None,
        "split": split.name,
        "images": len(samples),
        "mean_bytes": mean_bytes,
        "baseline": "stoker.open" if isinstance(samples, SourcePart) else "ImageFolder",
        "workers": workers,
        "batch_size": batch_size,
        "pillow_reasons": reasons,
        "rates": rates,
        "pixels": pixels,
    }
    return Report(facts, list(_blocks(facts)), is_fine=not pixels["different"])


def _workloads(wanted: BenchOptions) -> list[Workload]:
    recipe, resolution = wanted.recipe, wanted.resolution
    if wanted.transform:
        return [Workload(wanted.transform, user_steps(wanted.transform))]
    if recipe is None:
        return list(plain_workloads(resolution or 224))
    steps = partial(stoker.recipes.preset, recipe, resolution=resolution)
    return [
        Workload(f"{recipe}, training", steps(training=True)),
        Workload(f"{recipe}, evaluation", steps(training=False), shuffle=False),
    ]


def _generate(stack: ExitStack, count: int) -> Split:
    root = Path(stack.enter_context(tempfile.TemporaryDirectory()))
    with progress("Making JPEGs", count, transient=True) as advance:
        for number in range(count):
            write_photo(root, number)
            advance(1)
    with timing.empty_cache():
        return Split(None, stoker.open(root))


def _choose(source: Any, most: int, are_files: bool) -> tuple[Samples | SourcePart, int]:
    """Chooses samples spread over the data, and returns their mean size too."""
    if not holds_images(source):
        raise ValueError("this data has no images to decode or transform")
    indices, names, targets, total = spread_over(source, most), [], [], 0
    for image, target, name in records_of(source, indices):
        names.append(name)
        targets.append(target if isinstance(target, int) else None)
        total += len(image) if isinstance(image, bytes) else image.nbytes
    if are_files and all(map(os.path.isfile, names)):
        labels = [-1 if target is None else target for target in targets]
        return list(zip(names, labels, strict=True)), total // len(indices)
    return SourcePart(source, indices, None not in targets), total // len(indices)


def _pillow_reasons(setting: _Setting) -> dict[str, int]:
    """Decodes every image, so that a bad one fails before any timing, and counts fallbacks."""
    with plain_workloads()[0].stoker(*setting) as loader:
        for _ in loader:
            pass
        return loader.stats().pillow_reasons


def _original(samples: Samples | SourcePart, index: int) -> Image.Image:
    """Decodes a sample with Pillow alone."""
    if not isinstance(samples, SourcePart):
        image: Image.Image = pil_loader(samples[index][0])
        return image
    stored = samples.source.record(samples.indices[index]).image
    if isinstance(stored, bytes):
        return Image.open(io.BytesIO(stored)).convert("RGB")
    return Image.fromarray(stored[:, :, 0] if stored.shape[2] == 1 else stored)


def _compare_pixels(workloads: list[Workload], setting: _Setting) -> dict[str, Any]:
    samples = setting.samples
    first = (
        replace(samples, indices=samples.indices[:_COMPARED_IMAGES])
        if isinstance(samples, SourcePart)
        else samples[:_COMPARED_IMAGES]
    )
    redoable = [workload for workload in workloads if workload.can_be_redone]
    differences: Counter[float] = Counter()
    with progress("Comparing pixels", len(redoable) * len(first), transient=True) as advance:
        for workload in redoable:
            for difference in _differences(workload, setting._replace(samples=first)):
                differences[difference] += 1
                advance(1)
    return {
        "compared": differences.total(),
        "different": differences.total() - differences[0],
        "largest_difference": max(differences, default=0),
        "not_compared": [workload.title for workload in workloads if not workload.can_be_redone],
    }


def _differences(workload: Workload, setting: _Setting) -> Iterator[float]:
    with workload.stoker(*setting) as loader:
        for step, (images, _) in enumerate(loader):
            for ours, trace in zip(images, loader.trace(0, step), strict=True):
                theirs = workload.redo(_original(setting.samples, trace.index), trace.draws)
                same = torch.equal(ours, theirs)
                yield 0 if same else (ours.float() - theirs.float()).abs().max().item()


def _time(
    workloads: list[Workload], setting: _Setting, rounds: int, done: Callable[[], None]
) -> Iterator[dict[str, Any]]:
    for workload in workloads:
        make_ours = partial(workload.stoker, *setting)
        with make_ours() as ours:
            measurements: dict[str, timing.Measurement] = {
                "DataLoader": partial(timing.steady_rate, workload.dataloader(*setting)),
                workload.title: partial(timing.steady_rate, ours),
            }
            if workload is workloads[0]:
                title = f"{workload.title}, first epoch"
                measurements[title] = partial(timing.first_epoch_rate, make_ours)
            rates = timing.medians(measurements, rounds, done)
        theirs = rates.pop("DataLoader")
        for title, rate in rates.items():
            yield timing.compared(title, theirs, rate)


def _blocks(facts: dict[str, Any]) -> Iterator[Block]:
    origin = "synthetic JPEGs (give a PATH to time your own)"
    if facts["path"]:
        origin = f"images from {facts['path']}" + f" ({facts['split']})" * bool(facts["split"])
    size = size_text(facts["mean_bytes"])
    yield f"{facts['images']:,} {origin}, {size} on average, read once before the timing"
    for why, count in facts["pillow_reasons"].items():
        yield f"{count:,} decoded by Pillow: {why}"
    workers = counted(facts["workers"], "worker")
    reader = f"DataLoader reads through {facts['baseline']}"
    yield from [f"{workers} for each loader, batches of {facts['batch_size']}; {reader}", ""]
    yield timing.table(facts["rates"])
    yield ""
    yield _pixel_summary(facts["pixels"])
    for title in facts["pixels"]["not_compared"]:
        yield f"Not compared: {title}. torchvision lacks its ops, so both loaders run stoker's."


def _pixel_summary(pixels: dict[str, Any]) -> str:
    if not pixels["different"]:
        return f"Pixels: all {pixels['compared']:,} images compared are identical to torchvision's."
    return (
        f"Pixels: {pixels['different']:,} of {pixels['compared']:,} images differ from "
        f"torchvision's, by up to {pixels['largest_difference']:.3g}."
    )

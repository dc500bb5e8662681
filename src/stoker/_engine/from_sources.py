"""Batches from sources: the core makes the images, and Python does what is left."""

from collections.abc import Callable, Iterable
from functools import cached_property
from typing import Any

import numpy as np
import torch
from torch.utils.data import default_collate

from stoker._base.errors import sample_error
from stoker._base.fields import Geometry, GeometryFound, geometry_in, on_canvas
from stoker._base.memory import BatchMemory
from stoker._engine import collating, stacking
from stoker._engine import detection as collate
from stoker._engine.assembly import finished_target, made_from, transformed
from stoker._engine.boxes import moved_target
from stoker._engine.device.floats import Patches
from stoker._engine.job import Job
from stoker._engine.made import Costs, Made
from stoker._engine.mending import Mender
from stoker._engine.mixing import mixed_natively, with_mixed_labels
from stoker._engine.threads import Threads
from stoker._engine.work import Recipe
from stoker._sources.arrays import Arrays, collated_targets
from stoker._sources.source_set import Locations

Locator = Callable[[list[Any]], Locations]


def finish(recipe: Recipe, job: Job, locate: Locator, index_problem: str) -> Made:
    """For a job that the core is done with. `locate` finds stand-ins."""
    try:
        _check_geometry(recipe, job)
        samples = _JobSamples(recipe, job, locate)
        made = _stacked(recipe, job, samples) if job.stacks else _loose(recipe, job, samples)
    finally:
        job.errors.clear()  # Their tracebacks lead back here, and a cycle would keep the memory.
    declined = [(job.name(slot), why) for slot, why in job.declined.items()]
    made.costs = Costs(*job.batch.counts, index_problem, declined, job.stage_seconds)
    return made


class _JobSamples:
    """A sample that has to be made again gets a job of its own, on this thread."""

    def __init__(self, recipe: Recipe, job: Job, locate: Locator) -> None:
        self._recipe = recipe
        self._job = job
        self._locate = locate
        self._spare: Threads | None = None
        self._redone: dict[int, Job] = {}

    def first(self, slot: int) -> Any:
        return self._sample(self._job, slot, self._targets[slot])

    def again(self, slot: int, index: Any) -> Any:
        job = self._job
        self._spare = self._spare or Threads(self._recipe, 0, BatchMemory(pinned=False, spares=0))
        step = job.step._replace(start=job.step.position(slot), indices=[index], slots=())
        single = self._spare.submit(step, self._locate([index]), (slot, len(job)))
        self._redone[slot] = single
        self._spare.wait_for(single)
        _check_geometry(self._recipe, single)
        sample = self._sample(single, 0, single.all_targets()[0])
        for ours, its in zip(job.stacks, single.stacks, strict=True):
            ours.images(job.memory)[slot] = its.images(single.memory)[0]
        return sample

    def name(self, slot: int) -> str:
        return self._redone[slot].name(0) if slot in self._redone else self._job.name(slot)

    def patches(self, slots: Iterable[int]) -> list[Patches]:
        """By view: what is left for a device to erase."""
        program, simd = self._recipe.plan.program, self._recipe.simd
        if not (program.leaves_floats and any(p.program.erases for p in self._recipe.plans)):
            return []
        redone = self._redone
        draws = [redone[s].redrawn(0) if s in redone else self._job.redrawn(s) for s in slots]
        views = range(len(program.views))
        return [Patches.joined([Patches.of(own, simd, view) for own in draws]) for view in views]

    @cached_property
    def _targets(self) -> list[Any]:
        return self._job.all_targets()

    def _sample(self, job: Job, slot: int, target: Any) -> Any:
        """Of a stacked batch only the target, since the image is already in its place."""
        if slot in job.errors:
            raise job.errors.pop(slot)
        recipe, part = self._recipe, int(job.locations.parts[slot])
        if (steps := recipe.plans[part].target_steps) is not None:
            target = moved_target(self._on_canvas(job, slot, target), job.redrawn(slot), steps)
        if not job.stacks:
            return transformed(recipe, part, (self._image(job, slot, part), target))
        image = job.stacks[0].images(job.memory)[slot] if recipe.sample_hook else None
        return finished_target(recipe, part, image, target)

    def _on_canvas(self, job: Job, slot: int, target: Any) -> Any:
        orientation = job.orientation(slot) if self._recipe.decoding.exif_orientation else 1
        try:
            return on_canvas(target, job.image_size(slot), orientation)
        except ValueError as error:
            raise sample_error(job.step.indices[slot], job.name(slot), error) from error

    def _image(self, job: Job, slot: int, part: int) -> Any:
        recipe, plan = self._recipe, self._recipe.plans[part]
        try:
            info = job.info(slot, recipe.decoding) if recipe.shows_info else {}
        except Exception as error:  # It reads the file again, which may have gone since.
            raise sample_error(job.step.indices[slot], job.name(slot), error) from error
        return plan.image([job.batch.take_loose(slot, i) for i in range(len(plan.tails))], info)


def _check_geometry(recipe: Recipe, job: Job) -> None:
    """Only a source of the user's can hold a surprise, and Python has supplied all its samples."""
    found = max((geometry_in(job.targets[slot]) for slot in job.names), default=Geometry.NONE)
    if found > recipe.geometry:
        raise GeometryFound(found)


def _loose(recipe: Recipe, job: Job, samples: _JobSamples) -> Made:
    mender = Mender(recipe, job.step, samples)
    return made_from(recipe, job.step, mender, mender.gather(range(len(job))))


def _stacked(recipe: Recipe, job: Job, samples: _JobSamples) -> Made:
    count, mixed, ragged = len(job), not job.errors, recipe.output.ragged
    if not (job.errors or recipe.works_on_targets or ragged):
        batch = _batch(recipe, job, _plain_targets(job), None, mixed)
        return Made(batch, count, job.step.padding, patches=samples.patches(range(count)))
    mender = Mender(recipe, job.step, samples)
    found = mender.gather(range(count) if recipe.works_on_targets else sorted(job.errors))
    if not (kept := mender.kept()):
        return mender.made(None)
    listed = job.all_targets()
    each = [found.get(slot, listed[slot]) for slot in kept]
    targets = collate.collated_targets(ragged, each) if ragged else default_collate(each)
    made = mender.made(_batch(recipe, job, targets, kept if len(kept) < count else None, mixed))
    made.patches = samples.patches(kept)
    return made


def _plain_targets(job: Job) -> Any:
    source, _ = job.locations.place(0)
    if len(job.locations.sources) == 1 and isinstance(source, Arrays):
        return collated_targets(source, job.locations.rows)
    targets = job.all_targets()
    if set(map(type, targets)) == {int}:  # The same, in a fifth of the time.
        return torch.from_numpy(np.array(targets, np.int64))
    return default_collate(targets)


def _batch(recipe: Recipe, job: Job, targets: Any, kept: list[int] | None, mixed: bool) -> Any:
    """`kept` is None if all slots are. The core has `mixed` the batch unless a sample failed."""
    plan = recipe.plan
    if plan.joins_views and kept is None and (whole := stacking.joined(job.stacks)):
        batch = [whole.images(job.memory), collating.repeated(targets, len(job.stacks))]
    else:
        views = [stack.images(job.memory) for stack in job.stacks]
        views = views if kept is None else [_closed_up(view, kept) for view in views]
        batch = [views if plan.forks else views[0], targets]
        batch = collating.with_views_joined(batch) if plan.joins_views else batch
    if job.mixing and mixed:
        return with_mixed_labels(recipe, job.mixing, *batch)
    return mixed_natively(recipe, job.step, batch)


def _closed_up(images: torch.Tensor, kept: list[int]) -> torch.Tensor:
    for row, slot in enumerate(kept):
        if row != slot:
            images[row] = images[slot]
    return images[: len(kept)]

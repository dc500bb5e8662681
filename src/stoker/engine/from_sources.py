"""Batches from sources: the core makes the images, and Python does what is left."""

from collections.abc import Callable
from typing import Any

import torch
from torch.utils.data import default_collate

from stoker.engine import collating, stacking
from stoker.engine.assembly import made_from, transformed
from stoker.engine.job import Job
from stoker.engine.made import Costs, Made
from stoker.engine.memory import BatchMemory
from stoker.engine.mending import Mender
from stoker.engine.mixing import mixed_natively, with_mixed_labels
from stoker.engine.threads import Threads
from stoker.engine.work import Recipe
from stoker.plan.plan import applied
from stoker.sources.arrays import Arrays, collated_targets
from stoker.sources.catalogue import Located

Locator = Callable[[list[Any]], Located]


def finish(recipe: Recipe, job: Job, locate: Locator, index_problem: str) -> Made:
    """For a job that the core is done with. `locate` finds stand-ins."""
    try:
        made = _stacked(recipe, job, locate) if job.stacks else _loose(recipe, job, locate)
    finally:
        job.errors.clear()  # Their tracebacks lead back here, and a cycle would keep the memory.
    batch, reasons = job.batch, list(job.declined.values())
    made.costs = Costs(
        batch.index_hits, batch.index_misses, index_problem, reasons, batch.stage_seconds
    )
    return made


class _JobSamples:
    """A sample that has to be made again gets a job of its own, on this thread."""

    def __init__(self, recipe: Recipe, job: Job, locate: Locator) -> None:
        self._recipe = recipe
        self._job = job
        self._targets = job.all_targets()
        self._locate = locate
        self._spare: Threads | None = None
        self._redone: dict[int, Job] = {}

    def first(self, slot: int) -> Any:
        return self._sample(self._job, slot, self._targets[slot])

    def again(self, slot: int, index: Any) -> Any:
        job = self._job
        self._spare = self._spare or Threads(self._recipe, 0, BatchMemory(pinned=False, spares=0))
        step = job.step._replace(start=job.step.start + slot, indices=[index])
        single = self._spare.submit(step, self._locate([index]), (slot, len(job)))
        self._redone[slot] = single
        self._spare.wait_for(single)
        sample = self._sample(single, 0, single.all_targets()[0])
        for ours, its in zip(job.stacks, single.stacks, strict=True):
            ours.images(job.memory)[slot] = its.images(single.memory)[0]
        return sample

    def name(self, slot: int) -> str:
        return self._redone[slot].name(0) if slot in self._redone else self._job.name(slot)

    def _sample(self, job: Job, slot: int, target: Any) -> Any:
        """Of a stacked batch only the target, since the image is already in its place."""
        if slot in job.errors:
            raise job.errors.pop(slot)
        part = int(job.located.parts[slot])
        if job.stacks:
            return applied(self._recipe.target_transforms[part], target)
        return transformed(self._recipe, part, (self._image(job, slot, part), target))

    def _image(self, job: Job, slot: int, part: int) -> Any:
        plan, output = self._recipe.plans[part], self._recipe.output
        # The user's code may be ImageOps.exif_transpose.
        shown = plan.has_python_steps or output.collate_fn or not output.batched
        info = job.info(slot, self._recipe.decoding) if shown and plan.shows_pil_images else {}
        return plan.image([job.batch.take_loose(slot, i) for i in range(len(plan.tails))], info)


def _loose(recipe: Recipe, job: Job, locate: Locator) -> Made:
    mender = Mender(recipe, job.step, _JobSamples(recipe, job, locate))
    return made_from(recipe, job.step, mender, mender.gather(range(len(job))))


def _stacked(recipe: Recipe, job: Job, locate: Locator) -> Made:
    count, mixed = len(job), not job.errors
    if not job.errors and not any(recipe.target_transforms):
        return Made(_batch(recipe, job, _plain_targets(job), None, mixed), count, job.step.padding)
    mender = Mender(recipe, job.step, _JobSamples(recipe, job, locate))
    found = mender.gather(range(count) if any(recipe.target_transforms) else sorted(job.errors))
    if not (kept := mender.kept()):
        return mender.made(None)
    targets = default_collate([found.get(slot, job.targets[slot]) for slot in kept])
    return mender.made(_batch(recipe, job, targets, kept if len(kept) < count else None, mixed))


def _plain_targets(job: Job) -> Any:
    source, _ = job.located.place(0)
    if len(job.located.sources) == 1 and isinstance(source, Arrays):
        return collated_targets(source, job.located.rows)
    return default_collate(job.all_targets())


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

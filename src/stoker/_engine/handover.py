"""What happens to a finished batch on the consumer's thread, which may use a device or a model."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch.utils.data._utils.pin_memory import pin_memory

from stoker import _core
from stoker._base.seeding import Use, seeded
from stoker._base.stopwatch import timed
from stoker._engine.device.floats import Patches, floats_of
from stoker._engine.device.mixing import mixed
from stoker._engine.device.nesting import leaves
from stoker._engine.made import Made
from stoker._engine.mixing import late_mixing, mixed_by_user
from stoker._engine.work import Recipe, Work
from stoker._sampling.batch_indices import BatchIndices
from stoker._transforms.plan.plan import TransformPlan


def hand_over(work: Work, step: BatchIndices, made: Made) -> Callable[[], Any] | None:
    """Finishes `made.batch`; or starts its copy to a device, and returns what will finish it."""
    recipe, transfer = work.recipe, work.handover.transfer
    if made.is_gap:
        return None
    if transfer is None:
        batch = _after_arrival(work, step, made.batch, is_mixed=False)
        # The user's code may have moved some of it to a device, and torch refuses to pin that.
        may_have_moved = recipe.output.pinned and (_hook(work) or recipe.mix)
        has_moved = may_have_moved and not all(getattr(x, "is_cpu", True) for x in leaves(batch))
        made.batch = batch if has_moved else pinned(recipe, batch)
        return None
    # With no hook to wait for, the images are mixed on the side stream too.
    mixes_now = _hook(work) is None
    batch, mixing = late_mixing(recipe, step, made.batch) if mixes_now else (made.batch, None)
    sent = transfer.send(batch, partial(_on_device, recipe.plan, made.patches, mixing))
    made.batch = None
    return lambda: _after_arrival(work, step, sent(), mixes_now)


def pinned(recipe: Recipe, batch: Any) -> Any:
    return pin_memory(batch) if recipe.output.pinned else batch


def hooked(hook: Callable[[Any], Any], step: BatchIndices, batch: Any) -> Any:
    with seeded(step.seed_for(Use.HOOK)):
        if (batch := timed("batch_hook", hook, batch)) is None:
            raise TypeError("batch_hook returned None; it has to return the batch")
    return batch


def _hook(work: Work) -> Callable[[Any], Any] | None:
    """A cache of finished samples has run it already."""
    return None if work.replayed else work.handover.batch_hook


def _after_arrival(work: Work, step: BatchIndices, batch: Any, is_mixed: bool) -> Any:
    if hook := _hook(work):
        batch = hooked(hook, step, batch)
    if not is_mixed:
        batch = _with_mixed_images(*late_mixing(work.recipe, step, batch))
    return mixed_by_user(work.recipe, step, batch)


def _on_device(
    plan: TransformPlan, patches: list[Patches], mixing: _core.Mixing | None, batch: Any
) -> Any:
    if plan.program.leaves_floats:
        batch = [_floats(plan, patches, batch[0]), batch[1]]
    return _with_mixed_images(batch, mixing)


def _floats(plan: TransformPlan, patches: list[Patches], images: Any) -> Any:
    views = plan.program.views
    parts = images.chunk(len(views)) if plan.joins_views else images if plan.forks else [images]
    floats = list(map(floats_of, parts, views))
    for own, erased in zip(floats, patches, strict=False):
        erased.erase(own)
    return torch.cat(floats) if plan.joins_views else floats if plan.forks else floats[0]


def _with_mixed_images(batch: Any, mixing: _core.Mixing | None) -> Any:
    return [mixed(batch[0], mixing), batch[1]] if mixing else batch

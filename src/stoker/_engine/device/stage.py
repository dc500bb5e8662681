"""The last stage of a batch. It runs on the consumer's thread, and may use a device or a model."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch.utils.data._utils.pin_memory import pin_memory

from stoker import _core
from stoker._base.seeding import Use, seeded
from stoker._base.stopwatch import timed
from stoker._engine import mixing
from stoker._engine.device.nesting import leaves
from stoker._engine.plan import ExecutionPlan
from stoker._engine.results import BatchResult
from stoker._sampling.order import BatchIndices
from stoker._transforms.floats import Patches, floats_of


class DeviceStage:
    """Copies a batch to its device, makes floats there, runs `batch_hook`, and mixes."""

    def __init__(self, plan: ExecutionPlan, hook: Callable[[Any], Any] | None) -> None:
        self._spec = plan.spec
        self._transfer = plan.transfer
        self._hook = hook
        self._mix = None if plan.spec.mix else plan.mix
        # A hook may have moved the batch to a device, also if the cache stage has run it.
        self._is_on_host = not (plan.transfer or plan.batch_hook)

    def start(self, step: BatchIndices, result: BatchResult) -> Callable[[], Any] | None:
        """Finishes `result.batch`; or starts its copy, and returns a function that finishes it."""
        if result.is_skipped:
            return None
        if self._transfer is None:
            result.batch = self._pinned(self._after_copy(step, result.batch, is_mixed=False))
            return None
        batch, result.batch, drawn = result.batch, None, None
        # With no hook to wait for, the images are mixed on the side stream too.
        if self._mix and self._mix.native and self._hook is None:
            batch, drawn = mixing.mixed_labels(self._mix, step, batch)
        sent = self._transfer.send(batch, partial(self._on_side_stream, result.patches, drawn))
        return lambda: self._after_copy(step, sent(), is_mixed=drawn is not None)

    def _on_side_stream(
        self, patches: list[Patches], drawn: _core.Mixing | None, batch: Any
    ) -> Any:
        if self._spec.plan.program.leaves_floats:
            batch = [self._floats(patches, batch[0]), batch[1]]
        return [mixing.mixed_images(batch[0], drawn), batch[1]] if drawn else batch

    def _floats(self, patches: list[Patches], images: Any) -> Any:
        plan = self._spec.plan
        views = plan.program.views
        parts = images.chunk(len(views)) if plan.joins_views else images if plan.forks else [images]
        floats = list(map(floats_of, parts, views))
        for own, erased in zip(floats, patches, strict=False):
            erased.erase(own)
        return torch.cat(floats) if plan.joins_views else floats if plan.forks else floats[0]

    def _after_copy(self, step: BatchIndices, batch: Any, is_mixed: bool) -> Any:
        # Where the core has stacked the images, no sample was ever a dict.
        if (keys := self._spec.output.row_keys) and self._spec.plan.stacked_sizes:
            batch = keys.joined(*batch)
        if self._hook:
            batch = run_batch_hook(self._hook, step, batch)
        if self._mix is None or is_mixed:
            return batch
        if self._mix.native is None:
            return mixing.mixed_by_user(self._mix, step, batch)
        if self._is_on_host:
            return mixing.mixed_on_host(self._spec, self._mix, step, batch)
        (images, labels), drawn = mixing.mixed_labels(self._mix, step, batch)
        return [mixing.mixed_images(images, drawn), labels]

    def _pinned(self, batch: Any) -> Any:
        if not self._spec.output.pinned:
            return batch
        # The user's code may have moved some of it to a device, and torch refuses to pin that.
        may_have_moved = self._hook or self._mix
        if may_have_moved and not all(getattr(leaf, "is_cpu", True) for leaf in leaves(batch)):
            return batch
        return pin_memory(batch)


def run_batch_hook(hook: Callable[[Any], Any], step: BatchIndices, batch: Any) -> Any:
    with seeded(step.seed_for(Use.HOOK)):
        if (batch := timed("batch_hook", hook, batch)) is None:
            raise TypeError("batch_hook returned None; it has to return the batch")
    return batch

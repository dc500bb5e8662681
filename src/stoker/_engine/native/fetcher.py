"""Batches from sources: the core renders the images, and Python does what is left."""

from collections.abc import Callable, Iterable
from functools import cached_property, partial
from typing import Any

import numpy as np
import torch
from torch.utils.data import default_collate

from stoker import _core
from stoker._base.errors import sample_error, sample_label
from stoker._base.fields import Images, fields_in
from stoker._base.indices import Indices
from stoker._base.memory import BatchMemory
from stoker._engine import collating, detection
from stoker._engine.assembly import Assembler
from stoker._engine.error_policy import ErrorPolicy
from stoker._engine.forms import check_forms
from stoker._engine.mixing import MIXES_FIELDS, mixed_on_host, with_mixed_labels
from stoker._engine.native.batch import NativeBatch, as_one_stack
from stoker._engine.native.threads import NativeThreads
from stoker._engine.results import BatchMetrics, BatchResult, PendingBatch
from stoker._sampling.order import BatchIndices
from stoker._sources.annotated.box_targets import RelativeTarget
from stoker._sources.arrays import Arrays, collated_targets
from stoker._sources.field_files import fitted
from stoker._sources.source_set import Locations
from stoker._transforms.buckets import note_native_crop
from stoker._transforms.fields import FieldPlan, check_unplanned, move_fields
from stoker._transforms.floats import Patches
from stoker._transforms.lazy import LazyImages

# Finds the samples that have these indices.
Locator = Callable[[Indices | list[Any]], Locations]


class NativeFetcher:
    """Submits batches to native threads, and finishes them on the caller's."""

    def __init__(
        self, assembler: Assembler, lazy: LazyImages | None, threads: NativeThreads, locate: Locator
    ) -> None:
        self.assembler = assembler
        self.lazy = lazy
        self._spec = assembler.spec
        self._threads = threads
        self._locate = locate
        self._retrying: NativeThreads | None = None

    @cached_property
    def mover(self) -> _core.FieldMover:
        return _core.FieldMover(self._spec.simd)

    def start(self, task: BatchIndices) -> PendingBatch:
        locations = self._locate(task.indices)
        # On another thread, a source that draws from the global generators would disturb the
        # Python steps of the batch before.
        if self._spec.calls_users_code and locations.has_users_source:
            locations = locations.detached()
        return partial(self._finish, self._threads.submit(task, locations))

    def render_again(self, batch: NativeBatch, slot: int, index: Any) -> NativeBatch:
        """Renders one sample for a slot of a batch, on this thread."""
        if self._retrying is None:
            memory = BatchMemory(pinned=False, spares=0)
            self._retrying = NativeThreads(self._spec, 0, memory, self._threads.cache)
        step = batch.step._replace(start=batch.step.position(slot), indices=[index], slots=())
        single = self._retrying.submit_for_slot(step, self._locate([index]), slot, len(batch))
        self._retrying.wait_for(single)
        return single

    def _finish(self, batch: NativeBatch) -> BatchResult:
        self._threads.wait_for(batch)
        samples = _RenderedSamples(self, batch)
        try:
            result = (
                self._stacked(batch, samples)
                if self._spec.plan.stacked_sizes
                else self._unstacked(batch, samples)
            )
        finally:
            # An error's traceback leads back to its batch, and that cycle would keep the memory.
            batch.errors.clear()
        fallbacks = [(batch.name(slot), why) for slot, why in batch.fallbacks.items()]
        fallbacks += batch.field_fallbacks
        problem = self._threads.index_problem
        result.metrics = BatchMetrics(*batch.core.counts, problem, fallbacks, batch.stage_seconds)
        return result

    def _unstacked(self, batch: NativeBatch, samples: "_RenderedSamples") -> BatchResult:
        policy = ErrorPolicy(self.assembler, batch.step, samples)
        return policy.assembled(policy.load(range(len(batch))))

    def _stacked(self, batch: NativeBatch, samples: "_RenderedSamples") -> BatchResult:
        """The images are in place already, so only targets and failed samples are left."""
        spec, count, is_mixed = self._spec, len(batch), not batch.errors
        # Only a source of the user's can have fields that the plan does not know, and Python has
        # supplied all its samples.
        has_new_fields = not spec.fields and any(fields_in(batch.targets[s]) for s in batch.names)
        if has_new_fields and spec.mix:
            raise ValueError(MIXES_FIELDS)
        # default_collate would drop the fields that the first target lacks.
        collate = spec.output.detection_collate or (detection.Collate() if has_new_fields else None)
        each_needs_python = spec.works_on_targets or has_new_fields
        needs_policy = batch.errors or collate
        stack = None if needs_policy else self._stack_of_fields(batch)
        if stack is not None or not (needs_policy or each_needs_python):
            if stack is None and spec.output.is_blended:
                check_forms(samples.targets, partial(_label, batch))
            targets = _plain_targets(batch) if stack is None else stack
            images = self._with_images(batch, targets, None, is_mixed)
            patches = samples.patches(range(count))
            return BatchResult(images, count, batch.step.padding, patches=patches)
        policy = ErrorPolicy(self.assembler, batch.step, samples)
        found = policy.load(range(count) if each_needs_python else sorted(batch.errors))
        if not (kept := policy.kept_slots()):
            return policy.result(None)
        each = [found.get(slot, samples.targets[slot]) for slot in kept]
        has_images = any(issubclass(own.kind, Images) for own in spec.fields.members)
        if has_images or any(spec.target_transforms) or collating.has_pil_images(each[0]):
            each = collating.with_tensors(each)
        if spec.output.is_blended and not collate:
            check_forms(each, policy.label)
        if collate:
            targets = detection.collated_targets(collate, each)
        elif spec.fields:
            targets = batch.fields.collated(each, policy.label)
        else:
            targets = default_collate(each)
        some = kept if len(kept) < count else None
        result = policy.result(self._with_images(batch, targets, some, is_mixed))
        result.patches = samples.patches(kept)
        return result

    def _stack_of_fields(self, batch: NativeBatch) -> torch.Tensor | None:
        """Returns the batch's targets, if they are masks or images that the core has stacked."""
        spec = self._spec
        runs_code = spec.sample_hook or any(spec.target_transforms) or any(spec.conditions)
        if not batch.fields.stacks or runs_code:
            return None
        if any(own.exif_orientation for own in spec.decoding) and set(batch.orientations) != {1}:
            return None
        return batch.fields.whole_stack(batch.targets)

    def _with_images(
        self, batch: NativeBatch, targets: Any, kept: list[int] | None, is_mixed: bool
    ) -> Any:
        """`kept` is None if all slots are. The core does not mix a batch if a sample failed."""
        spec, plan = self._spec, self._spec.plan
        if plan.joins_views and kept is None and (whole := as_one_stack(batch.stacks)):
            pair = [whole.images(batch.memory), collating.repeated(targets, len(batch.stacks))]
        else:
            views = [stack.images(batch.memory) for stack in batch.stacks]
            views = views if kept is None else [_compacted(view, kept) for view in views]
            pair = [views if plan.forks else views[0], targets]
            pair = collating.with_views_joined(pair) if plan.joins_views else pair
        if spec.mix and batch.mixing and is_mixed:
            return with_mixed_labels(spec.mix, batch.mixing, *pair)
        return mixed_on_host(spec, spec.mix, batch.step, pair)


class _RenderedSamples:
    """Loads samples from a rendered batch. Of a stacked batch it returns only the targets."""

    def __init__(self, fetcher: NativeFetcher, batch: NativeBatch) -> None:
        self._fetcher = fetcher
        self._assembler = fetcher.assembler
        self._spec = fetcher.assembler.spec
        self._batch = batch
        self._redone: dict[int, NativeBatch] = {}

    @cached_property
    def targets(self) -> list[Any]:
        return self._batch.all_targets()

    def first(self, slot: int) -> Any:
        return self._sample(self._batch, slot, self.targets[slot])

    def again(self, slot: int, index: Any) -> Any:
        batch = self._batch
        single = self._redone[slot] = self._fetcher.render_again(batch, slot, index)
        sample = self._sample(single, 0, single.all_targets()[0])
        if self._spec.plan.stacked_sizes:
            for ours, its in zip(batch.stacks, single.stacks, strict=True):
                ours.images(batch.memory)[slot] = its.images(single.memory)[0]
        return sample

    def name(self, slot: int) -> str:
        return self._redone[slot].name(0) if slot in self._redone else self._batch.name(slot)

    def patches(self, slots: Iterable[int]) -> list[Patches]:
        """Returns, for each view, what is left for a device to erase."""
        spec, redone = self._spec, self._redone
        if not (spec.plan.program.leaves_floats and any(p.program.erases for p in spec.plans)):
            return []
        drawn = [redone[s].draws_of(0) if s in redone else self._batch.draws_of(s) for s in slots]
        return [
            Patches.joined([Patches.of(own, spec.simd, view) for own in drawn])
            for view in range(len(spec.plan.program.views))
        ]

    def _sample(self, batch: NativeBatch, slot: int, target: Any) -> Any:
        if slot in batch.errors:
            raise batch.errors.pop(slot)
        part = batch.part(slot)
        if self._spec.conditions[part]:
            note_native_crop(self._spec.plans[part], batch.draws_of(slot))
        if self._spec.fields or fields_in(target):
            target = self._moved(batch, slot, target)
        if not self._spec.plan.stacked_sizes:
            return self._assembler.transformed((self._image(batch, slot), target), part)
        image = batch.stacks[0].images(batch.memory)[slot] if self._spec.sample_hook else None
        return self._assembler.finished_target(image, target, part)

    def _moved(self, batch: NativeBatch, slot: int, target: Any) -> Any:
        plan, decoding = self._spec.plans[batch.part(slot)], self._spec.decoding[batch.part(slot)]
        assert isinstance(plan, FieldPlan)
        try:
            check_unplanned(plan, fields_in(target))
            # Finding the orientation may read the file again, and fractions are upright already.
            is_upright = isinstance(target, RelativeTarget)
            orientation = 1 if is_upright else batch.orientation(slot, decoding)
            if orientation <= 1:  # The core does not turn masks, so otherwise they are made again.
                target = batch.fields.with_results(slot, target)
            target = fitted(target, batch.image_size(slot), orientation, decoding)
            target = batch.fields.plan(slot).moved(self._fetcher.mover, batch.core, slot, target)
            return move_fields(plan, target, batch.draws_of(slot))
        except Exception as error:
            raise sample_error(batch.step.indices[slot], batch.name(slot), error) from error

    def _image(self, batch: NativeBatch, slot: int) -> Any:
        spec, part = self._spec, batch.part(slot)
        try:
            info = batch.info(slot, spec.decoding[part]) if spec.needs_image_info else {}
        except Exception as error:  # It reads the file again, which may have gone since.
            raise sample_error(batch.step.indices[slot], batch.name(slot), error) from error
        plan = spec.plans[part]
        views = [batch.rendered(slot, view) for view in range(len(plan.program.views))]
        lazy = self._fetcher.lazy
        to_pil = partial(lazy.image, decoding=spec.decoding[part]) if lazy else None
        return plan.image(views, info, to_pil)


def _label(batch: NativeBatch, slot: int) -> str:
    return sample_label(batch.step.indices[slot], batch.name(slot))


def _plain_targets(batch: NativeBatch) -> Any:
    source, _ = batch.locations.place(0)
    if len(batch.locations.sources) == 1 and isinstance(source, Arrays):
        return collated_targets(source, batch.locations.rows)
    targets = batch.all_targets()
    if set(map(type, targets)) == {int}:  # This gives the same tensor in a fifth of the time.
        return torch.from_numpy(np.array(targets, np.int64))
    has_pil = collating.has_pil_images(targets[0])
    return default_collate(collating.with_tensors(targets) if has_pil else targets)


def _compacted(images: torch.Tensor, kept: list[int]) -> torch.Tensor:
    """Moves the images of the kept slots to the front."""
    for row, slot in enumerate(kept):
        if row != slot:
            images[row] = images[slot]
    return images[: len(kept)]

"""The stage that keeps finished samples, so that the executor makes only those that it lacks.

If a finished sample is no more than what the core wrote, the core copies it to and from the same
store by itself, on its threads, and this stage is not needed.
"""

import contextlib
import copy
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple

import torch

from stoker._base.errors import sample_label
from stoker._base.seeding import Use, have_been_used
from stoker._engine import collating
from stoker._engine.assembly import Assembler
from stoker._engine.cache import rows
from stoker._engine.cache.sample_cache import sample_keys
from stoker._engine.cache.samples import CachedSample, CacheKey, Samples
from stoker._engine.device.nesting import mapped
from stoker._engine.device.stage import run_batch_hook
from stoker._engine.plan import ExecutionPlan
from stoker._engine.results import BatchResult, PendingBatch
from stoker._sampling.order import BatchIndices


class _Lookup(NamedTuple):
    number: int
    key: CacheKey
    found: CachedSample | None


class CacheStage:
    """Collates batches from cached samples and new ones. It keeps the results of both hooks."""

    def __init__(self, plan: ExecutionPlan, assembler: Assembler, samples: Samples) -> None:
        collate = plan.spec.output.detection_collate
        self._plan = plan
        self._output = plan.spec.output
        self._assembler = assembler
        self._samples = samples
        self._pads = bool(collate and "padded" in (collate.images, collate.targets))
        self._is_on_device = plan.cache is not None and plan.cache.device is not None
        self._hook_was_random = False

    def start(
        self, step: BatchIndices, submit: Callable[[BatchIndices], PendingBatch]
    ) -> PendingBatch:
        assert self._plan.spec.fixed_seeds is not None
        numbers = self._plan.spec.fixed_seeds.numbers(step.indices).tolist()
        tag, found = (
            step.bucket.tag if step.bucket else 0,
            sample_keys(self._plan.data, step.indices),
        )
        pairs = zip(numbers, (key._replace(tag=key.tag ^ tag) for key in found), strict=True)
        lookups = [_Lookup(number, key, self._samples.find(number, key)) for number, key in pairs]
        missing = [slot for slot, lookup in enumerate(lookups) if lookup.found is None]
        pending: PendingBatch = partial(BatchResult, [], 0)
        if len(missing) == len(lookups):
            pending = submit(step)
        elif missing:
            keys = step.keys()
            indices = [keys[slot] for slot in missing]
            pending = submit(step._replace(indices=indices, slots=missing, padding=0))
        return partial(self._finish, step, lookups, missing, pending)

    def _finish(
        self, step: BatchIndices, lookups: list[_Lookup], missing: list[int], pending: PendingBatch
    ) -> BatchResult:
        result = pending()
        changes = {missing[place]: index for place, index in result.changes.items()}
        made = [slot for slot in missing if changes.get(slot, slot) is not None]
        samples = dict(zip(made, self._finished(step, result.batch or [], made), strict=True))
        for slot in made:
            if slot not in changes:
                self._samples.put(lookups[slot].number, lookups[slot].key, samples[slot])
        samples |= self._found(lookups)
        slots, hits = sorted(samples), len(lookups) - len(missing)
        result.metrics.cache_hits, result.metrics.cache_misses = hits, len(missing)
        first_repeat = len(lookups) - step.padding
        return replace(
            result,
            batch=self._batch(step, [samples[slot] for slot in slots], slots) if slots else None,
            samples=len(slots),
            padding=sum(slot >= first_repeat for slot in slots) if hits else result.padding,
            changes=changes,
            was_random=result.was_random or self._hook_was_random,
        )

    def _finished(self, step: BatchIndices, samples: list[Any], slots: list[int]) -> list[Any]:
        """Returns new samples in the form in which they are kept, and on the cache's device."""
        transfer = self._plan.transfer
        if self._plan.batch_hook is None:
            return [*map(transfer.moved, samples)] if transfer and self._is_on_device else samples
        if not samples:
            return []
        # Padding depends on the rest of the batch, so it must not get into the cache.
        if not self._pads:
            # Only default_collate is sure to copy, and a second run must not see the first's edits.
            own = mapped(_copied, samples) if self._output.collate_fn else samples
            with contextlib.suppress(rows.Ambiguous):
                return self._hooked(step, own, slots)
        pairs = zip(samples, slots, strict=True)
        return [self._hooked(step, [sample], [slot])[0] for sample, slot in pairs]

    def _hooked(self, step: BatchIndices, samples: list[Any], slots: list[int]) -> list[Any]:
        transfer = self._plan.transfer
        batch = self._assembler.collate(step, samples, partial(self._label, step, slots))
        batch = transfer.moved(batch) if transfer else batch
        batch = run_batch_hook(partial(self._watched_hook, step), step, batch)
        batch = batch if self._is_on_device else mapped(lambda value: value.to("cpu"), batch)
        if not self._output.batched:
            return [batch]
        return rows.split(batch, len(samples), None if self._output.collate_fn else samples[0])

    def _watched_hook(self, step: BatchIndices, batch: Any) -> Any:
        assert self._plan.batch_hook is not None
        batch = self._plan.batch_hook(batch)
        self._hook_was_random |= have_been_used(step.seed_for(Use.HOOK))
        return batch

    def _found(self, lookups: list[_Lookup]) -> dict[int, Any]:
        output, collate = self._output, self._output.detection_collate
        stacks = collate.images in ("stacked", "padded") if collate else not output.collate_fn
        is_copied = output.batched and stacks and self._plan.batch_hook is None
        return {slot: own.found.sample(is_copied) for slot, own in enumerate(lookups) if own.found}

    def _batch(self, step: BatchIndices, samples: list[Any], slots: list[int]) -> Any:
        if self._plan.batch_hook is None:
            return self._assembler.collate(step, samples, partial(self._label, step, slots))
        batch = rows.joined(samples, self._pads) if self._output.batched else samples[0]
        return collating.formatted(batch, replace(self._output, dtype=None))

    def _label(self, step: BatchIndices, slots: list[int], row: int) -> str:
        index, source_set = step.indices[slots[row]], self._plan.source_set
        return sample_label(index, source_set.locate([index]).name(0) if source_set else "")


def _copied(value: Any) -> Any:
    return value.clone() if isinstance(value, torch.Tensor) else copy.deepcopy(value)

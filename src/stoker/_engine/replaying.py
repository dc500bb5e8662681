"""Batches from a cache of finished samples. The workers make only what it lacks."""

import contextlib
import copy
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any

import torch

from stoker._base.errors import sample_label
from stoker._base.seeding import Use, have_been_used
from stoker._engine import collating, rows
from stoker._engine.assembly import collated
from stoker._engine.device.nesting import mapped
from stoker._engine.handover import hooked
from stoker._engine.made import Made
from stoker._engine.mixing import mixed_natively
from stoker._engine.replayed import Entry
from stoker._engine.work import Work
from stoker._sampling.batch_indices import BatchIndices

Submit = Callable[[BatchIndices], Callable[[], Made]]


def submit_lacking(work: Work, step: BatchIndices, submit: Submit) -> Callable[[], Made]:
    assert work.replayed is not None
    entries, keys = work.replayed.entries(step.indices), step.keys()
    slots = [slot for slot, entry in enumerate(entries) if entry.found is None]
    if len(slots) == len(entries):
        wait = submit(step)
    elif slots:
        wait = submit(step._replace(indices=[keys[slot] for slot in slots], slots=slots, padding=0))
    else:
        wait = partial(Made, [], 0)
    return lambda: _Replay(work, step, entries).completed(wait(), slots)


def _copied(value: Any) -> Any:
    return value.clone() if isinstance(value, torch.Tensor) else copy.deepcopy(value)


class _Replay:
    def __init__(self, work: Work, step: BatchIndices, entries: list[Entry]) -> None:
        self._work = work
        self._step = step
        self._entries = entries
        self._hook = work.handover.batch_hook
        self._ragged = work.recipe.output.ragged
        self._pads = bool(self._ragged and "padded" in (self._ragged.images, self._ragged.targets))
        self._was_random = False

    def completed(self, made: Made, slots: list[int]) -> Made:
        """`made` has the samples of those slots."""
        changes = {slots[place]: index for place, index in made.changes.items()}
        present = [slot for slot in slots if changes.get(slot, slot) is not None]
        samples = dict(zip(present, self._finished(made.batch or [], present), strict=True))
        self._keep({slot: sample for slot, sample in samples.items() if slot not in changes})
        samples |= self._found()
        order, hits = sorted(samples), len(self._entries) - len(slots)
        made.costs.cache_hits, made.costs.cache_misses = hits, len(slots)
        first_repeat = len(self._entries) - self._step.padding
        return replace(
            made,
            batch=self._batch([samples[slot] for slot in order], order) if order else None,
            samples=len(order),
            padding=sum(slot >= first_repeat for slot in order) if hits else made.padding,
            changes=changes,
            was_random=made.was_random or self._was_random,
        )

    def _finished(self, samples: list[Any], slots: list[int]) -> list[Any]:
        """In the form in which they are kept, and on the cache's device."""
        if self._hook is None:
            return list(map(self._placed, samples))
        if not samples:
            return []
        # Padding depends on the rest of the batch, so it must not get into the cache.
        if not self._pads:
            # Only default_collate is sure to copy, and a second run must not see the first's edits.
            own = mapped(_copied, samples) if self._work.recipe.output.collate_fn else samples
            with contextlib.suppress(rows.Ambiguous):
                return self._hooked(own, slots)
        return [self._hooked([one], [slot])[0] for one, slot in zip(samples, slots, strict=True)]

    def _hooked(self, samples: list[Any], slots: list[int]) -> list[Any]:
        recipe, transfer = self._work.recipe, self._work.handover.transfer
        batch = collated(recipe, self._step, samples, partial(self._label, slots))
        batch = hooked(self._watched_hook, self._step, transfer.moved(batch) if transfer else batch)
        batch = batch if self._is_on_device else mapped(lambda value: value.to("cpu"), batch)
        if not recipe.output.batched:
            return [batch]
        return rows.split(batch, len(samples), None if recipe.output.collate_fn else samples[0])

    def _watched_hook(self, batch: Any) -> Any:
        assert self._hook is not None
        batch = self._hook(batch)
        self._was_random |= have_been_used(self._step.seed_for(Use.HOOK))
        return batch

    def _placed(self, sample: Any) -> Any:
        transfer = self._work.handover.transfer
        return transfer.moved(sample) if transfer and self._is_on_device else sample

    def _keep(self, samples: dict[int, Any]) -> None:
        assert self._work.replayed is not None
        for slot, sample in samples.items():
            number, stamp, _ = self._entries[slot]
            self._work.replayed.samples.put(number, stamp, sample)

    def _found(self) -> dict[int, Any]:
        output = self._work.recipe.output
        stacks = (
            self._ragged.images in ("stacked", "padded") if self._ragged else not output.collate_fn
        )
        lends = output.batched and stacks and self._hook is None
        entries = enumerate(self._entries)
        return {slot: entry.found.sample(lends) for slot, entry in entries if entry.found}

    def _batch(self, samples: list[Any], slots: list[int]) -> Any:
        recipe = self._work.recipe
        if self._hook is None:
            batch = collated(recipe, self._step, samples, partial(self._label, slots))
            return mixed_natively(recipe, self._step, batch)
        batch = rows.joined(samples, self._pads) if recipe.output.batched else samples[0]
        return collating.formatted(batch, replace(recipe.output, dtype=None))

    def _label(self, slots: list[int], place: int) -> str:
        index = self._step.indices[slots[place]]
        return sample_label(
            index, self._work.locate([index]).name(0) if self._work.source_set else ""
        )

    @property
    def _is_on_device(self) -> bool:
        return self._work.cache is not None and self._work.cache.device is not None

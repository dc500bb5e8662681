"""The Python part of a batch: the user's transforms and hooks, collating and mixing."""

from collections.abc import Iterator
from contextlib import contextmanager
from functools import cached_property
from typing import Any

from torch.utils.data import default_collate, default_convert

from stoker._base.errors import add_note
from stoker._base.fields import fields_in
from stoker._base.seeding import (
    HeldGenerators,
    Use,
    borrowed_generators,
    have_been_used,
    seed_generators,
)
from stoker._base.stopwatch import timed
from stoker._engine import collating
from stoker._engine.forms import check_forms
from stoker._engine.mixing import mixed_on_host
from stoker._engine.plan import BatchSpec
from stoker._engine.stacking import Stacker
from stoker._sampling.order import BatchIndices
from stoker._transforms.buckets import sample_with_conditioning, target_with_conditioning
from stoker._transforms.fields import apply_python_steps
from stoker._transforms.plan.plan import applied


class Assembler:
    """Runs the Python code of a BatchSpec, and seeds the generators that the code can draw from.

    Those are the global ones, and those that the transforms and `dataset` hold.
    """

    def __init__(
        self, spec: BatchSpec, dataset: Any = None, stacker: Stacker | None = None
    ) -> None:
        """`dataset` is given only if its own code runs."""
        self.spec = spec
        self._dataset = dataset
        self._stacker = stacker
        self._has_steps = spec.works_on_targets or any(plan.rest for plan in spec.plans)

    @cached_property
    def held_generators(self) -> HeldGenerators:
        runs_code = self._dataset is not None or self.spec.calls_users_code
        roots = [self._dataset, *self.spec.users_objects] if runs_code else []
        return HeldGenerators(*(roots or [self.spec.output.users_collate]))

    @cached_property
    def _holds_generators(self) -> bool:
        return len(self.held_generators) > 0

    @contextmanager
    def borrowed_generators(self) -> Iterator[None]:
        """Restores all the generators afterwards."""
        with borrowed_generators(), self.held_generators.borrowed():
            yield

    def seed(self, seed: int) -> None:
        seed_generators(seed)
        if self._holds_generators:
            self.held_generators.seed(seed)

    @contextmanager
    def seeded(self, seed: int) -> Iterator[None]:
        """Seeds all the generators for one call of the user's code."""
        with self.borrowed_generators():
            self.seed(seed)
            yield

    def has_drawn(self, seed: int) -> bool:
        """Whether any generator has been used since it was given this seed."""
        return have_been_used(seed) or self.held_generators.have_been_used(seed)

    def transformed(self, sample: Any, part: int = 0) -> Any:
        """Applies the steps that the core has left, for a sample of that source."""
        keys = self.spec.output.row_keys
        sample = keys.split(sample) if keys and isinstance(sample, dict) else sample
        if self._has_steps:
            try:
                sample = self._after_steps(sample, part)
            except (TypeError, AttributeError) as error:
                if keys:
                    add_note(error, keys.advice)
                raise
        sample = sample_with_conditioning(sample)
        sample = keys.joined(*sample) if keys else sample
        return self._stacker.place(sample) if self._stacker else sample

    def _after_steps(self, sample: Any, part: int) -> Any:
        spec = self.spec
        plan, on_target = spec.plans[part], spec.target_transforms[part] or spec.sample_hook
        if not plan.rest and not on_target:
            return sample
        image, *others = sample if isinstance(sample, tuple | list) else (sample,)
        if not others:
            if on_target:
                raise ValueError("the samples have no target for target_transform or sample_hook")
            return applied(plan.rest, image)
        if plan.rest and fields_in(others[1:]):
            image, others = apply_python_steps(plan, image, others)
        else:
            image, others[0] = apply_python_steps(plan, image, others[0])
        return (image, self.finished_target(image, others[0], part), *others[1:])

    def finished_target(self, image: Any, target: Any, part: int) -> Any:
        """Applies `target_transform` and `sample_hook`."""
        target = target_with_conditioning(applied(self.spec.target_transforms[part], target))
        if self.spec.sample_hook is None:
            return target
        if (target := timed("sample_hook", self.spec.sample_hook, image, target)) is None:
            raise TypeError("sample_hook returned None; it has to return the target")
        return target

    def batch(self, step: BatchIndices, samples: Any, label: collating.Labeller) -> Any:
        """Returns what a worker hands on: the finished batch, or samples for the cache stage."""
        output = self.spec.output
        if output.collated:
            return mixed_on_host(self.spec, self.spec.mix, step, self.collate(step, samples, label))
        if not isinstance(samples, list):
            raise ValueError("a 'transformed' cache needs __getitems__ to return a list of samples")
        if output.users_collate or not output.batched:
            return samples
        return [collating.formatted(collating.with_tensors(sample), output) for sample in samples]

    def collate(self, step: BatchIndices, samples: Any, label: collating.Labeller) -> Any:
        output = self.spec.output
        if collate_fn := output.users_collate:
            with self.seeded(step.seed_for(Use.BATCH)):
                batch = timed("collate_fn", collate_fn, samples if output.batched else samples[0])
        elif output.batched:
            if output.is_blended:
                check_forms(samples, label, with_targets=output.detection_collate is None)
            stack = self._stacker.collate if self._stacker else default_collate
            batch = collating.collate(samples, label, output.detection_collate, stack)
            batch = collating.with_views_joined(batch) if self.spec.plan.joins_views else batch
        else:
            batch = default_convert(samples[0])
        return collating.formatted(batch, output)

    def empty_batch(self, step: BatchIndices) -> Any:
        if self.spec.output.users_collate is None:
            raise ValueError("the batch sampler gave an empty batch, which needs a collate_fn")
        return mixed_on_host(self.spec, self.spec.mix, step, self.collate(step, [], str))

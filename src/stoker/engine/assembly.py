"""The last steps of a batch, on the consumer's thread: the user's Python code, and collating."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch.utils.data import TensorDataset, default_collate
from torch.utils.data._utils.pin_memory import pin_memory

from stoker.engine import collating, stacking
from stoker.engine.job import Job
from stoker.engine.mixing import mixed, with_mixed_labels
from stoker.engine.seeding import borrowed_generators, seed_for_batch, seed_for_sample
from stoker.engine.work import Work
from stoker.errors import noting_sample, sample_label
from stoker.order.schedule import Span
from stoker.plan.plan import Form
from stoker.sources.arrays import Arrays, collated_targets, targets_at


def batch_from_job(work: Work, job: Job) -> Any:
    if not job.stacks:
        return _pinned(work, mixed(work, job.span, _loose_batch(work, job)))
    batch = _stacked_batch(work, job)
    if job.mixing is None:
        return _pinned(work, mixed(work, job.span, batch))
    return _pinned(work, with_mixed_labels(work, job.mixing, *batch))


def batch_from_dataset(work: Work, span: Span) -> Any:
    if gathers_tensors(work):
        rows = torch.from_numpy(work.schedule.index_array(span))
        parts = [tensor.index_select(0, rows.to(tensor.device)) for tensor in work.dataset.tensors]
        return _pinned(work, mixed(work, span, collating.formatted(parts, work.output)))
    indices = work.schedule.indices(span)

    def sample(slot: int) -> Any:
        return _transformed(work, work.dataset[indices[slot]])

    batch = _batch_in_python(work, span, indices, lambda _: "", sample)
    return _pinned(work, mixed(work, span, batch))


def gathers_tensors(work: Work) -> bool:
    """Whether a batch is just some rows of each of a TensorDataset's tensors."""
    untouched = not (work.plan.rest or work.target_transform or work.output.collate_fn)
    return (
        untouched
        and type(work.dataset) is TensorDataset
        and all(type(t) is torch.Tensor and t.layout == torch.strided for t in work.dataset.tensors)
    )


def _stacked_batch(work: Work, job: Job) -> list[Any]:
    targets = _collated_targets(work, job)
    if work.plan.joins_views and (whole := stacking.joined(job.stacks)):
        return [whole.images(job.memory), collating.repeated(targets, len(job.stacks))]
    views = [stack.images(job.memory) for stack in job.stacks]
    batch = [views if work.plan.forks else views[0], targets]
    return collating.with_views_joined(batch) if work.plan.joins_views else batch


def _targets(job: Job) -> list[Any]:
    return targets_at(job.source, job.indices) if isinstance(job.source, Arrays) else job.targets


def _collated_targets(work: Work, job: Job) -> Any:
    transform = work.target_transform
    if transform is None and isinstance(job.source, Arrays):
        return collated_targets(job.source, job.indices)
    targets = _targets(job)
    if transform is None:
        return default_collate(targets)
    indices = job.indices.tolist()
    return default_collate(
        _each_sample(job.span, indices, job.name, lambda i: transform(targets[i]))
    )


def _loose_batch(work: Work, job: Job) -> Any:
    targets = _targets(job)

    def sample(slot: int) -> Any:
        return _transformed(work, (_loose_image(work, job, slot), targets[slot]))

    return _batch_in_python(work, job.span, job.indices.tolist(), job.name, sample)


def _loose_image(work: Work, job: Job, slot: int) -> Any:
    plan, images = work.plan, []
    shown = plan.has_python_steps or work.output.collate_fn is not None
    # The user's code may be ImageOps.exif_transpose.
    info = job.info(slot) if shown and any(tail.form is Form.PIL for tail in plan.tails) else {}
    for index, (view, tail) in enumerate(zip(plan.program.views, plan.tails, strict=True)):
        image = tail.form.image(view, *job.batch.take_loose(slot, index))
        if tail.form is Form.PIL:
            image.info = info.copy()
        for step in tail.steps:
            image = step(image)
        images.append(image)
    return tuple(images) if plan.forks else images[0]


def _transformed(work: Work, sample: Any) -> Any:
    if not work.plan.rest and work.target_transform is None:
        return sample
    image, *others = sample if isinstance(sample, tuple | list) else (sample,)
    for step in work.plan.rest:
        image = step(image)
    if work.target_transform is not None:
        if not others:
            raise ValueError("there is a target_transform, but the samples have no target")
        others[0] = work.target_transform(others[0])
    return (image, *others) if others else image


def _each_sample(
    span: Span, indices: Sequence[int], name: Callable[[int], str], make: Callable[[int], Any]
) -> list[Any]:
    samples = []
    with borrowed_generators():
        for slot, index in enumerate(indices):
            seed_for_sample(span, slot)
            with noting_sample(index, name(slot)):
                samples.append(make(slot))
    return samples


def _batch_in_python(
    work: Work,
    span: Span,
    indices: Sequence[int],
    name: Callable[[int], str],
    make: Callable[[int], Any],
) -> Any:
    samples = _each_sample(span, indices, name, make)
    if work.output.collate_fn is None:
        batch = collating.collate(samples, lambda slot: sample_label(indices[slot], name(slot)))
        batch = collating.with_views_joined(batch) if work.plan.joins_views else batch
    else:
        with borrowed_generators():
            seed_for_batch(span)
            batch = work.output.collate_fn(samples)
    return collating.formatted(batch, work.output)


def _pinned(work: Work, batch: Any) -> Any:
    return pin_memory(batch) if work.output.pinned else batch

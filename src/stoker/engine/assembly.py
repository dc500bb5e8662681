"""The last steps of a batch, on the consumer's thread: the user's Python code, and collating."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from PIL import Image
from torch.utils.data import default_collate
from torch.utils.data._utils.pin_memory import pin_memory
from torchvision import tv_tensors
from torchvision.transforms.functional import pil_to_tensor

from stoker.engine.job import Job
from stoker.engine.seeding import borrowed_generators, seed_for_batch, seed_for_sample
from stoker.engine.work import Output, Work
from stoker.errors import DataError, noting_sample, sample_label
from stoker.order.schedule import Span
from stoker.plan.levels import cast_floats
from stoker.plan.plan import Form, Plan


def batch_from_job(work: Work, job: Job) -> Any:
    if work.plan.native.stacked:
        return _pinned([_stacked_images(work.plan, job), _targets(work, job)], work.output)

    def sample(slot: int) -> Any:
        return _transformed(work, (_loose_image(work, job, slot), job.targets[slot]))

    return _batch_in_python(work.output, job.span, job.indices, job.name, sample)


def batch_from_dataset(work: Work, span: Span) -> Any:
    indices = work.schedule.indices(span)

    def sample(slot: int) -> Any:
        return _transformed(work, work.dataset[indices[slot]])

    return _batch_in_python(work.output, span, indices, lambda _: "", sample)


def _stacked_images(plan: Plan, job: Job) -> torch.Tensor:
    assert plan.native.size is not None
    height, width = plan.native.size
    items = job.memory.view(plan.native.dtype)
    if plan.native.channels_last:
        return items.view(-1, height, width, 3).permute(0, 3, 1, 2)
    return items.view(-1, 3, height, width)


def _targets(work: Work, job: Job) -> Any:
    if (transform := work.target_transform) is None:
        return default_collate(job.targets)
    targets = _each_sample(job.span, job.indices, job.name, lambda i: transform(job.targets[i]))
    return default_collate(targets)


def _loose_image(work: Work, job: Job, slot: int) -> Any:
    plan = work.plan
    data, (height, width) = job.batch.take_loose(slot)
    if plan.form is Form.PIL:
        image = Image.fromarray(data.reshape(height, width, 3))
        if plan.rest or work.output.collate_fn:
            image.info = job.info(slot)  # The user's code may be ImageOps.exif_transpose.
        return image
    tensor = torch.from_numpy(data).view(plan.native.dtype).view(3, height, width)
    return tv_tensors.Image(tensor) if plan.form is Form.TV_IMAGE else tensor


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
    output: Output,
    span: Span,
    indices: Sequence[int],
    name: Callable[[int], str],
    make: Callable[[int], Any],
) -> Any:
    samples = _each_sample(span, indices, name, make)
    if output.collate_fn is None:
        samples = [_with_tensors(sample) for sample in samples]
        _check_sizes(samples, lambda slot: sample_label(indices[slot], name(slot)))
        batch = default_collate(samples)
    else:
        with borrowed_generators():
            seed_for_batch(span)
            batch = output.collate_fn(samples)
    if type(batch) in (tuple, list) and batch:
        batch = type(batch)([_formatted(batch[0], output), *batch[1:]])
    else:
        batch = _formatted(batch, output)
    return _pinned(batch, output)


def _with_tensors(value: Any) -> Any:
    if type(value) in (tuple, list):
        return type(value)(_with_tensors(item) for item in value)
    return pil_to_tensor(value) if isinstance(value, Image.Image) else value


def _check_sizes(samples: list[Any], label: Callable[[int], str]) -> None:
    images = [sample[0] if isinstance(sample, tuple) and sample else sample for sample in samples]
    if not all(isinstance(image, torch.Tensor) for image in images):
        return
    for slot, image in enumerate(images):
        if image.shape != images[0].shape:
            raise DataError(
                f"images of different sizes cannot share a batch: {label(0)} is "
                f"{tuple(images[0].shape)} and {label(slot)} is {tuple(image.shape)}; "
                "resize or crop them to one size, or pass a collate_fn"
            )


def _formatted(images: Any, output: Output, nested: bool = False) -> Any:
    """Inside a container, only tensors of three or more dimensions are taken for images."""
    if type(images) in (tuple, list):
        return type(images)(_formatted(item, output, nested=True) for item in images)
    if type(images) is dict:
        return {key: _formatted(item, output, nested=True) for key, item in images.items()}
    if not isinstance(images, torch.Tensor) or (nested and images.ndim < 3):
        return images
    images = cast_floats(images, output.dtype)
    if output.channels_last and images.ndim == 4:
        images = images.contiguous(memory_format=torch.channels_last)
    return images


def _pinned(batch: Any, output: Output) -> Any:
    return pin_memory(batch) if output.pinned else batch

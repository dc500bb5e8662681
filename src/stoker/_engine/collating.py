"""From a list of samples to a batch, in the loader's output format."""

import contextlib
from collections.abc import Callable
from typing import Any

import torch
from PIL import Image
from torchvision.transforms import PILToTensor

from stoker._base.errors import DataError, add_note
from stoker._base.fields import fields_in
from stoker._engine.detection import Collate
from stoker._engine.plan import OutputOptions
from stoker._transforms.plan.input_spec import cast_floats
from stoker._transforms.plan.native_run import NativeIfPil

_pil_to_tensor = NativeIfPil([PILToTensor()])

Labeller = Callable[[int], str]  # Names the sample in a row of the batch.


def collate(
    samples: list[Any],
    label: Labeller,
    detection: Collate | None,
    default: Callable[[list[Any]], Any],
) -> Any:
    """Collates with `detection`, or with a `default` that equals default_collate.

    PIL images become tensors first.
    """
    if not (detection or has_pil_images(samples[0]) or _have_other_keys(samples)):
        # Most batches need none of the checks below, which then only explain a failure.
        with contextlib.suppress(RuntimeError, TypeError, AttributeError):
            return default(samples)
    samples = [with_tensors(sample) for sample in samples]
    if detection is None or detection.images == "stacked":
        _check_sizes(samples, label)
    if detection:
        return detection(samples)
    if lists_targets(samples):
        return Collate(images="stacked")(samples)  # default_collate would drop those fields.
    try:
        return default(samples)
    except RuntimeError as error:
        if _need_lists(samples):
            add_note(error, "for targets with boxes, pass collate_fn=stoker.detection.Collate()")
        raise


def lists_targets(samples: list[Any]) -> bool:
    """Whether only some of the targets have fields, so that they are not collated."""
    return _have_other_keys(samples) and _need_lists(samples)


def with_views_joined(batch: Any) -> Any:
    """Puts the views in timm's order: all of the first view, then all of the next."""
    if not isinstance(batch, list) or not isinstance(batch[0], list):
        return batch
    views, *others = batch
    if len({view.shape for view in views}) > 1:
        raise ValueError(f"the splits differ in size: {[tuple(view.shape) for view in views]}")
    return [torch.cat(views), *(repeated(other, len(views)) for other in others)]


def repeated(targets: Any, times: int) -> Any:
    """Returns collated targets as if the samples had come that many times over."""
    if isinstance(targets, torch.Tensor):
        return torch.cat([targets] * times)
    if isinstance(targets, dict):
        return {key: repeated(value, times) for key, value in targets.items()}
    if all(isinstance(item, str | bytes) for item in targets):
        return targets * times
    return [repeated(item, times) for item in targets]


def formatted(batch: Any, output: OutputOptions) -> Any:
    """Applies `dtype` and `channels_last` to a batch's images."""
    if type(batch) in (tuple, list) and batch:
        return type(batch)([_formatted(batch[0], output), *batch[1:]])
    return _formatted(batch, output)


def with_tensors(value: Any) -> Any:
    if type(value) in (tuple, list):
        return type(value)(with_tensors(item) for item in value)
    if type(value) is dict:
        return {key: with_tensors(item) for key, item in value.items()}
    return _pil_to_tensor(value) if isinstance(value, Image.Image) else value


def has_pil_images(value: Any) -> bool:
    if type(value) in (tuple, list, dict):
        return any(map(has_pil_images, value.values() if type(value) is dict else value))
    return isinstance(value, Image.Image)


def _have_other_keys(samples: list[Any]) -> bool:
    """Whether these are (image, dict) pairs, and a later dict has a key that the first lacks."""
    if not all(type(own) is tuple and len(own) == 2 and type(own[1]) is dict for own in samples):
        return False
    return any(target.keys() - samples[0][1].keys() for _, target in samples)


def _need_lists(samples: list[Any]) -> bool:
    """Whether there are fields, such as boxes, that a batch does not stack by default."""
    return not fields_in(samples).are_stacked


def _check_sizes(samples: list[Any], label: Labeller) -> None:
    images = [sample[0] if isinstance(sample, tuple) and sample else sample for sample in samples]
    if all(type(image) is tuple and len(image) == len(images[0]) for image in images):
        for views in zip(*images, strict=True):
            _check_sizes([(view,) for view in views], label)
    if not all(isinstance(image, torch.Tensor) for image in images):
        return
    for slot, image in enumerate(images):
        if image.shape != images[0].shape:
            raise DataError(
                f"images of different sizes cannot share a batch: {label(0)} is "
                f"{tuple(images[0].shape)} and {label(slot)} is {tuple(image.shape)}; "
                "resize or crop them to one size, or pass a collate_fn such as "
                "stoker.detection.Collate(images='padded')"
            )


def _formatted(images: Any, output: OutputOptions, nested: bool = False) -> Any:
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

"""Calls Python transforms on an image together with a target whose fields must move with it."""

import inspect
from collections.abc import Iterator
from typing import Any

import numpy as np
import torch
from PIL import Image
from torchvision import transforms as v1
from torchvision import tv_tensors
from torchvision.transforms import v2

from stoker._base.errors import add_note
from stoker._base.fields import Fields, Images, Kind, fields_in, map_fields, possible_fields_in
from stoker._base.names import step_name

# These change only the target, so they can run between native ops.
TARGET_ONLY = tuple(
    getattr(v2, name)
    for name in (
        *("SanitizeBoundingBoxes", "ClampBoundingBoxes", "ConvertBoundingBoxFormat"),
        *("SetClampingMode", "SanitizeKeyPoints", "ClampKeyPoints"),
    )
    if hasattr(v2, name)
)
# These take one image. A loss needs a second image on the same scale, so it gets them too.
V1_CONVERSIONS = (v1.ToTensor, v1.PILToTensor, v1.ConvertImageDtype, v1.Normalize)
# These take only the image, and leave every pixel in its place.
_IN_PLACE = (
    *(*V1_CONVERSIONS, v1.ToPILImage),
    *(v1.ColorJitter, v1.Grayscale, v1.RandomGrayscale, v1.GaussianBlur, v1.RandomErasing),
    *(v1.RandomInvert, v1.RandomPosterize, v1.RandomSolarize, v1.RandomAdjustSharpness),
    *(v1.RandomAutocontrast, v1.RandomEqualize, torch.nn.Identity),
)
_SEQUENCES = (v1.Compose, v2.Compose, torch.nn.Sequential, torch.nn.ModuleList)
_V1_CONTAINERS = (v1.RandomApply, v1.RandomChoice, v1.RandomOrder)
_V2_CONTAINERS = (v2.RandomApply, v2.RandomChoice, v2.RandomOrder)
_IMAGE_TYPES = (Image.Image, tv_tensors.Image, tv_tensors.Video, np.ndarray)
# The fields of a COCO or VOC target that have a row for each box.
PER_BOX = ("labels", "iscrowd", "area", "visibility", "keypoints", "difficult")
_WAYS_OUT = (
    "Use torchvision's v2 transform, or a function that takes and returns (image, target). If it "
    "moves no pixels, say so with `lambda image, target: (step(image), target)`"
)


class PairedStep:
    """One step of a transform, as a function from (image, target) to (image, target).

    A step that can take both is given both. Nothing shows whether an unknown function of the image
    alone moves pixels, so it is refused for a target with fields.

    Args:
        in_place: The caller knows that the step leaves every pixel in its place.
    """

    def __init__(self, step: Any, in_place: bool = False) -> None:
        self.__name__ = step_name(step)
        self._step = step
        self._takes_both = takes_target(step)
        self._in_place = in_place or all(type(part) in _IN_PLACE for part in parts_of(step))
        self._call = _sanitizing_all_rows(step)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, PairedStep) and bool(self._step == other._step)

    def __hash__(self) -> int:
        return hash(self.__name__)

    def __call__(self, pair: tuple[Any, Any]) -> tuple[Any, Any]:
        image, target = pair
        if type(self._step) in V1_CONVERSIONS:
            return _all_converted(self._step, image, target)
        if not self._takes_both:
            self.check(fields_in(target))
            return self._call(image), target
        if isinstance(self._step, TARGET_ONLY) and not fields_in(target):
            return pair  # v2 would raise for an image that has no annotations.
        try:
            result = self._call(image, target)
        except Exception as error:
            is_own = type(self._step).__module__.startswith("stoker.")
            if not (is_own or isinstance(self._step, v2.Transform) or needs_target(self._step)):
                add_note(error, f"{self.__name__} was given (image, target). {_WAYS_OUT}.")
            raise
        if not isinstance(result, tuple | list) or len(result) != 2:
            raise ValueError(
                f"{self.__name__} was given (image, target), and returned a "
                f"{type(result).__name__} instead of both. {_WAYS_OUT}."
            )
        return result[0], result[1]

    def check(self, fields: Fields) -> None:
        """Raises ValueError if the step could leave these fields behind."""
        if fields and not (self._takes_both or self._in_place):
            raise ValueError(
                f"{self.__name__} takes only the image, so it could move the pixels and leave the "
                f"target's {fields.describe()} behind. {_WAYS_OUT}."
            )


def apply_paired(transform: Any, image: Any, target: Any) -> tuple[Any, Any]:
    """Applies a transform, or a list of them, to an image and its target."""
    for step in _in_sequence(transform):
        image, target = PairedStep(step)((image, target))
    return image, target


def takes_target(step: Any) -> bool:
    """Returns whether the step can be called with (image, target), and then sees both."""
    if isinstance(step, v2.Transform):
        return not any(map(_is_lambda_for_images, parts_of(step)))
    return _accepts(step, 2)


def needs_target(step: Any) -> bool:
    """Returns whether the step is of no use without a target."""
    if isinstance(step, v2.Transform):
        return isinstance(step, TARGET_ONLY)
    if type(step).__module__ == v1.Compose.__module__:  # Each epoch asks, and signatures are slow.
        return False
    return _accepts(step, 2) and not _accepts(step, 1)


def parts_of(transform: Any) -> Iterator[Any]:
    """Yields the steps that do the work, from inside compositions and random containers."""
    for step in _in_sequence(transform):
        if type(step) in (*_V1_CONTAINERS, *_V2_CONTAINERS):
            yield from parts_of(step.transforms)
        else:
            yield step


def _all_converted(step: Any, image: Any, target: Any) -> tuple[Any, Any]:
    """Applies a conversion of v1 to each image. Several become `tv_tensors`, for later steps."""
    if not any(issubclass(own.kind, Images) for own in possible_fields_in(target).members):
        return step(image), target

    def convert(kind: type[Kind], value: Any) -> Any:
        is_pil = isinstance(value, Image.Image)
        if not issubclass(kind, Images) or (is_pil and len(value.getbands()) == 1):
            return value  # Such a PIL image may be a mask.
        if is_pil or type(step) not in (v1.ToTensor, v1.PILToTensor):
            return step(value).as_subclass(tv_tensors.Image)
        is_scaled = type(step) is v1.ToTensor and value.dtype is torch.uint8
        return (value / 255).as_subclass(tv_tensors.Image) if is_scaled else value

    return step(image).as_subclass(tv_tensors.Image), map_fields(target, convert)


def _in_sequence(transform: Any) -> Iterator[Any]:
    if isinstance(transform, list | tuple) or type(transform) in _SEQUENCES:
        for step in getattr(transform, "transforms", transform):
            yield from _in_sequence(step)
    else:
        yield transform


def _accepts(step: Any, count: int) -> bool:
    function = step.forward if isinstance(step, torch.nn.Module) else step
    try:
        inspect.signature(function).bind(*[None] * count)
    except (TypeError, ValueError):
        return False
    return True


def _is_lambda_for_images(step: Any) -> bool:
    return isinstance(step, v2.Lambda) and all(issubclass(t, _IMAGE_TYPES) for t in step.types)


def _sanitizing_all_rows(step: Any) -> Any:
    """By default, v2 drops a box and its label but keeps its crowd flag and its area."""
    if type(step) is not v2.SanitizeBoundingBoxes or step.labels_getter != "default":
        return step
    if step._forward_hooks or step._forward_pre_hooks:
        return step
    return _Sanitize(step.min_size, step.min_area, _PerBoxFields(step._labels_getter))


class _Sanitize(v2.SanitizeBoundingBoxes):  # type: ignore[misc]
    def transform(self, item: Any, params: dict[str, Any]) -> Any:
        """Keeps the type of keypoints. v2 returns a plain tensor, which no later step moves."""
        rows = super().transform(item, params)
        is_bare = isinstance(item, tv_tensors.TVTensor) and type(rows) is torch.Tensor
        return tv_tensors.wrap(rows, like=item) if is_bare else rows


class _PerBoxFields:
    """A `labels_getter` that returns all per-box fields of a COCO target."""

    def __init__(self, default: Any) -> None:
        self._default = default

    def __call__(self, pair: tuple[Any, Any]) -> Any:
        target = pair[1]
        if not (isinstance(target, dict) and isinstance(target.get("iscrowd"), torch.Tensor)):
            return self._default(pair)
        return [target[name] for name in PER_BOX if isinstance(target.get(name), torch.Tensor)]

"""The native steps for a second image, which are planned for its own type as v2 would treat it."""

import copy
from collections.abc import Iterable
from dataclasses import replace
from typing import Any

from torchvision.transforms import InterpolationMode, v2

from stoker._base.paired import V1_CONVERSIONS
from stoker._transforms.plan.input_spec import InputSpec
from stoker._transforms.plan.native_run import NativeRun
from stoker._transforms.plan.plan import ImageType, NotNative, Transform

# For each form that the core takes: the channels, and whether it is a tensor.
_FORMS = {
    "RGB": (3, False),
    "L": (1, False),
    "P": (1, False),
    "3 x H x W uint8 on cpu": (3, True),
    "1 x H x W uint8 on cpu": (1, True),
}
# The steps that Pillow does to a palette's indices as to grey levels, with its nearest filter.
_ON_INDICES = (
    *(v2.Resize, v2.RandomResize, v2.RandomShortestSize, v2.ScaleJitter, v2.RandomResizedCrop),
    *(v2.RandomCrop, v2.CenterCrop, v2.Pad, v2.RandomHorizontalFlip, v2.RandomVerticalFlip),
    *(v2.RandomRotation, v2.RandomAffine, v2.RandomPerspective, v2.Identity),
    *(v2.ToImage, v2.PILToTensor, v2.ToTensor),
)


def second_image_run(form: str, steps: Iterable[Transform]) -> NativeRun:
    """Returns the steps as ops for an image of this form, or raises NotNative.

    Each step is one op as it is for the first image, so the same key gives both the same draws.
    The first image has decided whether an op may read boxes or take a bucket's size.
    """
    if form not in _FORMS:
        raise NotNative(f"an image in the target is {form}, and not of 8-bit grey or RGB")
    channels, is_tensor = _FORMS[form]
    run = NativeRun(replace(InputSpec.pil_image(channels), has_boxes=True, knows_bucket=True))
    for step in (v2.ToImage(), *steps) if is_tensor else steps:
        check_is_image(run, step)
        is_pil = run.spec.table.image_type is ImageType.PIL
        if is_pil and run.spec.table.channels == 1 and type(step) in V1_CONVERSIONS:
            raise NotNative("it passes a grey PIL image in the target by, since that may be a mask")
        has_palette = form == "P" and is_pil
        try:
            run = run.with_step(_for_indices(step) if has_palette else step)
        except NotNative as reason:
            raise NotNative(f"for an image in the target, {reason}") from None
    return run


def _for_indices(step: Transform) -> Any:
    if type(step) not in _ON_INDICES:
        raise NotNative("a palette image follows only crops, resizes, flips, pads and warps")
    if hasattr(step, "interpolation"):
        nearest: Any = copy.copy(step)
        nearest.interpolation = InterpolationMode.NEAREST
        return nearest
    return step


def check_is_image(run: NativeRun, step: Transform) -> None:
    """Raises NotNative for a plain tensor, since v2 transforms only one of a sample's at most."""
    if run.spec.table.image_type is ImageType.TENSOR and isinstance(step, v2.Transform):
        raise NotNative("beside a second image, v2 passes plain tensors by; use ToImage()")

"""The native steps for a second image, which are planned for its own type as v2 would treat it."""

from collections.abc import Iterable
from dataclasses import replace

from torchvision.transforms import v2

from stoker._transforms.plan.input_spec import InputSpec
from stoker._transforms.plan.native_run import NativeRun
from stoker._transforms.plan.plan import ImageType, NotNative, Transform

# For each form that the core takes: the channels, and whether it is a tensor.
_FORMS = {
    "RGB": (3, False),
    "L": (1, False),
    "3 x H x W uint8 on cpu": (3, True),
    "1 x H x W uint8 on cpu": (1, True),
}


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
        check_is_image(run)
        try:
            run = run.with_step(step)
        except NotNative as reason:
            raise NotNative(f"for an image in the target, {reason}") from None
    return run


def check_is_image(run: NativeRun) -> None:
    """Raises NotNative for a plain tensor, since v2 transforms only one of a sample's at most."""
    if run.spec.table.image_type is ImageType.TENSOR:
        raise NotNative("beside a second image, v2 passes plain tensors by; use ToImage()")

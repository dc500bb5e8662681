"""torchvision's crops, pads, resizes, flips and affine transforms."""

import platform
from typing import Any

import torch

from stoker._codecs import pillow
from stoker._transforms.native import geometry
from stoker._transforms.native.geometry import Border, Margins
from stoker._transforms.native.op import Op
from stoker._transforms.plan import settings
from stoker._transforms.plan.input_spec import InputSpec
from stoker._transforms.plan.plan import NotNative
from stoker._transforms.plan.torchvision.versions import CPU_DEPENDENT, fill_of, library


def border(mode: Any, fill: Any, given: InputSpec) -> Border:
    if mode not in ("constant", "edge", "reflect", "symmetric"):
        raise NotNative(f"its padding mode is {mode!r}")
    return Border(mode, given.colour(fill)) if mode == "constant" else Border(mode)


def fixed_crops(step: Any, given: InputSpec) -> list[tuple[Op, ...]]:
    """The ops that make each view of a FiveCrop or a TenCrop."""
    size = settings.size(step.size)
    corners = [(right, bottom) for bottom in (False, True) for right in (False, True)]
    crops = [*(geometry.CornerCrop(size, *corner) for corner in corners)]
    five: list[tuple[Op, ...]] = [*zip(crops), (geometry.CenterCrop(size, Border()),)]
    if not hasattr(step, "vertical_flip"):
        return five
    flip = geometry.Flip(horizontal=not step.vertical_flip, probability=None)
    return five + [(flip, *crop) for crop in five]


def _resize_method(step: Any, given: InputSpec) -> tuple[str, str]:
    """Returns the filter of a resize, and the core's name for the arithmetic that applies it."""
    given.require_bytes()
    name = settings.filter_name(step.interpolation)
    if not given.is_tensor:
        return name, pillow.RESAMPLING
    # torch's nearest-exact rounds by the tensor's memory layout, which the core does not track.
    mode = getattr(step.interpolation, "value", step.interpolation)
    if mode == "nearest-exact" or name not in ("nearest", "bilinear", "bicubic"):
        given.require_pil(f"the core does not have torch's {mode!r} filter")
    if name != "nearest" and library(step) == "v1":
        given.require_pil("v1, unlike v2, resizes a tensor in floats")
    if name == "bilinear" and not _torch_resizes_bytes():
        given.require_pil("torchvision resizes a tensor in floats on this CPU")
    return name, "torch" if step.antialias else "torch-no-antialias"


def _torch_resizes_bytes() -> bool:
    """Whether v2's bilinear resize of a uint8 tensor stays in integers, as the core's does."""
    is_arm = platform.machine() in ("aarch64", "arm64")
    return is_arm or torch.backends.cpu.get_cpu_capability() in ("AVX2", "AVX512")


def _random_resized_crop(step: Any, given: InputSpec) -> Op:
    name, resampling = _resize_method(step, given)
    return geometry.RandomResizedCrop(
        settings.size(step.size),
        settings.interval(step.scale, 0),
        settings.positive_interval(step.ratio),
        (name,),
        resampling,
    )


def _resize(step: Any, given: InputSpec) -> Op:
    longest = None if step.max_size is None else settings.whole(step.max_size, 1)
    sides = [] if step.size is None else settings.sides(step.size)
    if len(sides) == 2 and longest is None:
        return geometry.Resize(settings.size(sides), *_resize_method(step, given))
    if len(sides) == 1 and (longest is None or longest > sides[0]):
        return geometry.ResizeShorterSide(sides[0], longest, *_resize_method(step, given))
    if not sides and longest is not None:
        return geometry.ResizeShorterSide(None, longest, *_resize_method(step, given))
    raise NotNative("its size and max_size do not go together")


def _center_crop(step: Any, given: InputSpec) -> Op:
    size = settings.size(step.size)
    fits = given.size is not None and size[0] <= given.size[0] and size[1] <= given.size[1]
    return geometry.CenterCrop(size, Border() if fits else border("constant", 0, given))


def _margins(padding: Any) -> Margins:
    values = list(padding) if isinstance(padding, list | tuple) else [padding]
    if len(values) not in (1, 2, 4):
        raise NotNative(f"a padding of {padding!r} does not have one, two or four sides")
    return Margins(*[settings.whole(v, -settings.MAX_SIDE) for v in values] * (4 // len(values)))


def _padding_border(step: Any, margins: Margins, given: InputSpec) -> Border:
    if min(margins) < 0 and step.padding_mode != "constant":
        given.require_pil("torch mirrors a tensor before it cuts it")
    return border(step.padding_mode, fill_of(step, given), given)


def _pad(step: Any, given: InputSpec) -> Op:
    margins = _margins(step.padding)
    return geometry.Pad(margins, _padding_border(step, margins, given))


def _random_crop(step: Any, given: InputSpec) -> Op:
    margins = _margins(step.padding or 0)
    if library(step) == "v2":
        left, right, top, bottom = margins
        margins = Margins(left, top, right, bottom)
    pads = bool(step.pad_if_needed) or max(margins) > 0
    return geometry.RandomCrop(
        settings.size(step.size),
        margins,
        _padding_border(step, margins, given) if pads else Border(),
        bool(step.pad_if_needed),
        library(step),
    )


def _horizontal_flip(step: Any, given: InputSpec) -> Op:
    return geometry.Flip(horizontal=True, probability=float(step.p))


def _vertical_flip(step: Any, given: InputSpec) -> Op:
    return geometry.Flip(horizontal=False, probability=float(step.p))


def _random_rotation(step: Any, given: InputSpec) -> Op:
    given.require_pil(CPU_DEPENDENT)
    return geometry.RandomRotation(
        settings.interval(step.degrees),
        settings.filter_name(step.interpolation, settings.WARP_FILTERS),
        bool(step.expand),
        None if step.center is None else settings.pair(step.center),
        given.colour(fill_of(step, given)),
    )


def _random_affine(step: Any, given: InputSpec) -> Op:
    given.require_pil(CPU_DEPENDENT)
    shear = [*(step.shear or ()), 0, 0, 0, 0]
    return geometry.RandomAffine(
        settings.interval(step.degrees),
        settings.pair(step.translate or (0, 0)),
        settings.positive_interval(step.scale or (1, 1)),
        settings.interval(shear[:2]),
        settings.interval(shear[2:4]),
        settings.filter_name(step.interpolation, settings.WARP_FILTERS),
        None if step.center is None else settings.pair(step.center),
        given.colour(fill_of(step, given)),
        library(step),
    )


TRANSLATORS = {
    "RandomResizedCrop": _random_resized_crop,
    "Resize": _resize,
    "CenterCrop": _center_crop,
    "Pad": _pad,
    "RandomCrop": _random_crop,
    "RandomHorizontalFlip": _horizontal_flip,
    "RandomVerticalFlip": _vertical_flip,
    "RandomRotation": _random_rotation,
    "RandomAffine": _random_affine,
}

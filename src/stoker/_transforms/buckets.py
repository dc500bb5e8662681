"""`ResizeToBucket`, how it learns its batch's size, and the conditioning that it reports."""

import threading
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import KW_ONLY, dataclass, replace
from typing import Any, Literal, NamedTuple

import numpy as np
import torch
from PIL import Image
from torchvision.transforms import InterpolationMode
from torchvision.transforms.v2 import functional

from stoker import _core
from stoker._base.fields import Masks, map_fields
from stoker._transforms.native import NativeGraph, Op, Size, ops
from stoker._transforms.plan import settings
from stoker._transforms.plan.input_spec import InputSpec
from stoker._transforms.plan.plan import NotNative, TransformPlan
from stoker._transforms.plan.steps import OwnStep
from stoker._transforms.plan.torchvision import resize_method

NO_BUCKETS = (
    "ResizeToBucket needs the size of a batch, so it works only in a stoker.Loader that has "
    "batch_size=stoker.AspectBuckets(...)"
)

# A transform is planned for this size, which `in_bucket` replaces. No crop is sure to fit in it,
# and it counts as a large image, so later steps are translated in the way that suits any size.
_ANY_SIZE = (1, 1 << 20)


class Conditioning(NamedTuple):
    """What SDXL is told about a sample. Each is a height and a width, or a top and a left."""

    original_size: Size
    crop_top_left: Size
    target_size: Size


class _Arrived(BaseException):
    """Ends a sample once its image has reached ResizeToBucket."""


class _ThreadState(threading.local):
    size: Size | None = None  # of the batch that is being made
    arrivals: list[Size] | None = None  # While a sample is being measured: the size of its image.
    conditioning: Conditioning | None = None  # of the current sample, until its target takes it


_thread = _ThreadState()


@dataclass(frozen=True)
class ResizeToBucket(OwnStep):
    """Scales an image until it just covers the size of its batch, and crops the rest.

    The loader must have `batch_size=stoker.AspectBuckets(...)`. The pixels are those of Pillow's
    `resize` followed by `crop`. The scaled size and a centred crop are rounded with Python's
    `round`. A NumPy array is resized by Pillow too, and a tensor by torchvision. Boxes, masks and
    keypoints follow.

    Args:
        crop: "centre" or "random".
        interpolation: One of Pillow's filters, such as "bicubic" or "lanczos".
        conditioning: Adds what SDXL needs to each target, as tensors of two integers:
            "original_size" is the height and width of the image that this step is given,
            "crop_top_left" is the crop's corner in the scaled image, and "target_size" is the
            batch's. A target that is no dict becomes one, in which it is "target". This happens
            after `target_transform`. After a flip, the corner is that in the flipped image. Put
            Python steps that flip before this step, since the loader cannot see what they do.
    """

    crop: Literal["centre", "random"] = "centre"
    _: KW_ONLY
    interpolation: str = "bilinear"
    conditioning: bool = False

    def __post_init__(self) -> None:
        if self.crop not in ("centre", "center", "random"):
            raise ValueError(f"crop must be 'centre' or 'random', not {self.crop!r}")
        try:
            settings.filter_name(self.interpolation)
        except NotNative as reason:
            raise ValueError(f"ResizeToBucket: {reason}") from None

    def __call__(self, image: Any, *target: Any) -> Any:
        """Returns the image, or with a target both."""
        original = _size_of(image)
        if _thread.arrivals == []:
            _thread.arrivals.append(original)
            raise _Arrived
        # Code with a bare `except` goes on after `_Arrived`, and may try until a sample loads.
        if (size := original if _thread.arrivals else _thread.size) is None:
            raise ValueError(NO_BUCKETS)
        ratio = min(original[0] / size[0], original[1] / size[1])
        cover = round(original[0] / ratio), round(original[1] / ratio)
        top, left = self._offset(cover[0] - size[0]), self._offset(cover[1] - size[1])
        if self.conditioning:
            _note(Conditioning(original, (top, left), size))

        def moved(value: Any, filter: str = settings.filter_name(self.interpolation)) -> Any:
            if isinstance(value, np.ndarray):
                return np.array(moved(Image.fromarray(value), filter))
            if isinstance(value, Image.Image):
                scaled = value.resize(cover[::-1], Image.Resampling[filter.upper()])
                return scaled.crop((left, top, left + size[1], top + size[0]))
            scaled = functional.resize(value, list(cover), InterpolationMode(filter))
            return functional.crop(scaled, top, left, *size)

        target = map_fields(
            target, lambda kind, value: moved(value, "nearest") if kind is Masks else moved(value)
        )
        return (moved(image), *target) if target else moved(image)

    def _offset(self, spare: int) -> int:
        if self.crop == "random":
            return int(torch.randint(spare + 1, (), device="cpu"))
        return round(spare / 2)

    def _to_op(self, spec: InputSpec) -> Op:
        if not spec.knows_bucket:
            raise NotNative("it learns its batch's size only at the top of a native transform")
        method = resize_method(spec, "v2", settings.filter_name(self.interpolation), antialias=True)
        return ops.ResizeToBucket(_ANY_SIZE, self.crop == "random", *method)


def _size_of(image: Any) -> Size:
    if isinstance(image, Image.Image):
        return image.height, image.width
    if isinstance(image, torch.Tensor) and image.ndim >= 2:
        return image.shape[-2], image.shape[-1]
    if not isinstance(image, np.ndarray):
        kind = type(image).__name__
    elif image.dtype == np.uint8 and image.ndim >= 2 and image.shape[2:] in ((), (3,)):
        return image.shape[0], image.shape[1]
    else:
        kind = f"an array of {image.shape} {image.dtype}"
    raise TypeError(
        f"ResizeToBucket takes a PIL image, a tensor or an H x W x 3 array of bytes, not {kind}"
    )


def in_bucket(plan: TransformPlan, size: Size) -> TransformPlan:
    """Returns the plan for the batches of one bucket."""

    def sized(own: tuple[Op, ...]) -> tuple[Op, ...]:
        return tuple(op.replace(size=size) if type(op) is ops.ResizeToBucket else op for op in own)

    views = tuple(replace(view, ops=sized(view.ops)) for view in plan.program.views)
    program = NativeGraph(sized(plan.program.shared), views)
    return replace(plan, program=program, stacked_sizes=plan.stacked_sizes and program.sizes)


@contextmanager
def resizing_to(size: Size | None) -> Iterator[None]:
    """Tells the ResizeToBucket steps that run in Python on this thread the size of their batch."""
    outer, _thread.size = _thread.size, size
    try:
        yield
    finally:
        _thread.size, _thread.conditioning = outer, None


def size_on_arrival(load: Callable[[], Any]) -> Size | None:
    """Runs code until it calls ResizeToBucket, and returns the size of the image that it passes.

    Returns None if the code ends without that call.
    """
    arrivals = _thread.arrivals = []
    try:
        load()
    except (_Arrived, Exception):
        if not arrivals:
            raise
    finally:
        _thread.arrivals = _thread.conditioning = None
    return arrivals[0] if arrivals else None


def conditions_natively(plan: TransformPlan) -> bool:
    """Whether the core runs a ResizeToBucket that has to report its crop."""
    is_asked = any(type(step) is ResizeToBucket and step.conditioning for step in plan.steps)
    return is_asked and any(type(op) is ops.ResizeToBucket for op in plan.program.all_ops)


def note_native_crop(plan: TransformPlan, draws: _core.SampleDraws) -> None:
    """Notes the conditioning of a sample that the core has rendered. Only flips follow its crop."""
    number = [type(op) for op in plan.program.views[0].ops].index(ops.ResizeToBucket)
    moves = draws.geometry(0)
    own = [move for move in moves if move["op"] == number]
    crop = own[-1]
    corner = [crop["top"], crop["left"]]
    for flip in (move for move in moves if move["op"] > number):
        axis = int(flip["horizontal"])
        corner[axis] = crop["input"][axis] - crop["output"][axis] - corner[axis]
    _note(Conditioning(own[0]["input"], (corner[0], corner[1]), crop["output"]))


def _note(conditioning: Conditioning) -> None:
    if _thread.conditioning is not None:
        raise ValueError("with conditioning=True, ResizeToBucket may run only once for each sample")
    _thread.conditioning = conditioning


def has_conditioning() -> bool:
    """Whether ResizeToBucket has reported a crop that no target has taken."""
    return _thread.conditioning is not None


def forget_conditioning() -> None:
    """Drops what a sample that failed may have left."""
    _thread.conditioning = None


def target_with_conditioning(target: Any) -> Any:
    """Adds the current sample's conditioning to its target, if it has any that is not yet there."""
    conditioning, _thread.conditioning = _thread.conditioning, None
    if conditioning is None:
        return target
    own = dict(target) if isinstance(target, Mapping) else {"target": target}
    if taken := own.keys() & Conditioning._fields:
        raise ValueError(f"conditioning=True would overwrite the target's {min(taken)!r}")
    rows = torch.tensor(conditioning, device="cpu")
    return own | dict(zip(Conditioning._fields, rows, strict=True))


def sample_with_conditioning(sample: Any) -> Any:
    """Does the same for a whole sample, which may be a dict or have no target."""
    if _thread.conditioning is None:
        return sample
    if isinstance(sample, Mapping):
        return target_with_conditioning(sample)
    image, *others = sample if isinstance(sample, tuple | list) else (sample,)
    return (image, target_with_conditioning(others[0] if others else {}), *others[1:])

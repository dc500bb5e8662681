"""The kinds of field that have a value for each pixel: masks and second images.

The core moves them, and a `Moved` holds the result while the other fields go through the steps.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, ClassVar

import torch
from PIL import Image
from torchvision import tv_tensors

from stoker._base.fields.kinds import UPRIGHT_FLIPS, Kind, Motion, Move, Size, StepTraits, like

_SIGNED = {torch.uint16: torch.int16, torch.uint32: torch.int32, torch.uint64: torch.int64}


class Masks(Kind):
    """Semantic masks of H x W, and instance masks of N x H x W."""

    noun = "masks"
    types: ClassVar[tuple[type, ...]] = (tv_tensors.Mask,)

    @classmethod
    def cannot_follow(cls, step: StepTraits) -> str:
        if step.motion is Motion.OTHER:
            return super().cannot_follow(step)
        if step.fill(tv_tensors.Mask) is None:
            return 'masks need one fill value; use v2 with fill={tv_tensors.Mask: 0, "others": ...}'
        if len(step.mask_filters) > 1:
            return "only some of its parts resize masks with 'nearest-exact'"
        return ""

    @classmethod
    def moved(cls, value: Any, moves: Sequence[Move]) -> Any:
        """Moves the masks that the core cannot, such as those of float64 or on a device."""
        if not (value.dtype.is_floating_point or value.dtype is torch.bool):
            for move in moves:
                _check_fill(move.step.fill(type(value)) or 0, value.dtype)
        return super().moved(value, [move._replace(point_origin=move.origin) for move in moves])

    @classmethod
    def canvas(cls, value: Any) -> Size:
        if value.ndim < 2:
            raise ValueError(f"a mask needs a height and a width, not the shape {[*value.shape]}")
        height, width = value.shape[-2:]
        return height, width

    @classmethod
    def _upright(cls, value: Any, size: Size, orientation: int) -> Any:
        """torch cannot flip wide unsigned integers, so they are turned as signed ones."""
        data = value.as_subclass(torch.Tensor)
        signed = data.view(_SIGNED.get(data.dtype, data.dtype))
        axes = [-1 if flip == "hflip" else -2 for flip in UPRIGHT_FLIPS.get(orientation, ())]
        turned = (signed.mT if orientation >= 5 else signed).flip(axes)
        return like(value, turned.contiguous().view(data.dtype), size)


def _check_fill(fill: float, dtype: torch.dtype) -> None:
    """v2 would raise in a pad, and wrap the number around in a warp."""
    if not torch.iinfo(dtype).min <= fill <= torch.iinfo(dtype).max:
        raise ValueError(
            f"its mask is {dtype}, which cannot hold the fill of {fill}; convert it with "
            "v2.ToDtype({tv_tensors.Mask: torch.int64, 'others': None}), or choose another fill"
        )


class Images(Kind):
    """Second images, which get the first one's draws for every step, as in v2."""

    noun = "images"
    types: ClassVar[tuple[type, ...]] = (tv_tensors.Image,)
    is_stacked = True

    @classmethod
    def form(cls, value: Any) -> str:
        shape, dtype = value.shape, str(value.dtype).removeprefix("torch.")
        return f"{' x '.join(map(str, shape[:-2]))} x H x W {dtype} on {value.device.type}"

    @classmethod
    def cannot_follow(cls, step: StepTraits) -> str:
        if step.motion is Motion.OTHER:
            return f"{cls.noun} in the target cannot follow the way it moves pixels"
        if not (step.changes_all_images or step.motion):
            return "it changes only the first image; v2's transforms change both"
        return ""

    @classmethod
    def on_canvas(cls, value: Any, size: Size, orientation: int) -> Any:
        return value


class PilImages(Images):
    """Whether a PIL image on its own is a field depends on the steps, and `PilTargets` decides."""

    types: ClassVar[tuple[type, ...]] = (Image.Image,)
    counts_alone = False

    @classmethod
    def form(cls, value: Any) -> str:
        return str(value.mode)


class Videos(Kind):
    noun = "videos"
    types = (tv_tensors.Video,)
    counts_alone = False

    @classmethod
    def cannot_follow(cls, step: StepTraits) -> str:
        return "videos in the target are transformed only in Python"

    @classmethod
    def on_canvas(cls, value: Any, size: Size, orientation: int) -> Any:
        return value


@dataclass
class Moved:
    """A mask or a second image that has been through all the native steps. v2 passes it by."""

    value: Any


class MovedPixels(Kind):
    noun = "moved pixels"
    types = (Moved,)

    @classmethod
    def cannot_follow(cls, step: StepTraits) -> str:
        return ""

    @classmethod
    def moved(cls, value: Any, moves: Sequence[Move]) -> Any:
        return value

    @classmethod
    def on_canvas(cls, value: Any, size: Size, orientation: int) -> Any:
        return value

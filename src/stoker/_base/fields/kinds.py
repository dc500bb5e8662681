"""What a kind of field is, and how the steps and the moves that it follows are described."""

import enum
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from types import MappingProxyType
from typing import Any, ClassVar, NamedTuple

import torch
from torchvision import tv_tensors
from torchvision.transforms import InterpolationMode
from torchvision.transforms.v2 import functional

Size = tuple[int, int]  # height, width

# The moves that are named after a function of v2, and have its keyword arguments.
WARPS = ("rotate", "affine", "perspective")

# The flips that make an image upright, by EXIF orientation. From 5 on, it is transposed first.
UPRIGHT_FLIPS = {
    2: ("hflip",),
    3: ("hflip", "vflip"),
    4: ("vflip",),
    6: ("hflip",),
    7: ("hflip", "vflip"),
    8: ("vflip",),
}


class Motion(enum.IntEnum):
    """How a step moves pixels. A step with several parts has the greatest motion among them."""

    NONE = 0
    ALIGNED = 1  # crops, pads, resizes and flips, which the C++ backend reports as moves
    WARPED = 2  # also rotations, affine transforms and perspectives, with the parameters of v2
    OTHER = 3


@dataclass(frozen=True)
class StepTraits:
    """What a kind needs to know about a native step. A container has the settings of all parts."""

    motion: Motion
    repeats_border: bool = False  # It pads with the image's own pixels, not with a constant.
    fills: tuple[Mapping[Any, Any], ...] = ()  # by type of field, or under "others", as in v2
    mask_filters: frozenset[str] = frozenset()  # "nearest" or "nearest-exact"
    changes_all_images: bool = False  # v2's transforms do, and so does any conversion.

    def fill(self, of: type) -> float | None:
        """Returns the number that pads a field of this type, or None if there is no one number."""
        fills = [fill.get(of, fill.get("others")) or 0 for fill in self.fills] or [0]
        is_one_number = all(isinstance(fill, int | float) and fill == fills[0] for fill in fills)
        return fills[0] if is_one_number else None


class Move(NamedTuple):
    """One crop, pad, resize, flip or warp, with the parameters that were drawn for one sample."""

    # "crop" (which pads where it reaches outside its input), "resize", "hflip", "vflip", or a warp
    name: str
    size: Size  # of the result
    step: StepTraits = StepTraits(Motion.ALIGNED)
    origin: tuple[int, int] = (0, 0)  # the top and the left of a crop in its input
    # The origin that v2 uses for coordinates. It rounds otherwise where CenterCrop pads.
    point_origin: tuple[int, int] = (0, 0)
    padding_mode: str = "constant"
    arguments: Mapping[str, Any] = MappingProxyType({})  # of a warp, without filter and fill
    # For each box, whether a RandomIoUCrop keeps it. The others become all zeros.
    keeps_boxes: Sequence[bool] | None = None


class Kind:
    """A kind of field: how to recognise it, which steps it can follow, and how it follows them.

    Defining a subclass registers it. The defaults suit any type for which torchvision's v2
    functions have kernels.
    """

    noun: ClassVar[str]  # for messages
    types: ClassVar[tuple[type, ...]]
    counts_alone: ClassVar[bool] = True  # If not, it is a field only beside one of another kind.
    is_stacked: ClassVar[bool] = False  # By default a batch has one tensor of it, and no list.

    @classmethod
    def form(cls, value: Any) -> str:
        """Returns what else about a value decides which steps are native, if anything does."""
        return ""

    @classmethod
    def cannot_follow(cls, step: StepTraits) -> str:
        """Returns why this kind cannot follow a native step, or "" if it can."""
        if step.motion is Motion.OTHER:
            return f"{cls.noun} cannot follow the way it moves pixels"
        if step.repeats_border:
            return f"{cls.noun} can follow only constant padding"
        return ""

    @classmethod
    def moved(cls, value: Any, moves: Sequence[Move]) -> Any:
        """Returns what torchvision's v2 makes of the value with the same parameters."""
        for move in moves:
            value = _moved_by_v2(value, cls.canvas(value), move)
        return value

    @classmethod
    def canvas(cls, value: Any) -> Size:
        """Returns the size of the image that the value belongs to."""
        height, width = value.canvas_size
        return height, width

    @classmethod
    def transposed(cls, data: torch.Tensor) -> torch.Tensor:
        """Swaps x and y."""
        return torch.unflatten(data, -1, (-1, 2)).flip(-1).flatten(-2)

    @classmethod
    def on_canvas(cls, value: Any, size: Size, orientation: int) -> Any:
        """Checks the value against its image's size, and turns it upright with the image."""
        stored, canvas = size[::-1] if 5 <= orientation <= 8 else size, cls.canvas(value)
        if canvas == (0, 0):  # The annotations do not give the size.
            value, canvas = like(value, value, stored), stored
        if canvas == stored:
            return cls._upright(value, size, orientation) if orientation > 1 else value
        if canvas == size:  # The annotations were made on the upright image.
            return value
        raise cls.misfit(size, canvas)

    @staticmethod
    def misfit(size: Size, canvas: Size) -> ValueError:
        """Returns the error for annotations that were made for an image of another size."""
        hint = "; if it is stored on its side, pass exif_orientation=True" * (canvas == size[::-1])
        return ValueError(
            f"it is {size[1]} x {size[0]}, but its annotations are for {canvas[1]} x {canvas[0]}"
            + hint
        )

    @classmethod
    def _upright(cls, value: Any, size: Size, orientation: int) -> Any:
        if 5 <= orientation <= 8:
            value = like(value, cls.transposed(value.as_subclass(torch.Tensor)), size)
        return cls.moved(value, [Move(flip, size) for flip in UPRIGHT_FLIPS.get(orientation, ())])


class Custom(Kind):
    """The user's own subclasses of TVTensor, whose kernels only the v2 transforms can call."""

    noun = "custom TVTensors"
    types = (tv_tensors.TVTensor,)

    @classmethod
    def cannot_follow(cls, step: StepTraits) -> str:
        return f"{cls.noun} move only in Python" if step.motion else ""

    @classmethod
    def on_canvas(cls, value: Any, size: Size, orientation: int) -> Any:
        if orientation > 1:
            raise ValueError(f"a {type(value).__name__} cannot follow the image's EXIF orientation")
        return value


def like(original: Any, data: torch.Tensor, canvas: Size) -> Any:
    """Wraps data in the type and attributes of `original`, faster than `tv_tensors.wrap`."""
    result = data.as_subclass(type(original))
    vars(result).update(vars(original))
    if "canvas_size" in vars(result):
        result.canvas_size = canvas
    return result


def _moved_by_v2(value: Any, canvas: Size, move: Move) -> Any:
    if move.name in WARPS:
        return getattr(functional, move.name)(
            value, **move.arguments, fill=move.step.fill(type(value))
        )
    if move.name == "resize":
        mode = InterpolationMode(next(iter(move.step.mask_filters), "nearest"))
        return functional.resize(value, list(move.size), mode)
    if move.name == "hflip":
        return functional.horizontal_flip(value)
    if move.name == "vflip":
        return functional.vertical_flip(value)
    (top, left), (height, width) = move.point_origin, move.size
    margins = [-left, -top, left + width - canvas[1], top + height - canvas[0]]
    if max(margins) > 0:
        return functional.pad(value, margins, move.step.fill(type(value)), move.padding_mode)
    return functional.crop(value, top, left, height, width)

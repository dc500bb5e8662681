"""The fields of a target that must move with its image, such as boxes and masks.

Each kind of field is one subclass of `Kind`. Any other value is opaque and passes through.
"""

import enum
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cache
from typing import Any, ClassVar, NamedTuple

import numpy as np
import torch
from PIL import Image
from torchvision import tv_tensors
from torchvision.transforms import InterpolationMode
from torchvision.transforms.v2 import functional

_Size = tuple[int, int]  # height, width

_OPAQUE = frozenset({int, float, str, torch.Tensor})  # the usual ones, to be passed over quickly

# The flips that make an image upright, by EXIF orientation. From 5 on, it is transposed first.
_FLIPS = {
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
    OTHER = 2


@dataclass(frozen=True)
class StepTraits:
    """What a kind needs to know about a native step. A container has the settings of all parts."""

    motion: Motion
    repeats_border: bool = False  # It pads with the image's own pixels, not with a constant.
    fills: tuple[Mapping[Any, Any], ...] = ()  # by type of field, or under "others", as in v2
    mask_filters: frozenset[str] = frozenset()  # "nearest" or "nearest-exact"

    def fill(self, of: type) -> float | None:
        """Returns the number that pads a field of this type, or None if there is no one number."""
        fills = [fill.get(of, fill.get("others")) or 0 for fill in self.fills] or [0]
        is_one_number = all(isinstance(fill, int | float) and fill == fills[0] for fill in fills)
        return fills[0] if is_one_number else None


class Move(NamedTuple):
    """One crop, pad, resize or flip, with the parameters that were drawn for one sample."""

    name: str  # "crop" (which pads where it reaches outside its input), "resize", "hflip", "vflip"
    size: _Size  # of the result
    step: StepTraits = StepTraits(Motion.ALIGNED)
    origin: tuple[int, int] = (0, 0)  # the top and the left of a crop in its input
    # The origin that v2 uses for coordinates. It rounds otherwise where CenterCrop pads.
    point_origin: tuple[int, int] = (0, 0)
    padding_mode: str = "constant"


class Kind:
    """A kind of field: how to recognise it, which steps it can follow, and how it follows them.

    Defining a subclass registers it. The defaults suit any type for which torchvision's v2
    functions have kernels.
    """

    noun: ClassVar[str]  # for messages
    types: ClassVar[tuple[type, ...]]

    @classmethod
    def cannot_follow(cls, step: StepTraits) -> str:
        """Returns why this kind cannot follow a native step, or "" if it can."""
        if step.motion is Motion.OTHER:
            return f"only crops, pads, resizes and flips move {cls.noun} natively"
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
    def canvas(cls, value: Any) -> _Size:
        """Returns the size of the image that the value belongs to."""
        height, width = value.canvas_size
        return height, width

    @classmethod
    def transposed(cls, data: torch.Tensor) -> torch.Tensor:
        """Swaps x and y."""
        return torch.unflatten(data, -1, (-1, 2)).flip(-1).flatten(-2)

    @classmethod
    def on_canvas(cls, value: Any, size: _Size, orientation: int) -> Any:
        """Checks the value against its image's size, and turns it upright with the image."""
        stored, canvas = size[::-1] if 5 <= orientation <= 8 else size, cls.canvas(value)
        if canvas == (0, 0):  # The annotations do not give the size.
            value, canvas = like(value, value, stored), stored
        if canvas == stored:
            return cls._upright(value, size, orientation) if orientation > 1 else value
        if canvas == size:  # The annotations were made on the upright image.
            return value
        hint = "; if it is stored on its side, pass exif_orientation=True" * (canvas == size[::-1])
        raise ValueError(
            f"it is {size[1]} x {size[0]}, but its annotations are for {canvas[1]} x {canvas[0]}"
            + hint
        )

    @classmethod
    def _upright(cls, value: Any, size: _Size, orientation: int) -> Any:
        if 5 <= orientation <= 8:
            value = like(value, cls.transposed(value.as_subclass(torch.Tensor)), size)
        return cls.moved(value, [Move(flip, size) for flip in _FLIPS.get(orientation, ())])


class KeyPoints(Kind):
    noun = "keypoints"
    types = (tv_tensors.KeyPoints,)


class Boxes(Kind):
    noun = "boxes"
    types = (tv_tensors.BoundingBoxes,)

    @classmethod
    def moved(cls, value: Any, moves: Sequence[Move]) -> Any:
        """Moves float32 corners in NumPy, with v2's arithmetic and several times its speed."""
        data = value.as_subclass(torch.Tensor)
        is_usual = value.format is tv_tensors.BoundingBoxFormat.XYXY and data.dtype is torch.float32
        if not (is_usual and data.is_cpu and not data.requires_grad):
            return super().moved(value, moves)
        corners, (height, width) = data.numpy().reshape(-1, 4).copy(), value.canvas_size
        for move in moves:
            if move.name == "resize":
                corners *= np.array([move.size[1] / width, move.size[0] / height] * 2, np.float32)
            elif move.name == "hflip":
                corners[:, ::2] = np.float32(width) - corners[:, 2::-2]
            elif move.name == "vflip":
                corners[:, 1::2] = np.float32(height) - corners[:, 3::-2]
            else:
                corners -= np.array(move.point_origin[::-1] * 2, np.float32)
                if value.clamping_mode is not None:
                    corners.clip(0, np.array(move.size[::-1] * 2, np.float32), out=corners)
            height, width = move.size
        return like(value, torch.from_numpy(corners.reshape(data.shape)), (height, width))

    @classmethod
    def transposed(cls, data: torch.Tensor) -> torch.Tensor:
        if data.shape[-1] != 4:
            raise ValueError("rotated boxes cannot follow the image's EXIF orientation")
        return super().transposed(data)


class Masks(Kind):
    """Semantic masks of H x W, and instance masks of N x H x W."""

    noun = "masks"
    types = (tv_tensors.Mask,)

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
        """Applies all moves to the row and column numbers, and then copies each pixel once."""
        data = value.as_subclass(torch.Tensor)
        # How torch rounds for 'nearest-exact', and for float64, depends on the kernel it picks.
        is_exact = any("nearest-exact" in move.step.mask_filters for move in moves)
        if is_exact or data.is_floating_point() or not data.is_cpu:
            return super().moved(value, [m._replace(point_origin=m.origin) for m in moves])
        rows, columns = map(np.arange, data.shape[-2:])
        for number, move in enumerate(moves):
            (top, left), (height, width) = move.origin, move.size
            if move.name == "resize":
                rows, columns = _nearest(rows, height), _nearest(columns, width)
            elif move.name == "hflip":
                columns = columns[::-1]
            elif move.name == "vflip":
                rows = rows[::-1]
            else:  # Padding is marked with the complement of its move's number.
                rows = _window(rows, top, height, move.padding_mode, ~number)
                columns = _window(columns, left, width, move.padding_mode, ~number)
        pixels = _gathered(data.numpy(), rows, columns)
        for mark in sorted({*rows[rows < 0].tolist(), *columns[columns < 0].tolist()})[::-1]:
            label = moves[~mark].step.fill(type(value)) or 0
            fill = torch.full((), label, dtype=data.dtype, device="cpu")
            pixels[..., rows == mark, :] = pixels[..., columns == mark] = fill.numpy()
        return like(value, torch.from_numpy(pixels), (len(rows), len(columns)))

    @classmethod
    def canvas(cls, value: Any) -> _Size:
        if value.ndim < 2:
            raise ValueError(f"a mask needs a height and a width, not the shape {[*value.shape]}")
        height, width = value.shape[-2:]
        return height, width

    @classmethod
    def transposed(cls, data: torch.Tensor) -> torch.Tensor:
        return data.mT.contiguous()


class Images(Kind):
    """Further images. They count as fields only beside another kind, where v2 transforms them."""

    noun = "images"
    types = (tv_tensors.Image, tv_tensors.Video, Image.Image)

    @classmethod
    def cannot_follow(cls, step: StepTraits) -> str:
        return "images in the target are transformed only in Python"

    @classmethod
    def on_canvas(cls, value: Any, size: _Size, orientation: int) -> Any:
        return value


class Custom(Kind):
    """The user's own subclasses of TVTensor, whose kernels only the v2 transforms can call."""

    noun = "custom TVTensors"
    types = (tv_tensors.TVTensor,)

    @classmethod
    def cannot_follow(cls, step: StepTraits) -> str:
        return f"{cls.noun} move only in Python" if step.motion else ""

    @classmethod
    def on_canvas(cls, value: Any, size: _Size, orientation: int) -> Any:
        if orientation > 1:
            raise ValueError(f"a {type(value).__name__} cannot follow the image's EXIF orientation")
        return value


class Field(NamedTuple):
    name: str  # its key in the innermost dict, or "target"
    kind: type[Kind]


@dataclass(frozen=True)
class Fields:
    """A set of fields that must move with the image. It is false if it is empty."""

    members: frozenset[Field] = frozenset()

    @classmethod
    def of(cls, **kinds: type[Kind]) -> "Fields":
        return cls(frozenset(Field(name, kind) for name, kind in kinds.items()))

    def __bool__(self) -> bool:
        return bool(self.members)

    def __or__(self, other: "Fields") -> "Fields":
        return Fields(self.members | other.members)

    def __iter__(self) -> Iterator[Field]:
        return iter(sorted(self.members, key=lambda field: (field.name, field.kind.noun)))

    def describe(self) -> str:
        """Returns a list such as "boxes, 'parts' (masks)"."""
        return ", ".join(
            name if name == kind.noun else f"{name!r} ({kind.noun})" for name, kind in self
        )


_NO_FIELDS = Fields()


def fields_in(target: Any) -> Fields:
    """Returns the fields of a target, which may be nested in dicts, lists and tuples."""
    if type(target) in _OPAQUE:
        return _NO_FIELDS
    found: set[Field] = set()
    _collect("target", target, found)
    return Fields(frozenset(found)) if any(f.kind is not Images for f in found) else _NO_FIELDS


def map_fields(target: Any, change: Callable[[type[Kind], Any], Any]) -> Any:
    """Returns a copy of the target, with `change(kind, value)` in place of each field."""
    if kind := _kind_of(type(target)):  # type: ignore[arg-type]
        return change(kind, target)
    if isinstance(target, dict):
        result = target.copy()
        for name, item in target.items():
            if type(item) not in _OPAQUE:
                result[name] = map_fields(item, change)
        return result
    if isinstance(target, list | tuple):
        items = [map_fields(item, change) for item in target]
        return type(target)(*items) if hasattr(target, "_fields") else type(target)(items)
    return target


def on_canvas(target: Any, size: _Size, orientation: int = 1) -> Any:
    """Fits a target to an image that has this size once its EXIF orientation has been applied."""
    return map_fields(target, lambda kind, value: kind.on_canvas(value, size, orientation))


def like(original: Any, data: torch.Tensor, canvas: _Size) -> Any:
    """Wraps data in the type and attributes of `original`, faster than `tv_tensors.wrap`."""
    result = data.as_subclass(type(original))
    vars(result).update(vars(original))
    if "canvas_size" in vars(result):
        result.canvas_size = canvas
    return result


@cache
def _kind_of(value_type: type) -> type[Kind] | None:
    """Returns the kind that names the closest base class of the type."""
    kinds = {known: kind for kind in Kind.__subclasses__() for known in kind.types}
    return next((kinds[base] for base in value_type.__mro__ if base in kinds), None)


def _collect(name: str, value: Any, found: set[Field]) -> None:
    if kind := _kind_of(type(value)):  # type: ignore[arg-type]
        found.add(Field(name, kind))
    elif isinstance(value, dict):
        for key, item in value.items():
            if type(item) not in _OPAQUE:
                _collect(str(key), item, found)
    elif isinstance(value, list | tuple):
        for item in value:
            _collect(name, item, found)


def _moved_by_v2(value: Any, canvas: _Size, move: Move) -> Any:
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


def _nearest(indices: np.ndarray, length: int) -> np.ndarray:
    """Resamples one axis as torch's 'nearest' does, which computes in float32."""
    scale = np.float32(len(indices)) / np.float32(length)
    chosen = (np.arange(length, dtype=np.float32) * scale).astype(np.intp)
    return indices[np.minimum(chosen, len(indices) - 1)]


def _window(indices: np.ndarray, start: int, length: int, mode: Any, mark: int) -> np.ndarray:
    """Crops or pads one axis. Constant padding gets `mark` for its index."""
    before, after = max(-start, 0), max(start + length - len(indices), 0)
    if mode != "constant":
        indices = np.pad(indices, (before, after), mode)
    elif before or after:
        indices = np.concatenate([np.full(before, mark), indices, np.full(after, mark)])
    return indices[start + before :][:length]


def _gathered(pixels: np.ndarray, rows: np.ndarray, columns: np.ndarray) -> np.ndarray:
    """Picks the columns from as few rows as possible, since that is the slow half."""
    first, last = max(int(rows.min()), 0), max(int(rows.max()), 0)
    if last - first >= len(rows):
        return pixels.take(rows, -2, mode="clip").take(columns, -1, mode="clip")
    band = pixels[..., first : last + 1, :].take(columns, -1, mode="clip")
    return np.asarray(band.take(rows - first, -2, mode="clip"))

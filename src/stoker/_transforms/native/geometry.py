"""Crops, pads, resizes, flips and affine transforms."""

from dataclasses import dataclass
from typing import NamedTuple

from stoker._codecs.pillow import RESAMPLING as PILLOW_RESAMPLING
from stoker._transforms.native.op import Colour, Filters, Interval, Library, Op, Size

Point = tuple[float, float]  # x, y


class Border(NamedTuple):
    mode: str = "constant"
    fill: Colour = (0, 0, 0)


class Margins(NamedTuple):
    """Negative ones cut."""

    left: int
    top: int
    right: int
    bottom: int


@dataclass(frozen=True)
class _ToSize(Op):
    size: Size

    def output_size(self, size: Size | None) -> Size:
        return self.size


class _Fixed(Op):
    @property
    def is_random(self) -> bool:
        return False


class _ToAnySize(Op):
    def output_size(self, size: Size | None) -> None:
        return None


@dataclass(frozen=True)
class RandomResizedCrop(_ToSize):
    scale: Interval
    ratio: Interval
    filters: Filters
    resampling: str = PILLOW_RESAMPLING


@dataclass(frozen=True)
class Resize(_Fixed, _ToSize):
    filter: str
    resampling: str = PILLOW_RESAMPLING


@dataclass(frozen=True)
class ResizeShorterSide(_Fixed):
    """Keeps the aspect ratio. With no `side`, the longer side becomes `max_side`."""

    side: int | None
    max_side: int | None
    filter: str
    resampling: str = PILLOW_RESAMPLING

    def output_size(self, size: Size | None) -> Size | None:
        if size is None:
            return None
        shorter, longer = sorted(size)
        if self.side:
            shorter, longer = self.side, int(self.side * longer / shorter)
        if self.max_side and (not self.side or longer > self.max_side):
            shorter, longer = int(self.max_side * shorter / longer), self.max_side
        if shorter == 0:
            return None
        return (longer, shorter) if size[1] <= size[0] else (shorter, longer)


@dataclass(frozen=True)
class ResizeKeepRatio(_ToAnySize):
    """timm's. `longest` goes from 0, to cover `size`, to 1, to fit inside it."""

    size: Size
    longest: float
    filters: Filters
    scale_probability: float
    scale: Interval
    scales_area: bool
    aspect_probability: float
    aspect: Interval
    resampling: str = PILLOW_RESAMPLING

    @property
    def is_random(self) -> bool:
        return self.scale_probability > 0 or self.aspect_probability > 0 or len(self.filters) > 1


@dataclass(frozen=True)
class ResizeToSequence(_ToAnySize):
    """timm's, for NaFlex: as large as `max_patches` allows, perhaps after a random crop."""

    patch: Size
    max_patches: int
    whole_patches: bool
    max_ratio: float | None
    filters: Filters
    crop_scale: Interval | None
    crop_ratio: Interval | None  # relative to the image's own
    resampling: str = PILLOW_RESAMPLING

    @property
    def is_random(self) -> bool:
        return self.crop_scale is not None or len(self.filters) > 1


@dataclass(frozen=True)
class CenterCrop(_Fixed, _ToSize):
    border: Border


@dataclass(frozen=True)
class CornerCrop(_Fixed, _ToSize):
    right: bool
    bottom: bool


@dataclass(frozen=True)
class Pad(_Fixed):
    margins: Margins
    border: Border

    def output_size(self, size: Size | None) -> Size | None:
        if size is None:
            return None
        left, top, right, bottom = self.margins
        height, width = size[0] + top + bottom, size[1] + left + right
        return (height, width) if height > 0 and width > 0 else None


@dataclass(frozen=True)
class RandomCrop(_ToSize):
    margins: Margins
    border: Border
    pad_if_needed: bool
    library: Library


@dataclass(frozen=True)
class RandomCropOrPad(_ToSize):
    border: Border


@dataclass(frozen=True)
class Flip(Op):
    horizontal: bool
    probability: float | None  # None: always, with no draw

    @property
    def is_random(self) -> bool:
        return self.probability not in (None, 0, 1)


@dataclass(frozen=True)
class RandomRotation(Op):
    degrees: Interval
    filter: str
    expand: bool
    centre: Point | None
    fill: Colour

    def output_size(self, size: Size | None) -> Size | None:
        return None if self.expand else size


@dataclass(frozen=True)
class RandomAffine(Op):
    degrees: Interval
    translate: Point  # the most, as fractions of the sides
    scale: Interval
    shear_x: Interval
    shear_y: Interval
    filter: str
    centre: Point | None
    fill: Colour
    library: Library

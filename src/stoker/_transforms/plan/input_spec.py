"""Describes the image that a step would be given, which decides whether the step can be native.

The core works on bytes and converts them last. A step that only moves pixels gives the same result
either way, but one that computes with them has to come before the conversion.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch
from PIL import Image
from torchvision import tv_tensors

from stoker._transforms.native import Colour, Library, Normalising, Record, Size, Table, params
from stoker._transforms.plan import settings
from stoker._transforms.plan.plan import ImageType, NotNative, Transform

_ALL_LEVELS = Image.frombytes("L", (256, 1), bytes(range(256)))
_UNCHANGED = torch.arange(256, dtype=torch.uint8, device="cpu")


@dataclass(frozen=True)
class LookupTable:
    """What the 256 levels of each channel have become through casts, scaling and normalising.

    The user's own steps are run on a picture of all levels. What comes out is the table that the
    core applies, so float output is torchvision's to the last bit.
    """

    picture: Image.Image | torch.Tensor
    normalising: Normalising  # the last Normalize that it has been through

    @property
    def image_type(self) -> ImageType:
        if isinstance(self.picture, Image.Image):
            return ImageType.PIL
        is_wrapped = isinstance(self.picture, tv_tensors.Image)
        return ImageType.TV_IMAGE if is_wrapped else ImageType.TENSOR

    @property
    def dtype(self) -> torch.dtype:
        return torch.uint8 if isinstance(self.picture, Image.Image) else self.picture.dtype

    @property
    def channels(self) -> int:
        if isinstance(self.picture, Image.Image):
            return len(self.picture.getbands())
        return len(self.picture)

    def with_channels(self, channels: int) -> "LookupTable":
        """Returns the table with another number of channels. Its values must still be bytes."""
        if isinstance(self.picture, Image.Image):
            return replace(self, picture=self.picture.convert("L" if channels == 1 else "RGB"))
        picture = _UNCHANGED.repeat(channels, 1, 1)
        return replace(self, picture=picture.as_subclass(type(self.picture)))

    def after(self, step: Transform) -> "LookupTable":
        """Returns the table after a step that maps each value by itself."""
        # The step gets a copy, since it may work in place.
        picture = self.picture if isinstance(self.picture, Image.Image) else self.picture.clone()
        try:
            result = replace(self, picture=step(picture))
        except (AttributeError, TypeError, ValueError, RuntimeError) as error:
            raise NotNative(f"it fails on its input: {error}") from error
        if isinstance(result.picture, torch.Tensor) and not _is_writable(result.picture):
            raise NotNative(f"the core cannot write this kind of {result.dtype}")
        if isinstance(picture, torch.Tensor) and hasattr(step, "mean") and hasattr(step, "std"):
            normalising = Normalising(_three_floats(step.mean), _three_floats(step.std))
            return replace(result, normalising=normalising)
        return result

    def cast(self, dtype: torch.dtype | None) -> "LookupTable":
        if isinstance(self.picture, Image.Image):
            return self
        return replace(self, picture=cast_floats(self.picture, dtype))

    def find(self, values: Sequence[float]) -> Colour | None:
        """Returns, for each channel, a level that becomes its value. None if there is none."""
        assert isinstance(self.picture, torch.Tensor)
        rows = self.picture.detach().expand(3, 1, 256)[:, 0].tolist()
        if not all(value in row for value, row in zip(values, rows, strict=True)):
            return None
        return tuple(row.index(value) for value, row in zip(values, rows, strict=True))

    def for_core(self) -> Table | None:
        """Returns the table as the core takes it, or None if the levels are still plain bytes."""
        if isinstance(self.picture, Image.Image) or self.dtype == torch.uint8:
            return None
        items = self.picture.detach().expand(3, 1, 256).contiguous()
        return Table(items.view(torch.uint8).numpy().tobytes(), self.normalising)


@dataclass(frozen=True)
class InputSpec:
    """The type, the values and the size of the image at some point of a transform.

    Its methods raise NotNative if the core cannot do what is asked for such an image.
    """

    table: LookupTable
    size: Size | None  # None if it depends on the image
    has_boxes: bool = False  # The sample has boxes, and the core can tell where they are by now.
    knows_bucket: bool = False  # The loader can give an op here the size of each batch's bucket.

    @classmethod
    def pil_image(cls, channels: int = 3, size: Size | None = None) -> "InputSpec":
        return cls(LookupTable(_ALL_LEVELS, Normalising()).with_channels(channels), size)

    @property
    def channels(self) -> int:
        return self.table.channels

    @property
    def is_tensor(self) -> bool:
        return self.table.image_type is not ImageType.PIL

    def require_bytes(self) -> None:
        if self.table.dtype != torch.uint8:
            raise NotNative(f"its input is {self.table.dtype}; move it before the conversion")

    def require_pil(self, reason: str = "it takes a PIL image") -> None:
        if self.is_tensor:
            raise NotNative(f"{reason}; move it before the conversion to a tensor")

    def reference(self, library: Library) -> Record:
        """Returns the implementation that a colour op must match: the library's, on this input."""
        self.require_bytes()
        return params.Reference(library, self.is_tensor, self.channels == 1)

    def per_channel(self, value: Any) -> tuple[float, ...]:
        """Returns three numbers, from a single number or from one for each channel."""
        values = list(value) if isinstance(value, list | tuple) else [value]
        if len(values) not in (1, self.channels):
            raise NotNative(f"{value!r} is not one number for each channel")
        return tuple(settings.number(item) for item in values) * (3 // len(values))

    def colour(self, fill: Any) -> Colour:
        """Returns the levels that come out as `fill`."""
        values = self.per_channel(0 if fill is None else fill)
        if self.table.dtype == torch.uint8:
            return tuple(int(settings.number(value, 0, 255)) for value in values)
        if (colour := self.table.find(values)) is None:
            raise NotNative(f"no level becomes its fill of {fill}; move it before the conversion")
        return colour

    def warp_style(self, library: Library, interpolation: Any, fill: Any) -> Record:
        """Returns how one of torchvision's warps samples this image."""
        reference = self.reference(library)
        allowed = ("nearest", "bilinear") if self.is_tensor else settings.WARP_FILTERS
        if self.is_tensor and getattr(interpolation, "value", interpolation) == "nearest-exact":
            raise NotNative("torchvision does not warp a tensor with 'nearest-exact'")
        colour = None if fill is None else self.colour(fill)
        if self.is_tensor and colour and colour != self.per_channel(fill):
            raise NotNative(f"its fill of {fill} is not in whole levels")
        return params.WarpStyle(settings.filter_name(interpolation, allowed), colour, reference)

    def border(self, mode: Any, fill: Any) -> Record:
        """Returns the border for one of torchvision's padding modes."""
        if mode not in ("constant", "edge", "reflect", "symmetric"):
            raise NotNative(f"its padding mode is {mode!r}")
        return params.Border(mode, self.colour(fill) if mode == "constant" else (0, 0, 0))

    def eraser(self, filling: str, value: Any = 0) -> Record:
        """Returns what to write into erased rectangles. `filling` is one of timm's modes."""
        if self.table.dtype.is_floating_point:
            return params.Eraser(filling, self.per_channel(value), self.channels, on_floats=True)
        if filling != "const" or self.table.dtype != torch.uint8:
            raise NotNative("it needs floats; move it after the conversion")
        return params.Eraser(filling, self.colour(value), self.channels, on_floats=False)


def cast_floats(images: torch.Tensor, dtype: torch.dtype | None) -> torch.Tensor:
    """Applies the loader's `dtype`, which changes only floats."""
    if dtype is None or not images.is_floating_point():
        return images
    if not dtype.is_floating_point:
        raise ValueError(
            f"dtype is {dtype}, but the transform makes {images.dtype}; "
            "for bytes, end it with PILToTensor() or with no conversion"
        )
    return images.to(dtype)


def _three_floats(values: object) -> tuple[float, ...]:
    return tuple(torch.as_tensor(values, dtype=torch.float32).flatten().expand(3).tolist())


def _is_writable(levels: torch.Tensor) -> bool:
    if levels.dtype == torch.uint8:
        return torch.equal(levels, _UNCHANGED.expand_as(levels))
    return levels.dtype.itemsize in (2, 4, 8)

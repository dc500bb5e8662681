"""Follows the 256 levels of each channel through casts, scaling and normalising.

The user's own steps are run on a picture of all levels. What comes out is the table that the core
applies, so float output is torchvision's to the last bit.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import torch
from PIL import Image
from torchvision import tv_tensors

from stoker._transforms.native.graph import Normalising, Table
from stoker._transforms.native.op import Colour
from stoker._transforms.plan.plan import ImageType, NotNative, Transform

_ALL_LEVELS = Image.frombytes("L", (256, 1), bytes(range(256)))
_UNCHANGED = torch.arange(256, dtype=torch.uint8, device="cpu")


@dataclass(frozen=True)
class Levels:
    picture: Image.Image | torch.Tensor
    normalising: Normalising

    @classmethod
    def of_pil_image(cls, channels: int) -> "Levels":
        return cls(_ALL_LEVELS, Normalising()).with_channels(channels)

    @property
    def form(self) -> ImageType:
        if isinstance(self.picture, Image.Image):
            return ImageType.PIL
        return (
            ImageType.TV_IMAGE if isinstance(self.picture, tv_tensors.Image) else ImageType.TENSOR
        )

    @property
    def dtype(self) -> torch.dtype:
        return torch.uint8 if isinstance(self.picture, Image.Image) else self.picture.dtype

    @property
    def channels(self) -> int:
        if isinstance(self.picture, Image.Image):
            return len(self.picture.getbands())
        return len(self.picture)

    def with_channels(self, channels: int) -> "Levels":
        """For levels that are still bytes."""
        if isinstance(self.picture, Image.Image):
            return replace(self, picture=self.picture.convert("L" if channels == 1 else "RGB"))
        picture = _UNCHANGED.repeat(channels, 1, 1)
        return replace(self, picture=picture.as_subclass(type(self.picture)))

    def after(self, step: Transform) -> "Levels":
        # A copy, since a step may work in place.
        picture = self.picture if isinstance(self.picture, Image.Image) else self.picture.clone()
        try:
            result = replace(self, picture=step(picture))
        except (TypeError, ValueError, RuntimeError) as error:
            raise NotNative(f"it fails on its input: {error}") from error
        if isinstance(result.picture, torch.Tensor) and not _is_writable(result.picture):
            raise NotNative(f"the core cannot write this kind of {result.dtype}")
        if hasattr(step, "mean") and hasattr(step, "std"):
            normalising = Normalising(_per_channel(step.mean), _per_channel(step.std))
            return replace(result, normalising=normalising)
        return result

    def cast(self, dtype: torch.dtype | None) -> "Levels":
        if isinstance(self.picture, Image.Image):
            return self
        return replace(self, picture=cast_floats(self.picture, dtype))

    def find(self, values: Sequence[float]) -> Colour | None:
        """For each channel, a level that becomes its value."""
        assert isinstance(self.picture, torch.Tensor)
        rows = self.picture.detach().expand(3, 1, 256)[:, 0].tolist()
        if not all(value in row for value, row in zip(values, rows, strict=True)):
            return None
        return tuple(row.index(value) for value, row in zip(values, rows, strict=True))

    def table(self) -> Table | None:
        if isinstance(self.picture, Image.Image) or self.dtype == torch.uint8:
            return None
        items = self.picture.detach().expand(3, 1, 256).contiguous()
        return Table(items.view(torch.uint8).numpy().tobytes(), self.normalising)


def cast_floats(images: torch.Tensor, dtype: torch.dtype | None) -> torch.Tensor:
    """What the loader's `dtype` does."""
    if dtype is None or not images.is_floating_point():
        return images
    if not dtype.is_floating_point:
        raise ValueError(
            f"dtype is {dtype}, but the transform makes {images.dtype}; "
            "for bytes, end it with PILToTensor() or with no conversion"
        )
    return images.to(dtype)


def _per_channel(values: object) -> tuple[float, ...]:
    return tuple(torch.as_tensor(values, dtype=torch.float32).flatten().expand(3).tolist())


def _is_writable(levels: torch.Tensor) -> bool:
    if levels.dtype == torch.uint8:
        return torch.equal(levels, _UNCHANGED.expand_as(levels))
    return levels.dtype.itemsize in (2, 4, 8)

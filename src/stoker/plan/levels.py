"""Follows the 256 levels of each channel through casts, scaling and normalising.

The user's own steps are run on a picture of all levels. What comes out is the table that the core
applies, so float output is torchvision's to the last bit.
"""

from dataclasses import dataclass, field, replace

import torch
from PIL import Image
from torchvision import tv_tensors

from stoker.plan.plan import Form, Table, Transform
from stoker.plan.torchvision import NotNative

_ALL_LEVELS = bytes(level for level in range(256) for _ in range(3))
_UNCHANGED = torch.arange(256, dtype=torch.uint8, device="cpu").expand(3, 1, 256)


@dataclass(frozen=True)
class Levels:
    picture: Image.Image | torch.Tensor = field(
        default_factory=lambda: Image.frombytes("RGB", (256, 1), _ALL_LEVELS)
    )
    mean: tuple[float, ...] = (0.0, 0.0, 0.0)
    std: tuple[float, ...] = (1.0, 1.0, 1.0)

    @property
    def form(self) -> Form:
        if isinstance(self.picture, Image.Image):
            return Form.PIL
        return Form.TV_IMAGE if isinstance(self.picture, tv_tensors.Image) else Form.TENSOR

    @property
    def dtype(self) -> torch.dtype:
        return torch.uint8 if isinstance(self.picture, Image.Image) else self.picture.dtype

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
            return replace(result, mean=_per_channel(step.mean), std=_per_channel(step.std))
        return result

    def cast(self, dtype: torch.dtype | None) -> "Levels":
        if isinstance(self.picture, Image.Image):
            return self
        return replace(self, picture=cast_floats(self.picture, dtype))

    def table(self) -> Table | None:
        if isinstance(self.picture, Image.Image) or self.dtype == torch.uint8:
            return None
        items = self.picture.detach().contiguous().view(torch.uint8).numpy().tobytes()
        return Table(items, self.mean, self.std)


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
        return torch.equal(levels, _UNCHANGED)
    return levels.dtype.itemsize in (2, 4, 8)

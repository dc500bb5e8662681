"""What a step would be handed, and so whether the core can stand in for it.

The core works on bytes and converts them last. A step that only moves pixels does not mind that;
one that computes with them has to come before the conversion.
"""

from dataclasses import dataclass
from typing import Any

import torch

from stoker._transforms.native.erasing import Eraser
from stoker._transforms.native.op import Colour, Dialect, Library, Size
from stoker._transforms.plan import settings
from stoker._transforms.plan.levels import Levels
from stoker._transforms.plan.plan import ImageType, NotNative


@dataclass(frozen=True)
class InputSpec:
    levels: Levels
    size: Size | None  # None if it depends on the image

    @classmethod
    def pil_image(cls, channels: int = 3, size: Size | None = None) -> "InputSpec":
        return cls(Levels.of_pil_image(channels), size)

    @property
    def is_tensor(self) -> bool:
        return self.levels.form is not ImageType.PIL

    def require_bytes(self) -> None:
        if self.levels.dtype != torch.uint8:
            raise NotNative(f"its input is {self.levels.dtype}; move it before the conversion")

    def require_pil(self, reason: str = "it takes a PIL image") -> None:
        if self.is_tensor:
            raise NotNative(f"{reason}; move it before the conversion to a tensor")

    def dialect(self, library: Library) -> Dialect:
        self.require_bytes()
        return Dialect(library, self.is_tensor, self.levels.channels == 1)

    def per_channel(self, value: Any) -> tuple[float, ...]:
        """Three numbers, from one, or from one for each channel."""
        values = list(value) if isinstance(value, list | tuple) else [value]
        if len(values) not in (1, self.levels.channels):
            raise NotNative(f"{value!r} is not one number for each channel")
        return tuple(settings.number(item) for item in values) * (3 // len(values))

    def colour(self, fill: Any) -> Colour:
        """The levels that come out as `fill`."""
        values = self.per_channel(0 if fill is None else fill)
        if self.levels.dtype == torch.uint8:
            return tuple(int(settings.number(value, 0, 255)) for value in values)
        if (colour := self.levels.find(values)) is None:
            raise NotNative(f"no level becomes its fill of {fill}; move it before the conversion")
        return colour

    def eraser(self, filling: str, value: Any = 0) -> Eraser:
        channels = self.levels.channels
        if self.levels.dtype.is_floating_point:
            return Eraser(filling, self.per_channel(value), channels, on_floats=True)
        if filling != "const" or self.levels.dtype != torch.uint8:
            raise NotNative("it needs floats; move it after the conversion")
        return Eraser(filling, self.colour(value), channels, on_floats=False)

"""Crops, resizes and flips. Sizes are (height, width)."""

from dataclasses import dataclass
from typing import Any

from stoker import _core

Size = tuple[int, int]
Draw = tuple[str, dict[str, Any]]


class Op:
    def add_to(self, plan: _core.Plan) -> None:
        raise NotImplementedError

    def output_size(self, size: Size | None) -> Size | None:
        """None stands for a size that depends on the image."""
        raise NotImplementedError

    def describe_draw(self, box: tuple[int, int, int, int], flipped: bool) -> Draw | None:
        """What a trace shows of the core's draw; None if the op is not random."""
        return None


@dataclass(frozen=True)
class RandomResizedCrop(Op):
    size: Size
    scale: tuple[float, float]
    ratio: tuple[float, float]
    interpolation: str

    def add_to(self, plan: _core.Plan) -> None:
        plan.add_random_resized_crop(
            self.size, self.scale, self.ratio, _core.Filter[self.interpolation]
        )

    def output_size(self, size: Size | None) -> Size:
        return self.size

    def describe_draw(self, box: tuple[int, int, int, int], flipped: bool) -> Draw:
        return "RandomResizedCrop", dict(zip(("top", "left", "height", "width"), box, strict=True))


@dataclass(frozen=True)
class Resize(Op):
    size: Size
    interpolation: str

    def add_to(self, plan: _core.Plan) -> None:
        plan.add_resize(self.size, _core.Filter[self.interpolation])

    def output_size(self, size: Size | None) -> Size:
        return self.size


@dataclass(frozen=True)
class ResizeShorterSide(Op):
    """Keeps the aspect ratio. With no `side`, the longer side becomes `max_side`."""

    side: int | None
    max_side: int | None
    interpolation: str

    def add_to(self, plan: _core.Plan) -> None:
        plan.add_resize_shorter_side(self.side, self.max_side, _core.Filter[self.interpolation])

    def output_size(self, size: Size | None) -> None:
        return None


@dataclass(frozen=True)
class CenterCrop(Op):
    size: Size

    def add_to(self, plan: _core.Plan) -> None:
        plan.add_center_crop(self.size)

    def output_size(self, size: Size | None) -> Size:
        return self.size


@dataclass(frozen=True)
class RandomFlip(Op):
    horizontal: bool
    p: float

    def add_to(self, plan: _core.Plan) -> None:
        plan.add_random_flip(self.horizontal, self.p)

    def output_size(self, size: Size | None) -> Size | None:
        return size

    def describe_draw(self, box: tuple[int, int, int, int], flipped: bool) -> Draw:
        name = "RandomHorizontalFlip" if self.horizontal else "RandomVerticalFlip"
        return name, {"applied": flipped}

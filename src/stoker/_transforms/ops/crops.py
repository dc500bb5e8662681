"""timm's random crop, and its resize for crops that are not square."""

from dataclasses import dataclass

from stoker._transforms.native import geometry
from stoker._transforms.native.op import Filters, Op
from stoker._transforms.ops.step import PilStep
from stoker._transforms.plan import settings
from stoker._transforms.plan.input_spec import InputSpec


def filters_named(interpolation: str, allowed: Filters) -> Filters:
    names = ("bilinear", "bicubic") if interpolation == "random" else interpolation
    return settings.filters(names, allowed)


@dataclass(frozen=True)
class RandomResizedCrop(PilStep):
    """As torchvision's, but `interpolation` may be "random": bilinear or bicubic for each image."""

    size: int | tuple[int, int]
    scale: tuple[float, float] = (0.08, 1.0)
    ratio: tuple[float, float] = (3 / 4, 4 / 3)
    interpolation: str = "bilinear"

    def _lower(self, given: InputSpec) -> Op:
        given.require_pil()
        return geometry.RandomResizedCrop(
            settings.size(self.size),
            settings.interval(self.scale, 0),
            settings.positive_interval(self.ratio),
            filters_named(self.interpolation, settings.RESIZE_FILTERS),
        )


@dataclass(frozen=True)
class ResizeKeepRatio(PilStep):
    """Scales an image, with its shape kept, until it just covers `size`: (height, width)."""

    size: int | tuple[int, int]
    interpolation: str = "bilinear"

    def _lower(self, given: InputSpec) -> Op:
        given.require_pil()
        return geometry.ResizeKeepRatio(
            settings.size(self.size),
            longest=0.0,
            filters=filters_named(self.interpolation, settings.RESIZE_FILTERS),
            scale_probability=0.0,
            scale=(1.0, 1.0),
            scales_area=False,
            aspect_probability=0.0,
            aspect=(1.0, 1.0),
        )

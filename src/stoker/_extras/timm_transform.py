"""The steps of the transform that timm makes from the arguments of its `create_loader`."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torchvision import transforms as T
from torchvision.transforms import v2

from stoker import ops
from stoker._base.errors import import_extra
from stoker._extras.presets import CROP_SHARE, mean_colour

Size = int | tuple[int, int]
Interval = tuple[float, float]

_FILTERS = ("nearest", "bilinear", "bicubic", "box", "hamming", "lanczos")


def timm_data(module: str) -> Any:
    """Imports a module of `timm.data`, for the rarer arguments, which use timm's own classes."""
    return import_extra(f"timm.data.{module}", "timm")


@dataclass(frozen=True)
class EvaluationCrop:
    """The geometry of evaluation. The fields are timm's arguments."""

    interpolation: str
    crop_pct: float | None
    crop_mode: str | None
    crop_border_pixels: int | None
    mean: Sequence[float]

    def steps(self, size: Size) -> list[Any]:
        border = self.crop_border_pixels
        trim = [timm_data("transforms").TrimBorder(border)] if border else []
        return trim + self._resize_and_crop(size)

    def _resize_and_crop(self, size: Size) -> list[Any]:
        share = self.crop_pct or CROP_SHARE
        if not share > 0:
            raise ValueError(f"crop_pct must be above 0, not {self.crop_pct!r}")
        sides = (size, size) if isinstance(size, int) else size
        height, width = (math.floor(side / share) for side in sides)
        filter = _filter(self.interpolation)
        match self.crop_mode:
            case None | "" | "center" if height == width:
                return [T.Resize(height, filter), T.CenterCrop(size)]
            case None | "" | "center":
                resize = ops.ResizeKeepRatio((height, width), self.interpolation)
                return [resize, T.CenterCrop(size)]
            case "squash":
                return [T.Resize((height, width), filter), T.CenterCrop(size)]
            case "border":
                timm = timm_data("transforms")
                return [
                    timm.ResizeKeepRatio((height, width), 1.0, self.interpolation),
                    timm.CenterCropOrPad(size, fill=[round(255 * value) for value in self.mean]),
                ]
        raise ValueError(f"crop_mode is 'center', 'squash' or 'border', not {self.crop_mode!r}")


@dataclass(frozen=True)
class UnaugmentedCrop:
    """The geometry of `no_aug`: a pair of sides squashes the image, and one number crops it."""

    interpolation: str

    def steps(self, size: Size) -> list[Any]:
        filter = _filter("bilinear" if self.interpolation == "random" else self.interpolation)
        return [T.Resize(size, filter), T.CenterCrop(size)]


@dataclass(frozen=True)
class TrainingCrop:
    """The geometry of training. The fields are timm's arguments."""

    interpolation: str
    train_crop_mode: str | None
    scale: Interval | None
    ratio: Interval | None
    hflip: float
    vflip: float

    def steps(self, size: Size) -> list[Any]:
        chances = {T.RandomHorizontalFlip: self.hflip, T.RandomVerticalFlip: self.vflip}
        return self._crop(size) + [flip(chance) for flip, chance in chances.items() if chance > 0]

    def _crop(self, size: Size) -> list[Any]:
        if (mode := self.train_crop_mode or "rrc") == "rrc":
            crop = ops.RandomResizedCrop
            return [
                crop(size, self.scale or crop.scale, self.ratio or crop.ratio, self.interpolation)
            ]
        if mode not in ("rkrc", "rkrr"):
            raise ValueError(f"train_crop_mode is 'rrc', 'rkrc' or 'rkrr', not {mode!r}")
        timm = timm_data("transforms")
        resize = timm.ResizeKeepRatio(
            size,
            interpolation=self.interpolation,
            random_scale_prob=0.5,
            random_scale_range=tuple(self.scale or (0.8, 1.0)),
            random_scale_area=True,
            random_aspect_prob=0.5,
            random_aspect_range=tuple(self.ratio or (0.9, 1 / 0.9)),
        )
        crop_or_pad = timm.CenterCropOrPad if mode == "rkrc" else timm.RandomCropOrPad
        return [resize, crop_or_pad(size, padding_mode="reflect")]


def policy(config: str | None, interpolation: str, mean: Sequence[float]) -> list[Any]:
    if not config:
        return []
    kinds = {"rand": ops.RandAugment, "augmix": ops.AugMix}
    kind = kinds.get(config.split("-")[0], ops.AutoAugment)
    return [kind(config, interpolation=interpolation, fill=mean_colour(mean))]


def jitter(
    amounts: float | Sequence[float] | None, chance: float | None, policy: str | None
) -> list[Any]:
    """Returns the colour jitter, which every policy except 3-Augment replaces."""
    if amounts is None or (policy and "3a" not in policy):
        return []
    each = amounts if isinstance(amounts, Sequence) else (float(amounts),) * 3
    if len(each) not in (3, 4):
        raise ValueError(f"color_jitter must be one, three or four numbers, not {amounts!r}")
    steps = [T.ColorJitter(*each)]
    return steps if chance is None else [T.RandomApply(steps, chance)]


def grey_and_blur(grey_chance: float | None, blur_chance: float | None) -> list[Any]:
    steps = [T.RandomGrayscale(grey_chance)] if grey_chance else []
    return steps + ([T.RandomApply([T.GaussianBlur(23)], blur_chance)] if blur_chance else [])


def to_floats(
    mean: Sequence[float], std: Sequence[float], prefetchers_dtype: torch.dtype | None
) -> list[Any]:
    """Normalises as timm does, with its prefetcher or, given None, without.

    The prefetcher scales the statistics and computes in its own dtype, which rounds differently.
    """
    if prefetchers_dtype is None:
        return [T.ToTensor(), T.Normalize(mean, std)]
    scaled = ([255 * value for value in values] for values in (mean, std))
    return [T.PILToTensor(), v2.ToDtype(prefetchers_dtype), T.Normalize(*scaled)]


def _filter(name: str) -> Any:
    if name not in _FILTERS:
        known = ", ".join(_FILTERS)
        raise ValueError(f"interpolation is one of {known}, or for training random; not {name!r}")
    return T.InterpolationMode(name)

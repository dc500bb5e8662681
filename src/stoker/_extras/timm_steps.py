"""The stages of timm's transforms, made of torchvision's ops and ours."""

import math
from collections.abc import Sequence
from typing import Any

from torchvision import transforms as T

from stoker import ops
from stoker._extras.presets import CROP_SHARE, mean_colour

Size = int | tuple[int, int]
Interval = tuple[float, float]

_FILTERS = ("nearest", "bilinear", "bicubic", "box", "hamming", "lanczos")


def centre(size: Size, crop_pct: float | None, interpolation: str) -> list[Any]:
    share = crop_pct or CROP_SHARE
    if not share > 0:
        raise ValueError(f"crop_pct must be above 0, not {crop_pct!r}")
    sides = (size, size) if isinstance(size, int) else size
    height, width = (math.floor(side / share) for side in sides)
    filter = _filter(interpolation)
    if height == width:
        return [T.Resize(height, filter), T.CenterCrop(size)]
    return [ops.ResizeKeepRatio((height, width), interpolation), T.CenterCrop(size)]


def unaugmented(size: Size, interpolation: str) -> list[Any]:
    """As in timm, a pair of sides squashes the image, and a single number crops it."""
    filter = _filter("bilinear" if interpolation == "random" else interpolation)
    return [T.Resize(size, filter), T.CenterCrop(size)]


def random_crop(
    size: Size, scale: Interval | None, ratio: Interval | None, interpolation: str
) -> list[Any]:
    usual = ops.RandomResizedCrop
    return [usual(size, scale or usual.scale, ratio or usual.ratio, interpolation)]


def flips(hflip: float, vflip: float) -> list[Any]:
    chances = {T.RandomHorizontalFlip: hflip, T.RandomVerticalFlip: vflip}
    return [flip(chance) for flip, chance in chances.items() if chance > 0]


def policy(config: str | None, interpolation: str, mean: Sequence[float]) -> list[Any]:
    if not config:
        return []
    kinds = {"rand": ops.RandAugment, "augmix": ops.AugMix}
    kind = kinds.get(config.split("-")[0], ops.AutoAugment)
    return [kind(config, interpolation=interpolation, fill=mean_colour(mean))]


def jitter(amounts: float | Sequence[float] | None, policy: str | None) -> list[Any]:
    """Every policy but 3-Augment takes its place."""
    if amounts is None or (policy and "3a" not in policy):
        return []
    each = amounts if isinstance(amounts, Sequence) else (float(amounts),) * 3
    if len(each) not in (3, 4):
        raise ValueError(f"color_jitter must be one, three or four numbers, not {amounts!r}")
    return [T.ColorJitter(*each)]


def _filter(name: str) -> Any:
    if name not in _FILTERS:
        known = ", ".join(_FILTERS)
        raise ValueError(f"interpolation is one of {known}, or for training random; not {name!r}")
    return T.InterpolationMode(name)

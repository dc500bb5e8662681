"""Policies: rules for choosing among augmentations, and how strong each is."""

import math
from dataclasses import dataclass
from typing import Literal

from stoker._transforms.native.op import Colour, Dialect, Filters, Interval, Op

UNLIMITED = (-math.inf, math.inf)


@dataclass(frozen=True)
class Bins:
    """One of these values."""

    values: tuple[float, ...]


@dataclass(frozen=True)
class BinsOfSide:
    """Whole pixels: of `count` even steps from zero to a fraction of the side, one in `used`."""

    fraction: float
    count: int
    used: tuple[int, int]  # as for range()


@dataclass(frozen=True)
class Level:
    """timm's: a magnitude from 0 to `most`, of which 10 gives a strength of `gain`."""

    magnitude: float
    deviation: float  # infinite for a uniform draw up to the magnitude
    most: float
    gain: float
    whole: bool  # truncated
    of_side: bool  # a fraction of the side
    spread: bool  # only the upper bound of another uniform draw


@dataclass(frozen=True)
class Augmentation:
    """The effect's value is the offset plus the strength, which may change sign, within limits."""

    effect: str
    probability: float
    strength: Bins | BinsOfSide | Level
    is_signed: bool
    offset: float
    limits: Interval
    filters: Filters
    fill: Colour | None
    dialect: Dialect


@dataclass(frozen=True)
class RandAugment(Op):
    """Applies `count` of the choices: drawn with replacement, or by weight without."""

    name: str  # in a trace
    choices: tuple[Augmentation, ...]
    weights: tuple[float, ...]
    count: int


@dataclass(frozen=True)
class AutoAugment(Op):
    """Applies one of the policies."""

    policies: tuple[tuple[Augmentation, ...], ...]


@dataclass(frozen=True)
class AugMix(Op):
    """Mixes the image with the results of `width` chains of choices."""

    choices: tuple[Augmentation, ...]
    width: int
    depth: int  # one to three, at random, if it is not positive
    alpha: float
    blending: Literal["torchvision", "timm", "timm_blended"]

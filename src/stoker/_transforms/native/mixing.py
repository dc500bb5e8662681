"""MixUp and CutMix."""

from dataclasses import dataclass
from typing import NamedTuple

from stoker._transforms.native.op import Interval, Library


class Method(NamedTuple):
    cuts: bool
    alpha: float  # of the beta distribution of an image's own share


@dataclass(frozen=True)
class Mix:
    methods: tuple[Method, ...]
    weights: tuple[float, ...]
    probability: float
    mode: str  # One draw serves the "batch", a "pair", or an "elem".
    library: Library  # timm's partner is from the batch's other end; v2's is the image before.
    cut_sides: Interval | None  # as fractions, in place of a size that follows the share
    corrects_share: bool  # The share becomes what a cut really leaves.

"""Ops that change values and leave pixels in their places."""

from dataclasses import dataclass

from stoker._transforms.native.op import Dialect, Interval, Op, Size


@dataclass(frozen=True)
class Adjust(Op):
    name: str  # in a trace
    probability: float | None  # None: always, with no draw
    effect: str  # one of kEffectNames in csrc/pixels/adjustment.h
    value: float
    dialect: Dialect

    @property
    def is_random(self) -> bool:
        return self.probability not in (None, 0, 1)


@dataclass(frozen=True)
class ColorJitter(Op):
    ranges: tuple[Interval | None, ...]  # of brightness, contrast, saturation and hue
    dialect: Dialect


@dataclass(frozen=True)
class GaussianBlur(Op):
    kernel: Size
    sigma: Interval

    @property
    def is_random(self) -> bool:
        return self.sigma[0] < self.sigma[1]

"""Ops that overwrite rectangles."""

from dataclasses import dataclass
from typing import NamedTuple

from stoker._transforms.native.op import Interval, Op


class Eraser(NamedTuple):
    filling: str  # "const", or normal draws: "rand" for each channel, "pixel" for each value
    value: tuple[float, ...]  # three of them
    channels: int
    on_floats: bool  # It then happens in the batch, after the levels have been converted.


@dataclass(frozen=True)
class RandomErasing(Op):
    probability: float
    scale: Interval
    ratio: Interval
    counts: tuple[int, int]  # as for range()
    splits: int  # With two or more, the first of that many parts of a batch is spared.
    eraser: Eraser


@dataclass(frozen=True)
class Cutout(Op):
    probability: float
    length: int
    count: int
    eraser: Eraser

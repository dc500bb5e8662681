"""The result of translating a transform."""

import enum
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import torch

from stoker import _core
from stoker.ops.geometry import Op, Size

Transform = Callable[[Any], Any]


class Form(enum.Enum):
    """What torchvision would have in hand at some point of a transform."""

    PIL = enum.auto()
    TENSOR = enum.auto()
    TV_IMAGE = enum.auto()


@dataclass(frozen=True)
class Table:
    """The output for each of the 256 levels of each channel."""

    items: bytes = field(repr=False)
    # Of the last Normalize. With these the core can often compute the very same items, faster.
    mean: tuple[float, ...]
    std: tuple[float, ...]


@dataclass(frozen=True)
class NativePlan:
    """All that decides the bytes which the core writes."""

    ops: tuple[Op, ...]
    dtype: torch.dtype
    table: Table | None  # None for uint8
    channels_last: bool
    stacked: bool  # Samples go straight into the batch, not through Python one by one.

    @property
    def size(self) -> Size | None:
        """That of every sample, if it does not depend on the image."""
        return output_size(self.ops)

    def compile(self) -> _core.Plan:
        plan = _core.Plan()
        for op in self.ops:
            op.add_to(plan)
        plan.set_channels_last(self.channels_last)
        if self.table is not None:
            plan.set_table(self.table.items, self.table.mean, self.table.std)
        return plan


@dataclass(frozen=True)
class Verdict:
    """Where one of the user's steps runs, for `explain`."""

    step: str
    native: bool
    remark: str = ""


@dataclass(frozen=True)
class Plan:
    native: NativePlan
    form: Form  # in which the first Python step expects its input
    rest: tuple[Transform, ...]
    verdicts: tuple[Verdict, ...]


def output_size(ops: tuple[Op, ...]) -> Size | None:
    size = None
    for op in ops:
        size = op.output_size(size)
    return size

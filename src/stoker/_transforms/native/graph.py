"""All that decides the bytes which the core writes for a sample."""

from dataclasses import dataclass, field
from functools import cached_property
from typing import NamedTuple

import torch

from stoker import _core
from stoker._transforms.native.erasing import Cutout, RandomErasing
from stoker._transforms.native.op import Op, walk


class Normalising(NamedTuple):
    mean: tuple[float, ...] = (0.0, 0.0, 0.0)
    std: tuple[float, ...] = (1.0, 1.0, 1.0)


@dataclass(frozen=True)
class Table:
    """The output for each of the 256 levels of three channels."""

    items: bytes = field(repr=False)
    # The last Normalize. With it the core can often compute the very same items, faster.
    guess: Normalising


@dataclass(frozen=True)
class View:
    """One image made from each sample."""

    ops: tuple[Op, ...]
    channels: int
    dtype: torch.dtype
    table: Table | None  # None for uint8
    after_erasing: Normalising  # what the table does after the point where floats are erased
    channels_last: bool
    leaves_floats: bool = False  # The core writes bytes, and a device converts and erases them.

    @property
    def written_dtype(self) -> torch.dtype:
        return torch.uint8 if self.leaves_floats else self.dtype


@dataclass(frozen=True)
class NativeGraph:
    shared: tuple[Op, ...]  # These run once, and each view goes on from their result.
    views: tuple[View, ...]

    def compile(self) -> _core.Plan:
        return _core.Plan(self)

    @cached_property
    def all_ops(self) -> list[Op]:
        tops = [*self.shared, *(op for view in self.views for op in view.ops)]
        return [op for top in tops for op in walk(top)]

    @cached_property
    def is_random(self) -> bool:
        return any(op.is_random for op in self.all_ops)

    @cached_property
    def erases(self) -> bool:
        return any(isinstance(op, Cutout | RandomErasing) for op in self.all_ops)

    @property
    def leaves_floats(self) -> bool:
        return any(view.leaves_floats for view in self.views)

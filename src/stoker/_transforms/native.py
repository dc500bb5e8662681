"""What the C++ core is told to do with an image: its ops, and the form of its output.

The op classes are made from the table in csrc/ops/table.h, whose files describe the fields. They
are in `ops`, and the structs inside their fields are in `params`. Both kinds are immutable values
that take every field, by position or by name.
"""

from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, Literal, NamedTuple

import torch

from stoker import _core

Op = _core.Op
Record = _core.Record  # an op, or a struct of `params`
Mix = _core.Record  # a `params.Mix`
ops = _core.ops
params = _core.params

Size = tuple[int, int]  # height, width
Interval = tuple[float, float]
Colour = tuple[int, ...]  # three levels
Filters = tuple[str, ...]  # One of them is drawn for each image.
Library = Literal["timm", "v1", "v2"]
Draw = tuple[str, dict[str, Any]]  # an op's name and its drawn parameters, as a trace lists them

BLACK_BORDER = params.Border("constant", (0, 0, 0))


class Normalising(NamedTuple):
    """The mean and the standard deviation of a Normalize, for three channels."""

    mean: tuple[float, ...] = (0.0, 0.0, 0.0)
    std: tuple[float, ...] = (1.0, 1.0, 1.0)


@dataclass(frozen=True)
class Table:
    """The output value for each of the 256 levels of three channels."""

    items: bytes = field(repr=False)
    # The last Normalize. With it the core can often compute the very same items, which is faster.
    guess: Normalising


@dataclass(frozen=True)
class View:
    """One image that is made from each sample: its ops, and the form in which it is written."""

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

    def output(self) -> _core.Output:
        """Returns the core's form of everything but the ops. Any number of plans can share it."""
        return _core.Output(
            channels=self.channels,
            dtype=self.dtype,
            channels_last=self.channels_last,
            leaves_floats=self.leaves_floats,
            table=self.table.items if self.table else b"",
            guess=self.table.guess if self.table else Normalising(),
            after_erasing=self.after_erasing,
        )


@dataclass(frozen=True)
class NativeGraph:
    """Everything that decides the bytes which the core writes for a sample. It can be pickled."""

    shared: tuple[Op, ...]  # These run once, and each view goes on from their result.
    views: tuple[View, ...]

    def compile(self) -> _core.Plan:
        return _core.Plan(self.shared, [(view.ops, view.output()) for view in self.views])

    @cached_property
    def all_ops(self) -> list[Op]:
        """The outermost ops. The traits of each include those of the ops inside it."""
        return [*self.shared, *(op for view in self.views for op in view.ops)]

    @cached_property
    def sizes(self) -> tuple[Size, ...] | None:
        """The size of each view, or None if one depends on the image or on a draw."""
        sizes = []
        for view in self.views:
            size = None
            for op in (*self.shared, *view.ops):
                size = op.output_size(size)
            if size is None:
                return None
            sizes.append(size)
        return tuple(sizes)

    @cached_property
    def is_random(self) -> bool:
        return any(op.is_random for op in self.all_ops)

    @cached_property
    def erases(self) -> bool:
        return any(op.erases for op in self.all_ops)

    @cached_property
    def reads_boxes(self) -> bool:
        """Whether a sample's draws depend on its boxes."""
        return any(op.reads_boxes for op in self.all_ops)

    @property
    def needs_batch_slot(self) -> bool:
        """Whether a sample's result depends on its place in the batch."""
        return any(op.needs_batch_slot for op in self.all_ops)

    @property
    def leaves_floats(self) -> bool:
        return any(view.leaves_floats for view in self.views)

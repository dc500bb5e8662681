"""All that a loop needs to know, fixed when it starts."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch

from stoker.order.schedule import Schedule
from stoker.plan.plan import Plan, Transform
from stoker.sources.source import Source


@dataclass(frozen=True)
class Output:
    collate_fn: Callable[[list[Any]], Any] | None
    dtype: torch.dtype | None
    channels_last: bool
    pinned: bool


@dataclass(frozen=True)
class Work:
    dataset: Any
    source: Source | None  # None if the data set has to make its own samples
    plan: Plan
    target_transform: Transform | None
    schedule: Schedule
    output: Output
    workers: int
    depth: int  # batches in the making
    simd: str

    def shares_batches_with(self, other: "Work") -> bool:
        """Whether batches made ahead for `other` hold for this. The rest happens on delivery."""
        return (self.plan.native, self.schedule, self.simd) == (
            other.plan.native,
            other.schedule,
            other.simd,
        )

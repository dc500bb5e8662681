"""All that a loop needs to know, fixed when it starts."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch

from stoker.native.mixing import Mix
from stoker.order.schedule import Schedule
from stoker.plan.mixing import MixPlan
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
    why_no_source: str
    plan: Plan
    target_transform: Transform | None
    mix: MixPlan | None
    schedule: Schedule
    output: Output
    workers: int
    depth: int  # batches in the making
    simd: str

    @property
    def mix_ahead(self) -> Mix | None:
        """The mixing that the workers do. Any other is done on delivery."""
        return self.mix.native if self.mix and self.plan.stacked_sizes else None

    def shares_batches_with(self, other: "Work") -> bool:
        """Whether batches made ahead for `other` hold for this. The rest happens on delivery."""
        return self._made_ahead() == other._made_ahead()

    def _made_ahead(self) -> tuple[Any, ...]:
        plan = self.plan
        return plan.program, plan.stacked_sizes, self.mix_ahead, self.schedule, self.simd

"""All that a loop needs to know, fixed when it starts."""

import enum
import multiprocessing
from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property
from multiprocessing.context import BaseContext
from typing import Any

import torch

from stoker.cache.index import IndexPlace
from stoker.native.mixing import Mix
from stoker.order.step import Order
from stoker.order.streamed import Streamed
from stoker.pillow import Decoding
from stoker.plan.mixing import MixPlan
from stoker.plan.plan import Plan, Transform
from stoker.sources.arrangement import Arrangement
from stoker.sources.catalogue import Catalogue

# A thread that is held up by a slow file leaves the others this many samples each to go on with.
_SAMPLES_AHEAD = 32
_BATCHES_AHEAD = 2
# Enough to keep every connection busy while a slow answer holds up the oldest batch.
_REMOTE_SAMPLES_AHEAD = 256


@dataclass(frozen=True)
class Output:
    batch_size: int | None  # None: samples come one by one, or a batch sampler decides
    batched: bool
    collate_fn: Callable[[Any], Any] | None
    dtype: torch.dtype | None
    channels_last: bool
    pinned: bool


@dataclass(frozen=True)
class Recipe:
    """How samples become a batch. It holds nothing of the data set, so workers get it cheaply."""

    # One for each source; one in all if the data set makes its own samples.
    plans: tuple[Plan, ...]
    target_transforms: tuple[tuple[Transform, ...], ...]
    mix: MixPlan | None
    output: Output
    decoding: Decoding
    on_error: str
    must_deliver: bool  # Other ranks will take this step, so it cannot be left out.
    index: IndexPlace | None
    simd: str

    @property
    def plan(self) -> Plan:
        """Stands for all as to the batch's shape: they are stacked alike, or none is."""
        return self.plans[0]

    @property
    def mix_ahead(self) -> Mix | None:
        """The mixing that the core does, if no sample can fail once it has finished a batch."""
        in_core = self.plan.stacked_sizes and not any(self.target_transforms)
        return self.mix.native if self.mix and in_core else None

    @cached_property
    def calls_users_code(self) -> bool:
        collates = self.output.collate_fn is not None and not self.plan.stacked_sizes
        return (
            collates or any(self.target_transforms) or any(p.has_python_steps for p in self.plans)
        )

    def for_the_core(self) -> tuple[Any, ...]:
        """What decides the bytes that it writes."""
        programs = [plan.program for plan in self.plans]
        return (
            programs,
            self.plan.stacked_sizes,
            self.mix_ahead,
            self.index,
            self.simd,
            self.output.pinned,
        )


@dataclass(frozen=True)
class Crew:
    """The Loader's arguments about workers."""

    count: int
    prefetch_factor: int | None
    timeout: float
    persistent: bool
    init: Callable[[int], None] | None
    context: BaseContext | None


@dataclass(frozen=True)
class TensorRows:
    """The tensors of a TensorDataset, and how indices lead to their rows."""

    tensors: tuple[torch.Tensor, ...]
    arrangement: Arrangement


class Place(enum.Enum):
    CALLER = enum.auto()
    THREADS = enum.auto()
    PROCESSES = enum.auto()


@dataclass(frozen=True)
class Work:
    dataset: Any
    catalogue: Catalogue | None  # None if the data set has to make its own samples
    why_not_native: str
    tensor_rows: TensorRows | None
    is_plain: bool  # The data set is made of containers with no code of the user's.
    recipe: Recipe
    order: Order | Streamed
    rank: int
    crew: Crew

    @cached_property
    def place(self) -> Place:
        """Where batches are made."""
        # A daemonic process, such as one of a multiprocessing.Pool, may not have children.
        can_fork = self.crew.count > 0 and not multiprocessing.current_process().daemon
        if can_fork and self.calls_users_code:
            return Place.PROCESSES
        return Place.THREADS if self.catalogue and self.crew.count else Place.CALLER

    @cached_property
    def depth(self) -> int:
        """How many batches are made ahead."""
        if self.place is Place.CALLER:
            return 0
        if self.crew.prefetch_factor:
            return self.crew.prefetch_factor * self.crew.count
        batch_size = self.recipe.output.batch_size or _SAMPLES_AHEAD // _BATCHES_AHEAD
        is_remote = self.catalogue and self.catalogue.is_remote
        least = _REMOTE_SAMPLES_AHEAD // batch_size if is_remote else 0
        if self.place is Place.PROCESSES:
            return max(least, _BATCHES_AHEAD * self.crew.count)
        return max(least, _BATCHES_AHEAD, self.crew.count * _SAMPLES_AHEAD // batch_size)

    @property
    def calls_users_code(self) -> bool:
        return self.recipe.calls_users_code or not (self.catalogue or self.is_plain)

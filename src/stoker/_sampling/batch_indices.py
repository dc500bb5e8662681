"""What one rank has to make for one step, and what every order has in common."""

from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple, Protocol

import numpy as np
from numpy.typing import NDArray

from stoker._base.seeding import Use, derived

Indices = NDArray[np.int64]

# How many of an epoch's first indices may stand in for a bad sample, where not just any may.
REPLACEMENTS = 256


class BatchIndices(NamedTuple):
    seed: int
    epoch: int
    start: int  # The first sample's position. With the seed and the epoch it keys the draws.
    indices: Indices | list[Any]  # A user's sampler may give keys of any kind.
    reached: int  # the state's position once the step has been delivered
    replacements: Sequence[Any] = ()
    padding: int = 0  # how many of its last samples are repeats
    mark: int = 0  # equal on ranks that share out a sampler, unless it differs among them
    slots: Sequence[int] = ()  # of its samples in the whole step, if a cache has the others

    def keys(self) -> list[Any]:
        return self.indices.tolist() if isinstance(self.indices, np.ndarray) else [*self.indices]

    def seed_for(self, use: Use, slot: int = 0) -> int:
        return derived(self.seed, self.epoch, self.position(slot), use)

    def position(self, slot: int) -> int:
        return self.start + (self.slots[slot] if self.slots else slot)


class Order(Protocol):
    @property
    def name(self) -> str:
        """What a position means. A state fits only an order of the same name."""

    @property
    def ranks(self) -> int:
        """How many must take the same number of steps."""

    def __len__(self) -> int:
        """The steps of a whole epoch. Raises TypeError if that is not known."""

    def steps(self, seed: int, epoch: int, position: int) -> Iterator[BatchIndices]: ...

    def step_at(self, seed: int, epoch: int, step: int) -> BatchIndices: ...

    def is_over(self, position: int) -> bool:
        """Whether it is known that no step starts at this position."""

"""The loader's own orders: from a seed, an epoch, a step and a rank to indices, by arithmetic."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any, ClassVar, NamedTuple, Protocol

import numpy as np
import torch
from numpy.typing import NDArray

from stoker import _core
from stoker._base.indices import Indices, checked_indices
from stoker._base.seeding import Use, derived, seed_for_rank
from stoker._base.shares import Shares

# Under a sampler, a bad sample is replaced by one of the first this many indices of the epoch.
REPLACEMENTS = 256


class StatedSizes(NamedTuple):
    """The samples that metadata has put into a step's bucket, which decoding has to confirm."""

    indices: frozenset[int]
    buckets: tuple[tuple[int, int], ...]  # The sizes of all of them.


class Bucket(NamedTuple):
    """The aspect bucket of one step."""

    size: tuple[int, int]
    spares: Sequence[int]  # They replace a bad sample if none of the bucket's own can.
    stated: StatedSizes | None

    @property
    def tag(self) -> int:
        """Tells a cache's finished sample from the same sample at another size."""
        return derived(0, *self.size, Use.SAMPLE) >> 1


class BatchIndices(NamedTuple):
    """What one rank has to load for one step."""

    seed: int
    epoch: int
    start: int  # The first sample's position. With the seed and the epoch, it seeds that sample.
    indices: Indices | list[Any]  # A user's sampler may give keys of any kind.
    reached: int  # The state's position once the batch has been delivered.
    replacements: Sequence[Any] = ()  # The indices that may replace a bad sample.
    padding: int = 0  # How many of its last samples are repeats.
    checksum: int = 0  # That of the global batch, if the ranks shard a user's sampler.
    slots: Sequence[int] = ()  # Its samples' places in the whole batch, if a cache has the others.
    bucket: Bucket | None = None

    def keys(self) -> list[Any]:
        return self.indices.tolist() if isinstance(self.indices, np.ndarray) else [*self.indices]

    def seed_for(self, use: Use, slot: int = 0) -> int:
        return derived(self.seed, self.epoch, self.position(slot), use)

    def position(self, slot: int) -> int:
        return self.start + (self.slots[slot] if self.slots else slot)


class Order(Protocol):
    """The batches of a map-style dataset on one rank."""

    @property
    def name(self) -> str:
        """Says what a position means. A state fits only an order of the same name."""

    @property
    def ranks(self) -> int:
        """The number of ranks that must take the same number of steps."""

    def __len__(self) -> int:
        """Returns the number of steps in a whole epoch, or raises TypeError if it is not known."""

    def steps(self, seed: int, epoch: int, position: int) -> Iterator[BatchIndices]: ...

    def step_at(self, seed: int, epoch: int, step: int) -> BatchIndices: ...

    def is_over(self, position: int) -> bool:
        """Whether it is known that no step starts at this position."""


class Ranks(NamedTuple):
    rank: int = 0
    size: int = 1


class Share(NamedTuple):
    """One rank's positions in a global batch."""

    start: int
    stop: int
    end: int  # of the global batch
    is_repeat: bool


@dataclass(frozen=True)
class Sharding:
    """Cuts each global batch into the shares of the ranks, in rank order.

    A share depends only on where the step starts, so a run can resume at any world or batch size.
    """

    batch_size: int
    drop_last: bool
    ranks: Ranks

    @property
    def whole(self) -> int:
        return self.batch_size * self.ranks.size

    def count_steps(self, size: int) -> int:
        steps, rest = divmod(size, self.whole)
        return steps + (rest > 0 and not self.drop_last)

    def share(self, start: int, size: int) -> Share | None:
        """Returns this rank's share of the step that starts at a position, if there is one."""
        rank, ranks = self.ranks
        left = size - start
        if left < (self.whole if self.drop_last else 1):
            return None
        count = min(left, self.whole)
        if 0 < left - count < ranks and self.batch_size > 1 and not self.drop_last:
            count = left - ranks  # That leaves the last step a sample for every rank.
        if rank >= count:
            return Share(start + rank % count, start + rank % count + 1, start + count, True)
        each, extra = divmod(count, ranks)
        first = start + rank * each + min(rank, extra)
        return Share(first, first + each + (rank < extra), start + count, False)

    def share_at(self, step: int, size: int) -> Share | None:
        if not 0 <= step < self.count_steps(size):
            return None
        before = self.share((step - 1) * self.whole, size) if step else None
        return self.share(before.end if before else 0, size)

    def bounds(self, size: int) -> Indices:
        """Returns the position at which each step starts, and then where the last one ends."""
        steps = self.count_steps(size)
        bounds = np.arange(steps + 1) * self.whole
        for step in range(max(steps - 2, 0), steps):
            share = self.share_at(step, size)
            assert share is not None
            bounds[step + 1] = share.end
        return bounds

    def count_own(self, size: int) -> int:
        """Returns the number of this rank's samples in a whole epoch."""
        steps = self.count_steps(size)
        last = [self.share_at(step, size) for step in range(max(steps - 2, 0), steps)]
        return max(steps - 2, 0) * self.batch_size + sum(s.stop - s.start for s in last if s)


@dataclass(frozen=True)
class InSequence:
    name: ClassVar = "sequence"
    size: int

    def at(self, seed: int, epoch: int, places: Indices) -> Indices:
        return places


@dataclass(frozen=True)
class Shuffled:
    name: ClassVar = "shuffle"
    size: int
    first_epoch: int = 0  # The epoch in which the user last seeded the loader's generator.

    def at(self, seed: int, epoch: int, places: Indices) -> Indices:
        _core.shuffle_in_place(places, self.size, seed, max(epoch - self.first_epoch, 0))
        return places


class Weighted:
    """The distribution of torch's WeightedRandomSampler."""

    def __init__(self, weights: Any, size: int, replacement: bool) -> None:
        values = torch.as_tensor(weights, dtype=torch.float64).detach().cpu().numpy()
        if not (np.isfinite(values).all() and (values >= 0).all() and values.sum() > 0):
            raise ValueError("a sampler's weights must be finite, not negative and not all zero")
        if not replacement and size > np.count_nonzero(values):
            raise ValueError(f"fewer than {size} samples have a weight; pass replacement=True")
        self.name = "weights" if replacement else "weights without replacement"
        self.size = size
        self._weights = values
        self._sums = np.cumsum(values) if replacement else None
        self._sorted: tuple[tuple[int, int], Indices] | None = None

    def at(self, seed: int, epoch: int, places: Indices) -> Indices:
        if self._sums is None:
            return self._without_replacement(seed, epoch)[places]
        points = uniform(seed, epoch, places) * self._sums[-1]
        return np.asarray(np.searchsorted(self._sums, points, side="right"), np.int64)

    def _without_replacement(self, seed: int, epoch: int) -> Indices:
        """Sorts the samples by exponential random numbers, whose rates are the weights."""
        if self._sorted is None or self._sorted[0] != (seed, epoch):
            (candidates,) = np.nonzero(self._weights)
            waits = -np.log1p(-uniform(seed, epoch, candidates)) / self._weights[candidates]
            self._sorted = (seed, epoch), candidates[np.argsort(waits, kind="stable")]
        return self._sorted[1]


@dataclass(frozen=True)
class Blended:
    """The order of a blend. Its indices count through the samples of all its parts."""

    shares: Shares
    shuffles: bool = False
    repeats: int = 1  # An epoch uses only every so many places, and the next goes on from there.
    first_epoch: int = 0  # as in Shuffled

    @property
    def name(self) -> str:
        return self.shares.name

    @property
    def size(self) -> int:
        return self.shares.length

    def at(self, seed: int, epoch: int, places: Indices) -> Indices:
        start = max(epoch - self.first_epoch, 0) * -(-self.size // self.repeats)
        return self.shares.at(start, places, seed if self.shuffles else None)


# Each gives the index at any place of an epoch without going through the earlier places.
Picks = InSequence | Shuffled | Weighted | Blended


def uniform(seed: int, epoch: int, places: Indices) -> NDArray[np.float64]:
    numbers = np.empty(len(places))
    _core.draw_uniform(places, numbers, seed, epoch)
    return numbers


@dataclass(frozen=True)
class Schedule:
    """The order of a loader that is sequential, shuffles, draws by weights, or blends."""

    picks: Picks
    sharding: Sharding
    repeats: int = 1  # Each pick fills this many positions in a row.
    own_rank: int = 0  # This and `own_ranks` are set if each rank runs an epoch of its own.
    own_ranks: int = 1

    @property
    def name(self) -> str:
        return self.picks.name + (f", {self.repeats} repeats" if self.repeats > 1 else "")

    @property
    def ranks(self) -> int:
        return self.sharding.ranks.size * self.own_ranks

    def __len__(self) -> int:
        return self.sharding.count_steps(self.picks.size)

    def steps(self, seed: int, epoch: int, position: int) -> Iterator[BatchIndices]:
        seed = seed_for_rank(seed, self.own_rank)
        replacements = self._replacements(seed, epoch)
        while share := self.sharding.share(position, self.picks.size):
            yield self._step(seed, epoch, share, replacements)
            position = share.end

    def step_at(self, seed: int, epoch: int, step: int) -> BatchIndices:
        if (share := self.sharding.share_at(step, self.picks.size)) is None:
            raise IndexError(f"there is no step {step} in an epoch of {len(self)} steps")
        seed = seed_for_rank(seed, self.own_rank)
        return self._step(seed, epoch, share, self._replacements(seed, epoch))

    def is_over(self, position: int) -> bool:
        return self.sharding.share(position, self.picks.size) is None

    def _step(
        self, seed: int, epoch: int, share: Share, replacements: Sequence[int]
    ) -> BatchIndices:
        indices = self.indices(seed, epoch, share.start, share.stop)
        return BatchIndices(
            seed, epoch, share.start, indices, share.end, replacements, int(share.is_repeat)
        )

    def indices(self, seed: int, epoch: int, start: int, stop: int) -> Indices:
        places = np.arange(start, stop, dtype=np.int64)
        return self.picks.at(seed, epoch, places // self.repeats if self.repeats > 1 else places)

    def _replacements(self, seed: int, epoch: int) -> Sequence[int]:
        if isinstance(self.picks, InSequence | Shuffled):
            return range(self.picks.size)
        first: list[int] = self.indices(seed, epoch, 0, min(REPLACEMENTS, self.picks.size)).tolist()
        return first


class FixedSeeds(NamedTuple):
    """Gives each sample its random parameters of epoch 0, for the "transformed" cache.

    The result is then the same whether or not the cache has room for the sample.
    """

    seed: int
    size: int  # of the dataset
    period: int  # Samples that are this far apart are the same.
    shuffled: bool

    def numbers(self, indices: Indices | list[Any]) -> Indices:
        return checked_indices(indices, self.size) % self.period

    def positions(self, indices: Indices | list[Any]) -> Indices:
        numbers = self.numbers(indices)
        if self.shuffled:
            _core.unshuffle_in_place(numbers, self.period, self.seed, 0)
        return numbers

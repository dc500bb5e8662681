"""The loader's own orders: from (seed, epoch, step, rank) to indices, by arithmetic."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np

from stoker._base.seeding import seed_for_rank
from stoker._sampling.batch_indices import REPLACEMENTS, BatchIndices, Indices
from stoker._sampling.picks import Picks, Weighted
from stoker._sampling.sharing import Share, Sharing


@dataclass(frozen=True)
class Schedule:
    picks: Picks
    sharing: Sharing
    repeats: int = 1  # Each pick fills this many positions in a row.
    own_rank: int = 0  # with `own_ranks`, if each rank has an epoch to itself
    own_ranks: int = 1

    @property
    def name(self) -> str:
        return self.picks.name + (f", {self.repeats} repeats" if self.repeats > 1 else "")

    @property
    def ranks(self) -> int:
        return self.sharing.ranks.size * self.own_ranks

    def __len__(self) -> int:
        return self.sharing.count_steps(self.picks.size)

    def steps(self, seed: int, epoch: int, position: int) -> Iterator[BatchIndices]:
        seed = seed_for_rank(seed, self.own_rank)
        replacements = self._replacements(seed, epoch)
        while share := self.sharing.share(position, self.picks.size):
            yield self._step(seed, epoch, share, replacements)
            position = share.end

    def step_at(self, seed: int, epoch: int, step: int) -> BatchIndices:
        if (share := self.sharing.share_at(step, self.picks.size)) is None:
            raise IndexError(f"there is no step {step} in an epoch of {len(self)} steps")
        seed = seed_for_rank(seed, self.own_rank)
        return self._step(seed, epoch, share, self._replacements(seed, epoch))

    def is_over(self, position: int) -> bool:
        return self.sharing.share(position, self.picks.size) is None

    def _step(
        self, seed: int, epoch: int, share: Share, replacements: Sequence[int]
    ) -> BatchIndices:
        indices = self._indices(seed, epoch, share.start, share.stop)
        return BatchIndices(
            seed, epoch, share.start, indices, share.end, replacements, int(share.is_repeat)
        )

    def _indices(self, seed: int, epoch: int, start: int, stop: int) -> Indices:
        places = np.arange(start, stop, dtype=np.int64)
        return self.picks.at(seed, epoch, places // self.repeats if self.repeats > 1 else places)

    def _replacements(self, seed: int, epoch: int) -> Sequence[int]:
        if not isinstance(self.picks, Weighted):
            return range(self.picks.size)
        first: list[int] = self._indices(
            seed, epoch, 0, min(REPLACEMENTS, self.picks.size)
        ).tolist()
        return first

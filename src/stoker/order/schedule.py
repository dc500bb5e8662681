"""The loader's own orders: from (seed, epoch, step, rank) to indices, by arithmetic."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np

from stoker.order.picks import Picks, Weighted
from stoker.order.sharing import Share, Sharing
from stoker.order.step import STAND_INS, Indices, Step
from stoker.seeding import seed_for_rank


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

    def steps(self, seed: int, epoch: int, position: int) -> Iterator[Step]:
        seed = seed_for_rank(seed, self.own_rank)
        stand_ins = self._stand_ins(seed, epoch)
        while share := self.sharing.share(position, self.picks.size):
            yield self._step(seed, epoch, share, stand_ins)
            position = share.end

    def step_at(self, seed: int, epoch: int, step: int) -> Step:
        if (share := self.sharing.share_at(step, self.picks.size)) is None:
            raise IndexError(f"there is no step {step} in an epoch of {len(self)} steps")
        seed = seed_for_rank(seed, self.own_rank)
        return self._step(seed, epoch, share, self._stand_ins(seed, epoch))

    def is_over(self, position: int) -> bool:
        return self.sharing.share(position, self.picks.size) is None

    def _step(self, seed: int, epoch: int, share: Share, stand_ins: Sequence[int]) -> Step:
        indices = self._indices(seed, epoch, share.start, share.stop)
        return Step(seed, epoch, share.start, indices, share.end, stand_ins, int(share.is_repeat))

    def _indices(self, seed: int, epoch: int, start: int, stop: int) -> Indices:
        places = np.arange(start, stop, dtype=np.int64)
        return self.picks.at(seed, epoch, places // self.repeats if self.repeats > 1 else places)

    def _stand_ins(self, seed: int, epoch: int) -> Sequence[int]:
        if not isinstance(self.picks, Weighted):
            return range(self.picks.size)
        first: list[int] = self._indices(seed, epoch, 0, min(STAND_INS, self.picks.size)).tolist()
        return first

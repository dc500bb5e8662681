"""How the ranks share out a run of positions."""

from dataclasses import dataclass
from typing import NamedTuple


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
class Sharing:
    """Each step is one global batch, cut up in rank order.

    It depends only on where the step starts, so a run can go on with other ranks or batch sizes.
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
        """Of the step that starts at a position; None if there is none."""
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

    def count_own(self, size: int) -> int:
        """This rank's samples in a whole epoch."""
        steps = self.count_steps(size)
        last = [self.share_at(step, size) for step in range(max(steps - 2, 0), steps)]
        return max(steps - 2, 0) * self.batch_size + sum(s.stop - s.start for s in last if s)

"""An IterableDataset has an order of its own. This is what the loader knows of it."""

from dataclasses import dataclass
from typing import Any, ClassVar, NamedTuple

from stoker._sampling.sharing import Ranks, Sharing


class StreamPosition(NamedTuple):
    """How far one worker's copy of the dataset has been delivered."""

    samples: int = 0
    ended: bool = False
    dataset: Any = None  # from the dataset's own state_dict, if it has one
    iterator: Any = None  # and from its iterator's


class StreamState(NamedTuple):
    rank: int
    turn: int  # the stream that the next batch comes from
    each: tuple[StreamPosition, ...]


class Carried(NamedTuple):
    """The states that the dataset's copies take from one epoch into the next."""

    streams: StreamState | None = None
    are_live: bool = False  # False if a copy has yet to be put in its state


@dataclass(frozen=True)
class StreamOrder:
    name: ClassVar = "stream"
    dataset: Any
    batch_size: int
    drop_last: bool
    own_rank: int

    def __len__(self) -> int:
        """An estimate, as DataLoader's is: every worker may end on a short batch."""
        return Sharing(self.batch_size, self.drop_last, Ranks()).count_steps(len(self.dataset))

    def is_over(self, position: int) -> bool:
        return False

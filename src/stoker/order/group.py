"""What the ranks of a process group tell each other.

It all goes through the group's store, never through a collective: a rank that uses the loader
alone would wait in that for ever, or pair it with the others' gradients.
"""

import itertools
import json
import os
import time
from collections import defaultdict
from typing import Any

import torch.distributed as dist

from stoker.order.sharing import Ranks

_SEED_SECONDS = 300.0
_MEETING_SECONDS = 5.0
_POLL_SECONDS = 0.005
_LINGER_SECONDS = 0.5  # for a neighbour that is already waiting to see what we have seen

_made_so_far: defaultdict[str, "itertools.count[int]"] = defaultdict(itertools.count)


def group_ranks() -> Ranks | None:
    if dist.is_available() and dist.is_initialized():
        return Ranks(dist.get_rank(), dist.get_world_size())
    return None


class Pact:
    """Links a loader with the same one on the other ranks: the n-th made with its signature."""

    def __init__(self, signature: str) -> None:
        self._name = f"{signature}/{next(_made_so_far[signature])}"
        self._agreed: dict[int, str] = {}  # by neighbour, at the last meeting

    def offer_seed(self, seed: int) -> None:
        if (ranks := group_ranks()) and ranks.rank == 0 and ranks.size > 1:
            _store().set(self._key("seed"), str(seed))

    def first_ranks_seed(self) -> int:
        deadline = time.monotonic() + _SEED_SECONDS
        while not _store().check([self._key("seed")]):
            if time.monotonic() > deadline:
                raise RuntimeError(
                    "rank 0 has not made a loader like this one, so there is no seed to share; "
                    "every rank needs the same data set and batch size"
                )
            time.sleep(_POLL_SECONDS)
        return int(_store().get(self._key("seed")))

    def meet(self, place: str) -> bool:
        """Whether the ranks on either side came, in time. Raises if they are at another place.

        Neighbours are enough to show any difference, and keep the cost the same for any group.
        """
        rank, size = group_ranks() or Ranks()
        neighbours = {(rank - 1) % size, (rank + 1) % size} - {rank}
        try:
            try:
                places = self._wait_for(neighbours, rank, place)
                if others := {other: at for other, at in places.items() if at != place}:
                    time.sleep(_LINGER_SECONDS)
                    raise _drift(rank, place, *others.popitem())
            finally:
                self._post(neighbours, rank, None)
        except dist.DistError:  # The store has gone with a rank that has finished.
            return False
        return len(places) == len(neighbours)

    def _wait_for(self, neighbours: set[int], rank: int, place: str) -> dict[int, str]:
        self._post(neighbours, rank, place)
        places: dict[int, str] = {}
        deadline = time.monotonic() + _MEETING_SECONDS
        while True:
            for other in neighbours - places.keys():
                waiting, agreed = self._read(f"{other}>{rank}")
                if place in (waiting, agreed):
                    places[other] = self._agreed[other] = place
                elif waiting is not None and waiting != self._agreed.get(other):
                    places[other] = waiting
            if len(places) == len(neighbours) or time.monotonic() > deadline:
                return places
            time.sleep(_POLL_SECONDS)

    def _post(self, neighbours: set[int], rank: int, waiting: str | None) -> None:
        for other in neighbours:
            _store().set(
                self._key(f"{rank}>{other}"), json.dumps([waiting, self._agreed.get(other)])
            )

    def _read(self, name: str) -> Any:
        key = self._key(name)
        return json.loads(_store().get(key)) if _store().check([key]) else (None, None)

    def _key(self, name: str) -> str:
        # torchrun keeps its store when it restarts the ranks.
        return f"stoker/{os.environ.get('TORCHELASTIC_RESTART_COUNT', 0)}/{self._name}/{name}"


def _store() -> Any:
    return dist.distributed_c10d._get_default_store()


def _drift(rank: int, place: str, other: int, others_place: str) -> RuntimeError:
    return RuntimeError(
        f"the ranks have drifted apart, and would lose some samples and repeat others: rank {rank} "
        f"is at {place}, and rank {other} at {others_place}. Every loop counts as an epoch, so "
        "look at a batch with loader.batch_at(0, 0), or call loader.set_epoch(epoch) on all "
        "ranks; and give them all the same seed, state and sampler"
    )

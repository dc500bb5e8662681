"""What the ranks of a process group tell each other.

Each pass over the loader is an epoch, so a rank that alone starts a loop is then an epoch ahead. At
the second step of each epoch, ranks that shuffle compare their seed, epoch and position with their
neighbours', and raise a RuntimeError if they differ. They wait five seconds at most. If your ranks
never wait for each other, call `set_epoch` or pass `distributed=(rank, world_size)`.
"""

# It all goes through the group's store, never through a collective: a rank that uses the loader
# alone would wait in that for ever, or pair it with the others' gradients.

import itertools
import json
import os
import secrets
import time
import weakref
from collections import defaultdict, deque
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch.distributed as dist

from stoker._sampling.order import Ranks

_WAIT_SECONDS = 5.0
_MAX_MISSED = 64
_POLL_SECONDS = 0.005
_SECONDS_BEFORE_RAISING = (
    0.5  # before raising, so that a waiting neighbour can see the difference too
)

_loaders_made: defaultdict[str, "itertools.count[int]"] = defaultdict(itertools.count)
_sharded: set[str] = set()  # The signatures of the loaders made with distributed=True.
# By signature and neighbour, the last place that matched. The neighbour may not have read it yet.
_agreed: defaultdict[tuple[str, int], deque[str]] = defaultdict(lambda: deque(maxlen=1))
# By running epoch, the place at which this rank stopped waiting for a neighbour that was late.
_unmatched_places: "weakref.WeakKeyDictionary[object, tuple[RankCheck, str]]" = (
    weakref.WeakKeyDictionary()
)


def group_ranks() -> Ranks | None:
    if dist.is_available() and dist.is_initialized():
        return Ranks(dist.get_rank(), dist.get_world_size())
    return None


class _Message(NamedTuple):
    """What a rank stores for a neighbour to read. A place is a description of a step."""

    waiting: str | None = None  # the place, while it waits there
    passed: Sequence[str] = ()  # where the neighbour need not wait for it


class RankCheck:
    """Exchanges facts with the loaders that other ranks have made with the same signature."""

    def __init__(self, signature: str, is_sharded: bool = False) -> None:
        if is_sharded:
            _sharded.add(signature)
        self._signature = signature
        self._number = next(_loaders_made[signature])
        self._missed: deque[str] = deque(maxlen=_MAX_MISSED)
        self._rounds = 0

    def publish(self, name: str, value: int) -> None:
        """On rank 0, stores a number for the other ranks. Elsewhere it does nothing."""
        if (ranks := group_ranks()) and ranks.rank == 0 and ranks.size > 1:
            _store().set(self._key(f"{name} {self._number}"), str(value))

    def published(self, name: str, seconds: float) -> int | None:
        """Waits for the number that rank 0 publishes. Returns None if it does not come in time."""
        key, deadline = self._key(f"{name} {self._number}"), time.monotonic() + seconds
        while not _store().check([key]):
            if time.monotonic() > deadline:
                return None
            time.sleep(_POLL_SECONDS)
        return int(_store().get(key))

    def highest(self, value: float, place: str) -> float:
        """Waits for all ranks, and returns their highest value. Raises if their places differ."""
        (rank, size), store, round = group_ranks() or Ranks(), _store(), self._rounds
        self._rounds += 1
        values, count, result = self._round_keys(round)
        store.append(values, json.dumps([value, rank, place]) + "\n")
        if store.add(count, 1) == size:
            all_values = sorted(map(json.loads, store.get(values).splitlines()))
            store.set(result, json.dumps([all_values[-1][0], {at: by for _, by, at in all_values}]))
            for key in self._round_keys(round - 1):  # Whoever is here has read those.
                store.delete_key(key)
        deadline, pause = time.monotonic() + store.timeout.total_seconds(), _POLL_SECONDS / 32
        while not store.check([result]):
            if time.monotonic() > deadline:
                raise RuntimeError(f"not all ranks have come to {place}, to agree on a batch size")
            time.sleep(pause := min(2 * pause, _POLL_SECONDS))
        highest, places = json.loads(store.get(result))
        if others := [(by, at) for at, by in places.items() if at != place]:
            raise _drift(rank, place, *others[0])
        return float(highest)

    def _round_keys(self, round: int) -> list[str]:
        return [
            self._key(f"{self._number} {round} {kind}") for kind in ("values", "count", "result")
        ]

    def compare(self, place: str, epoch: object, epoch_was_set: bool) -> bool:
        """Returns whether the neighbouring ranks answered in time. Raises if their places differ.

        Neighbours are enough to show any difference, and keep the cost the same for any group.
        A late neighbour is not an error if this rank has gone on without it for a good reason:
        to another loader's epoch, or to an epoch that the user has named.
        """
        skipped = [at for check, at in _unmatched_places.values() if check is not self]
        try:
            answered = self._compare(place, skipped + [*self._missed] * epoch_was_set)
        except dist.DistError:  # The store has gone with a rank that has finished.
            answered = False
        if not answered:
            self._missed.append(place)
            _unmatched_places[epoch] = self, place
        return answered

    def _compare(self, place: str, skipped: list[str]) -> bool:
        rank, size = group_ranks() or Ranks()
        neighbours = {(rank - 1) % size, (rank + 1) % size} - {rank}
        _store().set(_job_key(f"sharded by {rank}"), json.dumps(sorted(_sharded)))
        self._send(rank, neighbours, place, skipped)
        try:
            places = self._wait_for(rank, neighbours, place, skipped)
            for other in neighbours - places.keys():
                self._check_has_same_loader(rank, other)
            if others := {other: at for other, at in places.items() if at != place}:
                time.sleep(_SECONDS_BEFORE_RAISING)
                raise _drift(rank, place, *others.popitem())
        finally:
            self._send(rank, neighbours, None, skipped)
        return len(places) == len(neighbours)

    def _check_has_same_loader(self, rank: int, other: int) -> None:
        """Raises if a rank that did not answer is not just late, but shards another loader."""
        key = _job_key(f"sharded by {other}")
        theirs = set(json.loads(_store().get(key))) if _store().check([key]) else set()
        if self._signature in _sharded - theirs and (unknown := theirs - _sharded):
            raise RuntimeError(
                f"the ranks have different loaders, and would lose some samples and repeat others: "
                f"rank {rank}'s has {self._signature}, and rank {other}'s has {min(unknown)}"
            )

    def _wait_for(
        self, rank: int, neighbours: set[int], place: str, skipped: list[str]
    ) -> dict[int, str]:
        places: dict[int, str] = {}
        deadline = time.monotonic() + _WAIT_SECONDS
        while len(places) < len(neighbours) and time.monotonic() < deadline:
            for other in neighbours - places.keys():
                message, agreed = self._read(f"{other}>{rank}"), _agreed[self._signature, other]
                if place == message.waiting or place in message.passed:
                    places[other] = place
                    agreed.append(place)
                elif message.waiting is not None and message.waiting not in (*agreed, *skipped):
                    places[other] = message.waiting
            time.sleep(_POLL_SECONDS * (len(places) < len(neighbours)))
        return places

    def _send(
        self, rank: int, neighbours: set[int], waiting: str | None, skipped: list[str]
    ) -> None:
        for other in neighbours:
            message = _Message(waiting, [*_agreed[self._signature, other], *skipped])
            _store().set(self._key(f"{rank}>{other}"), json.dumps(message))

    def _read(self, name: str) -> _Message:
        key = self._key(name)
        return _Message(*json.loads(_store().get(key))) if _store().check([key]) else _Message()

    def _key(self, name: str) -> str:
        return _job_key(f"{self._signature}/{name}")


def job_token() -> str | None:
    """Returns a token that is the same on all ranks of this process group, and in no other job."""
    if group_ranks() is None:
        return None
    return str(_store().compare_set(_job_key("token"), "", secrets.token_hex()).decode())


def _job_key(name: str) -> str:
    # torchrun keeps its store when it restarts the ranks.
    return f"stoker/{os.environ.get('TORCHELASTIC_RESTART_COUNT', 0)}/{name}"


def _store() -> Any:
    return dist.distributed_c10d._get_default_store()


def _drift(rank: int, place: str, other: int, others_place: str) -> RuntimeError:
    return RuntimeError(
        f"the ranks have drifted apart, and would lose some samples and repeat others: rank {rank} "
        f"is at {place}, and rank {other} at {others_place}. Each pass over a loader is an "
        "epoch, so look at a batch with loader.batch_at(0, 0), or call "
        "loader.set_epoch(epoch) on all ranks; and make the same loaders on all, with the same "
        "seed, state and sampler. If the sampler shards itself, leave distributed= out"
    )

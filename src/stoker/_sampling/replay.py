"""The order of a user's sampler. Any point of it is reached by replaying its indices."""

import zlib
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from functools import cached_property
from itertools import islice
from typing import Any

from stoker._base.seeding import PrivateGenerators, Use, derived, seed_for_rank
from stoker._sampling.batch_indices import REPLACEMENTS, BatchIndices
from stoker._sampling.samplers import is_torchs_own, real_samples, sharding_layer
from stoker._sampling.sharing import Share, Sharing
from stoker._sampling.steering import Steering


@dataclass(frozen=True)
class Replay:
    """A position counts the sampler's items: indices, or the batches of a batch sampler."""

    sampler: Iterable[Any]
    gives_batches: bool
    steering: Steering
    sharing: Sharing  # of the items
    own_rank: int  # with `own_ranks`, for a sampler that each rank has to itself
    own_ranks: int
    finds_replacements: bool

    @property
    def name(self) -> str:
        size = getattr(self.sampler, "batch_size", None) if self.gives_batches else None
        name = "batch sampler" if self.gives_batches else "sampler"
        name += f" of size {size}" if isinstance(size, int) else ""
        return name + (f" on each of {self.own_ranks} ranks" if self.own_ranks > 1 else "")

    @property
    def ranks(self) -> int:
        return self.sharing.ranks.size * self.own_ranks

    def __len__(self) -> int:
        return self.sharing.count_steps(len(self.sampler))  # type: ignore[arg-type]

    def is_over(self, position: int) -> bool:
        # Some samplers only estimate their length, and one that is past it says nothing.
        if self._size is None or position > self._size:
            return False
        return self.sharing.share(position, self._size) is None

    def steps(self, seed: int, epoch: int, position: int) -> Iterator[BatchIndices]:
        self.steering.set_epoch(epoch)
        return self._steps(seed, epoch, position)

    def step_at(self, seed: int, epoch: int, step: int) -> BatchIndices:
        before = max(step - 1, 0)  # The last step need not start at a multiple.
        with self.steering.visiting(epoch):
            steps = self._steps(seed, epoch, before * self.sharing.whole)
            found = next(islice(steps, step - before, None), None) if step >= 0 else None
        if found is None:
            raise IndexError(f"there is no step {step} in the sampler's epoch {epoch}")
        return found

    def _steps(self, seed: int, epoch: int, position: int) -> Iterator[BatchIndices]:
        seed_of_draws = seed_for_rank(seed, self.own_rank)
        # A sampler that shards itself may count on drawing alike on every rank.
        shared = seed_of_draws if sharding_layer(self.sampler) is None else seed
        items = _Items(self.sampler, self.gives_batches, derived(shared, epoch, 0, Use.SAMPLER))
        replacements = items.indices_ahead(REPLACEMENTS) if self.finds_replacements else []
        items.drop(position)
        real = real_samples(self.sampler)
        # Whether a step has to shrink shows in the next few items.
        while share := self.sharing.share(0, items.fill(self.sharing.whole + self._ranks_ahead)):
            start, indices = items.own(share)
            surplus = 0 if real is None else min(max(start + len(indices) - real, 0), len(indices))
            padding = len(indices) if share.is_repeat else surplus
            mark = items.checksum(share.end) if self._ranks_ahead else 0
            position += share.end
            items.drop(share.end)
            yield BatchIndices(
                seed_of_draws, epoch, start, indices, position, replacements, padding, mark
            )

    @cached_property
    def _size(self) -> int | None:
        try:
            return len(self.sampler)  # type: ignore[arg-type]
        except (TypeError, NotImplementedError):
            return None

    @property
    def _ranks_ahead(self) -> int:
        return self.sharing.ranks.size if self.sharing.ranks.size > 1 else 0


class _Items:
    """A window on what a sampler yields."""

    def __init__(self, sampler: Iterable[Any], are_batches: bool, seed: int) -> None:
        self._are_batches = are_batches
        self._generators = PrivateGenerators(seed, torch_only=is_torchs_own(sampler))
        with self._generators.in_place():
            # A batch sampler may hand out the same list again.
            self._items = map(list, sampler) if are_batches else iter(sampler)
        self._window: list[Any] = []
        self._samples_before = 0

    def fill(self, count: int) -> int:
        """Returns how many of the next `count` items there are."""
        if len(self._window) < count:
            with self._generators.in_place():
                self._window += islice(self._items, count - len(self._window))
        return min(len(self._window), count)

    def drop(self, count: int) -> None:
        dropped, self._window = self._window[:count], self._window[count:]
        self._samples_before += self._count_samples(dropped)
        if count > len(dropped):
            with self._generators.in_place():
                self._samples_before += self._count_samples(
                    islice(self._items, count - len(dropped))
                )

    def own(self, share: Share) -> tuple[int, list[Any]]:
        """The position of a share's first sample, and its indices."""
        start = self._samples_before + self._count_samples(self._window[: share.start])
        return start, self._indices(self._window[share.start : share.stop])

    def indices_ahead(self, count: int) -> list[Any]:
        while len(indices := self._indices(self._window)) < count:
            wanted = len(self._window) + 1 if self._are_batches else count
            if self.fill(wanted) < wanted:
                return self._indices(self._window)
        return indices

    def checksum(self, count: int) -> int:
        return zlib.crc32(repr(self._window[:count]).encode())

    def _indices(self, items: list[Any]) -> list[Any]:
        return [index for batch in items for index in batch] if self._are_batches else items

    def _count_samples(self, items: Iterable[Any]) -> int:
        return sum(map(len, items)) if self._are_batches else sum(1 for _ in items)

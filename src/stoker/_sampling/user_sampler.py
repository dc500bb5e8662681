"""A sampler or a batch sampler of your own, whose positions are reached by replaying it.

It runs in the loader's process, with the global generators of Python, NumPy and torch seeded from
the loader's seed and epoch. Its epoch is yours to set, as with DataLoader. `loader.set_epoch` calls
the sampler's, and the loader follows the sampler's `epoch` attribute when you change that.

The loader's state holds the sampler's epoch and its generators. To resume, the loader restores
those and runs the sampler from the epoch's start, without loading any sample. It raises a
RuntimeError if the first 16 items are not those of the saved run, or, where each rank runs its own
sampler, if the sampler does not give the same items twice. `batch_at` and `trace` replay it too.
For an epoch that has not been run they assume a call of `set_epoch`, unless earlier epochs show
that you make none, and they raise a ValueError if the order cannot be known.

A `DistributedSampler`, or a sharding sampler of torchvision, timm, Accelerate or transformers,
gives each rank its indices as they are. Samples that it repeats are counted in `loader.padding`.
Any other sampler does the same under `distributed=None`, and each rank compares its first index
with rank 0's to learn whether the ranks need equal or different random numbers. In both cases the
augmentation depends on the rank, and a state from inside an epoch needs the same world size. If a
generator is seeded differently on each rank, each has to load its own state.

Under `distributed=True`, all ranks compute the sampler's one order and each takes its share, in
whole batches for a batch sampler. A sampler that holds a rank and a world size is then refused,
since it may already shard.
"""

import contextlib
import zlib
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from functools import cached_property
from itertools import islice, product
from numbers import Integral
from typing import Any, NamedTuple

import numpy as np
from torch.utils.data import DistributedSampler, WeightedRandomSampler

from stoker._base.indices import checked_indices
from stoker._base.names import full_name
from stoker._base.seeding import (
    PrivateGenerators,
    Use,
    derived,
    load_generators,
    save_generators,
    seed_for_rank,
)
from stoker._sampling.group import RankCheck, group_ranks
from stoker._sampling.order import REPLACEMENTS, BatchIndices, Blended, Ranks, Sharding, Share
from stoker._sampling.state import SamplerState
from stoker._sampling.streams import add_to_checksum

_MAX_NESTING = 4
_RECORDED_EPOCHS = 256
_COMPARED_ITEMS = 16
_FIRST_ITEM_SECONDS = 300
_RANK_AND_SIZE = (
    ("rank", "num_replicas"),
    ("rank", "world_size"),
    ("process_index", "num_processes"),
)
# Their samplers have a rank only if they shard by it.
_SHARDING_PACKAGES = ("torch", "torchvision", "timm", "accelerate", "transformers")
_TIMM_PADDING = "timm.data.distributed_sampler.OrderedDistributedSampler"
_NOT_REPEATED = (
    "the sampler did not give the same order again, so resuming inside this epoch would lose some "
    "samples and repeat others. Derive its order from its set_epoch or from the global generators, "
    "or start a new epoch with loader.set_epoch(loader.epoch + 1)"
)


def is_weighted(sampler: Any) -> bool:
    """Whether only a sampler's distribution matters. With a generator, its exact indices do."""
    return type(sampler) is WeightedRandomSampler and sampler.generator is None


class Snapshot(NamedTuple):
    """What decides a sampler's next order, apart from the global generators."""

    epoch: int | None  # None if the sampler does not show it
    generators: str | None  # None if it holds none


class SavedSampler(NamedTuple):
    """A sampler's part of the loader's state."""

    start: Snapshot  # from the start of the state's epoch
    generators: str | None = None  # as they are now
    origin: int | None = None  # a checksum of the generators as they were when the loader was made
    rank: int | None = None
    next_epoch: int | None = None  # only for a sampler that counts its epochs by itself
    checksum: int | None = None  # of the epoch's first items, unless each rank has its own


class UserSampler:
    """Observes a user's sampler, which is never patched and whose epoch is the user's to set.

    Its epoch is changed only by `Loader.set_epoch`, and to replay an order that it gave before.
    """

    def __init__(
        self, sampler: Any, gives_batches: bool, dataset: Any, state: SamplerState
    ) -> None:
        self.sampler = sampler
        self.gives_batches = gives_batches
        self.needs_equal_seeds: bool | None = (
            None  # on all ranks; None until that has been found out
        )
        self._dataset = dataset
        self._state = state
        self.layers = list(_layers_of(sampler))
        self._with_epochs = [layer for layer in self.layers if hasattr(layer, "set_epoch")]
        self._epoch_told: int | None = None
        self._epoch_seen: int | None = 0
        self._starts: dict[int, Snapshot] = {}  # by the loader's epoch
        self._loaded: Snapshot | None = None  # until the next epoch starts
        self._is_replaying = False  # True while it is at another epoch, for `at_epoch`.
        self._counts_epochs = False  # It has changed its epoch by itself.
        self._checksums: dict[int, list[int]] = {}  # by epoch, after each of its first items
        self._loaded_checksums: dict[tuple[int, int], int | None] = {}  # by epoch and position
        self._origin = self._snapshot().generators

    @property
    def epoch(self) -> int | None:
        """The sampler's own epoch, if it shows one."""
        for layer, name in product(self._with_epochs, ("epoch", "_epoch")):
            if isinstance(epoch := getattr(layer, name, None), Integral):
                return int(epoch)
        return self._epoch_told

    @property
    def ranks(self) -> Ranks | None:
        """The rank and the world size that the sampler holds. It may still not shard."""
        return next(filter(None, map(_ranks_of, self.layers)), None)

    @property
    def is_known_to_shard(self) -> bool:
        return any(
            isinstance(layer, DistributedSampler)
            or type(layer).__module__.partition(".")[0] in _SHARDING_PACKAGES
            for layer in self.layers
            if _ranks_of(layer)
        )

    @property
    def shuffles_by_epoch(self) -> bool:
        return any(getattr(layer, "shuffle", False) for layer in self._with_epochs)

    @property
    def is_torchs_own(self) -> bool:
        """Whether it runs none of the user's code. A plain list of indices counts too."""
        return all(
            kind in (list, tuple, range, np.ndarray) or kind.__module__.startswith("torch.")
            for kind in map(type, self.layers)
        )

    @property
    def holds_generators(self) -> bool:
        return self._origin is not None

    def real_samples(self) -> int | None:
        """If the sampler pads its ranks to one length, returns this rank's unpadded length."""
        *outer, last = self.layers
        is_strided = (
            getattr(type(last), "__iter__", None) is DistributedSampler.__iter__
            or full_name(type(last)) == _TIMM_PADDING
        )
        if not is_strided or any(type(layer).__name__ != "BatchSampler" for layer in outer):
            return None
        size = len(last.dataset)
        return len(range(last.rank, size, last.num_replicas)) if last.total_size > size else None

    def set_epoch(self, epoch: int) -> None:
        for layer in self._with_epochs:
            layer.set_epoch(epoch)
            self._epoch_told = epoch
        self._epoch_seen = self.epoch

    def changed_epoch(self) -> int | None:
        """Returns the epoch that the user has set on the sampler since the last call, if any."""
        seen, self._epoch_seen = self._epoch_seen, (epoch := self.epoch)
        if epoch is None or epoch == seen or not 0 <= epoch < 1 << 63:
            return None
        # A program that keeps its sampler at one epoch sets that again when it resumes.
        is_as_saved = self._loaded and epoch == self._loaded.epoch != self._state.epoch
        return None if is_as_saved else epoch

    def saved(self, epoch: int, position: int, rank: int) -> SavedSampler:
        now = self._snapshot()
        start = self._starts.get(epoch, now) if position else now._replace(generators=None)
        checksums = self._checksums.get(epoch, [])[:position]
        loaded = self.loaded_checksum(epoch, position)
        saved = SavedSampler(
            start,
            next_epoch=now.epoch if self._counts_epochs else None,
            checksum=checksums[-1] if checksums and loaded is None else loaded,
        )
        if now.generators is None:
            return saved
        return saved._replace(generators=now.generators, origin=_checksum(self._origin), rank=rank)

    def load(
        self, saved: SavedSampler, epoch: int, position: int, is_over: bool, rank: int
    ) -> None:
        """Raises ValueError, and changes nothing, if the sampler cannot continue from there."""
        start = saved.start
        if saved.generators is not None:
            if saved.rank == rank or saved.origin == _checksum(self._origin):
                for generators in filter(None, (start.generators, saved.generators)):
                    load_generators(self.sampler, self._dataset, generators)
            elif position and not is_over:
                raise ValueError(
                    f"the state holds the generator of rank {saved.rank}'s sampler, and rank "
                    f"{rank}'s is seeded differently; save and load a state on each rank, or "
                    "leave the generator out, so that the loader's seed decides"
                )
            else:
                start = start._replace(generators=None)
        if saved.next_epoch is not None:
            self.set_epoch(saved.next_epoch)
            self._counts_epochs = True
        self._starts, self._loaded, self._epoch_seen = {epoch: start}, start, self.epoch
        self._checksums, self._loaded_checksums = {}, {(epoch, position): saved.checksum}

    def prepare(self, epoch: int, position: int) -> None:
        """Records how the sampler starts an epoch, or restores that to go on from a position."""
        if self._is_replaying:
            return
        self._loaded = None
        if position and epoch in self._starts:
            self._restore(self._starts[epoch])
            return
        self._loaded_checksums = {
            at: c for at, c in self._loaded_checksums.items() if at[0] != epoch
        }
        self._starts.pop(epoch, None)
        self._starts[epoch] = self._snapshot()
        if len(self._starts) > _RECORDED_EPOCHS:
            del self._starts[next(iter(self._starts))]

    def loaded_checksum(self, epoch: int, position: int) -> int | None:
        """Returns the checksum that came with a state of this position, if there is one."""
        return self._loaded_checksums.get((epoch, position))

    def new_checksums(self, epoch: int) -> list[int]:
        """Returns the list in which a run of the sampler records checksums of its first items."""
        checksums: list[int] = []
        if not self._is_replaying:
            kept = {n: each for n, each in self._checksums.items() if n in self._starts}
            self._checksums = kept | {epoch: checksums}
        return checksums

    @contextlib.contextmanager
    def running(self) -> Iterator[None]:
        """Keeps a change that the sampler makes to its own epoch from being taken as the user's."""
        before = self.epoch
        try:
            yield
        finally:
            if (after := self.epoch) != before:
                self._counts_epochs = True
                self._epoch_seen = after if self._epoch_seen == before else self._epoch_seen

    @property
    def is_resuming(self) -> bool:
        return self._loaded is not None and not self._is_replaying

    @contextlib.contextmanager
    def at_epoch(self, epoch: int) -> Iterator[None]:
        """Puts the sampler at the start of one of the loader's epochs, and afterwards back."""
        before, seen, told = self._snapshot(), self._epoch_seen, self._epoch_told
        self._restore(self._start_of(epoch, before))
        self._is_replaying = True
        try:
            yield
        finally:
            self._restore(before)
            self._is_replaying, self._epoch_seen, self._epoch_told = False, seen, told

    def _start_of(self, epoch: int, now: Snapshot) -> Snapshot:
        upcoming, position, *_ = self._state.next_start()
        is_next = epoch == upcoming and not position
        is_hidden = bool(self._with_epochs) and now.epoch is None
        if epoch in self._starts and not (is_next or is_hidden):
            return self._starts[epoch]
        is_known = is_next or (is_hidden and epoch == next(reversed(self._starts), None))
        if (is_hidden or now.generators) and not is_known:
            cause = "holds a generator" if now.generators else "has no attribute named epoch"
            raise ValueError(
                f"the order of epoch {epoch} is not known, since the sampler {cause}; "
                f"the next epoch, {upcoming}, can be looked at"
            )
        is_fixed = any(start.epoch != number for number, start in self._starts.items())
        return now if is_fixed or is_hidden else now._replace(epoch=epoch)

    def _snapshot(self) -> Snapshot:
        return Snapshot(self.epoch, save_generators(self.sampler, self._dataset))

    def _restore(self, snapshot: Snapshot) -> None:
        if snapshot.epoch is not None and snapshot.epoch != self.epoch:
            self.set_epoch(snapshot.epoch)
        if snapshot.generators is not None:
            load_generators(self.sampler, self._dataset, snapshot.generators)


@dataclass(frozen=True)
class SamplerOrder:
    """The order of a user's sampler. A position counts its items: indices, or whole batches."""

    sampler: UserSampler
    sharding: Sharding  # of the items
    own_rank: int  # This and `own_ranks` are set if each rank runs the sampler for itself.
    own_ranks: int
    finds_replacements: bool
    rank_check: RankCheck | None
    blend: Blended | None  # The sampler then chooses places in this, and not samples.

    @property
    def name(self) -> str:
        gives_batches = self.sampler.gives_batches
        size = getattr(self.sampler.sampler, "batch_size", None) if gives_batches else None
        name = "batch sampler" if gives_batches else "sampler"
        name += f" of size {size}" if isinstance(size, int) else ""
        name += f" over {self.blend.name}" if self.blend else ""
        return name + (f" on each of {self.own_ranks} ranks" if self.own_ranks > 1 else "")

    @property
    def ranks(self) -> int:
        return self.sharding.ranks.size * self.own_ranks

    def __len__(self) -> int:
        return self.sharding.count_steps(len(self.sampler.sampler))

    def is_over(self, position: int) -> bool:
        # Some samplers only estimate their length, so a position beyond it proves nothing.
        if self._size is None or position > self._size:
            return False
        return self.sharding.share(position, self._size) is None

    def steps(self, seed: int, epoch: int, position: int) -> Iterator[BatchIndices]:
        is_checked = self._is_the_same_on_all_ranks  # One state has to serve all ranks.
        expected = self.sampler.loaded_checksum(epoch, position) if is_checked else None
        if position and self.sampler.is_resuming and expected is None:
            self._check_repeatable(seed, epoch)
        self.sampler.prepare(epoch, position)
        checksums = self.sampler.new_checksums(epoch) if is_checked else []
        return self._steps(seed, epoch, position, checksums, expected)

    def unrecorded_steps(self, seed: int, epoch: int) -> Iterator[BatchIndices]:
        """Runs the sampler for someone other than the loader, and records nothing."""
        return self._steps(seed, epoch, 0)

    def step_at(self, seed: int, epoch: int, step: int) -> BatchIndices:
        before = max(step - 1, 0)  # The last step need not start at a multiple.
        with self.sampler.at_epoch(epoch):
            steps = self._steps(seed, epoch, before * self.sharding.whole)
            found = next(islice(steps, step - before, None), None) if step >= 0 else None
        if found is None:
            raise IndexError(f"there is no step {step} in the sampler's epoch {epoch}")
        return found

    def _steps(
        self,
        seed: int,
        epoch: int,
        position: int,
        checksums: list[int] | None = None,
        expected: int | None = None,
    ) -> Iterator[BatchIndices]:
        """It adds to `checksums` for its first items, and raises if one is not as `expected`."""
        items = self._items(seed, epoch)
        items.checksums = [] if checksums is None else checksums
        replacements = items.indices_ahead(REPLACEMENTS) if self.finds_replacements else []
        replacements = self._samples_at(epoch, replacements)
        items.drop(position)
        if expected is not None and items.checksums[-1:] != [expected]:
            raise RuntimeError(_NOT_REPEATED)
        real, own_seed = self.sampler.real_samples(), seed_for_rank(seed, self.own_rank)
        # Whether a step has to shrink shows in the next few items.
        while share := self.sharding.share(0, items.fill(self.sharding.whole + self._ranks_ahead)):
            start, indices = items.own(share)
            surplus = 0 if real is None else min(max(start + len(indices) - real, 0), len(indices))
            padding = len(indices) if share.is_repeat else surplus
            checksum = items.checksum(share.end) if self._ranks_ahead else 0
            position += share.end
            items.drop(share.end)
            indices = self._samples_at(epoch, indices)
            yield BatchIndices(
                own_seed, epoch, start, indices, position, replacements, padding, checksum
            )

    def _samples_at(self, epoch: int, keys: list[Any]) -> list[Any]:
        """A blend's places do not depend on the seed here, since each rank may have its own."""
        if self.blend is None:
            return keys
        indices: list[int] = self.blend.at(
            0, epoch, checked_indices(keys, self.blend.size)
        ).tolist()
        return indices

    def _items(self, seed: int, epoch: int) -> "_Items":
        """Starts the sampler, with global generators that are equal on all ranks or not.

        One that shuffles and then takes its rank's slice needs equal ones, and would lose rows
        without. One that ignores ranks needs its own, and would repeat rows without. They are told
        apart by their first item, which only the second kind has in common with rank 0.
        """
        sampler, group = self.sampler, group_ranks()

        def started(alike: bool) -> _Items:
            chosen = seed if alike else seed_for_rank(seed, self.own_rank)
            return _Items(sampler, derived(chosen, epoch, 0, Use.SAMPLER))

        if self.own_ranks == 1 or sampler.is_known_to_shard or sampler.is_torchs_own:
            return started(alike=sampler.is_known_to_shard)
        if self.rank_check is None or group is None or group.size == 1:
            return started(alike=True)
        if sampler.needs_equal_seeds is not None:
            return started(sampler.needs_equal_seeds)
        items = started(alike=True)
        first, name = items.checksum(items.fill(1)), f"first item of epoch {epoch}"
        self.rank_check.publish(name, first)
        if self.own_rank == 0 or not items.generators.have_been_used():
            return items
        if (of_rank_0 := self.rank_check.published(name, _FIRST_ITEM_SECONDS)) is None:
            raise RuntimeError(
                f"rank 0 has not started epoch {epoch} of this loader, so it is not known whether "
                "the sampler shards itself; for a loader on one rank, pass distributed=False"
            )
        sampler.needs_equal_seeds = first != of_rank_0
        return items if sampler.needs_equal_seeds else started(alike=False)

    def _check_repeatable(self, seed: int, epoch: int) -> None:
        if self.sampler.is_torchs_own or isinstance(self.sampler.sampler, Iterator):
            return
        checksums = set()
        for _ in range(2):
            with self.sampler.at_epoch(epoch):
                items = _Items(self.sampler, seed)
                checksums.add(items.checksum(items.fill(_COMPARED_ITEMS)))
        if len(checksums) > 1:
            raise RuntimeError(_NOT_REPEATED)

    @property
    def _is_the_same_on_all_ranks(self) -> bool:
        is_sharded, group = self.sharding.ranks.size > 1, group_ranks() or Ranks()
        return self.own_ranks == 1 and (is_sharded or group.size == 1)

    @cached_property
    def _size(self) -> int | None:
        try:
            return len(self.sampler.sampler)
        except (TypeError, NotImplementedError):
            return None

    @property
    def _ranks_ahead(self) -> int:
        return self.sharding.ranks.size if self.sharding.ranks.size > 1 else 0


class _Items:
    """A window on what a sampler yields. The sampler runs with global generators of its own."""

    def __init__(self, sampler: UserSampler, seed: int) -> None:
        self.checksums: list[int] = []  # of the items dropped so far, after each of the first few
        self._sampler = sampler
        self._are_batches = sampler.gives_batches
        self.generators = PrivateGenerators(seed, torch_only=sampler.is_torchs_own)
        with self.generators.in_place(), sampler.running():
            # A batch sampler may hand out the same list again.
            self._items = map(list, sampler.sampler) if self._are_batches else iter(sampler.sampler)
        self._window: list[Any] = []
        self._samples_before = 0

    def fill(self, count: int) -> int:
        """Returns how many of the next `count` items there are."""
        if len(self._window) < count:
            with self.generators.in_place(), self._sampler.running():
                self._window += islice(self._items, count - len(self._window))
        return min(len(self._window), count)

    def drop(self, count: int) -> None:
        for item in self._window[: self.fill(min(count, _COMPARED_ITEMS - len(self.checksums)))]:
            self.checksums.append(add_to_checksum(sum(self.checksums[-1:]), item, 0))
        dropped, self._window = self._window[:count], self._window[count:]
        self._samples_before += self._count_samples(dropped)
        if count > len(dropped):
            with self.generators.in_place(), self._sampler.running():
                self._samples_before += self._count_samples(
                    islice(self._items, count - len(dropped))
                )

    def own(self, share: Share) -> tuple[int, list[Any]]:
        """Returns the position of a share's first sample, and its indices."""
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


def _layers_of(sampler: Any) -> Iterator[Any]:
    """Yields a sampler and those that it wraps."""
    for _ in range(_MAX_NESTING):
        if sampler is None:
            return
        yield sampler
        inner = (getattr(sampler, name, None) for name in ("sampler", "batch_sampler"))
        sampler = next((layer for layer in inner if layer is not None), None)


def _ranks_of(layer: Any) -> Ranks | None:
    for names, prefix in product(_RANK_AND_SIZE, ("", "_")):
        rank, size = (getattr(layer, prefix + name, None) for name in names)
        if isinstance(rank, Integral) and isinstance(size, Integral):
            return Ranks(int(rank), int(size))
    return None


def _checksum(text: str | None) -> int:
    return zlib.crc32((text or "").encode())

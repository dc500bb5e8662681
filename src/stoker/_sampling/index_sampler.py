"""Chooses a loader's order on this rank, and holds its seed and its position."""

import os
import warnings
from collections.abc import Iterable
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch.utils.data import IterableDataset

from stoker._base.shares import Shares
from stoker._sampling.adaptive import BatchSizeController
from stoker._sampling.buckets import AspectBuckets, Assignment, BucketOrder
from stoker._sampling.group import RankCheck, group_ranks
from stoker._sampling.order import (
    Blended,
    InSequence,
    Order,
    Picks,
    Ranks,
    Schedule,
    Sharding,
    Shuffled,
    Weighted,
)
from stoker._sampling.state import SamplerState, checked_epoch
from stoker._sampling.streams import StreamOrder, StreamState
from stoker._sampling.user_sampler import SamplerOrder, SavedSampler, UserSampler, is_weighted

_UNDECIDED = (
    "inside a process group, say what the ranks are to get: distributed=True shares each epoch out "
    "among them, and distributed=False gives every rank all the samples"
)
_NO_SEED = "rank 0 has not made a loader like this one, so there is no seed to share"
_SEED_SECONDS, _OPTIONAL_SEED_SECONDS = 300, 20
_NO_GROUP = (
    "distributed=True needs the process group; call torch.distributed.init_process_group before "
    "using the loader, or pass distributed=(rank, world_size)"
)
_NO_AGREEMENT = (
    "ranks have to agree on an adaptive batch size, which needs a process group of them all; call "
    "torch.distributed.init_process_group before using the loader"
)


@dataclass(frozen=True)
class SamplerOptions:
    """The Loader's arguments that decide the order."""

    batch_size: int | None
    shuffle: bool
    drop_last: bool
    repeats: int
    sampler: Iterable[Any] | None
    batch_sampler: Iterable[Any] | None
    distributed: bool | Ranks | None
    finds_replacements: bool
    buckets: AspectBuckets | None = None
    blend: Shares | None = None  # Set if the dataset is a blend.

    @property
    def own_sampler(self) -> Iterable[Any] | None:
        return self.sampler if self.batch_sampler is None else self.batch_sampler

    def check(self, dataset: Any) -> None:
        """Raises if the options contradict each other or do not fit the dataset."""
        has_sampler = self.own_sampler is not None
        if self.sampler is not None and self.shuffle:
            raise ValueError("sampler cannot be combined with shuffle")
        if self.batch_sampler is None and self.batch_size is None and self.drop_last:
            raise ValueError("drop_last needs a batch_size")
        if self.repeats > 1 and has_sampler and not is_weighted(self.sampler):
            raise ValueError("repeats cannot be combined with a sampler of your own")
        if self.buckets and has_sampler and not is_weighted(self.sampler):
            raise ValueError(
                "AspectBuckets decides the batches, so it cannot be combined with a sampler of "
                "your own; use shuffle=True, distributed=True, a Subset or stoker.blend instead"
            )
        if self.blend and is_weighted(self.sampler):
            raise ValueError(
                "a WeightedRandomSampler has a weight for each index, and an index of a blend "
                "is another sample in each epoch; give the weights to stoker.blend instead"
            )
        if isinstance(dataset, IterableDataset):
            self._check_for_stream()
        elif not has_sampler and not hasattr(dataset, "__len__"):
            kind = type(dataset).__name__
            raise TypeError(f"dataset needs a __len__ or a sampler, and {kind} has none")

    def _check_for_stream(self) -> None:
        used = {
            "AspectBuckets": self.buckets is not None,
            "shuffle": self.shuffle,
            "sampler": self.own_sampler is not None,
            "repeats": self.repeats > 1,
            "distributed": bool(self.distributed),
            "on_error": self.finds_replacements,
        }
        if name := next((name for name, is_used in used.items() if is_used), None):
            raise ValueError(
                f"{name} needs samples that can be indexed; "
                "an IterableDataset has to shuffle, shard and skip by itself"
            )


def size_of(dataset: Any) -> int:
    """Returns a dataset's length, or 0 if it is a stream or has none."""
    try:
        return 0 if isinstance(dataset, IterableDataset) else len(dataset)
    except (TypeError, NotImplementedError):
        return 0


def draw_loader_seed(generator: torch.Generator | None) -> int:
    device = "cpu" if generator is None else generator.device
    return int(torch.randint(1 << 53, (), generator=generator, device=device))


class IndexSampler:
    """Turns the sampler options into an `Order`, and keeps the ranks and a user's sampler in step.

    `drawn` says that the user gave no seed, so that the ranks take the one that rank 0 drew.
    """

    def __init__(
        self,
        dataset: Any,
        options: SamplerOptions,
        size_controller: BatchSizeController | None,
        seed: int,
        drawn: bool,
    ) -> None:
        options.check(dataset)
        self.dataset = dataset
        self.size_controller = size_controller
        self.options = options
        self.state = SamplerState(seed)
        self.generator: torch.Generator | None = None  # Seeding it again gives a new seed.
        self.seeded_in_epoch = 0
        self.assignment: Assignment | None = None  # Planning sets it, if there are buckets.
        self.overfits = False  # Lightning's `overfit_batches` has turned shuffling off.
        self.user_sampler = self._observed(options)
        self._warned: set[str] = set()
        self.rank_check: RankCheck | None = None
        if options.distributed is True:
            signature = f"{self.size} samples, batch_size={options.batch_size}"
            self.rank_check = RankCheck(f"{signature}, shuffle={options.shuffle}", is_sharded=True)
        elif options.distributed is None and self._may_shard_itself:
            signature = f"{type(dataset).__name__}/{type(options.own_sampler).__name__}"
            self.rank_check = RankCheck(signature)
        self._shares_seed = drawn
        if self.rank_check and drawn:
            self.rank_check.publish("seed", seed)

    @property
    def size(self) -> int:
        """The number of samples that indices refer to. For a blend it is not an epoch's length."""
        return self.options.blend.size if self.options.blend else size_of(self.dataset)

    @property
    def rank(self) -> int:
        return max(ranks.rank for ranks in self._ranks())

    @property
    def batch_size(self) -> int | None:
        return self.size_controller.pace.size if self.size_controller else self.options.batch_size

    def change(self, **changes: Any) -> None:
        """Changes options for the epochs that start from now on."""
        options = replace(self.options, **changes)
        options.check(self.dataset)
        if options.own_sampler is not self.options.own_sampler:
            self.user_sampler = self._observed(options)
        self.options = options

    def seed(self) -> int:
        """Returns the seed. A drawn one is replaced by rank 0's once there is a process group."""
        if self._shares_seed and self.rank_check and (ranks := group_ranks()):
            self.rank_check.publish("seed", self.state.seed)
            if ranks.rank:
                self._take_first_ranks_seed(self.rank_check)
            self._shares_seed = False
        return self.state.seed

    def current_state(self) -> SamplerState:
        # During an epoch, a call of the sampler's set_epoch is meant for the next one.
        if not self.state.is_iterating:
            self.follow_sampler()
        return self.state

    def follow_sampler(self) -> None:
        """Moves the loader to the epoch that the user has set on their sampler, if they have."""
        if self.user_sampler and (epoch := self.user_sampler.changed_epoch()) is not None:
            self.state.set_epoch(epoch)

    def set_epoch(self, epoch: int) -> None:
        self.state.set_epoch(epoch)
        if self.user_sampler:
            self.user_sampler.set_epoch(epoch)

    def seek(self, epoch: int, position: int) -> None:
        """Makes the next iterator start at a position, with the seed as it is."""
        self.state.load(self.seed(), checked_epoch(epoch), position, None, False)
        self.set_epoch(epoch)

    def check_position(self, position: int) -> None:
        order = self.order()
        if isinstance(order, BucketOrder):
            order.check_position(position)
        if isinstance(order, Schedule) and position > order.picks.size:
            raise ValueError(f"the state is damaged: 'position' is {position}")

    def load(
        self,
        seed: int,
        epoch: int,
        position: int,
        streams: StreamState | None,
        sampler: SavedSampler | None = None,
    ) -> None:
        is_over = self.order().is_over(position)
        if self.user_sampler and sampler:
            self.user_sampler.load(sampler, epoch, position, is_over, self.rank)
        if self.rank_check and self._shares_seed:
            self.rank_check.publish("seed", seed)
        self._shares_seed = False
        self.state.load(seed, epoch, position, streams, is_over)
        if self.user_sampler and not sampler:
            # The release that wrote such a state kept the sampler at the loader's epoch.
            self.user_sampler.set_epoch(self.state.current_epoch)
            if self.user_sampler.holds_generators and (epoch or position):
                self.warn_once(
                    "this state is from a release that did not store the sampler's generator; "
                    "restore that generator yourself, or the sampler's order starts afresh"
                )

    def order(self, whole: bool = False) -> Order | StreamOrder:
        """Returns the order as the dataset, the sampler and the process group are now.

        A `whole` order ignores drop_last.
        """
        options, (sharding_ranks, own) = self.options, self._ranks()
        if isinstance(self.dataset, IterableDataset):
            return StreamOrder(self.dataset, options.batch_size or 1, options.drop_last, own.rank)
        sharding = Sharding(self.batch_size or 1, options.drop_last and not whole, sharding_ranks)
        if self.user_sampler is None:
            schedule = Schedule(self._own_picks(), sharding, options.repeats)
        elif is_weighted(options.sampler):
            sampler = self.user_sampler.sampler
            weighted = Weighted(sampler.weights, sampler.num_samples, sampler.replacement)
            schedule = Schedule(weighted, sharding, options.repeats, *own)
        else:
            blend = Blended(options.blend) if options.blend else None
            finds = options.finds_replacements
            return SamplerOrder(self.user_sampler, sharding, *own, finds, self.rank_check, blend)
        if self.assignment is None:
            return schedule
        return BucketOrder(schedule, self.assignment, options.finds_replacements)

    def _own_picks(self) -> Picks:
        options, shuffles = self.options, self.options.shuffle and not self.overfits
        if options.blend:
            return Blended(
                options.blend, shuffles, options.repeats, self.seeded_in_epoch * shuffles
            )
        size = len(self.dataset)
        return Shuffled(size, self.seeded_in_epoch) if shuffles else InSequence(size)

    def prepare_epoch(self) -> None:
        """Settles the seed and the epoch, before an iterator takes them."""
        distributed, group = self.options.distributed, group_ranks()
        if distributed is None and not self._may_shard_itself and group and group.size > 1:
            raise ValueError(_UNDECIDED)
        if distributed is True and not group and int(os.environ.get("WORLD_SIZE") or 1) > 1:
            raise RuntimeError(_NO_GROUP)
        order = self.size_controller and self.order()
        is_indexed = isinstance(order, Schedule | SamplerOrder)
        if is_indexed and order.ranks not in (1, group and group.size):  # type: ignore[union-attr]
            raise ValueError(_NO_AGREEMENT)
        self.seed()
        self.follow_sampler()
        self._follow_generator()
        if self.user_sampler and self.user_sampler.real_samples() is not None:
            self.warn_once(
                "the sampler repeats some samples to give its ranks equal shares, which skews "
                "metrics; loader.padding counts them, and distributed=True in its place needs none"
            )

    def use_generator(self, generator: torch.Generator | None) -> None:
        """Draws a new seed for the next epoch, as DataLoader does from a new `generator`."""
        if self.state.next_start().samples:
            raise ValueError("the generator cannot be changed while an epoch is being resumed")
        self.generator = generator
        self.state.seed = draw_loader_seed(generator)
        self.state.forget_peeks()
        self.seeded_in_epoch = self.state.next_start().epoch

    def place_to_compare(self, epoch: int, position: int, checksum: int) -> str | None:
        """Describes what has to be equal on all ranks in an epoch, or None if nothing has to be."""
        group, sampler = group_ranks(), self.user_sampler
        if self.rank_check is None or group is None or group.size == 1:
            return None
        sharding_ranks, own = self._ranks()
        if sampler and sharding_ranks.size == 1:
            is_compared = sampler.is_known_to_shard and sampler.shuffles_by_epoch and own == group
            return f"the sampler's epoch {sampler.epoch}" if is_compared else None
        if not (self.options.distributed and (self.options.shuffle or sampler)):
            return None
        indices = f", with indices that hash to {checksum:x}" if checksum else ""
        return f"epoch {epoch}, position {position} of seed {self.state.seed}{indices}"

    def warn_once(self, message: str, kind: str = "") -> None:
        if (kind or message) not in self._warned:
            self._warned.add(kind or message)
            warnings.warn(message, stacklevel=4)

    @property
    def _may_shard_itself(self) -> bool:
        has_sampler = self.options.own_sampler is not None and self.options.buckets is None
        return has_sampler or isinstance(self.dataset, IterableDataset)

    def _observed(self, options: SamplerOptions) -> UserSampler | None:
        if options.own_sampler is None:
            return None
        gives_batches = options.batch_sampler is not None
        sampler = UserSampler(options.own_sampler, gives_batches, self.dataset, self.state)
        ranks = sampler.ranks
        if options.distributed and ranks and ranks.size > 1 and not sampler.is_known_to_shard:
            raise ValueError(
                f"this {type(options.own_sampler).__name__} knows its rank, and distributed= would "
                "shard it again. If it shards itself, leave distributed= out; if it does not, "
                "make it for a single rank"
            )
        return sampler

    def _follow_generator(self) -> None:
        """A generator that has just been seeded decides the next epoch, as in DataLoader.

        Any other change of its state is ignored, since the rest of the program may draw from it.
        """
        if (generator := self.generator) is None:
            return
        fresh = torch.Generator(generator.device).manual_seed(generator.initial_seed())
        if not torch.equal(fresh.get_state(), generator.get_state()):
            return
        if self.state.next_start().samples:  # The rest of an epoch needs its seed.
            draw_loader_seed(generator)
        else:
            self.use_generator(generator)

    def _take_first_ranks_seed(self, rank_check: RankCheck) -> None:
        is_needed = self.options.distributed is True
        seed = rank_check.published("seed", _SEED_SECONDS if is_needed else _OPTIONAL_SEED_SECONDS)
        if seed is not None:
            self.state.seed = seed
        elif is_needed:
            raise RuntimeError(f"{_NO_SEED}; all ranks need the same dataset and batch size")
        else:
            self.warn_once(f"{_NO_SEED}; this rank has to save and load its own state")

    def _ranks(self) -> tuple[Ranks, Ranks]:
        """Returns the ranks that the loader shards an epoch for, and those that run their own."""
        distributed = self.options.distributed
        own = self.user_sampler.ranks if self.user_sampler else None
        if own and (own.size > 1 or not distributed):
            return Ranks(), own
        if isinstance(distributed, Ranks):
            return distributed, Ranks()
        group = Ranks() if distributed is False else group_ranks() or Ranks()
        return (group, Ranks()) if distributed else (Ranks(), group)

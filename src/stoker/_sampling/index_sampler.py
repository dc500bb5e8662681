"""A loader's way through its data: which order it has on this rank, its seed, and its progress."""

import os
import warnings
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

from torch.utils.data import IterableDataset

from stoker._sampling import samplers
from stoker._sampling.batch_indices import Order
from stoker._sampling.group import RankCheck, group_ranks
from stoker._sampling.pacer import BatchSizeController
from stoker._sampling.picks import InSequence, Shuffled, Weighted
from stoker._sampling.progress import SamplerState
from stoker._sampling.replay import Replay
from stoker._sampling.schedule import Schedule
from stoker._sampling.sharing import Ranks, Sharing
from stoker._sampling.steering import Steering
from stoker._sampling.streams import StreamOrder, StreamState

_WHICH = (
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

    @property
    def own_sampler(self) -> Iterable[Any] | None:
        return self.sampler if self.batch_sampler is None else self.batch_sampler


def size_of(dataset: Any) -> int:
    """0 if it has none that could be held against it."""
    try:
        return 0 if isinstance(dataset, IterableDataset) else len(dataset)
    except (TypeError, NotImplementedError):
        return 0


class IndexSampler:
    def __init__(
        self,
        dataset: Any,
        ordering: SamplerOptions,
        size_controller: BatchSizeController | None,
        seed: int,
        drawn: bool,
    ) -> None:
        self.size_controller = size_controller
        self.ordering = ordering
        self.progress = SamplerState(seed)
        self._dataset = dataset
        self._steering = Steering(ordering.own_sampler)
        self._sharded = samplers.sharding_layer(ordering.own_sampler)
        self._warned: set[str] = set()
        self.pact: RankCheck | None = None
        if ordering.distributed is True:
            self.pact = RankCheck(f"{size_of(dataset)}/{ordering.batch_size}/{ordering.shuffle}")
        elif ordering.distributed is None and self._shards_itself:
            self.pact = RankCheck(f"{type(dataset).__name__}/{type(ordering.own_sampler).__name__}")
        self._shares_seed = drawn
        if self.pact and drawn:
            self.pact.offer_seed(seed)

    @property
    def size(self) -> int:
        return size_of(self._dataset)

    @property
    def rank(self) -> int:
        return max(ranks.rank for ranks in self._ranks())

    @property
    def batch_size(self) -> int | None:
        return self.size_controller.pace.size if self.size_controller else self.ordering.batch_size

    def seed(self) -> int:
        """Asks rank 0 for it, the first time that there is a group."""
        if self._shares_seed and self.pact and (ranks := group_ranks()):
            self.pact.offer_seed(self.progress.seed)
            if ranks.rank:
                self._take_first_ranks_seed(self.pact)
            self._shares_seed = False
        return self.progress.seed

    def current_progress(self) -> SamplerState:
        # Inside a loop, the sampler may be moving itself on to the next epoch.
        if not self.progress.has_loop:
            self.follow_sampler()
        return self.progress

    def follow_sampler(self) -> None:
        if (epoch := self._steering.users_epoch()) is not None:
            self.progress.set_epoch(epoch)

    def set_epoch(self, epoch: int) -> None:
        self.progress.set_epoch(epoch)
        self._steering.set_epoch(epoch)

    def check_position(self, position: int) -> None:
        order = self.order()
        if isinstance(order, Schedule) and position > order.picks.size:
            raise ValueError(f"the state is damaged: 'position' is {position}")

    def load(self, seed: int, epoch: int, position: int, streams: StreamState | None) -> None:
        order = self.order()
        if self.pact and self._shares_seed:
            self.pact.offer_seed(seed)
        self._shares_seed = False
        self.progress.load(seed, epoch, position, streams, order.is_over(position))
        self._steering.set_epoch(self.progress.current_epoch)
        if samplers.holds_generator(self.ordering.own_sampler) and (epoch or position):
            self.warn_once(
                "the sampler has a generator of its own, which the loader's state does not hold; "
                "leave it out, and the loader's seed decides the sampler's draws"
            )

    def order(self, whole: bool = False) -> Order | StreamOrder:
        """Made anew each time, since the dataset, the sampler or the group may have changed.

        A `whole` one ignores drop_last.
        """
        asked, sampler = self.ordering, self.ordering.own_sampler
        sharing_ranks, own = self._ranks()
        if isinstance(self._dataset, IterableDataset):
            return StreamOrder(self._dataset, asked.batch_size or 1, asked.drop_last, own.rank)
        sharing = Sharing(self.batch_size or 1, asked.drop_last and not whole, sharing_ranks)
        if sampler is None:
            picks = (Shuffled if asked.shuffle else InSequence)(len(self._dataset))
            return Schedule(picks, sharing, asked.repeats)
        if samplers.is_weighted(asked.sampler):
            weights = (getattr(sampler, name) for name in ("weights", "num_samples", "replacement"))
            return Schedule(Weighted(*weights), sharing, asked.repeats, *own)
        batches = asked.batch_sampler is not None
        return Replay(sampler, batches, self._steering, sharing, *own, asked.finds_replacements)

    def prepare_loop(self) -> None:
        asked, group = self.ordering, group_ranks()
        if asked.distributed is None and not self._shards_itself and group and group.size > 1:
            raise ValueError(_WHICH)
        if asked.distributed is True and not group and int(os.environ.get("WORLD_SIZE") or 1) > 1:
            raise RuntimeError(_NO_GROUP)
        paced = self.size_controller and self.order()
        if isinstance(paced, Schedule | Replay) and paced.ranks not in (1, group and group.size):
            raise ValueError(_NO_AGREEMENT)
        self.seed()
        self.follow_sampler()
        if samplers.real_samples(asked.own_sampler) is not None:
            self.warn_once(
                "the sampler repeats some samples to give its ranks equal shares, which skews "
                "metrics; loader.padding counts them, and distributed=True in its place needs none"
            )

    def place_to_compare(self, epoch: int, position: int, mark: int) -> str | None:
        """What has to be the same on all ranks in a loop; None if it could do no harm."""
        group, own = group_ranks(), samplers.ranks_of(self._sharded)
        if self.pact is None or group is None or group.size == 1:
            return None
        if own:
            shuffles = getattr(self._sharded, "shuffle", False)
            return f"epoch {epoch}" if shuffles and own == group else None
        is_random = self.ordering.shuffle or self.ordering.own_sampler is not None
        if not (is_random and self.ordering.distributed):
            return None
        indices = f", with indices that hash to {mark:x}" if mark else ""
        return f"epoch {epoch}, position {position} of seed {self.progress.seed}{indices}"

    def warn_once(self, message: str, kind: str = "") -> None:
        if (kind or message) not in self._warned:
            self._warned.add(kind or message)
            warnings.warn(message, stacklevel=4)

    @property
    def _shards_itself(self) -> bool:
        """Whether the user's own objects may be giving each rank its share."""
        return self.ordering.own_sampler is not None or isinstance(self._dataset, IterableDataset)

    def _take_first_ranks_seed(self, pact: RankCheck) -> None:
        needed = self.ordering.distributed is True
        seed = pact.first_ranks_seed(_SEED_SECONDS if needed else _OPTIONAL_SEED_SECONDS)
        if seed is not None:
            self.progress.seed = seed
        elif needed:
            raise RuntimeError(f"{_NO_SEED}; all ranks need the same dataset and batch size")
        else:
            self.warn_once(f"{_NO_SEED}; this rank has to save and load its own state")

    def _ranks(self) -> tuple[Ranks, Ranks]:
        """Those that share an epoch out, and those that each have one to themselves."""
        distributed = self.ordering.distributed
        if own := samplers.ranks_of(self._sharded):
            return Ranks(), own
        if isinstance(distributed, Ranks):
            return distributed, Ranks()
        group = Ranks() if distributed is False else group_ranks() or Ranks()
        return (group, Ranks()) if distributed else (Ranks(), group)

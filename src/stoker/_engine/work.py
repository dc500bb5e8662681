"""All that a loop needs to know, fixed when it starts."""

import enum
import multiprocessing
from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property
from multiprocessing.context import BaseContext
from typing import Any

import torch

from stoker._base.fields import Geometry
from stoker._base.seeding import Use, derived
from stoker._codecs.pillow import DecodeOptions
from stoker._engine.cache.settings import Cache
from stoker._engine.detection import Collate
from stoker._engine.device.transfer import Transfer
from stoker._engine.marking import Marker, Shelving
from stoker._engine.ray.settings import RayExecutor, Team
from stoker._engine.replayed import Replayed
from stoker._sampling.batch_indices import BatchIndices, Indices, Order
from stoker._sampling.fixed_seeds import FixedSeeds
from stoker._sampling.pacer import BatchSizeController
from stoker._sampling.streams import StreamOrder
from stoker._sources.index_map import IndexMap
from stoker._sources.source_set import Locations, SourceSet
from stoker._storage.cache.index import IndexLocation
from stoker._transforms.matching import MatchAnchors
from stoker._transforms.native.mixing import Mix
from stoker._transforms.plan.mixing import MixPlan
from stoker._transforms.plan.plan import Transform, TransformPlan

# A thread that is held up by a slow file leaves the others this many samples each to go on with.
_SAMPLES_AHEAD = 32
_BATCHES_AHEAD = 2
_PILLOW_THREADS = 2
_FOR_PILLOW = (".png", ".webp", ".bmp", ".tif", ".tiff", ".gif", ".ppm", ".pgm", ".avif")
_BATCHES_AN_ACTOR = 3  # One is being made, one is waiting its turn, and one is on the network.
# Enough to keep every connection busy while a slow answer holds up the oldest batch.
_REMOTE_SAMPLES_AHEAD = 256


def is_users_hook(sample_hook: Any) -> bool:
    """Ours need no processes, and look only at an image's size."""
    return sample_hook is not None and type(sample_hook) is not MatchAnchors


@dataclass(frozen=True)
class Output:
    batch_size: int | None  # None: samples come one by one, or a batch sampler decides
    batched: bool
    collate_fn: Callable[[Any], Any] | None
    dtype: torch.dtype | None
    channels_last: bool
    pinned: bool
    loose: bool = False  # Workers give a list of samples, which a cache keeps before collating.

    @property
    def ragged(self) -> Collate | None:
        return self.collate_fn if type(self.collate_fn) is Collate else None

    @property
    def users_collate(self) -> Callable[[Any], Any] | None:
        return None if self.ragged else self.collate_fn


@dataclass(frozen=True)
class Handover:
    """What happens to a finished batch in the consumer's process."""

    transfer: Transfer | None
    batch_hook: Callable[[Any], Any] | None


@dataclass(frozen=True)
class Recipe:
    """How samples become a batch. It holds nothing of the dataset, so workers get it cheaply."""

    # One for each source; one in all if the dataset makes its own samples.
    plans: tuple[TransformPlan, ...]
    target_transforms: tuple[tuple[Transform, ...], ...]
    mix: MixPlan | None
    output: Output
    decoding: DecodeOptions
    on_error: str
    must_deliver: bool  # Other ranks will take this step, so it cannot be left out.
    index: IndexLocation | None
    simd: str
    geometry: Geometry  # in the targets, as far as is known
    sample_hook: Callable[[Any, Any], Any] | None
    mixes_late: bool  # at the handover
    frozen: FixedSeeds | None  # if a cache keeps finished samples
    shelving: Shelving | None = None  # the cache that the core uses

    @property
    def plan(self) -> TransformPlan:
        """Stands for all as to the batch's shape: they are stacked alike, or none is."""
        return self.plans[0]

    @property
    def mix_ahead(self) -> Mix | None:
        """The mixing that the core does, if no sample can fail once it has finished a batch."""
        in_core = self.plan.stacked_sizes and not (self.works_on_targets or self.mixes_late)
        return self.mix.native if self.mix and in_core else None

    @property
    def works_on_targets(self) -> bool:
        return bool(self.geometry or self.sample_hook or any(self.target_transforms))

    @property
    def has_users_hook(self) -> bool:
        return is_users_hook(self.sample_hook)

    @cached_property
    def calls_users_code(self) -> bool:
        output = self.output
        collates = output.users_collate and not (self.plan.stacked_sizes or output.loose)
        transforms = any(self.target_transforms) or any(p.has_python_steps for p in self.plans)
        return bool(collates or self.has_users_hook or transforms)

    @cached_property
    def shows_info(self) -> bool:
        """Whether the user's code, which may be ImageOps.exif_transpose, gets PIL images."""
        output = self.output
        at_the_end = output.users_collate or self.has_users_hook or not output.batched
        return any(
            plan.shows_pil_images
            and not plan.stacked_sizes
            and (at_the_end or plan.has_python_steps)
            for plan in self.plans
        )

    def draw_keys(self, step: BatchIndices) -> tuple[int, int, Indices | None]:
        """The seed and the epoch, and each sample's position unless it is the one in the step."""
        if self.frozen is None:
            return step.seed, step.epoch, None
        return self.frozen.seed, 0, self.frozen.positions(step.indices)

    def sample_seed(self, step: BatchIndices, slot: int, index: Any) -> int:
        if self.frozen is None:
            return step.seed_for(Use.SAMPLE, slot)
        return derived(self.frozen.seed, 0, int(self.frozen.positions([index])[0]), Use.SAMPLE)

    def for_the_core(self) -> tuple[Any, ...]:
        """What decides the bytes that it writes."""
        programs = [plan.program for plan in self.plans]
        return (
            programs,
            self.plan.stacked_sizes,
            self.mix_ahead,
            self.index,
            self.simd,
            self.output.pinned,
            self.frozen,
            self.shelving,
        )


@dataclass(frozen=True)
class Crew:
    """The Loader's arguments about workers."""

    count: int
    prefetch_factor: int | None
    timeout: float
    persistent: bool
    init: Callable[[int], None] | None
    context: BaseContext | None
    executor: RayExecutor | None


@dataclass(frozen=True)
class TensorRows:
    """The tensors of a TensorDataset, and how indices lead to their rows."""

    tensors: tuple[torch.Tensor, ...]
    index_map: IndexMap


class Place(enum.Enum):
    CALLER = enum.auto()
    THREADS = enum.auto()
    PROCESSES = enum.auto()
    ACTORS = enum.auto()


@dataclass(frozen=True)
class Work:
    dataset: Any
    source_set: SourceSet | None  # None if the dataset has to make its own samples
    why_not_native: str
    tensor_rows: TensorRows | None
    is_plain: bool  # The dataset is made of containers with no code of the user's.
    recipe: Recipe
    order: Order | StreamOrder
    rank: int
    crew: Crew
    size_controller: BatchSizeController | None  # of an adaptive batch size
    handover: Handover
    cache: Cache | None
    # Once that cache has been opened, one of these:
    marker: Marker | None = None
    replayed: Replayed | None = None
    team: Team | None = None  # of a loop with an executor; single batches are made on this host

    def locate(self, keys: Indices | list[Any]) -> Locations:
        assert self.source_set is not None
        locations = self.source_set.locate(keys)
        return self.marker.marked(locations, keys) if self.marker else locations

    @cached_property
    def place(self) -> Place:
        """Where batches are made."""
        if self.team:
            return Place.ACTORS
        # A daemonic process, such as one of a multiprocessing.Pool, may not have children.
        can_fork = self.crew.count > 0 and not multiprocessing.current_process().daemon
        if can_fork and (self.calls_users_code or self.would_queue_for_the_gil):
            return Place.PROCESSES
        return Place.THREADS if self.source_set and self.crew.count else Place.CALLER

    @cached_property
    def depth(self) -> int:
        """How many batches are made ahead."""
        if self.place is Place.CALLER:
            return 0
        workers = self.team.actors if self.team else self.crew.count
        if self.crew.prefetch_factor:
            return self.crew.prefetch_factor * workers
        batch_size = self.recipe.output.batch_size or _SAMPLES_AHEAD // _BATCHES_AHEAD
        is_remote = self.source_set and self.source_set.is_remote
        least = _REMOTE_SAMPLES_AHEAD // batch_size if is_remote else 0
        if self.team:
            for_threads = 0 if self.calls_users_code else self.team.threads * _SAMPLES_AHEAD
            return max(least, _BATCHES_AN_ACTOR, for_threads // batch_size) * workers
        if self.place is Place.PROCESSES:
            return max(least, _BATCHES_AHEAD * workers)
        return max(least, _BATCHES_AHEAD, workers * _SAMPLES_AHEAD // batch_size)

    @cached_property
    def would_queue_for_the_gil(self) -> bool:
        """Pillow holds it for much of its decoding. Names are only a hint, and change no result."""
        keeps_pixels = self.cache is not None and self.cache.level in ("decoded", "transformed")
        if self.source_set is None or self.crew.count <= _PILLOW_THREADS or keeps_pixels:
            return False
        names = self.source_set.some_names()
        return 4 * sum(name.lower().endswith(_FOR_PILLOW) for name in names) > len(names)

    @property
    def executor(self) -> RayExecutor | None:
        """None too if a batch is only gathered, which costs less than receiving it would."""
        return self.crew.executor if self.source_set or self.calls_users_code else None

    @property
    def batches_in_flight(self) -> int:
        """To the device. None can be if its size, or a cached hook, depends on the step before."""
        return 0 if self.size_controller or (self.recipe.frozen and self.handover.batch_hook) else 1

    @property
    def calls_users_code(self) -> bool:
        return self.recipe.calls_users_code or not (self.source_set or self.is_plain)

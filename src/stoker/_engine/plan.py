"""The values that describe one epoch's work. They are complete when they are made."""

import enum
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cached_property
from multiprocessing.context import BaseContext
from typing import Any

import torch

from stoker._base.fields import Fields
from stoker._base.indices import Indices
from stoker._base.seeding import Use, derived
from stoker._codecs.pillow import DecodeOptions
from stoker._engine.cache.settings import Cache
from stoker._engine.detection import Collate
from stoker._engine.device.transfer import Transfer
from stoker._engine.executors.ray.settings import RayExecutor
from stoker._sampling.adaptive import BatchSizeController
from stoker._sampling.order import BatchIndices, FixedSeeds, Order
from stoker._sampling.streams import StreamOrder
from stoker._sources.source_set import SourceSet
from stoker._sources.tables.hugging_face import RowKeys
from stoker._sources.unwrapping import Unwrapped
from stoker._storage.cache.folder import IndexLocation
from stoker._transforms.buckets import conditions_natively, in_bucket
from stoker._transforms.matching import MatchAnchors
from stoker._transforms.native import Size
from stoker._transforms.plan.known_functions import only_regroups
from stoker._transforms.plan.mixing import MixPlan
from stoker._transforms.plan.plan import Transform, TransformPlan


def is_users_hook(sample_hook: Any) -> bool:
    """Whether a hook is the user's code. stoker's own looks only at the image's size."""
    return sample_hook is not None and type(sample_hook) is not MatchAnchors


@dataclass(frozen=True)
class OutputOptions:
    """The form of a batch."""

    batch_size: int | None  # None if samples come one by one, or a batch sampler decides.
    batched: bool
    collate_fn: Callable[[Any], Any] | None  # None stands for the default.
    dtype: torch.dtype | None
    channels_last: bool
    pinned: bool
    collated: bool = True  # False if workers return lists of samples, for the cache stage.
    row_keys: RowKeys | None = None  # Set if an image and its target are delivered as one dict.
    is_blended: bool = False  # Each part of a blend makes its samples in its own way.

    @property
    def detection_collate(self) -> Collate | None:
        return self.collate_fn if type(self.collate_fn) is Collate else None

    @property
    def users_collate(self) -> Callable[[Any], Any] | None:
        return None if self.detection_collate else self.collate_fn


@dataclass(frozen=True)
class WorkerOptions:
    """The Loader's arguments about workers."""

    count: int | None  # None if `num_workers` was not given.
    prefetch_factor: int | None
    timeout: float
    persistent: bool
    init: Callable[[int], None] | None
    context: BaseContext | None
    ray: RayExecutor | None


@dataclass(frozen=True)
class BatchSpec:
    """How a worker turns samples into a batch. It holds no data, so it is cheap to send."""

    # These three have an item for each source, or one in all if the dataset makes its own samples.
    plans: tuple[TransformPlan, ...]
    target_transforms: tuple[tuple[Transform, ...], ...]
    decoding: tuple[DecodeOptions, ...]
    fields: Fields  # The parts of the targets that move with the image.
    sample_hook: Callable[[Any, Any], Any] | None
    output: OutputOptions
    mix: MixPlan | None  # Only native mixing, and only if no later stage has to come before it.
    on_error: str
    must_deliver: bool  # Other ranks take this step, so the batch cannot be left out.
    index: IndexLocation | None
    simd: str
    lazy_images: bool  # Only if the workers call the user's code.
    fixed_seeds: FixedSeeds | None  # Set if a cache keeps finished samples.

    @property
    def plan(self) -> TransformPlan:
        """The first plan. All of them give batches of the same form."""
        return self.plans[0]

    @property
    def mixes_in_core(self) -> bool:
        """The core can mix a batch only if no sample can fail after it has been rendered."""
        return bool(self.mix and self.plan.stacked_sizes and not self.works_on_targets)

    @cached_property
    def works_on_targets(self) -> bool:
        runs_code = self.sample_hook or any(self.target_transforms)
        return bool(self.fields or runs_code or any(self.conditions))

    @cached_property
    def conditions(self) -> tuple[bool, ...]:
        """For each source: whether its targets have to be told of the core's crop to a bucket."""
        return tuple(map(conditions_natively, self.plans))

    @cached_property
    def reads_boxes(self) -> bool:
        """Whether the core has to be given each sample's boxes before it can draw."""
        return any(plan.program.reads_boxes for plan in self.plans)

    @cached_property
    def calls_users_code(self) -> bool:
        output = self.output
        collates = output.users_collate and output.collated and not self.plan.stacked_sizes
        collates = collates and not only_regroups(output.users_collate)
        transforms = any(self.target_transforms) or any(p.has_python_steps for p in self.plans)
        return bool(collates or is_users_hook(self.sample_hook) or transforms)

    @cached_property
    def needs_image_info(self) -> bool:
        """Whether the user's code gets PIL images, whose `info` ImageOps.exif_transpose reads."""
        output = self.output
        at_the_end = output.users_collate or is_users_hook(self.sample_hook) or not output.batched
        return any(
            plan.shows_pil_images
            and not plan.stacked_sizes
            and (at_the_end or plan.has_python_steps)
            for plan in self.plans
        )

    @cached_property
    def collate_fn_sizes(self) -> tuple[Size, ...] | None:
        """The size of each view, if the core makes tensors of fixed sizes for a collate_fn."""
        plan = self.plan
        is_plain = not (plan.stacked_sizes or plan.has_python_steps or plan.shows_pil_images)
        is_one_plan = all(own is plan for own in self.plans)
        if not (is_plain and is_one_plan and self.output.users_collate and self.output.collated):
            return None
        return plan.program.sizes

    @property
    def users_objects(self) -> list[Any]:
        """The transforms and functions of the user's that a worker may call."""
        steps = [*(plan.steps for plan in self.plans), *self.target_transforms]
        return [self.output.users_collate, self.sample_hook, *(s for own in steps for s in own)]

    def for_step(self, step: BatchIndices) -> "BatchSpec":
        """Returns the spec with the sizes of the step's aspect bucket, if it has one."""
        if step.bucket is None:
            return self
        distinct = {id(plan): plan for plan in self.plans}
        sized = {key: in_bucket(plan, step.bucket.size) for key, plan in distinct.items()}
        return replace(self, plans=tuple(sized[id(plan)] for plan in self.plans))

    def random_keys(self, step: BatchIndices) -> tuple[int, int, Indices | None]:
        """Returns the seed, the epoch and the samples' positions. None means those of the step."""
        if self.fixed_seeds is None:
            return step.seed, step.epoch, None
        return self.fixed_seeds.seed, 0, self.fixed_seeds.positions(step.indices)

    def sample_seed(self, step: BatchIndices, slot: int, index: Any) -> int:
        """Returns the seed for the Python code that runs on one sample."""
        if (fixed := self.fixed_seeds) is None:
            return step.seed_for(Use.SAMPLE, slot)
        return derived(fixed.seed, 0, int(fixed.positions([index])[0]), Use.SAMPLE)


class Fetch(enum.Enum):
    """How a worker gets its samples. `worker.py` has a fetcher for each."""

    NATIVE = enum.auto()  # The core reads the sources.
    RECORDS = enum.auto()  # Python reads the sources, and hands the user's code lazy images.
    DATASET = enum.auto()  # The dataset's own `__getitem__` runs.
    STREAM = enum.auto()  # An IterableDataset's own iterator runs.
    CONTAINER = enum.auto()  # Lists, arrays or tensors are indexed, with no code of the user's.
    TENSORS = enum.auto()  # The rows of one TensorDataset are gathered a batch at a time.

    @property
    def reads_sources(self) -> bool:
        """Whether a worker is told where its samples are, and has no use for the dataset."""
        return self in (Fetch.NATIVE, Fetch.RECORDS)


@dataclass(frozen=True)
class ExecutionPlan:
    """What one epoch does, from the dataset to the device."""

    dataset: Any
    data: Unwrapped
    source_set: SourceSet | None  # Set if `fetch` is NATIVE or RECORDS.
    fetch: Fetch
    spec: BatchSpec
    order: Order | StreamOrder
    size_controller: BatchSizeController | None
    rank: int
    workers: WorkerOptions
    cache: Cache | None
    transfer: Transfer | None
    batch_hook: Callable[[Any], Any] | None
    mix: MixPlan | None

    @property
    def calls_users_code(self) -> bool:
        """Whether the workers do. Hooks on whole batches always run in the consumer's process."""
        return self.spec.calls_users_code or self.fetch in (Fetch.DATASET, Fetch.STREAM)

    @property
    def caches_opened_files(self) -> bool:
        """Whether the cache is one of the files that Python code opens, and not one of samples."""
        keeps_files = self.cache is not None and self.cache.level != "transformed"
        return keeps_files and self.fetch is not Fetch.NATIVE

    @property
    def device_depth(self) -> int:
        """How many batches are copied ahead.

        None can be if a batch's size, or a cached hook's result, depends on the step before.
        """
        return 0 if self.size_controller or (self.spec.fixed_seeds and self.batch_hook) else 1

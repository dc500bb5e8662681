"""What executors and their workers are set up with, and whether workers can be reused."""

import ctypes
import sys
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from functools import cached_property, partial
from typing import Any

import torch
from torch.utils.data._utils import worker as torch_worker
from torch.utils.data._utils.collate import collate_tensor_fn, default_collate_fn_map

from stoker._base import seeding
from stoker._base.memory import Memory
from stoker._codecs.settings import PillowSettings
from stoker._engine.cache.opened_files import FileCache
from stoker._engine.cache.sample_cache import CacheClient, OpenCache
from stoker._engine.executors.parallelism import ExecutorKind, Parallelism
from stoker._engine.executors.pickling import SHARED_BYTES, is_ordinary
from stoker._engine.native.fetcher import Locator
from stoker._engine.plan import BatchSpec, ExecutionPlan, Fetch
from stoker._transforms.plan.steps import step_identity


@dataclass(frozen=True)
class EpochSetup:
    """A plan, with the workers and the cache that carry it out."""

    plan: ExecutionPlan
    parallelism: Parallelism
    cache: OpenCache | None

    @property
    def cache_client(self) -> CacheClient | None:
        return self.cache.client if self.cache else None

    @property
    def file_cache(self) -> FileCache | None:
        return self.cache.files if self.cache else None

    @cached_property
    def worker_key(self) -> "WorkerKey":
        return WorkerKey.of(self)

    @property
    def locate(self) -> Locator:
        assert self.plan.source_set is not None
        client, source_set = self.cache_client, self.plan.source_set
        return partial(client.locate, source_set) if client else source_set.locate


@dataclass(frozen=True)
class WorkerKey:
    """Is equal for two epochs if the workers of one may serve the other."""

    settings: tuple[Any, ...]
    identities: tuple[Any, ...]
    objects: list[Any] = field(compare=False)  # Kept alive, so that no identity is used again.

    @classmethod
    def of(cls, setup: EpochSetup) -> "WorkerKey":
        plan, spec, workers = setup.plan, setup.plan.spec, setup.plan.workers
        settings = (
            *(setup.parallelism, plan.fetch, PillowSettings.current()),
            *(workers.timeout, workers.persistent, workers.context),
            [(own.program, own.stacked_sizes) for own in spec.plans],
            *(spec.decoding, spec.fields, spec.needs_image_info, spec.mixes_in_core),
            spec.collate_fn_sizes,
            # The program does not show the fills and the dtypes of masks.
            [step_identity(step) for own in spec.plans if spec.fields for step in own.steps],
            *(spec.must_deliver, spec.index, spec.simd, spec.fixed_seeds),
            replace(spec.output, collate_fn=spec.output.detection_collate),
            spec.mix and (spec.mix.native, spec.mix.labels),
            getattr(spec.output.collate_fn, "mixup_enabled", None),
            # Actors have their own copies of the sources.
            plan.source_set.index_map.size
            if plan.source_set and setup.parallelism.kind is ExecutorKind.RAY
            else None,
        )
        objects: list[Any] = [setup.cache_client, setup.file_cache]
        # Other processes have copies of the user's objects, which are stale once one is replaced.
        if not setup.parallelism.is_in_this_process:
            own = (getattr(plan.dataset, name, None) for name in ("transform", "target_transform"))
            objects += [workers.init, *own, *spec.users_objects]
        # Planning makes some steps anew each time, such as those of a preset, so `id` will not do.
        distinct = {id(own): own for own in objects}.values()
        return cls(settings, tuple(map(step_identity, distinct)), objects)


@dataclass(frozen=True)
class WorkerConfig:
    """What a worker process or a Ray actor is sent when it starts."""

    spec: BatchSpec
    fetch: Fetch
    dataset: Any
    cache: CacheClient | None
    files: FileCache | None
    workers: int
    init: Callable[[int], None] | None
    pillow: PillowSettings

    @classmethod
    def of(cls, setup: EpochSetup, is_inherited: bool = False) -> "WorkerConfig":
        """`is_inherited` says that the worker is forked, so that nothing has to be pickled."""
        plan, options = setup.plan, setup.plan.workers
        # DataLoader calls it only if it has been asked for workers.
        init = options.init if options.count or options.ray else None
        spec = replace(plan.spec, output=replace(plan.spec.output, pinned=False))
        # A dataset that the worker does not read is only worth sending if something may look.
        dataset = plan.dataset if not plan.fetch.reads_sources or init or is_inherited else None
        workers, caches = setup.parallelism.workers, (setup.cache_client, setup.file_cache)
        return cls(spec, plan.fetch, dataset, *caches, workers, init, PillowSettings.current())

    def apply(self, number: int, first_seed: int, memory: Memory) -> None:
        """Makes this process what the user's code expects of a DataLoader's worker."""
        _keep_freed_memory()
        _use_one_thread()
        self.pillow.apply()
        seed = first_seed + number
        _patch_torch(memory, id=number, num_workers=self.workers, seed=seed, dataset=self.dataset)
        seeding.keep_nothing()
        seeding.seed_generators(seeding.derived(seed, 0, 0, seeding.Use.WORKER))
        torch.default_generator.manual_seed(seed)
        if self.init is not None:
            self.init(number)


def first_worker_seed(plan: ExecutionPlan, seed: int, epoch: int) -> int:
    """Returns what `get_worker_info().seed` is in worker 0."""
    return seeding.derived(seed, epoch, plan.rank, seeding.Use.WORKER) >> 2


def _patch_torch(memory: Memory, **worker_info: Any) -> None:
    """Sets the two private things of torch's that a worker needs. No other code touches them."""
    torch_worker._worker_info = torch_worker.WorkerInfo(**worker_info)
    # torch's own would stack into /dev/shm, also for a collate_fn that calls default_collate.
    if default_collate_fn_map[torch.Tensor] is collate_tensor_fn:
        default_collate_fn_map[torch.Tensor] = partial(_stack, memory)


def _stack(memory: Memory, tensors: list[torch.Tensor], *, collate_fn_map: Any = None) -> Any:
    first, size = tensors[0], len(tensors) * tensors[0].numel() * tensors[0].element_size()
    if size < SHARED_BYTES or not all(t.dtype == first.dtype and is_ordinary(t) for t in tensors):
        return torch.stack(tensors)
    batch = memory.allocate(size).view(first.dtype).view(len(tensors), *first.shape)
    torch.stack(tensors, out=batch)
    return batch


def _use_one_thread() -> None:
    """The workers share the cores among themselves, so a library's own threads only compete."""
    torch.set_num_threads(1)
    if set_opencv_threads := getattr(sys.modules.get("cv2"), "setNumThreads", None):
        set_opencv_threads(0)  # With 1 it would wait for threads that the fork has not copied.


def _keep_freed_memory() -> None:
    """glibc would give a batch's samples back to the system, and fault the next batch's in anew."""
    trim_threshold, mmap_max = -1, -4
    if mallopt := getattr(ctypes.CDLL(None), "mallopt", None):
        mallopt(mmap_max, 0)  # Its threshold stops at 32 MB, which is less than many a batch.
        mallopt(trim_threshold, 1 << 30)

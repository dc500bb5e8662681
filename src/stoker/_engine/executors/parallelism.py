"""Chooses where a plan's batches are made, by how many workers, and how far ahead.

The choice is made at the start of each epoch, and never changes a batch. Your code is a Dataset's
`__getitem__` or iterator, a transform step that is not native, a `target_transform`, a
`sample_hook` or a `collate_fn`. It runs in worker processes if `num_workers` asks for workers, and
otherwise on the caller's thread. Native work runs on threads, or in those processes. A
`batch_hook`, or a `mix` function of your own, always runs on the caller's thread.

The default number of threads is the number of cores that CPU affinity and the cgroup quota allow,
shared among the ranks on the host, and at most 32. The number of those ranks comes from
`LOCAL_WORLD_SIZE` or MPI's equivalent. Without these it is the world size if `MASTER_ADDR` is this
machine, and otherwise SLURM's tasks per node or at most the number of GPUs. A SLURM task uses
`SLURM_CPUS_PER_TASK` cores. There are three special cases:

- If over a quarter of the files are named as formats that only Pillow decodes, three or more
  workers are processes, because threads would wait for the GIL. A cache of pixels keeps them as
  threads.
- A list, a tensor or a `TensorDataset` with nothing to apply is batched on the caller's thread.
- A daemonic process may have no children, so your code runs on the caller's thread there.

After a complete epoch, threads stay and make the next epoch's first batches, which are checked
against the files before they are used.
"""

import enum
import multiprocessing
import os
from typing import NamedTuple

from stoker._base import host
from stoker._engine.plan import ExecutionPlan, Fetch, WorkerOptions
from stoker._sampling.buckets import BucketOrder

# A thread that is held up by a slow file leaves the others this many samples each to go on with.
_SAMPLES_AHEAD = 32
# Large samples take long each, so fewer of them last as long. Masks come on top of these bytes.
_BYTES_AHEAD, _LEAST_SAMPLES_AHEAD = 1 << 26, 4
_BATCHES_AHEAD = 2
_BATCHES_AN_ACTOR = 3  # One is being made, one is waiting its turn, and one is on the network.
# This is enough to keep every connection busy while a slow answer holds up the oldest batch.
_REMOTE_SAMPLES_AHEAD = 256
# Pillow holds the GIL for so much of its decoding that more threads than this gain little.
_PILLOW_THREADS = 2
_FOR_PILLOW = (".webp", ".bmp", ".tif", ".tiff", ".gif", ".ppm", ".pgm", ".avif")
_PNG_DEPTH = 24  # The byte that gives the bits in a sample. Pillow gets the files that have 16.


class ExecutorKind(enum.Enum):
    INLINE = enum.auto()
    THREADS = enum.auto()
    PROCESSES = enum.auto()
    RAY = enum.auto()


class Parallelism(NamedTuple):
    """An executor's kind and size."""

    kind: ExecutorKind
    workers: int = 0  # Threads, processes or actors.
    threads: int = 1  # In each actor.
    depth: int = 0  # How many batches are made ahead.

    @property
    def cores(self) -> int:
        return self.workers * self.threads

    @property
    def is_in_this_process(self) -> bool:
        return self.kind in (ExecutorKind.INLINE, ExecutorKind.THREADS)

    @property
    def dataset_copies(self) -> int:
        """How many copies of the user's objects run at once."""
        return 1 if self.is_in_this_process else self.workers


class RayCapacity(NamedTuple):
    """What a loader may take of a cluster by default."""

    cores: int
    threads: int  # The most for one actor.


def uses_ray(plan: ExecutionPlan) -> bool:
    """A batch that is only gathered from memory costs less to make than to receive."""
    return plan.workers.ray is not None and (plan.fetch is Fetch.NATIVE or plan.calls_users_code)


def decodes_beside_python(workers: WorkerOptions, is_remote: bool) -> bool:
    """Whether native threads would read and decode while another thread runs the user's code."""
    if workers.ray:
        return (workers.ray.threads or 1) > 1
    if workers.count is None:
        return is_remote or host.default_workers() > 1
    return workers.count > 0 and multiprocessing.current_process().daemon


def for_epoch(plan: ExecutionPlan, capacity: RayCapacity | None) -> Parallelism:
    chosen = _on_ray(plan, capacity) if uses_ray(plan) else _on_this_host(plan)
    return chosen._replace(depth=_depth(plan, chosen))


def for_one_batch(plan: ExecutionPlan) -> Parallelism:
    """A single batch is made in this process, unless the dataset may need `worker_init_fn`."""
    chosen = _on_this_host(plan)
    if chosen.kind is not ExecutorKind.PROCESSES:
        return chosen
    return chosen._replace(workers=1) if plan.workers.init else Parallelism(ExecutorKind.INLINE)


def _on_this_host(plan: ExecutionPlan) -> Parallelism:
    """As with DataLoader, the user's code leaves this process only if `num_workers` says so."""
    asked = plan.workers.count
    count = host.default_workers() if asked is None else asked
    if plan.calls_users_code:
        wants_processes = bool(asked)
    else:
        wants_processes = count > _PILLOW_THREADS and _is_mostly_for_pillow(plan)
    # A daemonic process, such as one of a multiprocessing.Pool, may not have children.
    if wants_processes and not multiprocessing.current_process().daemon:
        return Parallelism(ExecutorKind.PROCESSES, count)
    if count and plan.fetch is Fetch.NATIVE:
        return Parallelism(ExecutorKind.THREADS, count)
    return Parallelism(ExecutorKind.INLINE)


def _is_mostly_for_pillow(plan: ExecutionPlan) -> bool:
    """File names are only a hint, but this choice changes no result."""
    keeps_pixels = plan.cache is not None and plan.cache.level in ("decoded", "transformed")
    if plan.source_set is None or keeps_pixels:
        return False
    names = plan.source_set.some_names()
    has_range = any(own.value_range for own in plan.spec.decoding)
    return has_range or 4 * sum(map(_is_for_pillow, names)) > len(names)


def _is_for_pillow(name: str) -> bool:
    if not (name.lower().endswith(".png") and os.path.isfile(name)):
        return name.lower().endswith(_FOR_PILLOW)
    try:
        with open(name, "rb") as file:
            return file.read(_PNG_DEPTH + 1)[_PNG_DEPTH:] == bytes([16])
    except OSError:
        return False


def _on_ray(plan: ExecutionPlan, capacity: RayCapacity | None) -> Parallelism:
    asked = plan.workers.ray
    if asked is None or capacity is None:
        return Parallelism(ExecutorKind.RAY)
    fitting = max(1, min(capacity.threads, capacity.cores // (asked.actors or 1)))
    threads = asked.threads or (1 if plan.calls_users_code else fitting)
    return Parallelism(ExecutorKind.RAY, asked.actors or max(1, capacity.cores // threads), threads)


def _depth(plan: ExecutionPlan, chosen: Parallelism) -> int:
    kind, workers = chosen.kind, chosen.workers
    if not workers:
        return 0
    if plan.workers.prefetch_factor:
        return plan.workers.prefetch_factor * workers
    batch_size = plan.spec.output.batch_size or _SAMPLES_AHEAD // _BATCHES_AHEAD
    is_remote = plan.source_set is not None and plan.source_set.is_remote
    least = _REMOTE_SAMPLES_AHEAD // batch_size if is_remote else 0
    if kind is ExecutorKind.RAY:
        for_threads = 0 if plan.calls_users_code else chosen.threads * _samples_ahead(plan)
        return max(least, _BATCHES_AN_ACTOR, for_threads // batch_size) * workers
    if kind is ExecutorKind.PROCESSES:
        return max(least, _BATCHES_AHEAD * workers)
    return max(least, _BATCHES_AHEAD, workers * _samples_ahead(plan) // batch_size)


def _samples_ahead(plan: ExecutionPlan) -> int:
    """For each thread. The plan's sizes are not those of the batches if there are buckets."""
    program = plan.spec.plan.program
    if not program.sizes or isinstance(plan.order, BucketOrder):
        return _SAMPLES_AHEAD
    size = sum(
        view.channels * height * width * view.written_dtype.itemsize
        for view, (height, width) in zip(program.views, program.sizes, strict=True)
    )
    return min(_SAMPLES_AHEAD, max(_LEAST_SAMPLES_AHEAD, _BYTES_AHEAD // size))

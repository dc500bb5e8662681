"""What a worker is told at its start, be it a process of this host or an actor of another."""

import ctypes
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import torch
from torch.utils.data._utils import worker as torch_worker
from torch.utils.data._utils.collate import collate_tensor_fn, default_collate_fn_map

from stoker._base import seeding, stopwatch
from stoker._base.memory import Memory
from stoker._codecs import pillow
from stoker._engine.processes.blocks import SHARED_BYTES
from stoker._engine.processes.pickling import is_ordinary
from stoker._engine.work import Recipe, Work


@dataclass(frozen=True)
class Setup:
    recipe: Recipe
    dataset: Any
    workers: int
    seed: int  # of worker 0
    init: Callable[[int], None] | None
    pillow_switches: tuple[int | None, bool]

    @classmethod
    def of(cls, work: Work, workers: int, seed: int, is_inherited: bool = False) -> "Setup":
        recipe, init = work.recipe, work.crew.init
        mix = recipe.mix if recipe.mix and recipe.mix.native else None
        recipe = replace(recipe, mix=mix, output=replace(recipe.output, pinned=False))
        # A dataset that the worker does not read is only worth sending if something may look.
        dataset = work.dataset if work.source_set is None or init or is_inherited else None
        return cls(recipe, dataset, workers, seed, init, pillow.switches())

    def apply(self, number: int, memory: Memory) -> None:
        """Makes this process what the user's code expects of a DataLoader's worker."""
        _keep_freed_memory()
        torch.set_num_threads(1)
        pillow.set_switches(self.pillow_switches)
        # torch's own would stack into /dev/shm, also for a collate_fn that calls default_collate.
        if default_collate_fn_map[torch.Tensor] is collate_tensor_fn:
            default_collate_fn_map[torch.Tensor] = partial(_stack, memory)
        seed = self.seed + number
        torch_worker._worker_info = torch_worker.WorkerInfo(
            id=number, num_workers=self.workers, seed=seed, dataset=self.dataset
        )
        stopwatch.start_afresh()
        seeding.keep_nothing()
        seeding.seed_generators(seeding.derived(seed, 0, 0, seeding.Use.WORKER))
        torch.default_generator.manual_seed(seed)
        if self.init is not None:
            self.init(number)


def first_worker_seed(work: Work, seed: int, epoch: int) -> int:
    return seeding.derived(seed, epoch, work.rank, seeding.Use.WORKER) >> 2


class Copied:
    """What persistent workers have copies of. If any of it is replaced, they need new ones."""

    def __init__(self, work: Work) -> None:
        self._objects = _users_objects(work)
        self._settings = _settings(work)

    def fits(self, work: Work) -> bool:
        same_objects = list(map(id, self._objects)) == list(map(id, _users_objects(work)))
        return same_objects and _settings(work) == self._settings


def _settings(work: Work) -> tuple[Any, ...]:
    recipe = work.recipe
    mix = recipe.mix and (recipe.mix.native, recipe.mix.labels)
    collate_mixes = getattr(recipe.output.collate_fn, "mixup_enabled", None)
    own = (recipe.must_deliver, recipe.geometry, recipe.output.ragged, work.source_set is None)
    return recipe.for_the_core(), mix, collate_mixes, own


def _users_objects(work: Work) -> list[Any]:
    recipe = work.recipe
    own = [getattr(work.dataset, name, None) for name in ("transform", "target_transform")]
    steps = [step for plan in recipe.plans for step in plan.steps]
    return (
        [recipe.output.users_collate, recipe.sample_hook, *own]
        + steps
        + [step for steps in recipe.target_transforms for step in steps]
    )


def _keep_freed_memory() -> None:
    """glibc would give a batch's samples back to the system, and fault the next batch's in anew."""
    trim_threshold, mmap_threshold = -1, -3
    if mallopt := getattr(ctypes.CDLL(None), "mallopt", None):
        mallopt(mmap_threshold, 32 << 20)
        mallopt(trim_threshold, 1 << 30)


def _stack(memory: Memory, tensors: list[torch.Tensor], *, collate_fn_map: Any = None) -> Any:
    first, size = tensors[0], len(tensors) * tensors[0].numel() * tensors[0].element_size()
    if size < SHARED_BYTES or not all(t.dtype == first.dtype and is_ordinary(t) for t in tensors):
        return torch.stack(tensors)
    batch = memory.allocate(size).view(first.dtype).view(len(tensors), *first.shape)
    torch.stack(tensors, out=batch)
    return batch

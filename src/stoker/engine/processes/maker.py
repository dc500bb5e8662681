"""The maker whose workers are processes."""

import concurrent.futures
import itertools
import weakref
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from multiprocessing.util import Finalize
from typing import Any

import torch

from stoker import pillow
from stoker.engine.from_stream import Opening
from stoker.engine.handover import pinned
from stoker.engine.made import Made
from stoker.engine.processes.duties import Failure, MakeBatch, Pull, Setup
from stoker.engine.processes.launch import forks
from stoker.engine.processes.pool import Pool
from stoker.engine.work import Place, Recipe, Work
from stoker.errors import timed_out
from stoker.order.step import Step
from stoker.seeding import Use, derived
from stoker.sources.catalogue import Located
from stoker.sources.geometry import GeometryFound


class InProcesses:
    """Workers take whole batches in turn.

    Sources stay in this process, and a worker is sent just what each batch needs of them. So a
    list of files is held once, and a source's handles are never shared.
    """

    def __init__(self, work: Work, seed: int, epoch: int) -> None:
        self._work = work
        self._turns = itertools.cycle(range(work.crew.count))
        self._streams = itertools.count()
        self._users_objects = _users_objects(work)
        self._settings = _settings(work)
        self._locator = _Locator(work)
        self._ordered: weakref.WeakSet[concurrent.futures.Future[Any]] = weakref.WeakSet()
        device = torch.cuda.current_device() if work.recipe.output.pinned else None
        self._pool = Pool(self._locator.locate, partial(_received, work.recipe, device))
        # Unlike weakref's, this one runs before multiprocessing waits for its children at exit.
        self._stop = Finalize(self, self._pool.stop, exitpriority=10)
        try:
            self._pool.start(work.crew.count, work.crew.context, _setup(work, seed, epoch))
        except BaseException:
            self.close()
            raise

    @property
    def running(self) -> bool:
        return self._pool.running

    @property
    def ready(self) -> int:
        return sum(future.done() for future in self._ordered)

    @property
    def persistent(self) -> bool:
        return self._work.crew.persistent

    def submit(self, step: Step) -> Callable[[], Made]:
        work = self._work
        # Remote samples set out now. The courier would fetch one batch after another.
        located = work.locate(step.indices).excerpted() if work.catalogue else None
        return self._order(next(self._turns), partial(_task, step, located))

    def new_stream(self) -> int:
        return next(self._streams)

    def pull(self, worker: int, stream: int, opening: Opening | None = None) -> Callable[[], Made]:
        return self._order(worker, partial(Pull, stream, opening))

    def adopt(self, work: Work, first: Step | None) -> bool:
        ours, theirs = self._users_objects, _users_objects(work)
        same = len(ours) == len(theirs) and all(a is b for a, b in zip(ours, theirs, strict=True))
        if not (same and self.running and work.place is Place.PROCESSES):
            return False
        if _settings(work) != self._settings:
            return False
        self._work = self._locator.work = work
        self._turns = itertools.cycle(range(work.crew.count))
        return True

    def close(self) -> None:
        self._stop()

    def _order(self, worker: int, prepare: Callable[[], Any]) -> Callable[[], Made]:
        self._ordered.add(future := self._pool.submit(worker, prepare))
        return partial(self._wait_for, future)

    def _wait_for(
        self, future: "concurrent.futures.Future[Made | Failure | GeometryFound]"
    ) -> Made:
        timeout = self._work.crew.timeout
        if not concurrent.futures.wait([future], timeout or None).done:
            self.close()
            raise timed_out(timeout)
        self._ordered.discard(future)
        result = future.result()
        if isinstance(result, Failure):
            raise result.exception()
        if isinstance(result, GeometryFound):
            raise result
        return result


class _Locator:
    """Runs on the courier, which must not keep the maker alive."""

    def __init__(self, work: Work) -> None:
        self.work = work

    def locate(self, indices: Any) -> Located | None:
        return self.work.locate(indices).detached() if self.work.catalogue else None


def _task(step: Step, located: Located | None) -> MakeBatch:
    return MakeBatch(step, located.detached() if located else None)


def _received(recipe: Recipe, device: int | None, result: Made | Failure) -> Made | Failure:
    if device is not None and isinstance(result, Made):
        torch.cuda.set_device(device)  # A new thread would otherwise pin through device 0.
        result.batch = pinned(recipe, result.batch)
    return result


def _setup(work: Work, seed: int, epoch: int) -> Setup:
    recipe, crew = work.recipe, work.crew
    mix = recipe.mix if recipe.mix and recipe.mix.native else None
    recipe = replace(recipe, mix=mix, output=replace(recipe.output, pinned=False))
    # Sending a data set that the worker does not read is only worth it if something may look at it.
    dataset = work.dataset if work.catalogue is None or crew.init or forks(crew.context) else None
    first_seed = derived(seed, epoch, work.rank, Use.WORKER) >> 2
    return Setup(recipe, dataset, crew.count, first_seed, crew.init, pillow.switches())


def _settings(work: Work) -> tuple[Any, ...]:
    recipe = work.recipe
    mix = recipe.mix and (recipe.mix.native, recipe.mix.labels)
    collate_mixes = getattr(recipe.output.collate_fn, "mixup_enabled", None)
    own = (recipe.must_deliver, recipe.geometry, recipe.output.ragged, work.catalogue is None)
    return recipe.for_the_core(), mix, collate_mixes, own


def _users_objects(work: Work) -> list[Any]:
    """Those of which persistent workers have copies. If one is replaced, the workers are too."""
    recipe = work.recipe
    own = [getattr(work.dataset, name, None) for name in ("transform", "target_transform")]
    steps = [step for plan in recipe.plans for step in plan.steps]
    return (
        [recipe.output.users_collate, recipe.sample_hook, *own]
        + steps
        + [step for steps in recipe.target_transforms for step in steps]
    )

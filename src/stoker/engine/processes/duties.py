"""What a worker process does with each task."""

import traceback
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple

import torch
from torch.utils.data._utils import worker as torch_worker
from torch.utils.data._utils.collate import collate_tensor_fn, default_collate_fn_map

from stoker import pillow, seeding, stopwatch
from stoker.engine import from_sources
from stoker.engine.from_dataset import batch_from_dataset
from stoker.engine.from_stream import Opening, StreamReader
from stoker.engine.made import Made
from stoker.engine.processes.blocks import SHARED_BYTES, Blocks
from stoker.engine.processes.pickling import is_ordinary
from stoker.engine.threads import Threads
from stoker.engine.work import Recipe
from stoker.errors import DataError, portable
from stoker.order.step import Step
from stoker.sources.catalogue import Located
from stoker.sources.geometry import GeometryFound


@dataclass(frozen=True)
class Setup:
    recipe: Recipe
    dataset: Any
    workers: int
    seed: int  # of worker 0
    init: Callable[[int], None] | None
    pillow_switches: tuple[int | None, bool]


class MakeBatch(NamedTuple):
    step: Step
    located: Located | None  # None if the data set makes its own samples


class Pull(NamedTuple):
    """Asks for the next batch of a stream. The first for each number has its `opening`."""

    stream: int
    opening: Opening | None


class WorkerTraceback(Exception):
    """Shows, as an error's cause, where in the worker it was raised."""


class Failure(NamedTuple):
    error: Exception
    worker: int
    whole: str  # the traceback, with those of its causes
    frames: str

    @classmethod
    def of(cls, error: Exception, worker: int) -> "Failure":
        frames = "".join(traceback.format_tb(error.__traceback__))
        return cls(portable(error), worker, "".join(traceback.format_exception(error)), frames)

    def exception(self) -> Exception:
        """As with DataLoader, a message of the user's own gains the sample and the traceback."""
        error = self.error
        if not isinstance(error, DataError) and error.args in ((), (str(error),)):
            where = ", ".join([*getattr(error, "__notes__", ()), f"in worker {self.worker}"])
            error.args = (f"{error}\n\nRaised {where}:\n{self.frames}".strip(),)
        error.__cause__ = WorkerTraceback(f"in worker {self.worker}\n{self.whole}")
        return error


class Duties:
    def __init__(
        self, setup: Setup, number: int, blocks: Blocks, locate: from_sources.Locator
    ) -> None:
        self._setup = setup
        self._blocks = blocks
        self._locate = locate
        self._core: Threads | None = None
        self._stream: tuple[int, StreamReader] | None = None
        torch.set_num_threads(1)
        pillow.set_switches(setup.pillow_switches)
        # torch's own would stack into /dev/shm, also for a collate_fn that calls default_collate.
        if default_collate_fn_map[torch.Tensor] is collate_tensor_fn:
            default_collate_fn_map[torch.Tensor] = partial(_stack, blocks)
        seed = setup.seed + number
        torch_worker._worker_info = torch_worker.WorkerInfo(
            id=number, num_workers=setup.workers, seed=seed, dataset=setup.dataset
        )
        stopwatch.start_afresh()
        seeding.keep_nothing()
        seeding.seed_generators(seeding.derived(seed, 0, 0, seeding.Use.WORKER))
        torch.default_generator.manual_seed(seed)
        if setup.init is not None:
            setup.init(number)

    def do(self, task: MakeBatch | Pull) -> Made | GeometryFound:
        try:
            made = self._make(task)
        except GeometryFound as found:
            return found
        made.costs.python_seconds = stopwatch.take_laps()
        return made

    def _make(self, task: MakeBatch | Pull) -> Made:
        recipe = self._setup.recipe
        if isinstance(task, Pull):
            return self._reader(task).next_batch()
        if task.located is None:
            return batch_from_dataset(recipe, self._setup.dataset, task.step)
        self._core = self._core or Threads(recipe, 0, self._blocks)
        job = self._core.submit(task.step, task.located)
        self._core.wait_for(job)
        return from_sources.finish(recipe, job, self._locate, self._core.index_problem)

    def _reader(self, task: Pull) -> StreamReader:
        if task.opening:
            self._stream = (
                task.stream,
                StreamReader(self._setup.recipe, self._setup.dataset, task.opening),
            )
        if self._stream is None or self._stream[0] != task.stream:
            raise RuntimeError("a newer loop has taken over the persistent workers' streams")
        return self._stream[1]


def _stack(blocks: Blocks, tensors: list[torch.Tensor], *, collate_fn_map: Any = None) -> Any:
    first, size = tensors[0], len(tensors) * tensors[0].numel() * tensors[0].element_size()
    if size < SHARED_BYTES or not all(t.dtype == first.dtype and is_ordinary(t) for t in tensors):
        return torch.stack(tensors)
    batch = blocks.allocate(size).view(first.dtype).view(len(tensors), *first.shape)
    torch.stack(tensors, out=batch)
    return batch

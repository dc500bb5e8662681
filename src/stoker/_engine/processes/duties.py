"""What a worker process does with each task."""

from typing import NamedTuple

from stoker._base import stopwatch
from stoker._base.fields import GeometryFound
from stoker._engine import from_sources
from stoker._engine.from_dataset import batch_from_dataset
from stoker._engine.from_stream import Opening, StreamReader
from stoker._engine.made import Made
from stoker._engine.processes.blocks import Blocks
from stoker._engine.processes.setup import Setup
from stoker._engine.threads import Threads
from stoker._sampling.batch_indices import BatchIndices
from stoker._sources.source_set import Locations


class MakeBatch(NamedTuple):
    step: BatchIndices
    locations: Locations | None  # None if the dataset makes its own samples


class Pull(NamedTuple):
    """Asks for the next batch of a stream. The first for each number has its `opening`."""

    stream: int
    opening: Opening | None


class Duties:
    def __init__(
        self, setup: Setup, number: int, blocks: Blocks, locate: from_sources.Locator
    ) -> None:
        self._setup = setup
        self._blocks = blocks
        self._locate = locate
        self._core: Threads | None = None
        self._stream: tuple[int, StreamReader] | None = None
        setup.apply(number, blocks)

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
        if task.locations is None:
            return batch_from_dataset(recipe, self._setup.dataset, task.step)
        self._core = self._core or Threads(recipe, 0, self._blocks)
        job = self._core.submit(task.step, task.locations)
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

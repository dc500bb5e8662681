"""The maker whose workers are processes."""

import itertools
from collections.abc import Callable
from functools import partial
from multiprocessing.util import Finalize
from typing import Any

from stoker._engine.from_stream import Opening
from stoker._engine.made import Made
from stoker._engine.processes.duties import MakeBatch, Pull
from stoker._engine.processes.launch import forks
from stoker._engine.processes.outcomes import Awaited, pinning
from stoker._engine.processes.pool import Pool
from stoker._engine.processes.setup import Copied, Setup, first_worker_seed
from stoker._engine.work import Place, Work
from stoker._sampling.batch_indices import BatchIndices
from stoker._sources.source_set import Locations


class InProcesses:
    """Workers take whole batches in turn.

    Sources stay in this process, and a worker is sent just what each batch needs of them. So a
    list of files is held once, and a source's handles are never shared.
    """

    def __init__(self, work: Work, seed: int, epoch: int) -> None:
        self._work = work
        self._turns = itertools.cycle(range(work.crew.count))
        self._streams = itertools.count()
        self._copied = Copied(work)
        self._locator = _Locator(work)
        self._awaited = Awaited()
        self._pool = Pool(self._locator.locate, pinning(work))
        # Unlike weakref's, this one runs before multiprocessing waits for its children at exit.
        self._stop = Finalize(self, self._pool.stop, exitpriority=10)
        crew = work.crew
        setup = Setup.of(
            work, crew.count, first_worker_seed(work, seed, epoch), forks(crew.context)
        )
        try:
            self._pool.start(crew.count, crew.context, setup)
        except BaseException:
            self.close()
            raise

    @property
    def running(self) -> bool:
        return self._pool.running

    @property
    def ready(self) -> int:
        return self._awaited.ready

    @property
    def persistent(self) -> bool:
        return self._work.crew.persistent

    def submit(self, step: BatchIndices) -> Callable[[], Made]:
        work = self._work
        # Remote samples set out now. The courier would fetch one batch after another.
        locations = work.locate(step.indices).with_record_batches() if work.source_set else None
        return self._order(next(self._turns), partial(_task, step, locations))

    def new_stream(self) -> int:
        return next(self._streams)

    def pull(self, worker: int, stream: int, opening: Opening | None = None) -> Callable[[], Made]:
        return self._order(worker, partial(Pull, stream, opening))

    def adopt(self, work: Work, first: BatchIndices | None) -> bool:
        if not (self.running and work.place is Place.PROCESSES and self._copied.fits(work)):
            return False
        self._work = self._locator.work = work
        self._turns = itertools.cycle(range(work.crew.count))
        return True

    def close(self) -> None:
        self._stop()

    def _order(self, worker: int, prepare: Callable[[], Any]) -> Callable[[], Made]:
        self._awaited.add(future := self._pool.submit(worker, prepare))
        return partial(self._awaited.take, future, self._work.crew.timeout, self.close)


class _Locator:
    """Runs on the courier, which must not keep the maker alive."""

    def __init__(self, work: Work) -> None:
        self.work = work

    def locate(self, indices: Any) -> Locations | None:
        return self.work.locate(indices).detached() if self.work.source_set else None


def _task(step: BatchIndices, locations: Locations | None) -> MakeBatch:
    return MakeBatch(step, locations.detached() if locations else None)

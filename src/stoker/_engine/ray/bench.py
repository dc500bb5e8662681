"""Where an actor makes the batches of one brief."""

import errno
import os
import weakref
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any

from stoker._base import stopwatch
from stoker._base.fields import GeometryFound
from stoker._base.host import instruction_set
from stoker._base.memory import BatchMemory
from stoker._engine import from_sources
from stoker._engine.from_dataset import batch_from_dataset
from stoker._engine.job import Job
from stoker._engine.made import Made
from stoker._engine.processes.outcomes import Failure
from stoker._engine.processes.setup import Setup
from stoker._engine.ray import sightings
from stoker._engine.ray.report import Report
from stoker._engine.ray.sightings import Sighting
from stoker._engine.threads import Threads
from stoker._sampling.batch_indices import BatchIndices
from stoker._sources.serial import SerialSource
from stoker._sources.source_set import Locations, SourceSet

SPARE_BATCHES = 4
_UNSEEN = {os.strerror(code) for code in (errno.ENOENT, errno.ENOTDIR, errno.EACCES)}


class Bench:
    """Steps have to be finished on one thread, in the order in which they were started."""

    def __init__(self, setup: Setup, source_set: SourceSet | None, threads: int, name: str) -> None:
        # This host's CPU may not be the consumer's. All instruction sets give the same bytes.
        self._recipe = replace(setup.recipe, simd=instruction_set())
        self._dataset = setup.dataset
        self._source_set = source_set
        self._name = name
        self._is_new = True
        self._replacements: list[Any] = []  # that were tried for the batch being finished
        sources = source_set.sources if source_set else ()
        self._has_users_source = any(isinstance(source, SerialSource) for source in sources)
        if source_set:
            self._threads = Threads(self._recipe, threads, BatchMemory(False, SPARE_BATCHES))
            weakref.finalize(self, self._threads.stop)
            self._threads.start()

    def start(self, step: BatchIndices) -> Callable[[], Report]:
        """The native threads set to work, while an earlier batch is being finished and sent."""
        make: Callable[[], Made]
        if self._source_set is None:
            make = partial(batch_from_dataset, self._recipe, self._dataset, step)
        elif self._has_users_source and self._recipe.calls_users_code:
            make = partial(self._made_in_turn, step)
        else:
            job = self._threads.submit(step, self._source_set.locate(step.indices))
            make = partial(self._finished, job)
        return partial(self._report, step, make)

    def _made_in_turn(self, step: BatchIndices) -> Made:
        """A source that drew from the global generators meanwhile would upset a transform's."""
        assert self._source_set is not None
        locations = self._source_set.locate(step.indices).detached()
        return self._finished(self._threads.submit(step, locations))

    def _finished(self, job: Job) -> Made:
        self._threads.wait_for(job)
        problem = self._threads.index_problem
        return from_sources.finish(self._recipe, job, self._locate_again, problem)

    def _locate_again(self, indices: list[Any]) -> Locations:
        assert self._source_set is not None
        self._replacements += indices
        return self._source_set.locate(indices)

    def _report(self, step: BatchIndices, make: Callable[[], Made]) -> Report:
        keys, self._replacements = step.keys(), []
        try:
            made = make()
        except GeometryFound as found:
            return Report(found, [])
        except Exception as error:
            seen = sightings.of_error(error) + self._sightings(keys)
            return Report(Failure.of(error, self._name), seen + self._unseen_by_user(keys[:1]))
        made.costs.python_seconds = stopwatch.take_laps()
        is_first, self._is_new = self._is_new, False
        failed = [keys[slot] for slot in made.changes]
        # The first sample shows up a host with an old copy, on which nothing would fail.
        seen = self._sightings(failed + keys[:1])
        if _UNSEEN.intersection(made.failures.values()):
            seen += self._unseen_by_user(failed)
        index = self._recipe.index if is_first or made.costs.index_misses else None
        return Report(made, seen, index.stored_bytes() if index else None)

    def _sightings(self, keys: list[Any]) -> list[Sighting]:
        if self._source_set is None:
            return []
        return sightings.of_samples(self._source_set, keys + self._replacements)

    def _unseen_by_user(self, keys: list[Any]) -> list[Sighting]:
        """Which file the user's own code wanted shows only in its error, which was not kept."""
        if self._recipe.on_error == "raise" or (self._source_set and not self._has_users_source):
            return []
        seen = []
        for key in keys:
            try:
                self._read(key)
            except Exception as error:
                seen += sightings.of_error(error)
        return seen

    def _read(self, key: Any) -> None:
        if self._source_set is None:
            self._dataset[key]
        else:
            source, row = self._source_set.locate([key]).place(0)
            source.record(row)

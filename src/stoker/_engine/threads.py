"""The threads that make batches."""

import itertools
import math
import os
import threading
import time
from typing import Any

import numpy as np

from stoker import _core
from stoker._base import limits
from stoker._base.errors import sample_error, timed_out
from stoker._base.memory import Memory
from stoker._codecs import pillow
from stoker._engine.job import Job, Keys
from stoker._engine.mixing import draw_mixing
from stoker._engine.stacking import stacks
from stoker._engine.supplying import supply
from stoker._engine.work import Recipe
from stoker._sampling.batch_indices import BatchIndices
from stoker._sources.arrays import Arrays, is_mapped, pixels_of
from stoker._sources.source_set import Locations
from stoker._sources.stored import FileSource, RecordBatch

# Python handles signals only between calls, so no wait in the core is longer than this.
_POLL_SECONDS = 0.05
_JOIN_SECONDS = 0.8


class Threads:
    """Each thread stays in the core, without the GIL, until a sample needs Python.

    It then comes out, gets that sample's bytes or pixels, and goes back in, while the others carry
    on. With no threads, `wait_for` does the same on the caller's.
    """

    def __init__(self, recipe: Recipe, count: int, memory: Memory) -> None:
        """It can then serve any recipe that is the same `for_the_core`."""
        self._recipe = recipe
        self._memory = memory
        compiled = {id(plan): plan for plan in recipe.plans}
        programs = {key: plan.program.compile() for key, plan in compiled.items()}
        self._plans = [programs[id(plan)] for plan in recipe.plans]
        self._store = recipe.index.open(recipe.simd) if recipe.index else None
        self._queue = _core.WorkQueue()
        self._tickets = itertools.count()
        # The core has bare pointers into these. Every running thread keeps them alive through self.
        self._jobs: dict[int, Job] = {}
        self._process = os.getpid()
        self._stopped = False

        workers = [self._new_worker() for _ in range(max(count, 1))]
        self._inline = None if count else workers.pop()
        self._threads = [
            threading.Thread(
                target=self._work, args=(worker, True), name=f"stoker-{i}", daemon=True
            )
            for i, worker in enumerate(workers)
        ]

    @property
    def running(self) -> bool:
        """False once stopped, and in a forked child, which has none of the threads."""
        return not self._stopped and self._process == os.getpid()

    @property
    def index_problem(self) -> str:
        return self._store.problem if self._store else ""

    @property
    def ready(self) -> int:
        return self._queue.first_unfinished - min(self._jobs) if self._jobs else 0

    def start(self) -> None:
        for thread in self._threads:
            thread.start()

    def submit(
        self, step: BatchIndices, locations: Locations, in_place_of: tuple[int, int] | None = None
    ) -> Job:
        """`in_place_of` is a slot and a batch size, for a sample that is to join another batch."""
        count = len(locations.rows)
        parts = stacks(self._recipe.plan, count)
        memory = self._memory.allocate(parts[-1].stop if parts else 0)
        outputs = [memory.numpy()[part.start : part.stop] for part in parts]
        with_record_batches = locations.with_record_batches()
        inputs, targets = self._inputs(with_record_batches)
        keys = Keys(*self._recipe.draw_keys(step), *in_place_of or (0, count))
        if keys.positions is not None:
            inputs.set_positions(keys.positions)
        batch = _core.Batch(inputs, outputs, keys.seed, keys.epoch, step.start, *keys[3:])
        mix = None if in_place_of else self._recipe.mix_ahead
        mixing = draw_mixing(mix, step, count, parts[0].size) if mix else None
        if mixing:
            batch.mix_when_done(mixing)
        made_of = (step, keys, self._plans, locations, with_record_batches, targets)
        job = Job(*made_of, memory, parts, batch, mixing, next(self._tickets))
        self._jobs[job.ticket] = job
        self._queue.submit(batch)
        return job

    def wait_for(self, job: Job, timeout: float = 0) -> None:
        deadline = time.monotonic() + (timeout or math.inf)
        while not self._queue.wait_for(job.ticket, 0 if self._inline else _POLL_SECONDS):
            if self._stopped:
                raise RuntimeError("the loader was closed while a batch was being made")
            if self._inline:
                self._work(self._inline, wait=False)
            elif time.monotonic() > deadline:
                raise timed_out(timeout)
        # Nobody waits for a job whose batch size has turned out to be wrong.
        for ticket in range(min(self._jobs), job.ticket + 1):
            del self._jobs[ticket]
        for slot, note in job.batch.notes().items() if self._recipe.shelving else ():
            job.take_note(slot, note)

    def is_stale(self, job: Job, locations: Locations) -> bool:
        """Whether a job's files, now `located` there, have changed since it was submitted."""
        if not np.array_equal(locations.parts, job.origin.parts):
            return True
        for part, slots in locations.groups():
            source, rows, record_batch = (
                locations.sources[part],
                locations.rows[slots],
                job.locations.sources[part],
            )
            if isinstance(source, FileSource) and isinstance(record_batch, RecordBatch):
                paths, record_batch.targets[:] = source.locate(rows.tolist())
                if paths != record_batch.paths:
                    return True
                _scatter(record_batch.targets, slots, job.targets)
            elif source is not job.origin.sources[part] or (rows != job.origin.rows[slots]).any():
                return True
        # A sample that failed may have been mended since.
        return bool(job.errors) or job.batch.is_stale()

    def stop(self) -> None:
        if not self.running:
            return
        self._stopped = True
        self._queue.stop()
        deadline = time.monotonic() + _JOIN_SECONDS
        for thread in self._threads:
            # The garbage collector may call this on one of the threads themselves.
            if thread.is_alive() and thread is not threading.current_thread():
                thread.join(max(0, deadline - time.monotonic()))

    def _new_worker(self) -> _core.Worker:
        recipe = self._recipe
        settings = (recipe.simd, pillow.pixel_limit(), recipe.decoding.exif_orientation)
        shelf, level = (
            (recipe.shelving.file.shelf, recipe.shelving.level) if recipe.shelving else (None, 0)
        )
        return _core.Worker(self._queue, self._store, *settings, shelf, level, limits.record_size())

    def _inputs(self, locations: Locations) -> tuple[_core.Inputs, list[Any]]:
        inputs = _core.Inputs(len(locations.rows))
        targets: list[Any] = [None] * len(locations.rows)
        for part, slots in locations.groups():
            source, plan = locations.sources[part], self._plans[part]
            if isinstance(source, Arrays):
                rows = locations.rows[slots]
                inputs.set_pixels(plan, slots, pixels_of(source), rows, is_mapped(source))
            elif isinstance(source, RecordBatch):
                inputs.set_files(plan, slots, source.paths)
                if source.spans is not None:
                    inputs.set_spans(slots, source.spans)
                _scatter(source.targets, slots, targets)
            else:
                inputs.set_files(plan, slots, [b""] * len(slots))
        if locations.marks is not None:
            inputs.set_marks(locations.marks)
        return inputs, targets

    def _work(self, worker: _core.Worker, wait: bool) -> None:
        while request := worker.run(wait):
            ticket, slot = request
            self._serve(worker, self._jobs[ticket], slot)

    def _serve(self, worker: _core.Worker, job: Job, slot: int) -> None:
        try:
            supply(self._recipe, worker, job, slot)
        except BaseException as error:
            if self._inline and not isinstance(error, Exception):
                raise
            job.errors[slot] = sample_error(job.step.indices[slot], job.name(slot), error)
            worker.skip()


def _scatter(values: list[Any], slots: np.ndarray, into: list[Any]) -> None:
    if len(slots) == len(into):
        into[:] = values
        return
    for slot, value in zip(slots.tolist(), values, strict=True):
        into[slot] = value

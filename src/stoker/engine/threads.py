"""The threads that make batches."""

import itertools
import os
import threading
import time
from typing import Any

import numpy as np

from stoker import _core, pillow
from stoker.cache.index import open_index_store
from stoker.engine.job import Job
from stoker.engine.memory import BatchMemory
from stoker.engine.mixing import draw_mixing
from stoker.engine.stacking import stacks
from stoker.engine.work import Work
from stoker.errors import sample_error
from stoker.order.schedule import Span
from stoker.sources.arrays import Arrays, pixels_of
from stoker.sources.source import FilePath, FileSource, read_file

# Python handles signals only between calls, so no wait in the core is longer than this.
_POLL_SECONDS = 0.05
_JOIN_SECONDS = 0.8


class Threads:
    """Each thread stays in the core, without the GIL, until a sample needs Python.

    It then comes out, gets that sample's bytes or pixels, and goes back in, while the others carry
    on. With no threads, `wait_for` does the same on the caller's.
    """

    def __init__(self, work: Work) -> None:
        """It can then serve any work that shares batches with this."""
        assert work.source is not None
        count, simd = work.workers, work.simd
        self._plan = work.plan.program.compile()
        largest = stacks(work.plan, min(work.schedule.batch_size, work.schedule.size))
        self._batch_bytes = largest[-1].stop if largest else 0
        # At an epoch's end, all the batches that were in flight may come back before one is needed.
        self._memory = BatchMemory(work.output.pinned, spares=work.depth + 2)
        self._store = (
            None if isinstance(work.source, Arrays) else open_index_store(work.source, simd)
        )
        self._queue = _core.WorkQueue()
        self._tickets = itertools.count()
        # The core has bare pointers into these. Every running thread keeps them alive through self.
        self._jobs: dict[int, Job] = {}
        self._process = os.getpid()
        self._stopped = False

        workers = [
            _core.Worker(self._queue, self._store, simd, pillow.pixel_limit())
            for _ in range(max(count, 1))
        ]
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

    def start(self) -> None:
        for thread in self._threads:
            thread.start()

    def submit(self, work: Work, span: Span) -> Job:
        source, indices = work.source, work.schedule.index_array(span)
        assert source is not None
        paths: list[FilePath] = [b""] * len(indices)
        targets: list[Any] = [None] * len(indices)
        if isinstance(source, FileSource):
            paths, targets = source.locate(indices.tolist())
        parts = stacks(work.plan, len(indices))
        memory = self._memory.allocate(parts[-1].stop if parts else 0, self._batch_bytes)
        outputs = [memory.numpy()[part.start : part.stop] for part in parts]
        common = (self._plan, span.seed, span.epoch, span.start, outputs)
        if isinstance(source, Arrays):
            batch = _core.Batch(*common, pixels_of(source), indices)
        else:
            batch = _core.Batch(*common, paths)
        mixing = draw_mixing(work.mix_ahead, span, parts[0].size) if work.mix_ahead else None
        if mixing:
            batch.mix_when_done(mixing)
        ticket = next(self._tickets)
        job = Job(span, source, indices, paths, targets, memory, parts, batch, mixing, ticket)
        self._jobs[job.ticket] = job
        self._queue.submit(batch)
        return job

    def wait_for(self, job: Job) -> None:
        """Raises the error of the job's first bad sample, if it has one."""
        while not self._queue.wait_for(job.ticket, 0 if self._inline else _POLL_SECONDS):
            if self._stopped:
                raise RuntimeError("the loader was closed while a batch was being made")
            if self._inline:
                self._work(self._inline, wait=False)
        del self._jobs[job.ticket]
        if job.errors:
            raise job.take_error()

    def is_stale(self, job: Job) -> bool:
        """Whether the job's samples have changed since it was submitted."""
        if not isinstance(job.source, FileSource):
            return True
        paths, job.targets = job.source.locate(job.indices.tolist())
        return paths != job.paths or job.batch.is_stale()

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

    def _work(self, worker: _core.Worker, wait: bool) -> None:
        while request := worker.run(wait):
            ticket, slot = request
            self._serve(worker, self._jobs[ticket], slot)

    def _serve(self, worker: _core.Worker, job: Job, slot: int) -> None:
        try:
            self._supply(worker, job, slot)
        except BaseException as error:
            if self._inline and not isinstance(error, Exception):
                raise
            job.errors[slot] = sample_error(int(job.indices[slot]), job.name(slot), error)
            worker.skip()

    def _supply(self, worker: _core.Worker, job: Job, slot: int) -> None:
        if job.paths[slot]:
            image: Any = read_file(job.paths[slot])
        elif isinstance(job.source, Arrays):  # It has failed in the core; this gets the error.
            return worker.supply_pixels(pixels_of(job.source)[job.indices[slot]])
        else:
            image, job.targets[slot], job.names[slot] = job.source.record(int(job.indices[slot]))
        if not isinstance(image, bytes):
            return worker.supply_pixels(_checked_pixels(image))
        if not worker.declined:
            job.encoded[slot] = image
            if worker.supply_bytes(image):
                return
        decoded = pillow.decode_rgb(image)
        job.declined[slot], job.infos[slot] = worker.declined, decoded.info
        worker.supply_pixels(_checked_pixels(np.asarray(decoded)))


def _checked_pixels(pixels: object) -> np.ndarray:
    if not isinstance(pixels, np.ndarray):
        raise TypeError(f"a Record's image is bytes or a NumPy array, not {type(pixels).__name__}")
    if pixels.dtype != np.uint8 or pixels.ndim != 3 or pixels.shape[2] != 3 or pixels.size == 0:
        raise ValueError(f"expected H x W x 3 uint8 pixels, not {pixels.shape} {pixels.dtype}")
    return pixels

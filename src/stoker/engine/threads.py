"""The threads that make batches."""

import itertools
import os
import threading
import time
from collections.abc import Sequence
from typing import Any

import numpy as np

from stoker import _core, pillow
from stoker.cache.index import open_index_store
from stoker.engine.job import Job
from stoker.engine.memory import BatchMemory
from stoker.errors import sample_error
from stoker.order.schedule import Span
from stoker.plan.plan import NativePlan
from stoker.sources.source import FileSource, Source, read_file

# Python handles signals only between calls, so no wait in the core is longer than this.
_POLL_SECONDS = 0.05
_JOIN_SECONDS = 0.8


class Threads:
    """Each thread stays in the core, without the GIL, until a sample needs Python.

    It then comes out, gets that sample's bytes or pixels, and goes back in, while the others carry
    on. With no threads, `wait_for` does the same on the caller's.
    """

    def __init__(
        self,
        source: Source,
        plan: NativePlan,
        *,
        count: int,
        batch_size: int,
        simd: str,
        pinned: bool,
    ) -> None:
        self._source = source
        self._plan = plan.compile()
        height, width = (plan.stacked and plan.size) or (0, 0)
        self._sample_bytes = 3 * height * width * plan.dtype.itemsize
        self._batch_bytes = self._sample_bytes * min(batch_size, len(source))
        self._memory = BatchMemory(pinned)
        self._store = open_index_store(source, simd)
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
        return self._store.problem

    def start(self) -> None:
        for thread in self._threads:
            thread.start()

    def submit(self, span: Span, indices: Sequence[int]) -> Job:
        if isinstance(self._source, FileSource):
            paths, targets = self._source.locate(indices)
        else:
            paths, targets = [b""] * len(indices), [None] * len(indices)
        memory = self._memory.allocate(self._sample_bytes * len(indices), self._batch_bytes)
        batch = _core.Batch(self._plan, span.seed, span.epoch, span.start, paths, memory.numpy())
        job = Job(span, indices, paths, targets, memory, batch, next(self._tickets))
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
        assert isinstance(self._source, FileSource)
        paths, job.targets = self._source.locate(job.indices)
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
            job.errors[slot] = sample_error(job.indices[slot], job.name(slot), error)
            worker.skip()

    def _supply(self, worker: _core.Worker, job: Job, slot: int) -> None:
        if job.paths[slot]:
            image: Any = read_file(job.paths[slot])
        else:
            image, job.targets[slot], job.names[slot] = self._source.record(job.indices[slot])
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
    return np.ascontiguousarray(pixels)

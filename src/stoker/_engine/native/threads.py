"""The threads that run the core, and the Python that they fall back on for single samples."""

import itertools
import math
import os
import threading
import time
import weakref
from collections import deque
from typing import Any, NamedTuple

import numpy as np

from stoker import _core
from stoker._base import limits
from stoker._base.errors import DataError, sample_error, timed_out
from stoker._base.indices import Indices
from stoker._base.memory import BatchMemory, Memory
from stoker._codecs import pillow
from stoker._codecs.settings import pass_on_text_limit, pixel_limit
from stoker._engine.cache.sample_cache import CacheClient
from stoker._engine.mixing import draw_mixing
from stoker._engine.native.batch import NativeBatch, lay_out, scatter
from stoker._engine.native.boxes import boxes_of
from stoker._engine.native.fields import BatchFields, PixelFields, submit_fields, supply_field
from stoker._engine.plan import BatchSpec
from stoker._sampling.order import BatchIndices
from stoker._sources.arrays import Arrays, is_mapped, pixels_of
from stoker._sources.source_set import Locations
from stoker._sources.stored import RecordBatch
from stoker._transforms.native import Size

# Python handles signals only between calls, so no wait in the core is longer than this.
_POLL_SECONDS = 0.05
_JOIN_SECONDS = 0.8


class NativeThreads:
    """Renders batches in the core. Dropping it stops the threads.

    Each thread stays in the core, without the GIL, until a sample needs Python. It then comes out,
    gets that sample's bytes or pixels, and goes back in, while the others carry on. With a count of
    0, `wait_for` does the same on the caller's thread.
    """

    def __init__(
        self,
        spec: BatchSpec,
        count: int,
        memory: Memory,
        cache: CacheClient | None,
        timeout: float = 0,
    ) -> None:
        self.cache = cache
        self._spec = spec
        self._memory = memory
        self._field_memory = memory.another() if isinstance(memory, BatchMemory) else memory
        self._timeout = timeout
        # Whether a target that lies beside its image can be decoded once the batch is rendered.
        self._leaves_targets = not (cache or spec.mix or spec.reads_boxes or spec.needs_image_info)
        self._tickets = itertools.count()
        self._early: deque[NativeBatch] = deque()
        self._shared = shared = _Shared(spec)
        workers = [shared.new_worker(cache) for _ in range(max(count, 1))]
        self._inline = None if count else workers.pop()
        self.close = weakref.finalize(self, shared.stop)
        shared.start(workers)

    @property
    def running(self) -> bool:
        """False once closed, and in a forked child, which has none of the threads."""
        return self._shared.running

    @property
    def index_problem(self) -> str:
        return self._shared.index.problem if self._shared.index else ""

    @property
    def ready(self) -> int:
        """How many batches are finished and waiting."""
        batches = self._shared.batches
        return self._shared.queue.first_unfinished - min(batches) if batches else 0

    @property
    def started_early(self) -> int:
        return len(self._early)

    def submit(self, step: BatchIndices, locations: Locations) -> NativeBatch:
        """Starts a batch, unless it has been started early."""
        early = self._early[0] if self._early else None
        is_wanted = early is not None and early.can_serve(step, locations)
        # Its draws were made for the boxes that its samples had then.
        if early and is_wanted and self._boxes(step, early.locations) == (early.boxes, {}):
            return self._early.popleft()
        self._early.clear()
        return self._start(step, locations)

    def submit_early(self, step: BatchIndices, locations: Locations) -> None:
        """Starts a batch that `submit` will probably be asked for."""
        self._early.append(self._start(step, locations))

    def submit_for_slot(
        self, step: BatchIndices, locations: Locations, slot: int, batch_size: int
    ) -> NativeBatch:
        """Starts a single sample that is to take a slot in another batch."""
        return self._start(step, locations, (slot, batch_size))

    def wait_for(self, batch: NativeBatch) -> None:
        shared, deadline = self._shared, time.monotonic() + (self._timeout or math.inf)
        while not shared.queue.wait_for(batch.ticket, 0 if self._inline else _POLL_SECONDS):
            if shared.stopped:
                raise RuntimeError("the loader was closed while a batch was being made")
            if self._inline:
                shared.work(self._inline, on_own_thread=False)
            elif time.monotonic() > deadline:
                raise timed_out(self._timeout)
        # Older batches were started in vain, such as for a batch size that was not chosen.
        for ticket in range(min(shared.batches), batch.ticket):
            shared.batches.pop(ticket).errors.clear()
        del shared.batches[batch.ticket]
        if self.cache:
            batch.read_cache_notes()
        elif self._leaves_targets:
            _decode_targets(batch)
        batch.check_bucket()

    def _start(
        self, step: BatchIndices, origin: Locations, in_place_of: tuple[int, int] | None = None
    ) -> NativeBatch:
        shared, count = self._shared, len(origin.rows)
        spec, plans, pixel_fields = shared.compiled_for(step)
        # Reused memory saves a collate_fn's samples a fault for each page. It must not be shared
        # with another process, since the function may keep them.
        for_collate_fn = spec.collate_fn_sizes if isinstance(self._memory, BatchMemory) else None
        stacks = lay_out(spec.plan, spec.plan.stacked_sizes or for_collate_fn or (), count)
        memory = self._memory.allocate(stacks[-1].stop if stacks else 0)
        outputs = [memory.numpy()[stack.start : stack.stop] for stack in stacks]
        locations = origin.with_record_batches()
        if spec.reads_boxes and locations.has_users_source:
            locations = locations.detached()  # So the boxes and the image come from one record.
        inputs, targets = self._inputs(locations, plans)
        if locations.marks is not None:
            inputs.set_cache_keys(_cache_keys(locations.marks, spec, step))
        boxes, errors = self._boxes(step, locations)
        for slot, own in enumerate(boxes):
            if own is not None:
                inputs.set_boxes(slot, own)
        seed, epoch, positions = spec.random_keys(step)
        if positions is not None:
            inputs.set_positions(positions)
        core = _core.Batch(inputs, outputs, seed, epoch, step.start, *in_place_of or (0, count))
        mixing = None
        # An image that `check_bucket` refuses must not have been mixed into the others.
        is_final = not (in_place_of or (step.bucket and step.bucket.stated))
        if spec.mix and spec.mix.native and spec.mixes_in_core and is_final:
            core.mix_when_done(mixing := draw_mixing(spec.mix.native, step, count, stacks[0].size))
        fields = BatchFields(pixel_fields, locations.parts)
        if spec.fields:
            is_stacked = spec.plan.stacked_sizes and not spec.output.detection_collate
            size = stacks[0].size if is_stacked and not in_place_of else None
            submit_fields(fields, core, targets, size, self._field_memory)
        batch = NativeBatch(
            step,
            origin,
            locations,
            targets,
            memory,
            stacks,
            core,
            mixing,
            next(self._tickets),
            boxes,
            fields,
            errors=errors,
        )
        shared.batches[batch.ticket] = batch
        shared.queue.submit(core)
        return batch

    def _boxes(
        self, step: BatchIndices, locations: Locations
    ) -> tuple[list[_core.SampleBoxes | None], dict[int, DataError]]:
        """Returns the boxes that the draws depend on, and the errors in getting them, by slot."""
        boxes: list[_core.SampleBoxes | None] = []
        errors = {}
        for slot in range(len(locations.rows) if self._spec.reads_boxes else 0):
            decoding = self._spec.decoding[int(locations.parts[slot])]
            try:
                boxes.append(boxes_of(*locations.place(slot), decoding))
            except Exception as error:
                boxes.append(None)
                errors[slot] = sample_error(step.indices[slot], locations.name(slot), error)
        return boxes, errors

    def _inputs(
        self, locations: Locations, plans: list[_core.Plan]
    ) -> tuple[_core.Inputs, list[Any]]:
        inputs = _core.Inputs(len(locations.rows))
        targets: list[Any] = [None] * len(locations.rows)
        for part, slots in locations.groups():
            source, plan = locations.sources[part], plans[part]
            if isinstance(source, Arrays):
                rows = locations.rows[slots]
                inputs.set_pixels(plan, slots, pixels_of(source), rows, is_mapped(source))
            elif isinstance(source, RecordBatch):
                apart = source.image_parts() if self._leaves_targets else None
                inputs.set_files(plan, slots, apart[0] if apart else source.paths)
                if source.spans is not None:
                    inputs.set_spans(slots, source.spans)
                if apart:
                    inputs.set_image_parts(slots, apart[1])
                if held := source.encoded:
                    inputs.set_encoded(slots[list(held)], list(held.values()))
                scatter(source.targets, slots, targets)
            else:
                inputs.set_files(plan, slots, [b""] * len(slots))
            if self._spec.decoding[part].exif_orientation:
                inputs.set_upright(slots)
        return inputs, targets


def _decode_targets(batch: NativeBatch) -> None:
    """Decodes the targets of the samples that the core has taken apart by itself."""
    for part, slots in batch.locations.groups():
        source = batch.locations.sources[part]
        if not isinstance(source, RecordBatch) or source.has_all_targets:
            continue
        rests = batch.core.notes()
        for row, slot in enumerate(slots.tolist()):
            if slot in batch.names or slot in batch.errors:  # Python has read it.
                continue
            try:
                batch.targets[slot] = source.target_in(row, rests.get(slot, b""))
            except Exception as error:
                batch.errors[slot] = sample_error(batch.step.indices[slot], batch.name(slot), error)


def _cache_keys(marks: Indices, spec: BatchSpec, step: BatchIndices) -> Indices:
    """A finished sample is of use only at the size at which it was made."""
    return marks ^ [0, step.bucket.tag, 0] if step.bucket and spec.fixed_seeds else marks


class _Compiled(NamedTuple):
    """A spec at the size of one aspect bucket, and what the core is given for each source."""

    spec: BatchSpec
    plans: list[_core.Plan]
    pixel_fields: list[PixelFields]


class _Shared:
    """What the threads use. The core has bare pointers into it, so each thread keeps it alive."""

    def __init__(self, spec: BatchSpec) -> None:
        self.index = spec.index.open(spec.simd) if spec.index else None
        self.queue = _core.WorkQueue()
        self.batches: dict[int, NativeBatch] = {}  # By ticket.
        self.stopped = False
        self._spec = spec
        self._compiled: dict[Size | None, _Compiled] = {}
        self._threads: list[threading.Thread] = []
        self._process = os.getpid()

    @property
    def running(self) -> bool:
        return not self.stopped and self._process == os.getpid()

    def compiled_for(self, step: BatchIndices) -> _Compiled:
        if (size := step.bucket.size if step.bucket else None) not in self._compiled:
            spec = self._spec.for_step(step)
            distinct = {id(plan): plan for plan in spec.plans}
            compiled = {key: plan.program.compile() for key, plan in distinct.items()}
            fields = {key: PixelFields(plan) for key, plan in distinct.items()}
            keys = list(map(id, spec.plans))
            self._compiled[size] = _Compiled(
                spec, [compiled[key] for key in keys], [fields[key] for key in keys]
            )
        return self._compiled[size]

    def new_worker(self, cache: CacheClient | None) -> _core.Worker:
        spec = self._spec
        pass_on_text_limit()
        settings = (spec.simd, pixel_limit())
        store, level = (cache.file.store, cache.level) if cache else (None, 0)
        return _core.Worker(self.queue, self.index, *settings, store, level, limits.record_size())

    def start(self, workers: list[_core.Worker]) -> None:
        for number, worker in enumerate(workers):
            name = f"stoker-{number}"
            thread = threading.Thread(target=self.work, args=(worker, True), name=name, daemon=True)
            self._threads.append(thread)
            thread.start()

    def stop(self) -> None:
        if not self.running:
            return
        self.stopped = True
        self.queue.stop()
        deadline = time.monotonic() + _JOIN_SECONDS
        for thread in self._threads:
            # The garbage collector may call this on one of the threads themselves.
            if thread.is_alive() and thread is not threading.current_thread():
                thread.join(max(0, deadline - time.monotonic()))
        # An error's traceback leads back to its batch, and that cycle would keep the memory.
        for batch in list(self.batches.values()):
            batch.errors.clear()

    def work(self, worker: _core.Worker, on_own_thread: bool) -> None:
        while request := worker.run(on_own_thread):
            ticket, slot = request
            self._serve(worker, self.batches[ticket], slot, on_own_thread)

    def _serve(
        self, worker: _core.Worker, batch: NativeBatch, slot: int, on_own_thread: bool
    ) -> None:
        try:
            decoding = self._spec.decoding[batch.part(slot)]
            if worker.field is None:
                self._supply(worker, batch, slot)
            elif fallback := supply_field(worker, batch.fields, slot, decoding):
                batch.field_fallbacks.append(fallback)
        except BaseException as error:
            if not (on_own_thread or isinstance(error, Exception)):
                raise
            if not self.stopped:
                batch.errors[slot] = sample_error(batch.step.indices[slot], batch.name(slot), error)
            worker.skip()

    def _supply(self, worker: _core.Worker, batch: NativeBatch, slot: int) -> None:
        """Gives the core a sample that it cannot read or decode by itself."""
        source, row = batch.locations.place(slot)
        if isinstance(source, Arrays):  # It has failed in the core, and this raises the error.
            return worker.supply_pixels(pixels_of(source)[row], b"")
        image: object = worker.cached_file
        if not image:
            start = time.perf_counter()
            image, batch.targets[slot], batch.names[slot] = source.record(row)
            batch.source_seconds[slot] = time.perf_counter() - start
        if not isinstance(image, bytes):
            batch.infos[slot] = {}
            self._leave_note(worker, batch, slot)
            return worker.supply_pixels(checked_pixels(image), b"")
        if not worker.declined:
            if _core.has_decoder(image):
                batch.encoded[slot] = image
                self._leave_note(worker, batch, slot)
            if worker.supply_bytes(image):
                return
        decoded = pillow.decode_rgb(image, self._spec.decoding[batch.part(slot)])
        batch.fallbacks[slot], batch.infos[slot] = worker.declined, decoded.info
        self._leave_note(worker, batch, slot)
        worker.supply_pixels(checked_pixels(np.asarray(decoded)), image)

    def _leave_note(self, worker: _core.Worker, batch: NativeBatch, slot: int) -> None:
        if worker.has_missed:
            spec = self._spec
            decoding = spec.decoding[batch.part(slot)]
            info = batch.info(slot, decoding) if spec.needs_image_info else None
            worker.set_note(batch.cache_note(slot, info))


def checked_pixels(pixels: object) -> np.ndarray:
    if not isinstance(pixels, np.ndarray):
        raise TypeError(f"a Record's image is bytes or a NumPy array, not {type(pixels).__name__}")
    if pixels.dtype != np.uint8 or pixels.ndim != 3 or pixels.shape[2] != 3 or pixels.size == 0:
        raise ValueError(f"expected H x W x 3 uint8 pixels, not {pixels.shape} {pixels.dtype}")
    return pixels

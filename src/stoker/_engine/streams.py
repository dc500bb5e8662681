"""Batches from an IterableDataset.

As with DataLoader, each worker iterates its own copy and makes its own batches, and the workers
take turns. The dataset has to shard itself, by `get_worker_info()` and by rank, and nothing makes
the ranks take equal steps. There is no `shuffle`, `sampler`, `distributed=True`, `on_error`,
`batch_at` or `trace`.

The samples and their random numbers depend on `num_workers` and on the rank. The global generators
are seeded for each sample, and so are those inside its transforms: torch modules, objects of
albumentations, imgaug, MONAI, timm or torchvision, and attributes whose names contain `transform`
or `aug`. Any other generator may be shuffling rows before they are sharded, so it has to agree
among the workers. It is seeded once for each epoch after the first, from its own state and the
epoch.

A state from inside an epoch needs the same `num_workers`. A stream resumes in one of two ways:

- If the dataset or its iterator has `state_dict` and `load_state_dict`, the loader stores that
  state after every batch. It has to hold everything that decides the order. The loader's state is
  then as large as that one, may not fit JSON, and differs between ranks.
- Otherwise the loader makes the delivered samples again and drops them. It raises a RuntimeError if
  they do not match a checksum in the state, as with webdataset's `.shuffle()`, which seeds itself
  from the clock. Give the stream a fixed seed, open its shards with `stoker.open`, or go on to the
  next epoch with `set_epoch`.
"""

import copy
import itertools
from functools import partial
from typing import Any, NamedTuple

from stoker._base.errors import add_note
from stoker._base.seeding import StreamGenerators, Use, derived, seed_for_rank
from stoker._base.stopwatch import IN_THE_DATASET, timed
from stoker._codecs.settings import truncated_files_allowed
from stoker._engine.assembly import Assembler
from stoker._engine.results import BatchResult, Delivery, PendingBatch
from stoker._sampling.order import BatchIndices
from stoker._sampling.streams import (
    NOT_REPLAYED,
    Carried,
    StreamOrder,
    StreamPosition,
    StreamState,
    add_to_checksum,
)

_END = object()
_passes = itertools.count()


class StreamTask(NamedTuple):
    """Asks one worker for the next batch of its copy of the dataset."""

    seed: int  # This rank's.
    epoch: int
    worker: int
    drop_last: bool
    pass_number: int = 0  # Tells apart the iterators that persistent workers are asked for.
    start: StreamPosition | None = None  # Set on the first task of a pass for each worker.

    @property
    def stream_seed(self) -> int:
        return derived(self.seed, 0, self.worker, Use.STREAM)

    def step(self, position: int) -> BatchIndices:
        """Returns the keys for the random numbers of the batch that starts at this position."""
        return BatchIndices(self.stream_seed, self.epoch, position, [], 0)


class StreamTasks:
    """Asks the workers for batches in turn, as DataLoader does, until all streams have ended."""

    # Only the workers know where a stream goes on after an error.
    keeps_workers_after_errors = True

    def __init__(
        self,
        order: StreamOrder,
        seed: int,
        epoch: int,
        start: StreamState | None,
        copies: int,
        copies_stay: bool,
    ) -> None:
        """`copies_stay` says whether the same copies of the dataset serve the next epoch."""
        self._rank = order.own_rank
        self._task = StreamTask(seed_for_rank(seed, order.own_rank), epoch, 0, order.drop_last)
        self._positions = list(start.each) if start else [StreamPosition()] * copies
        self._turn = start.turn if start else 0
        self._copies_stay = copies_stay
        self._opens_all = not any(position.ended for position in self._positions)
        self.restart()

    @property
    def is_finished(self) -> bool:
        return all(position.ended for position in self._positions)

    @property
    def carried(self) -> Carried:
        if not self._copies_stay or all(own.dataset is None for own in self._positions):
            return Carried()
        each = tuple(StreamPosition(dataset=own.dataset) for own in self._positions)
        return Carried(StreamState(self._rank, 0, each), self._opens_all)

    def next(self) -> StreamTask | None:
        for _ in self._positions:
            worker, self._turn = self._turn, (self._turn + 1) % len(self._positions)
            if not self._positions[worker].ended:
                return self._task._replace(worker=worker)
        return None

    def replan(self) -> bool:
        return False

    def restart(self) -> None:
        self._pass_number = next(_passes)
        self._opened: set[int] = set()
        # The positions after the latest result. An interrupt before it is passed on voids them.
        self._completed = self._positions

    def addressed(self, task: StreamTask) -> StreamTask:
        start = None if task.worker in self._opened else self._positions[task.worker]
        self._opened.add(task.worker)
        return task._replace(pass_number=self._pass_number, start=start)

    def completed(
        self, task: StreamTask, result: BatchResult
    ) -> tuple[BatchIndices, Delivery] | None:
        assert result.stream is not None
        self._completed = positions = [*self._positions]
        before, positions[task.worker] = positions[task.worker], result.stream
        if result.is_skipped:
            return None
        state = StreamState(self._rank, (task.worker + 1) % len(positions), tuple(positions))
        reached = sum(position.samples for position in positions)
        return task.step(before.samples), Delivery(result, reached, state)

    def passed(self, task: StreamTask) -> None:
        self._positions = self._completed


class StreamFetcher:
    """Reads one worker's copy of the dataset."""

    def __init__(self, assembler: Assembler, dataset: Any) -> None:
        self._assembler = assembler
        self._dataset = dataset
        self._reader: _StreamReader | None = None

    def start(self, task: StreamTask) -> PendingBatch:
        return partial(self._fetch, task)

    def _fetch(self, task: StreamTask) -> BatchResult:
        if task.start is not None:
            self._reader = _StreamReader(self._assembler, self._dataset, task, task.start)
        if self._reader is None or self._reader.pass_number != task.pass_number:
            raise RuntimeError(
                "this iterator is invalid: a newer one was created with persistent_workers=True"
            )
        return self._reader.next_batch()


class _StreamReader:
    """One pass over a stream. The generators are seeded for each sample, by its number."""

    def __init__(
        self, assembler: Assembler, dataset: Any, task: StreamTask, start: StreamPosition
    ) -> None:
        self.pass_number = task.pass_number
        self._assembler = assembler
        self._dataset = dataset
        self._task = task
        self._seed = task.stream_seed
        self._start = start
        self._generators = StreamGenerators(dataset, task.epoch, assembler.held_generators)
        self._iterator: Any = None
        self._count = 0
        self._checksum: int | None = 0
        self._has_replayed_wrongly = False
        self._ended = False

    def next_batch(self) -> BatchResult:
        """Returns a result with no samples once the stream has ended."""
        if self._start.ended:
            return BatchResult(None, 0, stream=self._start)
        if self._has_replayed_wrongly:
            raise RuntimeError(NOT_REPLAYED)
        assembler, spec = self._assembler, self._assembler.spec
        size = spec.output.batch_size or 1
        with (
            assembler.borrowed_generators(),
            self._generators.in_place(),
            truncated_files_allowed(spec.decoding[0].allow_truncated),
        ):
            samples = self._take(size) if self._iterator is not None else self._open_and_take(size)
            position = self._position()
        if len(samples) < (size if self._task.drop_last else 1):
            return BatchResult(None, 0, stream=position)
        step = self._task.step(self._count - len(samples))
        batch = assembler.batch(step, samples, lambda row: f"sample {step.start + row}")
        return BatchResult(batch, len(samples), stream=position)

    def _open_and_take(self, size: int) -> list[Any]:
        start = self._start
        if start.dataset is not None:
            _restore(self._dataset, start.dataset)
        self._start_iterator()
        if start.iterator is not None:
            _restore(self._iterator, start.iterator)
        if start.dataset is not None or start.iterator is not None:
            self._count, self._checksum = start.samples, None
        while self._count < start.samples and self._next(wanted=False) is not _END:
            pass
        is_compared = None not in (start.checksum, self._checksum)
        if self._count < start.samples or (is_compared and start.checksum != self._checksum):
            self._has_replayed_wrongly = True
            raise RuntimeError(NOT_REPLAYED)
        samples = self._take(size)
        if self._count == 0 and start.dataset is not None:
            # From the state that it had at an epoch's end, it has only finished that epoch.
            self._start_iterator()
            return self._take(size)
        return samples

    def _start_iterator(self) -> None:
        self._assembler.seed(derived(self._seed, self._task.epoch, 0, Use.OPENING))
        self._iterator, self._ended = iter(self._dataset), False

    def _take(self, size: int) -> list[Any]:
        samples: list[Any] = []
        while len(samples) < size and (sample := self._next(wanted=True)) is not _END:
            samples.append(sample)
        return samples

    def _next(self, wanted: bool) -> Any:
        if self._ended:
            return _END
        number = self._count
        self._assembler.seed(derived(self._seed, self._task.epoch, number, Use.SAMPLE))
        try:
            sample = timed(IN_THE_DATASET, next, self._iterator, _END)
            self._ended = sample is _END
            self._count += not self._ended
            if not self._ended and self._checksum is not None:
                self._checksum = add_to_checksum(self._checksum, sample, number)
            return self._assembler.transformed(sample) if wanted and not self._ended else sample
        except Exception as error:
            add_note(error, f"while loading sample {number} of the stream")
            raise

    def _position(self) -> StreamPosition:
        has_own = self._iterator is not self._dataset and not self._ended
        iterators = _state_of(self._iterator) if has_own else None
        dataset = _state_of(self._dataset)
        return StreamPosition(self._count, self._ended, dataset, iterators, self._checksum)


def _state_of(holder: Any) -> Any:
    if not (hasattr(holder, "state_dict") and hasattr(holder, "load_state_dict")):
        return None
    return copy.deepcopy(holder.state_dict())


def _restore(holder: Any, state: Any) -> None:
    if not hasattr(holder, "load_state_dict"):
        raise ValueError(f"the state is from other data: a {type(holder).__name__} cannot load it")
    holder.load_state_dict(copy.deepcopy(state))

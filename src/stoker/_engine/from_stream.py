"""Batches from an IterableDataset."""

import copy
from typing import Any, NamedTuple

from stoker._base.errors import add_note
from stoker._base.seeding import Use, borrowed_generators, derived, seed_generators
from stoker._base.stopwatch import IN_THE_DATA_SET, timed
from stoker._codecs import pillow
from stoker._engine.assembly import finished_batch, transformed
from stoker._engine.made import Made
from stoker._engine.work import Recipe
from stoker._sampling.batch_indices import BatchIndices
from stoker._sampling.streams import StreamPosition

_END = object()


class Opening(NamedTuple):
    """Where one worker is to take up its stream."""

    seed: int
    epoch: int
    drop_last: bool
    start: StreamPosition


class StreamReader:
    """The global generators are seeded for each sample, by its number in the stream."""

    def __init__(self, recipe: Recipe, dataset: Any, opening: Opening) -> None:
        self._recipe = recipe
        self._dataset = dataset
        self._opening = opening
        self._iterator: Any = None
        self._count = 0
        self._ended = False

    def next_batch(self) -> Made:
        """One of no samples if the stream has ended."""
        recipe, size = self._recipe, self._recipe.output.batch_size or 1
        with borrowed_generators(), pillow.truncated_files_allowed(recipe.decoding.allow_truncated):
            samples = self._take(size) if self._iterator is not None else self._open_and_take(size)
        if len(samples) < (size if self._opening.drop_last else 1):
            return Made(None, 0, stream=self._state())
        step = BatchIndices(
            self._opening.seed, self._opening.epoch, self._count - len(samples), [], 0
        )
        batch = finished_batch(recipe, step, samples, lambda slot: f"sample {step.start + slot}")
        return Made(batch, len(samples), stream=self._state())

    def _open_and_take(self, size: int) -> list[Any]:
        start = self._opening.start
        if start.dataset is not None:
            _restore(self._dataset, start.dataset)
        self._start_iterator()
        if start.iterator is not None:
            _restore(self._iterator, start.iterator)
        if start.dataset is not None or start.iterator is not None:
            self._count = start.samples
        while self._count < start.samples and self._next(wanted=False) is not _END:
            pass
        samples = self._take(size)
        if self._count == 0 and start.dataset is not None:
            # From the state that it had at an epoch's end, it has only finished that epoch.
            self._start_iterator()
            return self._take(size)
        return samples

    def _start_iterator(self) -> None:
        seed_generators(derived(self._opening.seed, self._opening.epoch, 0, Use.OPENING))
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
        seed_generators(derived(self._opening.seed, self._opening.epoch, number, Use.SAMPLE))
        try:
            sample = timed(IN_THE_DATA_SET, next, self._iterator, _END)
            self._ended = sample is _END
            self._count += not self._ended
            return transformed(self._recipe, 0, sample) if wanted and not self._ended else sample
        except Exception as error:
            add_note(error, f"while loading sample {number} of the stream")
            raise

    def _state(self) -> StreamPosition:
        has_own = self._iterator is not self._dataset and not self._ended
        iterators = _state_of(self._iterator) if has_own else None
        return StreamPosition(self._count, self._ended, _state_of(self._dataset), iterators)


def _state_of(holder: Any) -> Any:
    if not (hasattr(holder, "state_dict") and hasattr(holder, "load_state_dict")):
        return None
    return copy.deepcopy(holder.state_dict())


def _restore(holder: Any, state: Any) -> None:
    if not hasattr(holder, "load_state_dict"):
        raise ValueError(f"the state is from other data: a {type(holder).__name__} cannot load it")
    holder.load_state_dict(copy.deepcopy(state))

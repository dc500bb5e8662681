"""What happens when a sample fails: another try, a stand-in, a gap, or an error."""

import time
from collections.abc import Iterable
from typing import Any, Protocol

from stoker._base.errors import DataError, add_note, cause_of, sample_label, transient_error
from stoker._base.seeding import Use, borrowed_generators, derived, have_been_used, seed_generators
from stoker._engine.made import Made
from stoker._engine.work import Recipe
from stoker._sampling.batch_indices import BatchIndices

_RETRY_SECONDS = (0.05, 0.25, 1.0)
# If half of all samples were bad, this many stand-ins would fail in a row once in four billion.
_REPLACEMENT_TRIES = 32


class Samples(Protocol):
    def first(self, slot: int) -> Any:
        """The sample that the step has in a slot."""

    def again(self, slot: int, index: Any) -> Any:
        """That one or another, from the start."""

    def name(self, slot: int) -> str:
        """Of the one that was tried last."""


class Mender:
    """Gets the samples of one batch, with the global generators seeded for each."""

    def __init__(self, recipe: Recipe, step: BatchIndices, samples: Samples) -> None:
        self._recipe = recipe
        self._step = step
        self._keys = step.keys()
        self._samples = samples
        self._changes: dict[int, Any] = {}
        self._failures: dict[str, str] = {}
        self._filled_in = False
        self._was_random = False

    def gather(self, slots: Iterable[int]) -> dict[int, Any]:
        """By slot. Those that have been skipped are missing."""
        found = {}
        with borrowed_generators():
            for slot in slots:
                try:
                    found[slot] = self._with_retries(slot, self._keys[slot], first=True)
                except Exception as error:
                    self._tolerate(slot, self._keys[slot], error)
                    self._changes[slot] = None
                    if self._recipe.on_error == "replace":
                        found[slot] = self._replacement(slot)
            if self._recipe.must_deliver and not (self.kept() or self._step.slots):
                found[0], self._filled_in = self._replacement(0), True
        return found

    @property
    def has_failures(self) -> bool:
        return bool(self._failures)

    def indices(self) -> list[Any]:
        """Of the samples that are kept, stand-ins included."""
        return [self._changes.get(slot, self._keys[slot]) for slot in self.kept()]

    def kept(self) -> list[int]:
        return [s for s in range(len(self._keys)) if self._changes.get(s, s) is not None]

    def label(self, place: int) -> str:
        """Of the sample at a place in the batch, once the gaps have been closed."""
        slot = self.kept()[place]
        index = self._changes.get(slot, self._keys[slot])
        return sample_label(index, self._samples.name(slot))

    def made(self, batch: Any) -> Made:
        kept, first_repeat = self.kept(), len(self._keys) - self._step.padding
        padding = 1 if self._filled_in else sum(slot >= first_repeat for slot in kept)
        changes, failures = self._changes, self._failures
        return Made(batch, len(kept), padding, changes, failures, was_random=self._was_random)

    def _with_retries(self, slot: int, index: Any, first: bool) -> Any:
        for pause in _RETRY_SECONDS:
            try:
                return self._attempt(slot, index, first)
            except Exception as error:
                if not transient_error(error):
                    raise
            time.sleep(pause)
            first = False
        return self._attempt(slot, index, first)

    def _attempt(self, slot: int, index: Any, first: bool) -> Any:
        seed_generators(seed := self._recipe.sample_seed(self._step, slot, index))
        try:
            sample = self._samples.first(slot) if first else self._samples.again(slot, index)
        except Exception as error:
            label = sample_label(index, self._samples.name(slot))
            if not (isinstance(error, DataError) and label in str(error)):
                add_note(error, f"while loading {label}")
            raise
        if self._recipe.frozen and not self._was_random:
            self._was_random = have_been_used(seed)
        return sample

    def _tolerate(self, slot: int, index: Any, error: Exception) -> None:
        # Were a passing fault skipped, the samples of a run would depend on the weather.
        if self._recipe.on_error == "raise" or transient_error(error):
            raise error
        cause = error.__cause__ if isinstance(error, DataError) and error.__cause__ else error
        self._failures[sample_label(index, self._samples.name(slot))] = cause_of(cause)

    def _replacement(self, slot: int) -> Any:
        pool, key = self._step.replacements, self._step.seed_for(Use.REPLACEMENT, slot)
        for attempt in range(_REPLACEMENT_TRIES):
            # In a small pool, random tries could all miss the few good samples.
            offset = (
                attempt
                if len(pool) <= _REPLACEMENT_TRIES
                else derived(key, 0, attempt, Use.REPLACEMENT)
            )
            index = pool[(key + offset) % len(pool)]
            try:
                sample = self._with_retries(slot, index, first=False)
            except Exception as error:
                self._tolerate(slot, index, error)
            else:
                self._changes[slot] = index
                return sample
        raise giving_up(f"{_REPLACEMENT_TRIES} stand-ins in a row have failed", self._failures)


def giving_up(finding: str, failures: dict[str, str]) -> DataError:
    label, cause = next(reversed(failures.items()))
    return DataError(
        f"most samples fail, so the loader gives up: {finding}, such as {label}: {cause}"
    )

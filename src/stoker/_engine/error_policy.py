"""What happens to a sample that cannot be read, decoded or transformed.

- Under `on_error="raise"`, the error comes when the sample's batch is due. A bad file gives a
  `stoker.DataError` with the path, the index and the cause. An exception from your own code keeps
  its type, and gains a note that names the sample. The state still points at that batch, so you can
  repair the file and resume. A further `next` goes on with the following batch.
- Under `"skip"`, the sample is left out, so its batch is shorter. A batch with nothing left is left
  out too, unless other ranks have to stay in step. It then gets one replacement sample, which is
  counted in `loader.padding`.
- Under `"replace"`, another sample is loaded instead, with the same random augmentation. The seed,
  the epoch and the position choose it. Under a sampler of yours, it is one of the first 256 that
  the sampler gave in the epoch.

Skipping and replacing warn once, list the samples in `stats()`, and show in `trace`. They give up
with a DataError when over half of the last 1,024 samples, or of a shorter epoch, have failed.

A transient error of the machine or the network, such as `EIO`, `ESTALE`, `EMFILE`, a
ConnectionError or a TimeoutError, is tried three more times in 1.3 s and then raised in every mode.
"""

import time
from bisect import bisect_left
from collections.abc import Iterable, Iterator, Sequence
from typing import Any, Protocol

from stoker._base.errors import DataError, add_note, cause_of, sample_label, transient_error
from stoker._base.seeding import Use, derived
from stoker._engine.assembly import Assembler
from stoker._engine.results import BatchResult
from stoker._sampling.order import BatchIndices
from stoker._sources.source_set import NoLongerCached
from stoker._transforms.buckets import forget_conditioning

_RETRY_SECONDS = (0.05, 0.25, 1.0)
# If half of all samples were bad, this many would fail in a row once in four billion times.
_REPLACEMENT_TRIES = 32


class SampleLoader(Protocol):
    """Loads the samples of one batch. A slot is a sample's place in the batch."""

    def first(self, slot: int) -> Any:
        """Returns the sample that the sampler put in a slot."""

    def again(self, slot: int, index: Any) -> Any:
        """Loads that sample or another one from the start, for the same slot."""

    def name(self, slot: int) -> str:
        """Returns the name of the sample that was tried last, or an empty string."""


class ErrorPolicy:
    """Loads the samples of one batch as `on_error` says, with the generators seeded for each."""

    def __init__(self, assembler: Assembler, step: BatchIndices, samples: SampleLoader) -> None:
        self._assembler = assembler
        self._spec = assembler.spec
        self._step = step
        self._keys = step.keys()
        self._samples = samples
        self._changes: dict[int, Any] = {}
        self._failures: dict[str, str] = {}
        self._is_only_padding = False
        self._was_random = False

    @property
    def has_failures(self) -> bool:
        return bool(self._failures)

    def load(self, slots: Iterable[int]) -> dict[int, Any]:
        """Returns the samples by slot, without those that were skipped."""
        found = {}
        with self._assembler.borrowed_generators():
            for slot in slots:
                try:
                    found[slot] = self._with_retries(slot, self._keys[slot], first=True)
                except Exception as error:
                    if not self._tolerates(slot, self._keys[slot], error):
                        raise
                    self._changes[slot] = None
                    if self._spec.on_error == "replace":
                        found[slot] = self._replacement(slot)
            if self._spec.must_deliver and not (self.kept_slots() or self._step.slots):
                found[0], self._is_only_padding = self._replacement(0), True
        return found

    def kept_slots(self) -> list[int]:
        slots, changes = range(len(self._keys)), self._changes
        return [s for s in slots if changes.get(s, s) is not None] if changes else list(slots)

    def kept_indices(self) -> list[Any]:
        """Returns the indices of the samples in the batch, replacements included."""
        return [self._changes.get(slot, self._keys[slot]) for slot in self.kept_slots()]

    def label(self, row: int) -> str:
        """Names the sample in a row of the batch, from which skipped samples are gone."""
        slot = self.kept_slots()[row]
        return sample_label(self._changes.get(slot, self._keys[slot]), self._samples.name(slot))

    def result(self, batch: Any) -> BatchResult:
        kept, first_repeat = self.kept_slots(), len(self._keys) - self._step.padding
        padding = 1 if self._is_only_padding else len(kept) - bisect_left(kept, first_repeat)
        return BatchResult(
            batch, len(kept), padding, self._changes, self._failures, was_random=self._was_random
        )

    def assembled(self, samples: dict[int, Any]) -> BatchResult:
        """Collates what `load` returned."""
        if not samples:
            return self.result(None)
        return self.result(self._assembler.batch(self._step, [*samples.values()], self.label))

    def _with_retries(self, slot: int, index: Any, first: bool) -> Any:
        for pause in _RETRY_SECONDS:
            try:
                return self._attempt(slot, index, first)
            except Exception as error:
                if transient_error(error):
                    time.sleep(pause)
                elif not isinstance(error.__cause__, NoLongerCached):
                    raise
            first = False
        return self._attempt(slot, index, first)

    def _attempt(self, slot: int, index: Any, first: bool) -> Any:
        self._assembler.seed(seed := self._spec.sample_seed(self._step, slot, index))
        forget_conditioning()
        try:
            sample = self._samples.first(slot) if first else self._samples.again(slot, index)
        except Exception as error:
            label = sample_label(index, self._samples.name(slot))
            if not (isinstance(error, DataError) and label in str(error)):
                add_note(error, f"while loading {label}")
            raise
        if self._spec.fixed_seeds and not self._was_random:
            self._was_random = self._assembler.has_drawn(seed)
        return sample

    def _tolerates(self, slot: int, index: Any, error: Exception) -> bool:
        """Notes the failure, unless it has to be raised."""
        # Skipping after a transient error would make a run's samples depend on the network.
        is_transient = transient_error(error) or isinstance(error.__cause__, NoLongerCached)
        if self._spec.on_error == "raise" or is_transient:
            return False
        cause = error.__cause__ if isinstance(error, DataError) and error.__cause__ else error
        self._failures[sample_label(index, self._samples.name(slot))] = cause_of(cause)
        return True

    def _replacement(self, slot: int) -> Any:
        step, key = self._step, self._step.seed_for(Use.REPLACEMENT, slot)
        pools = [step.replacements, step.bucket.spares] if step.bucket else [step.replacements]
        for index in (index for pool in pools for index in _candidates(pool, key)):
            try:
                sample = self._with_retries(slot, index, first=False)
            except Exception as error:
                if not self._tolerates(slot, index, error):
                    raise
            else:
                self._changes[slot] = index
                return sample
        finding = f"{_REPLACEMENT_TRIES} replacement samples in a row failed to load"
        raise too_many_failures(finding, self._failures)


def _candidates(pool: Sequence[Any], key: int) -> Iterator[Any]:
    # In a small pool, random tries could all miss the few good samples.
    in_turn = len(pool) <= _REPLACEMENT_TRIES
    for attempt in range(_REPLACEMENT_TRIES):
        offset = attempt if in_turn else derived(key, 0, attempt, Use.REPLACEMENT)
        yield pool[(key + offset) % len(pool)]


def too_many_failures(finding: str, failures: dict[str, str]) -> DataError:
    label, cause = next(reversed(failures.items()))
    return DataError(
        f"most samples fail, so the loader gives up: {finding}, such as {label}: {cause}"
    )

"""The one way to make a batch, whichever executor runs it."""

import operator
from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple, Protocol

import torch
from torch.utils.data import Subset

from stoker._base import stopwatch
from stoker._base.errors import add_note, sample_label, transient_error
from stoker._base.indices import checked_indices
from stoker._base.memory import Memory
from stoker._base.seeding import Use
from stoker._base.stopwatch import IN_THE_DATASET, timed
from stoker._codecs.settings import truncated_files_allowed
from stoker._engine import collating
from stoker._engine.assembly import Assembler
from stoker._engine.cache.opened_files import FileCache
from stoker._engine.error_policy import ErrorPolicy
from stoker._engine.images import WorkerImages
from stoker._engine.mixing import mixed_on_host
from stoker._engine.native.fetcher import Locator, NativeFetcher
from stoker._engine.native.threads import NativeThreads
from stoker._engine.plan import BatchSpec, Fetch
from stoker._engine.records import RecordFetcher
from stoker._engine.results import BatchResult, PendingBatch
from stoker._engine.stacking import Stacker
from stoker._engine.streams import StreamFetcher, StreamTask
from stoker._sampling.order import BatchIndices
from stoker._sources.source import replaced_method
from stoker._sources.unwrapping import unwrap_dataset
from stoker._transforms.buckets import forget_conditioning, has_conditioning, resizing_to
from stoker._transforms.lazy.state import Allocator

# A request for one batch.
Task = BatchIndices | StreamTask


class Fetcher(Protocol):
    """Gets the samples of a batch in one way, and has them assembled."""

    def start(self, task: Any) -> PendingBatch: ...


class WorkerResources(NamedTuple):
    """What an executor gives a worker to make its batches with."""

    memory: Memory
    owns_process: bool  # Nothing but this worker runs there.
    dataset: Any
    locate: Locator | None  # Set if the samples come from sources.
    threads: NativeThreads | None  # Set if the core reads those.
    files: FileCache | None  # Set if the files that the user's code opens are cached.
    lend: Allocator | None = None  # Gives memory for the images that go to a collate_fn.


class BatchWorker:
    """Makes batches. They have to be finished on one thread, in the order they were started.

    Starting a batch sets only native threads to work. The user's code runs when it is finished.
    """

    def __init__(self, spec: BatchSpec, fetch: Fetch, resources: WorkerResources) -> None:
        self._output = spec.output
        self._stacker = stacker = Stacker(resources.memory)
        allocate = resources.lend if spec.output.users_collate else stacker.allocate
        self._images = WorkerImages(spec, resources.files, allocate, resources.owns_process)
        runs_dataset = fetch in (Fetch.DATASET, Fetch.STREAM)
        assembler = Assembler(spec, resources.dataset if runs_dataset else None, stacker)
        self._fetcher = _fetcher(fetch, assembler, self._images, resources)
        is_written_whole = fetch is Fetch.TENSORS or (
            fetch is Fetch.NATIVE and spec.plan.stacked_sizes
        )
        self._makes_samples_in_python = spec.calls_users_code or not is_written_whole

    def start(self, task: Task) -> PendingBatch:
        return partial(self._finish, task, self._fetcher.start(task))

    def _finish(self, task: Task, pending: PendingBatch) -> BatchResult:
        bucket = task.bucket if isinstance(task, BatchIndices) else None
        with stopwatch.Collected() as seconds, resizing_to(bucket.size if bucket else None):
            result = self._in_python(task, pending) if self._makes_samples_in_python else pending()
        result.metrics.python_seconds = seconds
        return result

    def _in_python(self, task: Task, pending: PendingBatch) -> BatchResult:
        with self._stacker.batch_of(*self._rows(task)), self._images.in_use():
            result = pending()
        self._images.count_into(result.metrics)
        return result

    def _rows(self, task: Task) -> tuple[int, int]:
        """Returns how many samples are to be stacked here, and how many may be made in place."""
        output = self._output
        if output.collate_fn or not (output.batched and output.collated):
            return 0, 0
        if isinstance(task, BatchIndices):
            return len(task.indices), len(task.indices)
        # A generator still holds its last sample when the batch is collated.
        return output.batch_size or 1, (output.batch_size or 1) - 1


def _fetcher(
    fetch: Fetch, assembler: Assembler, images: WorkerImages, resources: WorkerResources
) -> Fetcher:
    if not fetch.reads_sources:
        return _FETCHERS[fetch](assembler, resources.dataset)
    assert resources.locate is not None
    if resources.threads:
        return NativeFetcher(assembler, images.lazy, resources.threads, resources.locate)
    assert images.lazy is not None
    return RecordFetcher(assembler, images.lazy, resources.locate)


class _NeedsSingleSamples(BaseException):
    """`__getitems__` has run a ResizeToBucket whose crops cannot be matched to the samples."""


class _DatasetFetcher:
    """Calls the dataset's own `__getitem__` or `__getitems__`."""

    def __init__(self, assembler: Assembler, dataset: Any) -> None:
        self._assembler = assembler
        self._dataset = dataset
        self._fetches_batches = assembler.spec.output.batched and _has_own_getitems(dataset)

    def start(self, task: BatchIndices) -> PendingBatch:
        return partial(self._fetch, task)

    def _fetch(self, step: BatchIndices) -> BatchResult:
        with truncated_files_allowed(self._assembler.spec.decoding[0].allow_truncated):
            try:
                if self._fetches_batches:
                    return self._fetch_together(step)
            except _NeedsSingleSamples:
                self._fetches_batches = False
            items = _Items(self._assembler, partial(operator.getitem, self._dataset), step.keys())
            policy = ErrorPolicy(self._assembler, step, items)
            return policy.assembled(policy.load(range(len(step.indices))))

    def _fetch_together(self, step: BatchIndices) -> BatchResult:
        """`__getitems__` may return a finished batch for `collate_fn`, and not a list of samples.

        If it fails, the samples are tried one by one to find those that are bad.
        """
        assembler, dataset, keys = self._assembler, self._dataset, step.keys()
        has_steps = bool(assembler.spec.plan.rest or assembler.spec.works_on_targets)

        def fetch_one(index: Any) -> Any:
            fetched = dataset.__getitems__([index])
            return fetched[0] if has_steps else None

        def fetch_all(indices: list[Any]) -> Any:
            forget_conditioning()
            try:
                with assembler.seeded(step.seed_for(Use.OPENING)):
                    return timed(IN_THE_DATASET, dataset.__getitems__, indices)
            finally:
                if has_conditioning():
                    raise _NeedsSingleSamples

        try:
            fetched = fetch_all(list(keys))
        except Exception as error:
            policy = ErrorPolicy(assembler, step, _Items(assembler, fetch_one, keys))
            samples = policy.load(range(len(keys)))
            if not (policy.has_failures or transient_error(error)):
                add_note(error, f"while loading the samples {keys} together; each loads alone")
                raise
            fetched = fetch_all(policy.kept_indices()) if samples and not has_steps else None
        else:
            policy = ErrorPolicy(assembler, step, _Items(assembler, fetch_one, keys, fetched))
            samples = policy.load(range(len(keys))) if has_steps else {}
        if has_steps or not policy.kept_slots():
            return policy.assembled(samples)
        return policy.result(assembler.batch(step, fetched, policy.label))


class _Items:
    """Loads a dataset's samples by index, unless they have been `fetched` together."""

    def __init__(
        self,
        assembler: Assembler,
        fetch: Callable[[Any], Any],
        keys: list[Any],
        fetched: Any = None,
    ) -> None:
        self._assembler = assembler
        self._fetch = fetch
        self._keys = keys
        self._fetched = fetched

    def first(self, slot: int) -> Any:
        if self._fetched is None:
            return self.again(slot, self._keys[slot])
        return self._assembler.transformed(self._fetched[slot])

    def again(self, slot: int, index: Any) -> Any:
        return self._assembler.transformed(timed(IN_THE_DATASET, self._fetch, index))

    def name(self, slot: int) -> str:
        return ""


def _has_own_getitems(dataset: Any) -> bool:
    # Subset's __getitems__ is only a loop, which would hide the samples from their seeding.
    while isinstance(dataset, Subset) and not replaced_method(dataset, "torch"):
        dataset = dataset.dataset
    return callable(getattr(dataset, "__getitems__", None))


class _ContainerFetcher:
    """Indexes lists, arrays and tensors. There is nothing to seed, and no sample can be bad."""

    def __init__(self, assembler: Assembler, dataset: Any) -> None:
        self._assembler = assembler
        self._dataset = dataset

    def start(self, task: BatchIndices) -> PendingBatch:
        return partial(self._fetch, task)

    def _fetch(self, step: BatchIndices) -> BatchResult:
        keys = step.keys()
        samples = [self._dataset[key] for key in keys]
        batch = self._assembler.batch(step, samples, lambda row: sample_label(keys[row], ""))
        return BatchResult(batch, len(keys), step.padding)


class _TensorFetcher:
    """Gathers the rows of a TensorDataset, or of subsets of one, with one call for each tensor."""

    def __init__(self, assembler: Assembler, dataset: Any) -> None:
        data = unwrap_dataset(dataset)
        assert data.index_map is not None
        self._spec = assembler.spec
        self._tensors = data.leaves[0].dataset.tensors
        self._index_map = data.index_map

    def start(self, task: BatchIndices) -> PendingBatch:
        return partial(self._fetch, task)

    def _fetch(self, step: BatchIndices) -> BatchResult:
        _, rows = self._index_map.resolve(checked_indices(step.indices, self._index_map.size))
        index, spec = torch.from_numpy(rows), self._spec
        parts = [tensor.index_select(0, index.to(tensor.device)) for tensor in self._tensors]
        batch = mixed_on_host(spec, spec.mix, step, collating.formatted(parts, spec.output))
        return BatchResult(batch, len(rows), step.padding)


_FETCHERS: dict[Fetch, Callable[[Assembler, Any], Fetcher]] = {
    Fetch.DATASET: _DatasetFetcher,
    Fetch.STREAM: StreamFetcher,
    Fetch.CONTAINER: _ContainerFetcher,
    Fetch.TENSORS: _TensorFetcher,
}

"""The class that Ray runs on other hosts, and the form in which it answers."""

import errno
import importlib.metadata
import os
import pickle
import socket
import threading
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from stoker._base.errors import printable
from stoker._base.host import instruction_set
from stoker._base.memory import BatchMemory
from stoker._engine.executors.config import WorkerConfig
from stoker._engine.executors.dispatcher import Failure, Outcome
from stoker._engine.executors.pickling import SHARED_BYTES, pickle_result
from stoker._engine.executors.ray import files
from stoker._engine.executors.ray.config import Bytes, ConfigHeader, unpickled_config
from stoker._engine.executors.ray.files import FileStatus
from stoker._engine.native.threads import NativeThreads
from stoker._engine.plan import Fetch
from stoker._engine.results import PendingBatch
from stoker._engine.worker import BatchWorker, WorkerResources
from stoker._sampling.order import BatchIndices
from stoker._sources.source_set import Locations, SourceSet

_SPARE_BATCHES = 4
_NOT_FOUND = {os.strerror(code) for code in (errno.ENOENT, errno.ENOTDIR, errno.EACCES)}


class HostInfo(NamedTuple):
    name: str
    releases: dict[str, str]


class Reply(NamedTuple):
    """An actor's answer to one task."""

    outcome: Outcome
    statuses: list[FileStatus]  # Files for the consumer to compare with its own.
    index_bytes: int | None = None  # The size of the seek index on its host, if it has looked.

    def pieces(self) -> list[Bytes]:
        """Ray copies arrays straight into its store. It would pickle tensors first."""
        return [np.frombuffer(buffer, np.uint8) for buffer in pickle_result(self)]

    @staticmethod
    def from_pieces(pieces: list[Bytes], memory: BatchMemory) -> "Reply":
        """Copies the batch out of Ray's store, which is read-only and would fill up."""
        reply: Reply = pickle.loads(pieces[0].data, buffers=[_copy(p, memory) for p in pieces[1:]])
        return reply


def _copy(piece: Bytes, memory: BatchMemory) -> Bytes | bytearray:
    if len(piece) < SHARED_BYTES:
        return bytearray(piece.data)
    own: Bytes = memory.allocate(len(piece)).numpy()
    np.copyto(own, piece)
    return own


def releases() -> dict[str, str]:
    """Returns the versions of what makes pixels. "2.6.0+cpu" counts as "2.6.0"."""
    names = ("stoker", "torch", "torchvision", "pillow")
    return {name: importlib.metadata.version(name).partition("+")[0] for name in names}


def actor_name(number: int, host: str) -> str:
    return f"Ray actor {number} on {printable(host)}"


class Actor:
    """Ray calls `make` on several threads, so that making and sending batches overlap.

    The user's code stays on one thread, since the generators that it draws from are global, and
    what it opens may be bound to a thread.
    """

    def __init__(self, number: int) -> None:
        self._number = number
        self._name = actor_name(number, socket.gethostname())
        self._python_thread = ThreadPoolExecutor(1, "stoker-python")
        self._lock = threading.Lock()
        self._configured: tuple[ConfigHeader, _CheckedWorker] | None = None

    def host_info(self) -> HostInfo:
        return HostInfo(socket.gethostname(), releases())

    def make(self, header: ConfigHeader, step: bytes, *config: Bytes) -> list[Bytes]:
        """Returns the user's errors too, so whatever Ray raises is a fault of the cluster."""
        try:
            with self._lock:
                finish = self._worker(header, config).start(pickle.loads(step))
                pieces = self._python_thread.submit(lambda: finish().pieces())
            return pieces.result()
        except Exception as error:
            return Reply(Failure.of(error, self._name), files.of_error(error)).pieces()

    def _worker(self, header: ConfigHeader, config: Sequence[Bytes]) -> "_CheckedWorker":
        if self._configured is None or not header.is_served_by(self._configured[0]):
            self._configured = None  # Otherwise the old dataset and the new would both be held.
            worker = self._python_thread.submit(self._new_worker, header, config).result()
            self._configured = header, worker
        return self._configured[1]

    def _new_worker(self, header: ConfigHeader, pieces: Sequence[Bytes]) -> "_CheckedWorker":
        config, source_set = unpickled_config(header, pieces)
        config.apply(self._number, header.first_seed, BatchMemory(False, _SPARE_BATCHES))
        return _CheckedWorker(config, source_set, header.threads, self._name)


class _CheckedWorker:
    """A BatchWorker that also reports how this host sees the files of each batch."""

    def __init__(
        self, config: WorkerConfig, source_set: SourceSet | None, threads: int, name: str
    ) -> None:
        # This host's CPU may not be the consumer's. All instruction sets give the same bytes.
        self._spec = spec = replace(config.spec, simd=instruction_set())
        self._dataset = config.dataset
        self._source_set = source_set
        self._name = name
        self._is_new = True
        self._retried = _Retried()
        memory, renderer = BatchMemory(False, _SPARE_BATCHES), None
        if config.fetch is Fetch.NATIVE:
            renderer = NativeThreads(spec, threads, memory, None)
        locate = partial(_locate, source_set, self._retried) if source_set else None
        resources = WorkerResources(memory, True, config.dataset, locate, renderer, None)
        self._worker = BatchWorker(spec, config.fetch, resources)

    def start(self, step: BatchIndices) -> Callable[[], Reply]:
        """Sets the native threads to work, while an earlier batch is being finished and sent."""
        if self._source_set and self._source_set.has_users_source and self._spec.calls_users_code:
            # Starting such a batch runs the user's source, which has to wait its turn.
            return partial(self._reply, step, lambda: self._worker.start(step)())
        return partial(self._reply, step, self._worker.start(step))

    def _reply(self, step: BatchIndices, pending: PendingBatch) -> Reply:
        keys, self._retried.indices = step.keys(), []
        try:
            result = pending()
        except Exception as error:
            statuses = files.of_error(error) + self._statuses(keys) + self._missed_by_user(keys[:1])
            return Reply(Failure.of(error, self._name), statuses)
        is_first, self._is_new = self._is_new, False
        failed = [keys[slot] for slot in result.changes]
        # The first sample shows up a host with an old copy of the data, on which nothing fails.
        statuses = self._statuses(failed + keys[:1])
        if _NOT_FOUND.intersection(result.failures.values()):
            statuses += self._missed_by_user(failed)
        index = self._spec.index if is_first or result.metrics.index_misses else None
        return Reply(result, statuses, index.stored_bytes() if index else None)

    def _statuses(self, keys: list[Any]) -> list[FileStatus]:
        if self._source_set is None:
            return []
        return files.of_samples(self._source_set, keys + (self._retried.indices or []))

    def _missed_by_user(self, keys: list[Any]) -> list[FileStatus]:
        """Loads samples again, since only their errors show which files the user's code wanted."""
        source_set = self._source_set
        if self._spec.on_error == "raise" or (source_set and not source_set.has_users_source):
            return []
        statuses = []
        for key in keys:
            try:
                if source_set is None:
                    self._dataset[key]
                else:
                    source, row = source_set.locate([key]).place(0)
                    source.record(row)
            except Exception as error:
                statuses += files.of_error(error)
        return statuses


class _Retried(threading.local):
    """The samples that were located while a batch was being finished, such as replacements."""

    indices: list[Any] | None = None  # None on the threads that only start batches.


def _locate(source_set: SourceSet, retried: _Retried, indices: Any) -> Locations:
    if retried.indices is not None and len(indices) == 1:
        retried.indices.extend(indices)
    return source_set.locate(indices)

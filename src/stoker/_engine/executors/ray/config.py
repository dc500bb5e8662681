"""Pickles what an actor needs for an epoch, so that indices are enough to ask it for a batch."""

import contextlib
import hashlib
import io
import mmap
import os
import pickle
import sys
from collections.abc import Sequence
from typing import Any, NamedTuple

import cloudpickle
import numpy as np
from numpy.typing import NDArray

from stoker._base.errors import cause_of
from stoker._base.names import step_name
from stoker._engine.executors.config import EpochSetup, WorkerConfig
from stoker._sources.arrays import Arrays, pixels_of
from stoker._sources.source_set import SourceSet
from stoker._storage.cache.folder import cache_folder

Bytes = NDArray[np.uint8]


class Piece(NamedTuple):
    """A part of a pickled config. One whose digest has not changed is not sent again."""

    digest: bytes
    data: Bytes


class ConfigHeader(NamedTuple):
    """Comes with every task, and tells an actor whether the config that it has will do."""

    digests: tuple[bytes, ...]
    edition: int  # A later one asks for fresh copies of the user's objects, changed or not.
    first_seed: int
    threads: int
    # These two give relative paths and the names of modules their meaning.
    directory: str
    module_paths: tuple[str, ...]

    def is_served_by(self, other: "ConfigHeader") -> bool:
        return self.digests == other.digests and self.edition <= other.edition


def pickled_config(setup: EpochSetup) -> list[Piece]:
    """Returns the pickle, and then each array of pixels, which the actors of a node share."""
    config, source_set = WorkerConfig.of(setup), setup.plan.source_set
    try:
        buffers = _pickled((config, source_set), source_set)
    except Exception as error:
        part = _unpicklable_part(config, setup.plan.dataset)
        raise TypeError(
            f"executor has to send {part} to the actors, and it cannot be pickled: "
            f"{cause_of(error)}; open files and connections on first use instead"
        ) from error
    return [Piece(hashlib.sha256(b).digest(), np.frombuffer(b, np.uint8)) for b in buffers]


def unpickled_config(
    header: ConfigHeader, pieces: Sequence[Bytes]
) -> tuple[WorkerConfig, SourceSet | None]:
    # The folder may not exist on this host. If a file then cannot be found, that is reported.
    with contextlib.suppress(OSError):
        os.chdir(header.directory)
    sys.path += [path for path in header.module_paths if path not in sys.path]
    config, source_set = pickle.loads(pieces[0].data, buffers=pieces[1:])
    return config, source_set


def _pickled(value: Any, source_set: SourceSet | None) -> list[memoryview]:
    sources = source_set.sources if source_set else ()
    pixels = {id(pixels_of(source)) for source in sources if isinstance(source, Arrays)}
    file, shared = io.BytesIO(), list[pickle.PickleBuffer]()
    _ConfigPickler(file, pixels, shared).dump(value)
    return [file.getbuffer(), *(buffer.raw() for buffer in shared)]


def _unpicklable_part(config: WorkerConfig, dataset: Any) -> str:
    spec = config.spec
    steps = [step for plan in spec.plans for step in plan.steps]
    parts = [
        *((f"the transform {step_name(step)}", step) for step in steps),
        ("target_transform", spec.target_transforms),
        ("sample_hook", spec.sample_hook),
        ("collate_fn", spec.output.collate_fn),
        ("worker_init_fn", config.init),
        ("mix", spec.mix),
    ]
    for name, part in parts:
        try:
            _pickled(part, None)
        except Exception:
            return name
    return f"the dataset ({type(dataset).__name__})"


class _ConfigPickler(cloudpickle.Pickler):  # type: ignore[misc]
    """Shares only pixels. What Ray shares is read-only, and the user's code may write."""

    def __init__(
        self, file: io.BytesIO, pixels: set[int], shared: list[pickle.PickleBuffer]
    ) -> None:
        super().__init__(file, 5, lambda buffer: not (shared and buffer is shared[-1]))
        self._pixels = pixels
        self._shared = shared

    def reducer_override(self, value: Any) -> Any:
        if type(value) in (np.ndarray, np.memmap) and (whole := _users_map(value)) is not None:
            start = whole.offset + value.ctypes.data - whole.ctypes.data
            return _mapped, (whole.filename, start, value.shape, value.dtype, value.strides)
        if id(value) in self._pixels:
            axes = np.argsort([-stride for stride in value.strides], kind="stable")
            dense = np.ascontiguousarray(value.transpose(axes))  # This seldom copies.
            self._shared.append(buffer := pickle.PickleBuffer(dense.reshape(-1).data))
            return _pixels, (buffer, dense.shape, np.argsort(axes).tolist())
        return super().reducer_override(value)


def _users_map(array: Any) -> "np.memmap[Any, Any] | None":
    """Returns the map of which an array is a view, if its file has the same bytes."""
    if array.size == 0:
        return None
    while isinstance(array.base, np.ndarray):
        array = array.base
    if not (isinstance(array, np.memmap) and isinstance(array.base, mmap.mmap)):
        return None
    if array.mode == "c" or not (array.filename and os.path.isfile(array.filename)):
        return None
    if str(array.filename).startswith(os.path.join(cache_folder(""), "")):
        return None
    if array.flags.writeable:
        array.flush()
    return array


def _mapped(path: str, start: int, shape: Any, dtype: Any, strides: Any) -> NDArray[Any]:
    return np.ndarray(shape, dtype, np.memmap(path, np.uint8, "r"), start, strides)


def _pixels(buffer: Any, shape: Any, axes: list[int]) -> Bytes:
    return np.frombuffer(buffer, np.uint8).reshape(shape).transpose(axes)

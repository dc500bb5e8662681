"""All that an actor needs for a loop, so that a step is enough to ask it for a batch."""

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
from stoker._engine.processes.setup import Setup
from stoker._engine.work import Work
from stoker._sources.arrays import Arrays, pixels_of
from stoker._sources.source_set import SourceSet
from stoker._storage.cache.folder import cache_folder

Bytes = NDArray[np.uint8]


class Piece(NamedTuple):
    """Of a pickled brief. One whose digest has not changed is not sent again."""

    digest: bytes
    data: Bytes


class Heading(NamedTuple):
    """Comes with every step, and tells an actor whether the brief that it has will do."""

    digests: tuple[bytes, ...]
    edition: int  # A later one asks for fresh copies of the user's objects, changed or not.
    seed: int  # of actor 0
    threads: int
    directory: str
    module_paths: tuple[str, ...]

    def is_served_by(self, other: "Heading") -> bool:
        return self.digests == other.digests and self.edition <= other.edition


def surroundings() -> tuple[str, tuple[str, ...]]:
    """What gives relative paths and the names of modules their meaning in this process."""
    return os.getcwd(), tuple(map(os.path.abspath, sys.path))


def pickled_brief(work: Work, actors: int) -> list[Piece]:
    """The pickle, and then each array of pixels, which the actors of a node share."""
    setup = Setup.of(work, actors, seed=0)
    try:
        buffers = _pickled((setup, work.source_set), work.source_set)
    except Exception as error:
        raise TypeError(
            f"executor has to send {_unpicklable_part(work, setup)} to the actors, and it cannot "
            f"be pickled: {cause_of(error)}; open files and connections on first use instead"
        ) from error
    return [Piece(hashlib.sha256(b).digest(), np.frombuffer(b, np.uint8)) for b in buffers]


def opened_brief(heading: Heading, pieces: Sequence[Bytes]) -> tuple[Setup, SourceSet | None]:
    with contextlib.suppress(OSError):  # Nothing may depend on it; if a file does, that is told.
        os.chdir(heading.directory)
    sys.path += [path for path in heading.module_paths if path not in sys.path]
    setup, source_set = pickle.loads(pieces[0].data, buffers=pieces[1:])
    return setup, source_set


def _pickled(value: Any, source_set: SourceSet | None) -> list[memoryview]:
    sources = source_set.sources if source_set else ()
    pixels = {id(pixels_of(source)) for source in sources if isinstance(source, Arrays)}
    file, shared = io.BytesIO(), list[pickle.PickleBuffer]()
    _BriefPickler(file, pixels, shared).dump(value)
    return [file.getbuffer(), *(buffer.raw() for buffer in shared)]


def _unpicklable_part(work: Work, setup: Setup) -> str:
    recipe = setup.recipe
    steps = [step for plan in recipe.plans for step in plan.steps]
    parts = [
        *((f"the transform {step_name(step)}", step) for step in steps),
        ("target_transform", recipe.target_transforms),
        ("sample_hook", recipe.sample_hook),
        ("collate_fn", recipe.output.collate_fn),
        ("worker_init_fn", setup.init),
        ("mix", recipe.mix),
    ]
    for name, part in parts:
        try:
            _pickled(part, None)
        except Exception:
            return name
    return f"the dataset ({type(work.dataset).__name__})"


class _BriefPickler(cloudpickle.Pickler):  # type: ignore[misc]
    """What Ray shares is read-only. So only pixels are shared: the user's code may write."""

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
            dense = np.ascontiguousarray(value.transpose(axes))  # as a rule without a copy
            self._shared.append(buffer := pickle.PickleBuffer(dense.reshape(-1).data))
            return _pixels, (buffer, dense.shape, np.argsort(axes).tolist())
        return super().reducer_override(value)


def _users_map(array: Any) -> "np.memmap[Any, Any] | None":
    """The map of which an array is a view, if another host could find the same in its file."""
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

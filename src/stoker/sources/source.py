"""What a source is."""

import os
from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import Any, NamedTuple, Protocol, TypeGuard, runtime_checkable

import numpy as np
from numpy.typing import NDArray

FilePath = str | bytes


class Record(NamedTuple):
    """One sample before any transform.

    `image` is the bytes of an image file, or H x W x 3 uint8 pixels. A `target` of None is
    delivered as -1. `name` appears in errors and traces.
    """

    image: bytes | NDArray[np.uint8]
    target: Any = None
    name: str = ""


@runtime_checkable
class Source(Protocol):
    """Any object with these two methods feeds the native pipeline."""

    def __len__(self) -> int: ...

    def record(self, index: int) -> Record: ...


def is_source(dataset: object) -> TypeGuard[Source]:
    return hasattr(dataset, "__len__") and callable(getattr(dataset, "record", None))


class FileSource(ABC):
    """A source with a file for each sample, which the core can then read by itself."""

    root: str

    @abstractmethod
    def __len__(self) -> int: ...

    @abstractmethod
    def locate(self, indices: Sequence[int]) -> tuple[list[FilePath], list[Any]]:
        """The paths and the targets of some samples."""

    def name(self, index: int) -> str:
        (path,), _ = self.locate([range(len(self))[index]])
        return os.fsdecode(path)

    def record(self, index: int) -> Record:
        (path,), (target,) = self.locate([range(len(self))[index]])
        return Record(read_file(path), target, os.fsdecode(path))


class SampleList(FileSource):
    """Reads the `samples` of someone's data set, so it costs no memory and sees later edits."""

    def __init__(self, holder: Any, root: str | os.PathLike[str]) -> None:
        self._holder = holder
        self.root = os.fspath(root)

    def __len__(self) -> int:
        return len(self._holder.samples)

    def locate(self, indices: Sequence[int]) -> tuple[list[FilePath], list[Any]]:
        samples = [self._holder.samples[i] for i in indices]
        return [path for path, _ in samples], [target for _, target in samples]


def read_file(path: FilePath) -> bytes:
    with open(path, "rb", opener=_open_without_blocking) as file:
        return file.read() or b""


def _open_without_blocking(path: str, flags: int) -> int:
    """A pipe under an image's name then reads as empty, instead of hanging."""
    return os.open(path, flags | os.O_NONBLOCK)

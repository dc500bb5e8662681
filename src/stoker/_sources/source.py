"""The Source protocol, what a dataset applies to its samples by itself, and use from threads."""

import inspect
import os
import threading
import weakref
from collections.abc import Iterator
from types import FunctionType
from typing import Any, NamedTuple, Protocol, TypeGuard, runtime_checkable

import numpy as np

from stoker._base.errors import reading
from stoker._base.names import package_of
from stoker._sources.torch_dataset import Dataset
from stoker._storage.local import read_file

# A source may be built on one of their classes, whose methods then say nothing about samples.
_CONTAINER_PACKAGES = ("builtins", "collections", "numpy", "pandas", "polars", "pyarrow")


class Record(NamedTuple):
    """One sample before any transform, as a `Source` gives it.

    Attributes:
        image: The bytes of an image file, the path of a local one as a `str` or a `Path`, or
            H x W x 3 uint8 pixels in a NumPy array.
        target: Anything. None is delivered as -1. Boxes, masks and keypoints in it, as
            torchvision's `tv_tensors`, move with the image.
        name: What errors and traces call the sample. For a path, that is the default.
    """

    image: Any
    target: Any = None
    name: str = ""


@runtime_checkable
class Source(Protocol):
    """Gives a `Record` for each index, and leaves decoding and transforms to the core.

    Any object with these two methods is a source; it needs no base class. The loader calls `record`
    in its own process, one call at a time, so a source may share a file handle or a buffer. It
    copies what it is given. For a list of files, `stoker.sources.Files` is faster, since the core
    then reads them too.

    If the class also has a `__getitem__`, the loader calls that and not `record`, since it may do
    more. To use the native path, remove it, and pass your transform to the loader.
    """

    def __len__(self) -> int: ...

    def record(self, index: int) -> Record: ...


def is_source(dataset: object) -> TypeGuard[Source]:
    return hasattr(dataset, "__len__") and callable(getattr(dataset, "record", None))


def makes_own_samples(dataset: object) -> bool:
    """Whether a dataset has code for making samples, which a `record` method must not replace."""
    owner = next((kind for kind in type(dataset).__mro__ if "__getitem__" in vars(kind)), Dataset)
    has_getitem = owner is not Dataset and package_of(owner) not in _CONTAINER_PACKAGES
    return has_getitem or bool(inspect.getattr_static(dataset, "__getitems__", None))


def is_original(function: object, package: str, name: str) -> bool:
    """Whether this is a package's own function of that name, and not a patch or a wrapper.

    `functools.wraps` copies a function's `__module__` and `__name__`, but not its code or globals.
    """
    return (
        type(function) is FunctionType
        and function.__code__.co_name == name
        and function.__globals__.get("__name__", "").partition(".")[0] == package
    )


def replaced_method(dataset: object, package: str, *others: str) -> str | None:
    """Returns the name of a method for loading samples that is no longer the package's own."""
    for name in ("__getitem__", "__getitems__", *others):
        method = inspect.getattr_static(dataset, name, None)
        if method is not None and not is_original(method, package, name):
            return name
    return None


def own_transform(dataset: object, name: str) -> Any:
    """Returns a dataset's `transform` or `target_transform`, or None. A DataFrame's is neither."""
    found = getattr(dataset, name, None)
    is_a_tables = inspect.ismethod(found) and package_of(found) in _CONTAINER_PACKAGES
    return None if is_a_tables else found


def with_own_transforms(dataset: object, image: Any, target: Any) -> tuple[Any, Any]:
    """Applies a dataset's `transform` and `target_transform` to a sample, as the loader does."""
    from stoker._base.fields import Fields, fields_in
    from stoker._base.paired import apply_paired

    declared = getattr(dataset, "fields", None)  # A second image is no field by its type alone.
    for step in _steps(own_transform(dataset, "transform")):
        if fields_in(target) or (isinstance(declared, Fields) and declared):
            image, target = apply_paired(step, image, target)
        else:
            image = step(image)
    for step in _steps(own_transform(dataset, "target_transform")):
        target = step(target)
    return image, target


def _steps(transform: Any) -> Iterator[Any]:
    if isinstance(transform, list | tuple):
        for step in transform:
            yield from _steps(step)
    elif transform is not None:
        yield transform


class SerialSource:
    """Calls `record` one at a time, since a source may share a file handle or a buffer."""

    def __init__(self, inner: Source) -> None:
        self.inner = inner
        # One for each process: a forked child could inherit a lock that is held for ever.
        self._locks: dict[int, threading.Lock] = {}

    def __reduce__(self) -> tuple[Any, ...]:
        return serial, (self.inner,)

    def __len__(self) -> int:
        return len(self.inner)

    def record(self, index: int) -> Record:
        with self._locks.setdefault(os.getpid(), threading.Lock()):
            record = self.inner.record(index)
            if not all(hasattr(record, field) for field in Record._fields):
                kind = type(self.inner).__name__
                raise TypeError(
                    f"{kind}.record must return a stoker.Record, not {type(record).__name__}"
                )
            target = -1 if record.target is None else record.target
            image, name = _own_copy(record.image), record.name
        if not isinstance(image, str | os.PathLike):
            return Record(image, target, name)
        path = os.fsdecode(image)
        with reading(f"{name} ({path})" if name and name != path else path):
            return Record(read_file(path), target, name or path)


_in_use: "weakref.WeakValueDictionary[int, SerialSource]" = weakref.WeakValueDictionary()


def serial(source: Source) -> SerialSource:
    """Returns the wrapper that all users of a source share, such as the loaders of its parts."""
    return _in_use.setdefault(id(source), SerialSource(source))


def _own_copy(image: Any) -> Any:
    if isinstance(image, np.ndarray):
        return image.copy()
    return bytes(image) if isinstance(image, bytearray | memoryview) else image

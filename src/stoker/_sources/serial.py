"""Lets many threads use a source that was written for one."""

import os
import threading
import weakref
from typing import Any

import numpy as np

from stoker._sources.source import Record, Source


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
            return Record(_own_copy(record.image), target, record.name)


_in_use: "weakref.WeakValueDictionary[int, SerialSource]" = weakref.WeakValueDictionary()


def serial(source: Source) -> SerialSource:
    """Returns the wrapper that all users of a source share, such as the loaders of its parts."""
    return _in_use.setdefault(id(source), SerialSource(source))


def _own_copy(image: Any) -> Any:
    if isinstance(image, np.ndarray):
        return image.copy()
    return bytes(image) if isinstance(image, bytearray | memoryview) else image

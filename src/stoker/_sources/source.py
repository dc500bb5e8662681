"""What a source is."""

from typing import Any, NamedTuple, Protocol, TypeGuard, runtime_checkable

import numpy as np
from numpy.typing import NDArray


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

"""The C++ core. Sizes are (height, width)."""

import enum
from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

def instruction_sets() -> list[str]:
    """Those that this CPU runs, fastest first."""

def shuffled(size: int, seed: int, epoch: int, start: int, stop: int, /) -> list[int]:
    """The indices at positions `start` to `stop` of an epoch's permutation."""

def python_seed(seed: int, epoch: int, position: int, use: int, /) -> int: ...

class Filter(enum.Enum):
    bilinear = 0
    bicubic = 1

class Plan:
    def __init__(self) -> None: ...
    def add_random_resized_crop(
        self,
        size: tuple[int, int],
        scale: tuple[float, float],
        ratio: tuple[float, float],
        filter: Filter,
        /,
    ) -> None: ...
    def add_resize(self, size: tuple[int, int], filter: Filter, /) -> None: ...
    def add_resize_shorter_side(
        self, side: int | None, max_side: int | None, filter: Filter, /
    ) -> None: ...
    def add_center_crop(self, size: tuple[int, int], /) -> None: ...
    def add_random_flip(self, horizontal: bool, probability: float, /) -> None: ...
    def set_channels_last(self, last: bool, /) -> None: ...
    def set_table(self, table: bytes, mean: Sequence[float], std: Sequence[float], /) -> None:
        """`table` holds 3 x 256 output items; the others are a guess at how it was made."""

    @property
    def has_formula(self) -> bool:
        """Whether the guess was right, so that the table can be computed instead of looked up."""

    def draws(
        self, seed: int, epoch: int, position: int, size: tuple[int, int], /
    ) -> list[tuple[tuple[int, int, int, int], bool]]:
        """For each op, its crop (top, left, height, width) and whether it flipped."""

class Batch:
    def __init__(
        self,
        plan: Plan,
        seed: int,
        epoch: int,
        position: int,
        paths: list[str | bytes],
        output: NDArray[np.uint8],
        /,
    ) -> None:
        """The caller keeps `output` alive. If it is empty, samples are kept for `take_loose`."""

    def take_loose(self, slot: int, /) -> tuple[NDArray[np.uint8], tuple[int, int]]: ...
    def is_stale(self) -> bool: ...
    @property
    def index_hits(self) -> int: ...
    @property
    def index_misses(self) -> int: ...
    @property
    def stage_seconds(self) -> dict[str, float]: ...

class WorkQueue:
    def __init__(self) -> None: ...
    def submit(self, batch: Batch, /) -> None:
        """Tickets count up from 0. The caller keeps the batch alive for the workers."""

    def wait_for(self, ticket: int, seconds: float, /) -> bool: ...
    def stop(self) -> None: ...

class IndexStore:
    def __init__(self, simd: str, stem: str, samples: int, budget: int, /) -> None: ...
    @property
    def problem(self) -> str: ...

class Worker:
    def __init__(
        self, queue: WorkQueue, store: IndexStore, simd: str, max_pixels: int, /
    ) -> None: ...
    def run(self, wait: bool, /) -> tuple[int, int] | None:
        """Works until a sample needs Python, and returns its ticket and slot."""

    def supply_bytes(self, encoded: bytes, /) -> bool: ...
    def supply_pixels(self, pixels: NDArray[np.uint8], /) -> None: ...
    def skip(self) -> None: ...
    @property
    def declined(self) -> str: ...

"""The C++ core. Sizes are (height, width)."""

from typing import Any, overload

import numpy as np
import torch
from numpy.typing import NDArray

from stoker.native.mixing import Mix
from stoker.native.program import Program

_Bytes = NDArray[np.uint8]
_Image = tuple[_Bytes, int, int]  # its bytes, height and width

def instruction_sets() -> list[str]:
    """Those that this CPU runs, fastest first."""

def shuffle_into(
    indices: NDArray[np.int64], size: int, seed: int, epoch: int, start: int, /
) -> None:
    """Writes an epoch's permutation from position `start` on."""

def python_seed(seed: int, epoch: int, position: int, use: int, /) -> int: ...

class Plan:
    def __init__(self, program: Program, /) -> None: ...
    @property
    def has_formula(self) -> bool:
        """Whether the first view's table can be computed instead of looked up."""

    def draws(
        self,
        seed: int,
        epoch: int,
        start: int,
        slot: int,
        batch_size: int,
        size: tuple[int, int],
        /,
    ) -> list[tuple[str, dict[str, Any]]]: ...

class Runner:
    def __init__(self, simd: str, /) -> None: ...
    def run(self, plan: Plan, seed: int, pixels: _Bytes, /) -> list[_Image]:
        """The views of one H x W x C image."""

class Mixing:
    """The draws for one batch."""

    def __init__(
        self, mix: Mix, seed: int, epoch: int, start: int, count: int, size: tuple[int, int], /
    ) -> None: ...
    @property
    def partners(self) -> list[int]: ...
    @property
    def shares(self) -> list[float]: ...
    def box(self, slot: int, /) -> tuple[int, int, int, int] | None:
        """Top, left, height and width, if the sample is cut."""

    def apply(
        self, simd: str, images: _Bytes, dtype: torch.dtype, channels: int, channels_last: bool, /
    ) -> None: ...

class Batch:
    """The caller keeps `outputs` alive. If there are none, samples are kept for `take_loose`."""

    @overload
    def __init__(
        self,
        plan: Plan,
        seed: int,
        epoch: int,
        start: int,
        outputs: list[_Bytes],
        paths: list[str | bytes],
        /,
    ) -> None: ...
    @overload
    def __init__(
        self,
        plan: Plan,
        seed: int,
        epoch: int,
        start: int,
        outputs: list[_Bytes],
        images: _Bytes,
        indices: NDArray[np.int64],
        /,
    ) -> None: ...
    def mix_when_done(self, mixing: Mixing, /) -> None: ...
    def take_loose(self, slot: int, view: int, /) -> _Image: ...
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
        self, queue: WorkQueue, store: IndexStore | None, simd: str, max_pixels: int, /
    ) -> None: ...
    def run(self, wait: bool, /) -> tuple[int, int] | None:
        """Works until a sample needs Python, and returns its ticket and slot."""

    def supply_bytes(self, encoded: bytes, /) -> bool: ...
    def supply_pixels(self, pixels: NDArray[np.uint8], /) -> None: ...
    def skip(self) -> None: ...
    @property
    def declined(self) -> str: ...

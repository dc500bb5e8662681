"""The C++ core. Sizes are (height, width)."""

from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from stoker.native.mixing import Mix
from stoker.native.program import Program

_Bytes = NDArray[np.uint8]
_Indices = NDArray[np.int64]
_Image = tuple[_Bytes, int, int]  # its bytes, height and width

def instruction_sets() -> list[str]:
    """Those that this CPU runs, fastest first."""

def shuffle_in_place(places: _Indices, size: int, seed: int, epoch: int, /) -> None:
    """Replaces each place by what an epoch's permutation has there."""

def draw_uniform(places: _Indices, to: NDArray[np.float64], seed: int, epoch: int, /) -> None:
    """Writes the number in [0, 1) that an epoch has at each place."""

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
    def __init__(self, simd: str, store: IndexStore | None, max_pixels: int, /) -> None: ...
    def run(self, plan: Plan, seed: int, pixels: _Bytes, /) -> list[_Image]:
        """The views of one H x W x C image."""

    def sealed_index(self, encoded: bytes, /) -> bytes: ...
    def decode(self, plan: Plan, seed: int, encoded: bytes, /) -> list[_Image] | None:
        """The views of one JPEG; None if the fast decoder declines it."""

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

class Inputs:
    def __init__(self, count: int, /) -> None: ...
    def set_files(self, plan: Plan, slots: _Indices, paths: list[str | bytes], /) -> None:
        """Python will be asked for a sample whose path is empty."""

    def set_spans(self, slots: _Indices, spans: _Indices, /) -> None:
        """Narrows files to a part of each: offset, length, size, checksum, framing and stamp."""

    def set_pixels(
        self, plan: Plan, slots: _Indices, images: _Bytes, rows: _Indices, /
    ) -> None: ...

class Batch:
    """The caller keeps `outputs` alive. If there are none, samples are kept for `take_loose`."""

    def __init__(
        self,
        inputs: Inputs,
        outputs: list[_Bytes],
        seed: int,
        epoch: int,
        position: int,
        slot: int,
        batch_size: int,
        /,
    ) -> None:
        """`position` and `slot` are those of the first input."""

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
        self,
        queue: WorkQueue,
        store: IndexStore | None,
        simd: str,
        max_pixels: int,
        exif_orientation: bool,
        /,
    ) -> None: ...
    def run(self, wait: bool, /) -> tuple[int, int] | None:
        """Works until a sample needs Python, and returns its ticket and slot."""

    def supply_bytes(self, encoded: bytes, /) -> bool: ...
    def supply_pixels(self, pixels: NDArray[np.uint8], /) -> None: ...
    def skip(self) -> None: ...
    @property
    def declined(self) -> str: ...

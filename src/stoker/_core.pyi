"""The C++ core. Sizes are (height, width)."""

from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from stoker._transforms.native.graph import NativeGraph
from stoker._transforms.native.mixing import Mix

_Bytes = NDArray[np.uint8]
_Indices = NDArray[np.int64]
_Floats = NDArray[np.float32]
_Image = tuple[_Bytes, int, int]  # its bytes, height and width

def instruction_sets() -> list[str]:
    """Those that this CPU runs, fastest first."""

def shuffle_in_place(places: _Indices, size: int, seed: int, epoch: int, /) -> None:
    """Replaces each place by what an epoch's permutation has there."""

def unshuffle_in_place(items: _Indices, size: int, seed: int, epoch: int, /) -> None:
    """Replaces each item by its place in an epoch's permutation."""

def draw_uniform(places: _Indices, to: NDArray[np.float64], seed: int, epoch: int, /) -> None:
    """Writes the number in [0, 1) that an epoch has at each place."""

def python_seed(seed: int, epoch: int, position: int, use: int, /) -> int: ...

class Plan:
    def __init__(self, program: NativeGraph, /) -> None: ...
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

class Redrawn:
    """The draws of some samples. Each has a position, a slot, and its image's height and width."""

    def __init__(
        self, plan: Plan, seed: int, epoch: int, batch_size: int, samples: _Indices, /
    ) -> None: ...
    def move(
        self, sample: int, corners: _Floats, clamps: bool, first: int, stop: int, /
    ) -> tuple[int, int]:
        """Moves boxes in place through a range of ops, and returns the size after those."""

    def geometry(self, sample: int, /) -> list[dict[str, Any]]:
        """The sample's drawn crops, resizes, flips and warps, in order."""

    def patches(self, simd: str, view: int, /) -> tuple[_Indices, _Floats]: ...

class Matcher:
    def __init__(self, anchors: _Floats, /) -> None: ...
    def __len__(self) -> int: ...
    def match(
        self, boxes: _Floats, high: float, low: float, keeps_best: bool, to: _Indices, /
    ) -> None: ...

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
        self, plan: Plan, slots: _Indices, images: _Bytes, rows: _Indices, mapped: bool, /
    ) -> None: ...
    def set_upright(self, slots: _Indices, /) -> None:
        """After all the inputs: has these images turned as their EXIF orientation says."""

    def set_marks(self, marks: _Indices, /) -> None:
        """After all the inputs: each one's number in the cache, its tag, and if it is watched."""

    def set_positions(self, positions: _Indices, /) -> None: ...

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
    def image_sizes(self) -> _Indices: ...
    def notes(self) -> dict[int, bytes]: ...
    @property
    def counts(self) -> tuple[int, int, int, int]:
        """The hits and the misses of the index, and then of the cache."""

    @property
    def stage_seconds(self) -> dict[str, float]: ...

class WorkQueue:
    def __init__(self) -> None: ...
    def submit(self, batch: Batch, /) -> None:
        """Tickets count up from 0. The caller keeps the batch alive for the workers."""

    def wait_for(self, ticket: int, seconds: float, /) -> bool: ...
    @property
    def first_unfinished(self) -> int: ...
    def stop(self) -> None: ...

class IndexStore:
    def __init__(self, simd: str, stem: str, samples: int, budget: int, /) -> None: ...
    @property
    def problem(self) -> str: ...

UNREACHABLE: int
CHECKSUM_BLOCK: int

def file_version(inode: int, size: int, modified_ns: int, changed_ns: int, /) -> int: ...
def version_at(path: str | bytes, /) -> int: ...
def block_checksums(key: int, first_block: int, data: bytes, /) -> bytes: ...
def read_checksummed(
    descriptor: int, file_size: int, key: int, offset: int, length: int, /
) -> bytes | None: ...

class CacheStore:
    @staticmethod
    def open(
        simd: str,
        path: str,
        mapped: bool,
        token: int,
        numbers: int,
        max_bytes: int,
        max_records: int,
        /,
    ) -> CacheStore: ...
    def holds(self, numbers: _Indices, /) -> list[bool]: ...
    def find(self, number: int, /) -> _Bytes | None:
        """It must not be written to."""

    def put(self, number: int, parts: list[_Bytes], /) -> None: ...
    def drop(self, number: int, /) -> None: ...
    def has_room(self, size: int, /) -> bool: ...
    @property
    def bytes(self) -> int: ...
    @property
    def records(self) -> int: ...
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
        cache: CacheStore | None,
        level: int,
        max_record_bytes: int,
        /,
    ) -> None: ...
    def run(self, wait: bool, /) -> tuple[int, int] | None:
        """Works until a sample needs Python, and returns its ticket and slot."""

    def supply_bytes(self, encoded: bytes, /) -> bool: ...
    def supply_pixels(self, pixels: _Bytes, file: bytes, /) -> None:
        """`file` is what they were decoded from, or empty."""

    def set_note(self, note: bytes | None, /) -> None:
        """For the cache to keep with the sample. With None it keeps neither."""

    @property
    def has_missed(self) -> bool: ...
    @property
    def kept_file(self) -> bytes: ...
    def skip(self) -> None: ...
    @property
    def declined(self) -> str: ...

"""The C++ core. Sizes are (height, width)."""

from collections.abc import Sequence
from typing import Any, ClassVar, overload

import numpy as np
import torch
from numpy.typing import NDArray
from typing_extensions import Self

_Bytes = NDArray[np.uint8]
_Indices = NDArray[np.int64]
_Floats = NDArray[np.float32]
_Image = tuple[_Bytes, int, int]  # its bytes, height and width

def instruction_sets() -> list[str]:
    """Returns the instruction sets that this CPU runs, fastest first."""

def shuffle_in_place(places: _Indices, size: int, seed: int, epoch: int, /) -> None:
    """Replaces each place by what an epoch's permutation has there."""

def unshuffle_in_place(items: _Indices, size: int, seed: int, epoch: int, /) -> None:
    """Replaces each item by its place in an epoch's permutation."""

def draw_uniform(places: _Indices, to: NDArray[np.float64], seed: int, epoch: int, /) -> None:
    """Writes the number in [0, 1) that an epoch has at each place."""

def python_seed(seed: int, epoch: int, position: int, use: int, /) -> int: ...
def has_decoder(file: bytes, /) -> bool:
    """Whether the file's leading bytes are those of a format that the core decodes."""

def set_png_text_limit(size: int, /) -> None:
    """Makes the core decline a PNG file whose text and colour profile take this many bytes."""

class Record:
    """An op, or a struct inside one. It takes all its `fields`, and cannot be changed."""

    fields: ClassVar[tuple[str, ...]]

    def __init__(self, *values: Any, **named: Any) -> None: ...
    def __getattr__(self, field: str) -> Any: ...
    def replace(self, **changes: Any) -> Self: ...

class Op(Record):
    """An op of the table. csrc/ops/op.h describes its traits, which include any inner op's."""

    is_random: bool
    moves_pixels: bool
    warps: bool
    warps_image_only: bool
    reads_boxes: bool
    repeats_border: bool
    erases: bool
    works_on_bytes: bool
    works_on_floats: bool
    needs_batch_slot: bool
    remark: str

    def output_size(self, size: tuple[int, int] | None, /) -> tuple[int, int] | None:
        """Returns the size after the op. None stands for one that depends on the image or draw."""

class _Ops:
    def __getattr__(self, name: str) -> type[Op]: ...

class _Params:
    def __getattr__(self, name: str) -> type[Record]: ...

ops: _Ops  # a class for each op in csrc/ops/table.h
params: _Params  # a class for each struct in their fields, and Mix

class Output:
    """The form in which a view is written. `_transforms.native.View` describes the arguments."""

    def __init__(
        self,
        channels: int,
        dtype: torch.dtype,
        channels_last: bool,
        leaves_floats: bool,
        table: bytes,
        guess: tuple[Sequence[float], Sequence[float]],
        after_erasing: tuple[Sequence[float], Sequence[float]],
    ) -> None: ...
    @property
    def has_formula(self) -> bool:
        """Whether the table's items can be computed instead of looked up."""

class Plan:
    """The ops that all views share, and then the ops and the output of each view."""

    def __init__(
        self, shared: Sequence[Op], views: Sequence[tuple[Sequence[Op], Output]], /
    ) -> None: ...
    def draws(
        self,
        seed: int,
        epoch: int,
        start: int,
        slot: int,
        batch_size: int,
        size: tuple[int, int],
        boxes: SampleBoxes | None,
        /,
    ) -> list[tuple[str, dict[str, Any]]]: ...

class SampleBoxes:
    """A sample's boxes as N x 4 corners, for the ops whose draws depend on them."""

    def __init__(self, corners: _Floats, clamped: bool, /) -> None: ...

class SampleDraws:
    """The draws of some samples. Each has a position, a slot, and its image's height and width."""

    @overload
    def __init__(
        self, plan: Plan, seed: int, epoch: int, batch_size: int, samples: _Indices, /
    ) -> None: ...
    @overload
    def __init__(self, batch: Batch, slot: int, /) -> None: ...
    def geometry(self, sample: int, /) -> list[dict[str, Any]]:
        """Returns the sample's drawn crops, resizes, flips and warps, in order."""

    def patches(self, simd: str, view: int, /) -> tuple[_Indices, _Floats]: ...

class Matcher:
    def __init__(self, anchors: _Floats, /) -> None: ...
    def __len__(self) -> int: ...
    def match(
        self, boxes: _Floats, high: float, low: float, keeps_best: bool, to: _Indices, /
    ) -> None: ...

class Counters:
    index_hits: int
    index_misses: int
    cache_hits: int
    cache_misses: int
    stage_seconds: dict[str, float]

class OpenFile:
    """A file whose headers have been read. Pillow would open it as an image of that `format`."""

    data: bytes
    width: int
    height: int
    channels: int
    has_metadata: bool  # whether it has EXIF or XMP data
    orientation: int  # EXIF's number, or 0 if only Pillow can tell
    format: str
    has_trailer: bool  # whether metadata follows the pixels

def normalize(
    simd: str,
    source: int,
    destination: int,
    pixels: int,
    channels: int,
    channels_last: bool,
    mean: Sequence[float],
    std: Sequence[float],
    /,
) -> None:
    """Normalises the float32 image at one address into another, which may be the same."""

def copy_to_planes(simd: str, source: int, destination: int, pixels: int, /) -> None:
    """Copies an image of three interleaved float32 channels to another address, as planes."""

class Renderer:
    """Renders single images on the caller's thread. `_transforms.render` wraps it."""

    def __init__(
        self,
        simd: str,
        index_store: IndexStore | None,
        max_pixels: int,
        cache: CacheStore | None = None,
        level: int = 0,
    ) -> None: ...
    def render_file(
        self,
        plan: Plan,
        seed: int,
        file: bytes,
        max_pixels: int,
        upright: bool,
        cache_key: tuple[int, int] | None,
        /,
    ) -> list[_Image] | None:
        """Returns the views of an image file, or None if it has to be decoded by Pillow."""

    def render_pixels(self, plan: Plan, seed: int, pixels: _Bytes, file: bytes, /) -> list[_Image]:
        """Returns the views of H x W x C pixels. `file` is empty, or the one just declined."""

    def open_file(
        self, file: bytes, max_pixels: int, cache_key: tuple[int, int] | None = None
    ) -> OpenFile | None:
        """Reads a file's headers. Returns None if it has to be opened by Pillow."""

    def stored_values(self, file: bytes, max_pixels: int, /) -> NDArray[Any] | None:
        """Returns a file's values as H x W x C, or None if it has to be decoded by Pillow."""

    def check(self, file: OpenFile, /) -> bool:
        """Returns whether the whole file is sound. It indexes and caches it, if that is due."""

    def render_open(self, plan: Plan, seed: int, file: OpenFile, /) -> list[_Image] | None:
        """Returns the views of an open file, or None if it has to be decoded by Pillow."""

    @property
    def declined(self) -> str:
        """Why the last file that went to Pillow was declined."""

    def render_into(
        self,
        source: OpenFile | _Bytes,
        ops: Sequence[Op],
        output: Output,
        address: int,
        size: int,
        seed: int = 0,
        /,
    ) -> bool:
        """Runs ops on a file, as it is stored, or on H x W x C pixels, and writes the result.

        The caller keeps the `size` bytes at `address` alive. Returns False, having written nothing,
        if the file has to be decoded by Pillow. The last file to be used is not checked again.
        """

    def index_to_store(self, file: bytes, /) -> bytes:
        """Returns the seek index for a pack to store beside a file. It may be empty."""

    def set_index_store(self, store: IndexStore, /) -> None: ...
    def take_counters(self) -> Counters: ...

class Mixing:
    """The draws for mixing one batch."""

    def __init__(
        self, mix: Record, seed: int, epoch: int, start: int, count: int, size: tuple[int, int], /
    ) -> None: ...
    @property
    def partners(self) -> list[int]: ...
    @property
    def shares(self) -> list[float]: ...
    def box(self, slot: int, /) -> tuple[int, int, int, int] | None:
        """Returns the top, left, height and width of the sample's cut, if it has one."""

    def apply(
        self, simd: str, images: _Bytes, dtype: torch.dtype, channels: int, channels_last: bool, /
    ) -> None: ...

class Inputs:
    def __init__(self, count: int, /) -> None: ...
    def set_files(self, plan: Plan, slots: _Indices, paths: list[str | bytes], /) -> None:
        """Sets samples to be read from files. Python is asked for one whose path is empty."""

    def set_spans(self, slots: _Indices, spans: _Indices, /) -> None:
        """Narrows files to a part of each: offset, length, size, checksum, framing and stamp."""

    def set_image_parts(self, slots: _Indices, parts: _Indices, /) -> None:
        """Gives each image's start and stop in its span. The rest of the span becomes its note."""

    def set_encoded(self, slots: _Indices, files: list[NDArray[np.uint8]], /) -> None:
        """Gives image files that are in memory. They are not copied."""

    def set_pixels(
        self, plan: Plan, slots: _Indices, images: _Bytes, rows: _Indices, mapped: bool, /
    ) -> None: ...
    def set_boxes(self, slot: int, boxes: SampleBoxes, /) -> None: ...
    def set_upright(self, slots: _Indices, /) -> None:
        """Has these images turned by their EXIF orientation. Call it after setting the inputs."""

    def set_cache_keys(self, marks: _Indices, /) -> None:
        """Sets each input's cache key: its number, its tag, and whether its file is watched."""

    def set_positions(self, positions: _Indices, /) -> None: ...

class MaskPlan:
    def __init__(self, rules: Sequence[tuple[float, bool]], dtype: str | None, /) -> None:
        """Takes each op's fill, and whether it uses "nearest-exact". None keeps a mask's dtype."""

class LabelTable:
    @overload
    def __init__(self) -> None: ...
    @overload
    def __init__(
        self,
        keys: list[int],
        labels: list[int],
        has_colours: bool,
        others: int | None,
        keeps_others: bool,
        fits_bytes: bool,
        /,
    ) -> None: ...

# The bytes unless they are in their place, the height, the width, and the dtype of labels.
_Made = tuple[_Bytes | None, int, int, str]

class Field:
    """A mask or a second image of a batch. The caller keeps alive all that it is given."""

    def set_path(self, path: str | bytes, /) -> None: ...
    def set_span(self, span: _Indices, /) -> None: ...
    def set_bytes(self, file: bytes, /) -> None: ...
    def set_place(self, memory: _Bytes, /) -> None:
        """Has the result written there, if it has that very size."""

    def result(self) -> _Made | None:
        """Returns None if the core has left the field to Python."""

class FieldMover:
    """Moves fields that are in memory with the draws of a finished batch."""

    def __init__(self, simd: str, /) -> None: ...
    def masks(
        self, batch: Batch, slot: int, plan: MaskPlan, masks: NDArray[Any], dtype: str, /
    ) -> _Made | None: ...
    def image(self, batch: Batch, slot: int, plan: Plan, pixels: _Bytes, /) -> _Made | None:
        """Returns None if the image's size does not go with the first one's."""

def pack_shape(segmentation: Any, size: tuple[int, int], /) -> bytes:
    """Checks and packs one object's polygons or run lengths, as COCO's JSON has them."""

def paint_shapes(packed: bytes, masks: _Bytes, /) -> None: ...

class Batch:
    """The work on one batch.

    The caller keeps `outputs` alive. If there are none, samples are kept for `take_image`.
    """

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

    def add_mask_file(self, slot: int, plan: MaskPlan, labels: LabelTable, /) -> Field: ...
    def add_image_file(self, slot: int, plan: Plan, /) -> Field: ...
    def add_shapes(
        self, slot: int, plan: MaskPlan, packed: bytes, count: int, size: tuple[int, int], /
    ) -> Field: ...
    def mix_when_done(self, mixing: Mixing, /) -> None: ...
    def take_image(self, slot: int, view: int, /) -> _Image: ...
    def is_stale(self) -> bool: ...
    def image_sizes(self) -> _Indices: ...
    def orientations(self) -> list[int]:
        """Returns the EXIF orientation that each image was turned by, or 0 if it is not known."""

    def notes(self) -> dict[int, bytes]: ...
    @property
    def counts(self) -> tuple[int, int, int, int]:
        """The hits and the misses of the index, and then of the cache."""

    @property
    def stage_seconds(self) -> dict[str, float]: ...

class WorkQueue:
    def __init__(self) -> None: ...
    def submit(self, batch: Batch, /) -> None:
        """Queues a batch, which the caller keeps alive. Tickets count up from 0."""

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

def digest(simd: str, content: bytes, /) -> tuple[int, int]:
    """Returns a hash of two 64-bit words, which is the same on every instruction set."""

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
    def number_for(self, hash: int, tag: int, /) -> int:
        """Returns the number of the record that starts with `tag`, or a free one, or -1."""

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
        cache: CacheStore | None,
        level: int,
        max_record_bytes: int,
        /,
    ) -> None: ...
    def run(self, wait: bool, /) -> tuple[int, int] | None:
        """Works until a sample needs Python, and returns its ticket and slot."""

    def supply_bytes(self, encoded: bytes, /) -> bool: ...
    def supply_pixels(self, pixels: _Bytes, file: bytes, /) -> None:
        """Finishes the open request. `file` is what the pixels were decoded from, or empty."""

    @property
    def field(self) -> int | None:
        """The number of the field that the open request is for, or None if it is for the image."""

    def supply_field_bytes(self, encoded: bytes, /) -> bool: ...
    def supply_field_labels(self, labels: NDArray[Any], dtype: str, /) -> None: ...
    def supply_field_pixels(self, pixels: _Bytes, /) -> None: ...
    def set_note(self, note: bytes | None, /) -> None:
        """Sets bytes for the cache to keep with the sample. With None it keeps neither."""

    @property
    def has_missed(self) -> bool: ...
    @property
    def cached_file(self) -> bytes: ...
    def skip(self) -> None: ...
    @property
    def declined(self) -> str: ...

"""One batch on its way through the core, and where its images lie in memory."""

import io
import pickle
from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

import numpy as np
import torch

from stoker import _core
from stoker._base.errors import DataError, sample_error
from stoker._base.indices import Indices
from stoker._codecs import pillow
from stoker._engine.native.fields import BatchFields
from stoker._sampling.buckets import UNREAD, nearest_buckets
from stoker._sampling.order import BatchIndices
from stoker._sources.arrays import Arrays, targets_at
from stoker._sources.source_set import Locations
from stoker._sources.stored import FileSource, RecordBatch
from stoker._transforms.native import Size, View
from stoker._transforms.plan.plan import TransformPlan


@dataclass(frozen=True)
class Stack:
    """The place of one view's images in the batch's block of memory."""

    view: View
    size: Size
    start: int  # In bytes.
    stop: int

    def images(self, memory: torch.Tensor) -> torch.Tensor:
        items = memory[self.start : self.stop].view(self.view.written_dtype)
        if self.view.channels_last:
            return items.view(-1, *self.size, self.view.channels).permute(0, 3, 1, 2)
        return items.view(-1, self.view.channels, *self.size)


def lay_out(plan: TransformPlan, sizes: Sequence[Size], count: int) -> list[Stack]:
    """Returns a stack for each of the sizes. Views of one dtype have no gap between them."""
    result: list[Stack] = []
    for view, (height, width) in zip(plan.program.views, sizes, strict=False):
        item, used = view.written_dtype.itemsize, result[-1].stop if result else 0
        start = -(-used // item) * item
        stop = start + count * view.channels * height * width * item
        result.append(Stack(view, (height, width), start, stop))
    return result


def as_one_stack(stacks: list[Stack]) -> Stack | None:
    """Returns all the views as one, if they are alike."""
    if len({(own.size, own.view.channels, own.view.written_dtype) for own in stacks}) > 1:
        return None
    return Stack(stacks[0].view, stacks[0].size, 0, stacks[-1].stop)


@dataclass
class NativeBatch:
    """A batch that has been submitted to the core."""

    step: BatchIndices
    origin: Locations
    locations: Locations  # The same samples, with a RecordBatch in place of each stored source.
    targets: list[Any]  # Those of Arrays are missing until `all_targets` is called.
    memory: torch.Tensor  # Bytes. It is empty if there are no stacks.
    stacks: list[Stack]
    core: _core.Batch
    mixing: _core.Mixing | None
    ticket: int
    boxes: list[_core.SampleBoxes | None]  # By slot, if the draws depend on them.
    fields: BatchFields
    # The threads fill these in, by slot, for the samples that needed Python.
    names: dict[int, str] = field(default_factory=dict)
    fallbacks: dict[int, str] = field(default_factory=dict)  # Why Pillow decoded it.
    field_fallbacks: list[tuple[str, str]] = field(default_factory=list)  # With the file's name.
    errors: dict[int, DataError] = field(default_factory=dict)
    infos: dict[int, dict[Any, Any]] = field(default_factory=dict)  # Pillow's `Image.info`.
    encoded: dict[int, bytes] = field(default_factory=dict)  # JPEGs that Python supplied.
    source_seconds: dict[int, float] = field(default_factory=dict)  # The time in `record`.

    def __len__(self) -> int:
        return len(self.targets)

    @property
    def stage_seconds(self) -> dict[str, float]:
        """The core's times, with that in Python split into the source's and Pillow's."""
        seconds, reading = self.core.stage_seconds, sum(self.source_seconds.values())
        return seconds | {"source": reading, "pillow": max(0.0, seconds["python"] - reading)}

    def name(self, slot: int) -> str:
        return self.names.get(slot) or self.locations.name(slot)

    def part(self, slot: int) -> int:
        """Returns the number of a sample's source."""
        return int(self.locations.parts[slot])

    def all_targets(self) -> list[Any]:
        for part, slots in self.locations.groups():
            if isinstance(source := self.locations.sources[part], Arrays):
                scatter(targets_at(source, self.locations.rows[slots]), slots, self.targets)
        return self.targets

    def info(self, slot: int, decoding: pillow.DecodeOptions) -> dict[Any, Any]:
        """Returns Pillow's `Image.info` for a sample: EXIF data, colour profile and so on."""
        if slot in self.infos:
            return self.infos[slot]
        if slot in self.encoded:
            return pillow.header_info(io.BytesIO(self.encoded[slot]), decoding)
        source, row = self.locations.place(slot)
        if isinstance(source, RecordBatch) and source.has_all_targets:
            return pillow.header_info(source.image_file(row), decoding)
        return {}

    def rendered(self, slot: int, view: int) -> tuple[np.ndarray, int, int]:
        """Returns the bytes, the height and the width of one view of a sample."""
        if not self.stacks:
            return self.core.take_image(slot, view)
        stack = self.stacks[view]
        rows = self.memory.numpy()[stack.start : stack.stop].reshape(len(self), -1)
        return rows[slot], *stack.size

    def orientation(self, slot: int, decoding: pillow.DecodeOptions) -> int:
        """Returns the EXIF orientation that an image was turned by. It may have to read it."""
        if not decoding.exif_orientation:
            return 1
        source, row = self.locations.place(slot)
        return self.orientations[slot] or pillow.orientation(source.record(row).image, decoding)

    def image_size(self, slot: int) -> Size:
        """Returns the size that a sample had before any op."""
        height, width = self._image_sizes[slot]
        return height, width

    def check_bucket(self) -> None:
        """Adds an error for each image that metadata has put into the wrong aspect bucket."""
        if (bucket := self.step.bucket) is None or (stated := bucket.stated) is None:
            return
        numbers = nearest_buckets(stated.buckets, self.core.image_sizes()).tolist()
        for slot, (index, number) in enumerate(zip(self.step.keys(), numbers, strict=True)):
            is_misplaced = number != UNREAD and stated.buckets[number] != bucket.size
            if is_misplaced and index in stated.indices:
                height, width = self.image_size(slot)
                cause = ValueError(
                    f"it is {width} x {height}, but the dataset's metadata gives it another aspect "
                    "ratio; pass image_sizes='headers' to AspectBuckets"
                )
                self.errors.setdefault(slot, sample_error(index, self.name(slot), cause))

    def draws_of(self, slot: int) -> _core.SampleDraws:
        """Returns the random parameters with which the core rendered a sample."""
        return _core.SampleDraws(self.core, slot)

    def cache_note(self, slot: int, info: dict[Any, Any] | None) -> bytes | None:
        """Returns what a cache keeps beside a sample that Python supplied, or None if it cannot."""
        source, _ = self.locations.place(slot)
        is_listed = isinstance(source, RecordBatch) and source.has_all_targets
        record = None if is_listed else (self.targets[slot], self.names[slot])
        try:
            return b"" if is_listed and info is None else pickle.dumps((record, info))
        except (pickle.PicklingError, AttributeError, TypeError):
            return None

    def read_cache_notes(self) -> None:
        for slot, note in self.core.notes().items():
            record, info = pickle.loads(note)
            if record is not None:
                self.targets[slot], self.names[slot] = record
            if info is not None:
                self.infos[slot] = info

    def can_serve(self, step: BatchIndices, locations: Locations) -> bool:
        """Whether this batch, started before its epoch, is the one asked for and is up to date.

        It takes over the targets that the samples have now.
        """
        if not (
            (step.seed, step.epoch, step.start)
            == (self.step.seed, self.step.epoch, self.step.start)
            and (step.padding, step.bucket) == (self.step.padding, self.step.bucket)
            and np.array_equal(step.indices, self.step.indices)
            and np.array_equal(locations.parts, self.origin.parts)
        ):
            return False
        for part, slots in locations.groups():
            source, rows = locations.sources[part], locations.rows[slots]
            records = self.locations.sources[part]
            if isinstance(source, FileSource) and isinstance(records, RecordBatch):
                paths, records.targets[:] = source.locate(rows.tolist())
                if paths != records.paths:
                    return False
                scatter(records.targets, slots, self.targets)
            elif source is not self.origin.sources[part] or (rows != self.origin.rows[slots]).any():
                return False
        self.step = step
        # A file that failed may have been repaired since.
        return self.fields.are_those_of(self.targets) and not (self.errors or self.core.is_stale())

    @cached_property
    def orientations(self) -> list[int]:
        return self.core.orientations()

    @cached_property
    def _image_sizes(self) -> list[list[int]]:
        sizes: list[list[int]] = self.core.image_sizes().tolist()
        return sizes


def scatter(values: Sequence[Any], slots: Indices, into: list[Any]) -> None:
    if len(slots) == len(into):
        into[:] = values
        return
    for slot, value in zip(slots.tolist(), values, strict=True):
        into[slot] = value

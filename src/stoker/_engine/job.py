"""One batch on its way through the core."""

import io
import pickle
from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
import torch

from stoker import _core
from stoker._base.errors import DataError
from stoker._codecs import pillow
from stoker._engine.stacking import Stack
from stoker._sampling.batch_indices import BatchIndices, Indices
from stoker._sources.arrays import Arrays, targets_at
from stoker._sources.source_set import Locations
from stoker._sources.stored import RecordBatch
from stoker._transforms.native.op import Size


class Keys(NamedTuple):
    """Of a job's draws."""

    seed: int
    epoch: int
    positions: Indices | None  # unless they are those in the step
    first_slot: int
    batch_size: int


@dataclass
class Job:
    step: BatchIndices
    keys: Keys
    plans: Sequence[_core.Plan]  # by part
    origin: Locations
    locations: Locations  # the same, excerpted
    targets: list[Any]  # Arrays keeps its own, to give them a batch at a time.
    memory: torch.Tensor  # bytes; none if the samples are not stacked
    stacks: list[Stack]
    batch: _core.Batch
    mixing: _core.Mixing | None
    ticket: int
    # By slot, from the workers:
    names: dict[int, str] = field(default_factory=dict)
    declined: dict[int, str] = field(default_factory=dict)
    errors: dict[int, DataError] = field(default_factory=dict)
    infos: dict[int, dict[Any, Any]] = field(default_factory=dict)  # of images that Pillow decoded
    encoded: dict[int, bytes] = field(default_factory=dict)  # JPEGs that Python supplied
    source_seconds: dict[int, float] = field(default_factory=dict)  # in `record`

    @property
    def stage_seconds(self) -> dict[str, float]:
        """The core can only tell how long it was in Python, and not what for."""
        seconds, reading = self.batch.stage_seconds, sum(self.source_seconds.values())
        return seconds | {"source": reading, "pillow": max(0.0, seconds["python"] - reading)}

    def __len__(self) -> int:
        return len(self.targets)

    def name(self, slot: int) -> str:
        return self.names.get(slot) or self.locations.name(slot)

    def all_targets(self) -> list[Any]:
        for part, slots in self.locations.groups():
            if isinstance(source := self.locations.sources[part], Arrays):
                targets = targets_at(source, self.locations.rows[slots])
                for slot, target in zip(slots.tolist(), targets, strict=True):
                    self.targets[slot] = target
        return self.targets

    def info(self, slot: int, decoding: pillow.DecodeOptions) -> dict[Any, Any]:
        """Pillow's `Image.info` for a sample: EXIF data, colour profile and so on."""
        if slot in self.infos:
            return self.infos[slot]
        if slot in self.encoded:
            return pillow.jpeg_info(io.BytesIO(self.encoded[slot]), decoding)
        source, row = self.locations.place(slot)
        if isinstance(source, RecordBatch) and source.has_all_targets:
            return pillow.jpeg_info(source.image_file(row), decoding)
        return {}

    def orientation(self, slot: int) -> int:
        source, row = self.locations.place(slot)
        return pillow.orientation(source.record(row).image)

    def image_size(self, slot: int) -> Size:
        """Before any op."""
        height, width = self._image_sizes[slot]
        return height, width

    def redrawn(self, slot: int) -> _core.Redrawn:
        seed, epoch, positions, first_slot, batch_size = self.keys
        position = self.step.start + slot if positions is None else positions[slot]
        sample = np.array([(position, first_slot + slot, *self.image_size(slot))], np.int64)
        return _core.Redrawn(
            self.plans[self.locations.parts[slot]], seed, epoch, batch_size, sample
        )

    def note(self, slot: int, info: dict[Any, Any] | None) -> bytes | None:
        """What a cache has to keep with a sample that Python supplied; None if it cannot."""
        source, _ = self.locations.place(slot)
        is_listed = isinstance(source, RecordBatch) and source.has_all_targets
        record = None if is_listed else (self.targets[slot], self.names[slot])
        try:
            return b"" if is_listed and info is None else pickle.dumps((record, info))
        except (pickle.PicklingError, AttributeError, TypeError):
            return None

    def take_note(self, slot: int, note: bytes) -> None:
        record, info = pickle.loads(note)
        if record is not None:
            self.targets[slot], self.names[slot] = record
        if info is not None:
            self.infos[slot] = info

    @cached_property
    def _image_sizes(self) -> list[list[int]]:
        sizes: list[list[int]] = self.batch.image_sizes().tolist()
        return sizes

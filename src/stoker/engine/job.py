"""One batch on its way through the core."""

import io
from dataclasses import dataclass, field
from typing import Any

import torch

from stoker import _core, pillow
from stoker.engine.stacking import Stack
from stoker.errors import DataError
from stoker.order.step import Step
from stoker.sources.arrays import Arrays, targets_at
from stoker.sources.catalogue import Located
from stoker.sources.stored import Excerpt


@dataclass
class Job:
    step: Step
    origin: Located
    located: Located  # the same, excerpted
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

    def __len__(self) -> int:
        return len(self.targets)

    def name(self, slot: int) -> str:
        return self.names.get(slot) or self.located.name(slot)

    def all_targets(self) -> list[Any]:
        for part, slots in self.located.groups():
            if isinstance(source := self.located.sources[part], Arrays):
                targets = targets_at(source, self.located.rows[slots])
                for slot, target in zip(slots.tolist(), targets, strict=True):
                    self.targets[slot] = target
        return self.targets

    def info(self, slot: int, decoding: pillow.Decoding) -> dict[Any, Any]:
        """Pillow's `Image.info` for a sample: EXIF data, colour profile and so on."""
        if slot in self.infos:
            return self.infos[slot]
        if slot in self.encoded:
            return pillow.jpeg_info(io.BytesIO(self.encoded[slot]), decoding)
        source, row = self.located.place(slot)
        if isinstance(source, Excerpt) and source.paths[row]:
            return pillow.jpeg_info(source.image_file(row), decoding)
        return {}

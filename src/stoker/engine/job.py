"""One batch on its way through the core."""

import os
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from stoker import _core, pillow
from stoker.engine.stacking import Stack
from stoker.errors import DataError
from stoker.order.schedule import Span
from stoker.sources.source import FilePath, Source


@dataclass
class Job:
    span: Span
    source: Source
    indices: NDArray[np.int64]
    paths: list[FilePath]  # empty ones where the source has no files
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
    encoded: dict[int, bytes] = field(default_factory=dict)  # JPEGs that have no file

    def name(self, slot: int) -> str:
        return self.names.get(slot) or os.fsdecode(self.paths[slot])

    def take_error(self) -> DataError:
        """The first. Their tracebacks lead back here, and a cycle would keep the memory."""
        errors, self.errors = self.errors, {}
        return errors.pop(min(errors))

    def info(self, slot: int) -> dict[Any, Any]:
        """Pillow's `Image.info` for a sample: EXIF data, colour profile and so on."""
        if slot in self.infos:
            return self.infos[slot]
        if slot in self.encoded:
            return pillow.open_image(self.encoded[slot]).info
        return pillow.jpeg_info(self.paths[slot]) if self.paths[slot] else {}

"""One batch on its way through the core."""

import os
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

import torch

from stoker import _core
from stoker.errors import DataError
from stoker.order.schedule import Span


@dataclass
class Job:
    span: Span
    indices: Sequence[int]
    paths: list[bytes]  # empty ones where the source has no files
    targets: list[Any]
    memory: torch.Tensor  # bytes; none if the samples are not stacked
    batch: _core.Batch
    ticket: int
    # By slot, from the workers:
    names: dict[int, str] = field(default_factory=dict)
    declined: dict[int, str] = field(default_factory=dict)
    errors: dict[int, DataError] = field(default_factory=dict)

    def name(self, slot: int) -> str:
        return self.names.get(slot) or os.fsdecode(self.paths[slot])

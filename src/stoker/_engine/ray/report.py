"""An actor's answer for one step, and its way through Ray's object store."""

import pickle
from typing import NamedTuple

import numpy as np
import torch

from stoker._base.memory import BatchMemory
from stoker._engine.device.transfer import streams_of
from stoker._engine.processes.blocks import SHARED_BYTES
from stoker._engine.processes.outcomes import Outcome
from stoker._engine.processes.pickling import pickle_result
from stoker._engine.ray.brief import Bytes
from stoker._engine.ray.sightings import Sighting


class Report(NamedTuple):
    outcome: Outcome
    sightings: list[Sighting]
    index_bytes: int | None = None  # on the actor's host, if it has looked


def packed(report: Report) -> list[Bytes]:
    """Ray copies arrays straight into its store; tensors it would pickle first."""
    return [np.frombuffer(buffer, np.uint8) for buffer in pickle_result(report)]


class Unpacker:
    """Copies a batch once, into memory of its own: the store is read-only, and would fill up."""

    def __init__(self, pins_through: torch.device | None, spares: int) -> None:
        self._memory = BatchMemory(pins_through is not None, spares)
        self._device = pins_through

    def unpack(self, pieces: list[Bytes]) -> Report:
        if self._device is not None:
            streams_of(self._device).set_device(self._device)
        report: Report = pickle.loads(pieces[0].data, buffers=map(self._copy, pieces[1:]))
        return report

    def _copy(self, piece: Bytes) -> Bytes | bytearray:
        if len(piece) < SHARED_BYTES:
            return bytearray(piece.data)
        own: Bytes = self._memory.allocate(len(piece)).numpy()
        np.copyto(own, piece)
        return own

"""Shared memory that has no name, and so takes no room in /dev/shm and cannot be left behind."""

import itertools
import os
import tempfile
import weakref
from dataclasses import dataclass

import numpy as np
import torch
from numpy.typing import NDArray

# Less than this is cheaper to send than to map.
SHARED_BYTES = 1 << 16

_MAX_SPARES = 4
# A consumer that keeps its batches never gives their blocks back.
_MAX_BLOCKS = 64


@dataclass
class Block:
    number: int
    descriptor: int
    memory: NDArray[np.uint8]
    lease: "weakref.ref[NDArray[np.uint8]] | None" = None  # alive while this process uses it
    lent: bool = False  # to the consumer

    @property
    def is_free(self) -> bool:
        return not self.lent and (self.lease is None or self.lease() is None)

    def offset_of(self, data: NDArray[np.uint8]) -> int | None:
        offset: int = data.ctypes.data - self.memory.ctypes.data
        return offset if 0 <= offset <= len(self.memory) - len(data) else None


class Blocks:
    """A worker's memory for batches. Reusing it saves a fault and a clearing for every page."""

    def __init__(self) -> None:
        self._numbers = itertools.count()
        self._blocks: dict[int, Block] = {}
        self._fresh: list[Block] = []

    def allocate(self, size: int) -> torch.Tensor:
        if size < SHARED_BYTES:
            return torch.empty(size, dtype=torch.uint8, device="cpu")
        return torch.from_numpy(self.lease(size)[1])

    def lease(self, size: int) -> tuple[Block, NDArray[np.uint8]]:
        fitting = (b for b in self._blocks.values() if size <= len(b.memory) <= 2 * size)
        block = next((b for b in fitting if b.is_free), None) or self._new_block(size)
        # Through a memoryview, so that NumPy's views keep this array alive and not the whole.
        data = np.frombuffer(block.memory.data, np.uint8, size)
        block.lease = weakref.ref(data)
        self._fresh.append(block)
        return block, data

    def take_fresh(self) -> list[Block]:
        """Those handed out since the last call."""
        fresh, self._fresh = self._fresh, []
        return fresh

    def take_back(self, numbers: list[int]) -> None:
        """Between batches, which is also when surplus blocks are let go."""
        for number in numbers:
            if number in self._blocks:
                self._blocks[number].lent = False
        blocks = list(self._blocks.values())
        spares = [block for block in blocks if block.is_free]
        for block in spares[:-_MAX_SPARES] + blocks[:-_MAX_BLOCKS]:
            if self._blocks.pop(block.number, None):
                os.close(block.descriptor)

    def _new_block(self, size: int) -> Block:
        descriptor = _anonymous_file()
        capacity = size + size // 8  # Pages that are never written take no memory.
        os.ftruncate(descriptor, capacity)
        block = Block(next(self._numbers), descriptor, mapped(descriptor, capacity))
        self._blocks[block.number] = block
        return block


def mapped(descriptor: int, size: int) -> NDArray[np.uint8]:
    """Python's mmap would hold a descriptor for each batch that the user keeps."""
    path = f"/dev/fd/{descriptor}"
    return torch.from_file(path, shared=True, size=size, dtype=torch.uint8, device="cpu").numpy()


def _anonymous_file() -> int:
    if hasattr(os, "memfd_create"):
        return os.memfd_create("stoker-batch")
    with tempfile.TemporaryFile() as file:
        return os.dup(file.fileno())

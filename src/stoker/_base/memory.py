"""Memory for batches."""

import contextlib
import mmap
import weakref
from collections import deque
from typing import Protocol

import numpy as np
import torch

# Below this, malloc recycles memory well enough by itself.
_POOLED_BYTES = 1 << 19
_HUGE_PAGE = 1 << 21


class Memory(Protocol):
    def allocate(self, size: int) -> torch.Tensor:
        """A tensor of that many bytes."""


class BatchMemory:
    """Hands out byte tensors, and reuses one only when the last reference to it is gone.

    Fresh memory costs a page fault and a clearing for every page, which is more than it costs to
    fill it with pixels.
    """

    def __init__(self, pinned: bool, spares: int) -> None:
        self._pinned = pinned
        self._spares: deque[mmap.mmap] = deque(maxlen=spares)

    def another(self) -> "BatchMemory":
        """Returns a pool with the same settings, for blocks of another size."""
        return BatchMemory(self._pinned, self._spares.maxlen or 0)

    def allocate(self, size: int) -> torch.Tensor:
        if self._pinned or size < _POOLED_BYTES:
            # torch's pinned allocator also waits for copies in flight before it reuses a block.
            return torch.empty(size, dtype=torch.uint8, device="cpu", pin_memory=self._pinned)
        spare = self._spares.pop() if self._spares else None
        block = spare if spare is not None and len(spare) >= size else _map(size)
        # The tensor's storage, which all its views share, keeps this array alive.
        lease = np.frombuffer(block, np.uint8, size)
        weakref.finalize(lease, _give_back, weakref.ref(self._spares), block).atexit = False
        return torch.from_numpy(lease)


def _give_back(spares: "weakref.ref[deque[mmap.mmap]]", block: mmap.mmap) -> None:
    if (pool := spares()) is not None:
        pool.append(block)


def _map(size: int) -> mmap.mmap:
    # Linux aligns a mapping of whole huge pages, which saves hundreds of faults at its two ends.
    if size > 2 * _HUGE_PAGE:
        size += -size % _HUGE_PAGE
    block = mmap.mmap(-1, size, flags=mmap.MAP_PRIVATE)
    with contextlib.suppress(AttributeError, OSError):  # Not every system has huge pages.
        block.madvise(mmap.MADV_HUGEPAGE)
    return block

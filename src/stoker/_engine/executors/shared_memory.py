"""Moves a worker's results to its parent through shared memory.

The memory has no name, so it takes no room in /dev/shm and cannot be left behind. A block's
descriptor travels with the message, and the block goes back to the worker for reuse.
"""

import itertools
import math
import os
import pickle
import socket
import struct
import tempfile
import weakref
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray

from stoker._engine.executors.pickling import SHARED_BYTES, pickle_result

_MAX_DESCRIPTORS = 32
_MAX_IDLE_BATCHES = 16  # A block that has been free for longer is given back to the system.
_LEAST_LENT = 1 << 19  # A smaller tensor is cheaper to copy than to give a block of its own.
# A consumer that keeps its batches never gives their blocks back.
_MAX_BLOCKS = 64
_ALIGNMENT = 64
_LENGTH = struct.Struct("<Q")

_Bytes = NDArray[np.uint8]

_forks = 0


def _count_fork() -> None:
    global _forks
    _forks += 1


# Counting on both sides of the fork covers a block that another thread maps meanwhile.
os.register_at_fork(before=_count_fork, after_in_parent=_count_fork)


class ReturnedBlock(NamedTuple):
    """A block that the parent has let go of."""

    number: int
    is_reusable: bool  # False if the parent forked while it held the block, since a child has it.


@dataclass
class _Block:
    number: int
    descriptor: int
    memory: _Bytes
    lease: "weakref.ref[_Bytes] | None" = None  # Alive while the worker uses the block.
    is_with_parent: bool = False
    idle_batches: int = 0

    @property
    def is_free(self) -> bool:
        return not self.is_with_parent and (self.lease is None or self.lease() is None)

    def offset_of(self, data: _Bytes) -> int | None:
        offset: int = data.ctypes.data - self.memory.ctypes.data
        return offset if 0 <= offset <= len(self.memory) - len(data) else None


_Place = tuple[_Block, int] | None  # A block and an offset.


class SharedResult(NamedTuple):
    """A pickled result whose large buffers lie in blocks."""

    blocks: list[tuple[int, int]]  # The number and the size of each.
    # The pickle, then each of its buffers: as it is, or as a block, an offset and a length.
    pieces: list[bytearray | tuple[int, int, int]]

    def unpickled(self, descriptors: list[int], give_back: Callable[[ReturnedBlock], None]) -> Any:
        """`give_back` is called for each block when the last reference into it is gone."""
        memory = {}
        try:
            for (number, size), descriptor in zip(self.blocks, descriptors, strict=True):
                forks, memory[number] = _forks, _mapped(descriptor, size)
                weakref.finalize(memory[number], _return, give_back, number, forks).atexit = False
        finally:
            for descriptor in descriptors:
                os.close(descriptor)
        stream, *buffers = [
            piece if isinstance(piece, bytearray) else memory[piece[0]][piece[1] :][: piece[2]].data
            for piece in self.pieces
        ]
        return pickle.loads(stream, buffers=buffers)


def _return(give_back: Callable[[ReturnedBlock], None], number: int, forks: int) -> None:
    give_back(ReturnedBlock(number, is_reusable=forks == _forks))


class SharedMemory:
    """A worker's memory for batches. Reusing it saves a fault and a clearing for every page."""

    def __init__(self) -> None:
        self._numbers = itertools.count()
        self._blocks: dict[int, _Block] = {}
        self._fresh: list[_Block] = []  # Those handed out since the last result.
        self._loans: list[weakref.ref[_Bytes]] = []  # Those of `lend`, for the latest batch.
        self._lends_blocks = False

    def allocate(self, size: int) -> torch.Tensor:
        if size < SHARED_BYTES:
            return torch.empty(size, dtype=torch.uint8, device="cpu")
        block, data = self._lease(size)
        self._fresh.append(block)
        return torch.from_numpy(data)

    def lend(
        self, shape: tuple[int, ...], dtype: torch.dtype, channels_last: bool
    ) -> torch.Tensor | None:
        """Returns memory for one sample's image, which a collate_fn may pass on as it is.

        The memory is shared only if the batch before had a few such tensors in its result, and the
        user's code has kept none of them. Otherwise the parent could change what that code keeps.
        """
        size = math.prod(shape) * dtype.itemsize
        if channels_last or size < _LEAST_LENT:
            return None
        is_shared = self._lends_blocks and len(self._loans) < _MAX_DESCRIPTORS
        data = self.allocate(size).numpy() if is_shared else np.empty(size, np.uint8)
        self._loans.append(weakref.ref(data))
        return torch.from_numpy(data).view(dtype).view(shape)

    def share(self, value: Any) -> tuple[SharedResult, list[int]]:
        """Returns a message and its descriptors. Buffers outside the blocks are copied into one.

        A small buffer, such as the labels, stays in the message, or keeping it would keep the
        images.
        """
        self._lends_blocks = len(self._loans) < _MAX_DESCRIPTORS and self._has_live_loans()
        parts = [np.frombuffer(buffer, np.uint8) for buffer in pickle_result(value)]
        fresh, self._fresh = self._fresh[-(_MAX_DESCRIPTORS - 1) :], []
        places = [_find(part, fresh) for part in parts]
        outside = [i for i, place in enumerate(places) if place is None]
        self._copy_into_one(parts, places, _worth_sharing(parts, outside))
        used = {place[0].number: place[0] for place in places if place}
        for block in used.values():
            block.is_with_parent = True
        pieces: list[bytearray | tuple[int, int, int]] = [
            (place[0].number, place[1], len(part)) if place else bytearray(part.data)
            for part, place in zip(parts, places, strict=True)
        ]
        sizes = [(block.number, len(block.memory)) for block in used.values()]
        return SharedResult(sizes, pieces), [block.descriptor for block in used.values()]

    def take_back(self, returned: list[ReturnedBlock]) -> None:
        """Is called between batches, which is also when surplus blocks are freed."""
        self._lends_blocks &= not self._has_live_loans()
        self._loans.clear()
        for number, is_reusable in returned:
            if not is_reusable:
                self._forget(number)
            elif number in self._blocks:
                self._blocks[number].is_with_parent = False
        blocks = list(self._blocks.values())
        for block in blocks:
            block.idle_batches = block.idle_batches + 1 if block.is_free else 0
        unused = [block for block in blocks if block.idle_batches > _MAX_IDLE_BATCHES]
        for block in unused + blocks[:-_MAX_BLOCKS]:
            self._forget(block.number)

    def _has_live_loans(self) -> bool:
        return any(loan() is not None for loan in self._loans)

    def _forget(self, number: int) -> None:
        if block := self._blocks.pop(number, None):
            os.close(block.descriptor)

    def _lease(self, size: int) -> tuple[_Block, _Bytes]:
        fitting = (b for b in self._blocks.values() if size <= len(b.memory) <= 2 * size)
        block = next((b for b in fitting if b.is_free), None) or self._new_block(size)
        # Through a memoryview, so that NumPy's views keep this array alive and not the whole.
        data = np.frombuffer(block.memory.data, np.uint8, size)
        block.lease, block.idle_batches = weakref.ref(data), 0
        return block, data

    def _new_block(self, size: int) -> _Block:
        descriptor = _anonymous_file()
        capacity = size + size // 8  # Pages that are never written take no memory.
        os.ftruncate(descriptor, capacity)
        block = _Block(next(self._numbers), descriptor, _mapped(descriptor, capacity))
        self._blocks[block.number] = block
        return block

    def _copy_into_one(self, parts: list[_Bytes], places: list[_Place], chosen: list[int]) -> None:
        if not chosen:
            return
        padded = (len(parts[i]) + -len(parts[i]) % _ALIGNMENT for i in chosen)
        *offsets, size = itertools.accumulate(padded, initial=0)
        block, data = self._lease(size)
        for i, offset in zip(chosen, offsets, strict=True):
            data[offset : offset + len(parts[i])] = parts[i]
            places[i] = block, offset


def _find(part: _Bytes, blocks: list[_Block]) -> _Place:
    offsets = ((block, block.offset_of(part)) for block in blocks if len(part) >= SHARED_BYTES)
    return next(((block, offset) for block, offset in offsets if offset is not None), None)


def _worth_sharing(parts: list[_Bytes], outside: list[int]) -> list[int]:
    """The smallest go in the message, as long as that stays short enough never to block."""
    by_size = sorted(outside, key=lambda i: len(parts[i]))
    totals = itertools.accumulate(len(parts[i]) for i in by_size)
    return [i for i, total in zip(by_size, totals, strict=True) if total >= SHARED_BYTES]


def _mapped(descriptor: int, size: int) -> _Bytes:
    """Maps a file. Python's mmap would hold a descriptor for each batch that the user keeps."""
    path = f"/dev/fd/{descriptor}"
    return torch.from_file(path, shared=True, size=size, dtype=torch.uint8, device="cpu").numpy()


def _anonymous_file() -> int:
    if hasattr(os, "memfd_create"):
        return os.memfd_create("stoker-batch")
    with tempfile.TemporaryFile() as file:
        return os.dup(file.fileno())


def send(connection: socket.socket, message: bytes, descriptors: Sequence[int] = ()) -> None:
    """Sends one message, with file descriptors attached."""
    framed = _LENGTH.pack(len(message)) + message
    sent = socket.send_fds(connection, [framed], descriptors) if descriptors else 0
    if sent < len(framed):
        connection.sendall(memoryview(framed)[sent:])


def receive(connection: socket.socket) -> tuple[bytearray, list[int]]:
    """Returns one message and its descriptors. Raises EOFError if the other end has gone."""
    start, descriptors, flags, _ = socket.recv_fds(connection, _LENGTH.size, _MAX_DESCRIPTORS)
    if flags & socket.MSG_CTRUNC:
        raise OSError("a batch could not be received, since there are too many open files")
    (length,) = _LENGTH.unpack(start + _exactly(connection, _LENGTH.size - len(start)))
    return _exactly(connection, length), descriptors


def _exactly(connection: socket.socket, count: int) -> bytearray:
    data = bytearray(count)
    rest = memoryview(data)
    while rest:
        if not (received := connection.recv_into(rest)):
            raise EOFError
        rest = rest[received:]
    return data

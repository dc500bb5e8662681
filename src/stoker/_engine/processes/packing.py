"""Lays a worker's result out so that its tensors and arrays cross in shared memory."""

import os
import pickle
import weakref
from collections.abc import Callable
from itertools import accumulate
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from stoker._engine.processes.blocks import SHARED_BYTES, Block, Blocks, mapped
from stoker._engine.processes.pickling import pickle_result
from stoker._engine.processes.wire import MAX_DESCRIPTORS

_ALIGNMENT = 64

_Place = tuple[Block, int] | None  # with an offset


class Packed(NamedTuple):
    blocks: list[tuple[int, int]]  # The number and the size of each; the descriptors come along.
    # The pickle, then each of its buffers: as it is, or as a block, an offset and a length.
    pieces: list[bytearray | tuple[int, int, int]]


def pack(value: Any, blocks: Blocks) -> tuple[Packed, list[int]]:
    """What is not in a block already is copied into one more, unless it is little.

    A small piece, such as the labels, never shares a block, or keeping it would keep the images.
    """
    parts = [np.frombuffer(buffer, np.uint8) for buffer in pickle_result(value)]
    fresh = blocks.take_fresh()[-(MAX_DESCRIPTORS - 1) :]
    places = [_find(part, fresh) for part in parts]
    loose = [i for i, place in enumerate(places) if place is None]
    _copy_into_one(parts, places, _worth_sharing(parts, loose), blocks)
    used = {place[0].number: place[0] for place in places if place}
    for block in used.values():
        block.lent = True
    pieces: list[bytearray | tuple[int, int, int]] = [
        (place[0].number, place[1], len(part)) if place else bytearray(part.data)
        for part, place in zip(parts, places, strict=True)
    ]
    sizes = [(block.number, len(block.memory)) for block in used.values()]
    return Packed(sizes, pieces), [block.descriptor for block in used.values()]


def unpack(packed: Packed, descriptors: list[int], give_back: Callable[[int], None]) -> Any:
    """`give_back` gets a block's number when the last reference into it is gone."""
    memory = {}
    try:
        for (number, size), descriptor in zip(packed.blocks, descriptors, strict=True):
            memory[number] = mapped(descriptor, size)
            weakref.finalize(memory[number], give_back, number).atexit = False
    finally:
        for descriptor in descriptors:
            os.close(descriptor)
    stream, *buffers = [
        piece if isinstance(piece, bytearray) else memory[piece[0]][piece[1] :][: piece[2]].data
        for piece in packed.pieces
    ]
    return pickle.loads(stream, buffers=buffers)


def _find(part: NDArray[np.uint8], blocks: list[Block]) -> _Place:
    offsets = ((block, block.offset_of(part)) for block in blocks if len(part) >= SHARED_BYTES)
    return next(((block, offset) for block, offset in offsets if offset is not None), None)


def _worth_sharing(parts: list[NDArray[np.uint8]], loose: list[int]) -> list[int]:
    """The smallest go in the message, as long as that stays short enough never to block."""
    by_size = sorted(loose, key=lambda i: len(parts[i]))
    totals = accumulate(len(parts[i]) for i in by_size)
    return [i for i, total in zip(by_size, totals, strict=True) if total >= SHARED_BYTES]


def _copy_into_one(
    parts: list[NDArray[np.uint8]], places: list[_Place], chosen: list[int], blocks: Blocks
) -> None:
    if not chosen:
        return
    padded = (len(parts[i]) + -len(parts[i]) % _ALIGNMENT for i in chosen)
    *offsets, size = accumulate(padded, initial=0)
    block, data = blocks.lease(size)
    blocks.take_fresh()
    for i, offset in zip(chosen, offsets, strict=True):
        data[offset : offset + len(parts[i])] = parts[i]
        places[i] = block, offset

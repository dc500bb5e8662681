"""Pickles a worker's result so that its tensors and arrays cross in shared memory."""

import io
import os
import pickle
import sys
import weakref
from collections.abc import Callable
from functools import lru_cache, reduce
from types import FunctionType
from typing import Any, NamedTuple

import cloudpickle
import numpy as np
import torch
from numpy.typing import NDArray

from stoker.engine.processes.blocks import SHARED_BYTES, Block, Blocks, mapped
from stoker.engine.processes.wire import MAX_DESCRIPTORS

_ALIGNMENT = 64


class Packed(NamedTuple):
    blocks: list[tuple[int, int]]  # The number and the size of each; the descriptors come along.
    # The pickle, then each of its buffers: as it is, or as a block, an offset and a length.
    pieces: list[bytearray | tuple[int, int, int]]


def pack(value: Any, blocks: Blocks) -> tuple[Packed, list[int]]:
    """What is not in a block already is copied into one more, unless it is little.

    A small piece, such as the labels, never shares a block, or keeping it would keep the images.
    """
    file, buffers = io.BytesIO(), list[pickle.PickleBuffer]()
    _ResultPickler(file, protocol=5, buffer_callback=buffers.append).dump(value)
    parts = [np.frombuffer(b, np.uint8) for b in (file.getbuffer(), *(b.raw() for b in buffers))]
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


def _dense_bytes(tensor: torch.Tensor) -> tuple[torch.Tensor, NDArray[np.uint8]]:
    """The tensor with no gaps between its items, and their bytes."""
    packed = tensor.ndim == 4 and tensor.is_contiguous(memory_format=torch.channels_last)
    dense = tensor if packed else tensor.contiguous()
    return dense, dense.as_strided((dense.numel(),), (1,)).view(torch.uint8).numpy()


def pickled(value: Any) -> bytes:
    """For a task. Classes go by their definition, since the worker may have no main module."""
    file = io.BytesIO()
    _TaskPickler(file, protocol=5).dump(value)
    return file.getvalue()


_Place = tuple[Block, int] | None


def _find(part: NDArray[np.uint8], blocks: list[Block]) -> _Place:
    offsets = ((block, block.offset_of(part)) for block in blocks if len(part) >= SHARED_BYTES)
    return next(((block, offset) for block, offset in offsets if offset is not None), None)


def _worth_sharing(parts: list[NDArray[np.uint8]], loose: list[int]) -> list[int]:
    """The smallest go in the message, as long as that stays short enough never to block."""
    by_size = sorted(loose, key=lambda i: len(parts[i]))
    totals = np.cumsum([len(parts[i]) for i in by_size])
    return [i for i, total in zip(by_size, totals, strict=True) if total >= SHARED_BYTES]


def _copy_into_one(
    parts: list[NDArray[np.uint8]], places: list[_Place], chosen: list[int], blocks: Blocks
) -> None:
    if not chosen:
        return
    *offsets, size = np.cumsum(
        [0, *(-(-len(parts[i]) // _ALIGNMENT) * _ALIGNMENT for i in chosen)]
    ).tolist()
    block, data = blocks.lease(size)
    blocks.take_fresh()
    for i, offset in zip(chosen, offsets, strict=True):
        data[offset : offset + len(parts[i])] = parts[i]
        places[i] = block, offset


class _TaskPickler(cloudpickle.Pickler):  # type: ignore[misc]
    def reducer_override(self, value: Any) -> Any:
        # torch would pickle the whole storage of a view.
        if isinstance(value, torch.Tensor) and is_ordinary(value):
            return _reduce_tensor(value)
        return super().reducer_override(value)


class _ResultPickler(_TaskPickler):
    def reducer_override(self, value: Any) -> Any:
        # The parent has the original, which a copy of its definition would overwrite.
        named = isinstance(value, type | FunctionType) and "<" not in value.__qualname__
        if named and value.__module__ == "__main__":
            return _from_main, (value.__qualname__,)
        if isinstance(value, type) and "<locals>" in value.__qualname__:
            return _local_class, (value.__base__, id(value), value.__qualname__, _definition(value))
        return super().reducer_override(value)


def is_ordinary(tensor: torch.Tensor) -> bool:
    """Whether its bytes, type, shape and attributes are all there is to it."""
    kind = type(tensor)
    return (
        (kind is torch.Tensor or kind.__module__.startswith("torchvision.tv_tensors"))
        and tensor.device.type == "cpu"
        and tensor.layout == torch.strided
        and not (tensor.requires_grad or tensor.is_quantized or tensor.is_nested)
        and not (tensor.is_conj() or tensor.is_neg())
        and tensor.numel() > 0
    )


def _reduce_tensor(tensor: torch.Tensor) -> tuple[Any, ...]:
    dense, data = _dense_bytes(tensor.as_subclass(torch.Tensor))
    layout = (dense.dtype, tuple(dense.shape), dense.stride())
    return _tensor, (pickle.PickleBuffer(data.data), *layout, type(tensor), vars(tensor))


def _tensor(
    buffer: Any, dtype: torch.dtype, shape: Any, strides: Any, kind: type, attributes: Any
) -> Any:
    items = torch.frombuffer(buffer, dtype=dtype)
    # A small one gets memory of torch's own, which can be resized.
    tensor = (items.clone() if len(buffer) < SHARED_BYTES else items).as_strided(shape, strides)
    tensor = tensor if kind is torch.Tensor else tensor.as_subclass(kind)
    vars(tensor).update(attributes)
    return tensor


def _from_main(name: str) -> Any:
    return reduce(getattr, name.split("."), sys.modules["__main__"])


@lru_cache(maxsize=256)
def _definition(kind: type) -> bytes:
    definition: bytes = cloudpickle.dumps(kind)
    return definition


def _local_class(base: type, address: int, name: str, definition: bytes) -> Any:
    """After a fork, the parent has the very class at the same address."""
    siblings: list[type] = type.__subclasses__(base)
    same = (k for k in siblings if (id(k), k.__qualname__) == (address, name))
    return next(same, None) or pickle.loads(definition)

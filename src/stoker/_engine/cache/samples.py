"""Keeps finished samples of any structure, in a cache store or on a device."""

import io
import itertools
import pickle
import struct
from collections.abc import Callable
from typing import Any, NamedTuple, Protocol

import cloudpickle
import numpy as np
import torch
from numpy.typing import NDArray

from stoker._base.tensors import bytes_of
from stoker._engine.cache.stores import StoreFile
from stoker._storage.local import UNREACHABLE

_PREFACE = struct.Struct("<qqq")  # the tag, the version, and the size of the pickle
_ALIGNMENT = 64


class CacheKey(NamedTuple):
    """Identifies what a sample was made from, and the version of its file."""

    tag: int
    version: int

    def fits(self, kept: "CacheKey") -> bool:
        """A file that cannot be reached has not been seen to change."""
        return self.tag == kept.tag and self.version in (kept.version, UNREACHABLE)


class Usage(NamedTuple):
    samples: int = 0
    bytes: int = 0
    max_bytes: int = 0
    problem: str = ""


class CachedSample(NamedTuple):
    """A sample's tensors, which still belong to the cache, and a pickle of all else."""

    rest: bytes
    tensor: Callable[[Any], torch.Tensor]  # It takes the pickle's reference to a tensor.

    def sample(self, lends_first: bool) -> Any:
        """Returns a copy. With `lends_first`, the first tensor is left for the caller to copy."""
        unpickler, numbers = _Unpickler(io.BytesIO(self.rest)), itertools.count()
        unpickler.tensor = lambda place: (
            self.tensor(place) if next(numbers) == 0 and lends_first else self.tensor(place).clone()
        )
        return unpickler.load()


class Samples(Protocol):
    """A cache of finished samples, by their numbers."""

    def find(self, number: int, key: CacheKey) -> CachedSample | None: ...

    def put(self, number: int, key: CacheKey, sample: Any) -> None:
        """Keeps a copy, if there is room."""

    def usage(self) -> Usage: ...


class InStore:
    """Keeps samples in a cache store. A record is a preface, the pickle and each tensor's bytes."""

    def __init__(self, file: StoreFile) -> None:
        self._file = file

    def find(self, number: int, key: CacheKey) -> CachedSample | None:
        if (record := self._file.store.find(number)) is None:
            return None
        tag, version, size = _PREFACE.unpack_from(record.data)
        if not key.fits(CacheKey(tag, version)):
            del record  # Its room is given back only once nothing reads it.
            self._file.store.drop(number)
            return None
        body = torch.from_numpy(record[_padded(_PREFACE.size + size) :])
        rest = record[_PREFACE.size : _PREFACE.size + size].tobytes()
        return CachedSample(rest, lambda place: _tensor_in(body, *place))

    def put(self, number: int, key: CacheKey, sample: Any) -> None:
        parts: list[NDArray[np.uint8]] = []

        def place(tensor: torch.Tensor) -> Any:
            start = sum(map(len, parts))
            data = bytes_of(tensor.cpu().contiguous())
            parts.extend([data, np.zeros(-len(data) % _ALIGNMENT, np.uint8)])
            return start, len(data), tensor.dtype, tuple(tensor.shape)

        if self._file.store.has_room(_PREFACE.size):
            rest = _pickled(sample, place)
            head = _PREFACE.pack(*key, len(rest)) + rest
            first = np.frombuffer(head.ljust(_padded(len(head)), b"\0"), np.uint8)
            self._file.store.put(number, [first, *parts])

    def usage(self) -> Usage:
        store = self._file.store
        return Usage(store.records, store.bytes, self._file.dimensions.max_bytes, store.problem)


class OnDevice:
    """Keeps samples in this process, with their tensors on whichever device they are."""

    def __init__(self, max_bytes: int, max_samples: int) -> None:
        self._max_bytes = max_bytes
        self._max_samples = max_samples
        self._bytes = 0
        self._kept: dict[int, tuple[CacheKey, CachedSample, int]] = {}

    def find(self, number: int, key: CacheKey) -> CachedSample | None:
        if number in self._kept and not key.fits(self._kept[number][0]):
            self._bytes -= self._kept.pop(number)[2]
        return self._kept[number][1] if number in self._kept else None

    def put(self, number: int, key: CacheKey, sample: Any) -> None:
        if number in self._kept or len(self._kept) >= self._max_samples:
            return
        tensors: list[torch.Tensor] = []

        def place(tensor: torch.Tensor) -> int:
            tensors.append(tensor)
            return len(tensors) - 1

        rest = _pickled(sample, place)
        # An accelerator's allocator works in blocks of 512 bytes.
        size = len(rest) + sum(-(-tensor.nbytes // 512) * 512 for tensor in tensors)
        if self._bytes + size <= self._max_bytes:
            copies = [tensor.clone() for tensor in tensors]
            self._kept[number] = key, CachedSample(rest, copies.__getitem__), size
            self._bytes += size

    def usage(self) -> Usage:
        return Usage(len(self._kept), self._bytes, self._max_bytes)


def _padded(size: int) -> int:
    return size + -size % _ALIGNMENT


def _tensor_in(body: torch.Tensor, start: int, size: int, dtype: Any, shape: Any) -> torch.Tensor:
    if size == 0:
        return torch.empty(shape, dtype=dtype, device="cpu")
    return body[start : start + size].view(dtype).view(shape)


def _pickled(sample: Any, place: Callable[[torch.Tensor], Any]) -> bytes:
    pickler = _Pickler(file := io.BytesIO(), protocol=5)
    pickler.place = place
    try:
        pickler.dump(sample)
    except (pickle.PicklingError, TypeError) as error:
        raise TypeError(f"a 'transformed' cache cannot keep this sample: {error}") from error
    return file.getvalue()


class _Pickler(cloudpickle.Pickler):  # type: ignore[misc]
    place: Callable[[torch.Tensor], Any]

    def persistent_id(self, value: Any) -> Any:
        if not isinstance(value, torch.Tensor) or value.layout != torch.strided:
            return None
        plain = value.detach().as_subclass(torch.Tensor).resolve_conj().resolve_neg()
        is_plain = type(value) is torch.Tensor and not vars(value)
        own = None if is_plain else (type(value), vars(value))
        return self.place(plain), own

    def reducer_override(self, value: Any) -> Any:
        # Pickled by value, a class from the main script would be defined again at every hit.
        if isinstance(value, type) and "<locals>" not in value.__qualname__:
            return NotImplemented
        return super().reducer_override(value)


class _Unpickler(pickle.Unpickler):
    tensor: Callable[[Any], torch.Tensor]

    def persistent_load(self, pid: Any) -> Any:
        place, own = pid
        tensor = self.tensor(place)
        if own:
            tensor = tensor.as_subclass(own[0])
            vars(tensor).update(own[1])
        return tensor

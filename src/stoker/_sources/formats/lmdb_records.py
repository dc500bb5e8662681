"""The wrappers that other tools put around an image in an LMDB value."""

from collections.abc import Callable, Iterator
from typing import Any

import numpy as np

from stoker._base import limits
from stoker._base.errors import import_extra
from stoker._sources import unpickling
from stoker._sources.pixels import as_bytes, as_rgb

# From a start in a record and a length, to at most that many bytes.
ReadPart = Callable[[int, int], bytes]

_CHANNELS, _HEIGHT, _WIDTH, _DATA, _LABEL, _FLOATS, _ENCODED = range(1, 8)
_VARINT, _FIXED_64, _BYTES, _FIXED_32 = 0, 1, 2, 5
_HEAD_BYTES = 64  # hold all fields up to the data, or all after it


def is_datum(data: bytes) -> bool:
    try:
        numbers = {number for number, _ in _fields(data)}
    except ValueError:
        return False
    return bool(numbers & {_DATA, _FLOATS}) and numbers <= set(range(1, 8))


def from_datum(data: bytes, _: Any, *, is_bgr: bool) -> tuple[Any, int]:
    """Caffe's protobuf message."""
    fields: dict[int, Any] = {}
    floats = []
    for number, value in _fields(data):
        fields[number] = value
        floats += [value] if number == _FLOATS else []
    label = _signed(fields.get(_LABEL, 0))
    if fields.get(_ENCODED):
        return fields.get(_DATA, b""), label
    shape = [fields.get(number, 0) for number in (_CHANNELS, _HEIGHT, _WIDTH)]
    if _DATA in fields or not floats:
        values = np.frombuffer(fields.get(_DATA, b""), np.uint8)
    else:
        values = as_bytes(np.frombuffer(b"".join(floats), "<f4"))
    if values.size != shape[0] * shape[1] * shape[2] or not values.size:
        raise ValueError(f"a Datum of shape {tuple(shape)} has {values.size} values")
    pixels = as_rgb(values.reshape(shape).transpose(1, 2, 0))
    return pixels[:, :, ::-1] if is_bgr else pixels, label


def datum_label(read: ReadPart, size: int) -> int:
    """Steps over the pixels. Protobuf writes the fields in the order of their numbers."""
    start, at, part = 0, 0, read(0, _HEAD_BYTES)
    while start + at < size:
        if at >= len(part):
            start, at, part = start + at, 0, read(start + at, _HEAD_BYTES)
        tag, at = _varint(part, at)
        if tag >> 3 > _LABEL:
            break
        value, at = _varint(part, at)
        if tag >> 3 == _LABEL:
            return _signed(value)
        if tag & 7 == _BYTES:
            start, at, part = start + at + value, 0, b""
    return 0


def _signed(value: int) -> int:
    return (value + (1 << 31)) % (1 << 32) - (1 << 31)


def _fields(data: bytes) -> Iterator[tuple[int, Any]]:
    at = 0
    while at < len(data):
        tag, at = _varint(data, at)
        value: Any
        if tag & 7 == _VARINT:
            value, at = _varint(data, at)
        elif tag & 7 in (_BYTES, _FIXED_32, _FIXED_64):
            size, at = _varint(data, at) if tag & 7 == _BYTES else (4 if tag & 4 else 8, at)
            value, at = data[at : at + size], at + size
        if tag & 7 not in (_VARINT, _BYTES, _FIXED_32, _FIXED_64) or at > len(data):
            raise ValueError("its Datum is cut off or damaged")
        yield tag >> 3, value


def _varint(data: bytes, at: int) -> tuple[int, int]:
    value = 0
    for count, byte in enumerate(data[at : at + 10]):
        value |= (byte & 0x7F) << 7 * count
        if byte < 0x80:
            return value, at + count + 1
    raise ValueError("its Datum is cut off or damaged")


def from_pickle(data: bytes, _: Any) -> tuple[Any, Any]:
    return _pair(unpickling.measured(data))


def from_msgpack(data: bytes, _: Any) -> tuple[Any, Any]:
    record = import_extra("msgpack", "lmdb").unpackb(data, raw=True, object_hook=_unpacked)
    limits.Measure(limits.Unpacking(len(data))).check(record)
    return _pair(record)


PAIRS = {"pickles": from_pickle, "msgpack": from_msgpack}


def _unpacked(value: dict[bytes, Any]) -> Any:
    """Arrays, as msgpack-numpy writes them."""
    if b"data" not in value or b"type" not in value:
        return value.get(b"data", value)
    kind = np.dtype(unpickling.text(value[b"type"]))
    if kind.kind in "SV":
        return value[b"data"]
    array = np.frombuffer(value[b"data"], kind).reshape(value.get(b"shape", ()))
    return array.tobytes() if array.ndim == 1 and kind == np.uint8 and array.size > 1 else array


def _pair(record: Any) -> tuple[Any, Any]:
    """folder2lmdb passes each sample through a DataLoader, which wraps it as a batch of one."""
    if not isinstance(record, list | tuple) or len(record) < 2:
        raise ValueError(f"expected an image and a label, not a {type(record).__name__}")
    image, label = _only(record[0]), _only(record[1])
    if isinstance(image, np.ndarray):
        image = image[0] if image.ndim > 1 and len(image) == 1 else image
        image = image.tobytes() if image.ndim == 1 else as_rgb(as_bytes(image))
    if isinstance(label, np.ndarray | np.generic) and label.size == 1:
        label = label.item()
    return bytes(image) if isinstance(image, bytearray) else image, label


def _only(value: Any) -> Any:
    return value[0] if isinstance(value, list | tuple) and len(value) == 1 else value

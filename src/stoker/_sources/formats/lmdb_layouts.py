"""The layouts that tools write into LMDB: telling them apart, and taking their records apart."""

import posixpath
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np

from stoker._base import limits
from stoker._base.errors import import_extra, reading
from stoker._base.strings import Strings
from stoker._codecs import pillow
from stoker._sources.arrays import as_bytes, as_rgb
from stoker._sources.containers import archives, lmdb_pages, unpickling
from stoker._sources.containers.lmdb_pages import Value
from stoker._sources.containers.spans import make_spans
from stoker._sources.folders import trees
from stoker._sources.folders.layout import is_image
from stoker._sources.formats import packed
from stoker._sources.targets import JsonColumn
from stoker._storage.cache.tables import Table, Unpacked
from stoker._storage.location import Location

Read = Callable[[Value], bytes]

# From a start in a record and a length, to at most that many bytes.
ReadPart = Callable[[int, int], bytes]

_CHANNELS, _HEIGHT, _WIDTH, _DATA, _LABEL, _FLOATS, _ENCODED = range(1, 8)
_VARINT, _FIXED_64, _BYTES, _FIXED_32 = 0, 1, 2, 5
_HEAD_BYTES = 64  # hold all fields up to the data, or all after it
UNKNOWN_CHANNELS = (
    "a Datum does not record the order of its raw colour channels; pass channels='BGR' if it was "
    "written through OpenCV, as by most of Caffe's tools, or else channels='RGB'"
)

_INERT = ("default_loader", "pil_loader")
_REPLACEMENTS: dict[str, Any] = {
    "torchvision.datasets.folder.ImageFolder": unpickling.Attributes,
    **{f"torchvision.datasets.folder.{name}": lambda: None for name in _INERT},
    **dict.fromkeys(("pathlib.PosixPath", "pathlib._local.PosixPath"), posixpath.join),
}


def scan(file: Location, state: Location | None, _: Unpacked) -> Table:
    """Lists a database's samples. `state` is the saved ImageFolder beside it, if there is one."""
    values = {value.key: value for value in lmdb_pages.values(file.blob)}
    if not values:
        raise ValueError("the database is empty")

    def read(value: Value) -> bytes:
        limits.check_record(value.size)
        return file.blob.read(value.offset, value.size) if value.content is None else value.content

    if packed.FACTS_KEY in values:
        return packed.scan(values, read) | {"layout": "packed"}
    if state:
        return _image_folder(values, _saved_image_folder(state))
    if b"num-samples" in values:
        return _numbered_pairs(values, read)
    if b"0" in values and (wrapped := _folder2lmdb(values, read)):
        return wrapped
    first = next(iter(values.values()))
    if is_datum(data := read(first)):
        fields = dict(_fields(data))
        has_raw_colour = not fields.get(_ENCODED) and fields.get(_CHANNELS) == 3
        return _samples("Caffe Datums", list(values.values()), has_raw_colour=has_raw_colour)
    return _bare_images(values, read)


def _samples(layout: str, values: list[Value], labels: Any = None, **others: Any) -> Table:
    return {
        "layout": layout,
        "spans": make_spans([v.offset for v in values], [v.size for v in values]),
        "names": Strings.of(value.key for value in values),
        "labels": np.full(len(values), -1) if labels is None else np.array(labels, np.int64),
        "classes": [],
        "left_out": [],
        **others,
    }


def _lookup(values: dict[bytes, Value], key: bytes) -> Value:
    if key not in values:
        raise ValueError(f"the record {key!r} is missing")
    return values[key]


def _saved_image_folder(state: Location) -> dict[str, Any]:
    """Reads what `torch.save` wrote: a zip file, or before torch 1.6 the fourth of five pickles."""
    with reading(state):
        if state.head.startswith(b"PK"):
            archive = archives.ZipInMemory(state.read())
            names = [name for name in archive.names if name.endswith("/data.pkl")]
            data = archive.read(names[0] if names else "data.pkl")
        else:
            data = unpickling.after(3, state.read())
        folder = unpickling.with_text_keys(unpickling.measured(data, _REPLACEMENTS))
        samples = folder.get("samples") or folder["imgs"]
        return {"samples": samples, "classes": list(map(unpickling.text, folder["classes"]))}


def _image_folder(values: dict[bytes, Value], folder: dict[str, Any]) -> Table:
    """Lists an ImageFolder's samples. The keys are its old paths, so the tree may have moved."""
    keys = Strings.of(path for path, _ in folder["samples"])
    found = [_lookup(values, key) for key in keys.take(range(len(keys)))]
    labels = [label for _, label in folder["samples"]]
    return _samples("an ImageFolder", found, labels, classes=folder["classes"])


def _numbered_pairs(values: dict[bytes, Value], read: Read) -> Table:
    """Lists the layout of text recognition: `image-000000001` and `label-000000001`."""
    numbers = range(1, int(read(values[b"num-samples"])) + 1)
    images = [_lookup(values, b"image-%09d" % number) for number in numbers]
    texts = [unpickling.text(read(_lookup(values, b"label-%09d" % n))) for n in numbers]
    return _samples("images and texts", images, texts=JsonColumn.strings_of(texts))


def _folder2lmdb(values: dict[bytes, Value], read: Read) -> Table | None:
    """Lists folder2lmdb's records by their numbers, which a cursor's order would scramble."""
    first = read(values[b"0"])
    found = sorted((v for v in values.values() if v.key.isdigit()), key=lambda v: int(v.key))
    if _is_image(first):
        others = [unpickling.text(key) for key in values if not key.isdigit()]
        return _samples("bare images", found, left_out=others)
    if first[:1] == b"\x92":
        layout = "msgpack"
    elif first[:1] in b"\x80(]" and first.endswith(b"."):
        layout = "pickles"
    elif b"__len__" in values or b"__keys__" in values:
        raise ValueError(
            "its records are neither pickles nor msgpack; if pyarrow.serialize wrote them, "
            "which pyarrow has since removed, convert them with a pyarrow older than 12"
        )
    else:
        return None
    if layout == "pickles" and b"__len__" in values:
        count = int(unpickling.loads(read(values[b"__len__"])))
        found = [_lookup(values, b"%d" % number) for number in range(count)]
    return _samples(layout, found)


def _bare_images(values: dict[bytes, Value], read: Read) -> Table:
    """Lists plain image files. Only small values are checked: notes are small, and cost no read."""
    images, others = list[Value](), list[Value]()
    for value in values.values():
        is_note = value.content is not None and not _is_image(value.content)
        is_kept = is_image(unpickling.text(value.key)) or not (
            is_note or value.key.startswith(b"__")
        )
        (images if is_kept else others).append(value)
    if not any(_is_image(read(value)) for value in images[:8]):
        first = next(iter(values))
        raise ValueError(f"its records, such as {first!r}, are not images in any known layout")
    left_out = [unpickling.text(value.key) for value in others]
    return _samples("bare images", images, left_out=left_out, **_class_folders(images))


def _class_folders(images: list[Value]) -> Table:
    """Returns the tree that the keys make, if they are the paths of one."""
    paths = [unpickling.text(value.key).replace("\\", "/") for value in images]
    folders = {posixpath.dirname(path) for path in paths}
    if not any(folders) or not all(map(is_image, paths)):
        return {}
    shared = len(posixpath.commonprefix([folder + "/" for folder in folders]).rpartition("/")[0])
    if len(folders) == 1:  # Another split may show that the one folder is a class.
        shared = len(posixpath.dirname(*folders))
    return trees.index_tree([archives.plain_path(path[shared:]) for path in paths])


def _is_image(data: bytes) -> bool:
    try:
        return data.startswith(b"\xff\xd8\xff") or bool(pillow.open_image(data))
    except Exception:
        return False


def is_datum(data: bytes) -> bool:
    try:
        numbers = {number for number, _ in _fields(data)}
    except ValueError:
        return False
    return bool(numbers & {_DATA, _FLOATS}) and numbers <= set(range(1, 8))


def from_datum(data: bytes, _: Any, *, channels: str | None) -> tuple[Any, int]:
    """Returns the image and the label in Caffe's protobuf message."""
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
    if channels is None and shape[0] == 3:
        raise ValueError(UNKNOWN_CHANNELS)
    pixels = as_rgb(values.reshape(shape).transpose(1, 2, 0))
    return pixels[:, :, ::-1] if channels == "BGR" else pixels, label


def datum_label(read: ReadPart, size: int) -> int:
    """Reads only a Datum's label. Protobuf writes the fields in the order of their numbers."""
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
    """Rebuilds an array as msgpack-numpy writes it."""
    if b"data" not in value or b"type" not in value:
        return value.get(b"data", value)
    kind = np.dtype(unpickling.text(value[b"type"]))
    if kind.kind in "SV":
        return value[b"data"]
    array = np.frombuffer(value[b"data"], kind).reshape(value.get(b"shape", ()))
    return array.tobytes() if array.ndim == 1 and kind == np.uint8 and array.size > 1 else array


def _pair(record: Any) -> tuple[Any, Any]:
    """Returns a record's image and label. folder2lmdb wraps each as a batch of one."""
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

"""Tells from its keys and values which tool wrote an LMDB database, and lists its samples."""

import posixpath
from collections.abc import Callable
from typing import Any

import numpy as np

from stoker._base import limits
from stoker._base.errors import reading
from stoker._base.strings import Strings
from stoker._codecs import pillow
from stoker._sources import lmdb_pages, trees, unpickling, zips
from stoker._sources.formats import lmdb_records, packed
from stoker._sources.layout import is_image
from stoker._sources.lmdb_pages import Value
from stoker._sources.spans import make_spans
from stoker._sources.targets import JsonColumn
from stoker._storage.cache.tables import Table, Unpacked
from stoker._storage.location import Location

Read = Callable[[Value], bytes]

_INERT = ("default_loader", "pil_loader")
_REPLACEMENTS: dict[str, Any] = {
    "torchvision.datasets.folder.ImageFolder": unpickling.Attributes,
    **{f"torchvision.datasets.folder.{name}": lambda: None for name in _INERT},
    **dict.fromkeys(("pathlib.PosixPath", "pathlib._local.PosixPath"), posixpath.join),
}


def scan(file: Location, state: Location | None, _: Unpacked) -> Table:
    """`state` is the saved ImageFolder beside it, if there is one."""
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
    if lmdb_records.is_datum(read(first)):
        return _samples("Caffe Datums", list(values.values()))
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
    """What `torch.save` wrote: a zip file, or before torch 1.6 the fourth of five pickles."""
    with reading(state):
        if state.head.startswith(b"PK"):
            archive = zips.InMemory(state.read())
            names = [name for name in archive.names if name.endswith("/data.pkl")]
            data = archive.read(names[0] if names else "data.pkl")
        else:
            data = unpickling.after(3, state.read())
        folder = unpickling.with_text_keys(unpickling.measured(data, _REPLACEMENTS))
        samples = folder.get("samples") or folder["imgs"]
        return {"samples": samples, "classes": list(map(unpickling.text, folder["classes"]))}


def _image_folder(values: dict[bytes, Value], folder: dict[str, Any]) -> Table:
    """The keys are paths as they were spelt then, so it does not matter where the tree is now."""
    keys = Strings.of(path for path, _ in folder["samples"])
    found = [_lookup(values, key) for key in keys.take(range(len(keys)))]
    labels = [label for _, label in folder["samples"]]
    return _samples("an ImageFolder", found, labels, classes=folder["classes"])


def _numbered_pairs(values: dict[bytes, Value], read: Read) -> Table:
    """The layout of text recognition: `image-000000001` and `label-000000001`."""
    numbers = range(1, int(read(values[b"num-samples"])) + 1)
    images = [_lookup(values, b"image-%09d" % number) for number in numbers]
    texts = [unpickling.text(read(_lookup(values, b"label-%09d" % n))) for n in numbers]
    return _samples("images and texts", images, texts=JsonColumn.strings_of(texts))


def _folder2lmdb(values: dict[bytes, Value], read: Read) -> Table | None:
    """The keys count from 0, which a cursor's order would scramble."""
    first = read(values[b"0"])
    found = sorted((v for v in values.values() if v.key.isdigit()), key=lambda v: int(v.key))
    if _is_image(first):
        return _samples("bare images", found)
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
    """Only small values are looked at, since counts and notes are small, and those cost no read."""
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
    """If the keys are the paths of a tree."""
    paths = [unpickling.text(value.key).replace("\\", "/") for value in images]
    folders = {posixpath.dirname(path) for path in paths}
    if len(folders) < 2 or not all(map(is_image, paths)):
        return {}
    shared = len(posixpath.commonprefix([folder + "/" for folder in folders]).rpartition("/")[0])
    return trees.index_tree([trees.plain_path(path[shared:]) for path in paths])


def _is_image(data: bytes) -> bool:
    try:
        return data.startswith(b"\xff\xd8\xff") or bool(pillow.open_image(data))
    except Exception:
        return False

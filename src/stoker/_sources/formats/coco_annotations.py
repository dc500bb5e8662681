"""Reads COCO's JSON into flat arrays, checks it, and makes each image's target from those."""

import contextlib
import json
import re
import reprlib
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np

from stoker import _core
from stoker._base.strings import Rows, Strings
from stoker._codecs.settings import pixel_limit
from stoker._sources.targets import JsonColumn
from stoker._storage.cache.tables import Table, Unpacked
from stoker._storage.location import Location

_Record = dict[str, Any]
Id = int | str
Category = tuple[Id, str]

_CATEGORIES = re.compile(rb'"categories"\s*:\s*(?=[\[{])')
_CATEGORY_ID = re.compile(rb'"category_id"\s*:\s*("[^"]*"|-?[0-9][0-9.]*)')
_MAX_CATEGORIES_BYTES = 1 << 25


def scan(location: Location, _: Unpacked, *, masks: bool, keypoints: bool) -> Table:
    """Parses a file. Images come in the order of their ids, as in torchvision's CocoDetection."""
    document = json.loads(location.read())
    if not isinstance(document, dict) or not document.get("images"):
        raise ValueError("expected COCO's JSON, with a list of 'images'; found none")
    images = _records(document, "images")
    images.sort(key=lambda image: _id_order(_field("image", image, "id", _own_id)))
    rows = {_field("image", image, "id", _id): row for row, image in enumerate(images)}
    if len(rows) < len(images):
        twice = Counter(_id(image["id"]) for image in images).most_common(1)[0][0]
        raise ValueError(f"several images have the id {twice!r}")
    notes = sorted(_records(document, "annotations"), key=lambda note: _row(note, rows))
    owners = [_row(note, rows) for note in notes]
    boxes = np.array([_box(note) for note in notes], np.float32).reshape(-1, 2, 2)
    corners = boxes[:, 0], boxes[:, 0] + boxes[:, 1]  # A box drawn backwards has negative sides.
    used = [_field("annotation", note, "category_id", _id) for note in notes]
    categories = _categories(document, used)
    positions = {id: position for position, (id, _) in enumerate(categories)}
    sides = ("height", "width")
    sizes = [[_optional("image", image, side, _whole) or 0 for side in sides] for image in images]
    table: Table = {
        "files": Strings.of(map(_file_name, images)),
        "ids": JsonColumn.strings_of(image["id"] for image in images),
        "sizes": np.array([size if all(size) else [0, 0] for size in sizes], np.int64),
        "firsts": np.searchsorted(owners, np.arange(len(images) + 1)),
        "boxes": np.concatenate([np.minimum(*corners), np.maximum(*corners)], axis=1),
        "labels": np.array([positions[id] for id in used], np.int64),  # as rows of "categories"
        "iscrowd": np.array(
            [_optional("annotation", n, "iscrowd", _whole) or 0 for n in notes], np.int64
        ),
        "area": np.array([_area(note) for note in notes], np.float32),
        "categories": categories,
    }
    if masks:
        sizes = [[_field("image", image, side, _whole) for side in sides] for image in images]
        shapes = (_shape(note, sizes[row]) for note, row in zip(notes, owners, strict=True))
        table["shapes"] = Strings.of(shapes)
        if notes and all(note.get("segmentation") in ([], [[]]) for note in notes):
            raise ValueError("every 'segmentation' is empty, so it has only boxes; drop masks=True")
    if keypoints:
        table["keypoints"] = _key_points(notes)
    return table


def scan_categories(location: Location, _: Unpacked) -> Table:
    """Finds a file's categories without parsing its annotations, which may take gigabytes."""
    data = location.read()
    used = [_id(json.loads(text)) for text in set(_CATEGORY_ID.findall(data))]
    # If the word occurs twice, one is some other object's key, and only a parser can tell which.
    if len(starts := [match.end() for match in _CATEGORIES.finditer(data)]) == 1:
        with contextlib.suppress(ValueError):
            text = data[starts[0] : starts[0] + _MAX_CATEGORIES_BYTES].decode(errors="replace")
            listed = json.JSONDecoder().raw_decode(text)[0]
            return {"categories": _categories({"categories": listed}, used)}
    document = json.loads(data)
    return {"categories": _categories(document, used) if isinstance(document, dict) else []}


@dataclass(frozen=True)
class Annotations:
    """The target column: for each image, a dict of its boxes, labels and so on."""

    table: Table

    def take(self, rows: Rows) -> list[_Record]:
        return [self._target(int(row)) for row in rows]

    def _target(self, row: int) -> _Record:
        import torch
        from torchvision import tv_tensors

        from stoker._sources.shapes import Shapes

        table = self.table
        own, size = slice(*table["firsts"][row : row + 2]), tuple(table["sizes"][row].tolist())

        def column(name: str) -> torch.Tensor:
            return torch.from_numpy(table[name][own].copy())

        target = {
            "boxes": tv_tensors.BoundingBoxes(
                column("boxes"), format="XYXY", canvas_size=size, device="cpu"
            ),
            **{name: column(name) for name in ("labels", "iscrowd", "area")},
            "image_id": json.loads(table["ids"].take([row])[0]),
        }
        if "shapes" in table:
            shapes = table["shapes"].take(range(own.start, own.stop))
            target["masks"] = Shapes(b"".join(shapes), len(shapes), size)
        if "keypoints" in table:
            points = column("keypoints")
            target["keypoints"] = tv_tensors.KeyPoints(
                points[..., :2].clone(), canvas_size=size, device="cpu"
            )
            target["visibility"] = points[..., 2].long()
        return target


def _records(document: _Record, name: str) -> list[_Record]:
    """Returns one of the file's lists. Some tools write it as an object, keyed by id."""
    value = document.get(name) or []
    records = list(value.values()) if isinstance(value, dict) else value
    if not isinstance(records, list) or not all(isinstance(each, dict) for each in records):
        raise ValueError(f"its {name!r} must be a list of objects")
    return records


def _field(kind: str, record: _Record, name: str, read: Callable[[Any], Any]) -> Any:
    """Reads one field of a record, or raises an error that names both."""
    try:
        if (value := record[name]) is None:
            raise KeyError(name)
        return read(value)
    except (KeyError, TypeError, ValueError, OverflowError):
        found = (
            f"{name!r} is {reprlib.repr(record[name])}" if name in record else f"it has no {name!r}"
        )
        raise ValueError(f"{kind} {record.get('id', '')}: {found}") from None


def _optional(kind: str, record: _Record, name: str, read: Callable[[Any], Any]) -> Any:
    return None if record.get(name) in (None, "") else _field(kind, record, name, read)


def _whole(value: Any) -> int:
    """Reads a whole number, which tools write as 3, 3.0 or "3"."""
    number = value if isinstance(value, int) else float(value)
    if number != int(number) or abs(number) >= 1 << 63:
        raise ValueError
    return int(number)


def _own_id(value: Any) -> Id:
    return value if isinstance(value, int | str) else _whole(value)


def _id(value: Any) -> Id:
    """Reads an id so that 3, 3.0 and "3" are one, since tools mix them within a file."""
    is_number = isinstance(value, str) and re.fullmatch(r"0|-?[1-9][0-9]{0,30}", value)
    return int(value) if is_number else _own_id(value)


def _id_order(id: Id) -> tuple[bool, Id]:
    return isinstance(id, str), id


def _file_name(image: _Record) -> str:
    """LVIS has no "file_name". The end of its URL is the path within COCO's root."""

    def text(value: Any) -> str:
        if not isinstance(value, str) or not value or "\0" in value:
            raise ValueError
        return value.replace("\\", "/")

    if not image.get("file_name") and image.get("coco_url"):
        return "/".join(_field("image", image, "coco_url", text).partition("?")[0].split("/")[-2:])
    return str(_field("image", image, "file_name", text))


def _row(note: _Record, rows: dict[Id, int]) -> int:
    if (image := _field("annotation", note, "image_id", _id)) not in rows:
        raise ValueError(
            f"annotation {note.get('id', '')}: there is no image {image!r} ('image_id')"
        )
    return rows[image]


def _box(note: _Record) -> list[float]:
    """Returns left, top, width and height. Without a box, it is that around the polygons."""

    def checked(values: Any) -> list[float]:
        if not isinstance(values, list):
            raise TypeError
        left, top, width, height = map(float, values)
        if not abs(left) + abs(top) + abs(width) + abs(height) < 1e30:
            raise ValueError
        return [left, top, width, height]

    def around(polygons: Any) -> list[float]:
        points = np.concatenate([np.array(each, np.float64).reshape(-1, 2) for each in polygons])
        return checked([*points.min(axis=0), *np.ptp(points, axis=0)])

    shape = note.get("segmentation")
    if note.get("bbox") in (None, []) and isinstance(shape, list) and shape:
        return list(_field("annotation", note, "segmentation", around))
    return list(_field("annotation", note, "bbox", checked))


def _shape(note: _Record, size: list[int]) -> bytes:
    """Returns an object's polygons or run lengths, checked and packed for the core."""
    shape, (height, width) = _field("annotation", note, "segmentation", lambda value: value), size
    try:
        if min(height, width) <= 0 or height * width > min(pixel_limit(), (1 << 31) - 1):
            raise ValueError(f"its image cannot be {width} x {height}")
        return _core.pack_shape(shape, (height, width))
    except ValueError as error:
        raise ValueError(f"annotation {note.get('id', '')}: bad 'segmentation': {error}") from None


def _area(note: _Record) -> float:
    area = _optional("annotation", note, "area", float)
    return abs(_box(note)[2] * _box(note)[3]) if area is None else float(area)


def _categories(document: _Record, used: list[Id]) -> list[Category]:
    """Returns ids and names, in the order of the ids. One that is not listed is named by its id."""
    named: dict[Id, str] = {}
    for category in _records(document, "categories"):
        id = _field("category", category, "id", _id)
        name = str(category.get("name", id))
        if named.setdefault(id, name) != name:
            raise ValueError(f"'categories' has the id {id!r} for both {named[id]!r} and {name!r}")
    every = {id: str(id) for id in set(used)} | named
    return sorted(every.items(), key=lambda category: _id_order(category[0]))


def _key_points(notes: list[_Record]) -> np.ndarray:
    """Returns x, y and visibility. An object with fewer points than others gets invisible ones."""

    def triples(values: Any) -> list[float]:
        if not isinstance(values, list) or len(values) % 3:
            raise ValueError
        return list(map(float, values))

    each = [_optional("annotation", note, "keypoints", triples) or [] for note in notes]
    if not (most := max(map(len, each), default=0)):
        raise ValueError("no annotation has 'keypoints'")
    padded = [[*points, *[0] * (most - len(points))] for points in each]
    return np.array(padded, np.float32).reshape(len(notes), -1, 3)

"""From COCO's JSON to flat arrays, and from those to each image's target."""

import json
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torchvision import tv_tensors

from stoker._base.errors import import_extra
from stoker._base.strings import Rows, Strings
from stoker._sources.formats import coco_shapes
from stoker._sources.targets import JsonColumn
from stoker._storage.cache.tables import Table, Unpacked
from stoker._storage.location import Location

_Record = dict[str, Any]


def scan(location: Location, _: Unpacked, *, masks: bool, keypoints: bool) -> Table:
    """Images are in the order of their ids, as in torchvision's CocoDetection."""
    document = json.loads(location.read())
    if not isinstance(document, dict) or not document.get("images"):
        raise ValueError("expected COCO's JSON, with a list of 'images'; found none")
    images = sorted(document["images"], key=lambda image: _field("image", image, "id"))
    rows = {image["id"]: row for row, image in enumerate(images)}
    if len(rows) < len(images):
        twice = Counter(image["id"] for image in images).most_common(1)[0][0]
        raise ValueError(f"several images have the id {twice!r}")
    notes = sorted(document.get("annotations") or [], key=lambda note: _row(note, rows))
    owners = [rows[note["image_id"]] for note in notes]
    boxes = np.array([_box(note) for note in notes], np.float32).reshape(-1, 4)
    labels = [_field("annotation", note, "category_id", int) for note in notes]
    table: Table = {
        "files": Strings.of(
            _field("image", i, "file_name", str).replace("\\", "/") for i in images
        ),
        "ids": JsonColumn.strings_of(rows),
        "sizes": np.array([[i.get(k) or 0 for k in ("height", "width")] for i in images], np.int64),
        "firsts": np.searchsorted(owners, np.arange(len(images) + 1)),
        "boxes": np.concatenate([boxes[:, :2], boxes[:, :2] + boxes[:, 2:]], axis=1),
        "labels": np.array(labels, np.int64),
        "iscrowd": np.array([int(note.get("iscrowd") or 0) for note in notes], np.int64),
        "area": np.array([_area(note) for note in notes], np.float32),
        "categories": _categories(document, labels),
    }
    if masks:
        sizes = [[_field("image", i, side, int) for side in ("height", "width")] for i in images]
        shapes = (_shape(note, sizes[row]) for note, row in zip(notes, owners, strict=True))
        table["segmentation"] = JsonColumn.strings_of(shapes)
    if keypoints:
        table["keypoints"] = _key_points(notes)
    return table


@dataclass(frozen=True)
class Annotations:
    table: Table

    def take(self, rows: Rows) -> list[_Record]:
        return [self._target(int(row)) for row in rows]

    def _target(self, row: int) -> _Record:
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
        if "segmentation" in table:
            shapes = map(json.loads, table["segmentation"].take(range(own.start, own.stop)))
            masks = np.array([_mask(shape, *size) for shape in shapes], np.uint8)
            target["masks"] = tv_tensors.Mask(masks.reshape(len(masks), *size), device="cpu")
        if "keypoints" in table:
            points = column("keypoints")
            target["keypoints"] = tv_tensors.KeyPoints(
                points[..., :2].clone(), canvas_size=size, device="cpu"
            )
            target["visibility"] = points[..., 2].long()
        return target


def _field(kind: str, record: _Record, name: str, read: Callable[[Any], Any] | None = None) -> Any:
    try:
        if (value := record[name]) is None:
            raise KeyError(name)
        return read(value) if read else value
    except (KeyError, TypeError, ValueError):
        found = f"{name!r} is {record[name]!r}" if name in record else f"it has no {name!r}"
        raise ValueError(f"{kind} {record.get('id', '')}: {found}") from None


def _row(note: _Record, rows: dict[Any, int]) -> int:
    if (image := _field("annotation", note, "image_id")) not in rows:
        raise ValueError(f"annotation {note.get('id', '')}: there is no image {image!r}")
    return rows[image]


def _box(note: _Record) -> list[float]:
    def checked(values: Any) -> list[float]:
        left, top, width, height = map(float, values)
        if not abs(left + top + width + height) < 1e30:
            raise ValueError
        return [left, top, width, height]

    box: list[float] = _field("annotation", note, "bbox", checked)
    return box


def _shape(note: _Record, size: list[int]) -> Any:
    shape = _field("annotation", note, "segmentation")
    try:
        coco_shapes.check(shape, *size)
    except (KeyError, TypeError, ValueError, OverflowError) as error:
        raise ValueError(f"annotation {note.get('id', '')}: bad 'segmentation': {error}") from None
    return shape


def _area(note: _Record) -> float:
    if note.get("area") is None:
        return _box(note)[2] * _box(note)[3]
    return float(_field("annotation", note, "area", float))


def _categories(document: _Record, labels: list[int]) -> list[tuple[int, str]]:
    """One that is used and not listed goes by its number."""
    listed = document.get("categories") or []
    named = {_field("category", c, "id", int): str(c.get("name", c["id"])) for c in listed}
    return list(({label: str(label) for label in labels} | named).items())


def _key_points(notes: list[_Record]) -> np.ndarray:
    """x, y and visibility. An object that has fewer than the others gets invisible ones."""
    each = [note.get("keypoints") or [] for note in notes]
    if not (most := max(map(len, each), default=0)):
        raise ValueError("no annotation has 'keypoints'")
    padded = [[*points, *[0] * (most - len(points))] for points in each]
    return np.array(padded, np.float32).reshape(len(notes), -1, 3)


def _mask(shape: Any, height: int, width: int) -> np.ndarray:
    """From polygons, or from run lengths."""
    masks = import_extra("pycocotools.mask", "coco")
    if isinstance(shape, list):
        # pycocotools would take four numbers for a box.
        if not (polygons := [polygon for polygon in shape if len(polygon) >= 6]):
            return np.zeros((height, width), np.uint8)
        shape = masks.merge(masks.frPyObjects(polygons, height, width))
    elif not isinstance(shape["counts"], str):
        shape = masks.frPyObjects(shape, height, width)
    return np.asarray(masks.decode(shape))

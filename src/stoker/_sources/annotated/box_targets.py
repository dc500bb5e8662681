"""Columns of targets with boxes, which have the same keys as those of COCO."""

from dataclasses import dataclass, field
from itertools import pairwise
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torchvision import tv_tensors

from stoker._base.fields import Boxes
from stoker._base.fields.kinds import Size
from stoker._base.strings import Rows
from stoker._sources.shapes import Shapes

Floats = NDArray[np.float32]
Integers = NDArray[np.int64]


@dataclass(frozen=True)
class _Objects:
    firsts: Integers  # Each image's first object, and one more entry for the end.
    labels: Integers
    corners: Floats  # left, top, right, bottom

    def plain(self, rows: Rows) -> list[Any]:
        return [(self.labels[own], self.corners[own]) for own in map(self._of, rows)]

    def _of(self, row: Any) -> slice:
        return slice(self.firsts.item(row), self.firsts.item(row + 1))


@dataclass(frozen=True)
class PixelBoxes(_Objects):
    """Boxes in pixels. A size of zero means that the label file does not give it."""

    sizes: Integers
    difficult: Integers

    def take(self, rows: Rows) -> list[dict[str, Any]]:
        return [self._target(int(row), self._of(row)) for row in rows]

    def _target(self, row: int, own: slice) -> dict[str, Any]:
        height, width = self.sizes[row].tolist()
        target = _target(row, self.labels[own], self.corners[own].copy(), (height, width))
        return target | {"difficult": torch.from_numpy(self.difficult[own].copy())}


@dataclass(frozen=True, eq=False)
class RelativeTarget:
    """A target whose coordinates are fractions of a size that only decoding the image will tell."""

    row: int
    labels: Integers
    corners: Floats
    polygons: list[Floats] | None
    keypoints: Floats | None  # x, y and visibility

    def corners_in(self, size: Size) -> Floats:
        return self.corners * np.array(size[::-1] * 2, np.float32)

    def in_pixels(self, size: Size) -> dict[str, Any]:
        scale = np.array(size[::-1], np.float32)
        target = _target(self.row, self.labels, self.corners_in(size), size)
        if self.polygons is not None:
            outlines = [(points.reshape(-1, 2) * scale).ravel() for points in self.polygons]
            shapes = Shapes.of([{"segmentation": [each.tolist()]} for each in outlines])
            target["masks"] = shapes.painted(size)
        if self.keypoints is not None:
            points = torch.from_numpy(self.keypoints[..., :2] * scale)
            target["keypoints"] = tv_tensors.KeyPoints(points, canvas_size=size, device="cpu")
            target["visibility"] = torch.from_numpy(self.keypoints[..., 2].astype(np.int64))
        return target


class RelativeTargets(Boxes):
    types = (RelativeTarget,)

    @classmethod
    def on_canvas(cls, value: Any, size: Size, orientation: int) -> Any:
        """The fractions are of the upright image, so nothing has to be turned."""
        return value.in_pixels(size)


@dataclass(frozen=True)
class RelativeBoxes(_Objects):
    """Boxes in fractions of the image's sides. Each may have a polygon or keypoints too."""

    keypoints: Floats | None = None
    outlines: Floats | None = None  # The polygons' coordinates, one polygon after the other.
    starts: Integers = field(default_factory=lambda: np.zeros(1, np.int64))  # of each in those

    def take(self, rows: Rows) -> list[RelativeTarget]:
        return [self._target(int(row), self._of(row)) for row in rows]

    def _target(self, row: int, own: slice) -> RelativeTarget:
        polygons = None
        if self.outlines is not None:
            bounds = self.starts[own.start : own.stop + 1].tolist()
            polygons = [self.outlines[start:stop] for start, stop in pairwise(bounds)]
        keypoints = None if self.keypoints is None else self.keypoints[own]
        return RelativeTarget(row, self.labels[own], self.corners[own], polygons, keypoints)


def _target(row: int, labels: Integers, corners: Floats, size: Size) -> dict[str, Any]:
    boxes = torch.from_numpy(corners)
    return {
        "boxes": tv_tensors.BoundingBoxes(boxes, format="XYXY", canvas_size=size, device="cpu"),
        "labels": torch.from_numpy(labels.copy()),
        "iscrowd": torch.from_numpy(np.zeros(len(labels), np.int64)),
        "area": torch.from_numpy((corners[:, 2:] - corners[:, :2]).prod(axis=1)),
        "image_id": row,
    }

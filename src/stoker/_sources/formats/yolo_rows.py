"""Reads the rows of YOLO's label files, and checks them as boxes, polygons or keypoints."""

import re
from array import array
from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from stoker._base.errors import ChoiceNeeded, printable, reading, unreadable
from stoker._sources.annotated.samples import text_of
from stoker._sources.classes import MAX_LABEL
from stoker._storage.cache.tables import Table

if TYPE_CHECKING:
    from stoker._sources.annotated.box_targets import RelativeBoxes

_BOX = 4  # the centre's x and y, the width and the height
# Tools let a shape reach this far outside its image. Coordinates in pixels are far beyond it.
_MARGIN = 0.25


class KeyPointShape(NamedTuple):
    points: int
    values: int  # x and y, and maybe visibility


def parse(files: Iterator[tuple[str, bytes]]) -> Table:
    firsts, starts, lines = array("q", [0]), array("q", [0]), array("q")
    classes, values = array("d"), array("f")
    for place, data in files:
        with reading(place):
            for number, line in enumerate(text_of(data).splitlines(), 1):
                if row := _numbers(line, number):
                    classes.append(row[0])
                    values.extend(row[1:])
                    starts.append(len(values))
                    lines.append(number)
        firsts.append(len(lines))
    columns = {"firsts": firsts, "starts": starts, "lines": lines, "classes": classes}
    return {name: np.array(column) for name, column in (columns | {"values": values}).items()}


def _numbers(line: str, number: int) -> list[float]:
    try:
        return list(map(float, line.split()))
    except ValueError:
        cells = re.sub(r",(\s|$)|;", " ", line.partition("#")[0]).split()
    # A comma within one of several cells is a decimal comma.
    cells = cells[0].split(",") if len(cells) == 1 else [cell.replace(",", ".") for cell in cells]
    try:
        return list(map(float, filter(None, cells)))
    except ValueError:
        raise ValueError(
            f"line {number} is not a class's number and coordinates: {line.strip()[:80]!r}"
        ) from None


class Rows:
    """The rows of all label files of a split. `file_of` names an image's file, for errors."""

    def __init__(self, table: Table, file_of: Callable[[int], str]) -> None:
        self._table, self._file_of = table, file_of
        self._values, self._starts = table["values"], table["starts"]
        self._lengths = np.diff(self._starts)

    def labels(self, count: int) -> NDArray[np.int64]:
        """Returns each row's class. `count` is the number of classes, or 0 if it is not known."""
        classes = self._table["classes"]
        is_label = (classes >= 0) & (classes < MAX_LABEL) & (classes == np.floor(classes))
        self._check(is_label, lambda row: f"starts with {classes[row]:g}, which is no class")
        if count:
            known = f"and the {count} classes count from 0"
            self._check(classes < count, lambda row: f"has class {classes[row]:g}, {known}")
        return np.asarray(classes, np.int64)

    def check_they_are_no_keypoints(self) -> None:
        """Polygons have lengths that differ, and rows with keypoints all have one."""
        lengths = np.unique(self._lengths)
        if len(lengths) == 1 and lengths[0] >= 6 and lengths[0] % 2 == 0:
            raise ChoiceNeeded(
                f"{printable(self._file(0))}: every row has {lengths[0] + 1} numbers, and no "
                "data.yaml says what they are. For polygons, pass masks=True, or masks=False for "
                "only their boxes; for keypoints, pass their shape, as in keypoints=(17, 3)"
            )

    def boxes(
        self, labels: NDArray[np.int64], shape: KeyPointShape | None, masks: bool, keypoints: bool
    ) -> "RelativeBoxes":
        from stoker._sources.annotated.box_targets import RelativeBoxes

        is_polygon = self._checked_lengths(shape, masks)
        boxes = self._values[self._starts[:-1, None] + np.arange(_BOX)]
        corners = np.hstack([boxes[:, :2] - boxes[:, 2:] / 2, boxes[:, :2] + boxes[:, 2:] / 2])
        if is_polygon.any():  # Then all lengths are even.
            points, starts = self._values.reshape(-1, 2), self._starts[:-1] // 2
            around = [np.minimum.reduceat(points, starts), np.maximum.reduceat(points, starts)]
            corners[is_polygon] = boxes[is_polygon] = np.hstack(around)[is_polygon]
        hint = "; if it has keypoints, pass their shape, as in keypoints=(17, 3)"
        self._check(
            _are_fractions(boxes).all(axis=1),
            lambda row: (
                "has a coordinate that is no fraction of the image's size, from 0 to 1"
                + hint * bool(is_polygon[row])
            ),
        )
        self._check((corners[:, 2:] >= corners[:, :2]).all(axis=1), lambda _: "has a negative size")
        return RelativeBoxes(
            self._table["firsts"],
            labels,
            corners,
            self._keypoints(shape) if shape and keypoints else None,
            self._values if masks else None,
            self._starts if masks else self._starts[:1],
        )

    def _checked_lengths(self, shape: KeyPointShape | None, masks: bool) -> NDArray[np.bool_]:
        """Returns whether each row is a polygon."""
        lengths = self._lengths

        def has(rest: str) -> Callable[[int], str]:
            return lambda row: f"has {lengths[row] + 1} numbers, {rest}"

        is_polygon: NDArray[np.bool_] = (lengths >= 6) & (lengths % 2 == 0) & (shape is None)
        if shape:
            expected = _BOX + shape.points * shape.values
            rest = f"and a box with {shape.points} keypoints has {expected + 1}"
            self._check(lengths == expected, has(rest))
        else:
            rest = (
                "and a box has 5, and a polygon an odd number from 7; for keypoints, pass their "
                "shape, as in keypoints=(17, 3)"
            )
            self._check(is_polygon | (lengths == _BOX), has(rest))
        if masks:
            self._check(is_polygon, has("which are no polygon for masks=True to draw"))
        return is_polygon

    def _keypoints(self, shape: KeyPointShape) -> NDArray[np.float32]:
        """Without a visibility of its own, a point is unlabelled if a coordinate is negative."""
        rows = self._values.reshape(-1, _BOX + shape.points * shape.values)
        points: NDArray[np.float32] = rows[:, _BOX:].reshape(len(rows), *shape)
        if shape.values == 2:
            is_seen = (points >= 0).all(axis=2, keepdims=True)
            points = np.concatenate([points, 2 * is_seen], axis=2, dtype=np.float32)
        is_sound = _are_fractions(points[..., :2]).all(axis=2) | (points[..., 2] == 0)
        self._check(
            (is_sound & np.isfinite(points).all(axis=2)).all(axis=1),
            lambda _: "has a keypoint that is no fraction of the image's size, from 0 to 1",
        )
        return points

    def _check(self, are_sound: Any, fault: Callable[[int], str]) -> None:
        if not are_sound.all():
            row = int(np.argmin(are_sound))
            raise unreadable(self._file(row), f"line {self._table['lines'][row]} {fault(row)}")

    def _file(self, row: int) -> str:
        return self._file_of(int(np.searchsorted(self._table["firsts"], row, side="right")) - 1)


def _are_fractions(values: NDArray[np.float32]) -> Any:
    return (values >= -_MARGIN) & (values <= 1 + _MARGIN)

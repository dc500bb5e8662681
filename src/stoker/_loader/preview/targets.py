"""Shows a target: as a caption, and as boxes, masks and keypoints on its picture."""

import colorsys
import zlib
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np
import torch
from PIL import Image, ImageDraw
from torchvision import tv_tensors
from torchvision.transforms import v2

from stoker._loader.preview.lettering import Lettering

Names = Mapping[int, str]

_LABEL_FIELDS = ("label", "labels", "target", "class", "cls", "caption", "text", "txt")
_MAX_ITEMS = 8


def caption(target: Any, names: Names) -> str:
    if isinstance(target, tv_tensors.BoundingBoxes):
        return counted(len(target), "box", "boxes")
    if isinstance(target, Mapping):
        return _of_fields(target, names)
    if _is_map(target):
        return _of_row([name_of(label, names) for label in _marked(target)], {})
    if isinstance(target, torch.Tensor | np.ndarray | np.generic):
        values: Any = target
        if values.ndim > 1:
            return ""
        target = values.tolist()
    if isinstance(target, list | tuple):
        return _of_row(list(target), names)
    if isinstance(target, float):
        return f"{target:.4g}"
    return "" if target is None else name_of(target, names)


def name_of(label: Any, names: Names) -> str:
    if not isinstance(label, int):
        return str(label)
    return "" if label == -1 else names.get(label, str(label))


def counted(count: int, one: str, several: str = "") -> str:
    return f"{count:,} {one if count == 1 else several or one + 's'}"


def _of_fields(fields: Mapping[Any, Any], names: Names) -> str:
    if (boxes := fields.get("boxes")) is not None:
        valid = fields.get("valid")
        return counted(len(boxes) if valid is None else int(valid.sum()), "box", "boxes")
    if known := [name for name in _LABEL_FIELDS if name in fields]:
        return caption(fields[known[0]], names)
    texts = ((name, caption(value, {})) for name, value in fields.items())
    return ", ".join(f"{name}: {text}" for name, text in texts if text)


def _of_row(row: list[Any], names: Names) -> str:
    are_scores = len(row) > 1 and all(isinstance(v, int | float) and 0 <= v <= 1 for v in row)
    if are_scores and len(row) >= len(names):
        if abs(sum(row) - 1) < 0.02:
            return _of_shares(row, names)
        if len(row) == len(names):
            labels = [label for label, score in enumerate(row) if score >= 0.5]
            return ", ".join(names[label] for label in labels if label in names)
    texts = [caption(item, names) for item in row[:_MAX_ITEMS]]
    return ", ".join([*filter(None, texts), *["..."] * (len(row) > _MAX_ITEMS)])


def _of_shares(row: list[float], names: Names) -> str:
    """Returns a line for each mixed label, less the share that smoothing gives every class."""
    floor = min(row) if len(row) > 2 and min(row) < max(row) else 0
    total = sum(row) - floor * len(row)
    shares = sorted(((score - floor) / total, label) for label, score in enumerate(row))[::-1]
    if shares[0][0] >= 0.995:
        return name_of(shares[0][1], names)
    return "\n".join(f"{share:.0%} {name_of(label, names)}" for share, label in shares[:2])


_Colour = tuple[int, int, int]
_Point = tuple[float, float]

_MASK_OPACITY = 110


class _Box(NamedTuple):
    corners: list[_Point]
    name: str
    colour: _Colour


@dataclass
class Marks:
    """The boxes, masks and keypoints to draw on one picture."""

    boxes: list[_Box] = field(default_factory=list)
    masks: list[tuple[torch.Tensor, _Colour]] = field(default_factory=list)
    points: list[_Point] = field(default_factory=list)

    def draw(self, tile: Image.Image, scale: float, lettering: Lettering) -> None:
        for mask, colour in self.masks:
            shape = Image.fromarray((mask != 0).cpu().numpy().astype(np.uint8) * _MASK_OPACITY)
            size = (max(1, round(shape.width * scale)), max(1, round(shape.height * scale)))
            tile.paste(colour, (0, 0, *size), shape.resize(size, Image.Resampling.NEAREST))
        pen = ImageDraw.Draw(tile)
        outlines = [[_inside(tile, point, scale) for point in box.corners] for box in self.boxes]
        for box, outline in zip(self.boxes, outlines, strict=True):
            pen.line([*outline, outline[0]], box.colour, width=2)
        for x, y in self.points:
            x, y = x * scale, y * scale
            pen.ellipse((x - 2, y - 2, x + 2, y + 2), "white", "black")
        _write_names(tile, list(zip(self.boxes, outlines, strict=True)), lettering)


def marks_in(target: Any, names: Names, steps: list[Any]) -> Marks:
    if not isinstance(target, Mapping):
        if isinstance(target, tv_tensors.BoundingBoxes):
            target = {"boxes": target}
        elif _is_map(target):
            classes = target.reshape(target.shape[-2:])
            return Marks(masks=[(classes == label, _colour(label)) for label in _marked(target)])
        else:
            return Marks()
    outlines = _outlines(target.get("boxes"), steps)
    labels = _listed(target.get("labels"), len(outlines), -1)
    kept = [
        row for row, valid in enumerate(_listed(target.get("valid"), len(outlines), 1)) if valid
    ]
    marks = Marks([_Box(outlines[i], name_of(labels[i], names), _colour(labels[i])) for i in kept])
    masks, points = target.get("masks"), target.get("keypoints")
    if isinstance(masks, torch.Tensor) and masks.ndim == 3:
        owners = labels if len(masks) == len(labels) else range(len(masks))
        marks.masks = list(zip(masks, map(_colour, owners), strict=True))
    if isinstance(points, torch.Tensor) and points.ndim >= 2 and points.shape[-1] in (2, 3):
        rows = points.flatten(0, -2).tolist()
        seen = _listed(target.get("visibility"), len(rows), 1)
        marks.points = [(r[0], r[1]) for r, v in zip(rows, seen, strict=True) if v and all(r[2:])]
    return marks


def _outlines(boxes: Any, steps: list[Any]) -> list[list[_Point]]:
    if boxes is None or not len(boxes):
        return []
    # Padding leaves a plain tensor, which no longer says what its numbers mean.
    converted = [step.format for step in steps if isinstance(step, v2.ConvertBoundingBoxFormat)]
    form = getattr(boxes, "format", converted[-1] if converted else "XYXY")
    data = torch.as_tensor(boxes).as_subclass(torch.Tensor).detach().cpu().float().nan_to_num()
    convert = v2.functional.convert_bounding_box_format
    if data.shape[-1] == 4:
        corners = convert(data.view(-1, 4), form, "XYXY")[:, [0, 1, 2, 1, 2, 3, 0, 3]]
    elif data.shape[-1] in (5, 8) and form != "XYXY":
        corners = convert(data, form, "XYXYXYXY")
    else:
        return []
    return [[(x, y) for x, y in box] for box in corners.reshape(-1, 4, 2).tolist()]


def _listed(values: Any, count: int, otherwise: Any) -> list[Any]:
    if isinstance(values, torch.Tensor | np.ndarray):
        values = values.reshape(-1).tolist()
    is_one_each = isinstance(values, list | tuple) and len(values) == count
    return list(values) if is_one_each else [otherwise] * count


def _is_map(target: Any) -> bool:
    """Whether a target has a class for each pixel."""
    is_whole = isinstance(target, torch.Tensor) and not target.is_floating_point()
    return is_whole and target.ndim >= 2 and target.shape[:-2] in ((), (1,))


def _marked(classes: torch.Tensor) -> list[int]:
    """Returns the labels to draw: all but the background, so that ignored pixels show too."""
    return [int(label) for label in classes.unique().tolist() if label]


def _colour(label: Any) -> _Colour:
    """Returns a colour that is the same in every sheet, and unlike those of the next labels."""
    number = label if isinstance(label, int) else zlib.crc32(ascii(label).encode())
    hue = (number * 0.618034 + 0.53) % 1
    is_blue = 0.58 < hue < 0.8  # which would be too dark for black letters
    red, green, blue = colorsys.hls_to_rgb(hue, 0.78 if is_blue else 0.66, 1.0)
    return round(255 * red), round(255 * green), round(255 * blue)


def _inside(tile: Image.Image, point: _Point, scale: float) -> _Point:
    """Scales a point, and moves it inwards if it is on the picture's very edge."""
    x, y = (
        min(max(value, 0.5), side - 1.5) if -1 <= value <= side + 1 else min(max(value, -1e4), 1e4)
        for value, side in zip((point[0] * scale, point[1] * scale), tile.size, strict=True)
    )
    return x, y


def _write_names(
    tile: Image.Image, boxes: list[tuple[_Box, list[_Point]]], lettering: Lettering
) -> None:
    """Writes the names of the largest boxes first, and leaves out any that would cover another."""
    pen, height = ImageDraw.Draw(tile), lettering.line_height - 2
    taken: list[tuple[float, float, float, float]] = []
    for box, outline in sorted(boxes, key=lambda pair: -float(np.ptp(pair[1], axis=0).prod())):
        name = lettering.fitted(box.name, tile.width // 2)
        width, (left, top) = lettering.width(name) + 4, np.min(outline, axis=0).tolist()
        left = max(0, min(left, tile.width - width))
        for y in (top - height, top) if name else ():
            is_free = all(
                left >= x1 or left + width <= x0 or y >= y1 or y + height <= y0
                for x0, y0, x1, y1 in taken
            )
            if is_free and 0 <= y <= tile.height - height:
                taken.append((left, y, left + width, y + height))
                pen.rectangle(taken[-1], box.colour)
                lettering.write(pen, (left + 2, y), name, "black")
                break

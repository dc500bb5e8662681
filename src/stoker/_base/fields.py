"""Targets that have to move with their image: torchvision's boxes, masks and key points."""

import enum
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torchvision import tv_tensors
from torchvision.transforms.v2 import functional

_Size = tuple[int, int]

# For each EXIF orientation, after a transposition from 5 on: whether to mirror, and to overturn.
_FLIPS = {2: (1, 0), 3: (1, 1), 4: (0, 1), 5: (0, 0), 6: (1, 0), 7: (1, 1), 8: (0, 1)}


class Geometry(enum.IntEnum):
    """Each includes those before it."""

    NONE = 0
    BOXES = 1  # upright, and in float32: those that the core moves
    ANY = 2


class GeometryFound(BaseException):
    """A source's targets hold more than the plan allows for, so it has to be made again.

    It is no Exception, since no handler of bad samples may take it for one.
    """

    def __init__(self, kind: Geometry) -> None:
        self.kind = kind


def geometry_in(value: Any) -> Geometry:
    if isinstance(value, dict | list | tuple):
        items = value.values() if isinstance(value, dict) else value
        return max(map(geometry_in, items), default=Geometry.NONE)
    if not _moves(value):
        return Geometry.NONE
    is_boxes = isinstance(value, tv_tensors.BoundingBoxes) and value.shape[-1] == 4
    return Geometry.BOXES if is_boxes and value.dtype == torch.float32 else Geometry.ANY


def changed(target: Any, change: Callable[[Any], Any]) -> Any:
    """A new target, with a change to each of its boxes, masks and key points."""
    if isinstance(target, dict):
        return {name: changed(item, change) for name, item in target.items()}
    if isinstance(target, list | tuple):
        items = [changed(item, change) for item in target]
        return type(target)(*items) if hasattr(target, "_fields") else type(target)(items)
    return change(target) if _moves(target) else target


def on_canvas(target: Any, size: _Size, orientation: int = 1) -> Any:
    """For an image that has this size once it has been turned from that EXIF orientation."""
    return changed(target, partial(_on_canvas, size=size, orientation=orientation))


def like(original: Any, data: torch.Tensor, size: _Size) -> Any:
    result = data.as_subclass(type(original))
    vars(result).update(vars(original), **({"canvas_size": size} if vars(original) else {}))
    return result


def _moves(value: Any) -> bool:
    is_picture = isinstance(value, tv_tensors.Image | tv_tensors.Video)
    return isinstance(value, tv_tensors.TVTensor) and not is_picture


def _on_canvas(value: Any, size: _Size, orientation: int) -> Any:
    stored = size[::-1] if orientation in (5, 6, 7, 8) else size
    canvas = tuple(getattr(value, "canvas_size", None) or value.shape[-2:])
    if canvas == (0, 0):  # The annotations do not say.
        value, canvas = like(value, value, stored), stored
    if canvas == stored:
        return _turned(value, size, orientation) if orientation in _FLIPS else value
    if canvas == size:  # They were made on the upright image.
        return value
    hint = "; if it is stored on its side, pass exif_orientation=True" * (canvas == size[::-1])
    raise ValueError(
        "it is {} x {}, but its annotations are for {} x {}".format(*size[::-1], *canvas[::-1])
        + hint
    )


def _turned(value: Any, size: _Size, orientation: int) -> Any:
    if orientation >= 5:
        data = value.as_subclass(torch.Tensor)
        is_mask = isinstance(value, tv_tensors.Mask)
        if not is_mask and data.shape[-1] not in (2, 4):
            raise ValueError("rotated boxes cannot follow its EXIF orientation")
        swapped = data.mT if is_mask else data.unflatten(-1, (-1, 2)).flip(-1).flatten(-2)
        value = like(value, swapped.contiguous(), size)
    mirrors, overturns = _FLIPS[orientation]
    value = functional.horizontal_flip(value) if mirrors else value
    return functional.vertical_flip(value) if overturns else value

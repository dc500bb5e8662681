"""Runs the v2 steps that change only a target, with shortcuts for the usual detection target.

v2 takes longer to dispatch these steps than the core takes to decode the image. A shortcut covers a
flat dict with ordinary boxes, and returns None for any other target, which v2 then handles.
"""

from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from torch.utils._pytree import tree_flatten
from torchvision import tv_tensors
from torchvision.transforms import v2

from stoker._base.fields import Boxes, Moved, like
from stoker._base.paired import PER_BOX, PairedStep

Target = dict[str, Any]

_FIELDS = (tv_tensors.BoundingBoxes, tv_tensors.Mask, tv_tensors.KeyPoints, tv_tensors.Image)
_LEAVES = frozenset({int, float, bool, str, type(None), torch.Tensor, Moved, *_FIELDS})


class TargetStep(PairedStep):
    """A step that is called for the sake of the target, beside an image that is not used."""

    def __call__(self, pair: tuple[Any, Any]) -> tuple[Any, Any]:
        image, target = pair
        shortcut = _SHORTCUTS.get(type(self._step))
        if shortcut and _is_flat(target) and (result := shortcut(self._step, target)) is not None:
            return image, result
        return super().__call__(pair)


def leaves_of(target: Any) -> tuple[list[Any], Callable[[list[Any]], Any]]:
    """Returns the values that v2 sees in a target, and a function that makes a target of such."""
    if _is_flat(target):
        return list(target.values()), lambda values: dict(zip(target, values, strict=True))
    values, structure = tree_flatten(target)
    return values, structure.unflatten


def _is_flat(target: Any) -> bool:
    return type(target) is dict and _LEAVES.issuperset(map(type, target.values()))


def _boxes_in(target: Target) -> list[Any]:
    return [value for value in target.values() if type(value) is tv_tensors.BoundingBoxes]


def _to_pure_tensors(step: Any, target: Target) -> Target:
    return {
        name: value.as_subclass(torch.Tensor) if type(value) in _FIELDS else value
        for name, value in target.items()
    }


def _convert_format(step: Any, target: Target) -> Target | None:
    """Covers boxes that have the format already, as in torchvision's reference scripts."""
    wanted = getattr(step.format, "name", step.format)
    return target if all(boxes.format.name == wanted for boxes in _boxes_in(target)) else None


def _sanitize(step: Any, target: Target) -> Target | None:
    found = _boxes_in(target)
    if step.labels_getter != "default" or len(found) != 1 or not Boxes.are_plain_corners(found[0]):
        return None
    if "labels" not in target or sum(str(name).lower() == "labels" for name in target) > 1:
        return None
    corners, (height, width) = found[0].as_subclass(torch.Tensor).numpy(), found[0].canvas_size
    names = PER_BOX if type(target.get("iscrowd")) is torch.Tensor else ("labels",)
    labels = [target[name] for name in names if name in target]
    if not all(type(own) is torch.Tensor and own.shape[:1] == (len(corners),) for own in labels):
        return None
    sides = corners[:, 2:] - corners[:, :2]
    is_valid = ((corners >= 0) & (corners <= np.array([width, height] * 2))).all(1)
    is_valid &= (sides >= float(step.min_size)).all(1)
    is_valid &= sides[:, 0] * sides[:, 1] >= float(step.min_area)
    kept = torch.from_numpy(is_valid.nonzero()[0])

    def rows_of(value: Any) -> Any:
        if any(value is own for own in labels):
            return value[kept]
        if value is not found[0] and type(value) is not tv_tensors.Mask:
            return value
        data = value.as_subclass(torch.Tensor)
        has_rows = data.shape[:1] == (len(corners),)  # v2 passes over a mask that has not.
        return like(value, data[kept], (height, width)) if has_rows else value

    return {name: rows_of(value) for name, value in target.items()}


_SHORTCUTS: dict[type, Callable[[Any, Target], Target | None]] = {
    v2.ToPureTensor: _to_pure_tensors,
    v2.ConvertBoundingBoxFormat: _convert_format,
    v2.SanitizeBoundingBoxes: _sanitize,
}

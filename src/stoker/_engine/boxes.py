"""Moves a target's boxes with the draws that moved its pixels."""

import sys
from functools import partial
from typing import Any

import torch
from PIL import Image
from torchvision import tv_tensors
from torchvision.transforms.v2.functional import convert_bounding_box_format

from stoker import _core
from stoker._base.fields import changed, like
from stoker._transforms.plan.plan import TargetStep

_CORNERS = tv_tensors.BoundingBoxFormat.XYXY
# Given no image, v2 would take the target's first plain tensor for one.
_SOME_IMAGE = Image.new("L", (1, 1))


def moved_target(target: Any, draws: _core.Redrawn, steps: tuple[TargetStep, ...]) -> Any:
    first = 0
    for stop, step in steps:
        _, target = step((_SOME_IMAGE, changed(target, partial(_moved, draws, first, stop))))
        first = stop
    return changed(target, partial(_moved, draws, first, sys.maxsize))


def _moved(draws: _core.Redrawn, first: int, stop: int, boxes: Any) -> Any:
    """Masks and key points get only ops that leave them where they are."""
    if not isinstance(boxes, tv_tensors.BoundingBoxes):
        return boxes
    data = boxes.as_subclass(torch.Tensor)
    if data.dtype != torch.float32 or data.shape[-1] != 4:
        return boxes
    corners = _converted(data, boxes.format, _CORNERS).numpy().copy()
    clamps = getattr(boxes, "clamping_mode", "soft") is not None
    size = draws.move(0, corners, clamps, first, stop)
    return like(boxes, _converted(torch.from_numpy(corners), _CORNERS, boxes.format), size)


def _converted(boxes: torch.Tensor, old: Any, new: Any) -> torch.Tensor:
    return boxes if old is new else convert_bounding_box_format(boxes, old, new)

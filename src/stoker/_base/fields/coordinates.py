"""The kinds of field that are coordinates in the image: boxes and keypoints."""

from collections.abc import Sequence
from itertools import groupby
from typing import Any

import numpy as np
import torch
from torchvision import tv_tensors
from torchvision.transforms.v2.functional import convert_bounding_box_format

from stoker._base.fields.kinds import WARPS, Kind, Move, like

_XYXY = tv_tensors.BoundingBoxFormat.XYXY


class KeyPoints(Kind):
    noun = "keypoints"
    types = (tv_tensors.KeyPoints,)

    @classmethod
    def moved(cls, value: Any, moves: Sequence[Move]) -> Any:
        data = value.as_subclass(torch.Tensor)
        is_usual = data.dtype is torch.float32 and data.is_cpu and not data.requires_grad
        for is_warp, run in groupby(moves, lambda move: move.name in WARPS):
            move_all = _moved_points if is_usual and not is_warp else super().moved
            value = move_all(value, list(run))
        return value


class Boxes(Kind):
    noun = "boxes"
    types = (tv_tensors.BoundingBoxes,)

    @classmethod
    def moved(cls, value: Any, moves: Sequence[Move]) -> Any:
        for is_warp, run in groupby(moves, lambda move: move.name in WARPS):
            if not is_warp and cls.are_plain_corners(value):
                value = _moved_corners(value, list(run))
                continue
            for move in run:
                value = super().moved(value, [move])
                if move.keeps_boxes is not None:
                    value.as_subclass(torch.Tensor)[_dropped(move, len(value))] = 0
        return value

    @staticmethod
    def are_plain_corners(value: Any) -> bool:
        """Whether the boxes are of the usual sort, for which NumPy can stand in for torch."""
        data = value.as_subclass(torch.Tensor)
        is_usual = value.format is _XYXY and data.dtype in (torch.float32, torch.int64)
        return bool(is_usual and data.ndim == 2 and data.is_cpu and not data.requires_grad)

    @staticmethod
    def corners(value: Any) -> np.ndarray:
        """Returns N x 4 float32 corners. Raises ValueError for rotated boxes."""
        data = value.as_subclass(torch.Tensor).detach()
        if value.format is not _XYXY:
            data = convert_bounding_box_format(data, value.format, _XYXY)
        corners: np.ndarray = data.to("cpu", torch.float32).contiguous().numpy()
        return corners.reshape(-1, 4)

    @classmethod
    def transposed(cls, data: torch.Tensor) -> torch.Tensor:
        if data.shape[-1] != 4:
            raise ValueError("rotated boxes cannot follow the image's EXIF orientation")
        return super().transposed(data)


def _moved_points(value: Any, moves: Sequence[Move]) -> Any:
    """Follows crops, pads, resizes and flips with v2's arithmetic, at several times its speed."""
    points, (height, width) = value.as_subclass(torch.Tensor).numpy().copy(), value.canvas_size
    for move in moves:
        if move.name == "resize":
            points *= np.array([move.size[1] / width, move.size[0] / height], np.float32)
        elif move.name == "hflip":
            points[..., 0] = np.float32(width - 1) - points[..., 0]
        elif move.name == "vflip":
            points[..., 1] = np.float32(height - 1) - points[..., 1]
        else:
            points -= np.array(move.point_origin[::-1], np.float32)
        if move.name in ("resize", "crop"):
            height, width = move.size
    return like(value, torch.from_numpy(points), (height, width))


def _moved_corners(value: Any, moves: Sequence[Move]) -> Any:
    """Follows crops, pads, resizes and flips with v2's arithmetic, at several times its speed."""
    original, (height, width) = value.as_subclass(torch.Tensor).numpy(), value.canvas_size
    corners = original.astype(np.float32)
    for move in moves:
        if move.name == "resize":
            corners *= np.array([move.size[1] / width, move.size[0] / height] * 2, np.float32)
            if original.dtype != np.float32:
                np.trunc(corners, out=corners)
        elif move.name == "hflip":
            corners[:, ::2] = np.float32(width) - corners[:, 2::-2]
        elif move.name == "vflip":
            corners[:, 1::2] = np.float32(height) - corners[:, 3::-2]
        else:
            corners -= np.array(move.point_origin[::-1] * 2, np.float32)
            if value.clamping_mode is not None:
                np.maximum(corners, 0, out=corners)
                np.minimum(corners, np.array(move.size[::-1] * 2, np.float32), out=corners)
            if move.keeps_boxes is not None:
                corners[_dropped(move, len(corners))] = 0
        if move.name in ("resize", "crop"):  # After a rotation, the canvas may not be the image's.
            height, width = move.size
    data = torch.from_numpy(corners.astype(original.dtype, copy=False))
    return like(value, data, (height, width))


def _dropped(move: Move, count: int) -> list[int]:
    """Returns the rows that a RandomIoUCrop sets to zero."""
    keeps = move.keeps_boxes or ()
    if len(keeps) != count:
        raise ValueError(
            f"RandomIoUCrop chose its crop for {len(keeps)} boxes, but another field has {count}"
        )
    return [row for row, is_kept in enumerate(keeps) if not is_kept]

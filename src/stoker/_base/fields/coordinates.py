"""The kinds of field that are coordinates in the image: boxes and keypoints."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torchvision import tv_tensors

from stoker._base.fields.kinds import WARPS, Kind, Move, like


class KeyPoints(Kind):
    noun = "keypoints"
    types = (tv_tensors.KeyPoints,)


class Boxes(Kind):
    noun = "boxes"
    types = (tv_tensors.BoundingBoxes,)

    @classmethod
    def moved(cls, value: Any, moves: Sequence[Move]) -> Any:
        """Moves float32 corners in NumPy, with v2's arithmetic and several times its speed."""
        data = value.as_subclass(torch.Tensor)
        is_usual = value.format is tv_tensors.BoundingBoxFormat.XYXY and data.dtype is torch.float32
        is_usual = is_usual and not any(move.name in WARPS for move in moves)
        if not (is_usual and data.is_cpu and not data.requires_grad):
            return super().moved(value, moves)
        corners, (height, width) = data.numpy().reshape(-1, 4).copy(), value.canvas_size
        for move in moves:
            if move.name == "resize":
                corners *= np.array([move.size[1] / width, move.size[0] / height] * 2, np.float32)
            elif move.name == "hflip":
                corners[:, ::2] = np.float32(width) - corners[:, 2::-2]
            elif move.name == "vflip":
                corners[:, 1::2] = np.float32(height) - corners[:, 3::-2]
            else:
                corners -= np.array(move.point_origin[::-1] * 2, np.float32)
                if value.clamping_mode is not None:
                    corners.clip(0, np.array(move.size[::-1] * 2, np.float32), out=corners)
            height, width = move.size
        return like(value, torch.from_numpy(corners.reshape(data.shape)), (height, width))

    @classmethod
    def transposed(cls, data: torch.Tensor) -> torch.Tensor:
        if data.shape[-1] != 4:
            raise ValueError("rotated boxes cannot follow the image's EXIF orientation")
        return super().transposed(data)

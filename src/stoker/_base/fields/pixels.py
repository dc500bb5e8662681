"""The kinds of field that have a value for each pixel: masks and further images."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from PIL import Image
from torchvision import tv_tensors

from stoker._base.fields.kinds import WARPS, Kind, Motion, Move, Size, StepTraits, like


class Masks(Kind):
    """Semantic masks of H x W, and instance masks of N x H x W."""

    noun = "masks"
    types = (tv_tensors.Mask,)

    @classmethod
    def cannot_follow(cls, step: StepTraits) -> str:
        if step.motion is Motion.OTHER:
            return super().cannot_follow(step)
        if step.fill(tv_tensors.Mask) is None:
            return 'masks need one fill value; use v2 with fill={tv_tensors.Mask: 0, "others": ...}'
        if len(step.mask_filters) > 1:
            return "only some of its parts resize masks with 'nearest-exact'"
        return ""

    @classmethod
    def moved(cls, value: Any, moves: Sequence[Move]) -> Any:
        """Applies all moves to the row and column numbers, and then copies each pixel once."""
        data = value.as_subclass(torch.Tensor)
        # How torch rounds for 'nearest-exact', and for float64, depends on the kernel it picks.
        is_exact = any("nearest-exact" in move.step.mask_filters for move in moves)
        is_warped = any(move.name in WARPS for move in moves)
        if is_exact or is_warped or data.is_floating_point() or not data.is_cpu:
            return super().moved(value, [m._replace(point_origin=m.origin) for m in moves])
        rows, columns = map(np.arange, data.shape[-2:])
        for number, move in enumerate(moves):
            (top, left), (height, width) = move.origin, move.size
            if move.name == "resize":
                rows, columns = _nearest(rows, height), _nearest(columns, width)
            elif move.name == "hflip":
                columns = columns[::-1]
            elif move.name == "vflip":
                rows = rows[::-1]
            else:  # Padding is marked with the complement of its move's number.
                rows = _window(rows, top, height, move.padding_mode, ~number)
                columns = _window(columns, left, width, move.padding_mode, ~number)
        pixels = _gathered(data.numpy(), rows, columns)
        for mark in sorted({*rows[rows < 0].tolist(), *columns[columns < 0].tolist()})[::-1]:
            label = moves[~mark].step.fill(type(value)) or 0
            fill = torch.full((), label, dtype=data.dtype, device="cpu")
            pixels[..., rows == mark, :] = pixels[..., columns == mark] = fill.numpy()
        return like(value, torch.from_numpy(pixels), (len(rows), len(columns)))

    @classmethod
    def canvas(cls, value: Any) -> Size:
        if value.ndim < 2:
            raise ValueError(f"a mask needs a height and a width, not the shape {[*value.shape]}")
        height, width = value.shape[-2:]
        return height, width

    @classmethod
    def transposed(cls, data: torch.Tensor) -> torch.Tensor:
        return data.mT.contiguous()


class Images(Kind):
    """Further images. They count as fields only beside another kind, where v2 transforms them."""

    noun = "images"
    types = (tv_tensors.Image, tv_tensors.Video, Image.Image)
    counts_alone = False

    @classmethod
    def cannot_follow(cls, step: StepTraits) -> str:
        return "images in the target are transformed only in Python"

    @classmethod
    def on_canvas(cls, value: Any, size: Size, orientation: int) -> Any:
        return value


def _nearest(indices: np.ndarray, length: int) -> np.ndarray:
    """Resamples one axis as torch's 'nearest' does, which computes in float32."""
    scale = np.float32(len(indices)) / np.float32(length)
    chosen = (np.arange(length, dtype=np.float32) * scale).astype(np.intp)
    return indices[np.minimum(chosen, len(indices) - 1)]


def _window(indices: np.ndarray, start: int, length: int, mode: Any, mark: int) -> np.ndarray:
    """Crops or pads one axis. Constant padding gets `mark` for its index."""
    before, after = max(-start, 0), max(start + length - len(indices), 0)
    if mode != "constant":
        indices = np.pad(indices, (before, after), mode)
    elif before or after:
        indices = np.concatenate([np.full(before, mark), indices, np.full(after, mark)])
    return indices[start + before :][:length]


def _gathered(pixels: np.ndarray, rows: np.ndarray, columns: np.ndarray) -> np.ndarray:
    """Picks the columns from as few rows as possible, since that is the slow half."""
    first, last = max(int(rows.min()), 0), max(int(rows.max()), 0)
    if last - first >= len(rows):
        return pixels.take(rows, -2, mode="clip").take(columns, -1, mode="clip")
    band = pixels[..., first : last + 1, :].take(columns, -1, mode="clip")
    return np.asarray(band.take(rows - first, -2, mode="clip"))

"""A target in a few words."""

from collections.abc import Mapping
from typing import Any

import numpy as np
import torch
from torchvision import tv_tensors

Names = Mapping[int, str]

_LABEL_FIELDS = ("label", "labels", "target", "class", "cls", "caption", "text", "txt")
_MAX_ITEMS = 8


def caption(target: Any, names: Names) -> str:
    if isinstance(target, tv_tensors.BoundingBoxes):
        return counted(len(target), "box", "boxes")
    if isinstance(target, Mapping):
        return _of_fields(target, names)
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
    """Mixed labels, a line for each. Smoothing gives every class the same, and is taken off."""
    floor = min(row) if len(row) > 2 and min(row) < max(row) else 0
    total = sum(row) - floor * len(row)
    shares = sorted(((score - floor) / total, label) for label, score in enumerate(row))[::-1]
    if shares[0][0] >= 0.995:
        return name_of(shares[0][1], names)
    return "\n".join(f"{share:.0%} {name_of(label, names)}" for share, label in shares[:2])

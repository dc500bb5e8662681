"""Matches anchors to boxes."""

from functools import lru_cache
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torchvision import tv_tensors
from torchvision.transforms.v2 import functional

from stoker import _core
from stoker._base.memory import BatchMemory
from stoker._transforms.anchors import retinanet_anchors

# RetinaNet's matches take a megabyte, and fresh memory for them would cost more than the matching.
_SPARES = 64


class MatchAnchors:
    """A `sample_hook` that adds "matched_idxs" to a target, as torchvision's Matcher makes them.

    For each anchor that is the number of its box, -1 if its best overlap is under `low`, or -2 if
    that is under `high`.

    Args:
        anchors: N x 4 corners. By default RetinaNet's, for each image's own size.
        allow_low_quality_matches: Each box also gets the anchors that fit it best, however badly.
    """

    def __init__(
        self,
        anchors: torch.Tensor | None = None,
        high: float = 0.5,
        low: float = 0.4,
        allow_low_quality_matches: bool = True,
    ) -> None:
        if not 0 < low <= high <= 1:
            raise ValueError(f"expected 0 < low <= high <= 1, not {low!r} and {high!r}")
        self._rule = (float(high), float(low), bool(allow_low_quality_matches))
        self._anchors = None if anchors is None else _corners("anchors", anchors).copy()
        self._matcher = None if self._anchors is None else _core.Matcher(self._anchors)
        self._memory = BatchMemory(pinned=False, spares=_SPARES)

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (self._anchors, *self._rule)

    def __call__(self, image: Any, target: dict[str, Any]) -> dict[str, Any]:
        if not isinstance(target, dict):
            raise TypeError(f"expected a dict with 'boxes', not a {type(target).__name__}")
        matcher = self._matcher or _retinanet_matcher(*functional.get_size(image))
        matches = self._memory.allocate(8 * len(matcher)).view(torch.int64)
        matcher.match(_corners("boxes", target.get("boxes", ())), *self._rule, matches.numpy())
        return target | {"matched_idxs": matches}


@lru_cache(maxsize=16)
def _retinanet_matcher(height: int, width: int) -> _core.Matcher:
    return _core.Matcher(retinanet_anchors(height, width).numpy())


def _corners(name: str, boxes: Any) -> NDArray[np.float32]:
    if isinstance(boxes, tv_tensors.BoundingBoxes) and boxes.format.name != "XYXY":
        boxes = functional.convert_bounding_box_format(boxes, new_format="XYXY")
    if isinstance(boxes, torch.Tensor):
        boxes = boxes.as_subclass(torch.Tensor).detach().float().cpu().numpy()
    corners = np.ascontiguousarray(boxes, np.float32)
    if corners.size and (corners.shape[1:] != (4,) or not np.isfinite(corners).all()):
        raise ValueError(f"{name} must be N x 4 finite numbers; found the shape {corners.shape}")
    return corners.reshape(-1, 4)

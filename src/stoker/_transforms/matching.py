"""RetinaNet's anchors, and the matching of anchors to boxes."""

from functools import lru_cache
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torchvision import tv_tensors
from torchvision.transforms.v2 import functional

from stoker import _core
from stoker._base.memory import BatchMemory

# RetinaNet's matches take a megabyte, and fresh memory for them would cost more than the matching.
_SPARES = 64
_LEVELS = range(3, 8)  # of the feature pyramid; each has half the resolution of the one before
_RATIOS = (0.5, 1.0, 2.0)
# Matches for the default anchors carry their image's size and their thresholds in this attribute.
_MADE_FOR = "_stoker_matched_for"


class MatchAnchors:
    """A `sample_hook` that adds "matched_idxs" to a target, as torchvision's Matcher makes them.

    Each anchor gets the number of its box, or -1 if its best overlap is under `low`, or -2 if that
    overlap is between `low` and `high`. An image without boxes gets -1 for every anchor. The hook
    needs no worker processes.

    A model that resizes or pads its input has other anchors than the image in the batch. Do that
    work in the loader instead, or pass the model's anchors.

    Args:
        anchors: N x 4 corners. The default is RetinaNet's anchors for the image's size, or for
            the batch's size if `Collate` pads the images.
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
        size = () if self._matcher else _size_of(image)
        matcher = self._matcher or _retinanet_matcher(*size)
        matches = self._memory.allocate(8 * len(matcher)).view(torch.int64)
        matcher.match(_corners("boxes", target.get("boxes", ())), *self._rule, matches.numpy())
        if size:
            setattr(matches, _MADE_FOR, (size, self._rule))
        return target | {"matched_idxs": matches}


def rematched(target: dict[str, Any], size: tuple[int, int]) -> dict[str, Any]:
    """Returns the target with matches that fit its image once that is padded to `size`.

    Padding changes the number, the order and the spacing of RetinaNet's anchors, so the boxes are
    matched again. Matches for the user's own anchors do not depend on the size, and are kept.
    """
    made_for = getattr(target.get("matched_idxs"), _MADE_FOR, None)
    if made_for is None or made_for[0] == size:
        return target
    matcher = _retinanet_matcher(*size)
    matches = torch.empty(len(matcher), dtype=torch.int64, device="cpu")
    high, low, allow_low_quality = made_for[1]
    boxes = _corners("boxes", target.get("boxes", ()))
    matcher.match(boxes, high, low, allow_low_quality, matches.numpy())
    return target | {"matched_idxs": matches.to(target["matched_idxs"].device)}


def retinanet_anchors(height: int, width: int) -> torch.Tensor:
    """Returns the N x 4 corners of the anchors of torchvision's RetinaNet.

    The size is that of the images which reach the backbone. 800 x 800 has 120,087 anchors.
    """
    if min(height, width) < 1:
        raise ValueError(f"an image cannot be {height} x {width}")
    return torch.cat([_level_anchors(level, height, width) for level in _LEVELS])


def _level_anchors(level: int, height: int, width: int) -> torch.Tensor:
    y, x = torch.meshgrid(_centres(level, height), _centres(level, width), indexing="ij")
    centres = torch.stack([x, y, x, y], dim=-1).view(-1, 1, 4)
    return (centres + _base_anchors(4 << level)).view(-1, 4)


def _centres(level: int, side: int) -> torch.Tensor:
    cells = -(-side // (1 << level))
    return torch.arange(cells, device="cpu") * (side // cells)


def _base_anchors(side: int) -> torch.Tensor:
    """Returns the nine anchors of one cell, centred on the origin."""
    options: Any = {"dtype": torch.float32, "device": "cpu"}
    sides = torch.tensor([int(side * 2 ** (i / 3)) for i in range(3)], **options)
    stretch = torch.tensor(_RATIOS, **options).sqrt().view(-1, 1)
    widths, heights = (1 / stretch * sides).view(-1), (stretch * sides).view(-1)
    return (torch.stack([-widths, -heights, widths, heights], dim=1) / 2).round()


def _size_of(image: Any) -> tuple[int, ...]:
    return tuple(image.shape[-2:] if type(image) is torch.Tensor else functional.get_size(image))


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

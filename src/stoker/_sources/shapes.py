"""COCO's polygons and run lengths, which stand in a target until they are painted as masks."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torchvision import tv_tensors

from stoker import _core
from stoker._base.fields import Masks
from stoker._base.fields.kinds import Size

_UNKNOWN = (0, 0)


@dataclass(frozen=True)
class Shapes:
    """The objects in one image. The core paints their masks straight at the size of the result."""

    packed: bytes  # What `_core.pack_shape` gives for each of them, joined.
    count: int
    size: Size  # of the image, or (0, 0) if the annotations do not say
    problem: str = ""  # It becomes the sample's error.

    @classmethod
    def of(cls, annotations: Sequence[dict[str, Any]]) -> "Shapes":
        """Packs the annotations of an image whose size only their run lengths can tell."""
        packed, size = [], _UNKNOWN
        for note in annotations:
            try:
                shape = note.get("segmentation")
                runs = shape[0] if isinstance(shape, list) and shape else shape
                if isinstance(runs, dict) and size == _UNKNOWN:
                    height, width = map(int, runs["size"])
                    size = height, width
                packed.append(_core.pack_shape(shape, size))
            except (KeyError, TypeError, ValueError, OverflowError) as error:
                problem = f"annotation {note.get('id', '')}: bad 'segmentation': {error}"
                return cls(b"", 0, _UNKNOWN, problem)
        return cls(b"".join(packed), len(packed), size)

    def painted(self, size: Size) -> tv_tensors.Mask:
        """Returns N x H x W masks, equal to those that pycocotools decodes."""
        if self.problem:
            raise ValueError(self.problem)
        masks = np.empty((self.count, *size), np.uint8)
        if masks.size:
            _core.paint_shapes(self.packed, masks)
        return torch.from_numpy(masks).as_subclass(tv_tensors.Mask)


class InstanceShapes(Masks):
    types = (Shapes,)

    @classmethod
    def on_canvas(cls, value: Any, size: Size, orientation: int) -> Any:
        stored = size[::-1] if orientation >= 5 else size
        if value.size not in (_UNKNOWN, stored, size):
            raise cls.misfit(size, value.size)
        masks = value.painted(stored if value.size == _UNKNOWN else value.size)
        return Masks.on_canvas(masks, size, orientation)

"""torchvision's CocoDetection, wrapped for v2, read as a source."""

import os
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torchvision import tv_tensors
from torchvision.datasets import CocoDetection
from torchvision.datasets.vision import StandardTransform
from torchvision.tv_tensors._dataset_wrapper import WRAPPER_FACTORIES, VisionDatasetTVTensorWrapper

from stoker._base.fields import Boxes, Fields, like
from stoker._sources.libraries.classification import overridden, why_patched, why_pillow_is_patched
from stoker._sources.shapes import InstanceShapes, Shapes
from stoker._sources.stored import FilePath, FileSource

# The wrapper takes the canvas from the image. The loader fills an empty one in from the real image.
_NO_IMAGE = torch.empty(3, 0, 0, device="cpu")
_NO_BOXES = tv_tensors.BoundingBoxes(
    torch.empty(0, 4, device="cpu"), format="XYXY", canvas_size=(0, 0)
)
_ALL_KEYS = {
    "segmentation",
    "area",
    "iscrowd",
    "image_id",
    "bbox",
    "category_id",
    "boxes",
    "labels",
}


def is_wrapped_coco(dataset: Any) -> bool:
    return isinstance(dataset, VisionDatasetTVTensorWrapper) and isinstance(dataset, CocoDetection)


def view_of(wrapper: Any) -> "WrappedCoco | str":
    """Returns a source with the wrapper's samples, or the reason why there is none."""
    if member := overridden(wrapper._dataset, CocoDetection, "_load_image", "_load_target"):
        name = type(wrapper._dataset).__name__
        return f"{name} is a subclass of CocoDetection with its own {member}"
    patched = why_patched(wrapper, "torchvision") or why_pillow_is_patched()
    if patched := patched or why_patched(wrapper._dataset, "torchvision", "_load_image"):
        return patched
    if wrapper._dataset.transforms is not None:
        return "the CocoDetection inside the wrapper has been given transforms of its own"
    if isinstance(wrapper.transforms, StandardTransform):
        return "its transform= leaves the boxes where they are; pass it as transforms="
    return WrappedCoco(wrapper)


class WrappedCoco(FileSource):
    def __init__(self, wrapper: Any) -> None:
        self._wrapper = wrapper
        self._dataset = wrapper._dataset
        self.root = os.fspath(self._dataset.root)
        keys = wrapper._target_keys or ()
        self._has_masks = keys == "all" or "masks" in keys
        self._has_usual_keys = not keys or set(keys) == {"image_id", "boxes", "labels"}
        self.fields = Fields.of(boxes=Boxes)
        if self._has_masks:
            self.fields |= Fields.of(masks=InstanceShapes)

    def __len__(self) -> int:
        return len(self._dataset)

    def locate(self, rows: Sequence[int]) -> tuple[list[FilePath], list[Any]]:
        paths: list[FilePath] = [os.path.join(self.root, self._file(row)) for row in rows]
        if torch.get_default_device().type == "cpu":
            return paths, list(map(self._target, rows))
        with torch.device("cpu"):
            return paths, list(map(self._target, rows))

    def listing(self, rows: Sequence[int]) -> tuple[list[bytes], list[Any]]:
        return [os.fsencode(self._file(row)) for row in rows], [None] * len(rows)

    def _file(self, row: int) -> str:
        return str(self._dataset.coco.imgs[self._dataset.ids[row]]["file_name"])

    def _target(self, row: int) -> Any:
        annotations = self._dataset._load_target(self._dataset.ids[row])
        if self._has_usual_keys and annotations and (usual := self._usual_target(row, annotations)):
            return usual
        if not (self._has_masks and annotations):
            return self._wrapper._wrapper(row, (_NO_IMAGE, annotations))[1]
        keys = self._wrapper._target_keys
        others = (_ALL_KEYS if keys == "all" else set(keys)) - {"masks"}
        target = WRAPPER_FACTORIES[CocoDetection](self._dataset, others)(
            row, (_NO_IMAGE, annotations)
        )[1]
        first = {key: target.pop(key) for key in ("image_id", "boxes") if key in target}
        return first | {"masks": Shapes.of(annotations)} | target  # in the wrapper's order

    def _usual_target(self, row: int, annotations: list[Any]) -> dict[str, Any] | None:
        """Returns the wrapper's default target in less time, or None for unusual values."""
        try:
            corners = np.array([each["bbox"] for each in annotations])
            labels = np.array([each["category_id"] for each in annotations])
        except (KeyError, ValueError):
            return None
        if corners.dtype != np.float64 or corners.shape[1:] != (4,) or labels.dtype != np.int64:
            return None
        # torch gives Python's floats its default dtype, and keeps that of NumPy's.
        is_from_json = all(type(x) in (int, float) for own in annotations for x in own["bbox"])
        if not is_from_json or torch.get_default_dtype() is not torch.float32:
            return None
        corners = corners.astype(np.float32)
        corners[:, 2:] += corners[:, :2]
        return {
            "image_id": self._dataset.ids[row],
            "boxes": like(_NO_BOXES, torch.from_numpy(corners), (0, 0)),
            "labels": torch.from_numpy(labels),
        }

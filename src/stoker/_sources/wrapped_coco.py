"""torchvision's CocoDetection, wrapped for v2, read as a source."""

import os
from collections.abc import Sequence
from typing import Any

import torch
from torchvision.datasets import CocoDetection
from torchvision.datasets.vision import StandardTransform
from torchvision.tv_tensors._dataset_wrapper import VisionDatasetTVTensorWrapper

from stoker._base.fields import Boxes, Fields
from stoker._sources.library_datasets import overridden, why_patched, why_pillow_is_patched
from stoker._sources.stored import FilePath, FileSource

# The wrapper takes the canvas from the image. The loader fills an empty one in from the real image.
_NO_IMAGE = torch.empty(3, 0, 0, device="cpu")


def is_wrapped_coco(dataset: Any) -> bool:
    return isinstance(dataset, VisionDatasetTVTensorWrapper) and isinstance(dataset, CocoDetection)


def view_of(wrapper: Any) -> "WrappedCoco | str":
    """Returns a source with the wrapper's samples, or the reason why there is none."""
    keys = wrapper._target_keys or ()
    if member := overridden(wrapper._dataset, CocoDetection, "_load_image", "_load_target"):
        name = type(wrapper._dataset).__name__
        return f"{name} is a subclass of CocoDetection with its own {member}"
    patched = why_patched(wrapper, "torchvision") or why_pillow_is_patched()
    if patched := patched or why_patched(wrapper._dataset, "torchvision", "_load_image"):
        return patched
    if wrapper._dataset.transforms is not None:
        return "the CocoDetection inside the wrapper has been given transforms of its own"
    if keys == "all" or "masks" in keys:
        return "its targets have masks"
    if isinstance(wrapper.transforms, StandardTransform):
        return "its transform= leaves the boxes where they are; pass it as transforms="
    return WrappedCoco(wrapper)


class WrappedCoco(FileSource):
    fields = Fields.of(boxes=Boxes)

    def __init__(self, wrapper: Any) -> None:
        self._wrapper = wrapper
        self._dataset = wrapper._dataset
        self.root = os.fspath(self._dataset.root)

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
        return self._wrapper._wrapper(row, (_NO_IMAGE, annotations))[1]

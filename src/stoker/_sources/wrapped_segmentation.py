"""torchvision's VOCSegmentation and Cityscapes, wrapped for v2, read as sources."""

import contextlib
import os
from collections.abc import Sequence
from typing import Any

from PIL import Image
from torchvision.datasets import Cityscapes, VOCSegmentation
from torchvision.datasets.vision import StandardTransform

from stoker._base.fields import Fields
from stoker._sources.field_files import MaskFile, MaskFiles
from stoker._sources.library_datasets import overridden, why_patched, why_pillow_is_patched
from stoker._sources.stored import FilePath, FileSource

_MASKS_TRIED = 8


def view_of(wrapper: Any) -> "WrappedSegmentation | str":
    """Returns a source with the wrapper's samples, or the reason why there is none."""
    dataset = wrapper._dataset
    kind = Cityscapes if isinstance(dataset, Cityscapes) else VOCSegmentation
    if member := overridden(dataset, kind, "images", "masks"):
        return f"{type(dataset).__name__} is a subclass of {kind.__name__} with its own {member}"
    patched = why_patched(wrapper, "torchvision") or why_patched(dataset, "torchvision")
    if patched := patched or why_pillow_is_patched():
        return patched
    if dataset.transforms is not None:
        return f"the {kind.__name__} inside the wrapper has been given transforms of its own"
    if isinstance(wrapper.transforms, StandardTransform):
        return "its transform= leaves the masks where they are; pass it as transforms="
    if kind is Cityscapes and list(dataset.target_type) != ["semantic"]:
        return "only target_type='semantic' is native"
    source = WrappedSegmentation(dataset)
    if (mode := source.mask_mode()) not in ("P", "L"):
        return f"its masks have Pillow's mode {mode}, and not 8-bit labels"
    return source


class WrappedSegmentation(FileSource):
    """Reads the dataset's own lists of paths, so it sees later edits of them."""

    fields = Fields.of(target=MaskFiles)

    def __init__(self, dataset: Any) -> None:
        self._dataset = dataset
        self.root = os.fspath(dataset.root)

    def __len__(self) -> int:
        return len(self._dataset)

    def locate(self, rows: Sequence[int]) -> tuple[list[FilePath], list[Any]]:
        paths: list[FilePath] = [os.fspath(self._dataset.images[row]) for row in rows]
        return paths, [MaskFile(self._mask(row), has_channel=True) for row in rows]

    def listing(self, rows: Sequence[int]) -> tuple[list[bytes], list[Any]]:
        prefix = os.path.join(self.root, "")
        return super().listing(rows)[0], [self._mask(row).removeprefix(prefix) for row in rows]

    def mask_mode(self) -> str:
        """Returns the mode of the first mask that opens. A bad one is its own sample's error."""
        for row in range(min(len(self), _MASKS_TRIED)):
            with contextlib.suppress(Exception), Image.open(self._mask(row)) as mask:
                return mask.mode
        return "P"

    def _mask(self, row: int) -> str:
        paths = self._dataset.targets[row]
        return os.fsdecode(paths[0] if isinstance(self._dataset, Cityscapes) else paths)

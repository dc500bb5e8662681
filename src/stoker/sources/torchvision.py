"""torchvision's data sets, seen as sources."""

import os
from collections.abc import Sequence
from typing import Any

import torchvision
from torchvision.datasets import DatasetFolder, ImageFolder, ImageNet
from torchvision.datasets.folder import default_loader, pil_loader

from stoker.sources.source import FilePath, FileSource


class ImageFolderView(FileSource):
    """Reads the data set's own `samples`, so it costs no time or memory and sees later edits."""

    def __init__(self, dataset: DatasetFolder) -> None:
        self._dataset = dataset
        self.root = os.fspath(getattr(dataset, "split_folder", dataset.root))

    def __len__(self) -> int:
        return len(self._dataset.samples)

    def locate(self, indices: Sequence[int]) -> tuple[list[FilePath], list[Any]]:
        samples = [self._dataset.samples[i] for i in indices]
        return [path for path, _ in samples], [target for _, target in samples]


def why_not_a_source(dataset: object) -> str | None:
    """None if an ImageFolderView gives exactly the data set's samples."""
    kind = type(dataset).__name__
    if type(dataset) not in (ImageFolder, DatasetFolder, ImageNet):
        if isinstance(dataset, DatasetFolder):
            return f"{kind} is a subclass, which may load its samples differently"
        return f"{kind} is not a folder, an ImageFolder or a stoker.Source"
    loader = vars(dataset)["loader"]
    if loader is pil_loader or (
        loader is default_loader and torchvision.get_image_backend() == "PIL"
    ):
        return None
    return f"this {kind} has a loader other than Pillow's"

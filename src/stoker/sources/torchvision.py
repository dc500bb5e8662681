"""torchvision's data sets, seen as sources."""

import os
from collections.abc import Sequence
from typing import Any, Literal

import torchvision
from torchvision import datasets
from torchvision.datasets import DatasetFolder
from torchvision.datasets.folder import default_loader, pil_loader

from stoker.sources.arrays import Arrays
from stoker.sources.source import FilePath, FileSource, Source

_FOLDERS = (datasets.ImageFolder, DatasetFolder, datasets.ImageNet)

# Where each keeps its targets, and the layout of its `data`.
_IN_MEMORY: dict[type, tuple[str, Literal["NHWC", "NCHW"]]] = {
    datasets.CIFAR10: ("targets", "NHWC"),
    datasets.CIFAR100: ("targets", "NHWC"),
    datasets.MNIST: ("targets", "NHWC"),
    datasets.FashionMNIST: ("targets", "NHWC"),
    datasets.KMNIST: ("targets", "NHWC"),
    datasets.EMNIST: ("targets", "NHWC"),
    datasets.SVHN: ("labels", "NCHW"),
}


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


def view_of(dataset: Any) -> Source | str:
    """A source with exactly the data set's samples, or the reason why there is none."""
    kind = type(dataset)
    if kind in _FOLDERS:
        return _folder_view(dataset)
    if kind in _IN_MEMORY:
        return _arrays_view(dataset, *_IN_MEMORY[kind])
    if isinstance(dataset, (*_FOLDERS, *_IN_MEMORY)):
        return f"{kind.__name__} is a subclass, which may load its samples differently"
    return f"{kind.__name__} is not a folder, a stoker.Source, or a data set that stoker knows"


def _folder_view(dataset: DatasetFolder) -> Source | str:
    loader = dataset.loader
    if loader is pil_loader or (
        loader is default_loader and torchvision.get_image_backend() == "PIL"
    ):
        return ImageFolderView(dataset)
    return f"this {type(dataset).__name__} has a loader other than Pillow's"


def _arrays_view(dataset: Any, targets: str, layout: Literal["NHWC", "NCHW"]) -> Source | str:
    try:
        # People shorten `data` and leave the targets as they are.
        return Arrays(dataset.data, getattr(dataset, targets)[: len(dataset.data)], layout=layout)
    except (TypeError, ValueError) as error:
        return f"this {type(dataset).__name__} has been changed: {error}"

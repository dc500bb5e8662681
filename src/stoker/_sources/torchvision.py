"""torchvision's datasets, seen as sources."""

from typing import Any, Literal

import numpy as np
import torchvision
from torchvision import datasets
from torchvision.datasets import DatasetFolder
from torchvision.datasets.folder import default_loader, pil_loader

from stoker._sources.arrays import Arrays, AsTheyAre
from stoker._sources.source import Source
from stoker._sources.stored import SampleList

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


def view_of(dataset: Any) -> Source | str:
    """A source with exactly the dataset's samples, or the reason why there is none."""
    kind = type(dataset)
    if kind in _FOLDERS:
        return _folder_view(dataset)
    if kind in _IN_MEMORY:
        return _arrays_view(dataset, *_IN_MEMORY[kind])
    if isinstance(dataset, (*_FOLDERS, *_IN_MEMORY)):
        return f"{kind.__name__} is a subclass, which may load its samples differently"
    return f"{kind.__name__} is not a folder, a stoker.Source, or a dataset that stoker knows"


def _folder_view(dataset: DatasetFolder) -> Source | str:
    loader = dataset.loader
    if loader is pil_loader or (
        loader is default_loader and torchvision.get_image_backend() == "PIL"
    ):
        return SampleList(dataset, getattr(dataset, "split_folder", dataset.root))
    return f"this {type(dataset).__name__} has a loader other than Pillow's"


def _arrays_view(dataset: Any, targets: str, layout: Literal["NHWC", "NCHW"]) -> Source | str:
    try:
        # People shorten `data` and leave the targets as they are.
        own = getattr(dataset, targets)[: len(dataset.data)]
        is_cifar = isinstance(dataset, datasets.CIFAR10)
        return Arrays(dataset.data, _untouched(own) if is_cifar else _as_ints(own), layout=layout)
    except (TypeError, ValueError) as error:
        return f"this {type(dataset).__name__} has been changed: {error}"


def _untouched(targets: Any) -> Any:
    """CIFAR hands its targets out as they are, whatever they have been replaced by."""
    labels = (
        targets.dtype == np.int64
        if isinstance(targets, np.ndarray)
        else type(next(iter(targets), 0)) is int
    )
    return targets if labels else AsTheyAre(targets)


def _as_ints(targets: Any) -> Any:
    """The others call int() on each."""
    values = np.asarray(targets)
    return values.reshape(len(values)).astype(np.int64, copy=False)

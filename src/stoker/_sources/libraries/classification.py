"""The classification datasets of torchvision and timm, read as sources.

timm's classes are recognised by name, so timm is never imported.
"""

import inspect
from typing import Any, Literal

import numpy as np
import torchvision
from PIL import Image
from torchvision import datasets
from torchvision.datasets import DatasetFolder, folder
from torchvision.tv_tensors._dataset_wrapper import VisionDatasetTVTensorWrapper

from stoker._base.names import full_name
from stoker._sources.arrays import Arrays, UnconvertedTargets
from stoker._sources.source import Source, is_original, replaced_method
from stoker._sources.stored import SampleList

_FOLDERS = (datasets.ImageFolder, DatasetFolder, datasets.ImageNet)
_WRAPPED = (datasets.CocoDetection, datasets.VOCSegmentation, datasets.Cityscapes)
_TIMM_DATASET = "timm.data.dataset.ImageDataset"
_TIMM_FOLDER_READER = "timm.data.readers.reader_image_folder.ReaderImageFolder"

# The attribute that holds each one's targets, and the layout of its `data`.
_IN_MEMORY: dict[type, tuple[str, Literal["NHWC", "NCHW"]]] = {
    datasets.CIFAR10: ("targets", "NHWC"),
    datasets.CIFAR100: ("targets", "NHWC"),
    datasets.MNIST: ("targets", "NHWC"),
    datasets.FashionMNIST: ("targets", "NHWC"),
    datasets.KMNIST: ("targets", "NHWC"),
    datasets.EMNIST: ("targets", "NHWC"),
    datasets.SVHN: ("labels", "NCHW"),
}


# The methods through which a known dataset loads a sample, and the attributes that they read.
_LOADING_METHODS = ("__getitem__", "__getitems__", "__len__", "__getattribute__")
_LOADING_ATTRIBUTES = (
    *("samples", "loader", "data", "targets", "labels", "transform", "target_transform"),
    *("reader", "load_bytes", "input_img_mode", "dataset", "datasets", "indices", "tensors"),
)


def as_source(dataset: Any) -> Source | str:
    """Returns a source with exactly the dataset's samples, or the reason why there is none."""
    name = type(dataset).__name__
    kind = next(filter(_is_known, type(dataset).__mro__), None)
    if isinstance(dataset, datasets.CocoDetection):
        return f"{name} is native only after torchvision's wrap_dataset_for_transforms_v2"
    if kind is None:
        return f"{name} is not a folder, a stoker.Source, or a dataset that stoker knows"
    if member := overridden(dataset, kind):
        return f"{name} is a subclass of {kind.__name__} with its own {member}"
    if kind in _FOLDERS:
        return why_patched(dataset, "torchvision") or why_pillow_is_patched() or _folder(dataset)
    if kind in _IN_MEMORY:
        return why_patched(dataset, "torchvision") or _arrays(dataset, *_IN_MEMORY[kind])
    return why_patched(dataset, "timm") or why_pillow_is_patched() or _timm_folder(dataset)


def is_wrapped(dataset: Any) -> bool:
    """Whether it is one of the datasets that are known once they have been wrapped for v2."""
    return isinstance(dataset, VisionDatasetTVTensorWrapper) and isinstance(dataset, _WRAPPED)


def _is_known(kind: type) -> bool:
    return kind in _FOLDERS or kind in _IN_MEMORY or full_name(kind) == _TIMM_DATASET


def overridden(dataset: Any, base: type, *other_methods: str) -> str:
    """Names what the dataset's class changes in how `base` loads a sample, or returns "".

    A property counts, since it may give another value for each sample.
    """
    if type(dataset) is base:
        return ""
    for name in (*_LOADING_METHODS, *other_methods, *_LOADING_ATTRIBUTES):
        own = inspect.getattr_static(type(dataset), name, None)
        is_code = name not in _LOADING_ATTRIBUTES or hasattr(type(own), "__get__")
        if is_code and own is not inspect.getattr_static(base, name, None):
            return name
    return ""


def loads_as(dataset: Any, base: type, package: str) -> bool:
    """Whether a dataset is a `base`, and loads its samples with that package's own code."""
    is_one = issubclass(type(dataset), base)
    return is_one and not (overridden(dataset, base) or replaced_method(dataset, package))


def is_aug_mix_dataset(dataset: Any) -> bool:
    return full_name(type(dataset)) == "timm.data.dataset.AugMixDataset"


def why_patched(dataset: Any, package: str, *other_methods: str) -> str:
    """Names the method of a dataset that has been replaced. It is empty if there is none."""
    name = replaced_method(dataset, package, *other_methods)
    return f"the {name} of this {type(dataset).__name__} has been replaced" if name else ""


def why_pillow_is_patched() -> str:
    """Names the replaced function of Pillow's that a dataset would call to open its images."""
    for name, function in (("open", Image.open), ("convert", Image.Image.convert)):
        if not is_original(function, "PIL", name):
            return f"Pillow's {name} has been replaced"
    return ""


def _folder(dataset: DatasetFolder) -> Source | str:
    loader = dataset.loader
    if is_original(loader, "torchvision", "default_loader"):
        loader = folder.pil_loader if torchvision.get_image_backend() == "PIL" else None
    if is_original(loader, "torchvision", "pil_loader") and folder.Image is Image:
        return SampleList(dataset, getattr(dataset, "split_folder", dataset.root))
    return f"this {type(dataset).__name__} has a loader other than Pillow's"


def _timm_folder(dataset: Any) -> Source | str:
    if full_name(type(dataset.reader)) != _TIMM_FOLDER_READER:
        return f"this ImageDataset has a {type(dataset.reader).__name__}, not a folder's reader"
    features = getattr(dataset, "additional_features", None)
    if dataset.load_bytes or dataset.input_img_mode != "RGB" or features is not None:
        return "this ImageDataset gives something other than an RGB image and its target"
    return why_patched(dataset.reader, "timm") or SampleList(dataset.reader, dataset.reader.root)


def _arrays(dataset: Any, targets: str, layout: Literal["NHWC", "NCHW"]) -> Source | str:
    try:
        # People shorten `data` and leave the targets as they are.
        own = getattr(dataset, targets)[: len(dataset.data)]
        is_cifar = isinstance(dataset, datasets.CIFAR10)
        return Arrays(dataset.data, _unconverted(own) if is_cifar else _as_ints(own), layout=layout)
    except (TypeError, ValueError) as error:
        return f"this {type(dataset).__name__} has been changed: {error}"


def _unconverted(targets: Any) -> Any:
    """CIFAR returns its targets as they are, whatever they have been replaced by."""
    are_labels = (
        targets.dtype == np.int64
        if isinstance(targets, np.ndarray)
        else type(next(iter(targets), 0)) is int
    )
    return targets if are_labels else UnconvertedTargets(targets)


def _as_ints(targets: Any) -> Any:
    """The other datasets call int() on each target."""
    values = np.asarray(targets)
    return values.reshape(len(values)).astype(np.int64, copy=False)

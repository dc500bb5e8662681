"""Images of one size that are already in memory or mapped into it, and their pixel layouts."""

import array
import copy
import mmap
from typing import Any, Literal, NamedTuple, TypeGuard

import numpy as np
from numpy.typing import NDArray
from PIL import Image

from stoker._base.errors import CutOff, printable
from stoker._base.imports import is_tensor
from stoker._sources.source import Record, with_own_transforms
from stoker._sources.torch_dataset import Dataset
from stoker._storage.storage import cut_off


class UnconvertedTargets(NamedTuple):
    """Targets that keep their type, where integers would otherwise become int64 labels."""

    targets: Any


class Arrays(Dataset[tuple[Image.Image, Any]]):
    """A source, and a torch Dataset of (PIL image, target), over uint8 pixels.

    The pixels are not copied, and transforms get what they would from torchvision's CIFAR10 or
    MNIST: an RGB or a grey PIL image.

    Args:
        images: A NumPy array, a memory map or a CPU tensor: N x H x W for grey, or with one or
            three channels in the last or the second dimension.
        targets: One for each image. Integers come as int64. With none, every label is -1.
        layout: Needed only if both dimensions could be the channels.
    """

    def __init__(
        self, images: Any, targets: Any = None, *, layout: Literal["NHWC", "NCHW"] | None = None
    ) -> None:
        self._pixels = _channels_last(_as_bytes(images), layout)
        self._targets = _as_targets(np.full(len(self), -1) if targets is None else targets)
        if len(self._targets) != len(self):
            raise ValueError(f"there are {len(self)} images, but {len(self._targets)} targets")

    def __len__(self) -> int:
        return len(self._pixels)

    def __getitem__(self, index: int) -> tuple[Image.Image, Any]:
        pixels = pixels_of(self)[index]
        image = Image.fromarray(pixels if pixels.shape[2] == 3 else pixels[:, :, 0])
        return with_own_transforms(self, image, self._target(index))

    def __repr__(self) -> str:
        count, height, width, channels = self._pixels.shape
        return f"Arrays({count} images of {channels} x {height} x {width})"

    def record(self, index: int) -> Record:
        return Record(pixels_of(self)[index], self._target(index))

    def _target(self, index: int) -> Any:
        target = self._targets[index]
        return int(target) if _holds_labels(self._targets) else target


class NamedArrays(Arrays):
    """What `stoker.open` returns for a format that stores pixels of one size."""

    def __init__(
        self, place: object, images: Any, targets: Any, classes: list[str], **options: Any
    ) -> None:
        super().__init__(images, targets, **options)
        self.root = str(place)
        self.classes = classes


def pixels_of(source: Arrays) -> NDArray[np.uint8]:
    """Returns the pixels as N x H x W x C, with any strides."""
    _check_whole(source)
    return source._pixels


def targets_of(source: Arrays) -> Any:
    _check_whole(source)
    return source._targets


def is_mapped(source: Arrays) -> bool:
    return _mapping(source._pixels) is not None


def rows_of(source: Arrays, rows: NDArray[np.int64]) -> Arrays:
    """Returns a copy of some samples, without the transforms that the source may hold."""
    some, targets = copy.copy(source), source._targets
    for name in ("transform", "target_transform"):
        vars(some).pop(name, None)
    some._pixels = pixels_of(source)[rows]
    is_array = isinstance(targets, np.ndarray) or is_tensor(targets)
    some._targets = targets[rows] if is_array else targets_at(source, rows)
    return some


def targets_at(source: Arrays, indices: NDArray[np.int64]) -> list[Any]:
    _check_whole(source)
    return [source._target(index) for index in indices.tolist()]


def collated_targets(source: Arrays, indices: NDArray[np.int64]) -> Any:
    """Returns what default_collate makes of `targets_at`. Numbers are gathered in one step."""
    import torch

    _check_whole(source)
    targets = source._targets
    if _holds_labels(targets):
        return torch.from_numpy(targets[indices].astype(np.int64, copy=False))
    if isinstance(targets, np.ndarray) and targets.dtype.kind in "biuf":
        return torch.from_numpy(targets[indices])
    if isinstance(targets, torch.Tensor):
        return targets[torch.from_numpy(indices)]
    return torch.utils.data.default_collate(targets_at(source, indices))


def _mapping(values: Any) -> Any:
    """The np.memmap that an array is a view of, if any."""
    while isinstance(values, np.ndarray):
        if isinstance(values, np.memmap) and isinstance(values.base, mmap.mmap):
            return values
        values = values.base
    return None


def _check_whole(source: Arrays) -> None:
    """Raises if a mapped file has shrunk: reading past its end gives zeros, and then SIGBUS."""
    for mapping in (_mapping(source._pixels), _mapping(source._targets)):
        if mapping is None:
            continue
        if (size := mapping.base.size()) < (needed := mapping.offset + mapping.nbytes):
            raise CutOff(f"cannot read {printable(mapping.filename)}: {cut_off(size, needed)}")


def _holds_labels(targets: Any) -> TypeGuard[np.ndarray]:
    return isinstance(targets, np.ndarray) and targets.ndim == 1 and targets.dtype.kind in "iu"


def _as_bytes(images: Any) -> NDArray[np.uint8]:
    if is_tensor(images) and str(images.dtype) == "torch.uint8":
        if images.device.type != "cpu":
            raise ValueError(f"the images are on {images.device}; Arrays reads the host's memory")
        images = images.numpy()
    if not (isinstance(images, np.ndarray) or is_tensor(images)):
        raise TypeError(f"images must be a NumPy array or a tensor, not {type(images).__name__}")
    if images.dtype != np.uint8:
        raise TypeError(
            f"images must be uint8 pixels, not {images.dtype}; "
            "for features or images that are already floats, use torch's TensorDataset"
        )
    return np.asarray(images)


def _channels_last(images: NDArray[np.uint8], layout: str | None) -> NDArray[np.uint8]:
    if layout not in (None, "NHWC", "NCHW"):
        raise ValueError(f"layout must be 'NHWC' or 'NCHW', not {layout!r}")
    if images.ndim == 3 and 0 not in images.shape[1:]:
        return images[..., np.newaxis]
    views = {"NHWC": images, "NCHW": images.transpose(0, 2, 3, 1)} if images.ndim == 4 else {}
    fits = [
        view for name, view in views.items() if layout in (None, name) and view.shape[3] in (1, 3)
    ]
    if not fits or 0 in images.shape[1:]:
        raise ValueError(
            f"images of shape {images.shape} are not N x H x W, "
            f"nor {layout or 'NHWC or NCHW'} with one or three channels"
        )
    if len(fits) > 1:
        raise ValueError(f"images of shape {images.shape} could be NHWC or NCHW; pass layout=")
    return fits[0]


def _as_targets(targets: Any) -> Any:
    """Returns the targets as a sequence, an array or a tensor."""
    if isinstance(targets, UnconvertedTargets):
        own = targets.targets
        return own if is_tensor(own) else list(own)
    if is_tensor(targets):
        import torch

        whole = not (
            targets.is_floating_point() or targets.is_complex() or targets.dtype == torch.bool
        )
        return targets.cpu().numpy() if whole and targets.ndim == 1 else targets
    if isinstance(targets, list | tuple | range):
        try:
            labels = len(targets) > 0 and not isinstance(targets[0], bool | np.bool_)
            return np.frombuffer(array.array("q", targets), np.int64) if labels else targets
        except (TypeError, OverflowError):
            return targets
    values = np.asarray(targets)
    if values.ndim == 0:
        raise TypeError(f"targets must be a list, an array or a tensor, not {targets!r}")
    return values if values.dtype.kind in "biuf" else values.tolist()


def as_bytes(values: Any) -> NDArray[np.uint8]:
    """Converts an array to uint8. Raises ValueError if that would change a value."""
    array = np.asarray(values)
    if array.dtype == np.uint8:
        return array
    with np.errstate(invalid="ignore"):
        pixels = array.astype(np.uint8)
    if not np.array_equal(pixels, array):
        raise ValueError(f"its {array.dtype} values are not all whole numbers from 0 to 255")
    return pixels


def as_rgb(pixels: NDArray[np.uint8]) -> NDArray[np.uint8]:
    """Converts H x W pixels, or H x W x C with one or three channels, to H x W x 3."""
    planes = pixels[:, :, np.newaxis] if pixels.ndim == 2 else pixels
    if planes.ndim != 3 or planes.shape[2] not in (1, 3):
        raise ValueError(f"its pixels have the shape {pixels.shape}, with neither 1 nor 3 channels")
    return planes if planes.shape[2] == 3 else planes.repeat(3, axis=2)

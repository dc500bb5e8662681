"""Takes a batch apart again, in whatever way it was collated."""

from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np
import torch
from PIL import Image
from torchvision.transforms.functional import pil_to_tensor

_IMAGE_FIELDS = ("image", "images", "img", "pixel_values")
_CHANNELS = (1, 3, 4)


class Sample(NamedTuple):
    views: list[torch.Tensor]  # C x H x W, on any device
    target: Any


def samples_of(batch: Any, count: int, joined: int, batched: bool) -> list[Sample]:
    """`count` samples were collated. With `joined` over 1, that many views follow one another."""
    if not batched:
        return [_sample(*_pair(batch))]
    if _is_uncollated(batch, count):
        return [_sample(*_pair(sample)) for sample in batch]
    images, targets = _pair(batch)
    rows = _rows_of_images(images, count)
    each = _rows_of_targets(targets, len(rows))
    if joined > 1 and len(rows) == joined * count:
        return [_sample(rows[slot::count], each[slot]) for slot in range(count)]
    if not rows:
        raise ValueError("there is nothing to show, since the batch is empty")
    return list(map(_sample, rows, each))


def _pair(value: Any) -> tuple[Any, Any]:
    if isinstance(value, Mapping):
        names = [name for name in _IMAGE_FIELDS if name in value]
        names += [name for name, item in value.items() if _dimensions(item) >= 3]
        if not names:
            raise TypeError(f"a preview needs images, and finds none in the fields {list(value)}")
        return value[names[0]], {name: item for name, item in value.items() if name != names[0]}
    if isinstance(value, list | tuple) and value:
        return value[0], value[1] if len(value) > 1 else None
    return value, None


def _is_uncollated(batch: Any, count: int) -> bool:
    """A list of samples. One of two looks much like (images, targets)."""

    def is_sample(item: Any) -> bool:
        if isinstance(item, Mapping):
            return any(name in item for name in _IMAGE_FIELDS)
        is_fields = isinstance(item, list | tuple) and len(item) > 0
        return _dimensions(item[0] if is_fields else item) == 3

    return isinstance(batch, list | tuple) and len(batch) == count and all(map(is_sample, batch))


def _rows_of_images(images: Any, count: int) -> list[Any]:
    if isinstance(images, Mapping):
        images = list(images.values())
    if isinstance(images, list | tuple):
        are_views = bool(images) and all(_dimensions(v) == 4 and len(v) == count for v in images)
        return list(zip(*images, strict=True)) if are_views else list(images)
    if _dimensions(images) < 3:
        raise _no_image(images)
    return list(images)


def _rows_of_targets(targets: Any, count: int) -> list[Any]:
    if isinstance(targets, Mapping):
        columns = {name: _rows_of_targets(column, count) for name, column in targets.items()}
        return [{name: column[row] for name, column in columns.items()} for row in range(count)]
    has_rows = isinstance(targets, list | tuple) or _dimensions(targets) > 0
    return list(targets) if has_rows and len(targets) == count else [None] * count


def _sample(images: Any, target: Any) -> Sample:
    return Sample(_views(images), target)


def _views(images: Any) -> list[torch.Tensor]:
    if (isinstance(images, list | tuple) and images) or _dimensions(images) > 3:
        return [view for inner in images for view in _views(inner)]
    if isinstance(images, Image.Image):
        return [pil_to_tensor(images.convert("RGB"))]
    if _dimensions(images) < 2:
        raise _no_image(images)
    image = torch.from_numpy(images.copy()) if isinstance(images, np.ndarray) else images
    image = image.as_subclass(torch.Tensor).detach()
    if image.is_meta:
        raise ValueError("there is nothing to show, since a meta tensor has no values")
    if image.ndim == 2:
        return [image[None]]
    has_channels_last = len(image) not in _CHANNELS and image.shape[2] in _CHANNELS
    return [image.permute(2, 0, 1) if has_channels_last else image]


def _dimensions(value: Any) -> int:
    if isinstance(value, Image.Image):
        return 3
    return value.ndim if isinstance(value, torch.Tensor | np.ndarray) else -1


def _no_image(value: Any) -> TypeError:
    shape = f" of the shape {tuple(value.shape)}" if hasattr(value, "shape") else ""
    return TypeError(f"a preview needs images, and the batch has a {type(value).__name__}{shape}")

"""Takes a batch apart, in whatever way it was collated, and turns its images into pictures."""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from PIL import Image
from torchvision.transforms.functional import pil_to_tensor

from stoker._transforms.plan.steps import OwnFork

_IMAGE_FIELDS = ("image", "images", "img", "pixel_values")
_CHANNELS = (1, 3, 4)


class Sample(NamedTuple):
    views: list[torch.Tensor]  # C x H x W, on any device
    target: Any


def samples_of(batch: Any, count: int, joined: int, batched: bool) -> list[Sample]:
    """Takes a batch of `count` samples apart. `joined` views follow one another in it."""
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


def with_target_as_view(sample: Sample) -> Sample:
    """Puts a target that is a second image beside the first one."""
    is_image = _dimensions(sample.target) == 3
    return Sample(sample.views + _views(sample.target), None) if is_image else sample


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
    """Whether it is a list of samples. A list of two looks much like (images, targets)."""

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


_NOT_FINITE = (255, 0, 255)
# Erasing with noise leaves some values outside the range of any picture.
_STRAYS_AFTER_NORMALIZE, _STRAYS = 0.1, 0.001
_SEARCH_DEPTH = 3


class _View(NamedTuple):
    image: torch.Tensor
    normalizers: list[Any]

    def values(self, stride: int = 1) -> torch.Tensor:
        """Returns the values on the host, in one or three channels, with normalising undone."""
        values = self.image[:, ::stride, ::stride].cpu().float()
        for step in reversed(self.normalizers):
            mean, std = (torch.as_tensor(v).cpu().reshape(-1, 1, 1) for v in (step.mean, step.std))
            if {len(mean), len(std)} <= {1, len(values)} and self.image.is_floating_point():
                values = values * std.float() + mean.float()
        return values[:3] if len(values) >= 3 else values[:1].expand(3, -1, -1)


def pictures(
    samples: Sequence[tuple[list[torch.Tensor], list[Any]]],
) -> tuple[list[list[Image.Image]], list[str]]:
    """Turns each sample's views back into pictures, and returns remarks for the title too."""
    views = [_with_normalizers(*sample) for sample in samples]
    ranges, remarks = [], set()
    for number in range(max(map(len, views))):
        alike = [own[number] for own in views if number < len(own)]
        low, high, is_stretched = _range(alike)
        ranges.append((low, high))
        remarks |= {"levels stretched to fit"} if is_stretched else set()
        if not all(view.image.isfinite().all() for view in alike):
            remarks.add("NaN and infinity in magenta")
    made = [[_picture(view, *ranges[i]) for i, view in enumerate(own)] for own in views]
    return made, sorted(remarks)


def _with_normalizers(images: list[torch.Tensor], steps: list[Any]) -> list[_View]:
    each: list[list[Any]] = [[] for _ in images]
    for step in steps:
        branches = step._branches() if isinstance(step, OwnFork) else []
        for number, found in enumerate(each):
            if len(branches) == len(images):
                found += [n for inner in branches[number] for n in _first_normalizer(inner)]
            else:
                found += _first_normalizer(step)
    return list(map(_View, images, each))


def _first_normalizer(step: Any) -> list[Any]:
    """A user's callable that holds several most likely has one for each view."""
    return next(([found] for found in _normalizers_in(step, _SEARCH_DEPTH)), [])


def _normalizers_in(step: Any, depth: int) -> Iterator[Any]:
    if "Normali" in type(step).__name__ and hasattr(step, "mean") and hasattr(step, "std"):
        yield step
    elif isinstance(step, list | tuple):
        for item in filter(callable, step):
            yield from _normalizers_in(item, depth)
    elif depth and callable(step):
        modules = list(step.children()) if isinstance(step, torch.nn.Module) else []
        for value in (*getattr(step, "__dict__", {}).values(), *modules):
            yield from _normalizers_in(value, depth - 1)


def _range(views: list[_View]) -> tuple[torch.Tensor, torch.Tensor, bool]:
    """Returns the values that stand for black and white, and whether they are a guess."""
    if views[0].image.dtype == torch.uint8:
        return torch.tensor(0.0, device="cpu"), torch.tensor(255.0, device="cpu"), False
    some = [view.values(max(1, min(view.image.shape[1:]) // 32)).flatten(1) for view in views]
    values = torch.cat(some, dim=1)
    values = values[:, values.isfinite().all(dim=0)]
    strays = _STRAYS_AFTER_NORMALIZE if views[0].normalizers else _STRAYS
    for white in (1.0, 255.0):
        if ((values < -0.02) | (values > white * 1.02)).sum() <= strays * values.numel():
            return values.new_tensor(0.0), values.new_tensor(white), False
    low, high = (ends.view(3, 1, 1) for ends in values.aminmax(dim=1))
    return low, high, True


def _picture(view: _View, low: torch.Tensor, high: torch.Tensor) -> Image.Image:
    values = view.values()
    levels = ((values - low) * (255 / (high - low).clamp(min=1e-12))).nan_to_num()
    pixels = levels.round().clamp(0, 255).byte().permute(1, 2, 0).contiguous().numpy()
    pixels[~values.isfinite().all(dim=0).numpy()] = _NOT_FINITE
    return Image.fromarray(pixels)

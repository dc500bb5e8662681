"""Collates images and targets whose sizes differ from sample to sample."""

from collections.abc import Sequence
from dataclasses import KW_ONLY, dataclass
from typing import Any, Literal

import numpy as np
import torch
from PIL import Image
from torchvision import tv_tensors
from torchvision.transforms.functional import pil_to_tensor

from stoker._transforms.matching import rematched

_TARGETS = ("list", "dict", "padded")
_IMAGES = (None, "stacked", "list", "padded")


@dataclass(frozen=True)
class Collate:
    """A `collate_fn` for (image, target) samples. It needs no worker processes.

    `Collate()` is the default for targets that have boxes.

    Args:
        targets: "list" leaves them as they are. "dict" gives a list for each field. "padded" gives
            a tensor for each field, padded with zeros, and "valid" marks the rows that are boxes.
            `matched_idxs` is padded with -2.
        images: "stacked", "list" or "padded". The last adds zeros at the bottom and the right,
            puts each image's own size in its target as "image_size", and fits the result of
            `MatchAnchors` to the padded size. By default, images are stacked if the loader can
            tell that its transform gives them all one size.
        size_divisible: Rounds the sides of padded images and masks up to a multiple of this.
        ignore_index: The label that pads semantic masks, such as 255. It is for samples of (image,
            mask) with `images="padded"`, whose masks then become one tensor too.
    """

    targets: Literal["list", "dict", "padded"] = "list"
    images: Literal["stacked", "list", "padded"] | None = None
    _: KW_ONLY
    size_divisible: int = 1
    ignore_index: int | None = None

    def __post_init__(self) -> None:
        for name, choices in (("targets", _TARGETS), ("images", _IMAGES)):
            if getattr(self, name) not in choices:
                raise ValueError(f"{name} must be one of {choices}, not {getattr(self, name)!r}")
        if self.size_divisible < 1 or (self.size_divisible > 1 and self.images != "padded"):
            raise ValueError("size_divisible must be at least 1, and needs images='padded'")
        if self.ignore_index is not None and self.images != "padded":
            raise ValueError("ignore_index needs images='padded'")

    def __call__(self, samples: Sequence[Any]) -> list[Any]:
        if not all(isinstance(sample, tuple | list) and len(sample) == 2 for sample in samples):
            raise ValueError("Collate takes samples of (image, target)")
        images = [pil_to_tensor(i) if isinstance(i, Image.Image) else i for i, _ in samples]
        targets = [target for _, target in samples]
        if self.images != "padded":
            is_stacked = self.images == "stacked"  # albumentations may give NumPy arrays.
            joined = torch.stack([*map(_as_tensor, images)]) if is_stacked else images
            return [joined, collated_targets(self, targets)]
        batch = padded(images, self.size_divisible)
        if self.ignore_index is not None:
            return [batch, _padded_masks(targets, self.size_divisible, self.ignore_index)]
        size = batch.shape[-2], batch.shape[-1]
        targets = [
            rematched(target, size) | {"image_size": torch.tensor(image.shape[-2:], device="cpu")}
            for image, target in zip(images, _dicts(targets), strict=True)
        ]
        return [batch, collated_targets(self, targets)]


def collated_targets(collate: Collate, targets: list[Any]) -> Any:
    """Collates the targets. Where a target lacks a field, it gets None, or only padding."""
    if collate.targets == "list":
        return targets
    names = dict.fromkeys(name for target in _dicts(targets) for name in target)
    fields = {name: [target.get(name) for target in targets] for name in names}
    if collate.targets == "dict":
        return fields
    boxes = [target.get("boxes", ()) for target in targets]
    fields["valid"] = [torch.ones(len(own), dtype=torch.bool, device="cpu") for own in boxes]
    return {
        name: _padded_field(values, filler(name), collate.size_divisible)
        for name, values in fields.items()
    }


def filler(field: Any) -> int:
    """Returns a field's padding. A match of 0 would mean the first box; the loss ignores -2."""
    return -2 if field == "matched_idxs" else 0


def padded(tensors: Sequence[torch.Tensor], multiple: int = 1, fill: int = 0) -> torch.Tensor:
    """Stacks tensors, each padded at the end of every dimension.

    The last two dimensions are rounded up to a multiple of `multiple`.
    """
    shape = [max(sides) for sides in zip(*(tensor.shape for tensor in tensors), strict=True)]
    shape[-2:] = [side + -side % multiple for side in shape[-2:]]
    batch = tensors[0].as_subclass(torch.Tensor).new_full((len(tensors), *shape), fill)
    for row, tensor in enumerate(tensors):
        batch[row][tuple(slice(side) for side in tensor.shape)] = tensor
    return batch


def _as_tensor(image: Any) -> Any:
    return torch.from_numpy(image) if isinstance(image, np.ndarray) else image


def _padded_masks(masks: list[Any], multiple: int, label: int) -> torch.Tensor:
    masks = [pil_to_tensor(m) if isinstance(m, Image.Image) else _as_tensor(m) for m in masks]
    if not all(isinstance(mask, torch.Tensor) and mask.ndim >= 2 for mask in masks):
        raise TypeError("a Collate with ignore_index needs samples of (image, mask)")
    if torch.tensor(label, device="cpu").to(masks[0].dtype).item() != label:
        raise ValueError(
            f"masks of {masks[0].dtype} cannot hold ignore_index={label}; convert them to int64"
        )
    return padded(masks, multiple, label)


def _padded_field(values: list[Any], fill: int, mask_multiple: int) -> Any:
    if all(isinstance(value, int | float) for value in values):
        return torch.tensor(values, device="cpu")
    present = [value for value in values if value is not None]
    if not present or not all(isinstance(value, torch.Tensor) for value in present):
        return values
    nothing = present[0].new_zeros([0] * present[0].ndim)
    multiple = mask_multiple if isinstance(present[0], tv_tensors.Mask) else 1
    return padded([nothing if value is None else value for value in values], multiple, fill)


def _dicts(targets: list[Any]) -> list[dict[str, Any]]:
    for target in targets:
        if not isinstance(target, dict):
            hint = "; to pad masks, pass ignore_index=" * isinstance(target, torch.Tensor)
            raise TypeError(
                f"this Collate needs targets that are dicts, not {type(target).__name__}{hint}"
            )
    return targets

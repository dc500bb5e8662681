"""Batches of images and targets whose sizes differ."""

from collections.abc import Sequence
from dataclasses import KW_ONLY, dataclass
from typing import Any, Literal

import torch
from PIL import Image
from torchvision.transforms.functional import pil_to_tensor

_TARGETS = ("list", "dict", "padded")
_IMAGES = (None, "stacked", "list", "padded")


@dataclass(frozen=True)
class Collate:
    """A `collate_fn` for (image, target) samples. It needs no worker processes.

    Args:
        targets: "list" leaves them as they are, "dict" gives a list for each field, and "padded" a
            tensor for each field, filled up with zeros, with "valid" for the rows that are boxes.
        images: "stacked", "list", or "padded" with zeros at the bottom and the right, which adds
            "image_size" to the targets. By default they are stacked if the loader can tell that its
            transform gives them all one size.
        size_divisible: Rounds the padded height and width up to a multiple of this.
    """

    targets: Literal["list", "dict", "padded"] = "list"
    images: Literal["stacked", "list", "padded"] | None = None
    _: KW_ONLY
    size_divisible: int = 1

    def __post_init__(self) -> None:
        for name, choices in (("targets", _TARGETS), ("images", _IMAGES)):
            if getattr(self, name) not in choices:
                raise ValueError(f"{name} is one of {choices}, not {getattr(self, name)!r}")
        if self.size_divisible < 1 or (self.size_divisible > 1 and self.images != "padded"):
            raise ValueError("size_divisible is 1 or more, and needs images='padded'")

    def __call__(self, samples: Sequence[Any]) -> list[Any]:
        if not all(isinstance(sample, tuple | list) and len(sample) == 2 for sample in samples):
            raise ValueError("Collate takes samples of (image, target)")
        images = [pil_to_tensor(i) if isinstance(i, Image.Image) else i for i, _ in samples]
        targets = [target for _, target in samples]
        if self.images != "padded":
            joined = torch.stack(images) if self.images == "stacked" else images
            return [joined, collated_targets(self, targets)]
        sizes = [torch.tensor(image.shape[-2:], device="cpu") for image in images]
        sized = [t | {"image_size": s} for t, s in zip(_dicts(targets), sizes, strict=True)]
        return [padded(images, self.size_divisible), collated_targets(self, sized)]


def collated_targets(collate: Collate, targets: list[Any]) -> Any:
    """A field that only some targets have is None for the others, or all padding."""
    if collate.targets == "list":
        return targets
    names = dict.fromkeys(name for target in _dicts(targets) for name in target)
    fields = {name: [target.get(name) for target in targets] for name in names}
    if collate.targets == "dict":
        return fields
    boxes = [target.get("boxes", ()) for target in targets]
    fields["valid"] = [torch.ones(len(own), dtype=torch.bool, device="cpu") for own in boxes]
    return {name: _padded_field(values, filler(name)) for name, values in fields.items()}


def filler(field: Any) -> int:
    """Among matches a zero would mean the first box, and -2 is an anchor that the loss ignores."""
    return -2 if field == "matched_idxs" else 0


def padded(tensors: Sequence[torch.Tensor], multiple: int = 1, fill: int = 0) -> torch.Tensor:
    """Stacked, with `fill` after each in every dimension. `multiple` is for the last two."""
    shape = [max(sides) for sides in zip(*(tensor.shape for tensor in tensors), strict=True)]
    shape[-2:] = [side + -side % multiple for side in shape[-2:]]
    batch = tensors[0].as_subclass(torch.Tensor).new_full((len(tensors), *shape), fill)
    for row, tensor in enumerate(tensors):
        batch[row][tuple(slice(side) for side in tensor.shape)] = tensor
    return batch


def _padded_field(values: list[Any], fill: int) -> Any:
    if all(isinstance(value, int | float) for value in values):
        return torch.tensor(values, device="cpu")
    present = [value for value in values if value is not None]
    if not present or not all(isinstance(value, torch.Tensor) for value in present):
        return values
    nothing = present[0].new_zeros([0] * present[0].ndim)
    return padded([nothing if value is None else value for value in values], fill=fill)


def _dicts(targets: list[Any]) -> list[dict[str, Any]]:
    for target in targets:
        if not isinstance(target, dict):
            raise TypeError(
                f"this Collate needs targets that are dicts, not {type(target).__name__}"
            )
    return targets

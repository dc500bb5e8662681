"""MixUp and CutMix of a collated batch: by the core on the host, or by torch on any device."""

from typing import Any

import torch

from stoker import _core
from stoker._base.seeding import Use, seeded
from stoker._base.stopwatch import timed
from stoker._base.tensors import bytes_of, copy_to
from stoker._engine.plan import BatchSpec
from stoker._sampling.order import BatchIndices
from stoker._transforms.native import Mix, Size
from stoker._transforms.plan.mixing import MixPlan

MIXABLE = (torch.uint8, torch.float16, torch.bfloat16, torch.float32, torch.float64)
MIXES_FIELDS = "mix would blend the images and leave their boxes or masks as they are"


def draw_mixing(mix: Mix, step: BatchIndices, count: int, size: Size) -> _core.Mixing:
    """Draws the random parameters for one batch."""
    return _core.Mixing(mix, step.seed, step.epoch, step.start, count, size)


def mixed_size(images: torch.Tensor) -> Size:
    """Returns the height and width. Anything but images is mixed as one row of features."""
    return (images.shape[2], images.shape[3]) if images.ndim == 4 else (1, images[0].numel())


def with_mixed_labels(mix: MixPlan, mixing: _core.Mixing, images: Any, labels: Any) -> list[Any]:
    return [images, mix.labels.mixed(labels, mixing.partners, mixing.shares)]


def mixed_by_user(mix: MixPlan, step: BatchIndices, batch: Any) -> Any:
    with seeded(step.seed_for(Use.MIXING)):
        return timed("mix", mix.original, *_pair(batch))


def mixed_on_host(spec: BatchSpec, mix: MixPlan | None, step: BatchIndices, batch: Any) -> Any:
    """Has the core mix a batch, in place if its memory is the loader's."""
    if mix is None:
        return batch
    images, mixing = _checked_and_drawn(mix, step, batch)
    if not images.is_cpu:
        raise ValueError(
            f"the images are on {images.device}; to mix them there, pass it as device="
        )
    # A collate_fn may have returned memory that its dataset still uses.
    is_borrowed = spec.output.collate_fn is not None or not spec.output.batched
    images = images.detach().clone() if is_borrowed else images.detach()
    if not (images.ndim == 4 and images.is_contiguous(memory_format=torch.channels_last)):
        images = images.contiguous()
    channels, channels_last = images.shape[1] if images.ndim == 4 else 1, not images.is_contiguous()
    mixing.apply(spec.simd, bytes_of(images), images.dtype, channels, channels_last)
    return with_mixed_labels(mix, mixing, images, batch[1])


def mixed_labels(mix: MixPlan, step: BatchIndices, batch: Any) -> tuple[Any, _core.Mixing]:
    """Returns the batch with only its labels mixed, and the parameters for `mixed_images`."""
    images, mixing = _checked_and_drawn(mix, step, batch)
    return with_mixed_labels(mix, mixing, images, batch[1]), mixing


def mixed_images(images: torch.Tensor, mixing: _core.Mixing) -> torch.Tensor:
    """Mixes on the images' device, with the same arithmetic as the core."""
    boxes = [mixing.box(slot) for slot in range(len(images))]
    shares = [1.0 if box else share for box, share in zip(boxes, mixing.shares, strict=True)]
    blends = any(share != 1 for share in shares)
    if not (blends or any(boxes)):
        return images
    partners = images[copy_to(torch.tensor(mixing.partners, device="cpu"), images.device)]
    result = _blended(images, partners, shares) if blends else images
    if any(boxes):
        corners = torch.tensor([box or (0, 0, 0, 0) for box in boxes], device="cpu")
        result = torch.where(_inside(copy_to(corners, images.device), images), partners, result)
    packed = images.ndim == 4 and not images.is_contiguous()
    return result.contiguous(
        memory_format=torch.channels_last if packed else torch.contiguous_format
    )


def _blended(images: torch.Tensor, partners: torch.Tensor, shares: list[float]) -> torch.Tensor:
    real = torch.promote_types(images.dtype, torch.float32)
    weights = torch.tensor([shares, [1 - share for share in shares]], dtype=real, device="cpu")
    own, other = copy_to(weights, images.device).view(2, -1, *[1] * (images.ndim - 1))
    total: torch.Tensor = (images * own).add_(partners * other)
    return (total if images.is_floating_point() else total.round_()).to(images.dtype)


def _inside(boxes: torch.Tensor, images: torch.Tensor) -> torch.Tensor:
    """Returns an N x 1 x H x W mask, from each image's top, left, height and width."""
    top, left, height, width = boxes.view(-1, 4, 1, 1, 1).unbind(1)
    y = torch.arange(images.shape[2], device=images.device).view(-1, 1)
    x = torch.arange(images.shape[3], device=images.device)
    return ((y >= top) & (y < top + height)) & ((x >= left) & (x < left + width))


def _pair(batch: Any) -> tuple[Any, Any]:
    if not isinstance(batch, list | tuple) or len(batch) != 2:
        raise ValueError("mix needs batches of (images, labels)")
    return batch[0], batch[1]


def _checked_and_drawn(
    mix: MixPlan, step: BatchIndices, batch: Any
) -> tuple[torch.Tensor, _core.Mixing]:
    assert mix.native is not None
    images, labels = _pair(batch)
    if not isinstance(images, torch.Tensor) or len(images) != len(labels):
        raise ValueError("mix needs one tensor with an image for each sample")
    if images.dtype not in MIXABLE:
        raise ValueError(f"mix takes floats or bytes, not {images.type()}")
    if images.ndim != 4 and any(method.cuts for method in mix.native.methods):
        raise ValueError(f"CutMix needs N x C x H x W images, not {tuple(images.shape)}")
    return images, draw_mixing(mix.native, step, len(images), mixed_size(images))

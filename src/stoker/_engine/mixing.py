"""Mixes a collated batch, or makes the labels for one that the core has mixed."""

from typing import Any

import torch

from stoker import _core
from stoker._base.seeding import Use, seeded
from stoker._base.stopwatch import timed
from stoker._base.tensors import bytes_of
from stoker._engine.work import Recipe
from stoker._sampling.batch_indices import BatchIndices
from stoker._transforms.native.mixing import Mix
from stoker._transforms.native.op import Size

MIXABLE = (torch.uint8, torch.float16, torch.bfloat16, torch.float32, torch.float64)


def draw_mixing(mix: Mix, step: BatchIndices, count: int, size: Size) -> _core.Mixing:
    return _core.Mixing(mix, step.seed, step.epoch, step.start, count, size)


def mixed_size(images: torch.Tensor) -> Size:
    """Anything but images is mixed as one row of features."""
    return (images.shape[2], images.shape[3]) if images.ndim == 4 else (1, images[0].numel())


def with_mixed_labels(recipe: Recipe, mixing: _core.Mixing, images: Any, labels: Any) -> list[Any]:
    assert recipe.mix is not None
    return [images, recipe.mix.labels.mixed(labels, mixing.partners, mixing.shares)]


def mixed_by_user(recipe: Recipe, step: BatchIndices, batch: Any) -> Any:
    if recipe.mix is None or recipe.mix.native:
        return batch
    with seeded(step.seed_for(Use.MIXING)):
        return timed("mix", recipe.mix.original, *_pair(batch))


def late_mixing(recipe: Recipe, step: BatchIndices, batch: Any) -> tuple[Any, _core.Mixing | None]:
    """The batch with its labels mixed, and the draws with which a device mixes its images."""
    if not (recipe.mixes_late and recipe.mix and recipe.mix.native):
        return batch, None
    images, labels = _pair(batch)
    _check_mixable(images, labels, recipe.mix.native)
    mixing = draw_mixing(recipe.mix.native, step, len(images), mixed_size(images))
    return with_mixed_labels(recipe, mixing, images, labels), mixing


def mixed_natively(recipe: Recipe, step: BatchIndices, batch: Any) -> Any:
    if recipe.mix is None or recipe.mix.native is None or recipe.mixes_late:
        return batch
    borrowed = recipe.output.collate_fn is not None or not recipe.output.batched
    images = _own_dense(*_pair(batch), recipe.mix.native, borrowed)
    mixing = draw_mixing(recipe.mix.native, step, len(images), mixed_size(images))
    channels_last = not images.is_contiguous()
    channels = images.shape[1] if images.ndim == 4 else 1
    mixing.apply(recipe.simd, bytes_of(images), images.dtype, channels, channels_last)
    return with_mixed_labels(recipe, mixing, images, batch[1])


def _pair(batch: Any) -> tuple[Any, Any]:
    if not isinstance(batch, list | tuple) or len(batch) != 2:
        raise ValueError("mix needs batches of (images, labels)")
    return batch[0], batch[1]


def _check_mixable(images: Any, labels: Any, mix: Mix) -> None:
    if not isinstance(images, torch.Tensor) or len(images) != len(labels):
        raise ValueError("mix needs one tensor with an image for each sample")
    if images.dtype not in MIXABLE:
        raise ValueError(f"mix takes floats or bytes, not {images.type()}")
    if images.ndim != 4 and any(method.cuts for method in mix.methods):
        raise ValueError(f"CutMix needs N x C x H x W images, not {tuple(images.shape)}")


def _own_dense(images: Any, labels: Any, mix: Mix, copy: bool) -> torch.Tensor:
    """A collate_fn may have returned memory that its dataset still uses, hence `copy`."""
    _check_mixable(images, labels, mix)
    if not images.is_cpu:
        raise ValueError(
            f"the images are on {images.device}; to mix them there, pass it as device="
        )
    own: torch.Tensor = images.detach().clone() if copy else images.detach()
    packed = own.ndim == 4 and own.is_contiguous(memory_format=torch.channels_last)
    return own if packed else own.contiguous()

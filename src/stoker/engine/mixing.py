"""Mixes a batch on its delivery, or makes the labels for one that the workers have mixed."""

from typing import Any

import torch

from stoker import _core
from stoker.engine.seeding import borrowed_generators, seed_for_mixing
from stoker.engine.work import Work
from stoker.native.mixing import Mix
from stoker.native.op import Size
from stoker.order.schedule import Span

MIXABLE = (torch.uint8, torch.float16, torch.bfloat16, torch.float32, torch.float64)


def draw_mixing(mix: Mix, span: Span, size: Size) -> _core.Mixing:
    return _core.Mixing(mix, span.seed, span.epoch, span.start, span.stop - span.start, size)


def mixed_size(images: torch.Tensor) -> Size:
    """Anything but images is mixed as one row of features."""
    return (images.shape[2], images.shape[3]) if images.ndim == 4 else (1, images[0].numel())


def with_mixed_labels(work: Work, mixing: _core.Mixing, images: Any, labels: Any) -> list[Any]:
    assert work.mix is not None
    return [images, work.mix.labels.mixed(labels, mixing.partners, mixing.shares)]


def mixed(work: Work, span: Span, batch: Any) -> Any:
    if work.mix is None:
        return batch
    if not isinstance(batch, list | tuple) or len(batch) != 2:
        raise ValueError("mix needs batches of (images, labels)")
    if work.mix.native is None:
        with borrowed_generators():
            seed_for_mixing(span)
            return work.mix.original(*batch)
    images = _own_dense(batch[0], span, work.mix.native, copy=work.output.collate_fn is not None)
    mixing = draw_mixing(work.mix.native, span, mixed_size(images))
    channels_last = not images.is_contiguous()
    items = images.permute(0, 2, 3, 1) if channels_last else images
    channels = images.shape[1] if images.ndim == 4 else 1
    memory = items.view(-1).view(torch.uint8).numpy()
    mixing.apply(work.simd, memory, images.dtype, channels, channels_last)
    return with_mixed_labels(work, mixing, images, batch[1])


def _own_dense(images: Any, span: Span, mix: Mix, copy: bool) -> torch.Tensor:
    """A collate_fn may have returned memory that its data set still uses, hence `copy`."""
    if not isinstance(images, torch.Tensor) or len(images) != span.stop - span.start:
        raise ValueError("mix needs one tensor with an image for each sample")
    if images.dtype not in MIXABLE or images.device.type != "cpu":
        raise ValueError(f"mix takes floats or bytes on the CPU, not {images.type()}")
    if images.ndim != 4 and any(method.cuts for method in mix.methods):
        raise ValueError(f"CutMix needs N x C x H x W images, not {tuple(images.shape)}")
    own: torch.Tensor = images.detach().clone() if copy else images.detach()
    packed = own.ndim == 4 and own.is_contiguous(memory_format=torch.channels_last)
    return own if packed else own.contiguous()

"""MixUp and CutMix on any device, with the core's draws and its arithmetic."""

import torch

from stoker import _core
from stoker._engine.device.transfer import Transfer


def mixed(images: torch.Tensor, mixing: _core.Mixing) -> torch.Tensor:
    """Anything but N x C x H x W is mixed as rows of features."""
    boxes = [mixing.box(slot) for slot in range(len(images))]
    shares = [1.0 if box else share for box, share in zip(boxes, mixing.shares, strict=True)]
    blends = any(share != 1 for share in shares)
    if not (blends or any(boxes)):
        return images
    transfer = Transfer(images.device)
    partners = images[transfer.copy(torch.tensor(mixing.partners, device="cpu"))]
    result = _blended(images, partners, shares, transfer) if blends else images
    if any(boxes):
        corners = torch.tensor([box or (0, 0, 0, 0) for box in boxes], device="cpu")
        result = torch.where(_inside(transfer.copy(corners), images), partners, result)
    packed = images.ndim == 4 and not images.is_contiguous()
    return result.contiguous(
        memory_format=torch.channels_last if packed else torch.contiguous_format
    )


def _blended(
    images: torch.Tensor, partners: torch.Tensor, shares: list[float], transfer: Transfer
) -> torch.Tensor:
    real = torch.promote_types(images.dtype, torch.float32)
    weights = torch.tensor([shares, [1 - share for share in shares]], dtype=real, device="cpu")
    own, other = transfer.copy(weights).view(2, -1, *[1] * (images.ndim - 1))
    total: torch.Tensor = (images * own).add_(partners * other)
    return (total if images.is_floating_point() else total.round_()).to(images.dtype)


def _inside(boxes: torch.Tensor, images: torch.Tensor) -> torch.Tensor:
    """N x 1 x H x W, from each image's top, left, height and width."""
    top, left, height, width = boxes.view(-1, 4, 1, 1, 1).unbind(1)
    y = torch.arange(images.shape[2], device=images.device).view(-1, 1)
    x = torch.arange(images.shape[3], device=images.device)
    return ((y >= top) & (y < top + height)) & ((x >= left) & (x < left + width))

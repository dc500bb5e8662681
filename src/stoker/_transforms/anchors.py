"""The anchors of torchvision's RetinaNet."""

import torch

_LEVELS = range(3, 8)  # of the feature pyramid; each has half the cells of the one before
_RATIOS = (0.5, 1.0, 2.0)


def retinanet_anchors(height: int, width: int) -> torch.Tensor:
    """N x 4 corners, for images of the size that reaches the backbone: 120,087 for 800 x 800."""
    if min(height, width) < 1:
        raise ValueError(f"an image cannot be {height} x {width}")
    return torch.cat([_of_level(level, height, width) for level in _LEVELS])


def _of_level(level: int, height: int, width: int) -> torch.Tensor:
    y, x = torch.meshgrid(_centres(level, height), _centres(level, width), indexing="ij")
    centres = torch.stack([x, y, x, y], dim=-1).view(-1, 1, 4)
    return (centres + _around_zero(4 << level)).view(-1, 4)


def _centres(level: int, side: int) -> torch.Tensor:
    cells = -(-side // (1 << level))
    return torch.arange(cells, device="cpu") * (side // cells)


def _around_zero(side: int) -> torch.Tensor:
    options = {"dtype": torch.float32, "device": "cpu"}
    sides = torch.tensor([int(side * 2 ** (i / 3)) for i in range(3)], **options)  # type: ignore[arg-type]
    stretch = torch.tensor(_RATIOS, **options).sqrt().view(-1, 1)  # type: ignore[arg-type]
    widths, heights = (1 / stretch * sides).view(-1), (stretch * sides).view(-1)
    return (torch.stack([-widths, -heights, widths, heights], dim=1) / 2).round()

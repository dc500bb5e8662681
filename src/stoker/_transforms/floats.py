"""Converts bytes to floats and erases, with torch's own operations on any device."""

from typing import NamedTuple

import torch

from stoker import _core
from stoker._base.tensors import copy_to
from stoker._transforms.native import View


class Patches(NamedTuple):
    """The rectangles to erase in a batch, and the values that the core has drawn for them."""

    places: list[list[int]]  # image, top, left, height, width, and whether each pixel has a value
    values: torch.Tensor

    @classmethod
    def of(cls, draws: _core.SampleDraws, simd: str, view: int = 0) -> "Patches":
        places, values = draws.patches(simd, view)
        return cls(places.tolist(), torch.from_numpy(values))

    @classmethod
    def joined(cls, each: list["Patches"]) -> "Patches":
        """Joins the patches of single images."""
        places = [[row, *place[1:]] for row, own in enumerate(each) for place in own.places]
        return cls(places, torch.cat([own.values for own in each]))

    def erase(self, images: torch.Tensor) -> None:
        if not self.places:
            return
        values, start = copy_to(self.values, images.device), 0
        for row, top, left, height, width, is_noise in self.places:
            shape = (images.shape[1], height, width) if is_noise else (images.shape[1], 1, 1)
            own = values[start : (start := start + shape[0] * shape[1] * shape[2])]
            images[row, :, top : top + height, left : left + width] = own.view(shape)


def floats_of(images: torch.Tensor, view: View) -> torch.Tensor:
    """Returns the floats that the core would have written, before erasing."""
    assert view.table is not None
    table = torch.frombuffer(bytearray(view.table.items), dtype=view.dtype)
    return looked_up(images, table[: 256 * view.channels])


def looked_up(images: torch.Tensor, table: torch.Tensor) -> torch.Tensor:
    """Maps N x C x H x W bytes through a table of 256 items per channel, keeping their layout.

    Unlike arithmetic, a lookup gives the same bits on every device, and it takes two kernels.
    """
    channels = images.shape[1]
    starts = torch.arange(0, 256 * channels, 256, dtype=torch.int32, device=images.device)
    items: torch.Tensor = copy_to(table, images.device).view(-1)
    if images.is_contiguous() or not images.is_contiguous(memory_format=torch.channels_last):
        places = (images + starts.view(-1, 1, 1)).reshape(-1)
        return items.index_select(0, places).view(images.shape)
    places = images.permute(0, 2, 3, 1) + starts
    return items.index_select(0, places.view(-1)).view(places.shape).permute(0, 3, 1, 2)

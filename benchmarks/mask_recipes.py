"""The ways in which people write a segmentation Dataset, on torchvision's reference recipe.

Each resizes at random, flips, pads and crops an image and its mask, and normalises the image.
"""

import random
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import torch
from PIL import Image
from torch.utils.data import Dataset
from torchvision import transforms as v1
from torchvision import tv_tensors
from torchvision.transforms import functional as F
from torchvision.transforms import v2

MEAN, STD = (0.485, 0.456, 0.406), (0.229, 0.224, 0.225)
IGNORED = 255


@dataclass
class Pairs(Dataset[Any]):
    paths: list[tuple[Path, Path]]
    work: Callable[[Image.Image, Image.Image], Any]

    def __len__(self) -> int:
        return len(self.paths)

    def __getitem__(self, index: int) -> Any:
        image, mask = self.paths[index]
        return self.work(Image.open(image).convert("RGB"), Image.open(mask))


class Recipes:
    """Each method in `ways` takes a PIL image and a PIL mask."""

    def __init__(self, sides: tuple[int, int] = (260, 1040), crop: int = 480) -> None:
        self.sides, self.crop = sides, crop
        fill = {tv_tensors.Mask: IGNORED, "others": 0}
        moves = [
            v2.RandomResize(*sides),
            v2.RandomHorizontalFlip(),
            v2.RandomCrop(crop, pad_if_needed=True, fill=fill),
        ]
        types = {tv_tensors.Image: torch.float32, tv_tensors.Mask: torch.int64, "others": None}
        floats = [v2.ToDtype(types, scale=True), v2.Normalize(MEAN, STD)]
        self._on_pil = v2.Compose([*moves, v2.ToImage(), *floats, v2.ToPureTensor()])
        self._on_tensor = v2.Compose([v2.ToImage(), *moves, *floats, v2.ToPureTensor()])
        self._moves = v2.Compose(moves)
        self._finish = v2.Compose([v2.ToImage(), v2.ToDtype(torch.float32, scale=True), floats[1]])
        self.ways = {
            "v2 with tv_tensors.Mask": self.with_mask,
            "v2 with ToImage() first": self.to_image_first,
            "v2 with tv_tensors.Image": self.both_wrapped,
            "v2 on two PIL images": self.two_pil_images,
            "v1's functions": self.functional,
        }

    def with_mask(self, image: Image.Image, mask: Image.Image) -> Any:
        return self._on_pil(image, tv_tensors.Mask(mask))

    def to_image_first(self, image: Image.Image, mask: Image.Image) -> Any:
        return self._on_tensor(image, tv_tensors.Mask(mask))

    def both_wrapped(self, image: Image.Image, mask: Image.Image) -> Any:
        return self._on_tensor(tv_tensors.Image(image), tv_tensors.Mask(np.array(mask)))

    def two_pil_images(self, image: Image.Image, mask: Image.Image) -> Any:
        """Pillow resizes a palette image with the nearest filter, whichever is asked for."""
        image, mask = self._moves(image, mask)
        return self._finish(image), v2.functional.pil_to_tensor(mask).squeeze(0).long()

    def functional(self, image: Any, mask: Any) -> Any:
        side = random.randint(*self.sides)
        image, mask = F.resize(image, side), F.resize(mask, side, v1.InterpolationMode.NEAREST)
        if random.random() < 0.5:
            image, mask = F.hflip(image), F.hflip(mask)
        if min(image.size) < self.crop:
            margins = (0, 0, *(max(self.crop - each, 0) for each in image.size))
            image, mask = F.pad(image, margins, 0), F.pad(mask, margins, IGNORED)
        box = v1.RandomCrop.get_params(image, (self.crop, self.crop))
        image, mask = F.crop(image, *box), F.crop(mask, *box)
        image = F.convert_image_dtype(F.pil_to_tensor(image), torch.float)
        return F.normalize(image, MEAN, STD), torch.as_tensor(np.array(mask), dtype=torch.int64)

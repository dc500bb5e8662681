"""Transforms that torchvision lacks: timm's recipes without timm, Pillow's blur, Cutout and views.

They go in a list or a Compose like any other. Each is also an ordinary callable, which then draws
from torch's global generator.
"""

from stoker._transforms.buckets import ResizeToBucket
from stoker._transforms.ops import (
    AugMix,
    AutoAugment,
    Cutout,
    GaussianBlur,
    RandAugment,
    RandomErasing,
    RandomResizedCrop,
    ResizeKeepRatio,
    Splits,
    Views,
)

__all__ = [
    "AugMix",
    "AutoAugment",
    "Cutout",
    "GaussianBlur",
    "RandAugment",
    "RandomErasing",
    "RandomResizedCrop",
    "ResizeKeepRatio",
    "ResizeToBucket",
    "Splits",
    "Views",
]

"""Transforms that torchvision lacks: timm's recipes without timm, Cutout, and several views.

They go in a list or a Compose like any other. Each is also an ordinary callable.
"""

from stoker._transforms.ops import (
    AugMix,
    AutoAugment,
    Cutout,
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
    "RandAugment",
    "RandomErasing",
    "RandomResizedCrop",
    "ResizeKeepRatio",
    "Splits",
    "Views",
]

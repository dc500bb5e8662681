"""Transforms that torchvision lacks: timm's recipes without timm, Cutout, and several views.

They go in a list or a Compose like any other. Each is also an ordinary callable.
"""

from stoker._transforms.ops.crops import RandomResizedCrop, ResizeKeepRatio
from stoker._transforms.ops.erasing import Cutout, RandomErasing
from stoker._transforms.ops.policies import AugMix, AutoAugment, RandAugment
from stoker._transforms.ops.views import Splits, Views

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

"""From a path to loaders in one call, built only on stoker's public surface."""

from stoker.recipes.classification import get_loaders
from stoker.recipes.presets import NAMES, preset
from stoker.recipes.timm_loader import create_loader

__all__ = ["NAMES", "create_loader", "get_loaders", "preset"]

"""From a path to loaders in one call, built only on stoker's public surface."""

from stoker._extras.classification import get_loaders
from stoker._extras.presets import NAMES, preset
from stoker._extras.timm_loader import create_loader

__all__ = ["NAMES", "create_loader", "get_loaders", "preset"]

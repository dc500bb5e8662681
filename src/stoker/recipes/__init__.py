"""From a path to loaders in one call, built only on stoker's public surface."""

from stoker.recipes.presets import NAMES, preset

__all__ = ["NAMES", "preset"]

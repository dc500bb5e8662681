"""Fits a recipe to the data: CIFAR keeps its size, and has statistics of its own."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

from torchvision import transforms as T
from torchvision.transforms import v2

import stoker
from stoker._extras.presets import CIFAR_10, CIFAR_100, Statistics, preset

Recipe = str | Sequence[Any] | Callable[[Any], Any]  # a name, or a transform

_CIFAR_SIDE = 32
_BY_FIRST_CLASSES = {
    ("airplane", "automobile"): CIFAR_10,
    ("apple", "aquarium_fish"): CIFAR_100,
    ("aquatic_mammals", "fish"): CIFAR_100,
}


def transforms_for(
    source: Any,
    recipe: Recipe | None,
    val_recipe: Recipe | None,
    augment_val: bool,
    settings: dict[str, Any],
) -> tuple[list[Any], list[Any]]:
    """The ops for training and for validation. `settings` are for `preset`."""
    if augment_val and val_recipe is not None:
        raise ValueError("augment_val and val_recipe both say how validation is made; pass one")
    usual = "imagenet"
    if statistics := _cifar_statistics(source):
        side = settings.get("resolution", _CIFAR_SIDE)
        usual, settings = "cifar", statistics._asdict() | {"resize": side} | settings
        settings["resolution"] = side
    make = partial(_ops, source, settings)
    recipe = usual if recipe is None else recipe
    training = make(recipe, training=True)
    if augment_val:
        return training, training
    if val_recipe is not None:
        return training, make(val_recipe, training=False)
    validation = make(recipe if isinstance(recipe, str) else usual, training=False)
    if _normalising(training) != _normalising(validation):
        raise ValueError(
            "the recipe does not normalise as validation would; pass its mean= and std=, "
            "or the ops for validation as val_recipe="
        )
    return training, validation


def _ops(source: Any, settings: dict[str, Any], recipe: Recipe, training: bool) -> list[Any]:
    if not isinstance(recipe, str):
        steps = recipe.transforms if isinstance(recipe, T.Compose | v2.Compose) else recipe
        if training and settings["cutout"]:
            raise ValueError("cutout is for a named recipe; add stoker.ops.Cutout to the list")
        return [steps] if callable(steps) else list(steps)
    # Only arrays can be grey: files are decoded to RGB.
    is_grey = isinstance(source, stoker.sources.Arrays) and source[0][0].mode == "L"
    return [v2.RGB()] * is_grey + preset(recipe, training=training, **settings)


def _cifar_statistics(source: Any) -> Statistics | None:
    """CIFAR is known by its class names in any format, or by its layout under other names."""
    statistics = _BY_FIRST_CLASSES.get(tuple(source.classes[:2]))
    if not (statistics or isinstance(source, stoker.sources.Arrays)):
        return None
    if source[0][0].size != (_CIFAR_SIDE, _CIFAR_SIDE):
        return None
    return statistics or (CIFAR_100 if _has_cifar_100_layout(source) else CIFAR_10)


def _has_cifar_100_layout(source: Any) -> bool:
    try:
        stoker.open(source.root, "cifar100", split="train")
    except (stoker.DataError, AttributeError):
        return len(source.classes) == 100
    return True


def _normalising(ops: list[Any]) -> list[list[float]]:
    steps = (op for op in ops if isinstance(op, T.Normalize | v2.Normalize))
    return [[round(float(value), 6) for value in (*op.mean, *op.std)] for op in steps]

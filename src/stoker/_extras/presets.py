"""The usual training and evaluation transforms, as plain lists, and their choice for a dataset."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, NamedTuple

from torchvision import transforms as T
from torchvision.transforms import v2

import stoker
from stoker import ops
from stoker._sources.formats.cifar import CIFAR_10_CLASSES

NAMES = ("cifar", "imagenet", "timm", "plain")

CROP_SHARE = 0.875  # of the short side that evaluation keeps: 224 of 256

PerChannel = float | Sequence[float]
Recipe = str | Sequence[Any] | Callable[[Any], Any]  # a name, or a transform

_CIFAR_SIDE = 32
# The count, the first and the last of CIFAR-100's fine and coarse class names.
_CIFAR_100_CLASSES = ((100, "apple", "worm"), (20, "aquatic_mammals", "vehicles_2"))


class Statistics(NamedTuple):
    """The mean and the standard deviation of a training set's pixels, on a scale of 0 to 1."""

    mean: tuple[float, ...]
    std: tuple[float, ...]


IMAGENET = Statistics((0.485, 0.456, 0.406), (0.229, 0.224, 0.225))
CIFAR_10 = Statistics((0.4914, 0.4822, 0.4465), (0.2470, 0.2435, 0.2616))
CIFAR_100 = Statistics((0.5071, 0.4865, 0.4409), (0.2673, 0.2564, 0.2762))


def preset(
    name: str,
    *,
    training: bool = True,
    resolution: int | None = None,
    resize: int | None = None,
    mean: PerChannel | None = None,
    std: PerChannel | None = None,
    cutout: int = 0,
) -> list[Any]:
    """Returns a new list of native ops, to print, to edit, and to pass as a loader's `transform`.

    Each recipe gives normalised floats. Evaluation resizes the short side and takes the centre, and
    training is as follows:

    - "cifar" resizes the short side, pads by 4, crops at random and flips.
    - "imagenet" is a random resized crop, a flip, and colour jitter of 0.4 with a hue of 0.2.
    - "timm" is a random resized crop (bicubic or bilinear), a flip, `rand-m9-mstd0.5` and pixel
      erasing with a probability of 0.2. Its evaluation is bicubic.
    - "plain" is the same as evaluation.

    Args:
        name: One of `NAMES`.
        training: False gives the evaluation transform.
        resolution: The side of the result: 32 for "cifar", and otherwise 224.
        resize: The short side before the centre is taken. By default `resolution` for "cifar", and
            otherwise 8/7 of it.
        mean: One number, or one for each channel. By default CIFAR-10's for "cifar", and otherwise
            ImageNet's.
        std: The same.
        cutout: The side of a square to blank in each training image.
    """
    if name not in NAMES:
        raise ValueError(f"there is no recipe {name!r}; the known ones are {', '.join(NAMES)}")
    is_small = name == "cifar"
    if resolution is None:
        resolution = 32 if is_small else 224
    _check_side("resolution", resolution, 1)
    if resize is None:
        resize = resolution if is_small else int(resolution / CROP_SHARE)
    _check_side("resize", resize, resolution)
    _check_side("cutout", cutout, 0)

    usual = CIFAR_10 if is_small else IMAGENET
    mean = usual.mean if mean is None else per_channel(mean)
    std = usual.std if std is None else per_channel(std)
    floats = [T.ToTensor(), T.Normalize(mean, std)]
    filter = T.InterpolationMode("bicubic" if name == "timm" else "bilinear")
    steps = [T.Resize(resize, filter), T.CenterCrop(resolution), *floats]
    if not training:
        return steps
    flip = T.RandomHorizontalFlip()
    if name == "cifar":
        steps = [T.Resize(resolution), T.RandomCrop(resolution, padding=4), flip, *floats]
    elif name == "imagenet":
        steps = [T.RandomResizedCrop(resolution), flip, T.ColorJitter(0.4, 0.4, 0.4, 0.2), *floats]
    elif name == "timm":
        crop = ops.RandomResizedCrop(resolution, interpolation="random")
        policy = ops.RandAugment("rand-m9-mstd0.5", fill=mean_colour(mean))
        steps = [crop, flip, policy, *floats, ops.RandomErasing(0.2, mode="pixel")]
    return [*steps, ops.Cutout(cutout)] if cutout else steps


def per_channel(values: PerChannel) -> tuple[float, ...]:
    return (values,) * 3 if isinstance(values, int | float) else tuple(map(float, values))


def mean_colour(mean: Sequence[float]) -> int | tuple[int, ...]:
    """Returns the colour with which timm fills the corners of a warped image."""
    levels = tuple(min(255, round(255 * value)) for value in mean)
    return levels[0] if len(levels) == 1 else levels


def _check_side(name: str, pixels: int, least: int) -> None:
    if not isinstance(pixels, int) or isinstance(pixels, bool):
        raise TypeError(f"{name} must be a whole number of pixels, not {pixels!r}")
    if pixels < least:
        raise ValueError(f"{name} must be {least} or more, not {pixels}")


def transforms_for(
    source: Any,
    recipe: Recipe | None,
    val_recipe: Recipe | None,
    augment_val: bool,
    settings: dict[str, Any],
) -> tuple[list[Any], list[Any]]:
    """Returns the ops for training and for validation. `settings` are for `preset`."""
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
    """Recognises CIFAR by its layout, or in any format by all of its class names."""
    names, statistics = source.classes, None
    if {"airplane", "automobile"} <= set(names) <= set(CIFAR_10_CLASSES):
        statistics = CIFAR_10
    elif (len(names), names[0], names[-1]) in _CIFAR_100_CLASSES:
        statistics = CIFAR_100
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

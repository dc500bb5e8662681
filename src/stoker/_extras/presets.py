"""The usual training and evaluation transforms, as plain lists."""

from collections.abc import Sequence
from typing import Any, NamedTuple

from torchvision import transforms as T

from stoker import ops

NAMES = ("cifar", "imagenet", "timm", "plain")

CROP_SHARE = 0.875  # of the short side that evaluation keeps: 224 of 256

PerChannel = float | Sequence[float]


class Statistics(NamedTuple):
    """Of a training set's pixels, from 0 to 1."""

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
    """A new list of ops, to print, to edit, and to pass as a loader's `transform`.

    Args:
        name: One of `NAMES`.
        training: False gives the evaluation transform, which resizes and takes the centre.
        resolution: The side of the result: 32 for "cifar", and otherwise 224.
        resize: The short side before the centre is taken. By default `resolution` for "cifar",
            and otherwise 8/7 of it.
        mean, std: By default CIFAR-10's for "cifar", and otherwise ImageNet's.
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
    """What timm fills the corners of a warped image with."""
    levels = tuple(min(255, round(255 * value)) for value in mean)
    return levels[0] if len(levels) == 1 else levels


def _check_side(name: str, pixels: int, least: int) -> None:
    if not isinstance(pixels, int) or isinstance(pixels, bool):
        raise TypeError(f"{name} must be a whole number of pixels, not {pixels!r}")
    if pixels < least:
        raise ValueError(f"{name} must be {least} or more, not {pixels}")

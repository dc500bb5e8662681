"""`create_loader`, under timm's argument names."""

import copy
import inspect
import math
import os
import warnings
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
from torch.utils.data import IterableDataset
from torchvision import transforms as T
from torchvision.transforms import v2

from stoker import Loader, ops
from stoker._extras.presets import CROP_SHARE, IMAGENET, PerChannel, mean_colour, per_channel
from stoker._sources import opening

Size = int | tuple[int, int]
Interval = tuple[float, float]

_FILTERS = ("nearest", "bilinear", "bicubic", "box", "hamming", "lanczos")

# timm's scripts always pass these. With such a value they ask for nothing more.
_NEUTRAL_VALUES = {
    "crop_mode": (None, "center"),
    "crop_border_pixels": (None, 0),
    "train_crop_mode": (None, "rrc"),
    "color_jitter_prob": (None,),
    "grayscale_prob": (None, 0),
    "gaussian_blur_prob": (None, 0),
    "num_aug_repeats": (0,),
    "img_dtype": (None, torch.float32),
    "fp16": (False,),
    "tf_preprocessing": (False,),
    "worker_seeding": ("all",),
}
_OUR_NAMES = {"img_dtype": "dtype", "fp16": "dtype", "num_aug_repeats": "repeats"}
_OF_LOADER = inspect.signature(Loader).parameters.keys() - {"dataset", "transform"}


def create_loader(
    data: Any,
    input_size: int | Sequence[int],
    batch_size: int,
    is_training: bool = False,
    *,
    no_aug: bool = False,
    re_prob: float = 0.0,
    re_mode: str = "const",
    re_count: int = 1,
    re_split: bool = False,
    scale: Interval | None = None,
    ratio: Interval | None = None,
    hflip: float = 0.5,
    vflip: float = 0.0,
    color_jitter: float | Sequence[float] | None = 0.4,
    auto_augment: str | None = None,
    num_aug_splits: int = 0,
    interpolation: str = "bilinear",
    mean: PerChannel = IMAGENET.mean,
    std: PerChannel = IMAGENET.std,
    num_workers: int | None = None,
    distributed: bool | tuple[int, int] = False,
    crop_pct: float | None = None,
    collate_fn: Callable[[Any], Any] | None = None,
    pin_memory: bool = False,
    device: torch.device | str | int | None = None,
    use_prefetcher: bool = True,
    use_multi_epochs_loader: bool = False,
    **options: Any,
) -> Loader[Any]:
    """Returns a Loader with the transform that timm's function of this name would make.

    `data` is a path, a Source or a Dataset, and is left as it is. With `use_prefetcher`, batches
    come on `device`: by default the GPU, if there is one. `options` are those of `stoker.Loader`,
    such as `seed` and `mix`. Any other argument of timm's is a TypeError.
    """
    options = _loader_options(options)
    channels, size = _shape(input_size, len(per_channel(mean)))
    mean, std = _for_each("mean", mean, channels), _for_each("std", std, channels)
    data, views = _unwrapped(_opened(data), num_aug_splits)

    colour, erase = [], []
    if is_training and not no_aug:
        crop = _random_crop(size, scale, ratio, interpolation) + _flips(hflip, vflip)
        colour = _policy(auto_augment, interpolation, mean)
        colour += _jitter(color_jitter, auto_augment)
        if re_prob > 0:
            splits = max(views, 2) if re_split else 0
            erase = [ops.RandomErasing(re_prob, mode=re_mode, max_count=re_count, splits=splits)]
    elif views > 1:
        raise ValueError("num_aug_splits needs is_training=True and no_aug=False")
    elif is_training:
        crop = _unaugmented(size, interpolation)
    else:
        crop = _centre(size, crop_pct, interpolation)
    if channels == 1:
        crop.insert(0, T.Grayscale())

    is_stream = isinstance(data, IterableDataset)  # It shuffles and shards itself.
    options = {
        "shuffle": is_training and not is_stream and options.get("sampler") is None,
        "drop_last": is_training,
        "distributed": False if is_stream else distributed,
        "num_workers": num_workers,
        "device": _device(device) if use_prefetcher else None,
        "collate_fn": collate_fn,
        "pin_memory": pin_memory,
        "persistent_workers": use_multi_epochs_loader,
    } | options

    def loader(finish: list[Any], **changes: Any) -> Loader[Any]:
        rest = [ops.Splits(views, colour, finish)] if views > 1 else colour + finish
        return Loader(data, batch_size, transform=crop + rest, **options | changes)

    to_tensor, *floats = _to_floats(mean, std, use_prefetcher)
    # With its prefetcher, timm hands bytes to collate_fn.
    if collate_fn is None or not use_prefetcher:
        whole = loader([to_tensor, *floats, *erase])
        # Only the core knows an image's place in its batch, and so its split.
        if not (erase and re_split and "made in Python" in whole.explain()):
            return whole
    late = partial(_finish, T.Compose(floats + erase), options)
    return loader([to_tensor], batch_hook=late)


def _loader_options(options: dict[str, Any]) -> dict[str, Any]:
    asked = {
        name: value for name, value in options.items() if value not in _NEUTRAL_VALUES.get(name, ())
    }
    if refused := [name for name in asked if name not in _OF_LOADER]:
        hints = [
            f"; for {name}, pass {_OUR_NAMES[name]}=" for name in refused if name in _OUR_NAMES
        ]
        raise TypeError(
            f"create_loader does not cover {', '.join(refused)}{''.join(hints)}. "
            "stoker.Loader takes any transform, such as that of timm's create_transform"
        )
    return asked


def _shape(input_size: int | Sequence[int], usual_channels: int) -> tuple[int, Size]:
    match input_size:
        case int(side) if side > 0 and usual_channels in (1, 3):
            return usual_channels, side
        case [int(height), int(width)]:
            return _shape((usual_channels, height, width), usual_channels)
        case [1 | 3 as channels, int(height), int(width)] if min(height, width) > 0:
            return channels, (height, width)
    raise ValueError(
        "input_size must be a side, (height, width) or (channels, height, width), "
        f"for images of one or three channels; not {input_size!r}"
    )


def _for_each(name: str, values: PerChannel, channels: int) -> tuple[float, ...]:
    numbers = per_channel(values)
    if len(numbers) == channels:
        return numbers
    warnings.warn(f"{name} is not for {channels} channel(s); its average is used", stacklevel=3)
    return (sum(numbers) / len(numbers),) * channels


def _opened(data: Any) -> Any:
    """Opens a path with timm's numbering of classes, in which class_2 comes before class_10."""
    if not isinstance(data, str | bytes | os.PathLike):
        return data
    format = opening.known_formats()[name := opening.format_of(data)]
    has_folders = format.is_built_in and "numbered" in format.options()
    return opening.open(data, name, **{"numbered": "natural"} if has_folders else {})


def _unwrapped(data: Any, views: int) -> tuple[Any, int]:
    """Returns the dataset without timm's AugMixDataset around it, and without a transform."""
    if type(data).__name__ == "AugMixDataset":
        data, views = data.dataset, data.num_splits
    if getattr(data, "transform", None) is not None:
        warnings.warn("as in timm, the dataset's own transform is not used", stacklevel=3)
        data = copy.copy(data)
        data.transform = None
    return data, views


def _device(device: torch.device | str | int | None) -> torch.device | str | int | None:
    """Returns None for the CPU, where the workers make floats faster than the consumer would."""
    if device is None:
        return "cuda" if torch.cuda.is_available() else None
    return None if str(device).startswith("cpu") else device


def _to_floats(mean: Sequence[float], std: Sequence[float], as_prefetcher: bool) -> list[Any]:
    """Normalises as timm does. Its prefetcher scales the statistics, which rounds differently."""
    if not as_prefetcher:
        return [T.ToTensor(), T.Normalize(mean, std)]
    scaled = ([255 * value for value in values] for values in (mean, std))
    return [T.PILToTensor(), v2.ToDtype(torch.float32), T.Normalize(*scaled)]


def _finish(transform: Callable[[Any], Any], options: dict[str, Any], batch: Any) -> Any:
    images, *targets = batch
    batch = [transform(images).to(options.get("dtype") or torch.float32), *targets]
    return hook(batch) if (hook := options.get("batch_hook")) else batch


def _centre(size: Size, crop_pct: float | None, interpolation: str) -> list[Any]:
    share = crop_pct or CROP_SHARE
    if not share > 0:
        raise ValueError(f"crop_pct must be above 0, not {crop_pct!r}")
    sides = (size, size) if isinstance(size, int) else size
    height, width = (math.floor(side / share) for side in sides)
    filter = _filter(interpolation)
    if height == width:
        return [T.Resize(height, filter), T.CenterCrop(size)]
    return [ops.ResizeKeepRatio((height, width), interpolation), T.CenterCrop(size)]


def _unaugmented(size: Size, interpolation: str) -> list[Any]:
    """Resizes as timm does: a pair of sides squashes the image, and one number crops it."""
    filter = _filter("bilinear" if interpolation == "random" else interpolation)
    return [T.Resize(size, filter), T.CenterCrop(size)]


def _random_crop(
    size: Size, scale: Interval | None, ratio: Interval | None, interpolation: str
) -> list[Any]:
    usual = ops.RandomResizedCrop
    return [usual(size, scale or usual.scale, ratio or usual.ratio, interpolation)]


def _flips(hflip: float, vflip: float) -> list[Any]:
    chances = {T.RandomHorizontalFlip: hflip, T.RandomVerticalFlip: vflip}
    return [flip(chance) for flip, chance in chances.items() if chance > 0]


def _policy(config: str | None, interpolation: str, mean: Sequence[float]) -> list[Any]:
    if not config:
        return []
    kinds = {"rand": ops.RandAugment, "augmix": ops.AugMix}
    kind = kinds.get(config.split("-")[0], ops.AutoAugment)
    return [kind(config, interpolation=interpolation, fill=mean_colour(mean))]


def _jitter(amounts: float | Sequence[float] | None, policy: str | None) -> list[Any]:
    """Returns the colour jitter, which every policy except 3-Augment replaces."""
    if amounts is None or (policy and "3a" not in policy):
        return []
    each = amounts if isinstance(amounts, Sequence) else (float(amounts),) * 3
    if len(each) not in (3, 4):
        raise ValueError(f"color_jitter must be one, three or four numbers, not {amounts!r}")
    return [T.ColorJitter(*each)]


def _filter(name: str) -> Any:
    if name not in _FILTERS:
        known = ", ".join(_FILTERS)
        raise ValueError(f"interpolation is one of {known}, or for training random; not {name!r}")
    return T.InterpolationMode(name)

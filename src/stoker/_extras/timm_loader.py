"""`create_loader`, under timm's argument names."""

import copy
import inspect
import math
import os
import warnings
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import Any

import torch
from torch.utils.data import DistributedSampler, IterableDataset, RandomSampler
from torchvision import transforms as T

from stoker import Loader, ops
from stoker._extras import timm_transform
from stoker._extras.presets import IMAGENET, PerChannel, per_channel
from stoker._extras.timm_transform import (
    EvaluationCrop,
    Interval,
    Size,
    TrainingCrop,
    UnaugmentedCrop,
    timm_data,
)
from stoker._loader import arguments
from stoker._sampling.group import group_ranks
from stoker._sampling.order import Ranks
from stoker._sources import opening
from stoker._sources.subsets import repeat

InputSize = int | Sequence[int]

_OF_LOADER = inspect.signature(Loader).parameters.keys() - {"dataset", "transform"}
# With repeated augmentation, timm rounds the length of an epoch down to a multiple of this.
_EPOCH_MULTIPLE = 256


def create_loader(
    data: Any,
    input_size: InputSize,
    batch_size: int,
    is_training: bool = False,
    *,
    no_aug: bool = False,
    re_prob: float = 0.0,
    re_mode: str = "const",
    re_count: int = 1,
    re_split: bool = False,
    train_crop_mode: str | None = None,
    scale: Interval | None = None,
    ratio: Interval | None = None,
    hflip: float = 0.5,
    vflip: float = 0.0,
    color_jitter: float | Sequence[float] | None = 0.4,
    color_jitter_prob: float | None = None,
    grayscale_prob: float | None = 0.0,
    gaussian_blur_prob: float | None = 0.0,
    auto_augment: str | None = None,
    num_aug_repeats: float = 0,
    num_aug_splits: int = 0,
    interpolation: str = "bilinear",
    mean: PerChannel = IMAGENET.mean,
    std: PerChannel = IMAGENET.std,
    num_workers: int | None = None,
    distributed: bool | tuple[int, int] = False,
    crop_pct: float | None = None,
    crop_mode: str | None = None,
    crop_border_pixels: int | None = None,
    collate_fn: Callable[[Any], Any] | None = None,
    pin_memory: bool = False,
    fp16: bool = False,
    img_dtype: torch.dtype | None = torch.float32,
    device: torch.device | str | int | None = None,
    use_prefetcher: bool = True,
    use_multi_epochs_loader: bool = False,
    worker_seeding: str | Callable[[Any], int] = "all",
    tf_preprocessing: bool = False,
    input_size_choices: Sequence[InputSize] | None = None,
    batch_size_choices: Sequence[int] | None = None,
    batch_choice_weights: Sequence[float] | None = None,
    batch_choice_seed: int = 0,
    batch_choice_schedule: str = "constant",
    batch_schedule_epochs: int | None = None,
    batch_schedule_spread: float = 0.65,
    batch_schedule_random_mix: float = 0.1,
    num_batches: int | None = None,
    **options: Any,
) -> Loader[Any]:
    """Returns a Loader with the transform that timm's function of this name would make.

    The arguments have timm's meanings and defaults, except as listed here. Evaluation batches
    equal timm's bit for bit, and training has the same ops with stoker's own random numbers.

    timm has to be installed only for `crop_mode="border"`, `crop_border_pixels`, a
    `train_crop_mode` other than "rrc", and `input_size_choices`.

    Args:
        data: A path, a Source or a Dataset, which is left as it is. A path's class folders are
            numbered as timm numbers them, so `class_2` comes before `class_10`. A dataset's own
            transform is not used.
        num_aug_repeats: The ranks get the indices that timm's RepeatAugSampler gives them, whatever
            the seed. It also works in a single process, and without `set_epoch`. A state resumes
            on the same number of ranks; `repeats=` in its place resumes on any number.
        num_aug_splits: It needs no `AugMixDataset`. The splits come as one tensor, and `re_split`
            spares the first of them, also without the prefetcher.
        num_workers: By default, native work uses all the cores.
        distributed: It may also be (rank, world_size). No sample is repeated to fill the last
            batch, and `set_epoch` is not needed.
        collate_fn: With the prefetcher it is handed bytes, as in timm, and runs in Python. Pass a
            `FastCollateMixup` as `mix=` instead to keep everything native.
        device: By default the GPU, if there is one. As in timm, only the prefetcher moves batches
            and heeds `img_dtype`.
        use_multi_epochs_loader: Keeps worker processes between epochs, where there are any.
        worker_seeding: Has no effect, since all generators are seeded for each sample.
        tf_preprocessing: TensorFlow's preprocessing is not offered, so True is an error.
        input_size_choices: timm's own ScheduledBatchSampler decides each batch's sizes, and is the
            loader's `batch_sampler`. Call its `set_epoch`, as timm's train.py does. The transform
            then runs in Python, on lazy images.
        options: Those of `stoker.Loader`, such as `seed`, `mix` and `cache`.
    """
    if unknown := [name for name in options if name not in _OF_LOADER]:
        raise TypeError(f"create_loader has no argument {unknown[0]!r}")
    if tf_preprocessing and use_prefetcher:  # Without its prefetcher, timm ignores it too.
        raise ValueError(
            "tf_preprocessing is not offered; give stoker.Loader a dataset that has timm's "
            "TfPreprocessTransform as its transform"
        )
    channels, size = _shape(input_size, len(per_channel(mean)))
    mean, std = _for_each("mean", mean, channels), _for_each("std", std, channels)
    data, views = _unwrapped(_opened(data), num_aug_splits)

    crop: TrainingCrop | UnaugmentedCrop | EvaluationCrop
    colour, erase = [], []
    if is_training and not no_aug:
        crop = TrainingCrop(interpolation, train_crop_mode, scale, ratio, hflip, vflip)
        colour = timm_transform.policy(auto_augment, interpolation, mean)
        colour += timm_transform.jitter(color_jitter, color_jitter_prob, auto_augment)
        colour += timm_transform.grey_and_blur(grayscale_prob, gaussian_blur_prob)
        if re_prob > 0:
            splits = max(views, 2) if re_split else 0
            erase = [ops.RandomErasing(re_prob, mode=re_mode, max_count=re_count, splits=splits)]
    elif views > 1:
        raise ValueError("num_aug_splits needs is_training=True and no_aug=False")
    elif is_training:
        crop = UnaugmentedCrop(interpolation)
    else:
        crop = EvaluationCrop(interpolation, crop_pct, crop_mode, crop_border_pixels, mean)

    is_stream = isinstance(data, IterableDataset)  # It shuffles and shards itself.
    if num_aug_repeats and is_training:
        if is_stream or options.get("sampler") is not None:
            raise ValueError("num_aug_repeats needs samples that can be indexed, and no sampler")
        options["sampler"] = _RepeatedAugmentation(
            data, _ranks(distributed), num_aug_repeats, counts_epochs=input_size_choices is None
        )
    options = {
        "batch_size": batch_size,
        "shuffle": is_training and not is_stream and options.get("sampler") is None,
        "drop_last": is_training,
        "distributed": False if is_stream else distributed,
        "num_workers": num_workers,
        "device": _device(device) if use_prefetcher else None,
        "collate_fn": collate_fn,
        "pin_memory": pin_memory,
        "persistent_workers": use_multi_epochs_loader,
    } | options

    sizes = [size]
    if input_size_choices is not None:
        if not is_training or is_stream or views > 1:
            raise ValueError(
                "input_size_choices needs is_training=True, samples that can be indexed, "
                "and no num_aug_splits"
            )
        sizes = _scheduled_sizes(input_size_choices, channels, batch_size_choices)
        schedule = timm_data("scheduled_sampler").ScheduledBatchSampler(
            options.pop("sampler", None) or _shuffling_sampler(data, _ranks(distributed)),
            batch_sizes=batch_size_choices or [batch_size] * len(sizes),
            choice_weights=batch_choice_weights,
            seed=batch_choice_seed,
            num_batches=num_batches,
            choice_schedule=batch_choice_schedule,
            schedule_epochs=batch_schedule_epochs,
            schedule_spread=batch_schedule_spread,
            schedule_random_mix=batch_schedule_random_mix,
        )
        options.update(batch_sampler=schedule, batch_size=1, shuffle=False, drop_last=False)

    def loader(finish: list[Any], **changes: Any) -> Loader[Any]:
        grey = [T.Grayscale()] if channels == 1 else []
        rest = [ops.Splits(views, colour, finish)] if views > 1 else colour + finish
        transforms = [grey + crop.steps(each) + rest for each in sizes]
        if input_size_choices is None:
            return Loader(data, transform=transforms[0], **options | changes)
        return Loader(_with_a_transform_for_each_size(data, transforms), **options | changes)

    dtype = torch.float16 if fp16 else img_dtype or torch.float32
    to_tensor, *floats = timm_transform.to_floats(mean, std, dtype if use_prefetcher else None)
    # With its prefetcher, timm hands bytes to collate_fn.
    if collate_fn is None or not use_prefetcher:
        whole = loader([to_tensor, *floats, *erase])
        # Only the core knows an image's place in its batch, and so its split.
        if not (erase and re_split and "made in Python" in whole.explain()):
            return whole
    late = partial(_finish, T.Compose(floats + erase), options)
    return loader([to_tensor], batch_hook=late)


class _RepeatedAugmentation(DistributedSampler[int]):
    """Gives the indices of timm's RepeatAugSampler.

    Each sample of a shuffled order fills `repeats` places in a row, and the places are dealt out
    to the ranks in turn, so that the copies of an image go to different ranks.

    With `counts_epochs`, it goes on to the next epoch by itself. Inside a schedule it must not,
    since the schedule's epoch has to decide the whole order.
    """

    def __init__(self, data: Any, ranks: Ranks, repeats: float, counts_epochs: bool) -> None:
        if not repeats >= 1:
            raise ValueError(f"num_aug_repeats must be 0, or 1 or more; not {repeats!r}")
        super().__init__(data, ranks.size, ranks.rank)
        self._size, self._repeats, self._counts_epochs = len(data), repeats, counts_epochs
        if self._size >= _EPOCH_MULTIPLE:
            self.num_samples = self._size // _EPOCH_MULTIPLE * _EPOCH_MULTIPLE // ranks.size

    def __iter__(self) -> Iterator[int]:
        generator = torch.Generator().manual_seed(self.epoch)
        order = torch.randperm(self._size, generator=generator, device="cpu").tolist()
        self.epoch += self._counts_epochs
        places = range(self.rank, self.num_samples * self.num_replicas, self.num_replicas)
        filled = math.ceil(self._size * self._repeats)
        return (order[int(place % filled // self._repeats)] for place in places)


def _ranks(distributed: bool | tuple[int, int]) -> Ranks:
    """Returns the ranks that a sampler is made for. The Loader shards that of a single rank."""
    asked = arguments.ranks(distributed)
    return asked if isinstance(asked, Ranks) else (asked and group_ranks()) or Ranks()


def _shuffling_sampler(data: Any, ranks: Ranks) -> Any:
    if ranks.size == 1:
        return RandomSampler(data)
    return DistributedSampler(data, ranks.size, ranks.rank)


def _scheduled_sizes(
    choices: Sequence[InputSize], channels: int, batch_sizes: Sequence[int] | None
) -> list[Size]:
    """Returns each choice as (height, width), as timm does also for a single number."""
    shapes = [_shape((each, each) if isinstance(each, int) else each, channels) for each in choices]
    if {own for own, _ in shapes} != {channels}:
        raise ValueError(f"input_size_choices must list sizes of {channels} channel(s)")
    if batch_sizes is not None and len(batch_sizes) != len(shapes):
        raise ValueError("batch_size_choices needs a number for each of input_size_choices")
    return [size for _, size in shapes]


def _with_a_transform_for_each_size(data: Any, transforms: list[list[Any]]) -> Any:
    dataset = data if hasattr(data, "__getitem__") else repeat(data, len(data))
    choices = [T.Compose(steps) for steps in transforms]
    return timm_data("scheduled_sampler").ScheduledTransformDataset(dataset, choices)


def _shape(input_size: InputSize, usual_channels: int) -> tuple[int, Size]:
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


def _finish(transform: Callable[[Any], Any], options: dict[str, Any], batch: Any) -> Any:
    images, *targets = batch
    images = transform(images)
    batch = [images.to(options.get("dtype") or images.dtype), *targets]
    return hook(batch) if (hook := options.get("batch_hook")) else batch

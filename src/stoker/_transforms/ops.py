"""The transforms in `stoker.ops`. Each stands for native ops, and is also an ordinary callable."""

import math
import re
from collections.abc import Collection
from dataclasses import KW_ONLY, dataclass, fields, replace
from functools import lru_cache
from typing import Any

import numpy as np
import torch
from PIL import Image

from stoker import _core
from stoker._base.host import instruction_set
from stoker._base.seeding import draw_seed
from stoker._codecs import pillow
from stoker._transforms import timm_policies as tables
from stoker._transforms.floats import Patches
from stoker._transforms.native import Filters, NativeGraph, Normalising, Op, ops
from stoker._transforms.plan import settings
from stoker._transforms.plan.input_spec import InputSpec, LookupTable
from stoker._transforms.plan.native_run import CHANNELS, CompiledRun, NativeRun, ViewMaker
from stoker._transforms.plan.plan import NotNative, Transform
from stoker._transforms.plan.steps import OwnFork, OwnStep, flatten
from stoker._transforms.plan.timm import PolicySettings, augmentation


class _Step(OwnStep):
    """The base of frozen dataclasses that stand for one op, and take a PIL image.

    When one is called outside a native transform, it draws from torch's global generator.
    """

    def __post_init__(self) -> None:
        for field in fields(self):  # type: ignore[arg-type]
            if isinstance(value := getattr(self, field.name), list):
                object.__setattr__(self, field.name, tuple(value))
        self._native_run(self._usual_input())

    def __call__(self, image: Any) -> Any:
        if not isinstance(image, Image.Image) or image.mode not in CHANNELS:
            kind = f"mode {image.mode}" if isinstance(image, Image.Image) else type(image).__name__
            raise TypeError(f"{type(self).__name__} takes an RGB or grey PIL image, not {kind}")
        return _compiled(self, image.mode)(image)

    def _usual_input(self) -> InputSpec:
        return InputSpec.pil_image()

    def _native_run(self, spec: InputSpec) -> NativeRun:
        try:
            return NativeRun(spec).with_op(self._to_op(spec))
        except NotNative as reason:
            raise ValueError(f"{type(self).__name__}: {reason}") from None


@lru_cache(maxsize=64)
def _compiled(step: _Step, mode: str) -> CompiledRun:
    return CompiledRun(step._native_run(InputSpec.pil_image(CHANNELS[mode])))


# timm's random crop, and its resize for crops that are not square


def _filters(interpolation: str, allowed: Filters) -> Filters:
    names = ("bilinear", "bicubic") if interpolation == "random" else interpolation
    return settings.filters(names, allowed)


@dataclass(frozen=True)
class RandomResizedCrop(_Step):
    """Crops a random box and resizes it to `size`, as torchvision's transform of this name does.

    Args:
        size: The result's side, or its (height, width).
        scale: The range of the box's area, as a share of the image's.
        ratio: The range of the box's width over its height.
        interpolation: One of Pillow's filters, or "random", which draws bilinear or bicubic for
            each image as timm does.
    """

    size: int | tuple[int, int]
    scale: tuple[float, float] = (0.08, 1.0)
    ratio: tuple[float, float] = (3 / 4, 4 / 3)
    interpolation: str = "bilinear"

    def _to_op(self, spec: InputSpec) -> Op:
        spec.require_pil()
        return ops.RandomResizedCrop(
            size=settings.size(self.size),
            scale=settings.interval(self.scale, 0),
            ratio=settings.positive_interval(self.ratio),
            filters=_filters(self.interpolation, settings.RESIZE_FILTERS),
            resampling=pillow.RESAMPLING,
        )


@dataclass(frozen=True)
class ResizeKeepRatio(_Step):
    """Scales an image, with its shape kept, until it just covers `size`, as timm's class does.

    Args:
        size: A side, or a (height, width).
        interpolation: One of Pillow's filters, or "random" for bilinear or bicubic.
    """

    size: int | tuple[int, int]
    interpolation: str = "bilinear"

    def _to_op(self, spec: InputSpec) -> Op:
        spec.require_pil()
        return ops.ResizeKeepRatio(
            size=settings.size(self.size),
            longest=0.0,
            filters=_filters(self.interpolation, settings.RESIZE_FILTERS),
            scale_probability=0.0,
            scale=(1.0, 1.0),
            scales_area=False,
            aspect_probability=0.0,
            aspect=(1.0, 1.0),
            resampling=pillow.RESAMPLING,
        )


# Pillow's blur


@dataclass(frozen=True)
class GaussianBlur(_Step):
    """Blurs a PIL image with Pillow's `ImageFilter.GaussianBlur`, as MoCo, DINO and DeiT do.

    It differs from torchvision's transform of this name, which convolves with a kernel of a fixed
    size.

    Args:
        radius: The standard deviation in pixels, or a range from which it is drawn uniformly.
        p: The probability that an image is blurred.
    """

    radius: float | tuple[float, float] = (0.1, 2.0)
    p: float = 1.0

    def _to_op(self, spec: InputSpec) -> Op:
        spec.require_pil()
        radii = self.radius if isinstance(self.radius, tuple) else (self.radius, self.radius)
        return ops.BoxBlur(settings.number(self.p, 0, 1), settings.interval(radii, 0, 1000))


# timm's policies, from its configuration strings

_SECTION = re.compile(r"([a-z]+)(\d+\.?\d*)")
_WHOLE_KEYS = ("m", "n", "inc", "mmax", "w", "d", "b")
_UNIFORM_ABOVE = 100  # A larger mstd means a uniform magnitude, for RandAugment.


@dataclass(frozen=True)
class _Policy(_Step):
    config: str
    _: KW_ONLY
    interpolation: str = "random"
    fill: int | tuple[int, ...] = (124, 116, 104)  # ImageNet's mean colour

    def _name(self, allowed: Collection[str]) -> str:
        name = self.config.split("-")[0]
        if name not in allowed:
            raise NotNative(f"{self.config!r} does not start with {' or '.join(allowed)}")
        return name

    def _numbers(self, sections: list[str], **defaults: float) -> dict[str, float]:
        """Reads sections such as "m9". timm ignores one that it cannot read; this raises."""
        for section in sections:
            match = _SECTION.fullmatch(section)
            if (
                not match
                or match[1] not in defaults
                or (match[1] in _WHOLE_KEYS and "." in section)
            ):
                keys = ", ".join(defaults)
                raise NotNative(f"cannot read {section!r} in {self.config!r}; the keys are {keys}")
            defaults[match[1]] = float(match[2])
        return defaults

    def _shared_settings(self, spec: InputSpec, deviation: float) -> PolicySettings:
        spec.require_pil()
        fill = self.fill
        if spec.channels == 1 and isinstance(fill, tuple):
            fill = round(sum(fill) / len(fill))
        filters = _filters(self.interpolation, settings.WARP_FILTERS)
        return PolicySettings(filters, spec.colour(fill), spec.reference("timm"), deviation)


@dataclass(frozen=True)
class RandAugment(_Policy):
    """Applies timm's RandAugment, configured by a string such as "rand-m9-mstd0.5-inc1".

    Args:
        config: "rand", followed by any of the keys m (magnitude), mstd (its deviation), mmax (its
            limit), n (ops per image), p (the chance of each), inc (every op grows with the
            magnitude) and t (another set of ops: t3a, t3aw or tweights). A string that cannot be
            read is a ValueError.
        interpolation: The filter of the warps: "nearest", "bilinear", "bicubic", or "random" for
            one of the last two.
        fill: The colour of the corners that a warp uncovers.
    """

    config: str = "rand-m9-mstd0.5"

    def _to_op(self, spec: InputSpec) -> Op:
        self._name(["rand"])
        sections = self.config.split("-")[1:]
        sets = [section[1:] for section in sections if section[1:] in ("3a", *tables.WEIGHTED)]
        numbered = [section for section in sections if section not in [f"t{s}" for s in sets]]
        keys = self._numbers(numbered, m=10, mstd=0, mmax=10, n=2, p=0.5, inc=0)
        shared = self._shared_settings(
            spec, math.inf if keys["mstd"] > _UNIFORM_ABOVE else keys["mstd"]
        )
        shared = replace(shared, most=settings.number(keys["mmax"] or 10, 0, 1000))
        weighted = tables.WEIGHTED.get(sets[0], {}) if sets else {}
        usual = tables.RAND_INCREASING if keys["inc"] else tables.RAND
        names = weighted or (tables.RAND_3A if sets else usual)
        chance, magnitude = settings.probability(keys["p"]), settings.number(keys["m"])
        return ops.RandAugment(
            name="RandAugment",
            choices=tuple(augmentation(name, chance, magnitude, shared) for name in names),
            weights=tuple(weighted.values()),
            count=settings.whole(int(keys["n"]), 0, len(weighted) or settings.MAX_SIDE),
        )


@dataclass(frozen=True)
class AutoAugment(_Policy):
    """Applies one of timm's AutoAugment policies.

    Args:
        config: "v0", "v0r", "original", "originalr" or "3a". It may end in a deviation of the
            magnitudes, such as "-mstd0.5".
        interpolation: As for `RandAugment`.
        fill: As for `RandAugment`.
    """

    config: str = "v0"

    def _to_op(self, spec: InputSpec) -> Op:
        table = tables.AUTO[self._name(tables.AUTO)]
        shared = self._shared_settings(
            spec, self._numbers(self.config.split("-")[1:], mstd=0)["mstd"]
        )
        return ops.AutoAugment(
            tuple(tuple(augmentation(*entry, shared) for entry in policy) for policy in table)
        )


@dataclass(frozen=True)
class AugMix(_Policy):
    """Applies timm's AugMix, configured by a string such as "augmix-m5-w4-d2".

    Args:
        config: "augmix", followed by any of the keys m (top magnitude), mstd (its deviation),
            w (chains), d (ops per chain), a (alpha) and b (blend the chains in one by one).
        interpolation: As for `RandAugment`.
        fill: As for `RandAugment`.
    """

    config: str = "augmix"

    def _to_op(self, spec: InputSpec) -> Op:
        self._name(["augmix"])
        keys = self._numbers(self.config.split("-")[1:], m=3, mstd=math.inf, w=3, d=-1, a=1, b=0)
        shared = replace(self._shared_settings(spec, keys["mstd"]), shift_fraction=0.3)
        magnitude = settings.number(keys["m"])
        return ops.AugMix(
            choices=tuple(augmentation(name, 1.0, magnitude, shared) for name in tables.AUGMIX),
            width=settings.whole(int(keys["w"]), 1),
            depth=settings.whole(int(keys["d"]), -1),
            alpha=settings.positive(keys["a"]),
            blending="timm_blended" if keys["b"] else "timm",
        )


# Erasing


def _tensor_input(channels: int, dtype: torch.dtype) -> InputSpec:
    return InputSpec(LookupTable(torch.zeros(channels, 1, 256, dtype=dtype), Normalising()), None)


class _Erasing(_Step):
    """An erasing step. It also takes a C x H x W or N x C x H x W tensor, and returns a copy."""

    def __call__(self, image: Any) -> Any:
        if getattr(self, "splits", 0) > 1 and getattr(image, "ndim", 0) != 4:
            raise ValueError(
                "erasing with splits has to know each image's place in the batch; "
                "make all the steps before it native, or call it on the whole batch"
            )
        if not isinstance(image, torch.Tensor):
            return super().__call__(image)
        if image.ndim not in (3, 4) or image.shape[-3] not in (1, 3):
            shape = tuple(image.shape)
            raise ValueError(f"{type(self).__name__} takes one or three channels, not {shape}")
        result = image.clone()
        batch = result if result.ndim == 4 else result.unsqueeze(0)
        count, channels, height, width = batch.shape
        samples = np.array([(slot, slot, height, width) for slot in range(count)], np.int64)
        plan = _erasing_plan(self, channels, image.dtype)
        draws = _core.SampleDraws(plan, draw_seed(), 0, count, samples.reshape(-1, 4))
        Patches.of(draws, instruction_set()).erase(batch)
        return result

    def _usual_input(self) -> InputSpec:
        return _tensor_input(3, torch.float32)


@lru_cache(maxsize=64)
def _erasing_plan(step: _Erasing, channels: int, dtype: torch.dtype) -> _core.Plan:
    """Returns a plan that erases floats, since only that gives patches. They suit bytes too."""
    view = step._native_run(_tensor_input(channels, dtype)).view()
    (op,) = view.ops
    on_floats = op.replace(eraser=op.eraser.replace(on_floats=True))
    return NativeGraph((), (replace(view, ops=(on_floats,)),)).compile()


@dataclass(frozen=True)
class RandomErasing(_Erasing):
    """Erases random rectangles as timm's RandomErasing does. It goes at the end of a transform.

    Args:
        p: The probability that an image is erased.
        mode: "const" writes zeros, "rand" a normal draw for each channel, and "pixel" one for each
            value. The last two need floats.
        max_count: From one to this many rectangles share the area.
        splits: With two or more, the first of that many parts of each batch is not erased,
            as in timm's prefetcher. timm's own class ignores its `num_splits` for single images.
        scale: The range of the erased area, as a share of the image's.
        ratio: The range of a rectangle's height over its width.
    """

    p: float = 0.5
    _: KW_ONLY
    mode: str = "const"
    max_count: int = 1
    splits: int = 0
    scale: tuple[float, float] = (0.02, 1 / 3)
    ratio: tuple[float, float] = (0.3, 1 / 0.3)

    def _to_op(self, spec: InputSpec) -> Op:
        if self.mode not in ("const", "rand", "pixel"):
            raise NotNative(f"the mode is 'const', 'rand' or 'pixel', not {self.mode!r}")
        return ops.RandomErasing(
            probability=settings.number(self.p, 0, 1),
            scale=settings.interval(self.scale, 0, 1),
            ratio=settings.positive_interval(self.ratio),
            counts=(1, settings.whole(self.max_count, 1) + 1),
            splits=settings.whole(self.splits, 0),
            eraser=spec.eraser(self.mode),
        )


@dataclass(frozen=True)
class Cutout(_Erasing):
    """Fills squares around random pixels, cut off at the edges (DeVries and Taylor, 2017).

    Args:
        length: The side of a square. As in the paper's code, it reaches `length // 2` each way.
        count: The number of squares.
        p: The probability that an image gets them.
        fill: A value, or one for each channel, in the units of the image at that point. So after
            Normalize the default is the mean colour.
    """

    length: int
    _: KW_ONLY
    count: int = 1
    p: float = 1.0
    fill: float | tuple[float, ...] = 0

    def _to_op(self, spec: InputSpec) -> Op:
        return ops.Cutout(
            probability=settings.number(self.p, 0, 1),
            length=settings.whole(self.length, 0),
            count=settings.whole(self.count, 0),
            eraser=spec.eraser("const", self.fill),
        )


# Several views of one image, from a single read


class _Fork(OwnFork):
    def __call__(self, image: Any) -> tuple[Any, ...]:
        return ViewMaker(self._branches())(image)


@dataclass(frozen=True, init=False)
class Views(_Fork):
    """Makes one view for each transform, each with its own random parameters.

    `Views(crop, crop)` is the two-crop pair of self-supervised training. A batch's images are a
    list with a tensor for each view.
    """

    transforms: tuple[Any, ...]

    def __init__(self, *transforms: Any) -> None:
        if not transforms:
            raise ValueError("Views needs a transform for each view")
        object.__setattr__(self, "transforms", transforms)
        self._branches()  # This raises now if a transform is not a callable.

    def _branches(self) -> list[list[Transform]]:
        return [list(flatten(transform)) for transform in self.transforms]


@dataclass(frozen=True)
class Splits(_Fork):
    """Makes timm's augmentation splits: the clean image, and `count - 1` augmented copies.

    `finish` is applied to all of them. A loader's batch is one tensor, with all the clean images
    first and then each set of copies, and the labels repeat to match.
    """

    count: int
    augment: Any
    finish: Any = None

    _joins_views = True

    def __post_init__(self) -> None:
        if not isinstance(self.count, int) or self.count < 1:
            raise ValueError(f"Splits needs a count of 1 or more, not {self.count!r}")
        self._branches()

    def _branches(self) -> list[list[Transform]]:
        augmented = list(flatten([self.augment, self.finish]))
        return [list(flatten(self.finish)), *[augmented] * (self.count - 1)]

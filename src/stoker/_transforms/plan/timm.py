"""Translates timm's transforms into ops. They are known by name, so timm is never imported."""

import math
import sys
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple

from stoker._codecs import pillow
from stoker._transforms.native import (
    BLACK_BORDER,
    Colour,
    Filters,
    Interval,
    Op,
    Record,
    ops,
    params,
)
from stoker._transforms.plan import settings
from stoker._transforms.plan.input_spec import InputSpec
from stoker._transforms.plan.plan import NotNative
from stoker._transforms.plan.torchvision import Translator

TRANSLATORS: dict[str, Translator] = {}

# For these steps, each output value depends only on the level and the channel of its input.
VALUE_STEPS = tuple(
    f"timm.data.transforms.{name}" for name in ("MaybeToTensor", "MaybePILToTensor", "ToTensor")
)

_POLICY_MODULE = "timm.data.auto_augment"


def _translates(name: str) -> Callable[[Translator], Translator]:
    """Registers a function as the translator of the class with this name inside `timm.data`."""

    def register(translator: Translator) -> Translator:
        TRANSLATORS[f"timm.data.{name}"] = translator
        return translator

    return register


# Crops, resizes and erasing


def _filters(step: Any, spec: InputSpec) -> Filters:
    spec.require_pil("torch resizes a tensor differently")
    return settings.filters(step.interpolation)


@_translates("transforms.RandomResizedCropAndInterpolation")
def _random_resized_crop(step: Any, spec: InputSpec) -> Op:
    return ops.RandomResizedCrop(
        size=settings.size(step.size),
        scale=settings.interval(step.scale, 0),
        ratio=settings.positive_interval(step.ratio),
        filters=_filters(step, spec),
        resampling=pillow.RESAMPLING,
    )


@_translates("transforms.ResizeKeepRatio")
def _resize_keep_ratio(step: Any, spec: InputSpec) -> Op:
    return ops.ResizeKeepRatio(
        size=settings.size(step.size),
        longest=settings.number(step.longest, 0, 1),
        filters=_filters(step, spec),
        scale_probability=settings.probability(step.random_scale_prob),
        scale=settings.positive_interval(step.random_scale_range),
        scales_area=bool(step.random_scale_area),
        aspect_probability=settings.probability(step.random_aspect_prob),
        aspect=settings.positive_interval(step.random_aspect_range),
        resampling=pillow.RESAMPLING,
    )


@_translates("naflex_transforms.ResizeToSequence")
def _resize_to_sequence(step: Any, spec: InputSpec) -> Op:
    return ops.ResizeToSequence(
        patch=settings.size(step.patch_size),
        max_patches=settings.whole(step.max_seq_len, 1),
        whole_patches=bool(step.divisible_by_patch),
        max_ratio=None if step.max_ratio is None else settings.positive(step.max_ratio),
        filters=_filters(step, spec),
        crop_scale=None,
        crop_ratio=None,
        resampling=pillow.RESAMPLING,
    )


@_translates("naflex_transforms.RandomResizedCropToSequence")
def _crop_to_sequence(step: Any, spec: InputSpec) -> Op:
    if step.final_scale_range is not None or step.attempts != 10:
        raise NotNative("only the default final_scale_range and attempts are native")
    return ops.ResizeToSequence(
        patch=settings.size((step.patch_h, step.patch_w)),
        max_patches=settings.whole(step.max_seq_len, 1),
        whole_patches=bool(step.divisible_by_patch),
        max_ratio=None,  # timm does not pass this step's max_ratio on.
        filters=_filters(step, spec),
        crop_scale=settings.interval(step.scale, 0),
        crop_ratio=settings.positive_interval(step.ratio),
        resampling=pillow.RESAMPLING,
    )


@_translates("transforms.CenterCropOrPad")
def _center_crop_or_pad(step: Any, spec: InputSpec) -> Op:
    return ops.CenterCrop(settings.size(step.size), spec.border(step.padding_mode, step.fill))


@_translates("transforms.RandomCropOrPad")
def _random_crop_or_pad(step: Any, spec: InputSpec) -> Op:
    padding = spec.border(step.padding_mode, step.fill)
    return ops.RandomCropOrPad(settings.size(step.size), padding)


@_translates("transforms.TrimBorder")
def _trim_border(step: Any, spec: InputSpec) -> Op:
    return ops.Pad((-settings.whole(step.border_size, 0),) * 4, BLACK_BORDER)


@_translates("random_erasing.RandomErasing")
def _random_erasing(step: Any, spec: InputSpec) -> Op:
    if not spec.is_tensor or str(step.device) != "cpu":
        raise NotNative("it takes a tensor on its own device; pass device='cpu', and put it last")
    least = settings.whole(step.min_count, 1)
    return ops.RandomErasing(
        probability=settings.probability(step.probability),
        scale=settings.interval((step.min_area, step.max_area), 0),
        ratio=settings.positive_interval([math.exp(bound) for bound in step.log_aspect_ratio]),
        counts=(least, settings.whole(step.max_count, least) + 1),
        splits=0,  # timm heeds num_splits only when it is handed a whole batch.
        eraser=spec.eraser("pixel" if step.per_pixel else "rand" if step.rand_color else "const"),
    )


# What each named augmentation does at a magnitude


class _Rule(NamedTuple):
    """Maps a magnitude to an effect's value, which at magnitude 10 is offset + gain."""

    effect: str
    gain: float = 0.0
    offset: float = 0.0
    signed: bool = False
    whole: bool = False
    limits: Interval = (-math.inf, math.inf)


_FACTORS = ("Color", "Contrast", "Brightness", "Sharpness")

_RULES = {
    **{name: _Rule(name) for name in ("AutoContrast", "Equalize", "Invert")},
    **{name: _Rule(name, 1.8, 0.1) for name in _FACTORS},
    **{f"{n}Increasing": _Rule(n, 0.9, 1, signed=True, limits=(0.1, math.inf)) for n in _FACTORS},
    **{f"Shear{axis}": _Rule(f"Shear{axis}", 0.3, signed=True) for axis in "XY"},
    **{f"Translate{a}{k}": _Rule(f"Translate{a}", signed=True) for a in "XY" for k in ("", "Rel")},
    "Rotate": _Rule("Rotate", 30, signed=True),
    "Posterize": _Rule("Posterize", 4, whole=True),
    "PosterizeIncreasing": _Rule("Posterize", -4, 4, whole=True),
    "PosterizeOriginal": _Rule("Posterize", 4, 4, whole=True),
    "Solarize": _Rule("Solarize", 256, whole=True, limits=(0, 256)),
    "SolarizeIncreasing": _Rule("Solarize", -256, 256, whole=True, limits=(0, 256)),
    "SolarizeAdd": _Rule("SolarizeAdd", 110, whole=True, limits=(0, 128)),
    "Desaturate": _Rule("Color", -0.5, 0.5, limits=(0, 0.5)),
    "GaussianBlur": _Rule("GaussianBlur", 1.9, 0.1, limits=(0.1, 2)),
    "GaussianBlurRand": _Rule("GaussianBlur", 2),
}


@dataclass(frozen=True)
class PolicySettings:
    """The settings that all the augmentations of a policy share, which timm calls hparams."""

    filters: Filters
    fill: Colour
    reference: Record
    deviation: float = 0.0
    most: float = 10.0
    shift_fraction: float = 0.45
    shift_pixels: float = 250.0


def augmentation(name: str, probability: float, magnitude: float, shared: PolicySettings) -> Record:
    """Returns the core's form of the augmentation that timm has under this name."""
    if name not in _RULES:
        raise NotNative(f"there is no native op for its {name!r}")
    rule, relative = _RULES[name], name.endswith("Rel")
    gain = rule.gain
    if name.startswith("Translate"):
        gain = shared.shift_fraction if relative else shared.shift_pixels
    return params.Augmentation(
        effect=rule.effect,
        probability=probability,
        strength=params.Magnitude(
            mean=magnitude,
            deviation=shared.deviation,
            most=shared.most,
            gain=gain,
            whole=rule.whole,
            of_side=relative,
            spread=name == "GaussianBlurRand",
        ),
        is_signed=rule.signed,
        offset=rule.offset,
        limits=rule.limits,
        filters=shared.filters,
        fill=shared.fill,
        reference=shared.reference,
    )


# Policies


def _is_timms_own(function: Any, listed: Any) -> bool:
    """Whether a function is the one that timm lists. A copy of a partial function counts too."""
    ours, theirs = (
        (getattr(f, "func", f), getattr(f, "keywords", None)) for f in (function, listed)
    )
    return ours == theirs and (function is None or ours[0].__module__ == _POLICY_MODULE)


def _augmentation(op: Any, spec: InputSpec) -> Record:
    spec.require_pil()
    module = sys.modules[_POLICY_MODULE]
    if not (
        settings.is_plain(op, module.AugmentOp)
        and _is_timms_own(op.aug_fn, module.NAME_TO_OP.get(op.name))
        and _is_timms_own(op.level_fn, module.LEVEL_TO_ARG.get(op.name))
        and op.kwargs.keys() == {"fillcolor", "resample"}
    ):
        raise NotNative(f"its op {getattr(op, 'name', op)!r} is not one of timm's own")
    fill = op.kwargs["fillcolor"]
    if spec.channels == 3 and not (isinstance(fill, tuple) and len(fill) == 3):
        raise NotNative(f"its fill of {fill!r} is not a tuple of three levels")
    shared = PolicySettings(
        settings.filters(op.kwargs["resample"], settings.WARP_FILTERS),
        spec.colour(fill),
        spec.reference("timm"),
        deviation=max(settings.number(op.magnitude_std, -math.inf, math.inf), 0),
        most=settings.number(op.magnitude_max or 10, 0, 1000),
        shift_fraction=settings.number(
            op.hparams.get("translate_pct", PolicySettings.shift_fraction)
        ),
        shift_pixels=settings.number(
            op.hparams.get("translate_const", PolicySettings.shift_pixels)
        ),
    )
    return augmentation(
        op.name, settings.probability(op.prob), settings.number(op.magnitude), shared
    )


def _choices(listed: Any, spec: InputSpec) -> tuple[Record, ...]:
    if len(listed) == 0:
        raise NotNative("it has no ops")
    return tuple(_augmentation(op, spec) for op in listed)


@_translates("auto_augment.RandAugment")
def _rand_augment(step: Any, spec: InputSpec) -> Op:
    choices = _choices(step.ops, spec)
    if step.choice_weights is None:
        return ops.RandAugment("RandAugment", choices, (), settings.whole(step.num_layers, 0))
    weights = settings.weights(step.choice_weights, len(choices))
    count = settings.whole(step.num_layers, 0, sum(weight > 0 for weight in weights))
    return ops.RandAugment("RandAugment", choices, weights, count)


@_translates("auto_augment.AutoAugment")
def _auto_augment(step: Any, spec: InputSpec) -> Op:
    if not step.policy:
        raise NotNative("it has no policies")
    return ops.AutoAugment(tuple(_choices(policy, spec) for policy in step.policy))


@_translates("auto_augment.AugMixAugment")
def _aug_mix(step: Any, spec: InputSpec) -> Op:
    return ops.AugMix(
        choices=_choices(step.ops, spec),
        width=settings.whole(step.width, 1),
        depth=settings.whole(step.depth, -settings.MAX_SIDE),
        alpha=settings.positive(step.alpha),
        blending="timm_blended" if step.blended else "timm",
    )

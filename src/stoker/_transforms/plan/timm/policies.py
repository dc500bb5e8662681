"""timm's RandAugment, AutoAugment and AugMix objects."""

import math
import sys
from typing import Any

from stoker._transforms.native import policies
from stoker._transforms.native.op import Op
from stoker._transforms.native.policies import Augmentation
from stoker._transforms.plan import settings
from stoker._transforms.plan.input_spec import InputSpec
from stoker._transforms.plan.plan import NotNative
from stoker._transforms.plan.timm.augmentations import Style, augmentation

_MODULE = "timm.data.auto_augment"


def _is_timms_own(function: Any, listed: Any) -> bool:
    """A copy of a partial function counts as the function."""
    ours, theirs = (
        (getattr(f, "func", f), getattr(f, "keywords", None)) for f in (function, listed)
    )
    return ours == theirs and (function is None or ours[0].__module__ == _MODULE)


def _augmentation(op: Any, given: InputSpec) -> Augmentation:
    given.require_pil()
    module = sys.modules[_MODULE]
    if not (
        settings.is_plain(op, module.AugmentOp)
        and _is_timms_own(op.aug_fn, module.NAME_TO_OP.get(op.name))
        and _is_timms_own(op.level_fn, module.LEVEL_TO_ARG.get(op.name))
        and op.kwargs.keys() == {"fillcolor", "resample"}
    ):
        raise NotNative(f"its op {getattr(op, 'name', op)!r} is not one of timm's own")
    fill = op.kwargs["fillcolor"]
    if given.levels.channels == 3 and not (isinstance(fill, tuple) and len(fill) == 3):
        raise NotNative(f"its fill of {fill!r} is not a tuple of three levels")
    style = Style(
        settings.filters(op.kwargs["resample"], settings.WARP_FILTERS),
        given.colour(fill),
        given.dialect("timm"),
        deviation=max(settings.number(op.magnitude_std, -math.inf, math.inf), 0),
        most=settings.number(op.magnitude_max or 10, 0, 1000),
        shift_fraction=settings.number(op.hparams.get("translate_pct", Style.shift_fraction)),
        shift_pixels=settings.number(op.hparams.get("translate_const", Style.shift_pixels)),
    )
    return augmentation(
        op.name, settings.probability(op.prob), settings.number(op.magnitude), style
    )


def _choices(ops: Any, given: InputSpec) -> tuple[Augmentation, ...]:
    if len(ops) == 0:
        raise NotNative("it has no ops")
    return tuple(_augmentation(op, given) for op in ops)


def _rand_augment(step: Any, given: InputSpec) -> Op:
    choices = _choices(step.ops, given)
    if step.choice_weights is None:
        return policies.RandAugment("RandAugment", choices, (), settings.whole(step.num_layers, 0))
    weights = settings.weights(step.choice_weights, len(choices))
    count = settings.whole(step.num_layers, 0, sum(weight > 0 for weight in weights))
    return policies.RandAugment("RandAugment", choices, weights, count)


def _auto_augment(step: Any, given: InputSpec) -> Op:
    if not step.policy:
        raise NotNative("it has no policies")
    return policies.AutoAugment(tuple(_choices(policy, given) for policy in step.policy))


def _aug_mix(step: Any, given: InputSpec) -> Op:
    return policies.AugMix(
        _choices(step.ops, given),
        settings.whole(step.width, 1),
        settings.whole(step.depth, -settings.MAX_SIDE),
        settings.positive(step.alpha),
        "timm_blended" if step.blended else "timm",
    )


TRANSLATORS = {
    f"{_MODULE}.RandAugment": _rand_augment,
    f"{_MODULE}.AutoAugment": _auto_augment,
    f"{_MODULE}.AugMixAugment": _aug_mix,
}

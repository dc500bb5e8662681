"""Recognises a step by its exact type, and turns it into an op."""

from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import Any

import torch
from torchvision import transforms as v1
from torchvision.transforms import v2

from stoker._base.names import full_name, step_name
from stoker._transforms.native import containers
from stoker._transforms.native.op import Op
from stoker._transforms.plan import settings, timm, torchvision
from stoker._transforms.plan.input_spec import InputSpec
from stoker._transforms.plan.plan import NotNative, Transform
from stoker._transforms.plan.settings import is_plain, is_untouched
from stoker._transforms.plan.torchvision import Translator, both_versions
from stoker._transforms.plan.torchvision.geometry import fixed_crops

_COMPOSITIONS = both_versions("Compose")
_WEIGHTS_PRESET = "torchvision.transforms._presets.ImageClassification"
_FIXED_CROPS = both_versions("FiveCrop", "TenCrop")
_GRAYSCALES = both_versions("Grayscale")
_NORMALIZERS = both_versions("Normalize")

# For one view: ops that come first, and the user's steps after them.
Branch = tuple[tuple[Op, ...], list[Transform]]


class OwnStep:
    """The base of those in stoker.ops that stand for one op."""

    def _lower(self, given: InputSpec) -> Op:
        raise NotImplementedError


class OwnFork:
    """The base of those in stoker.ops that make several views."""

    _joins_views = False

    def _branches(self) -> list[list[Transform]]:
        raise NotImplementedError


def flatten(transform: Any) -> Iterator[Transform]:
    """The steps of a transform, or of a list of them, with compositions opened up."""
    if transform is None:
        return
    if isinstance(transform, list | tuple) or is_plain(
        transform, torch.nn.Sequential, torch.nn.ModuleList
    ):
        for step in transform:
            yield from flatten(step)
    elif is_plain(transform, *_COMPOSITIONS):
        yield from flatten(list(transform.transforms))
    elif full_name(type(transform)) == _WEIGHTS_PRESET and is_untouched(transform):
        yield from _preset_steps(transform)
    elif callable(transform):
        yield transform
    else:
        raise TypeError(f"a transform must be a callable or a list of them, not {transform!r}")


def _preset_steps(preset: Any) -> list[Transform]:
    return [
        v1.Resize(preset.resize_size, preset.interpolation, antialias=preset.antialias),
        v1.CenterCrop(preset.crop_size),
        v2.PILToTensor(),  # This one lets a tensor pass.
        v1.ConvertImageDtype(torch.float32),
        v1.Normalize(preset.mean, preset.std),
    ]


def is_known(kind: type) -> bool:
    return bool(_translator(kind)) or _is_value_kind(kind) or _is_fork_kind(kind)


def is_value_step(step: Any) -> bool:
    """Whether each output value depends only on the level and the channel of its input."""
    if not (_is_value_kind(type(step)) and is_untouched(step)):
        return False
    return not is_normalize(step) or (_is_per_channel(step.mean) and _is_per_channel(step.std))


def is_normalize(step: Any) -> bool:
    return type(step) in _NORMALIZERS


def is_fork(step: Any) -> bool:
    return _is_fork_kind(type(step)) and is_untouched(step)


def branches(fork: Any, given: InputSpec) -> list[Branch]:
    if isinstance(fork, OwnFork):
        return [((), steps) for steps in fork._branches()]
    return [(ops, []) for ops in fixed_crops(fork, given)]


def to_op(step: Any, given: InputSpec) -> Op:
    """Raises NotNative unless the op reproduces the step."""
    kind = type(step)
    if is_known(kind) and not is_untouched(step):
        raise NotNative("it has hooks or replaced methods; without them it would be native")
    if translator := _translator(kind):
        return translator(step, given)
    if is_normalize(step):
        raise NotNative("its mean or std is not one number for each channel")
    if _is_fork_kind(kind):
        raise NotNative("views are native only at the top of a transform, and only once")
    for base in kind.__mro__[1:]:
        if is_known(base) or base in _COMPOSITIONS:
            raise NotNative(f"a subclass may behave differently; {base.__name__} itself is native")
    raise NotNative("there is no native op for it; docs/ops.md lists those that there are")


def given_after(step: Any, op: Op, given: InputSpec) -> InputSpec:
    levels = given.levels
    if type(step) in _GRAYSCALES:
        # v1 leaves a tensor of one channel as it is.
        stays = given.is_tensor and levels.channels == 1 and not isinstance(step, v2.Transform)
        levels = levels if stays else levels.with_channels(step.num_output_channels)
    return InputSpec(levels, op.output_size(given.size))


def _is_own(kind: type) -> bool:
    return kind.__module__.startswith("stoker._transforms.ops.")


def _is_value_kind(kind: type) -> bool:
    return kind in torchvision.VALUE_STEPS or full_name(kind) in timm.VALUE_STEPS


def _is_fork_kind(kind: type) -> bool:
    return kind in _FIXED_CROPS or (issubclass(kind, OwnFork) and _is_own(kind))


def _translator(kind: type) -> Translator | None:
    if issubclass(kind, OwnStep):
        return kind._lower if _is_own(kind) else None
    return _TRANSLATORS.get(kind) or timm.TRANSLATORS.get(full_name(kind))


def _is_per_channel(values: Any) -> bool:
    try:
        return torch.as_tensor(values).shape in ((), (1,), (3,), (1, 1, 1), (3, 1, 1))
    except (TypeError, ValueError, RuntimeError):
        return False


def _inner_ops(transform: Any, given: InputSpec) -> tuple[Op, ...]:
    """Whether these run is left to chance, so they must leave the kind of image as it was."""
    ops = []
    for step in flatten(transform):
        if is_plain(step, v2.Identity):
            continue
        try:
            if is_value_step(step):
                raise NotNative("a conversion is native only if it always happens")
            ops.append(to_op(step, given))
            channels, given = given.levels.channels, given_after(step, ops[-1], given)
            if given.levels.channels != channels:
                raise NotNative("it changes the number of channels; use RandomGrayscale")
        except NotNative as reason:
            raise NotNative(f"for its {step_name(step)}, {reason}") from reason
    return tuple(ops)


def _random_apply(step: Any, given: InputSpec) -> Op:
    return containers.RandomApply(settings.probability(step.p), _inner_ops(step.transforms, given))


def _random_choice(step: Any, given: InputSpec) -> Op:
    options = tuple(_inner_ops(option, given) for option in step.transforms)
    weights = settings.weights([1] * len(options) if step.p is None else step.p, len(options))
    return containers.RandomChoice(weights, options)


def _random_order(step: Any, given: InputSpec) -> Op:
    any_size = replace(given, size=None)
    return containers.RandomOrder(tuple(_inner_ops(part, any_size) for part in step.transforms))


_CONTAINERS: dict[str, Callable[[Any, InputSpec], Op]] = {
    "RandomApply": _random_apply,
    "RandomChoice": _random_choice,
    "RandomOrder": _random_order,
}
_TRANSLATORS = torchvision.TRANSLATORS | {
    kind: translator for name, translator in _CONTAINERS.items() for kind in both_versions(name)
}

"""Recognises the steps of a transform by their exact types, and turns each into an op."""

import io
import pickle
from collections.abc import Iterator
from dataclasses import replace
from types import BuiltinFunctionType
from typing import Any

import torch
from torchvision import transforms as v1
from torchvision.transforms import v2

from stoker._base.names import full_name, step_name
from stoker._transforms.albumentations.pipeline import is_albumentations
from stoker._transforms.albumentations.step import AlbumentationsStep
from stoker._transforms.native import Op, ops
from stoker._transforms.plan import settings, timm, torchvision
from stoker._transforms.plan.input_spec import InputSpec
from stoker._transforms.plan.known_functions import only_converts_to_rgb
from stoker._transforms.plan.plan import NotNative, Transform
from stoker._transforms.plan.settings import is_plain, is_untouched
from stoker._transforms.plan.torchvision import Translator, both_versions, fixed_crops, translates

_COMPOSITIONS = both_versions("Compose")
_WEIGHTS_PRESET = "torchvision.transforms._presets.ImageClassification"
_FIXED_CROPS = both_versions("FiveCrop", "TenCrop")
_GRAYSCALES = both_versions("Grayscale")
_NORMALIZERS = both_versions("Normalize")
_LIBRARIES = ("torch", "timm", "stoker", "numpy", "copyreg", "functools")

# The steps of one view: ops that come first, and the user's steps after them.
Branch = tuple[tuple[Op, ...], list[Transform]]


class OwnStep:
    """The base of the transforms in stoker.ops that stand for one op."""

    def _to_op(self, spec: InputSpec) -> Op:
        raise NotImplementedError


class OwnFork:
    """The base of the transforms in stoker.ops that make several views."""

    _joins_views = False

    def _branches(self) -> list[list[Transform]]:
        raise NotImplementedError


def flatten(transform: Any) -> Iterator[Transform]:
    """Yields the steps of a transform, or of a list of them, with compositions opened up."""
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
    elif is_albumentations(transform):
        yield AlbumentationsStep(transform)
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
    """Whether steps of this class can be native, given suitable settings and input."""
    return bool(_translator(kind)) or _is_value_kind(kind) or _is_fork_kind(kind)


def is_value_step(step: Any) -> bool:
    """Whether each output value depends only on the level and the channel of its input."""
    if not (_is_value_kind(type(step)) and is_untouched(step)):
        return only_converts_to_rgb(step)
    return not is_normalize(step) or (_is_per_channel(step.mean) and _is_per_channel(step.std))


def is_normalize(step: Any) -> bool:
    return type(step) in _NORMALIZERS


def is_fork(step: Any) -> bool:
    """Whether a step makes several views of its image."""
    return _is_fork_kind(type(step)) and is_untouched(step)


def branches(fork: Any, spec: InputSpec) -> list[Branch]:
    """Returns the steps of each view that a fork makes."""
    if isinstance(fork, OwnFork):
        return [((), steps) for steps in fork._branches()]
    return [(crop, []) for crop in fixed_crops(fork, spec)]


def to_op(step: Any, spec: InputSpec) -> Op:
    """Returns the op that reproduces a step on this input, or raises NotNative."""
    kind = type(step)
    if is_known(kind) and not is_untouched(step):
        raise NotNative("it has hooks or replaced methods; without them it would be native")
    if translator := _translator(kind):
        return translator(step, spec)
    if isinstance(step, AlbumentationsStep):
        raise NotNative(step.remark())
    if is_normalize(step):
        raise NotNative("its mean or std is not one number for each channel")
    if _is_fork_kind(kind):
        raise NotNative("views are native only at the top of a transform, and only once")
    for base in kind.__mro__[1:]:
        if is_known(base) or base in _COMPOSITIONS:
            raise NotNative(f"a subclass may behave differently; {base.__name__} itself is native")
    raise NotNative("there is no native op for it; it costs least after the crop or the resize")


def spec_after(step: Any, op: Op, spec: InputSpec) -> InputSpec:
    """Returns what the next step is given, after `step`, whose op is `op`."""
    table = spec.table
    if type(step) in _GRAYSCALES:
        # v1 leaves a tensor of one channel as it is.
        stays = spec.is_tensor and table.channels == 1 and not isinstance(step, v2.Transform)
        table = table if stays else table.with_channels(step.num_output_channels)
    has_boxes = spec.has_boxes and not op.warps
    return replace(spec, table=table, size=op.output_size(spec.size), has_boxes=has_boxes)


def _is_own(kind: type) -> bool:
    return kind.__module__ in ("stoker._transforms.ops", "stoker._transforms.buckets")


def _is_value_kind(kind: type) -> bool:
    return kind in torchvision.VALUE_STEPS or full_name(kind) in timm.VALUE_STEPS


def _is_fork_kind(kind: type) -> bool:
    return kind in _FIXED_CROPS or (issubclass(kind, OwnFork) and _is_own(kind))


def _translator(kind: type) -> Translator | None:
    if issubclass(kind, OwnStep):
        return kind._to_op if _is_own(kind) else None
    return torchvision.TRANSLATORS.get(kind) or timm.TRANSLATORS.get(full_name(kind))


def _is_per_channel(values: Any) -> bool:
    try:
        return torch.as_tensor(values).shape in ((), (1,), (3,), (1, 1, 1), (3, 1, 1))
    except (TypeError, ValueError, RuntimeError):
        return False


def _inner_ops(transform: Any, spec: InputSpec) -> tuple[Op, ...]:
    """Translates the steps in a random container. They must keep the image's type and channels."""
    inner, spec = [], replace(spec, knows_bucket=False)
    for step in flatten(transform):
        if is_plain(step, v2.Identity):
            continue
        try:
            if is_value_step(step):
                raise NotNative("a conversion is native only if it always happens")
            inner.append(to_op(step, spec))
            channels, spec = spec.channels, spec_after(step, inner[-1], spec)
            if spec.channels != channels:
                raise NotNative("it changes the number of channels; use RandomGrayscale")
        except NotNative as reason:
            raise NotNative(f"for its {step_name(step)}, {reason}") from reason
    return tuple(inner)


@translates("RandomApply")
def _random_apply(step: Any, spec: InputSpec) -> Op:
    return ops.RandomApply(settings.probability(step.p), _inner_ops(step.transforms, spec))


@translates("RandomChoice")
def _random_choice(step: Any, spec: InputSpec) -> Op:
    options = tuple(_inner_ops(option, spec) for option in step.transforms)
    weights = settings.weights([1] * len(options) if step.p is None else step.p, len(options))
    return ops.RandomChoice(weights, options)


@translates("RandomOrder")
def _random_order(step: Any, spec: InputSpec) -> Op:
    anywhere = replace(spec, size=None, has_boxes=False)
    return ops.RandomOrder(tuple(_inner_ops(part, anywhere) for part in step.transforms))


def step_identity(step: Transform) -> Any:
    """Returns a value that stays equal for as long as a step does the same thing.

    A known step is identified by its settings. Any other is identified by its `id`, so the caller
    has to keep it alive.
    """
    if not is_known(type(step)):
        return id(step.pipeline if isinstance(step, AlbumentationsStep) else step)
    file = io.BytesIO()
    try:
        _SettingsPickler(file).dump(step)
    except (pickle.PicklingError, AttributeError, TypeError):
        return object()  # This is equal to nothing else.
    return file.getvalue()


class _SettingsPickler(pickle.Pickler):
    """Pickles a step's settings, so that they can be compared. The result is never loaded."""

    def reducer_override(self, value: Any) -> Any:
        if isinstance(value, torch.Tensor):
            return list, ([str(value.dtype), value.tolist()],)
        # A user's callable inside a container is identified by its `id` too.
        has_settings = isinstance(value, type | BuiltinFunctionType) or any(
            str(getattr(kind, "__module__", "")).startswith(_LIBRARIES)
            for kind in (value, type(value))
        )
        return (int, (id(value),)) if callable(value) and not has_settings else NotImplemented

"""Recognises torchvision's v1 and v2 transforms, by their exact types."""

import math
from collections.abc import Callable, Iterator
from numbers import Integral, Real
from typing import Any

import torch
from torchvision import transforms as v1
from torchvision.transforms import v2

from stoker.ops import geometry
from stoker.plan.plan import Transform

_PILLOW_FILTERS = {2: "bilinear", 3: "bicubic"}
_MAX_SIDE = 1 << 16

# Each output value depends only on the level and the channel of its input.
_VALUE_STEPS = (
    *(v1.ToTensor, v1.PILToTensor, v1.ConvertImageDtype, v1.Normalize),
    *(v2.ToTensor, v2.PILToTensor, v2.ConvertImageDtype, v2.Normalize),
    *(v2.ToImage, v2.ToDtype, v2.ToPureTensor, v2.Identity),
)


class NotNative(Exception):
    """A step has to run in Python. The message says why."""


def flatten(transform: Any) -> Iterator[Transform]:
    """The steps of a transform, or of a list of them, with compositions opened up."""
    if transform is None:
        return
    if isinstance(transform, list | tuple) or _is_plain(transform, torch.nn.Sequential):
        for step in transform:
            yield from flatten(step)
    elif _is_plain(transform, v1.Compose, v2.Compose):
        yield from flatten(list(transform.transforms))
    elif callable(transform):
        yield transform
    else:
        raise TypeError(f"a transform must be a callable or a list of them, not {transform!r}")


def is_value_step(step: Any) -> bool:
    if not _is_plain(step, *_VALUE_STEPS):
        return False
    if isinstance(step, v1.Normalize | v2.Normalize):
        return _is_per_channel(step.mean) and _is_per_channel(step.std)
    return True


def to_op(step: Any) -> geometry.Op:
    """Raises NotNative unless the op reproduces the step."""
    if _is_plain(step, *_TRANSLATORS):
        return _TRANSLATORS[type(step)](step)
    known = (*_TRANSLATORS, *_VALUE_STEPS)
    if _is_plain(step, *known):
        raise NotNative("its mean or std is not one number for each channel")
    if type(step) in known:
        raise NotNative("it has hooks or replaced methods")
    if isinstance(step, known):
        raise NotNative("it is a subclass, which may behave differently")
    raise NotNative("there is no native op for it")


def _is_plain(step: Any, *kinds: type) -> bool:
    """Exactly of one of these types, and not customised."""
    if type(step) not in kinds:
        return False
    own = vars(step)
    hooked = own.get("_forward_hooks") or own.get("_forward_pre_hooks")
    return not hooked and not any(callable(getattr(type(step), name, None)) for name in own)


def _is_per_channel(values: Any) -> bool:
    try:
        return torch.as_tensor(values).shape in ((), (1,), (3,), (1, 1, 1), (3, 1, 1))
    except (TypeError, ValueError, RuntimeError):
        return False


def _interpolation(step: Any) -> str:
    mode = getattr(step.interpolation, "value", step.interpolation)
    name = _PILLOW_FILTERS.get(mode, mode)
    if name not in _PILLOW_FILTERS.values():
        raise NotNative(f"its interpolation is {name!r}; bilinear and bicubic are native")
    return str(name)


def _side(value: Any) -> int:
    if not isinstance(value, Integral) or not 0 < int(value) <= _MAX_SIDE:
        raise NotNative(f"a size of {value!r} is not a whole number from 1 to {_MAX_SIDE}")
    return int(value)


def _sides(size: Any) -> list[int]:
    sides = [_side(side) for side in (size if isinstance(size, list | tuple) else [size])]
    if len(sides) not in (1, 2):
        raise NotNative(f"a size of {size!r} does not have one or two sides")
    return sides


def _size(size: Any) -> geometry.Size:
    sides = _sides(size)
    return sides[0], sides[-1]


def _bounds(pair: Any) -> tuple[float, float]:
    if len(pair) != 2 or not all(isinstance(value, Real) for value in pair):
        raise NotNative(f"{pair!r} is not a pair of numbers")
    if not 0 <= pair[0] <= pair[1] < math.inf:
        raise NotNative(f"{pair!r} is not a rising range of positive numbers")
    return float(pair[0]), float(pair[1])


def _random_resized_crop(step: Any) -> geometry.Op:
    ratio = _bounds(step.ratio)
    if ratio[0] == 0:
        raise NotNative("its ratio starts at zero")
    return geometry.RandomResizedCrop(
        _size(step.size), _bounds(step.scale), ratio, _interpolation(step)
    )


def _resize(step: Any) -> geometry.Op:
    longest = None if step.max_size is None else _side(step.max_size)
    sides = [] if step.size is None else _sides(step.size)
    if len(sides) == 2 and longest is None:
        return geometry.Resize(_size(sides), _interpolation(step))
    if len(sides) == 1 and (longest is None or longest > sides[0]):
        return geometry.ResizeShorterSide(sides[0], longest, _interpolation(step))
    if not sides and longest is not None:
        return geometry.ResizeShorterSide(None, longest, _interpolation(step))
    raise NotNative("its size and max_size do not go together")


def _center_crop(step: Any) -> geometry.Op:
    return geometry.CenterCrop(_size(step.size))


def _horizontal_flip(step: Any) -> geometry.Op:
    return geometry.RandomFlip(horizontal=True, p=float(step.p))


def _vertical_flip(step: Any) -> geometry.Op:
    return geometry.RandomFlip(horizontal=False, p=float(step.p))


_TRANSLATORS: dict[type, Callable[[Any], geometry.Op]] = {
    getattr(version, name): translator
    for version in (v1, v2)
    for name, translator in {
        "RandomResizedCrop": _random_resized_crop,
        "Resize": _resize,
        "CenterCrop": _center_crop,
        "RandomHorizontalFlip": _horizontal_flip,
        "RandomVerticalFlip": _vertical_flip,
    }.items()
}

"""Reads the settings of a step, and refuses those that the core does not reproduce."""

import math
import operator
import sys
from collections.abc import Sequence
from functools import partial, partialmethod
from numbers import Integral, Real
from types import FunctionType
from typing import Any

from torchvision.transforms import functional, v2

from stoker._transforms.native import Filters, Interval, Size
from stoker._transforms.plan.plan import NotNative

MAX_SIDE = 1 << 16
RESIZE_FILTERS = ("nearest", "lanczos", "bilinear", "bicubic", "box", "hamming")  # Pillow's order
WARP_FILTERS = ("nearest", "bilinear", "bicubic")

# This is far beyond any useful setting, and small enough that nothing overflows in the core.
_LARGEST = 1e6

_LIBRARIES = ("torchvision.", "timm.")
_FUNCTIONALS = (functional, v2.functional)
_OWN_PACKAGES = ("torch", "torchvision", "timm", "stoker")  # Lazy images put in stoker's hooks.
_MOCKS = "unittest.mock"
# By class or module: its members when it was last examined, and whether any of them was foreign.
_examined: dict[Any, tuple[Sequence[Any], bool]] = {}


def is_untouched(step: Any) -> bool:
    """Whether an object behaves as its class says: no hooks, and no replaced methods."""
    own = vars(step)
    hooked = own.get("_forward_hooks") or own.get("_forward_pre_hooks")
    shadowed = any(callable(getattr(type(step), name, None)) for name in own)
    return not (hooked or shadowed or _is_patched(type(step)))


def _is_patched(kind: type) -> bool:
    """Whether code from elsewhere has been put on a library's class, or among its functionals."""
    classes = [base for base in kind.__mro__ if base.__module__.startswith(_LIBRARIES)]
    return bool(classes) and any(map(_has_foreign_code, (*classes, *_FUNCTIONALS)))


def _has_foreign_code(owner: Any) -> bool:
    members = [*vars(owner).values()]
    known, answer = _examined.get(owner, ((), False))
    if len(known) != len(members) or not all(map(operator.is_, known, members)):
        _examined[owner] = members, (answer := any(map(_is_foreign, members)))
    return answer


def _is_foreign(member: Any) -> bool:
    """A function is judged by its globals, since `functools.wraps` copies its `__module__`."""
    function = member.__func__ if isinstance(member, staticmethod | classmethod) else member
    if not isinstance(function, FunctionType):
        return isinstance(member, partial | partialmethod) or type(member).__module__ == _MOCKS
    package = str(function.__globals__.get("__name__")).partition(".")[0]
    return package not in _OWN_PACKAGES and package not in sys.stdlib_module_names


def is_plain(step: Any, *kinds: type) -> bool:
    """Whether a step is exactly one of these classes, and behaves as that class says."""
    return type(step) in kinds and is_untouched(step)


def number(value: Any, low: float = -_LARGEST, high: float = _LARGEST) -> float:
    if not isinstance(value, Real) or not low <= float(value) <= high:
        raise NotNative(f"{value!r} is not a number from {low:g} to {high:g}")
    return float(value)


def positive(value: Any) -> float:
    return number(value, 1 / _LARGEST)


def whole(value: Any, low: int, high: int = MAX_SIDE) -> int:
    if not isinstance(value, Integral) or not low <= int(value) <= high:
        raise NotNative(f"{value!r} is not a whole number from {low} to {high}")
    return int(value)


def probability(value: Any) -> float:
    return min(max(number(value), 0.0), 1.0)


def pair(values: Any) -> tuple[float, float]:
    if not isinstance(values, list | tuple) or len(values) != 2:
        raise NotNative(f"{values!r} is not a pair of numbers")
    return number(values[0]), number(values[1])


def interval(values: Any, low: float = -_LARGEST, high: float = _LARGEST) -> Interval:
    first, last = pair(values)
    if not low <= first <= last <= high:
        raise NotNative(f"{values!r} is not a rising range from {low:g} to {high:g}")
    return first, last


def positive_interval(values: Any) -> Interval:
    return interval(values, 1 / _LARGEST)


def weights(values: Any, count: int) -> tuple[float, ...]:
    result = tuple(number(value, 0, math.inf) for value in values)
    if len(result) != count or not 0 < sum(result) < math.inf:
        raise NotNative(f"{values!r} is not one weight for each of {count} choices")
    return result


def sides(value: Any) -> list[int]:
    result = [whole(side, 1) for side in (value if isinstance(value, list | tuple) else [value])]
    if len(result) not in (1, 2):
        raise NotNative(f"a size of {value!r} does not have one or two sides")
    return result


def size(value: Any) -> Size:
    result = sides(value)
    return result[0], result[-1]


def filter_name(mode: Any, allowed: Filters = RESIZE_FILTERS) -> str:
    """Returns the core's name for a filter given as a name, InterpolationMode or Pillow number."""
    name = getattr(mode, "value", mode)
    name = dict(enumerate(RESIZE_FILTERS)).get(name, name) if isinstance(name, int) else name
    name = "nearest" if name == "nearest-exact" else name  # For Pillow they are one.
    if name not in allowed:
        raise NotNative(f"its interpolation is {name!r}; use one of {', '.join(allowed)}")
    return str(name)


def filters(modes: Any, allowed: Filters = RESIZE_FILTERS) -> Filters:
    """Returns the names of the filters to choose from, given one mode or several."""
    options = modes if isinstance(modes, list | tuple) and modes else [modes]
    return tuple(filter_name(mode, allowed) for mode in options)

"""Conversion of an image to a tensor, and normalising, in the pass that makes its pixels.

Any chain of casts, scaling and normalising gives one value for each of a channel's 256 levels. The
table of those values is made by running the user's own transforms on an image of all levels, so
the values are torchvision's whatever its arithmetic is.
"""

from collections.abc import Callable, Hashable, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from PIL import Image

from stoker import _core
from stoker._transforms.lazy import recipe
from stoker._transforms.lazy.image import node_of
from stoker._transforms.lazy.recipe import CHANNELS, Node
from stoker._transforms.lazy.state import Unrecorded, thread
from stoker._transforms.lazy.torchvision import OVERRIDES, are_torch_calls_watched, library_class
from stoker._transforms.native import Normalising, Table, View

Steps = Sequence[Callable[[Any], Any]]

FLOATS = (torch.float32, torch.float16, torch.bfloat16, torch.float64)
_PLAIN_NUMBERS = {int, float, np.float64}
_MAX_FORMS = 256

TO_TENSOR = {
    *("v1.ToTensor", "v1.PILToTensor", "v2.ToTensor", "v2.PILToTensor", "v2.ToImage"),
    *("timm.MaybeToTensor", "timm.MaybePILToTensor"),
}


def is_plain(transform: Any) -> bool:
    """Returns whether a transform has no hooks, and none of its class's methods replaced."""
    fields = transform.__dict__
    if fields.get("_forward_hooks") or fields.get("_forward_pre_hooks"):
        return False
    is_disjoint: bool = fields.keys().isdisjoint(OVERRIDES)
    return is_disjoint


def per_channel(values: Any) -> tuple[float, ...] | None:
    if type(values) is not tuple and type(values) is not list:
        if isinstance(values, (int, float)):
            return (values,)
        if not isinstance(values, (torch.Tensor, np.ndarray)) or values.ndim != 1:
            return None
        values = () if getattr(values, "requires_grad", False) else values.tolist()
    if len(values) in (1, 3) and _PLAIN_NUMBERS.issuperset(map(type, values)):
        return tuple(values)
    return None


def _settings(transform: Any) -> Hashable | None:
    """Returns all that decides what a transform makes of each level, or None if it is not such."""
    name = library_class(transform.__class__)
    if not name or not is_plain(transform):
        return None
    if name in TO_TENSOR or name == "v2.ToPureTensor":
        return name
    if name in ("v1.Normalize", "v2.Normalize"):
        mean, std = per_channel(transform.mean), per_channel(transform.std)
        return mean and std and (name, mean, std, transform.inplace)
    if name[3:] in ("ToDtype", "ConvertImageDtype") and transform.dtype in FLOATS:
        return name, transform.dtype, transform.__dict__.get("scale")
    return None


class Form(NamedTuple):
    """The tensor that some steps make of an image."""

    kind: str  # for the run-time check
    output: _core.Output
    dtype: torch.dtype
    channels_last: bool
    subclass: Any  # None for a plain tensor


_forms: dict[Hashable, Form | None] = {}


def form_of(
    key: Hashable, steps: Steps, mode: str, numbers: Callable[[], Sequence[Any]] = tuple
) -> Form | None:
    """Returns what steps make of a PIL image, or None if they fail. `key` stands for all of them.

    `numbers` returns the mean and the deviation by which they normalise, if they do.
    """
    key = key, mode, torch.get_default_dtype()
    if key not in _forms:
        if len(_forms) >= _MAX_FORMS:
            _forms.clear()
        _forms[key] = _find_form(steps, mode, numbers())
    return _forms[key]


def _find_form(steps: Steps, mode: str, numbers: Sequence[Any]) -> Form | None:
    channels = CHANNELS[mode]
    try:
        with Unrecorded():
            levels = Image.frombytes("P" if mode == "P" else "L", (16, 16), bytes(range(256)))
            result = _apply(steps, levels.convert(mode))
    except Exception:  # The steps raise it again on the real image.
        return None
    values = result.as_subclass(torch.Tensor)
    if values.shape != (channels, 16, 16) or values.device.type != "cpu":
        return None
    channels_last = values.stride(0) == 1 and channels > 1
    table = None
    if values.dtype != torch.uint8:
        guess = Normalising(*(((per_channel(each) or ()) * 3)[:3] for each in numbers))
        items = values.expand(3, 16, 16).contiguous().view(torch.uint8)
        table = Table(items.numpy().tobytes(), guess)
    output = View((), channels, values.dtype, table, Normalising(), channels_last).output()
    subclass = None if type(result) is torch.Tensor else type(result)
    kind = " and ".join(getattr(step, "__name__", type(step).__name__) for step in steps)
    return Form(f"{kind} of {mode}", output, values.dtype, channels_last, subclass)


def _normalising(transforms: Steps) -> Sequence[Any]:
    found: list[Any] = [each for each in transforms if hasattr(each, "std")]
    return (found[-1].mean, found[-1].std) if found else ()


def _apply(steps: Steps, value: Any) -> Any:
    for step in steps:
        value = step(value)
    return value


def _convert(node: Node, steps: Steps, settings: Hashable) -> torch.Tensor | None:
    """Returns what `steps` make of an image, or None if they have to be run."""
    form = form_of(settings, steps, node.mode, lambda: _normalising(steps))
    return form and _render(node, form, steps)


def empty_tensor(node: Node, form: Form) -> torch.Tensor:
    """Returns C x H x W memory for a node's image, which is in the batch if that can be."""
    (width, height), channels = node.size, CHANNELS[node.mode]
    shape, allocate = (channels, height, width), node.lazy.allocate
    tensor = allocate(shape, form.dtype, form.channels_last) if allocate else None
    if tensor is not None:
        return tensor
    strides = (1, width * channels, channels) if form.channels_last else (height * width, width, 1)
    return torch.empty_strided(shape, strides, dtype=form.dtype)


def _render(node: Node, form: Form, steps: Steps) -> torch.Tensor | None:
    tensor = empty_tensor(node, form)
    if not recipe.render(node, form.output, tensor.data_ptr(), tensor.nbytes):
        return None
    if recipe.needs_check(node, form.kind):
        with Unrecorded():
            expected: torch.Tensor = _apply(steps, recipe.replay(node))
        is_equal = is_same(tensor, expected)
        recipe.record_check(node, form.kind, is_equal)
        if not is_equal:
            return expected
    return tensor if form.subclass is None else tensor.as_subclass(form.subclass)


def is_same(one: torch.Tensor, other: torch.Tensor) -> bool:
    if (one.shape, one.dtype) != (other.shape, other.dtype):
        return False
    return torch.equal(one.flatten().view(torch.uint8), other.flatten().view(torch.uint8))


def to_tensor(original: Callable[[Any], torch.Tensor], pic: Any) -> torch.Tensor | None:
    """Stands in for `to_tensor` or `pil_to_tensor`."""
    node = None if are_torch_calls_watched() else node_of(pic, or_snapshot=True, modes=CHANNELS)
    return None if node is None else _convert(node, (original,), original)


def convert(node: Node, transforms: Steps) -> tuple[torch.Tensor | None, int]:
    """Makes the tensor with as many of the transforms as can be joined, and says how many."""
    found = []
    for transform in transforms:
        settings = _settings(transform)
        if settings is None:
            break
        found.append(settings)
    return _convert(node, transforms[: len(found)], tuple(found)), len(found)


def normalize(
    original: Callable[..., torch.Tensor], image: Any, mean: Any, std: Any, inplace: Any = False
) -> torch.Tensor | None:
    """Normalises a tensor that already exists in one pass, where torchvision takes up to three."""
    lazy = thread.lazy
    if lazy is None or inplace or type(image) is not torch.Tensor or image.ndim != 3:
        return None
    if image.dtype is not torch.float32 or not image.is_cpu or image.requires_grad:
        return None
    if image.layout is not torch.strided or image.is_neg() or not image.numel():
        return None
    if are_torch_calls_watched():
        return None
    means, stds = per_channel(mean), per_channel(std)
    channels, height, width = image.shape
    shape = channels, height, width
    if not means or not stds or channels not in (1, 3) or max(len(means), len(stds)) > channels:
        return None
    means, stds = (means * 3)[:channels], (stds * 3)[:channels]
    if not all(1e-30 < abs(value) < 1e30 for value in stds):
        return None
    channels_last = not image.is_contiguous()
    if channels_last and image.stride() != (1, width * channels, channels):
        return None
    result = lazy.allocate(shape, image.dtype, channels_last) if lazy.allocate else None
    if result is None:
        result = torch.empty_like(image)
    _core.normalize(
        lazy.context.simd,
        image.data_ptr(),
        result.data_ptr(),
        height * width,
        channels,
        channels_last,
        means,
        stds,
    )
    if original.__module__ not in lazy.checked_kinds:
        expected = original(image, mean, std)
        if not is_same(result.nan_to_num(), expected.nan_to_num()):
            lazy.turn_off("normalize")
            return expected
        lazy.checked_kinds.add(original.__module__)
    return result

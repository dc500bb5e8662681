"""Defers the work that a v2 Compose does on tensors, such as masks and the results of `ToImage`.

A tensor cannot be lazy as a PIL image is, since any code can reach its memory. But between two of
torchvision's transforms in a Compose, no other code sees it. There it is a **placeholder**: a
tensor on the meta device with the right class, shape, strides and type, which holds a recipe. The
transforms run their own code on it and draw their own numbers, and only their kernels are recorded.
Placeholders get their values before any other transform, and at the end.
"""

import inspect
import sys
from collections.abc import Callable, Hashable, Sequence
from functools import cache, partial
from itertools import groupby
from operator import methodcaller
from types import FunctionType
from typing import Any, NamedTuple

import torch
from PIL import Image
from torch.utils._pytree import tree_flatten, tree_unflatten
from torchvision import tv_tensors

from stoker._transforms.lazy import pillow, recipe, tensors
from stoker._transforms.lazy.image import fits, node_of
from stoker._transforms.lazy.recipe import CHANNELS, Node
from stoker._transforms.lazy.state import Unrecorded, thread
from stoker._transforms.lazy.torchvision import is_torch_as_usual, library_class
from stoker._transforms.native import BLACK_BORDER, Op, ops, params

_MOVES = {
    *("v2.Resize", "v2.RandomResize", "v2.RandomShortestSize", "v2.ScaleJitter", "v2.Pad"),
    *("v2.RandomResizedCrop", "v2.RandomCrop", "v2.CenterCrop"),
    *("v2.RandomHorizontalFlip", "v2.RandomVerticalFlip"),
}
_TO_TENSOR = {"v2.ToImage": "to_image", "v2.PILToTensor": "pil_to_tensor"}
_RECORDED = {*_MOVES, *_TO_TENSOR, "v2.ToDtype", "v2.Normalize", "v2.ToPureTensor"}
_CLASSES = (torch.Tensor, tv_tensors.Image, tv_tensors.Mask)
_LABEL_TYPES = (torch.int64, torch.int32)
_LEAST_CAST = 1 << 14  # torch is as quick for a tensor with fewer items.


class _NotRecorded(Exception):
    pass


# It raises its own errors for bad settings, and another release may lack a helper used here.
_LEFT_TO_TORCHVISION = (_NotRecorded, TypeError, ValueError, AttributeError)


def _require(condition: object) -> None:
    if not condition:
        raise _NotRecorded


def _functional() -> Any:
    return sys.modules["torchvision.transforms.v2.functional"]


class _Recipe(NamedTuple):
    """A tensor that has yet to be made: moved pixels, and then a new value for each level."""

    node: Node  # Replaying it gives the moved tensor.
    cls: Any
    dtype: torch.dtype
    strides: tuple[int, int, int]  # of channels, rows and columns, as torch would make them
    ndim: int
    start: tuple[Any, torch.dtype]  # the class and the type of the moved tensor
    level_steps: tuple[Callable[[Any], Any], ...] = ()
    key: tuple[Hashable, ...] = ()  # It stands for the level steps.
    numbers: Sequence[Any] = ()  # the mean and the deviation, if they normalise

    @property
    def shape(self) -> tuple[int, int, int]:
        return CHANNELS[self.node.mode], self.node.size[1], self.node.size[0]

    @property
    def channels_last(self) -> bool:
        return self.node.mode == "RGB" and self.strides[0] == 1

    @property
    def is_dense(self) -> bool:
        skipped = int(self.node.mode != "RGB")
        return self.strides[skipped:] == _dense(self.node, self.channels_last)[skipped:]


def _dense(node: Node, channels_last: bool) -> tuple[int, int, int]:
    width, height = node.size
    return (1, 3 * width, 3) if channels_last else (height * width, width, 1)


def _of_tensor(tensor: Any, takes_labels: bool = False) -> _Recipe:
    """Starts from an existing tensor, which must not change until the result has been made."""
    cls, lazy = type(tensor), thread.lazy
    assert lazy is not None
    _require(cls in _CLASSES)
    plain = tensor.as_subclass(torch.Tensor)
    dtype, ndim = plain.dtype, plain.ndim
    _require(plain.is_cpu and plain.layout is torch.strided and not plain.is_nested)
    _require(dtype is torch.uint8 or (takes_labels and dtype in _LABEL_TYPES))
    _require(ndim == 3 or (ndim == 2 and cls is tv_tensors.Mask))
    planes = plain if ndim == 3 else plain[None]
    (channels, height, width), strides = planes.shape, planes.stride()
    _require(channels in (1, 3) and min(height, width) > 1 and fits(width, height))
    _require(strides[1] > strides[2] == (3 if channels == 3 and strides[0] == 1 else 1))
    _require(channels == 1 or strides[0] > strides[1] or strides[::2] == (1, 3))
    if dtype is not torch.uint8:
        low, high = planes.aminmax()
        _require(int(low) >= 0 and int(high) <= 255)
        planes = planes.to(torch.uint8)
    node = Node.of_array(lazy, planes.numpy().transpose(1, 2, 0)).child()
    node.add("reading a tensor", None, (lambda _: tensor,))
    return _Recipe(node, cls, dtype, strides, ndim, (cls, dtype))


def _of_image(image: Any, conversion: str) -> _Recipe:
    parent = node_of(image, modes=CHANNELS)
    if parent is None or min(parent.size) < 2:
        raise _NotRecorded
    node = parent.child()
    node.add(conversion, None, (getattr(_functional(), conversion),))
    cls = tv_tensors.Image if conversion == "to_image" else torch.Tensor
    strides = _dense(node, node.mode == "RGB")
    return _Recipe(node, cls, torch.uint8, strides, 3, (cls, torch.uint8))


# The kernels of v2. Each has the arguments of its namesake.


def _moved(
    source: _Recipe, kind: str, op: Op, size: tuple[int, int], call: Any, channels_last: bool
) -> _Recipe:
    _require(not source.level_steps and min(size) > 1 and fits(*size))
    node = source.node.child()
    layout = f"{'interleaved' if source.channels_last else 'planar'}, {source.is_dense}"
    node.add(f"v2's {kind} of a {source.cls.__name__} ({layout})", op, (call,))
    node.size = size
    return source._replace(node=node, strides=_dense(node, channels_last))


def _flip(source: _Recipe, name: str) -> _Recipe:
    op, call = ops.Flip(name == "horizontal_flip", None), getattr(_functional(), name)
    return _moved(source, name, op, source.node.size, call, source.channels_last)


def _resize(
    source: _Recipe,
    size: Any,
    interpolation: Any = Image.Resampling.BILINEAR,
    max_size: Any = None,
    antialias: Any = True,
) -> _Recipe:
    geometry = _functional()._geometry
    name = geometry._check_interpolation(interpolation).value
    # torch's nearest-exact rounds by the size and the layout of the tensor.
    _require(name != "nearest-exact")
    if source.cls is tv_tensors.Mask:
        name = "nearest"
    _require(name in ("nearest", "bilinear", "bicubic"))
    _require(
        name == "nearest"
        or geometry._do_native_uint8_resize_on_cpu(geometry.InterpolationMode(name))
    )
    height, width = geometry._compute_resized_output_size(source.shape[1:], size, max_size)
    _require(type(height) is type(width) is int)
    if (width, height) == source.node.size:
        _require(any(link.ops or link.file for link in source.node.chain()))  # or else it is a view
        return source
    _require(min(width, height) > 1 and fits(width, height))
    resampling = "torch" if antialias else "torch-no-antialias"
    settings = {"size": [height, width], "interpolation": interpolation, "antialias": antialias}
    op, call = (
        ops.Resize((height, width), name, resampling),
        partial(_functional().resize, **settings),
    )
    kind, channels_last = f"{name} resize ({resampling})", source.channels_last and source.is_dense
    return _moved(source, kind, op, (width, height), call, channels_last)


def _crop(source: _Recipe, top: Any, left: Any, height: Any, width: Any) -> _Recipe:
    _require(type(top) is type(left) is type(height) is type(width) is int)
    _require(
        0 <= left < left + width <= source.shape[2] and 0 <= top < top + height <= source.shape[1]
    )
    op = ops.Crop(top, left, (height, width), BLACK_BORDER)
    call = partial(_functional().crop, top=top, left=left, height=height, width=width)
    result = _moved(source, "crop", op, (width, height), call, False)
    result.node.window = width * height
    return result._replace(strides=source.strides)  # A crop is a view.


def _center_crop(source: _Recipe, output_size: Any) -> _Recipe:
    (height, width), (_, full_height, full_width) = output_size, source.shape
    top, left = round((full_height - height) / 2), round((full_width - width) / 2)
    return _crop(source, top, left, height, width)


def _resized_crop(
    source: _Recipe, top: Any, left: Any, height: Any, width: Any, **rest: Any
) -> _Recipe:
    _require(list(rest["size"]) != [height, width])
    if source.cls is tv_tensors.Mask:
        rest["interpolation"] = Image.Resampling.NEAREST
    return _resize(_crop(source, top, left, height, width), **rest)


def _pad(
    source: _Recipe, padding: Any, fill: Any = None, padding_mode: Any = "constant"
) -> _Recipe:
    sides = tuple(padding) if isinstance(padding, (tuple, list)) else (padding,)
    _require(padding_mode == "constant" and all(type(side) is int for side in sides))
    margins = pillow.margins_of(sides[0] if len(sides) == 1 else sides)
    is_list = isinstance(fill, (tuple, list))
    levels = list(fill) if is_list else [fill or 0]
    _require(
        len(levels) in (1, source.shape[0]) and not (is_list and source.cls is tv_tensors.Mask)
    )
    if margins is None or not any(margins) or not all(each in range(256) for each in levels):
        raise _NotRecorded
    left, top, right, bottom = margins
    size = source.shape[2] + left + right, source.shape[1] + top + bottom
    _require(fits(*size))
    op = ops.Pad(margins, params.Border("constant", tuple(map(int, levels * 3))[:3]))
    call = partial(_functional().pad, padding=list(margins), fill=fill)
    return _moved(source, "pad", op, size, call, False)


def _with_level_step(source: _Recipe, function: Any, key: Hashable, **settings: Any) -> _Recipe:
    step: Any = partial(function, **settings)
    step.__name__ = function.__name__
    return source._replace(
        strides=_dense(source.node, source.channels_last),
        level_steps=(*source.level_steps, step),
        key=(*source.key, (function, key)),
    )


def _cast(source: _Recipe, function: Any, dtype: Any, **settings: Any) -> _Recipe:
    _require(dtype in tensors.FLOATS or dtype in _LABEL_TYPES)
    key = dtype, *((name, bool(value)) for name, value in settings.items())
    return _with_level_step(source, function, key, dtype=dtype, **settings)._replace(dtype=dtype)


def _to_dtype(source: _Recipe, dtype: Any, scale: Any = False) -> _Recipe:
    if dtype is source.dtype:
        return source
    _require(source.dtype not in tensors.FLOATS or dtype in tensors.FLOATS)
    return _cast(source, _functional().to_dtype, dtype, scale=scale)


def _normalize(source: _Recipe, mean: Any, std: Any, inplace: Any = False) -> _Recipe:
    numbers = tensors.per_channel(mean), tensors.per_channel(std)
    _require(source.dtype in tensors.FLOATS and source.ndim == 3)
    _require(all(each and len(each) in (1, source.shape[0]) for each in numbers) and all(std))
    settings = {"mean": list(mean), "std": list(std)}
    result = _with_level_step(source, _functional().normalize, numbers, **settings)
    return result._replace(numbers=numbers)


def _as_class(source: _Recipe, cls: Any) -> _Recipe:
    """Gives the tensor another class, by which later kernels are chosen."""
    step: Any = methodcaller("as_subclass", cls)
    if source.level_steps:
        steps, key = (*source.level_steps, step), (*source.key, cls)
        return source._replace(cls=cls, level_steps=steps, key=key)
    node = source.node.child()
    node.add("changing a tensor's class", None, (step,))
    return source._replace(node=node, cls=cls, start=(cls, source.dtype))


_KERNELS: dict[str, Callable[..., _Recipe]] = {
    "horizontal_flip": partial(_flip, name="horizontal_flip"),
    "vertical_flip": partial(_flip, name="vertical_flip"),
    "resize": _resize,
    "crop": _crop,
    "center_crop": _center_crop,
    "resized_crop": _resized_crop,
    "pad": _pad,
    "to_dtype": _to_dtype,
    "normalize": _normalize,
}


# From a recipe to a tensor


def _as_start(image: Image.Image, start: tuple[Any, torch.dtype], channels_last: bool) -> Any:
    """Returns a PIL image as a tensor of the kind that a recipe's level steps are given."""
    planes = torch.frombuffer(bytearray(image.tobytes()), dtype=torch.uint8)
    planes = planes.view(image.height, image.width, -1).permute(2, 0, 1).to(start[1])
    return (planes if channels_last else planes.contiguous()).as_subclass(start[0])


def _replayed(source: _Recipe) -> torch.Tensor:
    tensor: torch.Tensor = recipe.replay(source.node)
    with Unrecorded():
        for step in source.level_steps:
            tensor = step(tensor)
    return tensor


def _made(source: _Recipe) -> torch.Tensor:
    node, start, is_last = source.node, source.start, source.channels_last
    steps: tensors.Steps = (
        partial(_as_start, start=start, channels_last=is_last),
        *source.level_steps,
    )
    form = tensors.form_of((start, is_last, source.key), steps, node.mode, lambda: source.numbers)
    if form is None:
        return _replayed(source)
    tensor = tensors.empty_tensor(node, form)
    if not recipe.render(node, form.output, tensor.data_ptr(), tensor.nbytes):
        return _replayed(source)
    if not source.is_dense:  # Later steps may round by the layout, so a view's is kept.
        extent = 1 + sum(
            (n - 1) * step for n, step in zip(source.shape, source.strides, strict=True)
        )
        tensor = tensor.new_zeros(extent).as_strided(source.shape, source.strides).copy_(tensor)
    tensor = tensor if source.ndim == 3 else tensor[0]
    if recipe.needs_check(node, form.kind):
        expected = _replayed(source)
        plain = expected.as_subclass(torch.Tensor)
        is_equal = tensors.is_same(tensor, plain) and _strides(tensor) == _strides(plain)
        recipe.record_check(node, form.kind, is_equal)
        if not is_equal:
            return expected
    return tensor if source.cls is torch.Tensor else tensor.as_subclass(source.cls)


def _strides(tensor: torch.Tensor) -> list[int]:
    return [step for step, side in zip(tensor.stride(), tensor.shape, strict=True) if side > 1]


# Running a Compose


def _placeholder(source: _Recipe) -> torch.Tensor:
    shape = source.shape[-source.ndim :]
    tensor: torch.Tensor = torch.empty(shape, dtype=source.dtype, device="meta").as_subclass(
        source.cls
    )
    vars(tensor)["_stoker_recipe"] = source
    return tensor


def _recipe_in(value: Any) -> _Recipe | None:
    return vars(value).get("_stoker_recipe") if type(value) in _CLASSES else None


def _real(value: Any) -> Any:
    source = _recipe_in(value)
    return value if source is None else _made(source)


def _call_kernel(function: Any, value: Any, *arguments: Any, **named: Any) -> Any:
    name, source = function.__name__, _recipe_in(value)
    _require(name in _KERNELS)
    if name == "normalize" and type(value) is tv_tensors.Mask:
        return value
    if source is None:
        # Cropping a tensor that exists costs nothing, and gives a view of it.
        _require(name not in ("crop", "center_crop"))
        source = _of_tensor(value, takes_labels=name == "resize" and type(value) is tv_tensors.Mask)
        _require(name != "to_dtype" or named["dtype"] is not source.dtype)
    return _placeholder(_KERNELS[name](source, *arguments, **named))


def _transform(own: Any, recording: Any, name: str, value: Any, drawn: Any) -> Any:
    """Stands in for the method `transform`, which applies what was drawn to one input."""
    source = _recipe_in(value)
    try:
        if thread.lazy is None:  # The run-time check has failed since the Compose began.
            pass
        elif name in _TO_TENSOR:
            if source is None:
                return _placeholder(_of_image(value, _TO_TENSOR[name]))
            return _placeholder(_as_class(source, tv_tensors.Image))
        elif name == "v2.ToPureTensor":
            if source is not None and source.ndim == 3:  # Only a Mask may have two dimensions.
                return _placeholder(_as_class(source, torch.Tensor))
        elif type(value) in _CLASSES:
            result = type(own).transform(recording, value, drawn)
            _require(result is value or _recipe_in(result))
            return result
    except _LEFT_TO_TORCHVISION:
        pass
    return own.transform(_real(value), drawn)


def _recording(transform: Any) -> Any:
    """Returns a copy of a transform that records its kernels."""
    name = library_class(transform.__class__)
    inner, outer = (object.__new__(type(transform)) for _ in range(2))
    vars(inner).update(vars(transform), _call_kernel=_call_kernel)
    vars(outer).update(vars(transform), transform=partial(_transform, transform, inner, name))
    return outer


@cache
def _for_flat_inputs(forward: Any) -> FunctionType:
    """Returns a transform's own `forward`, less the flattening, which takes much of its time."""
    original = inspect.unwrap(forward)
    spared = {"tree_flatten": lambda flat: (flat, None), "tree_unflatten": lambda flat, _: flat}
    return FunctionType(original.__code__, original.__globals__ | spared)


def _is_recorded(transform: Any) -> bool:
    return library_class(transform.__class__) in _RECORDED and tensors.is_plain(transform)


def can_run(compose: Any) -> bool:
    """Returns whether `run` can take the place of this object's `forward`."""
    if thread.lazy is None or library_class(compose.__class__) != "v2.Compose":
        return False
    return type(compose.transforms) in (list, tuple) and bool(compose.transforms) and _is_usual()


def _is_usual() -> bool:
    return is_torch_as_usual() and not tv_tensors._torch_function_helpers._must_return_subclass()


def moves_a_tensor(transforms: Sequence[Any]) -> bool:
    """Returns whether v2 makes a tensor with the first transform, and moves its pixels next."""
    names = (library_class(each.__class__) for each in transforms)
    if next(names) not in _TO_TENSOR:
        return False
    return next((name for name in names if name != "v2.ToDtype"), "") in _MOVES and _is_usual()


def run(transforms: Sequence[Any], inputs: tuple[Any, ...]) -> Any:
    """Returns what a v2 Compose of the transforms does."""
    is_one = len(inputs) == 1
    for is_recorded, group in groupby(transforms, _is_recorded):
        for step in [partial(_run_recorded, list(group))] if is_recorded else group:
            outputs = step(*inputs)
            inputs = (outputs,) if is_one else outputs
    return outputs


def _run_recorded(transforms: list[Any], *inputs: Any) -> Any:
    given = inputs if len(inputs) > 1 else inputs[0]
    first, structure = tree_flatten(given)
    values = first
    for transform in transforms:
        values = _for_flat_inputs(type(transform).forward)(_recording(transform), values)
    return given if values is first else tree_unflatten(map(_real, values), structure)


# Single calls, whose results are made at once


def resize_mask(original: Any, mask: Any, *arguments: Any) -> torch.Tensor | None:
    """Stands in for v2's function of this name. torch's nearest filter is slow for one channel."""
    try:
        _require(type(mask) is torch.Tensor and _is_usual())
        source = _of_tensor(mask.as_subclass(tv_tensors.Mask), takes_labels=True)
        names = original.__code__.co_varnames[1:]  # Releases differ in their order.
        result = _resize(source, **dict(zip(names, arguments, strict=False)))
    except _LEFT_TO_TORCHVISION:
        return None
    return _made(_as_class(result, torch.Tensor))


def cast(
    original: Any, image: Any, dtype: Any = torch.float, scale: Any = None
) -> torch.Tensor | None:
    """Stands in for a function that makes floats of bytes, for which torch takes two passes."""
    try:
        _require(type(image) is torch.Tensor and image.numel() >= _LEAST_CAST)
        _require(dtype in tensors.FLOATS and _is_usual())
        settings = {} if scale is None else {"scale": scale}
        result = _cast(_of_tensor(image), original, dtype, **settings)
    except _NotRecorded:
        return None
    return _made(result)

"""Shortcuts through torchvision's most used transforms, for one PIL image.

With the pixel work deferred, most of a transform's time goes into making one-element tensors and
into dispatch. A shortcut takes the same numbers from torch's generator, with the same functions,
but into tensors that it reuses, and then makes the calls that the transform would end up making.

A shortcut returns None, before it draws anything, for settings that it does not cover. The first
few results of each are compared with the transform's own.
"""

import math
from collections.abc import Callable
from functools import lru_cache, partial
from typing import Any

import numpy as np
import torch
from PIL import Image

from stoker._transforms.lazy.image import node_of
from stoker._transforms.lazy.pillow import Result
from stoker._transforms.lazy.state import WorkerState, thread
from stoker._transforms.lazy.tensors import is_unmodified, library_class

_CHECKS = 6
_FILTERS = {"nearest": 0, "lanczos": 1, "bilinear": 2, "bicubic": 3, "box": 4, "hamming": 5}


class Draws:
    """Draws from torch's default generator, or from another, as torchvision does."""

    def __init__(self, generator: torch.Generator | None = None) -> None:
        def drawing(function: Callable[..., Any]) -> Callable[..., Any]:
            return function if generator is None else partial(function, generator=generator)

        real, integer, order = np.zeros(1, np.float32), np.zeros(1, np.int64), np.zeros(4, np.int64)
        self._real, self._integer, self._order = real.data, integer.data, order.data
        with torch.inference_mode(False):
            real_tensor = torch.from_numpy(real)
            self._uniform = drawing(real_tensor.uniform_)
            self._exp = real_tensor.exp_
            self._random = drawing(torch.from_numpy(integer).random_)
            self._permute = partial(drawing(torch.randperm), 4, out=torch.from_numpy(order))

    def uniform(self, low: float, high: float) -> float:
        self._uniform(low, high)
        return self._real[0]

    def exp_of_uniform(self, low: float, high: float) -> float:
        self._uniform(low, high)
        self._exp()
        return self._real[0]

    def below(self, end: int) -> int:
        self._random(0, end)
        return self._integer[0]

    def chance(self, probability: float) -> bool:
        self._uniform()
        return self._real[0] < _as_float32(probability)

    def order_of_four(self) -> list[int]:
        self._permute()
        return self._order.tolist()


@lru_cache(256)
def _as_float32(value: float) -> float:
    return float(np.float32(value))


@lru_cache(256)
def _logarithms(low: float, high: float) -> list[float]:
    return torch.log(torch.tensor((low, high))).tolist()


@lru_cache(64)
def _filter(interpolation: Any) -> int | None:
    if isinstance(interpolation, int):
        return interpolation if 0 <= interpolation <= 5 else None
    return _FILTERS.get(getattr(interpolation, "value", interpolation))


def _is_pair(value: Any, kind: Any = (int, float)) -> bool:
    if not isinstance(value, (tuple, list)) or len(value) != 2:
        return False
    return isinstance(value[0], kind) and isinstance(value[1], kind)


def _resized(image: Image.Image, size: tuple[int, int], resample: int) -> Image.Image:
    return image if image.size == size else image.resize(size, resample)


def _random_resized_crop(transform: Any, image: Image.Image, draws: Draws) -> Result:
    size, scale, ratio = transform.size, transform.scale, transform.ratio
    resample = _filter(transform.interpolation)
    if resample is None or transform.antialias is False:
        return None
    if not (_is_pair(size, int) and _is_pair(scale) and _is_pair(ratio)):
        return None
    stored = transform.__dict__.get("_log_ratio")  # v2 works it out in advance.
    low, high = _logarithms(*ratio) if stored is None else stored.tolist()
    full_width, full_height = image.size
    for _ in range(10):
        area = full_height * full_width * draws.uniform(*scale)
        aspect = draws.exp_of_uniform(low, high)
        width, height = round(math.sqrt(area * aspect)), round(math.sqrt(area / aspect))
        if 0 < width <= full_width and 0 < height <= full_height:
            top = draws.below(full_height - height + 1)
            left = draws.below(full_width - width + 1)
            break
    else:
        width, height = full_width, full_height
        if full_width / full_height < min(ratio):
            height = round(width / min(ratio))
        elif full_width / full_height > max(ratio):
            width = round(height * max(ratio))
        top, left = (full_height - height) // 2, (full_width - width) // 2
    window = image.crop((left, top, left + width, top + height))
    return _resized(window, (size[1], size[0]), resample)


def _resize(transform: Any, image: Image.Image, draws: Draws) -> Result:
    size, resample = transform.size, _filter(transform.interpolation)
    if resample is None or transform.antialias is False or transform.max_size is not None:
        return None
    if _is_pair(size, int):
        return _resized(image, (size[1], size[0]), resample)
    side = size[0] if isinstance(size, (tuple, list)) and len(size) == 1 else size
    if type(side) is not int:
        return None
    width, height = image.size
    if width <= height:
        return _resized(image, (side, int(side * height / width)), resample)
    return _resized(image, (int(side * width / height), side), resample)


def _center_crop(transform: Any, image: Image.Image, draws: Draws) -> Result:
    if not _is_pair(transform.size, int):
        return None
    (height, width), (full_width, full_height) = transform.size, image.size
    if width > full_width or height > full_height:
        return None
    left, top = round((full_width - width) / 2), round((full_height - height) / 2)
    return image.crop((left, top, left + width, top + height))


def _flip(method: Image.Transpose, transform: Any, image: Image.Image, draws: Draws) -> Result:
    if not isinstance(transform.p, (int, float)):
        return None
    return image.transpose(method) if draws.chance(transform.p) else image


@lru_cache(1)
def _on_pil() -> Any:
    from torchvision.transforms import _functional_pil

    return _functional_pil


_JITTERS = ("adjust_brightness", "adjust_contrast", "adjust_saturation", "adjust_hue")


def _color_jitter(transform: Any, image: Image.Image, draws: Draws) -> Result:
    ranges = transform.brightness, transform.contrast, transform.saturation, transform.hue
    order = draws.order_of_four()
    factors = [None if each is None else draws.uniform(each[0], each[1]) for each in ranges]
    functions = _on_pil()
    for index in order:
        if factors[index] is not None:
            image = getattr(functions, _JITTERS[index])(image, factors[index])
    return image


def _random_grayscale(transform: Any, image: Image.Image, draws: Draws) -> Result:
    if image.mode != "RGB" or not isinstance(transform.p, (int, float)):
        return None
    return _on_pil().to_grayscale(image, 3) if draws.chance(transform.p) else image


Shortcut = Callable[[Any, Image.Image, Draws], Result]
SHORTCUTS: dict[str, Shortcut] = {
    "RandomResizedCrop": _random_resized_crop,
    "Resize": _resize,
    "CenterCrop": _center_crop,
    "RandomHorizontalFlip": partial(_flip, Image.Transpose.FLIP_LEFT_RIGHT),
    "RandomVerticalFlip": partial(_flip, Image.Transpose.FLIP_TOP_BOTTOM),
    "ColorJitter": _color_jitter,
    "RandomGrayscale": _random_grayscale,
}


@lru_cache(1024)
def _shortcut_for(cls: type) -> Shortcut | None:
    return SHORTCUTS.get(library_class(cls)[3:])


def forward(original: Callable[..., Any], transform: Any, image: Any, /) -> Result:
    """Stands in for the `forward` of a transform, or of a base class of transforms."""
    lazy, cls = thread.lazy, type(transform)
    shortcut = _shortcut_for(cls)
    if shortcut is None or lazy is None or not isinstance(image, Image.Image):
        return None
    if not is_unmodified(transform) or torch.get_default_dtype() is not torch.float32:
        return None
    if torch._C._is_torch_function_mode_enabled():  # Tensors may then be made on another device.
        return None
    remaining = lazy.shortcut_checks.get(cls, _CHECKS)
    if remaining:
        return _compared(lazy, shortcut, original, transform, image) if remaining > 0 else None
    if lazy.draws is None:
        lazy.draws = Draws()
    return shortcut(transform, image, lazy.draws)


def _compared(
    lazy: WorkerState,
    shortcut: Shortcut,
    original: Callable[..., Any],
    transform: Any,
    image: Image.Image,
) -> Any:
    """Returns the transform's own result. If the shortcut's differs, it is never used."""
    generator = torch.Generator()
    generator.set_state(torch.get_rng_state())
    expected = original(transform, image)
    result = shortcut(transform, image, Draws(generator))
    if result is None:
        return expected
    cls = type(transform)
    has_drawn_alike = torch.equal(generator.get_state(), torch.get_rng_state())
    if not has_drawn_alike or (result is image) != (expected is image):
        lazy.shortcut_checks[cls] = -1
    elif result is not image:
        remaining = lazy.shortcut_checks.get(cls, _CHECKS)
        lazy.shortcut_checks[cls] = remaining - 1 if _is_same_image(result, expected) else -1
    return expected


def _is_same_image(one: Image.Image, other: Any) -> bool:
    if not isinstance(other, Image.Image) or (one.mode, one.size) != (other.mode, other.size):
        return False
    nodes = node_of(one), node_of(other)
    if nodes[0] is not None and nodes[1] is not None:
        chain, other_chain = nodes[0].chain(), nodes[1].chain()
        if chain[0] is other_chain[0]:
            return [node.op for node in chain] == [node.op for node in other_chain]
    return bool(np.asarray(one).tobytes() == np.asarray(other).tobytes())

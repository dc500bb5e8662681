"""Runs a Compose on a lazy image, with shortcuts through torchvision's most used transforms.

With the pixel work deferred, most of a transform's time goes into dispatch and into making
one-element tensors. A shortcut takes the same numbers from torch's generator, with the same
functions but into tensors that it reuses, and adds its calls straight to the recipe.

A shortcut returns False, before it draws anything, for settings that it does not cover. It is used
only once its first few results have been found equal to the transform's own.
"""

import math
from collections.abc import Callable
from functools import lru_cache, partial
from types import SimpleNamespace
from typing import Any

import numpy as np
import torch
from PIL import Image, ImageOps

from stoker._transforms.lazy import deferred, pillow, tensors, torchvision
from stoker._transforms.lazy.image import fits, node_of, result_of
from stoker._transforms.lazy.recipe import Node
from stoker._transforms.lazy.state import WorkerState, thread
from stoker._transforms.lazy.torchvision import library_class
from stoker._transforms.native import BLACK_BORDER

_CHECKS = 6
_FILTERS = {"nearest": 0, "lanczos": 1, "bilinear": 2, "bicubic": 3, "box": 4, "hamming": 5}


class Draws:
    """Draws from torch's default generator, or from another, as torchvision does."""

    def __init__(self, generator: torch.Generator | None = None) -> None:
        def drawing(function: Callable[..., Any]) -> Callable[..., Any]:
            return function if generator is None else partial(function, generator=generator)

        real, integer = np.zeros(1, np.float32), np.zeros(1, np.int64)
        self._real, self._integer = real.data, integer.data
        with torch.inference_mode(False):
            real_tensor = torch.from_numpy(real)
            self._uniform = drawing(real_tensor.uniform_)
            self._exp = real_tensor.exp_
            self._random = drawing(torch.from_numpy(integer).random_)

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

    def order_of_four(self) -> list[int]:
        """Returns `torch.randperm(4)`, which takes longer than its three draws."""
        order = [0, 1, 2, 3]
        for place in range(3):
            other = place + self.below(4 - place)
            order[place], order[other] = order[other], order[place]
        return order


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


class Run:
    """One value on its way through transforms.

    Attributes:
        value: What the last transform that was really called returned.
        node: The calls that shortcuts have made on that image since, if there are any.
    """

    __slots__ = ("draws", "lazy", "node", "value")

    def __init__(self, lazy: WorkerState, value: Any, draws: Draws) -> None:
        self.lazy, self.value, self.draws = lazy, value, draws
        self.node: Node | None = None

    def recording(self, loads: bool = False) -> Node | None:
        """Returns the node to add calls to, or None unless the value is a lazy image.

        A file that is still open counts only for a transform that `loads` it whatever it draws.
        """
        if self.node is None and isinstance(image := self.value, Image.Image):
            parent = node_of(image) if loads or "_im" not in image.__dict__ else None
            self.node = parent and parent.child()
        return self.node

    def result(self) -> Any:
        if self.node is not None and self.node.kinds:
            self.value = result_of(self.node, self.value)
        self.node = None
        return self.value

    def apply(self, transforms: Any) -> bool:
        """Applies transforms in turn. Returns False, doing nothing, unless they are a list."""
        if type(transforms) is not list and type(transforms) is not tuple:
            return False
        shortcuts, position = self.lazy.shortcuts, 0
        while position < len(transforms):
            transform = transforms[position]
            try:
                shortcut = shortcuts[type(transform)]
            except KeyError:
                shortcut = _meet(self.lazy, type(transform))
            if shortcut is not None and tensors.is_plain(transform):
                if shortcut is tensors.convert:
                    if deferred.moves_a_tensor(rest := transforms[position:]):
                        self.value = deferred.run(rest, (self.result(),))
                        break
                    if count := self._make_tensor(rest):
                        position += count
                        continue
                elif shortcut(transform, self):
                    position += 1
                    continue
            self.value = transform(self.result())
            position += 1
        return True

    def _make_tensor(self, transforms: Any) -> int:
        node = self.node or node_of(self.value, or_snapshot=True)
        if node is None:
            return 0
        tensor, count = tensors.convert(node, transforms)
        if tensor is None:
            return 0
        self.value, self.node = tensor, None
        return count


def start(value: Any) -> Run | None:
    """Returns a run for a PIL image, unless the program has changed what torch does."""
    lazy = thread.lazy
    if lazy is None or not isinstance(value, Image.Image) or not torchvision.is_torch_as_usual():
        return None
    if lazy.draws is None:
        lazy.draws = Draws()
    return Run(lazy, value, lazy.draws)


def _random_resized_crop(transform: Any, run: Run) -> bool:
    size, scale, ratio = transform.size, transform.scale, transform.ratio
    resample = _filter(transform.interpolation)
    if resample is None or transform.antialias is False:
        return False
    if not (_is_pair(size, int) and _is_pair(scale) and _is_pair(ratio) and fits(*size)):
        return False
    if not 0.1 < ratio[0] <= ratio[1] < 10:  # Otherwise the crop could be empty.
        return False
    node, draws = run.recording(loads=True), run.draws
    if node is None:
        return False
    stored = transform.__dict__.get("_log_ratio")  # v2 works it out in advance.
    low, high = _logarithms(*ratio) if stored is None else stored.tolist()
    full_width, full_height = node.size
    if min(full_width, full_height) < 6:
        return False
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
        if full_width / full_height < ratio[0]:
            height = round(width / ratio[0])
        elif full_width / full_height > ratio[1]:
            width = round(height * ratio[1])
        top, left = (full_height - height) // 2, (full_width - width) // 2
    pillow.add_crop(node, left, top, width, height)
    pillow.add_resize(node, (size[1], size[0]), resample)
    return True


def _resize(transform: Any, run: Run) -> bool:
    size, resample, node = transform.size, _filter(transform.interpolation), run.recording()
    if resample is None or transform.antialias is False or transform.max_size is not None:
        return False
    if node is None:
        return False
    side = size[0] if isinstance(size, (tuple, list)) and len(size) == 1 else size
    if _is_pair(size, int):
        height, width = size
    elif type(side) is not int:
        return False
    elif node.size[0] <= node.size[1]:
        width, height = side, int(side * node.size[1] / node.size[0])
    else:
        width, height = int(side * node.size[0] / node.size[1]), side
    if not fits(width, height):
        return False
    pillow.add_resize(node, (width, height), resample)
    return True


def _center_crop(transform: Any, run: Run) -> bool:
    node = run.recording() if _is_pair(transform.size, int) and fits(*transform.size) else None
    if node is None:
        return False
    height, width = transform.size
    across, down = node.size[0] - width, node.size[1] - height
    if across < 0 or down < 0:
        return False
    pillow.add_crop(node, round(across / 2), round(down / 2), width, height)
    return True


def _black_margin(transform: Any) -> int | None:
    """Returns the width of a RandomCrop's padding, if it is black and the same on all sides."""
    margin = transform.padding
    if margin is None:
        return 0
    if type(margin) is list and len(margin) == 4 and margin.count(margin[0]) == 4:
        margin = margin[0]
    # v2 keeps the fill in a second form, which is the one that it uses.
    fills = transform.fill, getattr(transform, "_fill", {"others": 0})
    is_black = transform.padding_mode == "constant" and fills == (0, {"others": 0})
    return margin if is_black and type(margin) is int and 0 < margin < 1000 else None


def _random_crop(version: str, transform: Any, run: Run) -> bool:
    node = run.recording() if _is_pair(transform.size, int) and fits(*transform.size) else None
    margin = _black_margin(transform)
    if node is None or margin is None:
        return False
    height, width = transform.size
    across, down = node.size[0] + 2 * margin - width, node.size[1] + 2 * margin - height
    if across < 0 or down < 0 or across == down == 0:
        return False
    if margin:
        pillow.add_padding(node, (margin,) * 4, BLACK_BORDER, (ImageOps.expand, margin))
    # v1 draws for a side that has no room too.
    top = run.draws.below(down + 1) if down or version == "v1" else 0
    left = run.draws.below(across + 1) if across or version == "v1" else 0
    pillow.add_crop(node, left, top, width, height)
    return True


def _flip(method: int, transform: Any, run: Run) -> bool:
    node = run.recording() if isinstance(transform.p, (int, float)) else None
    if node is not None and run.draws.uniform(0, 1) < _as_float32(transform.p):
        node.add(*pillow.TRANSPOSITIONS[method])
    return node is not None


_JITTERS = ("Brightness", "Contrast", "Color")


def _color_jitter(transform: Any, run: Run) -> bool:
    ranges = transform.brightness, transform.contrast, transform.saturation, transform.hue
    node = run.recording()
    if node is None or not _are_jitter_ranges(*ranges):
        return False
    order, uniform = run.draws.order_of_four(), run.draws.uniform
    factors = [each and uniform(*each) for each in ranges]
    for index in order:
        if (factor := factors[index]) is None:
            continue
        if index < 3:
            pillow.add_enhancement(node, _JITTERS[index], factor)
        elif node.mode == "RGB":
            torchvision.add_hue(node, factor)
    return True


def _are_jitter_ranges(brightness: Any, contrast: Any, saturation: Any, hue: Any) -> bool:
    for each in brightness, contrast, saturation:
        if each is not None and not (len(each) == 2 and 0 <= each[0] <= each[1] < 1000):
            return False
    return hue is None or (len(hue) == 2 and -0.5 <= hue[0] <= hue[1] <= 0.5)


def _random_grayscale(transform: Any, run: Run) -> bool:
    node = run.recording() if isinstance(transform.p, (int, float)) else None
    if node is None or node.mode != "RGB":
        return False
    if run.draws.uniform(0, 1) < _as_float32(transform.p):
        torchvision.add_three_greys(node)
    return True


def _random_solarize(version: str, transform: Any, run: Run) -> bool:
    chance, threshold = transform.p, transform.threshold
    node = run.recording() if _is_pair((chance, threshold)) and 0 <= threshold <= 256 else None
    if node is None:
        return False
    if run.draws.uniform(0, 1) < (chance if version == "v1" else _as_float32(chance)):
        pillow.add_solarize(node, threshold)
    return True


def _gaussian_blur(version: str, transform: Any, run: Run) -> bool:
    node, taps = run.recording(), transform.kernel_size
    if node is None or not torchvision.are_sigmas(transform.sigma):
        return False
    if not torchvision.can_blur(taps, node.mode, node.size):
        return False
    sigma = run.draws.uniform(*transform.sigma)
    torchvision.add_blur(node, version, taps, (sigma, sigma))
    return True


def _random_apply(version: str, transform: Any, run: Run) -> bool:
    if type(transform.transforms) not in (list, tuple) or not isinstance(transform.p, (int, float)):
        return False
    drawn, chance = run.draws.uniform(0, 1), _as_float32(transform.p)
    if drawn < chance or (drawn == chance and version == "v1"):
        run.apply(transform.transforms)
    return True


def _compose(transform: Any, run: Run) -> bool:
    return run.apply(transform.transforms)


Shortcut = Callable[[Any, Run], bool]


def _shortcuts(version: str) -> dict[str, Shortcut]:
    return {
        "RandomResizedCrop": _random_resized_crop,
        "Resize": _resize,
        "CenterCrop": _center_crop,
        "RandomCrop": partial(_random_crop, version),
        "RandomHorizontalFlip": partial(_flip, Image.Transpose.FLIP_LEFT_RIGHT),
        "RandomVerticalFlip": partial(_flip, Image.Transpose.FLIP_TOP_BOTTOM),
        "ColorJitter": _color_jitter,
        "RandomGrayscale": _random_grayscale,
        "RandomSolarize": partial(_random_solarize, version),
        "GaussianBlur": partial(_gaussian_blur, version),
        "RandomApply": partial(_random_apply, version),
    }


NAMES = tuple(name for name in _shortcuts("v1") if name != "RandomApply")
_SHORTCUTS = {
    f"{version}.{name}": shortcut
    for version in ("v1", "v2")
    for name, shortcut in _shortcuts(version).items()
}


def _meet(lazy: WorkerState, cls: type) -> Any:
    """Notes a class of transform that is new to the worker, and returns its shortcut for now."""
    if len(lazy.shortcuts) > 1024:  # The program makes classes as it goes.
        lazy.shortcuts.clear()
        lazy.shortcut_checks.clear()
    name = library_class(cls)
    if name in _SHORTCUTS:
        lazy.shortcut_checks[cls] = _CHECKS
    is_compose = name in ("v1.Compose", "v2.Compose")
    shortcut = _compose if is_compose else tensors.convert if name in tensors.TO_TENSOR else None
    lazy.shortcuts[cls] = shortcut
    return shortcut


def forward(original: Callable[..., Any], transform: Any, image: Any, /) -> Any:
    """Stands in for the `forward` of a transform, or of a base class of transforms."""
    cls: Any = type(transform)
    shortcut = _SHORTCUTS.get(library_class(cls))
    run = start(image) if shortcut and tensors.is_plain(transform) else None
    if shortcut is None or run is None:
        return None
    if cls not in run.lazy.shortcuts:
        _meet(run.lazy, cls)
    if run.lazy.shortcut_checks[cls] > 0:
        return _compared(shortcut, original, transform, run)
    is_usable = run.lazy.shortcuts[cls] is not None
    return run.result() if is_usable and shortcut(transform, run) else None


def _compared(shortcut: Shortcut, original: Callable[..., Any], transform: Any, run: Run) -> Any:
    """Returns the transform's own result, and tries the shortcut with a copy of the generator."""
    image, generator = run.value, torch.Generator()
    generator.set_state(torch.get_rng_state())
    expected = original(transform, image)
    run.draws = Draws(generator)
    if shortcut(transform, run):
        result = run.result()
        is_same = (result is image) == (expected is image)
        is_same = is_same and torch.equal(generator.get_state(), torch.get_rng_state())
        if not is_same or result is not image:
            _note_check(run.lazy, type(transform), is_same and _has_same_calls(result, expected))
    return expected


def _has_same_calls(result: Image.Image, expected: Any) -> bool:
    nodes = node_of(result), node_of(expected)
    if nodes[0] is None or nodes[1] is None:
        return False
    ours, theirs = ([op for link in node.chain() for op in link.ops] for node in nodes if node)
    return ours == theirs and (result.mode, result.info) == (expected.mode, expected.info)


def _note_check(lazy: WorkerState, cls: type, is_same: bool) -> None:
    lazy.shortcut_checks[cls] = lazy.shortcut_checks[cls] - 1 if is_same else -1
    if lazy.shortcut_checks[cls] == 0:
        lazy.shortcuts[cls] = _SHORTCUTS[library_class(cls)]


def checked_decision(original: Callable[..., Any], transform: Any, run: Run) -> bool | None:
    """Returns whether a RandomApply applies, or None once its shortcut needs no more checks.

    Its transforms are the user's and may run only once, so the two are compared on a marker.
    """
    cls: Any = type(transform)
    if cls not in run.lazy.shortcuts:
        _meet(run.lazy, cls)
    if run.lazy.shortcut_checks.get(cls, 0) <= 0 or type(transform.transforms) not in (list, tuple):
        return None
    generator = torch.Generator()
    generator.set_state(torch.get_rng_state())
    marking = SimpleNamespace(p=transform.p, transforms=[lambda _: True])
    applies: bool = original(marking, False)
    trial = Run(run.lazy, False, Draws(generator))
    if _SHORTCUTS[library_class(cls)](marking, trial):
        is_same = torch.equal(generator.get_state(), torch.get_rng_state())
        _note_check(run.lazy, cls, is_same and trial.result() == applies)
    return applies

"""The functions of torchvision whose work on a PIL image is not all done by recorded Pillow calls.

They follow the rules of `pillow`.
"""

import sys
from collections.abc import Hashable, Sequence
from functools import lru_cache
from math import sqrt
from types import MethodWrapperType, WrapperDescriptorType
from typing import Any

import numpy as np
import torch
from PIL import Image
from torch.nn.modules import module as torch_module

from stoker._transforms.lazy import pillow
from stoker._transforms.lazy.image import image_of, node_of
from stoker._transforms.lazy.pillow import Result
from stoker._transforms.lazy.recipe import Node
from stoker._transforms.native import ops, params

# The methods through which a program can change what a transform of torchvision does.
_BEHAVIOUR = (
    *("__call__", "__getattribute__", "forward", "get_params", "make_params", "transform"),
    *("check_inputs", "_call_kernel", "_needs_transform_list", "_generate_value", "_call_impl"),
)
# What a program can put on a single transform to the same effect.
OVERRIDES = (
    *("forward", "get_params", "make_params", "transform", "_call_kernel", "_compiled_call_impl"),
    *("check_inputs", "_needs_transform_list", "_call_impl"),
)
# The functions that a shortcut leaves out, and the modules in which a program can replace them.
_FUNCTIONS = (
    *("crop", "center_crop", "resize", "resized_crop", "pad", "hflip", "vflip", "horizontal_flip"),
    *("vertical_flip", "adjust_brightness", "adjust_contrast", "adjust_saturation", "adjust_hue"),
    *("rgb_to_grayscale", "solarize", "gaussian_blur", "to_tensor", "pil_to_tensor", "to_image"),
    *("to_dtype", "convert_image_dtype", "normalize"),
)
_MODULES = ("functional", "_functional_pil", "_functional_tensor", "v2.functional")


@lru_cache(1024)
def library_class(cls: Any) -> str:
    """Returns a name such as "v2.Normalize" for a class that behaves as that one does, or ""."""
    for base in cls.__mro__:
        if base.__module__.startswith("torchvision.transforms."):
            library = "v2" if ".v2." in base.__module__ else "v1"
        elif base.__module__ == "timm.data.transforms" and base.__name__.startswith("Maybe"):
            library = "timm"
        else:
            continue
        for name in (*_BEHAVIOUR, "_transformed_types"):
            if getattr(cls, name, None) is not getattr(base, name, None):
                return ""
        is_patched = any(_is_patched(getattr(base, name, None)) for name in _BEHAVIOUR)
        return "" if is_patched or _has_patched_functions() else f"{library}.{base.__name__}"
    return ""


def are_torch_calls_watched() -> bool:
    """Returns whether a mode, a trace or `vmap` has to see each call. None sees the core's work."""
    return (
        torch._C._is_torch_function_mode_enabled()
        or torch._C._len_torch_dispatch_stack() > 0
        or torch._C._are_functorch_transforms_active()
        or torch._C._is_tracing()
    )


def is_torch_as_usual() -> bool:
    """Returns whether the program has left alone what torch does for every call."""
    if torch.get_default_dtype() is not torch.float32 or are_torch_calls_watched():
        return False
    return not (torch_module._global_forward_hooks or torch_module._global_forward_pre_hooks)


def _has_patched_functions() -> bool:
    modules = (sys.modules.get(f"torchvision.transforms.{name}") for name in _MODULES)
    return any(_is_patched(getattr(each, name, None)) for each in modules for name in _FUNCTIONS)


def _is_patched(method: Any) -> bool:
    if method is None or isinstance(method, (WrapperDescriptorType, MethodWrapperType)):
        return False
    module = getattr(method, "__globals__", {}).get("__name__", "")
    return not module.startswith(("torch.", "torchvision.", "timm.", "stoker."))


def _call(image: Image.Image, name: str, *arguments: Any) -> Image.Image:
    """Replays a function of v1, or with a name such as "v2.pad" one of v2."""
    version, _, name = name.rpartition(".")
    module = (
        "torchvision.transforms.v2.functional"
        if version == "v2"
        else "torchvision.transforms.functional"
    )
    result: Image.Image = getattr(sys.modules[module], name)(image, *arguments)
    return result


def adjust_brightness(img: Any, brightness_factor: Any) -> Result:
    return pillow.enhanced(img, "Brightness", brightness_factor)


def adjust_contrast(img: Any, contrast_factor: Any) -> Result:
    return pillow.enhanced(img, "Contrast", contrast_factor)


def adjust_saturation(img: Any, saturation_factor: Any) -> Result:
    return pillow.enhanced(img, "Color", saturation_factor)


def adjust_sharpness(img: Any, sharpness_factor: Any) -> Result:
    return pillow.enhanced(img, "Sharpness", sharpness_factor)


def adjust_hue(img: Any, hue_factor: Any) -> Result:
    if not isinstance(hue_factor, float) or not -0.5 <= hue_factor <= 0.5:
        return None
    node = node_of(img, or_snapshot=True) if getattr(img, "mode", None) == "RGB" else None
    if node is None:
        return None
    add_hue(node := node.child(), hue_factor)
    return image_of(node)


def add_hue(node: Node, factor: float) -> None:
    node.add("adjust_hue", pillow.adjustment("Hue", factor, "RGB"), (_call, "adjust_hue", factor))
    node.keeps_info = False


def to_grayscale(img: Any, num_output_channels: Any) -> Result:
    node = node_of(img, or_snapshot=True) if num_output_channels == 3 else None
    if node is None:
        return None
    add_three_greys(node := node.child())
    return image_of(node)


def add_three_greys(node: Node) -> None:
    op = pillow.GREY if node.mode == "RGB" else None
    node.add("to_grayscale", op, (_call, "rgb_to_grayscale", 3))
    node.mode, node.keeps_info = "RGB", False


def pad(img: Any, padding: Any, fill: Any = 0, padding_mode: Any = "constant") -> Result:
    """Records the kinds of padding that torchvision leaves to NumPy."""
    if padding_mode not in ("edge", "reflect", "symmetric") or node_of(img) is None:
        return None
    if img.mode != "RGB":  # A grey image from NumPy is read-only, which a lazy one is not.
        return None
    if not (fill is None or isinstance(fill, (int, float, tuple, list))):
        return None
    if isinstance(padding, (tuple, list)):
        padding = padding[0] if len(padding) == 1 else tuple(padding)
    margins = None if isinstance(padding, np.integer) else pillow.margins_of(padding)
    if margins is None or max(margins) >= min(img.size):
        return None
    border = params.Border(padding_mode, (0, 0, 0))
    return pillow.padded(img, margins, border, (_call, "pad", margins, 0, padding_mode))


_MINUS_HALF = torch.tensor(-0.5, dtype=torch.float32, device="cpu")


@lru_cache(64)
def _positions(limit: float, taps: int) -> torch.Tensor:
    return torch.linspace(-limit, limit, steps=taps, dtype=torch.float32, device="cpu")


def _weights(version: str, taps: int, sigma: float) -> list[float]:
    """Returns a blur's weights. They are torch's, whose `exp` depends on the CPU."""
    if version == "v2":
        exponents = (_positions((taps - 1) / (2 * sqrt(2)), taps) / sigma).square_().neg_()
        return exponents.softmax(0).tolist()
    steps = _positions((taps - 1) * 0.5, taps) / sigma
    density = steps.mul_(steps).mul_(_MINUS_HALF).exp_()
    return density.div_(density.sum()).tolist()


_MAX_PROBED_SIZES = 16
_probes: dict[Hashable, dict[tuple[int, int], bool]] = {}


def _adds_in_order(taps: tuple[int, ...], size: tuple[int, int]) -> bool:
    """Returns whether torch's convolution adds up its taps as the core does, row by row.

    That depends on torch's build, on the CPU and on the shapes. Another order changes so few
    rounded levels that the run-time check could miss it, so this compares the sums themselves.
    """
    by_size = _probes.setdefault((taps, torch._C._get_mkldnn_enabled()), {})
    if size not in by_size:
        if len(by_size) >= _MAX_PROBED_SIZES:
            return all(by_size.values())
        by_size[size] = _probe_order(taps, size)
    return by_size[size]


def _probe_order(taps: tuple[int, ...], size: tuple[int, int]) -> bool:
    (across, down), (width, height) = taps, size
    generator = np.random.default_rng(0)
    pixels = generator.integers(0, 256, (height, width, 3), np.uint8)
    weights = generator.random((down, across), np.float32)
    image = torch.from_numpy(pixels).permute(2, 0, 1).unsqueeze(0).to(torch.float32)
    margins = [across // 2, across // 2, down // 2, down // 2]
    padded = torch.nn.functional.pad(image, margins, mode="reflect")
    kernel = torch.from_numpy(weights).expand(3, 1, down, across)
    rows = np.array([0, height // 2, height - 1])
    sums = torch.nn.functional.conv2d(padded, kernel, groups=3)[0].numpy()[:, rows]
    levels, expected = padded[0].numpy(), np.zeros_like(sums)
    for (y, x), weight in np.ndenumerate(weights):
        products = levels[:, rows + y, x : x + width].astype(np.float64) * float(weight)
        expected = (products + expected).astype(np.float32)  # one rounding, as in a fused add
    return np.array_equal(sums, expected)


def gaussian_blur(version: str, img: Any, kernel_size: Any, sigma: Any = None) -> Result:
    taps = (kernel_size, kernel_size) if type(kernel_size) is int else kernel_size
    if not isinstance(img, Image.Image) or not can_blur(taps, img.mode, img.size):
        return None
    if sigma is None:
        sigma = [n * 0.15 + 0.35 for n in taps]
    sigmas = (sigma, sigma) if isinstance(sigma, (int, float)) else sigma
    node = node_of(img, or_snapshot=True) if are_sigmas(sigmas) else None
    if node is None:
        return None
    add_blur(node := node.child(), version, taps, sigmas)
    return image_of(node)


def can_blur(taps: Any, mode: str, size: tuple[int, int]) -> bool:
    if not isinstance(taps, (tuple, list)) or len(taps) != 2 or mode != "RGB":
        return False
    across, down = taps
    if not (type(across) is type(down) is int and across % 2 and down % 2):
        return False
    if not 0 < min(taps) <= max(taps) < min(2 * min(size), 256) or torch.is_autocast_enabled("cpu"):
        return False
    return _adds_in_order((across, down), size)


def are_sigmas(pair: Any) -> bool:
    if not isinstance(pair, (tuple, list)) or len(pair) != 2:
        return False
    return all(isinstance(sigma, (int, float)) and 1e-3 < sigma < 1e6 for sigma in pair)


def add_blur(node: Node, version: str, taps: Sequence[int], sigmas: Sequence[float]) -> None:
    across = _weights(version, taps[0], sigmas[0])
    is_round = taps[0] == taps[1] and sigmas[0] == sigmas[1]
    op = ops.Convolve(across, across if is_round else _weights(version, taps[1], sigmas[1]))
    name = f"{version}.gaussian_blur"
    node.add(f"{name} of {taps[0]} x {taps[1]}", op, (_call, name, list(taps), list(sigmas)))
    node.keeps_info = False

"""The functions of torchvision whose work on a PIL image is not all done by recorded Pillow calls.

They follow the rules of `pillow`. `original` is the function that is being recorded, for replaying.
"""

from collections.abc import Callable, Hashable
from functools import lru_cache
from math import sqrt
from typing import Any

import numpy as np
import torch
from PIL import Image

from stoker._transforms.lazy import pillow
from stoker._transforms.lazy.image import derive, node_of
from stoker._transforms.lazy.pillow import Result
from stoker._transforms.lazy.recipe import CHANNELS
from stoker._transforms.native import ops, params

Original = Callable[..., Image.Image]


def adjust_brightness(img: Any, brightness_factor: Any) -> Result:
    return pillow.enhanced(img, "Brightness", brightness_factor)


def adjust_contrast(img: Any, contrast_factor: Any) -> Result:
    return pillow.enhanced(img, "Contrast", contrast_factor)


def adjust_saturation(img: Any, saturation_factor: Any) -> Result:
    return pillow.enhanced(img, "Color", saturation_factor)


def adjust_sharpness(img: Any, sharpness_factor: Any) -> Result:
    return pillow.enhanced(img, "Sharpness", sharpness_factor)


def adjust_hue(original: Original, img: Any, hue_factor: Any) -> Result:
    if not isinstance(hue_factor, float) or not -0.5 <= hue_factor <= 0.5:
        return None
    node = node_of(img, or_snapshot=True) if getattr(img, "mode", None) == "RGB" else None
    if node is None:
        return None
    op = pillow.adjustment("Hue", hue_factor, "RGB")
    return derive(node, None, "adjust_hue", op, (original, hue_factor))


def to_grayscale(original: Original, img: Any, num_output_channels: Any) -> Result:
    node = node_of(img, or_snapshot=True) if num_output_channels == 3 else None
    if node is None:
        return None
    op = pillow.GREY if node.mode == "RGB" else None
    return derive(node, None, "to_grayscale", op, (original, 3), mode="RGB")


def pad(
    original: Original, img: Any, padding: Any, fill: Any = 0, padding_mode: Any = "constant"
) -> Result:
    """Records the kinds of padding that torchvision leaves to NumPy."""
    if padding_mode not in ("edge", "reflect", "symmetric") or node_of(img) is None:
        return None
    if not (fill is None or isinstance(fill, (int, float, tuple, list))):
        return None
    if isinstance(padding, (tuple, list)):
        padding = padding[0] if len(padding) == 1 else tuple(padding)
    margins = None if isinstance(padding, np.integer) else pillow.margins_of(padding)
    if margins is None or max(margins) >= min(img.size):
        return None
    border = params.Border(padding_mode, (0, 0, 0))
    return pillow.padded(img, margins, border, (original, margins, 0, padding_mode))


@lru_cache(64)
def _positions(limit: float, taps: int) -> torch.Tensor:
    return torch.linspace(-limit, limit, steps=taps, dtype=torch.float32, device="cpu")


# The weights come from torch, since the last bit of its `exp` depends on the CPU.
def v1_weights(taps: int, sigma: float) -> list[float]:
    density = (_positions((taps - 1) * 0.5, taps) / sigma).pow_(2).mul_(-0.5).exp_()
    return density.div_(density.sum()).tolist()


def v2_weights(taps: int, sigma: float) -> list[float]:
    exponents = (_positions((taps - 1) / (2 * sqrt(2)), taps) / sigma).pow_(2).neg_()
    return exponents.softmax(0).tolist()


_MAX_PROBED_SIZES = 16
_probes: dict[Hashable, dict[tuple[int, int], bool]] = {}


def _adds_in_order(taps: tuple[int, ...], mode: str, size: tuple[int, int]) -> bool:
    """Returns whether torch's convolution adds up its taps as the core does, row by row.

    That depends on torch's build, on the CPU and on the shapes. Another order changes so few
    rounded levels that the run-time check could miss it, so this compares the sums themselves.
    """
    by_size = _probes.setdefault((taps, mode, torch.backends.mkldnn.enabled), {})
    if size not in by_size:
        if len(by_size) >= _MAX_PROBED_SIZES:
            # For a single channel, torch chooses its implementation by the size.
            return mode == "RGB" and all(by_size.values())
        by_size[size] = _probe_order(taps, CHANNELS[mode], size)
    return by_size[size]


def _probe_order(taps: tuple[int, ...], channels: int, size: tuple[int, int]) -> bool:
    (across, down), (width, height) = taps, size
    generator = np.random.default_rng(0)
    pixels = generator.integers(0, 256, (height, width, channels), np.uint8)
    weights = generator.random((down, across), np.float32)
    image = torch.from_numpy(pixels).permute(2, 0, 1).unsqueeze(0).to(torch.float32)
    margins = [across // 2, across // 2, down // 2, down // 2]
    padded = torch.nn.functional.pad(image, margins, mode="reflect")
    kernel = torch.from_numpy(weights).expand(channels, 1, down, across)
    rows = np.array([0, height // 2, height - 1])
    sums = torch.nn.functional.conv2d(padded, kernel, groups=channels)[0].numpy()[:, rows]
    levels, expected = padded[0].numpy(), np.zeros_like(sums)
    for (y, x), weight in np.ndenumerate(weights):
        products = levels[:, rows + y, x : x + width].astype(np.float64) * float(weight)
        expected = (products + expected).astype(np.float32)  # one rounding, as in a fused add
    return np.array_equal(sums, expected)


def gaussian_blur(
    weights: Callable[[int, float], list[float]],
    original: Original,
    img: Any,
    kernel_size: Any,
    sigma: Any = None,
) -> Result:
    taps = (kernel_size, kernel_size) if type(kernel_size) is int else kernel_size
    if not isinstance(img, Image.Image) or not isinstance(taps, (tuple, list)) or len(taps) != 2:
        return None
    if not all(type(n) is int and n % 2 and 0 < n < 2 * min(img.size) for n in taps):
        return None
    if sigma is None:
        sigma = [n * 0.15 + 0.35 for n in taps]
    sigmas = (sigma, sigma) if isinstance(sigma, (int, float)) else sigma
    if not isinstance(sigmas, (tuple, list)) or len(sigmas) != 2:
        return None
    if not all(isinstance(s, (int, float)) and 1e-3 < s < 1e6 for s in sigmas):
        return None
    if img.mode not in CHANNELS or torch.is_autocast_enabled("cpu") or max(taps) > 255:
        return None
    if not _adds_in_order(tuple(taps), img.mode, img.size):
        return None
    node = node_of(img, or_snapshot=True)
    if node is None:
        return None
    across = weights(taps[0], sigmas[0])
    is_round = taps[0] == taps[1] and sigmas[0] == sigmas[1]
    op = ops.Convolve(across, across if is_round else weights(taps[1], sigmas[1]))
    kind = f"{weights.__name__[:2]} gaussian_blur of {taps[0]} x {taps[1]} on {node.mode}"
    return derive(node, None, kind, op, (original, list(taps), list(sigmas)))

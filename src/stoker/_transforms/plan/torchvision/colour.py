"""torchvision's colour ops, its blur, and its erasing."""

import math
from collections.abc import Callable
from typing import Any

from stoker._transforms.native import colour, erasing
from stoker._transforms.native.op import Op
from stoker._transforms.plan import settings
from stoker._transforms.plan.input_spec import InputSpec
from stoker._transforms.plan.plan import NotNative
from stoker._transforms.plan.torchvision.versions import CPU_DEPENDENT, library

# Up to here, a sum of levels is exact in float32, in whatever order torch adds them.
_EXACT_SUM_PIXELS = (1 << 24) // 255


def _color_jitter(step: Any, given: InputSpec) -> Op:
    dialect = given.dialect(library(step))
    if step.contrast and (given.size is None or math.prod(given.size) > _EXACT_SUM_PIXELS):
        given.require_pil("torch's mean of a tensor that may exceed 256 x 256 depends on the CPU")
    factors = (step.brightness, step.contrast, step.saturation)
    ranges = [None if factor is None else settings.interval(factor, 0) for factor in factors]
    hue = None if step.hue is None else settings.interval(step.hue, -0.5, 0.5)
    return colour.ColorJitter((*ranges, hue), dialect)


def _grayscale(step: Any, given: InputSpec) -> Op:
    if step.num_output_channels not in (1, 3):
        raise NotNative(f"it asks for {step.num_output_channels!r} channels")
    return colour.Adjust("Grayscale", None, "Grayscale", 0.0, given.dialect(library(step)))


def _sometimes(effect: str, value: Callable[[Any], float]) -> Callable[[Any, InputSpec], Op]:
    def translate(step: Any, given: InputSpec) -> Op:
        name, dialect = type(step).__name__, given.dialect(library(step))
        return colour.Adjust(name, settings.probability(step.p), effect, value(step), dialect)

    return translate


def _solarize(step: Any, given: InputSpec) -> Op:
    # torch compares bytes with an integer as bytes, and refuses a threshold above them.
    limits = (0, 255) if given.is_tensor else ()
    return _sometimes("Solarize", lambda _: settings.number(step.threshold, *limits))(step, given)


def _gaussian_blur(step: Any, given: InputSpec) -> Op:
    given.require_pil(CPU_DEPENDENT)
    width, height = settings.size(step.kernel_size)
    if width % 2 == 0 or height % 2 == 0:
        raise NotNative("its kernel has an even side")
    return colour.GaussianBlur((height, width), settings.positive_interval(step.sigma))


def _random_erasing(step: Any, given: InputSpec) -> Op:
    if library(step) == "v1" and not given.is_tensor:
        raise NotNative("it takes a tensor; move it after the conversion")
    noisy = step.value is None or isinstance(step.value, str)
    return erasing.RandomErasing(
        settings.probability(step.p),
        settings.interval(step.scale, 0),
        settings.positive_interval(step.ratio),
        counts=(1, 2),
        splits=0,
        eraser=given.eraser("pixel") if noisy else given.eraser("const", step.value),
    )


TRANSLATORS = {
    "ColorJitter": _color_jitter,
    "Grayscale": _grayscale,
    "RandomGrayscale": _sometimes("Grayscale", lambda _: 0),
    "RandomInvert": _sometimes("Invert", lambda _: 0),
    "RandomAutocontrast": _sometimes("AutoContrast", lambda _: 0),
    "RandomEqualize": _sometimes("Equalize", lambda _: 0),
    "RandomPosterize": _sometimes("Posterize", lambda step: settings.whole(step.bits, 1, 8)),
    "RandomSolarize": _solarize,
    "RandomAdjustSharpness": _sometimes(
        "Sharpness", lambda step: settings.number(step.sharpness_factor, 0)
    ),
    "GaussianBlur": _gaussian_blur,
    "RandomErasing": _random_erasing,
}

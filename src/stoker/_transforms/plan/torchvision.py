"""Translates torchvision's v1 and v2 transforms into ops.

A translator reads the settings of the user's own object. It returns the op that gives the same
result for the input that the object would get, or raises NotNative.
"""

import math
import platform
from collections.abc import Callable
from dataclasses import replace
from typing import Any

import torch
from PIL import Image
from torchvision import transforms as v1
from torchvision import tv_tensors
from torchvision.transforms import v2

from stoker._codecs import pillow
from stoker._transforms.native import BLACK_BORDER, Library, Op, Record, ops, params
from stoker._transforms.plan import settings
from stoker._transforms.plan.input_spec import InputSpec
from stoker._transforms.plan.plan import ImageType, NotNative

Translator = Callable[[Any, InputSpec], Op]
TRANSLATORS: dict[type, Translator] = {}

_CLASSES = {
    ImageType.PIL: Image.Image,
    ImageType.TENSOR: torch.Tensor,
    ImageType.TV_IMAGE: tv_tensors.Image,
}


def both_versions(*names: str) -> tuple[type, ...]:
    """Returns the classes of these names, in whichever of v1 and v2 has them."""
    return tuple(getattr(api, name) for name in names for api in (v1, v2) if hasattr(api, name))


# For these steps, each output value depends only on the level and the channel of its input.
VALUE_STEPS = (
    *both_versions("ToTensor", "PILToTensor", "ConvertImageDtype", "Normalize"),
    *(v2.ToImage, v2.ToDtype, v2.ToPureTensor, v2.Identity, v2.RGB),
)


def translates(name: str) -> Callable[[Translator], Translator]:
    """Registers a function as the translator of torchvision's classes of this name."""

    def register(translator: Translator) -> Translator:
        TRANSLATORS.update(dict.fromkeys(both_versions(name), translator))
        return translator

    return register


def _library(step: Any) -> Library:
    return "v2" if isinstance(step, v2.Transform) else "v1"


def _fill(step: Any, spec: InputSpec) -> Any:
    if _library(step) == "v1":
        return step.fill
    return step._fill.get(_CLASSES[spec.table.image_type], step._fill.get("others"))


# Crops, pads, resizes, flips and warps


def fixed_crops(step: Any, spec: InputSpec) -> list[tuple[Op, ...]]:
    """Returns the ops that make each view of a FiveCrop or a TenCrop."""
    size = settings.size(step.size)
    corners = [(right, bottom) for bottom in (False, True) for right in (False, True)]
    crops = [*(ops.CornerCrop(size, *corner) for corner in corners)]
    five: list[tuple[Op, ...]] = [*zip(crops), (ops.CenterCrop(size, BLACK_BORDER),)]
    if not hasattr(step, "vertical_flip"):
        return five
    flip = ops.Flip(horizontal=not step.vertical_flip, probability=None)
    return five + [(flip, *crop) for crop in five]


def _resize_method(step: Any, spec: InputSpec) -> tuple[str, str]:
    return resize_method(spec, _library(step), step.interpolation, step.antialias)


def resize_method(
    spec: InputSpec, library: Library, interpolation: Any, antialias: Any
) -> tuple[str, str]:
    """Returns the filter of a resize, and the core's name for the arithmetic that applies it."""
    spec.require_bytes()
    name = settings.filter_name(interpolation)
    if not spec.is_tensor:
        return name, pillow.RESAMPLING
    # torch's nearest-exact rounds by the tensor's memory layout, which the core does not track.
    mode = getattr(interpolation, "value", interpolation)
    if mode == "nearest-exact" or name not in ("nearest", "bilinear", "bicubic"):
        spec.require_pil(f"the core does not have torch's {mode!r} filter")
    if name != "nearest" and library == "v1":
        spec.require_pil("v1, unlike v2, resizes a tensor in floats")
    if name == "bilinear" and not _torch_resizes_bytes():
        spec.require_pil("torchvision resizes a tensor in floats on this CPU")
    return name, "torch" if antialias else "torch-no-antialias"


def _torch_resizes_bytes() -> bool:
    """Whether v2's bilinear resize of a uint8 tensor stays in integers, as the core's does."""
    is_arm = platform.machine() in ("aarch64", "arm64")
    return is_arm or torch.backends.cpu.get_cpu_capability() in ("AVX2", "AVX512")


@translates("RandomResizedCrop")
def _random_resized_crop(step: Any, spec: InputSpec) -> Op:
    name, resampling = _resize_method(step, spec)
    return ops.RandomResizedCrop(
        size=settings.size(step.size),
        scale=settings.interval(step.scale, 0),
        ratio=settings.positive_interval(step.ratio),
        filters=(name,),
        resampling=resampling,
    )


@translates("Resize")
def _resize(step: Any, spec: InputSpec) -> Op:
    longest = None if step.max_size is None else settings.whole(step.max_size, 1)
    sides = [] if step.size is None else settings.sides(step.size)
    if len(sides) == 2 and longest is None:
        return ops.Resize(settings.size(sides), *_resize_method(step, spec))
    if len(sides) == 1 and (longest is None or longest > sides[0]):
        return ops.ResizeShorterSide(sides[0], longest, *_resize_method(step, spec))
    if not sides and longest is not None:
        return ops.ResizeShorterSide(None, longest, *_resize_method(step, spec))
    raise NotNative("its size and max_size do not go together")


@translates("RandomResize")
def _random_resize(step: Any, spec: InputSpec) -> Op:
    least = settings.whole(step.min_size, 1)
    sides = least, settings.whole(step.max_size, least + 1)
    return ops.RandomResize(sides, *_resize_method(step, spec))


@translates("RandomShortestSize")
def _random_shortest_size(step: Any, spec: InputSpec) -> Op:
    if not (sides := tuple(settings.whole(side, 1) for side in step.min_size)):
        raise NotNative("its min_size is empty")
    longest = None if step.max_size is None else settings.whole(step.max_size, 1)
    return ops.RandomShortestSize(sides, longest, *_resize_method(step, spec))


@translates("ScaleJitter")
def _scale_jitter(step: Any, spec: InputSpec) -> Op:
    settings.pair(step.target_size)
    width, height = settings.size(step.target_size)  # v2 reads it in this order, unlike any other.
    scale = settings.positive_interval(step.scale_range)
    return ops.ScaleJitter((height, width), scale, *_resize_method(step, spec))


@translates("CenterCrop")
def _center_crop(step: Any, spec: InputSpec) -> Op:
    size = settings.size(step.size)
    fits = spec.size is not None and size[0] <= spec.size[0] and size[1] <= spec.size[1]
    return ops.CenterCrop(size, BLACK_BORDER if fits else spec.border("constant", 0))


def _margins(padding: Any) -> tuple[int, ...]:
    """Returns the left, top, right and bottom margins."""
    values = list(padding) if isinstance(padding, list | tuple) else [padding]
    if len(values) not in (1, 2, 4):
        raise NotNative(f"a padding of {padding!r} does not have one, two or four sides")
    return tuple(settings.whole(v, -settings.MAX_SIDE) for v in values) * (4 // len(values))


def _padding_border(step: Any, margins: tuple[int, ...], spec: InputSpec) -> Record:
    if min(margins) < 0 and step.padding_mode != "constant":
        spec.require_pil("torch mirrors a tensor before it cuts it")
    return spec.border(step.padding_mode, _fill(step, spec))


@translates("Pad")
def _pad(step: Any, spec: InputSpec) -> Op:
    margins = _margins(step.padding)
    return ops.Pad(margins, _padding_border(step, margins, spec))


@translates("RandomCrop")
def _random_crop(step: Any, spec: InputSpec) -> Op:
    margins = _margins(step.padding or 0)
    if _library(step) == "v2":  # It has stored its padding in torch's order.
        left, right, top, bottom = margins
        margins = left, top, right, bottom
    pads = bool(step.pad_if_needed) or max(margins) > 0
    return ops.RandomCrop(
        size=settings.size(step.size),
        margins=margins,
        border=_padding_border(step, margins, spec) if pads else BLACK_BORDER,
        pad_if_needed=bool(step.pad_if_needed),
        library=_library(step),
    )


@translates("RandomZoomOut")
def _random_zoom_out(step: Any, spec: InputSpec) -> Op:
    return ops.RandomZoomOut(
        probability=settings.probability(step.p),
        factor=settings.interval(step.side_range, 1),
        border=spec.border("constant", _fill(step, spec)),
    )


@translates("RandomIoUCrop")
def _random_iou_crop(step: Any, spec: InputSpec) -> Op:
    if not spec.has_boxes:
        raise NotNative(
            "it needs the target's boxes; put it before any step that warps, drops or clamps them"
        )
    if len(step.options) == 0:
        raise NotNative("its sampler_options are empty")
    return ops.RandomIoUCrop(
        scale=settings.interval((step.min_scale, step.max_scale), 0, 1),
        aspect=settings.interval((step.min_aspect_ratio, step.max_aspect_ratio), 0),
        overlaps=tuple(map(settings.number, step.options)),
        trials=settings.whole(step.trials, 0),
    )


@translates("RandomHorizontalFlip")
def _horizontal_flip(step: Any, spec: InputSpec) -> Op:
    return ops.Flip(horizontal=True, probability=float(step.p))


@translates("RandomVerticalFlip")
def _vertical_flip(step: Any, spec: InputSpec) -> Op:
    return ops.Flip(horizontal=False, probability=float(step.p))


def _warp_style(step: Any, spec: InputSpec) -> Record:
    return spec.warp_style(_library(step), step.interpolation, _fill(step, spec))


@translates("RandomRotation")
def _random_rotation(step: Any, spec: InputSpec) -> Op:
    return ops.RandomRotation(
        degrees=settings.interval(step.degrees),
        expand=bool(step.expand),
        centre=None if step.center is None else settings.pair(step.center),
        style=_warp_style(step, spec),
    )


@translates("RandomAffine")
def _random_affine(step: Any, spec: InputSpec) -> Op:
    shear = [*(step.shear or ()), 0, 0, 0, 0]
    return ops.RandomAffine(
        degrees=settings.interval(step.degrees),
        translate=settings.pair(step.translate or (0, 0)),
        scale=settings.positive_interval(step.scale or (1, 1)),
        shear_x=settings.interval(shear[:2]),
        shear_y=settings.interval(shear[2:4]),
        centre=None if step.center is None else settings.pair(step.center),
        style=_warp_style(step, spec),
    )


@translates("RandomPerspective")
def _random_perspective(step: Any, spec: InputSpec) -> Op:
    if step.distortion_scale == 0:
        raise NotNative("with no distortion, its result depends on rounding errors in LAPACK")
    return ops.RandomPerspective(
        probability=settings.probability(step.p),
        distortion=settings.number(step.distortion_scale, 0, 1),
        style=_warp_style(step, spec),
    )


# Colours, blur and erasing


@translates("ColorJitter")
def _color_jitter(step: Any, spec: InputSpec) -> Op:
    factors = (step.brightness, step.contrast, step.saturation)
    ranges = [None if factor is None else settings.interval(factor, 0) for factor in factors]
    hue = None if step.hue is None else settings.interval(step.hue, -0.5, 0.5)
    return ops.ColorJitter(*ranges, hue, spec.reference(_library(step)))


@translates("RandomPhotometricDistort")
def _photometric_distort(step: Any, spec: InputSpec) -> Op:
    return ops.RandomPhotometricDistort(
        probability=settings.probability(step.p),
        brightness=settings.interval(step.brightness, 0),
        contrast=settings.interval(step.contrast, 0),
        saturation=settings.interval(step.saturation, 0),
        hue=settings.interval(step.hue, -0.5, 0.5),
        reference=spec.reference("v2"),
    )


@translates("RandomChannelPermutation")
def _channel_permutation(step: Any, spec: InputSpec) -> Op:
    spec.require_bytes()
    return ops.RandomChannelPermutation(single_channel=spec.channels == 1)


@translates("Grayscale")
def _grayscale(step: Any, spec: InputSpec) -> Op:
    if step.num_output_channels not in (1, 3):
        raise NotNative(f"it asks for {step.num_output_channels!r} channels")
    return ops.Adjust("Grayscale", None, "Grayscale", 0.0, spec.reference(_library(step)))


def _sometimes(step: Any, spec: InputSpec, effect: str, value: float = 0.0) -> Op:
    """Returns the op that applies one effect with the step's probability."""
    reference = spec.reference(_library(step))
    return ops.Adjust(type(step).__name__, settings.probability(step.p), effect, value, reference)


@translates("RandomGrayscale")
def _random_grayscale(step: Any, spec: InputSpec) -> Op:
    return _sometimes(step, spec, "Grayscale")


@translates("RandomInvert")
def _invert(step: Any, spec: InputSpec) -> Op:
    return _sometimes(step, spec, "Invert")


@translates("RandomAutocontrast")
def _autocontrast(step: Any, spec: InputSpec) -> Op:
    return _sometimes(step, spec, "AutoContrast")


@translates("RandomEqualize")
def _equalize(step: Any, spec: InputSpec) -> Op:
    return _sometimes(step, spec, "Equalize")


@translates("RandomPosterize")
def _posterize(step: Any, spec: InputSpec) -> Op:
    return _sometimes(step, spec, "Posterize", settings.whole(step.bits, 1, 8))


@translates("RandomAdjustSharpness")
def _sharpness(step: Any, spec: InputSpec) -> Op:
    return _sometimes(step, spec, "Sharpness", settings.number(step.sharpness_factor, 0))


@translates("RandomSolarize")
def _solarize(step: Any, spec: InputSpec) -> Op:
    # torch compares bytes with an integer as bytes, and refuses a threshold above them.
    spec.require_bytes()
    limits = (0, 255) if spec.is_tensor else ()
    return _sometimes(step, spec, "Solarize", settings.number(step.threshold, *limits))


@translates("GaussianBlur")
def _gaussian_blur(step: Any, spec: InputSpec) -> Op:
    spec.require_bytes()
    width, height = settings.size(step.kernel_size)
    if width % 2 == 0 or height % 2 == 0:
        raise NotNative("its kernel has an even side")
    return ops.GaussianBlur((height, width), settings.positive_interval(step.sigma))


@translates("RandomErasing")
def _random_erasing(step: Any, spec: InputSpec) -> Op:
    if _library(step) == "v1" and not spec.is_tensor:
        raise NotNative("it takes a tensor; move it after the conversion")
    noisy = step.value is None or isinstance(step.value, str)
    return ops.RandomErasing(
        probability=settings.probability(step.p),
        scale=settings.interval(step.scale, 0),
        ratio=settings.positive_interval(step.ratio),
        counts=(1, 2),
        splits=0,
        eraser=spec.eraser("pixel") if noisy else spec.eraser("const", step.value),
    )


# Policies, whose magnitudes are read from the user's own objects

_FACTORS = ("Brightness", "Color", "Contrast", "Sharpness")
_WHOLE = ("TranslateX", "TranslateY", "Posterize")
_EFFECTS = (
    *(*_FACTORS, *_WHOLE, "ShearX", "ShearY", "Rotate", "Solarize"),
    *("Identity", "AutoContrast", "Equalize", "Invert"),
)
_FRACTIONS_OF_SIDE = (150 / 331, 1 / 3)
_FIXED_BINS = 10  # the number of bins in AutoAugment and AugMix
_SMALL, _LARGE = 100, 1000  # sides at which to see whether a magnitude depends on the image

# For each effect, its magnitudes and whether their sign is random.
_Space = dict[str, tuple[list[float], bool]]


class _Magnitudes:
    """The augmentations that one policy can choose from."""

    def __init__(self, step: Any, spec: InputSpec, bins: Any) -> None:
        self._style = _warp_style(step, spec)
        self._bins = settings.whole(bins, 2)
        self._space = _space(step, self._bins, _SMALL)
        self._large_space = _space(step, self._bins, _LARGE)

    def all(self, used: range) -> tuple[Record, ...]:
        return tuple(self.one(name, used, 1.0) for name in self._space)

    def one(self, name: str, used: range, probability: float) -> Record:
        if name not in _EFFECTS or name not in self._space:
            raise NotNative(f"there is no native op for its {name!r}")
        return params.Augmentation(
            effect=name,
            probability=probability,
            strength=self._strength(name, used),
            is_signed=self._space[name][1],
            offset=float(name in _FACTORS),
            limits=(-math.inf, math.inf),
            filters=(self._style.filter,),
            fill=self._style.fill,
            reference=self._style.reference,
        )

    def _strength(self, name: str, used: range) -> Record:
        values, large = self._space[name][0], self._large_space[name][0]
        if not values:
            return params.Bins((0.0,))
        if not 0 <= used.start < used.stop <= len(values):
            raise NotNative(f"its magnitude is not one of its {len(values)} bins")
        if values != large:
            return params.BinsOfSide(
                _fraction_of_side(name, large), self._bins, (used.start, used.stop)
            )
        reference = self._style.reference
        scale = 255.0 if name == "Solarize" and reference.library == "v2" else 1.0
        chosen = [settings.number(values[i]) * scale for i in used]
        if name == "Solarize" and reference.tensor:  # torch compares in float32.
            chosen = torch.tensor(chosen, dtype=torch.float32).tolist()
        return params.Bins(tuple(int(value) if name in _WHOLE else value for value in chosen))


def _space(step: Any, bins: int, side: int) -> _Space:
    if _library(step) == "v2":
        full = getattr(step, "all_ops", True)
        makers = step._AUGMENTATION_SPACE if full else step._PARTIAL_AUGMENTATION_SPACE
        space = {name: (make(bins, side, side), signed) for name, (make, signed) in makers.items()}
    elif type(step).__name__ == "TrivialAugmentWide":
        space = step._augmentation_space(bins)
    else:
        space = step._augmentation_space(bins, (side, side))
    return {
        name: ([] if values is None or values.ndim == 0 else values.tolist(), bool(signed))
        for name, (values, signed) in space.items()
    }


def _fraction_of_side(name: str, values: list[float]) -> float:
    for fraction in _FRACTIONS_OF_SIDE:
        shifts = torch.linspace(0, fraction * _LARGE, len(values)).tolist()
        if name.startswith("Translate") and values == shifts:
            return fraction
    raise NotNative(f"the magnitudes of its {name!r} are not torchvision's")


@translates("RandAugment")
def _rand_augment(step: Any, spec: InputSpec) -> Op:
    magnitude = settings.whole(step.magnitude, 0)
    choices = _Magnitudes(step, spec, step.num_magnitude_bins).all(range(magnitude, magnitude + 1))
    return ops.RandAugment("RandAugment", choices, (), settings.whole(step.num_ops, 0))


@translates("TrivialAugmentWide")
def _trivial_augment(step: Any, spec: InputSpec) -> Op:
    choices = _Magnitudes(step, spec, step.num_magnitude_bins).all(range(step.num_magnitude_bins))
    return ops.RandAugment("TrivialAugmentWide", choices, (), 1)


@translates("AutoAugment")
def _auto_augment(step: Any, spec: InputSpec) -> Op:
    magnitudes = _Magnitudes(step, spec, _FIXED_BINS)

    def entry(name: str, probability: float, magnitude: int | None) -> Record:
        first = settings.whole(magnitude or 0, 0)
        return magnitudes.one(name, range(first, first + 1), settings.probability(probability))

    listed = step._policies if _library(step) == "v2" else step.policies
    if not listed:
        raise NotNative("it has no policies")
    return ops.AutoAugment(tuple(tuple(entry(*e) for e in policy) for policy in listed))


@translates("AugMix")
def _aug_mix(step: Any, spec: InputSpec) -> Op:
    # It turns a PIL image into a plain tensor first.
    as_tensor = spec if spec.is_tensor else replace(spec, table=spec.table.after(v1.PILToTensor()))
    magnitudes = _Magnitudes(step, as_tensor, _FIXED_BINS)
    return ops.AugMix(
        choices=magnitudes.all(range(settings.whole(step.severity, 1))),
        width=settings.whole(step.mixture_width, 1),
        depth=settings.whole(step.chain_depth, -settings.MAX_SIDE),
        alpha=settings.positive(step.alpha),
        blending="torchvision",
    )

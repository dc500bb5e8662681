"""torchvision's policies. Their magnitudes are read from the user's own objects."""

from typing import Any

import torch

from stoker._transforms.native import policies
from stoker._transforms.native.op import Dialect, Filters, Op
from stoker._transforms.native.policies import UNLIMITED, Augmentation, Bins, BinsOfSide
from stoker._transforms.plan import settings
from stoker._transforms.plan.input_spec import InputSpec
from stoker._transforms.plan.plan import NotNative
from stoker._transforms.plan.torchvision.versions import CPU_DEPENDENT, fill_of, library

_FACTORS = ("Brightness", "Color", "Contrast", "Sharpness")
_WHOLE = ("TranslateX", "TranslateY", "Posterize")
_EFFECTS = (
    *(*_FACTORS, *_WHOLE, "ShearX", "ShearY", "Rotate", "Solarize"),
    *("Identity", "AutoContrast", "Equalize", "Invert"),
)
_FRACTIONS_OF_SIDE = (150 / 331, 1 / 3)
_FIXED_BINS = 10  # of AutoAugment and AugMix
_SMALL, _LARGE = 100, 1000  # sides at which to see whether a magnitude depends on the image

_Space = dict[str, tuple[list[float], bool]]


class _Magnitudes:
    """The augmentations that one policy can choose from."""

    def __init__(
        self, step: Any, given: InputSpec, bins: Any, filters: Filters, tensor: bool
    ) -> None:
        given.require_pil(CPU_DEPENDENT)
        self._bins = settings.whole(bins, 2)
        self._space = _space(step, self._bins, _SMALL)
        self._large_space = _space(step, self._bins, _LARGE)
        self._filter = settings.filter_name(step.interpolation, filters)
        fill = fill_of(step, given)
        self._fill = None if fill is None else given.colour(fill)
        self._dialect = Dialect(library(step), tensor, given.levels.channels == 1)

    def all(self, used: range) -> tuple[Augmentation, ...]:
        return tuple(self.one(name, used, 1.0) for name in self._space)

    def one(self, name: str, used: range, probability: float) -> Augmentation:
        if name not in _EFFECTS or name not in self._space:
            raise NotNative(f"there is no native op for its {name!r}")
        return Augmentation(
            effect=name,
            probability=probability,
            strength=self._strength(name, used),
            is_signed=self._space[name][1],
            offset=float(name in _FACTORS),
            limits=UNLIMITED,
            filters=(self._filter,),
            fill=self._fill,
            dialect=self._dialect,
        )

    def _strength(self, name: str, used: range) -> Bins | BinsOfSide:
        values, large = self._space[name][0], self._large_space[name][0]
        if not values:
            return Bins((0.0,))
        if not 0 <= used.start < used.stop <= len(values):
            raise NotNative(f"its magnitude is not one of its {len(values)} bins")
        if values != large:
            return BinsOfSide(_fraction_of_side(name, large), self._bins, (used.start, used.stop))
        scale = 255.0 if name == "Solarize" and self._dialect.library == "v2" else 1.0
        chosen = [settings.number(values[i]) * scale for i in used]
        if name == "Solarize" and self._dialect.tensor:  # torch compares in float32.
            chosen = torch.tensor(chosen, dtype=torch.float32).tolist()
        return Bins(tuple(int(value) if name in _WHOLE else value for value in chosen))


def _space(step: Any, bins: int, side: int) -> _Space:
    if library(step) == "v2":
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


def _on_pil(step: Any, given: InputSpec, bins: Any) -> _Magnitudes:
    return _Magnitudes(step, given, bins, settings.WARP_FILTERS, tensor=False)


def _rand_augment(step: Any, given: InputSpec) -> Op:
    magnitude = settings.whole(step.magnitude, 0)
    choices = _on_pil(step, given, step.num_magnitude_bins).all(range(magnitude, magnitude + 1))
    return policies.RandAugment("RandAugment", choices, (), settings.whole(step.num_ops, 0))


def _trivial_augment(step: Any, given: InputSpec) -> Op:
    choices = _on_pil(step, given, step.num_magnitude_bins).all(range(step.num_magnitude_bins))
    return policies.RandAugment("TrivialAugmentWide", choices, (), 1)


def _auto_augment(step: Any, given: InputSpec) -> Op:
    magnitudes = _on_pil(step, given, _FIXED_BINS)

    def entry(name: str, probability: float, magnitude: int | None) -> Augmentation:
        first = settings.whole(magnitude or 0, 0)
        return magnitudes.one(name, range(first, first + 1), settings.probability(probability))

    listed = step._policies if library(step) == "v2" else step.policies
    if not listed:
        raise NotNative("it has no policies")
    return policies.AutoAugment(tuple(tuple(entry(*e) for e in policy) for policy in listed))


def _aug_mix(step: Any, given: InputSpec) -> Op:
    # It turns a PIL image into a tensor first.
    magnitudes = _Magnitudes(step, given, _FIXED_BINS, ("nearest", "bilinear"), tensor=True)
    return policies.AugMix(
        magnitudes.all(range(settings.whole(step.severity, 1))),
        settings.whole(step.mixture_width, 1),
        settings.whole(step.chain_depth, -settings.MAX_SIDE),
        settings.positive(step.alpha),
        "torchvision",
    )


TRANSLATORS = {
    "RandAugment": _rand_augment,
    "TrivialAugmentWide": _trivial_augment,
    "AutoAugment": _auto_augment,
    "AugMix": _aug_mix,
}

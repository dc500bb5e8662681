"""What each of timm's named augmentations does at a magnitude."""

import math
from dataclasses import dataclass
from typing import NamedTuple

from stoker._transforms.native.op import Colour, Dialect, Filters, Interval
from stoker._transforms.native.policies import UNLIMITED, Augmentation, Level
from stoker._transforms.plan.plan import NotNative


class _Rule(NamedTuple):
    """At magnitude 10 the effect's value is offset + gain."""

    effect: str
    gain: float = 0.0
    offset: float = 0.0
    signed: bool = False
    whole: bool = False
    limits: Interval = UNLIMITED


_FACTORS = ("Color", "Contrast", "Brightness", "Sharpness")

_RULES = {
    **{name: _Rule(name) for name in ("AutoContrast", "Equalize", "Invert")},
    **{name: _Rule(name, 1.8, 0.1) for name in _FACTORS},
    **{f"{n}Increasing": _Rule(n, 0.9, 1, signed=True, limits=(0.1, math.inf)) for n in _FACTORS},
    **{f"Shear{axis}": _Rule(f"Shear{axis}", 0.3, signed=True) for axis in "XY"},
    **{f"Translate{a}{k}": _Rule(f"Translate{a}", signed=True) for a in "XY" for k in ("", "Rel")},
    "Rotate": _Rule("Rotate", 30, signed=True),
    "Posterize": _Rule("Posterize", 4, whole=True),
    "PosterizeIncreasing": _Rule("Posterize", -4, 4, whole=True),
    "PosterizeOriginal": _Rule("Posterize", 4, 4, whole=True),
    "Solarize": _Rule("Solarize", 256, whole=True, limits=(0, 256)),
    "SolarizeIncreasing": _Rule("Solarize", -256, 256, whole=True, limits=(0, 256)),
    "SolarizeAdd": _Rule("SolarizeAdd", 110, whole=True, limits=(0, 128)),
    "Desaturate": _Rule("Color", -0.5, 0.5, limits=(0, 0.5)),
    "GaussianBlur": _Rule("GaussianBlur", 1.9, 0.1, limits=(0.1, 2)),
    "GaussianBlurRand": _Rule("GaussianBlur", 2),
}


@dataclass(frozen=True)
class Style:
    """What timm calls hparams."""

    filters: Filters
    fill: Colour
    dialect: Dialect
    deviation: float = 0.0
    most: float = 10.0
    shift_fraction: float = 0.45
    shift_pixels: float = 250.0


def augmentation(name: str, probability: float, magnitude: float, style: Style) -> Augmentation:
    if name not in _RULES:
        raise NotNative(f"there is no native op for its {name!r}")
    rule, relative = _RULES[name], name.endswith("Rel")
    gain = rule.gain
    if name.startswith("Translate"):
        gain = style.shift_fraction if relative else style.shift_pixels
    spread = name == "GaussianBlurRand"
    return Augmentation(
        effect=rule.effect,
        probability=probability,
        strength=Level(magnitude, style.deviation, style.most, gain, rule.whole, relative, spread),
        is_signed=rule.signed,
        offset=rule.offset,
        limits=rule.limits,
        filters=style.filters,
        fill=style.fill,
        dialect=style.dialect,
    )

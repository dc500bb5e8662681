"""The published choices of timm's policies.

The AutoAugment policies are those of Cubuk and others (2019), and of EfficientNet ("v0").
"""

_GEOMETRY = ("ShearX", "ShearY", "TranslateXRel", "TranslateYRel")
_GRADED = ("Posterize", "Solarize", "Color", "Contrast", "Brightness", "Sharpness")
_INCREASING = tuple(f"{name}Increasing" for name in _GRADED)
_COMMON = ("AutoContrast", "Equalize", "Rotate", *_GEOMETRY)

RAND = (*_COMMON, "Invert", "SolarizeAdd", *_GRADED)
RAND_INCREASING = (*_COMMON, "Invert", "SolarizeAdd", *_INCREASING)
RAND_3A = ("SolarizeIncreasing", "Desaturate", "GaussianBlur")
AUGMIX = (*_COMMON, *_INCREASING)

# The weighted sets that the "t" section of a RandAugment string can name.
WEIGHTED: dict[str, dict[str, float]] = {
    "weights": dict.fromkeys(RAND_INCREASING, 0.05)
    | dict.fromkeys(("ColorIncreasing", "SharpnessIncreasing", "AutoContrast"), 0.25)
    | {"Rotate": 3, "ShearX": 2, "ShearY": 2, "TranslateXRel": 1, "TranslateYRel": 1},
    "3aw": dict.fromkeys((*_INCREASING, "AutoContrast", "Equalize", "Invert"), 1)
    | dict.fromkeys(RAND_3A, 6)
    | {"Rotate": 3, "ShearX": 2, "ShearY": 2},
}

# A line is one sub-policy: each op with its probability and magnitude.
_V0 = """
    Equalize 0.8 1, ShearY 0.8 4
    Color 0.4 9, Equalize 0.6 3
    Color 0.4 1, Rotate 0.6 8
    Solarize 0.8 3, Equalize 0.4 7
    Solarize 0.4 2, Solarize 0.6 2
    Color 0.2 0, Equalize 0.8 8
    Equalize 0.4 8, SolarizeAdd 0.8 3
    ShearX 0.2 9, Rotate 0.6 8
    Color 0.6 1, Equalize 1.0 2
    Invert 0.4 9, Rotate 0.6 0
    Equalize 1.0 9, ShearY 0.6 3
    Color 0.4 7, Equalize 0.6 0
    Posterize 0.4 6, AutoContrast 0.4 7
    Solarize 0.6 8, Color 0.6 9
    Solarize 0.2 4, Rotate 0.8 9
    Rotate 1.0 7, TranslateYRel 0.8 9
    ShearX 0.0 0, Solarize 0.8 4
    ShearY 0.8 0, Color 0.6 4
    Color 1.0 0, Rotate 0.6 2
    Equalize 0.8 4, Equalize 0.0 8
    Equalize 1.0 4, AutoContrast 0.6 2
    ShearY 0.4 7, SolarizeAdd 0.6 7
    Posterize 0.8 2, Solarize 0.6 10
    Solarize 0.6 8, Equalize 0.6 1
    Color 0.8 6, Rotate 0.4 5
"""

_ORIGINAL = """
    Posterize 0.4 8, Rotate 0.6 9
    Solarize 0.6 5, AutoContrast 0.6 5
    Equalize 0.8 8, Equalize 0.6 3
    Posterize 0.6 7, Posterize 0.6 6
    Equalize 0.4 7, Solarize 0.2 4
    Equalize 0.4 4, Rotate 0.8 8
    Solarize 0.6 3, Equalize 0.6 7
    Posterize 0.8 5, Equalize 1.0 2
    Rotate 0.2 3, Solarize 0.6 8
    Equalize 0.6 8, Posterize 0.4 6
    Rotate 0.8 8, Color 0.4 0
    Rotate 0.4 9, Equalize 0.6 2
    Equalize 0.0 7, Equalize 0.8 8
    Invert 0.6 4, Equalize 1.0 8
    Color 0.6 4, Contrast 1.0 8
    Rotate 0.8 8, Color 1.0 2
    Color 0.8 8, Solarize 0.8 7
    Sharpness 0.4 7, Invert 0.6 8
    ShearX 0.6 5, Equalize 1.0 9
    Color 0.4 0, Equalize 0.6 3
    Equalize 0.4 7, Solarize 0.2 4
    Solarize 0.6 5, AutoContrast 0.6 5
    Invert 0.6 4, Equalize 1.0 8
    Color 0.6 4, Contrast 1.0 8
    Equalize 0.8 8, Equalize 0.6 3
"""

_3A = """
    Solarize 1.0 5
    Desaturate 1.0 10
    GaussianBlurRand 1.0 10
"""


def _policies(table: str, posterize: str = "Posterize") -> list[list[tuple[str, float, float]]]:
    lines = table.replace("Posterize", posterize).strip().splitlines()
    rows = [[entry.split() for entry in line.split(",")] for line in lines]
    return [[(name, float(p), float(magnitude)) for name, p, magnitude in row] for row in rows]


AUTO = {
    "v0": _policies(_V0),
    "v0r": _policies(_V0, "PosterizeIncreasing"),
    "original": _policies(_ORIGINAL, "PosterizeOriginal"),
    "originalr": _policies(_ORIGINAL, "PosterizeIncreasing"),
    "3a": _policies(_3A),
}

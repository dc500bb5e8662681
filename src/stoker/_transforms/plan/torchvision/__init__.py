"""Translates torchvision's v1 and v2 transforms."""

from collections.abc import Callable
from typing import Any

from torchvision import transforms as v1
from torchvision.transforms import v2

from stoker._transforms.native.op import Op
from stoker._transforms.plan.input_spec import InputSpec
from stoker._transforms.plan.torchvision import colour, geometry, policies

Translator = Callable[[Any, InputSpec], Op]


def both_versions(*names: str) -> tuple[type, ...]:
    return tuple(getattr(version, name) for name in names for version in (v1, v2))


TRANSLATORS: dict[type, Translator] = {
    kind: translator
    for module in (geometry, colour, policies)
    for name, translator in module.TRANSLATORS.items()
    for kind in both_versions(name)
}

# Each output value depends only on the level and the channel of its input.
VALUE_STEPS = (
    *both_versions("ToTensor", "PILToTensor", "ConvertImageDtype", "Normalize"),
    *(v2.ToImage, v2.ToDtype, v2.ToPureTensor, v2.Identity, v2.RGB),
)

"""What makes one of our ops a callable of its own."""

from dataclasses import fields
from functools import lru_cache
from typing import Any

from PIL import Image

from stoker._transforms.plan.chain import Chain
from stoker._transforms.plan.inline import CHANNELS, CompiledChain
from stoker._transforms.plan.input_spec import InputSpec
from stoker._transforms.plan.plan import NotNative
from stoker._transforms.plan.steps import OwnStep


class PilStep(OwnStep):
    """A frozen dataclass that takes a PIL image. Alone, it draws from torch's global generator."""

    def __post_init__(self) -> None:
        for field in fields(self):  # type: ignore[arg-type]
            if isinstance(value := getattr(self, field.name), list):
                object.__setattr__(self, field.name, tuple(value))
        self._check(self._usual_input())

    def __call__(self, image: Any) -> Any:
        if not isinstance(image, Image.Image) or image.mode not in CHANNELS:
            kind = f"mode {image.mode}" if isinstance(image, Image.Image) else type(image).__name__
            raise TypeError(f"{type(self).__name__} takes an RGB or grey PIL image, not {kind}")
        return _compiled(self, image.mode)(image)

    def _usual_input(self) -> InputSpec:
        return InputSpec.pil_image()

    def _check(self, given: InputSpec) -> Chain:
        try:
            return Chain(given).with_op(self._lower(given))
        except NotNative as reason:
            raise ValueError(f"{type(self).__name__}: {reason}") from None


@lru_cache(maxsize=64)
def _compiled(step: PilStep, mode: str) -> CompiledChain:
    return CompiledChain(step._check(InputSpec.pil_image(CHANNELS[mode])))

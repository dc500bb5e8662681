"""Runs native steps on one PIL image, from Python.

This serves the steps that follow an unknown callable, and stoker.ops used outside a loader.
"""

import threading
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from PIL import Image

from stoker import _core
from stoker._base.host import instruction_set
from stoker._base.names import step_name
from stoker._base.seeding import draw_seed
from stoker._base.stopwatch import NATIVE_STEPS, timed
from stoker._transforms.native.graph import NativeGraph
from stoker._transforms.plan.chain import Chain
from stoker._transforms.plan.input_spec import InputSpec
from stoker._transforms.plan.plan import ImageType, Transform, applied

CHANNELS = {"L": 1, "RGB": 3}  # of the modes that the core takes

_this_thread = threading.local()


class CompiledChain:
    is_native = True

    def __init__(self, chain: Chain) -> None:
        self._form = chain.given.levels.form
        self._view = chain.view()
        self._program = NativeGraph((), (self._view,))
        self._plan = self._program.compile()
        self.__name__ = " + ".join(verdict.step for verdict in chain.placements)

    def __call__(self, image: Image.Image) -> Any:
        return timed(NATIVE_STEPS, self._run, image)

    def _run(self, image: Image.Image) -> Any:
        pixels = np.asarray(image).reshape(image.height, image.width, -1)
        seed = draw_seed(self._program.is_random) if self._view.ops else 0
        (made,) = _runner().run(self._plan, seed, pixels)
        result = self._form.image(self._view, *made)
        if self._form is ImageType.PIL:
            result.info = image.info.copy()
        return result


class NativeIfPil:
    """Steps whose input is only known when it comes. They are native if it is a PIL image."""

    is_native = True

    def __init__(self, steps: Sequence[Transform]) -> None:
        self._steps = tuple(steps)
        self.__name__ = " + ".join(map(step_name, steps))
        self._by_mode: dict[str, tuple[Transform, ...]] = {}

    def __call__(self, image: Any) -> Any:
        known = isinstance(image, Image.Image) and image.mode in CHANNELS and min(image.size) > 0
        return applied(self._for_mode(image.mode) if known else self._steps, image)

    def _for_mode(self, mode: str) -> tuple[Transform, ...]:
        if mode not in self._by_mode:
            chain, _ = Chain(InputSpec.pil_image(CHANNELS[mode]), alone=True).extended(self._steps)
            self._by_mode[mode] = (CompiledChain(chain), *self._steps[len(chain.placements) :])
        return self._by_mode[mode]


def make_views(branches: Sequence[Sequence[Transform]], image: Any) -> tuple[Any, ...]:
    """Each branch gets a copy, since a step may work in place."""
    return tuple(applied(steps, _copy(image)) for steps in branches)


def _copy(image: Any) -> Any:
    if isinstance(image, torch.Tensor):
        return image.clone()
    return image.copy() if isinstance(image, Image.Image | np.ndarray) else image


def _runner() -> _core.Runner:
    runners, simd = vars(_this_thread), instruction_set()
    if simd not in runners:
        runners[simd] = _core.Runner(simd, None, 0)
    runner: _core.Runner = runners[simd]
    return runner

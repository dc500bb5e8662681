"""Consecutive steps that the core runs as one, and the callables that run them from Python.

The callables serve the steps that follow a Python step, and `stoker.ops` outside a loader.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch
from PIL import Image
from torchvision import tv_tensors

from stoker._base.names import step_name
from stoker._base.seeding import draw_seed
from stoker._base.stopwatch import NATIVE_STEPS, timed
from stoker._transforms.lazy.image import fits, node_of, render_plan
from stoker._transforms.lazy.state import thread
from stoker._transforms.native import NativeGraph, Normalising, Op, Size, View
from stoker._transforms.plan.input_spec import InputSpec
from stoker._transforms.plan.plan import ImageType, NotNative, Placement, Transform, applied
from stoker._transforms.plan.steps import is_normalize, is_value_step, spec_after, to_op
from stoker._transforms.render import current_context

CHANNELS = {"L": 1, "RGB": 3}  # for each of Pillow's modes that the core takes

_AFTER_ERASING = "erasing floats is native only as the last step; move the erasing to the end"


@dataclass(frozen=True)
class NativeRun:
    """The ops for some consecutive steps of a transform. Adding a step returns a longer run."""

    spec: InputSpec  # the image after these steps, which the next would be given
    ops: tuple[Op, ...] = ()
    placements: tuple[Placement, ...] = ()  # one for each step taken in
    after_erasing: Normalising | None = None  # a Normalize that follows the erasing of floats
    alone: bool = False  # It will run on single images, and not know their places in the batch.

    @property
    def has_erased_floats(self) -> bool:
        """Whether an op works on the converted image. No op on bytes can come after that one."""
        return any(op.works_on_floats for op in self.ops)

    def extended(self, steps: Sequence[Transform]) -> tuple["NativeRun", str]:
        """Takes in as many steps as it can. Also returns why it did not take the next."""
        run = self
        for step in steps:
            try:
                run = run.with_step(step)
            except NotNative as reason:
                return run, str(reason)
        return run, ""

    def with_step(self, step: Transform) -> "NativeRun":
        """Takes in one step, or raises NotNative."""
        if is_value_step(step):
            run, remark = self._with_value_step(step), ""
        else:
            op = to_op(step, self.spec)
            run, remark = replace(self.with_op(op), spec=spec_after(step, op, self.spec)), op.remark
        return replace(run, placements=(*self.placements, Placement(step_name(step), True, remark)))

    def with_op(self, op: Op) -> "NativeRun":
        if self.alone and op.needs_batch_slot:
            raise NotNative("with splits it needs the whole batch; make all steps before it native")
        on_floats = self.has_erased_floats or op.works_on_floats
        if on_floats and (op.works_on_bytes or self.after_erasing):
            raise NotNative(_AFTER_ERASING)
        spec = replace(self.spec, size=op.output_size(self.spec.size))
        return replace(self, spec=spec, ops=(*self.ops, op))

    def view(self, dtype: torch.dtype | None = None, channels_last: bool | None = None) -> View:
        """Returns the run for the core. By default the layout is the one that Python expects."""
        table = self.spec.table.cast(dtype)
        packed = table.image_type is ImageType.PIL if channels_last is None else channels_last
        normalising = self.after_erasing or Normalising()
        return View(self.ops, table.channels, table.dtype, table.for_core(), normalising, packed)

    def _with_value_step(self, step: Transform) -> "NativeRun":
        before, after = self.spec.table, self.spec.table.after(step)
        run = replace(self, spec=replace(self.spec, table=after))
        same_form = (before.dtype, before.channels) == (after.dtype, after.channels)
        if not self.has_erased_floats or (same_form and not is_normalize(step)):
            return run
        # The core can apply one Normalize of float32 to the erased rectangles, and nothing else.
        plain = before.dtype == torch.float32 and before.channels == after.channels
        if not (is_normalize(step) and plain) or self.after_erasing:
            raise NotNative(_AFTER_ERASING)
        return replace(run, after_erasing=after.normalising)


class CompiledRun:
    """A native run as a function of one PIL image. It draws from torch's global generator."""

    is_native = True

    def __init__(self, run: NativeRun) -> None:
        self.__name__ = " + ".join(placement.step for placement in run.placements)
        self._image_type = run.spec.table.image_type
        self._view = run.view()
        self._graph = NativeGraph((), (self._view,))
        self._plan = self._graph.compile()
        self._output = self._view.output()

    def __call__(self, image: Image.Image) -> Any:
        return timed(NATIVE_STEPS, self._render, image)

    def _render(self, image: Image.Image) -> Any:
        seed = draw_seed(self._graph.is_random) if self._view.ops else 0
        views = render_plan(image, self._plan, seed)
        if views is None:
            pixels = _pixels_of(image)
            if (tensor := self._render_in_batch(pixels, seed)) is not None:
                return tensor
            views = current_context().render_pixels(pixels, self._plan, seed)
        result = self._image_type.image(self._view, *views[0])
        if self._image_type is ImageType.PIL:
            result.info = image.info.copy()
        return result

    def _render_in_batch(self, pixels: np.ndarray, seed: int) -> torch.Tensor | None:
        """Writes a tensor straight into the worker's batch, if that lends its memory."""
        view, allocate = self._view, thread.lazy and thread.lazy.allocate
        if not allocate or self._image_type is ImageType.PIL:
            return None
        size: Size | None = pixels.shape[0], pixels.shape[1]
        for op in view.ops:
            size = op.output_size(size)
        if size is None or not fits(*size):
            return None
        tensor = allocate((view.channels, *size), view.dtype, False)
        if tensor is None or not current_context().render_into(
            pixels, view.ops, self._output, tensor.data_ptr(), tensor.nbytes, seed
        ):
            return None
        return tv_tensors.Image(tensor) if self._image_type is ImageType.TV_IMAGE else tensor


def _pixels_of(image: Image.Image) -> np.ndarray:
    """Returns H x W x C bytes. Those of a lazy image that was made from an array need no copy."""
    node = node_of(image)
    if node is not None and node.parent is None and node.file is None and node.pixels is not None:
        return node.pixels
    return np.asarray(image).reshape(image.height, image.width, -1)


class NativeIfPil:
    """Steps whose input is not known ahead. They run natively if it is a grey or RGB PIL image."""

    is_native = True

    def __init__(self, steps: Sequence[Transform]) -> None:
        self.__name__ = " + ".join(map(step_name, steps))
        self._steps = tuple(steps)
        self._by_mode: dict[str, tuple[Transform, ...]] = {}

    def __call__(self, image: Any) -> Any:
        known = isinstance(image, Image.Image) and image.mode in CHANNELS and min(image.size) > 0
        return applied(self._for_mode(image.mode) if known else self._steps, image)

    def __reduce__(self) -> tuple[Any, ...]:
        """Leaves out the compiled plans, which cannot be pickled."""
        return NativeIfPil, (self._steps,)

    def _for_mode(self, mode: str) -> tuple[Transform, ...]:
        if mode not in self._by_mode:
            start = NativeRun(InputSpec.pil_image(CHANNELS[mode]), alone=True)
            run, _ = start.extended(self._steps)
            self._by_mode[mode] = (CompiledRun(run), *self._steps[len(run.placements) :])
        return self._by_mode[mode]


@dataclass(frozen=True)
class ViewMaker:
    """Makes a tuple of views of one image, each with its own steps."""

    branches: Sequence[Sequence[Transform]]

    is_native = True  # It only copies, and the branches' steps are timed under their own names.

    def __call__(self, image: Any) -> tuple[Any, ...]:
        # Each branch gets a copy, since a step may work in place.
        return tuple(applied(steps, _copy(image)) for steps in self.branches)


def _copy(image: Any) -> Any:
    if isinstance(image, torch.Tensor):
        return image.clone()
    return image.copy() if isinstance(image, Image.Image | np.ndarray) else image

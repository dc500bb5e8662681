"""The plan for a transform: which of its steps the core runs, and which are left to Python."""

import enum
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from PIL import Image
from torchvision import tv_tensors

from stoker._base.fields import Fields, fields_in
from stoker._base.names import step_name
from stoker._base.stopwatch import timed
from stoker._transforms.native import NativeGraph, Size, View

Transform = Callable[[Any], Any]


def applied(steps: Iterable[Transform], value: Any) -> Any:
    """Applies steps in turn, and times each for `stats()`."""
    for step in steps:
        # A native call times itself, since it may have to run the user's steps after all.
        is_native = getattr(step, "is_native", False) is True
        value = step(value) if is_native else timed(step_name(step), step, value)
    return value


class NotNative(Exception):
    """A step has to run in Python. The message says why, and what would change that."""


class ImageType(enum.Enum):
    """The type that the image has at some point of a transform."""

    PIL = enum.auto()
    TENSOR = enum.auto()
    TV_IMAGE = enum.auto()

    def image(self, view: View, data: np.ndarray, height: int, width: int) -> Any:
        """Wraps the bytes that the core wrote for one view as an image of this type."""
        if self is ImageType.PIL:
            return Image.frombytes("RGB" if view.channels == 3 else "L", (width, height), data.data)
        tensor = torch.from_numpy(data).view(view.dtype).view(view.channels, height, width)
        return tv_tensors.Image(tensor) if self is ImageType.TV_IMAGE else tensor


@dataclass(frozen=True)
class Placement:
    """Where one of the user's steps runs, for `explain`."""

    step: str
    native: bool
    remark: str = ""


@dataclass(frozen=True)
class PythonSteps:
    """The steps that are left for Python to apply to one view."""

    image_type: ImageType  # the type that the first step expects
    steps: tuple[Transform, ...]


@dataclass(frozen=True)
class TransformPlan:
    """A transform as native ops, then Python steps for each view, then Python steps for all."""

    steps: tuple[Transform, ...]  # the user's own, all of them
    program: NativeGraph
    # The size of each view, if samples go straight into the batch and not through Python.
    stacked_sizes: tuple[Size, ...] | None
    view_steps: tuple[PythonSteps, ...]  # one for each view
    forks: bool  # A sample's image is then a tuple of its views.
    rest: tuple[Transform, ...]  # applied to that image, after the steps of each view
    joins_views: bool  # The batch has them one after another in one tensor, as timm's splits.
    placements: tuple[Placement, ...]
    find_fields: Callable[[Any], Fields] = fields_in  # in a target that the plan was not made for

    @property
    def has_python_steps(self) -> bool:
        return bool(self.rest) or any(python.steps for python in self.view_steps)

    @property
    def shows_pil_images(self) -> bool:
        return any(python.image_type is ImageType.PIL for python in self.view_steps)

    def image(
        self,
        views: Iterable[tuple[np.ndarray, int, int]],
        info: dict[Any, Any],
        to_pil: Callable[[np.ndarray], Image.Image] | None = None,
    ) -> Any:
        """Turns the core's views into the input of `rest`. PIL images get `info` from Pillow.

        `to_pil` makes those images from H x W x C bytes, if they are not to be ordinary ones.
        """
        images = []
        for view, python, rendered in zip(self.program.views, self.view_steps, views, strict=True):
            if to_pil and python.image_type is ImageType.PIL:
                data, height, width = rendered
                image = to_pil(data.reshape(height, width, view.channels))
            else:
                image = python.image_type.image(view, *rendered)
            if python.image_type is ImageType.PIL:
                image.info = info.copy()
            images.append(applied(python.steps, image))
        return tuple(images) if self.forks else images[0]

"""Reads the settings that torchvision's v1 and v2 transforms store differently."""

from typing import Any

import torch
from PIL import Image
from torchvision import tv_tensors
from torchvision.transforms import v2

from stoker._transforms.native.op import Library
from stoker._transforms.plan.input_spec import InputSpec
from stoker._transforms.plan.plan import ImageType

_TYPES = {
    ImageType.PIL: Image.Image,
    ImageType.TENSOR: torch.Tensor,
    ImageType.TV_IMAGE: tv_tensors.Image,
}

CPU_DEPENDENT = "torch's result on a tensor depends on the CPU"


def library(step: Any) -> Library:
    return "v2" if isinstance(step, v2.Transform) else "v1"


def fill_of(step: Any, given: InputSpec) -> Any:
    if library(step) == "v1":
        return step.fill
    return step._fill.get(_TYPES[given.levels.form], step._fill.get("others"))

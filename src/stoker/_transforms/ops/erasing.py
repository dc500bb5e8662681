"""timm's random erasing, and Cutout."""

from dataclasses import KW_ONLY, dataclass, replace
from functools import lru_cache
from typing import Any

import numpy as np
import torch

from stoker import _core
from stoker._base.host import instruction_set
from stoker._base.seeding import draw_seed
from stoker._engine.device.floats import Patches
from stoker._transforms.native import erasing
from stoker._transforms.native.graph import NativeGraph, Normalising
from stoker._transforms.native.op import Op
from stoker._transforms.ops.step import PilStep
from stoker._transforms.plan import settings
from stoker._transforms.plan.input_spec import InputSpec
from stoker._transforms.plan.levels import Levels
from stoker._transforms.plan.plan import NotNative


def _tensor_input(channels: int, dtype: torch.dtype) -> InputSpec:
    return InputSpec(Levels(torch.zeros(channels, 1, 256, dtype=dtype), Normalising()), None)


class _Erasing(PilStep):
    """Also takes a tensor, C x H x W or N x C x H x W, and leaves it as it was."""

    def __call__(self, image: Any) -> Any:
        if getattr(self, "splits", 0) > 1 and getattr(image, "ndim", 0) != 4:
            raise ValueError(
                "erasing with splits has to know each image's place in the batch; "
                "make all the steps before it native, or call it on the whole batch"
            )
        if not isinstance(image, torch.Tensor):
            return super().__call__(image)
        if image.ndim not in (3, 4) or image.shape[-3] not in (1, 3):
            shape = tuple(image.shape)
            raise ValueError(f"{type(self).__name__} takes one or three channels, not {shape}")
        result = image.clone()
        batch = result if result.ndim == 4 else result.unsqueeze(0)
        count, channels, height, width = batch.shape
        samples = np.array([(slot, slot, height, width) for slot in range(count)], np.int64)
        plan = _plan(self, channels, image.dtype)
        draws = _core.Redrawn(plan, draw_seed(), 0, count, samples.reshape(-1, 4))
        Patches.of(draws, instruction_set()).erase(batch)
        return result

    def _usual_input(self) -> InputSpec:
        return _tensor_input(3, torch.float32)


@lru_cache(maxsize=64)
def _plan(step: _Erasing, channels: int, dtype: torch.dtype) -> _core.Plan:
    """Only erasing on floats yields patches, and they serve for bytes as well."""
    view = step._check(_tensor_input(channels, dtype)).view()
    (op,) = view.ops
    assert isinstance(op, erasing.RandomErasing | erasing.Cutout)
    on_floats = replace(op, eraser=op.eraser._replace(on_floats=True))
    return NativeGraph((), (replace(view, ops=(on_floats,)),)).compile()


@dataclass(frozen=True)
class RandomErasing(_Erasing):
    """timm's, for the end of a transform.

    Args:
        mode: "const" writes zeros, "rand" a normal draw for each channel, and "pixel" one for each
            value. The last two need floats.
        max_count: From one to this many rectangles share the area.
        splits: With two or more, the first of that many parts of each batch is not erased.
    """

    p: float = 0.5
    _: KW_ONLY
    mode: str = "const"
    max_count: int = 1
    splits: int = 0
    scale: tuple[float, float] = (0.02, 1 / 3)
    ratio: tuple[float, float] = (0.3, 1 / 0.3)

    def _lower(self, given: InputSpec) -> Op:
        if self.mode not in ("const", "rand", "pixel"):
            raise NotNative(f"the mode is 'const', 'rand' or 'pixel', not {self.mode!r}")
        return erasing.RandomErasing(
            settings.number(self.p, 0, 1),
            settings.interval(self.scale, 0, 1),
            settings.positive_interval(self.ratio),
            counts=(1, settings.whole(self.max_count, 1) + 1),
            splits=settings.whole(self.splits, 0),
            eraser=given.eraser(self.mode),
        )


@dataclass(frozen=True)
class Cutout(_Erasing):
    """Fills squares around random pixels, cut off at the edges (DeVries and Taylor, 2017).

    As in the paper's code, a square reaches `length // 2` each way. `fill` is in the units of the
    image at that point, so after Normalize the default is the mean colour.
    """

    length: int
    _: KW_ONLY
    count: int = 1
    p: float = 1.0
    fill: float | tuple[float, ...] = 0

    def _lower(self, given: InputSpec) -> Op:
        return erasing.Cutout(
            settings.number(self.p, 0, 1),
            settings.whole(self.length, 0),
            settings.whole(self.count, 0),
            given.eraser("const", self.fill),
        )

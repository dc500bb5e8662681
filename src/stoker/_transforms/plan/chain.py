"""A run of steps that the core carries out as one."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import torch

from stoker._base.names import step_name
from stoker._transforms.native import colour, containers, erasing, policies
from stoker._transforms.native.graph import Normalising, View
from stoker._transforms.native.op import Op, walk
from stoker._transforms.plan.input_spec import InputSpec
from stoker._transforms.plan.levels import Levels
from stoker._transforms.plan.plan import ImageType, NotNative, Placement, Transform
from stoker._transforms.plan.steps import given_after, is_normalize, is_value_step, to_op

_CONTAINERS = (containers.RandomApply, containers.RandomChoice, containers.RandomOrder)


@dataclass(frozen=True)
class Chain:
    given: InputSpec  # to the step that would come next
    ops: tuple[Op, ...] = ()
    placements: tuple[Placement, ...] = ()  # one for each step taken in
    erased: bool = False  # Floats have been erased. That happens last, so no pixel may move now.
    after_erasing: Normalising | None = None
    alone: bool = False  # It will not know an image's place in the batch.

    def extended(self, steps: Sequence[Transform]) -> tuple["Chain", str]:
        """Takes in as many steps as it can, and says why it did not take the next."""
        chain = self
        for step in steps:
            try:
                chain = chain.with_step(step)
            except NotNative as reason:
                return chain, str(reason)
        return chain, ""

    def with_step(self, step: Transform) -> "Chain":
        if is_value_step(step):
            chain, remark = self._with_value_step(step), ""
        else:
            op = to_op(step, self.given)
            chain = replace(self.with_op(op), given=given_after(step, op, self.given))
            remark = next(filter(None, (_remark(inner) for inner in walk(op))), "")
        return replace(
            chain, placements=(*self.placements, Placement(step_name(step), True, remark))
        )

    def with_op(self, op: Op) -> "Chain":
        if self.alone and any(getattr(inner, "splits", 0) > 1 for inner in walk(op)):
            raise NotNative("with splits it needs the whole batch; make all steps before it native")
        kinds = {_erases_floats(inner) for inner in walk(op) if not isinstance(inner, _CONTAINERS)}
        if (self.erased or True in kinds) and (False in kinds or self.after_erasing):
            raise NotNative("erasing floats is native only at the end; move that after it")
        given = InputSpec(self.given.levels, op.output_size(self.given.size))
        return replace(self, given=given, ops=(*self.ops, op), erased=self.erased or True in kinds)

    def view(self, dtype: torch.dtype | None = None, channels_last: bool | None = None) -> View:
        """With no `channels_last`, the layout is the one that Python steps expect."""
        levels = self.given.levels.cast(dtype)
        packed = levels.form is ImageType.PIL if channels_last is None else channels_last
        normalising = self.after_erasing or Normalising()
        return View(self.ops, levels.channels, levels.dtype, levels.table(), normalising, packed)

    def _with_value_step(self, step: Transform) -> "Chain":
        before, after = self.given.levels, self.given.levels.after(step)
        chain = replace(self, given=InputSpec(after, self.given.size))
        if not self.erased or (not is_normalize(step) and _has_same_values(before, after)):
            return chain
        plain = before.dtype == torch.float32 and before.channels == after.channels
        if not (is_normalize(step) and plain) or self.after_erasing:
            raise NotNative("erasing floats is native only at the end; move that after it")
        return replace(chain, after_erasing=after.normalising)


def _has_same_values(before: Levels, after: Levels) -> bool:
    return (before.dtype, before.channels) == (after.dtype, after.channels)


def _erases_floats(op: Op) -> bool:
    return isinstance(op, erasing.RandomErasing | erasing.Cutout) and op.eraser.on_floats


def _remark(op: Op) -> str:
    """Where the result is not the original's bit for bit."""
    if isinstance(op, colour.GaussianBlur):
        return "within one level of torchvision's, which depends on the CPU"
    if isinstance(op, policies.AugMix) and op.blending == "torchvision":
        return "the same on every CPU, where torchvision's warps differ slightly among them"
    return ""

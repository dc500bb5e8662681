"""Splits a transform into the longest native prefix and the rest."""

from collections.abc import Sequence

import torch
from torchvision.transforms import v2

from stoker.ops.geometry import CenterCrop, Op, RandomFlip
from stoker.plan.levels import Levels
from stoker.plan.plan import Form, NativePlan, Plan, Transform, Verdict, output_size
from stoker.plan.torchvision import NotNative, is_value_step, to_op


def make_plan(
    steps: Sequence[Transform], *, dtype: torch.dtype | None, channels_last: bool, can_stack: bool
) -> Plan:
    """`can_stack` is false if Python needs the samples one by one even after a native transform."""
    ops: list[Op] = []
    levels = Levels()
    verdicts = []
    for step in steps:
        try:
            remark = ""
            if is_value_step(step):
                levels = levels.after(step)
            else:
                op = to_op(step)
                remark = _check_input(step, op, levels)
                ops.append(op)
        except NotNative as reason:
            verdicts.append(Verdict(_step_name(step), False, str(reason)))
            break
        verdicts.append(Verdict(_step_name(step), True, remark))
    rest = tuple(steps[sum(verdict.native for verdict in verdicts) :])
    verdicts += [Verdict(_step_name(step), False, "it follows a Python step") for step in rest[1:]]

    stacked = can_stack and not rest and output_size(tuple(ops)) is not None
    if stacked:
        levels = levels.cast(dtype)
    packed = channels_last if stacked else levels.form is Form.PIL
    native = NativePlan(tuple(ops), levels.dtype, levels.table(), packed, stacked)
    return Plan(native, levels.form, rest, tuple(verdicts))


def python_plan(steps: Sequence[Transform]) -> Plan:
    """For a data set that makes its own samples."""
    verdicts = [Verdict(_step_name(step), False, "its input is made in Python") for step in steps]
    nothing = NativePlan((), torch.uint8, None, channels_last=False, stacked=False)
    return Plan(nothing, Form.PIL, tuple(steps), tuple(verdicts))


def _step_name(step: Transform) -> str:
    return str(getattr(step, "__name__", type(step).__name__))


def _check_input(step: Transform, op: Op, levels: Levels) -> str:
    """Raises NotNative if the op would differ on this input. Returns a remark for `explain`.

    The core moves pixels first and converts them last. A flip does not mind that, but padding and
    resizing would be done on other values.
    """
    if levels.form is Form.PIL or isinstance(op, RandomFlip):
        return ""
    if levels.dtype != torch.uint8:
        raise NotNative(f"its input is {levels.dtype}; move it before the conversion")
    if isinstance(op, CenterCrop):
        return ""
    if not getattr(step, "antialias", False):
        raise NotNative("it resizes a tensor without antialiasing; pass antialias=True")
    if getattr(op, "interpolation", None) == "bilinear":
        return "gives Pillow's pixels, within two levels of torchvision's for a uint8 tensor"
    if not isinstance(step, v2.Transform):
        raise NotNative("v1 resizes a tensor in floats, and bicubic then overshoots; resize first")
    return "gives Pillow's pixels, usually within two levels of torchvision's for a uint8 tensor"

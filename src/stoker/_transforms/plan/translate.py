"""Splits a transform into the longest native prefix and the rest."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import reduce

import torch
from torchvision.transforms import ToPILImage, v2

from stoker._base.names import step_name
from stoker._transforms.native import NativeGraph, Op
from stoker._transforms.plan.input_spec import InputSpec
from stoker._transforms.plan.native_run import NativeIfPil, NativeRun, ViewMaker
from stoker._transforms.plan.plan import (
    ImageType,
    NotNative,
    Placement,
    PythonSteps,
    Transform,
    TransformPlan,
)
from stoker._transforms.plan.steps import OwnFork, branches, is_fork, is_known, is_value_step

_AFTER_PYTHON = "it follows a Python step; move it before that"
_NO_IMAGE = "it is handed rows of a tensor; for uint8 images, use stoker.sources.Arrays"
_IF_PIL = "one image at a time, if it is handed a PIL image"


@dataclass(frozen=True)
class _PythonPart:
    """Steps that are called from Python."""

    steps: tuple[Transform, ...] = ()
    placements: tuple[Placement, ...] = ()


@dataclass(frozen=True)
class _Split:
    """A transform as shared ops, then a native and a Python part for each view, then the rest."""

    shared: tuple[Op, ...]
    views: list[tuple[NativeRun, _PythonPart]]
    rest: _PythonPart
    placements: tuple[Placement, ...]  # for all the steps except those in `rest`
    forks: bool


def make_plan(
    steps: Sequence[Transform],
    spec: InputSpec,
    *,
    dtype: torch.dtype | None,
    channels_last: bool,
    can_stack: bool,
) -> TransformPlan:
    """Plans a transform for images that the core reads.

    `can_stack` is false if Python needs the samples one by one even after a native transform.
    """
    split = _split(steps, spec)
    sizes = [run.spec.size for run, _ in split.views]
    native = not split.rest.steps and not any(python.steps for _, python in split.views)
    stacked = can_stack and native and None not in sizes
    views = [run.view(dtype, channels_last) if stacked else run.view() for run, _ in split.views]
    return TransformPlan(
        steps=tuple(steps),
        program=NativeGraph(split.shared, tuple(views)),
        stacked_sizes=tuple(size for size in sizes if size) if stacked else None,
        view_steps=tuple(
            PythonSteps(run.spec.table.image_type, python.steps) for run, python in split.views
        ),
        forks=split.forks,
        rest=split.rest.steps,
        joins_views=_joins_views(steps),
        placements=split.placements + split.rest.placements,
    )


def python_plan(steps: Sequence[Transform], may_get_pil: bool) -> TransformPlan:
    """Plans a transform for a dataset that makes its own samples."""
    rest = _in_python(steps, "" if may_get_pil else _NO_IMAGE, may_get_pil)
    return TransformPlan(
        tuple(steps),
        NativeGraph((), ()),
        None,
        (),
        False,
        rest.steps,
        _joins_views(steps),
        rest.placements,
    )


def _joins_views(steps: Sequence[Transform]) -> bool:
    return any(isinstance(step, OwnFork) and step._joins_views for step in steps)


def _split(steps: Sequence[Transform], spec: InputSpec) -> _Split:
    shared, reason = NativeRun(spec).extended(steps)
    rest = steps[len(shared.placements) :]
    if rest and is_fork(rest[0]):
        try:
            return _split_at_fork(shared, rest[0], rest[1:])
        except NotNative as refusal:
            reason = str(refusal)
    python = _in_python(rest, reason, pil=not shared.spec.is_tensor)
    return _Split((), [(shared, _PythonPart())], python, shared.placements, forks=False)


def _split_at_fork(shared: NativeRun, fork: Transform, following: Sequence[Transform]) -> _Split:
    if shared.has_erased_floats:
        raise NotNative("erasing floats is native only as the last step; move it into the views")
    placements = [*shared.placements, Placement(step_name(fork), True)]
    views = []
    for index, (ops, steps) in enumerate(branches(fork, shared.spec)):
        run, reason = reduce(NativeRun.with_op, ops, NativeRun(shared.spec)).extended(steps)
        python = _in_python(steps[len(run.placements) :], reason, pil=not run.spec.is_tensor)
        views.append((run, python))
        for placement in run.placements + python.placements:
            placements.append(replace(placement, step=f"view {index}: {placement.step}"))
    for done, step in enumerate(following):
        try:
            views = [(_for_each_view(step, run, python), python) for run, python in views]
        except NotNative as reason:
            rest = _in_python(following[done:], str(reason), pil=False)
            return _Split(shared.ops, views, rest, tuple(placements), forks=True)
        placements.append(Placement(step_name(step), True))
    return _Split(shared.ops, views, _PythonPart(), tuple(placements), forks=True)


def _for_each_view(step: Transform, run: NativeRun, python: _PythonPart) -> NativeRun:
    """Adds a step that follows a fork to one view.

    v2 transforms every image of a tuple, except that of plain tensors it transforms only the first.
    """
    if python.steps:
        raise NotNative(_AFTER_PYTHON)
    reaches_all = (
        isinstance(step, v2.Transform) and run.spec.table.image_type is not ImageType.TENSOR
    )
    if not (reaches_all and is_value_step(step)):
        raise NotNative("it takes a tuple of views; v2's ToImage, ToDtype and Normalize are native")
    return run.with_step(step)


def _in_python(steps: Sequence[Transform], reason: str, pil: bool) -> _PythonPart:
    """Plans steps that are called from Python.

    `reason` is why the first is not native, if that is known.
    While the image may still be a PIL image, runs of known steps go back into the core.
    """
    calls: list[Transform] = []
    placements: list[Placement] = []
    while rest := steps[len(placements) :]:
        step = rest[0]
        run, refusal = NativeRun(InputSpec.pil_image(), alone=True).extended(
            rest if pil else rest[:1]
        )
        if pil and not reason and run.placements:
            calls.append(NativeIfPil(rest[: len(run.placements)]))
            placements += [replace(v, remark=v.remark or _IF_PIL) for v in run.placements]
            pil = not run.spec.is_tensor
        elif pil and not reason and isinstance(step, OwnFork) and is_fork(step):
            call, placement = _views_in_python(step)
            calls.append(call)
            placements.append(placement)
            pil = False
        else:
            known = is_known(type(step)) and (not pil or is_value_step(step))
            calls.append(step)
            placements.append(
                Placement(step_name(step), False, reason or (_AFTER_PYTHON if known else refusal))
            )
            reason, pil = "", _may_give_pil(step, pil)
    return _PythonPart(tuple(calls), tuple(placements))


def _views_in_python(fork: OwnFork) -> tuple[Transform, Placement]:
    views = [_in_python(branch, "", pil=True) for branch in fork._branches()]
    slow = dict.fromkeys(v.step for view in views for v in view.placements if not v.native)
    remark = _IF_PIL + (f"; except for {', '.join(slow)}" if slow else "")
    return ViewMaker([view.steps for view in views]), Placement(step_name(fork), True, remark)


def _may_give_pil(step: Transform, given_pil: bool) -> bool:
    keeps_pil = given_pil and not is_value_step(step) and not is_fork(step)
    return keeps_pil or type(step) in (ToPILImage, v2.ToPILImage)

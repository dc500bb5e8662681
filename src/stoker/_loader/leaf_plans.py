"""Makes a plan for each part of a dataset, such that their samples fit into one batch."""

import contextlib
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch.utils.data import TensorDataset

from stoker._base.fields import Geometry
from stoker._base.names import full_name
from stoker._engine.work import Output
from stoker._loader.unwrapping import Leaf, Unwrapped
from stoker._sources.arrays import Arrays, pixels_of
from stoker._transforms.plan.boxes import make_box_plan
from stoker._transforms.plan.input_spec import InputSpec
from stoker._transforms.plan.plan import ImageType, Transform, TransformPlan
from stoker._transforms.plan.steps import flatten
from stoker._transforms.plan.translate import make_plan, python_plan


@dataclass(frozen=True)
class Shaping:
    """What decides the form in which the core hands over its images."""

    transform: Any
    output: Output
    geometry: Geometry
    shows_images: bool  # to a hook of the user's, each as the transform leaves it
    has_device: bool


def plan_leaves(data: Unwrapped, shaping: Shaping) -> tuple[TransformPlan, ...]:
    """There is one in all for a dataset that makes its own samples."""
    # Planning tries steps out, and v2.ToImage would put its result on the default device.
    with (
        contextlib.nullcontext()
        if torch.get_default_device().type == "cpu"
        else torch.device("cpu")
    ):
        return _plans(data, shaping)


def _plans(data: Unwrapped, shaping: Shaping) -> tuple[TransformPlan, ...]:
    if data.why_not:
        tensors = bool(data.leaves) and all(type(x.dataset) is TensorDataset for x in data.leaves)
        return (python_plan(list(flatten(shaping.transform)), may_get_pil=not tensors),)
    if plans := _stacked_plans(data.leaves, shaping):
        return (
            _with_floats_left(plans) if shaping.has_device and not shaping.shows_images else plans
        )
    return _plan_each(data.leaves, shaping, can_stack=False)


def _stacked_plans(leaves: list[Leaf], shaping: Shaping) -> tuple[TransformPlan, ...] | None:
    output = shaping.output
    fast_collate = full_name(output.collate_fn) == "timm.data.loader.fast_collate"
    stacks = output.ragged.images == "stacked" if output.ragged else output.collate_fn is None
    if output.loose or not output.batched or not (stacks or fast_collate):
        return None
    plans = _plan_each(leaves, shaping, can_stack=True)
    shapes, first = {_batch_shape(plan) for plan in plans}, plans[0]
    if len(shapes) > 1 or None in shapes:
        return None
    if shaping.shows_images and (first.shows_pil_images or first.forks or output.dtype):
        return None
    if not fast_collate:
        return plans
    fits = _is_what_fast_collate_makes(first)
    return tuple(replace(plan, joins_views=True) for plan in plans) if fits else None


def _plan_each(leaves: list[Leaf], shaping: Shaping, can_stack: bool) -> tuple[TransformPlan, ...]:
    """Thousands of concatenated parts usually have the same steps, and then share one plan."""
    known: dict[Any, TransformPlan] = {}
    output, geometry = shaping.output, shaping.geometry
    form: Any = {
        "dtype": output.dtype,
        "channels_last": output.channels_last,
        "can_stack": can_stack,
    }

    def plan(steps: list[Transform], shape: tuple[int, ...]) -> TransformPlan:
        if (key := (shape, *map(id, steps))) not in known:
            given = (
                InputSpec.pil_image(shape[2], (shape[0], shape[1]))
                if shape
                else InputSpec.pil_image()
            )
            known[key] = (
                make_box_plan(steps, given, geometry, **form)
                if geometry
                else make_plan(steps, given, **form)
            )
        return known[key]

    return tuple(
        plan(list(flatten([leaf.transforms, shaping.transform])), _image_shape(leaf))
        for leaf in leaves
    )


def _with_floats_left(plans: tuple[TransformPlan, ...]) -> tuple[TransformPlan, ...]:
    """To the device, if one table for each view serves the whole batch."""
    distinct = {id(plan): plan for plan in plans}
    tables = {tuple(view.table for view in plan.program.views) for plan in distinct.values()}
    if len(tables) > 1 or None in tables.pop():
        return plans
    for key, plan in distinct.items():
        views = tuple(replace(view, leaves_floats=True) for view in plan.program.views)
        distinct[key] = replace(plan, program=replace(plan.program, views=views))
    return tuple(distinct[id(plan)] for plan in plans)


def _image_shape(leaf: Leaf) -> tuple[int, ...]:
    return pixels_of(leaf.source).shape[1:] if isinstance(leaf.source, Arrays) else ()


def _batch_shape(plan: TransformPlan) -> Any:
    views = zip(plan.program.views, plan.tails, strict=True)
    kinds = tuple((view.channels, view.dtype, tail.form is ImageType.PIL) for view, tail in views)
    return plan.stacked_sizes and (plan.stacked_sizes, kinds, plan.forks, plan.joins_views)


def _is_what_fast_collate_makes(plan: TransformPlan) -> bool:
    tensors = all(tail.form is not ImageType.PIL for tail in plan.tails)
    as_bytes = all(view.dtype == torch.uint8 for view in plan.program.views)
    return plan.stacked_sizes is not None and tensors and as_bytes

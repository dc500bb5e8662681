"""Fits the user's transform, collate_fn and mix to their data, at the start of each loop."""

from dataclasses import replace
from typing import Any

import torch

from stoker.engine.mixing import MIXABLE
from stoker.engine.work import Output
from stoker.plan.given import Given
from stoker.plan.mixing import MixPlan
from stoker.plan.plan import Form, Plan
from stoker.plan.settings import full_name
from stoker.plan.steps import flatten
from stoker.plan.translate import make_plan, python_plan
from stoker.sources.arrays import Arrays, pixels_of
from stoker.sources.source import Source


def plan_transform(transform: Any, source: Source | None, output: Output) -> Plan:
    steps = list(flatten(transform))
    if source is None:
        return python_plan(steps)
    given = Given.pil_image()
    if isinstance(source, Arrays):
        _, height, width, channels = pixels_of(source).shape
        given = Given.pil_image(channels, (height, width))

    def plan(can_stack: bool) -> Plan:
        return make_plan(
            steps,
            given,
            dtype=output.dtype,
            channels_last=output.channels_last,
            can_stack=can_stack,
        )

    if full_name(output.collate_fn) == "timm.data.loader.fast_collate":
        stacked = plan(can_stack=True)
        if _is_what_fast_collate_makes(stacked):
            return replace(stacked, joins_views=True)
    return plan(can_stack=output.collate_fn is None)


def check_mix_fits(mix: MixPlan | None, plan: Plan) -> None:
    if mix is None or mix.native is None or plan.rest:
        return
    if plan.forks:
        raise ValueError("mix takes one image for each sample, and the transform makes several")
    for view in plan.program.views:
        if view.dtype not in MIXABLE:
            raise ValueError(f"mix takes floats or bytes, and the transform makes {view.dtype}")


def _is_what_fast_collate_makes(plan: Plan) -> bool:
    tensors = all(tail.form is not Form.PIL for tail in plan.tails)
    as_bytes = all(view.dtype == torch.uint8 for view in plan.program.views)
    return plan.stacked_sizes is not None and tensors and as_bytes

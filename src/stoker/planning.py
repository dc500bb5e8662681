"""Fits the user's transform, collate_fn and mix to their data, at the start of each loop."""

import os
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch
from torch.utils.data import TensorDataset

from stoker.cache.index import IndexPlace
from stoker.engine.mixing import MIXABLE
from stoker.engine.work import Crew, Output, Recipe, TensorRows, Work
from stoker.names import full_name
from stoker.native.program import instruction_set
from stoker.order.course import Course
from stoker.order.streamed import Streamed
from stoker.pillow import Decoding
from stoker.plan.given import Given
from stoker.plan.mixing import MixPlan
from stoker.plan.plan import Form, Plan, Transform
from stoker.plan.steps import flatten
from stoker.plan.translate import make_plan, python_plan
from stoker.recognise import Leaf, Recognised, recognise
from stoker.sources.arrays import Arrays, pixels_of
from stoker.sources.source import Source
from stoker.sources.stored import Stored
from stoker.sources.subsets import has_own
from stoker.storage.location import protocol_of

_PLAIN_CONTAINERS = (list, tuple, range, np.ndarray, torch.Tensor, TensorDataset)


@dataclass(frozen=True)
class Wishes:
    """The Loader's arguments about samples and batches."""

    transform: Any
    target_transform: Any
    output: Output
    decoding: Decoding
    on_error: str
    crew: Crew


def plan_work(dataset: Any, wishes: Wishes, mix: MixPlan | None, course: Course) -> Work:
    for name in ("transform", "target_transform"):
        if getattr(wishes, name) is not None and has_own(dataset, name):
            raise ValueError(f"the data set already has a {name}; give it in one place only")
    data, order = recognise(dataset), course.order()
    catalogue = data.catalogue
    if catalogue is None and wishes.decoding.exif_orientation:
        raise ValueError(
            f"exif_orientation needs stoker to decode the images, but {data.why_not}; "
            "call PIL.ImageOps.exif_transpose in the data set"
        )
    # A data set that makes its own samples applies its own transforms.
    own_target_transforms = [leaf.target_transforms for leaf in data.leaves] if catalogue else [()]
    recipe = Recipe(
        plans=_native_plans(data.leaves, wishes) if catalogue else (_python_plan(data, wishes),),
        target_transforms=tuple(
            tuple(flatten([own, wishes.target_transform])) for own in own_target_transforms
        ),
        mix=mix,
        output=wishes.output,
        decoding=wishes.decoding,
        on_error=wishes.on_error,
        must_deliver=not isinstance(order, Streamed) and order.ranks > 1,
        index=_index_place(catalogue.sources) if catalogue else None,
        simd=instruction_set(),
    )
    for plan in recipe.plans:
        _check_mix_fits(mix, plan)
    # Unbatched samples would be the container's own memory, where a worker makes copies.
    plain = (
        wishes.output.batched
        and data.is_untransformed
        and all(type(leaf.dataset) in _PLAIN_CONTAINERS for leaf in data.leaves)
    )
    rows = _tensor_rows(data, recipe) if plain else None
    return Work(
        dataset, catalogue, data.why_not, rows, plain, recipe, order, course.rank, wishes.crew
    )


def _index_place(sources: Sequence[Source]) -> IndexPlace | None:
    """None if nothing has to be decoded."""
    sizes = {_identity(source): len(source) for source in sources if not isinstance(source, Arrays)}
    return IndexPlace("\0".join(sizes), sum(sizes.values())) if sizes else None


def _identity(source: Source) -> str:
    if isinstance(source, Stored):
        return source.root if protocol_of(source.root) else os.path.realpath(source.root)
    kind = type(getattr(source, "inner", source))
    return f"{full_name(kind)} of {len(source)}"


def _python_plan(data: Recognised, wishes: Wishes) -> Plan:
    tensors = bool(data.leaves) and all(type(leaf.dataset) is TensorDataset for leaf in data.leaves)
    return python_plan(list(flatten(wishes.transform)), may_get_pil=not tensors)


def _native_plans(leaves: list[Leaf], wishes: Wishes) -> tuple[Plan, ...]:
    output = wishes.output
    fast_collate = full_name(output.collate_fn) == "timm.data.loader.fast_collate"
    if output.batched and (output.collate_fn is None or fast_collate):
        plans = _plan_each(leaves, wishes, can_stack=True)
        alike = len({_batch_shape(plan) for plan in plans}) == 1
        if alike and not fast_collate:
            return plans
        if alike and _is_what_fast_collate_makes(plans[0]):
            return tuple(replace(plan, joins_views=True) for plan in plans)
    return _plan_each(leaves, wishes, can_stack=False)


def _plan_each(leaves: list[Leaf], wishes: Wishes, can_stack: bool) -> tuple[Plan, ...]:
    """Thousands of concatenated parts usually have the same steps, and then share one plan."""
    known: dict[Any, Plan] = {}
    output = wishes.output

    def plan(steps: list[Transform], shape: tuple[int, ...]) -> Plan:
        if (key := (shape, *map(id, steps))) not in known:
            given = Given.pil_image(shape[2], (shape[0], shape[1])) if shape else Given.pil_image()
            known[key] = make_plan(
                steps,
                given,
                dtype=output.dtype,
                channels_last=output.channels_last,
                can_stack=can_stack,
            )
        return known[key]

    return tuple(
        plan(list(flatten([leaf.transforms, wishes.transform])), _image_shape(leaf))
        for leaf in leaves
    )


def _image_shape(leaf: Leaf) -> tuple[int, ...]:
    return pixels_of(leaf.source).shape[1:] if isinstance(leaf.source, Arrays) else ()


def _batch_shape(plan: Plan) -> Any:
    views = zip(plan.program.views, plan.tails, strict=True)
    kinds = tuple((view.channels, view.dtype, tail.form is Form.PIL) for view, tail in views)
    return plan.stacked_sizes and (plan.stacked_sizes, kinds, plan.forks, plan.joins_views)


def _is_what_fast_collate_makes(plan: Plan) -> bool:
    tensors = all(tail.form is not Form.PIL for tail in plan.tails)
    as_bytes = all(view.dtype == torch.uint8 for view in plan.program.views)
    return plan.stacked_sizes is not None and tensors and as_bytes


def _tensor_rows(data: Recognised, recipe: Recipe) -> TensorRows | None:
    """If a batch is just some rows of each of one TensorDataset's tensors."""
    if data.arrangement is None or recipe.calls_users_code:
        return None
    dataset = data.leaves[0].dataset
    if type(dataset) is not TensorDataset or any(
        leaf.dataset is not dataset for leaf in data.leaves
    ):
        return None
    dense = all(type(t) is torch.Tensor and t.layout == torch.strided for t in dataset.tensors)
    return TensorRows(dataset.tensors, data.arrangement) if dense else None


def _check_mix_fits(mix: MixPlan | None, plan: Plan) -> None:
    if mix is None or mix.native is None or plan.rest:
        return
    if plan.forks:
        raise ValueError("mix takes one image for each sample, and the transform makes several")
    for view in plan.program.views:
        if view.dtype not in MIXABLE:
            raise ValueError(f"mix takes floats or bytes, and the transform makes {view.dtype}")

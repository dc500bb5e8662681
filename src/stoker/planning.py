"""Fits the Loader's arguments to the user's data, at the start of each loop."""

import os
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch
from torch.utils.data import TensorDataset

from stoker.cache.index import IndexPlace
from stoker.cache.settings import Cache
from stoker.detection import Collate
from stoker.device.transfer import streams_of
from stoker.engine.mixing import MIXABLE
from stoker.engine.work import Crew, Handover, Output, Recipe, TensorRows, Work, is_users_hook
from stoker.leaf_plans import Shaping, plan_leaves
from stoker.names import full_name
from stoker.native.program import instruction_set
from stoker.order.course import Course
from stoker.order.frozen import Frozen
from stoker.order.streamed import Streamed
from stoker.pillow import Decoding
from stoker.plan.boxes import fixed_size
from stoker.plan.mixing import MixPlan
from stoker.plan.plan import Plan
from stoker.plan.steps import flatten
from stoker.recognise import Recognised, recognise
from stoker.sources.arrangement import Cycled
from stoker.sources.arrays import Arrays
from stoker.sources.geometry import Geometry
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
    sample_hook: Callable[[Any, Any], Any] | None
    output: Output
    handover: Handover
    cache: Cache | None
    decoding: Decoding
    on_error: str
    crew: Crew
    geometry: Geometry = Geometry.NONE  # that has been found in the targets so far


def plan_work(dataset: Any, wishes: Wishes, mix: MixPlan | None, course: Course) -> Work:
    data = recognise(dataset)
    _check_wishes_fit(dataset, data, wishes)
    recipe = _recipe(data, wishes, mix, course)
    if recipe.frozen and not _core_can_keep(recipe, wishes):
        loose = replace(wishes, output=replace(wishes.output, loose=True))
        recipe = _recipe(data, loose, mix, course)
    _check_recipe(recipe)
    # Unbatched samples would be the container's own memory, where a worker makes copies.
    plain = (
        wishes.output.batched
        and data.is_untransformed
        and all(type(leaf.dataset) in _PLAIN_CONTAINERS for leaf in data.leaves)
    )
    return Work(
        dataset=dataset,
        catalogue=data.catalogue,
        why_not_native=data.why_not,
        tensor_rows=_tensor_rows(data, recipe) if plain else None,
        is_plain=plain,
        recipe=recipe,
        order=course.order(),
        rank=course.rank,
        crew=wishes.crew,
        pacer=course.pacer,
        handover=wishes.handover,
        cache=wishes.cache,
    )


def _recipe(data: Recognised, wishes: Wishes, mix: MixPlan | None, course: Course) -> Recipe:
    catalogue, order, handover = data.catalogue, course.order(), wishes.handover
    geometry = max(data.geometry, wishes.geometry)
    output = _output(data, wishes, geometry)
    shows_images = is_users_hook(wishes.sample_hook)
    shaping = Shaping(wishes.transform, output, geometry, shows_images, bool(handover.transfer))
    # A data set that makes its own samples applies its own transforms.
    own_target_transforms = [leaf.target_transforms for leaf in data.leaves] if catalogue else [()]
    return Recipe(
        plans=plan_leaves(data, shaping),
        target_transforms=tuple(
            tuple(flatten([own, wishes.target_transform])) for own in own_target_transforms
        ),
        mix=mix,
        output=output,
        decoding=wishes.decoding,
        on_error=wishes.on_error,
        must_deliver=not isinstance(order, Streamed) and order.ranks > 1,
        index=_index_place(catalogue.sources) if catalogue else None,
        simd=instruction_set(),
        geometry=geometry,
        sample_hook=wishes.sample_hook,
        mixes_late=bool(handover.transfer or handover.batch_hook),
        frozen=_frozen(data, course)
        if wishes.cache and wishes.cache.level == "transformed"
        else None,
    )


def _output(data: Recognised, wishes: Wishes, geometry: Geometry) -> Output:
    output, transfer = wishes.output, wishes.handover.transfer
    # Loose samples are copied once more, into their batch, and only that is worth pinning.
    if transfer and streams_of(transfer.device):
        output = replace(output, pinned=not output.loose)
    if geometry and output.batched and output.collate_fn is None:
        output = replace(output, collate_fn=Collate())
    if output.ragged and output.ragged.images is None:
        each = [[leaf.transforms, wishes.transform] for leaf in data.leaves] or [[wishes.transform]]
        sizes = {fixed_size(list(flatten(steps))) for steps in each}
        images: Any = "list" if None in sizes or len(sizes) > 1 else "stacked"
        output = replace(output, collate_fn=replace(output.ragged, images=images))
    return output


def _frozen(data: Recognised, course: Course) -> Frozen:
    period = data.arrangement.inner.size if isinstance(data.arrangement, Cycled) else course.size
    return Frozen(
        course.progress.seed, course.size, min(period, course.size), course.ordering.shuffle
    )


def _core_can_keep(recipe: Recipe, wishes: Wishes) -> bool:
    """Whether a finished sample is no more than what the core has written."""
    on_device = wishes.cache is not None and wishes.cache.device is not None
    elsewhere = on_device or wishes.crew.executor is not None
    has_more = recipe.works_on_targets or wishes.handover.batch_hook is not None
    return recipe.plan.stacked_sizes is not None and not (elsewhere or has_more)


def _check_wishes_fit(dataset: Any, data: Recognised, wishes: Wishes) -> None:
    for name in ("transform", "target_transform"):
        if getattr(wishes, name) is not None and has_own(dataset, name):
            raise ValueError(f"the data set already has a {name}; give it in one place only")
    if data.catalogue is None and wishes.decoding.exif_orientation:
        raise ValueError(
            f"exif_orientation needs stoker to decode the images, but {data.why_not}; "
            "call PIL.ImageOps.exif_transpose in the data set"
        )
    if data.catalogue is None and wishes.cache and wishes.cache.level != "transformed":
        raise ValueError(
            f"the cache level {wishes.cache.level!r} needs stoker to read the images, but "
            f"{data.why_not}; 'transformed' works with any data set that has a length"
        )


def _check_recipe(recipe: Recipe) -> None:
    for plan in recipe.plans:
        _check_mix_fits(recipe.mix, plan)
        if recipe.frozen and any(getattr(op, "splits", 0) > 1 for op in plan.program.all_ops):
            raise ValueError(
                "erasing with splits depends on the place in the batch, so its results cannot be "
                "kept; use the cache level 'decoded'"
            )
    if recipe.mix and recipe.mix.native and recipe.geometry:
        raise ValueError("mix would blend the images and leave their boxes or masks as they are")


def _index_place(sources: Sequence[Source]) -> IndexPlace | None:
    """None if nothing has to be decoded."""
    sizes = {_identity(source): len(source) for source in sources if not isinstance(source, Arrays)}
    return IndexPlace("\0".join(sizes), sum(sizes.values())) if sizes else None


def _identity(source: Source) -> str:
    if isinstance(source, Stored):
        return source.root if protocol_of(source.root) else os.path.realpath(source.root)
    kind = type(getattr(source, "inner", source))
    return f"{full_name(kind)} of {len(source)}"


def _tensor_rows(data: Recognised, recipe: Recipe) -> TensorRows | None:
    """If a batch is just some rows of each of one TensorDataset's tensors."""
    if data.arrangement is None or recipe.calls_users_code or recipe.output.collate_fn:
        return None
    if recipe.output.loose or recipe.sample_hook:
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

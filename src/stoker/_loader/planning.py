"""Fits the Loader's arguments to the user's data, at the start of each loop."""

import os
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch
from torch.utils.data import TensorDataset

from stoker._base.fields import Geometry
from stoker._base.host import instruction_set
from stoker._base.names import full_name
from stoker._codecs.pillow import DecodeOptions
from stoker._engine.cache.settings import Cache
from stoker._engine.detection import Collate
from stoker._engine.device.transfer import streams_of
from stoker._engine.mixing import MIXABLE
from stoker._engine.work import Crew, Handover, Output, Recipe, TensorRows, Work, is_users_hook
from stoker._loader.leaf_plans import Shaping, plan_leaves
from stoker._loader.unwrapping import Unwrapped, unwrap_dataset
from stoker._sampling.fixed_seeds import FixedSeeds
from stoker._sampling.index_sampler import IndexSampler
from stoker._sampling.streams import StreamOrder
from stoker._sources.arrays import Arrays
from stoker._sources.index_map import Cycled
from stoker._sources.source import Source
from stoker._sources.stored import Stored
from stoker._sources.subsets import has_own
from stoker._storage.cache.index import IndexLocation
from stoker._storage.location import protocol_of
from stoker._transforms.plan.boxes import fixed_size
from stoker._transforms.plan.mixing import MixPlan
from stoker._transforms.plan.plan import TransformPlan
from stoker._transforms.plan.steps import flatten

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
    decoding: DecodeOptions
    on_error: str
    crew: Crew
    geometry: Geometry = Geometry.NONE  # that has been found in the targets so far


def plan_work(
    dataset: Any, wishes: Wishes, mix: MixPlan | None, index_sampler: IndexSampler
) -> Work:
    data = unwrap_dataset(dataset)
    _check_wishes_fit(dataset, data, wishes)
    recipe = _recipe(data, wishes, mix, index_sampler)
    if recipe.frozen and not _core_can_keep(recipe, wishes):
        loose = replace(wishes, output=replace(wishes.output, loose=True))
        recipe = _recipe(data, loose, mix, index_sampler)
    _check_recipe(recipe)
    # Unbatched samples would be the container's own memory, where a worker makes copies.
    plain = (
        wishes.output.batched
        and data.is_untransformed
        and all(type(leaf.dataset) in _PLAIN_CONTAINERS for leaf in data.leaves)
    )
    return Work(
        dataset=dataset,
        source_set=data.source_set,
        why_not_native=data.why_not,
        tensor_rows=_tensor_rows(data, recipe) if plain else None,
        is_plain=plain,
        recipe=recipe,
        order=index_sampler.order(),
        rank=index_sampler.rank,
        crew=wishes.crew,
        size_controller=index_sampler.size_controller,
        handover=wishes.handover,
        cache=wishes.cache,
    )


def _recipe(
    data: Unwrapped, wishes: Wishes, mix: MixPlan | None, index_sampler: IndexSampler
) -> Recipe:
    source_set, order, handover = data.source_set, index_sampler.order(), wishes.handover
    geometry = max(data.geometry, wishes.geometry)
    output = _output(data, wishes, geometry)
    shows_images = is_users_hook(wishes.sample_hook)
    shaping = Shaping(wishes.transform, output, geometry, shows_images, bool(handover.transfer))
    # A dataset that makes its own samples applies its own transforms.
    own_target_transforms = [leaf.target_transforms for leaf in data.leaves] if source_set else [()]
    return Recipe(
        plans=plan_leaves(data, shaping),
        target_transforms=tuple(
            tuple(flatten([own, wishes.target_transform])) for own in own_target_transforms
        ),
        mix=mix,
        output=output,
        decoding=wishes.decoding,
        on_error=wishes.on_error,
        must_deliver=not isinstance(order, StreamOrder) and order.ranks > 1,
        index=_index_place(source_set.sources) if source_set else None,
        simd=instruction_set(),
        geometry=geometry,
        sample_hook=wishes.sample_hook,
        mixes_late=bool(handover.transfer or handover.batch_hook),
        frozen=_frozen(data, index_sampler)
        if wishes.cache and wishes.cache.level == "transformed"
        else None,
    )


def _output(data: Unwrapped, wishes: Wishes, geometry: Geometry) -> Output:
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


def _frozen(data: Unwrapped, index_sampler: IndexSampler) -> FixedSeeds:
    period = data.index_map.inner.size if isinstance(data.index_map, Cycled) else index_sampler.size
    return FixedSeeds(
        index_sampler.progress.seed,
        index_sampler.size,
        min(period, index_sampler.size),
        index_sampler.ordering.shuffle,
    )


def _core_can_keep(recipe: Recipe, wishes: Wishes) -> bool:
    """Whether a finished sample is no more than what the core has written."""
    on_device = wishes.cache is not None and wishes.cache.device is not None
    elsewhere = on_device or wishes.crew.executor is not None
    has_more = recipe.works_on_targets or wishes.handover.batch_hook is not None
    return recipe.plan.stacked_sizes is not None and not (elsewhere or has_more)


def _check_wishes_fit(dataset: Any, data: Unwrapped, wishes: Wishes) -> None:
    for name in ("transform", "target_transform"):
        if getattr(wishes, name) is not None and has_own(dataset, name):
            raise ValueError(f"the dataset already has a {name}; give it in one place only")
    if data.source_set is None and wishes.decoding.exif_orientation:
        raise ValueError(
            f"exif_orientation needs stoker to decode the images, but {data.why_not}; "
            "call PIL.ImageOps.exif_transpose in the dataset"
        )
    if data.source_set is None and wishes.cache and wishes.cache.level != "transformed":
        raise ValueError(
            f"the cache level {wishes.cache.level!r} needs stoker to read the images, but "
            f"{data.why_not}; 'transformed' works with any dataset that has a length"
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


def _index_place(sources: Sequence[Source]) -> IndexLocation | None:
    """None if nothing has to be decoded."""
    sizes = {_identity(source): len(source) for source in sources if not isinstance(source, Arrays)}
    return IndexLocation("\0".join(sizes), sum(sizes.values())) if sizes else None


def _identity(source: Source) -> str:
    if isinstance(source, Stored):
        return source.root if protocol_of(source.root) else os.path.realpath(source.root)
    kind = type(getattr(source, "inner", source))
    return f"{full_name(kind)} of {len(source)}"


def _tensor_rows(data: Unwrapped, recipe: Recipe) -> TensorRows | None:
    """If a batch is just some rows of each of one TensorDataset's tensors."""
    if data.index_map is None or recipe.calls_users_code or recipe.output.collate_fn:
        return None
    if recipe.output.loose or recipe.sample_hook:
        return None
    dataset = data.leaves[0].dataset
    if type(dataset) is not TensorDataset or any(
        leaf.dataset is not dataset for leaf in data.leaves
    ):
        return None
    dense = all(type(t) is torch.Tensor and t.layout == torch.strided for t in dataset.tensors)
    return TensorRows(dataset.tensors, data.index_map) if dense else None


def _check_mix_fits(mix: MixPlan | None, plan: TransformPlan) -> None:
    if mix is None or mix.native is None or plan.rest:
        return
    if plan.forks:
        raise ValueError("mix takes one image for each sample, and the transform makes several")
    for view in plan.program.views:
        if view.dtype not in MIXABLE:
            raise ValueError(f"mix takes floats or bytes, and the transform makes {view.dtype}")

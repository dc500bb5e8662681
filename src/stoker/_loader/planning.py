"""Fits the Loader's arguments to the user's data, at the start of each epoch."""

import contextlib
import os
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch.utils.data import TensorDataset

from stoker._base.fields import Fields
from stoker._base.host import instruction_set
from stoker._base.names import full_name
from stoker._base.tensors import streams_of
from stoker._base.urls import protocol_of
from stoker._codecs.pillow import DecodeOptions
from stoker._engine.cache.settings import Cache
from stoker._engine.detection import Collate
from stoker._engine.device.transfer import Transfer
from stoker._engine.executors.parallelism import decodes_beside_python
from stoker._engine.mixing import MIXABLE, MIXES_FIELDS
from stoker._engine.plan import (
    BatchSpec,
    ExecutionPlan,
    Fetch,
    OutputOptions,
    WorkerOptions,
    is_users_hook,
)
from stoker._loader.bucketing import Bucketing, check_bucket_steps
from stoker._loader.step_names import with_distinct_names
from stoker._sampling.index_sampler import IndexSampler, size_of
from stoker._sampling.order import FixedSeeds
from stoker._sampling.streams import StreamOrder
from stoker._sources.arrays import Arrays, pixels_of
from stoker._sources.blending import Blend
from stoker._sources.field_files import ImageFiles
from stoker._sources.index_map import Cycled
from stoker._sources.libraries.segmentation import LaterSteps
from stoker._sources.source import Source
from stoker._sources.source_set import SourceSet
from stoker._sources.stored import Stored
from stoker._sources.subsets import has_own
from stoker._sources.unwrapping import Leaf, Unwrapped, unwrap_dataset
from stoker._storage.cache.folder import IndexLocation
from stoker._transforms.buckets import conditions_natively
from stoker._transforms.fields import FieldPlan, fixed_size, plan_with_fields
from stoker._transforms.matching import MatchAnchors
from stoker._transforms.ops import Views
from stoker._transforms.pil_targets import PilTargets
from stoker._transforms.plan.input_spec import InputSpec
from stoker._transforms.plan.mixing import MixPlan
from stoker._transforms.plan.plan import ImageType, TransformPlan
from stoker._transforms.plan.steps import flatten
from stoker._transforms.plan.translate import python_plan

# The index of a dataset that opens its own files has room for at least this many, and for this many
# if it has no length.
_LEAST_FILES, _FILES_OF_A_STREAM = 1 << 16, 1 << 21


@dataclass(frozen=True)
class LoaderOptions:
    """The Loader's arguments about samples, batches and workers."""

    transform: Any
    target_transform: Any
    sample_hook: Callable[[Any, Any], Any] | None
    batch_hook: Callable[[Any], Any] | None
    output: OutputOptions
    transfer: Transfer | None
    cache: Cache | None
    decoding: DecodeOptions
    on_error: str
    lazy_images: bool
    workers: WorkerOptions

    @property
    def keeps_finished_samples(self) -> bool:
        return self.cache is not None and self.cache.level == "transformed"


def plan_epoch(
    dataset: Any, options: LoaderOptions, mix: MixPlan | None, sampler: IndexSampler
) -> ExecutionPlan:
    """Raises ValueError if the arguments do not fit the data or each other."""
    on_image, on_target = (tuple(flatten(x)) for x in (options.transform, options.target_transform))
    later = LaterSteps(on_image, on_target, options.decoding.exif_orientation)
    data = unwrap_dataset(dataset, Views, later)
    _check_options_fit(dataset, data, options)
    source_set, order, buckets = data.source_set, sampler.order(), sampler.options.buckets
    fields = _pil_targets(data, options).settled(data.fields(options.workers.ray is not None))
    output, plans = _output_and_plans(data, fields, options)
    # A dataset that makes its own samples applies its own transforms.
    own_target_transforms = [leaf.target_transforms for leaf in data.leaves] if source_set else [()]
    has_later_stage = options.transfer or options.batch_hook or not output.collated
    spec = BatchSpec(
        plans=plans,
        target_transforms=tuple(
            tuple(flatten([own, options.target_transform])) for own in own_target_transforms
        ),
        decoding=tuple(
            source.decode_options(options.decoding)
            if isinstance(source, Stored)
            else options.decoding
            for source in (source_set.sources if source_set else [None])
        ),
        fields=fields,
        sample_hook=options.sample_hook,
        output=output,
        mix=mix if mix and mix.native and not has_later_stage else None,
        on_error=options.on_error,
        must_deliver=not isinstance(order, StreamOrder) and order.ranks > 1,
        index=_index_location(source_set.sources) if source_set else _own_index(dataset, data),
        simd=instruction_set(),
        lazy_images=options.lazy_images,
        fixed_seeds=_fixed_seeds(data, sampler) if options.keeps_finished_samples else None,
    )
    fetch = _source_fetch(source_set, spec, options) if source_set else _python_fetch(data, spec)
    if not (spec.calls_users_code or fetch in (Fetch.DATASET, Fetch.STREAM)):
        spec = replace(spec, lazy_images=False, index=spec.index if source_set else None)
    check_bucket_steps(data, options.transform, spec, buckets)
    if buckets:
        bucketing = Bucketing(
            buckets, dataset, data, options.transform, options.decoding, fetch, options.lazy_images
        )
        sampler.assignment = bucketing.assignment(sampler.assignment)
        order = sampler.order()
    plan = ExecutionPlan(
        dataset=dataset,
        data=data,
        source_set=source_set,
        fetch=fetch,
        spec=spec,
        order=order,
        size_controller=sampler.size_controller,
        rank=sampler.rank,
        workers=options.workers,
        cache=options.cache,
        transfer=options.transfer,
        batch_hook=options.batch_hook,
        mix=mix,
    )
    _check_plan(plan)
    return plan


def _pil_targets(data: Unwrapped, options: LoaderOptions) -> PilTargets:
    if options.target_transform is not None or any(x.target_transforms for x in data.leaves):
        return PilTargets(())
    own = {} if data.why_not else {id(step): step for x in data.leaves for step in x.transforms}
    return PilTargets(tuple(flatten([*own.values(), options.transform])))


def _output_and_plans(
    data: Unwrapped, fields: Fields, options: LoaderOptions
) -> tuple[OutputOptions, tuple[TransformPlan, ...]]:
    """Returns a plan for each source, such that their samples fit into one batch.

    There is one plan in all for a dataset that makes its own samples.
    """
    output = _with_collate(data, fields, options)
    # Planning tries steps out, and v2.ToImage would put its result on the default device.
    is_on_cpu = torch.get_default_device().type == "cpu"
    with contextlib.nullcontext() if is_on_cpu else torch.device("cpu"):
        plans = None
        if not data.why_not and _core_may_collate(fields, options):
            plans = _stacked_plans(data.leaves, fields, options, output)
        collated = plans is not None or not options.keeps_finished_samples
        if data.why_not:
            tensors = bool(data.leaves) and all(map(_is_tensor_dataset, data.leaves))
            plan = python_plan(list(flatten(options.transform)), may_get_pil=not tensors)
            plan = replace(plan, find_fields=_pil_targets(data, options))
            plans = (with_distinct_names(plan, flatten(options.target_transform)),)
        elif plans is None:
            plans = _plan_each(data.leaves, fields, options, can_stack=False)
    if options.transfer and streams_of(options.transfer.device):
        # Samples for the cache stage are copied again, and only their batch is worth pinning.
        output = replace(output, pinned=collated)
    return replace(output, collated=collated), plans


def _core_may_collate(fields: Fields, options: LoaderOptions) -> bool:
    """Whether the core may write batches. A 'transformed' cache then keeps only its output."""
    if not options.keeps_finished_samples:
        return True
    assert options.cache is not None
    is_kept_elsewhere = options.cache.device is not None or options.workers.ray is not None
    hooks = (options.sample_hook, options.batch_hook)
    return not (is_kept_elsewhere or fields or any(hook is not None for hook in hooks))


def _with_collate(data: Unwrapped, fields: Fields, options: LoaderOptions) -> OutputOptions:
    """Chooses the collate function for targets with fields, and whether it stacks the images."""
    output = replace(options.output, row_keys=data.row_keys)
    if not fields.are_stacked and output.batched and output.collate_fn is None:
        output = replace(output, collate_fn=Collate())
    if (collate := output.detection_collate) and collate.images is None:
        each = [[leaf.transforms, options.transform] for leaf in data.leaves]
        sizes = {fixed_size(list(flatten(steps))) for steps in each or [[options.transform]]}
        images: Any = "list" if None in sizes or len(sizes) > 1 else "stacked"
        output = replace(output, collate_fn=replace(collate, images=images))
    return output


def _stacked_plans(
    leaves: list[Leaf], fields: Fields, options: LoaderOptions, output: OutputOptions
) -> tuple[TransformPlan, ...] | None:
    """Returns plans that write each image straight into the batch, if there are such."""
    collate = output.detection_collate
    is_fast_collate = full_name(output.collate_fn) == "timm.data.loader.fast_collate"
    stacks = collate.images == "stacked" if collate else output.collate_fn is None
    changes_targets = any(
        flatten([options.target_transform, [x.target_transforms for x in leaves]])
    )
    if not (output.batched and (stacks or is_fast_collate)):
        return None
    if options.keeps_finished_samples and changes_targets:
        return None
    plans = _plan_each(leaves, fields, options, can_stack=True)
    shapes, first = {_batch_shape(plan) for plan in plans}, plans[0]
    if len(shapes) > 1 or None in shapes:
        return None
    if options.keeps_finished_samples and any(map(conditions_natively, plans)):
        return None
    # The user's hook gets each image as the transform leaves it.
    shows_images = is_users_hook(options.sample_hook)
    if shows_images and (first.shows_pil_images or first.forks or output.dtype):
        return None
    if is_fast_collate:
        if not _is_what_fast_collate_makes(first):
            return None
        plans = tuple(replace(plan, joins_views=True) for plan in plans)
    return _with_floats_left(plans) if options.transfer and not shows_images else plans


def _plan_each(
    leaves: list[Leaf], fields: Fields, options: LoaderOptions, can_stack: bool
) -> tuple[TransformPlan, ...]:
    """Thousands of concatenated datasets usually have the same steps, and then share one plan."""
    known: dict[Any, TransformPlan] = {}
    plans, output = [], options.output
    for leaf in leaves:
        steps = list(flatten([leaf.transforms, options.transform]))
        shape = pixels_of(leaf.source).shape[1:] if isinstance(leaf.source, Arrays) else ()
        if (key := (shape, *map(id, steps))) not in known:
            image = InputSpec.pil_image(*(shape and (shape[2], shape[:2])))
            image = replace(image, knows_bucket=True)
            plan = plan_with_fields(
                steps,
                image,
                fields,
                can_stack=can_stack,
                dtype=output.dtype,
                channels_last=output.channels_last,
            )
            on_target = flatten([leaf.target_transforms, options.target_transform])
            known[key] = with_distinct_names(plan, on_target)
        plans.append(known[key])
    return tuple(plans)


def _with_floats_left(plans: tuple[TransformPlan, ...]) -> tuple[TransformPlan, ...]:
    """Leaves the conversion to the device, if one table for each view serves the whole batch."""
    distinct = {id(plan): plan for plan in plans}
    tables = {tuple(view.table for view in plan.program.views) for plan in distinct.values()}
    if len(tables) > 1 or None in tables.pop():
        return plans
    for key, plan in distinct.items():
        views = tuple(replace(view, leaves_floats=True) for view in plan.program.views)
        distinct[key] = replace(plan, program=replace(plan.program, views=views))
    return tuple(distinct[id(plan)] for plan in plans)


def _batch_shape(plan: TransformPlan) -> Any:
    views = zip(plan.program.views, plan.view_steps, strict=True)
    kinds = tuple(
        (view.channels, view.dtype, python.image_type is ImageType.PIL) for view, python in views
    )
    return plan.stacked_sizes and (plan.stacked_sizes, kinds, plan.forks, plan.joins_views)


def _is_what_fast_collate_makes(plan: TransformPlan) -> bool:
    as_bytes = all(view.dtype == torch.uint8 for view in plan.program.views)
    return as_bytes and not plan.shows_pil_images


def _source_fetch(source_set: SourceSet, spec: BatchSpec, options: LoaderOptions) -> Fetch:
    """If the user's code gets each image whole, its lazy image decodes only what that code keeps.

    The core decodes the whole image all the same if other cores can do that meanwhile, or if it
    has a cache that spares reading the file.
    """
    hands_over_files = (
        spec.lazy_images
        and spec.calls_users_code
        and all(map(_starts_in_python, spec.plans))
        and not any(isinstance(source, Arrays) for source in source_set.sources)
        and (options.cache is None or not spec.output.collated)
        and not decodes_beside_python(options.workers, source_set.is_remote)
    )
    return Fetch.RECORDS if hands_over_files else Fetch.NATIVE


def _starts_in_python(plan: TransformPlan) -> bool:
    if plan.forks or plan.stacked_sizes or plan.program.all_ops or not plan.shows_pil_images:
        return False
    return not (isinstance(plan, FieldPlan) and any(step.on_target for step in plan.native_steps))


def _python_fetch(data: Unwrapped, spec: BatchSpec) -> Fetch:
    if data.index_map is None:
        return Fetch.STREAM
    # Unbatched samples would be the container's own memory, where a worker makes copies.
    is_plain = spec.output.batched and all(leaf.is_plain for leaf in data.leaves)
    if not (is_plain and data.is_untransformed) or spec.calls_users_code:
        return Fetch.DATASET
    first, output = data.leaves[0], spec.output
    is_gathered = (
        _is_tensor_dataset(first)
        and all(leaf.dataset is first.dataset for leaf in data.leaves)
        and all(
            type(t) is torch.Tensor and t.layout == torch.strided for t in first.dataset.tensors
        )
        and output.collated
        and not (output.collate_fn or spec.sample_hook)
    )
    return Fetch.TENSORS if is_gathered else Fetch.CONTAINER


def _is_tensor_dataset(leaf: Leaf) -> bool:
    return leaf.is_plain and type(leaf.dataset) is TensorDataset


def _fixed_seeds(data: Unwrapped, sampler: IndexSampler) -> FixedSeeds:
    size = sampler.size
    period = data.index_map.inner.size if isinstance(data.index_map, Cycled) else size
    return FixedSeeds(sampler.state.seed, size, min(period, size), sampler.options.shuffle)


def _index_location(sources: Sequence[Source]) -> IndexLocation | None:
    """Returns None if nothing has to be decoded."""
    sizes = {_identity(own): _image_files(own) for own in sources if not isinstance(own, Arrays)}
    return IndexLocation("\0".join(sizes), sum(sizes.values())) if sizes else None


def _image_files(source: Source) -> int:
    fields = source.fields if isinstance(source, Stored) else None
    return len(source) * (1 + sum(own.kind is ImageFiles for own in fields or ()))


def _own_index(dataset: Any, data: Unwrapped) -> IndexLocation:
    """It is named by the classes alone, so that it also serves other splits of the same files."""
    datasets = [leaf.dataset for leaf in data.leaves] or [dataset]
    names = dict.fromkeys(full_name(type(own)) for own in datasets)
    files = sum(map(size_of, datasets)) or _FILES_OF_A_STREAM
    return IndexLocation("\0".join(names), max(2 * files, _LEAST_FILES) if data.leaves else files)


def _identity(source: Source) -> str:
    if isinstance(source, Stored):
        return source.root if protocol_of(source.root) else os.path.realpath(source.root)
    kind = type(getattr(source, "inner", source))
    return f"{full_name(kind)} of {len(source)}"


def _check_options_fit(dataset: Any, data: Unwrapped, options: LoaderOptions) -> None:
    for name in ("transform", "target_transform"):
        if getattr(options, name) is not None and has_own(dataset, name):
            raise ValueError(f"the dataset already has a {name}; give it in one place only")
    if any(isinstance(leaf.dataset, Blend) for leaf in data.leaves):
        raise ValueError(
            "a blend has other samples in each epoch, so it cannot be split, repeated or "
            "concatenated; do that to its parts, pass length=, or make it part of another blend"
        )
    if data.why_not and options.decoding.exif_orientation:
        raise ValueError(
            f"exif_orientation needs stoker to decode the images, but {data.why_not}; "
            "call PIL.ImageOps.exif_transpose in the dataset"
        )
    keeps_files = options.cache and not options.keeps_finished_samples
    if data.why_not and options.cache and keeps_files and not options.lazy_images:
        raise ValueError(
            f"the cache level {options.cache.level!r} needs lazy_images=True, since "
            f"{data.why_not}; 'transformed' works with any dataset that has a length"
        )


def _check_plan(plan: ExecutionPlan) -> None:
    spec, collate = plan.spec, plan.spec.output.detection_collate
    if plan.mix and spec.output.row_keys and not (plan.batch_hook or spec.output.collate_fn):
        raise ValueError("mix needs batches of (images, labels), as stoker.open(dataset) gives")
    if plan.mix and plan.mix.native:
        if spec.fields:
            raise ValueError(MIXES_FIELDS)
        for own in spec.plans:
            _check_mixable(own)
    if spec.fixed_seeds is None:
        return
    if any(own.program.needs_batch_slot for own in spec.plans):
        raise ValueError(
            "erasing with splits depends on the place in the batch, so its results cannot be "
            "kept; use the cache level 'decoded'"
        )
    if plan.batch_hook and collate and collate.ignore_index is not None:
        raise ValueError(
            "the padding of a mask depends on the other masks in its batch, so it cannot be kept "
            "after batch_hook; use the cache level 'decoded'"
        )
    pads_images = collate is not None and collate.images == "padded"
    if plan.batch_hook and pads_images and isinstance(spec.sample_hook, MatchAnchors):
        raise ValueError(
            "the anchors of a padded batch depend on the other images in it, so the results of "
            "MatchAnchors cannot be kept after batch_hook; use the cache level 'decoded'"
        )


def _check_mixable(plan: TransformPlan) -> None:
    if plan.rest:
        return
    if plan.forks:
        raise ValueError("mix takes one image for each sample, and the transform makes several")
    for view in plan.program.views:
        if view.dtype not in MIXABLE:
            raise ValueError(f"mix takes floats or bytes, and the transform makes {view.dtype}")

"""Says in words how a loader makes its batches, and why any part is slow."""

from collections import Counter
from collections.abc import Iterator

from stoker._base.errors import printable
from stoker._engine.cache.settings import Cache
from stoker._engine.executors.parallelism import ExecutorKind, Parallelism
from stoker._engine.plan import BatchSpec, ExecutionPlan, Fetch, is_users_hook
from stoker._loader.display import TitledText
from stoker._loader.stats import Stats, lazy_lines
from stoker._sampling.buckets import Assignment, BucketOrder
from stoker._sampling.index_sampler import size_of
from stoker._sampling.order import Blended, Schedule
from stoker._sampling.user_sampler import SamplerOrder
from stoker._sources.arrays import Arrays, NamedArrays
from stoker._sources.source import Source
from stoker._sources.stored import Stored
from stoker._storage.cache.folder import index_folder
from stoker._transforms.buckets import in_bucket
from stoker._transforms.plan.plan import Placement

_ORDERS = {"sequence": "in sequence", "shuffle": "shuffled"}
_MAX_SOURCES = _MAX_BUCKETS = 5


def explain_plan(plan: ExecutionPlan, parallelism: Parallelism, seed: int, stats: Stats) -> str:
    spec, on_ray = plan.spec, parallelism.kind is ExecutorKind.RAY
    folder = "each actor's cache folder" if on_ray else printable(index_folder())
    kept = f"not being kept: {stats.index_problem}" if stats.index_problem else "kept"
    is_indexed = spec.index and (plan.source_set or stats.index_hits or stats.index_misses)
    sections = {
        "data": list(_data(plan)),
        "order": list(_order(plan, seed)),
        "decoding": list(_decoding(spec)) if spec.index and plan.source_set else [],
        "lazy": list(_lazy(plan, stats)) if plan.calls_users_code else [],
        "index": [f"in {folder}, {kept}"] if is_indexed else [],
        "cache": [_cache(plan, plan.cache)] if plan.cache else [],
        "transform": list(_steps(spec)),
        "mix": [_placement(plan.mix.placement)] if plan.mix else [],
        "errors": [] if spec.on_error == "raise" else [f"{spec.on_error} bad samples"],
        "output": [_output(plan)],
        "device": list(_device(plan)),
        "engine": list((_actors if on_ray else _engine)(plan, parallelism)),
    }
    return TitledText(sections)


def _data(plan: ExecutionPlan) -> Iterator[str]:
    size = size_of(plan.dataset)
    samples = f"{size:,} samples" if size or plan.source_set else "samples"
    if plan.fetch is Fetch.TENSORS:
        yield f"{samples} in tensors, gathered a batch at a time"
    elif plan.source_set is None:
        yield f"{samples}, made in Python: {plan.data.why_not}"
    else:
        places = list(dict.fromkeys(map(_place, plan.source_set.sources)))
        yield f"{samples} {places[0]}"
        yield from (f"and {place}" for place in places[1:_MAX_SOURCES])
        yield from [f"and in {len(places) - _MAX_SOURCES:,} more"] * (len(places) > _MAX_SOURCES)


def _place(source: Source) -> str:
    if isinstance(source, Arrays):
        origin = f", from {printable(source.root)}" if isinstance(source, NamedArrays) else ""
        return f"in an array, read natively{origin}"
    if isinstance(source, Stored):
        return f"in {printable(source.root)}" + (f" ({source.remark()})" if source.remark() else "")
    return f"from {type(getattr(source, 'inner', source)).__name__}.record"


def _order(plan: ExecutionPlan, seed: int) -> Iterator[str]:
    order = plan.order
    if isinstance(order, Schedule | BucketOrder):
        kind = _picks(order.schedule if isinstance(order, BucketOrder) else order)
        steps = (
            ""
            if plan.size_controller
            else f", {len(order):,} batches of {order.sharding.batch_size}"
        )
        yield f"{kind}, seed {seed}{steps}"
        yield from _buckets(order.assignment) if isinstance(order, BucketOrder) else ()
    elif isinstance(order, SamplerOrder):
        yield f"from a {type(order.sampler).__name__}, which is replayed to resume; seed {seed}"
        if order.own_ranks > 1:
            yield f"rank {order.own_rank} of {order.own_ranks} uses it with no further sharding"
    else:
        yield f"the dataset's own, seed {seed}"
    if plan.size_controller:
        rule, size = plan.size_controller.rule, plan.size_controller.pace.size
        yield f"batches of {rule.minimum} to {rule.maximum} as memory allows; now {size}"
    if isinstance(order, Schedule | BucketOrder | SamplerOrder) and order.sharding.ranks.size > 1:
        yield "sharded: this is rank {} of {}".format(*order.sharding.ranks)


def _picks(schedule: Schedule) -> str:
    picks = schedule.picks
    kind = _ORDERS.get(picks.name, f"by {picks.name}")
    if isinstance(picks, Blended):
        kind = f"{picks.name} samples an epoch" + ", shuffled" * picks.shuffles
    return kind + f", each sample {schedule.repeats} times" * (schedule.repeats > 1)


def _buckets(assignment: Assignment) -> Iterator[str]:
    counts = Counter(dict(zip(assignment.sizes, assignment.counts, strict=True)))
    used = [f"{n:,} in {height} x {width}" for (height, width), n in counts.most_common() if n]
    origin = ", by the sizes in the metadata" * assignment.is_from_metadata
    yield f"{len(used)} of {len(counts)} aspect buckets have images{origin}"
    if used:
        yield ", ".join(used[:_MAX_BUCKETS]) + ", and fewer in others" * (len(used) > _MAX_BUCKETS)
    if len(assignment.unread):
        yield f"the sizes of {len(assignment.unread):,} file(s) could not be read"


def _decoding(spec: BatchSpec) -> Iterator[str]:
    yield "native for JPEG, only the blocks under the crop, and for PNG; Pillow for other images"
    for black, white in dict.fromkeys(own.value_range for own in spec.decoding if own.value_range):
        yield f"in images of over 8 bits, {black:g} is black and {white:g} is white"
    if spec.decoding[0].allow_truncated:
        yield "truncated files are accepted"
    if any(upright := [own.exif_orientation for own in spec.decoding]):
        yield "EXIF orientation is applied" + ("" if all(upright) else " where the format says so")


def _lazy(plan: ExecutionPlan, stats: Stats) -> Iterator[str]:
    if not plan.spec.lazy_images:
        yield "off, so Pillow does the pixel work of your own code"
        return
    if plan.fetch is Fetch.RECORDS:
        yield "your code gets lazy images, so only what it keeps of a JPEG is decoded"
    elif plan.fetch is Fetch.NATIVE:
        yield "the core decodes first, and also does the pixel work of your Pillow calls"
    else:
        yield "the core does the pixel work for the images that your code opens with Pillow"
    yield from lazy_lines(stats)


def _cache(plan: ExecutionPlan, cache: Cache) -> str:
    if plan.source_set and not (plan.spec.index or plan.spec.fixed_seeds):
        return "not used, since the pixels are in memory as it is"
    place = f"in {printable(cache.directory)}" if cache.directory else "in memory"
    place = place if cache.device is None else f"on {cache.device}"
    size = f"{cache.size:,} samples" if isinstance(cache.size, int) else cache.size
    frozen = "; each sample keeps its first augmentation" * bool(plan.spec.fixed_seeds)
    kept = "JPEG files that your code opens," if plan.caches_opened_files else "samples"
    return f"{cache.level} {kept} {place}, up to {size or 'a safe share of what is free'}{frozen}"


def _device(plan: ExecutionPlan) -> Iterator[str]:
    if transfer := plan.transfer:
        floats = "; bytes become floats there" * plan.spec.plan.program.leaves_floats
        yield f"{transfer.device}{', a batch ahead' * plan.device_depth}{floats}"
    if plan.batch_hook:
        yield "batch_hook: Python, in this process"


def _placement(placement: Placement) -> str:
    remark = f" ({printable(placement.remark)})" if placement.remark else ""
    return f"{printable(placement.step)}: {'native' if placement.native else 'Python'}{remark}"


def _steps(spec: BatchSpec) -> Iterator[str]:
    firsts: dict[tuple[Placement, ...], int] = {}
    for part, plan in enumerate(spec.plans):
        firsts.setdefault(plan.placements, part)
    for placements, part in firsts.items():
        prefix = f"part {part}: " if len(firsts) > 1 else ""
        yield from (prefix + _placement(placement) for placement in placements)
    if any(spec.target_transforms):
        yield "target_transform: Python"
    if spec.fields:
        yield f"moved with the image: {printable(spec.fields.describe())}"
    if spec.sample_hook:
        yield f"sample_hook: {'Python' if is_users_hook(spec.sample_hook) else 'native'}"


def _output(plan: ExecutionPlan) -> str:
    first, output, example = plan.spec.plan, plan.spec.output, ""
    if isinstance(plan.order, BucketOrder):
        assignment, example = plan.order.assignment, " in the fullest bucket"
        first = in_bucket(first, assignment.sizes[assignment.fullest])
    if sizes := first.stacked_sizes:
        kinds = Counter(
            f"{view.channels} x {height} x {width} {str(view.dtype).removeprefix('torch.')}"
            for view, (height, width) in zip(first.program.views, sizes, strict=True)
        )
        views = ", ".join(f"{n} views of {kind}" if n > 1 else kind for kind, n in kinds.items())
        layout = "channels-last" if output.channels_last else "contiguous"
        return f"{views}{example}, {layout}, written in place"
    if plan.fetch is Fetch.TENSORS:
        return "the rows of each tensor"
    if not output.batched:
        return "one sample at a time"
    if collate := output.detection_collate:
        return f"images: {collate.images}; targets: {collate.targets}"
    if output.collate_fn is not None:
        return "collated by collate_fn"
    if plan.source_set is None or any(own.has_python_steps for own in plan.spec.plans):
        return "collated after the Python steps"
    return "stacked afterwards, since the size depends on the image"


def _actors(plan: ExecutionPlan, parallelism: Parallelism) -> Iterator[str]:
    _, actors, threads, depth = parallelism
    if actors:
        yield f"{actors} Ray actor(s) of {threads} thread(s), {depth} batches ahead"
    else:
        yield "Ray actors, which start with the first epoch"
    if plan.calls_users_code:
        yield "Python code runs there, on one thread of each"
    views = plan.spec.plan.program.views if plan.spec.plan.stacked_sizes else ()
    if not plan.transfer and any(view.dtype.is_floating_point for view in views):
        yield "floats cross the network; with device= bytes do, and become floats there"


def _engine(plan: ExecutionPlan, parallelism: Parallelism) -> Iterator[str]:
    kind, workers, _, depth = parallelism
    kernels, asked = f"{plan.spec.simd} kernels " if plan.source_set else "", plan.workers.count
    if kind is ExecutorKind.PROCESSES:
        why = "Python code has to run" if plan.calls_users_code else "Pillow has much to decode"
        yield f"{kernels}in {workers} process(es), since {why}, {depth} batches ahead"
        return
    if kind is ExecutorKind.THREADS:
        yield f"{kernels}on {workers} thread(s), {depth} batches ahead"
    else:
        yield f"{kernels}on the caller's thread"
    if plan.workers.ray:
        yield "the executor is not used, since gathering a batch costs less than receiving one"
    if plan.calls_users_code and asked is None:
        yield "Python code runs on the caller's thread; with num_workers it runs in processes"
    elif plan.calls_users_code and asked:
        yield "Python code runs on the caller's thread, since a daemon cannot start processes"
    if plan.workers.init and asked != 0:
        yield "worker_init_fn is not called, since there is no worker process"

"""Says in words how a loader makes its batches, and why any part is slow."""

from collections import Counter
from collections.abc import Iterator

from stoker._base.errors import printable
from stoker._engine.cache.settings import Cache
from stoker._engine.work import Place, Recipe, Work
from stoker._sampling.index_sampler import size_of
from stoker._sampling.replay import Replay
from stoker._sampling.schedule import Schedule
from stoker._sources.arrays import Arrays, NamedArrays
from stoker._sources.source import Source
from stoker._sources.stored import Stored
from stoker._storage.cache.index import index_folder
from stoker._transforms.plan.plan import Placement

_ORDERS = {"sequence": "in sequence", "shuffle": "shuffled"}
_MAX_SOURCES = 5


def explain_work(work: Work, seed: int, index_problem: str) -> str:
    recipe = work.recipe
    folder = "each actor's cache folder" if work.executor else printable(index_folder())
    kept = f"not being kept: {index_problem}" if index_problem else "kept"
    sections = {
        "data": list(_data(work)),
        "order": list(_order(work, seed)),
        "decoding": list(_decoding(recipe)) if recipe.index else [],
        "index": [f"in {folder}, {kept}"] if recipe.index else [],
        "cache": [_cache(work, work.cache)] if work.cache else [],
        "transform": list(_steps(recipe)),
        "mix": [_verdict(recipe.mix.verdict)] if recipe.mix else [],
        "errors": [] if recipe.on_error == "raise" else [f"{recipe.on_error} bad samples"],
        "output": [_output(work)],
        "device": list(_handover(work)),
        "engine": list(_actors(work) if work.executor else _engine(work)),
    }
    rows = (
        ("" if i else title, line)
        for title, lines in sections.items()
        for i, line in enumerate(lines)
    )
    return "\n".join(f"{title:<10} {text}" for title, text in rows)


def _data(work: Work) -> Iterator[str]:
    size = size_of(work.dataset)
    samples = f"{size:,} samples" if size or work.source_set else "samples"
    if work.tensor_rows:
        yield f"{samples} in tensors, gathered a batch at a time"
    elif work.source_set is None:
        yield f"{samples}, made in Python: {work.why_not_native}"
    else:
        places = list(dict.fromkeys(map(_place, work.source_set.sources)))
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


def _order(work: Work, seed: int) -> Iterator[str]:
    order = work.order
    if isinstance(order, Schedule):
        kind = _ORDERS.get(order.picks.name, f"by {order.picks.name}")
        kind += f", each sample {order.repeats} times" if order.repeats > 1 else ""
        steps = (
            ""
            if work.size_controller
            else f", {len(order):,} batches of {order.sharing.batch_size}"
        )
        yield f"{kind}, seed {seed}{steps}"
    elif isinstance(order, Replay):
        yield f"from a {type(order.sampler).__name__}, which is replayed to resume; seed {seed}"
        if order.own_ranks > 1:
            yield f"rank {order.own_rank} of {order.own_ranks} uses it with no further sharding"
    else:
        yield f"the dataset's own, seed {seed}"
    if work.size_controller:
        rule, size = work.size_controller.rule, work.size_controller.pace.size
        yield f"batches of {rule.minimum} to {rule.maximum} as memory allows; now {size}"
    if isinstance(order, Schedule | Replay) and order.sharing.ranks.size > 1:
        yield "shared out: this is rank {} of {}".format(*order.sharing.ranks)


def _decoding(recipe: Recipe) -> Iterator[str]:
    yield "native for baseline JPEG, only the blocks under the crop"
    yield "Pillow for other images; 16-bit grey is scaled to 8 bits, where Pillow clips"
    if recipe.decoding.allow_truncated:
        yield "truncated files are accepted"
    if recipe.decoding.exif_orientation:
        yield "EXIF orientation is applied"


def _cache(work: Work, cache: Cache) -> str:
    if work.source_set and not (work.recipe.index or work.recipe.frozen):
        return "not used, since the pixels are in memory as it is"
    place = f"in {printable(cache.directory)}" if cache.directory else "in memory"
    place = place if cache.device is None else f"on {cache.device}"
    size = f"{cache.size:,} samples" if isinstance(cache.size, int) else cache.size
    frozen = "; each sample keeps its first draws" * bool(work.recipe.frozen)
    return f"{cache.level} samples {place}, up to {size or 'a safe share of what is free'}{frozen}"


def _handover(work: Work) -> Iterator[str]:
    if transfer := work.handover.transfer:
        floats = "; bytes become floats there" * work.recipe.plan.program.leaves_floats
        yield f"{transfer.device}{', a batch ahead' * work.batches_in_flight}{floats}"
    if work.handover.batch_hook:
        yield "batch_hook: Python, in this process"


def _verdict(verdict: Placement) -> str:
    remark = f" ({printable(verdict.remark)})" if verdict.remark else ""
    return f"{printable(verdict.step)}: {'native' if verdict.native else 'Python'}{remark}"


def _steps(recipe: Recipe) -> Iterator[str]:
    firsts: dict[tuple[Placement, ...], int] = {}
    for part, plan in enumerate(recipe.plans):
        firsts.setdefault(plan.placements, part)
    for placements, part in firsts.items():
        prefix = f"part {part}: " if len(firsts) > 1 else ""
        yield from (prefix + _verdict(verdict) for verdict in placements)
    if any(recipe.target_transforms):
        yield "target_transform: Python"
    if recipe.plan.target_steps is not None:
        yield "boxes, masks and key points move with their image"
    if recipe.sample_hook:
        yield f"sample_hook: {'Python' if recipe.has_users_hook else 'native'}"


def _output(work: Work) -> str:
    plan, output = work.recipe.plan, work.recipe.output
    if sizes := plan.stacked_sizes:
        kinds = Counter(
            f"{view.channels} x {height} x {width} {str(view.dtype).removeprefix('torch.')}"
            for view, (height, width) in zip(plan.program.views, sizes, strict=True)
        )
        views = ", ".join(f"{n} views of {kind}" if n > 1 else kind for kind, n in kinds.items())
        layout = "channels-last" if output.channels_last else "contiguous"
        return f"{views}, {layout}, written in place"
    if work.tensor_rows:
        return "the rows of each tensor"
    if not output.batched:
        return "one sample at a time"
    if ragged := output.ragged:
        return f"images: {ragged.images}; targets: {ragged.targets}"
    if output.collate_fn is not None:
        return "collated by collate_fn"
    if work.source_set is None or any(plan.has_python_steps for plan in work.recipe.plans):
        return "collated after the Python steps"
    return "stacked afterwards, since the size depends on the image"


def _actors(work: Work) -> Iterator[str]:
    if team := work.team:
        yield f"{team.actors} Ray actor(s) of {team.threads} thread(s), {work.depth} batches ahead"
    else:
        yield "Ray actors, which start with the first loop"
    if work.calls_users_code:
        yield "Python code runs there, on one thread of each"
    views = work.recipe.plan.program.views if work.recipe.plan.stacked_sizes else ()
    if not work.handover.transfer and any(view.dtype.is_floating_point for view in views):
        yield "floats cross the network; with device= bytes do, and become floats there"


def _engine(work: Work) -> Iterator[str]:
    kernels = f"{work.recipe.simd} kernels " if work.source_set else ""
    ahead = f", {work.depth} batches ahead"
    if work.place is Place.PROCESSES:
        why = "Python code has to run" if work.calls_users_code else "Pillow has much to decode"
        yield f"{kernels}in {work.crew.count} process(es), since {why}{ahead}"
        return
    if work.place is Place.THREADS:
        yield f"{kernels}on {work.crew.count} thread(s){ahead}"
    else:
        yield f"{kernels}on the caller's thread"
    if work.crew.executor:
        yield "the executor is not used, since gathering a batch costs less than receiving one"
    if work.crew.count and work.calls_users_code:
        yield "Python code runs on the caller's thread, since a daemon cannot start processes"
    elif work.crew.count and work.crew.init:
        yield "worker_init_fn is not called, since no worker process is needed"

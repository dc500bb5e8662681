"""Which samples a batch holds, and what was drawn for each."""

from dataclasses import replace
from typing import NamedTuple

import numpy as np

from stoker import _core
from stoker._base.errors import sample_error
from stoker._base.fields import GeometryFound, geometry_in
from stoker._codecs import pillow
from stoker._engine.lookahead import make_one_batch
from stoker._engine.mixing import draw_mixing, mixed_size
from stoker._engine.work import Work
from stoker._sampling.batch_indices import BatchIndices
from stoker._sources.source import Record
from stoker._transforms.native.op import Draw, Size


class Trace(NamedTuple):
    """`draws` lists (name, parameters) for each random native op, in the order applied.

    They are enough to redo the sample with `torchvision.transforms.functional`.
    """

    index: int  # type: ignore[assignment]  # It hides tuple.index.
    name: str
    draws: list[Draw]


def trace_batch(work: Work, step: BatchIndices) -> list[Trace]:
    """It has to make the batch if samples may have been skipped or replaced."""
    recipe, indices = work.recipe, dict(enumerate(step.keys()))
    if recipe.on_error != "raise":
        indices |= make_one_batch(work, step).changes
    plans: dict[int, _core.Plan] = {}
    traces = [_trace(work, plans, step, slot, i) for slot, i in indices.items() if i is not None]
    if traces and recipe.mix and recipe.mix.native and recipe.mix.native.probability > 0:
        mixing = draw_mixing(recipe.mix.native, step, len(traces), _size_when_mixed(work, step))
        for slot, (partner, share) in enumerate(zip(mixing.partners, mixing.shares, strict=True)):
            drawn = {"partner": partner, "lam": share}
            if box := mixing.box(slot):
                drawn |= dict(zip(("top", "left", "height", "width"), box, strict=True))
            traces[slot].draws.append(("CutMix" if box else "MixUp", drawn))
    return traces


def _trace(
    work: Work, plans: dict[int, _core.Plan], step: BatchIndices, slot: int, index: int
) -> Trace:
    """`plans` has those compiled so far, by part."""
    if work.source_set is None:
        return Trace(index, "", [])
    locations = work.source_set.locate([index]).with_record_batches()
    (source, row), part = locations.place(0), int(locations.parts[0])
    if part not in plans:
        plans[part] = work.recipe.plans[part].program.compile()
    name = locations.name(0)
    try:
        record = source.record(row)
        if (found := geometry_in(record.target)) > work.recipe.geometry:
            raise GeometryFound(found)
        name, size = record.name, _size(record, work.recipe.decoding)
        seed, epoch, own = work.recipe.draw_keys(step._replace(indices=[index]))
        start = step.start if own is None else (int(own[0]) - slot) % (1 << 64)
        draws = plans[part].draws(seed, epoch, start, slot, len(step.indices), size)
    except Exception as error:
        raise sample_error(index, name, error) from error
    return Trace(index, name, draws)


def _size(record: Record, decoding: pillow.DecodeOptions) -> Size:
    if isinstance(record.image, np.ndarray):
        return record.image.shape[0], record.image.shape[1]
    image = pillow.open_image(bytes(record.image))
    # Some formats know their size only once they have been loaded and turned.
    if image.format != "JPEG" or decoding.exif_orientation:
        image = pillow.load_image(bytes(record.image), decoding)
    return image.height, image.width


def _size_when_mixed(work: Work, step: BatchIndices) -> Size:
    if sizes := work.recipe.plan.stacked_sizes:
        return sizes[0]
    unmixed = replace(work, recipe=replace(work.recipe, mix=None))
    return mixed_size(make_one_batch(unmixed, step).batch[0])

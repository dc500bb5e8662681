"""Which samples a batch holds, and what was drawn for each."""

from dataclasses import replace
from typing import NamedTuple

import numpy as np

from stoker import _core
from stoker._base.errors import sample_error
from stoker._codecs import pillow
from stoker._engine.engine import Engine
from stoker._engine.mixing import draw_mixing, mixed_size
from stoker._engine.plan import ExecutionPlan
from stoker._sampling.order import BatchIndices
from stoker._sources.source import Record
from stoker._transforms.native import Draw, Size


class Trace(NamedTuple):
    """One sample of a batch. `draws` has a name and parameters for each random native op.

    They come in the order applied, and are enough to redo the sample with
    `torchvision.transforms.functional`.
    """

    index: int  # type: ignore[assignment]  # It hides tuple.index.
    name: str
    draws: list[Draw]


def trace_batch(engine: Engine, plan: ExecutionPlan, step: BatchIndices) -> list[Trace]:
    """It has to make the batch if samples may have been skipped or replaced."""
    spec, indices = plan.spec, dict(enumerate(step.keys()))
    if spec.on_error != "raise":
        indices |= engine.make_batch(plan, step).changes
    compiled: dict[int, _core.Plan] = {}
    traces = [_trace(plan, compiled, step, slot, i) for slot, i in indices.items() if i is not None]
    if traces and plan.mix and plan.mix.native and plan.mix.native.probability > 0:
        mixing = draw_mixing(
            plan.mix.native, step, len(traces), _size_when_mixed(engine, plan, step)
        )
        for slot, (partner, share) in enumerate(zip(mixing.partners, mixing.shares, strict=True)):
            drawn = {"partner": partner, "lam": share}
            if box := mixing.box(slot):
                drawn |= dict(zip(("top", "left", "height", "width"), box, strict=True))
            traces[slot].draws.append(("CutMix" if box else "MixUp", drawn))
    return traces


def _trace(
    plan: ExecutionPlan, compiled: dict[int, _core.Plan], step: BatchIndices, slot: int, index: int
) -> Trace:
    """`compiled` has the plans that have been compiled so far, by source."""
    if plan.source_set is None:
        return Trace(index, "", [])
    locations = plan.source_set.locate([index]).with_record_batches()
    (source, row), part = locations.place(0), int(locations.parts[0])
    if part not in compiled:
        compiled[part] = plan.spec.plans[part].program.compile()
    name = locations.name(0)
    try:
        record = source.record(row)
        name, size = record.name, _size(record, plan.spec.decoding[part])
        seed, epoch, own = plan.spec.random_keys(step._replace(indices=[index]))
        start = step.start if own is None else (int(own[0]) - slot) % (1 << 64)
        draws = compiled[part].draws(seed, epoch, start, slot, len(step.indices), size)
    except Exception as error:
        raise sample_error(index, name, error) from error
    return Trace(index, name, draws)


def _size(record: Record, decoding: pillow.DecodeOptions) -> Size:
    if isinstance(record.image, np.ndarray):
        return record.image.shape[0], record.image.shape[1]
    image = pillow.open_image(bytes(record.image), decoding)
    # Some formats know their size only once they have been loaded and turned.
    if image.format != "JPEG" or decoding.exif_orientation:
        image = pillow.load_image(bytes(record.image), decoding)
    return image.height, image.width


def _size_when_mixed(engine: Engine, plan: ExecutionPlan, step: BatchIndices) -> Size:
    if sizes := plan.spec.plan.stacked_sizes:
        return sizes[0]
    unmixed = replace(plan, mix=None, spec=replace(plan.spec, mix=None))
    return mixed_size(engine.make_batch(unmixed, step).batch[0])

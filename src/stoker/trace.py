"""Which samples a batch holds, and what was drawn for each."""

from dataclasses import replace
from typing import NamedTuple

import numpy as np

from stoker import _core, pillow
from stoker.engine.lookahead import make_one_batch
from stoker.engine.mixing import draw_mixing, mixed_size
from stoker.engine.work import Work
from stoker.errors import sample_error
from stoker.native.op import Draw, Size
from stoker.order.schedule import Span
from stoker.sources.source import FileSource, Record, Source


class Trace(NamedTuple):
    """`draws` lists (name, parameters) for each random native op, in the order applied.

    They are enough to redo the sample with `torchvision.transforms.functional`.
    """

    index: int  # type: ignore[assignment]  # It hides tuple.index.
    name: str
    draws: list[Draw]


def trace_batch(work: Work, span: Span) -> list[Trace]:
    indices = work.schedule.indices(span)
    if work.source is None:
        traces = [Trace(index, "", []) for index in indices]
    else:
        plan = work.plan.program.compile()
        traces = [_trace(work.source, plan, span, *place) for place in enumerate(indices)]
    if work.mix and work.mix.native:
        mixing = draw_mixing(work.mix.native, span, _size_when_mixed(work, span))
        for slot, (partner, share) in enumerate(zip(mixing.partners, mixing.shares, strict=True)):
            drawn = {"partner": partner, "lam": share}
            if box := mixing.box(slot):
                drawn |= dict(zip(("top", "left", "height", "width"), box, strict=True))
            traces[slot].draws.append(("CutMix" if box else "MixUp", drawn))
    return traces


def _trace(source: Source, plan: _core.Plan, span: Span, slot: int, index: int) -> Trace:
    name = source.name(index) if isinstance(source, FileSource) else ""
    try:
        record = source.record(index)
        name, count = record.name, span.stop - span.start
        draws = plan.draws(span.seed, span.epoch, span.start, slot, count, _size(record))
    except Exception as error:
        raise sample_error(index, name, error) from error
    return Trace(index, name, draws)


def _size(record: Record) -> Size:
    if isinstance(record.image, np.ndarray):
        return record.image.shape[0], record.image.shape[1]
    image = pillow.open_image(bytes(record.image))
    if image.format != "JPEG":
        image.load()  # Some formats only then know their size, after turning the picture.
    return image.height, image.width


def _size_when_mixed(work: Work, span: Span) -> Size:
    if sizes := work.plan.stacked_sizes:
        return sizes[0]
    return mixed_size(make_one_batch(replace(work, mix=None), span)[0])

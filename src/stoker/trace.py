"""Which samples a batch holds, and what was drawn for each."""

from typing import NamedTuple

import numpy as np

from stoker import pillow
from stoker.engine.work import Work
from stoker.errors import sample_error
from stoker.ops.geometry import Draw, Size
from stoker.order.schedule import Span
from stoker.sources.source import FileSource, Record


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
        return [Trace(index, "", []) for index in indices]
    ops, plan = work.plan.native.ops, work.plan.native.compile()
    traces = []
    for position, index in enumerate(indices, span.start):
        name = work.source.name(index) if isinstance(work.source, FileSource) else ""
        try:
            record = work.source.record(index)
            name = record.name
            drawn = plan.draws(span.seed, span.epoch, position, _size(record))
        except Exception as error:
            raise sample_error(index, name, error) from error
        draws = [op.describe_draw(*draw) for op, draw in zip(ops, drawn, strict=True)]
        traces.append(Trace(index, name, [draw for draw in draws if draw]))
    return traces


def _size(record: Record) -> Size:
    if isinstance(record.image, np.ndarray):
        return record.image.shape[0], record.image.shape[1]
    image = pillow.open_image(bytes(record.image))
    if image.format != "JPEG":
        image.load()  # Some formats only then know their size, after turning the picture.
    return image.height, image.width

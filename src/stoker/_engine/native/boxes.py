"""The boxes that the core is given with a sample, if its random parameters depend on them."""

from typing import Any

import numpy as np

from stoker import _core
from stoker._base.fields import Boxes, first_of
from stoker._codecs import pillow
from stoker._sources.annotated.box_targets import RelativeTarget
from stoker._sources.annotated.sources import upright_size
from stoker._sources.source import Source
from stoker._sources.stored import RecordBatch


def boxes_of(source: Source, row: int, decoding: pillow.DecodeOptions) -> _core.SampleBoxes | None:
    """Returns a sample's boxes in its upright image. It reads the sample only if it has to."""
    if isinstance(source, RecordBatch) and source.has_all_targets and not decoding.exif_orientation:
        return boxes_in(source.targets[row], None, decoding)
    record = source.record(row)
    return boxes_in(record.target, record.image, decoding)


def boxes_in(
    target: Any, image: bytes | np.ndarray | None, decoding: pillow.DecodeOptions
) -> _core.SampleBoxes | None:
    """Returns the first boxes of a target, which are those that v2 would draw for."""
    if isinstance(target, RelativeTarget) and isinstance(image, bytes):
        return _core.SampleBoxes(target.corners_in(upright_size(image, decoding)), True)
    if (boxes := first_of(Boxes, target)) is None:
        return None
    if isinstance(image, bytes) and decoding.exif_orientation:
        orientation, stored = (
            pillow.orientation(image, decoding),
            pillow.open_image(image, decoding),
        )
        size = (stored.width, stored.height) if orientation >= 5 else (stored.height, stored.width)
        boxes = Boxes.on_canvas(boxes, size, orientation)
    return _core.SampleBoxes(Boxes.corners(boxes), boxes.clamping_mode is not None)

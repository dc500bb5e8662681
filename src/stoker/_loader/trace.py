"""Which samples a batch holds, and what was drawn for each."""

from dataclasses import replace
from typing import NamedTuple

import numpy as np

from stoker import _core
from stoker._base.errors import sample_error
from stoker._codecs import pillow
from stoker._engine.engine import Engine
from stoker._engine.mixing import draw_mixing, mixed_size
from stoker._engine.native.boxes import boxes_in
from stoker._engine.plan import ExecutionPlan
from stoker._sampling.order import BatchIndices
from stoker._sources.source import Record
from stoker._transforms.native import Draw, Size


class Trace(NamedTuple):
    """One sample of a batch, with the random parameters that were drawn for it.

    The parameters are enough to redo the sample with torchvision's functions. Where a transform
    has `applied`, it has its other parameters only if that is true.

    | Name | Parameters |
    |---|---|
    | `RandomResizedCrop` | `top`, `left`, `height`, `width`; `interpolation` if that is random |
    | `RandomCrop` | `top`, `left`, in the padded image |
    | `RandomResize`, `RandomShortestSize`, `ScaleJitter` | `size`, as `resize` takes it |
    | `RandomZoomOut` | `applied`, `padding` (left, top, right, bottom) |
    | `RandomIoUCrop` | A box as above and `is_within_crop_area`; none if it did not crop |
    | `ResizeToBucket` | `size`, and a box in the resized image |
    | The flips, `RandomGrayscale`, `RandomInvert` and the like | `applied` |
    | `RandomRotation` | `angle` |
    | `RandomAffine` | `angle`, `translate`, `scale`, `shear` |
    | `RandomPerspective` | `applied`, `startpoints`, `endpoints`, `coefficients` |
    | `ColorJitter` | `order` (four indices), `brightness`, `contrast`, `saturation`, `hue` |
    | `RandomPhotometricDistort` | Those of its `make_params`, such as `hue_factor` |
    | `RandomChannelPermutation` | `permutation` |
    | `GaussianBlur` | `sigma`; for `stoker.ops.GaussianBlur`, `applied` and `radius` |
    | `RandomApply`, `RandomChoice`, `RandomOrder` | `applied`, `index`, `order` |
    | `RandAugment`, `TrivialAugmentWide`, `AutoAugment` | `ops` |
    | `AugMix` | `share`, and `chains`: for each a `weight` and `ops` |
    | `RandomErasing`, `Cutout` | `regions`: for each `top`, `left`, `height`, `width`, `value` |
    | timm's `Resize`, `Crop`, `RandomCropOrPad` | `size`, `interpolation`; a box; `top`, `left` |
    | `View` | `index` |
    | `MixUp`, `CutMix` | `partner` (its place in the batch), `lam`; for `CutMix` a box |

    The draws of the steps inside a container or a view follow its own. Each of a policy's `ops`
    has a `name`, a `value` (a factor, degrees, pixels and so on), and for a warp an
    `interpolation`.

    Attributes:
        index: The sample's index in the dataset.
        name: Its file or key, or "" if the dataset makes its own samples.
        draws: The name and the parameters of each random native step, in the order applied.
    """

    index: int  # type: ignore[assignment]  # It hides tuple.index.
    name: str
    draws: list[Draw]


def trace_batch(engine: Engine, plan: ExecutionPlan, step: BatchIndices) -> list[Trace]:
    """It has to make the batch if samples may have been skipped or replaced."""
    sized = replace(plan, spec=plan.spec.for_step(step))
    spec, indices = plan.spec, dict(enumerate(step.keys()))
    if spec.on_error != "raise":
        indices |= engine.make_batch(plan, step).changes
    compiled: dict[int, _core.Plan] = {}
    traces = [
        _trace(sized, compiled, step, slot, i) for slot, i in indices.items() if i is not None
    ]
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
        reads_boxes, decoding = plan.spec.reads_boxes, plan.spec.decoding[part]
        boxes = boxes_in(record.target, record.image, decoding) if reads_boxes else None
        draws = compiled[part].draws(seed, epoch, start, slot, len(step.indices), size, boxes)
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
    if sizes := plan.spec.for_step(step).plan.stacked_sizes:
        return sizes[0]
    unmixed = replace(plan, mix=None, spec=replace(plan.spec, mix=None))
    return mixed_size(engine.make_batch(unmixed, step).batch[0])

"""timm's crops, resizes and erasing."""

import math
from typing import Any

from stoker._transforms.native import erasing, geometry
from stoker._transforms.native.geometry import Border, Margins
from stoker._transforms.native.op import Filters, Op
from stoker._transforms.plan import settings
from stoker._transforms.plan.input_spec import InputSpec
from stoker._transforms.plan.plan import NotNative
from stoker._transforms.plan.torchvision.geometry import border


def _filters(step: Any, given: InputSpec) -> Filters:
    given.require_pil("torch resizes a tensor differently")
    return settings.filters(step.interpolation)


def _random_resized_crop(step: Any, given: InputSpec) -> Op:
    return geometry.RandomResizedCrop(
        settings.size(step.size),
        settings.interval(step.scale, 0),
        settings.positive_interval(step.ratio),
        _filters(step, given),
    )


def _resize_keep_ratio(step: Any, given: InputSpec) -> Op:
    return geometry.ResizeKeepRatio(
        settings.size(step.size),
        settings.number(step.longest, 0, 1),
        _filters(step, given),
        settings.probability(step.random_scale_prob),
        settings.positive_interval(step.random_scale_range),
        bool(step.random_scale_area),
        settings.probability(step.random_aspect_prob),
        settings.positive_interval(step.random_aspect_range),
    )


def _resize_to_sequence(step: Any, given: InputSpec) -> Op:
    return geometry.ResizeToSequence(
        settings.size(step.patch_size),
        settings.whole(step.max_seq_len, 1),
        bool(step.divisible_by_patch),
        None if step.max_ratio is None else settings.positive(step.max_ratio),
        _filters(step, given),
        crop_scale=None,
        crop_ratio=None,
    )


def _crop_to_sequence(step: Any, given: InputSpec) -> Op:
    if step.final_scale_range is not None or step.attempts != 10:
        raise NotNative("only the default final_scale_range and attempts are native")
    return geometry.ResizeToSequence(
        settings.size((step.patch_h, step.patch_w)),
        settings.whole(step.max_seq_len, 1),
        bool(step.divisible_by_patch),
        None,  # timm does not pass this step's max_ratio on.
        _filters(step, given),
        settings.interval(step.scale, 0),
        settings.positive_interval(step.ratio),
    )


def _center_crop_or_pad(step: Any, given: InputSpec) -> Op:
    return geometry.CenterCrop(
        settings.size(step.size), border(step.padding_mode, step.fill, given)
    )


def _random_crop_or_pad(step: Any, given: InputSpec) -> Op:
    padding = border(step.padding_mode, step.fill, given)
    return geometry.RandomCropOrPad(settings.size(step.size), padding)


def _trim_border(step: Any, given: InputSpec) -> Op:
    return geometry.Pad(Margins(*[-settings.whole(step.border_size, 0)] * 4), Border())


def _random_erasing(step: Any, given: InputSpec) -> Op:
    if not given.is_tensor or str(step.device) != "cpu":
        raise NotNative("it takes a tensor on its own device; pass device='cpu', and put it last")
    least = settings.whole(step.min_count, 1)
    return erasing.RandomErasing(
        settings.probability(step.probability),
        settings.interval((step.min_area, step.max_area), 0),
        settings.positive_interval([math.exp(bound) for bound in step.log_aspect_ratio]),
        counts=(least, settings.whole(step.max_count, least) + 1),
        splits=0,  # timm heeds num_splits only when it is handed a whole batch.
        eraser=given.eraser("pixel" if step.per_pixel else "rand" if step.rand_color else "const"),
    )


TRANSLATORS = {
    "timm.data.transforms.RandomResizedCropAndInterpolation": _random_resized_crop,
    "timm.data.transforms.ResizeKeepRatio": _resize_keep_ratio,
    "timm.data.transforms.CenterCropOrPad": _center_crop_or_pad,
    "timm.data.transforms.RandomCropOrPad": _random_crop_or_pad,
    "timm.data.transforms.TrimBorder": _trim_border,
    "timm.data.naflex_transforms.ResizeToSequence": _resize_to_sequence,
    "timm.data.naflex_transforms.RandomResizedCropToSequence": _crop_to_sequence,
    "timm.data.random_erasing.RandomErasing": _random_erasing,
}

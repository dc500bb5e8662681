"""Recognises albumentations' pipelines and steps, and says what is known about them.

Only the window of a JPEG is decoded if the first step is `RandomCrop`, `CenterCrop`, `Crop`,
`RandomResizedCrop`, `RandomSizedCrop`, `RandomCropFromBorders`, `CropNonEmptyMaskIfExists`,
`RandomCropNearBBox`, `BBoxSafeRandomCrop`, `RandomSizedBBoxSafeCrop` or `AtLeastOneBBoxRandomCrop`.
"""

import sys
from collections.abc import Iterator
from typing import Any

from stoker._transforms.native import Size

# These choose `crop_coords` without looking at the pixels, and read only the pixels inside them.
_CROPS = frozenset(
    {"RandomCrop", "CenterCrop", "Crop", "RandomResizedCrop", "RandomSizedCrop"}
    | {"RandomCropFromBorders", "CropNonEmptyMaskIfExists", "RandomCropNearBBox"}
    | {"BBoxSafeRandomCrop", "RandomSizedBBoxSafeCrop", "AtLeastOneBBoxRandomCrop"}
)

# What the steps that move pixels do to the size of an image. That of any other is not known.
_SEQUENCES = frozenset({"Compose", "Sequential"})
_HAVE_HEIGHT_AND_WIDTH = frozenset(
    {"Resize", "RandomCrop", "CenterCrop", "RandomSizedBBoxSafeCrop", "AtLeastOneBBoxRandomCrop"}
)
_HAVE_SIZE = frozenset({"RandomResizedCrop", "RandomSizedCrop"})
_SWAP_SIDES = frozenset({"Transpose", "RandomRotate90", "D4", "SquareSymmetry"})
_KEEP_SIZE = frozenset(
    {"HorizontalFlip", "VerticalFlip", "Affine", "ShiftScaleRotate", "Rotate", "SafeRotate"}
    | {"Perspective", "ElasticTransform", "GridDistortion", "OpticalDistortion", "ThinPlateSpline"}
    | {"CoarseDropout", "GridDropout", "Erasing", "XYMasking", "PixelDropout", "RandomGridShuffle"}
    | {"ToTensorV2", "NoOp"}
)


def is_albumentations(transform: Any) -> bool:
    """Returns whether this is one of albumentations' pipelines or single transforms."""
    return _is_a(transform, "BaseCompose") or _is_a(transform, "BasicTransform")


def changed_copy(original: Any, **attributes: Any) -> Any:
    """Returns a shallow copy with other attributes. It shares the original's generators."""
    copy = object.__new__(type(original))
    vars(copy).update(vars(original), **attributes)
    return copy


def leading_crop(pipeline: Any) -> Any:
    """Returns the first step of a Compose if it needs only a window of the image, or else None."""
    if library_name(pipeline) != "Compose" or not pipeline.transforms:
        return None
    first = pipeline.transforms[0]
    return first if library_name(first) in _CROPS else None


def _is_a(value: Any, name: str) -> bool:
    kind = getattr(sys.modules.get("albumentations"), name, None)
    return kind is not None and isinstance(value, kind)


def library_name(step: Any) -> str:
    """Returns the name of the step's class, or "" for a user's class, which may do anything."""
    kind = type(step)
    return kind.__name__ if kind.__module__.startswith("albumentations.") else ""


def size_after(step: Any, size: Size | None) -> Size | None:
    """Returns the size of all results of a step or a pipeline, or None if there may be several."""
    sizes = set(_possible_sizes(step, size))
    if step.p < 1:
        sizes.add(size)
    return sizes.pop() if len(sizes) == 1 else None


def _possible_sizes(step: Any, size: Size | None) -> Iterator[Size | None]:
    name = library_name(step)
    fits_output = getattr(step, "fit_output", False) and name != "SafeRotate"
    has_other_size = fits_output or getattr(step, "crop_border", False)
    if name in _SEQUENCES:
        for part in step.transforms:
            size = size_after(part, size)
        yield size
    elif name and _is_a(step, "BaseCompose"):
        keeps_size = all(size_after(part, size) == size for part in step.transforms)
        yield size if keeps_size else None
    elif name in _HAVE_HEIGHT_AND_WIDTH:
        yield step.height, step.width
    elif name in _HAVE_SIZE:
        yield step.size[0], step.size[1]
    elif name in _SWAP_SIDES:
        yield from (size, size and size[::-1])
    elif name in _KEEP_SIZE:
        yield size if getattr(step, "keep_size", True) and not has_other_size else None
    else:
        yield size if _is_a(step, "ImageOnlyTransform") else None

"""An albumentations pipeline as a step that takes an image, or an image and its target.

albumentations draws its own parameters and does all the work. If the pipeline starts with a crop,
only the pixels under that crop are taken from the image, so a lazy image decodes no others.
"""

import sys
from collections.abc import Iterator
from typing import Any

import numpy as np
from PIL import Image

from stoker._transforms.albumentations.targets import Arguments, changed_copy
from stoker._transforms.native import Size

# These choose `crop_coords` without looking at the pixels, and read only the pixels inside them.
_CROPS = frozenset(
    {"RandomCrop", "CenterCrop", "Crop", "RandomResizedCrop", "RandomSizedCrop"}
    | {"RandomCropFromBorders", "CropNonEmptyMaskIfExists", "RandomCropNearBBox"}
    | {"BBoxSafeRandomCrop", "RandomSizedBBoxSafeCrop", "AtLeastOneBBoxRandomCrop"}
)
_CHANNELS = {"RGB": (3,), "L": ()}  # The end of the array's shape, for each of Pillow's modes.
_CHECKED_RESULTS = 4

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


class AlbumentationsStep:
    """Calls a pipeline with the keyword arguments that it takes, and unpacks its result."""

    def __init__(self, pipeline: Any) -> None:
        self.__name__ = f"A.{type(pipeline).__name__}"
        self.pipeline = pipeline
        self._checks_left = _CHECKED_RESULTS
        self._uses_windows = True

    def __eq__(self, other: object) -> bool:
        return isinstance(other, AlbumentationsStep) and self.pipeline is other.pipeline

    def __hash__(self) -> int:
        return id(self.pipeline)

    def __call__(self, image: Any, *target: Any) -> Any:
        """Returns the image, or the image and the target if one is given."""
        if target:
            return self._run(image, *target)
        if isinstance(image, dict) and "image" in image:
            others = {name: value for name, value in image.items() if name != "image"}
            pixels, others = self._run(image["image"], others)
            return {**image, **others, "image": pixels}
        return self._run(image, None)[0]

    def remark(self) -> str:
        """Returns what `explain` says about the step."""
        if crop := _leading_crop(self.pipeline):
            return (
                f"albumentations runs it; of a lazy image, only the window of its "
                f"{type(crop).__name__} is decoded"
            )
        return (
            "albumentations runs it on the whole image; if a Compose starts with a crop, such as "
            "RandomResizedCrop, only that window is decoded"
        )

    def output_size(self, size: Size | None) -> Size | None:
        """Returns the size of every result, or None if there may be several."""
        return _size_after(self.pipeline, size)

    def _run(self, image: Any, target: Any) -> tuple[Any, Any]:
        if not isinstance(image, Image.Image | np.ndarray):
            raise TypeError(
                f"{self.__name__} takes a PIL image or a NumPy array, and was given a "
                f"{type(image).__name__}; move it before the conversion to a tensor"
            )
        size = image.shape[:2] if isinstance(image, np.ndarray) else image.size[::-1]
        arguments = Arguments(self.pipeline, target, size)
        pipeline = arguments.pipeline
        crop = _leading_crop(pipeline) if self._uses_windows else None
        if crop and isinstance(image, Image.Image) and image.mode in _CHANNELS:
            window = _WindowCrop(crop, image, checks=self._checks_left > 0)
            pipeline = changed_copy(pipeline, transforms=[window, *pipeline.transforms[1:]])
            result = window.completed(pipeline(image=window.pixels, **arguments.values))
            self._checks_left -= window.was_checked
            self._uses_windows &= not window.differed
        else:
            pixels = image if isinstance(image, np.ndarray) else np.array(image)
            result = pipeline(image=pixels, **arguments.values)
        return result["image"], arguments.target_from(result)


class _WindowCrop:
    """Takes the place of a pipeline's leading crop for one sample.

    `pixels` has the shape of the whole image, and starts black. Once the crop has drawn its
    window, that part is filled in, and then the crop is applied as usual.

    Args:
        checks: Also applies the crop to the whole image. That result is used if the two differ.
    """

    def __init__(self, crop: Any, image: Image.Image, checks: bool) -> None:
        self.pixels = np.zeros((image.height, image.width, *_CHANNELS[image.mode]), np.uint8)
        self.was_checked = self.differed = False
        self._crop = crop
        self._image = image
        self._checks = checks
        self._is_filled = False

    def __call__(self, **data: Any) -> Any:
        return self.completed(changed_copy(self._crop, apply_with_params=self._apply)(**data))

    def completed(self, data: dict[str, Any]) -> dict[str, Any]:
        """Supplies the whole image if the crop, or the whole pipeline, was skipped by chance."""
        if not self._is_filled:
            data["image"], self._is_filled = np.array(self._image), True
        return data

    def _apply(self, params: dict[str, Any], **data: Any) -> Any:
        self._is_filled = True
        left, top, right, bottom = map(int, params.get("crop_coords", (0, 0, 0, 0)))
        width, height = self._image.size
        is_inside = 0 <= left < right <= width and 0 <= top < bottom <= height
        if params.get("pad_params") or not is_inside:
            return self._applied_to_whole(params, data)
        window = self._image.crop((left, top, right, bottom))
        self.pixels[top:bottom, left:right] = np.asarray(window)
        result = self._crop.apply_with_params(params, **data)
        if self._checks:
            expected = self._applied_to_whole(params, data)
            self.was_checked = True
            self.differed = not np.array_equal(result["image"], expected["image"])
            return expected
        return result

    def _applied_to_whole(self, params: dict[str, Any], data: dict[str, Any]) -> Any:
        return self._crop.apply_with_params(params, **{**data, "image": np.array(self._image)})


def _leading_crop(pipeline: Any) -> Any:
    if _own_name(pipeline) != "Compose" or not pipeline.transforms:
        return None
    first = pipeline.transforms[0]
    return first if _own_name(first) in _CROPS else None


def _is_a(value: Any, name: str) -> bool:
    kind = getattr(sys.modules.get("albumentations"), name, None)
    return kind is not None and isinstance(value, kind)


def _own_name(step: Any) -> str:
    """Returns the name of the step's class, or "" for a user's class, which may do anything."""
    kind = type(step)
    return kind.__name__ if kind.__module__.startswith("albumentations.") else ""


def _size_after(step: Any, size: Size | None) -> Size | None:
    sizes = set(_possible_sizes(step, size))
    if step.p < 1:
        sizes.add(size)
    return sizes.pop() if len(sizes) == 1 else None


def _possible_sizes(step: Any, size: Size | None) -> Iterator[Size | None]:
    name = _own_name(step)
    fits_output = getattr(step, "fit_output", False) and name != "SafeRotate"
    has_other_size = fits_output or getattr(step, "crop_border", False)
    if name in _SEQUENCES:
        for part in step.transforms:
            size = _size_after(part, size)
        yield size
    elif name and _is_a(step, "BaseCompose"):
        keeps_size = all(_size_after(part, size) == size for part in step.transforms)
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

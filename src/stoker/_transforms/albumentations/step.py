"""An albumentations pipeline as a step that takes an image, or an image and its target.

albumentations draws its own parameters and does all the work. If the pipeline starts with a crop,
only the pixels under that crop are taken from the image, so a lazy image decodes no others.
"""

from typing import Any

import numpy as np
from PIL import Image

from stoker._transforms.albumentations.pipeline import changed_copy, leading_crop, size_after
from stoker._transforms.albumentations.targets import Arguments
from stoker._transforms.lazy.albumentations import call_for_batch
from stoker._transforms.lazy.image import node_of
from stoker._transforms.lazy.recipe import packed_pixels
from stoker._transforms.native import Size

_CHANNELS = {"RGB": (3,), "L": ()}  # The end of the array's shape, for each of Pillow's modes.
_CHECKED_RESULTS = 4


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
        if crop := leading_crop(self.pipeline):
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
        return size_after(self.pipeline, size)

    def _run(self, image: Any, target: Any) -> tuple[Any, Any]:
        if not isinstance(image, Image.Image | np.ndarray):
            raise TypeError(
                f"{self.__name__} takes a PIL image or a NumPy array, and was given a "
                f"{type(image).__name__}; move it before the conversion to a tensor"
            )
        size = image.shape[:2] if isinstance(image, np.ndarray) else image.size[::-1]
        arguments = Arguments(self.pipeline, target, size)
        pipeline = arguments.pipeline
        crop = leading_crop(pipeline) if self._uses_windows else None
        if crop and isinstance(image, Image.Image) and image.mode in _CHANNELS:
            window = _WindowCrop(crop, image, checks=self._checks_left > 0)
            pipeline = changed_copy(pipeline, transforms=[window, *pipeline.transforms[1:]])
            result = window.completed(
                call_for_batch(pipeline, image=window.pixels, **arguments.values)
            )
            self._checks_left -= window.was_checked
            self._uses_windows &= not window.differed
        else:
            pixels = image if isinstance(image, np.ndarray) else _array_of(image)
            result = call_for_batch(pipeline, image=pixels, **arguments.values)
        return result["image"], arguments.target_from(result)


class _WindowCrop:
    """Takes the place of a pipeline's leading crop for one sample.

    `pixels` has the shape of the whole image, but no contents. Once the crop has drawn its
    window, that part is filled in, and then the crop is applied as usual.

    Args:
        checks: Also applies the crop to the whole image. That result is used if the two differ.
    """

    def __init__(self, crop: Any, image: Image.Image, checks: bool) -> None:
        self.pixels = np.empty((image.height, image.width, *_CHANNELS[image.mode]), np.uint8)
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
            data["image"], self._is_filled = _array_of(self._image), True
        return data

    def _apply(self, params: dict[str, Any], **data: Any) -> Any:
        self._is_filled = True
        left, top, right, bottom = map(int, params.get("crop_coords", (0, 0, 0, 0)))
        width, height = self._image.size
        is_inside = 0 <= left < right <= width and 0 <= top < bottom <= height
        if params.get("pad_params") or not is_inside:
            return self._applied_to_whole(params, data)
        window = self._image.crop((left, top, right, bottom))
        self.pixels[top:bottom, left:right] = _array_of(window)
        result = self._crop.apply_with_params(params, **data)
        if self._checks:
            expected = self._applied_to_whole(params, data)
            self.was_checked = True
            self.differed = not np.array_equal(result["image"], expected["image"])
            return expected
        return result

    def _applied_to_whole(self, params: dict[str, Any], data: dict[str, Any]) -> Any:
        return self._crop.apply_with_params(params, **{**data, "image": _array_of(self._image)})


def _array_of(image: Image.Image) -> np.ndarray:
    """Returns what `np.array` does. A lazy image is decoded straight into the array."""
    node = node_of(image)
    return np.array(image) if node is None else np.require(packed_pixels(node), requirements="W")

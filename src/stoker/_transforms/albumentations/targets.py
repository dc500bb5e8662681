"""Turns a target into the arguments of an albumentations pipeline, and the result into a target.

- `tv_tensors.BoundingBoxes` are converted to the format of `bbox_params`, and come back in their
  own. `label_fields`, `labels`, `area`, `iscrowd` and instance `masks` lose the rows of the boxes
  that are dropped, and keep their types.
- A `tv_tensors.Mask` is passed as `mask`, or as `masks` if it is a stack, and keeps its type. A
  whole target that is a one-channel array or PIL image of the image's size is passed as `mask`.
- `tv_tensors.KeyPoints` are converted like boxes. COCO's keep their places in each object, so a
  point that is dropped becomes (0, 0), with a `visibility` of 0.
- Arrays and lists under `mask`, `masks`, `bboxes`, `boxes`, `keypoints` or a name in
  `additional_targets` are passed as they are, so they must be in the pipeline's format.

Anything else is left alone. A part that could be left behind is an error that says what to add:
`bbox_params`, `keypoint_params` or `additional_targets`.
"""

from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np
import torch
from PIL import Image
from torchvision import tv_tensors
from torchvision.transforms.v2.functional import convert_bounding_box_format

from stoker._base.fields import fields_in, like
from stoker._base.paired import PER_BOX
from stoker._transforms.albumentations.pipeline import changed_copy
from stoker._transforms.native import Size

_Format = tv_tensors.BoundingBoxFormat
# For each of albumentations' formats: torchvision's, and whether it is a fraction of the image.
_BOX_FORMATS = {
    "pascal_voc": (_Format.XYXY, False),
    "albumentations": (_Format.XYXY, True),
    "coco": (_Format.XYWH, False),
    "yolo": (_Format.CXCYWH, True),
}
_SETTINGS = {
    "bboxes": 'bbox_params=A.BboxParams("pascal_voc")',
    "keypoints": 'keypoint_params=A.KeypointParams("xy")',
}
_ARGUMENTS = frozenset({"mask", "masks", "bboxes", "keypoints"})
_SCALARS = (int, float, str, type(None), np.generic)
_ARRAYS = (np.ndarray, torch.Tensor, Image.Image)

_Result = dict[str, Any]


class Arguments:
    """The arguments beside `image` for one sample.

    Raises ValueError if the pipeline could leave a part of the target behind.

    Attributes:
        pipeline: The pipeline to call. It is a copy if it has to track which rows are kept.
        values: The keyword arguments.
    """

    def __init__(self, pipeline: Any, target: Any, size: Size) -> None:
        self.pipeline = pipeline
        self.values: dict[str, Any] = {}
        self._target = target
        self._size = size
        self._processors: dict[str, Any] = getattr(pipeline, "processors", {})
        self._items: dict[Any, Any] = {}
        self._readers: dict[Any, Callable[[_Result], Any]] = {}
        # For items with a row for each box or keypoint, the argument that numbers those rows.
        self._numbered_by: dict[Any, str] = {}
        if isinstance(target, _SCALARS) and not self._processors:
            return
        self._items = _items_of(target)
        for name, value in self._items.items():
            self._add(name, value)
        for role in self._processors:
            self._add_labels(role)

    def target_from(self, result: _Result) -> Any:
        """Returns a target like the original, with what the pipeline has made of its parts."""
        if not self._readers:
            return self._target
        items = self._items | {name: read(result) for name, read in self._readers.items()}
        for name, numbers in self._numbered_by.items():
            items[name] = _rows_of(items[name], _kept(result, numbers))
        if isinstance(self._target, dict):
            target = self._target.copy()
            target.update(items)
            return target
        if not isinstance(self._target, list | tuple):
            return items["target"]
        kind, values = type(self._target), items.values()
        return kind(*values) if hasattr(kind, "_fields") else kind(values)

    def _add(self, name: Any, value: Any) -> None:
        if isinstance(value, tv_tensors.BoundingBoxes):
            self._add_boxes(name, value)
        elif isinstance(value, tv_tensors.KeyPoints):
            self._add_keypoints(name, value)
        elif isinstance(value, tv_tensors.Mask):
            self._add_masks(name, value)
        elif isinstance(value, tv_tensors.Image) and self._role_of(name) == "image":
            self._pass(name, "image", value.as_subclass(torch.Tensor).permute(1, 2, 0).numpy())
        elif fields_in(value):
            raise ValueError(
                f"albumentations cannot move the target's {name!r}, which holds "
                f"{fields_in(value).describe()}; put each field at the top of a dict"
            )
        elif role := self._role_of(name):
            self._add_plain(name, role, value)
        elif self._is_taken_by_a_step(name):
            self._pass(name, name, value)
        elif isinstance(value, _ARRAYS) and self._is_as_large_as_the_image(value):
            if isinstance(self._target, dict) or _without_tensors(value).ndim != 2:
                raise ValueError(
                    f"the target's {name!r} is as large as the image, and may be a mask or an "
                    f"image; put it in a dict under 'mask', or name it in additional_targets"
                )
            self._add_plain(name, "mask", value)

    def _add_plain(self, name: Any, role: str, value: Any) -> None:
        """Adds a value that is in the pipeline's own format. A tensor comes back as a tensor."""
        if role in _SETTINGS and not self._moves(name, role):
            return
        is_tensor = isinstance(value, torch.Tensor)
        restore = (lambda moved, _: torch.as_tensor(moved)) if is_tensor else None
        # With clip=True, albumentations writes into the dataset's own boxes.
        is_shared = role == "bboxes" and isinstance(value, np.ndarray)
        self._pass(name, role, value.copy() if is_shared else _without_tensors(value), restore)
        if role == "bboxes" and name not in self.pipeline._additional_targets:
            self._track_rows(role, len(value), PER_BOX)

    def _role_of(self, name: Any) -> str:
        """Returns the kind of argument that a name stands for, or "" if it is none."""
        if name in self.pipeline._additional_targets:
            return str(self.pipeline._additional_targets[name])
        return name if name in _ARGUMENTS else "bboxes" if name == "boxes" else ""

    def _is_taken_by_a_step(self, name: Any) -> bool:
        """Returns whether a step has an argument of this name, as for RandomCropNearBBox's box."""
        is_label = any(name in (own.params.label_fields or ()) for own in self._processors.values())
        return name in self.pipeline.available_keys - {"image", "labels"} and not is_label

    def _is_as_large_as_the_image(self, value: Any) -> bool:
        if isinstance(value, Image.Image):
            return value.size[::-1] == self._size
        return self._size in (value.shape[:2], value.shape[-2:])

    def _moves(self, name: Any, role: str) -> bool:
        """Returns whether the pipeline takes boxes or keypoints. Raises if it should and cannot."""
        if role in self._processors:
            return True
        if role in self.pipeline.available_keys:
            raise ValueError(
                f"albumentations would move the pixels and leave the target's {name!r} behind; "
                f"use an A.Compose with {_SETTINGS[role]}"
            )
        return False

    def _pass(
        self, name: Any, role: str, value: Any, restore: Callable[[Any, _Result], Any] | None = None
    ) -> None:
        key = name if name in self.pipeline._additional_targets else role
        if key in self.values:
            raise ValueError(
                f"the target has more than one part for albumentations' {role!r}; "
                f"give the Compose additional_targets={{{name!r}: {role!r}}}"
            )
        self.values[key] = value
        self._readers[name] = lambda result: (
            restore(result[key], result) if restore else result[key]
        )

    def _add_boxes(self, name: Any, boxes: Any) -> None:
        if not self._moves(name, "bboxes"):
            return
        if boxes.shape[-1] != 4:
            raise ValueError(f"albumentations cannot move the rotated boxes in {name!r}")
        theirs, is_relative = _BOX_FORMATS[self._processors["bboxes"].params.format]
        dtype = torch.promote_types(boxes.dtype, torch.float32)
        data = boxes.as_subclass(torch.Tensor).reshape(-1, 4).to(dtype, copy=True)
        values = convert_bounding_box_format(data, boxes.format, theirs).numpy()

        def restore(moved: np.ndarray, result: _Result) -> Any:
            size = _size_of(result["image"])
            moved = np.asarray(moved).reshape(-1, 4)
            data = torch.from_numpy(moved * _sides(size) if is_relative else moved.copy())
            data = convert_bounding_box_format(data, theirs, boxes.format)
            return like(boxes, _as_type(data, boxes.dtype), size)

        self._pass(name, "bboxes", values / _sides(self._size) if is_relative else values, restore)
        if name not in self.pipeline._additional_targets:
            self._track_rows("bboxes", len(values), (*PER_BOX, "masks"))

    def _add_keypoints(self, name: Any, points: Any) -> None:
        if not self._moves(name, "keypoints"):
            return
        layout = self._processors["keypoints"].params.format
        columns = [layout.index("x"), layout.index("y")]
        values = np.zeros((points.numel() // 2, len(layout)), np.float32)
        values[:, columns] = points.as_subclass(torch.Tensor).reshape(-1, 2).numpy()
        is_grouped = points.ndim > 2

        def restore(moved: np.ndarray, result: _Result) -> Any:
            moved = np.asarray(moved, np.float32).reshape(-1, len(layout))[:, columns]
            if is_grouped:
                moved = self._in_their_places(name, moved, _kept(result, "keypoints"))
            data = _as_type(torch.from_numpy(moved), points.dtype)
            return like(points, data, _size_of(result["image"]))

        self._pass(name, "keypoints", values, restore)
        if is_grouped and "visibility" in self._items:
            self._readers["visibility"] = self._visibility
        if name not in self.pipeline._additional_targets:
            self._track_rows("keypoints", len(values), () if is_grouped else ("visibility",))

    def _in_their_places(self, name: Any, moved: np.ndarray, kept: np.ndarray) -> np.ndarray:
        """Returns keypoints in their groups. As in COCO, a point that is gone lies at (0, 0)."""
        shape = self._items[name].shape
        points = np.zeros(shape, np.float32).reshape(-1, 2)
        if len(np.unique(kept)) < len(kept):
            raise ValueError(
                f"a reflected border has repeated points of {name!r}, so they no longer fit their "
                "groups; use border_mode=cv2.BORDER_CONSTANT"
            )
        if len(kept) < len(points) and "visibility" not in self._items:
            raise ValueError(
                f"albumentations dropped points from the groups in {name!r}; use "
                "KeypointParams(remove_invisible=False), or give the target a 'visibility'"
            )
        points[kept] = moved
        return points.reshape(shape)

    def _visibility(self, result: _Result) -> torch.Tensor:
        before = torch.as_tensor(self._items["visibility"])
        after, kept = before.new_zeros(before.numel()), _kept(result, "keypoints")
        after[kept] = before.flatten()[kept]
        return after.view(before.shape)

    def _add_masks(self, name: Any, masks: Any) -> None:
        leading = masks.shape[:-2]

        def restore(moved: Any, result: _Result) -> Any:
            size = _size_of(result["image"])
            data = torch.as_tensor(moved, dtype=masks.dtype, device="cpu")
            return like(masks, data.reshape(*leading, *size), size)

        if not masks.numel():  # albumentations cannot stack no masks.
            self._readers[name] = partial(restore, [])
            return
        pixels = _for_opencv(masks.as_subclass(torch.Tensor).numpy())
        role = self.pipeline._additional_targets.get(name)
        is_single = role == "mask" if role else leading.numel() == 1 and name != "masks"
        shape = pixels.shape[-2:] if is_single else (-1, *pixels.shape[-2:])
        self._pass(name, "mask" if is_single else "masks", pixels.reshape(shape), restore)

    def _track_rows(self, role: str, count: int, usual_names: tuple[str, ...]) -> None:
        """Adds a label field of row numbers, which shows what the pipeline drops or repeats."""
        processor = self._processors[role]
        declared = processor.params.label_fields or ()
        # Keypoints are dropped with their boxes only if they come in a group for each box.
        if role == "bboxes" and getattr(self._items.get("keypoints"), "ndim", 0) < 3:
            usual_names = tuple({*usual_names} - {"keypoints", "visibility"})
        for name, value in self._items.items():
            if name in declared or (name in usual_names and _row_count(value) == count):
                self._numbered_by[name] = role
        self.values[_numbers(role)] = np.arange(count)
        params = changed_copy(processor.params, label_fields=[*declared, _numbers(role)])
        self.pipeline = changed_copy(
            self.pipeline,
            processors=self.pipeline.processors | {role: changed_copy(processor, params=params)},
            _available_keys=self.pipeline.available_keys | {_numbers(role)},
        )

    def _add_labels(self, role: str) -> None:
        names = self._processors[role].params.label_fields or ()
        if role not in self.values:
            if (
                role == "bboxes"
                and not self._readers
                and any(map(_row_count, self._items.values()))
            ):
                raise ValueError(
                    "the Compose has bbox_params, but the target has no tv_tensors.BoundingBoxes "
                    "and no 'bboxes' or 'boxes' in a dict"
                )
            # An image without annotations. Some crops read the boxes even so.
            self.values = {name: [] for name in names} | self.values
            if role == "bboxes":
                self.values[role] = np.zeros((0, 4), np.float32)
            return
        for name in names:
            if name not in self._items:
                raise ValueError(
                    f"label_fields names {name!r}, but the target has only {list(self._items)}"
                )
            self.values[name] = _without_tensors(self._items[name])
            if name not in self._numbered_by:
                self._readers[name] = lambda result, name=name: result[name]  # type: ignore[misc]


def _row_count(value: Any) -> int | None:
    has_rows = isinstance(value, list | tuple | dict) or getattr(value, "ndim", 0) > 0
    return len(value) if has_rows else None


def _items_of(target: Any) -> dict[Any, Any]:
    if isinstance(target, dict):
        return dict(target)
    return dict(enumerate(target)) if isinstance(target, list | tuple) else {"target": target}


def _numbers(role: str) -> str:
    return f"row numbers of {role}"


def _kept(result: _Result, role: str) -> np.ndarray:
    return np.asarray(result[_numbers(role)], np.int64).reshape(-1)


def _rows_of(value: Any, rows: np.ndarray) -> Any:
    if isinstance(value, list | tuple):
        return type(value)(value[row] for row in rows)
    if not isinstance(value, tv_tensors.TVTensor):
        return value[rows]
    canvas = getattr(value, "canvas_size", (0, 0))
    return like(value, value.as_subclass(torch.Tensor)[rows], canvas)


def _without_tensors(value: Any) -> Any:
    """Returns a copy as an array, if the value is a tensor or a PIL image."""
    if isinstance(value, torch.Tensor):
        return value.numpy().copy()
    return np.array(value) if isinstance(value, Image.Image) else value


def _for_opencv(mask: np.ndarray) -> np.ndarray:
    """Returns a mask in a type that OpenCV can resize and warp."""
    if mask.dtype == np.int64 and np.array_equal(narrow := mask.astype(np.int32), mask):
        return narrow
    return mask.view(np.uint8) if mask.dtype == np.bool_ else mask


def _size_of(image: Any) -> Size:
    height, width = image.shape[-2:] if isinstance(image, torch.Tensor) else image.shape[:2]
    return height, width


def _sides(size: Size) -> np.ndarray:
    return np.array(size[::-1] * 2, np.float32)


def _as_type(coordinates: torch.Tensor, dtype: torch.dtype) -> torch.Tensor:
    return (coordinates if dtype.is_floating_point else coordinates.round()).to(dtype)

"""torchvision's VOCSegmentation and Cityscapes, read as sources.

Their masks take the form that their transforms would be given:

| The dataset | Its masks |
|---|---|
| Is wrapped for v2, or leaves its transforms to the loader | `tv_tensors.Mask` |
| Has v2's steps as `transforms=` | PIL images, which v2 treats as second images |
| Has `transform=` or `target_transform=` | PIL images, which only `target_transform` changes |
"""

import contextlib
import json
import os
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple

from PIL import Image
from torchvision import transforms as v1
from torchvision.datasets import Cityscapes, VOCSegmentation
from torchvision.datasets.vision import StandardTransform
from torchvision.transforms import v2

from stoker._base.errors import reading
from stoker._base.fields import Field, Fields
from stoker._base.names import step_name
from stoker._base.paired import parts_of, takes_target
from stoker._sources.field_files import (
    InstanceFile,
    InstanceFiles,
    MaskFile,
    MaskFiles,
    UnconvertedFile,
    UnconvertedFiles,
)
from stoker._sources.libraries.classification import (
    is_wrapped,
    overridden,
    why_patched,
    why_pillow_is_patched,
)
from stoker._sources.stored import FilePath, FileSource
from stoker._storage.local import read_file

_MASKS_TRIED = 8
_LABEL_MODES = ("P", "L")
_ID_MODES = (*_LABEL_MODES, "I", "I;16")

# For each target of a sample, what makes its field from a path.
_Makers = Sequence[Callable[[str], Any]]


class LaterSteps(NamedTuple):
    """What is done to a dataset's samples after its own transforms."""

    on_image: tuple[Any, ...] = ()
    on_target: tuple[Any, ...] = ()
    turns_upright: bool = False


class View(NamedTuple):
    """A source, and the steps that make its records into the dataset's samples."""

    source: "SegmentationFiles"
    transforms: tuple[Any, ...] = ()
    target_transforms: tuple[Any, ...] = ()


def is_unwrapped(dataset: Any) -> bool:
    return isinstance(dataset, VOCSegmentation | Cityscapes) and not is_wrapped(dataset)


def view_of(wrapper: Any) -> "SegmentationFiles | str":
    """Returns a source with the wrapper's samples, or the reason why there is none."""
    dataset = wrapper._dataset
    if reason := _why_changed(dataset) or why_patched(wrapper, "torchvision"):
        return reason
    if dataset.transforms is not None:
        name = type(dataset).__name__
        return f"the {name} inside the wrapper has been given transforms of its own"
    if isinstance(wrapper.transforms, StandardTransform):
        return "its transform= leaves the masks where they are; pass it as transforms="
    return _with_masks(dataset)


def unwrapped_view(dataset: Any, later: LaterSteps) -> View | str:
    """Returns a view with the samples of a dataset that is not wrapped, or why there is none."""
    name, own = type(dataset).__name__, dataset.transforms
    if reason := _why_changed(dataset):
        return reason
    if any(takes_target(step) and not isinstance(step, v2.Transform) for step in later.on_image):
        return f"the loader has a step that takes the masks of {name} as PIL images"
    if own is None and later.on_image and not later.on_target:
        source = _with_masks(dataset)
        return source if isinstance(source, str) else View(source)
    if later.turns_upright:
        return f"the masks of {name} turn with its images only after wrap_dataset_for_transforms_v2"
    if own is None or type(own) is StandardTransform:
        return _with_separate_steps(dataset, own or StandardTransform())
    if later.on_image:
        return f"{name} has transforms=, and more steps follow; give them all in one place"
    return _with_joint_steps(dataset, own)


def _with_masks(dataset: Any) -> "SegmentationFiles | str":
    makers, fields = list[Any](), Fields()
    for kind, mode in zip(_target_types(dataset), _modes(dataset), strict=True):
        if kind == "instance" and mode in _ID_MODES:
            makers.append(InstanceFile)
            fields |= Fields.of(masks=InstanceFiles)
        elif kind == "semantic" and mode in _LABEL_MODES:
            makers.append(partial(MaskFile, has_channel=True))
            fields |= Fields.of(target=MaskFiles)
        elif kind in ("instance", "semantic"):
            return f"its masks have Pillow's mode {mode}, and not 8-bit labels"
        else:
            return f"v2 has no masks for target_type={kind!r}"
    return SegmentationFiles(dataset, makers, fields)


def _with_joint_steps(dataset: Any, steps: Any) -> View | str:
    if foreign := _first_foreign(steps, v2.Transform):
        return f"its transforms= has {foreign}, which is none of v2's own steps"
    modes = _modes(dataset)
    if "polygon" in _target_types(dataset) or not {*modes} <= {*_LABEL_MODES, "RGB"}:
        return "its targets are no 8-bit images; wrap_dataset_for_transforms_v2 makes masks of them"
    fields = Fields(frozenset(Field("target", UnconvertedFiles, mode) for mode in modes))
    makers = [partial(UnconvertedFile, mode=mode) for mode in modes]
    return View(SegmentationFiles(dataset, makers, fields), (steps,))


def _with_separate_steps(dataset: Any, own: Any) -> View | str:
    """A step of the user's may share its random state with one that gets the mask."""
    on_image, on_target = (
        () if steps is None else (steps,) for steps in (own.transform, own.target_transform)
    )
    if foreign := _first_foreign(on_image, object):
        return f"its transform= has {foreign}, which may be tied to its target_transform="
    return View(_UnopenedFiles(dataset), on_image, (open_masks, *on_target))


def _first_foreign(steps: Any, base: type) -> str:
    """Names the first step that is not torchvision's own, or is not a `base`."""
    for step in parts_of(steps):
        is_own = type(step).__module__.startswith("torchvision.") and isinstance(step, base)
        if not is_own or isinstance(step, v1.Lambda | v2.Lambda):
            return step_name(step)
    return ""


def _why_changed(dataset: Any) -> str:
    kind = Cityscapes if isinstance(dataset, Cityscapes) else VOCSegmentation
    if member := overridden(dataset, kind, "images", "masks", "transforms", "_load_json"):
        return f"{type(dataset).__name__} is a subclass of {kind.__name__} with its own {member}"
    return why_patched(dataset, "torchvision") or why_pillow_is_patched()


def _target_types(dataset: Any) -> list[str]:
    return list(dataset.target_type) if isinstance(dataset, Cityscapes) else ["semantic"]


def _target_paths(dataset: Any, row: int) -> list[str]:
    paths = dataset.targets[row]
    return list(map(os.fsdecode, paths if isinstance(dataset, Cityscapes) else [paths]))


def _modes(dataset: Any) -> list[str]:
    """Returns each target's mode in the first file that opens. A bad one is its sample's error."""

    def mode_of(column: int) -> str:
        for row in range(min(len(dataset), _MASKS_TRIED)):
            paths = _target_paths(dataset, row)
            with contextlib.suppress(Exception), Image.open(paths[column]) as mask:
                return mask.mode
        return "P"

    return list(map(mode_of, range(len(_target_types(dataset)))))


class SegmentationFiles(FileSource):
    """Reads the dataset's own lists of paths, so it sees later edits of them."""

    def __init__(self, dataset: Any, makers: _Makers = (), fields: Fields | None = None) -> None:
        self._dataset, self._makers = dataset, makers
        self.root, self.fields = os.fspath(dataset.root), fields

    def __len__(self) -> int:
        return len(self._dataset)

    def locate(self, rows: Sequence[int]) -> tuple[list[FilePath], list[Any]]:
        paths: list[FilePath] = [os.fspath(self._dataset.images[row]) for row in rows]
        return paths, list(map(self._target, rows))

    def listing(self, rows: Sequence[int]) -> tuple[list[bytes], list[Any]]:
        prefix, each = os.path.join(self.root, ""), (_target_paths(self._dataset, r) for r in rows)
        targets = ["\0".join(path.removeprefix(prefix) for path in paths) for paths in each]
        return super().listing(rows)[0], targets

    def _target(self, row: int) -> Any:
        paths = _target_paths(self._dataset, row)
        parts = tuple(make(path) for make, path in zip(self._makers, paths, strict=False))
        return parts if len(parts) > 1 else parts[0]


@dataclass(frozen=True)
class _Unopened:
    """The files of one image's targets. It is no field, so the image's steps leave it alone."""

    image: str
    paths: list[str]
    types: list[str]


class _UnopenedFiles(SegmentationFiles):
    def _target(self, row: int) -> _Unopened:
        own = self._dataset
        return _Unopened(os.fsdecode(own.images[row]), _target_paths(own, row), _target_types(own))


def open_masks(files: _Unopened) -> Any:
    """Opens an image's targets as torchvision does."""
    targets = []
    for path, kind in zip(files.paths, files.types, strict=False):
        with reading(f"{path}, the mask of {files.image}"):
            is_json = kind == "polygon"
            targets.append(json.loads(read_file(path)) if is_json else Image.open(path))
    return tuple(targets) if len(targets) > 1 else targets[0]

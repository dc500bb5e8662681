"""Finds a dataset's training and validation parts, under one class map."""

import math
import os
import warnings
from collections.abc import Sequence
from typing import Any

import stoker

Path = str | os.PathLike[str]

_HELD_OUT = ("val", "test")


def training_set(data: Path, options: dict[str, Any], may_be_whole: bool) -> Any:
    """With `may_be_whole`, data that is not split is all for training."""
    source = _first_split(data, ["train"], options, may_be_whole)
    if source is None:
        raise stoker.DataError(
            f"{_named(data)} has no training split; give the folder that holds train/ and val/, "
            "or pass test_dir=, or mode='search' to hold a part out"
        )
    return source


def own_validation_set(data: Path, training: Any, options: dict[str, Any]) -> Any:
    source = _first_split(data, _HELD_OUT, _with_classes(options, training), may_be_whole=False)
    if source is None:
        raise stoker.DataError(
            f"{_named(data)} has no validation or test split; "
            "pass test_dir=, or mode='search' to hold a part out"
        )
    return source


def other_validation_set(path: Path, training: Any, options: dict[str, Any]) -> Any:
    """Where the training classes have names, a folder's number is its label, as in ImageNetV2."""
    shared = {name: options[name] for name in options.keys() & {"storage_options", "classes"}}
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # Whatever still applies is said at the second opening.
        found = _first_split(path, _HELD_OUT, shared | {"classes": None}, may_be_whole=True)
    if _identity(found) == _identity(training):
        raise ValueError(f"test_dir is the training data itself: {_named(path)}")
    if all(map(str.isdecimal, found.classes)) and not any(map(str.isdecimal, training.classes)):
        names = {int(name): name for name in found.classes}
        shared["classes"] = [names.get(label, str(label)) for label in range(len(training.classes))]
    source = _first_split(path, _HELD_OUT, _with_classes(shared, training), may_be_whole=True)
    source.classes = training.classes
    return source


def search_parts(training: Any, portion: float, seed: int) -> list[Any]:
    count = math.floor(portion * len(training)) if 0 < portion < 1 else 0
    if not 0 < count < len(training):
        raise ValueError(
            f"train_portion must be between 0 and 1, and leave each part some of the "
            f"{len(training):,} samples; not {portion!r}"
        )
    return stoker.split(training, [count, len(training) - count], seed)


def pack_folder(folder: Path, *inputs: Path | None) -> str:
    if not isinstance(folder, str | os.PathLike):
        raise TypeError(f"pack must be the folder to keep the packs in, not {folder!r}")
    path = os.path.expanduser(folder)
    for data in filter(None, inputs):
        root = os.path.realpath(os.path.expanduser(data))
        if os.path.commonpath([root, os.path.realpath(path)]) == root:
            raise ValueError(f"pack={_named(folder)} is inside the data; choose a folder elsewhere")
    return path


def _first_split(
    path: Path, names: Sequence[str], options: dict[str, Any], may_be_whole: bool
) -> Any:
    """None if the data has none of those splits, and may not be taken whole."""
    for name in names:
        try:
            source = stoker.open(path, split=name, **options)
        except (stoker.DataError, TypeError) as error:
            # Any other fault must not let `test` stand in for `val`.
            if f"no split {name!r}" in str(error) or "no option 'split'" in str(error):
                continue
            raise
        # A folder that holds images directly may be a class: "train" is also a vehicle.
        if may_be_whole and not _classes(source):
            whole = _whole_or_none(path, options)
            return whole if len(_classes(whole)) > 1 else _labelled(source, path)
        return _labelled(source, path)
    return _labelled(stoker.open(path, **options), path) if may_be_whole else None


def _whole_or_none(path: Path, options: dict[str, Any]) -> Any:
    try:
        return stoker.open(path, **options)
    except stoker.DataError:
        return None


def _labelled(source: Any, path: Path) -> Any:
    if not _classes(source):
        raise stoker.DataError(
            f"{_named(getattr(source, 'root', path))} has no classes; "
            "put its images in a folder for each class, or list them with their labels"
        )
    return source


def _with_classes(options: dict[str, Any], training: Any) -> dict[str, Any]:
    """A map of the user's may give several names one label, which `.classes` cannot show."""
    others = {name: value for name, value in options.items() if name != "numbered"}
    return others | {"classes": options.get("classes") or training.classes}


def _classes(source: Any) -> list[str]:
    return getattr(source, "classes", None) or []


def _identity(source: Any) -> tuple[str, bytes, int]:
    """An archive is the root of all its splits, so the first sample has to tell them apart."""
    image, _, name = source.record(0)
    return os.path.realpath(name or getattr(source, "root", "")), bytes(image), len(source)


def _named(path: Path) -> str:
    return repr(str(path))

"""A table in memory: a DataFrame of pandas or Polars, an Arrow table, or a Hugging Face dataset."""

import os
from collections.abc import Callable, Mapping
from functools import partial
from typing import Any

from stoker._base.errors import ChoiceNeeded, NoImagesError
from stoker._sources import splits
from stoker._sources.classes import Classes
from stoker._sources.files import Masked
from stoker._sources.splits import Splits
from stoker._sources.stored import StoredDataset
from stoker._sources.tables import columns, hugging_face
from stoker._sources.tables.features import image_mode
from stoker._sources.tables.frame_images import ImageColumn
from stoker._sources.tables.frames import Frame, OtherSplits, frame_of, frame_targets, is_frame
from stoker._sources.tables.listed import Root
from stoker._sources.tables.parts import note_part
from stoker._sources.targets import NoLabels
from stoker._storage.location import Location
from stoker._storage.patterns import PathLike


def detect(data: object) -> bool:
    """Whether it is a table, or a dict of tables such as a DatasetDict."""
    if isinstance(data, Mapping):
        return bool(data) and all(map(detect, data.values()))
    is_hugging_face = hugging_face.is_dataset(data) or hugging_face.is_stream(data)
    return is_hugging_face or isinstance(data, Frame) or is_frame(data)


def open(
    data: Any,
    *,
    image: str | int | None = None,
    target: columns.Target = None,
    masks: str | int | None = None,
    root: PathLike | None = None,
    split: str | None = None,
    classes: Classes | None = None,
    multi_label: bool | str | None = None,
    suffix: str = "",
    storage_options: dict[str, Any] | None = None,
) -> StoredDataset:
    """Opens a DataFrame of pandas or Polars, an Arrow table, or a Hugging Face dataset.

    The rules of a file list apply, with these additions.

    - Rows are taken by position, whatever pandas' index says. An index with a name is a column.
      Later changes to the table do not reach the source.
    - The image column holds paths, URLs, ids, the bytes of image files, or Hugging Face's `Image`
      values. The last two are turned upright by their EXIF orientation, as `datasets` turns them.
    - The categories of a categorical column or an Enum, and the names of a `ClassLabel`, are the
      classes, whether or not a row uses them.
    - A null or NaN in a column that is used is an error, which names the row and the column.
    - The rows of a Hugging Face dataset are those that `select`, `shuffle`, `filter` and
      `train_test_split` have left. Its format and its `with_transform` do not apply.
    - Columns named `width` and `height` give the sizes for aspect buckets.

    Class names are numbered in sorted order, so a table that lacks a class would give the others
    new labels. The parts of one table therefore need `classes=train.classes`, a categorical
    column, a split column, or to be opened as `{"train": ..., "val": ...}` with `split=`. It is an
    error if a source that is still in use has other files of the same folder, the same columns and
    mostly the same classes, under other labels.

    Args:
        data: A table, or a dict of them by split, such as a `DatasetDict`.
        image: The image column, by name or by number from 0.
        target: A column, a list of columns, "*" for all others, [] for none, or "folder".
        masks: A column of mask files, in any form that images can have. They become the target, or
            a part of it if `target` is given, as in `stoker.sources.Files`.
        root: The folder or the URL that the paths start from. By default stoker tries the working
            directory, and `images/` in it.
        split: A key of the dict, or a value in a split column, as in a file list.
        classes: The class names in the order of their labels, or the label of each name.
        multi_label: True or a separator for multi-hot rows, or False if every cell is one value.
        suffix: Added to each name, for columns of bare ids.
        storage_options: For URLs, as for any other format.
    """
    frame, others = _split_of(data, split)
    start = Location.of(os.fsdecode(root or ""), storage_options)
    return open_frame(
        frame if others.own else rows_of_split(frame, target, split),
        others,
        start,
        partial(Root.all_of, [start] if root else [start, start / "images"]),
        image=image,
        target=target,
        masks=masks,
        classes=classes,
        multi_label=multi_label,
        suffix=suffix,
    )


def rows_of_split(frame: Frame, target: columns.Target, split: str | None) -> Frame:
    rows = columns.rows_of_split(frame.table(), target, split)
    return frame if rows is None else frame.select(rows)


def open_frame(
    frame: Frame,
    others: OtherSplits,
    start: Location,
    roots_for: Callable[[str], list[Root]],
    *,
    image: str | int | None,
    target: columns.Target,
    masks: str | int | None,
    classes: Classes | None,
    multi_label: bool | str | None,
    suffix: str,
) -> StoredDataset:
    """`start` has the storage options. `roots_for` gives the places to search, for a suffix."""
    # It may be a slice of `frame.columns`.
    target = target if isinstance(target, str | int | None) else list(target)
    mask_column = None if masks is None else frame.table().column(masks)
    if not len(frame):
        raise NoImagesError(f"{frame.place} has no rows")
    images = ImageColumn.find(frame, image, roots_for(suffix), without=mask_column)
    if mode := image_mode(frame.features.get(name := frame.names[images.column])):
        raise ChoiceNeeded(
            f"{frame.place} converts its column {name!r} to the mode {mode!r}, and stoker.open "
            "gives RGB; cast the column to Image(), and convert in the transform"
        )
    has_targets = target != [] and (masks is None or target is not None)
    table, asked = frame.table(images.column), target if has_targets else []
    targets, names = frame_targets(frame, table, asked, multi_label, classes, others)
    listed = images.source(start, targets, names)
    listed.sizes = frame.sizes()
    source: StoredDataset = listed
    if mask_column is not None:
        roots = roots_for("") + roots_for(suffix) * bool(suffix)
        files = ImageColumn.find(frame, frame.names[mask_column], roots)
        source = Masked(source, files.source(start, NoLabels(), []), has_targets)
    if has_targets:
        note_part(listed, (*frame.names, repr(target)), is_checked=classes is None)
    return source


def _split_of(data: Any, split: str | None) -> tuple[Frame, OtherSplits]:
    if not isinstance(data, Mapping):
        return _frame_of(data), Splits()
    frames = {str(name): _frame_of(own) for name, own in data.items()}
    place = next(iter(frames.values())).place
    if split is None and len(frames) > 1:
        raise splits.needed(place, list(frames))
    name = next(iter(frames)) if split is None else splits.pick(place, split, list(frames))
    return frames.pop(name), Splits(name, frames).deferred(_frame_of)


def _frame_of(data: Any) -> Frame:
    if hugging_face.is_stream(data):
        raise TypeError(
            "a streaming dataset has no random access; pass it to stoker.Loader as it is, or load "
            "it without streaming=True"
        )
    if hugging_face.is_dataset(data):
        return hugging_face.frame_of_dataset(data)
    return data if isinstance(data, Frame) else frame_of(data)

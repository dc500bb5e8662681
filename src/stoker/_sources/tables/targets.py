"""Makes the targets that `target=` and `multi_label=` ask for, from the columns of a table.

- Whole numbers are labels. Numbers with a point or an exponent are floats, though with `classes=`
  whole floats are labels.
- Words are class names, which are numbered in sorted order.
- Sentences, any text in a caption column, and JSON lists and objects stay as they are. A batch
  holds a list of them.
- An empty cell is -1, or NaN among floats. For a CSV or text file, a warning gives the lines.

A word among numbers, such as `N/A`, is an error that gives its line. So are class names that differ
only in case or by a full stop. `classes=` settles both.

With `multi_label=True`, each target is a float32 row with a 1 for each of its classes. The
separator is the first of `|`, `;` and `,` that occurs in the column, or else white space. Cells
such as `1,0,0` are taken as finished rows. Without that option, a cell that may hold several labels
is an error, and `multi_label=False` keeps it whole, as a decimal comma needs. A name with spaces,
such as `sea lion`, is one class unless the column suggests otherwise: the name without its first or
last word is a class too, the words occur in other positions, most of them are numbers, or the
column is called `labels`, `tags` or `classes`.

A list of columns gives a dict for each sample. With `multi_label=True` it gives their values as one
float32 row, with NaN for an empty cell, and their names as `.classes`.
"""

import contextlib
import json
import re
from collections import Counter
from collections.abc import Callable, Iterable
from dataclasses import replace
from functools import cache, partial
from typing import Any

import numpy as np

from stoker._base.errors import ChoiceNeeded, printable, some_of
from stoker._base.strings import Strings
from stoker._sources.classes import Classes, labels_for, shared, with_classes
from stoker._sources.containers.container import Column
from stoker._sources.splits import Splits
from stoker._sources.tables import columns
from stoker._sources.tables.columns import Table, Target
from stoker._sources.tables.labels import LabelColumn
from stoker._sources.targets import JsonColumn, MultiHot, Vectors

Targets = tuple[Column, list[str]]  # the target of each row, and the class names
FindSplits = Callable[[], Splits[Callable[[], Table]]]


def read_targets(
    table: Table,
    target: Target,
    multi_label: bool | str | None,
    classes: Classes | None,
    find_splits: FindSplits,
) -> Targets:
    """Returns the target of each row, and the class names, which all splits share."""
    if isinstance(target, str | int | None) and target != "*":
        return _of_one_column(table, target, multi_label, classes, find_splits)
    asked = columns.other_columns(table) if target == "*" else list(map(table.column, target))
    if not asked:
        return np.full(table.count, -1), []
    if not multi_label:
        return _dicts(table, asked, classes)
    if classes is None and target == "*":  # Roboflow omits the classes that a split lacks.
        own = _headings(table, asked)
        classes = shared(table.place, own, find_splits(), _other_headings, keep_order=True)
    return _rows_of_floats(table, asked, classes)


def _of_one_column(
    table: Table,
    target: str | int | None,
    multi_label: bool | str | None,
    classes: Classes | None,
    find_splits: FindSplits,
) -> Targets:
    table, column, numbering = _choose(table, target)
    if column is None:
        return np.full(table.count, -1), []
    name, classes = table.names[column], numbering if classes is None else classes
    first = next((cell for cell in table.cells(column) if cell is not None), "")
    if not multi_label and isinstance(first, list | dict | bool):
        empty = np.nan if isinstance(first, bool) else type(first)()
        return _as_json(table, (empty if c is None else c for c in table.cells(column)), classes)
    texts = table.texts(column)
    if multi_label is None and classes is None and table.are_captions(column, texts):
        return _as_json(table, texts, classes)

    @cache
    def texts_in(read: Callable[[], Table]) -> list[str]:
        other = read()
        other, at, _ = _choose(other, name if name and name in other.names else target)
        return [] if at is None else other.class_names.get(at) or sorted({*other.texts(at)} - {""})

    labels = LabelColumn(table, column, texts, multi_label, classes)
    if classes is None:
        labels = replace(labels, others=find_splits().deferred(texts_in))
    return _multi_hot(labels) if multi_label else labels.targets()


def _choose(table: Table, target: str | int | None) -> tuple[Table, int | None, Classes | None]:
    """Returns the label column, its table, and the class map if a second column gives one."""
    if target == "folder" and not table.named(["folder"]):
        folders = list(map(_folder_name, table.texts(table.image)))
        return replace(table, names=["class"], cells=lambda _: folders, class_names={}), 0, None
    if target is not None:
        return table, table.column(target), None
    column, numbering = columns.label_column(table)
    if column is None and table.lines:
        _check_no_class_folders(table)
    return table, column, numbering


def _folder_name(path: str) -> str:
    return path.replace("\\", "/").rpartition("/")[0].rpartition("/")[2]


def _check_no_class_folders(table: Table) -> None:
    paths = table.texts(table.image)
    folders = {_folder_name(path) for path in paths if "://" not in path} - {"", "."}
    if len(folders) > 1:
        raise ChoiceNeeded(
            f"{printable(table.place)} has no label column, and its images are in the folders "
            f"{some_of(sorted(folders))}; pass target='folder' if these are the classes, or "
            "target=[] for no labels"
        )


def _as_json(table: Table, values: Iterable[Any], classes: Classes | None) -> Targets:
    if classes is not None:
        raise ChoiceNeeded(f"{printable(table.place)}: classes= needs a target that holds labels")
    return JsonColumn(JsonColumn.strings_of(values)), []


def _headings(table: Table, asked: list[int]) -> list[str]:
    return [table.names[at] or str(at) for at in asked]


def _other_headings(read: Callable[[], Table]) -> list[str]:
    table = read()
    return _headings(table, columns.other_columns(table))


def _dicts(table: Table, asked: list[int], classes: Classes | None) -> Targets:
    def values(column: int) -> Iterable[Any]:
        if not table.separator:
            return table.cells(column)
        texts = table.texts(column)
        return _numbers(table, column, texts, are_required=False) or texts

    names, rows = _headings(table, asked), zip(*map(values, asked), strict=True)
    return _as_json(table, (dict(zip(names, row, strict=True)) for row in rows), classes)


def _rows_of_floats(table: Table, asked: list[int], classes: Classes | None) -> Targets:
    own = _headings(table, asked)
    names, labels = labels_for(table.place, own, own if classes is None else classes)
    matrix = np.zeros((table.count, len(names)), np.float32)
    for column, label in zip(asked, labels, strict=True):
        texts = [{"true": "1", "false": "0"}.get(t.lower(), t) for t in table.texts(column)]
        matrix[:, label] += _numbers(table, column, texts, are_required=True) or np.nan
    return Vectors(matrix), names


def _numbers(table: Table, column: int, texts: list[str], are_required: bool) -> list[Any]:
    """Returns each row's number, with NaN for an empty cell, or nothing for a column of words."""
    counts = Counter(filter(None, texts))
    numbers = LabelColumn(table, column, texts, multi_label=False).numbers(counts, are_required)
    return [numbers.get(text, np.nan) for text in texts] if numbers else []


def _multi_hot(labels: LabelColumn) -> Targets:
    """Makes a row of zeros and ones from each cell, such as `a|b`, `[0, 2]` or `1,0,1`."""
    cells = dict.fromkeys(labels.texts)
    known = dict.fromkeys([*cells, *labels.training_texts()])
    split = partial(_split, separator=_separator(labels, list(known)))
    parts = {cell: split(cell) for cell in known}
    counts = Counter(part for cell in labels.texts for part in parts[cell])
    sizes = set(map(len, parts.values()))
    if set().union(*parts.values()) <= {"0", "1"} and len(sizes) == 1 and (size := max(sizes)) > 1:
        _, names = with_classes(labels.table.place, np.array([size - 1]), [], labels.classes)
        return Vectors(np.array([parts[cell] for cell in labels.texts], np.float32)), names
    if labels.column not in labels.table.class_names:
        others = labels.others.deferred(lambda read: [p for cell in read() for p in split(cell)])
        labels = replace(labels, others=others)
    values, names = labels.values(counts)
    if wrong := [text for text, label in values.items() if not 0 <= label < len(names)]:
        raise labels.error(wrong[0], "is neither a class name nor a label from 0")
    packed = {
        cell: np.array([values[p] for p in parts[cell]], np.int32).tobytes() for cell in cells
    }
    return MultiHot(Strings.of(packed[cell] for cell in labels.texts), len(names)), names


def _separator(labels: LabelColumn, cells: list[str]) -> str | None:
    """Returns the text between the labels in a cell, or None for white space."""
    if isinstance(labels.multi_label, str):
        return labels.multi_label
    return next((mark for mark in "|;," if any(mark in cell for cell in cells)), None)


def _split(cell: str, separator: str | None) -> list[str]:
    if not (cell.startswith("[") and cell.endswith("]")):
        return [part.strip() for part in cell.split(separator) if part.strip()]
    with contextlib.suppress(ValueError):
        return list(map(columns.as_text, json.loads(cell)))
    # Python and NumPy print a list with single quotes, or without commas.
    return list(map("".join, re.findall(r"""'([^']*)'|"([^"]*)"|([^][\s,]+)""", cell)))

"""A table that a program holds in memory, and the targets that its columns give.

The rules are those of a file list, in `columns` and `targets`. Those look at each cell as
text, so a column whose type already settles its targets is taken here as it is.
"""

import importlib
import os
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cache, cached_property
from typing import Any

import numpy as np
from numpy.typing import NDArray

from stoker._base.errors import ChoiceNeeded, printable
from stoker._base.imports import is_tensor
from stoker._base.names import package_of
from stoker._base.strings import Rows
from stoker._sources.classes import Classes, with_classes
from stoker._sources.containers.container import Column
from stoker._sources.folders.layout import is_image
from stoker._sources.splits import Splits, kind_in, kind_of
from stoker._sources.tables import columns
from stoker._sources.tables.cells import Cells, arrow_cells, cells_of
from stoker._sources.tables.columns import Table, Target
from stoker._sources.tables.features import class_names, features_in
from stoker._sources.tables.targets import Targets, read_targets
from stoker._sources.targets import Dicts, NoLabels, Selected, Vectors, Whole, as_list

OtherSplits = Splits[Callable[[], "Frame"]]

_PROBES = 8
_REMEDY = "fill or drop such rows, or pass target=[] for no labels"


@dataclass(frozen=True)
class Frame:
    """Named columns of equal length, and the rows of them that belong to the dataset."""

    place: str  # for messages
    names: list[str]
    length: int  # of the columns
    column: Callable[[int], Cells]
    features: Mapping[str, Any] = field(default_factory=dict)  # Hugging Face's, by name
    rows: NDArray[np.int64] | None = None  # None stands for all, in their order.
    index: Any = None  # pandas' labels for the rows
    _lists: dict[int, list[Any]] = field(default_factory=dict)  # It is shared with its selections.

    def __len__(self) -> int:
        return self.length if self.rows is None else len(self.rows)

    @cached_property
    def class_names(self) -> dict[int, list[str]]:
        """The names that ClassLabels declare, by column."""
        each = (class_names(self.features.get(name)) for name in self.names)
        return {at: names for at, names in enumerate(each) if names}

    def select(self, rows: NDArray[np.integer]) -> "Frame":
        return replace(self, rows=self.of_rows(np.arange(self.length))[rows])

    def of_rows(self, values: NDArray[Any]) -> NDArray[Any]:
        """Returns those of a whole column's values that belong to the dataset."""
        return values if self.rows is None else values[self.rows]

    def selected(self, column: Column) -> Column:
        return column if self.rows is None else Selected(column, self.rows)

    def take(self, cells: Cells, rows: Rows) -> list[Any]:
        return cells.take(rows if self.rows is None else self.rows[np.asarray(rows)])

    def probes(self, cells: Cells) -> list[Any]:
        """Returns the values of the first rows and of some others, except for nulls."""
        rows = {*range(min(_PROBES, len(self))), *range(0, len(self), len(self) // _PROBES + 1)}
        return [cell for cell in self.take(cells, sorted(rows)) if cell is not None]

    def some(self, column: int) -> list[Any]:
        """Returns the values of up to 1,000 rows, which are spread evenly."""
        return self.take(self.column(column), range(0, len(self), len(self) // 1000 + 1))

    def holds_captions(self, column: int) -> bool:
        """The whole column decides, so that all selections agree."""
        some = replace(self, rows=None).some(column)
        texts = [cell for cell in some if isinstance(cell, str)]
        return bool(texts) and columns.holds_captions(self.names[column], texts)

    def values(self, column: int) -> list[Any]:
        if column not in self._lists:
            values = self.column(column).values()
            has_arrays = not set(map(type, values)).isdisjoint([np.ndarray, tuple, set])
            self._lists[column] = list(map(as_list, values)) if has_arrays else values
        values = self._lists[column]
        return values if self.rows is None else list(map(values.__getitem__, self.rows.data))

    def row_name(self, row: int) -> str:
        if self.index is None:
            return f"row {row}"
        row = row if self.rows is None else int(self.rows[row])
        label = printable(self.index[row])
        return f"row {row}" + f" (index {label})" * (label != str(row))

    def check_filled(
        self, column: int, nulls: NDArray[np.bool_], remedy: str, what: str = "null"
    ) -> None:
        if count := int(np.count_nonzero(own := self.of_rows(nulls))):
            where = f"{self.row_name(int(own.argmax()))}, column {self.names[column]!r}"
            others = f", as are {count - 1:,} more" * (count > 1)
            raise ChoiceNeeded(f"{self.place}, {where}: the cell is {what}{others}; {remedy}")

    def holds_files(self, column: int) -> ChoiceNeeded:
        name = self.names[column]
        return ChoiceNeeded(
            f"{self.place}: the column {name!r} holds files; pass masks={name!r} if they are "
            "masks, target= the columns that hold the labels, or target=[] for none"
        )

    def table(self, image: int = -1) -> "FrameTable":
        def cells(column: int) -> list[Any]:
            own = self.column(column)
            if not holds_encoded(probes := self.probes(own)):
                return self.values(column)
            if column == image and isinstance(probes[0], dict):
                return self.take(own.field("path"), range(len(self)))
            raise self.holds_files(column)

        # A table that has lines is a list of paths, in which folders may be classes.
        has_paths = 0 <= image < len(self.names) and not holds_encoded(
            self.probes(self.column(image))
        )
        fields = (self.place, self.names, len(self), cells, image, range(len(self) * has_paths))
        return FrameTable(*fields, class_names=self.class_names, frame=self)

    def sizes(self) -> NDArray[np.int32] | None:
        """Returns the height and the width of each image, if columns state them."""
        found = columns.size_columns(Table(self.place, self.names))
        both = [own for at in found if (own := self.column(at).numbers()) is not None]
        if len(both) != 2:
            return None
        return np.stack([np.nan_to_num(self.of_rows(own)).astype(np.int32) for own in both], 1)


@dataclass(frozen=True, kw_only=True)
class FrameTable(Table):
    """A frame as the rules of a file list see it."""

    frame: Frame
    exact: frozenset[str] = frozenset()  # class names that are meant as they are spelt

    def row_name(self, row: int) -> str:
        return self.frame.row_name(row)

    def texts(self, column: int) -> list[str]:
        """Blanks around a cell do not count, as in a text file. `read_csv` leaves them in."""
        texts = super().texts(column)
        distinct = () if column == self.image else set(texts) - self.exact
        bare = {text: text.strip() for text in distinct if text != text.strip()}
        return list(map(bare.get, texts, texts)) if bare else texts

    def some_texts(self, column: int) -> list[str]:
        some = self.frame.some(column)
        if all(isinstance(cell, str | int | float | None) for cell in some):
            return [columns.as_text(cell).strip() for cell in some]
        return super().some_texts(column)

    def are_captions(self, column: int, texts: list[str]) -> bool:
        """The column that target="folder" makes is not one of the frame's."""
        return self.names == self.frame.names and self.frame.holds_captions(column)

    def holds_splits(self, column: int) -> bool:
        probes = self.frame.probes(self.frame.column(column))
        may_hold = probes and all(isinstance(c, str) and kind_of(c.strip()) for c in probes)
        return bool(may_hold) and all(map(kind_of, set(self.texts(column))))

    def column(self, asked: object) -> int:
        """pandas names its columns by numbers if a file has no header."""
        return super().column(str(asked) if str(asked) in self.names else asked)


def is_frame(data: object) -> bool:
    """Whether it is a table of pandas, Polars or Arrow, or one that offers itself as Arrow."""
    kinds = {(package_of(kind), kind.__name__) for kind in type(data).__mro__}
    if not kinds.isdisjoint([("pandas", "DataFrame"), ("polars", "LazyFrame")]):
        return True
    has_columns = hasattr(type(data), "columns") or hasattr(type(data), "schema")
    return has_columns and hasattr(type(data), "__arrow_c_stream__")


def frame_of(data: Any) -> Frame:
    packages = set(map(package_of, type(data).__mro__))
    if "pandas" in packages:
        return _of_pandas(data)
    if "polars" in packages:
        data = data.lazy().collect()
        column = cache(lambda at: cells_of(data.to_series(at)))
        return Frame("the DataFrame", data.columns, len(data), column)
    return of_arrow("the table", importlib.import_module("pyarrow").table(data))


def of_arrow(place: str, table: Any, is_borrowed: bool = False) -> Frame:
    """`is_borrowed` says that the table's memory may become invalid, as that of a mapped file."""
    is_from_pandas = b"pandas" in (table.schema.metadata or {})
    column = cache(lambda at: arrow_cells(table.column(at), is_from_pandas, is_borrowed))
    return Frame(place, table.column_names, table.num_rows, column, features_in(table.schema))


def of_paths(paths: Any) -> Frame:
    cells = cells_of(paths)
    return Frame("the list of images", ["path"], len(cells), lambda _: cells)


def _of_pandas(data: Any) -> Frame:
    """An index with a name is a column, since `set_index` may have put the paths there."""
    width, names = len(data.columns), list(map(str, data.columns))
    levels = [name for name in data.index.names if name is not None and str(name) not in names]

    @cache
    def column(at: int) -> Cells:
        if at < width:
            return cells_of(data.iloc[:, at])
        return cells_of(data.index.get_level_values(levels[at - width]))

    return Frame("the DataFrame", [*names, *map(str, levels)], len(data), column, index=data.index)


def holds_encoded(probes: Sequence[Any]) -> bool:
    """Whether cells are files: bytes, or Hugging Face's structs of bytes and a path."""
    first = probes[0] if probes else None
    is_struct = isinstance(first, dict) and "bytes" in first and first.keys() <= {"bytes", "path"}
    return is_struct or isinstance(first, bytes | bytearray)


def names_in(classes: Classes | None) -> list[str]:
    """Returns the names in `classes=`, for targets that it does not change."""
    return with_classes("", np.zeros(0, np.int64), [], classes)[1]


def target_columns(table: Table, target: Target) -> tuple[list[int], Classes | None]:
    """Returns the columns that the targets come from, and the class map if another gives one."""
    if target == "folder" and not table.named(["folder"]):
        return [], None
    if target is None:
        column, numbering = columns.label_column(table)
        return [] if column is None else [column], numbering
    if target == "*":
        return columns.other_columns(table), None
    return list(map(table.column, [target] if isinstance(target, str | int) else target)), None


def frame_targets(
    frame: Frame,
    table: FrameTable,
    target: Target,
    multi_label: bool | str | None,
    classes: Classes | None,
    splits: OtherSplits,
) -> Targets:
    """Returns the target of each row, and the class names, which all splits share.

    So that all selections agree, the whole table decides which column has the labels, and stands
    for their training split.
    """
    whole = frame if frame.rows is None else replace(frame, rows=None)
    chosen, numbering = target_columns(whole.table(table.image), target)
    if target == []:
        return NoLabels(), names_in(classes)
    for column in chosen:
        if holds_encoded(frame.probes(frame.column(column))):
            raise frame.holds_files(column)
        frame.check_filled(column, frame.column(column).nulls(), _REMEDY)
    is_single = isinstance(target, str | int | None) and target != "*"
    if chosen and not is_single and classes is None:
        if (found := _of_several(frame, chosen, bool(multi_label))) is not None:
            return found
    elif chosen and classes is None and numbering is None and not multi_label:
        if (found := _as_stored(frame, chosen[0], multi_label, splits)) is not None:
            return found
        classes = frame.column(chosen[0]).categories or None
    if chosen and is_single and not multi_label:
        _check_class_names(frame, chosen[0], may_be_files=classes is not None)
    if frame.rows is not None and not splits.others:
        splits = Splits(others={"train": lambda: whole})
    tables: Splits[Callable[[], Table]] = splits.deferred(lambda read: read().table(table.image))
    if chosen and target is None:
        target, classes = chosen[0], numbering if classes is None else classes
    if classes is not None:
        table = replace(table, exact=frozenset(map(str, classes)))
    return read_targets(table, target, multi_label, classes, lambda: tables)


def _check_class_names(frame: Frame, column: int, may_be_files: bool) -> None:
    """Raises for text that would become labels, and is clearly meant as something else."""
    probes = frame.probes(frame.column(column))
    if not all(isinstance(cell, str | os.PathLike) for cell in probes):
        return
    if not may_be_files and all(is_image(os.fsdecode(cell)) for cell in probes):
        raise frame.holds_files(column)
    if blanks := {cell for cell in set(frame.values(column)) if not str(cell).strip()}:
        are_empty = [cell in blanks for cell in frame.column(column).values()]
        frame.check_filled(column, np.array(are_empty), _REMEDY, "empty")


def _as_stored(
    frame: Frame, column: int, multi_label: bool | str | None, splits: OtherSplits
) -> Targets | None:
    """Returns numbers, captions and nested values as they are, and None for class names."""
    cells = frame.column(column)
    if (numbers := cells.numbers()) is not None:
        if numbers.dtype.kind not in "iu" or int(numbers.max()) > np.iinfo(np.int64).max:
            return frame.of_rows(numbers), []
        if "train" in map(kind_in, splits.others):  # Its labels decide how many classes there are.
            return None
        declared = frame.class_names.get(column, [])
        labels, names = with_classes(
            frame.place, numbers.astype(np.int64, copy=False), declared, None
        )
        return frame.of_rows(labels), names
    (first,) = frame.take(cells, [0])
    are_captions = multi_label is None and isinstance(first, str) and frame.holds_captions(column)
    if is_tensor(first):
        return frame.selected(cells.compact()), []
    if are_captions or isinstance(as_list(first), list | dict):
        return Whole(frame.selected(cells.compact())), []
    return None


def _of_several(frame: Frame, chosen: list[int], as_rows: bool) -> Targets | None:
    names, numbers = (
        [frame.names[at] for at in chosen],
        (frame.column(at).numbers() for at in chosen),
    )
    if not as_rows:
        each = [
            frame.selected(frame.column(at).compact()) if own is None else frame.of_rows(own)
            for at, own in zip(chosen, numbers, strict=True)
        ]
        return Whole(Dicts(dict(zip(names, each, strict=True)))), []
    matrix = np.empty((len(frame), len(chosen)), np.float32)
    for at, own in enumerate(numbers):
        if own is None:
            return None
        matrix[:, at] = frame.of_rows(own)
    return Vectors(matrix), names

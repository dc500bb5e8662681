"""Chooses the image, label and split columns of a table, whatever kind of file it came from.

The label column is the first of these that applies. If none does, the error lists the columns.

1. The column that `target=` names.
2. The column with a usual name: `label`, `labels`, `class`, `target`, `cls`, `category`, or a name
   such as `class_id` or `label_name`. Two such columns need `target=`, unless one numbers the names
   in the other.
3. A caption column: `caption`, `text`, `txt`, `description` or `prompt`.
4. The only other column, not counting empty columns, the split column and ids.

A column counts as ids if it has a name such as `id`, `index` or `patient_id`, or holds image names
or URLs. So does a column of whole numbers or names that all differ. In 20 rows or fewer the labels
may all differ too, so there the values also have to look like ids: rising numbers, numbers from
1000, or codes such as `s17`. A short list of `path label` with no header is read as labels, unless
they are UUIDs or hashes.

A list of nothing but paths and named ids has no labels, so every target is -1. If its images lie in
several folders, those may be the classes, so it needs `target="folder"` or `target=[]`.
"""

import json
import re
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cache
from itertools import islice, permutations
from typing import Any

import numpy as np
from numpy.typing import NDArray

from stoker._base.errors import ChoiceNeeded, printable, some_of
from stoker._sources import splits
from stoker._sources.folders.layout import is_image

Target = str | int | Sequence[str | int] | None

# The usual names of columns, as `normalised` spells them, the likeliest first.
IMAGE_COLUMNS = (
    *("path", "filepath", "file_path", "image_path", "img_path", "file", "filename", "file_name"),
    *("image", "img", "jpg", "png", "image_name", "url", "image_url", "image_id", "id", "name"),
)
LABEL_COLUMNS = (
    *("label", "labels", "class", "target", "cls", "category"),
    *("class_id", "class_name", "label_id", "label_name", "category_id", "category_name"),
)
CAPTION_COLUMNS = ("caption", "text", "txt", "description", "prompt")
_SPLIT_COLUMNS = ("split", "subset", "partition")
_ROW_ID = re.compile(r"((image|img|sample|row|file)_?)?(id|uu?id|key|index|idx|no)|_index_level_0_")
_FEW_ROWS = 20  # In a longer list, some label would recur.

is_whole = re.compile(r"[-+]?\d{1,18}").fullmatch
is_number = re.compile(r"[-+]?(\d+\.?\d*|\.\d+)([eE][-+]?\d+)?").fullmatch
_size = re.compile(r"(\d{1,9})(\.0)?").fullmatch


@dataclass(frozen=True)
class Table:
    """Columns of equal length, which are read on demand."""

    place: object  # for messages
    names: list[str]  # empty where a column has no name
    count: int = 0
    cells: Callable[[int], Iterable[Any]] = lambda column: ()
    image: int = 0  # the column of the images
    lines: Sequence[int] = ()  # the line of each row, if the table is from a text file
    separator: str = ""  # set if the cells are bare text, and have no types of their own
    class_names: Mapping[int, list[str]] = field(default_factory=dict)  # by column

    def row_name(self, row: int) -> str:
        return f"line {self.lines[row]}" if self.lines else f"row {row}"

    def texts(self, column: int) -> list[str]:
        cells = list(self.cells(column))
        kinds: set[type] = {str} if self.separator else set(map(type, cells))
        if kinds == {int}:  # Equal numbers share one string, which saves memory.
            return list(map(cache(str), cells))
        return cells if kinds == {str} else list(map(as_text, cells))

    def some_texts(self, column: int) -> list[str]:
        """Returns those of up to 1,000 rows, which are spread evenly."""
        return self.texts(column)[:: self.count // 1000 + 1]

    def are_captions(self, column: int, texts: list[str]) -> bool:
        return holds_captions(self.names[column], texts)

    def holds_splits(self, column: int) -> bool:
        """Whether each cell is a word such as `train`. In a typed file only the name counts."""
        return bool(self.separator) and all(map(splits.kind_of, self.cells(column)))

    def named(self, names: Iterable[str]) -> list[int]:
        """Returns the columns that have any of these names, in the order of the names."""
        own = list(map(normalised, self.names))
        return [at for name in names for at, each in enumerate(own) if each == name]

    def column(self, asked: object) -> int:
        """Returns the column that the user has given by its name or its number."""
        if isinstance(asked, int) and -len(self.names) <= asked < len(self.names):
            return asked % len(self.names)
        exact = [at for at, name in enumerate(self.names) if name == asked]
        if len(found := exact or self.named([normalised(str(asked))])) != 1:
            what = f"has {'more than one' if found else 'no'} column {asked!r}"
            every = self.shown(range(len(self.names)))
            raise ChoiceNeeded(f"{printable(self.place)} {what}; it has {every}")
        return found[0]

    def shown(self, columns: Iterable[int]) -> str:
        return some_of(repr(self.names[at] or at) for at in columns)


def normalised(name: str) -> str:
    """Spells `File Name`, `file-name` and `FileName` as `file_name`."""
    return re.sub(r"[\s_-]+|(?<=[a-z])(?=[A-Z])", "_", name.strip()).lower()


def as_text(value: Any) -> str:
    """Spells a typed cell as a text file would. Null and NaN are empty."""
    if value is None or value != value:
        return ""
    return json.dumps(value) if isinstance(value, list | dict) else str(value)


def image_column(
    table: Table, asked: str | int | None, found: Mapping[int, Collection[str]]
) -> int:
    """Chooses the image column. `found` has the different files that each column names."""
    if asked is not None:
        return table.column(asked)
    # Labels and row numbers may happen to name files too, and other files may be listed as well.
    unlikely = table.named(LABEL_COLUMNS) + _index_column(table)
    likely = [at for at in found if at not in unlikely] or list(found)
    with_extension = [at for at in likely if any(map(is_image, found[at]))]
    likely = with_extension or likely
    for column in table.named(name for name in IMAGE_COLUMNS if name != "id"):
        if column in likely:
            return column
    most = max(len(found[at]) for at in likely)
    enough = most // 2 + 1 if with_extension else most
    if len(rivals := [at for at in likely if len(found[at]) >= enough]) > 1:
        raise ChoiceNeeded(f"{printable(table.place)}: pass image= one of {table.shown(rivals)}")
    return rivals[0]


def label_column(table: Table) -> tuple[int | None, dict[str, int] | None]:
    """Chooses the label column, and gives each class name's label if another column has that."""
    usual = [at for at in table.named(LABEL_COLUMNS) if at != table.image]
    declared = [at for at in usual if at in table.class_names] or list(table.class_names)
    captions = [at for at in table.named(CAPTION_COLUMNS) if at != table.image]
    choices = others = declared or usual or captions[:1]
    if not choices:
        others = other_columns(table) or _recurring_ids(table)
        choices = list(islice((at for at in others if not _may_hold_ids(table, at)), 3))
    if not others:
        return None, None
    if len(choices) == 1:
        return choices[0], None
    for names, numbers in permutations(choices) if len(choices) == 2 else ():
        if numbering := _numbering(table, names, numbers, may_have_gaps=bool(usual)):
            return names, numbering
    raise ChoiceNeeded(
        f"{printable(table.place)}: it is not clear which column holds the labels; pass target= "
        f"one of the columns {table.shown(others)}, a list of them, target='folder' for the "
        "images' folder names, or target=[] for no labels"
    )


def other_columns(table: Table) -> list[int]:
    """Returns the columns that hold something other than the images, the splits or row ids."""
    known = {table.image, *_split_columns(table), *_id_columns(table)}
    others = [at for at in range(len(table.names)) if at not in known]
    return [at for at in others if not table.separator or any(table.cells(at))]


def rows_of_split(table: Table, target: Target, split: str | None) -> NDArray[np.intp] | None:
    """Returns the rows that `split` selects, or None for all rows."""
    columns = [at for at in _split_columns(table) if str(target) not in (str(at), table.names[at])]
    cells = table.texts(columns[0]) if columns else []
    names = sorted(set(cells))
    if split is None and len(names) > 1:
        otherwise = f", or drop the column {table.shown(columns[:1])} to read all rows"
        raise splits.needed(table.place, names, otherwise)
    if split is None:
        return None
    name = splits.pick(table.place, split, names)
    return np.flatnonzero([cell == name for cell in cells])


def size_columns(table: Table) -> list[int]:
    """Returns the columns of the images' heights and widths, or nothing unless there are both."""
    height, width = table.named(["height"]), table.named(["width"])
    return height + width if len(height) == len(width) == 1 else []


def sizes_in(table: Table) -> NDArray[np.int32] | None:
    """Returns the height and the width of each image, with 0 for a cell that has no size."""
    size = cache(lambda text: int(match[1]) if (match := _size(text)) else 0)
    both = [np.fromiter(map(size, table.texts(at)), np.int32) for at in size_columns(table)]
    return np.stack(both, axis=1) if both else None


class StatesSizes:
    """A stored source whose table may have columns with the sizes of its images."""

    sizes: NDArray[np.int32] | None = None

    def stated_sizes(self) -> NDArray[np.int32] | None:
        return self.sizes


def holds_captions(name: str, texts: list[str]) -> bool:
    """Whether a column holds captions, by its name or because its rows are different sentences."""
    if (name := normalised(name)).rpartition("_")[2] in (*CAPTION_COLUMNS, "comment"):
        return not name.startswith(LABEL_COLUMNS)
    some = [] if name in LABEL_COLUMNS else texts[:: len(texts) // 1000 + 1]
    words = sum(word.isalpha() for text in some for word in text.split())
    return words >= 4 * len(some) and 2 * len(set(some)) > len(some)


def _numbering(table: Table, names: int, numbers: int, may_have_gaps: bool) -> dict[str, int]:
    """Returns each name's number, if one column numbers the names in another from 0 or 1."""
    pairs = set(zip(table.texts(names), table.texts(numbers), strict=True))
    labels = {name: int(n) for name, n in pairs if n.isdecimal() and not is_number(name)}
    if len(set(labels.values())) != len(pairs):
        return {}
    lowest, highest = min(labels.values()), max(labels.values())
    return labels if may_have_gaps or (lowest <= 1 and highest - lowest < len(pairs)) else {}


def _index_column(table: Table) -> list[int]:
    """Finds pandas' index, which is a first column with no name."""
    return [0] if any(table.names) and table.names[0] in ("", "Unnamed: 0") else []


def _id_columns(table: Table) -> list[int]:
    named = [at for at, name in enumerate(table.names) if _ROW_ID.fullmatch(normalised(name))]
    return [at for at in _index_column(table) + named if at != table.image]


def _recurring_ids(table: Table) -> list[int]:
    """Finds the id columns whose values recur, since those may be identities, which are classes."""
    return [at for at in _id_columns(table) if len(set(table.texts(at))) < table.count]


def _split_columns(table: Table) -> list[int]:
    if named := table.named(_SPLIT_COLUMNS):
        return named
    others = [at for at in range(len(table.names)) if at not in table.named(LABEL_COLUMNS)]
    found = [at for at in others if table.holds_splits(at)]
    # "train" as the only value of the only other column is a vehicle.
    return [at for at in found if len(table.names) > 2 or len(set(table.cells(at))) > 1]


def _may_hold_ids(table: Table, column: int) -> bool:
    """Whether a column is named like ids, names other files, or has no value twice."""
    name, some = normalised(table.names[column]), table.some_texts(column)
    first = next(filter(None, some), "") or next(filter(None, table.texts(column)), "")
    is_named = column in _id_columns(table) or _ROW_ID.fullmatch(name.rpartition("_")[2])
    if is_named or is_image(first) or "://" in first:
        return True
    if not 1 < len(set(some)) == len(some) or holds_captions(name, some):
        return False
    are_whole = all(map(is_whole, some))
    if not are_whole and all(is_number(text.replace(",", ".")) for text in some if text):
        return False
    if len(set(texts := table.texts(column))) < table.count:
        return False
    if table.count > _FEW_ROWS or re.fullmatch(r"[-\da-fA-F]{16,}", first):
        return True
    # In a short list the labels may all differ too, so the values have to look like ids.
    if not name and column > table.image:
        return False
    if not are_whole:
        return all(re.fullmatch(r"[\w.-]*\d[\w.-]*", text) for text in texts)
    numbers = list(map(int, texts))
    may_count_rows = numbers == sorted(numbers) and (numbers[0] > 0 or column < table.image)
    return may_count_rows or max(numbers) >= 1000

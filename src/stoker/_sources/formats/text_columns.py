"""Which columns of a list hold the paths, the targets and the splits."""

import itertools
import warnings
from collections.abc import Sequence

from stoker._base.errors import ChoiceNeeded, NoImagesError, printable, some_of
from stoker._sources.formats.text_rows import are_splits
from stoker._sources.formats.text_tables import PATH_COLUMNS, TextTable, normalised
from stoker._sources.layout import is_image
from stoker._sources.targets import CAPTION_COLUMNS, LABEL_COLUMNS
from stoker._storage.location import Location

_SPLIT_COLUMNS = ("split", "subset", "partition")
_ID_COLUMNS = ("id", "image_id", "img_id", "sample_id", "uid", "uuid", "key", "index", "idx", "no")
# So many labels with no two alike would be strange.
_MANY_ROWS = 20


def _named(table: TextTable, names: Sequence[str]) -> int | None:
    header = list(map(normalised, table.header))
    return next((header.index(name) for name in names if name in header), None)


def _asked(location: Location, table: TextTable, asked: str | int) -> int:
    width = max(len(row.cells) for row in table.rows)
    column = _named(table, [normalised(asked)]) if isinstance(asked, str) else asked
    if column is None or not -width <= column < max(width, len(table.header)):
        has = some_of(table.header) or f"{width}, and no header"
        raise ChoiceNeeded(f"{printable(location)} has no column {asked!r}; it has {has}")
    return column + width if column < 0 else column


def path_column(location: Location, table: TextTable, asked: str | int | None, bare: bool) -> int:
    if asked is not None:
        return _asked(location, table, asked)
    first = next((row for row in table.rows[:200] if any(map(is_image, row.cells))), table.rows[0])
    found = [column for column, cell in enumerate(first.cells) if is_image(cell)]
    usual = _named(table, PATH_COLUMNS)
    if len(found) == 1:
        return found[0]
    if usual is not None and usual in (found or [usual]):
        return usual
    if found:
        raise ChoiceNeeded(f"{printable(location)}: pass image= {_choices(table, found)}")
    if bare:
        return 0
    raise NoImagesError(
        f"{printable(location)}: expected a list of images; found no name with an image's "
        "extension. Pass image= the column, and suffix= if the names lack one"
    )


def split_column(table: TextTable, target: str | int | None) -> int | None:
    if table.header:
        return _named(table, _SPLIT_COLUMNS)
    columns = [c for c in range(len(table.rows[0].cells)) if c != target]
    return next((c for c in columns if are_splits({row.cell(c) for row in table.rows})), None)


def target_column(
    location: Location, table: TextTable, asked: str | int | None, path: int, split: int | None
) -> tuple[int | None, dict[str, int] | None]:
    """With the label of each class name, if another column gives that."""
    if asked is not None:
        return _asked(location, table, asked), None
    if (usual := _named(table, LABEL_COLUMNS + CAPTION_COLUMNS)) is not None:
        return usual, None
    filled = {column for row in table.rows for column, cell in enumerate(row.cells) if cell}
    # pandas writes its index as a first column with no name.
    unnamed = {0} if table.header[:1] in ([""], ["Unnamed: 0"]) else set()
    others = _without_ids(location, table, sorted(filled - {path, split} - unnamed), path)
    for names, numbers in itertools.permutations(others) if len(others) == 2 else ():
        if labels := _numbering(table, names, numbers):
            return names, labels
    if len(others) > 1:
        uneven = [row for row in table.rows if len(row.cells) > len(table.rows[0].cells)]
        cause = f" (line {uneven[0].line} has more cells than the first row)" if uneven else ""
        raise ChoiceNeeded(f"{printable(location)}: pass target= {_choices(table, others)}{cause}")
    return others[0] if others else None, None


def _without_ids(location: Location, table: TextTable, columns: list[int], path: int) -> list[int]:
    ids = [column for column in columns if _holds_ids(table, column, path)]
    if ids and ids == columns and not (_is_named_id(table, ids[0]) and ids[0] < path):
        warnings.warn(
            f"{printable(location)}: column {ids[0]} differs in every row, so it is taken for ids "
            f"and every label is -1; pass target={ids[0]} if it holds labels",
            stacklevel=2,
        )
    return [column for column in columns if column not in ids]


def _holds_ids(table: TextTable, column: int, path: int) -> bool:
    """A column called "id" whose values recur has identities, which are classes."""
    cells = [row.cell(column) for row in table.rows]
    if len(set(cells)) < len(cells):
        return False
    if _is_named_id(table, column):
        return True
    if column or not path or len(cells) < 2 or not all(map(str.isdecimal, cells)):
        return False
    return len(cells) > _MANY_ROWS or (not table.header and cells == sorted(cells, key=int))


def _is_named_id(table: TextTable, column: int) -> bool:
    return column < len(table.header) and normalised(table.header[column]) in _ID_COLUMNS


def _numbering(table: TextTable, names: int, numbers: int) -> dict[str, int] | None:
    """If one column counts the class names in the other, from 0 or from 1."""
    pairs = {(row.cell(names), row.cell(numbers)) for row in table.rows}
    if not all(name and not name.isdecimal() and number.isdecimal() for name, number in pairs):
        return None
    labels = {name: int(number) for name, number in pairs}
    counted = [list(range(first, first + len(pairs))) for first in (0, 1)]
    return labels if sorted(labels.values()) in counted else None


def _choices(table: TextTable, columns: list[int]) -> str:
    names = [table.header[c] if c < len(table.header) and table.header[c] else c for c in columns]
    return f"one of the columns {some_of(map(repr, names))}"

"""From the text of a list of files to its header and rows, however it was saved."""

import csv
import itertools
import json
import re
from collections import Counter
from collections.abc import Callable
from typing import NamedTuple

from stoker._sources.formats import text_rows
from stoker._sources.formats.text_rows import Row
from stoker._sources.layout import is_image

PATH_COLUMNS = (
    *("path", "filepath", "file_path", "image_path", "img_path", "file", "filename", "file_name"),
    *("image", "img", "image_name", "url", "image_id", "id", "name"),
)

_DELIMITERS = "\t;,|"
_ROWS_TO_JUDGE = 200
_TITLES = 5


class TextTable(NamedTuple):
    header: list[str]  # empty if there is none
    rows: list[Row]


def decoded(data: bytes, encoding: str | None) -> str:
    """UTF-8, -16 or -32; or what Excel on Windows saves as plain CSV in western Europe."""
    try:
        return data.decode(encoding or json.detect_encoding(data)).removeprefix("\ufeff")
    except UnicodeDecodeError:
        if encoding:
            raise
        return data.decode("cp1252")


def parse(text: str, path_column: str | None, is_file: Callable[[str], bool]) -> TextTable:
    """Rows above the header are titles. Blank rows, comments and a repeated header are dropped.

    `is_file` is asked only where a path could be read in two ways.
    """
    text = text.rstrip("\0\x1a")
    rows = list(text_rows.rows_of(text, delimiter := _delimiter(text)))
    data = [row for row in rows[:_ROWS_TO_JUDGE] if row.image_column() is not None]
    if delimiter == " " or (data and all(len(row.cells) == 1 for row in data)):
        rows = text_rows.with_leading_numbers(rows, is_file)
    rows = rows[_titles_with_names(rows[:_ROWS_TO_JUDGE], is_file) :]
    column = _usual_column(rows[:_ROWS_TO_JUDGE])
    start = _first_data_row(rows[:_ROWS_TO_JUDGE], path_column, column)
    header = _header(rows[:start], rows[start]) if start < len(rows) else []
    names = [name.lstrip("# ") for name in header]
    rows = [row for row in rows[start:] if row.cells != header]
    if column is None:
        named = _column_of_paths(names, path_column)
        rows = [row for row in rows if (named and row.cell(named)) or not _is_comment(row, 0)]
    else:
        rows = [row for row in rows if not _is_comment(row, column)]
    return _spaced(names, rows, path_column) if delimiter == " " else TextTable(names, rows)


def normalised(name: str) -> str:
    return re.sub(r"[\s-]+", "_", name.strip().lower())


def _spaced(header: list[str], rows: list[Row], path_column: str | None) -> TextTable:
    """Whether a space ends a cell shows only in the table as a whole."""
    words = " ".join(header).split()
    column = _column_of_paths(words, path_column)
    if column is not None and (wide := text_rows.under_header(rows, len(words), column)):
        return TextTable(words, wide)
    return TextTable(header, rows if header else text_rows.with_words_apart(rows))


def _column_of_paths(header: list[str], asked: str | None) -> int | None:
    names = list(map(normalised, header))
    usual = [normalised(asked)] if asked else PATH_COLUMNS
    return next((names.index(name) for name in usual if name in names), None)


def _usual_column(rows: list[Row]) -> int | None:
    """That in which most rows name an image. Possible comments count only if all are such."""
    named = [row for row in rows if row.image_column() is not None]
    plain = [row for row in named if not row.cells[0].startswith("#")]
    others = [row for row in named if not _is_comment(row, row.image_column())]
    columns = Counter(row.image_column() for row in plain or others)
    return columns.most_common(1)[0][0] if columns else None


def _titles_with_names(rows: list[Row], is_file: Callable[[str], bool]) -> int:
    """How many rows to drop, so that no title such as "Labels for 1.jpg" passes for data."""
    count = 0
    for number, row in enumerate(rows[:_TITLES]):
        if (column := row.image_column()) is None:
            continue
        below = rows[number + 1 :]
        data = next((other for other in below if other.image_column() is not None), None)
        if data is None or row.cells[0].startswith("#") or " " not in "".join(row.cells):
            break
        is_unlike = column != data.image_column() or len(row.cells) == 1 < len(data.cells)
        has_header = below[0].image_column() is None and _names_paths(below[0].cells)
        if not (is_unlike or has_header) or is_file(row.cells[column]):
            break
        if any(_names_paths(above.cells) for above in rows[:number]):
            break
        count = number + 1
    return count


def _delimiter(text: str) -> str:
    """That which gives the most rows with a cell that names an image."""

    def score(delimiter: str) -> tuple[int, int, int]:
        try:
            rows = list(
                itertools.islice(text_rows.rows_of(text[: 1 << 20], delimiter), _ROWS_TO_JUDGE)
            )
        except csv.Error:
            return 0, 0, 0
        named = [row for row in rows if _is_data(row, row.image_column())]
        # Spaces split any title, and also what tabs split, so they must not win a tie.
        several = [] if named and delimiter == " " else [row for row in rows if len(row.cells) > 1]
        split = sum(len(row.cells) > 1 for row in named)
        # A line that ends in a name passes for one under any delimiter. The right one splits all
        # such lines, where a comma that is only part of some names splits few.
        has_title = len(named) > 2 and len(named[0].cells) == 1 and " " in named[0].cells[0]
        return len(named), split if split + has_title == len(named) else -split, len(several)

    return max([*_DELIMITERS, " "], key=score)


def _header(above: list[Row], first: Row) -> list[str]:
    """The last row above the data, or the one before it if that is a row of units."""
    fitting = [row.cells for row in above[-2:] if len(row.cells) > 1 or len(first.cells) == 1]
    if len(fitting) == 2 and not fitting[1][0] and _names_paths(fitting[0]):
        return fitting[0]
    return above[-1].cells if above and above[-1].cells in fitting else []


def _names_paths(cells: list[str]) -> bool:
    return not set(map(normalised, cells)).isdisjoint(PATH_COLUMNS)


def _first_data_row(rows: list[Row], path_column: str | None, column: int | None) -> int:
    for number, row in enumerate(rows):
        if path_column and normalised(path_column) in map(normalised, row.cells):
            return number + 1
        if _is_data(row, column):
            while number and _is_like(rows[number - 1], row):
                number -= 1
            return number
    return next((n for n, row in enumerate(rows) if _names_paths(row.cells)), -1) + 1


def _is_like(row: Row, data: Row) -> bool:
    """A row of data whose file has no extension must not be taken for the header."""
    numbers = [[cell.isdigit() for cell in each.cells] for each in (row, data)]
    return any(numbers[0]) and numbers[0] == numbers[1] and not _is_comment(row, 0)


def _is_data(row: Row, column: int | None) -> bool:
    return row.image_column() is not None and not _is_comment(row, column)


def _is_comment(row: Row, column: int | None) -> bool:
    """A file's name may start with # too, and so may a caption before the `column` of names."""
    first = row.cells[0]
    if not first.startswith("#") or (column and is_image(row.cell(column))):
        return False
    return first[1:2] in ("", " ", "#") or not is_image(first)

"""From the text of a list of files to its header and rows, however it was saved."""

import csv
import io
import itertools
import json
import re
from collections.abc import Iterator
from typing import Any, NamedTuple

from stoker.sources.layout import IMAGE_ENDINGS, is_image

PATH_COLUMNS = (
    *("path", "filepath", "file_path", "image_path", "img_path", "file", "filename", "file_name"),
    *("image", "img", "image_name", "url", "image_id", "id", "name"),
)

_DELIMITERS = "\t;,|"
_ROWS_TO_JUDGE = 200
_ENDING = "|".join(map(re.escape, IMAGE_ENDINGS))
_PATH_THEN_REST = re.compile(rf"""["']?(.*(?:{_ENDING}))["']?(?:\s+(.*))?""", re.IGNORECASE)
_NUMBERS = re.compile(r"[-+.\deE\s]+")


class Row(NamedTuple):
    line: int
    cells: list[str]

    def cell(self, column: int) -> str:
        return self.cells[column] if column < len(self.cells) else ""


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


def parse(text: str, path_column: str | None) -> TextTable:
    """Rows above the header are titles. Blank rows, comments and a repeated header are dropped."""
    text = text.rstrip("\0\x1a")
    rows = list(_rows(text, _delimiter(text)))
    start = _first_data_row(rows[:_ROWS_TO_JUDGE], path_column)
    header = _header(rows[:start], rows[start]) if start < len(rows) else []
    names = [name.lstrip("# ") for name in header]
    return TextTable(
        names, [row for row in rows[start:] if row.cells != header and not _is_comment(row)]
    )


def normalised(name: str) -> str:
    return re.sub(r"[\s-]+", "_", name.strip().lower())


def _rows(text: str, delimiter: str) -> Iterator[Row]:
    lines = io.StringIO(text, newline="")
    rows: Iterator[Row]
    if delimiter == " ":
        rows = (Row(number, _split_at_spaces(line.strip())) for number, line in enumerate(lines, 1))
    else:
        rows = _csv_rows(csv.reader(lines, delimiter=delimiter, skipinitialspace=True))
    return (row for row in rows if any(row.cells))


def _csv_rows(reader: Any) -> Iterator[Row]:
    line = 1
    for cells in reader:
        cells = [cell.strip() for cell in cells]
        while cells and not cells[-1]:
            cells.pop()
        yield Row(line, cells)
        line = reader.line_num + 1


def _split_at_spaces(line: str) -> list[str]:
    """A name may have spaces in it, so the extension shows where it ends."""
    if (match := _PATH_THEN_REST.fullmatch(line)) is None:
        return line.rsplit(maxsplit=1)
    path, rest = match[1], match[2] or ""
    return [path, *(rest.split() if not rest or _NUMBERS.fullmatch(rest) else [rest])]


def _delimiter(text: str) -> str:
    """That which gives the most rows with a cell that names an image."""

    def score(delimiter: str) -> tuple[int, int, int]:
        try:
            rows = list(itertools.islice(_rows(text[: 1 << 20], delimiter), _ROWS_TO_JUDGE))
        except csv.Error:
            return 0, 0, 0
        named = [row for row in rows if any(map(is_image, row.cells)) and not _is_comment(row)]
        # Spaces split any title, and also what tabs split, so they must not win a tie.
        several = [] if named and delimiter == " " else [row for row in rows if len(row.cells) > 1]
        split = sum(len(row.cells) > 1 for row in named)
        # A line that ends in a name passes for one under any delimiter. The right one splits all
        # such lines, where a comma that is only part of some names splits few.
        return len(named), split if split == len(named) else -split, len(several)

    return max([*_DELIMITERS, " "], key=score)


def _header(above: list[Row], first: Row) -> list[str]:
    """The last row above the data, or the one before it if that is a row of units."""
    fitting = [row.cells for row in above[-2:] if len(row.cells) > 1 or len(first.cells) == 1]
    if len(fitting) == 2 and not fitting[1][0] and _names_paths(fitting[0]):
        return fitting[0]
    return above[-1].cells if above and above[-1].cells in fitting else []


def _names_paths(cells: list[str]) -> bool:
    return not set(map(normalised, cells)).isdisjoint(PATH_COLUMNS)


def _first_data_row(rows: list[Row], path_column: str | None) -> int:
    for number, row in enumerate(rows):
        if path_column and normalised(path_column) in map(normalised, row.cells):
            return number + 1
        if any(map(is_image, row.cells)) and not _is_comment(row):
            while number and _is_like(rows[number - 1], row):
                number -= 1
            return number
    return next((n for n, row in enumerate(rows) if _names_paths(row.cells)), -1) + 1


def _is_like(row: Row, data: Row) -> bool:
    """A row of data whose file has no extension must not be taken for the header."""
    numbers = [[cell.isdigit() for cell in each.cells] for each in (row, data)]
    return any(numbers[0]) and numbers[0] == numbers[1] and not _is_comment(row)


def _is_comment(row: Row) -> bool:
    """A file's name may start with # too."""
    first = row.cells[0]
    return first.startswith("#") and (first[1:2] in ("", " ", "#") or not is_image(first))

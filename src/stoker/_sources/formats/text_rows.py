"""From the lines of a list of files to their cells."""

import csv
import io
import re
from collections.abc import Callable, Iterator
from typing import NamedTuple

from stoker._sources import splits
from stoker._sources.layout import IMAGE_ENDINGS, is_image

_ENDING = "|".join(map(re.escape, IMAGE_ENDINGS))
_PATH_THEN_REST = re.compile(rf"""["']?(.*(?:{_ENDING}))["']?(?:\s+(.*))?""", re.IGNORECASE)
_NUMBERS = re.compile(r"[-+.\deE\s]+")
_NUMBER_THEN_PATH = re.compile(r"([0-9]+)\s+(.+)")
_PROBES = 5


class Row(NamedTuple):
    line: int
    cells: list[str]

    def cell(self, column: int) -> str:
        return self.cells[column] if column < len(self.cells) else ""

    def image_column(self) -> int | None:
        return next((column for column, cell in enumerate(self.cells) if is_image(cell)), None)


def rows_of(text: str, delimiter: str) -> Iterator[Row]:
    """Less the blank ones."""
    lines = io.StringIO(text, newline="").readlines()
    rows: Iterator[Row]
    if delimiter == " ":
        rows = (Row(number, _split_at_spaces(line.strip())) for number, line in enumerate(lines, 1))
    else:
        rows = _delimited(lines, delimiter)
    return (row for row in rows if any(row.cells))


def with_leading_numbers(rows: list[Row], is_file: Callable[[str], bool]) -> list[Row]:
    """`1 a/1.jpg` is a number and a path, unless there is a file of that whole name."""
    paths = [row.cells[0] for row in rows if is_image(row.cells[0])]
    numbered = list(filter(_NUMBER_THEN_PATH.fullmatch, paths))
    if 2 * len(numbered) <= len(paths) or any(map(is_file, numbered[:_PROBES])):
        return rows
    matches = [(_NUMBER_THEN_PATH.fullmatch(row.cells[0]), row) for row in rows]
    return [Row(row.line, [*m.groups(), *row.cells[1:]]) if m else row for m, row in matches]


def under_header(rows: list[Row], width: int, path_column: int) -> list[Row] | None:
    """Of a list with spaces, as many cells as its header has words; None if most have fewer."""

    def spread(row: Row) -> Row:
        at = row.image_column()
        if at == path_column:
            rest = " ".join(row.cells[at + 1 :]).split(maxsplit=width - at - 2)
            return Row(row.line, row.cells[: at + 1] + rest)
        return Row(row.line, " ".join(row.cells).split(maxsplit=width - 1))

    wide = list(map(spread, rows))
    return wide if 2 * sum(len(row.cells) == width for row in wide) > len(wide) else None


def with_words_apart(rows: list[Row]) -> list[Row]:
    """After a path, `n01 0` and `cat train` are two cells each, and `sea lion` is one."""
    rests = [[] if is_image(row.cells[-1]) else row.cells[-1].split() for row in rows]
    if len(counts := set(map(len, rests))) != 1 or counts.pop() < 2:
        return rows
    columns = list(map(set, zip(*rests, strict=True)))
    if not any(all(map(str.isdigit, words)) or are_splits(words) for words in columns):
        return rows
    return [Row(row.line, row.cells[:-1] + rest) for row, rest in zip(rows, rests, strict=True)]


def are_splits(values: set[str]) -> bool:
    return len(values) > 1 and all(map(splits.kind_of, values))


def _split_at_spaces(line: str) -> list[str]:
    """A name may have spaces in it, so the extension shows where it ends."""
    if (match := _PATH_THEN_REST.fullmatch(line)) is None:
        return line.rsplit(maxsplit=1)
    path, rest = match[1], match[2] or ""
    return [path, *(rest.split() if not rest or _NUMBERS.fullmatch(rest) else [rest])]


def _delimited(lines: list[str], delimiter: str) -> Iterator[Row]:
    at = 0
    while at < len(lines):
        has_quotes = '"' in lines[at]
        cells, count = _quoted(lines, at, delimiter) if has_quotes else (None, 1)
        cells = [cell.strip() for cell in cells or lines[at].split(delimiter)]
        while cells and not cells[-1]:
            cells.pop()
        yield Row(at + 1, cells)
        at += count


def _quoted(lines: list[str], at: int, delimiter: str) -> tuple[list[str] | None, int]:
    """The cells that start at a line, and how many lines they take; None if its quotes are text.

    Many tools write captions as they are, so a quote may open that is never meant to close.
    """
    rest = (lines[number] for number in range(at, len(lines)))
    reader = csv.reader(rest, delimiter=delimiter, skipinitialspace=True, strict=True)
    try:
        cells = next(reader)
    except csv.Error:
        is_padded = delimiter != "\t" and lines[at].count('"') % 2 == 0
        lenient = csv.reader([lines[at]], delimiter=delimiter, skipinitialspace=True)
        return next(lenient) if is_padded else None, 1
    if reader.line_num > 1 and _are_rows(lines[at : at + reader.line_num], delimiter):
        return None, 1
    return cells, reader.line_num


def _are_rows(lines: list[str], delimiter: str) -> bool:
    """Whether a later line is as much a row as the first."""
    first, *others = (Row(0, [c.strip() for c in line.split(delimiter)]) for line in lines)
    if (column := first.image_column()) is not None:
        return any(len(row.cells) > 1 and row.image_column() == column for row in others)
    return delimiter == "\t" and all(len(row.cells) == len(first.cells) > 1 for row in others)

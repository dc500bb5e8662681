"""From the rows of a list to its paths and targets."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from stoker._base.errors import NoImagesError, printable, reading, some_of, unreadable
from stoker._base.strings import Strings
from stoker._sources import splits
from stoker._sources.classes import Classes
from stoker._sources.container import Column
from stoker._sources.formats import text_columns, text_tables
from stoker._sources.formats.text_labels import targets_of
from stoker._sources.formats.text_tables import TextTable, normalised
from stoker._sources.layout import is_image
from stoker._sources.targets import CAPTION_COLUMNS, JsonColumn
from stoker._storage.location import Location, protocol_of

_FEW_ROWS = 5


class Options(NamedTuple):
    split: str | None
    classes: dict[str, int] | None
    image: str | int | None
    target: str | int | None
    suffix: str
    encoding: str | None


class Listed(NamedTuple):
    paths: Strings
    targets: Column
    classes: list[str]
    are_urls: bool
    first_line: int
    # By path, the lines of a few rows with no image's name: more likely notes or totals than files.
    odd_lines: dict[str, int]


def read(location: Location, options: Options, is_file: Callable[[str], bool]) -> Listed:
    split, classes, image, target, suffix, encoding = options
    with reading(location):
        text = text_tables.decoded(location.read(), encoding)
        table = text_tables.parse(text, image if isinstance(image, str) else None, is_file)
    if not table.rows:
        raise NoImagesError(f"{printable(location)}: expected a list of images; found no rows")
    path_column = text_columns.path_column(location, table, image, bool(suffix))
    split_column = text_columns.split_column(table, target)
    target_column, own = text_columns.target_column(
        location, table, target, path_column, split_column
    )
    paths = [path + suffix for path in _paths(location, table, path_column)]
    # The classes come from all rows, so that the splits share them.
    targets, names = _targets(location, table, target_column, own if classes is None else classes)
    lines = [row.line for row in table.rows]
    if (rows := _rows_of_split(location, table, split_column, split)) is not None:
        paths, lines = [paths[row] for row in rows], [lines[row] for row in rows]
        targets = _narrowed(targets, rows)
    are_urls = _are_urls(location, paths)
    return Listed(Strings.of(paths), targets, names, are_urls, lines[0], _odd_lines(paths, lines))


def _paths(location: Location, table: TextTable, column: int) -> list[str]:
    paths = []
    for row in table.rows:
        path = row.cell(column)
        if not path or "\n" in path or "\0" in path:
            raise unreadable(location, f"line {row.line} names no file: {some_of(row.cells)}")
        if len(row.cells) > len(table.header) > 0:
            raise unreadable(
                location, f"line {row.line} has more cells than the header; quote them"
            )
        paths.append(path.replace("\\", "/").removeprefix("./"))
    return paths


def _targets(
    location: Location, table: TextTable, column: int | None, classes: Classes | None
) -> tuple[Column, list[str]]:
    if column is None:
        return np.full(len(table.rows), -1), []
    cells = [row.cell(column) for row in table.rows]
    if column < len(table.header) and normalised(table.header[column]) in CAPTION_COLUMNS:
        return JsonColumn(JsonColumn.strings_of(cells)), []
    return targets_of(location, cells, [row.line for row in table.rows], classes)


def _rows_of_split(
    location: Location, table: TextTable, column: int | None, split: str | None
) -> list[int] | None:
    cells = [] if column is None else [row.cell(column) for row in table.rows]
    known = sorted(set(cells))
    if split is None:
        if len(known) > 1:
            raise splits.needed(location, known)
        return None
    name = splits.pick(location, split, known)
    return [row for row, cell in enumerate(cells) if cell == name]


def _narrowed(targets: Column, rows: list[int]) -> Column:
    if isinstance(targets, JsonColumn):
        return JsonColumn(Strings.of(targets.values.take(rows)))
    return np.asarray(targets.take(rows))


def _are_urls(location: Location, paths: list[str]) -> bool:
    protocols = set(map(protocol_of, paths))
    if len(protocols) > 1 or protocols - {None, "http", "https", "s3", "gs"}:
        raise unreadable(location, "its URLs must all be http, or all https, s3 or gs")
    return None not in protocols


def _odd_lines(paths: list[str], lines: list[int]) -> dict[str, int]:
    odd = [(path, line) for path, line in zip(paths, lines, strict=True) if not is_image(path)]
    return dict(odd) if len(odd) <= min(_FEW_ROWS, len(paths) // 2) else {}

"""A text file that lists images and their labels: CSV, TSV, or `path label`."""

import json
import os
import re
import unicodedata
from collections.abc import Sequence
from typing import Any

import numpy as np

from stoker.errors import ChoiceNeeded, NoImagesError, printable, reading, some_of, unreadable
from stoker.sources import splits
from stoker.sources.classes import Classes
from stoker.sources.container import Column, Container, taken
from stoker.sources.formats import text_tables
from stoker.sources.formats.text_labels import targets_of
from stoker.sources.formats.text_tables import PATH_COLUMNS, TextTable, normalised
from stoker.sources.layout import IMAGE_ENDINGS, is_image
from stoker.sources.spans import Contents, LooseFiles
from stoker.sources.stored import FilePath, FileSource, StoredDataset
from stoker.sources.targets import CAPTION_COLUMNS, LABEL_COLUMNS, JsonColumn
from stoker.storage.location import Location, protocol_of
from stoker.storage.patterns import PathLike
from stoker.storage.remote import RemoteStorage
from stoker.strings import Strings

_LIST_ENDINGS = (".csv", ".tsv", ".txt", ".lst")
_SPLIT_COLUMNS = ("split", "subset", "partition")
_PROBES = 5


class FileList(FileSource, StoredDataset):
    def __init__(self, root: str, paths: list[str], targets: Column, classes: list[str]) -> None:
        self.root = root
        self.classes = classes
        self._paths = Strings.of(paths)
        self._targets = targets

    def __len__(self) -> int:
        return len(self._paths)

    def locate(self, rows: Sequence[int]) -> tuple[list[FilePath], list[Any]]:
        root = os.fsencode(os.path.join(self.root, ""))
        paths: list[FilePath] = [p if p[:1] == b"/" else root + p for p in self._paths.take(rows)]
        return paths, taken(self._targets, rows)

    def remark(self) -> str:
        return "from a list"


def detect(location: Location) -> bool:
    text = location.head.decode(json.detect_encoding(location.head), "replace").lower()
    if not location.is_file or re.search("[\0-\x08]", text.rstrip("\0")):
        return False
    names_images = any(ending in text for ending in IMAGE_ENDINGS)
    is_markup = text.lstrip().startswith(("{", "[", "<"))
    return location.name.lower().endswith(_LIST_ENDINGS) or (names_images and not is_markup)


def open(
    location: Location,
    *,
    root: PathLike | None = None,
    split: str | None = None,
    classes: Classes | None = None,
    image: str | int | None = None,
    target: str | int | None = None,
    suffix: str = "",
    encoding: str | None = None,
) -> FileList | Container:
    with reading(location):
        text = text_tables.decoded(location.read(), encoding)
        table = text_tables.parse(text, image if isinstance(image, str) else None)
    if not table.rows:
        raise NoImagesError(f"{printable(location)}: expected a list of images; found no rows")
    path_column = _path_column(location, table, image, bool(suffix))
    split_column = _named(table, _SPLIT_COLUMNS)
    target_column = _target_column(location, table, target, {path_column, split_column})
    paths = [path + suffix for path in _paths(location, table, path_column)]
    # The classes come from all rows, so that the splits share them.
    targets, names = _targets(location, table, target_column, classes)
    lines = [row.line for row in table.rows]
    if (rows := _rows_of_split(location, table, split_column, split)) is not None:
        paths, lines = [paths[row] for row in rows], [lines[row] for row in rows]
        targets = _narrowed(targets, rows)
    folder = _root(location, root, paths, lines[0])
    _check_odd_rows(location, folder, paths, lines)
    if not isinstance(folder.storage, RemoteStorage):
        return FileList(folder.path, [_as_on_disk(folder, p) for p in paths], targets, names)
    whole = protocol_of(paths[0]) is not None
    files = LooseFiles(folder.storage, "" if whole else folder.path, Strings.of(paths))
    prefix = "" if whole else f"{str(folder).rstrip('/')}/"
    contents = Contents.of_loose_files(prefix, files, np.arange(len(paths)))
    return Container(location, contents, targets, names, remark="from a list")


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


def _path_column(location: Location, table: TextTable, asked: str | int | None, bare: bool) -> int:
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


def _target_column(
    location: Location, table: TextTable, asked: str | int | None, used: set[int | None]
) -> int | None:
    if asked is not None:
        return _asked(location, table, asked)
    if (usual := _named(table, LABEL_COLUMNS + CAPTION_COLUMNS)) is not None:
        return usual
    filled = {column for row in table.rows for column, cell in enumerate(row.cells) if cell}
    # pandas writes its index as a first column with no name.
    unnamed = {0} if table.header[:1] in ([""], ["Unnamed: 0"]) else set()
    others = sorted(filled - used - unnamed)
    if len(others) > 1:
        uneven = [row for row in table.rows if len(row.cells) > len(table.rows[0].cells)]
        cause = f" (line {uneven[0].line} has more cells than the first row)" if uneven else ""
        raise ChoiceNeeded(f"{printable(location)}: pass target= {_choices(table, others)}{cause}")
    return others[0] if others else None


def _choices(table: TextTable, columns: list[int]) -> str:
    names = [table.header[c] if c < len(table.header) and table.header[c] else c for c in columns]
    return f"one of the columns {some_of(map(repr, names))}"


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


def _root(location: Location, root: PathLike | None, paths: list[str], line: int) -> Location:
    """The first of the likely folders in which any of a few files is."""
    if protocols := set(map(protocol_of, paths)) - {None}:
        if (
            len(protocols) > 1
            or not all(map(protocol_of, paths))
            or protocols - {"http", "https", "s3", "gs"}
        ):
            raise unreadable(location, "its URLs must all be http, or all https, s3 or gs")
        return location.elsewhere(paths[0])
    beside = location.parent
    folders = [beside, beside / os.path.splitext(location.name)[0], beside / "images"]
    if root is not None:
        folders = [location.elsewhere(os.fsdecode(root))]
    elif not location.is_remote:
        folders.append(Location.of(""))
    probes = paths[:: -(-len(paths) // _PROBES)]
    for folder in folders:
        if any((folder / _as_on_disk(folder, path)).is_file for path in probes):
            return folder
    raise NoImagesError(
        f"{printable(location)}, line {line}: {printable(paths[0])} is not in "
        f"{printable(folders[0])}, nor are others; pass root= the folder that the paths start from"
        + ("" if is_image(paths[0]) else ", or suffix= the extension")
    )


def _as_on_disk(folder: Location, path: str) -> str:
    """macOS writes an accent apart from its letter, and files or lists come from there."""
    if path.isascii() or folder.is_remote:
        return path
    forms = dict.fromkeys([path, *(unicodedata.normalize(form, path) for form in ("NFC", "NFD"))])
    return next((form for form in forms if len(forms) > 1 and (folder / form).entry), path)


def _check_odd_rows(
    location: Location, folder: Location, paths: list[str], lines: list[int]
) -> None:
    """A few rows with no image's name are more likely notes or totals than files."""
    odd = [(path, line) for path, line in zip(paths, lines, strict=True) if not is_image(path)]
    for path, line in odd if len(odd) <= min(_PROBES, len(paths) // 2) else ():
        if not protocol_of(path) and not (folder / path).is_file:
            raise unreadable(location, f"line {line} names no file: {printable(path)}")

"""A text file that lists images and their labels: CSV, TSV, or `path label`."""

import dataclasses
import json
import os
import re
import unicodedata
from collections.abc import Sequence
from functools import partial
from typing import Any

import numpy as np

from stoker.errors import NoImagesError, printable, reading, some_of, unreadable
from stoker.sources import splits
from stoker.sources.classes import Classes
from stoker.sources.container import Column, Container, taken
from stoker.sources.formats import text_columns, text_tables
from stoker.sources.formats.text_labels import targets_of
from stoker.sources.formats.text_tables import TextTable, normalised
from stoker.sources.layout import IMAGE_ENDINGS, is_image
from stoker.sources.spans import Contents, LooseFiles
from stoker.sources.stored import FilePath, FileSource, StoredDataset
from stoker.sources.targets import CAPTION_COLUMNS, JsonColumn
from stoker.storage.location import Location, protocol_of, unsigned
from stoker.storage.patterns import PathLike
from stoker.storage.remote import RemoteStorage
from stoker.strings import Strings

_LIST_ENDINGS = (".csv", ".tsv", ".txt", ".lst")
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
    folders = _likely_folders(location, root)
    with reading(location):
        text = text_tables.decoded(location.read(), encoding)
        table = text_tables.parse(
            text, image if isinstance(image, str) else None, partial(_is_file, folders)
        )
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
    paths = _below_the_root(folders, paths, is_asked=root is not None)
    folder = _root(location, folders, paths, lines[0])
    _check_odd_rows(location, folder, paths, lines)
    if not isinstance(folder.storage, RemoteStorage):
        return FileList(folder.path, [_as_on_disk(folder, p) for p in paths], targets, names)
    return Container(
        location, _remote_contents(folder, paths), targets, names, remark="from a list"
    )


def _remote_contents(folder: Location, paths: list[str]) -> Contents:
    rows = np.arange(len(paths))
    if protocol_of(paths[0]) is None:
        files = LooseFiles(folder.storage, folder.path, Strings.of(paths))
        return Contents.of_loose_files(f"{str(folder).rstrip('/')}/", files, rows)
    contents = Contents.of_loose_files("", LooseFiles(folder.storage, "", Strings.of(paths)), rows)
    # Names go into messages and packs.
    return dataclasses.replace(contents, names=Strings.of(map(unsigned, paths)))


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


def _likely_folders(location: Location, root: PathLike | None) -> list[Location]:
    if root is not None:
        return [location.elsewhere(os.fsdecode(root))]
    beside = location.parent
    folders = [beside, beside / os.path.splitext(location.name)[0], beside / "images"]
    return folders if location.is_remote else [*folders, Location.of("")]


def _is_file(folders: list[Location], path: str) -> bool:
    path = path.replace("\\", "/")
    return any((folder / _as_on_disk(folder, path)).is_file for folder in folders)


def _probes(paths: list[str]) -> list[str]:
    return paths[:: -(-len(paths) // _PROBES)]


def _below_the_root(folders: list[Location], paths: list[str], is_asked: bool) -> list[str]:
    """Places365 starts its paths with a slash, although they are not absolute."""
    probes = [path for path in _probes(paths) if path.startswith("/")]
    if not is_asked and any(_is_file(folders, path) for path in probes):
        return paths
    is_below = any(_is_file(folders, path.lstrip("/")) for path in probes)
    return [path.lstrip("/") for path in paths] if is_below else paths


def _root(location: Location, folders: list[Location], paths: list[str], line: int) -> Location:
    """The first of the likely folders in which any of a few files is."""
    if protocols := set(map(protocol_of, paths)) - {None}:
        if (
            len(protocols) > 1
            or not all(map(protocol_of, paths))
            or protocols - {"http", "https", "s3", "gs"}
        ):
            raise unreadable(location, "its URLs must all be http, or all https, s3 or gs")
        return location.elsewhere(paths[0])
    for folder in folders:
        if any(_is_file([folder], path) for path in _probes(paths)):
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

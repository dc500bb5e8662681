"""A text file that lists images and their labels: CSV, TSV, `path label` or JSON Lines."""

import contextlib
import dataclasses
import json
import os
import re
import unicodedata
from collections.abc import Callable, Iterator, Sequence
from itertools import chain, islice
from typing import Any

import numpy as np

from stoker._base.errors import NoImagesError, reading, unreadable
from stoker._base.strings import Strings
from stoker._base.urls import protocol_of, unsigned
from stoker._sources import columns, splits
from stoker._sources.classes import Classes
from stoker._sources.columns import Table
from stoker._sources.container import Column, Container, taken
from stoker._sources.formats import json_lines, text_table
from stoker._sources.layout import IMAGE_ENDINGS, is_image
from stoker._sources.spans import Contents, LooseFiles
from stoker._sources.stored import FilePath, FileSource, StoredDataset
from stoker._sources.table_targets import read_targets
from stoker._sources.targets import Selected
from stoker._storage.location import Location
from stoker._storage.patterns import PathLike

_ENDINGS = (".csv", ".tsv", ".txt", ".lst", ".jsonl", ".ndjson")
_CHUNK = 4096
_is_url = re.compile(r"(https?|s3|gs)://\S+", re.IGNORECASE).fullmatch


class FileList(FileSource, StoredDataset):
    """Local image files, each with a target."""

    def __init__(self, root: str, paths: Strings, targets: Column, classes: list[str]) -> None:
        self.root = root
        self.classes = classes
        self._paths = paths
        self._targets = targets

    def __len__(self) -> int:
        return len(self._paths)

    def locate(self, rows: Sequence[int]) -> tuple[list[FilePath], list[Any]]:
        root = os.fsencode(os.path.join(self.root, ""))
        paths: list[FilePath] = [p if p[:1] == b"/" else root + p for p in self._paths.take(rows)]
        return paths, taken(self._targets, rows)

    def remark(self) -> str:
        return "from a list"

    def within(self, folder: str) -> "FileList":
        """Returns the samples whose files lie below a folder, with the same classes."""
        root, start = (os.fsencode(os.path.join(path, "")) for path in (self.root, folder))
        paths = self._paths.take(np.arange(len(self)))
        are_inside = [os.path.join(root, path).startswith(start) for path in paths]
        rows = np.flatnonzero(are_inside)
        chosen = Strings.of(self._paths.take(rows))
        return FileList(self.root, chosen, Selected(self._targets, rows), self.classes)


def detect(location: Location) -> bool:
    text = location.head.decode(json.detect_encoding(location.head), "replace").lower()
    if not location.is_file or location.name.lower().endswith(_ENDINGS):
        return location.is_file
    is_other = re.search(r"[\0-\x08]|\A\s*[\[<]", text.rstrip("\0"))
    return not is_other and any(ending in text for ending in IMAGE_ENDINGS)


def open(
    location: Location,
    *,
    root: PathLike | None = None,
    split: str | None = None,
    classes: Classes | None = None,
    image: str | int | None = None,
    target: columns.Target = None,
    multi_label: bool | str | None = None,
    suffix: str = "",
    encoding: str | None = None,
) -> FileList | Container:
    """Opens a CSV, TSV, text or JSON Lines file that has a row for each image.

    stoker looks for the files of up to 17 rows, spread over the list. Those that exist decide the
    folder, the separator and the image column. The separator may be a tab, a comma, a semicolon,
    `|`, `:` or white space. Backslashes become slashes, a path such as `/a/1.jpg` is also looked
    for below the folder, and a list can hold URLs. In this search, a file that a server refuses
    counts as missing.

    A row whose image exists is a sample, even if it starts with `#`. A row that names a missing
    image is a sample that fails to load. Titles, headers, empty rows and comments that start with
    `#`, `//` or `%` are skipped, and anything else is an error that gives the line. The header is
    the last row above the samples that gives the image column a usual name, or else the last with a
    cell for each column. Above the first file that exists, a bare id counts as a missing sample
    only if it, or the rest of its row, is like the rows below apart from digits.

    Cells are quoted as in CSV, and may span lines. A quote that would swallow the next sample is
    read as text. In a list with spaces, a path may contain spaces up to its extension.

    Args:
        root: The folder that the paths start from. By default stoker tries the list's own, one
            named like the list, and `images/`; for a local list also the working directory, the
            folder above the list, and `images/` in that.
        split: The split to read, from a column named `split`, `subset` or `partition`, or from a
            column of words such as `train` and `val` that has no usual label name.
        classes: The class names in the order of their labels, or the label of each name.
        image: The image column, by name or by number from 0. It is needed if several columns name
            images, and none has a usual name such as `path`, `file_name` or `image`.
        target: A column, a list of columns, "*" for all others, [] for none, or "folder" to take
            each image's class from the name of its folder.
        multi_label: True or a separator for multi-hot rows, or False if every cell is one value. By
            default a cell that may hold several labels is an error.
        suffix: Added to each name, for lists of bare ids.
        encoding: A code page, such as "cp1252" or "gbk". By default UTF-8, UTF-16 or UTF-32.
    """
    folders = _folders(location, root, suffix)
    table, folder = _read(location, encoding, folders, image)
    paths = Strings.of(chain.from_iterable(folder.paths(table)))
    rows = columns.rows_of_split(table, target, split)

    def read_other_split(file: Location) -> Table:
        with contextlib.suppress(NoImagesError):
            return _read(file, encoding, _folders(file, root, suffix), image)[0]
        return _read_without_images(file, encoding, image, like=table)

    def find_splits() -> splits.Splits[Callable[[], Table]]:
        return splits.siblings(location).deferred(read_other_split)

    targets, names = read_targets(table, target, multi_label, classes, find_splits)
    if rows is not None:
        paths, targets = Strings.of(paths.take(rows)), Selected(targets, rows)
    if folder.location and not folder.location.is_remote:
        return FileList(folder.location.path, paths, targets, names)
    contents = _remote_contents(location, folder.location, paths)
    return Container(location, contents, targets, names, remark="from a list")


def _read(
    file: Location,
    encoding: str | None,
    folders: Sequence[text_table.Folder],
    image: str | int | None,
    separators: str = text_table.SEPARATORS,
) -> tuple[Table, text_table.Folder]:
    lines = _lines(file, encoding)
    with reading(file):
        if json_lines.detect(lines):
            return json_lines.read(file, lines, folders, image)
        return text_table.read(file, lines, folders, image, separators)


def _read_without_images(
    file: Location, encoding: str | None, image: str | int | None, like: Table
) -> Table:
    """Reads another split for its labels. The opened split shows what its image names are like."""
    if is_image(str(next(iter(like.cells(like.image))))):
        return _read(file, encoding, [is_image], image)[0]

    def is_id(cell: str) -> bool:
        return cell not in like.names and not cell.startswith(text_table.COMMENTS)

    return _read(file, encoding, [is_id], like.names[like.image] or like.image, like.separator)[0]


def _lines(file: Location, encoding: str | None) -> list[str]:
    try:
        text = file.read().decode(encoding or json.detect_encoding(file.head))
    except (UnicodeError, LookupError) as error:
        why = f"{error}; pass encoding= the code page that it was saved in, such as 'cp1252'"
        raise unreadable(file, why) from None
    text = text.replace("\r\n", "\n").replace("\r", "\n").replace("\0", "")
    return text.strip("\ufeff\x1a").split("\n")


def _remote_contents(file: Location, folder: Location | None, paths: Strings) -> Contents:
    every = np.arange(len(paths))
    if folder:
        files = LooseFiles(folder.storage, folder.path, paths)
        return Contents.of_loose_files(f"{str(folder).rstrip('/')}/", files, every)
    urls = paths.texts(every)
    contents = Contents.of_loose_files("", LooseFiles(file.storage_for(urls), "", paths), every)
    return dataclasses.replace(contents, names=Strings.of(map(unsigned, urls)))


@dataclasses.dataclass
class _Folder:
    """A folder from which the listed paths may start. Without a location, they are URLs."""

    location: Location | None
    suffix: str
    leading: str = ""  # "/" for paths that only look absolute, as those of Places365 do
    _answers: dict[str, bool] = dataclasses.field(default_factory=dict)

    def __call__(self, cell: str) -> bool:
        """Whether the cell names a file here."""
        if not self.location or protocol_of(cell):
            return not self.location and bool(_is_url(cell))
        if not self.location.is_remote:
            return os.path.isfile(os.path.join(self.location.path, self._path(cell)))
        # A cell with a separator in it is most likely a whole row, and is not worth a request.
        if cell not in self._answers and (is_image(cell) or not re.search(r"[\s,;|]", cell)):
            self._answers[cell] = False
            with splits.unless_out_of_reach():  # A bucket may answer 403 for a missing file.
                self._answers[cell] = (self.location / self._path(cell)).is_file
        return self._answers.get(cell, False)

    def paths(self, table: Table) -> Iterator[list[str]]:
        """Yields the paths in chunks, since one check of a chunk is far cheaper than many."""
        cells = iter(table.cells(table.image))
        for first in range(0, table.count, _CHUNK):
            chunk = list(islice(cells, _CHUNK))
            if not table.separator and set(map(type, chunk)) != {str}:
                chunk = list(map(columns.as_text, chunk))
            self._check(table, first, chunk)
            text = "".join(chunk)
            if self.leading or not text.isascii() or "\\" in text or "./" in text:
                yield list(map(self._path, chunk))
            else:
                yield [cell + self.suffix for cell in chunk] if self.suffix else chunk

    def _check(self, table: Table, first: int, cells: list[str]) -> None:
        if not all(matches := cells if self.location else list(map(_is_url, cells))):
            row = table.row_name(first + list(map(bool, matches)).index(False))
            what = "file" if self.location else "http, https, s3 or gs URL, as the others do"
            raise unreadable(table.place, f"{row} names no {what}")

    def _path(self, cell: str) -> str:
        path = cell.replace("\\", "/").removeprefix("./").lstrip(self.leading) + self.suffix
        if path.isascii() or not (folder := self.location) or folder.is_remote:
            return path
        # macOS stores an accent apart from its letter, and the files or the list may be from there.
        forms = dict.fromkeys([path, *(unicodedata.normalize(f, path) for f in ("NFC", "NFD"))])
        found = (form for form in forms if os.path.isfile(os.path.join(folder.path, form)))
        return next(found, path) if len(forms) > 1 else path


def _folders(location: Location, root: PathLike | None, suffix: str) -> list[_Folder]:
    """Returns the places in which to look for the images, the likeliest first."""
    beside = location.parent
    folders = [beside, beside / os.path.splitext(location.name)[0], beside / "images"]
    if root is not None:
        folders = [location.elsewhere(os.fsdecode(root))]
    elif not location.is_remote:
        folders += [Location.of(""), beside.parent, beside.parent / "images"]
    found = [_Folder(folder, suffix, leading) for leading in ("", "/") for folder in folders]
    return [*found, _Folder(None, suffix)]

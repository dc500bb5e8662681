"""Image files that a list or a table names: the folder that they start from, and their source."""

import dataclasses
import os
import re
import string
import unicodedata
from collections.abc import Iterator, Sequence
from itertools import chain, islice
from typing import Any, Literal, Protocol

import numpy as np
from numpy.typing import NDArray

from stoker._base.errors import unreadable
from stoker._base.strings import Rows, Strings
from stoker._base.urls import protocol_of, unsigned
from stoker._sources import splits
from stoker._sources.containers.container import Column, Container, taken
from stoker._sources.containers.spans import Contents, LooseFiles
from stoker._sources.folders.layout import is_image
from stoker._sources.stored import FilePath, FileSource, StoredDataset
from stoker._sources.tables import columns
from stoker._sources.tables.columns import StatesSizes, Table
from stoker._sources.targets import Selected
from stoker._storage.location import Location
from stoker._storage.patterns import PathLike

_CHUNK = 4096
_PROBES = 16
_FORMS: tuple[Literal["NFC"], Literal["NFD"]] = ("NFC", "NFD")
_URL = r"(https?|s3|gs)://\S+"
is_url = re.compile(_URL, re.IGNORECASE).fullmatch
_is_encoded_url = re.compile(_URL.encode(), re.IGNORECASE).fullmatch


class Paths(Protocol):
    """The paths of a dataset's images, such as `Strings`."""

    def __len__(self) -> int: ...

    def take(self, rows: Rows) -> list[bytes]: ...


@dataclasses.dataclass(frozen=True)
class Picked:
    """Some of a column's paths, with an ending added to each. None stands for all rows."""

    paths: Strings
    rows: NDArray[np.int64] | None
    suffix: bytes = b""

    def __len__(self) -> int:
        return len(self.paths if self.rows is None else self.rows)

    def take(self, rows: Rows) -> list[bytes]:
        paths = self.paths.take(
            rows if self.rows is None else self.rows[np.asarray(rows, np.int64)]
        )
        return [path + self.suffix for path in paths] if self.suffix else paths


class FileList(StatesSizes, FileSource, StoredDataset):
    """Local image files, each with a target."""

    def __init__(self, root: str, paths: Paths, targets: Column, classes: list[str]) -> None:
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


class RemoteList(StatesSizes, Container):
    """Image files on a server or in an archive, each with a target."""


def listed_source(
    place: Location, folder: Location | None, paths: Paths, targets: Column, classes: list[str]
) -> FileList | RemoteList:
    """Returns the source for paths from a folder, or for URLs if there is no folder."""
    if folder and not folder.is_remote:
        return FileList(folder.path, paths, targets, classes)
    if isinstance(paths, Picked) and paths.rows is None and not paths.suffix:
        paths = paths.paths
    names = paths if isinstance(paths, Strings) else Strings.of(_each(paths))
    every = np.arange(len(names), dtype=np.int32)
    if folder:
        files = LooseFiles(folder.storage, folder.path, names)
        contents = Contents.of_loose_files(f"{str(folder).rstrip('/')}/", files, every)
    else:
        files = LooseFiles(place.storage_for(_with_new_origins(names)), "", names)
        contents = Contents.of_loose_files("", files, every)
        if b"?" in names.data or b"@" in names.data:
            shown = Strings.of(unsigned(os.fsdecode(url)) for url in _each(names))
            contents = dataclasses.replace(contents, names=shown)
    return RemoteList(place, contents, targets, classes, remark="from a list")


def folder_of(paths: Strings, start: Location) -> Location:
    """Returns the folder that a stored state knows the paths from, so that they can be moved.

    That is `start` for relative paths. For absolute ones it is the folder that they share, since
    the working directory means nothing to them.
    """
    rows = np.flatnonzero(paths.starts[1:] > paths.starts[:-1])
    if start.is_remote or not len(rows) or np.count_nonzero(paths.start_with(b"/")) < len(rows):
        return start
    some = paths.take(rows[np.linspace(0, len(rows) - 1, _PROBES, dtype=np.int64)])
    return Location.of(os.fsdecode(os.path.commonpath(list(map(os.path.dirname, some)))))


def are_urls(paths: Strings | Picked) -> NDArray[np.bool_]:
    if isinstance(paths, Picked):
        found = are_urls(paths.paths)
        return found if paths.rows is None else found[paths.rows]
    found = np.zeros(len(paths), bool)
    if not any(space in paths.data for space in string.whitespace.encode()):
        found = paths.start_with(b"https://") | paths.start_with(b"http://")
        found |= paths.start_with(b"s3://") | paths.start_with(b"gs://")
    rest = np.flatnonzero(~found)
    found[rest] = np.fromiter(map(bool, map(_is_encoded_url, _each(Picked(paths, rest)))), bool)
    return found


def _with_new_origins(urls: Strings) -> Iterator[str]:
    """Yields the first URL, and then those that are not on its server or in its bucket."""
    for first in urls.take(range(min(len(urls), 1))):
        yield os.fsdecode(first)
        origin = b"/".join(first.split(b"/")[:3]) + b"/"
        yield from map(os.fsdecode, _each(Picked(urls, np.flatnonzero(~urls.start_with(origin)))))


def _has_padding(paths: Strings) -> bool:
    """Whether any path starts or ends with white space."""
    spaces = [space for space in string.whitespace.encode() if space in paths.data]
    data = np.frombuffer(paths.data, np.uint8)
    edges = (data.take(paths.starts - back, mode="clip") for back in (0, 1))
    return bool(spaces) and any(np.isin(edge, spaces).any() for edge in edges)


def _chunks(paths: Paths) -> Iterator[list[bytes]]:
    for start in range(0, len(paths), _CHUNK):
        yield paths.take(np.arange(start, min(start + _CHUNK, len(paths))))


def _each(paths: Paths) -> Iterator[bytes]:
    return chain.from_iterable(_chunks(paths))


@dataclasses.dataclass
class Root:
    """A folder from which the listed paths may start. Without a location, they are URLs."""

    location: Location | None
    suffix: str
    leading: str = ""  # "/" for paths that only look absolute, as those of Places365 do
    _answers: dict[str, bool] = dataclasses.field(default_factory=dict)

    @classmethod
    def all_of(cls, folders: Sequence[Location], suffix: str) -> list["Root"]:
        """Returns the ways in which paths may be meant, the likeliest first."""
        found = [cls(folder, suffix, leading) for leading in ("", "/") for folder in folders]
        return [*found, cls(None, suffix)]

    @classmethod
    def near(cls, file: Location, root: PathLike | None, suffix: str) -> list["Root"]:
        """Returns the places in which to look for the images that a file lists."""
        beside = file.parent
        folders = [beside, beside / os.path.splitext(file.name)[0], beside / "images"]
        if root is not None:
            folders = [file.elsewhere(os.fsdecode(root))]
        elif not file.is_remote:
            folders += [Location.of(""), beside.parent, beside.parent / "images"]
        return cls.all_of(folders, suffix)

    def __call__(self, cell: str) -> bool:
        """Whether the cell names a file here."""
        if not self.location or protocol_of(cell):
            return not self.location and bool(is_url(cell.strip()))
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
            if self._needs_respelling(os.fsencode("".join(chunk))):
                yield list(map(self._path, chunk))
            else:
                yield [cell + self.suffix for cell in chunk] if self.suffix else chunk

    def respelt(self, cells: Strings) -> Strings:
        """Returns the paths that cells stand for, without the suffix."""
        if not (self._needs_respelling(cells.data) or _has_padding(cells)):
            return cells
        return Strings.of(chain.from_iterable(map(self._respelt, _chunks(cells))))

    def _respelt(self, cells: list[bytes]) -> list[bytes]:
        """Only the few cells that need it take the slow way."""
        text = os.fsdecode(b"/".join(cells))
        has_one_form = all(unicodedata.is_normalized(form, text) for form in _FORMS)
        are_plain = not self.leading and "\\" not in text
        return [
            cell.removeprefix(b"./")
            if are_plain and (has_one_form or cell.isascii()) and cell == cell.strip()
            else os.fsencode(self._path(os.fsdecode(cell)).removesuffix(self.suffix))
            for cell in cells
        ]

    def _needs_respelling(self, text: bytes) -> bool:
        return bool(self.leading) or not text.isascii() or b"\\" in text or b"./" in text

    def _check(self, table: Table, first: int, cells: list[str]) -> None:
        if not all(matches := cells if self.location else list(map(is_url, cells))):
            row = table.row_name(first + list(map(bool, matches)).index(False))
            what = "file" if self.location else "http, https, s3 or gs URL, as the others do"
            raise unreadable(table.place, f"{row} names no {what}")

    def _path(self, cell: str) -> str:
        path = cell.replace("\\", "/").removeprefix("./").lstrip(self.leading) + self.suffix
        folder = self.location if self.location and not self.location.is_remote else None
        is_padded = (bare := cell.strip(string.whitespace)) != cell
        if is_padded and not (folder and os.path.isfile(os.path.join(folder.path, path))):
            return self._path(bare)
        if path.isascii() or not folder:
            return path
        # macOS stores an accent apart from its letter, and the files or the list may be from there.
        forms = dict.fromkeys([path, *(unicodedata.normalize(f, path) for f in _FORMS)])
        found = (form for form in forms if os.path.isfile(os.path.join(folder.path, form)))
        return next(found, path) if len(forms) > 1 else path

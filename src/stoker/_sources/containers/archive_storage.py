"""Presents zip and tar files as folders, so that the label files inside them can be read.

A path is the archive's own with a member's after it, as in `archive:///data/train.zip/labels.csv`.
Paths beside the archive lead to what is really there, which is how the other splits are found.
"""

import io
import os
import posixpath
from collections.abc import Callable
from dataclasses import replace
from functools import cache, cached_property
from itertools import takewhile
from typing import IO

from stoker._base import limits
from stoker._base.errors import NoImagesError, printable, unreadable
from stoker._sources.containers import archives
from stoker._sources.containers.spans import BARE, Contents, LooseFiles, unframed
from stoker._sources.folders import trees
from stoker._storage.cache.tables import Table
from stoker._storage.location import Location
from stoker._storage.storage import Blob, Entry

_PROTOCOL = "archive://"
# The start of a compressed member comes from this many bytes more than twice its length.
_HEADER_AND_BLOCK = 2 << 20

# Gives an archive's tree, and the spans of all its members in the order of the tree's rows.
Scanner = Callable[[Location], tuple[Table, Contents]]


class Members:
    """The files and folders of one archive."""

    def __init__(self, archive: Location, scanner: Scanner) -> None:
        self.archive = archive
        self._tree, self.contents = scanner(archive)
        if "directories" not in self._tree:
            raise NoImagesError(f"{printable(archive)}: expected folders; found a shard")
        self.directories = trees.directories_of(self._tree)

    @cached_property
    def rows(self) -> dict[str, int]:
        names = self.contents.names
        return {name: row for row, name in enumerate(names.texts(range(len(names))))}

    def images_in(self, folder: str) -> list[str]:
        paths = self.contents.names.texts(trees.rows_in(self._tree, folder))
        return [path.rpartition("/")[2] for path in paths]

    def stat(self, name: str) -> Entry | None:
        if name in self.directories:
            return Entry("", is_folder=True)
        if (row := self.rows.get(name)) is None:
            return None
        return Entry("", False, int(self.contents.spans[row]["size"]), self.archive.blob.version)

    def entries(self, folder: str) -> list[Entry]:
        """Lists the folders and the possible label files, since nothing looks for the rest."""
        directory = self.directories[folder]
        folders = [Entry(name, is_folder=True) for name in directory.folders]
        return folders + [Entry(name, is_folder=False) for name in directory.label_files]

    def read(self, name: str, offset: int, end: int) -> bytes:
        span, blob = self.contents.spans[self.rows[name]], self.contents.blobs[0]
        start, length = int(span["offset"]), int(span["length"])
        if span["framing"] == BARE:
            return blob.read(start + offset, end - offset)
        limits.Unpacking(length).check(end)
        if end == span["size"]:
            return unframed(blob.read(start, length), span, self.archive)[offset:]
        data = blob.read(start, min(length, 2 * end + _HEADER_AND_BLOCK))
        return archives.zip_member(data, end)[offset:]


class ArchiveStorage:
    """The storage of an archive's members. Other archives with the same ending are folders too."""

    def __init__(self, archive: Location, scanner: Scanner) -> None:
        self._archive = archive
        self._parts = os.path.normpath(str(archive).rpartition("://")[2]).split("/")
        self._ending = os.path.splitext(archive.name)[1]
        self._members = cache(lambda place: Members(place, scanner))
        self._child = cache(Location.__truediv__)
        self._parent = cache(lambda place: place.parent)

    @property
    def root(self) -> Location:
        return Location(self, _PROTOCOL + "/".join(self._parts))

    def members(self, path: str) -> Members:
        return self._members(self._resolve(path)[0])

    def stat(self, path: str) -> Entry | None:
        place, name = self._resolve(path)
        if not self._is_archive(place):
            return None if name else place.entry and place.entry._replace(has_ranges=True)
        return self._members(place).stat(name) if name else Entry("", is_folder=True)

    def entries(self, path: str, most: int | None = None) -> list[Entry]:
        place, name = self._resolve(path)
        if self._is_archive(place):
            return self._members(place).entries(name)
        children = place.children(most)
        return [Entry(c.name, c.is_folder or self._is_archive(c)) for c in children]

    def join(self, path: str, name: str) -> str:
        return f"{path.removesuffix('/')}/{name}"

    def read(self, blob: Blob, offset: int, length: int) -> bytes:
        place, name = self._resolve(blob.path)
        if not name:
            return place.blob.read(offset, length)
        return self._members(place).read(name, offset, blob.size if length < 0 else offset + length)

    def open(self, blob: Blob) -> IO[bytes]:
        return io.BytesIO(blob.read())

    def contents_of(self, files: LooseFiles, rows: list[int]) -> Contents:
        """Returns the spans of the members that a label file names."""
        place, folder = self._resolve(files.folder or self.root.path)
        members = self._members(place if self._is_archive(place) else self._archive)
        names = [posixpath.normpath(f"{folder}/{n}".lstrip("/")) for n in files.names.texts(rows)]
        if missing := [name for name in names if name not in members.rows]:
            raise unreadable(members.archive, f"it lacks the listed file {printable(missing[0])}")
        spans = members.contents.spans[[members.rows[name] for name in names]]
        return replace(members.contents, spans=spans)

    def _is_archive(self, place: Location) -> bool:
        return place.name.endswith(self._ending) and place.is_file

    def _resolve(self, path: str) -> tuple[Location, str]:
        """Returns the real file or folder that a path leads to, and the rest of the path."""
        parts = posixpath.normpath(path.removeprefix(_PROTOCOL)).split("/")
        shared, place = sum(takewhile(bool, map(str.__eq__, parts, self._parts))), self._archive
        for _ in self._parts[shared:]:
            place = self._parent(place)
        rest = parts[shared:]
        while rest and not place.is_file:
            place = self._child(place, rest.pop(0))
        return place, "/".join(rest)

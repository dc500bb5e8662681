"""One view of a local folder, a remote folder and an archive, for the formats that are trees."""

import os
import posixpath
import time
from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import replace
from functools import cached_property

import numpy as np

from stoker._base.errors import reading
from stoker._base.strings import Strings
from stoker._sources import splits
from stoker._sources.containers.archive_storage import ArchiveStorage
from stoker._sources.containers.spans import Contents, LooseFiles
from stoker._sources.folders import trees
from stoker._sources.folders.layout import Directory, sort_out
from stoker._sources.folders.listing import Lister
from stoker._storage.local import read_file, seconds_to_settle, version_of
from stoker._storage.location import Location, is_hidden
from stoker._storage.remote import RemoteStorage
from stoker._storage.storage import Blob


class Folders(ABC):
    """The folders of a tree, and the names of their images. Paths start from `root`."""

    root: Location

    @abstractmethod
    def scan(self, folder: str) -> Directory: ...

    @abstractmethod
    def images_in(self, folder: str) -> list[str]: ...

    def is_wrapper(self, folder: str) -> bool:
        """Whether a folder that is alone only wraps the data, as is usual in an archive."""
        return False


class FileTree(Folders):
    """A tree whose other files can be listed and read too."""

    @abstractmethod
    def has_folder(self, path: str) -> bool: ...

    @abstractmethod
    def files_in(self, folder: str, ending: str | tuple[str, ...]) -> list[str]:
        """Lists the files whose names have this ending, in any case. Hidden ones are left out."""

    @abstractmethod
    def versions(self, paths: Sequence[str]) -> list[str]:
        """Returns text for each file that changes with its content. It is empty if unknown."""

    @abstractmethod
    def read(self, path: str) -> bytes: ...

    def place(self, path: str) -> str:
        """Returns the whole path or URL, for messages."""
        return posixpath.join(str(self.root), path) if path else str(self.root)


class LocalTree(FileTree):
    def __init__(self, root: Location, split: str | None) -> None:
        self.root = root
        self.lister = Lister(root.path, split)

    def scan(self, folder: str) -> Directory:
        return self.lister.scan(folder)

    def images_in(self, folder: str) -> list[str]:
        self.scan(folder)
        return self.lister.images_in(folder)

    def has_folder(self, path: str) -> bool:
        return os.path.isdir(self.place(path))

    def files_in(self, folder: str, ending: str | tuple[str, ...]) -> list[str]:
        with reading(self.place(folder)):
            return _with_ending(os.listdir(self.place(folder)), ending)

    def versions(self, paths: Sequence[str]) -> list[str]:
        prefix, versions, newest = os.path.join(self.root.path, ""), [], None
        for path in paths:
            try:
                status = os.stat(prefix + path)
            except OSError:  # Reading the file will say what is wrong.
                versions.append("")
                continue
            versions.append(version_of(status))
            newest = status if newest is None or status.st_ctime > newest.st_ctime else newest
        time.sleep(seconds_to_settle(newest) if newest else 0)
        return versions

    def read(self, path: str) -> bytes:
        return read_file(self.place(path))

    def place(self, path: str) -> str:
        return os.path.join(self.root.path, path) if path else self.root.path


class ListedTree(FileTree):
    """A tree that is known from one flat list of all its files."""

    _directories: dict[str, Directory]

    @property
    @abstractmethod
    def _rows(self) -> dict[str, int]:
        """The row of each path in that list."""

    @abstractmethod
    def contents(self, paths: Sequence[str]) -> Contents:
        """Returns some files as the samples of a container."""

    def scan(self, folder: str) -> Directory:
        return self._directories[folder]

    def has_folder(self, path: str) -> bool:
        return path in self._directories

    def files_in(self, folder: str, ending: str | tuple[str, ...]) -> list[str]:
        return _with_ending(self._names_by_folder.get(folder, []), ending)

    @cached_property
    def _names_by_folder(self) -> dict[str, list[str]]:
        found: dict[str, list[str]] = {}
        for path in self._rows:
            folder, _, name = path.rpartition("/")
            found.setdefault(folder, []).append(name)
        return found


class RemoteTree(ListedTree):
    def __init__(self, root: Location, storage: RemoteStorage) -> None:
        self.root = root
        self._storage = storage
        with reading(root):
            self.entries = storage.walk(root.path)
            self.index = trees.index_tree([entry.name for entry in self.entries])
        self._directories = trees.directories_of(self.index)

    def images_in(self, folder: str) -> list[str]:
        rows = trees.rows_in(self.index, folder)
        return [self.entries[row].name.rpartition("/")[2] for row in rows]

    def versions(self, paths: Sequence[str]) -> list[str]:
        return [self.entries[self._rows[path]].version for path in paths]

    def read(self, path: str) -> bytes:
        entry = self.entries[self._rows[path]]
        url = self._storage.join(self.root.path, path)
        return Blob(self._storage, url, entry.size, entry.version).read()

    def contents(self, paths: Sequence[str]) -> Contents:
        return self.contents_below("", [self._rows[path] for path in paths])

    def contents_below(self, top: str, rows: Sequence[int]) -> Contents:
        """Returns some of `entries` as samples that are named by their paths from a folder."""
        folder, chosen = self.root / top if top else self.root, [self.entries[i] for i in rows]
        files = LooseFiles(
            self._storage,
            folder.path,
            Strings.of(entry.name.removeprefix(top).lstrip("/") for entry in chosen),
            np.array([entry.size for entry in chosen], np.int64),
            Strings.of(entry.version for entry in chosen),
        )
        prefix = f"{str(folder).rstrip('/')}/"
        return Contents.of_loose_files(prefix, files, np.arange(len(chosen)))

    @cached_property
    def _rows(self) -> dict[str, int]:
        return {entry.name: row for row, entry in enumerate(self.entries)}


class ArchiveTree(ListedTree):
    def __init__(self, root: Location, storage: ArchiveStorage) -> None:
        self.root = root
        self.members = storage.members(root.path)
        self._directories = self.members.directories

    def images_in(self, folder: str) -> list[str]:
        return self.members.images_in(folder)

    def is_wrapper(self, folder: str) -> bool:
        here = self.scan(folder)
        return bool(here.folders or here.label_files or splits.word_in(folder))

    def versions(self, paths: Sequence[str]) -> list[str]:
        return [self.members.archive.blob.version] * len(paths)

    def read(self, path: str) -> bytes:
        return (self.root / path).read()

    def contents(self, paths: Sequence[str]) -> Contents:
        contents = self.members.contents
        return replace(contents, spans=contents.spans[[self._rows[path] for path in paths]])

    def place(self, path: str) -> str:
        return f"{self.members.archive}/{path}".removesuffix("/")

    @property
    def _rows(self) -> dict[str, int]:
        return self.members.rows


class ListedOnDemand(Folders):
    """Lists a remote tree folder by folder, which finds its classes sooner than listing it all."""

    def __init__(self, root: Location) -> None:
        self.root = root
        self._listed: dict[str, tuple[Directory, list[str]]] = {}

    def scan(self, folder: str) -> Directory:
        return self._listing(folder)[0]

    def images_in(self, folder: str) -> list[str]:
        return self._listing(folder)[1]

    def _listing(self, folder: str) -> tuple[Directory, list[str]]:
        if folder not in self._listed:
            children = (self.root / folder if folder else self.root).children()
            folders = [child.name for child in children if child.is_folder]
            files = [child.name for child in children if not child.is_folder]
            self._listed[folder] = sort_out(folders, files)
        return self._listed[folder]


def tree_at(root: Location, split: str | None = None) -> FileTree:
    """Returns the tree of a folder, or of an archive's root. Each split has a saved listing."""
    if isinstance(root.storage, ArchiveStorage):
        return ArchiveTree(root, root.storage)
    if isinstance(root.storage, RemoteStorage):
        return RemoteTree(root, root.storage)
    return LocalTree(root, split)


def _with_ending(names: list[str], ending: str | tuple[str, ...]) -> list[str]:
    return sorted(name for name in names if name.lower().endswith(ending) and not is_hidden(name))

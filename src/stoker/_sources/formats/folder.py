"""A folder of class folders, or a flat folder of images."""

import os
from collections.abc import Sequence
from typing import Any

import numpy as np

from stoker._base.errors import NoImagesError, printable, reading
from stoker._base.strings import Strings
from stoker._sources import trees
from stoker._sources.classes import Classes
from stoker._sources.container import Container
from stoker._sources.layout import EXPECTED, lay_out
from stoker._sources.listing import Lister
from stoker._sources.spans import Contents, LooseFiles
from stoker._sources.stored import FilePath, FileSource, StoredDataset
from stoker._storage.location import Location
from stoker._storage.remote import RemoteStorage


class Folder(FileSource, StoredDataset):
    """Has the classes and the sample order of torchvision's ImageFolder, less hidden files.

    In a flat folder there are no classes, and every label is -1.
    """

    def __init__(self, root: str, **options: Any) -> None:
        lister = Lister(root, options.get("split"))
        layout = lay_out(root, lister.scan, **options)
        lister.save()
        self.root = os.path.join(root, layout.top) if layout.top else root
        self.classes = layout.classes
        self.hidden = layout.hidden  # how many files and folders were ignored
        self._remark = layout.remark()
        paths = [path for path, _ in layout.folders]
        self._prefixes = [os.fsencode(os.path.join(root, path, "")) for path in paths]
        self._labels = [label for _, label in layout.folders]
        self._names = list(map(lister.names, paths))
        self._firsts = np.cumsum([0, *(len(names.ends) for names in self._names)])

    def __len__(self) -> int:
        return int(self._firsts[-1])

    def locate(self, rows: Sequence[int]) -> tuple[list[FilePath], list[Any]]:
        folders = np.searchsorted(self._firsts, rows, side="right") - 1
        pairs = zip(folders.tolist(), (rows - self._firsts[folders]).tolist(), strict=True)
        paths: list[FilePath] = [self._prefixes[f] + self._names[f].at(row) for f, row in pairs]
        return paths, [self._labels[folder] for folder in folders.tolist()]

    def remark(self) -> str:
        return self._remark


def detect(location: Location) -> bool:
    return location.is_folder and location.members is None


def open(
    location: Location,
    *,
    split: str | None = None,
    classes: Classes | None = None,
    numbered: bool | None = None,
) -> Folder | Container:
    if not detect(location):
        found = (
            "files" if location.members else "a file" if location.entry else "nothing at that path"
        )
        raise NoImagesError(
            f"{printable(location)}: expected a folder of {EXPECTED}; found {found}"
        )
    options = {"split": split, "classes": classes, "numbered": numbered}
    if isinstance(location.storage, RemoteStorage):
        return _remote_folder(location, location.storage, options)
    return Folder(location.path, **options)


def _remote_folder(location: Location, storage: RemoteStorage, options: Any) -> Container:
    with reading(location):
        entries = storage.walk(location.path)
        tree = trees.index_tree([entry.name for entry in entries])
    rows, labels, layout = trees.choose(location, tree, unwrap=False, **options)
    top, chosen = location / layout.top if layout.top else location, [entries[i] for i in rows]
    files = LooseFiles(
        storage,
        top.path,
        Strings.of(entry.name.removeprefix(layout.top).lstrip("/") for entry in chosen),
        np.array([entry.size for entry in chosen], np.int64),
        Strings.of(entry.version for entry in chosen),
    )
    contents = Contents.of_loose_files(f"{str(top).rstrip('/')}/", files, np.arange(len(chosen)))
    return Container(top, contents, labels, layout.classes, remark=layout.remark())

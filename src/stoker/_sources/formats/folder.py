"""A folder of class folders, a flat folder of images, or a folder that has a label file."""

import inspect
import os
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import cache, partial
from typing import Any, NamedTuple

import numpy as np

from stoker._base.errors import DataError, NoImagesError, SeveralSplits, printable, reading
from stoker._base.strings import Strings
from stoker._sources import label_files, layout, splits, trees
from stoker._sources.classes import Classes, shared
from stoker._sources.container import Container
from stoker._sources.formats import coco, file_list
from stoker._sources.label_files import ImageNames, LabelFile
from stoker._sources.layout import Descent, LabelSource, Layout, Numbered, Scan, TreeOptions
from stoker._sources.listing import Lister
from stoker._sources.spans import Contents, LooseFiles
from stoker._sources.splits import Splits
from stoker._sources.stored import FilePath, FileSource, StoredDataset
from stoker._storage.location import Location
from stoker._storage.remote import RemoteStorage

_READERS: dict[str, Callable[..., Any]] = {"list": file_list.open, "coco": coco.open}


class Folder(FileSource, StoredDataset):
    """Local class folders, in the sample order of torchvision's ImageFolder.

    A flat folder has no classes, and every label is -1.
    """

    def __init__(self, root: str, lister: Lister, found: Layout) -> None:
        self.root = os.path.join(root, found.top) if found.top else root
        self.classes = found.classes
        self.hidden = found.hidden  # how many files and folders were ignored
        self._remark = found.remark()
        paths = [path for path, _ in found.folders]
        self._prefixes = [os.fsencode(os.path.join(root, path, "")) for path in paths]
        self._labels = [label for _, label in found.folders]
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


class _Tree(NamedTuple):
    """A local or a remote folder, and how to make a source of some of its images."""

    root: Location
    scan: Scan
    images_in: ImageNames
    source: Callable[[Layout], Folder | Container]


def detect(location: Location) -> bool:
    return location.is_folder and location.members is None


def open(
    location: Location,
    *,
    split: str | None = None,
    classes: Classes | None = None,
    numbered: Numbered = None,
    labels: LabelSource = None,
    **reader_options: Any,
) -> Any:
    """Opens a folder. `reader_options` are for the format of its label file, if it has one."""
    if not detect(location):
        found = (
            "files" if location.members else "a file" if location.entry else "nothing at that path"
        )
        raise NoImagesError(
            f"{printable(location)}: expected a folder of {layout.EXPECTED}; found {found}"
        )
    options, place = TreeOptions(split, classes, numbered, labels), str(location)
    tree = _tree(location, split)
    descent = layout.descend(place, tree.scan, options)
    others = partial(_other_splits, tree, descent, options)
    keypoints = bool(reader_options.get("keypoints"))
    if file := label_files.find(location, tree.scan, tree.images_in, descent, options, keypoints):
        options.check_no_folders_needed(file.location)
        _check_options(location, reader_options, file.format)
        return _through_label_file(file, classes, reader_options, others)
    _check_options(location, reader_options, None)
    arranged = layout.lay_out(place, tree.scan, descent, options, partial(others, reader_options))
    folder = location, tree.images_in
    label_files.check_none_is_ignored(place, tree.scan, descent, arranged, options, folder)
    return tree.source(arranged)


def _check_options(location: Location, given: dict[str, Any], format: str | None) -> None:
    known = ["split", "classes", "numbered", "labels"]
    known += list(inspect.signature(_READERS[format]).parameters)[1:] if format else []
    if unknown := [name for name in given if name not in known]:
        raise TypeError(
            f"{printable(location)} has the format {format or 'folder'!r}, which has no option "
            f"{unknown[0]!r}; it takes {', '.join(dict.fromkeys(known))}"
        )


def _through_label_file(
    file: LabelFile,
    classes: Classes | None,
    reader_options: dict[str, Any],
    other_splits: Callable[[None], Splits[Callable[[], list[str]]]],
) -> Any:
    source = _read(file, reader_options | {"classes": classes})
    if file.format == "coco" or classes is not None or all(map(str.isdigit, source.classes)):
        return source
    # The list's reader knows of other lists. Other splits may have class folders instead.
    others = other_splits(None)
    if any(read() for read in others.others.values()):
        names = shared(file.location, source.classes, others, lambda read: read())
        if names != source.classes:
            return _read(file, reader_options | {"classes": names})
    return source


def _read(file: LabelFile, options: dict[str, Any]) -> Any:
    implied = file.options
    if "target" in options:  # What an exporter's file needs applies to its usual target only.
        implied = {name: value for name, value in implied.items() if name != "multi_label"}
    try:
        source = _READERS[file.format](file.location, **implied | options)
    except DataError as error:
        if not isinstance(error, SeveralSplits):
            error.args = (f"{error} (labels='folders' or labels='none' would ignore this file)",)
        raise
    return source.within(file.within) if file.within else source


def _other_splits(
    tree: _Tree, descent: Descent, options: TreeOptions, list_options: dict[str, Any] | None
) -> Splits[Callable[[], list[str]]]:
    """Finds the other splits, in the tree or beside it.

    Those that have a list of labels are read with `list_options`, or are passed over if it is None.
    """
    options = replace(options, split=None)

    def classes_in(split: str, other: Callable[[], _Tree], start: str) -> list[str]:
        root, scan, images_in, _ = other()
        way = layout.descend(split, scan, options, start)
        if (file := label_files.find(root, scan, images_in, way, options)) is None:
            return layout.classes_of_split(split, scan, options, start)
        if file.format == "coco" or list_options is None:
            return []
        return [name for name in _read(file, list_options).classes if not name.isdigit()]

    readers: dict[str, Callable[[], list[str]]] = {}
    if descent.outer:
        inside = layout.split_folders(tree.scan, descent)
        for name, path in inside.others.items():
            readers[name] = cache(partial(classes_in, name, lambda: tree, path))
        return Splits(inside.own, readers)
    for name, other in (beside := splits.siblings(tree.root)).others.items():
        is_large = splits.kind_in(name) == "train" and other.is_remote
        make = partial(_listed_on_demand, other) if is_large else partial(_tree, other, None)
        readers[name] = cache(partial(classes_in, name, make, ""))
    return Splits(beside.own, readers)


def _tree(location: Location, split: str | None) -> _Tree:
    if isinstance(location.storage, RemoteStorage):
        return _remote_tree(location, location.storage)
    lister = Lister(location.path, split)

    def source(found: Layout) -> Folder:
        lister.save()
        return Folder(location.path, lister, found)

    return _Tree(location, lister.scan, lister.images_in, source)


def _remote_tree(location: Location, storage: RemoteStorage) -> _Tree:
    with reading(location):
        entries = storage.walk(location.path)
        tree = trees.index_tree([entry.name for entry in entries])

    def images_in(folder: str) -> list[str]:
        return [entries[row].name.rpartition("/")[2] for row in trees.rows_in(tree, folder)]

    def source(found: Layout) -> Container:
        rows, labels, _ = trees.samples_of(tree, found)
        top, chosen = location / found.top if found.top else location, [entries[i] for i in rows]
        files = LooseFiles(
            storage,
            top.path,
            Strings.of(entry.name.removeprefix(found.top).lstrip("/") for entry in chosen),
            np.array([entry.size for entry in chosen], np.int64),
            Strings.of(entry.version for entry in chosen),
        )
        prefix = f"{str(top).rstrip('/')}/"
        contents = Contents.of_loose_files(prefix, files, np.arange(len(chosen)))
        return Container(top, contents, labels, found.classes, remark=found.remark())

    return _Tree(location, trees.scanner(tree), images_in, source)


def _listed_on_demand(location: Location) -> _Tree:
    """Lists a remote training split folder by folder, which finds its classes sooner."""

    @cache
    def listed(path: str) -> tuple[layout.Directory, list[str]]:
        children = (location / path if path else location).children()
        folders = [child.name for child in children if child.is_folder]
        return layout.sort_out(folders, [child.name for child in children if not child.is_folder])

    def source(found: Layout) -> Folder | Container:
        return _tree(location, None).source(found)

    return _Tree(location, lambda path: listed(path)[0], lambda path: listed(path)[1], source)

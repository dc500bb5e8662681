"""Trees of folders inside something that has only a flat list of paths: an archive, or a bucket."""

import posixpath
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace
from functools import cache, partial
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from stoker._base import limits
from stoker._base.errors import printable, unreadable
from stoker._sources import splits
from stoker._sources.classes import Labels, shared
from stoker._sources.folders import label_files, layout
from stoker._sources.folders.layout import Directory, Layout, Scan, TreeOptions, sort_out
from stoker._sources.splits import Splits
from stoker._storage.cache.tables import Table

# Gives the trees of the splits in other archives. Each is a function that reads one.
OtherTrees = Callable[[], Splits[Callable[[], Table | None]]]


class Chosen(NamedTuple):
    """The samples of a tree."""

    rows: NDArray[np.int64]  # in the list of paths
    labels: Labels
    layout: Layout

    def wanted(self, options: TreeOptions, paths_of: Callable[[Any], Iterable[str]]) -> "Chosen":
        """Keeps the samples that `extensions=` allows. `paths_of` gives the paths of some rows."""
        if options.extensions is None:
            return self
        kept = np.flatnonzero(list(map(options.is_wanted, paths_of(self.rows))))
        return Chosen(self.rows[kept], self.labels[kept], self.layout)


class Branch(NamedTuple):
    """A folder of one tree that becomes a part of another."""

    tree: Table
    top: str
    name: str  # of the folder that it becomes; empty for the root
    first_row: int  # of its tree, among the paths of all trees


def index_tree(paths: Sequence[str]) -> Table:
    """Arranges paths as a tree. A folder's ends in a slash. Of equal paths, the last counts."""
    files: defaultdict[str, dict[str, int]] = defaultdict(dict)
    for row, path in enumerate(paths):
        folder, _, name = path.rpartition("/")
        files[folder][name] = row
    folders: defaultdict[str, set[str]] = defaultdict(set, {"": set()})
    deepest = limits.nesting()
    for folder in list(files):
        if folder.count("/") >= deepest:
            raise limits.too_deep("folders")
        while folder:
            folder, _, name = folder.rpartition("/")
            folders[folder].add(name)
    order: list[int] = []
    directories = {}
    for folder in sorted(files.keys() | folders.keys()):
        directory, images = sort_out(folders[folder], filter(None, files[folder]))
        directories[folder] = len(order), directory
        order += map(files[folder].__getitem__, images)
    return {"order": np.array(order, np.int64), "directories": directories}


def directories_of(tree: Table) -> dict[str, Directory]:
    return {path: Directory(*fields) for path, (_, fields) in tree["directories"].items()}


def scanner(tree: Table) -> Scan:
    return directories_of(tree).__getitem__


def rows_in(tree: Table, folder: str) -> NDArray[np.int64]:
    """Returns the rows of one folder's images, in order."""
    first, fields = tree["directories"][folder]
    rows: NDArray[np.int64] = tree["order"][first : first + Directory(*fields).images]
    return rows


def merged(branches: Sequence[Branch]) -> Table:
    """Joins trees. Folders with one path become one folder, and files with one path all stay."""
    found: defaultdict[str, list[tuple[Directory, Any]]] = defaultdict(list)
    for tree, top, name, first_row in branches:
        if name:
            found[""].append((sort_out([name], [])[0], tree["order"][:0]))
        for path, directory in directories_of(tree).items():
            if not top or f"{path}/".startswith(f"{top}/"):
                new = posixpath.join(name, path[len(top) :].lstrip("/")).rstrip("/")
                found[new].append((directory, rows_in(tree, path) + first_row))
    directories, first = {}, 0
    for path, parts in found.items():
        directories[path] = first, (whole := _joined([directory for directory, _ in parts]))
        first += whole.images
    order = np.concatenate([rows for parts in found.values() for _, rows in parts])
    return {"order": order, "directories": directories}


def _joined(parts: list[Directory]) -> Directory:
    return Directory(
        sorted({name for part in parts for name in part.folders}),
        sum(part.images for part in parts),
        [name for part in parts for name in part.examples],
        sum(part.hidden for part in parts),
        dict(sum((Counter(part.other_files) for part in parts), Counter[str]())),
        sorted({name for part in parts for name in part.label_files}),
        max(part.sidecar for part in parts),
    )


def choose(
    place: object,
    tree: Table,
    options: TreeOptions,
    other_trees: OtherTrees,
    files: label_files.Files | None = None,
) -> Chosen:
    """Returns the samples of an archive's tree, labelled under the class map of all splits."""
    scan = scanner(tree)

    @cache
    def in_other_archives() -> Splits[Callable[[], list[str]]]:
        found = other_trees()
        readers = {n: partial(_classes_in, n, t, options) for n, t in found.others.items()}
        return Splits(found.own, {name: cache(read) for name, read in readers.items()})

    def is_wrapper(path: str) -> bool:
        """An archive's only folder is a class just if another split has that class."""
        name = posixpath.basename(path)
        if scan(path).folders or splits.kind_of(name) or options.labels == "none":
            return True
        if options.labels == "folders" or options.classes is not None:
            return options.classes is not None
        return name not in shared(place, [], in_other_archives(), lambda read: read())

    def other_splits() -> Splits[Callable[[], list[str]]]:
        if not descent.outer:
            return in_other_archives()
        found = layout.split_folders(scan, descent)
        read = partial(_classes_of_split, scan=scan, options=options)
        return Splits(found.own, {n: partial(read, n, start=p) for n, p in found.others.items()})

    descent = layout.descend(str(place), scan, options, is_wrapper=is_wrapper)
    found = layout.lay_out(str(place), scan, descent, options, other_splits)
    label_files.check_none_is_ignored(place, scan, descent, found, options, files)
    return samples_of(tree, found)


def samples_of(tree: Table, found: Layout) -> Chosen:
    rows = [rows_in(tree, path) for path, _ in found.folders]
    labels = np.repeat([label for _, label in found.folders], list(map(len, rows)))
    return Chosen(np.concatenate(rows), labels, found)


def _classes_in(split: str, read: Callable[[], Table | None], options: TreeOptions) -> list[str]:
    if (tree := read()) is None:
        return []
    scan = scanner(tree)
    return _classes_of_split(split, scan, options, is_wrapper=lambda p: bool(scan(p).folders))


def _classes_of_split(
    split: str,
    scan: Scan,
    options: TreeOptions,
    start: str = "",
    is_wrapper: Callable[[str], bool] | None = None,
) -> list[str]:
    """Raises if the split has a label file in place of class folders, whose classes are unknown."""
    way = layout.descend(split, scan, replace(options, split=None), start, is_wrapper)
    if options.labels is None:
        exports = [n for level in way.inner for n in scan(level).label_files if layout.is_export(n)]
        if exports and len(layout.class_folders(scan, way.top)) < 2:
            raise unreadable(split, f"its labels are in {printable(exports[0])}, not in folders")
    return layout.classes_of_split(split, scan, way.top, options)

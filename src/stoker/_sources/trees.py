"""Class folders inside something that has only a flat list of paths: an archive, or a bucket."""

import posixpath
from collections import Counter, defaultdict
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from stoker._base import limits
from stoker._sources import splits
from stoker._sources.classes import Labels
from stoker._sources.layout import Directory, Layout, lay_out, sort_out
from stoker._storage.cache.tables import Table


class Chosen(NamedTuple):
    rows: NDArray[np.int64]  # in the list of paths
    labels: Labels
    layout: Layout


class Branch(NamedTuple):
    """A folder of one tree, as a part of another."""

    tree: Table
    top: str
    name: str  # of the folder that it becomes; empty for the root
    first_row: int  # of its tree, among the paths of all


def index_tree(paths: Sequence[str]) -> Table:
    """A path that ends in a slash is a folder. Of two that are equal, the later one counts."""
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


def merged(branches: Sequence[Branch]) -> Table:
    """Folders of one path become one. Files of one path all stay."""
    found: defaultdict[str, list[tuple[Directory, Any]]] = defaultdict(list)
    for tree, top, name, first_row in branches:
        if name:
            found[""].append((Directory([name], 0, [], 0, {}), tree["order"][:0]))
        for path, directory in directories_of(tree).items():
            if not top or f"{path}/".startswith(f"{top}/"):
                rows = tree["order"][tree["directories"][path][0] :][: directory.images]
                new = posixpath.join(name, path[len(top) :].lstrip("/")).rstrip("/")
                found[new].append((directory, rows + first_row))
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
        dict(sum((Counter(part.passed_over) for part in parts), Counter[str]())),
    )


def choose(place: object, tree: Table, *, unwrap: bool, **options: Any) -> Chosen:
    """With `unwrap`, folders that only hold one other are passed through."""
    directories, top = directories_of(tree), ""
    while unwrap and _is_wrapper(directories[top], **options):
        top = posixpath.join(top, directories[top].folders[0])
    layout = lay_out(str(place), directories.__getitem__, top, **options)
    counts = [directories[path].images for path, _ in layout.folders]
    firsts = [tree["directories"][path][0] for path, _ in layout.folders]
    rows = [tree["order"][first : first + n] for first, n in zip(firsts, counts, strict=True)]
    labels = np.repeat([label for _, label in layout.folders], counts)
    return Chosen(np.concatenate(rows), labels, layout)


def plain_path(name: str) -> str:
    """As it would be after unpacking: no leading slash, no dots for folders."""
    if not name.startswith((".", "/")) and "/." not in name and "//" not in name:
        return name
    parts = [part for part in name.split("/") if part not in ("", ".", "..")]
    return "/".join(parts) + "/" * (name.endswith("/") and bool(parts))


def _is_wrapper(
    directory: Directory, split: str | None = None, classes: Any = None, **_: Any
) -> bool:
    if directory.images or len(directory.folders) != 1:
        return False
    (name,) = directory.folders
    is_split = split is not None and (name == split or splits.kind_of(name) is not None)
    return not is_split and (classes is None or name not in classes)

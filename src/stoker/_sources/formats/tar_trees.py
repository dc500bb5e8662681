"""How several tar files without targets make one tree of class folders."""

import itertools
import posixpath
import re
from collections.abc import Sequence

from stoker._base.errors import warn_of
from stoker._sources import splits, trees
from stoker._sources.classes import Classes
from stoker._storage.cache.tables import Table

_NUMBERED_CLASS = re.compile(r"(n|class[-_ ]?)\d+", re.IGNORECASE)
_PIECE = re.compile(r"(?<![a-z])(shard|part|chunk|batch)(?![a-z])", re.IGNORECASE)


def merged(
    place: object,
    stems: list[str],
    tables: list[Table],
    classes: Classes | None,
    numbered: bool | None,
) -> Table | None:
    """`stems` are the files' names. None if they are just shards of unlabelled images."""

    def are_classes(names: Sequence[str]) -> bool:
        if classes is not None or numbered is not None:
            return all(name in classes if classes is not None else name.isdigit() for name in names)
        return _are_class_names(names)

    tops = list(map(_innermost, tables))
    inner = [posixpath.basename(top) for top in tops]
    names = [""] * len(tables)
    if any(trees.directories_of(t)[top].folders for t, top in zip(tables, tops, strict=True)):
        tops = list(map(_above_classes, stems, tables, tops))
    elif all(inner) and are_classes(sorted(set(inner))):
        names = inner
    elif are_classes(stems):
        names = stems
    else:
        _warn_if_unlike(place, stems, inner)
        if not any(table["is_crowded"] for table in tables):
            return None
    firsts = itertools.accumulate((len(table["names"]) for table in tables), initial=0)
    return trees.merged(list(map(trees.Branch, tables, tops, names, firsts)))


def _innermost(table: Table) -> str:
    """The first folder that does more than hold one other."""
    directories, top = trees.directories_of(table), ""
    while not directories[top].images and len(directories[top].folders) == 1:
        top = posixpath.join(top, directories[top].folders[0])
    return top


def _above_classes(stem: str, table: Table, innermost: str) -> str:
    """A split's folder stays, unless the file is named for a split too, and so was chosen."""
    parts = innermost.split("/")
    if not trees.directories_of(table)[innermost].folders:
        parts.pop()
    if not splits.word_in(stem):
        parts = list(itertools.takewhile(lambda part: not splits.kind_of(part), parts))
    return "/".join(parts)


def _are_class_names(names: Sequence[str]) -> bool:
    if len(set(names)) > 1 and all(map(_NUMBERED_CLASS.fullmatch, names)):
        return True
    are_pieces = all(map(splits.word_in, names)) or all(map(_PIECE.search, names))
    return len(_without_numbers(names)) == len(names) > 1 and not are_pieces


def _warn_if_unlike(place: object, stems: list[str], folders: list[str]) -> None:
    """Shards are named alike, and a folder in one is named for it or is the same in all."""
    if len(_without_numbers(stems)) > 1 and not all(map(splits.word_in, stems)):
        what = "files are taken for shards with no labels; if each is a class, pass classes="
        warn_of(place, what, stems)
    elif all(folders) and len(set(folders)) > 1 and folders != stems:
        what = "folders are taken for shards with no labels; if they are classes, pass classes="
        warn_of(place, what, sorted(set(folders)))


def _without_numbers(names: Sequence[str]) -> set[str]:
    return {re.sub(r"\d+", "", name) for name in names}

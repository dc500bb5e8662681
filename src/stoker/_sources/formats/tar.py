"""Tar files: ones that hold class folders, or WebDataset shards."""

import dataclasses
import posixpath
import re
from collections.abc import Sequence
from functools import partial
from typing import IO, Any

import numpy as np

from stoker._base.errors import ChoiceNeeded, printable
from stoker._base.strings import Strings
from stoker._sources import shards, tars, trees, verbatim
from stoker._sources.classes import Classes
from stoker._sources.container import Container
from stoker._sources.formats import tar_trees, webdataset, webdataset_groups
from stoker._sources.layout import is_image
from stoker._sources.spans import Contents, make_spans
from stoker._storage.cache.tables import Table, Unpacked
from stoker._storage.location import Location, unpacked_blob
from stoker._storage.storage import Blob

_ENDINGS = (".tar", ".tgz", ".tar.gz", ".tar.bz2", ".tar.xz")
_ENDING = re.compile(f"({'|'.join(map(re.escape, _ENDINGS))})$", re.IGNORECASE)


def detect(location: Location) -> bool:
    return shards.are_shards(location, _ENDINGS, tars.first_names)


def open(
    location: Location,
    *,
    split: str | None = None,
    classes: Classes | None = None,
    numbered: bool | None = None,
    image: str | None = None,
    target: str | Sequence[str] | None = None,
) -> Container:
    """Files whose images have no targets beside them are a tree, if that gives classes."""
    if image is target is None:
        inside = split if split is not None and _is_split_inside(location, split) else None
        files = shards.find_shards(location, _ENDINGS, None if inside else split)
        tables = shards.scan_all(files, _table)
        if tree := _as_tree(location, files, tables, classes, numbered):
            options = {"split": inside, "classes": classes, "numbered": numbered}
            return _tree(location if len(files) > 1 else files[0], files, tables, tree, options)
        if numbered is None and inside is None:
            return _shards(location, files, tables, None, None, classes)
    if numbered is not None:
        raise ChoiceNeeded(f"{printable(location)} has no class folders for numbered= to apply to")
    return open_shards(location, split=split, classes=classes, image=image, target=target)


def open_shards(
    location: Location,
    *,
    split: str | None = None,
    classes: Classes | None = None,
    image: str | None = None,
    target: str | Sequence[str] | None = None,
) -> Container:
    files = shards.find_shards(location, _ENDINGS, split)
    return _shards(location, files, shards.scan_all(files, _table), image, target, classes)


def _shards(
    location: Location,
    files: list[Location],
    tables: list[Table],
    image: str | None,
    target: str | Sequence[str] | None,
    classes: Classes | None,
) -> Container:
    found = [webdataset.Shard(f, _blob(f, t), t) for f, t in zip(files, tables, strict=True)]
    remark = f"{len(files):,} WebDataset shard(s), {verbatim.access(tables)}"
    return webdataset.samples(location, found, image, target, classes, remark)


def _is_split_inside(location: Location, split: str) -> bool:
    if location.is_file and (table := _table(location))["is_tree"]:
        return any(d.folders for d in trees.directories_of(table).values())
    return not shards.are_split(location, _ENDINGS, split)


def _as_tree(
    location: Location,
    files: list[Location],
    tables: list[Table],
    classes: Classes | None,
    numbered: bool | None,
) -> Table | None:
    if len(tables) == 1:
        return tables[0] if tables[0]["is_tree"] else None
    if not all("directories" in table for table in tables):
        return None
    stems = [_ENDING.sub("", file.name) for file in files]
    return tar_trees.merged(location, stems, tables, classes, numbered)


def _tree(
    place: Location, files: list[Location], tables: list[Table], tree: Table, options: Any
) -> Container:
    rows, labels, layout = trees.choose(place, tree, unwrap=True, **options)
    contents = Contents.joined(list(map(_all_members, files, tables)))
    contents = dataclasses.replace(contents, spans=contents.spans[rows])
    remark = "; ".join(filter(None, [f"tar, {verbatim.access(tables)}", layout.remark()]))
    return Container(place, contents, labels, layout.classes, remark=remark)


def _all_members(file: Location, table: Table) -> Contents:
    spans = make_spans(table["offsets"], table["sizes"])
    return Contents.of_file(file, _blob(file, table), spans, table["names"])


def _blob(file: Location, table: Table) -> Blob:
    return unpacked_blob(table) if table["unpacked"] else file.blob


def _table(file: Location) -> Table:
    return file.table("tar", partial(_scan, file))


def _scan(location: Location, unpacked: Unpacked) -> Table:
    members, numbers = [], []
    with tars.plain_tar(location, unpacked) as file:
        for member in tars.members(file):
            members.append(member)
            numbers.append(webdataset_groups.number_in(member, partial(_content, file, member)))
    names = [member.name for member in members]
    table = {
        "names": Strings.of(names),
        "offsets": np.array([member.offset for member in members], np.int64),
        "sizes": np.array([member.size for member in members], np.int64),
        "numbers": np.array(numbers, np.int64),
        **webdataset_groups.group(members),
    }
    if webdataset_groups.share_with_targets(table) > 0.5:
        return table | {"is_tree": False}
    return table | trees.index_tree(names) | _tree_facts(table, names)


def _tree_facts(table: Table, names: list[str]) -> Table:
    """In a crowded file WebDataset's rules would lose images, as of `cat.0.jpg`, `cat.1.jpg`."""
    is_bare = not table["twice"] and not webdataset_groups.share_with_targets(table)
    is_crowded = is_bare and webdataset_groups.is_crowded(table)
    folders = {posixpath.dirname(name) for name in names if is_image(name)}
    # One folder gives no labels, so what lies beside its images is more likely their targets.
    is_tree = len(folders) > 1 or (any(folders) and not webdataset_groups.has_companions(table))
    return {"is_tree": is_tree or is_crowded, "is_crowded": is_crowded}


def _content(file: IO[bytes], member: tars.Member) -> bytes:
    file.seek(member.offset)
    return file.read(member.size)

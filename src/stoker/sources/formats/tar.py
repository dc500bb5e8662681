"""Tar files: one that holds class folders, or WebDataset shards."""

from collections.abc import Sequence
from functools import partial
from typing import IO

import numpy as np

from stoker.cache.tables import Table, Unpacked
from stoker.errors import ChoiceNeeded, printable
from stoker.sources import shards, tars, trees, verbatim
from stoker.sources.classes import Classes
from stoker.sources.container import Container
from stoker.sources.formats import webdataset, webdataset_groups
from stoker.sources.spans import Contents, make_spans
from stoker.storage.location import Location, unpacked_blob
from stoker.storage.storage import Blob
from stoker.strings import Strings

_ENDINGS = (".tar", ".tgz", ".tar.gz", ".tar.bz2", ".tar.xz")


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
    """A lone file with class folders, and nothing beside its images, is a tree."""
    lone = location.is_file and _table(location)["is_tree"]
    files = shards.find_shards(location, _ENDINGS, None if lone else split)
    if len(files) == 1 and image is target is None and (table := _table(files[0]))["is_tree"]:
        return _tree(files[0], table, split if lone else None, classes, numbered)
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
    tables = shards.scan_all(files, _table)
    found = [webdataset.Shard(f, _blob(f, t), t) for f, t in zip(files, tables, strict=True)]
    remark = f"{len(files):,} WebDataset shard(s), {verbatim.access(tables)}"
    return webdataset.samples(location, found, image, target, classes, remark)


def _tree(
    file: Location, table: Table, split: str | None, classes: Classes | None, numbered: bool | None
) -> Container:
    options = {"split": split, "classes": classes, "numbered": numbered}
    rows, labels, layout = trees.choose(file, table, unwrap=True, **options)
    spans = make_spans(table["offsets"][rows], table["sizes"][rows], name=rows)
    contents = Contents.of_file(file, _blob(file, table), spans, table["names"])
    remark = "; ".join(filter(None, [f"tar, {verbatim.access([table])}", layout.remark()]))
    return Container(file, contents, labels, layout.classes, remark=remark)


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
    has_folders = any("/" in name.rstrip("/") for name in names)
    table["is_tree"] = has_folders and not webdataset_groups.has_companions(table)
    return table | (trees.index_tree(names) if table["is_tree"] else {})


def _content(file: IO[bytes], member: tars.Member) -> bytes:
    file.seek(member.offset)
    return file.read(member.size)

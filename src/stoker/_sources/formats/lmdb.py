"""LMDB databases, in the layouts that people keep images in."""

import dataclasses
from functools import partial

import numpy as np

from stoker._base.errors import ChoiceNeeded, NoImagesError, printable, warn_of
from stoker._sources import lmdb_pages, shards, splits, trees
from stoker._sources.classes import Classes, with_classes
from stoker._sources.container import Container, Unwrap
from stoker._sources.formats import lmdb_labels, lmdb_layouts, lmdb_records, packed
from stoker._sources.source import Source
from stoker._sources.spans import Contents
from stoker._sources.targets import JsonColumn
from stoker._storage.cache.tables import Table
from stoker._storage.location import Location

_FASTER = "_faster_imagefolder.lmdb"
_ENDINGS = ("lmdb", ".mdb")


def detect(location: Location) -> bool:
    return bool(_databases(location))


def open(
    location: Location,
    *,
    split: str | None = None,
    classes: Classes | None = None,
    numbered: bool | None = None,
    channels: str | None = None,
) -> Source:
    if channels not in (None, "RGB", "BGR"):
        raise ValueError(f"channels must be 'RGB' or 'BGR', not {channels!r}")
    if not (found := _databases(location, asked=True)):
        raise NoImagesError(f"{printable(location)}: expected an LMDB database; found none")
    is_inside = len(found) == 1 and split is not None and _has_splits_inside(found[0])
    if not is_inside and (split is not None or location.members is None):
        found = [found[i] for i in splits.rows_of_split(location, split, [f.name for f in found])]
    tables = shards.scan_all(found, _table)
    if len(found) > 1:
        return _one_for_each_class(location, found, tables, classes)
    database, table = found[0], tables[0]
    if table["layout"] == "packed":
        return packed.open(database, _data_file(database).blob, table, classes)
    warn_of(database, "records are no images, and are left out", table["left_out"])
    if "directories" in table:
        return _tree(database, table, split if is_inside else None, classes, numbered)
    if numbered is not None:
        raise ChoiceNeeded(f"{printable(database)} has no class folders for numbered= to apply to")
    return _records(database, table, classes, channels)


def packed_table(location: Location) -> Table | None:
    """None for anything but a packed dataset."""
    table = _table(location) if _is_database(location) else {}
    return table if "packed" in table else None


def _tree(
    database: Location,
    table: Table,
    split: str | None,
    classes: Classes | None,
    numbered: bool | None,
) -> Container:
    # The tree starts below the folders that all keys share, and the split may be one of those.
    first = table["names"].texts([0])[0].replace("\\", "/").split("/")
    below = trees.directories_of(table).keys()
    starts = (n for n in range(len(first) - 1) if "/".join(first[n:-1]) in below)
    if split in first[: next(starts, 0)]:
        split = None
    options = {"split": split, "classes": classes, "numbered": numbered}
    rows, labels, layout = trees.choose(database, table, unwrap=False, **options)
    contents = dataclasses.replace(_contents(database, table), spans=table["spans"][rows])
    return Container(database, contents, labels, layout.classes, remark=_remark(table))


def _records(
    database: Location, table: Table, classes: Classes | None, channels: str | None
) -> Container:
    contents, remark = _contents(database, table), _remark(table)
    if unwrap := _unwrapper(table, channels):
        parts = (_data_file(database), table["layout"], contents, classes)
        return lmdb_labels.Wrapped(database, *parts, remark=remark, unwrap=unwrap)
    if "texts" not in table:
        labels, names = with_classes(database, table["labels"], table["classes"], classes)
        return Container(database, contents, labels, names, remark=remark)
    if classes is not None:
        raise ChoiceNeeded(f"{printable(database)}: classes= needs labels; it has other targets")
    return Container(database, contents, JsonColumn(table["texts"]), remark=remark)


def _remark(table: Table) -> str:
    return f"LMDB of {table['layout']}, read in place"


def _has_splits_inside(database: Location) -> bool:
    """In `train.lmdb`, keys that start with "train/" may well be of the vehicle."""
    if "directories" not in (table := _table(database)):
        return False
    folders = trees.directories_of(table)[""].folders
    return not splits.word_in(database.name) or len(splits.among(folders)) > 1


def _databases(location: Location, asked: bool = False) -> list[Location]:
    """The one at a path, or made for the folder that was there; or those inside a folder."""
    if location.members:
        return list(location.members) if _is_database(location.members[0]) else []
    if _is_database(location):
        return [location]
    is_state = location.name.endswith(_FASTER + ".pt")
    if is_state or (not location.is_remote and (asked or not location.entry)):
        name = location.name.removesuffix(".pt") if is_state else location.name + _FASTER
        if _is_database(beside := location.parent / name):
            return [beside]
    if not location.is_folder or not (asked or shards.sample_shard(location, _ENDINGS)):
        return []
    named = [child for child in location.children() if child.name.lower().endswith(_ENDINGS)]
    return [child for child in named if _is_database(child)]


def _is_database(location: Location) -> bool:
    return lmdb_pages.is_lmdb(_data_file(location).head)


def _data_file(database: Location) -> Location:
    return database if database.is_file else database.child("data.mdb") or database


def _one_for_each_class(
    location: Location, databases: list[Location], tables: list[Table], classes: Classes | None
) -> Container:
    """As in LSUN, where `bedroom_train_lmdb` has the class "bedroom"."""
    if any(table["layout"] != "bare images" or "directories" in table for table in tables):
        names = ", ".join(printable(database.name) for database in databases)
        raise ChoiceNeeded(f"{printable(location)} holds several databases; open one of {names}")
    own = [_class_of(database.name) for database in databases]
    ordered = sorted(set(own))
    labels = np.repeat([ordered.index(name) for name in own], [len(t["labels"]) for t in tables])
    contents = Contents.joined(list(map(_contents, databases, tables)))
    remark = f"{len(databases)} LMDB databases, one for each class, read in place"
    return Container(
        location, contents, *with_classes(location, labels, ordered, classes), remark=remark
    )


def _class_of(name: str) -> str:
    words = name.removesuffix(".mdb").removesuffix("lmdb").rstrip("._-").split("_")
    return "_".join(word for word in words if not splits.kind_of(word))


def _contents(database: Location, table: Table) -> Contents:
    return Contents.of_file(database, _data_file(database).blob, table["spans"], table["names"])


def _unwrapper(table: Table, channels: str | None) -> Unwrap | None:
    if table["layout"] == "Caffe Datums":
        # Caffe's CIFAR converter, known by its bare keys, is the one that does not use OpenCV.
        is_cifar = table["names"].take([0])[0].isdigit()
        is_bgr = channels == "BGR" if channels else not is_cifar
        return partial(lmdb_records.from_datum, is_bgr=is_bgr)
    return lmdb_records.PAIRS.get(table["layout"])


def _table(database: Location) -> Table:
    file = _data_file(database)
    holder = file.parent if file.name == "data.mdb" else file
    beside = holder.parent / (holder.name + ".pt")
    state = beside if holder.name.endswith(".lmdb") and beside.is_file else None
    return file.table(
        "lmdb", partial(lmdb_layouts.scan, file, state), state.blob.version if state else ""
    )

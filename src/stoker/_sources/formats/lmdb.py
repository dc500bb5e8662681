"""LMDB databases: finding them, and opening each of the layouts that people keep images in."""

import dataclasses
import re
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from typing import Any

import numpy as np

from stoker._base import limits
from stoker._base.errors import ChoiceNeeded, NoImagesError, printable, some_of, transient_error
from stoker._sources import splits
from stoker._sources.classes import (
    Classes,
    Labels,
    LazyClassesContainer,
    numbers_of_all,
    shared,
    with_classes,
)
from stoker._sources.containers import lmdb_pages, shards
from stoker._sources.containers.container import Container, Unwrap
from stoker._sources.containers.lmdb_pages import Value
from stoker._sources.containers.spans import Contents
from stoker._sources.folders import trees
from stoker._sources.folders.layout import LabelSource, Numbered, TreeOptions
from stoker._sources.formats import lmdb_layouts, packed
from stoker._sources.formats.lmdb_layouts import ReadPart
from stoker._sources.source import Source
from stoker._sources.splits import Splits
from stoker._sources.targets import JsonColumn
from stoker._storage.cache.tables import Table, Unpacked
from stoker._storage.location import Location
from stoker._storage.storage import Blob

_FASTER = "_faster_imagefolder.lmdb"
_ENDINGS = ("lmdb", ".mdb")
_RECORDS_AT_ONCE, _THREADS = 1024, 16
# Caffe's convert_imageset writes these keys, and reads its images with OpenCV, which gives BGR.
_CONVERT_IMAGESET_KEY = re.compile(rb"\d{8}_.+", re.DOTALL)


def detect(location: Location) -> bool:
    return bool(_databases(location))


def open(
    location: Location,
    *,
    split: str | None = None,
    classes: Classes | None = None,
    numbered: Numbered = None,
    labels: LabelSource = None,
    channels: str | None = None,
) -> Source:
    """Opens an LMDB database, or a folder of them, in any of these layouts:

    - A pack that `stoker.pack` has written.
    - `X_faster_imagefolder.lmdb` with its `.pt` file. The original folders may be gone.
    - folder2lmdb, with records of pickles or of msgpack, which needs the `lmdb` extra. Records from
      `pyarrow.serialize` are refused, since pyarrow no longer reads them.
    - Caffe's Datum, encoded or raw. Raw colour pixels need `channels="RGB"` or `"BGR"`, unless the
      keys are those of `convert_imageset`, which writes BGR.
    - Bare images. Keys that are paths give class folders and splits, and in a folder of databases,
      as in LSUN, each is a class.
    - Keys such as `image-000000001` and `label-000000001`, whose target is the text.

    folder2lmdb and Caffe keep the labels inside the records, so the first use of `.classes` or
    `classes=` looks at every record. A loader needs neither. stoker reads the database's pages
    itself and takes no lock, so read-only disks, forks and any number of readers work.
    """
    if channels not in (None, "RGB", "BGR"):
        raise ValueError(f"channels must be 'RGB' or 'BGR', not {channels!r}")
    options = TreeOptions(split, classes, numbered, labels)
    if not (found := _databases(location, asked=True)):
        raise NoImagesError(f"{printable(location)}: expected an LMDB database; found none")
    is_inside = len(found) == 1 and split is not None and _has_splits_inside(found[0])
    if not is_inside and (split is not None or location.members is None):
        found = [found[i] for i in splits.rows_of_split(location, split, [f.name for f in found])]
    tables = shards.scan_all(found, _table)
    database, table = found[0], tables[0]
    if len(found) > 1 or (split is not None and _lsun_classes(database, table, "train")[1:]):
        return _one_for_each_class(location, found, tables, options)
    if labels is None:
        _check_nothing_is_left_out(database, table)
    if "directories" in table:
        return _tree(
            database, table, dataclasses.replace(options, split=split if is_inside else None)
        )
    options.check_no_folders_needed(database)
    if labels == "none" and table["layout"] != "bare images":
        raise ChoiceNeeded(f"{printable(database)}: labels='none' is for databases of bare images")
    if classes is None and (own := _stored_classes(table)):
        siblings = splits.siblings(_holder(database))
        names = shared(database, own, siblings, _classes_in, keep_order=True)
        classes = names if names != list(dict.fromkeys(own)) else None
    if table["layout"] == "packed":
        return packed.open(database, _data_file(database).blob, table, classes)
    return _records(database, table, classes, channels)


def packed_table(location: Location) -> Table | None:
    """Returns the table of a packed dataset, and None for anything else."""
    table = _table(location) if _is_database(location) else {}
    return table if "packed" in table else None


def _stored_classes(table: Table) -> list[str]:
    """Returns the class names in a database. Names that are just the labels do not count."""
    names: list[str] = table.get("packed", table)["classes"]
    is_labelled = "packed" not in table or isinstance(table["targets"], np.ndarray)
    return names if is_labelled and names != list(map(str, range(len(names)))) else []


def _classes_in(database: Location) -> list[str]:
    return _stored_classes(_table(database)) if _is_database(database) else []


def _check_nothing_is_left_out(database: Location, table: Table) -> None:
    """A record such as `length` is a note. A numbered one is a label, or a damaged image."""
    if odd := [key for key in table.get("left_out", ()) if re.search(r"\d|label|target", key)]:
        raise ChoiceNeeded(
            f"{printable(database)}: these records are no images, and may be labels in a layout "
            f"that stoker does not know: {some_of(odd)}; pass labels='none' to leave them out"
        )


def _tree(database: Location, table: Table, options: TreeOptions) -> Container:
    # The tree starts below the folders that all keys share, and the split may be one of those.
    first = table["names"].texts([0])[0].replace("\\", "/").split("/")
    below = trees.directories_of(table).keys()
    starts = (n for n in range(len(first) - 1) if "/".join(first[n:-1]) in below)
    if options.split in first[: next(starts, 0)]:
        options = dataclasses.replace(options, split=None)

    def tree_of(other: Location) -> Table | None:
        found = _table(other) if _is_database(other) else {}
        return found if "directories" in found else None

    rows, labels, layout = trees.choose(
        database, table, options, lambda: splits.siblings(_holder(database)).deferred(tree_of)
    )
    contents = dataclasses.replace(_contents(database, table), spans=table["spans"][rows])
    return Container(database, contents, labels, layout.classes, remark=_remark(table))


def _records(
    database: Location, table: Table, classes: Classes | None, channels: str | None
) -> Container:
    contents, remark = _contents(database, table), _remark(table)
    if unwrap := _unwrapper(database, table, channels):
        # The targets are inside the records, and the fingerprint in saved states leaves them out.
        find = partial(_classes_of_records, database, classes)
        unknown = np.full(len(contents.spans), None)
        source = LazyClassesContainer(
            database, contents, unknown, remark=remark, unwrap=unwrap, find_classes=find
        )
        if classes is not None:
            source.classes = find()
        return source
    if "texts" not in table:
        labels, names = with_classes(database, table["labels"], table["classes"], classes)
        return Container(database, contents, labels, names, remark=remark)
    if classes:
        raise ChoiceNeeded(f"{printable(database)}: classes= needs labels; it has other targets")
    return Container(database, contents, JsonColumn(table["texts"]), remark=remark)


def _remark(table: Table) -> str:
    return f"LMDB of {table['layout']}, read in place"


def _has_splits_inside(database: Location) -> bool:
    """Tells whether the keys name splits. In `train.lmdb`, "train/" may well be the vehicle."""
    if "directories" not in (table := _table(database)):
        return False
    folders = trees.directories_of(table)[""].folders
    return not splits.word_in(database.name) or len(splits.among(folders)) > 1


def _databases(location: Location, asked: bool = False) -> list[Location]:
    """Returns the database at a path, the one made from that folder, or those in the folder."""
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


def _holder(database: Location) -> Location:
    """Returns the file or the folder that has the database's name."""
    return database.parent if database.name == "data.mdb" else database


def _one_for_each_class(
    location: Location, databases: list[Location], tables: list[Table], options: TreeOptions
) -> Container:
    """Opens LSUN's layout, in which `bedroom_train_lmdb` has the class "bedroom"."""
    own = [_class_of(database.name) for database in databases]
    is_bare = all(
        table["layout"] == "bare images" and "directories" not in table for table in tables
    )
    are_shards = len(own) > 1 and len({re.sub(r"\d", "", name) for name in own}) == 1
    if not is_bare or (are_shards and options.labels is None and options.classes is None):
        names = some_of(database.name for database in databases)
        otherwise = ", or pass labels='folders' if each is a class, or labels='none'" * is_bare
        raise ChoiceNeeded(
            f"{printable(location)} holds several databases; open one of {names}{otherwise}"
        )
    contents = Contents.joined(list(map(_contents, databases, tables)))
    remark = f"{len(databases)} LMDB databases, read in place"
    if options.labels == "none":
        return Container(location, contents, np.full(len(contents.spans), -1), remark=remark)
    classes, kind = options.classes, splits.kind_in(databases[0].name)
    if classes is None:
        kinds = [other for other in ("train", "val", "test") if kind and other != kind]
        others = Splits(kind or "", {other: other for other in kinds})
        classes = shared(location, own, others, partial(_lsun_classes, databases[0], tables[0]))
    counts = [len(table["labels"]) for table in tables]
    labels = np.repeat([own.index(name) for name in own], counts)
    return Container(
        location, contents, *with_classes(location, labels, own, classes), remark=remark
    )


def _lsun_classes(database: Location, table: Table, kind: str) -> list[str]:
    """Returns the classes that one split has among the databases beside this one."""
    if table["layout"] != "bare images" or "directories" in table:
        return []
    beside = [
        c.name for c in _holder(database).parent.children() if c.name.lower().endswith(_ENDINGS)
    ]
    return [*filter(None, (_class_of(name) for name in beside if splits.kind_in(name) == kind))]


def _class_of(name: str) -> str:
    words = name.removesuffix(".mdb").removesuffix("lmdb").rstrip("._-").split("_")
    return "_".join(word for word in words if not splits.kind_of(word))


def _contents(database: Location, table: Table) -> Contents:
    return Contents.of_file(database, _data_file(database).blob, table["spans"], table["names"])


def _unwrapper(database: Location, table: Table, channels: str | None) -> Unwrap | None:
    if table["layout"] != "Caffe Datums":
        return lmdb_layouts.PAIRS.get(table["layout"])
    if channels is None and _CONVERT_IMAGESET_KEY.fullmatch(table["names"].take([0])[0]):
        channels = "BGR"
    if channels is None and table["has_raw_colour"]:
        raise ChoiceNeeded(f"{printable(database)}: {lmdb_layouts.UNKNOWN_CHANNELS}")
    return partial(lmdb_layouts.from_datum, channels=channels)


def _table(database: Location) -> Table:
    file = _data_file(database)
    holder = _holder(file)
    beside = holder.parent / (holder.name + ".pt")
    state = beside if holder.name.endswith(".lmdb") and beside.is_file else None
    return file.table(
        "lmdb", partial(lmdb_layouts.scan, file, state), state.blob.version if state else ""
    )


def _classes_of_records(database: Location, asked: Classes | None) -> list[str]:
    """Names the classes of a database whose labels lie inside its records, by reading them all."""

    def labels_in(other: Location) -> Labels:
        labels = _labels_of_records(other) if _is_database(other) else None
        return np.zeros(0, np.int64) if labels is None else labels

    if (labels := _labels_of_records(database)) is None:
        if asked:
            raise ChoiceNeeded(
                f"{printable(database)}: classes= needs labels; it has other targets"
            )
        return []
    if asked is not None:
        return with_classes(database, labels, [], asked)[1]
    return numbers_of_all(database, labels, splits.siblings(_holder(database)), labels_in)


def _labels_of_records(database: Location) -> Labels | None:
    table = _table(database)
    if table["layout"] not in (*lmdb_layouts.PAIRS, "Caffe Datums"):
        return None
    scan = partial(_scan_labels, table["layout"], _contents(database, table))
    labels: Labels | None = _data_file(database).table("lmdb labels", scan).get("labels")
    return labels


def _scan_labels(layout: str, contents: Contents, _: Unpacked) -> Table:
    (blob,), keys = contents.blobs, contents.names.take(range(len(contents.names)))
    by_key = {value.key: value for value in lmdb_pages.values(blob)}
    values = [by_key[key] for key in keys]
    if layout not in lmdb_layouts.PAIRS:
        return _read_labels(blob, values, lmdb_layouts.datum_label)
    # Nothing says where in a pickle its label starts, so each is read whole.
    unwrap = lmdb_layouts.PAIRS[layout]
    return _read_labels(blob, values, lambda read, size: unwrap(read(0, size), None)[1])


def _read_labels(blob: Blob, values: list[Value], find: Callable[[ReadPart, int], Any]) -> Table:
    def label_of(value: Value) -> Any:
        try:
            return find(partial(_part, blob, value), value.size)
        except Exception as error:
            if isinstance(error, ImportError) or transient_error(error):
                raise
            return -1  # A bad record is reported with its batch, where it can be skipped.

    labels: list[Any] = []
    with ThreadPoolExecutor(_THREADS) as pool:
        for start in range(0, len(values), _RECORDS_AT_ONCE):
            some = values[start : start + _RECORDS_AT_ONCE]
            are_at_hand = all(value.content is not None for value in some)
            labels += (map if are_at_hand else pool.map)(label_of, some)
            if not all(type(label) is int and abs(label) < 1 << 63 for label in labels[start:]):
                return {}
    return {"labels": np.array(labels, np.int64)}


def _part(blob: Blob, value: Value, start: int, length: int) -> bytes:
    if value.content is not None:
        return value.content[start : start + length]
    limits.check_record(length)
    return blob.read(value.offset + start, min(length, value.size - start))

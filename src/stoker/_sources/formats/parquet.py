"""Parquet files with a column of images, as Hugging Face's `datasets` writes them, or of paths."""

import dataclasses
import json
import os
from collections.abc import Callable
from functools import cache, partial
from typing import Any

import numpy as np
from numpy.typing import NDArray

from stoker._base import limits
from stoker._base.errors import (
    ChoiceNeeded,
    NoImagesError,
    import_extra,
    printable,
    reading,
    some_of,
    unreadable,
)
from stoker._base.strings import Strings
from stoker._base.urls import protocol_of, unsigned
from stoker._sources import splits
from stoker._sources.classes import Classes
from stoker._sources.containers import shards
from stoker._sources.containers.container import Container
from stoker._sources.containers.spans import (
    WHOLE_FILE,
    Contents,
    LooseFiles,
    Spans,
    contents_of,
    find_or_unpack,
    how_read,
    make_spans,
)
from stoker._sources.formats import data_frame
from stoker._sources.splits import Splits
from stoker._sources.stored import StoredDataset
from stoker._sources.tables import columns
from stoker._sources.tables.cells import Cells, arrow_cells
from stoker._sources.tables.features import class_names, features_in
from stoker._sources.tables.frames import Frame
from stoker._sources.tables.listed import Root
from stoker._sources.tables.targets import read_targets
from stoker._storage.cache.tables import Table, Unpacked
from stoker._storage.location import Location
from stoker._storage.patterns import PathLike
from stoker._storage.storage import Blob, Stream

_ENDINGS = (".parquet", ".parq", ".pq")
_BATCH_ROWS = 64


class Parquet(Container):
    """The rows of Parquet files. Their images are turned upright, as `datasets` turns them."""

    upright = True
    read_table: Callable[[], columns.Table]

    def stated_sizes(self) -> NDArray[np.int32] | None:
        return columns.sizes_in(self.read_table())


def detect(location: Location) -> bool:
    return shards.are_shards(location, _ENDINGS, lambda file: file.head.startswith(b"PAR1"))


def open(
    location: Location,
    *,
    split: str | None = None,
    classes: Classes | None = None,
    image: str | None = None,
    target: columns.Target = None,
    multi_label: bool | str | None = None,
    allow_missing: bool = False,
    root: PathLike | None = None,
    suffix: str = "",
    masks: str | None = None,
) -> StoredDataset:
    """Opens a Parquet file, a pattern or a folder of them, such as a Hugging Face repository.

    It needs the `parquet` extra. The image column is the one that holds bytes, and rows that hold
    only a path or a URL are read from there. Images are read in place where compression left them
    as they were, and are otherwise unpacked once into the cache folder. They are turned upright by
    their EXIF orientation, as `datasets` turns them.

    A column that Hugging Face's metadata declares as a `ClassLabel` is the label column, and gives
    the class names. Otherwise the rules and the options of a file list apply. A target cannot be
    binary. `allow_missing=True` reads a series that lacks files.

    Files whose image column is text list paths or URLs, and open as a DataFrame of their rows
    would. The paths are looked for as those of a file list are. Only such files take `root`,
    `suffix` and `masks`, and may have a split column.
    """
    row_split = None if split is None or shards.are_split(location, _ENDINGS, split) else split
    split = None if row_split else split
    files = shards.find_shards(location, _ENDINGS, split, allow_missing)
    if _lists_files(files[0], image, suffix):
        others = shards.other_splits(location, _ENDINGS, split)
        return data_frame.open_frame(
            data_frame.rows_of_split(_frame(location, files), target, row_split),
            others.deferred(lambda theirs: _frame(theirs[0], theirs)),
            files[0].parent,
            partial(Root.near, files[0], root),
            image=image,
            target=target,
            masks=masks,
            classes=classes,
            multi_label=multi_label,
            suffix=suffix,
        )
    if row_split:
        splits.pick(location, row_split, [])  # It raises.
    if root is not None or suffix or masks is not None:
        raise TypeError(
            f"{printable(location)}: root=, suffix= and masks= are for Parquet files that list "
            "paths. Load these with `datasets`, and open the result"
        )

    def find_splits() -> Splits[Callable[[], columns.Table]]:
        others = shards.other_splits(location, _ENDINGS, split)
        return others.deferred(lambda theirs: _table(theirs[0], theirs, image))

    # The targets come first, so that a mistake in the options shows before the long scan.
    table = _table(location, files, image)
    targets, names = read_targets(table, target, multi_label, classes, find_splits)
    tables = shards.scan_all(files, partial(_images_table, column=table.names[table.image]))
    contents = Contents.joined(list(map(_contents, files, tables)))
    if loose := contents.loose:
        paths = loose.names.texts(range(len(loose.names)))
        if any(map(protocol_of, paths)):
            if not all(map(protocol_of, paths)):
                raise unreadable(location, "its rows name both URLs and local files")
            loose = dataclasses.replace(loose, storage=location.storage_for(paths))
            contents = dataclasses.replace(contents, loose=loose)
    remark = f"{len(files):,} Parquet file(s), {how_read(tables)}"
    source = Parquet(location, contents, targets, names, remark=remark)
    source.read_table = partial(_table, location, files, image)
    return source


def _lists_files(file: Location, image: str | None, suffix: str) -> bool:
    """Whether its images are named by text or by ids, and not held as bytes."""
    schema = _stored_schema(file)
    if schema["binary"] and (image not in schema["names"] or image in schema["binary"]):
        return False
    with reading(file):
        kinds = {own.name: str(own.type) for own in _parquet_file(Stream(file.blob)).schema_arrow}
    may_be_images = [kinds[image]] if image in kinds else kinds.values()
    return bool(suffix) or any("string" in kind for kind in may_be_images)


def _frame(place: Location, files: list[Location]) -> Frame:
    """Returns the rows of all the files. A column is read when it is first needed."""
    with reading(files[0]):
        schema = _parquet_file(Stream(files[0].blob)).schema_arrow
    count = sum(own["rows"] for own in shards.scan_all(files, _stored_schema))

    def read(name: str, file: Location) -> Any:
        with reading(file):
            parquet = _parquet_file(Stream(file.blob))
            _check_has_column(file, parquet.schema_arrow, name)
            return parquet.read([name], use_threads=False)

    @cache
    def column(at: int) -> Cells:
        parts = [read(schema.names[at], file) for file in files]
        with reading(place):
            joined = import_extra("pyarrow", "parquet").concat_tables(
                parts, promote_options="permissive"
            )
        return arrow_cells(joined.column(0), is_from_pandas=b"pandas" in (schema.metadata or {}))

    return Frame(printable(place), schema.names, count, column, features_in(schema))


def _images_table(file: Location, column: str) -> Table:
    return file.table(f"parquet {column}", partial(_scan, file, column))


def _contents(file: Location, table: Table) -> Contents:
    contents = contents_of(file, table, table["names"])
    if not len(table["paths"]):
        return contents
    paths = table["paths"].texts(range(len(table["paths"])))
    whole = Strings.of(path if protocol_of(path) else (file.parent / path).path for path in paths)
    return dataclasses.replace(contents, loose=LooseFiles(file.storage, "", whole))


class _RecordingStream(Stream):
    """Keeps what pyarrow reads, so that the images can be found there without a second read."""

    def __init__(self, blob: Blob) -> None:
        super().__init__(blob)
        self.reads: list[tuple[int, bytes]] = []

    def read(self, size: int = -1, /) -> bytes:
        self.reads.append((self.tell(), super().read(size)))
        return self.reads[-1][1]


def _parquet_file(stream: Stream) -> Any:
    parquet = import_extra("pyarrow.parquet", "parquet")
    file = parquet.ParquetFile(stream, pre_buffer=False, page_checksum_verification=True)
    groups = map(file.metadata.row_group, range(file.num_row_groups))
    announced = max(sum(group.total_byte_size for group in groups), 8 * file.metadata.num_rows)
    limits.Unpacking(stream.seek(0, os.SEEK_END)).check(announced)
    return file


def _scan(file: Location, column: str, unpacked: Unpacked) -> Table:
    parquet = _parquet_file(stream := _RecordingStream(file.blob))
    parts, names, paths = [make_spans([], [])], list[str](), list[str]()
    for group in range(parquet.num_row_groups):
        stream.reads.clear()
        with reading(f"{file} (the rows from {len(names)} on)"):
            # In small batches, since one array of a struct's field cannot pass 2 GB.
            batches = parquet.iter_batches(_BATCH_ROWS, [group], [column], use_threads=False)
            cells = [cell for batch in batches for cell in batch[column].to_pylist()]
        cells = [cell if isinstance(cell, dict) else {"bytes": cell} for cell in cells]
        base, raw = max(stream.reads, key=lambda read: len(read[1]), default=(0, b""))
        spans = find_or_unpack([c["bytes"] or b"" for c in cells], raw, base, unpacked)
        spans["name"] += len(names)
        names += _names(cells, spans, len(names), paths)
        parts.append(spans)
    return {"spans": np.concatenate(parts), "names": Strings.of(names), "paths": Strings.of(paths)}


def _names(cells: list[dict[str, Any]], spans: Spans, first: int, paths: list[str]) -> list[str]:
    """Names the rows. One with only a path gets a span for that file, which joins `paths`."""
    names = []
    for row, cell in enumerate(cells):
        if cell["bytes"] is None and cell.get("path"):
            paths.append(cell["path"])
            spans["file"][row], spans["length"][row] = -len(paths), WHOLE_FILE
            names.append(unsigned(cell["path"]))
        else:
            original = f" ({unsigned(cell['path'])})" if cell.get("path") else ""
            names.append(f"row {first + row}{original}")
    return names


def _table(place: Location, files: list[Location], image: str | None) -> columns.Table:
    """Joins the columns of all files into one table, and chooses its image column."""
    schemas = shards.scan_all(files, _stored_schema)
    names, classes = schemas[0]["names"], schemas[0]["classes"]
    for file, schema in zip(files, schemas, strict=True):
        if schema["classes"] != classes:
            raise ChoiceNeeded(f"{printable(file)} has other classes than {printable(files[0])}")

    def read(name: str, file: Location) -> Table:
        return file.table(f"parquet column {name}", partial(_column, file, name))

    @cache
    def cells(column: int) -> list[Any]:
        parts = shards.scan_all(files, partial(read, names[column]))
        return [cell for part in parts for cell in json.loads(part["cells"].data)]

    count = sum(schema["rows"] for schema in schemas)
    declared = {names.index(name): own for name, own in classes.items()}
    table = columns.Table(place, names, count, cells, class_names=declared)
    binary: dict[int, list[str]] = {names.index(name): [] for name in schemas[0]["binary"]}
    if not binary:
        found = some_of(names)
        raise NoImagesError(f"{printable(place)}: expected a column of images; found {found}")
    if (column := columns.image_column(table, image, binary)) not in binary:
        raise ChoiceNeeded(f"{printable(place)}: pass image= one of {table.shown(binary)}")
    return dataclasses.replace(table, image=column)


def _stored_schema(file: Location) -> Table:
    return file.table("parquet schema", partial(_schema, file))


def _check_has_column(file: Location, schema: Any, name: str) -> None:
    if name not in schema.names:
        raise ChoiceNeeded(f"{printable(file)} has no column {name!r}, as the other files do")


def _schema(file: Location, _: Unpacked) -> Table:
    """Reads the column names, and the class names in Hugging Face's metadata."""
    parquet = _parquet_file(Stream(file.blob))
    schema = parquet.schema_arrow
    features = features_in(schema)
    return {
        "names": schema.names,
        "rows": parquet.metadata.num_rows,
        "binary": [field.name for field in schema if _holds_bytes(field.type)],
        "classes": {name: own for name in schema.names if (own := class_names(features.get(name)))},
    }


def _holds_bytes(kind: Any) -> bool:
    if import_extra("pyarrow.types", "parquet").is_struct(kind):
        return bool(kind.get_field_index("bytes") >= 0)
    return str(kind) in ("binary", "large_binary", "binary_view")


def _column(file: Location, name: str, _: Unpacked) -> Table:
    """Reads a column that may be the target, as one JSON document."""
    parquet = _parquet_file(Stream(file.blob))
    schema = parquet.schema_arrow

    def refuse(value: Any) -> None:
        raise ChoiceNeeded(
            f"{printable(file)}: the column {printable(name)} holds {type(value).__name__} values; "
            "pass target= columns of numbers, text, or lists and structs of these, or target=[] "
            f"for no labels. The columns are {some_of(schema.names)}"
        )

    _check_has_column(file, schema, name)
    if _holds_bytes(schema.field(name).type):
        refuse(b"")
    cells = parquet.read([name], use_threads=False)[name].to_pylist()
    return {"cells": Strings.of([json.dumps(cells, default=refuse)])}

"""Parquet files with a column of images, as Hugging Face's `datasets` writes them."""

import dataclasses
import json
import os
from collections.abc import Iterable, Sequence
from functools import partial
from typing import Any

import numpy as np

from stoker._base import limits
from stoker._base.errors import (
    ChoiceNeeded,
    NoImagesError,
    import_extra,
    printable,
    reading,
    some_of,
)
from stoker._base.strings import Strings
from stoker._sources import shards, verbatim
from stoker._sources.classes import Classes, from_names, with_classes
from stoker._sources.container import Column, Container
from stoker._sources.spans import WHOLE_FILE, Contents, LooseFiles, Spans, make_spans
from stoker._sources.targets import CAPTION_COLUMNS, LABEL_COLUMNS, JsonColumn
from stoker._storage.cache.tables import Table, Unpacked
from stoker._storage.location import Location, protocol_of
from stoker._storage.storage import Blob, Stream

_ENDINGS = (".parquet", ".parq", ".pq")
_BATCH_ROWS = 64
_IMAGE_COLUMNS = ("image", "img", "jpg", "png")


def detect(location: Location) -> bool:
    return shards.are_shards(location, _ENDINGS, lambda file: file.head.startswith(b"PAR1"))


def open(
    location: Location,
    *,
    split: str | None = None,
    classes: Classes | None = None,
    image: str | None = None,
    target: str | Sequence[str] | None = None,
) -> Container:
    files = shards.find_shards(location, _ENDINGS, split)
    wanted = target if target is None or isinstance(target, str) else list(target)
    # The targets come first, so that a mistake in the options shows before the long scan.
    columns = shards.scan_all(files, partial(_targets_table, image=image, target=wanted))
    targets, names = _targets(location, files, columns, classes)
    tables = shards.scan_all(files, partial(_images_table, column=columns[0]["image"]))
    contents = Contents.joined(list(map(_contents, files, tables)))
    remark = f"{len(files):,} Parquet file(s), {verbatim.access(tables)}"
    return Container(location, contents, targets, names, remark=remark)


def _images_table(file: Location, column: str) -> Table:
    return file.table(f"parquet {column}", partial(_scan, file, column))


def _contents(file: Location, table: Table) -> Contents:
    contents = verbatim.contents_of(file, table, table["names"])
    if not len(table["paths"]):
        return contents
    paths = table["paths"].texts(range(len(table["paths"])))
    whole = Strings.of(path if protocol_of(path) else (file.parent / path).path for path in paths)
    return dataclasses.replace(contents, loose=LooseFiles(file.storage, "", whole))


def _targets(
    location: Location, files: list[Location], columns: list[Table], classes: Classes | None
) -> tuple[Column, list[str]]:
    kind, names = columns[0]["kind"], columns[0]["classes"]
    for file, table in zip(files, columns, strict=True):
        if (table["kind"], table["classes"]) != (kind, names):
            raise ChoiceNeeded(
                f"{printable(file)} has other classes or columns than {printable(files[0])}"
            )
    if kind == "labels":
        return with_classes(
            location, np.concatenate([t["values"] for t in columns]), names, classes
        )
    values = JsonColumn(Strings.joined([table["values"] for table in columns]))
    if kind == "names":
        return from_names(location, values.take(range(len(values.values))), classes)
    if classes is not None:
        raise ChoiceNeeded(f"{printable(location)}: classes= needs labels, and the target is none")
    return values, []


class _Remembering(Stream):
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
    parquet = _parquet_file(stream := _Remembering(file.blob))
    parts, names, paths = [make_spans([], [])], list[str](), list[str]()
    for group in range(parquet.num_row_groups):
        stream.reads.clear()
        with reading(f"{file} (the rows from {len(names)} on)"):
            # In small batches, since one array of a struct's field cannot pass 2 GB.
            batches = parquet.iter_batches(_BATCH_ROWS, [group], [column], use_threads=False)
            cells = [cell for batch in batches for cell in batch[column].to_pylist()]
        cells = [cell if isinstance(cell, dict) else {"bytes": cell} for cell in cells]
        base, raw = max(stream.reads, key=lambda read: len(read[1]), default=(0, b""))
        spans = verbatim.find_or_unpack([c["bytes"] or b"" for c in cells], raw, base, unpacked)
        spans["name"] += len(names)
        names += _names(cells, spans, len(names), paths)
        parts.append(spans)
    return {"spans": np.concatenate(parts), "names": Strings.of(names), "paths": Strings.of(paths)}


def _names(cells: list[dict[str, Any]], spans: Spans, first: int, paths: list[str]) -> list[str]:
    """A row that has only a path is pointed at that file, which is added to `paths`."""
    names = []
    for row, cell in enumerate(cells):
        if cell["bytes"] is None and cell.get("path"):
            paths.append(cell["path"])
            spans["file"][row], spans["length"][row] = -len(paths), WHOLE_FILE
            names.append(cell["path"])
        else:
            names.append(f"row {first + row}" + (f" ({cell['path']})" if cell.get("path") else ""))
    return names


def _targets_table(file: Location, image: str | None, target: str | list[str] | None) -> Table:
    return file.table(
        f"parquet targets {image!r} {target!r}", partial(_read_targets, file, image, target)
    )


def _read_targets(
    file: Location, image: str | None, target: str | list[str] | None, _: Unpacked
) -> Table:
    parquet = _parquet_file(Stream(file.blob))
    schema, types = parquet.schema_arrow, import_extra("pyarrow.types", "parquet")
    described = json.loads((schema.metadata or {}).get(b"huggingface", "{}"))
    features = described.get("info", {}).get("features") or {}
    image = _image_column(file, schema, types, image)
    target = _target_columns(file, schema.names, features, target)
    table: Table = {"image": image, "classes": []}
    if target is None:
        return table | {"kind": "labels", "values": np.full(parquet.metadata.num_rows, -1)}
    data = parquet.read([target] if isinstance(target, str) else target, use_threads=False)
    if not isinstance(target, str):
        return table | {"kind": "json", "values": _as_json(file, target, data.to_pylist())}
    column = data[target]
    kind = column.type.value_type if types.is_dictionary(column.type) else column.type
    if types.is_integer(kind):
        labels = np.array(
            [-1 if label is None else label for label in column.to_pylist()], np.int64
        )
        return table | {
            "kind": "labels",
            "values": labels,
            "classes": _class_names(features, target),
        }
    is_text = str(kind) in ("string", "large_string", "string_view")
    if is_text and target.lower() in LABEL_COLUMNS:
        return table | {"kind": "names", "values": JsonColumn.strings_of(column.to_pylist())}
    nothing: Any = (
        "" if is_text else {} if types.is_struct(kind) else [] if types.is_nested(kind) else np.nan
    )
    values = (nothing if value is None else value for value in column.to_pylist())
    return table | {"kind": "json", "values": _as_json(file, [target], values)}


def _as_json(file: Location, columns: list[str], values: Iterable[Any]) -> Strings:
    def refuse(value: Any) -> None:
        raise ChoiceNeeded(
            f"{printable(file)}: the target {some_of(columns)} holds {type(value).__name__} "
            "values; pass target= columns of numbers, text, or lists and structs of these"
        )

    return Strings.of(map(json.JSONEncoder(default=refuse).encode, values))


def _image_column(file: Location, schema: Any, types: Any, asked: str | None) -> str:
    def holds_bytes(kind: Any) -> bool:
        if types.is_struct(kind):
            return bool(kind.get_field_index("bytes") >= 0)
        return str(kind) in ("binary", "large_binary", "binary_view")

    found: list[str] = [field.name for field in schema if holds_bytes(field.type)]
    if not found:
        columns = some_of(schema.names)
        raise NoImagesError(f"{printable(file)}: expected a column of images; found {columns}")
    usual = [name for name in found if name.lower() in _IMAGE_COLUMNS]
    choices = [name for name in found if name == asked] if asked else usual or found
    if len(choices) != 1:
        raise ChoiceNeeded(f"{printable(file)}: pass image= one of {some_of(found)}")
    return choices[0]


def _target_columns(
    file: Location, names: list[str], features: dict[str, Any], asked: str | list[str] | None
) -> str | list[str] | None:
    if asked is not None:
        if unknown := [n for n in ([asked] if isinstance(asked, str) else asked) if n not in names]:
            raise ChoiceNeeded(
                f"{printable(file)} has no column {some_of(unknown)}; it has {some_of(names)}"
            )
        return asked
    labels = [name for name in names if _class_names(features, name)]
    for usual in (*LABEL_COLUMNS, *(() if labels else CAPTION_COLUMNS)):
        if found := [name for name in labels or names if name.lower() == usual]:
            return found[0]
    if len(labels) > 1:
        raise ChoiceNeeded(f"{printable(file)}: pass target= one of {some_of(labels)}")
    return labels[0] if labels else None


def _class_names(features: dict[str, Any], column: str) -> list[str]:
    feature = features.get(column)
    is_label = isinstance(feature, dict) and feature.get("_type") == "ClassLabel"
    return list(map(str, features[column].get("names") or [])) if is_label else []

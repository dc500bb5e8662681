"""The labels that lie inside LMDB records, read once, when the classes are first asked for."""

from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from functools import cached_property, partial
from typing import Any

import numpy as np

from stoker._base import limits
from stoker._base.errors import ChoiceNeeded, printable, transient_error
from stoker._sources import lmdb_pages
from stoker._sources.classes import Classes, with_classes
from stoker._sources.container import Container
from stoker._sources.formats import lmdb_records
from stoker._sources.formats.lmdb_records import ReadPart
from stoker._sources.lmdb_pages import Value
from stoker._sources.spans import Contents
from stoker._storage.cache.tables import Table, Unpacked
from stoker._storage.location import Location
from stoker._storage.storage import Blob

_RECORDS_AT_ONCE, _THREADS = 1024, 16


class Wrapped(Container):
    """Its records bring their own targets, so to know the classes all of them have to be read."""

    def __init__(
        self,
        database: Location,
        file: Location,
        layout: str,
        contents: Contents,
        classes: Classes | None,
        **options: Any,
    ) -> None:
        # The fingerprint in saved states leaves these targets out.
        super().__init__(database, contents, np.full(len(contents.spans), None), **options)
        self._find_labels = partial(file.table, "lmdb labels", partial(_scan, layout, contents))
        del self.classes
        if classes is not None:
            self.classes = self._classes(classes)

    @cached_property
    def classes(self) -> list[str]:  # type: ignore[override]
        return self._classes(None)

    def __repr__(self) -> str:
        return f"{type(self).__name__}({self.root!r}, {len(self)} images)"

    def _classes(self, asked: Classes | None) -> list[str]:
        if "labels" in (table := self._find_labels()):
            return with_classes(self.root, table["labels"], [], asked)[1]
        if asked is not None:
            raise ChoiceNeeded(
                f"{printable(self.root)}: classes= needs labels; it has other targets"
            )
        return []


def _scan(layout: str, contents: Contents, _: Unpacked) -> Table:
    (blob,), keys = contents.blobs, contents.names.take(range(len(contents.names)))
    by_key = {value.key: value for value in lmdb_pages.values(blob)}
    values = [by_key[key] for key in keys]
    if layout not in lmdb_records.PAIRS:
        return _labels(blob, values, lmdb_records.datum_label)
    # Nothing says where in a pickle its label starts, so each is read whole.
    unwrap = lmdb_records.PAIRS[layout]
    return _labels(blob, values, lambda read, size: unwrap(read(0, size), None)[1])


def _labels(blob: Blob, values: list[Value], find: Callable[[ReadPart, int], Any]) -> Table:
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

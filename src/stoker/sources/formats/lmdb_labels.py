"""The labels that lie inside LMDB records, read once, in the scan."""

from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from typing import Any

from stoker.cache.tables import Table
from stoker.errors import passing_fault
from stoker.sources.formats import lmdb_records
from stoker.sources.formats.lmdb_records import ReadPart
from stoker.sources.lmdb_pages import Value
from stoker.storage.storage import Blob

_RECORDS_AT_ONCE, _THREADS = 1024, 16


def of_datums(blob: Blob, values: list[Value]) -> Table:
    return _labels(blob, values, lmdb_records.datum_label)


def of_pairs(blob: Blob, values: list[Value], layout: str) -> Table:
    """Nothing says where in a pickle its label starts, so each is read whole."""
    unwrap = lmdb_records.PAIRS[layout]
    return _labels(blob, values, lambda read, size: unwrap(read(0, size), None)[1])


def _labels(blob: Blob, values: list[Value], find: Callable[[ReadPart, int], Any]) -> Table:
    def label_of(value: Value) -> Any:
        try:
            return find(partial(_part, blob, value), value.size)
        except Exception as error:
            if isinstance(error, ImportError) or passing_fault(error):
                raise
            return -1  # A bad record is reported with its batch, where it can be skipped.

    labels: list[Any] = []
    with ThreadPoolExecutor(_THREADS) as pool:
        for start in range(0, len(values), _RECORDS_AT_ONCE):
            some = values[start : start + _RECORDS_AT_ONCE]
            are_at_hand = all(value.content is not None for value in some)
            labels += (map if are_at_hand else pool.map)(label_of, some)
            if not all(type(label) is int and abs(label) < 1 << 63 for label in labels[start:]):
                return {"has_other_targets": True}
    return {"labels": labels}


def _part(blob: Blob, value: Value, start: int, length: int) -> bytes:
    if value.content is not None:
        return value.content[start : start + length]
    return blob.read(value.offset + start, min(length, value.size - start))

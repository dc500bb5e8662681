"""A source whose samples are parts of larger files, or are remote."""

import hashlib
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any, Protocol

import numpy as np
from numpy.typing import NDArray

from stoker._base import limits
from stoker._base.errors import portable, reading, sample_error, transient_error
from stoker._base.strings import Rows
from stoker._sources.fetching import Fetch, Fetcher
from stoker._sources.source import Record
from stoker._sources.spans import COMPRESSED_ZIP_MEMBER, Contents, Spans, unframed
from stoker._sources.stored import FilePath, RecordBatch, StoredDataset
from stoker._storage.location import Location, shown, url_identity
from stoker._storage.storage import Blob

# From a span's bytes and its row's target, to the image and the real target.
Unwrap = Callable[[bytes, Any], tuple[Any, Any]]


class Column(Protocol):
    def take(self, rows: Any, /) -> Any:
        """A list or an array."""


@dataclass(kw_only=True)
class _SpanExcerpt(RecordBatch):
    table: Spans
    files: list[Blob]
    names: list[str]
    unwrap: Unwrap | None
    # Of remote samples: where the local copy is, or what will bring the bytes.
    copies: dict[int, str] = field(default_factory=dict)
    fetches: dict[int, Fetch | bytes | Exception] = field(default_factory=dict)

    @property
    def has_all_targets(self) -> bool:
        return self.unwrap is None

    def name(self, index: int) -> str:
        return self.names[index]

    def record(self, index: int) -> Record:
        span, target = self.table[index], self.targets[index]
        limits.check_record(int(span["size"]))
        image = unframed(self._bytes(index), span, shown(self.files[index].path))
        if self.unwrap:
            image, target = self.unwrap(image, target)
        return Record(image, target, self.names[index])

    def settled(self) -> RecordBatch:
        return replace(self, fetches={index: self._outcome(index) for index in self.fetches})

    def _bytes(self, index: int) -> bytes:
        if isinstance(fetch := self.fetches.get(index), Exception):
            raise fetch
        if fetch is not None:
            return fetch if isinstance(fetch, bytes) else fetch.result()
        offset, length = int(self.table[index]["offset"]), int(self.table[index]["length"])
        if index in self.copies and (data := Fetcher.copy_at(self.copies[index], length)):
            return data
        limits.check_record(length)
        file = self.files[index]
        if self.table[index]["file"] < 0 or self.names[index].startswith(shown(file.path)):
            return file.read(offset, length)
        with reading(shown(file.path)):  # A packed sample has the name of its original.
            return file.read(offset, length)

    def _outcome(self, index: int) -> bytes | Exception:
        try:
            return self._bytes(index)
        except Exception as error:
            return portable(transient_error(error) or error)  # Pickling drops the causes.


class Container(StoredDataset):
    """It holds no open file, so it can be shared, forked and pickled freely.

    With `unwrap` the loader's threads take each sample apart in Python. Without it, they never
    leave the core.
    """

    def __init__(
        self,
        location: Location,
        contents: Contents,
        targets: Column,
        classes: Sequence[str] = (),
        *,
        remark: str,
        unwrap: Unwrap | None = None,
    ) -> None:
        self.root = str(location)
        self._place = location.identity
        self.classes = list(classes)
        self._contents = contents
        self._targets = targets
        self._remark = remark
        self._unwrap = unwrap
        self._fetcher = Fetcher.if_needed(location, contents)
        self.is_remote = self._fetcher is not None

    def __len__(self) -> int:
        return len(self._contents.spans)

    def name(self, index: int) -> str:
        return self._contents.names_of(self._contents.spans[[range(len(self))[index]]])[0]

    def record(self, index: int) -> Record:
        record_batch = self.record_batch([range(len(self))[index]])
        try:
            return record_batch.record(0)
        except Exception as error:
            raise sample_error(index, record_batch.name(0), error) from error

    def remark(self) -> str:
        fetching = self._fetcher.remark() if self._fetcher else ""
        return "; ".join(filter(None, [self._remark, fetching]))

    def listing(self, rows: Sequence[int]) -> tuple[list[bytes], list[Any]]:
        at = np.asarray(rows, np.int64)
        return self._contents.names.take(self._contents.spans["name"][at]), taken(self._targets, at)

    def identity(self) -> tuple[str, str] | None:
        return self._identity

    def version(self) -> str:
        return ""

    @cached_property
    def _identity(self) -> tuple[str, str] | None:
        blobs, loose = self._contents.blobs, self._contents.loose
        if self._unwrap or (loose and not (loose.versions and loose.versions.data)):
            return None
        samples = hashlib.sha256(np.ascontiguousarray(self._contents.spans).data)
        samples.update(self._contents.names.data)
        files = [(url_identity(blob.path), blob.version) for blob in blobs]
        versions = hashlib.sha256(repr(files).encode())
        versions.update(loose.versions.data if loose and loose.versions else b"")
        return f"{self._place} {samples.hexdigest()}", versions.hexdigest()

    def record_batch(self, rows: Sequence[int], held: Sequence[bool] = ()) -> RecordBatch:
        at = np.asarray(rows, np.int64)
        table = self._contents.spans[at]
        files = self._contents.files_of(table)
        paths: list[FilePath] = [file.path for file in files]
        record_batch = _SpanExcerpt(
            paths,
            taken(self._targets, at),
            _for_the_core(table, files),
            table=table,
            files=files,
            names=self._contents.names_of(table),
            unwrap=self._unwrap,
        )
        if self._fetcher:
            _fetch_ahead(self._fetcher, record_batch, held)
        in_python = (table["framing"] == COMPRESSED_ZIP_MEMBER) | (self._unwrap is not None)
        for index in np.flatnonzero(in_python).tolist():
            paths[index] = b""
        return record_batch


def reopenable(open_format: Callable[..., Any], location: Location, options: dict[str, Any]) -> Any:
    return open_format(location, **options)


def taken(column: Column, rows: Rows) -> list[Any]:
    values = column.take(np.asarray(rows, np.int64))
    return values.tolist() if isinstance(values, np.ndarray) else list(values)


def _for_the_core(table: Spans, files: list[Blob]) -> NDArray[np.int64]:
    columns = [table[name] for name in ("offset", "length", "size", "checksum", "framing")]
    return np.array([*columns, [file.stamp for file in files]], np.int64).T


def _fetch_ahead(fetcher: Fetcher, record_batch: _SpanExcerpt, held: Sequence[bool]) -> None:
    assert record_batch.spans is not None
    most = limits.record_size()
    for index, (offset, length) in enumerate(record_batch.spans[:, :2].tolist()):
        if length > most or (held and held[index]):
            record_batch.paths[index] = b""
            continue
        found = fetcher.find(record_batch.files[index], offset, length)
        if isinstance(found, Fetch):
            record_batch.fetches[index], record_batch.paths[index] = found, b""
        elif found:
            record_batch.copies[index] = record_batch.paths[index] = found
            record_batch.spans[index, 0] = 0

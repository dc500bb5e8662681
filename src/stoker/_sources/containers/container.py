"""Datasets whose samples are parts of larger files, or are remote."""

import hashlib
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any, Protocol

import numpy as np
from numpy.typing import NDArray

from stoker._base import limits
from stoker._base.errors import (
    DataError,
    FileChanged,
    portable,
    reading,
    sample_error,
    transient_error,
)
from stoker._base.strings import Rows
from stoker._base.urls import shown, url_identity
from stoker._sources.containers.archives import zip_member
from stoker._sources.containers.fetching import Fetch, Fetcher
from stoker._sources.containers.reopening import Reopener
from stoker._sources.containers.spans import BARE, Contents, Spans, unframed
from stoker._sources.source import Record
from stoker._sources.stored import FilePath, RecordBatch, StoredDataset
from stoker._storage import local
from stoker._storage.cache import checksummed, tables
from stoker._storage.cache.copies import Copies
from stoker._storage.location import Location
from stoker._storage.storage import Blob

# Turns a span's bytes and its row's target into the image and the real target. If the image's place
# in the span is known beforehand, the row's target has it as `image`, a slice. If its `is_apart` is
# true, its `target_in` takes the rest of the span.
Unwrap = Callable[[bytes, Any], tuple[Any, Any]]

# The columns that the core gets for each sample are these, and then its file's stamp.
_CORE_FIELDS = ["offset", "length", "size", "checksum", "framing"]
_OFFSET, _STAMP = 0, len(_CORE_FIELDS)
_ZIP_HEADER_ROOM = 1 << 10


class Column(Protocol):
    """The targets of a dataset."""

    def take(self, rows: Any, /) -> Any:
        """Returns those of some rows, as a list or an array."""


@dataclass(kw_only=True)
class _SpanBatch(RecordBatch):
    """Some samples of a Container, with all that a worker needs to read them."""

    rows: NDArray[np.int64]
    table: Spans
    files: list[Blob]
    names: list[str]
    unwrap: Unwrap | None
    outline: tuple[int, int]
    reopener: Reopener | None
    is_remote: bool
    # A remote sample has the path of its local copy, or the read that will bring its bytes.
    copies: dict[int, str] = field(default_factory=dict)
    fetches: dict[int, Fetch | bytes | Exception] = field(default_factory=dict)

    def __getstate__(self) -> dict[str, Any]:
        """A batch of masks is reached only through targets, so nobody has settled it."""
        return vars(self.settled())

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        self.follow_reopening()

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

    def image_start(self, index: int, length: int) -> bytes:
        span, file = self.table[index], self.files[index]
        offset, size = int(span["offset"]), file.size if span["length"] < 0 else int(span["length"])
        if span["framing"] != BARE:
            head = file.read(offset, min(size, length + _ZIP_HEADER_ROOM))
            return b"" if self.unwrap else zip_member(head, min(length, int(span["size"])))
        place = getattr(self.targets[index], "image", None) if self.unwrap else slice(0, size)
        if not isinstance(place, slice) or size < 0:
            return b""
        return file.read(offset + place.start, min(length, place.stop - place.start))

    def image_parts(self) -> tuple[list[FilePath], NDArray[np.int64]] | None:
        if self.is_remote or not (self.unwrap and self.targets):
            return None
        if not all(getattr(parts, "is_apart", False) for parts in self.targets):
            return None
        bounds = [(parts.image.start, parts.image.stop) for parts in self.targets]
        return [file.path for file in self.files], np.array(bounds, np.int64)

    def target_in(self, index: int, rest: bytes) -> Any:
        return self.targets[index].target_in(rest)

    def settled(self) -> RecordBatch:
        return replace(self, fetches={index: self._outcome(index) for index in self.fetches})

    def follow_reopening(self) -> None:
        """Switches each sample to the file of the reopened dataset, if nothing else differs."""
        if self.reopener is None or not isinstance(latest := self.reopener.latest, Container):
            return
        if latest.outline != self.outline:
            return
        assert self.spans is not None
        theirs = latest.unfetched_batch(self.rows)
        is_same = self.table[_CORE_FIELDS] == theirs.table[_CORE_FIELDS]
        for index in np.flatnonzero(is_same).tolist():
            ours, file = self.files[index], theirs.files[index]
            if (
                ours.stamp not in (0, file.stamp)
                and file.stamp != 0
                and self.names[index] == theirs.names[index]
                and _are_equal(self.targets[index], theirs.targets[index])
            ):
                self.files[index], self.spans[index, _STAMP] = file, file.stamp
                self.paths[index] = self.paths[index] and file.path

    def _bytes(self, index: int) -> bytes:
        if isinstance(fetch := self.fetches.get(index), Exception):
            raise fetch
        if fetch is not None:
            return fetch if isinstance(fetch, bytes) else fetch.result()
        if index in self.copies and (data := Copies.read(self.copies[index])):
            return data
        limits.check_record(int(self.table[index]["length"]))
        path = shown(self.files[index].path)
        if self.table[index]["file"] < 0 or self.names[index].startswith(path):
            return self._read_or_recover(index)
        with reading(path):  # A packed sample has the name of its original.
            return self._read_or_recover(index)

    def _read(self, index: int) -> bytes:
        span = self.table[index]
        return self.files[index].read(int(span["offset"]), int(span["length"]))

    def _read_or_recover(self, index: int) -> bytes:
        try:
            return self._read(index)
        except ValueError:
            if self.reopener is None or self.files[index].stamp == 0:
                raise
        with self.reopener.lock:
            self.follow_reopening()  # Another thread may have done the work.
            try:
                return self._read(index)
            except ValueError as error:
                if not self._reopen(self.reopener, index, error):
                    raise
            self.follow_reopening()
            return self._read(index)

    def _reopen(self, reopener: Reopener, index: int, error: Exception) -> bool:
        """Returns False if that cannot help."""
        file = self.files[index]
        if isinstance(error, checksummed.LostCacheFile):
            # If the dataset has gone on to another file, its source has changed.
            latest = reopener.latest
            if isinstance(latest, Container) and not latest.has_file(file.path):
                raise FileChanged(f"{error}, and the dataset has changed since it was opened")
            reopener.reopen()
            return True
        stamp = local.current_stamp(file.path)
        if stamp == file.stamp or not reopener.is_new(file.path, stamp):
            return False
        try:
            reopener.reopen()
        except DataError:
            return False
        return True

    def _outcome(self, index: int) -> bytes | Exception:
        try:
            return self._bytes(index)
        except Exception as error:
            return portable(transient_error(error) or error)  # Pickling drops the causes.


class Container(StoredDataset):
    """A dataset in archives, databases or remote files.

    It keeps none of them open, so it can be shared, forked and pickled. With `unwrap`, the loader's
    threads take each sample apart in Python, unless it is local and the image's place is known.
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
        self.classes = list(classes)
        self.reopener: Reopener | None = None
        # If it is opened again, it must have as many samples, and the same classes.
        self.outline = len(contents.spans), _digest(repr(self.classes).encode())
        self._place = location.identity
        self._contents = contents
        self._targets = targets
        self._remark = remark
        self._unwrap = unwrap
        self._holds = list(filter(None, map(tables.hold_on, contents.blobs)))
        self._fetcher = Fetcher.if_needed(location, contents)
        self.is_remote = self._fetcher is not None

    def __len__(self) -> int:
        return len(self._contents.spans)

    def name(self, index: int) -> str:
        return self._contents.names_of(self._contents.spans[[range(len(self))[index]]])[0]

    def record(self, index: int) -> Record:
        row = range(len(self))[index]
        try:
            return super().record(row)
        except Exception as error:
            raise sample_error(index, self.name(row), error) from error

    def remark(self) -> str:
        fetching = self._fetcher.remark() if self._fetcher else ""
        return "; ".join(filter(None, [self._remark, fetching]))

    def listing(self, rows: Sequence[int]) -> tuple[list[bytes], list[Any]]:
        at = np.asarray(rows, np.int64)
        return self._contents.names.take(self._contents.spans["name"][at]), taken(self._targets, at)

    def identity(self) -> tuple[str, str] | None:
        loose = self._contents.loose
        if self._unwrap or (loose and not loose.has_versions):
            return None
        return f"{self._place} {self._samples_digest}", self.version()

    def identity_of_images(self) -> tuple[str, str] | None:
        loose, blobs = self._contents.loose, self._contents.blobs
        lacks_versions = loose and not (loose.has_versions or self.has_local_image_files)
        if lacks_versions or any(blob.size and not (blob.version or blob.stamp) for blob in blobs):
            return None
        return f"{self._place} {self._samples_digest}", self.version()

    def version(self) -> str:
        """Returns text that changes when any of its local containers does. It looks at each."""
        latest = self.reopener.latest if self.reopener else None
        contents = (latest if isinstance(latest, Container) else self)._contents
        files = [(url_identity(blob.path), _current_version(blob)) for blob in contents.blobs]
        return f"{_digest(repr(files).encode()):x} {self._loose_digest:x}"

    @property
    def has_local_image_files(self) -> bool:
        """Whether some samples are local files of their own, which `version` does not cover."""
        loose = self._contents.loose
        return loose is not None and isinstance(loose.storage, local.LocalStorage)

    @property
    def shards(self) -> list[str]:
        """The paths that start its samples' names, if the samples are in several files."""
        starts = list(dict.fromkeys(filter(None, self._contents.prefixes)))
        return starts if len(starts) > 1 else []

    def has_file(self, path: str) -> bool:
        return any(blob.path == path for blob in self._contents.blobs)

    def record_batch(self, rows: Sequence[int], held: Sequence[bool] = ()) -> RecordBatch:
        batch = self.unfetched_batch(np.asarray(rows, np.int64))
        batch.follow_reopening()
        if self._fetcher:
            _fetch_ahead(self._fetcher, batch, held)
        if self._unwrap is not None:
            batch.paths[:] = [b""] * len(batch.paths)
        return batch

    def unfetched_batch(self, rows: NDArray[np.int64]) -> _SpanBatch:
        """Returns where some samples are, without starting any remote read."""
        table = self._contents.spans[rows]
        files = self._contents.files_of(table)
        paths: list[FilePath] = [file.path for file in files]
        columns = [*(table[name] for name in _CORE_FIELDS), [file.stamp for file in files]]
        return _SpanBatch(
            paths,
            taken(self._targets, rows),
            np.array(columns, np.int64).T,
            rows=rows,
            table=table,
            files=files,
            names=self._contents.names_of(table),
            unwrap=self._unwrap,
            outline=self.outline,
            reopener=self.reopener,
            is_remote=self.is_remote,
        )

    @cached_property
    def _samples_digest(self) -> str:
        samples = hashlib.sha256(np.ascontiguousarray(self._contents.spans).data)
        samples.update(self._contents.names.data)
        return samples.hexdigest()

    @cached_property
    def _loose_digest(self) -> int:
        loose = self._contents.loose
        return _digest(loose.versions.data if loose and loose.versions else b"")


def reopenable(open_format: Callable[..., Any], location: Location, options: dict[str, Any]) -> Any:
    """Opens a dataset. If it is a Container, it can then open itself again if a file is lost."""
    reopener = Reopener(open_format, location, options)
    dataset = reopener.open(location)
    if isinstance(dataset, Container):
        dataset.reopener = reopener
    return dataset


def taken(column: Column, rows: Rows) -> list[Any]:
    """Returns the targets of some rows as a list of Python values."""
    values = column.take(np.asarray(rows, np.int64))
    return values.tolist() if isinstance(values, np.ndarray) else list(values)


def _digest(data: bytes) -> int:
    return int.from_bytes(hashlib.sha256(data).digest()[:16], "little")


def _current_version(blob: Blob) -> str:
    """A file that cannot be reached has not been seen to change."""
    stamp = local.current_stamp(blob.path) if blob.stamp > 0 else local.UNREACHABLE
    return blob.version if stamp == local.UNREACHABLE else str(stamp)


def _are_equal(ours: Any, theirs: Any) -> bool:
    """Compares two targets, which may hold arrays and NaN at any depth."""
    if isinstance(ours, int | str):
        return type(ours) is type(theirs) and ours == theirs
    if isinstance(ours, dict) and isinstance(theirs, dict):
        return _are_equal(list(ours.items()), list(theirs.items()))
    if isinstance(ours, list | tuple) and isinstance(theirs, list | tuple):
        return len(ours) == len(theirs) and all(map(_are_equal, ours, theirs))
    if hasattr(ours, "__array__") or isinstance(ours, float):
        return np.array_equal(ours, theirs, equal_nan=np.asarray(ours).dtype.kind == "f")
    return bool(ours == theirs)


def _fetch_ahead(fetcher: Fetcher, batch: _SpanBatch, held: Sequence[bool]) -> None:
    assert batch.spans is not None
    most = limits.record_size()
    for index, (offset, length) in enumerate(batch.spans[:, :2].tolist()):
        if length > most or (held and held[index]):
            batch.paths[index] = b""
            continue
        found = fetcher.find(batch.files[index], offset, length)
        if isinstance(found, Fetch):
            batch.fetches[index], batch.paths[index] = found, b""
        elif found:
            batch.copies[index] = batch.paths[index] = found
            batch.spans[index, _OFFSET], batch.spans[index, _STAMP] = 0, checksummed.key_of(found)

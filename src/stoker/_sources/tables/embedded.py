"""Images whose encoded bytes are the cells of a table.

Cells that lie in a mapped file are read from that file by the core, like those of any container.
The disk is then read on many threads, and a worker process is sent only offsets. Cells in memory
are handed over with their batch.
"""

import bisect
import contextlib
import hashlib
import os
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from stoker._base import limits
from stoker._base.errors import import_extra, sample_error
from stoker._base.strings import Rows
from stoker._base.urls import redacted
from stoker._sources.containers.container import Column, taken
from stoker._sources.containers.spans import BARE, WHOLE_FILE
from stoker._sources.source import Record
from stoker._sources.stored import RecordBatch, StoredDataset
from stoker._sources.tables.cells import ArrowCells, Cells
from stoker._sources.tables.columns import StatesSizes
from stoker._storage import local
from stoker._storage.storage import Blob, changed

_IN_MEMORY, _NULL = -1, -2  # in place of a file's number
_PROBES, _PROBE_BYTES = 4, 256
_OFFSET_TYPES: dict[str, np.dtype[Any]] = {
    "binary": np.dtype("<i4"),
    "large_binary": np.dtype("<i8"),
}


class _MappedRange(NamedTuple):
    """A range of addresses that shows a file."""

    start: int
    stop: int
    path: str
    offset: int


def _mappings_of_this_process() -> list[_MappedRange]:
    """Lists the files that are mapped for reading and still exist, where Linux tells them."""
    found = []
    with contextlib.suppress(OSError), open("/proc/self/maps", "rb") as lines:
        for line in lines:
            addresses, access, offset, _, _, *rest = line.rstrip(b"\n").split(maxsplit=5)
            if access.startswith(b"r--") and rest and not rest[0].endswith(b" (deleted)"):
                start, stop = (int(address, 16) for address in addresses.split(b"-"))
                found.append(_MappedRange(start, stop, os.fsdecode(rest[0]), int(offset, 16)))
    return found


class _File:
    """A file that holds cells. It follows a chmod, a touch or a fresh copy, but not a rewrite."""

    def __init__(self, path: str, places: NDArray[np.int64]) -> None:
        """`places` has the offset and the length of each of its cells."""
        self._inode = (status := os.stat(path)).st_ino
        self.blob = Blob(local.LOCAL, path, status.st_size, stamp=local.current_stamp(path))
        self._probes = [
            (offset + length // 2, min(_PROBE_BYTES, length // 2))
            for offset, length in places[:: len(places) // _PROBES + 1].tolist()
        ]
        self._sample = self._read_probes(self.blob)

    def current(self) -> Blob | None:
        """Returns None if the file has been removed or replaced, which leaves a mapping whole."""
        if (stamp := local.current_stamp(self.blob.path)) == self.blob.stamp:
            return self.blob
        try:
            status, now = os.stat(self.blob.path), self.blob._replace(stamp=stamp)
            if status.st_size == now.size and self._read_probes(now) == self._sample:
                self.blob = now
            elif status.st_ino != self._inode:
                return None
        except FileNotFoundError:
            return None
        except (OSError, ValueError):
            pass  # Reading the sample fails too, with an error that names it.
        return self.blob

    def _read_probes(self, blob: Blob) -> list[bytes]:
        return [blob.read(offset, length) for offset, length in self._probes]


class EncodedCells:
    """Knows where the bytes of each cell are."""

    def __init__(self, cells: Cells) -> None:
        # For each row: the number of its file, and its offset and its length there.
        self.places = np.zeros((len(cells), 3), np.int64)
        self.places[:, 0] = _IN_MEMORY
        self.files: list[_File] = []
        self._has_mappings = True
        self._memory: Any = cells
        if isinstance(cells, ArrowCells):
            self._find_in_files(cells.array, _mappings_of_this_process())
        else:
            values = (cell for chunk in cells.chunks() for cell in chunk)
            self._memory = np.array([bytes(cell or b"") for cell in values], object)
        self.places[cells.nulls(), 0] = _NULL

    def __getstate__(self) -> dict[str, Any]:
        """Leaves out what is in files, since pickling would copy it."""
        if not self.files:
            return vars(self)
        arrow, array = import_extra("pyarrow", "parquet"), self._memory.array
        kept = [
            chunk if _IN_MEMORY in self.places[rows, 0] else arrow.nulls(len(chunk), chunk.type)
            for rows, chunk in _with_rows(array)
        ]
        memory = ArrowCells(arrow.chunked_array(kept, array.type))
        return vars(self) | {"_memory": memory, "_has_mappings": False}

    def find(
        self, rows: NDArray[np.int64]
    ) -> tuple[list[Blob | None], NDArray[np.int64], dict[int, NDArray[np.uint8]]]:
        """Returns each cell's file and place, and by position the bytes of those in memory."""
        places, blobs = self.places[rows], {}
        for number in np.unique(places[:, 0][places[:, 0] >= 0]).tolist():
            if (blob := self.files[number].current()) or not self._has_mappings:
                blobs[number] = blob or self.files[number].blob
            else:
                places[places[:, 0] == number, 0] = _IN_MEMORY
        held = np.flatnonzero(places[:, 0] == _IN_MEMORY)
        is_arrow = isinstance(self._memory, ArrowCells)
        cells = self._memory.buffers(rows[held]) if is_arrow else self._memory[rows[held]]
        views = (np.frombuffer(cell, np.uint8) for cell in cells)
        files = list(map(blobs.get, places[:, 0].tolist()))
        return files, places, dict(zip(held.tolist(), views, strict=True))

    def _find_in_files(self, array: Any, mappings: list[_MappedRange]) -> None:
        if (kind := _OFFSET_TYPES.get(str(array.type))) is None:
            return
        starts, found = [mapping.start for mapping in mappings], dict[str, list[slice]]()
        for rows, chunk in _with_rows(array):
            _, offsets, data = chunk.buffers()
            if not (data and (at := bisect.bisect(starts, data.address))):
                continue
            if data.address + data.size <= (mapping := mappings[at - 1]).stop:
                ends = np.frombuffer(offsets, kind, len(chunk) + 1, chunk.offset * kind.itemsize)
                self.places[rows, 1] = ends[:-1]
                self.places[rows, 1] += data.address - mapping.start + mapping.offset
                self.places[rows, 2] = np.diff(ends)
                found.setdefault(mapping.path, []).append(rows)
        for path, parts in found.items():
            with contextlib.suppress(OSError):  # Then only the mapping can reach it.
                self.files.append(_File(path, np.concatenate([self.places[p, 1:] for p in parts])))
                for rows in parts:
                    self.places[rows, 0] = len(self.files) - 1


def _with_rows(array: Any) -> Iterator[tuple[slice, Any]]:
    """Yields each chunk of an Arrow array that has rows, after the range of those."""
    stop = 0
    for chunk in filter(len, array.chunks):
        yield slice(stop, stop := stop + len(chunk)), chunk


@dataclass(kw_only=True)
class _CellBatch(RecordBatch):
    place: str
    rows: list[int]
    originals: list[str | None]
    files: list[Blob | None]

    def name(self, index: int) -> str:
        if (file := self.files[index]) and not file.stamp:
            return file.path
        return f"{self.place}/{_name(self.rows[index], self.originals[index])}"

    def record(self, index: int) -> Record:
        return Record(self._bytes(index), self.targets[index], self.name(index))

    def image_start(self, index: int, length: int) -> bytes:
        return self._bytes(index, length) if self._span(index)[1] != WHOLE_FILE else b""

    def _span(self, index: int) -> list[int]:
        assert self.spans is not None
        return list(self.spans[index, :2].tolist())

    def _bytes(self, index: int, most: int | None = None) -> bytes:
        if (file := self.files[index]) is None:
            if (cell := self.encoded.get(index)) is None or not len(cell):
                raise ValueError("its cell is null or empty")
            return cell.tobytes()
        offset, length = self._span(index)
        limits.check_record(length)
        try:
            return file.read(offset, min(length, most or length))
        except FileNotFoundError:
            if file.stamp:  # The sample is sound, so it must not be skipped.
                raise changed() from None
            raise


class EmbeddedImages(StatesSizes, StoredDataset):
    """Rows that hold an image's bytes. A row that has none may have the path of a local file.

    They are turned upright, as `datasets` turns them.
    """

    upright = True

    def __init__(
        self,
        place: str,
        images: EncodedCells,
        paths: Column | None,
        rows: NDArray[np.int64] | None,
        targets: Column,
        classes: list[str],
    ) -> None:
        """`rows` selects from the images and the paths."""
        self.root = place
        self.classes = classes
        self._images = images
        self._paths = paths
        self._folder = os.getcwd()
        self._rows = np.arange(len(images.places)) if rows is None else rows
        self._targets = targets

    def __len__(self) -> int:
        return len(self._rows)

    @cached_property
    def has_local_image_files(self) -> bool:
        return self._paths is not None and _NULL in self._images.places[self._rows, 0]

    def record(self, index: int) -> Record:
        row = range(len(self))[index]
        try:
            return super().record(row)
        except Exception as error:
            raise sample_error(index, self.name(row), error) from error

    def record_batch(self, rows: Sequence[int], held: Sequence[bool] = ()) -> RecordBatch:
        own = self._rows[np.asarray(rows, np.int64)]
        files, places, encoded = self._images.find(own)
        originals = self._originals(own)
        for slot in np.flatnonzero(places[:, 0] == _NULL).tolist():
            if original := originals[slot]:
                files[slot] = Blob(local.LOCAL, os.path.join(self._folder, original))
        spans = np.tile(np.array([0, WHOLE_FILE, WHOLE_FILE, -1, BARE, 0], np.int64), (len(own), 1))
        are_parts = places[:, 0] >= 0
        spans[are_parts, :3] = places[are_parts][:, [1, 2, 2]]
        spans[:, -1] = [file.stamp if file else 0 for file in files]
        return _CellBatch(
            [file.path if file else b"" for file in files],
            taken(self._targets, rows),
            spans,
            encoded=encoded,
            place=self.root,
            rows=own.tolist(),
            originals=originals,
            files=files,
        )

    def name(self, index: int) -> str:
        return self.record_batch([range(len(self))[index]]).name(0)

    def listing(self, rows: Sequence[int]) -> tuple[list[bytes], list[Any]]:
        own = self._rows[np.asarray(rows, np.int64)]
        names = map(_name, own.tolist(), self._originals(own))
        return list(map(os.fsencode, names)), taken(self._targets, rows)

    def origins(self, rows: Sequence[int]) -> list[bytes]:
        """Returns each row's file and its offset there, which are the same in any selection."""
        paths = [os.fsencode(file.blob.path) for file in self._images.files]
        places = self._images.places[self._rows[np.asarray(rows, np.int64)]].tolist()
        return [b"%b %d" % (paths[file], offset) for file, offset, _ in places if file >= 0]

    def identity(self) -> tuple[str, str] | None:
        return (self._digest, self.version()) if self._digest else None

    def version(self) -> str:
        stamps = [local.current_stamp(file.blob.path) for file in self._images.files]
        return hashlib.sha256(repr(stamps).encode()).hexdigest()[:32]

    def remark(self) -> str:
        count = len(self._images.files)
        return f"{count:,} Arrow file(s), read in place" if count else "from memory"

    @cached_property
    def _digest(self) -> str:
        """Is empty unless every image is in a file, since only files outlast the process."""
        places = self._images.places[self._rows]
        if (places[:, 0] < 0).any():
            return ""
        digest = hashlib.sha256(repr([file.blob.path for file in self._images.files]).encode())
        digest.update(places.data)
        return digest.hexdigest()

    def _originals(self, rows: Rows) -> list[str | None]:
        return [None] * len(rows) if self._paths is None else taken(self._paths, rows)


def _name(row: int, original: str | None) -> str:
    """Names a row by its number and its original file, whose folder may have moved."""
    return f"row {row} ({redacted(original).rpartition('/')[2]})" if original else f"row {row}"

"""The sizes of a source's images, found without decoding them."""

import hashlib
import os
import struct
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from functools import partial
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from stoker import _core
from stoker._base.errors import sample_error, transient_error
from stoker._base.host import instruction_set
from stoker._base.indices import Indices
from stoker._base.progress import progress
from stoker._base.seeding import seeded
from stoker._codecs import pillow
from stoker._sources.arrays import Arrays, pixels_of
from stoker._sources.source import Source
from stoker._sources.stored import RecordBatch, Stored
from stoker._storage.cache import tables
from stoker._storage.local import file_version

# Each row has a height and a width as stored, and 1 if EXIF orientation swaps the two. The row of
# a file that cannot be read is all zeros.
Headers = NDArray[np.int32]

# Up to this many headers take only seconds, so they are read even if there is metadata.
_ALWAYS_READ, _ALWAYS_FETCHED = 1 << 16, 1 << 10
_SPOT_CHECKS = 256
# The second length is for a file whose EXIF data or colour profile fills the first.
_HEAD_BYTES = (1 << 14, 1 << 18)
_THREADS, _REMOTE_THREADS = 4, 32
_CHUNK = 64
_LEAST_FOR_A_LASTING_BAR = 4096
_NO_LIMIT = 1 << 62
_JPEG, _PNG = b"\xff\xd8\xff", b"\x89PNG\r\n\x1a\n\0\0\0\rIHDR"


class SizeOptions(NamedTuple):
    decoding: pillow.DecodeOptions
    wants_orientation: bool  # If not, the third column of `Headers` may be 0 for any file.


def stated_sizes(source: Source, rows: Indices, options: SizeOptions) -> Headers | None:
    """Returns the sizes that the dataset's metadata gives, unless they may not be the files'.

    Metadata is often from before the images were scaled or cropped, and does not say whether it
    follows EXIF orientation.
    """
    if not isinstance(source, Stored) or options.wants_orientation:
        return None
    is_quick = len(rows) <= (_ALWAYS_FETCHED if source.is_remote else _ALWAYS_READ)
    if is_quick or (stated := source.stated_sizes()) is None:
        return None
    headers = np.zeros((len(rows), 3), np.int32)
    headers[:, :2] = np.clip(stated[rows], 0, np.iinfo(np.int32).max)
    is_stated = headers[:, :2].all(axis=1)
    if not len(known := np.flatnonzero(is_stated)):
        return None
    some = np.unique(known[np.linspace(0, len(known) - 1, _SPOT_CHECKS, dtype=np.int64)])
    real = _read(source, rows[some], options)[:, :2]
    if (real != headers[some, :2])[real[:, 0] > 0].any():
        return None
    if not is_stated.all():
        headers[~is_stated] = _saved(source, rows[~is_stated], options)
    return headers


def read_sizes(source: Source, rows: Indices, options: SizeOptions) -> Headers:
    """Returns what the headers of some rows say. The rows must be distinct."""
    if isinstance(source, Arrays):
        return np.tile(np.array([*pixels_of(source).shape[1:3], 0], np.int32), (len(rows), 1))
    if not isinstance(source, Stored):
        with seeded(0):
            return _read(source, rows, options)
    if 2 * len(rows) < len(source):
        return _saved(source, rows, options)
    # All the large subsets of a dataset share one table.
    return _saved(source, np.arange(len(source)), options)[rows]


def _saved(source: Stored, rows: Indices, options: SizeOptions) -> Headers:
    if (identity := source.identity_of_images()) is None:
        return _read(source, rows, options)
    names, versions = hashlib.sha256(rows.tobytes()), hashlib.sha256()
    for chunk in _chunks(rows, 1 << 14) if source.has_local_image_files else ():
        paths = source.record_batch(chunk, held=[True] * len(chunk)).paths
        names.update(b"\0".join(map(os.fsencode, paths)))
        versions.update(repr(list(map(file_version, paths))).encode())
    table = tables.saved(
        f"image sizes {identity[0]} {names.hexdigest()} {options}",
        f"{identity[1]} {versions.hexdigest()}",
        lambda _: {"headers": _read(source, rows, options)},
        source=os.path.abspath(source.root) if os.path.exists(source.root) else "",
    )
    headers: Headers = table["headers"]
    return headers


def _chunks(rows: Indices, size: int) -> Iterator[list[int]]:
    return (rows[start : start + size].tolist() for start in range(0, len(rows), size))


def _read(source: Source, rows: Indices, options: SizeOptions) -> Headers:
    is_stored = isinstance(source, Stored)
    threads = _REMOTE_THREADS if getattr(source, "is_remote", False) is True else _THREADS
    read = partial(_read_chunk, source, options)
    headers, is_brief = np.zeros((len(rows), 3), np.int32), len(rows) < _LEAST_FOR_A_LASTING_BAR
    with (
        progress("Reading image sizes", len(rows), transient=is_brief) as advance,
        ThreadPoolExecutor(threads, "stoker-sizes") as pool,
    ):
        # A round at a time, so that an error or Ctrl-C does not wait for the whole dataset.
        for start in range(0, len(rows), step := _CHUNK * threads):
            some = rows[start : start + step]
            chunks = _chunks(some, -(-len(some) // threads))
            found = pool.map(read, chunks) if is_stored else map(read, chunks)
            headers[start : start + step] = np.concatenate(list(found))
            advance(len(some))
    return headers


def _read_chunk(source: Source, options: SizeOptions, rows: Sequence[int]) -> Headers:
    headers, reader = np.zeros((len(rows), 3), np.int32), _HeaderReader(options)
    batch = source.record_batch(rows, [True] * len(rows)) if isinstance(source, Stored) else None
    for slot, row in enumerate(rows):
        try:
            heads = _heads(batch, slot) if batch else ()
            header = next(filter(None, map(reader.of_head, heads)), None)
            if header is None:
                record = source.record_batch([row]).record(0) if batch else source.record(row)  # type: ignore[attr-defined]
                header = reader.of_image(record.image)
            headers[slot] = header
        except Exception as error:
            # A bad file is the error policy's when its turn comes, but the network's state must
            # not decide the order.
            if transient_error(error):
                raise sample_error(row, batch.name(slot) if batch else None, error) from error
    return headers


def _heads(batch: RecordBatch, slot: int) -> Iterator[bytes]:
    """Yields ever more of a file. A read that fails is left to `record`, which may recover."""
    with suppress(Exception):
        for length in _HEAD_BYTES:
            yield (head := batch.image_start(slot, length))
            if len(head) < length or not head.startswith(_JPEG):
                return


class _HeaderReader:
    """Reads one header after another, on one thread."""

    def __init__(self, options: SizeOptions) -> None:
        self._options = options
        self._renderer = _core.Renderer(instruction_set(), None, 0)

    def of_head(self, head: bytes) -> tuple[int, int, bool] | None:
        """Returns None if the start of the file does not settle it."""
        wants_orientation = self._options.wants_orientation
        if head.startswith(_JPEG) and (file := self._renderer.open_file(head, _NO_LIMIT)):
            is_known = file.orientation or not wants_orientation
            return (file.height, file.width, file.orientation >= 5) if is_known else None
        # A PNG file may have its EXIF data after its pixels.
        if head.startswith(_PNG) and not wants_orientation:
            width, height = struct.unpack_from(">ii", head, len(_PNG))
            return max(height, 0), max(width, 0), False
        return None

    def of_image(self, image: bytes | np.ndarray) -> tuple[int, int, bool]:
        if isinstance(image, np.ndarray):
            return image.shape[0], image.shape[1], False
        if header := self.of_head(image):
            return header
        decoding = self._options.decoding._replace(exif_orientation=False)
        opened = pillow.open_image(image, decoding)
        if opened.format == "TIFF" and pillow.orientation(image, decoding) >= 5:
            opened = pillow.load_image(image, decoding)  # Pillow turns these as it loads them.
            return opened.height, opened.width, False
        is_turned = self._options.wants_orientation and pillow.orientation(image, decoding) >= 5
        return opened.height, opened.width, is_turned

"""Reads the samples of a dataset into the form that a pack stores."""

import io
import json
import threading
import zlib
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from typing import Any, NamedTuple

import numpy as np
from PIL import Image

from stoker import _core
from stoker._base.errors import sample_error
from stoker._base.host import instruction_set
from stoker._codecs.settings import pixel_limit
from stoker._sources.arrays import as_rgb
from stoker._sources.source_set import Locations, SourceSet

# The source is likely on a network, where reads mostly wait.
_THREADS = 16
_SAMPLES_AT_ONCE = 256


class FloatRow(list[float]):
    """The values of a float32 row, such as a multi-hot target, which is read back as an array."""


class Sample(NamedTuple):
    value: bytes
    name: str
    target: Any
    size: int
    checksum: int


class Reader:
    """Reads and indexes samples on many threads, one batch ahead of the writer."""

    def __init__(self, source_set: SourceSet, as_pixels: bool) -> None:
        self._source_set = source_set
        self._as_pixels = as_pixels
        self._this_thread = threading.local()

    def read(self, start: int, stop: int) -> Iterator[list[Sample]]:
        pool, ahead = ThreadPoolExecutor(_THREADS), None
        try:
            for first in range(start, stop, _SAMPLES_AT_ONCE):
                indices = np.arange(first, min(first + _SAMPLES_AT_ONCE, stop))
                sample = partial(
                    self._sample, self._source_set.locate(indices).with_record_batches(), first
                )
                due, ahead = ahead, pool.map(sample, range(len(indices)))
                yield from [list(due)] if due else []
            yield list(ahead or ())
        finally:
            pool.shutdown(wait=False, cancel_futures=True)

    def _sample(self, locations: Locations, first: int, slot: int) -> Sample:
        source, row = locations.place(slot)
        name = locations.name(slot)
        try:
            image, target, name = source.record(row)
            content = image if isinstance(image, bytes) else self._stored_pixels(image)
            index = self._renderer().index_to_store(content) if content is image else b""
            target = plain_target(target)
            return Sample(content + index, name, target, len(content), zlib.crc32(content))
        except Exception as error:
            raise sample_error(first + slot, name, error) from error

    def _stored_pixels(self, pixels: np.ndarray) -> bytes:
        if self._as_pixels:
            return pixels.tobytes()
        file = io.BytesIO()
        Image.fromarray(as_rgb(pixels)).save(file, "PNG", compress_level=1)
        return file.getvalue()

    def _renderer(self) -> _core.Renderer:
        if not hasattr(self._this_thread, "renderer"):
            self._this_thread.renderer = _core.Renderer(instruction_set(), None, pixel_limit())
        renderer: _core.Renderer = self._this_thread.renderer
        return renderer


def plain_target(target: Any) -> Any:
    """There is no pickle in a pack, so a target has to be something that JSON can hold."""
    if getattr(target, "shape", None) == ():
        target = target.item()
    if isinstance(target, np.ndarray) and target.ndim == 1 and target.dtype == np.float32:
        return FloatRow(target.tolist())
    try:
        json.dumps(target)
    except TypeError as error:
        raise TypeError(f"a packed target is a number, text, or JSON of these: {error}") from None
    return -1 if target is None else target

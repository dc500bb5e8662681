"""Reads single samples on threads, with no loader and no torch: their headers and their pixels."""

import contextlib
import threading
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any, NamedTuple, TypeVar

import numpy as np
from numpy.typing import NDArray
from PIL import ExifTags, Image

from stoker import _core
from stoker._base.imports import is_tensor
from stoker._codecs.pillow import DecodeOptions, open_image
from stoker._sources.source import serial
from stoker._sources.stored import Stored
from stoker._transforms.render import RenderContext

_Result = TypeVar("_Result")

# So many samples are handled at a time, which bounds the memory and fits the page cache.
_WINDOW = 4096
_REMOTE_THREADS = 32  # Reads from a network mostly wait.
_SAMPLES_IN_A_TASK = 16
_UINT8: Any = "torch.uint8"  # The core knows a dtype by its name.
_UNCHANGED = ((0, 0, 0), (1, 1, 1))


class Header(NamedTuple):
    format: str = ""  # Pillow's name for it, or "raw" for pixels; empty if it cannot be read
    mode: str = ""
    width: int = 0
    height: int = 0
    bytes: int = 0
    orientation: int = 1


class Summary(NamedTuple):
    """Stands for a target that is as large as its image."""

    kind: str
    labels: list[int]  # those that occur in it


class SampleReader:
    """Threads that work on the samples of one source. Use it in a `with` block."""

    def __init__(self, source: Any, threads: int) -> None:
        is_stored, plain = isinstance(source, Stored), DecodeOptions()
        # Someone else's source may not be fit for threads.
        self.record = (source if is_stored else serial(source)).record
        self._decoding = source.decode_options(plain) if is_stored else plain
        is_remote = is_stored and source.is_remote
        self._pool = ThreadPoolExecutor(_REMOTE_THREADS if is_remote else threads)
        self._is_closed = False
        self._thread = threading.local()
        output = _core.Output(3, _UINT8, True, False, b"", _UNCHANGED, _UNCHANGED)
        self._whole_image = _core.Plan([], [([], output)])

    def __enter__(self) -> "SampleReader":
        return self

    def __exit__(self, *exception: object) -> None:
        self._is_closed = True
        self._pool.shutdown(wait=False, cancel_futures=True)

    def map(self, work: Callable[[int], _Result], indices: Sequence[int]) -> Iterator[_Result]:
        """Starts the work on all these samples, and returns their results in order."""

        def task(part: Sequence[int]) -> list[_Result]:
            return [work(index) for index in part if not self._is_closed]

        tasks = [self._pool.submit(task, part) for part in pieces(indices, _SAMPLES_IN_A_TASK)]
        return (result for each in tasks for result in each.result())

    def pixels(self, image: Any) -> tuple[NDArray[np.uint8], str]:
        """Returns the H x W x C pixels that a loader makes, and why Pillow made them, if it did."""
        if isinstance(image, np.ndarray):
            return image, ""
        if not hasattr(self._thread, "context"):
            self._thread.context = RenderContext(decoding=self._decoding)
        context: RenderContext = self._thread.context
        ((data, height, width),), pillows_info = context.render_file(image, self._whole_image)
        return data.reshape(height, width, 3), "" if pillows_info is None else context.declined


def windows(indices: Sequence[int]) -> Iterator[Sequence[int]]:
    return pieces(indices, _WINDOW)


def pieces(indices: Sequence[int], size: int) -> Iterator[Sequence[int]]:
    return (indices[start : start + size] for start in range(0, len(indices), size))


def name_of(source: Any, index: int) -> str:
    return source.name(index) if isinstance(source, Stored) else ""


def without_masks(target: Any) -> Any:
    """Returns a target that is small enough to keep for a whole window of samples."""
    if isinstance(target, Image.Image):
        return Summary("image", [])
    if is_tensor(target) and type(target).__name__ == "Mask" and not target.is_floating_point():
        values = target.numpy()
        is_bytes = values.dtype == np.uint8  # Counting them is much faster than sorting.
        present = np.flatnonzero(np.bincount(values.ravel())) if is_bytes else np.unique(values)
        return Summary("mask", [label for label in present.tolist() if label >= 0])
    return target | {"masks": None} if isinstance(target, dict) and "masks" in target else target


def header_of(image: Any) -> Header:
    """Describes a record's image without decoding it."""
    if isinstance(image, np.ndarray):
        if image.dtype != np.uint8:
            return Header("raw", str(image.dtype), bytes=image.nbytes)
        height, width, channels = image.shape
        return Header("raw", "L" if channels == 1 else "RGB", width, height, image.nbytes)
    opened = open_image(bytes(image))
    # Pillow turns a TIFF upright by itself; and it would decode a PNG to look for EXIF data.
    can_be_turned = opened.format != "TIFF" and (opened.format != "PNG" or b"eXIf" in image)
    orientation = _orientation(opened) if can_be_turned else 1
    return Header(opened.format or "", opened.mode, *opened.size, len(image), orientation)


def _orientation(image: Image.Image) -> int:
    with contextlib.suppress(Exception):  # Damaged EXIF data does no harm to the pixels.
        if (found := image.getexif().get(ExifTags.Base.Orientation, 1)) in range(2, 9):
            return int(found)
    return 1

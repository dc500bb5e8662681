"""What each sample's header says, and what the loader makes of it."""

import contextlib
import threading
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any, NamedTuple

import numpy as np
from PIL import ExifTags, Image

from stoker._base.progress import progress
from stoker._cli.data import Split
from stoker._cli.visiting import pieces, visit, windows
from stoker._codecs.pillow import open_image
from stoker._sources.serial import serial
from stoker._sources.stored import Stored

# Reads from a network mostly wait.
_THREADS, _REMOTE_THREADS = 4, 32
_SAMPLES_IN_A_TASK = 16


class Header(NamedTuple):
    format: str = ""  # Pillow's name for it, or "raw" for pixels; empty if it cannot be read
    mode: str = ""
    width: int = 0
    height: int = 0
    bytes: int = 0
    orientation: int = 1


class Surveyed(NamedTuple):
    number: int
    name: str
    target: Any
    header: Header
    failure: str = ""  # why it cannot be loaded
    declined: str = ""  # why the fast decoder has left it to Pillow


def survey(
    split: Split, indices: Sequence[int], workers: int | None, verb: str
) -> Iterator[Surveyed]:
    source = split.source
    # Someone else's source may not be fit for threads.
    reader = source if isinstance(source, Stored) else serial(source)
    pool = ThreadPoolExecutor(_REMOTE_THREADS if getattr(source, "is_remote", False) else _THREADS)
    over = threading.Event()
    try:
        with progress(f"{verb} {split.title}", len(indices), passing=True) as advance:
            for window in windows(indices):
                parts = pieces(window, _SAMPLES_IN_A_TASK)
                tasks = [pool.submit(_read_all, reader, part, over) for part in parts]
                visited = visit(source, window, workers, advance)
                for read in (read for task in tasks for read in task.result()):
                    yield read._replace(
                        failure=visited.failures.get(read.number, ""),
                        declined=visited.declined.get(read.name, ""),
                    )
    finally:
        over.set()
        pool.shutdown(wait=False, cancel_futures=True)


def name_of(source: Any, index: int) -> str:
    return source.name(index) if isinstance(source, Stored) else ""


def _read_all(source: Any, indices: Sequence[int], over: threading.Event) -> list[Surveyed]:
    return [_read(source, index) for index in indices if not over.is_set()]


def _read(source: Any, index: int) -> Surveyed:
    """It is for the loader to say what is wrong with a sample."""
    try:
        image, target, name = source.record(index)
    except Exception:
        return Surveyed(index, name_of(source, index), None, Header())
    if isinstance(target, dict) and "masks" in target:  # A window of them would fill the memory.
        target = target | {"masks": None}
    try:
        return Surveyed(index, name, target, _header(image))
    except Exception:
        return Surveyed(index, name, target, Header())


def _header(image: Any) -> Header:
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

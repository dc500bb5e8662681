"""Replacements for `cv2.imread` and `cv2.imdecode` that decode JPEG files in the core.

They serve a grey or colour JPEG with `IMREAD_COLOR`, `IMREAD_COLOR_RGB`, `IMREAD_UNCHANGED` or
`IMREAD_ANYCOLOR`, with or without `IMREAD_ANYDEPTH` and `IMREAD_IGNORE_ORIENTATION`, and a grey one
with `IMREAD_GRAYSCALE`. The result is OpenCV's very array: BGR, upright, contiguous and writable.

Any other call goes on to OpenCV, so a failure gives None as before. That includes other flags,
`dst=`, a missing, damaged or unusual file, `imread` of a name without a JPEG's extension, a
function bound by `from cv2 import imread`, and any call outside the loader or on a thread that you
started.

OpenCV's builds differ, so each process also has OpenCV decode its first few files. If a result
differs, it warns, and leaves that call and all later ones to OpenCV.
"""

import os
import warnings
from collections.abc import Callable
from functools import wraps
from inspect import isbuiltin
from typing import Any, NamedTuple

import numpy as np

from stoker._storage.local import read_file
from stoker._transforms.lazy.recipe import byte_output
from stoker._transforms.lazy.state import thread

# OpenCV's IMREAD_ flags.
_UNCHANGED, _BGR, _ANY_DEPTH, _ANY_COLOUR, _IGNORE_ORIENTATION, _RGB = -1, 1, 2, 4, 128, 256

_JPEG_START = b"\xff\xd8\xff"
_APP1, _START_OF_SCAN = 0xE1, 0xDA
_PLANAR = {1: byte_output("L", False), 3: byte_output("RGB", False)}
_SUFFIXES = (".jpg", ".jpeg", ".jpe", ".jfif")
_CHECKED_RESULTS = 4  # for each combination of flags, channels and orientation
_LIMITS = tuple(f"OPENCV_IO_MAX_IMAGE_{name}" for name in ("PIXELS", "WIDTH", "HEIGHT"))


def replacements(cv2: Any) -> dict[str, Callable[..., Any]]:
    """Returns the replacements by name. There are none if the program has put in its own."""
    has_limits = any(name in os.environ for name in _LIMITS)  # OpenCV then refuses large files.
    if has_limits or not (isbuiltin(cv2.imread) and isbuiltin(cv2.imdecode)):
        return {}
    reader = Reader(cv2)
    return {
        "imread": reader.replacing(cv2.imread, "filename", _bytes_at, flags=_BGR),
        "imdecode": reader.replacing(cv2.imdecode, "buf", _bytes_of),
    }


class _Decoded(NamedTuple):
    pixels: np.ndarray
    kind: tuple[int, int, int]  # the flags, the file's channels and its orientation


class Reader:
    """Decodes JPEG files as one build of OpenCV does."""

    def __init__(self, cv2: Any) -> None:
        self._cv2 = cv2
        self._imdecode = cv2.imdecode
        self._known_flags = _BGR | _ANY_DEPTH | _ANY_COLOUR | _IGNORE_ORIENTATION
        self._known_flags |= getattr(cv2, "IMREAD_COLOR_RGB", 0)
        self._checks: dict[tuple[int, int, int], int] = {}
        self._is_on = True
        # The rest of a small JPEG file, and the orientation that each array made from it shows.
        self._probe = b""
        self._orientations: dict[tuple[Any, bytes], int] = {}

    def replacing(
        self,
        original: Callable[..., Any],
        source_name: str,
        read: Callable[[Any], bytes],
        **defaults: int,
    ) -> Callable[..., Any]:
        """Returns a replacement for a function of a source and flags."""
        names = (source_name, "flags")

        @wraps(original)
        def replacement(*args: Any, **kwargs: Any) -> Any:
            if thread.lazy is None or not self._is_on:
                return original(*args, **kwargs)
            given = defaults | dict(zip(names, args, strict=False)) | kwargs
            is_usual = len(args) <= 2 and kwargs.keys() <= {*names[len(args) :]} and len(given) == 2
            decoded = self._decode(read, given[source_name], given["flags"]) if is_usual else None
            thread.lazy.counts.opencv_calls[decoded is not None] += 1
            if decoded is None:
                return original(*args, **kwargs)
            if self._checks.get(decoded.kind, 0) < _CHECKED_RESULTS:
                return self._checked(decoded, original(*args, **kwargs))
            return decoded.pixels

        return replacement

    def _decode(self, read: Callable[[Any], bytes], source: Any, flags: Any) -> _Decoded | None:
        """Returns None if the call has to go to OpenCV."""
        if type(flags) is not int or (flags != _UNCHANGED and flags & ~self._known_flags):
            return None
        lazy, file = thread.lazy, read(source)
        assert lazy is not None
        is_jpeg = file.startswith(_JPEG_START)
        opened = lazy.context.open_file(file, lazy.cache_key(file)) if is_jpeg else None
        if opened is None or not (channels := _output_channels(flags, opened.channels)):
            return None
        turns = opened.has_metadata and not flags & _IGNORE_ORIENTATION  # _UNCHANGED has that bit.
        if not (orientation := self._orientation(file) if turns else 1):
            return None
        planes = np.empty((opened.channels, opened.height, opened.width), np.uint8)
        output = _PLANAR[opened.channels]
        if not lazy.context.render_into(opened, (), output, planes.ctypes.data, planes.nbytes):
            return None
        # Merging in the right order is a pass less than cvtColor, and wakes none of its threads.
        order = (0, 1, 2) if flags != _UNCHANGED and flags & _RGB else (2, 1, 0)
        pixels = self._cv2.merge([planes[n % opened.channels] for n in order[:channels]])
        return _Decoded(self._upright(pixels, orientation), (flags, opened.channels, orientation))

    def _checked(self, decoded: _Decoded, expected: Any) -> Any:
        self._checks[decoded.kind] = self._checks.get(decoded.kind, 0) + 1
        if not np.array_equal(decoded.pixels, expected):
            self._is_on = False
            warnings.warn(
                f"OpenCV {self._cv2.__version__} decodes JPEG files differently from stoker. Its "
                "result was used, and it decodes all further files.",
                RuntimeWarning,
                stacklevel=3,
            )
        return expected

    def _orientation(self, file: bytes) -> int:
        """Returns the EXIF orientation that OpenCV finds in a file, or 0 if in doubt.

        Its releases disagree on unusual EXIF data, so it is asked: it decodes a tiny image that has
        been given the file's EXIF data.
        """
        if (segments := _app1_segments(file)) is None:
            return 0
        if not self._probe:
            levels = np.arange(0, 240, 40, dtype=np.uint8).reshape(2, 3)
            tiny = self._cv2.imencode(".jpg", levels)[1]
            for orientation in range(1, 9):
                turned = self._upright(self._imdecode(tiny, 0), orientation)
                self._orientations[turned.shape, turned.tobytes()] = orientation
            self._probe = tiny.tobytes()[2:]
        shown = self._imdecode(np.frombuffer(_JPEG_START[:2] + segments + self._probe, np.uint8), 0)
        return 0 if shown is None else self._orientations.get((shown.shape, shown.tobytes()), 0)

    def _upright(self, pixels: np.ndarray, orientation: int) -> np.ndarray:
        if orientation > 4:
            pixels = self._cv2.transpose(pixels)
        flip = (None, 1, -1, 0)[(orientation - 1) % 4]
        return pixels if flip is None else self._cv2.flip(pixels, flip)


def _output_channels(flags: int, in_file: int) -> int:
    """Returns the channels of OpenCV's array, or 0 if the core cannot make that array."""
    if flags == _UNCHANGED:
        return in_file
    if flags & _BGR and flags & _RGB:
        return 0  # OpenCV raises an error.
    if flags & (_BGR | _RGB):
        return 3
    # Of a colour file, OpenCV's grey is the stored luma, which cannot be computed from RGB.
    return in_file if flags & _ANY_COLOUR or in_file == 1 else 0


def _app1_segments(file: bytes) -> bytes | None:
    """Returns the segments that may hold EXIF data, or None if other bytes lie between segments."""
    start, segments = 2, list[bytes]()
    while start + 4 <= len(file) and file[start] == 0xFF and 0xC0 <= file[start + 1] < 0xFF:
        marker, stop = file[start + 1], start + 2 + (file[start + 2] << 8 | file[start + 3])
        if marker == _START_OF_SCAN:
            return b"".join(segments)
        if marker == _APP1:
            segments.append(file[start:stop])
        start = stop
    return None


def _bytes_at(path: Any) -> bytes:
    """Reads a file that is named as a JPEG, so that no other is read twice."""
    name = os.fspath(path) if isinstance(path, str | os.PathLike) else None
    if not (isinstance(name, str) and name.lower().endswith(_SUFFIXES) and os.path.isfile(name)):
        return b""
    try:
        name.encode()  # OpenCV cannot open a name that is not valid UTF-8.
        return read_file(name)
    except (OSError, ValueError):
        return b""


def _bytes_of(buffer: Any) -> bytes:
    is_bytes = isinstance(buffer, np.ndarray) and buffer.dtype == np.uint8
    if not (is_bytes and buffer.flags.c_contiguous and buffer.shape[1:] in ((), (1,))):
        return b""
    return bytes(buffer.tobytes()) if buffer.ndim and buffer[:3].tobytes() == _JPEG_START else b""

"""The limits on what a file may ask of the machine, and sizes as text.

Data that exceeds a limit raises a DataError that names the file and the setting. If only one sample
does, `on_error` can skip or replace it. Set the environment variables before opening the data.

- `PIL.Image.MAX_IMAGE_PIXELS` limits every image, from its header. As in Pillow, there is a warning
  above 89 million pixels and an error above twice that. COCO masks stop at the lower figure.
- `STOKER_MAX_RECORD_SIZE` (1GB) limits one image file, or one sample of a container.
- `STOKER_MAX_UNPACKED_SIZE` (1GB, or 100 times the packed size if that is more) limits each gzip,
  bzip2, xz or Parquet file, zip files that are read into memory, and pickles, whose shared parts
  count at each use.
- `STOKER_MAX_NESTING` (128) limits folders, pickles, msgpack, and the JSON of shards and packs.

A size is checked before the read where the file states it, and otherwise as the bytes arrive. There
are three exceptions. Parquet is decoded by pyarrow, so only the sizes in its footer are checked. A
listed file in an object store other than S3 is checked once it has arrived. COCO's JSON has
Python's own limit on nesting, and a web server's folders end at 16 levels.
"""

import functools
import json
import os
import re
from collections.abc import Iterable
from typing import Any

from stoker._base.errors import ChoiceNeeded

_SIZE = re.compile(r"\s*(\d+\.?\d*)\s*(?:([KMGT])(I?))?B?\s*", re.IGNORECASE)

_RECORD, _UNPACKED, _NESTING = (
    f"STOKER_MAX_{name}" for name in ("RECORD_SIZE", "UNPACKED_SIZE", "NESTING")
)
# Any file may unpack to this many times its size. Photos hardly shrink, and MNIST five times.
_RATIO = 100
_ITEM_BYTES = 8
_TEXTS = (bytes, bytearray, str)
# A smaller part is quicker to measure again than to remember.
_WORTH_REMEMBERING = 256


class LimitError(ValueError):
    """Data is past a limit. The message names the variable that raises it, if there is one."""

    def __init__(self, finding: str, variable: str = "") -> None:
        super().__init__(f"{finding}; {variable} raises that limit" if variable else finding)


def record_size() -> int:
    return budget(_RECORD, "1GB")


def check_record(size: int) -> None:
    if size > (most := record_size()):
        raise LimitError(f"it has {size:,} bytes, and a record may have {most:,}", _RECORD)


class Unpacking:
    """Counts what is unpacked from `packed` bytes, and raises a LimitError if it is too much."""

    def __init__(self, packed: int) -> None:
        self.most = max(budget(_UNPACKED, "1GB"), _RATIO * packed)
        self._used = 0

    def check(self, size: int) -> None:
        if size > self.most:
            raise LimitError(f"it unpacks to more than {self.most:,} bytes", _UNPACKED)

    def spend(self, size: int) -> None:
        self._used += size
        self.check(self._used)


def nesting() -> int:
    text = os.environ.get(_NESTING) or "128"
    if not text.strip().isdecimal():
        raise ChoiceNeeded(f"{_NESTING} must be a whole number, not {text!r}")
    return int(text)


def too_deep(what: str) -> LimitError:
    return LimitError(f"its {what} are nested more than {nesting()} deep", _NESTING)


def from_json(text: bytes) -> Any:
    try:
        value = json.loads(text)
    except RecursionError:
        raise too_deep("values") from None
    if text.count(b"[") + text.count(b"{") > nesting():
        Measure(Unpacking(len(text))).check(value)
    return value


class Measure:
    """Checks the size and depth of nested values. A part that is shared counts at each use."""

    def __init__(self, room: Unpacking, kinds: Any = None) -> None:
        from numpy import ndarray  # The command line reads budgets, and starts without NumPy.

        self._room = room
        self._kinds = kinds or list | tuple | dict | ndarray
        self._nesting = nesting()
        self._known: dict[int, tuple[int, int, Any]] = {}  # by id(), kept valid by the value

    def check(self, value: Any) -> None:
        if isinstance(value, self._kinds):
            self._room.check(self._extent(value, self._nesting)[0])

    def _extent(self, value: Any, levels: int) -> tuple[int, int]:
        """Returns its size in bytes and its depth."""
        size, depth, _ = self._known.get(id(value), (0, 1, None))
        if depth > levels:
            raise too_deep("values")
        if size:
            return size, depth
        size = value.nbytes if hasattr(value, "dtype") else _ITEM_BYTES * len(value)
        for item in _items(value):
            if isinstance(item, self._kinds):
                own_size, own_depth = self._extent(item, levels - 1)
                size, depth = size + own_size, max(depth, own_depth + 1)
            elif isinstance(item, _TEXTS):
                size += len(item)
        if size > _WORTH_REMEMBERING:
            self._known[id(value)] = size, depth, value
        return size, depth


def _items(value: Any) -> Iterable[Any]:
    if hasattr(value, "dtype"):
        return value.flat if value.dtype.hasobject else ()
    return value.values() if isinstance(value, dict) else value


def budget(variable: str, default: str) -> int:
    """Returns the bytes that an environment variable names."""
    return parse_size(variable, os.environ.get(variable) or default)


@functools.lru_cache(maxsize=64)  # A limit is looked up for every file that is read.
def parse_size(name: str, text: str) -> int:
    match = _SIZE.fullmatch(text)
    if match is None:
        raise ValueError(f"{name} must be a size such as 500MB or 20GiB, not {text!r}")
    number, prefix, binary = match.groups()
    power = "KMGT".index(prefix.upper()) + 1 if prefix else 0
    return min(int(float(number) * (1024 if binary else 1000) ** power), 1 << 62)


def size_text(size: float) -> str:
    """Returns a number of bytes for people to read, such as "1.5 GB"."""
    for unit in ("bytes", "kB", "MB", "GB"):
        if size < 999.5:
            return f"{size:.3g} {unit}"
        size /= 1000
    return f"{size:.3g} TB"

"""Where seek indexes are kept, and how much room they get."""

import hashlib
import os
import re

import platformdirs

from stoker import _core
from stoker.sources.source import FileSource, Source

# ImageNet's training set needs about 5 GB.
_DEFAULT_BUDGET = "20GB"
_SIZE = re.compile(r"\s*(\d+\.?\d*)\s*(?:([KMGT])(I?))?B?\s*", re.IGNORECASE)


def index_folder() -> str:
    cache = os.environ.get("STOKER_CACHE_DIR") or platformdirs.user_cache_dir("stoker")
    return os.path.abspath(os.path.join(os.path.expanduser(cache), "index"))


def index_budget() -> int:
    """In bytes, for all data sets together."""
    text = os.environ.get("STOKER_INDEX_BUDGET") or _DEFAULT_BUDGET
    match = _SIZE.fullmatch(text)
    if match is None:
        raise ValueError(f"STOKER_INDEX_BUDGET must be a size such as 500MB or 20GiB, not {text!r}")
    number, prefix, binary = match.groups()
    power = "KMGT".index(prefix.upper()) + 1 if prefix else 0
    return min(int(float(number) * (1024 if binary else 1000) ** power), 1 << 62)


def open_index_store(source: Source, simd: str) -> _core.IndexStore:
    """Indexes are found by content, so it does no harm if two data sets get the same file."""
    if isinstance(source, FileSource):
        identity = os.path.realpath(source.root)
    else:
        kind = type(getattr(source, "inner", source))
        identity = f"{kind.__module__}.{kind.__qualname__} of {len(source)}"
    stem = os.path.join(index_folder(), hashlib.sha256(os.fsencode(identity)).hexdigest()[:16])
    return _core.IndexStore(simd, stem, len(source), index_budget())

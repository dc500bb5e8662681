"""Where seek indexes are kept, and how much room they get."""

import hashlib
import os
import re
from collections.abc import Sequence
from typing import NamedTuple

import platformdirs

from stoker import _core
from stoker.names import full_name
from stoker.sources.arrays import Arrays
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


class IndexPlace(NamedTuple):
    """Indexes are found by content, so it does no harm if two data sets get the same place."""

    identity: str
    samples: int

    def open(self, simd: str) -> _core.IndexStore:
        name = hashlib.sha256(os.fsencode(self.identity)).hexdigest()[:16]
        stem = os.path.join(index_folder(), name)
        return _core.IndexStore(simd, stem, self.samples, index_budget())


def index_place(sources: Sequence[Source]) -> IndexPlace | None:
    """None if nothing has to be decoded."""
    sizes = {_identity(source): len(source) for source in sources if not isinstance(source, Arrays)}
    return IndexPlace("\0".join(sizes), sum(sizes.values())) if sizes else None


def _identity(source: Source) -> str:
    if isinstance(source, FileSource):
        return os.path.realpath(source.root)
    kind = type(getattr(source, "inner", source))
    return f"{full_name(kind)} of {len(source)}"

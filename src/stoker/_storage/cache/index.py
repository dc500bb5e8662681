"""Where seek indexes are kept, and how much room they get."""

import contextlib
import glob
import os
from typing import NamedTuple

from stoker import _core
from stoker._base.limits import budget
from stoker._storage.cache.folder import cache_folder, file_name


def index_folder() -> str:
    return cache_folder("index")


def index_budget() -> int:
    """For all datasets together. ImageNet's training set needs about 5 GB."""
    return budget("STOKER_INDEX_BUDGET", "20GB")


class IndexLocation(NamedTuple):
    """Indexes are found by content, so it does no harm if two datasets get the same place."""

    identity: str
    samples: int

    def open(self, simd: str) -> _core.IndexStore:
        return _core.IndexStore(simd, self._stem, self.samples, index_budget())

    def stored_bytes(self) -> int:
        total = 0
        for path in glob.glob(f"{glob.escape(self._stem)}-*"):
            with contextlib.suppress(OSError):
                total += os.path.getsize(path)
        return total

    @property
    def _stem(self) -> str:
        return os.path.join(index_folder(), file_name(self.identity))

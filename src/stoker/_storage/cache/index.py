"""Where a dataset's seek indexes are kept."""

import glob
import os
from typing import NamedTuple

from stoker import _core
from stoker._storage.cache.eviction import index_budget, size_of
from stoker._storage.cache.folder import cache_folder, file_name, private_folder


def index_folder() -> str:
    return cache_folder("index")


class IndexLocation(NamedTuple):
    """Names an index file. Indexes are found by content, so two datasets may safely share one."""

    identity: str
    samples: int

    def open(self, simd: str) -> _core.IndexStore:
        stem = os.path.join(private_folder("index"), file_name(self.identity))
        return _core.IndexStore(simd, stem, self.samples, index_budget())

    def stored_bytes(self) -> int:
        stem = os.path.join(index_folder(), file_name(self.identity))
        return sum(map(size_of, glob.glob(f"{glob.escape(stem)}-*")))

"""Where seek indexes are kept, and how much room they get."""

import os
from typing import NamedTuple

from stoker import _core
from stoker.cache.folder import budget, cache_folder, file_name


def index_folder() -> str:
    return cache_folder("index")


def index_budget() -> int:
    """For all data sets together. ImageNet's training set needs about 5 GB."""
    return budget("STOKER_INDEX_BUDGET", "20GB")


class IndexPlace(NamedTuple):
    """Indexes are found by content, so it does no harm if two data sets get the same place."""

    identity: str
    samples: int

    def open(self, simd: str) -> _core.IndexStore:
        stem = os.path.join(index_folder(), file_name(self.identity))
        return _core.IndexStore(simd, stem, self.samples, index_budget())

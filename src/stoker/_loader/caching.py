"""Opens a loader's cache, and holds it for as long as it fits the work."""

import hashlib
import itertools
import warnings
from collections import Counter, defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import numpy as np
import torch

from stoker._base import host
from stoker._engine.cache import meeting
from stoker._engine.cache import stores as shelves
from stoker._engine.cache.samples import OnDevice, OnShelf, Samples, Usage
from stoker._engine.cache.settings import LEVELS, Cache, limits
from stoker._engine.cache.stores import Dimensions, StoreFile
from stoker._engine.device import memory
from stoker._engine.marking import Marker, Shelving
from stoker._engine.replayed import Replayed
from stoker._engine.work import Work
from stoker._engine.workforce import Workforce
from stoker._loader.cache_contents import Contents, contents_of
from stoker._loader.unwrapping import Unwrapped, unwrap_dataset
from stoker._sampling.group import group_ranks, job_token
from stoker._sampling.index_sampler import IndexSampler
from stoker._sampling.streams import StreamOrder
from stoker._sources.stored import FileSource

_UNLIMITED = 1 << 62
# Of what is free on the device before the model has taken its first step.
_DEVICE_SHARE = 0.25

# Ranks that share out an epoch make their loaders in one order, but may use them in any.
_made_so_far: defaultdict[str, Iterator[int]] = defaultdict(itertools.count)


@dataclass(frozen=True)
class _Opened:
    contents: Contents
    file: StoreFile | None
    samples: Samples


class CacheHolder:
    def __init__(self, index_sampler: IndexSampler, workforce: Workforce) -> None:
        self._workforce = workforce
        self._opened: _Opened | None = None
        self._openings: Counter[str] = Counter()
        self._kind = _kind_of(index_sampler)
        self._number = next(_made_so_far[self._kind])

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_opened": None}

    def __setstate__(self, state: dict[str, Any]) -> None:
        """A copy may get other data, so it counts as another loader."""
        vars(self).update(state, _number=next(_made_so_far[state["_kind"]]))

    def attached(self, work: Work) -> Work:
        """The cache starts anew if the data or the way of making samples has changed."""
        if work.cache is None:
            return work
        data = unwrap_dataset(work.dataset)
        contents = contents_of(work, data)
        if self._opened is None or self._opened.contents != contents:
            self.close()
            self._openings[contents.likeness] += 1
            own = f"{self._kind} {self._number} {self._openings[contents.likeness]}"
            self._opened = _open(work, work.cache, contents, own)
        return _with_cache(work, work.cache, data, self._opened)

    def usage(self) -> Usage:
        return self._opened.samples.usage() if self._opened else Usage()

    def close(self) -> None:
        if self._opened:  # Idle workers would hold its memory while the next one is being sized.
            self._workforce.dismiss()
        self._opened = None


def _kind_of(index_sampler: IndexSampler) -> str:
    """The same on all ranks, and another for a loader that one of them makes for itself."""
    ordering = index_sampler.ordering
    return (
        f"{index_sampler.size} {bool(ordering.distributed)} {type(ordering.own_sampler).__name__}"
    )


def _with_cache(work: Work, cache: Cache, data: Unwrapped, opened: _Opened) -> Work:
    recipe, source_set = work.recipe, work.source_set
    if recipe.output.loose:
        assert recipe.frozen is not None
        assert data.index_map is not None
        sources = tuple(leaf.source for leaf in data.leaves)
        return replace(
            work, replayed=Replayed(opened.samples, recipe.frozen, data.index_map, sources)
        )
    assert opened.file is not None
    assert source_set is not None
    reads_headers = recipe.shows_info or (recipe.geometry and recipe.decoding.exif_orientation)
    marker = Marker(
        opened.file,
        recipe.frozen or np.array(opened.contents.firsts),
        watched=np.array([isinstance(source, FileSource) for source in source_set.sources]),
        spares_fetching=(source_set.is_remote or not source_set.is_all_stored)
        and not reads_headers,
    )
    shelving = Shelving(opened.file, LEVELS.index(cache.level))
    return replace(work, marker=marker, recipe=replace(recipe, shelving=shelving))


def _open(work: Work, cache: Cache, contents: Contents, own_name: str) -> _Opened:
    asked_bytes, asked_samples = limits(cache)
    most = _UNLIMITED if asked_samples is None else asked_samples
    if cache.device is not None:
        safe = int(_DEVICE_SHARE * memory.free_bytes(torch.device(cache.device)))
        return _Opened(contents, None, OnDevice(safe if asked_bytes is None else asked_bytes, most))
    name = _name_among_ranks(work, contents, own_name)
    dimensions = Dimensions(_token(name or contents.lasting_name), contents.numbers, 0, most)
    if cache.directory is not None:
        make = partial(
            shelves.on_disk, str(cache.directory), contents.stem, dimensions, asked_bytes
        )
    else:
        make = partial(_in_memory, dimensions, asked_bytes, 1 if name else host.local_ranks())
    if name and not (cache.directory and contents.stem):
        file = meeting.shared(dimensions.token, make)
    else:
        file = make()
    return _Opened(contents, file, OnShelf(file))


def _name_among_ranks(work: Work, contents: Contents, own_name: str) -> str | None:
    """One that the other ranks on this host give to the same cache; None if it is not shared."""
    assert not isinstance(work.order, StreamOrder)
    group = group_ranks()
    if max(work.order.ranks, host.local_ranks(), group.size if group else 1) == 1:
        return None
    if contents.lasting_name:
        return contents.lasting_name
    if work.order.ranks == 1 or (job := job_token()) is None:
        return None
    return f"{job} {own_name} {contents.likeness}"


def _token(name: str | None) -> int:
    return int.from_bytes(hashlib.sha256(ascii(name).encode()).digest()[:8], "little") | 1


def _in_memory(dimensions: Dimensions, asked_bytes: int | None, ranks: int) -> StoreFile:
    most = shelves.safe_memory() // ranks if asked_bytes is None else asked_bytes
    if most > (free := host.free_memory()):
        most = shelves.safe_memory() // ranks
        warnings.warn(
            f"the cache's size is more than the {free / 1e9:.1f} GB of memory that are free, so "
            f"it will take {most / 1e9:.1f} GB at the most; directory= puts it on a disk",
            stacklevel=2,
        )
    return shelves.in_memory(dimensions._replace(max_bytes=most))

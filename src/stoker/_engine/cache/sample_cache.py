"""A loader's cache: opening it, sharing it among ranks, and the record that each sample has."""

import hashlib
import itertools
import os
import warnings
import zlib
from collections import Counter, defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from stoker._base import host
from stoker._base.indices import Indices, checked_indices
from stoker._engine.cache import rendezvous, stores
from stoker._engine.cache.contents import CacheContents
from stoker._engine.cache.opened_files import FileCache
from stoker._engine.cache.samples import CacheKey, InStore, OnDevice, Samples
from stoker._engine.cache.settings import LEVELS, limits
from stoker._engine.cache.stores import Dimensions, StoreFile
from stoker._engine.device import memory
from stoker._engine.plan import ExecutionPlan
from stoker._sampling.group import group_ranks, job_token
from stoker._sampling.order import FixedSeeds
from stoker._sampling.streams import StreamOrder
from stoker._sources.field_files import local_paths
from stoker._sources.source_set import Locations, SourceSet
from stoker._sources.stored import Stored
from stoker._sources.unwrapping import Unwrapped
from stoker._storage.local import UNREACHABLE, file_version

_UNLIMITED = 1 << 62
_ROW_BITS = 40
# The default size on a device, as a share of what is free before the model's first step.
_DEVICE_SHARE = 0.25

# Ranks that share out an epoch make their loaders in one order, but may use them in any.
_made_so_far: defaultdict[str, Iterator[int]] = defaultdict(itertools.count)


@dataclass(frozen=True, eq=False)
class CacheClient:
    """What the core needs to use a cache by itself, in this process or in a worker."""

    file: StoreFile
    level: int
    # Files and pixels are numbered by their rows, from each source's first number, which is
    # negative if the source is not kept. Finished samples are numbered by their indices.
    numbering: Indices | FixedSeeds
    has_files: NDArray[np.bool_]  # For each source: whether its samples are files of their own.
    spares_fetching: bool

    def locate(self, source_set: SourceSet, indices: Indices | list[Any]) -> Locations:
        """Finds samples in their sources and in the cache."""
        found = source_set.locate(indices)
        if isinstance(self.numbering, FixedSeeds):
            numbers, tags = self.numbering.numbers(indices), _tags(found.parts, found.rows)
        else:
            firsts = self.numbering[found.parts]
            numbers, tags = np.where(firsts < 0, -1, firsts + found.rows), found.rows
        marks = np.stack([numbers, tags, self.has_files[found.parts]], axis=1)
        held = np.array(self.file.store.holds(numbers)) if self.spares_fetching else None
        return replace(found, marks=marks, held=held)


def sample_keys(data: Unwrapped, indices: Indices | list[Any]) -> Iterator[CacheKey]:
    """Yields what the core would check for each sample: its place, its path and its version."""
    assert data.index_map is not None
    parts, rows = data.index_map.resolve(checked_indices(indices, data.index_map.size))
    for part, row, tag in zip(parts, rows.tolist(), _tags(parts, rows).tolist(), strict=True):
        source = data.leaves[part].source
        if isinstance(source, Stored) and source.has_local_image_files:
            records = source.record_batch([row], held=[True])
            target = records.targets[0]
            paths = [os.fsencode(records.paths[0]), *(local_paths(target) if source.fields else ())]
            label = b" %d" % target if isinstance(target, int) else b""
            yield CacheKey(tag ^ zlib.crc32(b"\0".join(paths) + label), _version_of_all(paths))
        else:
            yield CacheKey(tag, 0)


def _version_of_all(paths: list[bytes]) -> int:
    versions = tuple(map(file_version, paths))
    if len(versions) == 1:
        return versions[0]
    return UNREACHABLE if UNREACHABLE in versions else hash(versions)


def _tags(parts: Indices, rows: Indices) -> Indices:
    """A tag shows when an index has come to mean another sample, as after an edit of a Subset."""
    return parts << _ROW_BITS | rows


@dataclass(frozen=True)
class OpenCache:
    contents: CacheContents
    samples: Samples
    # Neither of these is set if the cache stage uses it.
    client: CacheClient | None = None  # For sources that the core reads.
    files: FileCache | None = None  # For the files that Python code opens.


class CacheOwner:
    """Holds a loader's cache. A copy of it holds none."""

    def __init__(self, loader_kind: str) -> None:
        self.opened: OpenCache | None = None
        self._kind = loader_kind
        self._number = next(_made_so_far[loader_kind])
        self._openings: Counter[str] = Counter()

    def __reduce__(self) -> tuple[type, tuple[str]]:
        return CacheOwner, (self._kind,)

    def open(self, plan: ExecutionPlan, contents: CacheContents) -> None:
        cache = contents.settings
        asked_bytes, asked_samples = limits(cache)
        most = _UNLIMITED if asked_samples is None else asked_samples
        if cache.device is not None:
            safe = int(_DEVICE_SHARE * memory.free_bytes(torch.device(cache.device)))
            samples = OnDevice(safe if asked_bytes is None else asked_bytes, most)
            self.opened = OpenCache(contents, samples)
            return
        self._openings[contents.description] += 1
        own_name = f"{self._kind} {self._number} {self._openings[contents.description]}"
        name = _name_among_ranks(plan, contents, own_name)
        dimensions = Dimensions(_token(name or contents.lasting_name), contents.numbers, 0, most)
        if cache.directory is not None:
            directory = str(cache.directory)
            make = partial(stores.on_disk, directory, contents.stem, dimensions, asked_bytes)
        else:
            make = partial(_in_memory, dimensions, asked_bytes, 1 if name else host.local_ranks())
        is_found_by_path = cache.directory and contents.stem
        file = (
            rendezvous.shared(dimensions.token, make) if name and not is_found_by_path else make()
        )
        files = FileCache(file, cache.level) if plan.caches_opened_files else None
        client = _client(plan, contents, file) if plan.spec.output.collated and not files else None
        self.opened = OpenCache(contents, InStore(file), client, files)

    def close(self) -> None:
        self.opened = None


def _client(plan: ExecutionPlan, contents: CacheContents, file: StoreFile) -> CacheClient:
    spec, source_set = plan.spec, plan.source_set
    assert source_set is not None
    turns_fields = spec.fields and any(own.exif_orientation for own in spec.decoding)
    is_slow_to_read = source_set.is_remote or not source_set.is_all_stored
    needs_records = spec.needs_image_info or turns_fields or spec.reads_boxes
    return CacheClient(
        file,
        LEVELS.index(contents.settings.level),
        spec.fixed_seeds or np.array(contents.firsts),
        np.array([isinstance(s, Stored) and s.has_local_image_files for s in source_set.sources]),
        spares_fetching=is_slow_to_read and not needs_records,
    )


def _name_among_ranks(plan: ExecutionPlan, contents: CacheContents, own_name: str) -> str | None:
    """Returns the name that this host's other ranks give the cache, or None if it is not shared."""
    if isinstance(plan.order, StreamOrder):
        return None  # Each rank reads shards of its own.
    group = group_ranks()
    if max(plan.order.ranks, host.local_ranks(), group.size if group else 1) == 1:
        return None
    if contents.lasting_name:
        return contents.lasting_name
    if plan.order.ranks == 1 or (job := job_token()) is None:
        return None
    return f"{job} {own_name} {contents.description}"


def _token(name: str | None) -> int:
    return int.from_bytes(hashlib.sha256(ascii(name).encode()).digest()[:8], "little") | 1


def _in_memory(dimensions: Dimensions, asked_bytes: int | None, ranks: int) -> StoreFile:
    most = stores.safe_memory() // ranks if asked_bytes is None else asked_bytes
    if most > (free := host.free_memory()):
        most = stores.safe_memory() // ranks
        warnings.warn(
            f"the cache's size is more than the {free / 1e9:.1f} GB of memory that are free, so "
            f"it will take {most / 1e9:.1f} GB at the most; directory= puts it on a disk",
            stacklevel=2,
        )
    return stores.in_memory(dimensions._replace(max_bytes=most))

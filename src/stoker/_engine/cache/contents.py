"""Says what a cache holds, so that it is never taken for one of other data or other samples."""

import functools
import importlib.metadata
import zlib
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from stoker._base.names import full_name, step_name
from stoker._engine.cache.settings import Cache, limits
from stoker._engine.plan import ExecutionPlan
from stoker._sampling.index_sampler import size_of
from stoker._sources.arrays import Arrays
from stoker._sources.stored import Stored
from stoker._sources.unwrapping import Leaf, Unwrapped
from stoker._transforms.plan.steps import flatten, step_identity

# The layout of the records. With the release, it keeps a stored file from being misread.
_LAYOUT = 2
_PROBES = 256
# A cache of opened files has room for this many for each sample, and for this many of a stream.
_FILES_A_SAMPLE, _FILES_OF_A_STREAM, _LEAST_FILES = 8, 1 << 22, 1 << 16
_LEAST_FILE_BYTES = 1 << 10


@dataclass(frozen=True)
class CacheContents:
    """A cache serves two epochs only if this is equal for both."""

    settings: Cache
    numbers: int  # How many records there can be.
    firsts: tuple[int, ...]  # For files and pixels: each source's first record number, or -1.
    description: str  # It is the same in any process, but other contents may have it too.
    stem: str | None  # A name that no other contents have, if there is one.
    version: str  # It changes when the data is edited.
    identities: tuple[Any, ...]  # Those of the user's objects, in this process.
    objects: list[Any] = field(compare=False)  # Kept alive, so that no identity is used again.

    @property
    def lasting_name(self) -> str | None:
        """A name by which other processes and later runs can find the cache."""
        return self.stem and f"{self.stem} {self.version}"


def contents_of(plan: ExecutionPlan) -> CacheContents:
    assert plan.cache is not None
    if plan.caches_opened_files:
        return _opened_files(plan, plan.cache)
    spec, leaves, fixed = plan.spec, plan.data.leaves, plan.spec.fixed_seeds
    identities = [x.source.identity() if isinstance(x.source, Stored) else None for x in leaves]
    firsts, numbers = ((), fixed.period) if fixed else _numbering(leaves)
    parts = [(full_name(type(leaf.dataset)), size_of(leaf.dataset)) for leaf in leaves]
    steps = [] if spec.output.collated else _python_steps(plan)
    making = _making(plan, steps) if fixed else firsts
    description = repr((plan.cache.level, spec.decoding, spec.needs_image_info, parts, making))
    known = [identity for identity in identities if identity]
    is_known = len(known) == len(identities) and spec.output.collated
    selection = _selection(plan.data, numbers) if fixed and is_known else ""
    unknown = [leaf for leaf, own in zip(leaves, identities, strict=True) if not own]
    versions = [leaf.source.version() for leaf in unknown if isinstance(leaf.source, Stored)]
    return CacheContents(
        plan.cache,
        numbers,
        firsts,
        description,
        stem=repr((description, selection, [place for place, _ in known])) if is_known else None,
        version=repr((_LAYOUT, _release(), known, versions)),
        identities=(*(id(leaf.dataset) for leaf in unknown), *map(step_identity, steps)),
        objects=[unknown, steps],
    )


def _opened_files(plan: ExecutionPlan, cache: Cache) -> CacheContents:
    """Each record identifies its own file, so no edit of the dataset can make one wrong."""
    size, (most_bytes, _) = size_of(plan.dataset), limits(cache)
    numbers = max(_FILES_A_SAMPLE * size, _LEAST_FILES) if size else _FILES_OF_A_STREAM
    if most_bytes is not None:
        numbers = min(numbers, 1 + most_bytes // _LEAST_FILE_BYTES)
    description = repr((cache.level, "opened files", full_name(type(plan.dataset)), size))
    return CacheContents(cache, numbers, (), description, None, "", (), [])


@functools.cache
def _release() -> str:
    return importlib.metadata.version("stoker")


def _numbering(leaves: list[Leaf]) -> tuple[tuple[int, ...], int]:
    """Arrays are not kept, since they are in memory. A dataset that comes twice is kept once."""
    firsts: dict[int, int] = {}
    count = 0
    for leaf in leaves:
        if not isinstance(leaf.source, Arrays) and id(leaf.dataset) not in firsts:
            firsts[id(leaf.dataset)], count = count, count + len(leaf.source)
    return tuple(firsts.get(id(leaf.dataset), -1) for leaf in leaves), count


def _selection(data: Unwrapped, numbers: int) -> list[Any]:
    """Tells two subsets of one dataset apart, so that they do not take turns in one file."""
    assert data.index_map is not None
    some = np.linspace(0, numbers - 1, min(numbers, _PROBES), dtype=np.int64)
    return [numbers, *(found.tolist() for found in data.index_map.resolve(some))]


def _python_steps(plan: ExecutionPlan) -> list[Any]:
    """Returns all the objects that a finished sample has been through."""
    spec = plan.spec
    own = [[leaf.transforms, leaf.target_transforms] for leaf in plan.data.leaves]
    planned = [[each.steps for each in spec.plans], spec.target_transforms]
    collate = spec.output.users_collate if plan.batch_hook else None
    return list(flatten([own, planned, spec.sample_hook, collate, plan.batch_hook]))


def _making(plan: ExecutionPlan, steps: list[Any]) -> Any:
    """Describes how a finished sample is made."""
    spec, output = plan.spec, plan.spec.output
    programs = [each.program for each in spec.plans]
    tables = [view.table and zlib.crc32(view.table.items) for p in programs for view in p.views]
    may_draw = plan.calls_users_code or any(program.is_random for program in programs)
    collating = (output.collated, output.batched, output.detection_collate, bool(output.collate_fn))
    names = list(map(step_name, steps))
    return programs, tables, may_draw and spec.fixed_seeds, output.dtype, collating, names

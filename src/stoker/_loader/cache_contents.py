"""Says what a cache holds, so that it is never taken for one of other data or other samples."""

import functools
import importlib.metadata
import zlib
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from stoker._base.names import full_name, step_name
from stoker._engine.work import Work
from stoker._loader.unwrapping import Leaf, Unwrapped
from stoker._sampling.index_sampler import size_of
from stoker._sources.arrays import Arrays
from stoker._sources.stored import Stored
from stoker._transforms.plan.identity import step_identity
from stoker._transforms.plan.steps import flatten

# Of the records. With the release, it keeps a file in a user's directory from being misread.
_LAYOUT = 1
_PROBES = 256


@dataclass(frozen=True)
class Contents:
    numbers: int  # how many records there can be
    firsts: tuple[int, ...]  # for files and pixels: each part's first number, or -1
    likeness: str  # the same in any process; but other contents may have it too
    stem: str | None  # What no other contents have, if that can be put in words,
    version: str  # and what changes when the data is edited.
    objects: tuple[Any, ...]  # the identities of the user's own, in this process
    alive: list[Any] = field(compare=False)  # so that those are not used again

    @property
    def lasting_name(self) -> str | None:
        return self.stem and f"{self.stem} {self.version}"


def contents_of(work: Work, data: Unwrapped) -> Contents:
    assert work.cache is not None
    recipe, identities = work.recipe, [_identity(leaf) for leaf in data.leaves]
    firsts, numbers = ((), recipe.frozen.period) if recipe.frozen else _numbering(data.leaves)
    parts = [(full_name(type(leaf.dataset)), size_of(leaf.dataset)) for leaf in data.leaves]
    steps = _steps(work, data) if recipe.output.loose else []
    making = _making(work, steps) if recipe.frozen else firsts
    likeness = repr((work.cache.level, recipe.decoding, recipe.shows_info, parts, making))
    known = [identity for identity in identities if identity]
    is_known = len(known) == len(identities) and not recipe.output.loose
    selection = _selection(data, numbers) if recipe.frozen and is_known else ""
    unknown = [leaf.dataset for leaf, own in zip(data.leaves, identities, strict=True) if not own]
    return Contents(
        numbers,
        firsts,
        likeness,
        stem=repr((likeness, selection, [place for place, _ in known])) if is_known else None,
        version=repr((_LAYOUT, _release(), known)),
        objects=(*map(id, unknown), *map(step_identity, steps)),
        alive=[unknown, steps],
    )


@functools.cache
def _release() -> str:
    return importlib.metadata.version("stoker")


def _identity(leaf: Leaf) -> tuple[str, str] | None:
    return leaf.source.identity() if isinstance(leaf.source, Stored) else None


def _numbering(leaves: list[Leaf]) -> tuple[tuple[int, ...], int]:
    """Arrays are in memory as it is. A dataset that comes twice is kept once."""
    firsts: dict[int, int] = {}
    count = 0
    for leaf in leaves:
        if not isinstance(leaf.source, Arrays) and id(leaf.dataset) not in firsts:
            firsts[id(leaf.dataset)], count = count, count + len(leaf.source)
    return tuple(firsts.get(id(leaf.dataset), -1) for leaf in leaves), count


def _selection(data: Unwrapped, numbers: int) -> list[Any]:
    """It keeps two parts of one dataset from taking turns in one file."""
    assert data.index_map is not None
    some = np.linspace(0, numbers - 1, min(numbers, _PROBES), dtype=np.int64)
    return [numbers, *(found.tolist() for found in data.index_map.resolve(some))]


def _steps(work: Work, data: Unwrapped) -> list[Any]:
    """All that a finished sample has been through."""
    recipe = work.recipe
    own = [[leaf.transforms, leaf.target_transforms] for leaf in data.leaves]
    planned = [[plan.steps for plan in recipe.plans], recipe.target_transforms]
    collate = recipe.output.users_collate if work.handover.batch_hook else None
    return list(flatten([own, planned, recipe.sample_hook, collate, work.handover.batch_hook]))


def _making(work: Work, steps: list[Any]) -> Any:
    recipe, output = work.recipe, work.recipe.output
    programs = [plan.program for plan in recipe.plans]
    tables = [view.table and zlib.crc32(view.table.items) for p in programs for view in p.views]
    may_draw = work.calls_users_code or any(program.is_random for program in programs)
    form = (output.loose, output.batched, output.dtype, output.ragged, bool(output.collate_fn))
    return programs, tables, may_draw and recipe.frozen, form, list(map(step_name, steps))

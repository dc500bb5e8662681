"""Tells the core which record of a cache is each sample's."""

from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from stoker._base.indices import Indices
from stoker._engine.cache.stores import StoreFile
from stoker._sampling.fixed_seeds import FixedSeeds
from stoker._sources.source_set import Locations

_ROW_BITS = 40


class Shelving(NamedTuple):
    file: StoreFile
    level: int  # the core's Kept::Form


@dataclass(frozen=True)
class Marker:
    file: StoreFile
    # Files and pixels are numbered by their rows, from each part's first number; that is negative
    # for a part which is not kept. Finished samples are numbered by their indices.
    numbering: Indices | FixedSeeds
    watched: NDArray[np.bool_]  # by part: whether each sample is a file of its own
    spares_fetching: bool

    def marked(self, locations: Locations, keys: Indices | list[Any]) -> Locations:
        if isinstance(self.numbering, FixedSeeds):
            numbers, tags = self.numbering.numbers(keys), tags_of(locations.parts, locations.rows)
        else:
            firsts = self.numbering[locations.parts]
            numbers, tags = np.where(firsts < 0, -1, firsts + locations.rows), locations.rows
        marks = np.stack([numbers, tags, self.watched[locations.parts]], axis=1)
        held = np.array(self.file.shelf.holds(numbers)) if self.spares_fetching else None
        return replace(locations, marks=marks, held=held)


def tags_of(parts: Indices, rows: Indices) -> Indices:
    """They show when an index has come to mean another sample, as after an edit of a Subset."""
    return parts << _ROW_BITS | rows

"""Tells the core which record of a cache is each sample's."""

from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from stoker.cache.shelves import ShelfFile
from stoker.order.frozen import Frozen
from stoker.sources.arrangement import Indices
from stoker.sources.catalogue import Located

_ROW_BITS = 40


class Shelving(NamedTuple):
    file: ShelfFile
    level: int  # the core's Kept::Form


@dataclass(frozen=True)
class Marker:
    file: ShelfFile
    # Files and pixels are numbered by their rows, from each part's first number; that is negative
    # for a part which is not kept. Finished samples are numbered by their indices.
    numbering: Indices | Frozen
    watched: NDArray[np.bool_]  # by part: whether each sample is a file of its own
    spares_fetching: bool

    def marked(self, located: Located, keys: Indices | list[Any]) -> Located:
        if isinstance(self.numbering, Frozen):
            numbers, tags = self.numbering.numbers(keys), tags_of(located.parts, located.rows)
        else:
            firsts = self.numbering[located.parts]
            numbers, tags = np.where(firsts < 0, -1, firsts + located.rows), located.rows
        marks = np.stack([numbers, tags, self.watched[located.parts]], axis=1)
        held = np.array(self.file.shelf.holds(numbers)) if self.spares_fetching else None
        return replace(located, marks=marks, held=held)


def tags_of(parts: Indices, rows: Indices) -> Indices:
    """They show when an index has come to mean another sample, as after an edit of a Subset."""
    return parts << _ROW_BITS | rows

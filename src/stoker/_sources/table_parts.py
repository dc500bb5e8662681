"""Notices when the parts of one table, opened one by one, would number their classes differently.

A table does not know that it was cut from a larger one. So the sources that are still open are
remembered, and two count as parts if they have the same columns and other files of one folder.
That only ever leads to an error: no label depends on what else is open.
"""

import gc
import os
import weakref
from collections.abc import Sequence

import numpy as np

from stoker._base.errors import ChoiceNeeded, printable
from stoker._sources.embedded import EmbeddedImages
from stoker._sources.frame_images import TableSource
from stoker._sources.splits import kind_of

_COMPARED_ROWS, _CHUNK = 16, 1 << 16

# The folder and the columns of each.
_open: "weakref.WeakKeyDictionary[TableSource, tuple[str, ...]]" = weakref.WeakKeyDictionary()


def note_part(source: TableSource, columns: tuple[str, ...], is_checked: bool) -> None:
    """Remembers a source. If `is_checked`, raises if another part gives a class another label."""
    folder = source.folder if isinstance(source, EmbeddedImages) else source.root
    if not folder:
        return
    above, name = os.path.split(folder.rstrip("/"))
    table = (above if kind_of(name) else os.path.join(above, name), *columns)
    if is_checked and _conflict(source, table):
        gc.collect()  # A source that nothing can reach any more does not count.
        if conflict := _conflict(source, table):
            raise ChoiceNeeded(conflict)
    _open[source] = table


def _conflict(source: TableSource, table: tuple[str, ...]) -> str:
    others = [other for other, own in _open.items() if own == table]
    ours = {name: label for label, name in enumerate(source.classes)} if others else {}
    theirs = (pair for other in others for pair in enumerate(other.classes))
    clash = next(((name, label) for label, name in theirs if ours.get(name, label) != label), None)
    # With files in common, it is a new selection of the same rows, and not another part.
    if clash is None or any(_share_files(source, other) for other in others):
        return ""
    name, label = clash
    return (
        f"the class {name!r} would get the label {ours[name]} here, and has {label} in another "
        f"table of images in {printable(table[0])}; pass classes=train.classes to share the "
        "labels, or this table's own classes to keep them"
    )


def _share_files(one: TableSource, other: TableSource) -> bool:
    small, large = (one, other) if len(one) < len(other) else (other, one)
    some = set(_origins(small, np.linspace(0, len(small) - 1, _COMPARED_ROWS, dtype=int).tolist()))
    chunks = (range(at, min(at + _CHUNK, len(large))) for at in range(0, len(large), _CHUNK))
    return any(not some.isdisjoint(_origins(large, chunk)) for chunk in chunks)


def _origins(source: TableSource, rows: Sequence[int]) -> list[bytes]:
    if isinstance(source, EmbeddedImages):
        return source.origins(rows)
    root = os.fsencode(os.path.join(source.root, ""))
    return [name if name[:1] == b"/" else root + name for name in source.listing(rows)[0]]

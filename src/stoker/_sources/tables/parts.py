"""Notices when the parts of one table, opened one by one, would number their classes differently.

A table does not know that it was cut from a larger one. So the sources that are still in use are
remembered. Two count as parts if they have the same columns, mostly the same classes, and other
files of one folder. That only ever leads to an error: no label depends on what else is open.
"""

import gc
import os
import weakref
from collections.abc import Sequence
from itertools import takewhile
from pathlib import PurePosixPath
from typing import NamedTuple

import numpy as np

from stoker._base.errors import ChoiceNeeded, printable
from stoker._sources.splits import kind_of
from stoker._sources.tables.embedded import EmbeddedImages
from stoker._sources.tables.frame_images import TableSource

_COMPARED_ROWS, _CHUNK = 16, 1 << 16


class _Part(NamedTuple):
    source: "weakref.ref[TableSource]"
    columns: tuple[str, ...]


_parts: list[_Part] = []


def note_part(source: TableSource, columns: tuple[str, ...], is_checked: bool) -> None:
    """Remembers a source. If `is_checked`, raises if another part gives a class another label."""
    if is_checked and _conflict(source, columns):
        gc.collect()  # Otherwise the outcome would depend on when the collector last ran.
        if conflict := _conflict(source, columns):
            raise ChoiceNeeded(conflict)
    _parts[:] = [*(part for part in _parts if part.source()), _Part(weakref.ref(source), columns)]


def _conflict(source: TableSource, columns: tuple[str, ...]) -> str:
    alike = filter(None, (part.source() for part in _parts[:] if part.columns == columns))
    others = [other for other in alike if _share_classes(source, other)]
    ours = {name: label for label, name in enumerate(source.classes)} if others else {}
    for other in others:
        clashes = [(name, at) for at, name in enumerate(other.classes) if ours.get(name, at) != at]
        if not (clashes and (folder := _shared_folder(source, other))):
            continue
        # With files in common, it is a new selection of the same rows, and not another part.
        if any(_share_files(source, each) for each in others):
            return ""
        name, label = clashes[0]
        return (
            f"the class {name!r} would get the label {ours[name]} here, and has {label} in another "
            f"table of images in {printable(folder)}; pass classes=train.classes to share the "
            "labels, or this table's own classes to keep them"
        )
    return ""


def _share_classes(one: TableSource, other: TableSource) -> bool:
    """Unrelated tables may have a class or two in common, such as `other`."""
    fewer = min(len(one.classes), len(other.classes))
    return 2 * len(set(one.classes).intersection(other.classes)) > fewer


def _shared_folder(one: TableSource, other: TableSource) -> str:
    """Returns the folder of one source's images, if the other's lie there too."""
    outer, inner = sorted(map(_folder, (one, other)), key=len)
    return os.path.join(*outer) if outer and inner[: len(outer)] == outer else ""


def _folder(source: TableSource) -> tuple[str, ...]:
    """Returns the parts of the path above its images, and above any classes and splits in it."""
    paths = (PurePosixPath(os.fsdecode(origin)) for origin in _some_origins(source))
    levels = map(set, zip(*(path.parent.parts for path in paths), strict=False))
    parts = [names.pop() for names in takewhile(lambda names: len(names) == 1, levels)]
    while parts and (kind_of(parts[-1]) or parts[-1] in source.classes):
        parts.pop()
    return tuple(parts)


def _share_files(one: TableSource, other: TableSource) -> bool:
    small, large = (one, other) if len(one) < len(other) else (other, one)
    some = set(_some_origins(small))
    chunks = (range(at, min(at + _CHUNK, len(large))) for at in range(0, len(large), _CHUNK))
    return any(not some.isdisjoint(_origins(large, chunk)) for chunk in chunks)


def _some_origins(source: TableSource) -> list[bytes]:
    return _origins(source, np.linspace(0, len(source) - 1, _COMPARED_ROWS, dtype=int).tolist())


def _origins(source: TableSource, rows: Sequence[int]) -> list[bytes]:
    if isinstance(source, EmbeddedImages):
        return source.origins(rows)
    root = os.fsencode(os.path.join(source.root, ""))
    if source.is_remote:
        root = os.fsencode(source.name(0)).removesuffix(source.listing([0])[0][0])
    return [name if name[:1] == b"/" else root + name for name in source.listing(rows)[0]]

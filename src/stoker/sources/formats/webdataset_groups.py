"""WebDataset's rules for which members of a tar file make a sample."""

import re
from collections.abc import Callable, Sequence

import numpy as np
from numpy.typing import NDArray

from stoker.cache.tables import Table
from stoker.sources.layout import is_image
from stoker.sources.tars import Member
from stoker.storage.location import is_hidden

Numbers = NDArray[np.int64]

NUMBERS = ("cls", "cls2", "class", "count", "index", "inx", "id")
TEXTS = ("txt", "text", "transcript", "caption")
NO_NUMBER = np.iinfo(np.int64).min
_META = re.compile(r"__[^/]*__($|/)")


def number_in(member: Member, read: Callable[[], bytes]) -> int:
    """Labels are taken during the scan, so that the core can later read the images alone."""
    could_be = 0 < member.size < 19 and ending(member.name.lower()) in NUMBERS
    match = re.fullmatch(rb"\s*-?\d+\s*", read()) if could_be else None
    return int(match[0] if match else NO_NUMBER)


def group(members: Sequence[Member]) -> Table:
    """For each member the number of its sample and of its field; -1 for one that is in none."""
    samples, kinds = np.full((2, len(members)), -1, np.int32)
    fields: dict[str, int] = {}
    key, count, seen, twice, hidden = None, 0, set[str](), None, 0
    for row, member in enumerate(members):
        folder, slash, base = member.name.rpartition("/")
        stem, _, field = base.partition(".")
        if base and any(map(is_hidden, member.name.split("/"))):
            hidden += 1
        elif field and not member.is_link and not _META.match(member.name):
            if folder + slash + stem != key:
                key, count, seen = folder + slash + stem, count + 1, set()
            twice = twice or (member.name if field.lower() in seen else None)
            seen.add(field.lower())
            samples[row], kinds[row] = count - 1, fields.setdefault(field.lower(), len(fields))
    return {
        "samples": samples,
        "kinds": kinds,
        "fields": [*fields],
        "twice": twice,
        "hidden": hidden,
    }


def has_companions(table: Table) -> bool:
    """Whether most images share their sample with something that is not an image."""
    images = members_with(table, lambda field: is_image("." + field))
    others = members_with(table, lambda field: not is_image("." + field))
    return 2 * int(np.isin(table["samples"][images], table["samples"][others]).sum()) > len(images)


def ending(field: str) -> str:
    return field.rpartition(".")[2]


def members_with(table: Table, wants: Callable[[str], bool]) -> Numbers:
    return np.flatnonzero(np.array([*map(wants, table["fields"]), False])[table["kinds"]])

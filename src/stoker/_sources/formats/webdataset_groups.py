"""WebDataset's rules for which members of a tar file make a sample."""

import itertools
import re
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from stoker._sources.layout import is_image
from stoker._sources.tars import Member
from stoker._storage.cache.tables import Table
from stoker._storage.location import is_hidden

Numbers = NDArray[np.int64]

NUMBERS = ("cls", "cls2", "class", "count", "index", "inx", "id")
TEXTS = ("txt", "text", "transcript", "caption")
USUAL_TARGETS = ("cls", "class", "txt", "text", "caption", "json")
NO_NUMBER = np.iinfo(np.int64).min
_META = re.compile(r"__[^/]*__($|/)")
_ANNOTATION = re.compile(
    r"(?<![a-z])(seg[a-z]*|mask|depth|label|normal|alpha|matte|trimap|gt|ann|annotation)s?(?![a-z])"
)


class _Keyed(NamedTuple):
    row: int
    key: str
    field: str


def number_in(member: Member, read: Callable[[], bytes]) -> int:
    """Labels are taken during the scan, so that the core can later read the images alone."""
    could_be = 0 < member.size < 19 and ending(member.name.lower()) in NUMBERS
    match = re.fullmatch(rb"\s*-?\d+\s*", read()) if could_be else None
    return int(match[0] if match else NO_NUMBER)


def group(members: Sequence[Member]) -> Table:
    """For each member the number of its sample and of its field; -1 for one that is in none.

    `tar` adds files in no order unless asked, so members that complete an earlier sample join it.
    """
    samples, kinds = np.full((2, len(members)), -1, np.int32)
    fields: dict[str, int] = {}
    latest: dict[str, tuple[int, tuple[str, ...]]] = {}  # by key, a sample and its fields
    count, twice, is_scattered = 0, None, False
    for key, run in itertools.groupby(_keyed(members), lambda each: each.key):
        rows, _, own = zip(*run, strict=True)
        number, earlier = latest.get(key, (count, ()))
        if earlier and not _completes(earlier, own):
            number, earlier = count, ()
        latest[key] = number, earlier + own
        count, is_scattered = max(count, number + 1), is_scattered or bool(earlier)
        for at, (row, field) in enumerate(zip(rows, own, strict=True)):
            twice = twice or (members[row].name if field in own[:at] else None)
            samples[row], kinds[row] = number, fields.setdefault(field, len(fields))
    return {
        "samples": samples,
        "kinds": kinds,
        "fields": [*fields],
        "twice": twice,
        "hidden": sum(_is_hidden(m.name) and not m.name.endswith("/") for m in members),
        "is_scattered": is_scattered,
    }


def share_with_targets(table: Table) -> float:
    return _share_with(table, USUAL_TARGETS.__contains__)


def has_companions(table: Table) -> bool:
    """Whether most images share their sample with something that is not an image."""
    return _share_with(table, lambda field: not is_image("." + field)) > 0.5


def is_crowded(table: Table) -> bool:
    """Whether any sample has several pictures."""
    samples = table["samples"][members_with(table, is_picture)]
    return len(np.unique(samples)) < len(samples)


def is_picture(field: str) -> bool:
    """An image that is not plainly a mask or the like."""
    return is_image("." + field) and not _ANNOTATION.search(field)


def ending(field: str) -> str:
    return field.rpartition(".")[2]


def members_with(table: Table, wants: Callable[[str], bool]) -> Numbers:
    return np.flatnonzero(np.array([*map(wants, table["fields"]), False])[table["kinds"]])


def _share_with(table: Table, wants: Callable[[str], bool]) -> float:
    """Of the images, those whose sample has such a field."""
    images = members_with(table, lambda field: is_image("." + field))
    having = np.isin(table["samples"][images], table["samples"][members_with(table, wants)])
    return int(having.sum()) / max(len(images), 1)


def _keyed(members: Sequence[Member]) -> Iterator[_Keyed]:
    found = []
    for row, member in enumerate(members):
        folder, slash, base = member.name.rpartition("/")
        stem, _, field = base.partition(".")
        if field and not (member.is_link or _META.match(member.name) or _is_hidden(member.name)):
            found.append(_Keyed(row, folder + slash + stem, field))
    dotted = _dotted_keys(found)
    for row, key, field in found:
        middle, _, last = field.rpartition(".")
        if (key, middle) in dotted:
            key, field = f"{key}.{middle}", last
        yield _Keyed(row, key, field.lower())


def _dotted_keys(found: list[_Keyed]) -> set[tuple[str, str]]:
    """Of `cat.0.jpg` and `cat.0.cls`, with no plain `cat.x`, the key is plainly `cat.0`."""
    images, targets = set[tuple[str, str]](), set[tuple[str, str]]()
    for _, key, field in found:
        middle, _, last = field.rpartition(".")
        if middle and any(map(str.isdigit, middle)):
            if is_image(field):
                images.add((key, middle))
            elif last.lower() in USUAL_TARGETS:
                targets.add((key, middle))
    plain = {key for _, key, field in found if "." not in field} if targets else set()
    keys = {key for key, _ in images & targets} - plain
    return {pair for pair in images | targets if pair[0] in keys}


def _completes(earlier: tuple[str, ...], later: tuple[str, ...]) -> bool:
    both_have_pictures = any(map(is_picture, earlier)) and any(map(is_picture, later))
    return set(earlier).isdisjoint(later) and not both_have_pictures


def _is_hidden(name: str) -> bool:
    return any(map(is_hidden, name.split("/")))

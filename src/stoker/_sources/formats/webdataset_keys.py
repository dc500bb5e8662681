"""Groups the members of a tar file into samples, by the keys in their names.

WebDataset ends a key at the first dot of the file name. That would merge `cat.0.jpg` and
`cat.1.jpg`, so a key may contain dots where an image and its targets show that it does.
"""

import itertools
import re
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from stoker._sources.containers.archives import TarMember
from stoker._sources.folders.layout import is_image
from stoker._storage.cache.tables import Table
from stoker._storage.location import is_hidden

Numbers = NDArray[np.int64]

NUMBERS = ("cls", "cls2", "class", "count", "index", "inx", "id")
TEXTS = ("txt", "text", "transcript", "caption")
USUAL_TARGETS = ("cls", "class", "txt", "text", "caption", "json")
NO_NUMBER = np.iinfo(np.int64).min
_META = re.compile(r"__[^/]*__/")
_GROUPING = ("samples", "kinds", "fields", "twice", "is_scattered")
_ANNOTATION = re.compile(
    r"(?<![a-z])(seg[a-z]*|mask|depth|label|normal|alpha|matte|trimap|gt|ann|annotation)s?(?![a-z])"
)


class _Keyed(NamedTuple):
    row: int
    key: str
    field: str


def number_in(member: TarMember, read: Callable[[], bytes]) -> int:
    """Returns the label that a member holds. Reading it now lets the core read the images alone."""
    could_be = 0 < member.size < 19 and ending(member.name.lower()) in NUMBERS
    match = re.fullmatch(rb"\s*-?\d+\s*", read()) if could_be else None
    return int(match[0] if match else NO_NUMBER)


def group(members: Sequence[TarMember]) -> Table:
    """Returns the number of each member's sample and of its field, or -1 if it is in no sample."""
    found = list(_keyed_at_first_dot(members))
    table = _grouped(members, dotted := list(_with_dotted_keys(found)))
    if dotted != found:
        table |= {f"first dot {name}": value for name, value in _grouped(members, found).items()}
    return table | {"hidden": sum(_is_hidden(m.name) and not m.name.endswith("/") for m in members)}


def at_first_dot(table: Table) -> Table:
    """Returns the table under WebDataset's own rule, for a user who names a field with a dot."""
    return table | {name: table.get(f"first dot {name}", table[name]) for name in _GROUPING}


def _grouped(members: Sequence[TarMember], keyed: Iterable[_Keyed]) -> Table:
    """Members that complete an earlier sample join it, since `tar` adds files in no order."""
    samples, kinds = np.full((2, len(members)), -1, np.int32)
    fields: dict[str, int] = {}
    latest: dict[str, tuple[int, tuple[str, ...]]] = {}  # by key, a sample and its fields
    count, twice, is_scattered = 0, None, False
    for key, run in itertools.groupby(keyed, lambda each: each.key):
        rows, _, spelt = zip(*run, strict=True)
        own = tuple(map(str.lower, spelt))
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
        "is_scattered": is_scattered,
    }


def share_with_targets(table: Table) -> float:
    return _share_with(table, USUAL_TARGETS.__contains__)


def has_companions(table: Table) -> bool:
    """Tells whether most images share their sample with something that is not an image."""
    return _share_with(table, lambda field: not is_image("." + field)) > 0.5


def has_merged_images(table: Table) -> bool:
    """Tells whether any sample has several pictures."""
    samples = table["samples"][members_with(table, is_picture)]
    return len(np.unique(samples)) < len(samples)


def is_picture(field: str) -> bool:
    """Tells whether a field is an image, and is not named as a mask or the like."""
    return is_image("." + field) and not _ANNOTATION.search(field)


def ending(field: str) -> str:
    return field.rpartition(".")[2]


def members_with(table: Table, wants: Callable[[str], bool]) -> Numbers:
    return np.flatnonzero(np.array([*map(wants, table["fields"]), False])[table["kinds"]])


def _share_with(table: Table, wants: Callable[[str], bool]) -> float:
    """Returns the share of the images whose sample has such a field."""
    images = members_with(table, lambda field: is_image("." + field))
    having = np.isin(table["samples"][images], table["samples"][members_with(table, wants)])
    return int(having.sum()) / max(len(images), 1)


def _keyed_at_first_dot(members: Sequence[TarMember]) -> Iterator[_Keyed]:
    for row, member in enumerate(members):
        folder, slash, base = member.name.rpartition("/")
        stem, _, field = base.partition(".")
        if field and not (_META.match(member.name) or _is_hidden(member.name)):
            yield _Keyed(row, folder + slash + stem, field)


def _with_dotted_keys(found: list[_Keyed]) -> Iterator[_Keyed]:
    """Moves the part of a field that belongs to the key: `a.v2.jpg` and `a.v2.cls` have `a.v2`."""
    longer = _dotted_keys(found)
    for row, key, field in found:
        parts = field.split(".")
        lengths = (n for n in range(len(parts) - 1, 0, -1) if (key, *parts[:n]) in longer)
        length = next(lengths, 0)
        if len(parts) == length + 2 and _is_target_of_whole_name(parts):
            del parts[-2]
        yield _Keyed(row, ".".join([key, *parts[:length]]), ".".join(parts[length:]))


def _dotted_keys(found: list[_Keyed]) -> set[tuple[str, ...]]:
    """Returns the names, split at their dots, under which there is both an image and a target."""
    images, others, targets = (set[tuple[str, ...]]() for _ in range(3))
    if not any("." in field for _, _, field in found):
        return images
    for _, key, field in found:
        parts = field.split(".")
        name = (key, *parts[: -2 if _is_target_of_whole_name(parts) else -1])
        (images if is_image("." + field) else others).add(name)
        if parts[-1].lower() in USUAL_TARGETS:
            targets.add(name)

    def is_key(name: tuple[str, ...]) -> bool:
        if (shorter := name[:-1]) in images:  # `a.seg.png` and `a.seg.json` are fields of `a`.
            return name in targets and not _ANNOTATION.search(name[-1].lower())
        return shorter not in others  # So are `a.left.jpg` and `a.left.json`, beside `a.cls`.

    return {name for name in images & others if len(name) > 1 and is_key(name)}


def _is_target_of_whole_name(parts: list[str]) -> bool:
    """Some tools add a target's extension to the image's whole name, as in `a.jpg.json`."""
    return len(parts) > 1 and is_image("." + parts[-2]) and parts[-1].lower() in USUAL_TARGETS


def _completes(earlier: tuple[str, ...], later: tuple[str, ...]) -> bool:
    both_have_pictures = any(map(is_picture, earlier)) and any(map(is_picture, later))
    return set(earlier).isdisjoint(later) and not both_have_pictures


def _is_hidden(name: str) -> bool:
    return any(map(is_hidden, name.split("/")))

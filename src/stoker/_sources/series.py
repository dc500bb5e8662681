"""Numbered files that make one dataset: is each there, and just once?"""

import re
from collections import defaultdict
from collections.abc import Sequence

from stoker._base.errors import some_of, unreadable, warn_of
from stoker._sources.splits import COUNTED

_NUMBERED = re.compile(r"(?P<start>(.*[-_./])?)(?P<number>[0-9]+)(?P<end>\.[^/0-9]+2?)")
_REMEDY = "to use only some files, give a pattern for them"


def check(place: object, paths: Sequence[str]) -> None:
    counted: defaultdict[str, list[re.Match[str]]] = defaultdict(list)
    numbered: defaultdict[tuple[str, str], list[str]] = defaultdict(list)
    for path in paths:
        if match := COUNTED.search(path):
            counted[path[: match.end("name")]].append(match)
        elif match := _NUMBERED.fullmatch(path):
            numbered[match["start"], match["end"]].append(match["number"])
    for start, matches in counted.items():
        _check_counted(place, start, matches)
    for (start, end), numbers in numbered.items():
        missing = [f"{start}{number}{end}" for number in _gaps(numbers)]
        warn_of(place, "files seem to be missing among the numbered ones", missing)


def _check_counted(place: object, start: str, matches: list[re.Match[str]]) -> None:
    """Of files that say how many they are. Some tools count from 1."""
    count, paths = int(matches[0]["count"]), dict[int, str]()
    for match in matches:
        if (number := int(match["number"])) in paths or int(match["count"]) != count:
            other = paths.get(number, matches[0].string)
            raise unreadable(place, f"{other} and {match.string} are of two versions; {_REMEDY}")
        paths[number] = match.string
    expected = range(1, count + 1) if count in paths else range(count)
    if missing := [f"{start}-{n:05}-of-{count:05}" for n in expected if n not in paths]:
        raise unreadable(place, f"it lacks {some_of(missing)}; {_REMEDY}")


def _gaps(numbers: list[str]) -> list[str]:
    """Numbers that lie far apart are dates or ids."""
    present, width = set(map(int, numbers)), min(map(len, numbers))
    if max(present) - min(present) >= 2 * len(present):
        return []
    return [f"{n:0{width}}" for n in range(min(present), max(present)) if n not in present]

"""Several files under one name: `x-{000..146}.tar`, `x-*.tar`, `a.tar::b.tar`, or a list."""

import glob
import os
import re
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any

from stoker._base.errors import NoImagesError, printable, reading
from stoker._storage.location import Location, is_web, protocol_of, shown
from stoker._storage.remote import RemoteStorage

PathLike = str | bytes | os.PathLike[str]

_BRACES = re.compile(r"\{(?:(\d+)\.\.(\d+)|([^{}]*,[^{}]*))\}")
_SEPARATOR = re.compile(r"::(?![^\[/]*\])")  # not inside an IPv6 address
_THREADS = 16


def locations(path: PathLike | Sequence[PathLike], options: dict[str, Any] | None) -> Location:
    """A local file whose name merely looks like a pattern is taken as it is."""
    if isinstance(path, str | bytes | os.PathLike):
        text = os.fsdecode(path)
        is_plain = not (_BRACES.search(text) or _SEPARATOR.search(text) or _is_glob(text))
        if is_plain or os.path.lexists(os.path.expanduser(text)):
            return Location.of(text, options)
        patterns = _SEPARATOR.split(text)
    elif isinstance(path, list | tuple) and path:
        patterns = [os.fsdecode(one) for one in path]
    else:
        raise TypeError(f"expected a path, a URL or a list of them, not {path!r}")
    if len({protocol_of(pattern) for pattern in patterns}) > 1:
        raise ValueError("the paths of one dataset must all be local, or all of one protocol")
    first = Location.of(patterns[0], options)
    members = tuple(member for pattern in patterns for member in _matches(first, pattern))
    with ThreadPoolExecutor(_THREADS) as pool:
        for member, entry in zip(members, pool.map(lambda m: m.entry, members), strict=True):
            if entry is None:
                raise _missing(member.path)
    return Location(first.storage, first.path, members)


def _matches(first: Location, pattern: str) -> Iterator[Location]:
    storage = first.storage
    is_remote = isinstance(storage, RemoteStorage)
    for path in _expanded(pattern):
        found = [path]
        if _is_glob(path) and isinstance(storage, RemoteStorage):
            with reading(shown(path)):
                found = storage.glob(path)
        elif _is_glob(path) and not os.path.lexists(path):
            found = glob.glob(os.path.expanduser(path), recursive=True)
        if not found:
            raise _missing(path)
        for one in sorted(found, key=natural_order):
            yield Location(storage, one) if is_remote else Location.of(one)


def natural_order(name: str) -> list[Any]:
    """2 before 10."""
    return [int(part) if i % 2 else part for i, part in enumerate(re.split(r"([0-9]+)", name))]


def _expanded(pattern: str) -> Iterator[str]:
    if (match := _BRACES.search(pattern)) is None:
        yield pattern
        return
    low, high, listed = match.groups()
    if listed is None:
        width = len(low) if low.startswith("0") else 0
        step = 1 if int(high) >= int(low) else -1
        choices = [f"{n:0{width}}" for n in range(int(low), int(high) + step, step)]
    else:
        choices = listed.split(",")
    for choice in choices:
        yield from _expanded(pattern[: match.start()] + choice + pattern[match.end() :])


def _is_glob(path: str) -> bool:
    return not is_web(path) and bool(re.search(r"[*?]|\[.*\]", path))


def _missing(path: str) -> NoImagesError:
    return NoImagesError(f"{printable(shown(path))}: expected files; found nothing at that path")

"""Expands a name for several files: `x-{000..146}.tar`, `x-*.tar`, `a.tar::b.tar`, or a list."""

import glob
import os
import re
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any

from stoker._base.errors import NoImagesError, printable, reading
from stoker._base.urls import is_web, protocol_of, shown
from stoker._storage.location import Location
from stoker._storage.missing import nothing_at
from stoker._storage.remote import RemoteStorage

PathLike = str | bytes | os.PathLike[str]

_BRACES = re.compile(r"\{(?:(\d+)\.\.(\d+)|([^{}]*,[^{}]*))\}")
_SEPARATOR = re.compile(r"::(?![^\[/]*\])")  # not inside an IPv6 address
_THREADS = 16


def locations(path: PathLike | Sequence[PathLike], options: dict[str, Any] | None) -> Location:
    """The location of a path, a pattern or a list of them. Every file that they name must exist.

    A local file whose name merely looks like a pattern is taken as it is.
    """
    if isinstance(path, str | bytes | os.PathLike):
        text = os.fsdecode(path)
        is_plain = not (_BRACES.search(text) or _SEPARATOR.search(text) or is_glob(text))
        if is_plain or os.path.lexists(os.path.expanduser(text)):
            return Location.of(text, options)
        patterns = _SEPARATOR.split(text)
    elif isinstance(path, list | tuple) and path:
        patterns = [os.fsdecode(one) for one in path]
    else:
        raise TypeError(f"expected a path, a URL or a list of them, not {printable(repr(path))}")
    if len({protocol_of(pattern) for pattern in patterns}) > 1:
        raise ValueError("the paths of one dataset must all be local, or all of one protocol")
    first = Location.of(patterns[0], options)
    paths = [path for pattern in patterns for path in _expanded(pattern)]
    if first.is_remote:
        first = Location(RemoteStorage.given_for(paths, options), first.path)
    members = tuple(member for path in paths for member in _matches(first, path))
    with ThreadPoolExecutor(_THREADS) as pool:
        for member, entry in zip(members, pool.map(lambda m: m.entry, members), strict=True):
            if entry is None:
                raise _missing(member.path)
    return Location(first.storage, first.path, members, first.options)


def _matches(first: Location, path: str) -> list[Location]:
    found = [path]
    if is_glob(path) and isinstance(first.storage, RemoteStorage):
        with reading(shown(path)):
            found = first.storage.glob(path)
    elif is_glob(path) and not os.path.lexists(path):
        found = glob.glob(os.path.expanduser(path), recursive=True)
    if not found:
        raise _missing(path)
    return [first.elsewhere(one) for one in sorted(found, key=natural_order)]


def natural_order(name: str) -> list[Any]:
    """A sort key that puts 2 before 10."""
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


def is_glob(path: str) -> bool:
    return not is_web(path) and bool(re.search(r"[*?]|\[.*\]", path))


def _missing(path: str) -> NoImagesError:
    return nothing_at(path, "expected files", is_pattern=True)

"""Reads a file list in JSON Lines as a table, with a column for each key."""

import json
import re
from array import array
from collections.abc import Iterator, Sequence
from itertools import chain
from typing import Any

from stoker._base.errors import unreadable
from stoker._sources.formats.text_table import COMMENTS, Folder, search, some_lines
from stoker._sources.tables.columns import Table, image_column

_PROBES, _CHUNK = 8, 500


def detect(lines: list[str]) -> bool:
    return any(re.match(r'[\s\[]*\{\s*"\w', line) for line in some_lines(lines)[:_PROBES])


def read(
    place: object, lines: list[str], folders: Sequence[Folder], image: str | int | None
) -> tuple[Table, Folder]:
    """Returns the table, and the one of `folders` that holds its images. It empties `lines`."""
    by_key: dict[str, list[Any]] = {}
    numbers = array("q")
    for chunk in _chunks(lines):
        records = _parse(place, chunk)
        for key in dict.fromkeys(chain(by_key, *records)):
            if key not in by_key:
                by_key[key] = [None] * len(numbers)
            by_key[key] += [record.get(key) for record in records]
        numbers.extend(chunk)
    names, columns, count = list(by_key), list(by_key.values()), len(numbers)
    probes = sorted({*range(min(_PROBES, count)), *range(0, count, count // _PROBES + 1)})
    rows = [[str(cells[row]) for cells in columns] for row in probes]
    folder, _, found = search(place, folders, {"": rows})
    column = image_column(Table(place, names), image, found)
    return Table(place, names, count, columns.__getitem__, column, numbers), folder


def _chunks(lines: list[str]) -> Iterator[dict[int, str]]:
    """Yields the filled lines by number, and removes them to make room for their values."""
    lines.reverse()
    for first in range(1, len(lines) + 1, _CHUNK):
        numbered = enumerate(reversed(lines[-_CHUNK:]), first)
        del lines[-_CHUNK:]
        yield {n: line for n, line in numbered if line[:1] == "{" or _is_filled(line)}


def _is_filled(line: str) -> bool:
    return bool(line.strip()) and not line.startswith(COMMENTS)


def _parse(place: object, lines: dict[int, str]) -> list[dict[str, Any]]:
    try:  # One call for many lines is much faster than a call for each.
        records: list[Any] = json.loads("[" + "\n,".join(lines.values()) + "]")
    except json.JSONDecodeError as error:
        line = list(lines)[error.lineno - 1]
        raise unreadable(place, f"line {line} is not a JSON object: {error.msg}") from None
    if len(records) != len(lines) or set(map(type, records)) - {dict}:
        raise unreadable(place, f"lines {min(lines)} to {max(lines)} must each hold one object")
    return records

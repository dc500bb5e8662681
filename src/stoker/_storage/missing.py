"""The error for a path at which there is nothing, with the path that was probably meant."""

import difflib
import itertools
import os
from pathlib import Path

from stoker._base.errors import NoImagesError, printable
from stoker._base.urls import protocol_of, shown

_MAX_NAMES = 5000  # of one folder, to look for a similar one among
_MIN_SIMILARITY = 0.65


def nothing_at(path: str, expected: str, *, is_pattern: bool = False) -> NoImagesError:
    """Returns the error. It says what was `expected` only if it finds no likelier cause.

    A pattern's own name is not corrected, since a missing shard always has similar neighbours.
    """
    cause = "" if protocol_of(path) else _likely_cause(Path(os.path.expanduser(path)), is_pattern)
    place = printable(shown(path))
    return NoImagesError(f"{place}: found nothing at that path; {cause or expected}")


def _likely_cause(path: Path, is_pattern: bool) -> str:
    meant = Path()
    for part in (path.parent if is_pattern else path).parts:
        here = meant / part
        if os.path.exists(here):
            meant = here
        elif os.path.islink(here):
            return f"{printable(here)} is a broken link to {printable(os.readlink(here))}"
        elif name := _similar_name(meant, part):
            meant /= name
        else:
            return ""
    meant = meant / path.name if is_pattern else meant
    return "" if meant == path else f"did you mean {printable(meant)}?"


def _similar_name(folder: Path, typed: str) -> str:
    """Returns the closest name in a folder, whatever its case and its ending, or ""."""
    try:
        with os.scandir(folder) as entries:
            names = sorted(entry.name for entry in itertools.islice(entries, _MAX_NAMES))
    except (OSError, ValueError):
        return ""
    by_stem = {name.lower().partition(".")[0]: name for name in names}
    spellings = by_stem | {name.lower(): name for name in names}
    close = difflib.get_close_matches(typed.lower(), spellings, 1, _MIN_SIMILARITY)
    return spellings[close[0]] if close else ""

"""From a column of text to targets."""

import re
import unicodedata
import warnings
from collections import Counter

import numpy as np

from stoker._base.errors import ChoiceNeeded, printable, warn_of
from stoker._sources.classes import Classes, from_names, with_classes
from stoker._sources.container import Column

_WHOLE = re.compile(r"[-+]?[0-9]{1,18}")
_NUMBER = re.compile(r"[-+]?([0-9]+[.,]?[0-9]*|[.,][0-9]+)([eE][-+]?[0-9]+)?")
_THOUSANDS = re.compile(r"[-+]?[1-9]\d{0,2}((,\d{3})+(\.\d+)?|([.\s]\d{3})+,\d+|(\s\d{3})+)")
_NO_NUMBER = ("na", "n/a", "#n/a", "nan", "null", "none", "-", "?")


def targets_of(
    place: object, cells: list[str], lines: list[int], classes: Classes | None
) -> tuple[Column, list[str]]:
    """Whole numbers are labels, other numbers stay floats, and words are class names."""
    distinct = set(cells) - {""}
    numbers = {cell for cell in distinct if _NUMBER.fullmatch(cell)}
    unclear = set(filter(_THOUSANDS.fullmatch, distinct))
    words = {cell for cell in distinct - numbers - unclear if cell.lower() not in _NO_NUMBER}
    numbers |= unclear
    are_names = bool(words) or not numbers or (classes is not None and distinct <= set(classes))
    known = distinct if are_names else numbers
    missing = [f"line {line}" for cell, line in zip(cells, lines, strict=True) if cell not in known]
    warn_of(place, "rows have no label", missing)

    def line_of(value: str) -> str:
        return f"{printable(place)}, line {lines[cells.index(value)]}"

    if are_names:
        if words and numbers and classes is None:
            warnings.warn(
                f"{line_of(min(words))}: {min(words)!r} is no number, so all labels are taken for "
                "class names, the numbers too; classes= sets their order",
                stacklevel=2,
            )
        if classes is None:
            warn_of(place, "class names look alike, and stay separate classes", _alike(distinct))
        return from_names(place, (cell or None for cell in cells), classes)
    if unclear:
        raise ChoiceNeeded(
            f"{line_of(min(unclear))}: the separator in {min(unclear)} may mark thousands or "
            "decimals; save the numbers with none for thousands, and a point for decimals"
        )
    values = {cell: _number(cell) for cell in numbers}
    if all(isinstance(value, int) for value in values.values()):
        return with_classes(place, np.array([values.get(cell, -1) for cell in cells]), [], classes)
    return np.array([values.get(cell, np.nan) for cell in cells], np.float64), []


def _number(cell: str) -> int | float:
    """pandas saves a label as 2.0, and NumPy as 2.0e+00."""
    if _WHOLE.fullmatch(cell):
        return int(cell)
    value = float(cell.replace(",", "."))
    return int(value) if value.is_integer() and abs(value) < 1 << 53 else value


def _alike(names: set[str]) -> list[str]:
    """Those that differ from another only in case, in Unicode's spelling or by a full stop."""
    plain = {name: unicodedata.normalize("NFKC", name).casefold().rstrip(".") for name in names}
    counts = Counter(plain.values())
    return sorted(name for name in names if counts[plain[name]] > 1)

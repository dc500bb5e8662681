"""From a column of text to targets."""

import re
import warnings

import numpy as np

from stoker.errors import ChoiceNeeded, printable, warn_of
from stoker.sources.classes import Classes, from_names, with_classes
from stoker.sources.container import Column

_WHOLE = re.compile(r"[-+]?[0-9]{1,18}([.,]0*)?")
_NUMBER = re.compile(r"[-+]?([0-9]+[.,]?[0-9]*|[.,][0-9]+)([eE][-+]?[0-9]+)?")
_THOUSANDS = re.compile(r"[-+]?[1-9][0-9]{0,2}(,[0-9]{3})+")
_NO_NUMBER = ("na", "n/a", "#n/a", "nan", "null", "none", "-", "?")


def targets_of(
    place: object, cells: list[str], lines: list[int], classes: Classes | None
) -> tuple[Column, list[str]]:
    """Whole numbers are labels, other numbers stay floats, and words are class names."""
    distinct = set(cells) - {""}
    numbers = {cell for cell in distinct if _NUMBER.fullmatch(cell)}
    words = {cell for cell in distinct - numbers if cell.lower() not in _NO_NUMBER}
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
        return from_names(place, (cell or None for cell in cells), classes)
    if unclear := sorted(filter(_THOUSANDS.fullmatch, numbers)):
        raise ChoiceNeeded(
            f"{line_of(unclear[0])}: the comma in {unclear[0]} may mark thousands or decimals; "
            "save the numbers with no separator for thousands, and a point for decimals"
        )
    if all(map(_WHOLE.fullmatch, numbers)):
        whole = {cell: int(re.split("[.,]", cell)[0]) for cell in numbers}
        return with_classes(place, np.array([whole.get(cell, -1) for cell in cells]), [], classes)
    values = {cell: float(cell.replace(",", ".")) for cell in numbers}
    return np.array([values.get(cell, np.nan) for cell in cells]), []

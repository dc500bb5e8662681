"""Turns the columns of a table into targets: labels, floats, multi-hot rows, captions or dicts."""

import contextlib
import functools
import json
import posixpath
import re
import unicodedata
from collections import Counter
from collections.abc import Callable, Iterable
from dataclasses import dataclass, replace
from itertools import chain
from typing import Any, NamedTuple

import numpy as np

from stoker._base.errors import ChoiceNeeded, DataError, printable, warn_of
from stoker._base.strings import Strings
from stoker._sources import columns, splits
from stoker._sources.classes import Classes, as_map, labels_for, shared, with_classes
from stoker._sources.columns import Table, Target, is_number, is_whole, normalised, other_columns
from stoker._sources.container import Column
from stoker._sources.targets import JsonColumn, MultiHot, Vectors

_is_grouped = re.compile(r"[-+]?[1-9]\d{0,2}[.,]\d{3}").fullmatch
_composed = functools.partial(unicodedata.normalize, "NFC")


class OtherSplits(NamedTuple):
    """Finds the other splits of a dataset, and reads one as a table and its image column."""

    find: Callable[[], splits.Splits[Any]]
    read: Callable[[Any], tuple[Table, int]]


def read_targets(
    table: Table,
    image: int,
    target: Target,
    multi_label: bool | str | None,
    classes: Classes | None,
    others: OtherSplits,
) -> tuple[Column, list[str]]:
    """Returns the target of each row, and the class names."""
    if not isinstance(target, str | int | None):
        return _of_several_columns(table, [*map(table.column, target)], bool(multi_label), classes)
    if target == "*":
        asked = other_columns(table, image)

        def names_in(split: Any) -> list[str]:
            other, other_image = others.read(split)
            return other.headings(other_columns(other, other_image))

        if multi_label and classes is None:  # Roboflow omits the classes that a split lacks.
            own = table.headings(asked)
            classes = shared(table.place, own, others.find(), names_in, keep_order=True)
        return _of_several_columns(table, asked, bool(multi_label), classes)
    table, column, numbering = _choose(table, image, target)
    if column is None:
        return np.full(table.count, -1), []
    name, classes = table.names[column], numbering if classes is None else classes
    first = next((cell for cell in table.cells(column) if cell is not None), "")
    if not multi_label and isinstance(first, list | dict | bool):
        empty = np.nan if isinstance(first, bool) else type(first)()
        return _as_json(table, (empty if c is None else c for c in table.cells(column)), classes)
    texts = table.texts(column)
    if multi_label is None and classes is None and columns.is_prose(name, texts):
        return _as_json(table, texts, classes)
    found = others.find() if classes is None else splits.Splits("", {})

    @functools.cache
    def cells_in(split: str) -> list[str]:
        other, other_image = others.read(found.others[split])
        other, at, _ = _choose(other, other_image, name if name and name in other.names else target)
        return [] if at is None else other.class_names.get(at) or sorted({*other.texts(at)} - {""})

    by_name = splits.Splits(found.own, {split: split for split in found.others})
    return _Labels(table, column, texts, multi_label, classes).targets(by_name, cells_in)


def _choose(table: Table, image: int, target: Any) -> tuple[Table, int | None, Classes | None]:
    if target == "folder" and not table.named(["folder"]):
        paths = (path.replace("\\", "/") for path in table.texts(image))
        folders = [posixpath.basename(posixpath.dirname(path)) for path in paths]
        return replace(table, names=["class"], cells=lambda _: folders, class_names={}), 0, None
    if target is None:
        return table, *columns.label_column(table, image)
    return table, table.column(target), None


def _as_json(table: Table, values: Iterable[Any], classes: object) -> tuple[Column, list[str]]:
    if classes is not None:
        raise ChoiceNeeded(f"{printable(table.place)}: classes= needs a target that holds labels")
    return JsonColumn(JsonColumn.strings_of(values)), []


def _of_several_columns(
    table: Table, asked: list[int], as_row: bool, classes: Classes | None
) -> tuple[Column, list[str]]:
    """Makes a dict for each sample, or else a row of floats."""
    if not (names := table.headings(asked)):
        return np.full(table.count, -1), []

    def values(at: int) -> Iterable[Any]:
        if not (table.separator or as_row):
            return table.cells(at)
        texts = table.texts(at)
        if as_row:
            texts = [{"true": "1", "false": "0"}.get(text.lower(), text) for text in texts]
        numbers = _Labels(table, at, texts, False).numbers(Counter(filter(None, texts)), as_row)
        return map({"": np.nan, **numbers}.get, texts) if numbers or as_row else texts

    if not as_row:
        rows = zip(*map(values, asked), strict=True)
        return _as_json(table, (dict(zip(names, row, strict=True)) for row in rows), classes)
    names, labels = labels_for(table.place, names, names if classes is None else classes)
    matrix = np.zeros((table.count, len(names)), np.float32)
    for at, label in zip(asked, labels, strict=True):
        matrix[:, label] += np.fromiter(values(at), np.float32)
    return Vectors(matrix), names


@dataclass
class _Labels:
    """The text of one column, which stands for numbers or for class names."""

    table: Table
    column: int
    texts: list[str]
    multi_label: bool | str | None
    classes: Classes | None = None

    def targets(
        self, others: splits.Splits[str], cells_in: Callable[[str], list[str]]
    ) -> tuple[Column, list[str]]:
        table, texts, cells, trained = self.table, self.texts, Counter(self.texts), list[str]()
        for split in others.others:
            if splits.kind_in(split) == "train":
                with contextlib.suppress(DataError):  # `shared` raises it if the labels need it.
                    trained += cells_in(split)
        if cells.pop("", 0) and table.separator and not self.multi_label:
            empty = [table.row_name(row) for row, text in enumerate(texts) if not text]
            warn_of(table.place, "rows have an empty label cell", empty)
        parts, counts = self._splitter([*cells, *trained]), cells

        def parts_of(cells: Iterable[str]) -> list[str]:
            return list(chain.from_iterable(map(parts, cells)) if self.multi_label else cells)

        if self.multi_label:
            counts, sizes = Counter(parts_of(texts)), {len(parts(cell)) for cell in set(texts)}
            if counts.keys() <= {"0", "1"} and len(sizes) == 1 and (size := max(sizes)) > 1:
                names = with_classes(table.place, np.array([size - 1]), [], self.classes)[1]
                return Vectors(np.array(parts_of(texts), np.float32).reshape(-1, size)), names

        def class_map(own: list[str]) -> list[str]:
            if self.column in table.class_names:
                return shared(table.place, own, others, cells_in, keep_order=True)
            names = shared(
                table.place, own, others, lambda s: map(_composed, parts_of(cells_in(s)))
            )
            self._check_spelling(names)
            return names

        values, names = self._values(counts, parts_of(trained), class_map)
        are_floats = isinstance(next(iter(values.values()), 0), float)
        if not self.multi_label:
            values[""] = np.nan if are_floats else -1
            return np.fromiter(
                map(values.get, texts), np.float64 if are_floats else np.int64
            ), names
        if wrong := [text for text, label in values.items() if not 0 <= label < len(names)]:
            raise self._error(wrong[0], "is neither a class name nor a label from 0")
        packed = {
            cell: np.array([*map(values.get, parts(cell))], np.int32).tobytes() for cell in {*texts}
        }
        return MultiHot(Strings.of(map(packed.__getitem__, texts)), len(names)), names

    def _values(
        self, counts: Counter[str], trained: list[str], class_map: Callable[[list[str]], list[str]]
    ) -> tuple[dict[str, Any], list[str]]:
        """Returns the label or the float that each text stands for, and the class names."""
        place, classes = self.table.place, self.classes
        own = self.table.class_names.get(self.column, [])
        if classes is not None and not own and counts.keys() <= as_map(classes).keys():
            names, labels = labels_for(place, list(counts), classes)
            return dict(zip(counts, labels, strict=True)), names
        numbers = self.numbers(counts, bool(own), [] if own else trained)
        if not (numbers or own):
            found = list(map(_composed, counts))
            classes = class_map(sorted(set(found))) if classes is None else classes
            names, labels = labels_for(place, found, classes)
            return dict(zip(counts, labels, strict=True)), names
        if classes is None and not own and isinstance(next(iter(numbers.values())), float):
            return numbers, []
        limit = len(own) or (max(as_map(classes).values(), default=-1) + 1 if classes else np.inf)
        if wrong := [text for text, number in numbers.items() if number % 1 or number >= limit]:
            raise self._error(wrong[0], f"is not the label of one of the {limit} classes")
        if classes is None and own and (names := class_map(own)) != own:
            classes = names
        highest = [] if own else [int(text) for text in trained if is_whole(text)]
        given = np.array([*numbers.values(), *highest], np.int64)
        mapped, names = with_classes(place, given, own, classes)
        return dict(zip(numbers, mapped.tolist(), strict=False)), names

    def numbers(
        self, counts: Counter[str], are_required: bool, trained: Iterable[str] = ()
    ) -> dict[str, Any]:
        """Returns the number that each text stands for, or nothing if the texts are names."""
        is_label = normalised(self.table.names[self.column]) in columns.LABEL_COLUMNS
        has_commas = self.multi_label is False or (self.table.separator == ";" and not is_label)
        texts = {t: t.replace(",", ".") if has_commas else t for t in chain(counts, trained)}
        numbers = {text: number for text, number in texts.items() if is_number(number)}
        kind = int if all(map(is_whole, numbers)) else float
        if kind is float and len(numbers) < len(texts):
            numbers |= {t: t for t in texts if t.lower().lstrip("+-") in ("nan", "inf", "infinity")}
        if kind is float and self.table.separator == ";" and self.multi_label is None:
            rest = [text for text in counts if not is_whole(text)]
            if 0 < len(rest) < len(counts) and all(map(_is_grouped, rest)):
                remedy = "remove the separator, or pass multi_label=False if it marks decimals"
                raise self._error(rest[0], f"may have a thousands separator; {remedy}")
        are_names = not are_required and 2 * len(numbers) < len(texts)
        if not (words := [text for text in counts if text not in numbers]):
            return {} if are_names else {text: kind(numbers[text]) for text in counts}
        if self.multi_label is None and self.classes is None:
            self._check_one_label_each(words, texts)
        if are_names and 2 * sum(map(counts.__getitem__, words)) > counts.total():
            return {}
        remedy = "correct it, leave the cell empty, or pass classes= if the values are class names"
        raise self._error(words[0], f"is a word in a column of numbers; {remedy}")

    def _splitter(self, cells: list[str]) -> Callable[[str], list[str]]:
        marks = (mark for mark in "|;," if self.multi_label and any(mark in c for c in cells))
        separator = self.multi_label if isinstance(self.multi_label, str) else next(marks, None)

        @functools.cache
        def parts(cell: str) -> list[str]:
            if not (cell.startswith("[") and cell.endswith("]")):
                return [part.strip() for part in cell.split(separator) if part.strip()]
            with contextlib.suppress(ValueError):
                return list(map(columns.as_text, json.loads(cell)))
            # Python and NumPy print a list with single quotes, or without commas.
            return list(map("".join, re.findall(r"""'([^']*)'|"([^"]*)"|([^][\s,]+)""", cell)))

        return parts

    def _check_one_label_each(self, words: list[str], cells: Iterable[str]) -> None:
        """`scab rust` may be two labels if `scab` is one, but `sea lion` alone is not in doubt."""
        phrases = [cell.split() for cell in set(map(_composed, cells))]
        sets, uses = Counter(map(frozenset, phrases)), Counter(chain.from_iterable(phrases))
        starts = {phrase[0] for phrase in phrases if phrase}
        is_plural = normalised(self.table.names[self.column]) in ("labels", "tags", "classes")
        for text in words:
            own = frozenset(parts := _composed(text).split())
            is_spaced = len(parts) > 1 and (
                is_plural
                or sets[own] > 1
                or any(frozenset([part]) in sets or own - {part} in sets for part in own)
                or (parts[-1] in starts and all(uses[part] > 1 for part in parts))
                or 2 * sum(bool(is_number(part)) for part in parts) > len(parts)
            )
            mark = next((m for m in "/+&" if m in text and {*text.split(m)} <= uses.keys()), True)
            if is_spaced or mark is not True or re.search(r"[|;,]|^\[.*\]$", text):
                raise self._error(
                    text,
                    f"may be several labels; pass multi_label={mark!r} for multi-hot rows, or "
                    "multi_label=False if each cell is one class name or has a decimal comma. "
                    "Numbers must have no thousands separator",
                )

    def _check_spelling(self, names: list[str]) -> None:
        seen: dict[str, str] = {}
        for name in names:
            plain = unicodedata.normalize("NFKC", name).casefold().strip().rstrip(".\0")
            if (other := seen.setdefault(plain, name)) != name:
                raise ChoiceNeeded(
                    f"{printable(self.table.place)}: {other!r} and {name!r} may be one class or "
                    "two; spell them alike, or pass classes= a dict that gives each its label"
                )

    def _error(self, text: str, what: str) -> ChoiceNeeded:
        holding = (row for row, cell in enumerate(self.texts) if text in cell)
        row = self.texts.index(text) if text in self.texts else next(holding, 0)
        where = f"{self.table.row_name(row)}, column {self.table.shown([self.column])}"
        return ChoiceNeeded(f"{printable(self.table.place)}, {where}: {text!r} {what}")

"""Turns the text of one column into labels or floats, with one class map for all splits."""

import contextlib
import re
import unicodedata
from collections import Counter
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from stoker._base.errors import ChoiceNeeded, DataError, printable, warn_of
from stoker._sources.classes import Classes, as_map, labels_for, shared, with_classes
from stoker._sources.containers.container import Column
from stoker._sources.splits import Splits, kind_in
from stoker._sources.tables.columns import Table, is_number, is_whole, normalised

_is_grouped = re.compile(r"[-+]?[1-9]\d{0,2}\.\d{3}").fullmatch
_is_not_finite = re.compile(r"[-+]?(nan|inf|infinity)", re.IGNORECASE).fullmatch


@dataclass(frozen=True)
class LabelColumn:
    """The text of one column, which stands for numbers or for class names."""

    table: Table
    column: int
    texts: list[str]
    multi_label: bool | str | None = None
    classes: Classes | None = None
    others: Splits[Callable[[], list[str]]] = field(default_factory=Splits)  # their texts

    def targets(self) -> tuple[Column, list[str]]:
        """Returns the label or the float of each row, and the class names."""
        counts = Counter(self.texts)
        if counts.pop("", 0) and self.table.separator:
            empty = [self.table.row_name(row) for row, text in enumerate(self.texts) if not text]
            warn_of(self.table.place, "rows have an empty label cell", empty)
        values, names = self.values(counts)
        are_floats = any(isinstance(value, float) for value in values.values())
        values[""] = np.nan if are_floats else -1
        return np.fromiter(map(values.get, self.texts), float if are_floats else np.int64), names

    def values(self, counts: Counter[str]) -> tuple[dict[str, Any], list[str]]:
        """Returns the label or the float that each text stands for, and the class names."""
        declared, classes = self.table.class_names.get(self.column, []), self.classes
        if declared:
            return self._numbered(self.numbers(counts, are_required=True), declared)
        if classes is not None and counts.keys() <= as_map(classes).keys():
            return self._named(list(counts), list(counts))
        if not (numbers := self.numbers(counts)):
            return self._named(list(counts), _composed(counts))
        if classes is None and isinstance(next(iter(numbers.values())), float):
            return numbers, []
        return self._numbered(numbers, [])

    def training_texts(self) -> list[str]:
        """Returns the training split's texts, which decide between names, labels and floats."""
        texts = []
        for split, read in self.others.others.items():
            if kind_in(split) == "train" and self.column not in self.table.class_names:
                with contextlib.suppress(DataError):  # `shared` raises it if the labels need it.
                    texts += read()
        return texts

    def numbers(self, counts: Counter[str], are_required: bool = False) -> dict[str, Any]:
        """Returns the number that each text stands for, or nothing if the texts are names."""
        texts = dict.fromkeys([*counts, *self.training_texts()])
        point = "." if self.multi_label is False else ","  # That option allows a decimal comma.
        numbers = {t: number for t in texts if is_number(number := t.replace(",", point))}
        kind = int if all(map(is_whole, numbers)) else float
        if kind is float:
            numbers |= {text: text for text in filter(_is_not_finite, texts)}
            self._check_no_thousands(counts)
        words = [text for text in counts if text not in numbers]
        if self.multi_label is None and self.classes is None:
            self._check_one_label_each(words, texts)
        has_few_numbers = 2 * len(numbers) < len(texts)
        has_many_words = 2 * sum(counts[word] for word in words) > counts.total()
        if has_few_numbers and (has_many_words or not words) and not are_required:
            return {}
        if words:
            remedy = "correct it, leave the cell empty, or pass classes= if these are class names"
            raise self.error(words[0], f"is a word in a column of numbers; {remedy}")
        return {text: kind(numbers[text]) for text in counts}

    def error(self, text: str, what: str) -> ChoiceNeeded:
        """Returns an error that gives the first row with this text."""
        holding = (row for row, cell in enumerate(self.texts) if text in cell)
        row = self.texts.index(text) if text in self.texts else next(holding, 0)
        where = f"{self.table.row_name(row)}, column {self.table.shown([self.column])}"
        return ChoiceNeeded(f"{printable(self.table.place)}, {where}: {text!r} {what}")

    def _named(self, texts: list[str], found: list[str]) -> tuple[dict[str, Any], list[str]]:
        place, classes = self.table.place, self.classes
        if classes is None:
            classes = shared(place, sorted(set(found)), self.others, lambda read: _composed(read()))
            self._check_spelling(classes)
        names, labels = labels_for(place, found, classes)
        return dict(zip(texts, labels, strict=True)), names

    def _numbered(
        self, numbers: dict[str, Any], declared: list[str]
    ) -> tuple[dict[str, Any], list[str]]:
        place, classes = self.table.place, self.classes
        limit = len(declared) or (max(as_map(classes).values()) + 1 if classes else np.inf)
        if wrong := [text for text, number in numbers.items() if number % 1 or number >= limit]:
            raise self.error(wrong[0], f"is not the label of one of the {limit} classes")
        if classes is None and declared:
            joined = shared(place, declared, self.others, lambda read: read(), keep_order=True)
            classes = None if joined == declared else joined
        # The training split's labels count too, so that every split lists as many classes.
        trained = map(int, filter(is_whole, self.training_texts()))
        given = np.array([*numbers.values(), *trained], np.int64)
        labels, names = with_classes(place, given, declared, classes)
        return dict(zip(numbers, labels.tolist(), strict=False)), names

    def _check_one_label_each(self, words: list[str], texts: Iterable[str]) -> None:
        """Raises for `a|b`, and for `scab rust` if `scab` is a class, but not for `sea lion`."""
        phrases = {tuple(text.split()) for text in _composed(texts)}
        uses = Counter(word for phrase in phrases for word in phrase)
        first_words = {phrase[0] for phrase in phrases if phrase}
        is_plural = normalised(self.table.names[self.column]) in ("labels", "tags", "classes")

        def are_labels(parts: tuple[str, ...]) -> bool:
            has_a_class = not phrases.isdisjoint([parts[:-1], parts[1:], *zip(parts)])
            are_mixed = parts[-1] in first_words and all(uses[part] > 1 for part in parts)
            are_numbers = 2 * len(list(filter(is_number, parts))) > len(parts)
            return is_plural or has_a_class or are_mixed or are_numbers

        for text, name in zip(words, _composed(words), strict=True):
            parts = tuple(name.split())
            marks = [mark for mark in "/+&" if mark in name and {*name.split(mark)} <= uses.keys()]
            if marks or re.search(r"[|;,]|^\[.*\]$", name) or (parts[1:] and are_labels(parts)):
                raise self.error(
                    text,
                    f"may be several labels; pass multi_label={marks[0] if marks else True!r} for "
                    "multi-hot rows, or multi_label=False if each cell is one class name or has a "
                    "decimal comma. Numbers must have no thousands separator",
                )

    def _check_no_thousands(self, counts: Counter[str]) -> None:
        """Raises for `1.200` among whole numbers, as spreadsheets that use semicolons write it."""
        if self.table.separator == ";" and self.multi_label is None:
            rest = [text for text in counts if not is_whole(text)]
            if 0 < len(rest) < len(counts) and all(map(_is_grouped, rest)):
                remedy = "remove the separator, or pass multi_label=False if it marks decimals"
                raise self.error(rest[0], f"may have a thousands separator; {remedy}")

    def _check_spelling(self, names: list[str]) -> None:
        seen: dict[str, str] = {}
        for name in names:
            plain = unicodedata.normalize("NFKC", name).casefold().strip().rstrip(".\0")
            if (other := seen.setdefault(plain, name)) != name:
                raise ChoiceNeeded(
                    f"{printable(self.table.place)}: {other!r} and {name!r} may be one class or "
                    "two; spell them alike, or pass classes= a dict that gives each its label"
                )


def _composed(texts: Iterable[str]) -> list[str]:
    """Spells accents in one way, since macOS stores them apart from their letters."""
    return [unicodedata.normalize("NFC", text) for text in texts]

"""Columns of targets other than single labels, such as captions, JSON and multi-hot rows."""

import json
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from stoker._base.strings import Rows, Strings
from stoker._sources.torch_dataset import default_collate_fn_map


class Fields(dict[str, Any]):
    """A dict that `default_collate` leaves whole, since the next sample's may have other keys."""


class Items(list[Any]):
    """A list that `default_collate` leaves whole, since the next sample's may be longer."""


class Caption(str):
    """Text that `default_collate` puts in a list, where it would otherwise leave a tuple."""


_MARKED: dict[type, type] = {dict: Fields, list: Items, str: Caption}
_PLAIN = {marked: plain for plain, marked in _MARKED.items()}


def whole(value: Any) -> Any:
    """Marks a dict, a list or a string, so that a batch holds a plain list of them."""
    return _MARKED[type(value)](value) if type(value) in _MARKED else value


def stays_whole(value: Any) -> bool:
    """Whether `whole` has marked the value."""
    return type(value) in _PLAIN


@dataclass(frozen=True)
class JsonColumn:
    """Targets that are stored as JSON, one document for each sample."""

    values: Strings
    are_whole: bool = True

    @staticmethod
    def strings_of(values: Iterable[Any]) -> Strings:
        return Strings.of(map(json.dumps, values))

    def take(self, rows: Rows) -> list[Any]:
        values = map(json.loads, self.values.take(rows))
        return list(map(whole, values) if self.are_whole else values)


@dataclass(frozen=True)
class Vectors:
    """Targets that are the rows of a matrix."""

    values: NDArray[np.float32]

    def take(self, rows: Rows) -> list[NDArray[np.float32]]:
        return list(self.values[rows])


@dataclass(frozen=True)
class MultiHot:
    """Rows of zeros and ones. Only each sample's labels are stored, as the bytes of int32s."""

    labels: Strings
    classes: int

    def take(self, rows: Rows) -> list[NDArray[np.float32]]:
        hot = np.zeros((len(rows), self.classes), np.float32)
        for row, labels in zip(hot, self.labels.take(rows), strict=True):
            row[np.frombuffer(labels, np.int32)] = 1
        return list(hot)


@dataclass(frozen=True)
class Selected:
    """Some rows of another column."""

    column: Any
    rows: NDArray[np.intp]

    def take(self, rows: Rows) -> Any:
        return self.column.take(self.rows[rows])


def _as_list(batch: Any, *, collate_fn_map: Any = None) -> list[Any]:
    return [_PLAIN[type(value)](value) if stays_whole(value) else value for value in batch]


# This table is how a type tells torch how to collate it, so a plain DataLoader works too.
default_collate_fn_map.update(dict.fromkeys(_PLAIN, _as_list))

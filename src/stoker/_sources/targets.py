"""Columns of targets other than single labels, such as captions, JSON and multi-hot rows."""

import json
import pickle
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

import cloudpickle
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


class NoLabels:
    """A target of -1 for every sample."""

    def take(self, rows: Rows) -> list[int]:
        return [-1] * len(rows)


@dataclass(frozen=True)
class Texts:
    """Targets that are strings."""

    values: Strings

    @classmethod
    def of(cls, texts: Iterable[str]) -> "Texts":
        return cls(Strings.of(text.encode(errors="surrogatepass") for text in texts))

    def take(self, rows: Rows) -> list[str]:
        return [text.decode(errors="surrogatepass") for text in self.values.take(rows)]


@dataclass(frozen=True)
class Objects:
    """Any objects of the user's program, each of which is held as its pickle."""

    pickles: Strings

    @classmethod
    def of(cls, values: Iterable[Any]) -> "Objects":
        return cls(Strings.of(map(_pickled, values)))

    def take(self, rows: Rows) -> list[Any]:
        return list(map(pickle.loads, self.pickles.take(rows)))


def _pickled(value: Any) -> bytes:
    try:
        return pickle.dumps(value)
    except (pickle.PicklingError, AttributeError):  # Its class is local to a function.
        return bytes(cloudpickle.dumps(value))


@dataclass(frozen=True)
class Dicts:
    """A dict for each sample, with an item from each of several columns."""

    columns: dict[str, Any]

    def take(self, rows: Rows) -> list[dict[str, Any]]:
        dicts: list[dict[str, Any]] = [{} for _ in range(len(rows))]
        for name, column in self.columns.items():
            values = column.take(rows)
            values = values.tolist() if isinstance(values, np.ndarray) else values
            for own, value in zip(dicts, values, strict=True):
                own[name] = value
        return dicts


@dataclass(frozen=True)
class Whole:
    """The values of another column, of which a batch holds a plain list."""

    column: Any

    def take(self, rows: Rows) -> list[Any]:
        return [whole(as_list(value)) for value in self.column.take(rows)]


def as_list(cell: Any) -> Any:
    """Turns any sequence in a cell into a list. pandas reads those of Parquet files as arrays."""
    if isinstance(cell, np.ndarray):
        return cell.tolist()
    return list(cell) if isinstance(cell, tuple | set) else cell


@dataclass(frozen=True)
class Vectors:
    """Targets that are the rows of an array or a tensor."""

    values: Any

    def take(self, rows: Rows) -> list[Any]:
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


def _plain_list(batch: Any, *, collate_fn_map: Any = None) -> list[Any]:
    return [_PLAIN[type(value)](value) if stays_whole(value) else value for value in batch]


# This table is how a type tells torch how to collate it, so a plain DataLoader works too.
default_collate_fn_map.update(dict.fromkeys(_PLAIN, _plain_list))

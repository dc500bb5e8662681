"""The cells of one column that a program holds in memory.

Arrow is the interchange: a column of pandas, Polars or `datasets` that has an Arrow form is read
in that form, with no copy. Anything else is read as Python values, a chunk at a time. That covers
lists and arrays, and so also tables where pyarrow is not installed.
"""

import importlib.util
import io
import operator
import os
from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from itertools import chain, pairwise, repeat
from pathlib import PurePath
from typing import Any

import numpy as np
from numpy.typing import NDArray

from stoker._base.errors import import_extra
from stoker._base.imports import is_tensor
from stoker._base.names import package_of
from stoker._base.strings import Rows, Strings
from stoker._sources.containers.container import Column
from stoker._sources.targets import Objects, Texts

_CHUNK = 1 << 14
_COPIED_ROWS = 1 << 18
_CELLS_A_SLICE = 8  # One slice of an Arrow array costs about as much as this many single cells.


class Cells(ABC):
    """A column that is read by position. A null cell is None."""

    categories: Sequence[str] = ()  # The class names that its type declares, in their order.

    @abstractmethod
    def __len__(self) -> int: ...

    @abstractmethod
    def take(self, rows: Rows) -> list[Any]: ...

    @abstractmethod
    def values(self) -> list[Any]:
        """Returns all the values. Equal strings are one object, so labels take little memory."""

    @abstractmethod
    def nulls(self) -> NDArray[np.bool_]:
        """Tells which cells are null. NaN is, since pandas has no other way to say so."""

    @abstractmethod
    def numbers(self) -> NDArray[Any] | None:
        """Returns a copy with any number for a null, or None if the cells are not numbers."""

    @abstractmethod
    def compact(self) -> Column:
        """Returns the values in a form that has no Python object for each row."""

    @abstractmethod
    def field(self, name: str) -> "Cells":
        """Returns one field of cells that are structs or dicts."""

    def paths(self) -> Strings:
        """Returns the cells as paths. That of a null cell is empty."""
        return Strings.of(chain.from_iterable(map(_as_paths, self.chunks())))

    def chunks(self) -> Iterator[list[Any]]:
        for start in range(0, len(self), _CHUNK):
            yield self.take(range(start, min(start + _CHUNK, len(self))))


class ArrowCells(Cells):
    """A chunked Arrow array. With `is_borrowed`, what is kept of it is a copy."""

    def __init__(self, array: Any, categories: Sequence[str] = (), is_borrowed: bool = False):
        self.array = array
        self.categories = categories
        self._is_borrowed = is_borrowed
        self._chunks = array.chunks
        self._firsts = np.cumsum([0, *map(len, self._chunks)])

    def __reduce__(self) -> tuple[Any, ...]:
        return ArrowCells, (self.array, self.categories)

    def __len__(self) -> int:
        return len(self.array)

    def take(self, rows: Rows) -> list[Any]:
        """Arrow's own `take` would first join all the chunks."""
        at = np.asarray(rows, np.int64)
        numbers = np.searchsorted(self._firsts, at, side="right") - 1
        inside, chunks = at - self._firsts[numbers], self._chunks
        breaks = np.flatnonzero((np.diff(at) != 1) | (np.diff(numbers) != 0)) + 1
        if _CELLS_A_SLICE * (len(breaks) + 1) > len(at):
            places = zip(numbers.tolist(), inside.tolist(), strict=True)
            return [chunks[number][row].as_py() for number, row in places]
        runs = pairwise([0, *breaks.tolist(), len(at)])
        slices = (chunks[numbers[start]].slice(inside[start], stop - start) for start, stop in runs)
        return list(chain.from_iterable(part.to_pylist() for part in slices))

    def buffers(self, rows: NDArray[np.int64]) -> list[Any]:
        """Returns the memory of some binary cells, with no copy."""
        numbers = np.searchsorted(self._firsts, rows, side="right") - 1
        places = zip(numbers.tolist(), (rows - self._firsts[numbers]).tolist(), strict=True)
        return [self._chunks[number][row].as_buffer() for number, row in places]

    def values(self) -> list[Any]:
        if not _is_text(self._value_type):
            return list(self.array.to_pylist())
        values: list[Any] = []
        seen: dict[str, str] = {}
        for first in range(0, len(self), _COPIED_ROWS):
            part = self.array.slice(first, _COPIED_ROWS).cast("large_string").combine_chunks()
            coded = part.dictionary_encode(null_encoding="encode")
            distinct = [seen.setdefault(text, text) for text in coded.dictionary.to_pylist()]
            values += np.array(distinct, object)[coded.indices.to_numpy()].tolist()
        return values

    def nulls(self) -> NDArray[np.bool_]:
        if not (self.array.null_count or _arrow().types.is_floating(self.array.type)):
            return np.zeros(len(self), bool)
        return np.asarray(self.array.is_null(nan_is_null=True))

    def numbers(self) -> NDArray[Any] | None:
        types, kind = _arrow().types, self._value_type
        if not (types.is_integer(kind) or types.is_floating(kind) or types.is_boolean(kind)):
            return None
        array = self.array.cast(kind)
        filled = array.fill_null(_arrow().scalar(0).cast(kind)) if array.null_count else array
        return np.array(filled.to_numpy())

    def compact(self) -> Column:
        if not self._is_borrowed:
            return self
        copies = [_arrow().concat_arrays([chunk]) for chunk in self._chunks]
        return ArrowCells(_arrow().chunked_array(copies, self.array.type))

    def field(self, name: str) -> Cells:
        if (number := self.array.type.get_field_index(name)) < 0:
            return ArrowCells(_arrow().chunked_array([_arrow().nulls(len(self))]))
        return ArrowCells(self.array.flatten()[number], is_borrowed=self._is_borrowed)

    def paths(self) -> Strings:
        """Text is copied from Arrow's buffers, with no Python object for each row."""
        if not _is_text(self.array.type):
            return super().paths()
        data, starts = io.BytesIO(), np.zeros(len(self) + 1, np.int64)
        for first in range(0, len(self), _COPIED_ROWS):
            part = self.array.slice(first, _COPIED_ROWS).cast("large_string").fill_null("")
            part = part.combine_chunks()
            _, offsets, text = part.buffers()
            ends = np.frombuffer(offsets, np.int64, len(part) + 1, 8 * part.offset)
            starts[first : first + len(ends)] = ends - ends[0] + data.tell()
            data.write(memoryview(text or b"")[ends[0] : ends[-1]])
        return Strings(data.getvalue(), starts)

    @property
    def _value_type(self) -> Any:
        kind = self.array.type
        return kind.value_type if _arrow().types.is_dictionary(kind) else kind


class PythonCells(Cells):
    """A list, an array, or anything else that can be sliced."""

    def __init__(self, values: Any, categories: Sequence[str] = ()) -> None:
        self._values = values
        self.categories = categories

    def __len__(self) -> int:
        return len(self._values)

    def take(self, rows: Rows) -> list[Any]:
        if isinstance(rows, range) and rows.step == 1:
            return self._slice(rows.start, rows.stop)
        return [self._slice(row, row + 1)[0] for row in map(int, rows)]

    def values(self) -> list[Any]:
        values: list[Any] = []
        seen: dict[str, str] = {}
        for chunk in self.chunks():
            are_texts = set(map(type, chunk)) <= {str, type(None)}
            values += map(seen.setdefault, chunk, chunk) if are_texts else chunk
        return values

    def nulls(self) -> NDArray[np.bool_]:
        if (numbers := self._array()) is not None:
            return np.asarray(numbers != numbers)
        return np.concatenate([np.zeros(0, bool), *map(_nulls_in, self.chunks())])

    def numbers(self) -> NDArray[Any] | None:
        if (numbers := self._array()) is not None:
            return np.array(numbers)
        parts = []
        for chunk in self.chunks():
            kinds = set(map(type, chunk))
            if not all(issubclass(kind, _NUMBERS) for kind in kinds - {type(None)}):
                return None
            if type(None) in kinds:
                chunk = [False if cell is None else cell for cell in chunk]
            parts.append(np.array(chunk))
        joined = np.concatenate(parts) if parts else np.zeros(0, np.int64)
        return joined if joined.dtype.kind in "biuf" else None

    def compact(self) -> Column:
        kinds = set[type]().union(*(map(type, chunk) for chunk in self.chunks()))
        values = chain.from_iterable(self.chunks())
        return Texts.of(values) if kinds == {str} else Objects.of(values)

    def field(self, name: str) -> Cells:
        values = chain.from_iterable(self.chunks())
        return PythonCells([None if cell is None else cell.get(name) for cell in values])

    def _slice(self, start: int, stop: int) -> list[Any]:
        part = self._values[start:stop]
        if package_of(type(part)) == "polars":
            return list(part.to_list())
        return list(part.tolist() if isinstance(part, np.ndarray) and part.ndim == 1 else part)

    def _array(self) -> NDArray[Any] | None:
        """Returns the values if they are a NumPy array of numbers already."""
        kind = getattr(self._values, "dtype", None)
        is_one = isinstance(kind, np.dtype) and kind.kind in "biuf" and self._values.ndim == 1
        return np.asarray(self._values) if is_one else None


class _PandasCells(PythonCells):
    """A Series is read by position, whatever its index."""

    def numbers(self) -> NDArray[Any] | None:
        kind = getattr(self._values.dtype, "numpy_dtype", None)  # Nullable types have one.
        if kind is not None and kind.kind in "biuf":
            return np.array(self._values.to_numpy(kind, na_value=0))
        return super().numbers()

    def nulls(self) -> NDArray[np.bool_]:
        return np.asarray(self._values.isna())

    def _slice(self, start: int, stop: int) -> list[Any]:
        part = self._values.array[start:stop]
        values = np.array(part.astype(object), object)
        values[np.asarray(part.isna())] = None
        return list(values.tolist())


_NUMBERS = (int, float, np.integer, np.floating, np.bool_)


def cells_of(values: Any) -> Cells:
    """Reads a list, an array, a Series of pandas or Polars, an Arrow array, or any iterable."""
    packages = set(map(package_of, type(values).__mro__))
    if "pyarrow" in packages:
        return arrow_cells(values)
    if "pandas" in packages and hasattr(values, "array"):
        return _pandas_cells(values)
    if "polars" in packages:
        return _polars_cells(values)
    can_be_sliced = isinstance(values, list | tuple | range | np.ndarray) or is_tensor(values)
    return PythonCells(values if can_be_sliced else list(values))


def arrow_cells(array: Any, is_from_pandas: bool = False, is_borrowed: bool = False) -> ArrowCells:
    """A dictionary's order is only that of the rows, unless it is marked or is pandas' own."""
    array = array if hasattr(array, "chunks") else _arrow().chunked_array([array])
    categories = []
    if _arrow().types.is_dictionary(array.type):
        listed = (chunk.dictionary.to_pylist() for chunk in array.chunks)
        categories = _class_names(list(dict.fromkeys(chain.from_iterable(listed))))
        categories = categories if is_from_pandas or array.type.ordered else sorted(categories)
    return ArrowCells(array, categories, is_borrowed)


def _pandas_cells(series: Any) -> Cells:
    if str(getattr(series.dtype, "storage", "")).startswith("pyarrow"):
        return arrow_cells(_arrow().array(series.array))
    return _PandasCells(series, _class_names(list(getattr(series.dtype, "categories", ()))))


def _polars_cells(series: Any) -> Cells:
    kind = type(series.dtype).__name__
    categories = _class_names(series.dtype.categories.to_list()) if kind == "Enum" else []
    if kind == "Object" or importlib.util.find_spec("pyarrow") is None:
        return PythonCells(series, categories)
    # `to_arrow` would copy text and bytes into an older layout.
    array = series if kind in ("String", "Binary") else [series.to_arrow()]
    return ArrowCells(_arrow().chunked_array(array), categories)


def _class_names(categories: list[Any]) -> list[str]:
    """Categories that are numbers, even as text, are labels themselves."""
    are_texts = all(isinstance(category, str) for category in categories)
    return categories if are_texts and not all(map(str.isdecimal, categories)) else []


def as_path(cell: Any) -> str:
    """Spells a cell as a path. Ids are floats in a column that once had NaN."""
    if isinstance(cell, float | np.floating):
        return "" if cell != cell else str(int(cell) if cell.is_integer() else cell)
    if isinstance(cell, int | np.integer):
        return str(cell)
    if not isinstance(cell, str | bytes | os.PathLike | None):
        raise TypeError(f"expected paths or URLs, and found a {type(cell).__name__}")
    return os.fsdecode(cell or "")


def _as_paths(chunk: list[Any]) -> list[str]:
    kinds = set(map(type, chunk))
    if all(kind is int or issubclass(kind, PurePath) for kind in kinds):
        return list(map(str, chunk))
    return chunk if kinds == {str} else list(map(as_path, chunk))


def _is_text(kind: Any) -> bool:
    return str(kind) in ("string", "large_string", "string_view")


def _nulls_in(chunk: list[Any]) -> NDArray[np.bool_]:
    if not any(issubclass(kind, float) for kind in set(map(type, chunk))):
        return np.fromiter(map(operator.is_, chunk, repeat(None)), bool, len(chunk))
    return np.array([cell is None or (isinstance(cell, float) and cell != cell) for cell in chunk])


def _arrow() -> Any:
    return import_extra("pyarrow", "parquet")

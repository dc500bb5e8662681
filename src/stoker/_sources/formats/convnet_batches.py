"""cuda-convnet's batches, a file at a time."""

import os
import re
from collections import Counter
from collections.abc import Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any

import numpy as np

from stoker._base.errors import (
    ChoiceNeeded,
    NoImagesError,
    first_few,
    printable,
    reading,
    some_of,
    unreadable,
    warn_of,
)
from stoker._sources import batch_files, unpickling
from stoker._sources.batch_files import Batch
from stoker._storage.location import Location
from stoker._storage.patterns import PathLike, locations, natural_order

_BATCH = re.compile(r"data_batch_([0-9]+)")
_THREADS = 8

Numbers = Iterable[int] | int | str


class ConvnetBatches:
    """The files of a cuda-convnet folder. `batches[n]` is the dict in `data_batch_n`.

    A batch that is a folder of sub-batches comes as one dict, with their samples joined.

    Args:
        numbers: Which batches, in what order: a range, a list, or text such as "1-5". By default
            all, by number.

    Attributes:
        meta: All of `batches.meta`.
        dimensions: The values in one sample, if it says.
        mean: The mean image as C x H x W, if there is one; flat if the samples are no images.
    """

    def __init__(
        self,
        path: PathLike | Location,
        numbers: Numbers | None = None,
        *,
        storage_options: dict[str, Any] | None = None,
    ) -> None:
        folder = path if isinstance(path, Location) else locations(path, storage_options)
        meta = folder.child("batches.meta") if folder.is_folder else None
        self._folder = folder
        self._files = {int(m[1]): c for c in folder.children() if (m := _BATCH.fullmatch(c.name))}
        if meta is None or not self._files:
            raise NoImagesError(
                f"{printable(folder)}: expected batches.meta and data_batch_N; found "
                + (some_of(child.name for child in folder.children(most=20)) or "nothing")
            )
        self.numbers = sorted(self._files) if numbers is None else _parsed(numbers)
        if missing := [number for number in self.numbers if number not in self._files]:
            raise self._no_such_batch(missing[0], sorted(self._files))
        with reading(meta):
            self.meta = batch_files.read_batch(meta.read())
            self.classes = list(map(unpickling.text, self.meta.get("label_names", [])))
            self.dimensions = int(self.meta["num_vis"]) if "num_vis" in self.meta else None
            self.dp_type = unpickling.text(self.meta["dp_type"]) if "dp_type" in self.meta else None
            self.mean = _mean_image(self.meta.get("data_mean"))

    def __len__(self) -> int:
        return len(self.numbers)

    def __iter__(self) -> Iterator[Batch]:
        return map(self.__getitem__, self.numbers)

    def __getitem__(self, number: int) -> Batch:
        files = files_of(self, number)
        with ThreadPoolExecutor(_THREADS) as pool:
            parts = list(pool.map(read_file, files))
        with reading(self.path(number)):
            return parts[0] if len(parts) == 1 else self._joined(parts)

    def path(self, number: int) -> str:
        return str(self._file(number))

    def cycle(self, epoch: int = 0, batch: int | None = None) -> "Cycle":
        """Yields (epoch, batch number, data) for ever, starting with that batch or the first."""
        if batch is not None and batch not in self.numbers:
            raise self._no_such_batch(batch, self.numbers)
        return Cycle(self, epoch, 0 if batch is None else self.numbers.index(batch))

    def _file(self, number: int) -> Location:
        if number not in self.numbers:
            raise self._no_such_batch(number, self.numbers)
        return self._files[number]

    def _no_such_batch(self, number: int, known: list[int]) -> ChoiceNeeded:
        return ChoiceNeeded(
            f"{printable(self._folder)}: there is no batch {number!r} among {_ranges(known)}"
        )

    def _joined(self, parts: list[Batch]) -> Batch:
        joined = dict(parts[0])
        for key, first in parts[0].items():
            if isinstance(first, list):
                joined[key] = [item for part in parts for item in part[key]]
            elif isinstance(first, np.ndarray) and first.ndim:
                across = self._in_columns(first) if key == "data" else first.shape[:-1] == (1,)
                joined[key] = np.concatenate([part[key] for part in parts], axis=int(across))
        return joined

    def _in_columns(self, data: np.ndarray, count: int | None = None) -> bool:
        usually = not self.meta.get("data_in_rows", False)
        return data.ndim == 2 and batch_files.is_in_columns(data, count, self.dimensions, usually)


class Cycle:
    """Reads the next batch while the last is in use. A batch that fails stays the next one."""

    _ahead: "Future[Batch]"
    _has_failed: bool
    _process: int

    def __init__(self, batches: ConvnetBatches, epoch: int, place: int) -> None:
        self._batches = batches
        self._position = epoch * len(batches) + place
        self._read_ahead()

    @property
    def upcoming(self) -> tuple[int, int]:
        """The next epoch and batch number: what to pass to `cycle` to resume."""
        epoch, place = divmod(self._position, len(self._batches))
        return epoch, self._batches.numbers[place]

    def __iter__(self) -> "Cycle":
        return self

    def __next__(self) -> tuple[int, int, Batch]:
        item = self.peek()
        self.skip()
        return item

    def peek(self) -> tuple[int, int, Batch]:
        if self._has_failed or self._process != os.getpid():
            self._read_ahead()
        self._has_failed = self._ahead.exception() is not None
        return *self.upcoming, self._ahead.result()

    def skip(self) -> None:
        self._position += 1
        self._read_ahead()

    def _read_ahead(self) -> None:
        pool = ThreadPoolExecutor(1, "stoker-batches")
        self._ahead = pool.submit(self._batches.__getitem__, self.upcoming[1])
        self._has_failed, self._process = False, os.getpid()
        pool.shutdown(wait=False)


def files_of(batches: ConvnetBatches, number: int) -> list[Location]:
    """The batch's file, or its sub-batches. They are looked up afresh, as they may have changed."""
    known = batches._file(number)
    file = Location(known.storage, known.path)
    if not file.is_folder:
        return [file]
    if not (inner := sorted(file.children(), key=lambda child: natural_order(child.name))):
        raise NoImagesError(f"{printable(file)}: expected sub-batches; found an empty folder")
    return _sub_batches(file, inner)


def _sub_batches(folder: Location, files: list[Location]) -> list[Location]:
    """cuda-convnet reads whatever is in the folder, so they need not have the usual names."""
    matches = [(re.fullmatch(r"(.*?)([0-9]+)", file.name), file) for file in files]
    starts = Counter(match[1] for match, _ in matches if match)
    if not starts:
        return files
    start = usual if (usual := folder.name + ".") in starts else starts.most_common(1)[0][0]
    numbered = {int(match[2]): file for match, file in matches if match and match[1] == start}
    others = [file.name for file in files if file not in numbered.values()]
    warn_of(folder, "files are no sub-batches, and are left out", others)
    span = range(min(numbered), max(numbered))
    if missing := first_few(f"{start}{n}" for n in span if n not in numbered):
        raise unreadable(folder, f"it lacks {some_of(missing)}; batches= can leave it out")
    before = first_few(f"{start}{n}" for n in range(span.start)) if start == usual else []
    warn_of(folder, "sub-batches are missing, if they count from 0", before, span.start)
    return list(numbered.values())


def rows_of(batches: ConvnetBatches, data: np.ndarray, count: int | None) -> np.ndarray:
    """A row for each sample, whichever way they are stored."""
    if data.ndim != 2:
        raise ValueError(f"expected a column for each image; its data has the shape {data.shape}")
    return data.T if batches._in_columns(data, count) else data


def read_file(file: Location) -> Batch:
    with reading(file):
        return batch_files.read_batch(file.read())


def _parsed(numbers: Numbers) -> list[int]:
    if isinstance(numbers, str):
        if not re.fullmatch(r"\d+(-\d+)?(,\d+(-\d+)?)*", text := numbers.replace(" ", "")):
            raise ValueError(f"batches are given as in '1-5' or '1,3,7-9', not {numbers!r}")
        ends = [list(map(int, part.split("-"))) for part in text.split(",")]
        numbers = [number for pair in ends for number in range(pair[0], pair[-1] + 1)]
    chosen = list(map(int, numbers)) if isinstance(numbers, Iterable) else [int(numbers)]
    if not chosen or len(set(chosen)) < len(chosen):
        raise ValueError(f"expected at least one batch number, and none twice: {some_of(chosen)}")
    return chosen


def _ranges(numbers: list[int]) -> str:
    known = set(numbers)
    firsts = sorted(number for number in known if number - 1 not in known)
    lasts = sorted(number for number in known if number + 1 not in known)
    return some_of(f"{a}-{b}" if a < b else a for a, b in zip(firsts, lasts, strict=True))


def _mean_image(mean: Any) -> np.ndarray | None:
    if mean is None:
        return None
    values = np.asarray(mean, np.float32).reshape(-1)
    return values.reshape(batch_files.image_shape(values.size) or -1)

"""cuda-convnet's batches, both as a dataset of samples and file by file."""

import os
import re
from collections import Counter
from collections.abc import Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass
from functools import partial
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
)
from stoker._base.strings import Rows, Strings
from stoker._sources.arrays import NamedArrays
from stoker._sources.classes import Classes, Labels, with_classes
from stoker._sources.containers import shards, unpickling
from stoker._sources.containers.container import Container
from stoker._sources.containers.spans import Contents, contents_of, find_or_unpack, how_read
from stoker._sources.formats import cifar
from stoker._sources.formats.cifar import Batch
from stoker._sources.targets import Items
from stoker._storage.cache import tables
from stoker._storage.cache.tables import Table, Unpacked
from stoker._storage.location import Location
from stoker._storage.patterns import PathLike, locations, natural_order

_OWN_KEYS = {"data_mean", "dp_type", "data_in_rows", "color_pca", "img_size", "label_offset"}
_TARGETS = ("first", "all", "multi-hot")
_BATCH_STARTS = (b"\x80", b"(", b"}", b"PK", b"\x1f\x8b")  # a pickle, a zip or a gzip file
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
            self.meta = cifar.read_batch(meta.read())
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
        return data.ndim == 2 and cifar.is_in_columns(data, count, self.dimensions, usually)


class Cycle:
    """An endless iterator that reads one batch ahead. A batch that fails stays the next one."""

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
    """Returns a batch's file or its sub-batches, looked up afresh since they may have changed."""
    known = batches._file(number)
    file = Location(known.storage, known.path)
    if not file.is_folder:
        return [file]
    if not (inner := sorted(file.children(), key=lambda child: natural_order(child.name))):
        raise NoImagesError(f"{printable(file)}: expected sub-batches; found an empty folder")
    return _sub_batches(file, inner)


def _sub_batches(folder: Location, files: list[Location]) -> list[Location]:
    """Picks out the sub-batches. cuda-convnet reads any file, so their names can be unusual."""
    matches = [(re.fullmatch(r"(.*?)([0-9]+)", file.name), file) for file in files]
    starts = Counter(match[1] for match, _ in matches if match)
    if not starts:
        return files
    start = usual if (usual := folder.name + ".") in starts else starts.most_common(1)[0][0]
    numbered = {int(match[2]): file for match, file in matches if match and match[1] == start}
    others = [file for file in files if file not in numbered.values()]
    if odd := [file.name for file in others if file.head.startswith(_BATCH_STARTS)]:
        why = f"{some_of(odd)} may be sub-batches, but are not named like the others"
        raise unreadable(folder, f"{why}; rename or remove them, or leave it out with batches=")
    span = range(0 if start == usual else min(numbered), max(numbered))
    if missing := first_few(f"{start}{n}" for n in span if n not in numbered):
        raise unreadable(folder, f"it lacks {some_of(missing)}; batches= can leave it out")
    return list(numbered.values())


def rows_of(batches: ConvnetBatches, data: np.ndarray, count: int | None) -> np.ndarray:
    """Returns a row for each sample, whichever way they are stored."""
    if data.ndim != 2:
        raise ValueError(f"expected a column for each image; its data has the shape {data.shape}")
    return data.T if batches._in_columns(data, count) else data


def read_file(file: Location) -> Batch:
    with reading(file):
        return cifar.read_batch(file.read())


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
    return values.reshape(cifar.image_shape(values.size) or -1)


class ConvnetPixels(NamedArrays):
    batches: ConvnetBatches


class ConvnetImages(Container):
    batches: ConvnetBatches


def detect(location: Location) -> bool:
    """Tells the layout from CIFAR's, which has the same names, but rows and no mean image."""
    if not location.is_folder or not (meta := location.child("batches.meta")):
        return False
    names = [child.name for child in location.children()]
    if not any(name.removeprefix("data_batch_").isdigit() for name in names):
        return False
    if _OWN_KEYS & read_file(meta).keys() or "test_batch" in names:
        return "test_batch" not in names or "dp_type" in read_file(meta)
    batches = ConvnetBatches(location)
    first = location / f"data_batch_{batches.numbers[0]}"
    if not first.is_file or batches.numbers != list(range(1, len(batches) + 1)):
        return True
    batch = read_file(first)
    data, count = batch.get("data"), np.size(np.array(batch.get("labels", ()), object))
    return not isinstance(data, np.ndarray) or len(data) != count


def open(
    location: Location,
    *,
    batches: Numbers | None = None,
    classes: Classes | None = None,
    target: str | None = None,
    allow_missing: bool = False,
) -> ConvnetPixels | ConvnetImages:
    """Opens cuda-convnet's `batches.meta` and `data_batch_N`.

    Image files are read in place, and raw pixels are unpacked once into the cache folder. The
    result's `.batches` is a `stoker.sources.ConvnetBatches`.

    Args:
        batches: A range, a list, or text such as "1-5". The default is all of them, if their
            numbers form one run. Several runs usually are training and test data, so they need this
            option.
        classes: The class names.
        target: "first", "all" or "multi-hot", for samples that have several labels.
        allow_missing: Reads what is there if a sub-batch, or a single batch inside a run of
            numbers, is missing. That is otherwise an error.
    """
    if target not in (None, *_TARGETS):
        raise ValueError(f"target must be one of {', '.join(map(repr, _TARGETS))}, not {target!r}")
    view = ConvnetBatches(location, batches)
    files = _files(location, view, check=batches is None and not allow_missing)
    source: ConvnetPixels | ConvnetImages
    if _table(files[0])["has_pixels"]:
        table = _pixels_table(location, view, files)
        targets, names = _targets(location, view, [table], classes, target)
        shape = (len(table["counts"]), *table["shape"])
        pixels = np.memmap(table["unpacked"][0], np.uint8, "r", shape=shape)
        source = ConvnetPixels(
            location, pixels, targets.take(np.arange(len(pixels))), names, layout="NCHW"
        )
    else:
        found = shards.scan_all(files, _table)
        contents = Contents.joined(list(map(_contents, files, found)))
        remark = f"{len(view):,} cuda-convnet batches, {how_read(found)}"
        targets, names = _targets(location, view, found, classes, target)
        source = ConvnetImages(location, contents, targets, names, remark=remark)
    source.batches = view
    return source


def _files(location: Location, view: ConvnetBatches, check: bool) -> list[Location]:
    """Lists the files of all batches. Their numbers may jump from training to test data."""
    each = {number: files_of(view, number) for number in view.numbers}
    most = max(map(len, each.values()))
    lost = [f"data_batch_{n + 1}" for n in each if n + 1 not in each and n + 2 in each]
    # Only the last batch of a run can be short.
    short = [n for n, files in each.items() if len(files) < most and n + 1 in each]
    lost += [f"the last of the {most} sub-batches of data_batch_{n}" for n in short]
    if lost and check:
        raise ChoiceNeeded(
            f"{printable(location)} lacks {some_of(lost)}; choose the batches with batches=, or "
            "pass allow_missing=True to read those that are there"
        )
    if check and max(each) - min(each) >= len(each):
        raise ChoiceNeeded(
            f"{printable(location)} has several runs of batches ({_ranges(list(each))}), which may "
            "be training and test data; pass batches= the numbers that you want"
        )
    return [file for files in each.values() for file in files]


def _contents(file: Location, table: Table) -> Contents:
    with reading(file):
        if table["has_pixels"]:
            raise ValueError("it holds pixels, and the first batch holds image files")
    return contents_of(file, table, table["names"])


def _table(file: Location) -> Table:
    return file.table("convnet", partial(_scan, file))


def _scan(file: Location, unpacked: Unpacked) -> Table:
    batch = cifar.read_batch(raw := file.read())
    images = cifar.field(batch, "data")
    if not len(images) or not isinstance(images[0], bytes | bytearray):
        return {"has_pixels": True}
    if not all(isinstance(image, bytes | bytearray) for image in images):
        raise ValueError("its data has both image files and other values")
    return {
        "has_pixels": False,
        "spans": find_or_unpack(list(map(bytes, images)), raw, 0, unpacked),
        "names": Strings.of(map(str, range(len(images)))),
        **_label_lists(batch.get("labels"), len(images)),
    }


def _pixels_table(location: Location, view: ConvnetBatches, files: list[Location]) -> Table:
    """Unpacks all images as rows, since one that is a column is spread over its whole file."""

    def build(unpacked: Unpacked) -> Table:
        parts: list[Table] = []
        for file in files:
            with reading(file):
                parts.append(_unpack_pixels(view, read_file(file), unpacked))
                if parts[-1]["shape"] != parts[0]["shape"]:
                    raise ValueError("its images have another size than those of the first batch")
        joined = {
            key: np.concatenate([part[key] for part in parts]) for key in ("labels", "counts")
        }
        return joined | {"shape": parts[0]["shape"]}

    hints = [view.dimensions, bool(view.meta.get("data_in_rows"))]
    version = repr([*hints, *(file.blob.version for file in files)])
    identity = f"convnet pixels {view.numbers} {location.identity}"
    source = "" if location.is_remote else location.identity
    return tables.saved(identity, version, build, source=source, verify=True)


def _unpack_pixels(view: ConvnetBatches, batch: Batch, unpacked: Unpacked) -> Table:
    labels = batch.get("labels")
    count = (
        None
        if labels is None
        else np.size(labels)
        if isinstance(labels, np.ndarray)
        else len(labels)
    )
    rows = rows_of(view, np.asarray(cifar.field(batch, "data")), count)
    pixels = cifar.planes(rows)
    unpacked.add(pixels.tobytes())
    return {"shape": list(pixels.shape[1:]), **_label_lists(labels, len(pixels))}


def _label_lists(labels: Any, images: int) -> Table:
    """Returns all labels end to end, and how many each image has."""
    if labels is None:
        labels = [[]] * images
    if isinstance(labels, np.ndarray) and not labels.dtype.hasobject:
        flat, counts = cifar.flat_labels(labels), [1] * labels.size
    else:
        each = [np.ravel(item).tolist() for item in labels]
        flat, counts = (
            cifar.flat_labels([x for some in each for x in some]),
            [*map(len, each)],
        )
    if len(counts) != images:
        raise ValueError(f"it has {images:,} images, but labels for {len(counts):,}")
    return {"labels": flat, "counts": np.array(counts, np.int64)}


@dataclass(frozen=True)
class _LabelLists:
    labels: Labels
    starts: Labels
    width: int | None  # of a multi-hot vector, if that is wanted

    def take(self, rows: Rows) -> list[Any]:
        lists = [self.labels[self.starts[row] : self.starts[row + 1]] for row in rows]
        if self.width is None:
            return [Items(labels.tolist()) for labels in lists]
        return [np.isin(np.arange(self.width), labels).astype(np.float32) for labels in lists]


def _targets(
    location: Location,
    view: ConvnetBatches,
    found: list[Table],
    classes: Classes | None,
    target: str | None,
) -> tuple[Any, list[str]]:
    labels, counts = (
        np.concatenate([table[key] for table in found]) for key in ("labels", "counts")
    )
    shifted = np.where(labels < 0, labels, labels + int(view.meta.get("label_offset", 0)))
    labels, names = with_classes(location, shifted, view.classes, classes)
    starts = np.concatenate([[0], np.cumsum(counts)])
    if target in ("all", "multi-hot"):
        return _LabelLists(labels, starts, len(names) if target == "multi-hot" else None), names
    if target is None and (counts > 1).any():
        raise ChoiceNeeded(
            f"{printable(location)}: sample {counts.argmax()} has several labels; pass target= one "
            f"of {', '.join(map(repr, _TARGETS))}"
        )
    return np.where(counts > 0, np.append(labels, -1)[starts[:-1]], -1), names

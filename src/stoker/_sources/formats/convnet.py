"""cuda-convnet's batches, a sample at a time."""

from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np

from stoker._base.errors import reading, warn_of
from stoker._base.strings import Rows, Strings
from stoker._sources import batch_files, shards, verbatim
from stoker._sources.arrays import NamedArrays
from stoker._sources.classes import Classes, Labels, with_classes
from stoker._sources.container import Container
from stoker._sources.formats import convnet_batches
from stoker._sources.formats.convnet_batches import ConvnetBatches, Numbers, read_file
from stoker._sources.spans import Contents
from stoker._sources.targets import Items
from stoker._storage.cache import tables
from stoker._storage.cache.tables import Table, Unpacked
from stoker._storage.location import Location

_TELLING_KEYS = {"data_mean", "dp_type", "data_in_rows", "color_pca", "img_size", "label_offset"}
_TARGETS = ("first", "all", "multi-hot")


class ConvnetPixels(NamedArrays):
    batches: ConvnetBatches


class ConvnetImages(Container):
    batches: ConvnetBatches


def detect(location: Location) -> bool:
    """CIFAR has the same file names, but rows of pixels and no mean image."""
    if not location.is_folder or not (meta := location.child("batches.meta")):
        return False
    names = [child.name for child in location.children()]
    if not any(name.removeprefix("data_batch_").isdigit() for name in names):
        return False
    if _TELLING_KEYS & read_file(meta).keys() or "test_batch" in names:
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
) -> ConvnetPixels | ConvnetImages:
    if target not in (None, *_TARGETS):
        raise ValueError(f"target must be one of {', '.join(map(repr, _TARGETS))}, not {target!r}")
    view = ConvnetBatches(location, batches)
    files = _files(location, view)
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
        remark = f"{len(view):,} cuda-convnet batches, {verbatim.access(found)}"
        targets, names = _targets(location, view, found, classes, target)
        source = ConvnetImages(location, contents, targets, names, remark=remark)
    source.batches = view
    return source


def _files(location: Location, view: ConvnetBatches) -> list[Location]:
    """Only the last of a run of batches is short, so another has lost its last sub-batches."""
    each = {number: convnet_batches.files_of(view, number) for number in view.numbers}
    most = max(map(len, each.values()))
    short = [f"data_batch_{n}" for n, files in each.items() if len(files) < most and n + 1 in each]
    warn_of(location, f"batches have fewer than {most} sub-batches, and may be incomplete", short)
    return [file for files in each.values() for file in files]


def _contents(file: Location, table: Table) -> Contents:
    with reading(file):
        if table["has_pixels"]:
            raise ValueError("it holds pixels, and the first batch holds image files")
    return verbatim.contents_of(file, table, table["names"])


def _table(file: Location) -> Table:
    return file.table("convnet", partial(_scan, file))


def _scan(file: Location, unpacked: Unpacked) -> Table:
    batch = batch_files.read_batch(raw := file.read())
    images = batch_files.field(batch, "data")
    if not len(images) or not isinstance(images[0], bytes | bytearray):
        return {"has_pixels": True}
    if not all(isinstance(image, bytes | bytearray) for image in images):
        raise ValueError("its data has both image files and other values")
    return {
        "has_pixels": False,
        "spans": verbatim.find_or_unpack(list(map(bytes, images)), raw, 0, unpacked),
        "names": Strings.of(map(str, range(len(images)))),
        **_label_lists(batch.get("labels"), len(images)),
    }


def _pixels_table(location: Location, view: ConvnetBatches, files: list[Location]) -> Table:
    """An image that is a column is spread over its whole file, so all are unpacked as rows."""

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
    return tables.saved(f"convnet pixels {view.numbers} {location.identity}", version, build)


def _unpack_pixels(view: ConvnetBatches, batch: batch_files.Batch, unpacked: Unpacked) -> Table:
    labels = batch.get("labels")
    count = (
        None
        if labels is None
        else np.size(labels)
        if isinstance(labels, np.ndarray)
        else len(labels)
    )
    rows = convnet_batches.rows_of(view, np.asarray(batch_files.field(batch, "data")), count)
    pixels = batch_files.planes(rows)
    unpacked.add(pixels.tobytes())
    return {"shape": list(pixels.shape[1:]), **_label_lists(labels, len(pixels))}


def _label_lists(labels: Any, images: int) -> Table:
    """All labels end to end, and how many each image has."""
    if labels is None:
        labels = [[]] * images
    if isinstance(labels, np.ndarray) and not labels.dtype.hasobject:
        flat, counts = batch_files.flat_labels(labels), [1] * labels.size
    else:
        each = [np.ravel(item).tolist() for item in labels]
        flat, counts = (
            batch_files.flat_labels([x for some in each for x in some]),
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
    several = np.flatnonzero(counts > 1) if target is None else np.array([])
    what = "samples have several labels and get the first, unless target= says otherwise"
    warn_of(location, what, list(map(str, several[:11])), len(several))
    return np.where(counts > 0, np.append(labels, -1)[starts[:-1]], -1), names

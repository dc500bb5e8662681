"""A dataset of the paths and the targets that a program holds, and masks beside any images."""

import os
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from stoker._base.errors import ChoiceNeeded, printable, sample_error
from stoker._base.imports import is_tensor
from stoker._sources.classes import Classes
from stoker._sources.containers.container import Column
from stoker._sources.source import Record
from stoker._sources.splits import Splits
from stoker._sources.stored import FileSource, RecordBatch, StoredDataset
from stoker._sources.tables.cells import Cells, cells_of
from stoker._sources.tables.frames import Frame, frame_targets, names_in
from stoker._sources.tables.listed import are_urls, folder_of, listed_source
from stoker._sources.tables.targets import Targets
from stoker._sources.targets import NoLabels, Vectors, Whole
from stoker._storage.location import Location
from stoker._storage.patterns import PathLike


class Wrapper(StoredDataset):
    """A dataset with the samples of another, which may be local, remote or in a table."""

    def __init__(self, inner: StoredDataset) -> None:
        self._inner = inner
        self.root, self.classes, self.fields = inner.root, inner.classes, inner.fields
        self.is_remote, self.upright = inner.is_remote, inner.upright

    def __len__(self) -> int:
        return len(self._inner)

    @property
    def has_local_image_files(self) -> bool:
        return self._inner.has_local_image_files

    def record(self, index: int) -> Record:
        row = range(len(self))[index]
        try:
            return super().record(row)
        except Exception as error:
            raise sample_error(index, self.name(row), error) from error

    def record_batch(self, rows: Sequence[int], held: Sequence[bool] = ()) -> RecordBatch:
        return self._inner.record_batch(rows, held)

    def identity(self) -> tuple[str, str] | None:
        return self._inner.identity()

    def identity_of_images(self) -> tuple[str, str] | None:
        return self._inner.identity_of_images()

    def listing(self, rows: Sequence[int]) -> tuple[list[bytes], list[Any]]:
        return self._inner.listing(rows)

    def name(self, index: int) -> str:
        return self._inner.name(index)

    def version(self) -> str:
        return self._inner.version()

    def stated_sizes(self) -> NDArray[np.integer] | None:
        return self._inner.stated_sizes()

    def remark(self) -> str:
        return self._inner.remark()


class Masked(Wrapper):
    """Images, each with the file in the same row of another dataset as its mask."""

    def __init__(self, images: StoredDataset, masks: StoredDataset, has_targets: bool) -> None:
        from stoker._base.fields import Fields
        from stoker._sources.field_files import MaskFiles

        super().__init__(images)
        self._masks = masks
        self._has_targets = has_targets
        own = Fields.of(**{"mask" if has_targets else "target": MaskFiles})
        self.fields = own | (images.fields or Fields())

    def record_batch(self, rows: Sequence[int], held: Sequence[bool] = ()) -> RecordBatch:
        from stoker._sources.field_files import FileInBatch, MaskFile

        batch, files = super().record_batch(rows, held), self._masks.record_batch(rows)
        is_loose = isinstance(self._masks, FileSource)
        places = files.paths if is_loose else [FileInBatch(files, at) for at in range(len(rows))]
        batch.targets = self._joined(list(map(MaskFile, places)), batch.targets)
        return batch

    def listing(self, rows: Sequence[int]) -> tuple[list[bytes], list[Any]]:
        names, targets = super().listing(rows)
        return names, self._joined(list(map(os.fsdecode, self._masks.listing(rows)[0])), targets)

    def remark(self) -> str:
        return f"{super().remark()}, with masks"

    def _joined(self, masks: list[Any], targets: list[Any]) -> list[Any]:
        if not self._has_targets:
            return masks
        dicts = (own if isinstance(own, Mapping) else {"label": own} for own in targets)
        return [{"mask": mask, **own} for mask, own in zip(masks, dicts, strict=True)]


class Files(Wrapper):
    """A source, and a torch Dataset of (PIL image, target), over a list of image files.

    The paths and the targets are copied into a few flat arrays, so ten million of them take little
    memory, and workers share it. No file is opened until its sample is loaded.

    Args:
        paths: Paths, or else http, https, s3 or gs URLs. This and the other columns may be a list,
            an array, a Series of pandas or Polars, an Arrow array, or any iterable.
        targets: One for each image: numbers, strings, the rows of an array or a tensor, dicts, or
            any objects that can be pickled. Strings stay strings, unless you pass `classes` or
            they are a categorical column. With no targets, every label is -1.
        masks: A mask file for each image, which follows the image's crops and flips. A mask is
            H x W, and holds the palette indices or grey levels that the file stores. It is the
            target, or with `targets` the target is `{"mask": ..., "label": ...}`. Targets that are
            dicts keep their own keys beside `"mask"`.
        root: The folder or the URL that relative paths start from. By default it is the working
            directory at the time of this call.
        classes: The class names in the order of their labels, or the label of each name. It turns
            names in `targets` into labels, and is kept as `.classes`.
    """

    def __init__(
        self,
        paths: Iterable[PathLike],
        targets: Iterable[Any] | None = None,
        *,
        masks: Iterable[PathLike] | None = None,
        root: PathLike | None = None,
        classes: Classes | None = None,
    ) -> None:
        from stoker._base.fields import fields_in

        images, start = _cells("paths", paths), Location.of(os.fsdecode(root or ""))
        column, names = _targets(targets, len(images), classes)
        source = _listed("paths", images, start, column, names)
        if len(source):
            source.fields = fields_in(source.listing([0])[1][0]) or None
        if masks is not None:
            files = _listed("masks", _cells("masks", masks, len(images)), start, NoLabels(), [])
            source = Masked(source, files, has_targets=targets is not None)
        super().__init__(source)


def _cells(name: str, values: Any, count: int | None = None) -> Cells:
    is_one = isinstance(values, str | bytes | os.PathLike) or not np.iterable(values)
    if is_one or isinstance(values, set | frozenset | Mapping) or hasattr(values, "columns"):
        kind = type(values).__name__
        raise TypeError(f"{name} must be a sequence with an item for each image, not a {kind}")
    cells = cells_of(values)
    if count is not None and len(cells) != count:
        raise ValueError(f"there are {count:,} paths, but {len(cells):,} {name}")
    return cells


def _listed(
    name: str, cells: Cells, start: Location, targets: Column, classes: list[str]
) -> StoredDataset:
    paths = cells.paths()
    if len(empty := np.flatnonzero(paths.starts[1:] == paths.starts[:-1])):
        raise ChoiceNeeded(f"{name}[{empty[0]}] is null or empty")
    has_urls = b"://" in paths.data and (are := are_urls(paths)).any()
    if has_urls and not are.all():
        row = int(are.argmin())
        raise ChoiceNeeded(
            f"{name} holds URLs, and {name}[{row}] is none: {printable(paths.texts([row])[0])}"
        )
    folder = None if has_urls else folder_of(paths, start)
    return listed_source(start, folder, paths, targets, classes)


def _targets(targets: Any, count: int, classes: Classes | None) -> Targets:
    if targets is None:
        return NoLabels(), names_in(classes)
    if is_tensor(targets) and targets.ndim == 1 and not targets.is_floating_point():
        targets = targets.cpu().numpy()
    cells = _cells("targets", targets, count)
    # These keep their dtype, which Python's numbers would lose.
    if is_tensor(targets):
        return Vectors(targets.detach().cpu().clone()), names_in(classes)
    if isinstance(targets, np.ndarray) and targets.ndim > 1 and targets.dtype != object:
        return Vectors(targets.copy()), names_in(classes)
    frame = Frame("Files", ["paths", "targets"], count, lambda _: cells)
    frame.check_filled(1, cells.nulls(), "fill it in, or leave its image out")
    numbers = cells.numbers()
    if numbers is not None and numbers.dtype in (np.float16, np.float32) and classes is None:
        return Vectors(numbers), []
    are_texts = count and isinstance(cells.take([0])[0], str)
    if (numbers is not None and count) or (are_texts and (classes is not None or cells.categories)):
        return frame_targets(frame, frame.table(0), 1, False, classes, Splits())
    return Whole(cells.compact()) if are_texts else cells.compact(), names_in(classes)

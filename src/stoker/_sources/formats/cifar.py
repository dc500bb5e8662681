"""CIFAR-10 and CIFAR-100: the Python and the binary release, unpacked or in the archive."""

import io
import posixpath
import re
import warnings
from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple

import numpy as np
from PIL import Image
from torch.utils.data import Dataset
from torchvision import datasets

from stoker._base.errors import (
    ChoiceNeeded,
    DataError,
    NoImagesError,
    printable,
    reading,
    unreadable,
)
from stoker._sources import batch_files, splits, tars, unpickling
from stoker._sources.arrays import NamedArrays
from stoker._sources.classes import Classes, Labels, with_classes
from stoker._sources.download import download as fetch
from stoker._sources.pixels import as_bytes
from stoker._sources.source import Record, Source
from stoker._storage.location import Location
from stoker._storage.patterns import natural_order
from stoker._storage.storage import decompressed

_PIXELS = 3 * 32 * 32
_BATCHES, _IMAGES_IN_A_BATCH = 5, 10_000  # of CIFAR-10 itself


class _Part(NamedTuple):
    images: Any  # N x C x H x W; or a list of C x H x W, if they differ in size
    labels: Labels


@dataclass(frozen=True)
class Release:
    published: Any  # torchvision's class, which knows the address and the checksum
    homes: tuple[str, ...]  # its folders and archives
    splits: dict[str, str]  # a pattern for the files of each
    telling: str  # a pattern for files that show it to be this; "train" could be anything
    label_kinds: tuple[str, ...]  # in the order of a binary record; the last is the default

    def detect(self, location: Location) -> bool:
        return self._home(location) is not None

    def open(
        self,
        location: Location,
        *,
        split: str | None = None,
        classes: Classes | None = None,
        target: str | None = None,
        download: bool = False,
        url: str | None = None,
        md5: str | None = None,
    ) -> Source:
        if target is not None and f"{target}_" not in self.label_kinds:
            raise ValueError(f"target can be 'fine' or 'coarse', for CIFAR-100; not {target!r}")
        kind = f"{target}_" if target else self.label_kinds[-1]
        if download and (whole := self._read_if_whole(location, split, kind, classes)):
            return whole
        if download and not location.is_file:
            name = self.published.filename
            source = url + name if url and url.endswith("/") else url or self.published.url
            fetch(location, name, [source], md5 or self.published.tgz_md5)
            location = location / name
        if (home := self._home(location)) is None:
            raise NoImagesError(
                f"{printable(location)}: expected {' or '.join(self.homes[:3])}, or the files from "
                "one; found none. download=True fetches it"
            )
        return self._read(home, split, kind, classes)

    def _read_if_whole(
        self, location: Location, split: str | None, kind: str, classes: Classes | None
    ) -> Source | None:
        """Unpacking that was stopped leaves files out, or the last one cut off."""
        if (home := self._home(location)) is None or not home.is_folder:
            return None
        names = {child.name.removesuffix(".bin") for child in home.children()}
        batches = {name for name, _ in self.published.train_list + self.published.test_list}
        if not batches <= names or names.isdisjoint(_META):
            return None
        try:
            return self._read(home, split, kind, classes)
        except ChoiceNeeded:
            raise
        except DataError:
            return None

    def _home(self, location: Location) -> Location | None:
        """The folder, the archive or the lone file that has the batches."""
        if location.members:
            return None
        if location.is_file:
            if names := tars.first_names(location):
                folders = {name.partition("/")[0] for name in names}
                files = [posixpath.basename(name) for name in names]
                is_ours = folders & set(self.homes) or any(map(self._is_ours, files))
                return location if is_ours else None
            return location if self._is_lone_batch(location) else None
        children = location.children(most=200)
        files = [c.name for c in children if self._is_ours(c.name) and c.is_file]
        if any(map(self._is_telling, files)) and any(map(self._split_of, files)):
            return location
        named = {child.name: child for child in children}
        return next((named[home] for home in self.homes if home in named), None)

    def _is_lone_batch(self, file: Location) -> bool:
        if not self._split_of(file.name) or self._is_telling(file.name):
            return bool(self._split_of(file.name))
        if file.name.endswith(".bin"):
            return file.blob.size % (len(self.label_kinds) + _PIXELS) == 0
        return file.head.startswith(b"\x80")  # a pickle

    def _is_telling(self, name: str) -> bool:
        return bool(re.fullmatch(self.telling, name))

    def _is_ours(self, name: str) -> bool:
        return self._is_telling(name) or bool(self._split_of(name))

    def _split_of(self, name: str) -> str | None:
        return next(
            (split for split, form in self.splits.items() if re.fullmatch(form, name)), None
        )

    def _read(
        self, home: Location, split: str | None, kind: str, classes: Classes | None
    ) -> Source:
        files = self._files(home)
        present = sorted({found for name in files if (found := self._split_of(name))}, reverse=True)
        if not present:
            raise NoImagesError(f"{printable(home)}: expected CIFAR's batches; found none")
        is_lone = home.name in files and home.is_file
        if split is None and "train" not in present and not is_lone:
            warnings.warn(
                f"{printable(home)} has no training batches, so the test batch is read; "
                "pass split='test' if that is meant",
                stacklevel=2,
            )
        split = present[0] if split is None else splits.pick(home, split, present)
        names = sorted((name for name in files if self._split_of(name) == split), key=natural_order)
        _check_none_is_missing(home, names)
        parts = []
        for name in names:
            with reading(home if name == home.name else f"{home}/{name}"):
                parts.append(self._part(name, files[name](), kind))
        with reading(f"the class names in {home}"):
            own = _class_names(files, kind)
        if not is_lone:
            _check_all_five(home, names, parts, own)
        labels, names = with_classes(home, np.concatenate([p.labels for p in parts]), own, classes)
        return _source(home, parts, labels, names)

    def _files(self, home: Location) -> dict[str, Any]:
        """For each name, a function that gives the content."""
        if home.is_folder:
            return {child.name: child.read for child in home.children() if not child.is_folder}
        if not tars.first_names(home):
            beside = [home.parent / name for name in _META]
            return {file.name: file.read for file in [home, *beside] if file.is_file}
        with reading(home):
            return _unpacked(home.read())

    def _part(self, name: str, raw: bytes, kind: str) -> _Part:
        if not name.endswith(".bin"):
            return _from_pickle(batch_files.read_batch(raw), kind)
        width = len(self.label_kinds) + _PIXELS
        if len(raw) % width or not raw:
            raise ValueError(f"it is cut off in record {len(raw) // width}, of {width} bytes each")
        records = np.frombuffer(raw, np.uint8).reshape(-1, width)
        labels = records[:, self.label_kinds.index(kind)].astype(np.int64)
        return _Part(batch_files.planes(records[:, -_PIXELS:]), labels)


_META = (
    "batches.meta",
    "meta",
    "batches.meta.txt",
    "fine_label_names.txt",
    "coarse_label_names.txt",
)

CIFAR_10 = Release(
    datasets.CIFAR10,
    (
        "cifar-10-batches-py",
        "cifar-10-batches-bin",
        "cifar-10-python.tar.gz",
        "cifar-10-binary.tar.gz",
    ),
    {"train": r"data_batch_\d+(\.bin)?", "test": r"test_batch(\.bin)?"},
    r"(data_batch_\d+|test_batch)(\.bin)?|batches\.meta",
    ("",),
)
CIFAR_100 = Release(
    datasets.CIFAR100,
    ("cifar-100-python", "cifar-100-binary", "cifar-100-python.tar.gz", "cifar-100-binary.tar.gz"),
    {"train": r"train(\.bin)?", "test": r"test(\.bin)?"},
    r"meta|fine_label_names\.txt",
    ("coarse_", "fine_"),
)


class Ragged(Dataset[tuple[Image.Image, int]]):
    """Datumaro writes CIFAR's layout with images of any size."""

    def __init__(
        self, root: str, images: list[np.ndarray], labels: Labels, classes: list[str]
    ) -> None:
        self.root = root
        self.classes = classes
        self._images = images
        self._labels = labels

    def __len__(self) -> int:
        return len(self._images)

    def __getitem__(self, index: int) -> tuple[Image.Image, int]:
        return Image.fromarray(self._images[index]), int(self._labels[index])

    def record(self, index: int) -> Record:
        return Record(self._images[index], int(self._labels[index]), f"{self.root}/{index}")


def _source(home: Location, parts: list[_Part], labels: Labels, classes: list[str]) -> Source:
    shapes = {image.shape for part in parts for image in part.images}
    if len(shapes) <= 1:
        images = np.concatenate([part.images for part in parts])
        return NamedArrays(home, images, labels, classes, layout="NCHW")
    each = [image.transpose(1, 2, 0) for part in parts for image in part.images]
    return Ragged(str(home), each, labels, classes)


def _unpacked(archive: bytes) -> dict[str, Any]:
    file = io.BytesIO(plain := decompressed(archive))

    def content(member: tars.Member) -> bytes:
        return plain[member.offset : member.offset + member.size]

    return {posixpath.basename(m.name): partial(content, m) for m in tars.members(file) if m.offset}


def _from_pickle(batch: batch_files.Batch, kind: str) -> _Part:
    labels = batch_files.flat_labels(batch_files.field(batch, kind + "labels"))
    data = batch_files.field(batch, "data")
    if "image_sizes" in batch:
        sized = zip(data, batch["image_sizes"], labels, strict=True)
        return _Part([as_bytes(row).reshape(3, *size) for row, size, _ in sized], labels)
    data = np.asarray(data)
    if data.ndim == 4 and len(data) == len(labels):
        return _Part(as_bytes(data.transpose(0, 3, 1, 2) if data.shape[3] == 3 else data), labels)
    if data.ndim != 2:
        raise ValueError(f"expected a row for each image; its data has the shape {data.shape}")
    in_columns = batch_files.is_in_columns(data, len(labels), None, usually=False)
    return _Part(batch_files.planes(data.T if in_columns else data), labels)


def _class_names(files: dict[str, Any], kind: str) -> list[str]:
    for name in ("batches.meta", "meta"):
        if name in files:
            meta = batch_files.read_batch(files[name]())
            return list(map(unpickling.text, meta.get(kind + "label_names", [])))
    if (name := f"{kind}label_names.txt" if kind else "batches.meta.txt") in files:
        lines = files[name]().decode("utf-8-sig").splitlines()
        return [line.strip() for line in lines if line.strip()]
    return []


def _check_none_is_missing(home: Location, names: Sequence[str]) -> None:
    numbers = _numbers(names)
    if len({name.endswith(".bin") for name in names}) > 1:
        raise ChoiceNeeded(
            f"{printable(home)} has both the Python and the binary release; keep one"
        )
    if gaps := {number + 1 for number in numbers if number < max(numbers)} - set(numbers):
        raise unreadable(home, f"data_batch_{min(gaps)} is missing")


def _check_all_five(home: Location, names: list[str], parts: list[_Part], own: list[str]) -> None:
    """Other data in CIFAR's layout may have fewer batches, and count them from 0."""
    numbers = _numbers(names)
    last = _BATCHES - 1 if 0 in numbers else _BATCHES
    missing = ", ".join(f"data_batch_{n}" for n in range(1, last + 1) if n not in numbers)
    if not numbers or not missing:
        return
    are_full = all(len(part.labels) == _IMAGES_IN_A_BATCH for part in parts)
    if are_full and own[:2] == ["airplane", "automobile"]:
        raise unreadable(home, f"it lacks {missing} of CIFAR-10; download=True fetches it again")
    warnings.warn(
        f"{printable(home)} lacks {missing}, which CIFAR-10 has; the other batches are read",
        stacklevel=2,
    )


def _numbers(names: Sequence[str]) -> list[int]:
    return [int(found[0]) for name in names if (found := re.search(r"\d+", name))]

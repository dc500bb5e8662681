"""CIFAR-10 and CIFAR-100: the Python and the binary release, unpacked or in the archive.

The images are read into memory. `target="coarse"` gives CIFAR-100's 20 classes. A missing batch of
CIFAR-10 is an error, unless you pass `allow_missing=True`. Your own data in that layout may have
fewer than five batches, but no gaps.

`download=True` fetches the archive, shows progress, and checks it against the published MD5. Of
several ranks one fetches it, and a file that is already there is never replaced. `url=` and `md5=`
name a mirror. If an unpacked folder is incomplete, the archive is read instead. MNIST's idx files
take `download=` and `url=` too.
"""

# cuda-convnet uses the same pickled batches, so the functions that read those are public.

import io
import math
import posixpath
import re
from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray
from PIL import Image

from stoker._base.errors import (
    ChoiceNeeded,
    DataError,
    NoImagesError,
    first_few,
    printable,
    reading,
    some_of,
    unreadable,
)
from stoker._sources import splits
from stoker._sources.arrays import NamedArrays, as_bytes
from stoker._sources.classes import Classes, Labels, numbers_of_all, with_classes
from stoker._sources.containers import archives, unpickling
from stoker._sources.download import download as fetch
from stoker._sources.source import Record, Source, with_own_transforms
from stoker._sources.splits import Splits
from stoker._sources.torch_dataset import Dataset
from stoker._storage.location import Location
from stoker._storage.patterns import natural_order
from stoker._storage.storage import decompressed

Batch = dict[str, Any]  # a pickled batch, with "data" and "labels"

_PIXELS = 3 * 32 * 32
_BATCHES, _IMAGES_IN_A_BATCH = 5, 10_000  # of CIFAR-10 itself
CIFAR_10_CLASSES = (
    *("airplane", "automobile", "bird", "cat", "deer"),
    *("dog", "frog", "horse", "ship", "truck"),
)


class _Part(NamedTuple):
    images: Any  # N x C x H x W; or a list of C x H x W, if they differ in size
    labels: Labels


@dataclass(frozen=True)
class Release:
    """The files of CIFAR-10 or of CIFAR-100."""

    torchvision_name: str
    names: tuple[str, ...]  # its folders and archives
    splits: dict[str, str]  # a pattern for the files of each
    signature: str  # a pattern for files that only this release has; "train" could be anything
    label_kinds: tuple[str, ...]  # in the order of a binary record; the last is the default

    @property
    def published(self) -> Any:
        """torchvision's class, which knows the address and the checksum."""
        from torchvision import datasets

        return getattr(datasets, self.torchvision_name)

    def detect(self, location: Location) -> bool:
        return self._find(location) is not None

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
        allow_missing: bool = False,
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
        if (place := self._find(location)) is None:
            raise NoImagesError(
                f"{printable(location)}: expected {' or '.join(self.names[:3])}, or the files from "
                "one; found none. download=True fetches it"
            )
        return self._read(place, split, kind, classes, allow_missing)

    def _read_if_whole(
        self, location: Location, split: str | None, kind: str, classes: Classes | None
    ) -> Source | None:
        """Returns None if files are missing or cut off, as after an interrupted unpacking."""
        if (place := self._find(location)) is None or not place.is_folder:
            return None
        names = {child.name.removesuffix(".bin") for child in place.children()}
        batches = {name for name, _ in self.published.train_list + self.published.test_list}
        if not batches <= names or names.isdisjoint(_META):
            return None
        try:
            return self._read(place, split, kind, classes, False)
        except ChoiceNeeded:
            raise
        except DataError:
            return None

    def _find(self, location: Location) -> Location | None:
        """Returns the folder, the archive or the single file that has the batches."""
        if location.members:
            return None
        if location.is_file:
            if names := archives.first_tar_names(location):
                folders = {name.partition("/")[0] for name in names}
                files = [posixpath.basename(name) for name in names]
                is_ours = folders & set(self.names) or any(map(self._is_ours, files))
                return location if is_ours else None
            return location if self._is_lone_batch(location) else None
        children = location.children(most=200)
        files = [c.name for c in children if self._is_ours(c.name) and c.is_file]
        if any(map(self._is_signature, files)) and any(map(self._split_of, files)):
            return location
        named = {child.name: child for child in children}
        return next((named[place] for place in self.names if place in named), None)

    def _is_lone_batch(self, file: Location) -> bool:
        if not self._split_of(file.name) or self._is_signature(file.name):
            return bool(self._split_of(file.name))
        if file.name.endswith(".bin"):
            return file.blob.size % (len(self.label_kinds) + _PIXELS) == 0
        return file.head.startswith(b"\x80")  # a pickle

    def _is_signature(self, name: str) -> bool:
        return bool(re.fullmatch(self.signature, name))

    def _is_ours(self, name: str) -> bool:
        return self._is_signature(name) or bool(self._split_of(name))

    def _split_of(self, name: str) -> str | None:
        return next(
            (split for split, form in self.splits.items() if re.fullmatch(form, name)), None
        )

    def _read(
        self,
        place: Location,
        split: str | None,
        kind: str,
        classes: Classes | None,
        allow_missing: bool,
    ) -> Source:
        files = self._files(place)
        present = sorted({found for name in files if (found := self._split_of(name))}, reverse=True)
        if not present:
            raise NoImagesError(f"{printable(place)}: expected CIFAR's batches; found none")
        is_lone = place.name in files and place.is_file
        lacks_training = split is None and "train" not in present and not is_lone
        split = present[0] if split is None else splits.pick(place, split, present)
        names = sorted((name for name in files if self._split_of(name) == split), key=natural_order)
        _check_one_release(place, names)
        if not allow_missing:
            _check_no_gap(place, _numbers(names))
        parts = []
        for name in names:
            with reading(place if name == place.name else f"{place}/{name}"):
                parts.append(self._part(name, files[name](), kind))
        with reading(f"the class names in {place}"):
            own = _class_names(files, kind)
        # One small batch is someone's own data in this layout, and not a damaged release.
        if lacks_training and (place.name in self.names or _are_full(parts)):
            raise ChoiceNeeded(
                f"{printable(place)} has no training batches; pass split='test' for the test batch"
            )
        if not is_lone and not allow_missing:
            _check_none_is_missing(place, names, parts, own)
        labels = np.concatenate([part.labels for part in parts])
        if not own and classes is None:

            def labels_in(name: str) -> Labels:
                with reading(name):
                    return self._part(name, files[name](), kind).labels

            others = {n: n for n in files if self._split_of(n) and n not in names}
            classes = numbers_of_all(place, labels, Splits(split, others), labels_in) or None
        labels, names = with_classes(place, labels, own, classes)
        return _source(place, parts, labels, names)

    def _files(self, place: Location) -> dict[str, Any]:
        """Returns, for each file's name, a function that reads it."""
        if place.is_folder:
            return {child.name: child.read for child in place.children() if not child.is_folder}
        if not archives.first_tar_names(place):
            beside = [place.parent / name for name in _META]
            return {file.name: file.read for file in [place, *beside] if file.is_file}
        with reading(place):
            return _unpacked(place.read())

    def _part(self, name: str, raw: bytes, kind: str) -> _Part:
        if not name.endswith(".bin"):
            return _from_pickle(read_batch(raw), kind)
        width = len(self.label_kinds) + _PIXELS
        if len(raw) % width or not raw:
            raise ValueError(f"it is cut off in record {len(raw) // width}, of {width} bytes each")
        records = np.frombuffer(raw, np.uint8).reshape(-1, width)
        labels = records[:, self.label_kinds.index(kind)].astype(np.int64)
        return _Part(planes(records[:, -_PIXELS:]), labels)


_META = (
    "batches.meta",
    "meta",
    "batches.meta.txt",
    "fine_label_names.txt",
    "coarse_label_names.txt",
)

CIFAR_10 = Release(
    "CIFAR10",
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
    "CIFAR100",
    ("cifar-100-python", "cifar-100-binary", "cifar-100-python.tar.gz", "cifar-100-binary.tar.gz"),
    {"train": r"train(\.bin)?", "test": r"test(\.bin)?"},
    r"meta|fine_label_names\.txt",
    ("coarse_", "fine_"),
)


class MixedSizes(Dataset[tuple[Image.Image, int]]):
    """Images of different sizes in CIFAR's layout, as Datumaro writes them."""

    def __init__(
        self, root: str, images: list[np.ndarray], labels: Labels, classes: list[str]
    ) -> None:
        self.root = root
        self.classes = classes
        self._images = images
        self._labels = labels

    def __len__(self) -> int:
        return len(self._images)

    def __getitem__(self, index: int) -> tuple[Any, Any]:
        image = Image.fromarray(self._images[index])
        return with_own_transforms(self, image, int(self._labels[index]))

    def record(self, index: int) -> Record:
        return Record(self._images[index], int(self._labels[index]), f"{self.root}/{index}")


def _source(place: Location, parts: list[_Part], labels: Labels, classes: list[str]) -> Source:
    shapes = {image.shape for part in parts for image in part.images}
    if len(shapes) <= 1:
        images = np.concatenate([part.images for part in parts])
        return NamedArrays(place, images, labels, classes, layout="NCHW")
    each = [image.transpose(1, 2, 0) for part in parts for image in part.images]
    return MixedSizes(str(place), each, labels, classes)


def _unpacked(archive: bytes) -> dict[str, Any]:
    file = io.BytesIO(plain := decompressed(archive))

    def content(member: archives.TarMember) -> bytes:
        return plain[member.offset : member.offset + member.size]

    return {
        posixpath.basename(m.name): partial(content, m)
        for m in archives.tar_members(file)
        if m.offset
    }


def _from_pickle(batch: Batch, kind: str) -> _Part:
    labels = flat_labels(field(batch, kind + "labels"))
    data = field(batch, "data")
    if "image_sizes" in batch:
        sized = zip(data, batch["image_sizes"], labels, strict=True)
        return _Part([as_bytes(row).reshape(3, *size) for row, size, _ in sized], labels)
    data = np.asarray(data)
    if data.ndim == 4 and len(data) == len(labels):
        return _Part(as_bytes(data.transpose(0, 3, 1, 2) if data.shape[3] == 3 else data), labels)
    if data.ndim != 2:
        raise ValueError(f"expected a row for each image; its data has the shape {data.shape}")
    in_columns = is_in_columns(data, len(labels), None, usually=False)
    return _Part(planes(data.T if in_columns else data), labels)


def _class_names(files: dict[str, Any], kind: str) -> list[str]:
    for name in ("batches.meta", "meta"):
        if name in files:
            meta = read_batch(files[name]())
            return list(map(unpickling.text, meta.get(kind + "label_names", [])))
    if (name := f"{kind}label_names.txt" if kind else "batches.meta.txt") in files:
        lines = files[name]().decode("utf-8-sig").splitlines()
        return [line.strip() for line in lines if line.strip()]
    return []


def _check_one_release(place: Location, names: Sequence[str]) -> None:
    if len({name.endswith(".bin") for name in names}) > 1:
        raise ChoiceNeeded(
            f"{printable(place)} has both the Python and the binary release; keep one"
        )


def _check_no_gap(place: Location, numbers: list[int]) -> None:
    if gaps := {number + 1 for number in numbers if number < max(numbers)} - set(numbers):
        why = f"it lacks data_batch_{min(gaps)}, so pass allow_missing=True to read the others"
        raise unreadable(place, why)


def _check_none_is_missing(
    place: Location, names: list[str], parts: list[_Part], own: list[str]
) -> None:
    """CIFAR-10 has five batches. Other data in its layout may have fewer, and count them from 0."""
    if not (numbers := _numbers(names)):
        return
    has_its_names = tuple(own) == CIFAR_10_CLASSES
    is_cifar_10 = (
        (has_its_names or not own) if _are_full(parts) else has_its_names and len(parts) > 1
    )
    is_cifar_10 |= place.name in CIFAR_10.names
    last = max(*numbers, is_cifar_10 * (_BATCHES - (0 in numbers)))
    if missing := first_few(f"data_batch_{n}" for n in range(1, last + 1) if n not in numbers):
        raise unreadable(
            place,
            f"it lacks {some_of(missing)}; restore it (download=True fetches CIFAR-10 again), or "
            "pass allow_missing=True to read the other batches",
        )


def _are_full(parts: list[_Part]) -> bool:
    return all(len(part.labels) == _IMAGES_IN_A_BATCH for part in parts)


def _numbers(names: Sequence[str]) -> list[int]:
    return [int(found[0]) for name in names if (found := re.search(r"\d+", name))]


def read_batch(raw: bytes) -> Batch:
    """Unpickles a batch. The first cuda-convnet could gzip or zip one, under the same name."""
    if raw.startswith(b"PK\3\4"):
        raw = archives.ZipInMemory(raw).read("data")
    return unpickling.with_text_keys(unpickling.measured(decompressed(raw)))


def field(batch: Batch, name: str) -> Any:
    if name not in batch:
        raise ValueError(f"it has no {name!r}, only {', '.join(map(repr, batch))}")
    return batch[name]


def image_shape(values: int) -> tuple[int, int, int] | None:
    """Returns channels, height and width. No number is both a square and three times one."""
    for channels in (3, 1):
        if values and channels * (side := math.isqrt(values // channels)) ** 2 == values:
            return channels, side, side
    return None


def is_in_columns(data: np.ndarray, count: int | None, values: int | None, usually: bool) -> bool:
    """Tells whether each image is a column, by the counts; if both axes fit, it is `usually`."""
    fits = [
        count in (None, data.shape[axis]) and values in (None, data.shape[1 - axis])
        for axis in range(2)
    ]
    if not any(fits):
        expected = f"{count or 'some'} images" + (f" of {values} values" if values else "")
        raise ValueError(f"expected {expected}; its data has the shape {data.shape}")
    return usually if all(fits) else fits[1]


def planes(rows: np.ndarray) -> NDArray[np.uint8]:
    """Reshapes a row for each image to N x C x H x W."""
    if (shape := image_shape(rows.shape[1])) is None:
        raise ValueError(f"{rows.shape[1]} values make no square image, in colour or in grey")
    return as_bytes(rows).reshape(len(rows), *shape)


def flat_labels(labels: Any) -> NDArray[np.int64]:
    values = np.asarray(labels).reshape(-1)
    if not np.array_equal(whole := values.astype(np.int64), values):
        raise ValueError("its labels are not whole numbers")
    return whole

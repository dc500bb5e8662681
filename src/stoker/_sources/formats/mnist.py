"""MNIST's idx files, which Fashion-MNIST, KMNIST and EMNIST use too."""

import math
import re

import numpy as np

from stoker._base.errors import ChoiceNeeded, NoImagesError, printable, reading, some_of, unreadable
from stoker._sources import splits
from stoker._sources.arrays import NamedArrays
from stoker._sources.classes import Classes, Labels, numbers_of_all, with_classes
from stoker._sources.download import download as fetch
from stoker._storage.location import Location
from stoker._storage.storage import decompressed, first_bytes

_IMAGES = re.compile(r"(.*)images([-.])idx3-ubyte(\.gz)?")
_MAGIC = b"\0\0\x08"  # of unsigned bytes; the number of dimensions follows


def detect(location: Location) -> bool:
    return bool(_image_files(location))


def open(
    location: Location,
    *,
    split: str | None = None,
    classes: Classes | None = None,
    download: bool = False,
    url: str | None = None,
) -> NamedArrays:
    if download and not location.is_file:
        location = _downloaded(
            location, splits.pick(location, split or "train", ["train", "test"]), url
        )
    if not (files := _image_files(location)):
        raise NoImagesError(
            f"{printable(location)}: expected idx files such as train-images-idx3-ubyte; "
            "found none. download=True fetches MNIST"
        )
    file = _of_split(location, files, split)
    images, labels = _array(file, 3), _labels_beside(file)
    if labels is not None and len(labels) != len(images):
        raise unreadable(
            file, f"it has {len(images):,} images, and {len(labels):,} labels go with it"
        )
    known = np.full(len(images), -1) if labels is None else labels.astype(np.int64)
    if classes is None and labels is not None:
        start = re.split("train|t10k|test", file.name)[0]  # EMNIST has several sets in one folder.
        others = {f.name: f for f in files if f is not file and f.name.startswith(start)}
        classes = numbers_of_all(file, known, splits.Splits(file.name, others), _labels_of) or None
    return NamedArrays(file, images, *with_classes(file, known, [], classes))


def _image_files(location: Location) -> list[Location]:
    if location.is_file:
        return [location] if first_bytes(location.blob, 1024).startswith(_MAGIC + b"\3") else []
    for folder in ((), ("raw",), ("MNIST", "raw")):  # torchvision's places
        inner: Location | None = location
        for name in folder:
            inner = inner.child(name) if inner and inner.is_folder else None
        if inner and (found := [c for c in inner.children(most=200) if _IMAGES.fullmatch(c.name)]):
            return [file for file in found if file.is_file]
    return []


def _split_of(file: Location) -> str:
    return "test" if re.search("t10k|test", file.name) else "train"


def _of_split(location: Location, files: list[Location], split: str | None) -> Location:
    present = sorted(set(map(_split_of, files)), reverse=True)
    split = present[0] if split is None else splits.pick(location, split, present)
    found = [file for file in files if _split_of(file) == split]
    if len(names := {file.name.removesuffix(".gz") for file in found}) > 1:
        raise ChoiceNeeded(f"{printable(location)}: open one of {some_of(sorted(names))}")
    return found[0]


def _labels_of(file: Location) -> Labels:
    labels = _labels_beside(file)
    return np.array([] if labels is None else labels, np.int64)


def _labels_beside(file: Location) -> np.ndarray | None:
    """Reads the labels of a file of images. One with an unusual name has none."""
    if (match := _IMAGES.fullmatch(file.name)) is None:
        return None
    name = f"{match[1]}labels{match[2]}idx1-ubyte"
    for labels in (file.parent / name, file.parent / (name + ".gz")):
        if labels.is_file:
            return _array(labels, 1)
    raise unreadable(file, f"its labels, {printable(name)}, are not beside it")


def _array(file: Location, dimensions: int) -> np.ndarray:
    with reading(file):
        data, start = decompressed(file.read()), 4 + 4 * dimensions
        if not data.startswith(_MAGIC + bytes([dimensions])):
            raise ValueError(f"it is no idx file of bytes in {dimensions} dimension(s)")
        count, *shape = np.frombuffer(data[4:start], ">u4", dimensions).tolist()
        if 0 in shape:
            raise ValueError("its images have no pixels")
        if len(data) - start < count * (size := math.prod(shape)):
            raise ValueError(f"it is cut off in record {(len(data) - start) // size} of {count:,}")
        return np.frombuffer(data, np.uint8, count * size, start).reshape(count, *shape)


def _downloaded(location: Location, split: str, url: str | None) -> Location:
    """Downloads a split, unless its files are there unpacked, as torchvision leaves them."""
    from torchvision.datasets import MNIST

    present = [file for file in _image_files(location) if _split_of(file) == split]
    folder = present[0].parent if present else location
    if any(not file.name.endswith(".gz") for file in present):
        return location
    mirrors = [url.removesuffix("/") + "/"] if url else MNIST.mirrors
    for name, md5 in MNIST.resources:
        if _split_of(folder / name) == split:
            fetch(folder, name, [mirror + name for mirror in mirrors], md5)
    return Location(folder.storage, folder.path)

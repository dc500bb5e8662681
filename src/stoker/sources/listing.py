"""Finds the images under a folder."""

import os
import warnings
from array import array
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, field

from torchvision.datasets.folder import IMG_EXTENSIONS

from stoker.errors import DataError, NoImagesError, printable

# Images that ImageFolder passes over. Taking them would change its sample order.
_OTHER_IMAGE_EXTENSIONS = (".avif", ".gif", ".heic", ".jfif", ".jp2", ".jpe", ".mpo", ".pbm")
_EXPECTED = f"class folders of images, or images ({', '.join(IMG_EXTENSIONS)})"


@dataclass
class Listing:
    """Flat arrays, which stay small and stay shared after a fork, as a list of strings does not."""

    classes: list[str]
    names: bytearray = field(default_factory=bytearray)  # relative paths, end to end
    starts: "array[int]" = field(default_factory=lambda: array("q", [0]))
    labels: "array[int]" = field(default_factory=lambda: array("i"))
    hidden: int = 0  # files and folders that were ignored

    def add(self, folder: str, files: list[str], label: int) -> None:
        prefix = os.path.join(folder, "")
        for file in files:
            self.names += os.fsencode(prefix + file)
            self.starts.append(len(self.names))
        self.labels.extend([label] * len(files))


def list_folder(root: str) -> Listing:
    if not os.path.isdir(root):
        found = "a file" if os.path.exists(root) else "nothing at that path"
        raise NoImagesError(f"{printable(root)}: expected a folder of {_EXPECTED}; found {found}")
    scanner = _Scanner(root)
    classes, top_images = scanner.scan("")
    listing = Listing(sorted(classes))
    empty = []
    for label, name in enumerate(listing.classes):
        before = len(listing.labels)
        for folder, images in sorted(scanner.walk(name, {_identity(root)})):
            listing.add(folder, images, label)
        if len(listing.labels) == before:
            empty.append(name)

    if listing.labels:
        _warn_of(root, "images outside the class folders are left out", top_images)
        _warn_of(root, "classes have no images", empty)
    elif top_images:
        listing = Listing([])
        listing.add("", top_images, -1)
    else:
        raise NoImagesError(f"{printable(root)}: expected {_EXPECTED}; found {scanner.summary()}")
    others = [kind for kind in _OTHER_IMAGE_EXTENSIONS if scanner.passed_over[kind]]
    _warn_of(root, "kinds of image are left out, as ImageFolder leaves them out", others)
    listing.hidden = scanner.hidden
    return listing


class _Scanner:
    """Reads directories, and counts what it passes over."""

    def __init__(self, root: str) -> None:
        self.root = root
        self.passed_over: Counter[str] = Counter()
        self.folders = 0
        self.hidden = 0

    def scan(self, folder: str) -> tuple[list[str], list[str]]:
        """The folders, and the images in order, directly inside one."""
        folders, images = [], []
        for entry in self._entries(os.path.join(self.root, folder)):
            if entry.name.startswith(".") or entry.name == "__MACOSX":
                self.hidden += 1
            elif _is_folder(entry):
                folders.append(entry.name)
            elif entry.name.lower().endswith(IMG_EXTENSIONS):
                images.append(entry.name)
            else:
                self.passed_over[os.path.splitext(entry.name)[1].lower()] += 1
        self.folders += len(folders)
        return folders, sorted(images)

    def walk(self, folder: str, above: set[tuple[int, int]]) -> Iterator[tuple[str, list[str]]]:
        """Follows links, except those that lead back up."""
        identity = _identity(os.path.join(self.root, folder))
        if identity in above:
            return
        folders, images = self.scan(folder)
        yield folder, images
        for inner in folders:
            yield from self.walk(os.path.join(folder, inner), above | {identity})

    def summary(self) -> str:
        parts = [f"{self.folders} folder(s) without images"] if self.folders else []
        for kind, count in self.passed_over.most_common(5):
            parts.append(f"{count} {printable(kind) or 'extensionless'} file(s)")
        if self.hidden:
            parts.append(f"{self.hidden} hidden item(s)")
        return ", ".join(parts) or "an empty folder"

    @staticmethod
    def _entries(path: str) -> Iterator[os.DirEntry[str]]:
        try:
            with os.scandir(path) as entries:
                yield from entries
        except OSError as error:
            raise DataError(f"cannot list {printable(path)}: {error.strerror}") from error


def _is_folder(entry: os.DirEntry[str]) -> bool:
    try:
        return entry.is_dir()
    except OSError:  # A link that cannot be followed.
        return False


def _identity(path: str) -> tuple[int, int]:
    status = os.stat(path)
    return status.st_dev, status.st_ino


def _warn_of(root: str, what: str, names: list[str]) -> None:
    if names:
        shown = ", ".join(map(printable, names[:10])) + (", ..." if len(names) > 10 else "")
        warnings.warn(f"{printable(root)}: {len(names)} {what}: {shown}", stacklevel=2)

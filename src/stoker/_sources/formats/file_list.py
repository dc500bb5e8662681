"""A text file that lists images and their labels: CSV, TSV, or `path label`."""

import dataclasses
import json
import os
import re
import unicodedata
from collections.abc import Sequence
from functools import partial
from typing import Any

import numpy as np

from stoker._base.errors import NoImagesError, printable, unreadable
from stoker._base.strings import Strings
from stoker._sources.classes import Classes, as_map
from stoker._sources.container import Column, Container, taken
from stoker._sources.formats import text_saved
from stoker._sources.formats.text_samples import Options
from stoker._sources.layout import IMAGE_ENDINGS, is_image
from stoker._sources.spans import Contents, LooseFiles
from stoker._sources.stored import FilePath, FileSource, StoredDataset
from stoker._storage.location import Location, unsigned
from stoker._storage.patterns import PathLike

_LIST_ENDINGS = (".csv", ".tsv", ".txt", ".lst")
_PROBES = 5


class FileList(FileSource, StoredDataset):
    def __init__(self, root: str, paths: Strings, targets: Column, classes: list[str]) -> None:
        self.root = root
        self.classes = classes
        self._paths = paths
        self._targets = targets

    def __len__(self) -> int:
        return len(self._paths)

    def locate(self, rows: Sequence[int]) -> tuple[list[FilePath], list[Any]]:
        root = os.fsencode(os.path.join(self.root, ""))
        paths: list[FilePath] = [p if p[:1] == b"/" else root + p for p in self._paths.take(rows)]
        return paths, taken(self._targets, rows)

    def remark(self) -> str:
        return "from a list"


def detect(location: Location) -> bool:
    text = location.head.decode(json.detect_encoding(location.head), "replace").lower()
    if not location.is_file or re.search("[\0-\x08]", text.rstrip("\0")):
        return False
    names_images = any(ending in text for ending in IMAGE_ENDINGS)
    is_markup = text.lstrip().startswith(("{", "[", "<"))
    return location.name.lower().endswith(_LIST_ENDINGS) or (names_images and not is_markup)


def open(
    location: Location,
    *,
    root: PathLike | None = None,
    split: str | None = None,
    classes: Classes | None = None,
    image: str | int | None = None,
    target: str | int | None = None,
    suffix: str = "",
    encoding: str | None = None,
) -> FileList | Container:
    folders = _likely_folders(location, root)
    class_map = None if classes is None else as_map(classes)
    options = Options(split, class_map, image, target, suffix, encoding)
    listed = text_saved.read(location, options, partial(_is_file, folders))
    paths, targets, names = listed.paths, listed.targets, listed.classes
    if listed.are_urls:
        contents = _contents_of_urls(location, paths)
        return Container(location, contents, targets, names, remark="from a list")
    is_below = _are_below_the_root(folders, _probes(paths), is_asked=root is not None)
    if is_below:
        paths = Strings.of(path.lstrip(b"/") for path in paths.take(np.arange(len(paths))))
    folder = _root(location, folders, _probes(paths), listed.first_line)
    for path, line in listed.odd_lines.items():
        if not (folder / (path.lstrip("/") if is_below else path)).is_file:
            raise unreadable(location, f"line {line} names no file: {printable(path)}")
    if folder.is_remote:
        return Container(location, _contents(folder, paths), targets, names, remark="from a list")
    if not paths.data.isascii():
        paths = Strings.of(_as_on_disk(folder, p) for p in paths.texts(np.arange(len(paths))))
    return FileList(folder.path, paths, targets, names)


def _contents(folder: Location, paths: Strings) -> Contents:
    files = LooseFiles(folder.storage, folder.path, paths)
    return Contents.of_loose_files(f"{str(folder).rstrip('/')}/", files, np.arange(len(paths)))


def _contents_of_urls(location: Location, urls: Strings) -> Contents:
    texts = urls.texts(rows := np.arange(len(urls)))
    files = LooseFiles(location.elsewhere(texts[0]).storage, "", urls)
    # Names go into messages and packs.
    names = Strings.of(map(unsigned, texts))
    return dataclasses.replace(Contents.of_loose_files("", files, rows), names=names)


def _likely_folders(location: Location, root: PathLike | None) -> list[Location]:
    if root is not None:
        return [location.elsewhere(os.fsdecode(root))]
    beside = location.parent
    folders = [beside, beside / os.path.splitext(location.name)[0], beside / "images"]
    return folders if location.is_remote else [*folders, Location.of("")]


def _is_file(folders: list[Location], path: str) -> bool:
    path = path.replace("\\", "/")
    return any((folder / _as_on_disk(folder, path)).is_file for folder in folders)


def _probes(paths: Strings) -> list[str]:
    return paths.texts(range(0, len(paths), -(-len(paths) // _PROBES)))


def _are_below_the_root(folders: list[Location], probes: list[str], is_asked: bool) -> bool:
    """Places365 starts its paths with a slash, although they are not absolute."""
    probes = [path for path in probes if path.startswith("/")]
    if not is_asked and any(_is_file(folders, path) for path in probes):
        return False
    return any(_is_file(folders, path.lstrip("/")) for path in probes)


def _root(location: Location, folders: list[Location], probes: list[str], line: int) -> Location:
    """The first of the likely folders in which any of a few files is."""
    for folder in folders:
        if any(_is_file([folder], path) for path in probes):
            return folder
    raise NoImagesError(
        f"{printable(location)}, line {line}: {printable(probes[0])} is not in "
        f"{printable(folders[0])}, nor are others; pass root= the folder that the paths start from"
        + ("" if is_image(probes[0]) else ", or suffix= the extension")
    )


def _as_on_disk(folder: Location, path: str) -> str:
    """macOS writes an accent apart from its letter, and files or lists come from there."""
    if path.isascii() or folder.is_remote:
        return path
    forms = dict.fromkeys([path, *(unicodedata.normalize(form, path) for form in ("NFC", "NFD"))])
    return next((form for form in forms if len(forms) > 1 and (folder / form).entry), path)

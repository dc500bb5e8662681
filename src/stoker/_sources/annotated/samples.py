"""Lists the images of a split, from its folders or from a text file that names them."""

import json
import posixpath
import re
from collections.abc import Iterable, Iterator
from itertools import groupby
from typing import NamedTuple

from stoker._base.errors import ChoiceNeeded, NoImagesError, printable, reading, unreadable
from stoker._sources import splits
from stoker._sources.annotated.folders import FolderPair, folders_below
from stoker._sources.folders import layout
from stoker._sources.folders.file_tree import FileTree
from stoker._sources.folders.layout import Extensions, TreeOptions

_LIST_FOLDERS = ("splits", "split", "lists", "list", "imagesets", "annotations")
_LIST_NAME = re.compile(r"\D+(20\d\d)?\.txt", re.IGNORECASE)  # `train_7.txt` is for an image.


class Images(NamedTuple):
    """Some images of one folder, and the folder in which their annotations are looked for."""

    folder: str
    annotations: str
    names: list[str]


def images_of(
    tree: FileTree,
    pairs: list[FolderPair],
    split: str | None,
    extensions: Extensions,
    lists: dict[str, str] | None = None,
) -> list[Images]:
    """Returns the samples in order. Folders that are not split are split by lists, if any exist.

    `lists` has the path of each split's list. By default, those with usual names are looked for.
    """
    options = TreeOptions(extensions=extensions)
    found = [each for pair in pairs for each in _in_folders(tree, pair, options)]
    if not found:
        place = printable(tree.place(pairs[0].images))
        raise NoImagesError(f"{place}: expected images ({', '.join(layout.IMAGE_ENDINGS)})")
    if all(pair.is_split for pair in pairs):
        return found
    place, are_usual = tree.place(pairs[0].level), lists is None
    if lists is None:
        lists = _usual_lists(tree, pairs[0].level, found) if len(pairs) == 1 else {}
    if split is None and not lists:
        return found
    if split is None and len(lists) > 1:
        raise splits.needed(place, list(lists))
    name = next(iter(lists)) if split is None else splits.pick(place, split, list(lists))
    listed = named_in(tree, lists[name], found)
    if split is None and are_usual and _count(listed) < _count(found):
        raise splits.needed(place, [name], f", since {printable(lists[name])} lists only a part")
    return listed


def named_in(tree: FileTree, path: str, images: list[Images]) -> list[Images]:
    """Returns the images that a list names, in its order."""
    index, chosen = _Index(images), []
    for number, line in enumerate(lines_of(tree, path), 1):
        if not (line := line.strip()):
            continue
        if len(found := index.find(line)) == 1:
            chosen.append(found[0])
        elif found:
            first, second = (printable(posixpath.join(images[i].folder, n)) for i, n in found[:2])
            raise ChoiceNeeded(
                f"{printable(tree.place(path))}: line {number} could mean {first} or {second}; "
                "pass extensions= if they differ in that, or list them with their folders"
            )
        elif not line.startswith("#"):
            why = f"line {number} names {printable(line)}, and there is no such image"
            raise unreadable(tree.place(path), why)
    if not chosen:
        raise NoImagesError(f"{printable(tree.place(path))}: expected names of images; found none")
    runs = groupby(chosen, key=lambda each: each[0])
    return [images[i]._replace(names=[name for _, name in run]) for i, run in runs]


def lines_of(tree: FileTree, path: str) -> list[str]:
    with reading(tree.place(path)):
        return text_of(tree.read(path)).splitlines()


def text_of(data: bytes) -> str:
    """Decodes UTF-8, UTF-16 or UTF-32. Other bytes are kept, as they are in file names."""
    return data.decode(json.detect_encoding(data), "surrogateescape").strip("\ufeff\x1a")


def paths_of(images: Iterable[Images]) -> Iterator[str]:
    for folder, _, names in images:
        prefix = posixpath.join(folder, "")
        yield from (prefix + name for name in names)


def stem_of(name: str) -> str:
    return name.rpartition(".")[0]


def _count(images: list[Images]) -> int:
    return sum(len(each.names) for each in images)


def _in_folders(tree: FileTree, pair: FolderPair, options: TreeOptions) -> Iterator[Images]:
    """The annotations of a subfolder are in one of the same name, or else with all the others."""
    for folder in sorted(folders_below(tree, pair.images)):
        names = tree.images_in(folder)
        names = names if options.extensions is None else list(filter(options.is_wanted, names))
        is_annotations = f"{folder}/".startswith(f"{pair.annotations}/") and (
            len(pair.annotations) > len(pair.images)
        )
        if names and not is_annotations:
            below = folder.removeprefix(pair.images).strip("/")
            mirrored = posixpath.join(pair.annotations, below).rstrip("/")
            yield Images(folder, mirrored if tree.has_folder(mirrored) else pair.annotations, names)


def _usual_lists(tree: FileTree, level: str, images: list[Images]) -> dict[str, str]:
    """Finds lists such as `train.txt` and `splits/val.txt` that start with one of the images."""
    names = [name for name in tree.scan(level).folders if name.lower() in _LIST_FOLDERS]
    folders = [level, *(posixpath.join(level, name) for name in names)]
    found = {
        posixpath.join(folder, name): stem_of(name)
        for folder in folders
        for name in sorted(tree.scan(folder).label_files)
        if _LIST_NAME.fullmatch(name) and splits.word_in(stem_of(name))
    }
    index = _Index(images if found else [])
    starts = {path: filter(str.strip, lines_of(tree, path)[:3]) for path in found}
    return {
        split: path
        for path, split in found.items()
        if any(index.find(line.strip()) for line in starts[path])
    }


class _Index:
    """Finds images by the ends of their paths, with or without their extensions."""

    def __init__(self, images: list[Images]) -> None:
        self._folders = [each.folder.split("/")[::-1] for each in images]
        self._by_stem: dict[str, list[tuple[int, str]]] = {}
        for number, each in enumerate(images):
            for name in each.names:
                self._by_stem.setdefault(stem_of(name), []).append((number, name))

    def find(self, line: str) -> list[tuple[int, str]]:
        """A line is a name or a path, and may go on with more columns."""
        for cell in (line, line.split()[0], line.split(",")[0]):
            *folders, name = cell.strip('"').replace("\\", "/").split("/")
            found = self._by_stem.get(name, [])
            if not found and layout.is_image(name):
                found = [each for each in self._by_stem.get(stem_of(name), []) if each[1] == name]
            if len(found) > 1:
                shared = [self._shared(number, folders[::-1]) for number, _ in found]
                most = max(shared)
                return [each for each, count in zip(found, shared, strict=True) if count == most]
            if found:
                return found
        return []

    def _shared(self, number: int, folders: list[str]) -> int:
        return len(posixpath.commonprefix([self._folders[number], folders]))

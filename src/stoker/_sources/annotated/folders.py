"""Finds the folders of a split's images, and for each the folder that has their annotations.

A level is a folder that holds both, such as `images` and `masks`. The splits may be folders above
the level, folders below the two, or a part of their names, as in `train_images`.
"""

import posixpath
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import islice
from posixpath import join
from typing import NamedTuple

from stoker._base.errors import ChoiceNeeded, NoImagesError, printable, some_of
from stoker._sources import splits
from stoker._sources.folders import layout
from stoker._sources.folders.file_tree import FileTree
from stoker._sources.folders.layout import Directory

_ANNOTATION_WORDS = {
    *("mask", "masks", "label", "labels", "annotation", "annotations", "annot", "anno", "ann"),
    *("gt", "gts", "groundtruth", "truth", "seg", "segs", "segmentation", "segmentations"),
    *("trimaps", "xml", "xmls"),
}
_OTHER_IMAGE_FOLDERS = ("img_dir", "leftImg8bit")  # MMSegmentation's and Cityscapes'
_MAX_DEPTH = 4  # of a level, below the root


class Annotations(NamedTuple):
    """A kind of file of which each image has one."""

    noun: str
    option: str  # The argument that names their folder.
    ending: str = ""  # They are images if it is empty.

    def are_in(self, folder: Directory) -> bool:
        return self.ending in folder.other_files if self.ending else folder.images > 0


MASKS = Annotations("mask", "masks")
SECOND_IMAGES = Annotations("second image", "targets")
XML_FILES = Annotations("XML file", "annotations", ".xml")
TEXT_FILES = Annotations("label file", "annotations", ".txt")


class FolderPair(NamedTuple):
    level: str
    images: str
    annotations: str  # It is `images` if the files lie beside the images, and may not exist.
    is_split: bool  # Whether these folders are those of one split.


@dataclass(frozen=True)
class Search:
    """A search of a tree for one split.

    `images` and `annotations` are the user's names for the two folders, as paths from the level.
    Folders of the names in `ignored` are not taken for annotations.
    """

    tree: FileTree
    kind: Annotations
    split: str | None = None
    images: str | None = None
    annotations: str | None = None
    ignored: tuple[str, ...] = ()

    def __post_init__(self) -> None:
        for option, name in (("images", self.images), (self.kind.option, self.annotations)):
            if not isinstance(name, str | None):
                raise TypeError(f"{option} must be a folder's name as a str, not {name!r}")

    def folder_pairs(self) -> list[FolderPair]:
        """Raises if a split or a folder has to be chosen. One that is not split is still given."""
        if levels := list(self._levels("", is_split=False, depth=0)):
            return [self._pair_at(*level) for level in levels]
        if self.images or self.annotations or any(map(layout.holds_annotations, self._names(""))):
            what = f"{printable(self.images)}/" if self.images else "a folder such as images/"
            raise NoImagesError(
                f"{printable(self.tree.place(''))}: expected {what} beside that of the "
                f"{self.kind.noun}s; pass images= the name of the images' folder"
            )
        top = ""
        while len(names := self._names(top)) == 1 and not self.tree.scan(top).images:
            if splits.word_in(names[0]) or top.count("/") >= _MAX_DEPTH:
                break
            top = join(top, names[0])
        name = self._chosen_split(top, self._names(top))
        images = join(top, name) if name else top
        return [FolderPair(top, images, images, bool(name))]

    def first_level(self, path: str = "", depth: int = 0) -> tuple[str, str] | None:
        """Returns a level and its folder of images, without looking far. It never raises.

        It enters no folder that lies beside another with images, since those may be classes.
        """
        named = self._split_folders(path)
        if named and (own := _alike(self.split or "train", named) or named * (not self.split)):
            return self.first_level(join(path, own[0]), depth + 1) if depth < _MAX_DEPTH else None
        names = self._image_folders(path)
        if self.split and not any(kind is None for kind in map(splits.kind_in, names)):
            names = [name for name in names if _alike(self.split, [_split_in(name)])]
        if names:
            return path, names[0]
        inner = [] if named or depth == _MAX_DEPTH else [join(path, n) for n in self._names(path)]
        filled = list(islice((each for each in inner if self._contains(each, MASKS)), 2))
        return self.first_level(filled[0], depth + 1) if len(filled) == 1 else None

    def first_folder_of_images(self, path: str = "") -> str:
        """Goes down through splits and through folders that are alone. It never raises."""
        for _ in range(_MAX_DEPTH):
            names = self._names(path)
            named = self._splits_among(names, len(names))
            names = (_alike(self.split or "train", named) or named) if named else names
            if self.tree.scan(path).images or not (named or len(names) == 1):
                break
            path = join(path, names[0])
        return path

    def annotation_folders(self, level: str, images: str) -> list[str]:
        """Returns the folders that may hold the annotations of a level's folder of that name."""
        if self.annotations:
            if not self.tree.has_folder(path := _joined(level, self.annotations)):
                raise NoImagesError(
                    f"{printable(self.tree.place(level))}: {self.kind.option}= names no folder; "
                    f"there are {some_of(self._names(level))}"
                )
            names = [path]
        else:
            own = splits.kind_in(images) or splits.kind_in(level)
            found = [n for n in self._names(level) if _is_for_annotations(n) and n != images]
            found = [n for n in found if n not in self.ignored]
            of_split = [name for name in found if own and _kind_in(name) == own]
            names = [join(level, n) for n in of_split or found if _kind_in(n) in (None, own)]
        mirrored = self._names(self._entered(_joined(level, images)))
        return [each for path in names for each in self._label_sets(self._entered(path), mirrored)]

    def empty_masks(self, level: str) -> list[str]:
        """Returns a level's `masks` folder if it is empty, so that an error can name its files."""
        path = join(level, "masks")
        if self.kind is not MASKS or not self.tree.has_folder(path):
            return []
        return [] if self._names(path) or self.tree.files_in(path, "") else [path]

    def _levels(self, path: str, is_split: bool, depth: int) -> Iterator[tuple[str, bool]]:
        named = [] if is_split else self._split_folders(path)
        has_images = bool(self._image_folders(path))
        if named and not (has_images and self.split and not _alike(self.split, named)):
            yield from self._levels(join(path, self._pick(path, named)), True, depth + 1)
        elif has_images:
            yield path, is_split
        elif depth < _MAX_DEPTH:
            for name in self._names(path):
                yield from self._levels(join(path, name), is_split, depth + 1)

    def _pair_at(self, level: str, is_split: bool) -> FolderPair:
        names = self._image_folders(level)
        if not is_split and (named := sorted(set(filter(None, map(_split_in, names))))):
            has_others = not all(map(_split_in, names))
            if self.split is None and has_others:
                raise splits.needed(self.tree.place(level), named, ", or images= a folder's name")
            is_split = not has_others or bool(_alike(self.split or "", named))
            chosen = self._pick(level, named) if is_split else ""
            names = [name for name in names if _split_in(name) == chosen]
        if len(names) > 1:
            raise self._several(level, "folders of images", "images", names)
        images = self._entered(_joined(level, names[0]))
        found = self.annotation_folders(level, names[0]) or self.empty_masks(level)
        if not is_split and (name := self._chosen_split(images, self._names(images))):
            images, is_split = join(images, name), True
            found = [self._of_split(path, name) for path in found]
            found = list(filter(self.tree.has_folder, found)) or found[:1]
        if len(found) > 1:
            paths = [posixpath.relpath(path, level or ".") for path in found]
            paths = [path.removesuffix("/" + posixpath.basename(images)) for path in paths]
            raise self._several(level, f"sets of {self.kind.noun}s", self.kind.option, paths)
        return FolderPair(level, images, found[0] if found else images, is_split)

    def _image_folders(self, level: str) -> list[str]:
        if self.images:
            return [self.images] if self.tree.has_folder(_joined(level, self.images)) else []
        names = self._names(level)
        if found := list(filter(_is_for_images, names)):
            return found + self._bare_splits(level)
        if self._bare_splits(level):
            return [name for name in names if splits.kind_of(name)]
        if (given := (self.annotations or "").partition("/")[0]) not in names:
            return []
        others = [n for n in names if not (_is_for_annotations(n) or splits.word_in(n))]
        others = [n for n in others if n != given and self._contains(join(level, n), MASKS)]
        return others if len(others) == 1 else []

    def _bare_splits(self, level: str) -> list[str]:
        """Returns the folders such as `train` that hold images, beside one like `train_masks`."""
        names = self._names(level)
        annotated = {_kind_in(name) for name in names if _is_for_annotations(name)} - {None}
        bare = (name for name in names if splits.kind_of(name) in annotated)
        return [name for name in bare if self.tree.scan(self._entered(join(level, name))).images]

    def _split_folders(self, path: str) -> list[str]:
        """Returns the splits that lie above a level."""
        if self._bare_splits(path):
            return []
        names, given = self._names(path), (self.images, self.annotations)
        plain = [
            n for n in names if not (_is_for_images(n) or _is_for_annotations(n) or n in given)
        ]
        return self._splits_among(plain, len(names))

    def _splits_among(self, names: Sequence[str], count: int) -> list[str]:
        """One such name among `count` is a split only on request: "train" is also a vehicle."""
        named = [name for name in names if splits.word_in(name) or name == self.split]
        is_asked_for = self.split is not None and _alike(self.split, named)
        return named if len(splits.among(named)) > 1 or count == 1 or is_asked_for else []

    def _chosen_split(self, path: str, names: list[str]) -> str:
        """Returns the name of the split's folder, or "" if these are not splits."""
        if named := self._splits_among(names, len(names) + self.tree.scan(path).images):
            return self._pick(path, named)
        return ""

    def _pick(self, path: str, names: list[str]) -> str:
        place = self.tree.place(path)
        if self.split is not None:
            alike = _alike(self.split, names)
            return alike[0] if len(alike) == 1 else splits.pick(place, self.split, names)
        if len(names) > 1:
            raise splits.needed(place, names)
        return names[0]

    def _of_split(self, folder: str, split: str) -> str:
        """Returns a split's own folder of annotations, unless all splits have theirs in one."""
        if len(alike := splits.matching(split, self._names(folder))) == 1:
            return join(folder, alike[0])
        is_shared = self.kind.are_in(self.tree.scan(folder)) and not self._names(folder)
        return folder if is_shared else join(folder, split)

    def _label_sets(self, path: str, mirrored: list[str]) -> list[str]:
        """Returns the folder, or those inside it if it only sorts annotations by their kinds."""
        names = self._names(path)
        if self.kind.are_in(self.tree.scan(path)) or path.count("/") > 2 * _MAX_DEPTH:
            return [path]
        if not set(names).isdisjoint(mirrored) or any(map(splits.kind_of, names)):
            return [path] if self._contains(path, self.kind) else []
        return [each for name in names for each in self._label_sets(join(path, name), mirrored)]

    def _entered(self, path: str) -> str:
        """Unpacking an archive into a folder of its own name leaves `masks/masks`."""
        here = self.tree.scan(path)
        if len(here.folders) == 1 and not here.images:
            name = posixpath.basename(path)
            if name == here.folders[0] or name.startswith(f"{here.folders[0]}_"):
                return join(path, here.folders[0])
        return path

    def _contains(self, path: str, kind: Annotations) -> bool:
        return any(kind.are_in(self.tree.scan(each)) for each in folders_below(self.tree, path))

    def _names(self, path: str) -> list[str]:
        return self.tree.scan(path).folders

    def _several(self, level: str, what: str, option: str, names: list[str]) -> ChoiceNeeded:
        choices = " or ".join(f"{option}={name!r}" for name in names)
        place = printable(self.tree.place(level))
        return ChoiceNeeded(f"{place} has several {what}; pass {choices}")


def folders_below(tree: FileTree, path: str) -> Iterator[str]:
    """Yields a folder and all below it."""
    return layout.walk(tree.scan, "", path, set())


def _joined(level: str, path: str) -> str:
    joined = posixpath.normpath(join(level, path))
    return "" if joined == "." else joined


def _is_for_images(name: str) -> bool:
    return layout.holds_images(name) or name.startswith(_OTHER_IMAGE_FOLDERS)


def _is_for_annotations(name: str) -> bool:
    return not _ANNOTATION_WORDS.isdisjoint(splits.words_of(_spaced(name)))


def _kind_in(name: str) -> str | None:
    return splits.kind_in(_spaced(name))


def _spaced(name: str) -> str:
    """CamVid calls its masks `trainannot`."""
    return name.removesuffix("annot") + "_annot" if name.endswith("annot") else name


def _split_in(name: str) -> str:
    """Returns "train2017" for `images_train2017`, and "" for a name without a split."""
    word = splits.word_in(name)
    return str(re.findall(rf"{word}\d*", name)[-1]) if word else ""


def _alike(split: str, names: Sequence[str]) -> list[str]:
    kind = splits.kind_of(split)
    return splits.matching(split, names) or [n for n in names if kind and splits.kind_in(n) == kind]

"""From a tree of folders to classes and a sample order, for folders, archives and buckets alike.

`descend` finds the folder that holds the classes, and `lay_out` reads them as ImageFolder does.
Both see the tree only through a `Scan`.
"""

import os
import posixpath
import re
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Literal, NamedTuple

from stoker._base.errors import ChoiceNeeded, NoImagesError, printable, some_of, warn_of
from stoker._sources import splits
from stoker._sources.classes import Classes, as_map, labels_for, names_of, shared
from stoker._sources.splits import Splits
from stoker._storage.location import is_hidden
from stoker._storage.patterns import natural_order

_IN_TORCHVISION = (".jpg", ".jpeg", ".png", ".ppm", ".bmp", ".pgm", ".tif", ".tiff", ".webp")
_NOT_IN_TORCHVISION = (".avif", ".gif", ".heic", ".jfif", ".jp2", ".jpe", ".mpo", ".pbm")
IMAGE_ENDINGS = (*_IN_TORCHVISION, *_NOT_IN_TORCHVISION)
EXPECTED = f"class folders of images, or images ({', '.join(IMAGE_ENDINGS)})"
TABLE_ENDINGS = (".csv", ".tsv", ".jsonl", ".txt", ".lst")
_LABEL_ENDINGS = (*TABLE_ENDINGS, ".json", ".xml", ".mat", ".npy", ".xlsx", ".parquet")
_SIDECAR_ENDINGS = (".txt", ".json", ".xml", ".cls", ".caption", ".pts")
_DECIMAL = re.compile(r"-?[0-9]+(\.[0-9]+)?")
_EXAMPLES, _LABEL_FILES = 11, 100

# Folders with these names say what kind of file they hold, and not what class. "mask" and "label"
# are missing on purpose: they are class names too.
_IMAGE_FOLDERS = {"images", "image", "imgs", "img", "jpegimages", "pngimages", "jpg"}
_ANNOTATION_FOLDERS = {
    *("annotations", "annotation", "labels", "masks", "groundtruth", "imagesets", "trimaps"),
    *("segmentations", "segmentationclass", "segmentationobject"),
}

Numbered = bool | Literal["natural"] | None
LabelSource = Literal["folders", "none"] | None
Extensions = Sequence[str] | None


class Directory(NamedTuple):
    """What one folder holds, without the names of all its images."""

    folders: list[str]
    images: int
    examples: list[str]  # the first few images, if it also has folders
    hidden: int
    other_files: dict[str, int]  # how many other files there are, by extension
    label_files: list[str]  # those of the other files that could list labels
    sidecar: str  # a file that has an image's name, such as 1.xml beside 1.jpg, if there is one
    identity: str = ""  # the same for a folder and a link to it


Scan = Callable[[str], Directory]
# Gives the other splits. Each is a function that reads its class names.
OtherSplits = Callable[[], Splits[Callable[[], list[str]]]]


@dataclass(frozen=True)
class TreeOptions:
    """The options of `stoker.open` that every format with class folders takes."""

    split: str | None = None
    classes: Classes | None = None
    numbered: Numbered = None
    labels: LabelSource = None
    extensions: Extensions = None

    def __post_init__(self) -> None:
        if self.numbered not in (None, True, False, "natural"):
            raise ValueError(f"numbered must be True, False or 'natural', not {self.numbered!r}")
        if self.labels not in (None, "folders", "none"):
            raise ValueError(f"labels must be 'folders' or 'none', not {self.labels!r}")
        if self.extensions is not None and not {*self.extensions} <= {*IMAGE_ENDINGS}:
            known = ", ".join(IMAGE_ENDINGS)
            raise ValueError(f"extensions must list some of {known}, not {self.extensions!r}")

    def is_wanted(self, image: str) -> bool:
        return self.extensions is None or image.lower().endswith(tuple(self.extensions))

    def is_class(self, name: str) -> bool:
        return self.classes is not None and name in self.classes

    def check_no_folders_needed(self, place: object) -> None:
        if self.extensions is not None:
            raise ChoiceNeeded(f"{printable(place)} names its images, so it takes no extensions=")
        if self.numbered in (True, False) or self.labels == "folders":
            option = "numbered=" if self.labels != "folders" else "labels='folders'"
            raise ChoiceNeeded(f"{printable(place)} has no class folders for {option} to apply to")


class Descent(NamedTuple):
    """The way from a tree's root to the folder that holds its classes or its images."""

    outer: list[str]  # the folders above the chosen split; empty if no split was entered
    inner: list[str]  # the folders from the split, or else from the root, down to the top

    @property
    def top(self) -> str:
        return self.inner[-1]


@dataclass(frozen=True)
class Layout:
    top: str  # the folder that holds the classes
    classes: list[str]
    folders: list[tuple[str, int]]  # those that have images, in order, and their labels
    hidden: int

    def remark(self) -> str:
        return f"{self.hidden:,} hidden files and folders ignored" if self.hidden else ""


class NumberedFolders(ChoiceNeeded):
    """The class folders are numbers whose order as text is not their order as numbers."""


def is_image(name: str) -> bool:
    return name.lower().endswith(IMAGE_ENDINGS)


def sort_out(folders: Iterable[str], files: Iterable[str]) -> tuple[Directory, list[str]]:
    """Summarises one folder's contents, and returns its images in order."""
    shown, images, others, hidden = list[str](), list[str](), list[str](), 0
    for name in folders:
        hidden += is_hidden(name)
        shown += [] if is_hidden(name) else [name]
    for name in files:
        if name.startswith("."):
            hidden += 1
        else:
            (images if is_image(name) else others).append(name)
    images.sort()
    other_files = dict(Counter(os.path.splitext(name)[1].lower() for name in others))
    sidecars = {name for name in others if name.lower().endswith(_SIDECAR_ENDINGS)}
    if sidecars:
        stems = {name.rpartition(".")[0] for name in images}.union(images)
        sidecars = {name for name in sidecars if name.rpartition(".")[0] in stems}
    tables = (name for name in others if name.lower().endswith(_LABEL_ENDINGS))
    label_files = sorted(name for name in tables if name not in sidecars)
    # Where there are too many to keep, most are numbered, and those are not the list of labels.
    label_files.sort(key=lambda name: sum(map(str.isdigit, name)))
    summary = Directory(
        sorted(shown),
        len(images),
        images[:_EXAMPLES] if shown else [],
        hidden,
        other_files,
        label_files[:_LABEL_FILES],
        min(sidecars, default=""),
    )
    return summary, images


def holds_images(folder: str) -> bool:
    """Tells whether a folder's name is one like `images`, `train_images` or `images_002`."""
    return _plain_name(folder) in _IMAGE_FOLDERS


def holds_annotations(folder: str) -> bool:
    """Tells whether a folder's name is one like `annotations`, `masks` or `val_labels`."""
    return _plain_name(folder) in _ANNOTATION_FOLDERS


def _plain_name(folder: str) -> str:
    return "".join(word for word in splits.words_of(folder) if not splits.kind_of(word))


def descend(
    place: str,
    scan: Scan,
    options: TreeOptions,
    start: str = "",
    is_wrapper: Callable[[str], bool] | None = None,
) -> Descent:
    """Enters the chosen split, an `images/` folder, and a folder that only wraps the data.

    In an archive, a folder that is alone is entered too, if `is_wrapper` says so of its path.
    """
    outer, inner, split = list[str](), [start], options.split
    while True:
        here = scan(top := inner[-1])
        if split is not None and splits.matching(split, here.folders):
            name = splits.pick(place, split, here.folders)
            outer, inner, split, is_wrapper = inner, [posixpath.join(top, name)], None, None
            continue
        if here.images or any(map(options.is_class, here.folders)):
            break
        paths = [posixpath.join(top, name) for name in here.folders]
        if len(paths) == 1 and here.identity in [
            scan(path).identity or None for path in inner[:-1]
        ]:
            break  # A link has led back up.
        is_other_split = split is not None and any(map(splits.kind_of, here.folders))
        if len(paths) == 1 and not is_other_split and is_wrapper and is_wrapper(paths[0]):
            inner.append(paths[0])
        elif name := _only_image_folder(scan, top) or (
            "" if is_other_split else _only_folder(place, scan, top, bool(outer))
        ):
            inner.append(posixpath.join(top, name))
        else:
            break
    return Descent(outer, inner)


def _only_folder(place: str, scan: Scan, top: str, is_in_split: bool) -> str:
    """Returns the one folder in `top`, if it is plainly no class."""
    if len(scan(top).folders) != 1:
        return ""
    inside = scan(posixpath.join(top, name := scan(top).folders[0]))
    # Unpacking an archive into a folder of its own name leaves `train/train`.
    if name == posixpath.basename(top or posixpath.normpath(place)):
        return name if splits.word_in(name) or inside.folders else ""
    is_only_split = splits.kind_of(name) and inside.folders and not is_in_split
    return name if is_only_split or any(map(is_export, inside.label_files)) else ""


def is_export(name: str) -> bool:
    """Tells whether a file has the name that Hugging Face or Roboflow gives its labels."""
    return name.lower() in (
        "metadata.csv",
        "metadata.jsonl",
        "_classes.csv",
        "_annotations.coco.json",
    )


def _only_image_folder(scan: Scan, top: str) -> str:
    if not any(map(holds_images, folders := scan(top).folders)):
        return ""
    filled = [name for name in folders if _has_images(scan, top, name)]
    filled = [name for name in filled if not holds_annotations(name)]
    return filled[0] if len(filled) == 1 and holds_images(filled[0]) else ""


def class_folders(scan: Scan, top: str, with_empty: bool = False) -> list[str]:
    """Returns the names of the class folders in `top`, or none if no such folder has images."""
    names = [n for n in scan(top).folders if not holds_images(n) and not holds_annotations(n)]
    filled = (name for name in names if _has_images(scan, top, name))
    return (names if any(filled) else []) if with_empty else list(filled)


def classes_of_split(split: str, scan: Scan, top: str, options: TreeOptions) -> list[str]:
    """Returns the classes in `top` that another split adds to the class map."""
    return class_folders(scan, top, _keeps_empty_classes(split, options))


def _keeps_empty_classes(split: str, options: TreeOptions) -> bool:
    """An empty class of the training split keeps its label, except in timm's numbering."""
    return splits.kind_in(split) == "train" and options.numbered != "natural"


def split_folders(scan: Scan, descent: Descent) -> Splits[str]:
    """Returns the paths of the other splits in the tree, if a split was entered."""
    if not descent.outer:
        return Splits()
    parent, own = descent.outer[-1], posixpath.basename(descent.inner[0])
    folders = scan(parent).folders
    others = splits.companions(own, folders) or splits.among(folders)
    return Splits(own, {name: posixpath.join(parent, name) for name in others if name != own})


def check_split(place: str, scan: Scan, descent: Descent, options: TreeOptions) -> None:
    """Raises if the split that was asked for is absent, or if one has to be asked for."""
    folders = scan(top := descent.top).folders
    if options.split is not None and not descent.outer:
        splits.pick(place, options.split, folders)
    if descent.outer or any(map(options.is_class, folders)):
        return
    # "train" is also a vehicle, so one such name among others is not enough.
    if len(named := splits.among(folders)) > 1:
        others = (name for name in folders if name not in named and not holds_annotations(name))
        are_all = not any(_has_images(scan, top, name) for name in others)
        kinds = dict(zip(map(splits.kind_in, named), named, strict=True))
        is_nested = "train" in kinds and bool(scan(posixpath.join(top, kinds["train"])).folders)
        if are_all or is_nested or {"train", "val"} <= kinds.keys():
            classes = f", or classes={named if are_all else '[...]'} if they are classes"
            raise splits.needed(place, named, classes if are_all or not is_nested else "")


def lay_out(
    place: str, scan: Scan, descent: Descent, options: TreeOptions, other_splits: OtherSplits
) -> Layout:
    """Lists the folders that have images, in ImageFolder's order, and gives each its label."""
    check_split(place, scan, descent, options)
    _check_annotation_folders(place, scan, descent.inner, options)
    here = scan(top := descent.top)
    place = posixpath.join(place, top) if top else place
    names = [name for name in here.folders if options.is_class(name) or not holds_annotations(name)]
    walked = {name: sorted(walk(scan, top, name, {here.identity})) for name in names}
    seen = [here, *(scan(path) for paths in walked.values() for path in paths)]
    _check_nested_annotation_folders(place, scan, top, walked, options)
    filled = {
        name: [path for path in paths if scan(path).images and not _is_annotation(top, path)]
        for name, paths in walked.items()
    }
    filled = {name: paths for name, paths in filled.items() if paths or not holds_images(name)}
    inside = [path for paths in filled.values() for path in paths]
    if not inside and not here.images:
        raise NoImagesError(f"{printable(place)}: expected {EXPECTED}; found {_summary(seen)}")
    hidden = sum(directory.hidden for directory in seen)
    if not inside or options.labels == "none":
        return Layout(top, [], [(path, -1) for path in [top] * bool(here.images) + inside], hidden)
    _check_no_splits_inside(place, scan, top, list(filled), options)
    _check_loose_images(place, here, sum(scan(path).images for path in inside), options)
    classes, labels = _class_map(place, filled, options, other_splits)
    _check_folders_are_classes(place, top, filled, classes, options)
    folders = [(path, labels[name]) for name, paths in filled.items() for path in paths]
    return Layout(top, classes, folders, hidden)


def _check_annotation_folders(
    place: str, scan: Scan, levels: list[str], options: TreeOptions
) -> None:
    if options.labels is None and options.classes is None:
        for level in levels:
            for name in filter(holds_annotations, scan(level).folders):
                raise unread_labels(place, posixpath.join(level, name, ""), may_be_class=True)


def unread_labels(place: object, name: str, may_be_class: bool = False) -> ChoiceNeeded:
    """Returns the error for labels that lie beside the images in a form that is not read."""
    return ChoiceNeeded(
        f"{printable(place)}: {printable(name)} seems to hold labels, in a form that stoker does "
        "not read from here. Open a file list or a COCO file that has them, or a folder with just "
        "one set of images and masks, whose names images= and masks= can give; or pass "
        "labels='folders' to label the images by their folders, or labels='none' for no labels"
        + "; or name it in classes= if it is a class"
        * may_be_class
    )


def _is_annotation(top: str, path: str) -> bool:
    """Tells whether a folder within a class is one like `masks`, whose images are no samples."""
    return any(map(holds_annotations, path[len(top) :].strip("/").split("/")[1:]))


def _check_nested_annotation_folders(
    place: str, scan: Scan, top: str, walked: dict[str, list[str]], options: TreeOptions
) -> None:
    for path in (path for paths in walked.values() for path in paths[1:]):
        if options.labels is None and _is_annotation(top, path):
            is_paired = any(map(holds_images, scan(posixpath.dirname(path)).folders))
            if is_paired or scan(path).images:
                raise unread_labels(place, path[len(top) :].strip("/") + "/")


def _check_no_splits_inside(
    place: str, scan: Scan, top: str, classes: list[str], options: TreeOptions
) -> None:
    """Reading `cat/train` and `cat/test` as one class would join the splits."""
    inside = (splits.among(scan(posixpath.join(top, name)).folders) for name in classes)
    if options.labels is None and len(classes) > 1 and all(inside):
        raise ChoiceNeeded(
            f"{printable(place)}: each of {some_of(classes)} holds splits, so they may be no "
            "classes; open one of them, or pass labels='folders' to join the splits in each"
        )


def _check_loose_images(place: str, here: Directory, inside: int, options: TreeOptions) -> None:
    """Images beside the class folders have no class, so they are no samples, as in ImageFolder."""
    if here.images >= max(inside, 2) and options.labels is None and options.classes is None:
        raise ChoiceNeeded(
            f"{printable(place)} has {here.images:,} images of its own, and {inside:,} in the "
            f"folders {some_of(here.folders)}; pass labels='none' to read them all without labels, "
            "or labels='folders' to read only the folders, as classes"
        )
    warn_of(place, "images outside the class folders are left out", here.examples, here.images)


def _check_folders_are_classes(
    place: str, top: str, filled: dict[str, list[str]], classes: list[str], options: TreeOptions
) -> None:
    unnamed = {n: paths for n, paths in filled.items() if paths and not options.is_class(n)}
    for name, paths in unnamed.items():
        is_nested = paths != [own := posixpath.join(top, name)]
        if holds_images(name):
            raise ChoiceNeeded(
                f"{printable(place)}: {printable(name)}/ is not taken for a class, and lies beside "
                f"{some_of(sorted(filled.keys() - {name}))}; open one of the folders, or pass "
                "labels='none' to read them all without labels, or classes= if they are classes"
            )
        if len(classes) == 1 and len(paths) > 1 and own not in paths and options.labels is None:
            way = f"pass split={name!r}" if splits.word_in(name) else "open that folder"
            raise ChoiceNeeded(
                f"{printable(place)}: {printable(name)}/ would be the only class; {way} to use the "
                f"folders inside it, or pass classes={[name]} if it is a class"
            )
        if is_nested and options.numbered == "natural":
            raise ChoiceNeeded(
                f"{printable(place)}: timm takes the innermost folders for the classes, and "
                f"{printable(name)}/ has folders inside it; pass the dataset from timm's "
                "create_dataset for that, or from stoker.open for the outermost ones"
            )


def _class_map(
    place: str, filled: dict[str, list[str]], options: TreeOptions, other_splits: OtherSplits
) -> tuple[list[str], dict[str, int]]:
    """Returns the names of all classes, and the label of each folder that has images."""
    present = [name for name, paths in filled.items() if paths]
    if options.classes is not None:
        names, labels = labels_for(place, present, options.classes)
        return names, dict(zip(present, labels, strict=True))
    others = other_splits()
    if options.numbered is True:
        if words := [name for name in present if not _is_number(name)]:
            raise ChoiceNeeded(
                f"{printable(place)}: these folders are no numbers: {some_of(words)}"
            )
        every = [*present, *filled, *shared(place, [], others, lambda read: read())]
        numbers = as_map({name: int(name) for name in every if _is_number(name)})
        return names_of(numbers), numbers
    own = present
    if _keeps_empty_classes(others.own if others.others else "train", options):
        own = list(filled)
        warn_of(place, "classes have no images", sorted({*own} - {*present}))
    names = shared(place, own, others, lambda read: read())
    if options.numbered == "natural":
        names.sort(key=lambda name: natural_order(name.lower()))
    elif options.numbered is None and all(map(_DECIMAL.fullmatch, names)):
        _check_numeric_order(place, names)
    return names, {name: label for label, name in enumerate(names)}


def _check_numeric_order(place: str, names: list[str]) -> None:
    for label, (name, expected) in enumerate(zip(names, sorted(names, key=float), strict=True)):
        if name != expected:
            raise NumberedFolders(
                f"{printable(place)}: the class folders are numbers, and sorted as text, folder "
                f"{name} would get label {label}; pass numbered=True to make each number its "
                "label, or numbered=False for torchvision's labels"
            )


def _is_number(name: str) -> bool:
    return name.isascii() and name.isdigit()


def walk(scan: Scan, parent: str, name: str, above: set[str]) -> Iterator[str]:
    """Yields a folder and all below it. Links are followed, except those that lead back up."""
    directory = scan(path := posixpath.join(parent, name))
    if not directory.identity or directory.identity not in above:
        yield path
        for inner in directory.folders:
            yield from walk(scan, path, inner, above | {directory.identity})


def _has_images(scan: Scan, top: str, name: str) -> bool:
    return any(scan(path).images for path in walk(scan, top, name, {scan(top).identity}))


def _summary(seen: list[Directory]) -> str:
    other_files = sum((Counter(directory.other_files) for directory in seen), Counter[str]())
    parts = [f"{len(seen) - 1} folder(s) without images"] if len(seen) > 1 else []
    for kind, count in other_files.most_common(5):
        parts.append(f"{count} {printable(kind) or 'extensionless'} file(s)")
    if hidden := sum(directory.hidden for directory in seen):
        parts.append(f"{hidden} hidden item(s)")
    return ", ".join(parts) or "an empty folder"

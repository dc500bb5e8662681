"""A folder of class folders, a flat folder of images, or a folder that has a label file."""

import inspect
import os
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import cache, partial, wraps
from typing import Any

import numpy as np

from stoker._base.errors import ChoiceNeeded, DataError, NoImagesError, SeveralSplits, printable
from stoker._sources import splits
from stoker._sources.classes import Classes, shared
from stoker._sources.containers.archive_storage import ArchiveStorage
from stoker._sources.containers.container import Container
from stoker._sources.folders import label_files, layout, trees
from stoker._sources.folders.file_tree import (
    ArchiveTree,
    FileTree,
    Folders,
    ListedOnDemand,
    LocalTree,
    RemoteTree,
    tree_at,
)
from stoker._sources.folders.label_files import LabelFile
from stoker._sources.folders.layout import (
    Descent,
    Extensions,
    LabelSource,
    Layout,
    Numbered,
    TreeOptions,
)
from stoker._sources.folders.listing import Names
from stoker._sources.formats import annotated_trees, coco, file_list
from stoker._sources.splits import Splits
from stoker._sources.stored import FilePath, FileSource, StoredDataset
from stoker._storage.location import Location
from stoker._storage.missing import nothing_at
from stoker._storage.remote import RemoteStorage

_READERS: dict[str, Callable[..., Any]] = {"list": file_list.open, "coco": coco.open}


class Folder(FileSource, StoredDataset):
    """Local class folders, in the sample order of torchvision's ImageFolder.

    A flat folder has no classes, and every label is -1.
    """

    def __init__(self, root: str, names_in: Callable[[str], Names], found: Layout) -> None:
        self.root = os.path.join(root, found.top) if found.top else root
        self.classes = found.classes
        self.hidden = found.hidden  # how many files and folders were ignored
        self._remark = found.remark()
        paths = [path for path, _ in found.folders]
        self._prefixes = [os.fsencode(os.path.join(root, path, "")) for path in paths]
        self._labels = [label for _, label in found.folders]
        self._names = list(map(names_in, paths))
        self._firsts = np.cumsum([0, *(len(names.ends) for names in self._names)])

    def __len__(self) -> int:
        return int(self._firsts[-1])

    def locate(self, rows: Sequence[int]) -> tuple[list[FilePath], list[Any]]:
        folders = np.searchsorted(self._firsts, rows, side="right") - 1
        pairs = zip(folders.tolist(), (rows - self._firsts[folders]).tolist(), strict=True)
        paths: list[FilePath] = [self._prefixes[f] + self._names[f].at(row) for f, row in pairs]
        return paths, [self._labels[folder] for folder in folders.tolist()]

    def remark(self) -> str:
        return self._remark


def detect(location: Location) -> bool:
    return location.is_folder and location.members is None


def open(
    location: Location,
    *,
    split: str | None = None,
    classes: Classes | None = None,
    numbered: Numbered = None,
    labels: LabelSource = None,
    extensions: Extensions = None,
    **reader_options: Any,
) -> Any:
    """Opens class folders, a flat folder of images, or a folder that has a label file.

    Class folders have the sample order of `ImageFolder`. A flat folder has no classes, and every
    label is -1. Names that start with a dot, and `__MACOSX`, are ignored, and links are followed
    unless they lead back up. An empty class of the training split keeps its label, with a warning.
    Images beside the class folders are not samples, and a warning names them; if there are as many
    as inside, and more than one, it is an error. A folder called `images` is never a class, and if
    all the images are in it, it is read in place of its parent.

    A folder is read through its label file if it has one of these: Hugging Face's `metadata.csv` or
    `metadata.jsonl`, Roboflow's `_classes.csv`, Tiny ImageNet's `val_annotations.txt`, a COCO file
    in the folder or in `annotations/`, or, without class folders, a list such as `labels.csv` or
    `train.csv` that names the images. A folder that has masks, VOC's XML files or YOLO's labels,
    and no COCO file, is opened in that format. Labels that lie beside the images in a form that no
    format reads are an error. So is a list that gives different labels to the images of one class
    folder.

    The listing of a tree of 1,000 images or more is saved, and reopening it reads only the folders
    that have changed. Where folder times cannot be trusted, as on FUSE, FAT and NTFS, the tree is
    read every time.

    Args:
        split: The split to read.
        classes: The class names in the order of their labels, or the label of each name. These
            folders are then classes, whatever their names.
        numbered: Needed if the folders' order as text is not their order as numbers. True makes
            each folder's number its label, as ImageNetV2 needs. False sorts them as text, as
            torchvision does. "natural" sorts them as timm does, ignoring case and empty folders.
        labels: "folders" labels the images by their class folders, and ignores label files and
            annotation folders. "none" reads all images outside those folders, with the label -1.
        extensions: The extensions to take. By default they are `ImageFolder`'s, and `.avif`,
            `.gif`, `.heic`, `.jfif`, `.jp2`, `.jpe`, `.mpo` and `.pbm`.
        **reader_options: Those of the label file's format.
    """
    if not detect(location):
        expected = f"expected a folder of {layout.EXPECTED}"
        if not location.entry:
            raise nothing_at(location.path, expected)
        found = "files" if location.members else "a file"
        raise NoImagesError(f"{printable(location)}: {expected}; found {found}")
    options, place = TreeOptions(split, classes, numbered, labels, extensions), str(location)
    tree = tree_at(location, split)
    if (source := _through_labels(tree, options, reader_options)) is not None:
        return source
    check_options(location, reader_options, "folder")
    descent = layout.descend(place, tree.scan, options)
    others = partial(_other_splits, tree, descent, options, reader_options)
    arranged = layout.lay_out(place, tree.scan, descent, options, others)
    files = label_files.Files(location, tree.images_in)
    label_files.check_none_is_ignored(place, tree.scan, descent, arranged, options, files)
    return _class_folders(tree, arranged, options)


@wraps(file_list.open)
def open_list(location: Location, **options: Any) -> Any:
    source = file_list.open(location, **options)
    if options.get("classes") is None and not all(map(str.isdigit, source.classes)):
        names = _shared_with_training_folder(location, source.classes)
        if names != source.classes:
            options["classes"] = names
            return file_list.open(location, **options)
    return source


def _shared_with_training_folder(file: Location, own: list[str]) -> list[str]:
    """Returns the classes for a list such as `val.csv`, if training has class folders instead."""
    stem = os.path.splitext(file.name)[0]
    if splits.kind_in(stem) in (None, "train"):
        return own
    if "train" in map(splits.kind_in, splits.siblings(file).others):
        return own
    with splits.unless_out_of_reach():
        folders = [child.name for child in file.parent.children() if splits.word_in(child.name)]
        for name in splits.companions(stem, folders):
            if splits.kind_in(name) == "train" and (folder := file.parent / name).is_folder:
                scan, options = _tree_of_split(name, folder).scan, TreeOptions()
                top = layout.descend(name, scan, options).top
                trained = layout.classes_of_split(name, scan, top, options)
                if not set(trained).isdisjoint(own):
                    return trained + [name for name in own if name not in trained]
    return own


def read_label_file_in(
    archive: ArchiveStorage, options: TreeOptions, reader_options: dict[str, Any]
) -> Any | None:
    """Opens an archive through its labels, or returns None if it has only class folders."""
    return _through_labels(tree_at(archive.root), options, reader_options)


def files_in(archive: ArchiveStorage) -> label_files.Files:
    return label_files.Files(archive.root, archive.members(archive.root.path).images_in)


def check_options(location: Location, given: dict[str, Any], format: str, *own: str) -> None:
    """Raises for an option that neither class folders nor that format of label file take."""
    known = ["split", "classes", "numbered", "labels", "extensions", *own]
    known += list(inspect.signature(_READERS[format]).parameters)[1:] if format in _READERS else []
    if unknown := [name for name in given if name not in known]:
        raise TypeError(
            f"{printable(location)} has the format {format!r}, which has no option "
            f"{unknown[0]!r}; it takes {', '.join(dict.fromkeys(known))}"
        )


def _through_labels(tree: FileTree, options: TreeOptions, given: dict[str, Any]) -> Any | None:
    """Opens a tree through a file for each image, or through one that lists all labels.

    `given` has a "format" if the user has named one of the first kind. Such trees often have lists
    of splits or of other facts too, so only a COCO file comes before them.
    """
    if "format" in given:
        others = {name: value for name, value in given.items() if name != "format"}
        return annotated_trees.open_as(tree, [given["format"]], options, others)
    formats = annotated_trees.formats_of(tree, options, given)
    is_named = any(isinstance(given.get(name), str) for name in ("masks", "targets", "annotations"))
    if formats and (is_named or not _has_coco_file(tree, options)):
        return annotated_trees.open_as(tree, formats, options, given)
    return _through_label_file(tree, options, given)


def _has_coco_file(tree: FileTree, options: TreeOptions) -> bool:
    try:
        descent = layout.descend(str(tree.root), tree.scan, options, is_wrapper=tree.is_wrapper)
    except ChoiceNeeded:  # The split has several folders, such as train_images and train_masks.
        descent = Descent([], [""])
    levels = descent.outer + descent.inner
    return any(label_files.coco_files_in(tree.root, tree.scan, level) for level in levels)


def _through_label_file(
    tree: FileTree, options: TreeOptions, reader_options: dict[str, Any]
) -> Any | None:
    if isinstance(tree, ArchiveTree) and not any(
        each.label_files for each in tree.members.directories.values()
    ):
        return None
    descent = layout.descend(str(tree.root), tree.scan, options, is_wrapper=tree.is_wrapper)
    classes, keypoints = options.classes, bool(reader_options.get("keypoints"))
    file = label_files.find(tree.root, tree.scan, tree.images_in, descent, options, keypoints)
    if file is None:
        return None
    options.check_no_folders_needed(file.location)
    check_options(tree.root, reader_options, file.format)
    source = _read(file, reader_options | {"classes": classes})
    if file.format == "coco" or classes is not None or all(map(str.isdigit, source.classes)):
        return source
    # The list's reader knows of other lists. Other splits may have class folders instead.
    others = _other_splits(tree, descent, options, None)
    if any(read() for read in others.others.values()):
        names = shared(file.location, source.classes, others, lambda read: read())
        if names != source.classes:
            return _read(file, reader_options | {"classes": names})
    return source


def _read(file: LabelFile, options: dict[str, Any]) -> Any:
    implied = file.options
    if "target" in options:  # What an exporter's file needs applies to its usual target only.
        implied = {name: value for name, value in implied.items() if name != "multi_label"}
    try:
        source = _READERS[file.format](file.location, **implied | options)
    except DataError as error:
        if not isinstance(error, SeveralSplits):
            error.args = (f"{error} (labels='folders' or labels='none' would ignore this file)",)
        raise
    return source.within(file.within) if file.within else source


def _other_splits(
    tree: Folders, descent: Descent, options: TreeOptions, list_options: dict[str, Any] | None
) -> Splits[Callable[[], list[str]]]:
    """Finds the other splits, in the tree or beside it.

    Those that have a list of labels are read with `list_options`, or are skipped if it is None.
    """
    options = replace(options, split=None)

    def classes_in(split: str, make: Callable[[], Folders], start: str) -> list[str]:
        other = make()
        way = layout.descend(split, other.scan, options, start, other.is_wrapper)
        file = label_files.find(other.root, other.scan, other.images_in, way, options)
        if file is None:
            return layout.classes_of_split(split, other.scan, way.top, options)
        if file.format == "coco" or list_options is None:
            return []
        return [name for name in _read(file, list_options).classes if not name.isdigit()]

    readers: dict[str, Callable[[], list[str]]] = {}
    if descent.outer:
        inside = layout.split_folders(tree.scan, descent)
        for name, path in inside.others.items():
            readers[name] = cache(partial(classes_in, name, lambda: tree, path))
        return Splits(inside.own, readers)
    for name, other in (beside := splits.siblings(tree.root)).others.items():
        make = partial(_tree_of_split, name, other)
        readers[name] = cache(partial(classes_in, name, make, ""))
    return Splits(beside.own, readers)


def _tree_of_split(split: str, location: Location) -> Folders:
    if isinstance(location.storage, RemoteStorage) and splits.kind_in(split) == "train":
        return ListedOnDemand(location)
    return tree_at(location)


def _class_folders(tree: FileTree, found: Layout, options: TreeOptions) -> Folder | Container:
    if isinstance(tree, RemoteTree):
        rows, labels, _ = trees.samples_of(tree.index, found).wanted(
            options, lambda rows: [tree.entries[row].name for row in rows]
        )
        top = tree.root / found.top if found.top else tree.root
        contents = tree.contents_below(found.top, rows.tolist())
        return Container(top, contents, labels, found.classes, remark=found.remark())
    assert isinstance(tree, LocalTree)

    def names_in(folder: str) -> Names:
        if options.extensions is None:
            return tree.lister.names(folder)
        return Names.of(filter(options.is_wanted, tree.images_in(folder)))

    tree.lister.save()
    return Folder(tree.root.path, names_in, found)

"""YOLO's layout: a text file of objects for each image, and `data.yaml` for splits and names."""

import os
import posixpath
import re
from collections.abc import Iterator
from functools import cache
from itertools import groupby
from posixpath import dirname, join
from typing import Any, NamedTuple

from stoker._base.errors import ChoiceNeeded, NoImagesError, printable, reading, some_of, unreadable
from stoker._sources import splits
from stoker._sources.annotated import label_tables
from stoker._sources.annotated.folders import TEXT_FILES, FolderPair, Search, folders_below
from stoker._sources.annotated.pairing import Pairing
from stoker._sources.annotated.samples import Images, images_of, lines_of, text_of
from stoker._sources.annotated.sources import AnnotatedSource, Description, source_of
from stoker._sources.classes import MAX_LABEL, Classes, with_classes
from stoker._sources.folders.file_tree import FileTree, LocalTree
from stoker._sources.folders.layout import Extensions, TreeOptions
from stoker._sources.formats import yolo_rows
from stoker._sources.formats.yolo_rows import KeyPointShape
from stoker._storage.location import Location

NAME_FILES = ("classes.txt", "obj.names", "classes.names", "_darknet.labels")
_YAML_ENDINGS = (".yaml", ".yml")
_SPLIT_KEYS = ("train", "val", "valid", "validation", "minival", "test")
_NOTHING = ("", "null", "~", "None")


class _Config(NamedTuple):
    """A `data.yaml`. Every value in it is text, so that a class called `no` or `007` stays so."""

    path: str
    place: str
    values: dict[str, Any]


def detect(location: Location) -> bool:
    return location.name.lower().endswith(_YAML_ENDINGS) and location.is_file


def has_config_and_labels(tree: FileTree) -> bool:
    """Whether `data.yaml` names the splits, which may then be in folders of any names."""

    def has_labels(folder: str) -> bool:
        here = tree.scan(folder)
        is_apart = "labels" in folder.split("/") and ".txt" in here.other_files
        return is_apart or here.sidecar.lower().endswith(".txt")

    return (
        ".yaml" in tree.scan("").other_files
        and "data.yaml" in tree.files_in("", ".yaml")
        and _has_key(tree, "data.yaml", "train")
        and any(map(has_labels, folders_below(tree, "")))
    )


def open(
    tree: FileTree,
    *,
    split: str | None = None,
    classes: Classes | None = None,
    config: str | None = None,
    images: str | None = None,
    annotations: str | None = None,
    masks: bool | None = None,
    keypoints: bool | tuple[int, int] = False,
    extensions: Extensions = None,
) -> AnnotatedSource:
    """Opens data in YOLO's layout, from its folder or from its `data.yaml`.

    Each split in `data.yaml` is a folder, a text file that lists images, or a list of these. Paths
    that were written on another machine are looked for beside the file. Its `download` script is
    never run. Without that file, the splits are found as for masks, and `classes.txt` or
    `obj.names` gives the names. An image's label file is in `labels` if the image is in `images`,
    or else beside it. An image without one has no objects.

    A target is a dict with COCO's keys. The boxes are in pixels, the labels are the numbers in the
    files, which count from 0, and `image_id` is the sample's index. A row that is a polygon or an
    oriented box gives the upright box around it. Images are turned upright by their EXIF data, as
    Ultralytics does. A row that cannot be read is an error that names its file and line.

    Args:
        split: The split to read.
        classes: The class names in the order of their labels, or the label of each name.
        config: The name of the YAML file, if there are several.
        images: The name of the images' folder, in place of the splits in `data.yaml`.
        annotations: The name of the label files' folder, likewise.
        masks: True adds `masks`, drawn from the polygons. Without `data.yaml`, long rows that all
            have one length could be polygons or keypoints, and True or False says that they are
            polygons.
        keypoints: True adds `keypoints` and `visibility`, by the `kpt_shape` in `data.yaml`. It may
            also be that shape, such as (17, 3). A flip does not swap left and right keypoints.
        extensions: The extensions of the images to take.
    """
    from stoker._base.fields import Boxes, Fields, KeyPoints, Masks

    search = Search(tree, TEXT_FILES, split, images, annotations)
    found_config = _config(search, config)
    found = None
    if found_config and not (images or annotations):
        found = _configured_images(tree, found_config, split, extensions, is_named=bool(config))
    found = found or images_of(tree, search.folder_pairs(), split, extensions)
    paths, files = Pairing(tree, TEXT_FILES, is_optional=True).pairs(found)
    if not any(files):
        raise NoImagesError(
            f"{printable(tree.place(found[0].annotations))} has no label file for "
            f"{printable(tree.place(paths[0]))}, nor for any other image; labels='none' opens a "
            "folder of images without labels"
        )
    shape = _keypoint_shape(found_config, keypoints)
    own = _class_names(found_config) if found_config else _listed_names(tree, found[0])
    table = label_tables.parsed(tree, "yolo", files, yolo_rows.parse)
    rows = yolo_rows.Rows(table, lambda image: tree.place(files[image]))
    if not (shape or found_config or masks is not None):
        rows.check_they_are_no_keypoints()
    labels, names = with_classes(tree.place(""), rows.labels(len(own)), own, classes)
    column = rows.boxes(labels, shape, bool(masks), bool(keypoints))
    fields = Fields.of(boxes=Boxes)
    fields |= Fields.of(masks=Masks) if masks else Fields()
    fields |= Fields.of(keypoints=KeyPoints) if keypoints else Fields()
    description = Description("yolo", names, fields, "with boxes from YOLO's labels", True)
    return source_of(tree, paths, column, description)


def _config(search: Search, name: str | None) -> _Config | None:
    tree = search.tree
    if name is not None:
        return _read_config(name, tree.root / name)
    level = search.first_level()
    for folder in _upwards(level[0] if level else search.first_folder_of_images()):
        paths = [join(folder, each) for each in tree.files_in(folder, _YAML_ENDINGS)]
        paths = [path for path in paths if posixpath.basename(path) == "data.yaml"] or paths
        paths = [path for path in paths if _has_key(tree, path, "names|nc")]
        if len(paths) > 1:
            raise ChoiceNeeded(
                f"{printable(tree.place(''))} has several YAML files; pass config= one of "
                f"{some_of(paths)}"
            )
        if paths:
            return _read_config(paths[0], tree.root / paths[0])
    with splits.unless_out_of_reach():  # One split's folder has been opened.
        if splits.word_in(tree.root.name) and (file := tree.root.parent / "data.yaml").is_file:
            outer = _read_config("", file)
            values = {key: value for key, value in outer.values.items() if key not in _SPLIT_KEYS}
            return outer._replace(values=values)
    return None


def _has_key(tree: FileTree, path: str, keys: str) -> bool:
    """Looks without parsing, since a file of another program need not be readable."""
    return any(re.match(rf"[^\w#]*({keys})\W*:", line) for line in lines_of(tree, path))


def _read_config(path: str, file: Location) -> _Config:
    import yaml

    with reading(file):
        # This loader makes nothing but text, lists and dicts, whatever tags the file has.
        try:
            values = yaml.load(text_of(file.read()), yaml.BaseLoader)
        except yaml.MarkedYAMLError as error:
            line = error.problem_mark.line + 1 if error.problem_mark else 1
            raise ValueError(f"line {line} is not YAML: {error.problem}") from None
        if not (isinstance(values, dict) and values.keys() & {"names", "nc", *_SPLIT_KEYS}):
            raise ValueError("expected YOLO's keys, such as train, val and names; found none")
    return _Config(path, str(file), {k: v for k, v in values.items() if v not in _NOTHING})


def _upwards(folder: str) -> Iterator[str]:
    yield folder
    while folder:
        yield (folder := dirname(folder))


def _class_names(config: _Config) -> list[str]:
    names = config.values.get("names", {})
    if isinstance(names, list):
        names = dict(zip(map(str, range(len(names))), names, strict=True))
    count = config.values.get("nc", "0")
    if not (
        isinstance(names, dict)
        and all(map(_is_label, [count, *names]))
        and all(isinstance(name, str) for name in names.values())
    ):
        why = "its names must be a list or be numbered from 0, and its nc must be their count"
        raise unreadable(config.place, why)
    named = {int(label): name for label, name in names.items()}
    count = max(named) + 1 if named else int(count)
    return [named.get(label, str(label)) for label in range(count)]


def _is_label(text: Any) -> bool:
    return isinstance(text, str) and text.isdecimal() and len(text) < 9 and int(text) < MAX_LABEL


def _listed_names(tree: FileTree, images: Images) -> list[str]:
    for folder in filter(tree.has_folder, _upwards(images.annotations)):
        for name in tree.files_in(folder, NAME_FILES):
            if name.lower() in NAME_FILES:
                text = "\n".join(lines_of(tree, join(folder, name))).rstrip()
                return [line.strip() for line in text.splitlines()]
    return []


def _keypoint_shape(config: _Config | None, asked: bool | tuple[int, int]) -> KeyPointShape | None:
    given = config.values.get("kpt_shape") if config else None
    given = given if isinstance(asked, bool) else asked
    if given is None and asked:
        raise ChoiceNeeded(
            "keypoints=True needs a data.yaml that has a kpt_shape; pass that shape instead, as in "
            "keypoints=(17, 3)"
        )
    match given:
        case None:
            return None
        case [int() | str() as count, 2 | 3 | "2" | "3" as depth] if _is_label(str(count)):
            return KeyPointShape(int(count), int(depth))
    what = f"{config.place}: kpt_shape" if config and isinstance(asked, bool) else "keypoints"
    raise ChoiceNeeded(f"{printable(what)} must be a number of points, and 2 or 3 values for each")


def _configured_images(
    tree: FileTree, config: _Config, split: str | None, extensions: Extensions, is_named: bool
) -> list[Images] | None:
    """Returns a split's images, or None if none of the file's paths leads anywhere.

    If the user has opened the folder, what lies in it comes before the file's `path`.
    """
    beside, path = dirname(config.path), config.values.get("path")
    bases = [beside]
    if isinstance(path, str):
        there = [join(beside, above, path.replace("\\", "/")) for above in ("", "datasets", "..")]
        bases = [*there, beside] if is_named else [beside, *there]
    entries = {key: _entries(config, key) for key in _SPLIT_KEYS if key in config.values}
    found = {key: [_find(tree, bases, each) for each in own] for key, own in entries.items()}
    if not (present := [key for key, paths in found.items() if any(p is not None for p in paths)]):
        if not (is_named and entries):
            return None
        present = list(entries)
    # Small datasets often give one folder as both train and val.
    if split is None and any(entries[key] != entries[present[0]] for key in present):
        raise splits.needed(config.place, present)
    key = present[0] if split is None else splits.pick(config.place, split, list(entries))
    images = []
    for entry, place in zip(entries[key], found[key], strict=True):
        if place is None:
            raise NoImagesError(
                f"{printable(config.place)}: its {key} is {printable(entry)}, and nothing is there"
            )
        if tree.has_folder(place):
            images += images_of(tree, [FolderPair("", place, place, True)], None, extensions)
        else:
            images += _listed_images(tree, place, [dirname(place), *bases], extensions)
    return [each._replace(annotations=_labels_folder(tree, each.folder)) for each in images]


def _entries(config: _Config, key: str) -> list[str]:
    value = config.values[key]
    entries = value if isinstance(value, list) else [value]
    if not all(isinstance(entry, str) for entry in entries):
        raise unreadable(config.place, f"its {key} must be a path or a list of paths")
    return entries


def _find(tree: FileTree, bases: list[str], path: str) -> str | None:
    """Returns where a folder or a list is, as a path in the tree.

    Roboflow writes `../train/images` for `train/images`, and others the paths of the machine that
    they ran on. So leading folders are dropped, as long as the name of the split stays.
    """
    parts = path.replace("\\", "/").split("/")
    tails = ["/".join(parts[start:]) for start in range(len(parts))]
    tails = [tail for tail in tails if splits.word_in(tail) == splits.word_in(path)]
    tails = tails[:1] + list(filter(None, tails[1:]))
    if parts[0] == ".." and len(tails) > 1:  # Another export may lie in the folder above.
        tails[:2] = tails[1::-1]
    for place in (_in_tree(tree, join(base, tail)) for tail in tails for base in bases):
        if tree.has_folder(place):
            return place
        folder, name = posixpath.split(place)
        if tree.has_folder(folder) and name in tree.files_in(folder, ".txt"):
            return place
    return None


def _in_tree(tree: FileTree, path: str) -> str:
    if path.startswith("/") and isinstance(tree, LocalTree):
        path = posixpath.relpath(os.path.realpath(path), os.path.realpath(tree.root.path))
    return "" if (path := posixpath.normpath(path)) == "." else path


def _listed_images(
    tree: FileTree, path: str, bases: list[str], extensions: Extensions
) -> list[Images]:
    TreeOptions(extensions=extensions).check_no_folders_needed(tree.place(path))

    @cache
    def folder_and_names(listed: str) -> tuple[str, set[str]]:
        folder = _find(tree, bases, listed)
        return ("", set()) if folder is None else (folder, set(tree.images_in(folder)))

    found = []
    for number, line in enumerate(map(str.strip, lines_of(tree, path)), 1):
        if line and not line.startswith("#"):
            listed, name = posixpath.split(line.replace("\\", "/"))
            folder, names = folder_and_names(listed)
            if name not in names:
                why = f"line {number} names {printable(line)}, and there is no such image"
                raise unreadable(tree.place(path), why)
            found.append((folder, name))
    if not found:
        raise NoImagesError(f"{printable(tree.place(path))}: expected paths of images; found none")
    runs = groupby(found, key=lambda each: each[0])
    return [Images(folder, folder, [name for _, name in run]) for folder, run in runs]


def _labels_folder(tree: FileTree, images: str) -> str:
    """Puts `labels` in place of the last `images` in a path, unless the labels lie beside."""
    start, word, end = f"/{images}/".rpartition("/images/")
    labels = f"{start}/labels/{end}".strip("/")
    return labels if word and (tree.has_folder(labels) or not tree.scan(images).sidecar) else images

"""Pascal VOC's layout: lists of splits, masks, and an XML file of boxes for each image."""

import contextlib
import json
import math
import posixpath
import re
from array import array
from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import partial
from typing import Any, Literal
from xml.etree import ElementTree

import numpy as np
from defusedxml.ElementTree import fromstring

from stoker._base.errors import ChoiceNeeded, SeveralSplits, printable, reading, some_of
from stoker._sources import splits
from stoker._sources.annotated import label_tables
from stoker._sources.annotated.folders import MASKS, XML_FILES, FolderPair, Search
from stoker._sources.annotated.pairing import Pairing
from stoker._sources.annotated.samples import Images, images_of, lines_of, stem_of
from stoker._sources.annotated.sources import AnnotatedSource, Description, source_of
from stoker._sources.classes import Classes, labels_for, shared
from stoker._sources.folders.file_tree import FileTree, tree_at
from stoker._sources.folders.layout import Extensions
from stoker._sources.formats.masks import MaskLabels, first_in_colour, with_masks
from stoker._sources.splits import Splits
from stoker._storage.cache.tables import Table

Task = Literal["segmentation", "detection"]

# These folders have instances, or are pictures that labelme makes for people to look at.
OTHER_MASKS = (
    "SegmentationObject",
    "SegmentationObjectVisualization",
    "SegmentationClassVisualization",
)
_BACKGROUND = "__background__"
_CLASSES = (
    *(_BACKGROUND, "aeroplane", "bicycle", "bird", "boat", "bottle", "bus", "car", "cat", "chair"),
    *("cow", "diningtable", "dog", "horse", "motorbike", "person", "pottedplant", "sheep", "sofa"),
    *("train", "tvmonitor"),
)
_LIST_FOLDERS = {"segmentation": "ImageSets/Segmentation", "detection": "ImageSets/Main"}
_LABEL_MAP_ROW = re.compile(r"([^#:][^:]*):\s*(\d+)\s*,\s*(\d+)\s*,\s*(\d+)")
_DECLARED_ENCODING = re.compile(rb"""\s*<\?xml[^>]*encoding\s*=\s*["'](?!(?i:utf))([\w.-]+)""")
_CORNERS = ("xmin", "ymin", "xmax", "ymax")


def open(
    tree: FileTree,
    *,
    split: str | None = None,
    classes: Classes | None = None,
    task: Task | None = None,
    images: str | None = None,
    masks: str | None = None,
    annotations: str | None = None,
    mask_labels: MaskLabels | None = None,
    keep_unlabelled: bool = False,
    extensions: Extensions = None,
) -> AnnotatedSource:
    """Opens Pascal VOC, or data in its layout, for segmentation or for detection.

    The path is one year's folder, or a folder or an archive that holds only that. A split is a list
    in `ImageSets/Segmentation` or `ImageSets/Main`, whose order the samples have. Splits may also
    be folders, and the XML files may lie beside their images, as labelImg and Roboflow save them.

    For segmentation, a target is the mask in `SegmentationClass`, with 255 for pixels to ignore.
    CVAT's `labelmap.txt` gives the class names, and the label of each colour.

    For detection, a target is a dict with COCO's keys and `difficult`. The boxes are the numbers
    in the XML, as in torchvision, and `image_id` is the sample's index. Label 0 is the background.
    If all names are among VOC's 20, they have VOC's labels. Otherwise they are numbered from 1 in
    sorted order, those of the training split first. An XML file that declares entities is refused.

    Args:
        split: The split to read.
        classes: The class names in the order of their labels, or the label of each name.
        task: "segmentation" or "detection". It is needed if there are both masks and boxes.
        images: The name of the images' folder, if it has an unusual one.
        masks: The name of the masks' folder, such as "SegmentationObject" or
            "SegmentationClassAug".
        annotations: The name of the XML files' folder, if there are several.
        mask_labels: The label of each stored number or colour, as for any masks.
        keep_unlabelled: Takes an image without an XML file for one without objects.
        extensions: The extensions of the images to take.
    """
    if task not in (None, *_LIST_FOLDERS):
        raise ValueError(f"task must be 'segmentation' or 'detection', not {task!r}")
    if isinstance(masks, bool):
        task = "segmentation" if masks else "detection"
        raise TypeError(f"for VOC, masks= names a folder; pass task={task!r} instead")
    for_masks = Search(tree, MASKS, split, images, masks, OTHER_MASKS)
    for_boxes = Search(tree, XML_FILES, split, images, annotations)
    if task is None and (masks or mask_labels is not None or annotations or keep_unlabelled):
        task = "detection" if annotations or keep_unlabelled else "segmentation"
    if (task or _only_task(for_masks, for_boxes)) == "detection":
        return _with_boxes(for_boxes, classes, extensions, keep_unlabelled)
    level, found = _images(for_masks, "segmentation", extensions)
    paths, files = Pairing(tree, MASKS).pairs(found)
    names, colours = _mask_classes(tree, level)
    if mask_labels is None and colours and first_in_colour(tree, files):
        mask_labels = colours
    return with_masks(tree, "voc", paths, files, names if classes is None else classes, mask_labels)


def _only_task(for_masks: Search, for_boxes: Search) -> Task:
    level = for_masks.first_level()
    if not (level and for_masks.annotation_folders(*level)):
        return "detection"
    if for_boxes.annotation_folders(*level):
        raise ChoiceNeeded(
            f"{printable(for_masks.tree.place(level[0]))} has both masks and boxes; "
            "pass task='segmentation' or task='detection'"
        )
    return "segmentation"


def _images(search: Search, task: Task, extensions: Extensions) -> tuple[str, list[Images]]:
    """Returns the folder that holds the data, and the images of the split."""
    tree, pairs = search.tree, search.folder_pairs()
    if len(pairs) > 1:  # One year's test images are another's training images.
        years = some_of(pair.level for pair in pairs)
        raise ChoiceNeeded(
            f"{printable(tree.place(''))} holds several datasets; open one of {years}"
        )
    lists = _split_lists(tree, pairs[0], task)
    return pairs[0].level, images_of(tree, pairs, search.split, extensions, lists or None)


def _split_lists(tree: FileTree, pair: FolderPair, task: Task) -> dict[str, str]:
    """Returns the path of each split's list. `cat_train.txt` is no split beside `train.txt`."""
    if not tree.has_folder(folder := posixpath.join(pair.level, _LIST_FOLDERS[task])):
        return {}
    paths = {stem_of(name): f"{folder}/{name}" for name in tree.files_in(folder, ".txt")}
    return {
        split: path
        for split, path in paths.items()
        if "_" not in split or split.rpartition("_")[2] not in paths
    }


def _mask_classes(tree: FileTree, level: str) -> tuple[list[str], list[Any]]:
    """Returns the names of the labels, and their colours, as far as they are known."""
    files = tree.scan(level).label_files
    if "labelmap.txt" in files:
        lines = lines_of(tree, posixpath.join(level, "labelmap.txt"))
        rows = list(filter(None, map(_LABEL_MAP_ROW.match, lines)))
        return [row[1] for row in rows], [tuple(map(int, row.groups()[1:])) for row in rows]
    if "class_names.txt" in files:  # from labelme
        lines = lines_of(tree, posixpath.join(level, "class_names.txt"))
        return list(filter(None, map(str.strip, lines))), []
    is_voc = re.match(r"VOC20\d\d", posixpath.basename(level) or tree.root.name)
    return list(_CLASSES) if is_voc else [], []


def _with_boxes(
    search: Search, classes: Classes | None, extensions: Extensions, keep_unlabelled: bool
) -> AnnotatedSource:
    from stoker._base.fields import Boxes, Fields
    from stoker._sources.annotated.box_targets import PixelBoxes

    def read(search: Search, keep_unlabelled: bool) -> tuple[list[str], Table]:
        found = _images(search, "detection", extensions)[1]
        paths, files = Pairing(search.tree, XML_FILES, is_optional=keep_unlabelled).pairs(found)
        return paths, label_tables.parsed(search.tree, "voc", files, _parse)

    paths, table = read(search, keep_unlabelled)
    place = search.tree.place("")
    if classes is None:
        others = _other_splits(search)
        names = shared(place, table["names"], others, lambda other: read(other(), True)[1]["names"])
        names = [name for name in names if name != _BACKGROUND]
        classes = _CLASSES if set(names) <= set(_CLASSES) else [_BACKGROUND, *names]
    names, labels = labels_for(place, table["names"], classes)
    column = PixelBoxes(
        table["firsts"],
        np.array(labels, np.int64)[table["labels"]],
        table["corners"],
        table["sizes"],
        table["difficult"],
    )
    description = Description("voc", names, Fields.of(boxes=Boxes), "with boxes from VOC's XML")
    return source_of(search.tree, paths, column, description)


def _other_splits(search: Search) -> Splits[Callable[[], Search]]:
    """Finds the other splits, in the tree or beside it."""
    if search.split is None:
        beside = splits.siblings(search.tree.root)
        return beside.deferred(lambda root: replace(search, tree=tree_at(root)))
    names = [search.split]
    with contextlib.suppress(ChoiceNeeded):
        try:
            _images(replace(search, split=None), "detection", None)
        except SeveralSplits as error:
            names = error.names
    own = next(iter(splits.matching(search.split, names)), search.split)
    if "train" in map(splits.kind_in, names):  # It has nothing that the others lack.
        names = [name for name in names if splits.kind_in(name) != "trainval"]
    return Splits(own, {n: partial(replace, search, split=n) for n in names if n != own})


def _parse(files: Iterator[tuple[str, bytes]]) -> Table:
    numbers: dict[str, int] = {}  # of the class names, in the order in which they come
    firsts, sizes, labels, difficult = array("q", [0]), array("q"), array("q"), array("q")
    corners = array("f")
    for place, data in files:
        with reading(place):
            root = _root_of(data) if place else ElementTree.Element("annotation")
            size = [_side(root, "height"), _side(root, "width")]
            sizes.extend(size if all(size) else [0, 0])
            for number, item in enumerate(root.iterfind("object"), 1):
                if not (name := item.findtext("name", "").strip()):
                    raise ValueError(f"object {number} has no <name>")
                if "\ufffd" in name:
                    raise ValueError(f"the <name> of object {number} is not UTF-8; save it as that")
                corners.extend(_corners(item, number))
                labels.append(numbers.setdefault(name, len(numbers)))
                difficult.append(item.findtext("difficult", "").strip().lower() in ("1", "true"))
        firsts.append(len(labels))
    return {
        "names": list(numbers),
        "firsts": np.array(firsts, np.int64),
        "sizes": np.array(sizes, np.int64).reshape(-1, 2),
        "labels": np.array(labels, np.int64),
        "difficult": np.array(difficult, np.int64),
        "corners": np.array(corners, np.float32).reshape(-1, 4),
    }


def _root_of(data: bytes) -> ElementTree.Element:
    """Bytes that are no text do no harm in a path, where tools on Windows leave them."""
    declared = _DECLARED_ENCODING.match(data)
    text = data.decode(declared[1].decode() if declared else json.detect_encoding(data), "replace")
    root: ElementTree.Element = fromstring(text.lstrip())
    if root.tag != "annotation":
        raise ValueError(f"expected VOC's <annotation>; found <{root.tag}>")
    return root


def _side(root: ElementTree.Element, name: str) -> int:
    text = root.findtext(f"size/{name}", "").strip() or "0"
    if not 0 <= (side := _number(text)) < 1 << 31:
        raise ValueError(f"its <{name}> is {text!r}")
    return round(side)


def _corners(item: ElementTree.Element, number: int) -> list[float]:
    """A box that was drawn backwards has its corners in the wrong order."""
    if (box := item.find("bndbox")) is None:
        raise ValueError(f"object {number} has no <bndbox>")
    values = []
    for name in _CORNERS:
        values.append(_number(text := box.findtext(name, "")))
        if not abs(values[-1]) < 1e30:
            raise ValueError(f"object {number}: its <{name}> is {text.strip()!r}")
    left, top, right, bottom = values
    return [min(left, right), min(top, bottom), max(left, right), max(top, bottom)]


def _number(text: str) -> float:
    try:
        return float(text)
    except ValueError:
        return math.nan

"""The formats in which each image has a file of annotations, and how a tree shows which it has."""

import inspect
import posixpath
from collections.abc import Callable
from typing import Any

from stoker._base.errors import ChoiceNeeded, printable
from stoker._sources.annotated.folders import MASKS, TEXT_FILES, XML_FILES, Search
from stoker._sources.folders.file_tree import FileTree
from stoker._sources.folders.layout import TreeOptions
from stoker._sources.formats import masks, voc, yolo

OPENERS: dict[str, Callable[..., Any]] = {
    "masks": masks.open,
    "pairs": masks.open_pairs,
    "voc": voc.open,
    "ade20k": masks.open_ade20k,
    "cityscapes": masks.open_cityscapes,
    "yolo": yolo.open,
}


def formats_of(tree: FileTree, options: TreeOptions, given: dict[str, Any]) -> list[str]:
    """Returns the formats that a tree could have, going by the names of its folders.

    `given` has the options that class folders do not take, which may name such folders.
    """
    are_classes = options.numbered is not None or any(map(options.is_class, tree.scan("").folders))
    if are_classes or options.labels is not None or given.keys() & {"image", "target"}:
        return []
    if isinstance(given.get("targets"), str):
        return ["pairs"]
    images, of_masks, of_boxes = (
        value if isinstance(value := given.get(name), str) else None
        for name in ("images", "masks", "annotations")
    )
    search = Search(tree, MASKS, options.split, images, of_masks, voc.OTHER_MASKS)
    if (found := search.first_level()) is None:
        if of_masks:
            return ["masks"]
        by_config = ["yolo"] * yolo.has_config_and_labels(tree)
        return by_config or _by_files_beside(search, search.first_folder_of_images())
    level, name = found
    if options.is_class(name):
        return []
    with_masks = [] if of_boxes else search.annotation_folders(level, name)
    with_xml, with_text = (
        [] if of_masks else Search(tree, kind, None, images, of_boxes).annotation_folders(*found)
        for kind in (XML_FILES, TEXT_FILES)
    )
    with_text = [p for p in with_text if of_boxes or ("label" in p.lower() and p not in with_masks)]
    formats = [_format_with_masks(tree, level, name)] if with_masks else []
    formats += ["voc"] * bool(with_xml) + ["yolo"] * bool(with_text)
    start = posixpath.join(level, name)
    formats = formats or _by_files_beside(search, search.first_folder_of_images(start))
    return list(dict.fromkeys(formats)) or ["masks" for _ in search.empty_masks(level)]


def open_as(tree: FileTree, formats: list[str], options: TreeOptions, given: dict[str, Any]) -> Any:
    """Opens a tree in the only one of these formats, or in the only one that takes the options."""
    common = {"split": options.split, "classes": options.classes, "extensions": options.extensions}
    given = given | {name: value for name, value in common.items() if value is not None}
    if len(formats := [f for f in formats if given.keys() <= {*_options(f)}] or formats) > 1:
        choices = " or ".join(f"format={format!r}" for format in formats)
        raise ChoiceNeeded(
            f"{printable(tree.place(''))} has several kinds of annotation; pass {choices}"
        )
    if unknown := [name for name in given if name not in _options(formats[0])]:
        raise TypeError(
            f"{printable(tree.place(''))} has the format {formats[0]!r}, which has no option "
            f"{unknown[0]!r}; it takes {', '.join(_options(formats[0]))}"
        )
    return OPENERS[formats[0]](tree, **given)


def _options(format: str) -> list[str]:
    return list(inspect.signature(OPENERS[format]).parameters)[1:]


def _format_with_masks(tree: FileTree, level: str, images: str) -> str:
    here = tree.scan(level)
    if images.startswith("leftImg8bit"):
        return "cityscapes"
    if masks.ADE20K_CLASSES in here.label_files:
        return "ade20k"
    return "voc" if any(name.startswith("SegmentationClass") for name in here.folders) else "masks"


def _by_files_beside(search: Search, folder: str) -> list[str]:
    """A text file beside each image is as often a caption, so YOLO's needs a list of classes."""
    here = search.tree.scan(folder)
    if masks.roboflow_classes(search.tree, folder):
        return ["masks"]
    if here.folders or not here.sidecar:
        return []
    if here.sidecar.lower().endswith(".xml"):
        return ["voc"]
    endings = (*yolo.NAME_FILES, "data.yaml")
    above = posixpath.dirname(folder)
    has_names = any(search.tree.files_in(each, endings) for each in {folder, above, ""})
    return ["yolo"] if here.sidecar.lower().endswith(".txt") and has_names else []

"""COCO's JSON for detection, with a folder of images."""

import os
import re
from collections.abc import Sequence
from functools import partial
from typing import Any

import numpy as np

from stoker._base.errors import ChoiceNeeded, NoImagesError, printable
from stoker._base.fields import Geometry
from stoker._base.strings import Strings
from stoker._sources.classes import Classes, with_classes
from stoker._sources.container import Container
from stoker._sources.formats import coco_annotations
from stoker._sources.formats.coco_annotations import Annotations
from stoker._sources.formats.file_list import FileList
from stoker._sources.spans import Contents, LooseFiles
from stoker._storage.location import Location
from stoker._storage.patterns import PathLike
from stoker._storage.remote import RemoteStorage

_TELLING = re.compile(rb'"(images|annotations|categories|licenses)"')
_PROBES = 5


class _Named:
    """Targets take a while to make, so they are no part of the listing."""

    files: Strings

    def listing(self, rows: Sequence[int]) -> tuple[list[bytes], list[Any]]:
        return self.files.take(rows), [None] * len(rows)


class Coco(_Named, FileList):
    def remark(self) -> str:
        return "with boxes from COCO's JSON"


class RemoteCoco(_Named, Container):
    pass


def detect(location: Location) -> bool:
    is_object = location.head.removeprefix(b"\xef\xbb\xbf").lstrip().startswith(b"{")
    is_named = location.is_file and location.name.lower().endswith(".json")
    return is_named or (is_object and bool(_TELLING.search(location.head)))


def open(
    location: Location,
    *,
    images: PathLike | None = None,
    remap: bool = False,
    classes: Classes | None = None,
    masks: bool = False,
    keypoints: bool = False,
) -> Coco | RemoteCoco:
    if remap and classes is not None:
        raise ValueError("classes= and remap=True both say what the labels are; pass one")
    scan = partial(coco_annotations.scan, location, masks=bool(masks), keypoints=bool(keypoints))
    table = location.table(f"coco {scan.keywords}", scan)
    labels, names = _labels(location, table, remap, classes)
    targets = Annotations(table | {"labels": labels})
    files: Strings = table["files"]
    folder = _folder(location, images, files)
    source: Coco | RemoteCoco
    if isinstance(folder.storage, RemoteStorage):
        loose = LooseFiles(folder.storage, folder.path, files)
        contents = Contents.of_loose_files(f"{folder}/", loose, np.arange(len(files)))
        source = RemoteCoco(location, contents, targets, names, remark="with boxes")
    else:
        source = Coco(folder.path, files, targets, names)
    source.files, source.geometry = files, Geometry.ANY if masks or keypoints else Geometry.BOXES
    return source


def _labels(
    location: Location, table: dict[str, Any], remap: bool, classes: Classes | None
) -> tuple[np.ndarray, list[str]]:
    ids, names = zip(*sorted(table["categories"]), strict=True) if table["categories"] else ((), ())
    if remap or classes is not None:
        return with_classes(location, np.searchsorted(ids, table["labels"]), names, classes)
    if ids and not 0 <= ids[0] <= ids[-1] < 1 << 22:
        raise ChoiceNeeded(
            f"{printable(location)}: its category ids are no labels; pass remap=True"
        )
    named = dict(zip(ids, names, strict=True))
    return table["labels"], [named.get(i, str(i)) for i in range(max(ids, default=-1) + 1)]


def _folder(location: Location, images: PathLike | None, files: Strings) -> Location:
    """For `annotations/instances_val2017.json`, that is usually `val2017` beside `annotations`."""
    beside, split = location.parent, os.path.splitext(location.name)[0].rpartition("_")[2]
    inner = ("", split, "images", f"images/{split}", "data")
    folders = [top / name if name else top for top in (beside, beside.parent) for name in inner]
    if images is not None:
        folders = [location.elsewhere(os.fsdecode(images))]
    probes = files.texts(range(0, len(files), -(-len(files) // _PROBES)))
    for folder in folders:
        if any((folder / name).is_file for name in probes):
            return folder
    raise NoImagesError(
        f"{printable(location)}: {printable(probes[0])} is not in {printable(folders[0])}, nor are "
        "others; pass images= the folder that holds them"
    )

"""COCO's JSON for detection: its class map, and the folder that holds its images."""

import os
import re
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from functools import partial
from typing import Any

import numpy as np

from stoker._base.errors import ChoiceNeeded, NoImagesError, printable
from stoker._base.strings import Strings
from stoker._sources import splits
from stoker._sources.classes import MAX_LABEL, Classes, in_order, labels_for, read_others
from stoker._sources.containers.container import Container
from stoker._sources.containers.spans import Contents, LooseFiles
from stoker._sources.formats import coco_annotations
from stoker._sources.formats.coco_annotations import Annotations, Category, Id
from stoker._sources.tables.columns import StatesSizes
from stoker._sources.tables.listed import FileList
from stoker._storage.cache.tables import Table
from stoker._storage.location import Location
from stoker._storage.patterns import PathLike

_COCO_KEY = re.compile(rb'"(images|annotations|categories|licenses)"')
_PROBES = 5


class _ListedByName(StatesSizes):
    """What the JSON says of the images. The listing has no targets, which take long to make."""

    files: Strings

    def listing(self, rows: Sequence[int]) -> tuple[list[bytes], list[Any]]:
        return self.files.take(rows), [None] * len(rows)


class Coco(_ListedByName, FileList):
    def remark(self) -> str:
        return "with boxes from COCO's JSON"


class RemoteCoco(_ListedByName, Container):
    pass


def detect(location: Location) -> bool:
    if not location.is_file or location.name.lower().endswith((".jsonl", ".ndjson")):
        return False
    is_object = location.head.removeprefix(b"\xef\xbb\xbf").lstrip().startswith(b"{")
    is_named = location.name.lower().endswith(".json")
    return is_named or (is_object and bool(_COCO_KEY.search(location.head)))


def open(
    location: Location,
    *,
    images: PathLike | None = None,
    remap: bool = False,
    classes: Classes | None = None,
    masks: bool = False,
    keypoints: bool = False,
) -> Coco | RemoteCoco:
    """Opens COCO's JSON for detection, instance segmentation or keypoints.

    The images come in the order of their ids, and those without boxes are kept. A target is a dict
    of `boxes`, `labels`, and the file's `iscrowd`, `area` and `image_id`. The boxes are
    torchvision's `BoundingBoxes` of N x 4 corners in float32. The labels are the category ids, and
    `.classes` has their names.

    An image whose size differs from that in the file is an error. With the loader's
    `exif_orientation=True`, a target turns with its image, unless its size shows that it was made
    for the upright image.

    Open the JSON file, or the folder that holds it with `split=`. In COCO's own root,
    `instances_*.json` is read, or `person_keypoints_*.json` with `keypoints=True`. Categories are
    matched across the splits by name, so a file that numbers them differently gets the training
    split's ids. These variations are accepted, and anything malformed is an error that names the
    record and the field:

    | The file has | stoker uses |
    |---|---|
    | No `file_name`, as in LVIS | The last two parts of `coco_url` |
    | Paths from another machine, as from Label Studio | Their ends, if those are unique |
    | `annotations` as an object keyed by id, as in LIVECell | Its values |
    | Numbers as text or as floats | Their values |
    | A box with a negative width or height | The same corners, in order |
    | Polygons without a `bbox` | The box around them |

    Args:
        images: The images' folder. By default it is looked for beside the file and one folder up:
            there, in `images`, in `data`, and in a folder named for the split, such as `val2017`.
        remap: Numbers the categories from 0.
        classes: The class names in the order of their labels, or the label of each name.
        masks: Adds `masks` of N x H x W in uint8, equal to what pycocotools decodes from the
            polygons and run lengths. Each image then needs its `height` and `width` in the file.
        keypoints: Adds `keypoints` of N x K x 2, and `visibility` of N x K. An object with fewer
            points than others gets invisible ones. Transforms leave `visibility` as it is.
    """
    from stoker._base.fields import Boxes, Fields, KeyPoints
    from stoker._sources.shapes import InstanceShapes

    scan = partial(coco_annotations.scan, location, masks=bool(masks), keypoints=bool(keypoints))
    table = location.table(f"coco annotations {scan.keywords}", scan)
    labels, names = _labels(location, table, remap, classes)
    targets = Annotations(table | {"labels": labels})
    folder, files = _find_images(location, images, table["files"])
    source: Coco | RemoteCoco
    if folder.is_remote:
        loose = LooseFiles(folder.storage, folder.path, files)
        contents = Contents.of_loose_files(f"{folder}/", loose, np.arange(len(files)))
        source = RemoteCoco(location, contents, targets, names, remark="with boxes")
    else:
        source = Coco(folder.path, files, targets, names)
    source.sizes = table["sizes"]
    fields = Fields.of(boxes=Boxes)
    if masks:
        fields |= Fields.of(masks=InstanceShapes)
    if keypoints:
        fields |= Fields.of(keypoints=KeyPoints)
    source.files, source.fields = files, fields
    return source


def _labels(
    location: Location, table: Table, remap: bool, classes: Classes | None
) -> tuple[np.ndarray, list[str]]:
    """Returns each annotation's label, and the class names."""
    own: list[Category] = [(id, name) for id, name in table["categories"]]
    if classes is not None:
        labels, names = _under_users_map(location, own, set(table["labels"].tolist()), classes)
    else:
        ids, named = _ids_of_all_splits(location, own)
        if remap:
            positions = {id: position for position, id in enumerate(named)}
            labels, names = [positions[id] for id in ids], list(named.values())
        else:
            labels = [_as_label(location, id) for id in ids]
            count = (
                max((id for id in named if isinstance(id, int) and id < MAX_LABEL), default=-1) + 1
            )
            names = [named.get(label, str(label)) for label in range(count)]
    return np.array(labels, np.int64)[table["labels"]], names


def _as_label(location: Location, id: Id) -> int:
    if isinstance(id, str) or not 0 <= id < MAX_LABEL:
        raise ChoiceNeeded(
            f"{printable(location)}: the category id {id!r} cannot be a label; pass remap=True"
        )
    return id


def _ids_of_all_splits(location: Location, own: list[Category]) -> tuple[list[Id], dict[Id, str]]:
    """Returns the shared id of each of the file's categories, and the names of all shared ids.

    Some tools number the categories afresh in each file, so names decide. The training split keeps
    its ids, and a category that it lacks keeps its own if that is free.
    """

    def read(file: Location) -> list[Category]:
        table = file.table("coco categories", partial(coco_annotations.scan_categories, file))
        return [(id, name) for id, name in table["categories"]]

    siblings = splits.siblings(location)
    found = read_others(location, siblings, read) | {siblings.own: own}
    named: dict[Id, str] = {}
    shared_ids: dict[str, list[Id]] = {}
    for split in in_order(found):
        known = {name: id for id, name in named.items()}
        ids = shared_ids[split] = []
        for id, name in found[split]:
            if named.get(id) == name or (id in named and name == str(id)):
                ids.append(id)
            elif name in known:
                ids.append(known[name])
            else:
                numbers = (n for n in named if isinstance(n, int))
                ids.append(max(numbers, default=0) + 1 if id in named else id)
                named[ids[-1]] = name
    return shared_ids[siblings.own], named


def _under_users_map(
    location: Location, own: list[Category], used: set[int], classes: Classes
) -> tuple[list[int], list[str]]:
    """Applies `classes=`. A list may repeat a name, as those from Roboflow's exports do."""
    present = [name for position, (_, name) in enumerate(own) if position in used]
    if isinstance(classes, Mapping | str | bytes | set | frozenset):
        names, found = labels_for(location, present, classes)
        by_name = dict(zip(present, found, strict=True))
        return [by_name.get(name, -1) for _, name in own], names
    names, places = list(map(str, classes)), dict[str, list[int]]()
    for label, name in enumerate(names):
        places.setdefault(name, []).append(label)
    counts, seen, labels = Counter(name for _, name in own), Counter[str](), []
    for position, (id, name) in enumerate(own):
        choices = places.get(name, [])
        if len(choices) == counts[name]:
            choices = [choices[seen[name]]]
        elif isinstance(id, int) and (id in choices or (name == str(id) and 0 <= id < len(names))):
            choices = [id]
        seen[name] += 1
        if position in used and not choices:
            labels_for(location, present, list(places))  # It raises, and names what is missing.
        if position in used and len(choices) > 1:
            raise ChoiceNeeded(
                f"{printable(location)}: classes= has {name!r} as the labels {choices}; "
                "pass a dict that says which is meant"
            )
        labels.append(choices[0] if choices else -1)
    return labels, names


def _find_images(
    location: Location, images: PathLike | None, files: Strings
) -> tuple[Location, Strings]:
    """Returns the folder that holds the images, and their paths from there.

    Label Studio and others write the paths of the machine that they ran on. If those lead nowhere,
    leading folders are dropped, as long as that makes no two names equal.
    """
    folders = (
        [*_likely_folders(location)]
        if images is None
        else [location.elsewhere(os.fsdecode(images))]
    )
    rows = range(0, len(files), -(-len(files) // _PROBES))
    probes = files.texts(rows)
    for depth in (None, *range(max(name.count("/") for name in probes), 0, -1)):
        names = [_last_parts(name, depth) for name in probes]
        best, most = None, 0
        for folder in folders:
            if (count := sum((folder / name).is_file for name in names)) > most:
                best, most = folder, count
            if most == len(names):
                break
        if best is not None and depth is None:
            return best, files
        if best is not None:
            paths = files.texts(range(len(files)))
            shorter = [_last_parts(path, depth) for path in paths]
            if len(set(shorter)) == len(set(paths)):
                return best, Strings.of(shorter)
    raise NoImagesError(
        f"{printable(location)}: {printable(probes[0])} is not in {printable(folders[0])}, nor are "
        "others; pass images= the folder that holds them"
    )


def _last_parts(path: str, count: int | None) -> str:
    return path if count is None else "/".join(path.split("/")[-count:])


def _likely_folders(location: Location) -> Iterator[Location]:
    """For `annotations/instances_val2017.json`, the images are usually in `val2017`."""
    stem = os.path.splitext(location.name)[0]
    word = splits.word_in(stem)
    in_name = re.findall(rf"{word}\d*", stem)[-1:] if word else []
    names = dict.fromkeys([stem.rpartition("_")[2], *in_name, stem])
    inner = [*names, *(f"images/{name}" for name in names), *(f"{n}_images" for n in in_name)]
    inner += [f"{name}/images" for name in in_name]
    for top in (location.parent, location.parent.parent):
        yield top
        yield from (top / name for name in inner)
        yield from (top / name for name in ("images", "data"))

"""Images that each have a mask or a second image: in any folders, ADE20K's or Cityscapes'."""

import contextlib
import operator
import posixpath
import re
import zlib
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

from stoker._base.errors import ChoiceNeeded, printable, transient_error
from stoker._base.strings import Strings
from stoker._codecs.masks import Colour, LabelTable, MaskInColour, decode_mask
from stoker._sources.annotated.folders import MASKS, SECOND_IMAGES, Search
from stoker._sources.annotated.pairing import Pairing
from stoker._sources.annotated.samples import images_of, lines_of
from stoker._sources.annotated.sources import AnnotatedSource, Description, FieldFiles, source_of
from stoker._sources.classes import Classes, as_list
from stoker._sources.folders.file_tree import FileTree
from stoker._sources.folders.layout import Extensions

MaskLabels = Mapping[int, int] | Mapping[Colour, int] | Sequence[Colour]

ADE20K_CLASSES = "objectInfo150.txt"
_ROBOFLOW_CLASSES = "_classes.csv"
_ROBOFLOW_ROW = re.compile(r'\s*(\d{1,5})\s*[,;]\s*"?(.*?)"?\s*')
_JPEG_ENDINGS = (".jpg", ".jpeg", ".jpe", ".jfif")
_PROBES = 3
_ANY_FILE = LabelTable({}, takes_jpeg=True)


def open(
    tree: FileTree,
    *,
    split: str | None = None,
    classes: Classes | None = None,
    images: str | None = None,
    masks: str | None = None,
    suffix: str | None = None,
    mask_labels: MaskLabels | None = None,
    threshold: int | None = None,
    extensions: Extensions = None,
) -> AnnotatedSource:
    """Opens a folder of images beside a folder of their masks, for semantic segmentation.

    A target is a `tv_tensors.Mask` of H x W, and a batch is `(images, masks)`. A mask holds what
    its file stores, which is palette indices or grey levels: uint8, or int32 for a 16-bit file. So
    a black and white mask holds 0 and 255, unless you pass `threshold=` or `mask_labels=`. The data
    may be a folder, a URL, or a zip or tar file.

    The images are in a folder such as `images`, `img` or `JPEGImages`, and the masks in one such
    as `masks`, `annotations`, `labels` or `gt`. Subfolders are read too. Splits may lie above the
    two folders (`train/images`), below them (`images/train`) or in their names (`train_images`, or
    `train` beside `train_masks`). They may also be lists of names, such as `val.txt` or
    `splits/val.txt`. With `format="masks"`, the masks may lie among the images, as `1_mask.png`
    beside `1.jpg`. Roboflow's export of that kind is recognised, and gives the class names.

    An image and its mask have the same name, apart from the extension and a usual word such as
    `_mask`, `_gt`, `_segmentation` or `mask_`. An image with no mask or with two, and a mask that
    two images could have, are errors when the data is opened. A mask of another size than its image
    is an error when that sample is loaded. Masks that have no image are ignored.

    Args:
        split: The split to read.
        classes: The names of the labels, in order.
        images: The name of the images' folder, if it has an unusual one.
        masks: The name of the masks' folder, or its path from beside the images' folder. It is
            needed if there are several.
        suffix: What a mask's name has after its image's, such as "_manual1" or "_mask.png".
        mask_labels: The label of each stored number, as in `{255: 1}`; other numbers stay as they
            are. Masks in colour need the label of each (red, green, blue), or a list of the colours
            in the order of their labels. Any other colour is then an error.
        threshold: Makes levels from this one up 1, and the rest 0. JPEG masks need it, since JPEG
            does not keep exact values.
        extensions: The extensions of the images to take.
    """
    found = images_of(
        tree, Search(tree, MASKS, split, images, masks).folder_pairs(), split, extensions
    )
    if names := roboflow_classes(tree, found[0].folder):
        suffix = suffix or "_mask.png"
        classes = names if classes is None and not (mask_labels or threshold) else classes
    paths = Pairing(tree, MASKS, suffix).pairs(found)
    return with_masks(tree, "masks", *paths, classes, mask_labels, threshold)


def roboflow_classes(tree: FileTree, folder: str) -> list[str]:
    """Returns the names of the labels, if this is a folder of Roboflow's export with masks."""
    if _ROBOFLOW_CLASSES not in tree.scan(folder).label_files:
        return []
    header, *lines = lines_of(tree, posixpath.join(folder, _ROBOFLOW_CLASSES)) or [""]
    if not header.lower().startswith("pixel value"):
        return []
    rows = filter(None, map(_ROBOFLOW_ROW.fullmatch, lines))
    names = {int(row[1]): row[2] for row in rows}
    return [names.get(label, str(label)) for label in range(max(names, default=-1) + 1)]


def open_pairs(
    tree: FileTree,
    *,
    targets: str | None = None,
    images: str | None = None,
    split: str | None = None,
    suffix: str | None = None,
    extensions: Extensions = None,
) -> AnnotatedSource:
    """Opens pairs of images of one size, for restoration and other image-to-image work.

    The folders and the names are paired as for masks. The target is the second image, which a
    transform treats as v2 does: it gets the same crop, colour and conversion as the first. A batch
    is `(images, targets)`. Nothing in a tree tells such folders from classes, so they have to be
    named, as in `stoker.open("data", images="noisy", targets="clean")`.

    Args:
        targets: The name of the second images' folder.
        images: The name of the first images' folder.
        split: The split to read.
        suffix: What a second image's name has after the first's, such as "_GT".
        extensions: The extensions of the first images to take.
    """
    from stoker._base.fields import Fields
    from stoker._sources.field_files import ImageFile, ImageFiles

    pairs = Search(tree, SECOND_IMAGES, split, images, targets).folder_pairs()
    if not (targets or suffix) and any(pair.images == pair.annotations for pair in pairs):
        raise ChoiceNeeded(
            f"{printable(tree.place(''))}: pass images= and targets= the names of the two folders"
        )
    found = images_of(tree, pairs, split, extensions)
    paths, others = Pairing(tree, SECOND_IMAGES, suffix).pairs(found)
    column = FieldFiles(Strings.of(others), ImageFile, root=tree.root.path)
    description = Description("pairs", [], Fields.of(target=ImageFiles), "with second images")
    return source_of(tree, paths, column, description)


def open_ade20k(
    tree: FileTree,
    *,
    split: str | None = None,
    classes: Classes | None = None,
    masks: str = "annotations",
    mask_labels: MaskLabels | None = None,
) -> AnnotatedSource:
    """Opens ADE20K's scene parsing data, `ADEChallengeData2016`.

    The labels are those in the files: 0 for "other", which is left out of the benchmark, and 1 to
    150 for the classes in `objectInfo150.txt`. The full ADE20K, whose masks pack classes and
    instances into colours, is not read.

    Args:
        split: "train" or "val".
        classes: Other names for the labels.
        masks: The name of the masks' folder.
        mask_labels: Other labels for the stored numbers, such as 255 for 0 and one less for the
            rest.
    """
    pairs = Search(tree, MASKS, split, "images", masks).folder_pairs()
    paths = Pairing(tree, MASKS).pairs(images_of(tree, pairs, split, None, lists={}))
    has_names = ADE20K_CLASSES in tree.scan(pairs[0].level).label_files
    if classes is None and mask_labels is None and has_names:
        rows = lines_of(tree, posixpath.join(pairs[0].level, ADE20K_CLASSES))
        cells = (row.split(None, 4) for row in rows)  # index, ratio, train, val, name
        names = {int(row[0]): row[4].strip() for row in cells if row[4:] and row[0].isdecimal()}
        classes = [names.get(label, "other") for label in range(len(names) + 1)]
    return with_masks(tree, "ade20k", *paths, classes, mask_labels)


def open_cityscapes(
    tree: FileTree,
    *,
    split: str | None = None,
    classes: Classes | None = None,
    images: str | None = None,
    masks: str | None = None,
    train_ids: bool = False,
    mask_labels: MaskLabels | None = None,
) -> AnnotatedSource:
    """Opens Cityscapes for semantic segmentation, from `leftImg8bit` beside `gtFine`.

    The labels are the 34 ids in the `labelIds` files, as with torchvision's
    `target_type="semantic"`. The images are in the order of their paths.

    Args:
        split: "train", "val", "test" or "train_extra".
        classes: Other names for the labels.
        images: The name of the images' folder, if there are several.
        masks: "gtFine" or "gtCoarse", if both have the split.
        train_ids: Gives the 19 classes of the benchmark the labels 0 to 18, and all else 255.
        mask_labels: Other labels for the ids, such as those of their categories.
    """
    from torchvision.datasets import Cityscapes

    if train_ids and mask_labels is not None:
        raise ValueError("train_ids= and mask_labels= contradict each other; pass one")
    pairs = Search(tree, MASKS, split, images, masks).folder_pairs()
    found = images_of(tree, pairs, split, None, lists={})
    quality = "gtCoarse" if "gtCoarse" in pairs[0].annotations else "gtFine"
    known = [each for each in Cityscapes.classes if each.id >= 0]
    labels, stored = mask_labels, "labelIds"
    if train_ids:
        labels = {each.id: each.train_id for each in known}
        known = [each for each in known if not each.ignore_in_eval]
    # Some copies have only the masks that Cityscapes' own script has converted.
    names = tree.images_in(folder) if tree.has_folder(folder := found[0].annotations) else []
    if names and not any("_labelIds." in name for name in names):
        if train_ids:
            labels, stored = None, "labelTrainIds"
        elif any("_labelTrainIds." in name for name in names):
            place = printable(tree.place(folder))
            raise ChoiceNeeded(f"{place} has labelTrainIds and no labelIds; pass train_ids=True")
    paths = Pairing(tree, MASKS, f"_{quality}_{stored}").pairs(found)
    if classes is None and mask_labels is None:
        classes = [each.name for each in known]
    return with_masks(tree, "cityscapes", *paths, classes, labels)


def with_masks(
    tree: FileTree,
    format: str,
    images: list[str],
    masks: list[str],
    classes: Classes | None,
    mask_labels: MaskLabels | None,
    threshold: int | None = None,
) -> AnnotatedSource:
    """Returns the dataset of these paths, after checking that the masks can be read as labels."""
    from stoker._base.fields import Fields
    from stoker._sources.field_files import MaskFile, MaskFiles

    table = _label_table(mask_labels, threshold)
    if threshold is None:
        _check_none_is_jpeg(tree, masks)
    if not (table and table.has_colours) and (coloured := first_in_colour(tree, masks)):
        raise ChoiceNeeded(
            f"the mask {printable(tree.place(coloured))} is in colour; pass mask_labels= the label "
            "of each colour, as in {(0, 0, 0): 0, (128, 0, 0): 1}"
        )
    column = FieldFiles(Strings.of(masks), partial(MaskFile, labels=table), root=tree.root.path)
    if table:
        column = replace(column, settings=f" {zlib.crc32(repr(table).encode()):x}")
    names = [] if classes is None else as_list(classes)
    description = Description(format, names, Fields.of(target=MaskFiles), "with masks")
    return source_of(tree, images, column, description)


def first_in_colour(tree: FileTree, masks: list[str]) -> str | None:
    """Looks at a few masks, so that the error comes early. Each is checked when it is loaded."""
    for path, data in _probes(tree, masks):
        try:
            decode_mask(data, _ANY_FILE)
        except MaskInColour:
            return path
        except Exception:  # A damaged file is the error of its own sample.
            continue
    return None


def _probes(tree: FileTree, masks: list[str]) -> Iterator[tuple[str, bytes]]:
    for path in masks[:: -(-len(masks) // _PROBES)]:
        try:
            yield path, tree.read(path)
        except Exception as error:
            if transient_error(error):
                raise


def _check_none_is_jpeg(tree: FileTree, masks: list[str]) -> None:
    if path := next((path for path in masks if path.lower().endswith(_JPEG_ENDINGS)), None):
        raise ChoiceNeeded(
            f"the mask {printable(tree.place(path))} is a JPEG, which does not keep exact labels; "
            "if the masks are black and white, pass threshold=128"
        )


def _label_table(mask_labels: MaskLabels | None, threshold: int | None) -> LabelTable | None:
    if threshold is not None:
        if mask_labels is not None:
            raise ValueError("threshold= and mask_labels= contradict each other; pass one")
        if not isinstance(threshold, int) or not 0 < threshold < 1 << 16:
            raise ValueError(f"threshold must be a level from 1 to 65,535, not {threshold!r}")
        return LabelTable(dict.fromkeys(range(threshold), 0), others=1, takes_jpeg=True)
    if mask_labels is None:
        return None
    with contextlib.suppress(TypeError, ValueError, OverflowError):
        if not isinstance(mask_labels, Mapping):
            mask_labels = {_key(colour): label for label, colour in enumerate(mask_labels)}
        labels: Any = {_key(key): operator.index(label) for key, label in mask_labels.items()}
        if len(set(map(type, labels))) == 1:
            return LabelTable(labels, hint="add it to mask_labels=")
    raise ValueError(
        "mask_labels must give a whole number for each stored number, or for each colour as "
        f"(red, green, blue); not {mask_labels!r}"
    )


def _key(value: Any) -> Any:
    if not hasattr(value, "__len__"):
        return operator.index(value)
    red, green, blue = map(operator.index, value)
    return red, green, blue

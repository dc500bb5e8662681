"""From a tree of folders to classes and an order: ImageFolder's rules, for any kind of tree."""

import os
import posixpath
import warnings
from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from typing import NamedTuple

from torchvision.datasets.folder import IMG_EXTENSIONS

from stoker._base.errors import NoImagesError, printable, some_of, warn_of
from stoker._sources import splits
from stoker._sources.classes import Classes, labels_for, labels_of_folders
from stoker._storage.location import is_hidden

# Images that ImageFolder passes over. Taking them would change its sample order.
_OTHER_IMAGE_EXTENSIONS = (".avif", ".gif", ".heic", ".jfif", ".jp2", ".jpe", ".mpo", ".pbm")
_EXAMPLES = 11
IMAGE_ENDINGS = (*IMG_EXTENSIONS, *_OTHER_IMAGE_EXTENSIONS)
EXPECTED = f"class folders of images, or images ({', '.join(IMG_EXTENSIONS)})"


class Directory(NamedTuple):
    folders: list[str]
    images: int
    examples: list[str]  # the first few, if it also has folders
    hidden: int
    passed_over: dict[str, int]  # by extension
    identity: str = ""  # the same for a folder and a link to it


Scan = Callable[[str], Directory]


@dataclass(frozen=True)
class Layout:
    top: str  # the folder that holds the classes
    classes: list[str]
    folders: list[tuple[str, int]]  # in order, those with images, and their labels
    hidden: int

    def remark(self) -> str:
        return f"{self.hidden:,} hidden files and folders ignored" if self.hidden else ""


def is_image(name: str) -> bool:
    """By any usual extension, ImageFolder's or not."""
    return name.lower().endswith(IMAGE_ENDINGS)


def sort_out(folders: Iterable[str], files: Iterable[str]) -> tuple[Directory, list[str]]:
    """Of one folder's contents. The images come in order."""
    shown, images, hidden = [], [], 0
    passed_over: Counter[str] = Counter()
    for name in folders:
        hidden += is_hidden(name)
        shown += [] if is_hidden(name) else [name]
    for name in files:
        if name.startswith("."):
            hidden += 1
        elif name.lower().endswith(IMG_EXTENSIONS):
            images.append(name)
        else:
            passed_over[os.path.splitext(name)[1].lower()] += 1
    images.sort()
    examples = images[:_EXAMPLES] if shown else []
    return Directory(sorted(shown), len(images), examples, hidden, dict(passed_over)), images


def lay_out(
    place: str,
    scan: Scan,
    top: str = "",
    *,
    split: str | None = None,
    classes: Classes | None = None,
    numbered: bool | None = None,
) -> Layout:
    if classes is not None and numbered:
        raise ValueError("classes= and numbered=True both say what the labels are; pass one")
    trained: list[str] = []
    if split is not None:
        trained, top = _classes_in_training(scan, top), _split_folder(place, scan, top, split)
    elif classes is None or not set(scan(top).folders) & set(classes):
        _check_not_split(place, scan, top)
    place = posixpath.join(place, top) if top else place
    walked = {
        name: sorted(_walk(scan, top, name, {scan(top).identity})) for name in scan(top).folders
    }
    seen = [scan(top), *(scan(path) for paths in walked.values() for path in paths)]
    filled = {name: [path for path in paths if scan(path).images] for name, paths in walked.items()}

    if any(filled.values()):
        what = "images outside the class folders are left out"
        warn_of(place, what, scan(top).examples, scan(top).images)
        names, labels = _labels(place, filled, trained, classes, numbered)
        folders = [(path, labels[name]) for name, paths in filled.items() for path in paths]
    elif scan(top).images:
        names, folders = [], [(top, -1)]
    else:
        raise NoImagesError(f"{printable(place)}: expected {EXPECTED}; found {_summary(seen)}")
    others = [kind for kind in _OTHER_IMAGE_EXTENSIONS if any(kind in d.passed_over for d in seen)]
    warn_of(place, "kinds of image are left out, as ImageFolder leaves them out", others)
    return Layout(top, names, folders, sum(directory.hidden for directory in seen))


def _labels(
    place: str,
    filled: dict[str, list[str]],
    trained: list[str],
    classes: Classes | None,
    numbered: bool | None,
) -> tuple[list[str], dict[str, int]]:
    """`trained` has the folders of the training split, if this is one of several."""
    present = [name for name, paths in filled.items() if paths]
    if classes is not None:
        names, labels = labels_for(place, present, classes)
        return names, dict(zip(present, labels, strict=True))
    folders = list(filled)
    if unknown := sorted(set(present) - set(trained)):
        what = "classes are not in the training split, so the labels differ from its"
        warn_of(place, what, unknown if trained else [])
    else:
        folders = trained
    warn_of(place, "classes have no images", [name for name in folders if not filled.get(name)])
    names, labels = labels_of_folders(place, folders, numbered)
    return names, dict(zip(folders, labels, strict=True))


def _walk(scan: Scan, parent: str, name: str, above: set[str]) -> Iterator[str]:
    """Follows links, except those that lead back up."""
    directory = scan(path := posixpath.join(parent, name))
    if not directory.identity or directory.identity not in above:
        yield path
        for inner in directory.folders:
            yield from _walk(scan, path, inner, above | {directory.identity})


def _split_folder(place: str, scan: Scan, top: str, split: str) -> str:
    return _entered(scan, top, splits.pick(place, split, scan(top).folders))


def _entered(scan: Scan, top: str, name: str) -> str:
    """Unpacking an archive into a folder of its name leaves `train/train`."""
    path = posixpath.join(top, name)
    is_doubled = scan(path).folders == [name] and not scan(path).images
    inner = posixpath.join(path, name)
    return inner if is_doubled and scan(inner).folders else path


def _classes_in_training(scan: Scan, top: str) -> list[str]:
    names = [name for name in splits.among(scan(top).folders) if _kind(name) == "train"]
    return scan(_entered(scan, top, names[0])).folders if names else []


def _kind(folder: str) -> str | None:
    return splits.kind_of(splits.word_in(folder) or "")


def _check_not_split(place: str, scan: Scan, top: str) -> None:
    """ "train" is also a vehicle, so one such name is not enough."""
    folders = scan(top).folders
    if not (named := splits.among(folders)):
        return
    are_all = not any(_has_images(scan, top, name) for name in folders if name not in named)
    nested = len(_classes_in_training(scan, top)) > 1
    if len(named) > 1 and (are_all or nested or {"train", "val"} <= set(map(_kind, named))):
        classes = named if are_all else "[...]"
        otherwise = f", or classes={classes} if they are classes" if are_all or not nested else ""
        raise splits.needed(place, named, otherwise)
    if nested and are_all:
        warnings.warn(
            f"{printable(place)}: {some_of(named)} is taken for the only class; "
            f"pass split={named[0]!r} to use the folders inside it",
            stacklevel=2,
        )


def _has_images(scan: Scan, top: str, name: str) -> bool:
    return any(scan(path).images for path in _walk(scan, top, name, {scan(top).identity}))


def _summary(seen: list[Directory]) -> str:
    passed_over = sum((Counter(directory.passed_over) for directory in seen), Counter[str]())
    parts = [f"{len(seen) - 1} folder(s) without images"] if len(seen) > 1 else []
    for kind, count in passed_over.most_common(5):
        parts.append(f"{count} {printable(kind) or 'extensionless'} file(s)")
    if hidden := sum(directory.hidden for directory in seen):
        parts.append(f"{hidden} hidden item(s)")
    return ", ".join(parts) or "an empty folder"

"""Label files that lie among images: the ones to read a folder through, and the ones to refuse.

A file with a standard name is read. Any other file that turns out to list the images makes an
error, so that nobody trains on label -1 while the labels lie beside the images.
"""

import os
import posixpath
import re
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import cache
from typing import Any, NamedTuple

from stoker._base.errors import ChoiceNeeded, printable, reading, some_of
from stoker._base.strings import Strings
from stoker._sources import splits
from stoker._sources.folders import layout
from stoker._sources.folders.layout import TABLE_ENDINGS, Descent, Layout, Scan, TreeOptions
from stoker._storage.location import Location

ImageNames = Callable[[str], list[str]]  # from a folder's path to the names of its images
_Candidates = Callable[[Iterable[str]], Iterator[tuple[str, str]]]

# The options that each exporter's list needs. They are Hugging Face's, Roboflow's and Tiny
# ImageNet's.
_EXPORTS: dict[str, dict[str, Any]] = {
    "metadata.csv": {},
    "metadata.jsonl": {},
    "_classes.csv": {"target": "*", "multi_label": True},
    "val_annotations.txt": {"image": 0, "target": 1},
}
_JSON_EXPORTS = ("dataset.json", "labels.json")  # StyleGAN's and FiftyOne's, which are not read
_LIST_WORDS = {"labels", "label", "annotations", "metadata", "list"}
_SAYS_LABELS = re.compile(r"label|annot|caption|truth|^metadata\.(csv|jsonl|parquet)$|^_classes")
# A table with such a column has a row for each box or mask, and not for each image.
_HAS_SHAPES = re.compile(r"[^\n]*(x_?min|\bx1\b|bbox|encodedpixels)", re.IGNORECASE)
_LABEL_HEADING = re.compile(
    r"labels?|class(_?name)?|target|category|(label|class|category|landmark)_?id", re.I
)
_PIECE_WORDS = {"part", "shard", "batch", "chunk", "fold"}
_COCO_KEY = re.compile(r'"(images|annotations|categories|licenses)"\s*:\s*[\[{]')
_HEAD_BYTES, _NEIGHBOURS = 1 << 16, 200


class Files(NamedTuple):
    """The way to read a tree's files, and to list its images."""

    root: Location
    images_in: ImageNames


class LabelFile(NamedTuple):
    format: str  # "list" or "coco"
    location: Location
    options: dict[str, Any]  # for the format's `open`
    within: str = ""  # the folder of the split, if the file lists the other splits too


def find(
    root: Location,
    scan: Scan,
    images_in: ImageNames,
    descent: Descent,
    options: TreeOptions,
    keypoints: bool = False,
) -> LabelFile | None:
    """Returns the label file that a folder is read through, if it has one."""
    if options.labels is not None:
        return None
    has_classes = bool(layout.class_folders(scan, descent.top, with_empty=True))
    # A split that has class folders needs no file from outside it.
    levels = descent.inner if has_classes and descent.outer else descent.outer + descent.inner
    if found := _coco_file(root, scan, descent, levels, options.split, keypoints):
        return found
    if options.split is None:
        layout.check_split(str(root), scan, descent, options)
    rest = {"split": options.split} if options.split is not None and not descent.outer else {}
    for level in reversed(descent.inner):
        names = [name for name in scan(level).label_files if name.lower() in _EXPORTS]
        files = [root / posixpath.join(level, name) for name in names]
        files = [file for file in files if not has_classes or _has_labels(_head(file))]
        if len(files) > 1:
            raise _several(root, files)
        if files:
            return LabelFile("list", files[0], _EXPORTS[files[0].name.lower()] | rest)
    has_files = any(scan(level).label_files for level in levels)
    if has_classes or not has_files or not scan(descent.top).images:
        return None
    return _named_list(root, scan, set(images_in(descent.top)), descent, options.split)


def _has_labels(head: str) -> bool:
    """Beside class folders, a list counts only if it names images and has a second column."""
    first = head.partition("\n")[0]
    return any(ending in head.lower() for ending in layout.IMAGE_ENDINGS) and "," in first


def _is_usual_list(name: str) -> bool:
    words = splits.words_of(os.path.splitext(name)[0])
    is_usual = all(word in _LIST_WORDS or splits.kind_of(word) for word in words)
    return bool(words) and is_usual and name.lower().endswith(TABLE_ENDINGS)


def _named_list(
    root: Location, scan: Scan, images: set[str], descent: Descent, split: str | None
) -> LabelFile | None:
    """Finds a list such as `labels.csv`, `train.csv` or `trainLabels.csv` that names the images."""
    found: dict[str, list[Location]] = {}
    for level in descent.outer + descent.inner:
        for name in scan(level).label_files:
            if not _is_usual_list(name):
                continue
            file, word = root / posixpath.join(level, name), splits.word_in(name) or ""
            kinds = (None, splits.kind_in(split or ""))
            is_ours = level in descent.inner or splits.kind_of(word) in kinds
            head = _head(file) if is_ours and not name.startswith("_") else ""
            if not _HAS_SHAPES.match(head) and _lists_images(name, head, images):
                found.setdefault(word, []).append(file)
    if not found:
        return None
    options: dict[str, Any] = {}
    if split is not None and not descent.outer and "" in found and len(found) == 1:
        options["split"] = split
    elif split is not None and not descent.outer:
        found = {(word := splits.pick(root, split, [*filter(None, found)])): found[word]}
    elif len(found) > 1 and "" not in found:
        raise splits.needed(root, sorted(found))
    if len(files := [file for some in found.values() for file in some]) > 1:
        raise _several(root, files)
    has_folders = f"{posixpath.basename(descent.top)}/" in _head(files[0]).replace("\\", "/")
    if descent.top and not has_folders:
        return LabelFile("list", files[0], options | {"root": (root / descent.top).path})
    if descent.outer and "" in found:
        within = (root / descent.inner[0]).path
        return None if root.is_remote else LabelFile("list", files[0], options, within)
    return LabelFile("list", files[0], options)


def coco_files_in(root: Location, scan: Scan, level: str) -> list[Location]:
    """Returns the COCO files in a folder, and in its `annotations`."""
    inside = [name for name in scan(level).folders if name.lower() == "annotations"]
    folders = [level, *(posixpath.join(level, name) for name in inside)]
    paths = [posixpath.join(f, name) for f in folders for name in scan(f).label_files]
    files = [root / path for path in paths if path.lower().endswith(".json")]
    return [file for file in files if _COCO_KEY.search(_head(file))]


def _coco_file(
    root: Location,
    scan: Scan,
    descent: Descent,
    levels: list[str],
    split: str | None,
    keypoints: bool,
) -> LabelFile | None:
    for level in reversed(levels):
        if not (files := coco_files_in(root, scan, level)):
            continue
        if not (descent.outer and level in descent.inner):
            files = _of_split(root, files, split, is_required=not descent.outer)
        start = "person_keypoints" if keypoints else "instances"
        files = [file for file in files if file.name.startswith(start)] or files
        if len(files) > 1:
            raise _several(root, files)
        if files:
            return LabelFile("coco", files[0], {})
    return None


def _of_split(
    root: Location, files: list[Location], split: str | None, is_required: bool
) -> list[Location]:
    """Chooses among files such as `instances_train2017.json`, whose split is "train2017"."""
    by_split: dict[str, list[Location]] = {}
    for file in files:
        word = splits.word_in(file.name)
        named = re.findall(rf"{word}\d*(?:-dev\d*)?", file.name)[-1] if word else ""
        by_split.setdefault(named, []).append(file)
    names = sorted(filter(None, by_split))
    if split is None:
        if len(names) > 1:
            raise splits.needed(root, names)
        return files
    kind = splits.kind_of(split)
    alike = [split] if split in names else [n for n in names if kind and splits.kind_in(n) == kind]
    if len(alike) == 1 or (not alike and not is_required):
        return by_split[alike[0]] if alike else []
    return by_split[splits.pick(root, split, alike or names)]


def _several(root: Location, files: list[Location]) -> ChoiceNeeded:
    names = some_of(file.name for file in files)
    return ChoiceNeeded(f"{printable(root)} has several label files; open one of {names}")


def check_none_is_ignored(
    place: object,
    scan: Scan,
    descent: Descent,
    found: Layout,
    options: TreeOptions,
    files: Files | None = None,
) -> None:
    """Raises if labels lie beside the images, unless they say the same as the class folders.

    Without `files`, as in a tree that joins several archives, files are judged by their names.
    """
    if options.labels is not None or (options.classes and found.classes):
        return
    kind = splits.kind_in(descent.inner[0]) if descent.outer else None
    folders = [path for path, _ in found.folders]

    def candidates(levels: Iterable[str]) -> Iterator[tuple[str, str]]:
        """Yields the folder and the name of each file that could hold this split's labels."""
        for level in dict.fromkeys(levels):
            yield from ((level, name) for name in scan(level).label_files if _is_for(kind, name))

    are_pieces = all(_PIECE_WORDS.intersection(splits.words_of(name)) for name in found.classes)
    if len(found.classes) > 1 and not are_pieces:
        unread = _contradicting(candidates, descent, found, files)
    else:
        unread = _unread(candidates, scan, descent, folders, kind, files)
    for name in unread:
        raise layout.unread_labels(place, name)


def check_none_beside_shards(place: object, shard: Location, paths: Sequence[Strings]) -> None:
    """Raises if a list in the folder of some unlabelled shards names the images inside them."""

    @cache
    def images() -> set[str]:
        every = (path for some in paths for path in some.texts(range(len(some))))
        return {path.rpartition("/")[2] for path in every if layout.is_image(path)}

    for file in _tables_in(shard.parent, splits.kind_in(shard.name)):
        if _lists_images(file.name, _head(file), images()):
            raise layout.unread_labels(place, file.name)


def _is_for(kind: str | None, name: str) -> bool:
    """Tells whether a file's name fits a split. A sample submission has no real labels."""
    fits = kind is None or splits.kind_in(name) in (None, kind)
    return fits and "submission" not in name.lower()


def _contradicting(
    candidates: _Candidates, descent: Descent, found: Layout, files: Files | None
) -> Iterator[str]:
    """Yields the files that give the images other labels than their class folders do."""
    for level, name in candidates(path for path, _ in found.folders):
        if layout.is_export(name):
            yield posixpath.join(level, name)
    if files is None:
        yield from (name for _, name in candidates(descent.inner) if layout.is_export(name))
        return

    def classes_of(names: Iterable[str]) -> dict[str, set[str]]:
        """Returns the classes that have an image of each name, which may lack its extension."""
        endings = ("", *layout.IMAGE_ENDINGS, *map(str.upper, layout.IMAGE_ENDINGS))
        wanted = {name + ending: name for name in set(names) for ending in endings}
        classes = defaultdict(set)
        for path, label in found.folders:
            for image in wanted.keys() & files.images_in(path):
                classes[wanted[image]].add(found.classes[label])
        return classes

    paths = [posixpath.join(*each) for each in candidates(descent.outer + descent.inner)]
    tables = {path: files.root / path for path in paths if _is_usual_list(posixpath.basename(path))}
    if not descent.outer and (kind := splits.kind_in(files.root.name)):
        beside = _tables_in(files.root.parent, kind)
        tables |= {f"../{file.name}": file for file in beside if _is_usual_list(file.name)}
    for path, file in tables.items():
        is_named_so = file.name.lower().startswith("labels.")
        if _contradicts_folders(_head(file), classes_of, is_named_so):
            yield path
    for level, name in candidates(descent.inner):
        path = posixpath.join(level, name)
        if name in _JSON_EXPORTS and classes_of(
            re.findall(r'([^"/]+\.\w+)"', _head(files.root / path))
        ):
            yield path


def _contradicts_folders(
    head: str, classes_of: Callable[[Iterable[str]], dict[str, set[str]]], needs_names: bool
) -> bool:
    """Tells whether a list's label column has several values for the images of one class folder.

    With `needs_names`, a list whose labels are not the names of the folders contradicts them too.
    """
    rows = [_cells(line) for line in head.splitlines()[: -1 if len(head) == _HEAD_BYTES else None]]
    if not (rows := [cells for cells in rows if len(cells) > 1]):
        return False
    columns = [at for at, name in enumerate(rows[0]) if _LABEL_HEADING.fullmatch(name)]
    if not columns and (needs_names or (len(rows[0]) == 2 and layout.is_image(rows[0][0]))):
        columns = list(range(len(rows[0])))
    if not columns:
        return False
    known = classes_of(re.split(r"[/\\]", cell)[-1] for cells in rows for cell in cells)
    pairs: defaultdict[int, set[tuple[str, str]]] = defaultdict(set)  # classes and cells, by column
    for cells in rows:
        for at, (*above, name) in enumerate(re.split(r"[/\\]", cell) for cell in cells):
            classes = known.get(name, set())
            classes = classes.intersection(above) or classes
            if len(classes) == 1 and not name.isdigit():
                for column in {*range(len(cells))} - {at}:
                    pairs[column].add((min(classes), cells[column]))
                break
    if any(all(name == cell for name, cell in some) for some in pairs.values()):
        return False
    labelled = [pairs[column] for column in columns if column in pairs]
    return bool(labelled) and all(needs_names or len(dict(some)) < len(some) for some in labelled)


def _cells(line: str) -> list[str]:
    cells = re.split(r"[,;\t|]", line) if re.search(r"[,;\t|]", line) else line.rsplit(maxsplit=1)
    return [cell.strip().strip('"') for cell in cells]


def _unread(
    candidates: _Candidates,
    scan: Scan,
    descent: Descent,
    folders: list[str],
    kind: str | None,
    files: Files | None,
) -> Iterator[str]:
    """Yields the files and folders that may hold labels for images that have no classes."""
    levels = descent.outer + descent.inner

    @cache
    def images() -> set[str]:
        return {name for path in folders for name in files.images_in(path)} if files else set()

    def lists_images(file: Location) -> bool:
        return _lists_images(file.name, _head(file), images())

    for level, name in candidates([*levels, *folders]):
        path, says_so = posixpath.join(level, name), _SAYS_LABELS.search(name.lower())
        if files is None:
            if says_so or _is_usual_list(name) or name.lower().endswith(TABLE_ENDINGS[:3]):
                yield path
        elif (says_so and level not in descent.outer) or lists_images(files.root / path):
            yield path
    for level in levels:
        for name in filter(layout.holds_annotations, scan(level).folders):
            if _is_for(kind, name):
                yield posixpath.join(level, name, "")
    yield from (posixpath.join(path, scan(path).sidecar) for path in folders if scan(path).sidecar)
    if files is None:
        return
    for path in _files_in_side_folders(scan, descent.inner):
        if _is_for(kind, posixpath.basename(path)) and lists_images(files.root / path):
            yield path
    if _has_yolo_labels(files.root):
        yield "the folder labels/"
    for file in () if descent.outer else _files_beside(files.root):
        if lists_images(file):
            yield f"../{file.name}"


def _has_yolo_labels(root: Location) -> bool:
    """YOLO puts `labels` beside `images`, with the split's folder above or below both."""
    images = root.parent if splits.word_in(root.name) and root.parent.name == "images" else root
    labels = images.parent / "labels" if images is root else images.parent / "labels" / root.name
    with splits.unless_out_of_reach():
        return layout.holds_images(images.name) and labels.is_folder
    return False


def _files_in_side_folders(scan: Scan, levels: list[str]) -> Iterator[str]:
    """Yields the possible label files in folders such as `meta`, which have no images."""
    for path in (posixpath.join(level, name) for level in levels for name in scan(level).folders):
        if path not in levels and not scan(path).images:
            yield from (posixpath.join(path, name) for name in scan(path).label_files)


def _files_beside(root: Location) -> Iterator[Location]:
    """Yields the lists beside a folder, such as Kaggle's `train.csv` beside `train/`."""
    kind, stem = splits.kind_in(root.name), root.name.partition(".")[0]
    is_part_of_a_dataset = kind is not None or layout.holds_images(stem)
    for file in _tables_in(root.parent, kind):
        if is_part_of_a_dataset or _SAYS_LABELS.search(file.name.lower()):
            yield file


def _tables_in(folder: Location, kind: str | None) -> list[Location]:
    """Returns the readable lists of one split, in a folder that the user did not name."""
    with splits.unless_out_of_reach():
        names = [child.name for child in folder.children(_NEIGHBOURS)]
        tables = [n for n in names if n.lower().endswith(TABLE_ENDINGS) and _is_for(kind, n)]
        return [file for name in tables[:_NEIGHBOURS] if _is_readable(file := folder / name)]
    return []


def _is_readable(file: Location) -> bool:
    with splits.unless_out_of_reach():
        return bool(file.head)
    return False


def _lists_images(name: str, head: str, images: set[str]) -> bool:
    """Tells whether most lines at a file's start name one of the images, and say more about it."""
    if name.lower().endswith((".json", ".xml")):
        return not images.isdisjoint(re.split(r'["<>/\\]', head))
    if not name.lower().endswith(TABLE_ENDINGS):
        return False
    lines = [line for line in head.splitlines() if line.strip()]
    # A number alone is an image's id only under a header that says so.
    has_ids = bool(lines and re.search("id|image|file|name", lines[0], re.IGNORECASE))
    stems = {image.rpartition(".")[0] for image in images}
    known = images | {stem for stem in stems if has_ids or not stem.isdigit()}

    def names_an_image(line: str) -> bool:
        for separators in (r'[,;\t|"]', r'[,;|"\s]'):
            cells = [cell.strip() for cell in re.split(separators, line) if cell.strip()]
            if len(cells) > 1 and any(re.split(r"[/\\]", cell)[-1] in known for cell in cells):
                return True
        return False

    return 2 * sum(map(names_an_image, lines)) >= max(len(lines) - 1, 1)


def _head(file: Location) -> str:
    """Returns the start of a file as text that is good enough to search for names."""
    if not file.is_file:
        return ""
    with reading(file):
        data = file.blob.read(0, min(_HEAD_BYTES, file.blob.size))
    return os.fsdecode(data.replace(b"\0", b""))  # Without its zeros, UTF-16 reads as ASCII.

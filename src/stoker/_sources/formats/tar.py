"""Tar files: trees of class folders, one file for each class, or WebDataset shards."""

import dataclasses
import itertools
import posixpath
import re
from collections.abc import Sequence
from functools import partial
from typing import IO, Any

import numpy as np

from stoker._base.errors import ChoiceNeeded, printable, some_of
from stoker._base.strings import Strings
from stoker._sources import splits
from stoker._sources.classes import Classes
from stoker._sources.containers import archives, shards
from stoker._sources.containers.archive_storage import ArchiveStorage
from stoker._sources.containers.container import Container
from stoker._sources.containers.spans import Contents, how_read, make_spans
from stoker._sources.folders import label_files, layout, trees
from stoker._sources.folders.layout import Extensions, LabelSource, Numbered, TreeOptions
from stoker._sources.formats import folder, webdataset, webdataset_keys
from stoker._sources.splits import Splits
from stoker._storage.cache.tables import Table, Unpacked, unpacked_blob
from stoker._storage.location import Location
from stoker._storage.storage import Blob

_ENDINGS = (".tar", ".tgz", ".tar.gz", ".tar.bz2", ".tar.xz")
_ENDING = re.compile(f"({'|'.join(map(re.escape, _ENDINGS))})$", re.IGNORECASE)
_CLASS_NAME = re.compile(r"(n|(class|category|label)[-_ ]?)\d+", re.IGNORECASE)  # n01 is WordNet's.


def detect(location: Location) -> bool:
    return shards.are_shards(location, _ENDINGS, archives.first_tar_names)


def open(
    location: Location,
    *,
    split: str | None = None,
    classes: Classes | None = None,
    numbered: Numbered = None,
    labels: LabelSource = None,
    image: str | None = None,
    target: str | Sequence[str] | None = None,
    allow_missing: bool = False,
    extensions: Extensions = None,
    **reader_options: Any,
) -> Any:
    """Opens tar files as WebDataset shards, or as a tree of folders.

    They are shards if most images have a usual target beside them, or if you pass `image=` or
    `target=`. Otherwise they make one tree, which takes the options of a folder:

    - Class folders inside are joined across the files.
    - Files such as `n01440764.tar`, or numbered files named `class`, `category` or `label`, are one
      class each.
    - A numbered series of only images has no classes. A list beside it that names those images is
      an error, and so is a label file inside a tree of several tar files.
    - Other names, such as `cat.tar` and `dog.tar`, are an error. `labels="folders"` makes each file
      a class, and `labels="none"` gives no labels.

    A plain tar file is read in place, and a compressed one is unpacked once into the cache folder.

    In shards, numbers, text, JSON, `npy`, `npz` and pickles are decoded, and other fields stay
    bytes. A batch holds captions and dicts as lists. A key may contain dots, so `cat.v2.jpg` goes
    with `cat.v2.cls` and with `cat.v2.jpg.cls`. If you name a field that has a dot, such as
    "left.jpg", keys end at the first dot, as in the `webdataset` package. A shard whose samples'
    files are not adjacent is copied once into the cache folder, unless the target is a label.

    Args:
        image: The image's field, with alternatives as in "jpg;png". It is needed if a sample has
            two images, not counting masks and the like.
        target: A field. A list of fields, or "*" for all, gives a dict for each sample. By default
            it is the first of `cls`, `class`, `txt`, `text`, `caption` and `json` that exists.
            Samples with only other fields need it, or `labels="none"`.
        allow_missing: Reads an incomplete set of shards, leaves out samples that lack an image, and
            gives -1 or an empty target to those that lack a target. Each is otherwise an error.
    """
    options = TreeOptions(split, classes, numbered, labels, extensions)
    if location.is_file and "directories" in (table := _table(location)):
        is_inside = split is not None and not shards.are_split(location, _ENDINGS, split)
        inner = dataclasses.replace(options, split=split if is_inside else None)
        columns = {"image": image, "target": target}
        given = reader_options | {name: each for name, each in columns.items() if each is not None}
        source = folder.read_label_file_in(_archive(location, table), inner, given)
        if source is not None:
            shards.files_of_split(location, _ENDINGS, None if is_inside else split)
            return source
    folder.check_options(location, reader_options, "tar", "image", "target", "allow_missing")
    if image is None and target is None:
        is_inside = split is not None and _is_split_inside(location, split)
        outer = None if is_inside else split
        files = shards.files_of_split(location, _ENDINGS, outer)
        if not _could_be_classes(list(map(_stem, files)), options):  # Fail before the long scan.
            shards.check_series(location, files, allow_missing)
        tables = shards.scan_all(files, _table)
        tree, are_classes = _as_tree(location, files, tables, options)
        if not are_classes:
            shards.check_series(location, files, allow_missing)
        if tree is not None:
            options = dataclasses.replace(options, split=split if is_inside else None)
            return _open_tree(location, outer, files, tables, tree, options)
    options.check_no_folders_needed(location)
    return open_shards(
        location,
        split=split,
        classes=classes,
        labels=labels,
        image=image,
        target=target,
        allow_missing=allow_missing,
    )


def open_shards(
    location: Location,
    *,
    split: str | None = None,
    classes: Classes | None = None,
    labels: LabelSource = None,
    image: str | None = None,
    target: str | Sequence[str] | None = None,
    allow_missing: bool = False,
) -> Container:
    """Opens tar files as WebDataset shards."""
    TreeOptions(labels=labels).check_no_folders_needed(location)
    if labels == "none" and target is not None:
        raise ValueError("target= and labels='none' contradict each other; pass one")
    found = _shards(shards.find_shards(location, _ENDINGS, split, allow_missing))
    others = Splits[list[Location]]()
    if classes is None and labels is None:
        others = shards.other_splits(location, _ENDINGS, split)
    options = webdataset.Options(image, target, classes, labels == "none", allow_missing)
    remark = f"{len(found):,} WebDataset shard(s), {how_read([s.table for s in found])}"
    return webdataset.samples(location, found, options, others.deferred(_shards), remark)


def _shards(files: list[Location]) -> list[webdataset.Shard]:
    tables = shards.scan_all(files, _table)
    return [webdataset.Shard(f, _blob(f, t), t) for f, t in zip(files, tables, strict=True)]


def _is_split_inside(location: Location, split: str) -> bool:
    """Tells whether `split` names a folder inside the files, and not some of the files."""
    if location.is_file and (table := _table(location))["is_tree"]:
        return any(d.folders for d in trees.directories_of(table).values())
    return not shards.are_split(location, _ENDINGS, split)


def _open_tree(
    location: Location,
    split: str | None,
    files: list[Location],
    tables: list[Table],
    tree: Table,
    options: TreeOptions,
) -> Container:
    def tree_of(others: list[Location]) -> Table | None:
        return _as_tree(others[0].parent, others, shards.scan_all(others, _table), options)[0]

    place = location if len(files) > 1 else files[0]
    contents = Contents.joined(list(map(_all_members, files, tables)))
    rows, labels, found = trees.choose(
        place,
        tree,
        options,
        lambda: shards.other_splits(location, _ENDINGS, split).deferred(tree_of),
        folder.files_in(_archive(files[0], tree)) if tree is tables[0] else None,
    ).wanted(options, contents.names.texts)
    if not found.classes and options.labels is None:
        label_files.check_none_beside_shards(place, files[0], [contents.names])
    contents = dataclasses.replace(contents, spans=contents.spans[rows])
    remark = "; ".join(filter(None, [f"tar, {how_read(tables)}", found.remark()]))
    return Container(place, contents, labels, found.classes, remark=remark)


def _as_tree(
    place: Location, files: list[Location], tables: list[Table], options: TreeOptions
) -> tuple[Table | None, bool]:
    """Returns the files' one tree, or None for shards; and whether each file is a class."""
    if not all("directories" in table for table in tables):
        return None, False
    stems, tops = list(map(_stem, files)), list(map(_innermost, tables))
    names = [""] * len(tables)
    has_folders = any(trees.scanner(t)(top).folders for t, top in zip(tables, tops, strict=True))
    if len(tables) == 1 and (has_folders or not _is_one_class(stems[0], options)):
        return tables[0] if tables[0]["is_tree"] or options.labels else None, False
    if has_folders:
        tops = list(map(_above_classes, stems, tables, tops))
    elif options.labels != "none":
        names = _class_names(place, stems, list(map(posixpath.basename, tops)), options) or names
    if not (has_folders or any(names) or any(table["has_merged_images"] for table in tables)):
        return None, False
    firsts = itertools.accumulate((len(table["names"]) for table in tables), initial=0)
    return trees.merged(list(map(trees.Branch, tables, tops, names, firsts))), names == stems


def _is_one_class(stem: str, options: TreeOptions) -> bool:
    """A split of one file for each class may have just one class."""
    return options.is_class(stem) or (options.labels == "folders" and not splits.word_in(stem))


def _could_be_classes(stems: list[str], options: TreeOptions) -> bool:
    return not _is_series(stems) or _are_said_to_be_classes(stems, options)


def _are_said_to_be_classes(names: list[str], options: TreeOptions) -> bool:
    return (
        options.labels == "folders"
        or all(map(options.is_class, names))
        or (options.numbered in (True, False) and all(map(str.isdigit, names)))
        or all(map(_CLASS_NAME.fullmatch, names))
    )


def _class_names(
    place: Location, stems: list[str], folders: list[str], options: TreeOptions
) -> list[str] | None:
    """Returns the class of each file whose images lie in one folder, or None if they are shards.

    A folder inside a file is a class folder like any other. A file's own name is a class only if
    the options say so, or if it cannot be anything else.
    """
    has_folders = all(folders) and len(set(folders)) > 1
    if has_folders and (_are_said_to_be_classes(folders, options) or not _are_numbered(folders)):
        return folders
    if _are_said_to_be_classes(stems, options):
        return stems
    if _is_series(stems) and (not has_folders or folders == stems or _is_padded(folders)):
        return None
    what, names = ("folders", sorted(set(folders))) if has_folders else ("files", stems)
    raise ChoiceNeeded(
        f"{printable(place)}: the {what} {some_of(names)} could be classes or shards; pass "
        "labels='folders' if each is a class, or labels='none' if the images have no labels"
    )


def _is_series(stems: list[str]) -> bool:
    """Tells whether files are named like shards: `x-0` and `x-1`, `0000`, or by split."""
    if all(map(str.isdigit, stems)):
        return _is_padded(stems)
    return _are_numbered(stems) or all(map(splits.word_in, stems))


def _are_numbered(names: list[str]) -> bool:
    return len({re.sub(r"\d+", "", name) for name in names}) == 1


def _is_padded(names: list[str]) -> bool:
    return any(re.search(r"(?<!\d)0\d{3}", name) for name in names)


def _stem(file: Location) -> str:
    return _ENDING.sub("", file.name)


def _innermost(table: Table) -> str:
    """Returns the first folder that holds more than just one other folder."""
    scan, top = trees.scanner(table), ""
    while not scan(top).images and len(scan(top).folders) == 1:
        top = posixpath.join(top, scan(top).folders[0])
    return top


def _above_classes(stem: str, table: Table, innermost: str) -> str:
    """Returns the folder at which a file joins the others' tree.

    A split's folder stays in the tree, unless the file is named for a split and so was chosen.
    """
    parts = innermost.split("/")
    if not trees.scanner(table)(innermost).folders:
        parts.pop()
    if not splits.word_in(stem):
        parts = list(itertools.takewhile(lambda part: not splits.kind_of(part), parts))
    return "/".join(parts)


def _archive(location: Location, table: Table) -> ArchiveStorage:
    def members(file: Location) -> tuple[Table, Contents]:
        own = table if file is location else _table(file)
        return own, _all_members(file, own)

    return ArchiveStorage(location, members)


def _all_members(file: Location, table: Table) -> Contents:
    spans = make_spans(table["offsets"], table["sizes"])
    return Contents.of_file(file, _blob(file, table), spans, table["names"])


def _blob(file: Location, table: Table) -> Blob:
    return unpacked_blob(table) if table["unpacked"] else file.blob


def _table(file: Location) -> Table:
    return file.table("tar", partial(_scan, file))


def _scan(location: Location, unpacked: Unpacked) -> Table:
    members, numbers = [], []
    with archives.plain_tar(location, unpacked) as file:
        for member in archives.tar_members(file):
            members.append(member)
            numbers.append(webdataset_keys.number_in(member, partial(_content, file, member)))
    names = [member.name for member in members]
    table = {
        "names": Strings.of(names),
        "offsets": np.array([member.offset for member in members], np.int64),
        "sizes": np.array([member.size for member in members], np.int64),
        "numbers": np.array(numbers, np.int64),
        **webdataset_keys.group(members),
    }
    if webdataset_keys.share_with_targets(table) > 0.5:
        return table | {"is_tree": False}
    return table | trees.index_tree(names) | _tree_facts(table, names)


def _tree_facts(table: Table, names: list[str]) -> Table:
    """Notes whether WebDataset's keys would merge images, such as `cat.0.jpg` and `cat.1.jpg`."""
    is_bare = not table["twice"] and not webdataset_keys.share_with_targets(table)
    has_merged_images = is_bare and webdataset_keys.has_merged_images(table)
    folders = {posixpath.dirname(name) for name in names if layout.is_image(name)}
    # One folder gives no labels, so what lies beside its images is more likely their targets.
    is_tree = len(folders) > 1 or (any(folders) and not webdataset_keys.has_companions(table))
    return {"is_tree": is_tree or has_merged_images, "has_merged_images": has_merged_images}


def _content(file: IO[bytes], member: archives.TarMember) -> bytes:
    file.seek(member.offset)
    return file.read(member.size)

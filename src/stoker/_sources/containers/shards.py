"""Datasets of many files of one kind: finding them, checking that none is lost, and scanning.

Shards can be given as a folder, a list, or a pattern with braces or stars. In a folder they are
found at any depth. A folder with several groups, such as `small-000.tar` and `full-000.tar`, is an
error, and a pattern chooses one group or joins them.

A missing shard is an error, unless you pass `allow_missing=True`. stoker sees one in a gap among
numbered files, and in names that state their count, such as `train-00002-of-00008`. In a folder or
under stars, it also sees a lost first or last shard that has left a trace: a file such as
`00009_stats.json` or `00009.tar.part`, or its name in `_info.json`, `sizes.json`, `index.json` or
`md5sums`. A series with leading zeros must start at 0 or 1, or continue that of another split.
Otherwise the files do not say how many there were, so give a range such as `train-{0000..0146}.tar`
to have every name checked. A list or a pattern may leave out shards that exist.
"""

import itertools
import math
import os
import posixpath
import re
from collections import defaultdict
from collections.abc import Callable, Collection, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import partial

from stoker._base import limits
from stoker._base.errors import (
    ChoiceNeeded,
    DataError,
    NoImagesError,
    first_few,
    printable,
    some_of,
    unreadable,
)
from stoker._base.progress import progress
from stoker._sources import splits
from stoker._sources.folders.layout import is_image
from stoker._sources.splits import Splits
from stoker._storage.cache.tables import Table
from stoker._storage.location import Location
from stoker._storage.patterns import is_glob, natural_order

Endings = tuple[str, ...]
_Listed = list[tuple[str, Location]]  # each file with its path from the dataset's folder

# To tell a folder's format, this many entries are read in each of its first few folders with data.
_ENTRIES, _FOLDERS_WITH_DATA, _FOLDERS = 100, 4, 200
_LOCAL_THREADS, _REMOTE_THREADS = 4, 16

_COUNTED = re.compile(r"(?P<start>.*?)(?P<number>\d+)(?P<of>[-_.]?of[-_.]?)(?P<count>\d+)[^/]*")
_HASH = re.compile(r"(?<![^\W_])(?=\d*[a-f])[0-9a-f]{8,}(-[0-9a-f]{4,})*(?![^\W_])")
_GROUP = re.compile(r"(.*?[^\W\d_]\d*)[-_.]\d+(?![^\W_])")
# timm, open_clip, wids and checksum tools list the shards in these.
_MANIFEST = re.compile(
    r"_?info\.json|sizes\.json|(\w*index|manifest)\.json|(md5|sha\d+)sums?(\.txt)?", re.I
)
_MAX_MANIFEST = 16 << 20
_NUMBER = re.compile(r"([0-9]+)")


def sample_shard(location: Location, endings: Endings) -> Location | None:
    """Returns a file to tell the format by, unless it is a stray one in a folder of images."""
    if location.members or not location.is_folder:
        return location.members[0] if location.members else location

    def is_data(file: Location) -> bool:
        return is_image(file.name) or file.name.lower().endswith(endings)

    folders = itertools.islice(_walk(location, "", _ENTRIES, ()), _FOLDERS)
    with_data = filter(None, ([*filter(is_data, files)] for _, files in folders))
    seen = [file for files in itertools.islice(with_data, _FOLDERS_WITH_DATA) for file in files]
    found = [file for file in seen if not is_image(file.name)]
    return found[0] if found and 2 * len(found) >= len(seen) else None


def are_shards(location: Location, endings: Endings, fits: Callable[[Location], object]) -> bool:
    """Tells whether the files have a format. A name is enough, in case one is damaged."""
    shard = sample_shard(location, endings)
    return bool(shard and shard.is_file and (shard.name.lower().endswith(endings) or fits(shard)))


def find_shards(
    location: Location, endings: Endings, split: str | None, allow_missing: bool = False
) -> list[Location]:
    """Returns the files of one split in natural order, and checks that they are complete."""
    files = files_of_split(location, endings, split)
    check_series(location, files, allow_missing)
    return files


def files_of_split(location: Location, endings: Endings, split: str | None) -> list[Location]:
    """Returns the files of one split. Files that the user has named need no `split`."""
    found = _listed(location, endings)
    if split is not None or not _are_named(location):
        found = [found[row] for row in splits.rows_of_split(location, split, [p for p, _ in found])]
    return [shard for _, shard in found]


def are_split(location: Location, endings: Endings, split: str) -> bool:
    """Tells whether the files are named for splits, whether for that one or for others."""
    paths = [path for path, _ in _listed(location, endings)]
    return any(map(splits.word_in, paths)) or bool(splits.rows_with(split, paths))


def other_splits(location: Location, endings: Endings, split: str | None) -> Splits[list[Location]]:
    """Finds the files of the dataset's other splits, in the folder that was opened or beside it."""
    first = files_of_split(location, endings, split)[0]
    if not (
        splits.word_in("/".join(str(first).split("/")[-4:])) or splits.of_files([first.name])[0]
    ):
        return Splits()
    folder = first.parent if _are_named(location) else location
    with splits.unless_out_of_reach():
        if folder.is_folder:
            listed = _below(folder, endings, recurse=not _are_named(location))
            if (found := _splits_among(listed, first)).others:
                return found
    beside = splits.siblings(location if location.is_file else folder)
    others = {
        name: [other] if other.is_file else [file for _, file in _below(other, endings)]
        for name, other in beside.others.items()
    }
    return Splits(beside.own, {name: files for name, files in others.items() if files})


def _splits_among(listed: _Listed, own: Location) -> Splits[list[Location]]:
    """Groups a folder's files by split. Files of another configuration or dataset are left out."""
    paths = [path for path, _ in listed]
    names = splits.of_files(paths)
    row = next((row for row, (_, file) in enumerate(listed) if str(file) == str(own)), None)
    if row is None or not names[row]:
        return Splits()

    def dataset_of(row: int) -> tuple[str, str]:
        name = posixpath.basename(paths[row])
        start = name.rpartition(names[row])[0] if splits.word_in(name) else ""
        return splits.configuration_of(paths[row]), start

    others = defaultdict(list)
    for other, name in enumerate(names):
        if name and name != names[row] and dataset_of(other) == dataset_of(row):
            others[name].append(listed[other][1])
    return Splits(names[row], dict(others))


def scan_all(shards: Sequence[Location], scan: Callable[[Location], Table]) -> list[Table]:
    """Scans every shard. Each rank starts at another shard, so that ranks share the work."""
    first = int(os.environ.get("RANK", "0")) * len(shards) // int(os.environ.get("WORLD_SIZE", "1"))
    order = [(first + i) % len(shards) for i in range(len(shards))]
    pool = ThreadPoolExecutor(_REMOTE_THREADS if shards[0].is_remote else _LOCAL_THREADS)
    tables = {}
    try:
        with progress(f"Indexing {shards[0].name}", len(shards), transient=True) as advance:
            # A single shard is scanned on this thread, where Ctrl-C can stop it.
            results = (pool.map if len(shards) > 1 else map)(scan, [shards[i] for i in order])
            for number, table in zip(order, results, strict=True):
                tables[number] = table
                advance(1)
    finally:
        pool.shutdown(wait=False, cancel_futures=True)
    return [tables[number] for number in range(len(shards))]


def _are_named(location: Location) -> bool:
    """Tells whether the user gave a file, a pattern or a list, and not a folder."""
    return bool(location.members) or not location.is_folder


def _listed(location: Location, endings: Endings, recurse: bool = True) -> _Listed:
    if _are_named(location):
        files = location.members or [location]
        top = posixpath.dirname(posixpath.commonprefix([str(file) for file in files]))
        return [(str(file)[len(top) :].lstrip("/"), file) for file in files]
    if not (found := _below(location, endings, recurse)):
        raise NoImagesError(f"{printable(location)}: expected {endings[0]} files; found none")
    return found


def _below(folder: Location, endings: Endings, recurse: bool = True) -> _Listed:
    folders = itertools.islice(_walk(folder, "", None, ()), None if recurse else 1)
    found = [(path + file.name, file) for path, files in folders for file in files]
    found = [(path, file) for path, file in found if path.lower().endswith(endings)]
    return sorted(found, key=lambda each: natural_order(each[0]))


def _walk(
    folder: Location, path: str, most: int | None, above: tuple[str, ...]
) -> Iterator[tuple[str, list[Location]]]:
    """Yields the path and the files of each folder. Links that lead back up are not followed."""
    if folder.identity in above:
        return
    if most is None and len(above) > limits.nesting():
        raise unreadable(folder, str(limits.too_deep("folders")))
    files, folders = list[Location](), list[Location]()
    for child in folder.children(most):
        # Images are not asked whether they are folders, which saves a `stat` for each.
        (files if is_image(child.name) or not child.is_folder else folders).append(child)
    yield path, files
    for child in folders:
        yield from _walk(child, f"{path}{child.name}/", most, (*above, folder.identity))


def check_series(location: Location, files: Sequence[Location], allow_missing: bool) -> None:
    """Raises if a numbered shard is lost or doubled, or if a folder mixes several series.

    A pattern or a list may choose some of the shards, provided that the others exist.
    """
    if location.members is None and not location.is_folder:
        return
    paths = [str(file) for file in files]
    if location.members is None:
        _check_one_group(location, [file.name for file in files])
    missing = first_few(itertools.chain(_missing_counted(location, paths), _gaps(paths)))
    if missing and location.members and not allow_missing:
        missing = _not_there(files, missing)
    if not (missing or allow_missing) and (location.members is None or is_glob(location.path)):
        missing = _missing_at_the_ends(files)
    if missing and not allow_missing:
        raise ChoiceNeeded(
            f"{printable(location)} lacks {some_of(map(posixpath.basename, missing))}; restore "
            "the missing shards, or pass allow_missing=True to read only those that are there"
        )


def _missing_at_the_ends(files: Sequence[Location]) -> list[str]:
    """Finds a lost first or last shard of a series that states no count.

    One is lost if it has left a trace, such as its index or its name in a manifest; or if a
    series with leading zeros starts above 1, and no other split has the number before that.
    """
    by_path, missing = {str(file): file for file in files}, []
    for name_of, numbers in _series(list(by_path)):
        low, high = min(numbers), max(numbers)
        first, last = by_path.get(name_of(low)), by_path.get(name_of(high))
        if not (first and last and first.parent.path == last.parent.path) or _step(numbers) > 1:
            continue
        folder = first.parent
        names = [child.name for child in folder.children()]
        ends = [posixpath.basename(name_of(n)) for n in (low - 1, high + 1) if n >= 0]
        ends = [name for name in ends if name not in names]
        missing += [name for name in ends if _has_trace(name, folder, names)]
        before = posixpath.basename(name_of(low - 1))
        starts_late = low > 1 and _is_padded(_NUMBER.findall(before))
        if starts_late and before in ends and before not in missing:
            every = [*names, *_names_in_other_splits(folder)]
            if not any(str(low - 1) in map(_unpadded, _NUMBER.findall(name)) for name in every):
                missing.append(before)
    return missing


def _has_trace(shard: str, folder: Location, names: list[str]) -> bool:
    """Tells whether `x-9.tar` has left a file like `x-9_stats.json`, or is named in a manifest."""
    stem = re.compile(re.escape(re.sub(r"\.[A-Za-z][^/]*$", "", shard)) + r"[._-]")
    if any(map(stem.match, names)):
        return True
    manifests = [folder / name for name in names if _MANIFEST.fullmatch(name)]
    listed = re.compile(rb"(?<![\w.-])" + re.escape(os.fsencode(shard)))
    small = (file for file in manifests if file.is_file and file.blob.size <= _MAX_MANIFEST)
    return any(listed.search(file.read()) for file in small)


def _names_in_other_splits(folder: Location) -> list[str]:
    others = splits.siblings(folder).others.values()
    return [child.name for other in others for child in other.children()]


def _unpadded(number: str) -> str:
    return str(int(number))


def _check_one_group(place: Location, names: list[str]) -> None:
    matches = filter(None, (_GROUP.match(_HASH.sub("", name)) for name in names))
    groups = {_NUMBER.sub("", match[1]): match[1] for match in matches}
    if len(groups) > 1:
        patterns = some_of(sorted(f"{start}*" for start in groups.values()))
        raise ChoiceNeeded(
            f"{printable(place)} holds several groups of files; open a pattern for one of them "
            f"({patterns}), or a pattern such as * to join them"
        )


def _missing_counted(place: Location, paths: list[str]) -> Iterator[str]:
    """Yields what is absent among files that state their count, as `x-00002-of-00008` does."""
    series: defaultdict[str, dict[int, re.Match[str]]] = defaultdict(dict)
    for match in filter(None, map(_COUNTED.fullmatch, dict.fromkeys(paths))):
        numbers = series[match["start"]]
        other = numbers.get(int(match["number"])) or next(iter(numbers.values()), match)
        if int(match["number"]) in numbers or int(other["count"]) != int(match["count"]):
            names = " and ".join(posixpath.basename(each.string) for each in (other, match))
            raise unreadable(place, f"{names} are of two versions; open a pattern for one of them")
        numbers[int(match["number"])] = match
    for start, numbers in series.items():
        first = numbers[min(numbers)]
        count, end = int(first["count"]), first.string[first.end("number") :]
        for number in range(1, count + 1) if count in numbers else range(count):
            if number not in numbers:
                yield f"{start}{number:0{len(first['number'])}}{_HASH.sub('*', end)}"


def _gaps(paths: list[str]) -> Iterator[str]:
    """Yields the names that are absent between the lowest and the highest of numbered files."""
    for name_of, numbers in _series(paths):
        for number in range(min(numbers), max(numbers), _step(numbers)):
            if number not in numbers:
                yield name_of(number)


def _step(numbers: Collection[int]) -> int:
    step = math.gcd(*numbers)  # Some tools name a shard for its first sample: 0, 1000, 2000.
    return step if step >= 100 else 1


def _series(paths: list[str]) -> Iterator[tuple[Callable[[int], str], set[int]]]:
    """Yields each series of files that states no count: how it names a shard, and its numbers."""
    by_form = defaultdict(set)
    for path in itertools.filterfalse(_COUNTED.fullmatch, paths):
        folder, name = posixpath.split(path)
        parts = tuple(_NUMBER.split(f"{folder}/{_HASH.sub('*', name)}"))
        by_form[parts[::2]].add(parts)
    for alike in by_form.values():
        counts = [len(set(column)) for column in zip(*alike, strict=True)]
        if not (varying := [at for at, count in enumerate(counts) if count > 1]):
            continue
        # The shard's number is the one that differs in every name, or else the last that varies.
        at = next((at for at in varying if counts[at] == len(alike)), varying[-1])
        series = defaultdict(list)
        for parts in alike:
            is_whole = counts[at] == len(alike)
            series[() if is_whole else parts[:at]].append(parts)
        for members in series.values():
            numbers = [parts[at] for parts in members]
            if _count_shards(numbers):
                name_of = partial(_numbered, min(members), at, min(map(len, numbers)))
                yield name_of, set(map(int, numbers))


def _numbered(parts: tuple[str, ...], at: int, width: int, number: int) -> str:
    return "".join([*parts[:at], f"{number:0{width}}", *parts[at + 1 :]])


def _is_padded(numbers: list[str]) -> bool:
    return any(number.startswith("0") for number in numbers)


def _count_shards(numbers: list[str]) -> bool:
    """Tells the numbers of shards from dates, sizes and ids."""
    present = set(map(int, numbers))
    low, high = min(present), max(present)
    return _is_padded(numbers) or low <= 1 or (low < 1000 and high - low < 2 * len(present))


def _not_there(files: Sequence[Location], missing: list[str]) -> list[str]:
    """Of shards that a pattern or a list does not name, returns those that do not exist either."""
    folders = {str(file.parent): file.parent for file in files}
    try:
        if all(folder.is_folder for folder in folders.values()):
            there = [str(child) for folder in folders.values() for child in folder.children()]
            known = {_HASH.sub("*", path) for path in there}
            paths = [str(file) for file in files]
            absent = itertools.chain(_missing_counted(files[0], paths), _gaps(paths))
            return first_few(
                path
                for path in absent
                if _HASH.sub("*", path) not in known and not os.path.exists(path)
            )
        return [path for path in missing if not (files[0].parent / posixpath.basename(path)).entry]
    except DataError:
        return missing

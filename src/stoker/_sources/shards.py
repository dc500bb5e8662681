"""Datasets of many files of one kind: finding them, and scanning each once."""

import os
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor

from stoker._base.errors import NoImagesError, printable
from stoker._base.progress import progress
from stoker._sources import series, splits
from stoker._sources.layout import is_image
from stoker._storage.cache.tables import Table
from stoker._storage.location import Location
from stoker._storage.patterns import natural_order

# How much of a folder is looked at to tell what it holds.
_ENTRIES, _FOLDERS, _DEPTH = 100, 3, 2
_LOCAL_THREADS, _REMOTE_THREADS = 4, 16


def sample_shard(location: Location, endings: tuple[str, ...]) -> Location | None:
    """A file to tell the format by. A folder of images may have an archive lying about."""
    if location.members or not location.is_folder:
        return location.members[0] if location.members else location
    seen = list(_glance(location, _DEPTH))
    found = [file for file in seen if file.name.lower().endswith(endings)]
    return found[0] if found and len(found) >= sum(is_image(file.name) for file in seen) else None


def are_shards(
    location: Location, endings: tuple[str, ...], fits: Callable[[Location], object]
) -> bool:
    """The name counts too, so that a file whose start is damaged is reported as that."""
    shard = sample_shard(location, endings)
    return bool(shard and shard.is_file and (shard.name.lower().endswith(endings) or fits(shard)))


def find_shards(location: Location, endings: tuple[str, ...], split: str | None) -> list[Location]:
    found = _listed(location, endings)
    is_named = bool(location.members) or not location.is_folder
    # Files that the user has named are all wanted, whatever they are called.
    if split is not None or not is_named:
        found = [found[row] for row in splits.rows_of_split(location, split, [p for p, _ in found])]
    if not is_named:
        series.check(location, [path for path, _ in found])
    return [shard for _, shard in found]


def are_split(location: Location, endings: tuple[str, ...], split: str) -> bool:
    """Whether the files are named for splits, be it that one or others."""
    paths = [path for path, _ in _listed(location, endings)]
    return any(map(splits.word_in, paths)) or bool(splits.rows_with(split, paths))


def scan_all(shards: Sequence[Location], scan: Callable[[Location], Table]) -> list[Table]:
    """Ranks that start together each begin elsewhere, and so share the work."""
    first = int(os.environ.get("RANK", "0")) * len(shards) // int(os.environ.get("WORLD_SIZE", "1"))
    order = [(first + i) % len(shards) for i in range(len(shards))]
    pool = ThreadPoolExecutor(_REMOTE_THREADS if shards[0].is_remote else _LOCAL_THREADS)
    tables = {}
    try:
        with progress(f"Indexing {shards[0].name}", len(shards), passing=True) as advance:
            # A lone shard is scanned here, where Ctrl-C can stop it.
            results = (pool.map if len(shards) > 1 else map)(scan, [shards[i] for i in order])
            for number, table in zip(order, results, strict=True):
                tables[number] = table
                advance(1)
    finally:
        pool.shutdown(wait=False, cancel_futures=True)
    return [tables[number] for number in range(len(shards))]


def _listed(location: Location, endings: tuple[str, ...]) -> list[tuple[str, Location]]:
    if location.members or not location.is_folder:
        return [(shard.name, shard) for shard in location.members or [location]]
    found = sorted(_below(location, "", endings, _DEPTH), key=lambda f: natural_order(f[0]))
    if not found:
        raise NoImagesError(f"{printable(location)}: expected {endings[0]} files; found none")
    return found


def _glance(folder: Location, depth: int) -> Iterator[Location]:
    children = folder.children(_ENTRIES)
    inner = [child for child in children if _is_folder(child)]
    yield from (child for child in children if not _is_folder(child))
    for child in inner[:_FOLDERS] if depth else ():
        yield from _glance(child, depth - 1)


def _below(
    folder: Location, path: str, endings: tuple[str, ...], depth: int
) -> Iterator[tuple[str, Location]]:
    for child in folder.children():
        if _is_folder(child):
            yield from _below(child, f"{path}{child.name}/", endings, depth - 1) if depth else ()
        elif child.name.lower().endswith(endings):
            yield path + child.name, child


def _is_folder(location: Location) -> bool:
    """Images are not asked, which saves a `stat` for each."""
    return not is_image(location.name) and location.is_folder

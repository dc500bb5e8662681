"""Parses a label file for each image into one table, which is saved until a file changes."""

import hashlib
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor

from stoker._base.errors import reading
from stoker._base.progress import progress
from stoker._sources.folders.file_tree import FileTree, RemoteTree
from stoker._storage.cache import tables
from stoker._storage.cache.tables import Table

# Makes the table from each file's whole path and its content. An image without a file has neither.
Parser = Callable[[Iterator[tuple[str, bytes]]], Table]

_WORTH_SAVING = 1000  # Fewer local files are parsed about as fast as their table is read.
_REMOTE_THREADS = 32
_FILES_AT_ONCE = 1024


def parsed(tree: FileTree, format: str, paths: list[str], parse: Parser) -> Table:
    """`paths` has the label file of each image, or an empty string if it has none."""
    files = list(filter(None, paths))
    is_worth_saving = len(files) >= _WORTH_SAVING or isinstance(tree, RemoteTree)
    if not (files and is_worth_saving and all(versions := tree.versions(files))):
        return parse(_contents(tree, paths))
    identity = f"{format} {tree.root.identity} {_digest(paths)}"
    return tables.saved(identity, _digest(versions), lambda _: parse(_contents(tree, paths)))


def _contents(tree: FileTree, paths: list[str]) -> Iterator[tuple[str, bytes]]:
    def read(path: str) -> tuple[str, bytes]:
        if not path:
            return "", b""
        with reading(place := tree.place(path)):
            return place, tree.read(path)

    with (
        ThreadPoolExecutor(_REMOTE_THREADS) as pool,
        progress("Reading labels", len(paths), transient=True) as advance,
    ):
        for start in range(0, len(paths), _FILES_AT_ONCE):
            some = paths[start : start + _FILES_AT_ONCE]
            yield from pool.map(read, some) if isinstance(tree, RemoteTree) else map(read, some)
            advance(len(some))


def _digest(texts: list[str]) -> str:
    return hashlib.sha256("\0".join(texts).encode(errors="surrogatepass")).hexdigest()

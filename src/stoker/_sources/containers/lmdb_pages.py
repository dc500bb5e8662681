"""Finds where each value of an LMDB database is, by walking the pages of its tree.

liblmdb is not used for reading. It maps the file, so a cut-off one kills the process; it wants a
lock file, and one handle in each process; and it cannot read from an object store.
"""

import struct
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from typing import NamedTuple

from stoker._storage.storage import Blob, cut_off

_MAGIC = b"\xde\xc0\xef\xbe"
# By the version of the data, which is 1 for LMDB 0.9 and 3 for LMDB 1.0.
_HEADER_BYTES = {1: 16, 3: 24}
_BRANCH, _LEAF = 1, 2
_ON_OWN_PAGES = 1
# Of a meta page: version, page size, and the main tree's flags, depth, entries and root.
_META = struct.Struct("<4xI16xI44x4xHH24xQQ8xQ")
_NODE = struct.Struct("<IHH")
_PAGES_AT_ONCE, _THREADS = 1024, 32


class Value(NamedTuple):
    key: bytes
    offset: int
    size: int
    content: bytes | None  # of a small one, which lies beside its key


class _Tree(NamedTuple):
    version: int
    page_size: int
    flags: int
    depth: int
    entries: int
    root: int
    transaction: int


def is_lmdb(head: bytes) -> bool:
    return any(head[at : at + 4] == _MAGIC for at in _HEADER_BYTES.values())


def values(blob: Blob) -> list[Value]:
    """Lists a database's values in the order of their keys."""
    tree = _latest_tree(blob)
    numbers = [tree.root] if tree.entries else []
    for _ in range(tree.depth - 1):
        numbers = [child for page in _pages(blob, tree, numbers) for child in _children(tree, page)]
        if len(numbers) > blob.size // tree.page_size:
            raise ValueError("its tree is damaged: it has more pages than the file")
    found = [value for page in _pages(blob, tree, numbers) for value in _values(tree, page)]
    if len(found) != tree.entries:
        raise ValueError(f"it is damaged: {len(found):,} of its {tree.entries:,} records are there")
    for value in found:
        if value.offset + value.size > blob.size:
            raise ValueError(f"in {value.key!r}, {cut_off(blob.size, value.offset + value.size)}")
    return found


def _latest_tree(blob: Blob) -> _Tree:
    first = _tree_at(blob, 0)
    if not 512 <= first.page_size <= 1 << 16:
        raise ValueError("its first page is damaged, or it was written on a 32-bit machine")
    tree = max(first, _tree_at(blob, first.page_size), key=lambda tree: tree.transaction)
    if tree.flags & 4:
        raise ValueError("it has several values for a key, which no known layout does")
    return tree


def _tree_at(blob: Blob, offset: int) -> _Tree:
    page = blob.read(offset, max(_HEADER_BYTES.values()) + _META.size)
    if not is_lmdb(page):
        raise ValueError("it is no LMDB database, or its first pages are damaged")
    start = page.index(_MAGIC, min(_HEADER_BYTES.values()))
    tree = _Tree(*_META.unpack_from(page, start))
    if _HEADER_BYTES.get(tree.version) != start:
        raise ValueError(f"it has version {tree.version} of LMDB's format; 1 and 3 can be read")
    return tree


class _Page(NamedTuple):
    number: int
    data: bytes


def _pages(blob: Blob, tree: _Tree, numbers: list[int]) -> Iterator[_Page]:
    """Reads pages. They lie all over the file, so on a network many are requested at once."""

    def read(number: int) -> _Page:
        return _Page(number, blob.read(number * tree.page_size, tree.page_size))

    with ThreadPoolExecutor(_THREADS) as pool:
        for start in range(0, len(numbers), _PAGES_AT_ONCE):
            yield from pool.map(read, numbers[start : start + _PAGES_AT_ONCE])


def _nodes(tree: _Tree, page: _Page, kind: int) -> list[int]:
    """Returns the offsets of a page's nodes."""
    header = _HEADER_BYTES[tree.version]
    base = header if tree.version > 1 else 0
    flags, lower = struct.unpack_from("<HH", page.data, header - 6)
    count = (lower + base - header) // 2
    own_number = int.from_bytes(page.data[:8], "little")
    if own_number == page.number and flags & 0x6F == kind and 0 <= count < tree.page_size // 8:
        nodes = [base + at for at in struct.unpack_from(f"<{count}H", page.data, header)]
        if all(header <= node <= tree.page_size - _NODE.size for node in nodes):
            return nodes
    raise ValueError(f"its page {page.number} is damaged")


def _children(tree: _Tree, page: _Page) -> list[int]:
    return [int.from_bytes(page.data[at : at + 6], "little") for at in _nodes(tree, page, _BRANCH)]


def _values(tree: _Tree, page: _Page) -> Iterator[Value]:
    data, padded = page.data, tree.version > 1
    for node in _nodes(tree, page, _LEAF):
        size, flags, key_size = _NODE.unpack_from(data, node)
        key = data[node + _NODE.size : node + _NODE.size + key_size]
        at = node + _NODE.size + key_size + (key_size % 2 if padded else 0)
        if flags > _ON_OWN_PAGES:
            raise ValueError(f"it holds named databases, such as {key!r}, which are not read")
        if at + (8 if flags else size) > len(data):
            raise ValueError(f"its page {page.number} is damaged at {key!r}")
        if flags:
            first = int.from_bytes(data[at : at + 8], "little")
            yield Value(key, first * tree.page_size + _HEADER_BYTES[tree.version], size, None)
        else:
            yield Value(key, page.number * tree.page_size + at, size, data[at : at + size])

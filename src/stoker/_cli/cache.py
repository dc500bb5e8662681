"""`stoker cache`."""

import contextlib
import fcntl
import os
import re
import shutil
from collections.abc import Iterator
from datetime import datetime
from typing import Any, NamedTuple

from stoker._cli.report import Block, Columns, Report, counted
from stoker._loader.stats import size_text
from stoker._storage.cache.copies import copy_budget
from stoker._storage.cache.folder import cache_folder
from stoker._storage.cache.index import index_budget

_HOLDS = {
    "index": "Seek indexes",
    "tables": "Listings and offsets",
    "copies": "Copies of remote samples",
    "unpacked": "Unpacked containers",
}
# STOKER_CACHE_DIR may name a folder that has the user's own files too. Only these are ours.
_NAMES = {
    "index": re.compile(r"(?P<entry>[0-9a-f]{16}-\d+\.v\d+\.index)"),
    "copies": re.compile(r"(?P<entry>[0-9a-f]{16})"),
    "tables": re.compile(
        r"(?P<entry>[0-9a-f]{16})(\.v\d+)?\.(npz|lock|[0-9a-f]{16}\.unpacked(\.partial)?)"
    ),
}


class _Entry(NamedTuple):
    """What is stored for one dataset or container."""

    part: str
    paths: list[str]
    bytes: int
    time: float


def run_show() -> Report:
    entries = list(_entries())
    budgets = {"index": index_budget(), "copies": copy_budget()}
    parts = {
        part: _totals([entry for entry in entries if entry.part == part])
        | {"budget": budgets.get(part)}
        for part in _HOLDS
    }
    total = sum(entry.bytes for entry in entries)
    headings = ["Part", "Holds", "Entries", "Size", "Budget", "Newest"]
    table = Columns(headings, [_row(part, facts) for part, facts in parts.items()], left=2)
    facts = {"folder": cache_folder(""), "bytes": total, "parts": parts}
    return Report(facts, [f"{cache_folder('')}: {size_text(total)}", table])


def run_clear(parts: list[str]) -> Report:
    """Nothing tells whether a job is reading an unpacked container, so those have to be named."""
    entries = [entry for entry in _entries() if entry.part in (parts or _HOLDS)]
    outcomes: dict[str, list[_Entry]] = {"removed": [], "in_use": [], "kept": []}
    errors = []
    for entry in entries:
        try:
            is_spared = entry.part == "unpacked" and not parts
            outcomes["kept" if is_spared else _remove(entry)].append(entry)
        except OSError as error:
            errors.append(f"cannot remove {entry.paths[0]}: {error.strerror}")
    totals = {outcome: _totals(own) for outcome, own in outcomes.items()}
    amounts = {
        outcome: f"{counted(own['entries'], 'entry', 'entries')}, {size_text(own['bytes'])}"
        for outcome, own in totals.items()
    }
    blocks: list[Block] = [f"Removed from {cache_folder('')}: {amounts['removed']}"]
    if outcomes["in_use"]:
        blocks.append(f"In use, and kept: {amounts['in_use']}")
    if outcomes["kept"]:
        advice = "when no job is reading them, run: stoker cache clear unpacked"
        blocks.append(f"Unpacked containers, kept: {amounts['kept']}; {advice}")
    return Report({"folder": cache_folder(""), **totals}, blocks, errors=errors)


def _entries() -> Iterator[_Entry]:
    for folder, pattern in _NAMES.items():
        groups: dict[str, list[str]] = {}
        with contextlib.suppress(FileNotFoundError, NotADirectoryError):
            for match in filter(None, map(pattern.fullmatch, os.listdir(cache_folder(folder)))):
                path = os.path.join(cache_folder(folder), match[0])
                groups.setdefault(match["entry"], []).append(path)
        for paths in groups.values():
            is_unpacked = any(".unpacked" in os.path.basename(path) for path in paths)
            with contextlib.suppress(FileNotFoundError):  # A loader has just made room.
                time = max(os.lstat(path).st_mtime for path in paths)
                yield _Entry("unpacked" if is_unpacked else folder, paths, _size(paths), time)


def _size(paths: list[str]) -> int:
    total = 0
    for path in paths:
        inside = (os.path.join(top, name) for top, _, names in os.walk(path) for name in names)
        for file in inside if os.path.isdir(path) else [path]:
            with contextlib.suppress(FileNotFoundError):
                total += os.lstat(file).st_size
    return total


def _remove(entry: _Entry) -> str:
    """Whoever uses an index or copies, or is building a table, holds a lock on one of its paths."""
    with contextlib.ExitStack() as locks, contextlib.suppress(FileNotFoundError):
        for path in entry.paths:
            # NFS gives an exclusive lock only to a writer.
            descriptor = os.open(path, os.O_RDONLY if os.path.isdir(path) else os.O_RDWR)
            locks.callback(os.close, descriptor)
            try:
                fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
            except BlockingIOError:
                return "in_use"
            except OSError:
                continue  # This file system has no locks.
        for path in entry.paths:
            (shutil.rmtree if os.path.isdir(path) and not os.path.islink(path) else os.remove)(path)
    return "removed"


def _totals(entries: list[_Entry]) -> dict[str, Any]:
    newest = max((entry.time for entry in entries), default=None)
    return {
        "entries": len(entries),
        "bytes": sum(entry.bytes for entry in entries),
        "newest": newest and datetime.fromtimestamp(newest).astimezone().isoformat(" ", "seconds"),
    }


def _row(part: str, facts: dict[str, Any]) -> list[str]:
    limit = "" if facts["budget"] is None else size_text(facts["budget"])
    sizes = [f"{facts['entries']:,}", size_text(facts["bytes"]), limit]
    return [part, _HOLDS[part], *sizes, (facts["newest"] or "")[:10]]

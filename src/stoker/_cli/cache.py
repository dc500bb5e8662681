"""`stoker cache`, which shows and clears the cache folder. It imports neither torch nor NumPy."""

from collections.abc import Iterator
from datetime import datetime
from typing import Any

from stoker._base.errors import printable
from stoker._base.limits import size_text
from stoker._cli.report import Block, Columns, Report, counted
from stoker._storage.cache import eviction
from stoker._storage.cache.eviction import Entry
from stoker._storage.cache.folder import cache_folder, copy_budget, index_budget, table_budget
from stoker._storage.cache.locks import held_names

_PARTS = {
    "index": ("Seek indexes", index_budget),
    "tables": ("Listings and offsets", table_budget),
    "copies": ("Copies of remote samples", copy_budget),
    "unpacked": ("Unpacked containers", table_budget),
}


def run_show() -> Report:
    entries = list(_entries())
    parts = {
        part: _totals([entry for own, entry in entries if own == part]) | {"budget": budget()}
        for part, (_, budget) in _PARTS.items()
    }
    total, folder = sum(entry.bytes for _, entry in entries), cache_folder("")
    headings = ["Part", "Holds", "Entries", "Size", "Budget", "Newest"]
    table = Columns(headings, [_row(part, facts) for part, facts in parts.items()], left=2)
    facts = {"folder": folder, "bytes": total, "parts": parts}
    return Report(facts, [f"{printable(folder)}: {size_text(total)}", table])


def run_clear(parts: list[str]) -> Report:
    """Deletes those parts, or all, except what a running job is using."""
    entries = [entry for part, entry in _entries() if part in (parts or _PARTS)]
    outcomes: dict[str, list[Entry]] = {"removed": [], "in_use": []}
    errors, held, folder = [], held_names(), cache_folder("")
    for entry in entries:
        try:
            is_removed = eviction.remove_if_unused(entry, held)
            outcomes["removed" if is_removed else "in_use"].append(entry)
        except OSError as error:
            errors.append(f"cannot remove {printable(entry.paths[0])}: {error.strerror}")
    totals = {outcome: _totals(own) for outcome, own in outcomes.items()}
    amounts = {
        outcome: f"{counted(own['entries'], 'entry', 'entries')}, {size_text(own['bytes'])}"
        for outcome, own in totals.items()
    }
    blocks: list[Block] = [f"Removed from {printable(folder)}: {amounts['removed']}"]
    if outcomes["in_use"]:
        blocks.append(f"In use, and kept: {amounts['in_use']}")
    return Report({"folder": folder, **totals}, blocks, errors=errors)


def _entries() -> Iterator[tuple[str, Entry]]:
    for part in ("index", "tables", "copies"):
        for entry in eviction.entries_in(cache_folder(part)):
            yield "unpacked" if entry.has_unpacked_data else part, entry


def _totals(entries: list[Entry]) -> dict[str, Any]:
    newest = max((entry.last_used for entry in entries), default=None)
    return {
        "entries": len(entries),
        "bytes": sum(entry.bytes for entry in entries),
        "newest": newest and datetime.fromtimestamp(newest).astimezone().isoformat(" ", "seconds"),
    }


def _row(part: str, facts: dict[str, Any]) -> list[str]:
    limit = "with tables" if part == "unpacked" else size_text(facts["budget"])
    sizes = [f"{facts['entries']:,}", size_text(facts["bytes"]), limit]
    return [part, _PARTS[part][0], *sizes, (facts["newest"] or "")[:10]]

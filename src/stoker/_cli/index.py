"""`stoker index`."""

from collections import Counter
from typing import Any

from stoker._base.errors import sample_label
from stoker._base.progress import progress
from stoker._cli.data import Request, Split
from stoker._cli.report import Block, Columns, Report, counted
from stoker._cli.survey import name_of
from stoker._cli.visiting import Visit, visit, windows
from stoker._loader.stats import size_text
from stoker._storage.cache.index import index_folder

_COLUMNS = {
    "samples": "Samples",
    "walked": "Walked now",
    "already_indexed": "Had an index",
    "need_none": "Need none",
    "unreadable": "Unreadable",
}


def run_index(request: Request, workers: int | None) -> Report:
    splits, errors = request.open_all()
    results = [_index(split, workers, errors) for split in splits]
    rows = [
        [split.title, *(f"{facts[name]:,}" for name in _COLUMNS), size_text(facts["index_bytes"])]
        for split, facts in zip(splits, results, strict=True)
    ]
    blocks: list[Block] = [Columns(["", *_COLUMNS.values(), "Index"], rows)]
    if any(facts["index_bytes"] for facts in results):
        blocks.append(f"The indexes are in {index_folder()}")
    if any(facts["walked"] for facts in results):
        blocks.append("A JPEG that is too small to afford an index is walked at every visit.")
    facts = {"path": request.place, "folder": index_folder(), "splits": results}
    return Report(facts, blocks, errors=list(dict.fromkeys(errors)))


def _index(split: Split, workers: int | None, errors: list[str]) -> dict[str, Any]:
    size, counts, last, example = len(split.source), Counter[str](), Visit(), ""
    with progress(f"Indexing {split.title}", size, passing=True) as advance:
        for window in windows(range(size)):
            last = visit(split.source, window, workers, advance)
            counts.update(
                walked=last.index_misses,
                already_indexed=last.index_hits,
                unreadable=len(last.failures),
            )
            if last.failures and not example:
                index, cause = next(iter(last.failures.items()))
                example = f"{sample_label(index, name_of(split.source, index))}: {cause}"
            if last.index_problem and last.index_misses:
                raise OSError(
                    f"cannot keep indexes in {index_folder()}: {last.index_problem}; "
                    "STOKER_CACHE_DIR and STOKER_INDEX_BUDGET set their place and their room"
                )
    if example:
        errors.append(f"{counted(counts['unreadable'], 'file')} cannot be read, such as {example}")
    counts.update(need_none=size - counts.total(), samples=size)
    numbers = {name: counts[name] for name in _COLUMNS}
    return {"split": split.name, **numbers, "index_bytes": last.index_bytes}

"""`stoker index` and `stoker pack`, which prepare a dataset for its first epoch."""

import os
from collections import Counter
from pathlib import Path
from typing import Any

import stoker
from stoker._base.errors import sample_label
from stoker._base.limits import size_text
from stoker._base.progress import progress
from stoker._cli.data import Request, Split
from stoker._cli.report import Block, Columns, Report, counted
from stoker._cli.samples import name_of, windows
from stoker._cli.survey import Decoded, decode_all
from stoker._sources.formats.coco import Coco, RemoteCoco
from stoker._storage.cache.folder import index_folder

_COLUMNS = {
    "samples": "Samples",
    "walked": "Scanned now",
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
        blocks.append("Very small JPEGs are not indexed: the index would be too large a share.")
    facts = {"path": request.place, "folder": index_folder(), "splits": results}
    return Report(facts, blocks, errors=list(dict.fromkeys(errors)))


def _index(split: Split, workers: int | None, errors: list[str]) -> dict[str, Any]:
    size, counts, last, example = len(split.source), Counter[str](), Decoded(), ""
    with progress(f"Indexing {split.title}", size, transient=True) as advance:
        for window in windows(range(size)):
            last = decode_all(split.source, window, workers, advance)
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
                    "STOKER_CACHE_DIR and STOKER_INDEX_BUDGET set their folder and its size"
                )
    if example:
        errors.append(f"{counted(counts['unreadable'], 'file')} cannot be read, such as {example}")
    counts.update(need_none=size - counts.total(), samples=size)
    numbers = {name: counts[name] for name in _COLUMNS}
    return {"split": split.name, **numbers, "index_bytes": last.index_bytes}


def run_pack(request: Request, destination: str) -> Report:
    """Packs each split. Several become `train.lmdb` and so on, in one folder."""
    if not destination:
        raise ValueError("DEST is empty")
    splits, errors = request.open_all()
    if errors:
        raise stoker.DataError(errors[0])
    if isinstance(splits[0].source, Coco | RemoteCoco):
        raise ValueError(f"{request.place}: a pack holds no boxes; stoker index speeds COCO up")
    destination = os.path.expanduser(destination)
    for split in splits if request.found_format() == "folder" else ():
        if Path(destination).resolve().is_relative_to(Path(split.source.root).resolve()):
            raise ValueError(f"{destination} would become a part of the dataset")
    if len(splits) == 1:
        packs = [_pack(splits[0], destination)]
    else:
        places = _places(destination, splits)
        packs = list(map(_pack, splits, places))
    return Report({"path": request.place, "packs": packs}, list(map(_line, packs)))


def _places(folder: str, splits: list[Split]) -> list[str]:
    names = [f"{split.title.replace(os.sep, '_')}.lmdb" for split in splits]
    present = os.listdir(folder) if os.path.lexists(folder) else []
    if others := sorted(name for name in present if name not in names and name[0] != "."):
        raise FileExistsError(
            f"{folder} holds other things, such as {others[0]}; name a new folder"
        )
    return [os.path.join(folder, name) for name in names]


def _pack(split: Split, destination: str) -> dict[str, Any]:
    file = os.path.join(destination, "data.mdb")
    was_there = os.path.exists(file) or os.path.isfile(destination)
    packed = stoker.pack(split.source, destination)
    return {
        "split": split.name,
        "destination": destination,
        "samples": len(packed),
        "classes": len(packed.classes),
        "bytes": os.path.getsize(file if os.path.isdir(destination) else destination),
        "was_there": was_there,
    }


def _line(pack: dict[str, Any]) -> str:
    content = f"{counted(pack['samples'], 'sample')}, {size_text(pack['bytes'])}"
    if pack["was_there"]:
        return f"{pack['destination']} already holds this data: {content}"
    return f"Packed {pack['destination']}: {content}"

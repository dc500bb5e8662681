"""`stoker pack`."""

import os
from pathlib import Path
from typing import Any

import stoker
from stoker._cli.data import Request, Split
from stoker._cli.report import Report, counted
from stoker._loader.stats import size_text


def run_pack(request: Request, destination: str) -> Report:
    """Several splits become `train.lmdb` and so on, in a folder that opens with `split=`."""
    if not destination:
        raise ValueError("DEST is empty")
    splits, errors = request.open_all()
    if errors:
        raise stoker.DataError(errors[0])
    if (format := request.found_format()) == "coco":
        raise ValueError(f"{request.place}: a pack holds no boxes; stoker index speeds COCO up")
    destination = os.path.expanduser(destination)
    for split in splits if format == "folder" else ():
        if Path(destination).resolve().is_relative_to(Path(split.source.root).resolve()):
            raise ValueError(f"{destination} would become a part of the dataset")
    if len(splits) == 1:
        packs = [_pack(splits[0], destination)]
    else:
        places = _places(destination, splits)
        alike = [_with_classes_of(splits[0], split, request) for split in splits]
        packs = list(map(_pack, alike, places))
    return Report({"path": request.place, "packs": packs}, list(map(_line, packs)))


def _places(folder: str, splits: list[Split]) -> list[str]:
    names = [f"{split.title.replace(os.sep, '_')}.lmdb" for split in splits]
    present = os.listdir(folder) if os.path.lexists(folder) else []
    if others := sorted(name for name in present if name not in names and name[0] != "."):
        raise FileExistsError(
            f"{folder} holds other things, such as {others[0]}; name a new folder"
        )
    return [os.path.join(folder, name) for name in names]


def _with_classes_of(first: Split, split: Split, request: Request) -> Split:
    """Splits in separate archives would each number their own classes."""
    own, shared = (list(getattr(each.source, "classes", ())) for each in (split, first))
    if own and own != shared and set(own) <= set(shared) and not request.options.get("numbered"):
        return Split(split.name, request.open(split=split.name, classes=shared))
    return split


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

"""The folders that Hugging Face's `save_to_disk` writes."""

import json
from dataclasses import replace
from typing import Any

from stoker._base.errors import NoImagesError, import_extra, printable, reading, unreadable
from stoker._sources import splits
from stoker._sources.classes import Classes
from stoker._sources.formats import data_frame
from stoker._sources.stored import StoredDataset
from stoker._sources.tables import columns
from stoker._sources.tables.frames import Frame, of_arrow
from stoker._storage.location import Location
from stoker._storage.patterns import PathLike

_SPLITS, _STATE, _INFO = "dataset_dict.json", "state.json", "dataset_info.json"
_END_OF_STREAM = b"\xff\xff\xff\xff\0\0\0\0"


def detect(location: Location) -> bool:
    if not location.is_folder:
        return False
    return bool(location.child(_SPLITS) or (location.child(_STATE) and location.child(_INFO)))


def open(
    location: Location,
    *,
    split: str | None = None,
    classes: Classes | None = None,
    image: str | int | None = None,
    target: columns.Target = None,
    masks: str | int | None = None,
    multi_label: bool | str | None = None,
    root: PathLike | None = None,
    suffix: str = "",
) -> StoredDataset:
    """Opens a local folder that `save_to_disk` wrote for a `Dataset` or a `DatasetDict`.

    It needs the `parquet` extra, and not `datasets`. The images are read in place. The rules and
    the options are those of a table in memory.
    """
    if not detect(location):
        raise NoImagesError(f"{printable(location)}: expected a folder from save_to_disk")
    if location.is_remote:
        raise unreadable(location, "copy it to a local disk, or open what load_from_disk returns")
    folder = location if location.child(_SPLITS) else location.parent
    names = _split_names(folder)
    if folder is not location and location.name not in names:
        data: Any = _frame(location)
    else:
        names = names if folder is location or split is None else [location.name]
        split = location.name if folder is not location and split is None else split
        if split is None and len(names) > 1:
            raise splits.needed(location, names)
        split = names[0] if split is None else splits.pick(location, split, names)
        # The other splits only add their classes, and may not have been copied here.
        data = {n: _frame(folder / n) for n in names if n == split or (folder / n).is_folder}
    return data_frame.open(
        data,
        image=image,
        target=target,
        masks=masks,
        root=root,
        split=split,
        classes=classes,
        multi_label=multi_label,
        suffix=suffix,
        storage_options=location.options,
    )


def _split_names(folder: Location) -> list[str]:
    if (file := folder.child(_SPLITS)) is None:
        return []
    with reading(file):
        if not (names := json.loads(file.read())["splits"]):
            raise ValueError("it names no split")
        return list(map(_file_name, names))


def _frame(folder: Location) -> Frame:
    arrow = import_extra("pyarrow", "parquet")
    with reading(state := folder / _STATE):
        names = [_file_name(each["filename"]) for each in json.loads(state.read())["_data_files"]]
    tables = [_table(folder / name) for name in names]
    with reading(folder):
        table = arrow.concat_tables(tables) if tables else arrow.table({})
        frame = of_arrow(printable(folder), table, is_borrowed=True)
    with reading(info := folder / _INFO):
        return replace(frame, features=dict(json.loads(info.read()).get("features") or {}))


def _table(file: Location) -> Any:
    """Maps a file, and reads only what says where its cells are."""
    arrow = import_extra("pyarrow", "parquet")
    with reading(file), arrow.memory_map(file.path) as mapping:
        table = arrow.ipc.open_stream(mapping).read_all()
        # A stream that stops between two batches would otherwise pass for a shorter one.
        if mapping.read_at(8, max(0, mapping.size() - 8)) != _END_OF_STREAM:
            raise ValueError("the file is cut off")
        table.validate(full=True)
        return table


def _file_name(name: str) -> str:
    if "/" in name or name in ("", ".", ".."):
        raise ValueError(f"{name!r} is not a name in its folder")
    return name

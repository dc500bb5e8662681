"""`stoker.pack`: one LMDB database in place of millions of small files."""

import contextlib
import dataclasses
import itertools
import json
import os
import shutil
import warnings
import zlib
from collections.abc import Iterator
from typing import Any

from filelock import FileLock

from stoker.cache.tables import Table
from stoker.errors import printable
from stoker.packing import comparing
from stoker.packing.database import Database
from stoker.packing.samples import Reader, Sample
from stoker.progress import progress
from stoker.recognise import recognise
from stoker.sources.arrays import Arrays, pixels_of
from stoker.sources.catalogue import Catalogue
from stoker.sources.fingerprint import Fingerprint, take_fingerprint
from stoker.sources.formats import lmdb, packed
from stoker.sources.formats.folder import Folder
from stoker.sources.opening import opened_if_path
from stoker.sources.source import Source
from stoker.sources.stored import SampleList, Stored
from stoker.sources.targets import stays_whole
from stoker.storage.location import Location
from stoker.storage.patterns import PathLike


def pack(source: Any, destination: PathLike) -> Any:
    """Writes a data set's original files, targets, names, classes and seek indexes, and opens that.

    `source` is a path, a Source, or a data set that the loader reads natively; its transforms are
    not applied. All ranks may call this: one builds, and the others wait. A pack of the same data
    that is already there is kept, and anything else there is a FileExistsError.
    """
    dataset = opened_if_path(source)
    data = recognise(dataset)
    if (catalogue := data.catalogue) is None:
        raise TypeError(f"this data set cannot be packed: {data.why_not}")
    if not (size := catalogue.arrangement.size):
        raise ValueError("there are no samples to pack")
    path = _checked_destination(destination, catalogue)
    fingerprint = take_fingerprint(size, data.arrangement, catalogue, in_full=True)
    facts = _facts(dataset, catalogue, fingerprint)
    is_new = _build_if_absent(catalogue, facts, path)
    if (table := lmdb.packed_table(Location.of(path))) is None:
        raise FileExistsError(f"{printable(path)} exists, and is no packed data set")
    opened = lmdb.open(Location.of(path))
    if not is_new:
        _check_is_pack_of(path, opened, table, catalogue, facts)
    return opened


def _checked_destination(destination: PathLike, catalogue: Catalogue) -> str:
    location = Location.of(os.fsdecode(destination))
    if location.is_remote:
        raise ValueError(f"pack into a local folder, and then upload that to {printable(location)}")
    path = os.path.realpath(location.path)
    for source in catalogue.sources:
        root = source.root if isinstance(source, Folder | SampleList) else None
        if root and os.path.dirname(path) == os.path.realpath(root):
            raise ValueError(f"{printable(path)} would become a class of the data set")
    return path


def _build_if_absent(catalogue: Catalogue, facts: dict[str, Any], path: str) -> bool:
    if os.path.exists(os.path.join(path, "data.mdb")):
        return False
    with _lock_beside(path) as draft:
        is_absent = not os.path.lexists(path) or (os.path.isdir(path) and not os.listdir(path))
        if is_absent:
            _build(catalogue, facts, draft, path)
    return is_absent


def _check_is_pack_of(
    path: str, opened: Source, table: Table, catalogue: Catalogue, facts: dict[str, Any]
) -> None:
    why: str | None
    if table["packed"]["source"] != json.loads(json.dumps(facts["source"])):
        why = "the names, the labels or the images differ"
    elif table["packed"]["classes"] != facts["classes"]:
        why = "the classes differ"
    else:
        file = os.path.join(path, "data.mdb") if os.path.isdir(path) else path
        pack = comparing.Pack(opened, table, os.stat(file).st_mtime_ns)
        why = comparing.difference(catalogue, pack)
    if why:
        raise FileExistsError(
            f"{printable(path)} was packed from other data, or from an earlier state of this "
            f"({why}); delete it to pack again"
        )


@contextlib.contextmanager
def _lock_beside(path: str) -> Iterator[str]:
    """Gives a hidden folder for the draft. What a crash left there is removed first."""
    parent, name = os.path.split(path)
    os.makedirs(parent, exist_ok=True)
    draft, lock = (os.path.join(parent, f".{name}.{kind}") for kind in ("partial", "lock"))
    with FileLock(lock):
        shutil.rmtree(draft, ignore_errors=True)
        try:
            yield draft
        finally:
            shutil.rmtree(draft, ignore_errors=True)
    # Whoever locks a new file of this name will find the pack finished.
    with contextlib.suppress(OSError):
        os.remove(lock)


def _facts(dataset: Any, catalogue: Catalogue, fingerprint: Fingerprint) -> dict[str, Any]:
    sources = catalogue.sources
    shapes = {pixels_of(s).shape[1:] if isinstance(s, Arrays) else None for s in sources}
    first = sources[0]
    return {
        "version": packed.VERSION,
        "samples": fingerprint.size,
        "classes": _classes(dataset),
        "shape": shapes.pop() if len(shapes) == 1 else None,
        "origin": _origin(first) if isinstance(first, Stored) and len(sources) == 1 else "",
        "source": dataclasses.asdict(fingerprint),
    }


def _classes(dataset: Any) -> list[str]:
    if hasattr(dataset, "classes"):
        return list(map(str, dataset.classes))
    if hasattr(dataset, "dataset"):
        return _classes(dataset.dataset)
    each = list(map(_classes, getattr(dataset, "datasets", [])))
    longest = max(each, key=len, default=[])
    if all(names == longest[: len(names)] for names in each):
        return longest
    warnings.warn(
        "the joined data sets have different classes, so the pack has no class list; "
        "open them with the same classes= to make their labels agree",
        stacklevel=2,
    )
    return []


def _origin(source: Stored) -> str:
    """What its names have in front of those that stay the same when it is moved."""
    return source.name(0).removesuffix(os.fsdecode(source.listing([0])[0][0]))


def _build(catalogue: Catalogue, facts: dict[str, Any], draft: str, path: str) -> None:
    reader = Reader(catalogue, as_pixels=facts["shape"] is not None)
    checksums, are_whole, count = [], False, facts["samples"]
    title = f"Packing {os.path.basename(path)}"
    with Database(draft, path) as database, progress(title, count) as advance:
        for number, start in enumerate(range(0, count, packed.SAMPLES_IN_A_CHUNK)):
            chunk: list[Sample] = []
            for samples in reader.read(start, min(start + packed.SAMPLES_IN_A_CHUNK, count)):
                keys = map(packed.image_key, itertools.count(start + len(chunk)))
                database.put(list(zip(keys, (s.value for s in samples), strict=False)), append=True)
                chunk += [sample._replace(value=b"") for sample in samples]
                advance(len(samples))
            are_whole |= any(stays_whole(sample.target) for sample in chunk)
            database.put([(packed.chunk_key(number), described := _described(chunk))])
            checksums.append(zlib.crc32(described))
        facts = facts | {"chunks": checksums, "targets_stay_whole": are_whole}
        database.put([(packed.FACTS_KEY, json.dumps(facts).encode())])
    os.rename(draft, path)


def _described(chunk: list[Sample]) -> bytes:
    _, *columns = zip(*chunk, strict=True)
    names = ("names", "targets", "sizes", "checksums")
    return json.dumps(dict(zip(names, columns, strict=True))).encode()

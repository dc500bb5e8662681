"""`stoker.pack`: one LMDB database in place of millions of small files."""

import contextlib
import dataclasses
import glob
import itertools
import json
import os
import secrets
import shutil
import zlib
from collections.abc import Iterator
from typing import Any

from stoker._base.errors import DataError, printable
from stoker._base.progress import progress
from stoker._base.urls import redacted
from stoker._sources.arrays import Arrays, pixels_of
from stoker._sources.containers.container import Container, reopenable
from stoker._sources.fingerprint import Fingerprint, take_fingerprint
from stoker._sources.formats import lmdb, packed
from stoker._sources.formats.folder import Folder
from stoker._sources.formats.synthetic import Synthetic
from stoker._sources.libraries.segmentation import SegmentationFiles
from stoker._sources.opening import opened_if_path
from stoker._sources.packing import comparing
from stoker._sources.packing.database import Database
from stoker._sources.packing.samples import FloatRow, Reader, Sample
from stoker._sources.source import Source, is_source, serial
from stoker._sources.source_set import SourceSet
from stoker._sources.stored import SampleList, Stored
from stoker._sources.targets import stays_whole
from stoker._sources.unwrapping import Unwrapped, unwrap_dataset
from stoker._storage.cache.locks import exclusive
from stoker._storage.cache.tables import Table
from stoker._storage.location import Location
from stoker._storage.patterns import PathLike

_DECODING_FACTS = ("upright", "value_range")


def pack(source: Any, destination: PathLike) -> Any:
    """Writes a dataset into one file, with no re-encoding, and opens that.

    A pack holds the original files, the targets, the names, the classes and the seek indexes, so
    even a first epoch is at full speed. A loader's state fits both the source and its pack, unless
    the source is a folder2lmdb or Caffe database. Writing needs the `lmdb` extra, and reading does
    not.

    All ranks may call this: one builds in a hidden folder and renames that, and the others wait. A
    pack of the same data that is already there is kept. To find that out, `pack` compares the
    names, the classes, every target that is known without reading, and up to 64 samples spread over
    the data. Where a file has another version than when it was packed, as after a copy, the 1,024
    samples around it are compared in full, and so is every sample of arrays or of a source of your
    own.

    Args:
        source: A path, a Source, or a dataset that the loader reads natively. Its transforms are
            not applied.
        destination: The path of the pack.

    Raises:
        FileExistsError: Something else is at the destination.
        TypeError: The targets have masks, boxes or other fields, or the dataset is not native.
        ValueError: The parts of a `ConcatDataset` disagree on their classes.
    """
    dataset = opened_if_path(source)
    data = unwrap_dataset(dataset)
    if data.why_not and is_source(dataset) and not isinstance(dataset, Arrays | Stored | Synthetic):
        data = unwrap_dataset(serial(dataset))  # Its records are asked for, not its samples.
    if (source_set := data.source_set) is None:
        raise TypeError(f"this dataset cannot be packed: {data.why_not}")
    if not (size := source_set.index_map.size):
        raise ValueError("there are no samples to pack")
    _check_has_no_fields(data)
    path = _checked_destination(destination, source_set)
    fingerprint = take_fingerprint(size, data.index_map, source_set, in_full=True)
    facts = _facts(dataset, source_set, fingerprint)
    is_new = _build_if_absent(source_set, facts, path)
    if (table := lmdb.packed_table(Location.of(path))) is None:
        raise FileExistsError(f"{printable(path)} exists, and is not a packed dataset")
    opened = reopenable(lmdb.open, Location.of(path), {})
    if not is_new:
        _check_is_pack_of(path, opened, table, source_set, facts)
    return opened


def _check_has_no_fields(data: Unwrapped) -> None:
    nouns = {field.kind.noun for field in data.fields(is_sent=False)}
    nouns |= {"masks" for leaf in data.leaves if isinstance(leaf.source, SegmentationFiles)}
    if nouns:
        raise DataError(
            f"a pack cannot hold the {' and '.join(sorted(nouns))} in this dataset's targets, only "
            "numbers and text. To have one file, put the dataset's folder in a zip or tar file "
            "without compression, which stoker.open reads in place"
        )


def _checked_destination(destination: PathLike, source_set: SourceSet) -> str:
    location = Location.of(os.fsdecode(destination))
    if location.is_remote:
        raise ValueError(f"pack into a local folder, and then upload that to {printable(location)}")
    path = os.path.realpath(location.path)
    for source in source_set.sources:
        root = source.root if isinstance(source, Folder | SampleList) else None
        if root and os.path.dirname(path) == os.path.realpath(root):
            raise ValueError(f"{printable(path)} would become a class of the dataset")
    return path


def _build_if_absent(source_set: SourceSet, facts: dict[str, Any], path: str) -> bool:
    """Returns whether this call has built the pack."""
    while not os.path.exists(os.path.join(path, "data.mdb")):
        with _draft_beside(path) as draft:
            if os.path.lexists(path) and (not os.path.isdir(path) or os.listdir(path)):
                break
            _build(source_set, facts, draft, path)
            try:
                os.rename(draft, path)
                return True
            except OSError:
                # If this job was stopped for a while, another has taken over and removed the draft.
                if os.path.exists(draft) and not os.path.exists(os.path.join(path, "data.mdb")):
                    raise
    return False


def _check_is_pack_of(
    path: str, opened: Source, table: Table, source_set: SourceSet, facts: dict[str, Any]
) -> None:
    why: str | None
    if table["packed"]["source"] != json.loads(json.dumps(facts["source"])):
        why = "the names, the labels or the images differ"
    elif table["packed"]["classes"] != facts["classes"]:
        why = "the classes differ"
    elif any((table["packed"].get(k) or None) != (facts[k] or None) for k in _DECODING_FACTS):
        why = "the value range or the use of EXIF orientation differs"
    else:
        file = os.path.join(path, "data.mdb") if os.path.isdir(path) else path
        pack = comparing.Pack(opened, table, file)
        why = comparing.difference(source_set, pack, facts["versions"])
    if why:
        raise FileExistsError(
            f"{printable(path)} was packed from other data, or from an earlier state of this "
            f"({why}); delete it to pack again"
        )


@contextlib.contextmanager
def _draft_beside(path: str) -> Iterator[str]:
    """Takes the lock, removes the drafts of crashed jobs, and yields the name for a new draft."""
    parent, name = os.path.split(path)
    os.makedirs(parent, exist_ok=True)
    drafts = os.path.join(parent, f".{name}.partial")
    with exclusive(os.path.join(parent, f".{name}.lock")):
        for leftover in glob.glob(glob.escape(drafts) + "*"):
            shutil.rmtree(leftover, ignore_errors=True)
        draft = f"{drafts}-{secrets.token_hex(4)}"
        try:
            yield draft
        finally:
            shutil.rmtree(draft, ignore_errors=True)


def _facts(dataset: Any, source_set: SourceSet, fingerprint: Fingerprint) -> dict[str, Any]:
    sources = source_set.sources
    shapes = {pixels_of(s).shape[1:] if isinstance(s, Arrays) else None for s in sources}
    first = sources[0]
    decodings = {(getattr(s, "upright", False), getattr(s, "value_range", None)) for s in sources}
    if len(decodings) > 1:
        raise ValueError(
            "the joined datasets differ in value_range or in whether EXIF orientation applies, "
            "and a pack decodes all its images alike; pack them separately"
        )
    upright, value_range = decodings.pop()
    return {
        "version": packed.VERSION,
        "samples": fingerprint.size,
        "classes": _classes(dataset),
        "shape": shapes.pop() if len(shapes) == 1 else None,
        "origin": _origin(first) if isinstance(first, Stored) and len(sources) == 1 else "",
        "shards": first.shards if isinstance(first, Container) and len(sources) == 1 else [],
        "upright": upright,
        "value_range": value_range and list(value_range),
        "source": dataclasses.asdict(fingerprint),
        "versions": comparing.file_versions(source_set),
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
    raise ValueError(
        "the joined datasets have different classes, so one label would stand for several; "
        "open them with the same classes= to make their labels agree"
    )


def _origin(source: Stored) -> str:
    """Returns the prefix of the source's names that changes when the dataset is moved."""
    return source.name(0).removesuffix(redacted(os.fsdecode(source.listing([0])[0][0])))


def _build(source_set: SourceSet, facts: dict[str, Any], draft: str, path: str) -> None:
    reader = Reader(source_set, as_pixels=facts["shape"] is not None)
    checksums, are_whole, count = [], False, facts["samples"]
    row_sizes: set[int | None] = set()  # None stands for any target that is not a row.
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
            row_sizes |= {len(s.target) if type(s.target) is FloatRow else None for s in chunk}
            if len(row_sizes) > 1:
                raise ValueError("if one packed target is an array, all must be, of one length")
            database.put([(packed.chunk_key(number), described := _described(chunk))])
            checksums.append(zlib.crc32(described))
        facts = facts | {"chunks": checksums, "targets_stay_whole": are_whole}
        facts["targets_are_rows"] = None not in row_sizes
        database.put([(packed.FACTS_KEY, json.dumps(facts).encode())])


def _described(chunk: list[Sample]) -> bytes:
    _, *columns = zip(*chunk, strict=True)
    names = ("names", "targets", "sizes", "checksums")
    return json.dumps(dict(zip(names, columns, strict=True))).encode()

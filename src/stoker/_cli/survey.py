"""Reads a dataset's samples for `info`, `check` and `index`: their headers, labels and errors."""

import contextlib
import threading
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np
import torch
from PIL import ExifTags, Image
from torchvision.transforms import v2

import stoker
from stoker._base.errors import cause_of, some_of, transient_error
from stoker._base.progress import progress
from stoker._cli.data import Split, holds_images
from stoker._codecs.pillow import open_image
from stoker._sources.arrays import Arrays, targets_at
from stoker._sources.source import serial
from stoker._sources.stored import Stored

# So many samples are handled at a time, which bounds the memory and fits the page cache.
_WINDOW = 4096
_BATCH_SIZE = 64
# Each has been retried for over a second. More in a row mean that the disk or the server is gone.
_MAX_FAULTS = 5
# Reads from a network mostly wait.
_THREADS, _REMOTE_THREADS = 4, 32
_SAMPLES_IN_A_TASK = 16
_TARGETS_AT_ONCE = 64  # They may have masks, as large as their images.


@dataclass
class Decoded:
    """What a loader made of some samples."""

    failures: dict[int, str] = field(default_factory=dict)  # the cause, by index
    fallbacks: dict[str, str] = field(default_factory=dict)  # why Pillow decoded it, by name
    reasons: Counter[str] = field(default_factory=Counter)  # the same, counted
    index_hits: int = 0
    index_misses: int = 0
    index_bytes: int = 0
    index_problem: str = ""


def windows(indices: Sequence[int]) -> Iterator[Sequence[int]]:
    return pieces(indices, _WINDOW)


def decode_all(
    source: Any, window: Sequence[int], workers: int | None, advance: Callable[[int], None]
) -> Decoded:
    """Loads samples as training would, and retries each of a failed batch alone.

    With on_error="skip", the loader would give up once most samples fail.
    """
    result = Decoded()
    batches = [list(batch) for batch in pieces(window, _BATCH_SIZE)]
    suspects = [
        [i] for batch, _ in _failing(source, batches, workers, result, advance) for i in batch
    ]
    for (index,), error in _failing(source, suspects, workers, result, advance):
        result.failures[index] = cause(error)
        advance(1)
    return result


def cause(error: BaseException) -> str:
    """Returns an error's cause, without the sample's name."""
    while isinstance(error, stoker.DataError) and error.__cause__:
        error = error.__cause__
    return cause_of(error)


def _failing(
    source: Any,
    batches: list[list[int]],
    workers: int | None,
    result: Decoded,
    advance: Callable[[int], None],
) -> Iterator[tuple[list[int], Exception]]:
    if not batches:
        return
    with _loader(source, batches, workers) as loader:
        iterator, faults = iter(loader), 0
        for batch in batches:
            try:
                next(iterator)
            except (stoker.DataError, ValueError) as error:
                if (faults := faults + 1 if transient_error(error) else 0) >= _MAX_FAULTS:
                    raise
                yield batch, error
            else:
                faults = 0
                advance(len(batch))
        stats = loader.stats()
    result.fallbacks |= stats.pillow_files
    result.reasons.update(stats.pillow_reasons)
    result.index_hits += stats.index_hits
    result.index_misses += stats.index_misses
    result.index_bytes = stats.index_bytes
    result.index_problem = stats.index_problem or result.index_problem


def _loader(source: Any, batches: list[list[int]], workers: int | None) -> stoker.Loader[Any]:
    """Makes a loader that crops one pixel, for which a JPEG's whole scan is still checked."""
    return stoker.Loader(
        source,
        batch_sampler=batches,
        transform=v2.CenterCrop(1) if holds_images(source) else None,
        collate_fn=stoker.detection.Collate(images="stacked"),
        num_workers=workers,
        distributed=False,
        seed=0,
    )


def pieces(indices: Sequence[int], size: int) -> Iterator[Sequence[int]]:
    return (indices[start : start + size] for start in range(0, len(indices), size))


class Header(NamedTuple):
    format: str = ""  # Pillow's name for it, or "raw" for pixels; empty if it cannot be read
    mode: str = ""
    width: int = 0
    height: int = 0
    bytes: int = 0
    orientation: int = 1


class Surveyed(NamedTuple):
    number: int
    name: str
    target: Any
    header: Header
    failure: str = ""  # why it cannot be loaded
    fallback: str = ""  # why Pillow decoded it, and not the fast decoder


def survey(
    split: Split, indices: Sequence[int], workers: int | None, verb: str
) -> Iterator[Surveyed]:
    source = split.source
    # Someone else's source may not be fit for threads.
    reader = source if isinstance(source, Stored) else serial(source)
    pool = ThreadPoolExecutor(_REMOTE_THREADS if getattr(source, "is_remote", False) else _THREADS)
    over = threading.Event()
    try:
        with progress(f"{verb} {split.title}", len(indices), transient=True) as advance:
            for window in windows(indices):
                parts = pieces(window, _SAMPLES_IN_A_TASK)
                tasks = [pool.submit(_read_all, reader, part, over) for part in parts]
                decoded = decode_all(source, window, workers, advance)
                for read in (read for task in tasks for read in task.result()):
                    yield read._replace(
                        failure=decoded.failures.get(read.number, ""),
                        fallback=decoded.fallbacks.get(read.name, ""),
                    )
    finally:
        over.set()
        pool.shutdown(wait=False, cancel_futures=True)


def name_of(source: Any, index: int) -> str:
    return source.name(index) if isinstance(source, Stored) else ""


def _read_all(source: Any, indices: Sequence[int], over: threading.Event) -> list[Surveyed]:
    return [_read(source, index) for index in indices if not over.is_set()]


def _read(source: Any, index: int) -> Surveyed:
    """Reads a sample's header. The loader, and not this, reports what is wrong with it."""
    try:
        image, target, name = source.record(index)
    except Exception:
        return Surveyed(index, name_of(source, index), None, Header())
    if isinstance(target, dict) and "masks" in target:  # A window of them would fill the memory.
        target = target | {"masks": None}
    try:
        return Surveyed(index, name, target, _header(image))
    except Exception:
        return Surveyed(index, name, target, Header())


def _header(image: Any) -> Header:
    if isinstance(image, np.ndarray):
        if image.dtype != np.uint8:
            return Header("raw", str(image.dtype), bytes=image.nbytes)
        height, width, channels = image.shape
        return Header("raw", "L" if channels == 1 else "RGB", width, height, image.nbytes)
    opened = open_image(bytes(image))
    # Pillow turns a TIFF upright by itself; and it would decode a PNG to look for EXIF data.
    can_be_turned = opened.format != "TIFF" and (opened.format != "PNG" or b"eXIf" in image)
    orientation = _orientation(opened) if can_be_turned else 1
    return Header(opened.format or "", opened.mode, *opened.size, len(image), orientation)


def _orientation(image: Image.Image) -> int:
    with contextlib.suppress(Exception):  # Damaged EXIF data does no harm to the pixels.
        if (found := image.getexif().get(ExifTags.Base.Orientation, 1)) in range(2, 9):
            return int(found)
    return 1


@dataclass
class Labels:
    """Counts the labels of a split, and its kinds of target."""

    classes: list[str]
    counts: Counter[int] = field(default_factory=Counter)  # of samples, or of boxes
    kinds: Counter[str] = field(default_factory=Counter)  # of targets

    @classmethod
    def of(cls, source: Any) -> "Labels":
        return cls(list(map(str, getattr(source, "classes", ()))))

    def add(self, target: Any) -> None:
        kind, labels = _kind_and_labels(target, bool(self.classes))
        self.kinds[kind] += 1
        for label in labels:
            self.counts[label] += 1

    def name(self, label: int) -> str:
        return self.classes[label] if label < len(self.classes) else str(label)

    def by_name(self) -> dict[str, int]:
        """Counts by class, with empty classes, except those that only fill gaps among labels."""
        named = (label for label, name in enumerate(self.classes) if name != str(label))
        counts: Counter[str] = Counter()
        for label in sorted({*named, *self.counts}):
            counts[self.name(label)] += self.counts[label]
        return dict(counts)


def listed_labels(source: Any) -> Labels | None:
    """Counts the labels of all samples, or returns None if they would have to be read."""
    if not isinstance(source, Arrays | Stored):
        return None
    labels = Labels.of(source)
    with progress("Counting labels", len(source), transient=True) as advance:
        for rows in pieces(range(len(source)), _TARGETS_AT_ONCE):
            if (targets := _listed_targets(source, rows)) is None:
                return None
            for target in targets:
                labels.add(target)
            advance(len(rows))
    return labels


def mismatches(splits: Sequence[tuple[str, Labels]]) -> Iterator[dict[str, Any]]:
    """Yields the differences between the classes of each split and those of the first."""
    first, theirs = splits[0][0], _present(splits[0][1])
    for split, labels in splits[1:]:
        own = _present(labels)
        if theirs and not own:
            yield _mismatch(split, "unlabelled", [], f"{split} has no classes, and {first} has")
            continue
        moved = [name for name in own if theirs.get(name, own[name]) != own[name]]
        for kind, names, words in (
            ("missing", [n for n in theirs if n not in own], f"in {first} and not in {split}"),
            ("extra", [n for n in own if n not in theirs], f"in {split} and not in {first}"),
            ("renumbered", moved, f"with other labels in {split} than in {first}"),
        ):
            if names:
                yield _mismatch(split, kind, names, f"{len(names):,} {words}: {some_of(names)}")


def _mismatch(split: str, kind: str, classes: list[str], message: str) -> dict[str, Any]:
    return {"split": split, "kind": kind, "classes": classes, "message": message}


def _present(labels: Labels) -> dict[str, int]:
    return {labels.name(label): label for label in sorted(labels.counts)}


def _kind_and_labels(target: Any, has_classes: bool) -> tuple[str, list[int]]:
    if hasattr(target, "tolist"):
        target = target.tolist()
    if target is None or isinstance(target, int):
        return ("none", []) if target is None or target < 0 else ("label", [int(target)])
    if isinstance(target, dict):
        if isinstance(target.get("labels"), torch.Tensor) and "boxes" in target:
            return "boxes", target["labels"].tolist()
        return "fields", []
    if isinstance(target, list | tuple):
        if has_classes and all(type(item) is int and item >= 0 for item in target):
            return "labels", list(target)
        return "list", []
    if isinstance(target, str):
        return "text", []
    return "number" if isinstance(target, float) else "other", []


def _listed_targets(source: Arrays | Stored, rows: Sequence[int]) -> list[Any] | None:
    if isinstance(source, Arrays):
        return targets_at(source, np.asarray(rows))
    # Samples that are marked as cached are not fetched.
    record_batch = source.record_batch(rows, held=[True] * len(rows))
    return record_batch.targets if record_batch.has_all_targets else None

"""Counts the labels of a dataset's splits, and compares their classes."""

from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from stoker._base.errors import some_of
from stoker._base.imports import is_tensor
from stoker._base.progress import progress
from stoker._cli.samples import Summary, pieces
from stoker._sources.arrays import Arrays, targets_at
from stoker._sources.stored import Stored

_TARGETS_AT_ONCE = 64  # They may have masks, as large as their images.


@dataclass
class Labels:
    """Counts the labels of a split, and its kinds of target."""

    classes: list[str]
    counts: Counter[int] = field(default_factory=Counter)  # of samples, masks or boxes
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
    if isinstance(source, Stored) and source.fields and source.fields.are_stacked:
        return None  # The targets are files.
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
    if isinstance(target, Summary):
        return target.kind, target.labels
    if isinstance(getattr(target, "labels", None), np.ndarray):  # YOLO's, before it has a size
        return "boxes", target.labels.tolist()
    if hasattr(target, "tolist"):
        target = target.tolist()
    if target is None or isinstance(target, int):
        return ("none", []) if target is None or target < 0 else ("label", [int(target)])
    if isinstance(target, dict):
        if is_tensor(target.get("labels")) and "boxes" in target:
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

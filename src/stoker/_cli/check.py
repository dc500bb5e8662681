"""`stoker check`: decodes every sample, and lists what is wrong with the files and the classes."""

import os
from collections import Counter
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray
from PIL import Image

from stoker._base.host import default_workers
from stoker._cli.data import Request, Split
from stoker._cli.duplicates import Copy, equal_images
from stoker._cli.labels import Labels, listed_labels, mismatches
from stoker._cli.report import Block, Heading, Report, counted
from stoker._cli.samples import name_of
from stoker._cli.survey import Surveyed, survey

# So many files are listed for each kind of finding. All are counted.
_MAX_LISTED = 100_000
_KINDS = {
    "unreadable": "Cannot be read",
    "damaged": "Damaged, but can be read; a part of the picture may be wrong",
    "misnamed": "In another format than the name says; stoker goes by the content",
    "rotated": "Rotated or mirrored by EXIF; exif_orientation=True turns them upright",
    "tiny": "Tiny, and so perhaps an icon or a placeholder",
    "duplicate": "The same pixels as an earlier image in its split",
    "shared": "The same pixels as an image in another split, which flatters an evaluation",
}
# By default, an image is tiny if its shorter side is under half of the dataset's median. These are
# the bounds on that limit.
_ALWAYS_TINY_BELOW, _NEVER_TINY_FROM = 8, 32
# These words in the reason for a fallback to Pillow mean that the file is damaged.
_SIGNS_OF_DAMAGE = ("damaged", "truncated", "unexpected marker", "out of range")
# Pillow has names of their own for these.
_SAME_FORMAT = {"MPO": "JPEG", "DIB": "BMP"}
_TURNS = {
    2: "mirrored",
    3: "upside down",
    4: "mirrored and upside down",
    5: "mirrored and on its side",
    6: "on its side",
    7: "mirrored and on its side",
    8: "on its side",
}


class _Checked(NamedTuple):
    """What is kept of a split, for the findings that depend on all of the data."""

    labels: Labels
    sizes: NDArray[np.int32]  # each image's width and height, or zeros if it cannot be read
    hints: NDArray[np.int64]  # as `equal_images` takes them


class Findings:
    def __init__(self) -> None:
        self.counts: Counter[str] = Counter()
        self.files: dict[str, list[dict[str, Any]]] = {kind: [] for kind in _KINDS}

    def add(self, kind: str, split: Split, number: int, name: str, detail: str) -> None:
        self.counts[kind] += 1
        if len(self.files[kind]) < _MAX_LISTED:
            found = {"split": split.name, "index": number, "name": name, "detail": detail}
            self.files[kind].append(found)

    def listing(self, kind: str, limit: int) -> Iterator[Block]:
        if not (count := self.counts[kind]):
            return
        yield Heading(f"{_KINDS[kind]} ({count:,})", "bold red" if kind == "unreadable" else "bold")
        for file in (shown := self.files[kind][:limit]):
            yield f"  {_called(file['split'], file['index'], file['name'])}: {file['detail']}"
        if count > len(shown):
            yield f"  and {count - len(shown):,} more"
        yield ""


def run_check(
    request: Request, strict: bool, limit: int, min_side: int | None, workers: int | None
) -> Report:
    splits, errors = request.open_all()
    findings = Findings()
    checked = [_check(split, findings, workers) for split in splits]
    _find_tiny(splits, [each.sizes for each in checked], min_side, findings)
    hints = [each.hints for each in checked]
    for copies in equal_images(splits, hints, workers or default_workers()):
        _add_copies(copies, findings)
    labels = [(split.title, each.labels) for split, each in zip(splits, checked, strict=True)]
    mismatched = list(mismatches(labels))
    counts = {kind: findings.counts[kind] for kind in _KINDS}
    blocks = [block for kind in _KINDS for block in findings.listing(kind, limit)]
    if mismatched:
        blocks.append(Heading("Classes that differ between the splits"))
        blocks += [*(f"  {mismatch['message']}" for mismatch in mismatched), ""]
    blocks.append(_summary(splits, counts, len(mismatched), len(errors)))
    facts = {
        "path": request.place,
        "splits": [{"split": split.name, "samples": len(split.source)} for split in splits],
        "counts": counts,
        **findings.files,
        "class_mismatches": mismatched,
    }
    fails = counts["unreadable"] or (strict and (findings.counts or mismatched))
    return Report(facts, blocks, not fails, errors)


def _check(split: Split, findings: Findings, workers: int | None) -> _Checked:
    seen, count = Labels.of(split.source), len(split.source)
    sizes, hints = np.zeros((count, 2), np.int32), np.zeros(count, np.int64)
    for sample in survey(split, workers):
        seen.add(sample.target)
        for kind, detail in _faults(sample, getattr(split.source, "upright", False)):
            findings.add(kind, split, sample.number, sample.name, detail)
        if sample.centre:
            sizes[sample.number] = size = sample.header.width, sample.header.height
            hints[sample.number] = hash((size, sample.centre)) | 1
    # A file that cannot be read gives no target, and yet it has a class.
    labels = (findings.counts["unreadable"] and listed_labels(split.source)) or seen
    return _Checked(labels, sizes, hints)


def _find_tiny(
    splits: list[Split], sizes: list[NDArray[np.int32]], min_side: int | None, findings: Findings
) -> None:
    if min_side is None:
        shorter = np.concatenate(sizes).min(axis=1)
        usual = int(np.median(shorter[shorter > 0])) if shorter.any() else 0
        min_side = min(max(usual // 2, _ALWAYS_TINY_BELOW), _NEVER_TINY_FROM)
    for split, own in zip(splits, sizes, strict=True):
        shorter = own.min(axis=1)
        for index in np.flatnonzero((shorter > 0) & (shorter < min_side)).tolist():
            detail = "{} x {}".format(*own[index])
            findings.add("tiny", split, index, name_of(split.source, index), detail)


def _add_copies(copies: Sequence[Copy], findings: Findings) -> None:
    first_in: dict[str | None, Copy] = {}
    for copy in copies:
        earlier = first_in.setdefault(copy.split.name, copy)
        if earlier is not copy:
            findings.add("duplicate", copy.split, copy.number, copy.name, _same_as(earlier, copy))
        if copy.split is not copies[0].split:
            findings.add("shared", copy.split, copy.number, copy.name, _same_as(copies[0], copy))


def _same_as(original: Copy, copy: Copy) -> str:
    disagree = None not in (original.label, copy.label) and original.label != copy.label
    name = _called(original.split.name, original.number, original.name)
    return f"the same as {name}" + ", which has another label" * disagree


def _called(split: str | None, index: int, name: str) -> str:
    return name or " ".join(filter(None, [split, f"sample {index}"]))


def _faults(sample: Surveyed, is_turned_upright: bool) -> Iterator[tuple[str, str]]:
    if sample.failure:
        yield "unreadable", sample.failure
        return
    if any(sign in sample.fallback for sign in _SIGNS_OF_DAMAGE):
        yield "damaged", sample.fallback
    ending, format = os.path.splitext(sample.name)[1].lower(), sample.header.format
    named = Image.registered_extensions().get(ending, format)
    if format not in ("", "raw") and _SAME_FORMAT.get(named, named) != _SAME_FORMAT.get(
        format, format
    ):
        yield "misnamed", f"it is {format}"
    if (orientation := sample.header.orientation) != 1 and not is_turned_upright:
        yield "rotated", f"orientation {orientation}, {_TURNS[orientation]}"


def _summary(splits: list[Split], counts: dict[str, int], mismatched: int, unopened: int) -> str:
    total = counted(sum(len(split.source) for split in splits), "sample")
    each = ", ".join(f"{split.name} {len(split.source):,}" for split in splits)
    found = [f"{count:,} {kind}" for kind, count in counts.items() if count]
    found += [counted(mismatched, "class mismatch", "class mismatches")] * bool(mismatched)
    found += [f"{counted(unopened, 'split')} not opened"] * bool(unopened)
    return (
        f"Checked {total}{f' ({each})' * (len(splits) > 1)}: {', '.join(found) or 'all is well'}."
    )

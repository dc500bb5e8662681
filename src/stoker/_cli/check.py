"""`stoker check`: decodes every sample, and lists what is wrong with the files and the classes."""

import os
from collections import Counter
from collections.abc import Iterator
from typing import Any

from PIL import Image

from stoker._cli.data import Request, Split
from stoker._cli.report import Block, Heading, Report, counted
from stoker._cli.survey import Labels, Surveyed, listed_labels, mismatches, survey

# So many files are listed for each kind of finding. All are counted.
_MAX_LISTED = 100_000
_KINDS = {
    "unreadable": "Cannot be read",
    "damaged": "Damaged, but can be read; a part of the picture may be wrong",
    "misnamed": "In another format than the name says; stoker goes by the content",
    "rotated": "Rotated or mirrored by EXIF; exif_orientation=True turns them upright",
}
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
            sample = " ".join(filter(None, [file["split"], f"sample {file['index']}"]))
            yield f"  {file['name'] or sample}: {file['detail']}"
        if count > len(shown):
            yield f"  and {count - len(shown):,} more"
        yield ""


def run_check(request: Request, strict: bool, limit: int, workers: int | None) -> Report:
    splits, errors = request.open_all()
    findings = Findings()
    labels = [(split.title, _check(split, findings, workers)) for split in splits]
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


def _check(split: Split, findings: Findings, workers: int | None) -> Labels:
    seen = Labels.of(split.source)
    for sample in survey(split, range(len(split.source)), workers, "Checking"):
        seen.add(sample.target)
        for kind, detail in _faults(sample):
            findings.add(kind, split, sample.number, sample.name, detail)
    # A file that cannot be read gives no target, and yet it has a class.
    return (findings.counts["unreadable"] and listed_labels(split.source)) or seen


def _faults(sample: Surveyed) -> Iterator[tuple[str, str]]:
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
    if (orientation := sample.header.orientation) != 1:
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

"""`stoker info`: describes a dataset's format, labels and images."""

import random
from collections import Counter
from collections.abc import Iterable, Iterator
from typing import Any

import stoker
from stoker._base.limits import size_text
from stoker._cli.data import Request, Split
from stoker._cli.report import Block, Heading, Report, counted, percent
from stoker._cli.survey import Labels, Surveyed, listed_labels, survey

_SHOWN = 4
_MODES = {"L": "grey", "LA": "grey with alpha", "1": "1-bit", "P": "palette", "I;16": "16-bit grey"}
_TARGETS = {
    "label": "a label each",
    "labels": "several labels",
    "boxes": "boxes",
    "fields": "a dict of fields",
    "number": "a number",
    "list": "a list",
}


def run_info(request: Request, most: int, workers: int | None) -> Report:
    splits, errors = request.open_all()
    format = request.found_format()
    described = [_describe(split, most, workers) for split in splits]
    blocks: list[Block] = [Heading(request.place), _row("Format", _format_text(format))]
    for facts in described:
        blocks += ["", Heading(facts["split"])] if facts["split"] else []
        blocks += [_row(*row) for row in (*_label_rows(facts), *_image_rows(facts["images"]))]
    return Report(
        {"path": request.place, "format": format, "splits": described}, blocks, True, errors
    )


class _Images:
    def __init__(self) -> None:
        self.read = self.unreadable = self.bytes = self.rotated = 0
        self.sizes: Counter[tuple[int, int]] = Counter()
        self.kinds: Counter[str] = Counter()
        self.reasons: Counter[str] = Counter()

    def add(self, sample: Surveyed) -> None:
        header = sample.header
        self.read += 1
        if sample.failure or not header.format:
            self.unreadable += 1
            return
        self.bytes += header.bytes
        self.rotated += header.orientation != 1
        self.sizes.update([(header.width, header.height)] if header.width else [])
        self.kinds[f"{header.format} {_MODES.get(header.mode, header.mode)}"] += 1
        self.reasons.update([sample.fallback] if sample.fallback else [])

    def facts(self) -> dict[str, Any]:
        good = self.read - self.unreadable
        sizes = self.sizes.items()
        return {
            "read": self.read,
            "unreadable": self.unreadable,
            "mean_bytes": round(self.bytes / max(good, 1)),
            "width": _spread((size[0], count) for size, count in sizes),
            "height": _spread((size[1], count) for size, count in sizes),
            "sizes": {f"{w} x {h}": count for (w, h), count in self.sizes.most_common(10)},
            "kinds": dict(self.kinds.most_common()),
            "rotated": self.rotated,
            "fast_path": good - self.reasons.total(),
            "fast_path_share": (good - self.reasons.total()) / max(self.read, 1),
            "pillow_reasons": dict(self.reasons.most_common()),
        }


def _describe(split: Split, most: int, workers: int | None) -> dict[str, Any]:
    size, listed = len(split.source), listed_labels(split.source)
    chosen = range(size) if size <= most else sorted(random.Random(0).sample(range(size), most))
    images, seen = _Images(), Labels.of(split.source)
    for sample in survey(split, chosen, workers, "Reading"):
        images.add(sample)
        seen.add(sample.target)
    labels = listed or seen
    counts = labels.by_name()
    return {
        "split": split.name,
        "samples": size,
        "targets": dict(labels.kinds.most_common()),
        "targets_counted": labels.kinds.total(),
        "classes": len(counts) if listed or size <= most else len(labels.classes) or len(counts),
        "class_counts": counts,
        "images": images.facts(),
    }


def _spread(counts: Iterable[tuple[int, int]]) -> dict[str, int] | None:
    """Returns the range and the median of values, each given with its count."""
    if not (ordered := sorted(counts)):
        return None
    left = sum(count for _, count in ordered) / 2
    median = next(value for value, count in ordered if (left := left - count) <= 0)
    return {"min": ordered[0][0], "median": median, "max": ordered[-1][0]}


def _row(label: str, text: str) -> str:
    return f"  {label:<11}{text}"


def _format_text(format: str) -> str:
    return ": ".join(filter(None, [format, stoker.formats()[format]]))


def _label_rows(facts: dict[str, Any]) -> Iterator[tuple[str, str]]:
    total = facts["samples"] * facts["images"]["mean_bytes"]
    about = "about " * (facts["images"]["read"] < facts["samples"])
    yield "Samples", f"{facts['samples']:,}, {about}{size_text(total)}"
    kinds = {_TARGETS.get(kind, kind): count for kind, count in facts["targets"].items()}
    yield "Targets", _shares(kinds, facts["targets_counted"])
    if counts := facts["class_counts"]:
        is_part = facts["targets_counted"] < facts["samples"]
        among = f", among {facts['targets_counted']:,} samples" * is_part
        unit = "box" if "boxes" in facts["targets"] else "sample"
        yield "Classes", f"{facts['classes']:,}: {_some(list(counts))}"
        yield "Balance", _balance(counts, unit) + among


def _balance(counts: dict[str, int], unit: str) -> str:
    filled = sorted((count, name) for name, count in counts.items() if count)
    empty = f"; none in {counted(len(counts) - len(filled), 'class', 'classes')}"
    empty *= len(filled) < len(counts)
    if not filled:
        return empty.removeprefix("; ")
    (least, rarest), (most, commonest) = filled[0], filled[-1]
    amount = counted(most, unit, "boxes" if unit == "box" else "")
    if least == most:
        return f"{amount} in each{empty}"
    median = filled[(len(filled) - 1) // 2][0]
    return f"from {least:,} ({rarest}) to {amount} ({commonest}), median {median:,}{empty}"


def _image_rows(images: dict[str, Any]) -> Iterator[tuple[str, str]]:
    read = images["read"]
    yield "Read", f"{counted(read, 'sample')}, {size_text(images['mean_bytes'])} on average"
    if images["sizes"]:
        yield "Sizes", _shares(images["sizes"], read, 3)
    for side in ("width", "height") if len(images["sizes"]) > 1 else ():
        yield side.title(), "{min:,} to {max:,}, median {median:,}".format(**images[side])
    if images["kinds"]:
        yield "Kinds", _shares(images["kinds"], read)
    yield "Fast path", percent(images["fast_path"], read)
    if images["pillow_reasons"]:
        reasons = images["pillow_reasons"].items()
        yield "By Pillow", _some([f"{why} {percent(count, read)}" for why, count in reasons])
    for label, count in (("Rotated", images["rotated"]), ("Unreadable", images["unreadable"])):
        if count:
            yield label, f"{count:,}; stoker check lists them"


def _shares(counts: dict[str, int], total: int, most: int = _SHOWN) -> str:
    if list(counts.values()) == [total]:
        return next(iter(counts))
    return _some([f"{name} {percent(count, total)}" for name, count in counts.items()], most)


def _some(items: list[str], most: int = _SHOWN) -> str:
    return ", ".join(items[:most] + ["..."] * (len(items) > most))

"""`stoker info`: describes a dataset's format, labels and images.

It imports torch only for a format whose targets are tensors, such as COCO.
"""

import random
from collections import Counter
from collections.abc import Iterable, Iterator
from functools import partial
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray
from PIL import Image

import stoker
from stoker._base.errors import sample_error, transient_error
from stoker._base.host import usable_cores
from stoker._base.limits import size_text
from stoker._base.progress import progress
from stoker._cli.data import Request, Split
from stoker._cli.labels import Labels, listed_labels
from stoker._cli.report import Block, Heading, Report, counted, percent
from stoker._cli.samples import Header, SampleReader, header_of, name_of, windows, without_masks
from stoker._sources.annotated.sources import AnnotatedSource

_SHOWN = 4
_LEVELS_AND_SQUARES = np.linspace(0, 1, 256) ** np.array([[1], [2]])
_MODES = {"L": "grey", "LA": "grey with alpha", "1": "1-bit", "P": "palette", "I;16": "16-bit grey"}
_TARGETS = {
    "label": "a label each",
    "labels": "several labels",
    "boxes": "boxes",
    "mask": "a mask each",
    "image": "a second image each",
    "fields": "a dict of fields",
    "number": "a number",
    "list": "a list",
}


def run_info(request: Request, most: int, workers: int | None) -> Report:
    splits, errors = request.open_all()
    # The format of a tree with annotations shows only once it has been opened.
    first = splits[0].source
    format = first.format if isinstance(first, AnnotatedSource) else request.found_format()
    described = [_describe(split, most, workers) for split in splits]
    blocks: list[Block] = [Heading(request.place), _row("Format", _format_text(format))]
    for facts in described:
        blocks += ["", Heading(facts["split"])] if facts["split"] else []
        blocks += [_row(*row) for row in (*_label_rows(facts), *_image_rows(facts["images"]))]
    return Report(
        {"path": request.place, "format": format, "splits": described}, blocks, True, errors
    )


class _Sample(NamedTuple):
    target: Any
    header: Header  # It is empty if the sample cannot be read.
    fallback: str = ""  # why Pillow decoded it, and not the fast decoder
    moments: NDArray[np.float64] | None = None  # each channel's mean, and its mean square


class _Images:
    def __init__(self) -> None:
        self.read = self.unreadable = self.bytes = self.rotated = 0
        self.sizes: Counter[tuple[int, int]] = Counter()
        self.kinds: Counter[str] = Counter()
        self.reasons: Counter[str] = Counter()
        self.moments = np.zeros((2, 1))  # summed over the images

    def add(self, sample: _Sample) -> None:
        header = sample.header
        self.read += 1
        if not header.format:
            self.unreadable += 1
            return
        self.bytes += header.bytes
        self.rotated += header.orientation != 1
        self.sizes.update([(header.width, header.height)] if header.width else [])
        self.kinds[f"{header.format} {_MODES.get(header.mode, header.mode)}"] += 1
        self.reasons.update([sample.fallback] if sample.fallback else [])
        if sample.moments is not None:
            self.moments = self.moments + sample.moments

    def facts(self) -> dict[str, Any]:
        good = self.read - self.unreadable
        sizes, measured = self.sizes.items(), self.sizes.total()
        # Each image counts the same, as it will once a transform has given them all one size.
        mean, mean_square = self.moments / max(measured, 1)
        deviation = np.sqrt(np.maximum(mean_square - mean**2, 0))
        return {
            "read": self.read,
            "unreadable": self.unreadable,
            "mean_bytes": round(self.bytes / max(good, 1)),
            "width": _spread((size[0], count) for size, count in sizes),
            "height": _spread((size[1], count) for size, count in sizes),
            "sizes": {f"{w} x {h}": count for (w, h), count in self.sizes.most_common(10)},
            "kinds": dict(self.kinds.most_common()),
            "mean": mean.round(6).tolist() if measured else None,
            "std": deviation.round(6).tolist() if measured else None,
            "rotated": self.rotated,
            "fast_path": good - self.reasons.total(),
            "fast_path_share": (good - self.reasons.total()) / max(self.read, 1),
            "pillow_reasons": dict(self.reasons.most_common()),
        }


def _describe(split: Split, most: int, workers: int | None) -> dict[str, Any]:
    size, listed = len(split.source), listed_labels(split.source)
    chosen = range(size) if size <= most else sorted(random.Random(0).sample(range(size), most))
    images, seen = _Images(), Labels.of(split.source)
    with (
        SampleReader(split.source, workers or usable_cores()) as reader,
        progress(f"Reading {split.title}", len(chosen), transient=True) as advance,
    ):
        for window in windows(chosen):
            for sample in reader.map(partial(_read, split.source, reader), window):
                images.add(sample)
                seen.add(sample.target)
                advance(1)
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


def _read(source: Any, reader: SampleReader, index: int) -> _Sample:
    target = None
    try:
        record = reader.record(index)
        target, header = without_masks(record.target), header_of(record.image)
        if not header.width:  # It is a tensor of floats, and not an image.
            return _Sample(target, header)
        pixels, fallback = reader.pixels(record.image)
        return _Sample(target, header, fallback, _moments(pixels))
    except Exception as error:
        if transient_error(error):  # The disk or the server is at fault, and not the sample.
            raise sample_error(index, name_of(source, index), error) from error
        return _Sample(target, Header())


def _moments(pixels: NDArray[np.uint8]) -> NDArray[np.float64]:
    image = Image.fromarray(pixels[:, :, 0] if pixels.shape[2] == 1 else pixels)
    shares = np.reshape(image.histogram(), (-1, 256)) / (image.width * image.height)
    moments: NDArray[np.float64] = _LEVELS_AND_SQUARES @ shares.T
    return moments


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
        unit = "box" if "boxes" in kinds else "mask" if "mask" in facts["targets"] else "sample"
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
    for label, values in (("Mean", images["mean"]), ("Deviation", images["std"])):
        if values:
            yield label, ", ".join(f"{value:.4f}" for value in values)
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

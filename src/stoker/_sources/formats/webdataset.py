"""WebDataset shards: which field of a sample is its image, and which its target."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from stoker._base.errors import ChoiceNeeded, NoImagesError, printable, some_of, unreadable, warn_of
from stoker._sources.classes import Classes, with_classes
from stoker._sources.container import Container
from stoker._sources.formats.webdataset_fields import Companions, Notes, unwrap
from stoker._sources.formats.webdataset_groups import (
    NO_NUMBER,
    NUMBERS,
    USUAL_TARGETS,
    Numbers,
    ending,
    is_picture,
    members_with,
)
from stoker._sources.layout import is_image
from stoker._sources.spans import Contents, make_spans
from stoker._storage.cache.tables import Table, Unpacked
from stoker._storage.location import Location, unpacked_blob
from stoker._storage.storage import Blob


class Shard(NamedTuple):
    location: Location
    blob: Blob
    table: Table


def samples(
    location: Location,
    shards: list[Shard],
    image: str | None,
    target: str | Sequence[str] | None,
    classes: Classes | None,
    remark: str,
) -> Container:
    fields = list(dict.fromkeys(field for shard in shards for field in shard.table["fields"]))
    ranks = _image_ranks(location, fields, image)
    images = [_images(shard, ranks) for shard in shards]
    _warn_of_imageless(location, shards, images)
    wanted = _wanted(location, fields, target)
    if image is None:
        _warn_of_passed_over(location, shards, images, wanted)
    if wanted is None:
        _warn_of_unused(location, shards, images)
    if hidden := sum(shard.table["hidden"] for shard in shards):
        remark += f"; {hidden:,} hidden files ignored"
    if isinstance(wanted, str):
        _warn_of_missing(location, shards, images, wanted)
    if wanted is None or (isinstance(wanted, str) and ending(wanted) in NUMBERS):
        pairs = list(zip(shards, images, strict=True))
        labels = np.concatenate([_labels(shard, rows, wanted) for shard, rows in pairs])
        contents = Contents.joined([_contents(shard, rows, rows, rows) for shard, rows in pairs])
        return Container(
            location, contents, *with_classes(location, labels, [], classes), remark=remark
        )
    if classes is not None:
        raise ChoiceNeeded(
            f"{printable(location)}: classes= needs labels, and the target is {wanted!r}"
        )
    if scattered := sum(shard.table["is_scattered"] for shard in shards):
        shards = [_gathered(shard) if shard.table["is_scattered"] else shard for shard in shards]
        remark += f"; {scattered:,} copied once into the cache, to bring their samples together"
    return _with_fields(location, shards, images, wanted, remark)


def _gathered(shard: Shard) -> Shard:
    """A copy in which each sample's members are adjacent, so that one short read brings them."""
    samples, offsets, sizes = (shard.table[key] for key in ("samples", "offsets", "sizes"))

    def build(unpacked: Unpacked) -> Table:
        moved = np.zeros_like(offsets)
        for row in np.argsort(samples, kind="stable")[np.count_nonzero(samples < 0) :]:
            moved[row] = unpacked.add(shard.blob.read(int(offsets[row]), int(sizes[row])))
        return {"offsets": moved}

    copy = shard.location.table("tar gathered", build)
    return Shard(shard.location, unpacked_blob(copy), shard.table | {"offsets": copy["offsets"]})


def _with_fields(
    location: Location,
    shards: list[Shard],
    images: list[Numbers],
    wanted: str | list[str],
    remark: str,
) -> Container:
    """A span covers the image and its wanted fields, so that one read brings them all."""
    parts, companions = [], []
    for shard, rows in zip(shards, images, strict=True):
        table = shard.table
        others = members_with(
            table, [wanted].__contains__ if isinstance(wanted, str) else wanted.__contains__
        )
        others = others[np.isin(table["samples"][others], table["samples"][rows])]
        others = others[np.argsort(table["samples"][others], kind="stable")]
        owners = np.searchsorted(table["samples"][rows], table["samples"][others])
        firsts, lasts = rows.copy(), rows.copy()
        for bound, beyond in ((firsts, np.less), (lasts, np.greater)):
            _extend(bound, owners, others, table["offsets"], beyond)
        parts.append(_contents(shard, rows, firsts, lasts))
        companions.append(Companions(str(shard.location), table, rows, firsts, others, owners))
    notes = Notes(
        companions, np.cumsum([len(rows) for rows in images]), isinstance(wanted, str) and wanted
    )
    return Container(location, Contents.joined(parts), notes, remark=remark, unwrap=unwrap)


def _extend(
    bounds: Numbers, owners: Numbers, others: Numbers, offsets: Numbers, beyond: Any
) -> None:
    """Moves each sample's bound to that of its members which lies furthest out."""
    while (further := beyond(offsets[others], offsets[bounds[owners]])).any():
        bounds[owners[further]] = others[further]


def _image_ranks(location: Location, fields: list[str], image: str | None) -> dict[str, int]:
    """Of a sample's fields, that with the lowest rank is its image."""
    if image is None:
        found = [field for field in fields if is_image("." + field)]
        # "seg.png" is less likely than "png", and a PNG beside a JPEG is likely its mask.
        ranks = {
            field: 4 * (not is_picture(field)) + 2 * ("." in field) + ("jp" not in ending(field))
            for field in found
        }
    else:
        choices = image.lower().split(";")
        ranks = {field: rank for rank, field in enumerate(choices) if field in fields}
    if not ranks:
        expected = "images" if image is None else f"the field {image!r}"
        found_instead = f"the fields {some_of(fields)}" if fields else "no samples"
        raise NoImagesError(f"{printable(location)}: expected {expected}; found {found_instead}")
    return ranks


def _images(shard: Shard, ranks: dict[str, int]) -> Numbers:
    """The member that is the image, of each sample that has one."""
    table = shard.table
    if table["twice"]:
        raise unreadable(shard.location, f"a sample has {table['twice']!r} twice")
    rows = members_with(table, ranks.__contains__)
    rank = np.array([ranks.get(field, 0) for field in table["fields"]], np.int64)[
        table["kinds"][rows]
    ]
    rows = rows[np.lexsort((rank, table["samples"][rows]))]
    return rows[np.unique(table["samples"][rows], return_index=True)[1]]


def _wanted(
    location: Location, fields: list[str], target: str | Sequence[str] | None
) -> str | list[str] | None:
    if target is None:
        return next((field for field in USUAL_TARGETS if field in fields), None)
    if target == "*":
        return fields
    wanted = [target.lower()] if isinstance(target, str) else [field.lower() for field in target]
    if unknown := [field for field in wanted if field not in fields]:
        raise ChoiceNeeded(
            f"{printable(location)} has no field {some_of(unknown)}; it has {some_of(fields)}"
        )
    return wanted[0] if isinstance(target, str) else wanted


def _labels(shard: Shard, images: Numbers, field: str | None) -> Numbers:
    table = shard.table
    rows = members_with(table, lambda other: other == field)
    if len(bad := rows[table["numbers"][rows] == NO_NUMBER]):
        raise unreadable(shard.location, f"{table['names'].texts(bad[:1])[0]!r} is no whole number")
    by_sample = np.full(table["samples"].max(initial=-1) + 1, -1, np.int64)
    by_sample[table["samples"][rows]] = table["numbers"][rows]
    return by_sample[table["samples"][images]]  # type: ignore[no-any-return]


def _contents(shard: Shard, images: Numbers, firsts: Numbers, lasts: Numbers) -> Contents:
    offsets, sizes = shard.table["offsets"], shard.table["sizes"]
    spans = make_spans(
        offsets[firsts], offsets[lasts] + sizes[lasts] - offsets[firsts], name=images
    )
    return Contents.of_file(shard.location, shard.blob, spans, shard.table["names"])


def _warn_of_imageless(location: Location, shards: list[Shard], images: list[Numbers]) -> None:
    names = []
    for shard, rows in zip(shards, images, strict=True):
        numbers, firsts = np.unique(shard.table["samples"], return_index=True)
        left_out = (numbers >= 0) & ~np.isin(numbers, shard.table["samples"][rows])
        names += shard.table["names"].texts(firsts[left_out])
    warn_of(location, "samples have no image, and are left out", names)


def _warn_of_passed_over(
    location: Location, shards: list[Shard], images: list[Numbers], wanted: str | list[str] | None
) -> None:
    names, targets = [], [wanted] if isinstance(wanted, str) else wanted or []
    for shard, rows in zip(shards, images, strict=True):
        pictures = members_with(shard.table, lambda f: is_picture(f) and f not in targets)
        names += shard.table["names"].texts(np.setdiff1d(pictures, rows))
    warn_of(location, "images share a sample with another, and are left out; pass image=", names)


def _warn_of_unused(location: Location, shards: list[Shard], images: list[Numbers]) -> None:
    fields = set[str]()
    for shard, rows in zip(shards, images, strict=True):
        samples, kinds = shard.table["samples"], shard.table["kinds"]
        others = members_with(shard.table, lambda field: not is_image("." + field))
        beside = others[np.isin(samples[others], samples[rows])]
        fields.update(shard.table["fields"][kind] for kind in np.unique(kinds[beside]))
    warn_of(location, "fields are no usual target, so labels are -1; pass target=", sorted(fields))


def _warn_of_missing(
    location: Location, shards: list[Shard], images: list[Numbers], field: str
) -> None:
    names = []
    for shard, rows in zip(shards, images, strict=True):
        having = shard.table["samples"][members_with(shard.table, field.__eq__)]
        names += shard.table["names"].texts(rows[~np.isin(shard.table["samples"][rows], having)])
    warn_of(location, f"samples have no {field!r}, so their targets are empty or -1", names)

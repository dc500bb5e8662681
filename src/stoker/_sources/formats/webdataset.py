"""WebDataset shards: choosing each sample's image and target among its fields, and decoding it."""

import io
import math
import re
import zlib
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple

import numpy as np
from numpy.lib import format as npy

from stoker._base import limits
from stoker._base.errors import ChoiceNeeded, NoImagesError, printable, some_of, unreadable
from stoker._sources.classes import Classes, LazyClassesContainer, numbers_of_all, with_classes
from stoker._sources.containers import archives, unpickling
from stoker._sources.containers.container import Container
from stoker._sources.containers.spans import Contents, make_spans
from stoker._sources.folders import label_files
from stoker._sources.folders.layout import is_image, unread_labels
from stoker._sources.formats.webdataset_keys import (
    NO_NUMBER,
    NUMBERS,
    TEXTS,
    USUAL_TARGETS,
    Numbers,
    at_first_dot,
    ending,
    is_picture,
    members_with,
)
from stoker._sources.splits import Splits
from stoker._sources.targets import Fields, whole
from stoker._storage.cache.tables import Table, Unpacked, unpacked_blob
from stoker._storage.location import Location
from stoker._storage.storage import Blob

_DOCUMENT = re.compile(r"(.*/)?(readme|licen[cs]e|notice|changelog)[^/]*", re.IGNORECASE)


class Shard(NamedTuple):
    location: Location
    blob: Blob
    table: Table


class Options(NamedTuple):
    image: str | None
    target: str | Sequence[str] | None
    classes: Classes | None
    is_unlabelled: bool
    allow_missing: bool


def samples(
    location: Location,
    shards: list[Shard],
    options: Options,
    other_splits: Splits[Callable[[], list[Shard]]],
    remark: str,
) -> Container:
    """Returns the samples of some shards. Any that would be lost or mislabelled is an error."""
    shards = _under_key_rule(shards, options)
    fields = list(dict.fromkeys(field for shard in shards for field in shard.table["fields"]))
    ranks = _image_ranks(location, fields, options.image)
    images = [_images(shard, ranks) for shard in shards]
    wanted = None if options.is_unlabelled else _wanted(location, fields, options.target)
    if isinstance(wanted, str) and options.target is None and not _with(shards, images, wanted):
        wanted = None  # The only such file is something like README.txt.
    if options.image is None:
        _check_one_image_each(location, shards, images, wanted)
    if wanted is None and not options.is_unlabelled:
        _check_no_labels_are_ignored(location, shards, images)
        paths = [shard.table["names"] for shard in shards]
        label_files.check_none_beside_shards(location, shards[0].location, paths)
    if not options.allow_missing:
        _check_complete(location, shards, images, wanted)
    if hidden := sum(shard.table["hidden"] for shard in shards):
        remark += f"; {hidden:,} hidden files ignored"
    if wanted is None or (isinstance(wanted, str) and ending(wanted) in NUMBERS):
        pairs = list(zip(shards, images, strict=True))
        labels = np.concatenate([_labels(shard, rows, wanted) for shard, rows in pairs])
        contents = Contents.joined([_contents(shard, rows, rows, rows) for shard, rows in pairs])
        labels, names = with_classes(location, labels, [], options.classes)
        if wanted is None or not other_splits.others:
            return Container(location, contents, labels, names, remark=remark)
        labels_in = partial(_labels_of_split, wanted)
        find = partial(numbers_of_all, str(location), labels, other_splits, labels_in)
        return LazyClassesContainer(location, contents, labels, remark=remark, find_classes=find)
    if options.classes:
        raise ChoiceNeeded(
            f"{printable(location)}: classes= needs labels, and the target is {wanted!r}"
        )
    if scattered := sum(shard.table["is_scattered"] for shard in shards):
        shards = [_gathered(shard) if shard.table["is_scattered"] else shard for shard in shards]
        remark += f"; {scattered:,} copied once into the cache, to bring their samples together"
    return _with_fields(location, shards, images, wanted, remark)


def _under_key_rule(shards: list[Shard], options: Options) -> list[Shard]:
    """A field such as "left.jpg" exists only if keys end at the first dot."""
    targets = [options.target] if isinstance(options.target, str) else options.target or []
    asked = {name.lower() for name in (*(options.image or "").split(";"), *targets) if "." in name}
    if all(any(name in shard.table["fields"] for shard in shards) for name in asked):
        return shards
    return [shard._replace(table=at_first_dot(shard.table)) for shard in shards]


def _labels_of_split(field: str, read: Callable[[], list[Shard]]) -> Numbers:
    tables = [shard.table for shard in read()]
    return np.concatenate([t["numbers"][members_with(t, field.__eq__)] for t in tables])


def _gathered(shard: Shard) -> Shard:
    """Copies a shard so that each sample's members are adjacent, and one short read brings them."""
    samples, offsets, sizes = (shard.table[key] for key in ("samples", "offsets", "sizes"))

    def build(unpacked: Unpacked) -> Table:
        moved = np.zeros_like(offsets)
        for row in np.argsort(samples, kind="stable")[np.count_nonzero(samples < 0) :]:
            moved[row] = unpacked.add(shard.blob.read(int(offsets[row]), int(sizes[row])))
        return {"offsets": moved}

    copy = shard.location.table(f"tar gathered {zlib.crc32(samples.tobytes())}", build)
    return Shard(shard.location, unpacked_blob(copy), shard.table | {"offsets": copy["offsets"]})


def _with_fields(
    location: Location,
    shards: list[Shard],
    images: list[Numbers],
    wanted: str | list[str],
    remark: str,
) -> Container:
    """Makes each span cover the image and its wanted fields, so that one read brings them all."""
    parts, members = [], []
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
        bounds = np.searchsorted(owners, np.arange(len(rows) + 1))
        members.append(_TargetMembers(str(shard.location), table, rows, firsts, others, bounds))
    column = _SpanColumn(
        members, np.cumsum([len(rows) for rows in images]), isinstance(wanted, str) and wanted
    )
    return Container(location, Contents.joined(parts), column, remark=remark, unwrap=_unwrap)


def _extend(
    bounds: Numbers, owners: Numbers, others: Numbers, offsets: Numbers, beyond: Any
) -> None:
    """Moves each sample's bound to that of its members which lies furthest out."""
    while (further := beyond(offsets[others], offsets[bounds[owners]])).any():
        bounds[owners[further]] = others[further]


def _image_ranks(location: Location, fields: list[str], image: str | None) -> dict[str, int]:
    """Ranks the fields that can be a sample's image. The lowest rank wins."""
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
    """Returns the member that is the image, for each sample that has one."""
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


def _with(shards: list[Shard], images: list[Numbers], field: str, has: bool = True) -> list[str]:
    """Returns the names of the images whose samples have a field, or else of those that lack it."""
    names = []
    for shard, rows in zip(shards, images, strict=True):
        having = shard.table["samples"][members_with(shard.table, field.__eq__)]
        chosen = rows[np.isin(shard.table["samples"][rows], having) == has]
        names += shard.table["names"].texts(chosen[:11])
    return names


def _fields_in_use(shards: list[Shard], images: list[Numbers]) -> set[str]:
    """Returns the fields of the samples that have an image."""
    fields = set[str]()
    for shard, rows in zip(shards, images, strict=True):
        samples = shard.table["samples"]
        kinds = np.unique(shard.table["kinds"][np.isin(samples, samples[rows])])
        fields.update(shard.table["fields"][kind] for kind in kinds)
    return fields


def _without_image(
    shards: list[Shard], images: list[Numbers], wants: Callable[[str], bool]
) -> list[str]:
    """Returns the names of the members that have such a field, and no image in their sample."""
    names = []
    for shard, rows in zip(shards, images, strict=True):
        samples, members = shard.table["samples"], members_with(shard.table, wants)
        names += shard.table["names"].texts(members[~np.isin(samples[members], samples[rows])])
    return [name for name in names if not _DOCUMENT.fullmatch(name)]


def _check_complete(
    location: Location, shards: list[Shard], images: list[Numbers], wanted: str | list[str] | None
) -> None:
    in_use = _fields_in_use(shards, images)
    if names := _without_image(shards, images, lambda field: field in in_use or is_picture(field)):
        raise ChoiceNeeded(
            f"{printable(location)}: these files belong to samples that lack the image: "
            f"{some_of(names)}; pass allow_missing=True to leave those samples out"
        )
    if isinstance(wanted, str) and (names := _with(shards, images, wanted, has=False)):
        raise ChoiceNeeded(
            f"{printable(location)}: these images have no {wanted!r}: {some_of(names)}; "
            "pass allow_missing=True to give them -1 or an empty target"
        )


def _check_one_image_each(
    location: Location, shards: list[Shard], images: list[Numbers], wanted: str | list[str] | None
) -> None:
    targets = [wanted] if isinstance(wanted, str) else wanted or []
    for shard, rows in zip(shards, images, strict=True):
        pictures = members_with(shard.table, lambda f: is_picture(f) and f not in targets)
        if names := shard.table["names"].texts(np.setdiff1d(pictures, rows)[:11]):
            raise ChoiceNeeded(
                f"{printable(location)}: these images share their sample with another: "
                f"{some_of(names)}; pass image= the field that you want, such as 'jpg'"
            )


def _check_no_labels_are_ignored(
    location: Location, shards: list[Shard], images: list[Numbers]
) -> None:
    if fields := sorted(f for f in _fields_in_use(shards, images) if not is_image("." + f)):
        raise ChoiceNeeded(
            f"{printable(location)}: the images have the fields {some_of(fields)}, and none "
            "is a usual target; pass target= one of them, or labels='none' for no labels"
        )
    for name in _without_image(
        shards, images, ("csv", "tsv", "jsonl", *USUAL_TARGETS).__contains__
    ):
        raise unread_labels(location, name)


def _array(data: bytes) -> np.ndarray:
    """Reads an npy file, after checking its size: NumPy allocates whatever the header announces."""
    major, _ = npy.read_magic(file := io.BytesIO(data))
    shape, _, kind = (npy.read_array_header_1_0 if major == 1 else npy.read_array_header_2_0)(file)
    if not kind.hasobject and math.prod(shape) * max(kind.itemsize, 1) > len(data):
        raise ValueError(f"it is too short for an array of shape {shape}")
    return npy.read_array(io.BytesIO(data))


def _arrays(data: bytes) -> dict[str, Any]:
    archive = archives.ZipInMemory(data)
    return {name.removesuffix(".npy"): _array(archive.read(name)) for name in archive.names}


_DECODERS: dict[str, Callable[[bytes], Any]] = {
    **dict.fromkeys(NUMBERS, int),
    **dict.fromkeys(TEXTS, bytes.decode),
    **dict.fromkeys(("json", "jsn"), limits.from_json),
    **dict.fromkeys(("pyd", "pkl", "pickle"), unpickling.measured),
    "npy": _array,
    "npz": _arrays,
}


class _TargetMembers(NamedTuple):
    """The members of one shard that hold its samples' targets, as rows of its table."""

    url: str
    table: Table
    images: Numbers
    firsts: Numbers  # the member at which each span starts
    others: Numbers
    bounds: Numbers  # where each sample's members start among the others, and the last ones end


class _SpanParts(NamedTuple):
    """The positions of a sample's members within its span's bytes."""

    image: slice
    fields: dict[str, slice]
    only: str | bool  # the field that is the target, if that is not a dict
    identity: dict[str, str]

    @property
    def is_apart(self) -> bool:
        """Whether the target has no use for the image's bytes."""
        return self.image not in self.fields.values()

    def target_in(self, rest: bytes) -> Any:
        """Decodes the target from the span's bytes without the image's."""
        start, cut = self.image.start, self.image.stop - self.image.start
        return self.target_of(
            lambda part: (
                rest[part] if part.start < start else rest[part.start - cut : part.stop - cut]
            )
        )

    def target_of(self, read: Callable[[slice], bytes]) -> Any:
        values = {field: _decoded(field, read(part)) for field, part in self.fields.items()}
        if not isinstance(self.only, str):
            return Fields(values | self.identity)
        return whole(values.get(self.only, "" if ending(self.only) in TEXTS else {}))


@dataclass(frozen=True)
class _SpanColumn:
    """The target column of a container whose targets are decoded with each sample."""

    shards: list[_TargetMembers]
    ends: Numbers
    only: str | bool

    def take(self, rows: Numbers) -> list[_SpanParts]:
        numbers = np.searchsorted(self.ends, rows, side="right").tolist()
        # Negative rows count from a shard's end.
        inside = (rows - self.ends[numbers]).tolist()
        return [self._parts(self.shards[n], row) for n, row in zip(numbers, inside, strict=True)]

    def _parts(self, shard: _TargetMembers, row: int) -> _SpanParts:
        table, row = shard.table, row + len(shard.images)
        offsets, sizes = table["offsets"], table["sizes"]
        start = offsets.item(shard.firsts.item(row))

        def part(member: int) -> slice:
            return slice(at := offsets.item(member) - start, at + sizes.item(member))

        own = shard.others[shard.bounds.item(row) : shard.bounds.item(row + 1)].tolist()
        fields = {table["fields"][table["kinds"].item(member)]: part(member) for member in own}
        identity = {}
        if not self.only:
            name = table["names"].texts([shard.images[row]])[0]
            dots = table["fields"][table["kinds"][shard.images[row]]].count(".") + 1
            identity = {"__key__": name.rsplit(".", dots)[0], "__url__": shard.url}
        return _SpanParts(part(shard.images.item(row)), fields, self.only, identity)


def _unwrap(data: bytes, parts: _SpanParts) -> tuple[bytes, Any]:
    return data[parts.image], parts.target_of(data.__getitem__)


def _decoded(field: str, data: bytes) -> Any:
    try:
        return _DECODERS.get(ending(field), bytes)(data)
    except Exception as error:
        raise ValueError(f"its field {field!r} cannot be read: {error}") from error

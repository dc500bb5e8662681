"""Where in a container each sample is, how that is found, and how a sample is taken out."""

import zlib
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, Protocol, runtime_checkable

import numpy as np
from numpy.typing import NDArray

from stoker._base.strings import Strings
from stoker._base.urls import redacted
from stoker._sources.containers import archives
from stoker._storage.cache.tables import Table, Unpacked, unpacked_blob
from stoker._storage.location import Location
from stoker._storage.storage import Blob, Storage

# The core's Span has the fields from "offset" to "framing", and says what they mean.
SPAN = np.dtype(
    [
        ("offset", "<i8"),
        ("length", "<i8"),
        ("size", "<i8"),
        ("checksum", "<i8"),
        ("framing", "i1"),
        ("file", "<i4"),
        ("name", "<i4"),
    ]
)
Spans = NDArray[np.void]

BARE, ZIP_MEMBER, COMPRESSED_ZIP_MEMBER = range(3)
WHOLE_FILE = -1
IN_PLACE, UNPACKED = 0, 1  # the values of "file" that `find_or_unpack` gives

_START = 64


def make_spans(offsets: Any, lengths: Any, **others: Any) -> Spans:
    """Returns spans. By default each is a bare image in the first file, named by its own row."""
    spans = np.zeros(len(offsets), SPAN)
    usual = {"size": lengths, "checksum": -1, "name": np.arange(len(spans))}
    for name, values in {"offset": offsets, "length": lengths, **usual, **others}.items():
        spans[name] = values
    return spans


@dataclass(frozen=True)
class LooseFiles:
    """Files that hold one image each. There may be millions, so none has an object of its own."""

    storage: Storage
    folder: str = field(repr=False)  # empty if the names are whole paths
    names: Strings = field(repr=False)  # Both may be signed URLs.
    sizes: NDArray[np.int64] | None = None
    versions: Strings | None = None

    @property
    def has_versions(self) -> bool:
        return bool(self.versions and self.versions.data)

    def take(self, rows: Sequence[int]) -> list[Blob]:
        names, count = self.names.texts(rows), len(rows)
        paths = [self.storage.join(self.folder, name) for name in names] if self.folder else names
        sizes = [-1] * count if self.sizes is None else self.sizes[rows].tolist()
        versions = self.versions.texts(rows) if self.versions else [""] * count
        return [Blob(self.storage, *each) for each in zip(paths, sizes, versions, strict=True)]


@runtime_checkable
class _HasMembers(Protocol):
    """A storage whose files are parts of an archive, where the core can read them."""

    def contents_of(self, files: LooseFiles, rows: Any) -> "Contents": ...


@dataclass(frozen=True)
class Contents:
    """The samples of a container, and the files that they are in.

    A span's "file" is an index into `blobs`. If it is negative, -1 means the first loose file, -2
    the second, and so on.
    """

    spans: Spans
    names: Strings = field(repr=False)  # They may be signed URLs.
    blobs: Sequence[Blob]
    prefixes: Sequence[str]  # of the names: one for each blob, and a last one for loose files
    loose: LooseFiles | None = None

    @classmethod
    def of_file(cls, label: object, blob: Blob, spans: Spans, names: Strings) -> "Contents":
        return cls(spans, names, [blob], [f"{label}/", ""])

    @classmethod
    def of_loose_files(cls, prefix: str, files: LooseFiles, rows: Any) -> "Contents":
        if isinstance(files.storage, _HasMembers):
            return files.storage.contents_of(files, rows)
        # The listed size is no length, since an object may be stored compressed.
        spans = make_spans(np.broadcast_to(0, len(rows)), WHOLE_FILE, file=-1 - rows, name=rows)
        return cls(spans, files.names, [], [prefix], files)

    @classmethod
    def joined(cls, parts: Sequence["Contents"]) -> "Contents":
        """Concatenates the parts, whose loose files must be named by whole paths."""
        spans, start = np.concatenate([part.spans for part in parts]), 0
        blobs: list[Blob] = []
        names = loose = 0
        for part in parts:
            own = spans[start : (start := start + len(part.spans))]
            own["file"] += np.where(own["file"] < 0, -loose, len(blobs))
            own["name"] += names
            blobs += part.blobs
            names += len(part.names)
            loose += len(part.loose.names) if part.loose else 0
        each = [part.loose for part in parts if part.loose]
        return cls(
            spans,
            Strings.joined([part.names for part in parts]),
            blobs,
            [*(prefix for part in parts for prefix in part.prefixes[:-1]), ""],
            LooseFiles(each[0].storage, "", Strings.joined([f.names for f in each]))
            if each
            else None,
        )

    def files_of(self, spans: Spans) -> list[Blob]:
        numbers = spans["file"].tolist()
        loose = iter(self.loose.take([-1 - n for n in numbers if n < 0]) if self.loose else ())
        return [next(loose) if number < 0 else self.blobs[number] for number in numbers]

    def names_of(self, spans: Spans) -> list[str]:
        pairs = zip(spans["file"].tolist(), self.names.texts(spans["name"]), strict=True)
        return [redacted(self.prefixes[max(file, -1)] + name) for file, name in pairs]


def unframed(data: bytes, span: np.void, file: object) -> bytes:
    """Takes the sample out of the bytes that its span covers, and checks its checksum."""
    if span["framing"] != BARE:
        data = archives.zip_member(data, int(span["size"]))
    elif span["length"] >= 0:
        data = data[: span["size"]]
    if span["checksum"] >= 0 and zlib.crc32(data) != span["checksum"]:
        raise ValueError(f"its checksum is wrong, so {file} is damaged or has changed")
    return data


def find_or_unpack(images: Sequence[bytes], raw: bytes, base: int, unpacked: Unpacked) -> Spans:
    """Returns the images' spans. Those that are compressed in the file are added to `unpacked`.

    `raw` is the part of the file from `base` on.
    Each place is checked byte for byte, so this need not know how the format frames its values.
    """
    places: dict[bytes, tuple[int, int]] = {b"": (IN_PLACE, 0)}
    at = 0
    for image in images:
        if image in places:
            continue
        if (found := _find(raw, image, at)) >= 0:
            places[image], at = (IN_PLACE, base + found), found + len(image)
        else:
            places[image], raw = (UNPACKED, unpacked.add(image)), b""  # The rest is compressed too.
    files, offsets = ([places[image][i] for image in images] for i in range(2))
    return make_spans(offsets, list(map(len, images)), file=files)


def contents_of(file: Location, table: Table, names: Strings) -> Contents:
    blobs = [file.blob, unpacked_blob(table)]
    return Contents(table["spans"], names, blobs, [f"{file}/", f"{file}/", ""])


def how_read(tables: Sequence[Table]) -> str:
    """Says how the files are read, for `explain`."""
    if any(table["unpacked"] for table in tables):
        return "compressed, so unpacked once into the cache"
    return "read in place"


def _find(raw: bytes, image: bytes, start: int) -> int:
    """Searching for a long string starts with a pass over it, which the likely case can skip."""
    guess = raw.find(image[:_START], start)
    return guess if guess < 0 or raw.startswith(image, guess) else raw.find(image, start)

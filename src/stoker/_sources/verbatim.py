"""Finds the offsets of images that a library has read from a file, or else unpacks them."""

from collections.abc import Sequence

from stoker._base.strings import Strings
from stoker._sources.spans import Contents, Spans, make_spans
from stoker._storage.cache.tables import Table, Unpacked, unpacked_blob
from stoker._storage.location import Location

IN_PLACE, UNPACKED = 0, 1  # a span's "file"

_START = 64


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


def access(tables: Sequence[Table]) -> str:
    """Says how the files are read, for `explain`."""
    if any(table["unpacked"] for table in tables):
        return "compressed, so unpacked once into the cache"
    return "read in place"


def _find(raw: bytes, image: bytes, start: int) -> int:
    """Searching for a long string starts with a pass over it, which the likely case can skip."""
    guess = raw.find(image[:_START], start)
    return guess if guess < 0 or raw.startswith(image, guess) else raw.find(image, start)

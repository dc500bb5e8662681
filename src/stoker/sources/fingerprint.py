"""Recognises a data set again, wherever it has been moved to."""

import hashlib
import os
import zlib
from dataclasses import dataclass

import numpy as np

from stoker.sources.source import FileSource, Source

_PROBES = 4
_CHUNK = 1 << 14


@dataclass(frozen=True)
class Fingerprint:
    size: int
    listing: str | None  # a hash of all relative paths and labels; None if there are no files
    probes: tuple[int | None, ...]  # checksums of a few images; None for one that cannot be read

    def difference(self, saved: "Fingerprint") -> str | None:
        """Why a state with the `saved` fingerprint is not from this data; None if it is."""
        if saved.size != self.size:
            return f"it was saved for {saved.size} samples, and this data set has {self.size}"
        if saved.listing and self.listing and saved.listing != self.listing:
            return "the file names, their order or their labels differ"
        # Repairing a damaged file must not invalidate a checkpoint, so one match is enough.
        pairs = [pair for pair in zip(saved.probes, self.probes, strict=False) if None not in pair]
        if len(pairs) > 1 and all(ours != theirs for ours, theirs in pairs):
            return f"the contents differ in all {len(pairs)} images compared"
        return None


def take_fingerprint(size: int, source: Source | None) -> Fingerprint:
    if source is None:
        return Fingerprint(size, None, ())
    indices = sorted({size * i // _PROBES for i in range(_PROBES)}) if size else []
    listing = _hash_listing(source) if isinstance(source, FileSource) else None
    return Fingerprint(size, listing, tuple(_checksum(source, index) for index in indices))


def _hash_listing(source: FileSource) -> str:
    prefix = os.fsencode(os.path.join(source.root, ""))
    digest = hashlib.sha256()
    for start in range(0, len(source), _CHUNK):
        paths, targets = source.locate(range(start, min(start + _CHUNK, len(source))))
        digest.update(b"\0".join([os.fsencode(path).removeprefix(prefix) for path in paths]))
        # Other kinds of target have no form that is sure to be the same in the next process.
        labels = [target if isinstance(target, int | np.integer) else -1 for target in targets]
        digest.update(np.array(labels, "<i8").tobytes())
    return digest.hexdigest()[:32]


def _checksum(source: Source, index: int) -> int | None:
    try:
        image = source.record(index).image
        return zlib.crc32(image.tobytes() if isinstance(image, np.ndarray) else image)
    except Exception:  # A bad sample is reported with its batch; it must not block a checkpoint.
        return None

"""Takes a dataset's samples through a loader, for `check` and `index`."""

import contextlib
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import Any, NamedTuple

from torchvision.transforms import v2

import stoker
from stoker._base.errors import cause_of, transient_error
from stoker._base.progress import progress
from stoker._cli.data import Split, holds_images
from stoker._cli.samples import (
    Header,
    SampleReader,
    header_of,
    name_of,
    pieces,
    windows,
    without_masks,
)

_BATCH_SIZE = 64
# Each has been retried for over a second. More in a row mean that the disk or the server is gone.
_MAX_FAULTS = 5
_HEADER_THREADS = 4
_CENTRE_SIDE = 8


@dataclass
class Decoded:
    """What a loader made of some samples."""

    failures: dict[int, str] = field(default_factory=dict)  # the cause, by index
    fallbacks: dict[str, str] = field(default_factory=dict)  # why Pillow decoded it, by name
    centres: dict[int, bytes] = field(default_factory=dict)  # the middle pixels, by index
    index_hits: int = 0
    index_misses: int = 0
    index_bytes: int = 0
    index_problem: str = ""


def decode_all(
    source: Any, window: Sequence[int], workers: int | None, advance: Callable[[int], None]
) -> Decoded:
    """Loads samples as training would, and retries each of a failed batch alone.

    With on_error="skip", the loader would give up once most samples fail.
    """
    result = Decoded()
    batches = [list(batch) for batch in pieces(window, _BATCH_SIZE)]
    suspects = [
        [i] for batch, _ in _failing(source, batches, workers, result, advance) for i in batch
    ]
    for (index,), error in _failing(source, suspects, workers, result, advance):
        result.failures[index] = cause(error)
        advance(1)
    return result


def cause(error: BaseException) -> str:
    """Returns an error's cause, without the sample's name."""
    while isinstance(error, stoker.DataError) and error.__cause__:
        error = error.__cause__
    return cause_of(error)


def _failing(
    source: Any,
    batches: list[list[int]],
    workers: int | None,
    result: Decoded,
    advance: Callable[[int], None],
) -> Iterator[tuple[list[int], Exception]]:
    if not batches:
        return
    with _loader(source, batches, workers) as loader:
        iterator, faults = iter(loader), 0
        for batch in batches:
            try:
                images, _ = next(iterator)
            except (stoker.DataError, ValueError) as error:
                if (faults := faults + 1 if transient_error(error) else 0) >= _MAX_FAULTS:
                    raise
                yield batch, error
            else:
                faults = 0
                if loader.transform:
                    result.centres.update(zip(batch, map(bytes, images.numpy()), strict=True))
                advance(len(batch))
        stats = loader.stats()
    result.fallbacks |= stats.pillow_files
    result.index_hits += stats.index_hits
    result.index_misses += stats.index_misses
    result.index_bytes = stats.index_bytes
    result.index_problem = stats.index_problem or result.index_problem


def _loader(source: Any, batches: list[list[int]], workers: int | None) -> stoker.Loader[Any]:
    """Makes a loader that crops a few pixels, for which a JPEG's whole scan is still checked."""
    return stoker.Loader(
        source,
        batch_sampler=batches,
        transform=v2.CenterCrop(_CENTRE_SIDE) if holds_images(source) else None,
        collate_fn=stoker.detection.Collate(images="stacked"),
        num_workers=workers,
        distributed=False,
        seed=0,
    )


class Surveyed(NamedTuple):
    number: int
    name: str
    target: Any
    header: Header
    failure: str = ""  # why it cannot be loaded
    fallback: str = ""  # why Pillow decoded it, and not the fast decoder
    centre: bytes = b""  # the pixels in the middle of the image


def survey(split: Split, workers: int | None) -> Iterator[Surveyed]:
    """Yields what is known of each sample, from its header and from loading it."""
    source = split.source
    with (
        SampleReader(source, _HEADER_THREADS) as reader,
        progress(f"Checking {split.title}", len(source), transient=True) as advance,
    ):
        for window in windows(range(len(source))):
            headers = reader.map(partial(_read, source, reader), window)
            decoded = decode_all(source, window, workers, advance)
            for read in headers:
                yield read._replace(
                    failure=decoded.failures.get(read.number, ""),
                    fallback=decoded.fallbacks.get(read.name, ""),
                    centre=decoded.centres.get(read.number, b""),
                )


def _read(source: Any, reader: SampleReader, index: int) -> Surveyed:
    """Reads a sample's header. The loader, and not this, reports what is wrong with it."""
    try:
        image, target, name = reader.record(index)
    except Exception:
        return Surveyed(index, name_of(source, index), None, Header())
    header = Header()
    with contextlib.suppress(Exception):
        header = header_of(image)
    return Surveyed(index, name, without_masks(target), header)

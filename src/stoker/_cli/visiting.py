"""Takes samples through a loader as training would, and goes on past any that fail."""

from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any

from torchvision.transforms import v2

import stoker
from stoker._base.errors import cause_of, transient_error
from stoker._cli.data import holds_images

# So many are in hand at a time. It bounds the memory, and their files stay in the page cache.
_WINDOW = 4096
_BATCH_SIZE = 64
# Each has been retried for over a second. More in a row mean that the disk or the server is gone.
_MAX_FAULTS = 5


@dataclass
class Visit:
    failures: dict[int, str] = field(default_factory=dict)  # the cause, by index
    declined: dict[str, str] = field(default_factory=dict)  # why Pillow decoded it, by name
    reasons: Counter[str] = field(default_factory=Counter)  # the same, counted
    index_hits: int = 0
    index_misses: int = 0
    index_bytes: int = 0
    index_problem: str = ""


def windows(indices: Sequence[int]) -> Iterator[Sequence[int]]:
    return pieces(indices, _WINDOW)


def visit(
    source: Any, window: Sequence[int], workers: int | None, advance: Callable[[int], None]
) -> Visit:
    """With on_error="skip" the loader would give up once most samples fail."""
    result = Visit()
    batches = [list(batch) for batch in pieces(window, _BATCH_SIZE)]
    suspects = [
        [i] for batch, _ in _failing(source, batches, workers, result, advance) for i in batch
    ]
    for (index,), error in _failing(source, suspects, workers, result, advance):
        result.failures[index] = cause(error)
        advance(1)
    return result


def cause(error: BaseException) -> str:
    """Without the sample's name."""
    while isinstance(error, stoker.DataError) and error.__cause__:
        error = error.__cause__
    return cause_of(error)


def _failing(
    source: Any,
    batches: list[list[int]],
    workers: int | None,
    result: Visit,
    advance: Callable[[int], None],
) -> Iterator[tuple[list[int], Exception]]:
    if not batches:
        return
    with _loader(source, batches, workers) as loader:
        loop, faults = iter(loader), 0
        for batch in batches:
            try:
                next(loop)
            except (stoker.DataError, ValueError) as error:
                if (faults := faults + 1 if transient_error(error) else 0) >= _MAX_FAULTS:
                    raise
                yield batch, error
            else:
                faults = 0
                advance(len(batch))
        stats = loader.stats()
    result.declined |= stats.pillow_files
    result.reasons.update(stats.pillow_reasons)
    result.index_hits += stats.index_hits
    result.index_misses += stats.index_misses
    result.index_bytes = stats.index_bytes
    result.index_problem = stats.index_problem or result.index_problem


def _loader(source: Any, batches: list[list[int]], workers: int | None) -> stoker.Loader:
    """A JPEG's whole scan is decoded and checked on the way to any part of it, however small."""
    return stoker.Loader(
        source,
        batch_sampler=batches,
        transform=v2.CenterCrop(1) if holds_images(source) else None,
        collate_fn=stoker.detection.Collate(images="stacked"),
        num_workers=workers,
        distributed=False,
        seed=0,
    )


def pieces(indices: Sequence[int], size: int) -> Iterator[Sequence[int]]:
    return (indices[start : start + size] for start in range(0, len(indices), size))

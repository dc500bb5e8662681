"""The order and the position of an IterableDataset, which decides its own samples."""

import os
import zlib
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, fields, is_dataclass
from itertools import islice
from pathlib import PurePath
from types import SimpleNamespace
from typing import Any, ClassVar, NamedTuple

import numpy as np
import torch
from PIL import Image

from stoker._sampling.order import Ranks, Sharding

# Only this many of a stream's first samples have their pixels and floats in its checksum. Reading
# them all would be slow, and over millions of values some would round differently on another CPU.
_SAMPLES_WITH_VALUES = 32
_VALUES = 16
_MAX_ITEMS = 16
_MAX_DEPTH = 3

NOT_REPLAYED = (
    "the IterableDataset did not give the same samples again, so resuming inside this epoch would "
    "lose some samples and repeat others. Make its order depend only on a seed and the epoch (in "
    "webdataset, pass seed= to shuffle and detshuffle=True), give it state_dict and "
    "load_state_dict, open its shards with stoker.open, or start a new epoch with "
    "loader.set_epoch(loader.epoch + 1)"
)


class StreamPosition(NamedTuple):
    """How far one worker's copy of the dataset has been delivered."""

    samples: int = 0
    ended: bool = False
    dataset: Any = None  # from the dataset's own state_dict, if it has one
    iterator: Any = None  # and from its iterator's
    checksum: int | None = None  # of the samples so far; None if it is not known


class StreamState(NamedTuple):
    """The positions of all workers' copies of the dataset."""

    rank: int
    turn: int  # the stream that the next batch comes from
    each: tuple[StreamPosition, ...]


class Carried(NamedTuple):
    """The states that the dataset's copies take from one epoch into the next."""

    streams: StreamState | None = None
    are_live: bool = False  # False if a copy has yet to be put in its state


@dataclass(frozen=True)
class StreamOrder:
    name: ClassVar = "stream"
    dataset: Any
    batch_size: int
    drop_last: bool
    own_rank: int

    def __len__(self) -> int:
        """Returns an estimate, as DataLoader does: every worker may end on a short batch."""
        return Sharding(self.batch_size, self.drop_last, Ranks()).count_steps(len(self.dataset))

    def is_over(self, position: int) -> bool:
        return False


def add_to_checksum(checksum: int, sample: Any, number: int) -> int:
    """Extends a stream's checksum by a cheap summary of its sample of that number."""
    for part in _summary(sample, number < _SAMPLES_WITH_VALUES, _MAX_DEPTH):
        checksum = zlib.crc32(part, checksum)
    return checksum


def _summary(value: Any, with_values: bool, depth: int) -> Iterator[bytes]:
    # The first two cases only spare the commonest values the slow tests below.
    if type(value) in (torch.Tensor, np.ndarray, float) and not with_values:
        return
    if type(value) in (tuple, list):
        for item in value[: _MAX_ITEMS if depth else 0]:
            yield from _summary(item, with_values, depth - 1)
    elif isinstance(value, str):
        yield value[-256:].encode(errors="surrogatepass")
    elif isinstance(value, bytes):
        yield b"%d %b" % (len(value), value[-64:])
    elif isinstance(value, int | np.integer):
        yield b"%x " % int(value)
    elif isinstance(value, PurePath):
        yield os.fsencode(value.name)
    elif isinstance(value, SimpleNamespace):
        yield from _summary(vars(value), with_values, depth)
    elif is_dataclass(value):
        items: Any = [getattr(value, field.name, None) for field in fields(value)]
        yield from _summary(items, with_values, depth)
    elif isinstance(value, Mapping | list | tuple):
        items = value
        if isinstance(value, Mapping):
            # webdataset adds where a shard lies, which changes when the data is moved.
            items = (value[key] for key in value if key not in ("__url__", "__local_path__"))
        for item in islice(items, _MAX_ITEMS if depth else 0):
            yield from _summary(item, with_values, depth - 1)
    elif with_values and isinstance(value, Image.Image):
        yield repr((value.size, value.getpixel((value.width // 2, value.height // 2)))).encode()
    elif with_values and isinstance(value, float | np.floating | np.ndarray | torch.Tensor):
        yield _some_values(value)


def _some_values(value: Any) -> bytes:
    """Returns a few evenly spaced numbers of an array, with floats rounded to four digits."""
    if isinstance(value, torch.Tensor):
        if value.layout != torch.strided or value.is_nested or value.is_meta:
            return b""
        flat: Any = value.detach().reshape(-1)
    else:
        flat = np.asarray(value).reshape(-1)
    numbers = flat[:: max(len(flat) // _VALUES, 1)].tolist()
    texts = (f"{n:.4g}" if isinstance(n, float) else str(n) * isinstance(n, int) for n in numbers)
    return " ".join(texts).encode()

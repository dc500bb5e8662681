"""`stoker.Cache`, the settings of a sample cache."""

import operator
import os
from dataclasses import KW_ONLY, dataclass
from typing import Literal, get_args

import torch

from stoker._base.limits import parse_size

# The core numbers the levels in this order.
Level = Literal["encoded", "coefficients", "decoded", "transformed"]
LEVELS: tuple[Level, ...] = get_args(Level)


@dataclass(frozen=True)
class Cache:
    """What a loader keeps from one epoch for the next. Once full, a cache keeps what it has.

    Args:
        level: "encoded" keeps the files' bytes, "coefficients" what a JPEG holds after Huffman
            decoding, and "decoded" the pixels; none of these changes the output. "transformed"
            keeps finished samples with their targets, which freezes the random augmentation.
        size: Bytes as text, such as "20GB", or a number of samples. By default a safe share of
            what is free.
        directory: Keeps it in a file there instead of in memory.
        device: Keeps "transformed" samples on that device, and gathers the batches there.
    """

    level: Level
    _: KW_ONLY
    size: str | int | None = None
    directory: str | os.PathLike[str] | None = None
    device: torch.device | str | int | None = None

    def __post_init__(self) -> None:
        if self.level not in LEVELS:
            raise ValueError(f"a cache's level is one of {LEVELS}, not {self.level!r}")
        if self.device is not None and (self.level != "transformed" or self.directory is not None):
            raise ValueError("a cache on a device has the level 'transformed', and no directory")
        if self.directory is not None:  # A later change of directory must not move it.
            folder = os.path.abspath(os.path.expanduser(os.fsdecode(self.directory)))
            if os.path.exists(folder) and not os.path.isdir(folder):
                raise NotADirectoryError(f"the cache's directory {folder!r} is a file")
            object.__setattr__(self, "directory", folder)
        limits(self)


def limits(cache: Cache) -> tuple[int | None, int | None]:
    """Returns the most bytes and the most samples that were asked for. At least one is None."""
    size = cache.size
    if size is None or isinstance(size, str):
        return None if size is None else parse_size("size", size), None
    if isinstance(size, bool) or not hasattr(size, "__index__"):
        raise TypeError(f"size is text such as '20GB', or a number of samples; not {size!r}")
    if size < 0:
        raise ValueError(f"size must be 0 or more, not {size!r}")
    return None, min(operator.index(size), 1 << 62)

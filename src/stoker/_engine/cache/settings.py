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
    """What a loader keeps from one epoch for the next.

    A cache fills during the first epoch and then keeps what it has, since evicting would gain
    nothing under a shuffle. Editing a batch never alters it, and a sample that fails to load is not
    kept. One copy serves a loader's threads and processes, and on Linux all the ranks on a host. A
    cache in memory is a file with no name, which is freed by `close()` or when its last process
    ends.

    With a Dataset of your own, the first three levels keep the files that it opens with Pillow or
    `stoker.decode`, which needs `lazy_images`. "encoded" finds a file by its inode, size and times,
    and does not keep bytes that your code reads itself. The other two find it by a hash of its
    bytes, so it is still read. A `size` in samples then counts files. There is room for eight files
    a sample and at least 65,536, or for four million if the dataset has no length.

    "transformed" takes any dataset with a length. Each sample keeps the random augmentation that it
    has in epoch 0, whether or not there is room for it, and one warning says so. The order and
    `mix` still change with each epoch. The results of `sample_hook` and `batch_hook` are cached
    too, so every field that `batch_hook` returns needs one row or item for each sample. That hook
    gets the samples one at a time if they are to be padded, or if a list that it returns could hold
    either samples or fields.

    A changed file, transform or subset is noticed, and its samples are made again. An image file's
    inode, size, modification time and change time are checked at every read, and a container's at
    the start of each epoch. A sample whose file has been deleted is still served. stoker cannot see
    what changes inside your own Source, or for "transformed" inside your Dataset or function, so
    call `close()` after such a change.

    Args:
        level: "encoded" keeps the files' bytes, "coefficients" what a JPEG holds after Huffman
            decoding, and "decoded" the pixels. None of these changes the output. "transformed"
            keeps finished samples with their targets.
        size: A limit, not a reservation: bytes as text, such as "20GB", or a number of samples. The
            default is 40% of the free memory within the container's limit, half of the free disk,
            or a quarter of the free device memory. A size beyond the free memory gives a warning
            and the default. A cache also stays within `ulimit -f`, and within 40% of what `ulimit
            -v` leaves.
        directory: Keeps the cache in a private file there, best on a local disk. If none can be
            made, the loader warns and goes on without a cache. The file stays for later runs if
            stoker reads the data from files and, for "transformed", the whole transform is native
            and nothing changes the targets. You can delete it at any time. stoker deletes its older
            versions once no job uses them, but not the file of a dataset that is gone.
        device: Keeps "transformed" samples on that device for this rank, and gathers batches there.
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

"""The formats that `stoker.open` knows."""

import functools
import inspect
import warnings
from collections.abc import Callable
from importlib.metadata import entry_points
from typing import Any, NamedTuple

from stoker._base.errors import cause_of
from stoker._sources.formats import (
    cifar,
    coco,
    convnet,
    file_list,
    folder,
    lmdb,
    mnist,
    parquet,
    synthetic,
    tar,
    zip,
)
from stoker._sources.source import Source

_ENTRY_POINTS = "stoker.formats"


class Format(NamedTuple):
    description: str
    open: Callable[..., Any]
    detect: Callable[[Any], bool] | None
    is_built_in: bool = True  # These take a Location. The others take the path as it was given.

    def options(self) -> list[str]:
        return list(inspect.signature(self.open).parameters)[1:]


# In the order of detection. Any folder can be taken for one of images, so that comes last.
_BUILT_IN = {
    "synthetic": Format(
        "Seeded noise, by a name such as dummy-3072", synthetic.open, synthetic.detect
    ),
    "cuda-convnet": Format("batches.meta and data_batch_N", convnet.open, convnet.detect),
    "cifar10": Format("CIFAR-10, Python or binary", cifar.CIFAR_10.open, cifar.CIFAR_10.detect),
    "cifar100": Format("CIFAR-100, Python or binary", cifar.CIFAR_100.open, cifar.CIFAR_100.detect),
    "mnist": Format("idx files, as of MNIST", mnist.open, mnist.detect),
    "lmdb": Format(
        "LMDB: from stoker.pack, ImageFolder, folder2lmdb, Caffe or LSUN", lmdb.open, lmdb.detect
    ),
    "parquet": Format("Parquet files, as from Hugging Face", parquet.open, parquet.detect),
    "zip": Format("A zip file of class folders or images", zip.open, zip.detect),
    "tar": Format("A tar file of class folders, or WebDataset shards", tar.open, tar.detect),
    "webdataset": Format("WebDataset shards, even if they have folders", tar.open_shards, None),
    "coco": Format("COCO's JSON for detection", coco.open, coco.detect),
    "list": Format(
        "CSV, TSV or text that lists images and labels", file_list.open, file_list.detect
    ),
    "folder": Format("Class folders, or a flat folder of images", folder.open, folder.detect),
}
_registered: dict[str, Format] = {}


def register_format(
    name: str,
    open: Callable[..., Source],
    *,
    description: str = "",
    detect: Callable[[str], bool] | None = None,
) -> None:
    """Makes `stoker.open(path, name, **options)` return `open(path, **options)`.

    `detect(path)` is asked before the built-in formats are; without it, the format has to be named.
    Raises ValueError if the name is taken.
    """
    if not isinstance(name, str) or not name or not callable(open) or not callable(detect or open):
        raise TypeError("a format needs a name, and functions that open and detect it")
    _load_entry_points()
    if name in _registered or name in _BUILT_IN:
        raise ValueError(f"there is already a format called {name!r}")
    _registered[name] = Format(description, open, detect, is_built_in=False)


def formats() -> dict[str, str]:
    """The name and the description of each, in the order in which they are tried."""
    return {name: format.description for name, format in known().items()}


def known() -> dict[str, Format]:
    _load_entry_points()
    return _registered | _BUILT_IN


@functools.cache
def _pending() -> list[Any]:
    return list(entry_points(group=_ENTRY_POINTS))


def _load_entry_points() -> None:
    """Each is a function that registers its formats. A broken one must not break the others."""
    while pending := _pending():
        entry = pending.pop(0)
        try:
            entry.load()()
        except Exception as error:
            warnings.warn(
                f"the format {entry.value} cannot be loaded: {cause_of(error)}", stacklevel=2
            )

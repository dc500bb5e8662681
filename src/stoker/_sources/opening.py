"""`stoker.open`, and the table of the formats that it knows."""

import functools
import inspect
import os
import re
import warnings
from collections.abc import Callable, Collection, Mapping, Sequence, Set
from importlib.metadata import entry_points
from typing import Any, NamedTuple

from stoker._base.errors import ChoiceNeeded, NoImagesError, cause_of, printable, reading
from stoker._base.urls import unsigned
from stoker._codecs.wide import checked_value_range
from stoker._sources.containers.container import reopenable
from stoker._sources.folders.layout import EXPECTED, is_image
from stoker._sources.formats import (
    annotated_trees,
    cifar,
    coco,
    convnet,
    data_frame,
    file_list,
    folder,
    lmdb,
    mnist,
    parquet,
    saved_dataset,
    synthetic,
    tar,
    yolo,
    zip,
)
from stoker._sources.source import Source, is_source, makes_own_samples
from stoker._sources.tables.frames import is_frame, of_paths
from stoker._storage.location import Location
from stoker._storage.missing import nothing_at
from stoker._storage.patterns import PathLike, is_glob, locations

_ENTRY_POINTS = "stoker.formats"
_DOWNLOADS = ("cifar10", "cifar100", "mnist")


class Format(NamedTuple):
    description: str
    open: Callable[..., Any]
    detect: Callable[[Any], bool] | None
    is_built_in: bool = True  # These take a Location. The others take the path as it was given.

    def options(self) -> list[str]:
        """Lists the options. One that starts with `**` stands for any others."""
        parameters = list(inspect.signature(self.open).parameters.values())[1:]
        return ["**" * (each.kind is each.VAR_KEYWORD) + each.name for each in parameters]


def _in_a_tree(format: str) -> Callable[..., Any]:
    """Returns the `open` of a format that may lie in a folder, a zip file or a tar file."""

    @functools.wraps(annotated_trees.OPENERS[format])
    def open(location: Location, **options: Any) -> Any:
        if format == "yolo" and yolo.detect(location):
            location, options = location.parent, options | {"config": location.name}
        is_tar = location.is_file and tar.detect(location)
        holder: Any = zip if zip.detect(location) else tar if is_tar else folder
        return holder.open(location, format=format, **options)

    return open


# In the order of detection. Any folder can be taken for one of images, so that comes last.
# The formats that have a file for each image are recognised when a folder or an archive is opened.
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
    "huggingface": Format(
        "A folder from Hugging Face's save_to_disk", saved_dataset.open, saved_dataset.detect
    ),
    "parquet": Format("Parquet files, as from Hugging Face", parquet.open, parquet.detect),
    "zip": Format("A zip file of class folders or images", zip.open, zip.detect),
    "tar": Format("A tar file of class folders, or WebDataset shards", tar.open, tar.detect),
    "webdataset": Format("WebDataset shards, even if they have folders", tar.open_shards, None),
    "masks": Format("images/ beside masks/, paired by name", _in_a_tree("masks"), None),
    "pairs": Format("Two folders of images, paired by name", _in_a_tree("pairs"), None),
    "voc": Format("Pascal VOC, with masks or with boxes in XML", _in_a_tree("voc"), None),
    "ade20k": Format("ADE20K for scene parsing", _in_a_tree("ade20k"), None),
    "cityscapes": Format("Cityscapes, with semantic masks", _in_a_tree("cityscapes"), None),
    "yolo": Format("YOLO's labels, with or without data.yaml", _in_a_tree("yolo"), yolo.detect),
    "coco": Format("COCO's JSON for detection", coco.open, coco.detect),
    "list": Format(
        "CSV, TSV, text or JSON Lines that lists images and labels",
        folder.open_list,
        file_list.detect,
    ),
    "folder": Format(
        "Class folders, or images with or without a label file", folder.open, folder.detect
    ),
}
_TABLE = Format("A table in memory", data_frame.open, None)
_registered: dict[str, Format] = {}


def open(path: Any, format: str | None = None, **options: Any) -> Any:
    """Opens a dataset where it is, with no conversion.

    The result is a `Source`, which `Loader` reads natively, and also a torch Dataset of (PIL image,
    target). Its `.classes` has the class names in the order of their labels. It applies a
    `transform` and a `target_transform` that you set on it, both in a loader and when you index it.
    It can be forked, pickled and shared among threads.

    Args:
        path: A path or a URL. Shards can be a folder, a list, or a pattern with braces or stars.
            It can also be a table in memory: a DataFrame of pandas or Polars, an Arrow table, a
            Hugging Face `Dataset`, or a dict of these by split. A list of image files is a table
            of one column.
        format: One of `stoker.formats()`. By default the content decides.
        options: Those of the format, such as `split` and `classes`. Every format also takes
            `storage_options` for a URL, and `value_range` for images of more than 8 bits.

    Raises:
        DataError: The data cannot be read, or could be read in several ways. The message names the
            file and the cause, or the option that settles it.
        TypeError: The format has no such option.
    """
    known = known_formats()
    if format is not None and format not in known:
        raise ChoiceNeeded(f"there is no format {format!r}; the known ones are {', '.join(known)}")
    path = os.fsdecode(path) if isinstance(path, str | bytes | os.PathLike) else path
    format = format or _detected_plug_in(path)
    value_range = checked_value_range(options.pop("value_range", None))
    if format and not known[format].is_built_in:
        source = known[format].open(path, **options)
    elif data_frame.detect(path):
        _check_options(f"a {type(path).__name__}", "table", _TABLE, options)
        source = data_frame.open(path, **options)
    elif format is None and _are_image_files(path):
        _check_options("a list of images", "table", _TABLE, options)
        source = data_frame.open(of_paths(path), **options)
    else:
        location = locations(path, options.pop("storage_options", None))
        source = reopenable(functools.partial(_open_built_in, format), location, options)
    if value_range is not None:
        source.value_range = value_range
    return source


def _are_image_files(paths: object) -> bool:
    """Whether it is a list or a column that starts with an image file, and not with a shard."""
    if isinstance(paths, str | Mapping | Set) or not isinstance(paths, Collection):
        return False
    first = next(iter(paths), None)
    name = os.fsdecode(first) if isinstance(first, str | bytes | os.PathLike) else ""
    return is_image(unsigned(name)) and not (is_glob(name) and not os.path.exists(name))


def _open_built_in(format: str | None, location: Location, /, **options: Any) -> Any:
    download = bool(options.get("download"))
    format = format or _detected(location, download)
    detect = _BUILT_IN[format].detect
    # A web server may have nothing to say about a folder, and yet serve the files in it.
    needs_no_path = download or format == "synthetic" or location.is_remote
    # An LMDB database may also lie beside the path of the tree that it has replaced.
    if not (needs_no_path or location.entry or (detect and detect(location))):
        remedy = ". download=True fetches it" * (format in _DOWNLOADS)
        raise nothing_at(location.path, f"expected data in the format {format!r}{remedy}")
    _check_options(location, format, _BUILT_IN[format], options)
    return _BUILT_IN[format].open(location, **options)


def format_of(path: PathLike | Sequence[PathLike], storage_options: Any = None) -> str:
    """Returns the name of the format that `open` would detect."""
    path = os.fsdecode(path) if isinstance(path, str | bytes | os.PathLike) else path
    plug_in = _detected_plug_in(path)
    return plug_in or _detected(locations(path, storage_options), download=False)


def _detected_plug_in(path: object) -> str | None:
    plug_ins = {name: f.detect for name, f in known_formats().items() if not f.is_built_in}
    found = (name for name, detect in plug_ins.items() if detect and detect(path))
    return next(found, None) if isinstance(path, str) else None


def opened_if_path(dataset: Any) -> Any:
    """Opens a path or a DataFrame. A subclass of the user's that gives samples is left as it is."""
    is_table = is_frame(dataset) and not (is_source(dataset) or makes_own_samples(dataset))
    return open(dataset) if is_table or isinstance(dataset, str | bytes | os.PathLike) else dataset


def _detected(location: Location, download: bool) -> str:
    if download and (name := re.sub("[-_ ]", "", location.name.lower())) in _DOWNLOADS:
        return name
    with reading(location):
        found = (n for n, f in _BUILT_IN.items() if f.detect and f.detect(location))
        name = next(found, "")
        if (
            name in _DOWNLOADS
            and len(all_found := [name, *(n for n in found if n in _DOWNLOADS)]) > 1
        ):
            raise ChoiceNeeded(f"{printable(location)}: pass format= one of {', '.join(all_found)}")
    if download and name not in _DOWNLOADS:
        raise ChoiceNeeded(f"download=True needs format= one of {', '.join(_DOWNLOADS)}")
    if not name:
        others = ", ".join(known_formats())
        expected = f"expected a folder of {EXPECTED}, or another format ({others})"
        if not location.entry:
            raise nothing_at(location.path, expected)
        what = "files" if location.members else "a file"
        raise NoImagesError(f"{printable(location)}: {expected}; found {what} in none of these")
    return name


def _check_options(location: object, name: str, format: Format, options: dict[str, Any]) -> None:
    if format.options()[-1].startswith("**"):
        return  # The format checks them itself.
    if unknown := [option for option in options if option not in format.options()]:
        raise TypeError(
            f"{printable(location)} has the format {name!r}, which has no option {unknown[0]!r}; "
            f"it takes {', '.join(format.options())}"
        )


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
    """Returns the name and the description of each format, in the order in which they are tried."""
    return {name: format.description for name, format in known_formats().items()}


def known_formats() -> dict[str, Format]:
    _load_entry_points()
    return _registered | _BUILT_IN


@functools.cache
def _pending() -> list[Any]:
    return list(entry_points(group=_ENTRY_POINTS))


def _load_entry_points() -> None:
    """Calls the function of each installed plug-in. A broken one must not break the others."""
    while pending := _pending():
        entry = pending.pop(0)
        try:
            entry.load()()
        except Exception as error:
            warnings.warn(
                f"the format {entry.value} cannot be loaded: {cause_of(error)}", stacklevel=2
            )

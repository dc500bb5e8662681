"""`stoker.open`."""

import os
import re
from collections.abc import Sequence
from typing import Any

from stoker._base.errors import ChoiceNeeded, NoImagesError, printable, reading
from stoker._sources import registry
from stoker._sources.layout import EXPECTED
from stoker._sources.registry import Format
from stoker._storage.location import Location
from stoker._storage.patterns import PathLike, locations

_DOWNLOADS = ("cifar10", "cifar100", "mnist")


def open(path: PathLike | Sequence[PathLike], format: str | None = None, **options: Any) -> Any:
    """Opens a dataset where it is, as a `Source` that is also a torch Dataset with `.classes`.

    Args:
        path: A path or a URL. Shards can be a folder, a list, or a pattern with braces or stars.
        format: One of `stoker.formats()`. By default the content decides.
        options: Those of the format, such as `split` and `classes`; and for a URL,
            `storage_options`, which go to fsspec.
    """
    known = registry.known()
    if format is not None and format not in known:
        raise ChoiceNeeded(f"there is no format {format!r}; the known ones are {', '.join(known)}")
    if isinstance(path, str | bytes | os.PathLike):
        path = os.fsdecode(path)
        others = (n for n, f in known.items() if not f.is_built_in and f.detect and f.detect(path))
        format = format or next(others, None)
    if format and not known[format].is_built_in:
        return known[format].open(path, **options)
    location = locations(path, options.pop("storage_options", None))
    format = format or _detected(location, known, bool(options.get("download")))
    _check_options(location, format, known[format], options)
    return known[format].open(location, **options)


def opened_if_path(dataset: Any) -> Any:
    return open(dataset) if isinstance(dataset, str | bytes | os.PathLike) else dataset


def _detected(location: Location, known: dict[str, Format], download: bool) -> str:
    if download and (name := re.sub("[-_ ]", "", location.name.lower())) in _DOWNLOADS:
        return name
    with reading(location):
        found = (n for n, f in known.items() if f.is_built_in and f.detect and f.detect(location))
        name = next(found, "")
        if (
            name in _DOWNLOADS
            and len(all_found := [name, *(n for n in found if n in _DOWNLOADS)]) > 1
        ):
            raise ChoiceNeeded(f"{printable(location)}: pass format= one of {', '.join(all_found)}")
    if download and name not in _DOWNLOADS:
        raise ChoiceNeeded(f"download=True needs format= one of {', '.join(_DOWNLOADS)}")
    if not name:
        what = "files" if location.members else "a file"
        raise NoImagesError(
            f"{printable(location)}: expected a folder of {EXPECTED}, or another format "
            f"({', '.join(known)}); found "
            + (f"{what} in none of these" if location.entry else "nothing at that path")
        )
    return name


def _check_options(location: Location, name: str, format: Format, options: dict[str, Any]) -> None:
    if unknown := [option for option in options if option not in format.options()]:
        raise TypeError(
            f"{printable(location)} has the format {name!r}, which has no option {unknown[0]!r}; "
            f"it takes {', '.join(format.options())}"
        )

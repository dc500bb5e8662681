"""A long list is parsed once, since that takes seconds and hundreds of bytes for each row."""

import contextlib
import gc
import warnings
from collections.abc import Callable, Iterator

from stoker._base.strings import Strings
from stoker._sources.formats import text_samples
from stoker._sources.formats.text_samples import Listed, Options
from stoker._sources.targets import JsonColumn
from stoker._storage.cache.tables import Table, Unpacked
from stoker._storage.location import Location

_WORTH_SAVING = 1 << 20  # bytes


def read(location: Location, options: Options, is_file: Callable[[str], bool]) -> Listed:
    if location.blob.size < _WORTH_SAVING:
        return text_samples.read(location, options, is_file)

    def build(_: Unpacked) -> Table:
        return _table_of(location, options, is_file)

    table = location.table(f"list {options}", build)
    # A row that can be read in two ways was settled by the files that there were then.
    if any(is_file(path) != answer for path, answer in table["answers"].items()):
        table = _table_of(location, options, is_file)
    for message in table["warnings"]:
        warnings.warn(message, stacklevel=2)
    listed = Listed(*(table[name] for name in Listed._fields))
    has_captions = isinstance(table["targets"], Strings)
    return listed._replace(targets=JsonColumn(table["targets"])) if has_captions else listed


def _table_of(location: Location, options: Options, is_file: Callable[[str], bool]) -> Table:
    answers: dict[str, bool] = {}
    with warnings.catch_warnings(record=True) as caught, _no_collections():
        warnings.simplefilter("always", UserWarning)
        listed = text_samples.read(
            location, options, lambda path: answers.setdefault(path, is_file(path))
        )
    targets = listed.targets.values if isinstance(listed.targets, JsonColumn) else listed.targets
    messages = [str(each.message) for each in caught if each.category is UserWarning]
    return listed._asdict() | {"targets": targets, "answers": answers, "warnings": messages}


@contextlib.contextmanager
def _no_collections() -> Iterator[None]:
    """The rows hold no cycles, and searching them for some would add half to the time."""
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()

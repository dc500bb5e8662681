"""Opens a dataset again when one of its files is no longer the one that was opened.

An unpacked copy may have been deleted or damaged, and opening makes it again. A container's version
also changes with a chmod, a touch or a fresh copy, and only a new scan tells that from a rewrite.
"""

import dataclasses
import os
import secrets
import threading
import weakref
from collections.abc import Callable
from typing import Any

from stoker._base.errors import DataError
from stoker._storage.cache.checksummed import LostCacheFile
from stoker._storage.location import Location


@dataclasses.dataclass
class _Reopened:
    dataset: Any = None
    tried: set[tuple[str, int]] = dataclasses.field(default_factory=set)  # paths and versions


# By token. A worker gets a new copy of the Reopener with each batch, so the results are kept here.
_reopened: dict[str, _Reopened] = {}
_locks: dict[int, threading.RLock] = {}  # by process


class Reopener:
    """Knows how a dataset was opened. It is small, and goes to the workers with each batch."""

    def __init__(
        self, open_format: Callable[..., Any], location: Location, options: dict[str, Any]
    ) -> None:
        self._open_format = open_format
        self._location = _fresh(location)
        self._options = dict(options)
        self._token = secrets.token_hex(8)
        weakref.finalize(self, _reopened.pop, self._token, None)

    @property
    def latest(self) -> Any:
        """The dataset as this process has last opened it again, or None."""
        state = _reopened.get(self._token)
        return state.dataset if state else None

    @property
    def lock(self) -> threading.RLock:
        """Lets one thread open the dataset, while the others that met the same error wait."""
        return _locks.setdefault(os.getpid(), threading.RLock())

    def open(self, location: Location | None = None) -> Any:
        """Opens the dataset. If that comes upon a damaged copy, a second try makes it again."""
        try:
            return self._open_format(location or _fresh(self._location), **self._options)
        except (DataError, LostCacheFile) as error:
            if not isinstance(error.__cause__ or error, LostCacheFile):
                raise
        return self._open_format(_fresh(self._location), **self._options)

    def reopen(self) -> None:
        _reopened.setdefault(self._token, _Reopened()).dataset = self.open()

    def is_new(self, path: str, version: int) -> bool:
        """Returns True once for each version of a file, which is then worth one new scan."""
        tried = _reopened.setdefault(self._token, _Reopened()).tried
        is_new = (path, version) not in tried
        tried.add((path, version))
        return is_new


def _fresh(location: Location) -> Location:
    """Returns the same place without the answers that a Location remembers."""
    members = location.members and tuple(map(_fresh, location.members))
    return dataclasses.replace(location, members=members, _listed={})

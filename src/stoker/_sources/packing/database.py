"""Writes an LMDB database whose size is not known ahead."""

import contextlib
from collections.abc import Iterator

from stoker._base.errors import DataError, cause_of, import_extra, printable

_FIRST_MAP_BYTES = 1 << 26


class Database:
    def __init__(self, folder: str, shown_as: str) -> None:
        self._lmdb = import_extra("lmdb", "lmdb")
        self._shown_as = shown_as
        with self._writing():
            # Nobody else sees the draft, and it is synced once, before it gets its name.
            self._env = self._lmdb.open(
                folder, _FIRST_MAP_BYTES, lock=False, sync=False, mode=0o777
            )

    def __enter__(self) -> "Database":
        return self

    def __exit__(self, kind: type[BaseException] | None, *_: object) -> None:
        with self._writing(), contextlib.closing(self._env):
            if kind is None:
                self._env.sync(True)

    def put(self, items: list[tuple[bytes, bytes]], append: bool = False) -> None:
        with self._writing():
            while not self._fits(items, append):
                self._env.set_mapsize(2 * self._env.info()["map_size"])

    def _fits(self, items: list[tuple[bytes, bytes]], append: bool) -> bool:
        try:
            with self._env.begin(write=True) as transaction:
                transaction.cursor().putmulti(items, append=append)
        except self._lmdb.MapFullError:
            return False
        return True

    @contextlib.contextmanager
    def _writing(self) -> Iterator[None]:
        try:
            yield
        except self._lmdb.Error as error:
            raise DataError(
                f"cannot write {printable(self._shown_as)}: {cause_of(error)}"
            ) from error

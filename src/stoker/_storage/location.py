"""A path or a URL, with what is known about the file or folder there."""

import io
import os
import posixpath
import re
import secrets
import time
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from functools import cached_property
from typing import IO, Any

from stoker._base.errors import NoImagesError, printable, reading
from stoker._base.urls import authority_of, is_web, protocol_of, shown, url_identity
from stoker._storage.cache import tables
from stoker._storage.cache.tables import unpacked_blob
from stoker._storage.local import LOCAL, LocalStorage, seconds_to_settle
from stoker._storage.missing import nothing_at
from stoker._storage.remote import RemoteStorage
from stoker._storage.storage import Blob, Entry, Storage

_HEAD_BYTES = 1024
_BINARY = re.compile(rb"[\0-\x08]")
_UTF_16_MARKS = (b"\xff\xfe", b"\xfe\xff")


@dataclass(frozen=True, eq=False, repr=False)
class Location:
    """A path in a storage. It remembers what it has asked, so it is only for opening a dataset.

    `path` may hold a password or a signature. `str(location)` never does.
    """

    storage: Storage
    path: str
    # A pattern or a list of paths stands for a folder that holds just these.
    members: "tuple[Location, ...] | None" = None
    # A local path keeps the storage options for the URLs that its files may name.
    options: dict[str, Any] | None = None
    # The children, by the limit that they were listed with. Under None, there are all of them.
    _listed: dict[int | None, list["Location"]] = field(default_factory=dict)

    @classmethod
    def of(cls, path: str, options: dict[str, Any] | None = None) -> "Location":
        """The location of a path or URL that the user has given, with their `storage_options`."""
        protocol = protocol_of(path)
        if protocol in (None, "file"):
            # It is made absolute, so that a later change of directory does not lose the files.
            local = os.path.expanduser(path[len("file://") :] if protocol else path)
            return cls(LOCAL, os.path.join(os.getcwd(), local), options=options)
        return cls(RemoteStorage.given_for([path], options), path)

    def __str__(self) -> str:
        return shown(self.path)

    def __repr__(self) -> str:
        return f"Location({str(self)!r})"

    def __truediv__(self, name: str) -> "Location":
        return Location(self.storage, self.storage.join(self.path, name), options=self.options)

    @property
    def is_remote(self) -> bool:
        """Whether the path is one that the operating system cannot open."""
        return not isinstance(self.storage, LocalStorage)

    @cached_property
    def name(self) -> str:
        return posixpath.basename(posixpath.normpath(str(self)))

    @property
    def parent(self) -> "Location":
        if not self.is_remote:
            folder = os.path.dirname(os.path.normpath(self.path))
            return Location(self.storage, folder, options=self.options)
        path, mark, query = self.path.partition("?") if is_web(self.path) else (self.path, "", "")
        protocol, _, rest = path.partition("://")
        above = rest.rstrip("/").rpartition("/")[0] or authority_of(path)  # A root is its own.
        return Location(self.storage, f"{protocol}://{above}{mark}{query}")

    @cached_property
    def entry(self) -> Entry | None:
        if self.members is not None:
            return Entry("", is_folder=True)
        with reading(self):
            return self.storage.stat(self.path)

    @property
    def is_folder(self) -> bool:
        return self.entry is not None and self.entry.is_folder

    @property
    def is_file(self) -> bool:
        return self.entry is not None and not self.entry.is_folder

    def elsewhere(self, path: str) -> "Location":
        """The location of another path that the user has given for this dataset, such as `root`.

        For paths that come out of a file, use `storage_for`.
        """
        if self.is_remote and protocol_of(path) not in (None, "file"):
            return Location(self.storage, path)
        return Location.of(path, self.options)

    def storage_for(self, urls: Iterable[str]) -> Storage:
        """The storage for all the URLs that this file names.

        It sends the storage options only to the origin that they were given for.
        """
        if self.is_remote:
            return self.storage
        return RemoteStorage.named_by_local_file(urls, self.options)

    def children(self, most: int | None = None) -> "list[Location]":
        """What a folder holds, sorted and without hidden names. `most` limits a local listing."""
        if self.members is not None:
            return list(self.members)
        most = None if self.is_remote or None in self._listed else most
        if most not in self._listed and self.is_folder:
            with reading(self):
                entries = self.storage.entries(self.path, most)
            most = most if len(entries) == most else None
            self._listed[most] = [self._child(e) for e in sorted(entries) if not is_hidden(e.name)]
        return list(self._listed.get(most, ()))

    def child(self, name: str) -> "Location | None":
        """The child of that name, if there is one. One remote listing answers for all names."""
        if self.is_folder and (self.is_remote or self.members is not None):
            return next((child for child in self.children() if child.name == name), None)
        return child if (child := self / name).entry else None

    @cached_property
    def blob(self) -> Blob:
        """The file at its present version. One that cannot be read in ranges is downloaded."""
        entry = self.entry
        if entry and entry.size < 0:
            with reading(self):
                entry = self.storage.stat(self.path)
        if entry is None:
            raise nothing_at(self.path, "expected a file")
        if entry.is_folder:
            raise NoImagesError(f"{printable(self)}: expected a file; found a folder")
        # With no version to go by, nothing that was saved earlier can be trusted.
        version = entry.version or secrets.token_hex()
        blob = Blob(self.storage, self.path, entry.size, version, entry.stamp)
        if isinstance(self.storage, RemoteStorage) and not entry.has_ranges:
            with reading(self):
                return self._downloaded(self.storage, blob)
        return blob

    @cached_property
    def head(self) -> bytes:
        """The first bytes of a file. It is empty for anything else."""
        with reading(self):
            return self.blob.read(0, min(_HEAD_BYTES, self.blob.size)) if self.is_file else b""

    def read(self) -> bytes:
        with reading(self):
            return self.blob.read(0, self.blob.size)

    def table(
        self, kind: str, build: Callable[[tables.Unpacked], tables.Table], version: str = ""
    ) -> tables.Table:
        """The table that `build` makes of this file. It is cached until the file changes."""

        def build_once_settled(unpacked: tables.Unpacked) -> tables.Table:
            if not self.is_remote:
                time.sleep(seconds_to_settle(os.stat(self.path)))
            return build(unpacked)

        with reading(self):
            return tables.saved(
                f"{kind} {self.identity}",
                f"{self.blob.version} {version}",
                build_once_settled,
                source="" if self.is_remote else self.identity,
            )

    @property
    def identity(self) -> str:
        """A key for caches that is the same for every spelling of the path, and has no secret."""
        return url_identity(self.path) if self.is_remote else os.path.realpath(self.path)

    def _child(self, entry: Entry) -> "Location":
        child = self / entry.name
        if self.is_remote:
            vars(child)["entry"] = entry
        else:
            vars(child)["name"] = entry.name
        return child

    def _downloaded(self, storage: RemoteStorage, blob: Blob) -> Blob:
        """Downloads a file into the cache. Text stays in memory, since it may list signed URLs."""
        text = bytearray()

        def download(unpacked: tables.Unpacked) -> tables.Table:
            def write(piece: bytes) -> None:
                text.extend(piece)
                if unpacked.size or (_BINARY.search(piece) and not text.startswith(_UTF_16_MARKS)):
                    unpacked.add(bytes(text))
                    text.clear()

            storage.download(blob, write)
            return {"is_text": not unpacked.size}

        table = tables.saved(f"download {self.identity}", blob.version, download)
        # Offsets into a decoded download must not be mistaken for offsets into the stored bytes.
        version = f"{blob.version} downloaded"
        if not table.get("is_text"):
            return unpacked_blob(table)._replace(version=version)
        if not text:
            storage.download(blob, text.extend)
        return blob._replace(storage=_InMemory(bytes(text)), size=len(text), version=version)


class _InMemory:
    """The storage of one remote file that has been downloaded into memory."""

    def __init__(self, data: bytes) -> None:
        self._data = data

    def read(self, blob: Blob, offset: int, length: int) -> bytes:
        return self._data[offset : None if length < 0 else offset + length]

    def open(self, blob: Blob) -> IO[bytes]:
        return io.BytesIO(self._data)


def is_hidden(name: str) -> bool:
    return name.startswith(".") or name == "__MACOSX"

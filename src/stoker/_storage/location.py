"""A path or a URL, and what is there."""

import os
import posixpath
import secrets
import time
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any
from urllib.parse import urlsplit

from stoker._base.errors import NoImagesError, printable, reading
from stoker._base.urls import is_web, protocol_of, shown, unsigned, url_identity
from stoker._storage.cache import tables
from stoker._storage.cache.tables import unpacked_blob
from stoker._storage.clients import options_in
from stoker._storage.local import LOCAL, seconds_to_settle
from stoker._storage.remote import RemoteStorage
from stoker._storage.storage import Blob, Entry, Storage

__all__ = [
    "Location",
    "is_hidden",
    "is_web",
    "protocol_of",
    "shown",
    "unpacked_blob",
    "unsigned",
    "url_identity",
]

_HEAD_BYTES = 1024


@dataclass(frozen=True, eq=False)
class Location:
    """It asks the storage each question once, so it lives only while a dataset is being opened."""

    storage: Storage
    path: str
    # A pattern or a list of paths stands for a folder that holds just these.
    members: "tuple[Location, ...] | None" = None
    options: dict[str, Any] | None = None  # kept by a local path, for the URLs that it may list
    # By the most that was asked for; under None, if it has turned out to be all.
    _listed: dict[int | None, list["Location"]] = field(default_factory=dict, repr=False)

    @classmethod
    def of(cls, path: str, options: dict[str, Any] | None = None) -> "Location":
        protocol = protocol_of(path)
        if protocol in (None, "file"):
            # Absolute, so that a later change of directory does not lose the files.
            local = os.path.expanduser(path[len("file://") :] if protocol else path)
            return cls(LOCAL, os.path.join(os.getcwd(), local), options=options)
        return cls(RemoteStorage(protocol, options_in(protocol, path) | (options or {})), path)

    def __str__(self) -> str:
        return shown(self.path)

    def __truediv__(self, name: str) -> "Location":
        return Location(self.storage, self.storage.join(self.path, name))

    @property
    def is_remote(self) -> bool:
        return isinstance(self.storage, RemoteStorage)

    @cached_property
    def name(self) -> str:
        return posixpath.basename(posixpath.normpath(str(self)))

    @property
    def parent(self) -> "Location":
        if not self.is_remote:
            return Location(self.storage, os.path.dirname(os.path.normpath(self.path)))
        path, mark, query = self.path.partition("?") if is_web(self.path) else (self.path, "", "")
        return Location(self.storage, path.rstrip("/").rpartition("/")[0] + mark + query)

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
        """With the same credentials, if it has the same protocol. A web server's stay with it."""
        same = protocol_of(path) == protocol_of(self.path) and self.is_remote
        is_one_server = same and (is_web(path) or options_in(protocol_of(path) or "", path))
        if same and (not is_one_server or urlsplit(path).netloc == urlsplit(self.path).netloc):
            return Location(self.storage, path)
        return Location.of(path, None if self.is_remote else self.options)

    def storage_for(self, urls: Iterable[str]) -> Storage:
        """The storage for URLs that this file names."""
        return self.elsewhere(next(iter(urls))).storage

    def children(self, most: int | None = None) -> "list[Location]":
        """By name, less hidden ones. With `most`, a local folder is read no further than that."""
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
        """Remotely, one listing answers for all names."""
        if self.is_folder and (self.is_remote or self.members is not None):
            return next((child for child in self.children() if child.name == name), None)
        return child if (child := self / name).entry else None

    @cached_property
    def blob(self) -> Blob:
        entry = self.entry
        if entry and entry.size < 0:
            with reading(self):
                entry = self.storage.stat(self.path)
        if entry is None or entry.is_folder:
            found = "a folder" if entry else "nothing at that path"
            raise NoImagesError(f"{printable(self)}: expected a file; found {found}")
        # With no version to go by, nothing that was saved earlier can be trusted.
        version = entry.version or secrets.token_hex()
        if isinstance(self.storage, RemoteStorage) and not entry.has_ranges:
            return self._downloaded(self.storage, version)
        return Blob(self.storage, self.path, entry.size, version, entry.stamp)

    @cached_property
    def head(self) -> bytes:
        """The first bytes of a file; none of anything else."""
        with reading(self):
            return self.blob.read(0, min(_HEAD_BYTES, self.blob.size)) if self.is_file else b""

    def read(self) -> bytes:
        with reading(self):
            return self.blob.read(0, self.blob.size)

    def table(
        self, kind: str, build: Callable[[tables.Unpacked], tables.Table], version: str = ""
    ) -> tables.Table:
        """What `build` finds out about this file, from the cache unless that has changed."""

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
        return url_identity(self.path) if self.is_remote else os.path.realpath(self.path)

    def _child(self, entry: Entry) -> "Location":
        child = self / entry.name
        if self.is_remote:
            vars(child)["entry"] = entry
        else:
            vars(child)["name"] = entry.name
        return child

    def _downloaded(self, storage: RemoteStorage, version: str) -> Blob:
        def download(unpacked: tables.Unpacked) -> tables.Table:
            storage.download(self.path, unpacked.add)
            return {}

        with reading(self):
            table = tables.saved(f"download {self.identity}", version, download)
        return unpacked_blob(table)._replace(version=version)


def is_hidden(name: str) -> bool:
    return name.startswith(".") or name == "__MACOSX"

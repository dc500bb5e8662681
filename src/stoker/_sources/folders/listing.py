"""Lists the folders of a local tree, and reuses the saved listing of those that are unchanged."""

import os
import re
from collections.abc import Iterable
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from stoker._base import limits
from stoker._base.errors import DataError, printable, unreadable
from stoker._base.strings import Strings
from stoker._sources.folders.layout import Directory, sort_out
from stoker._storage.cache import tables
from stoker._storage.local import is_folder, seconds_to_settle, version_of

# A smaller tree is read faster than its listing is.
_WORTH_SAVING = 1000
# On these a folder's times need not move when its contents change.
_UNTRUSTED = re.compile(r"fuse.*|.*fat|msdos|ntfs.*|squashfs|erofs|iso9660|9p|drvfs|vboxsf")


class Names(NamedTuple):
    """The names of one folder's images. Saved ones are views, as a copy would slow a reopening."""

    text: NDArray[np.uint8]
    ends: NDArray[np.uint32]  # of each name in the text, where a zero follows it

    @classmethod
    def of(cls, names: Iterable[str]) -> "Names":
        text = np.frombuffer(os.fsencode("\0".join([*names, ""])), np.uint8)
        return cls(text, np.flatnonzero(text == 0).astype(np.uint32))

    def at(self, row: int) -> bytes:
        start = self.ends.item(row - 1) + 1 if row else 0
        return self.text[start : self.ends.item(row)].tobytes()


class _Listed(NamedTuple):
    version: str  # empty if it has to be read every time
    directory: Directory
    names: Names


class Lister:
    """Scans a local tree with the help of its saved listing.

    Adding, removing or renaming anything moves the change time of its folder. So an unchanged tree
    costs one `stat` for each folder, and in a changed one only the changed folders are read.
    """

    def __init__(self, root: str, split: str | None) -> None:
        self._root = root
        self._identity = f"listing {split} {os.path.realpath(root)}"
        self._saved = _load(self._identity)
        self._listed: dict[str, _Listed] = {}
        self._trusted: dict[int, bool] = {}  # by device

    def scan(self, folder: str) -> Directory:
        if folder not in self._listed:
            path = os.path.join(self._root, folder)
            if folder.count("/") >= limits.nesting():
                raise unreadable(self._root, str(limits.too_deep("folders")))
            try:
                self._listed[folder] = self._from_saved(folder, path) or self._read(path)
            except OSError as error:
                raise DataError(f"cannot list {printable(path)}: {error.strerror}") from error
        return self._listed[folder].directory

    def names(self, folder: str) -> Names:
        return self._listed[folder].names

    def images_in(self, folder: str) -> list[str]:
        return os.fsdecode(self.names(folder).text.tobytes()).split("\0")[:-1]

    def save(self) -> None:
        kept = {folder: listed for folder, listed in self._listed.items() if listed.version}
        images = sum(listed.directory.images for listed in kept.values())
        if images >= _WORTH_SAVING and _versions(kept) != _versions(self._saved):
            _save(self._identity, kept)

    def _from_saved(self, folder: str, path: str) -> _Listed | None:
        listed = self._saved.get(folder)
        if listed is None or listed.version != version_of(status := os.stat(path)):
            return None
        # A device has another number after a restart, and on another host.
        return listed._replace(directory=listed.directory._replace(identity=_identity(status)))

    def _read(self, path: str) -> _Listed:
        status = os.stat(path)
        lasting = not seconds_to_settle(status) and self._is_trusted(status)
        folders, files, links = list[str](), list[str](), list[str]()
        with os.scandir(path) as entries:
            for entry in entries:
                (folders if is_folder(entry) else files).append(entry.name)
                if entry.is_symlink():
                    links.append(entry.name)
        directory, images = sort_out(folders, files)
        # What a link leads to can become a folder, or stop being one, without a trace here.
        lasting = lasting and set(links) <= set(images)
        return _Listed(
            version_of(status) if lasting else "",
            directory._replace(identity=_identity(status)),
            Names.of(images),
        )

    def _is_trusted(self, status: os.stat_result) -> bool:
        if status.st_dev not in self._trusted:
            self._trusted[status.st_dev] = not _UNTRUSTED.fullmatch(_file_system(status.st_dev))
        return self._trusted[status.st_dev] and status.st_ctime > 0


def _versions(listing: dict[str, _Listed]) -> dict[str, str]:
    return {folder: listed.version for folder, listed in listing.items()}


def _save(identity: str, listing: dict[str, _Listed]) -> None:
    folders = [(folder, listed.version, listed.directory) for folder, listed in listing.items()]
    texts = Strings.of(listed.names.text.tobytes() for listed in listing.values())
    ends = np.concatenate([listed.names.ends for listed in listing.values()])
    tables.save(identity, {"folders": folders, "texts": texts, "ends": ends})


def _load(identity: str) -> dict[str, _Listed]:
    if (table := tables.load(identity)) is None:
        return {}
    text, starts = np.frombuffer(table["texts"].data, np.uint8), table["texts"].starts.tolist()
    listing, first = {}, 0
    for number, (folder, version, fields) in enumerate(table["folders"]):
        directory = Directory(*fields)
        ends = table["ends"][first : (first := first + directory.images)]
        names = Names(text[starts[number] : starts[number + 1]], ends)
        listing[folder] = _Listed(version, directory, names)
    return listing


def _identity(status: os.stat_result) -> str:
    return f"{status.st_dev} {status.st_ino}"


def _file_system(device: int) -> str:
    """Returns the type of a device's file system, where Linux tells it."""
    number = f"{os.major(device)}:{os.minor(device)}"
    try:
        with open("/proc/self/mountinfo", errors="replace") as mounts:
            rows = [line.split() for line in mounts]
    except OSError:
        return ""
    return next((row[row.index("-") + 1] for row in rows if row[2] == number), "")

"""Reads the folders of a local tree, or recalls those that have not changed."""

import os
import re
from typing import NamedTuple

from stoker.cache import tables
from stoker.errors import DataError, printable
from stoker.sources.layout import Directory, sort_out
from stoker.storage.local import is_folder, seconds_to_settle, version_of
from stoker.strings import Strings

# A smaller tree is read faster than its listing is.
_WORTH_SAVING = 1000
# On these a folder's times need not move when its contents change.
_UNTRUSTED = re.compile(r"fuse.*|.*fat|msdos|ntfs.*|squashfs|erofs|iso9660|9p|drvfs|vboxsf")


class _Listed(NamedTuple):
    version: str  # empty if it has to be read every time
    directory: Directory
    names: bytes  # of the images, each ended by a zero


class Lister:
    """Adding, removing or renaming anything moves the change time of its folder.

    So a tree that is unchanged costs one `stat` for each folder, and a changed one a fresh look at
    just the folders concerned.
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
            try:
                self._listed[folder] = self._recall(folder, path) or self._read(path)
            except OSError as error:
                raise DataError(f"cannot list {printable(path)}: {error.strerror}") from error
        return self._listed[folder].directory

    def names(self, folder: str) -> bytes:
        return self._listed[folder].names

    def save(self) -> None:
        kept = {folder: listed for folder, listed in self._listed.items() if listed.version}
        images = sum(listed.directory.images for listed in kept.values())
        if images >= _WORTH_SAVING and kept != self._saved:
            folders = [
                (folder, listed.version, listed.directory) for folder, listed in kept.items()
            ]
            names = Strings.of(listed.names for listed in kept.values())
            tables.save(self._identity, {"folders": folders, "names": names})

    def _recall(self, folder: str, path: str) -> _Listed | None:
        listed = self._saved.get(folder)
        if listed is None or listed.version != version_of(status := os.stat(path)):
            return None
        # A device has another number after a restart, and on another host.
        listed = listed._replace(directory=listed.directory._replace(identity=_identity(status)))
        self._saved[folder] = listed
        return listed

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
            os.fsencode("\0".join([*images, ""])),
        )

    def _is_trusted(self, status: os.stat_result) -> bool:
        if status.st_dev not in self._trusted:
            self._trusted[status.st_dev] = not _UNTRUSTED.fullmatch(_file_system(status.st_dev))
        return self._trusted[status.st_dev] and status.st_ctime > 0


def _load(identity: str) -> dict[str, _Listed]:
    if (table := tables.load(identity)) is None:
        return {}
    names = table["names"].take(range(len(table["names"])))
    return {
        folder: _Listed(version, Directory(*directory), own)
        for (folder, version, directory), own in zip(table["folders"], names, strict=True)
    }


def _identity(status: os.stat_result) -> str:
    return f"{status.st_dev} {status.st_ino}"


def _file_system(device: int) -> str:
    """Its type, where Linux tells it."""
    number = f"{os.major(device)}:{os.minor(device)}"
    try:
        with open("/proc/self/mountinfo", errors="replace") as mounts:
            rows = [line.split() for line in mounts]
    except OSError:
        return ""
    return next((row[row.index("-") + 1] for row in rows if row[2] == number), "")

"""Lists the members of a tar file, and checks that it is whole."""

import contextlib
import io
import posixpath
import tarfile
from collections.abc import Iterator
from typing import IO, Any, NamedTuple

from stoker._sources.trees import plain_path
from stoker._storage.cache.tables import Unpacked
from stoker._storage.location import Location
from stoker._storage.storage import cut_off, first_bytes, is_compressed, pieces

_CHUNK = _MAX_HEADER = 1 << 20
_HEADER_TYPES = (b"x", b"X", b"g", b"L", b"K")  # pax's, and GNU's long names


class Member(NamedTuple):
    name: str  # A folder's ends in a slash.
    offset: int
    size: int


_NOTHING = Member("", 0, 0)


def first_names(location: Location) -> list[str]:
    """Returns the names of the first members, or none if it is no plain or compressed tar file."""
    head, names = first_bytes(location.blob, 1 << 14) if location.is_file else b"", []
    with contextlib.suppress(tarfile.TarError, ValueError):
        for member in _opened(io.BytesIO(head)):
            names.append(plain_path(member.name) + "/" * member.isdir())
    return names


def plain_tar(location: Location, unpacked: Unpacked) -> IO[bytes]:
    """Opens the file itself, or its copy in `unpacked` if it is compressed."""
    if not is_compressed(location.head):
        return location.blob.open()
    with location.blob.open() as file:
        for piece in pieces(file):
            unpacked.add(piece)
    return unpacked.reopened()


def members(file: IO[bytes]) -> Iterator[Member]:
    """Yields the members. A link has the bytes of its target, and symbolic links come last."""
    size = file.seek(0, io.SEEK_END)
    file.seek(0)
    known: dict[str, Member] = {}
    name, links = None, {}
    with _opened(file) as archive:
        while info := _next(archive, name):
            name = plain_path(info.name)
            if info.issparse():
                raise ValueError(f"{name!r} is a sparse file")
            if info.isreg() and info.offset_data + info.size > size:
                raise ValueError(f"in {name!r}, {cut_off(size, info.offset_data + info.size)}")
            if info.isreg():
                yield (member := Member(name, info.offset_data, info.size))
                known[name] = member
            elif info.isdir():
                yield Member(name and name + "/", 0, 0)
            elif info.islnk():
                yield known.get(_link_target(info), _NOTHING)._replace(name=name)
            elif info.issym():
                links[name] = _link_target(info)
        _check_end(file, archive.offset, name)
    for name, target in links.items():
        yield known.get(target, _NOTHING)._replace(name=name)


class _Info(tarfile.TarInfo):
    """A header whose size is checked. With a negative one, older releases of tarfile never end."""

    # The source of tarfile offers this method to subclasses.
    def _proc_member(self, archive: tarfile.TarFile) -> Any:
        if self.size >= 0 and (self.type not in _HEADER_TYPES or self.size <= _MAX_HEADER):
            info = super()._proc_member(archive)  # type: ignore[misc]
            if info.size >= 0:
                return info
        raise tarfile.ReadError("a header has an impossible size")


def _opened(file: IO[bytes]) -> tarfile.TarFile:
    return tarfile.TarFile(fileobj=file, tarinfo=_Info)


def _next(archive: tarfile.TarFile, last: str | None) -> tarfile.TarInfo | None:
    try:
        info = archive.next()
    except tarfile.TarError as error:
        raise ValueError(f"the file is cut off or damaged after {last!r} ({error})") from error
    vars(archive)["members"].clear()  # It would keep an object for each of millions.
    return info


def _link_target(info: tarfile.TarInfo) -> str:
    start = posixpath.dirname(info.name) if info.issym() else ""
    return plain_path(posixpath.normpath(posixpath.join(start, info.linkname)))


def _check_end(file: IO[bytes], end: int, last: str | None) -> None:
    """tarfile takes a damaged or a missing header for the end, and says nothing."""
    file.seek(end)
    chunk = file.read(_CHUNK)
    if len(chunk) < tarfile.BLOCKSIZE:
        raise ValueError(f"the file is cut off after {last!r}")
    while chunk:
        if chunk.strip(b"\0"):
            raise ValueError(f"the header after {last!r} is damaged, or another archive follows")
        chunk = file.read(_CHUNK)

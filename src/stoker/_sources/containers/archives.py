"""Reads the members of tar and zip files, and checks what their headers claim."""

import bz2
import contextlib
import io
import lzma
import posixpath
import struct
import tarfile
import zipfile
import zlib
from collections.abc import Iterator
from typing import IO, Any, NamedTuple

from stoker._base import limits
from stoker._storage.cache.tables import Unpacked
from stoker._storage.location import Location
from stoker._storage.storage import cut_off, first_bytes, is_compressed, pieces

_CHUNK = _MAX_HEADER = 1 << 20
_HEADER_TYPES = (b"x", b"X", b"g", b"L", b"K")  # pax's, and GNU's long names
_ZIP_HEADER = struct.Struct("<4s2xHH16xHH")
_UNKNOWN_SIZE = b"\xff" * 8


class TarMember(NamedTuple):
    name: str  # A folder's ends in a slash.
    offset: int
    size: int


_NOTHING = TarMember("", 0, 0)


def plain_path(name: str) -> str:
    """Returns a member's path as it would be after unpacking: no leading slash, no `.` or `..`."""
    if not name.startswith((".", "/")) and "/." not in name and "//" not in name:
        return name
    parts = [part for part in name.split("/") if part not in ("", ".", "..")]
    return "/".join(parts) + "/" * (name.endswith("/") and bool(parts))


def first_tar_names(location: Location) -> list[str]:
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


def tar_members(file: IO[bytes]) -> Iterator[TarMember]:
    """Yields the members. A link has the bytes of its target, and symbolic links come last."""
    size = file.seek(0, io.SEEK_END)
    file.seek(0)
    known: dict[str, TarMember] = {}
    name, links = None, {}
    with _opened(file) as archive:
        while info := _next(archive, name):
            name = plain_path(info.name)
            if info.issparse():
                raise ValueError(f"{name!r} is a sparse file")
            if info.isreg() and info.offset_data + info.size > size:
                raise ValueError(f"in {name!r}, {cut_off(size, info.offset_data + info.size)}")
            if info.isreg():
                yield (member := TarMember(name, info.offset_data, info.size))
                known[name] = member
            elif info.isdir():
                yield TarMember(name and name + "/", 0, 0)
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


def zip_member(data: bytes, size: int) -> bytes:
    """Decompresses a member. `data` starts with its header, and the caller checks the checksum."""
    magic, flags, method, *lengths = _ZIP_HEADER.unpack_from(data.ljust(_ZIP_HEADER.size))
    if magic != b"PK\3\4":
        raise ValueError("its header is missing, so the zip file is damaged or has changed")
    if flags & 1:
        raise ValueError("it is encrypted")
    body = data[_ZIP_HEADER.size + sum(lengths) :]
    # zipfile would unpack all that these two hold, and cut it to size afterwards.
    if method == zipfile.ZIP_BZIP2:
        return bz2.BZ2Decompressor().decompress(body, size)
    if method == zipfile.ZIP_LZMA:
        alone = body[4:9] + _UNKNOWN_SIZE + body[9:]
        return lzma.LZMADecompressor(lzma.FORMAT_ALONE).decompress(alone, size)
    info = zipfile.ZipInfo()
    info.compress_type, info.compress_size, info.file_size = method, len(body), size
    return zipfile.ZipExtFile(io.BytesIO(body), "r", info).read(size)


class ZipInMemory:
    """A zip file in memory, whose members together stay within the limit on unpacking."""

    def __init__(self, data: bytes) -> None:
        self._data = data
        self._archive = zipfile.ZipFile(io.BytesIO(data))
        self._room = limits.Unpacking(len(data))
        self.names = self._archive.namelist()

    def read(self, name: str) -> bytes:
        info = self._archive.getinfo(name)
        self._room.spend(info.file_size)
        span = self._data[info.header_offset : info.header_offset + zip_span_bound(info)]
        if zlib.crc32(content := zip_member(span, info.file_size)) != info.CRC:
            raise ValueError(f"the checksum of {name!r} is wrong")
        return content


def zip_span_bound(info: zipfile.ZipInfo) -> int:
    """Returns the most that a member can take with its header, whose length is not listed."""
    return _ZIP_HEADER.size + 2 * 0xFFFF + info.compress_size

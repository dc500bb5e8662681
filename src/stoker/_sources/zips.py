"""Takes a member out of a zip file, and never more of it than the directory has announced."""

import bz2
import io
import lzma
import struct
import zipfile
import zlib

from stoker._base import limits

_HEADER = struct.Struct("<4s2xHH16xHH")
_UNKNOWN_SIZE = b"\xff" * 8


def member(data: bytes, size: int) -> bytes:
    """Decompresses a member. `data` starts with its header, and the caller checks the checksum."""
    magic, flags, method, *lengths = _HEADER.unpack_from(data.ljust(_HEADER.size))
    if magic != b"PK\3\4":
        raise ValueError("its header is missing, so the zip file is damaged or has changed")
    if flags & 1:
        raise ValueError("it is encrypted")
    body = data[_HEADER.size + sum(lengths) :]
    # zipfile would unpack all that these two hold, and cut it to size afterwards.
    if method == zipfile.ZIP_BZIP2:
        return bz2.BZ2Decompressor().decompress(body, size)
    if method == zipfile.ZIP_LZMA:
        alone = body[4:9] + _UNKNOWN_SIZE + body[9:]
        return lzma.LZMADecompressor(lzma.FORMAT_ALONE).decompress(alone, size)
    info = zipfile.ZipInfo()
    info.compress_type, info.compress_size, info.file_size = method, len(body), size
    return zipfile.ZipExtFile(io.BytesIO(body), "r", info).read(size)


class InMemory:
    """A zip file in memory, whose members together stay within the limit on unpacking."""

    def __init__(self, data: bytes) -> None:
        self._data = data
        self._archive = zipfile.ZipFile(io.BytesIO(data))
        self._room = limits.Unpacking(len(data))
        self.names = self._archive.namelist()

    def read(self, name: str) -> bytes:
        info = self._archive.getinfo(name)
        self._room.spend(info.file_size)
        span = self._data[info.header_offset : info.header_offset + most_bytes(info)]
        if zlib.crc32(content := member(span, info.file_size)) != info.CRC:
            raise ValueError(f"the checksum of {name!r} is wrong")
        return content


def most_bytes(info: zipfile.ZipInfo) -> int:
    """Returns the most that a member can take with its header, whose length is not listed."""
    return _HEADER.size + 2 * 0xFFFF + info.compress_size

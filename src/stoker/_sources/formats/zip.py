"""A zip file of class folders, of images, or of images and their label file."""

import contextlib
import zipfile
from functools import partial
from typing import Any

import numpy as np

from stoker._base.errors import unreadable
from stoker._base.strings import Strings
from stoker._sources import splits
from stoker._sources.classes import Classes
from stoker._sources.containers import archives
from stoker._sources.containers.archive_storage import ArchiveStorage
from stoker._sources.containers.container import Container
from stoker._sources.containers.spans import COMPRESSED_ZIP_MEMBER, ZIP_MEMBER, Contents, make_spans
from stoker._sources.folders import trees
from stoker._sources.folders.layout import Extensions, LabelSource, Numbered, TreeOptions
from stoker._sources.formats import folder
from stoker._storage.cache.tables import Table, Unpacked
from stoker._storage.location import Location

_UTF_8, _ENCRYPTED = 0x800, 0x1


def detect(location: Location) -> bool:
    return location.head.startswith((b"PK\3\4", b"PK\5\6"))


def open(
    location: Location,
    *,
    split: str | None = None,
    classes: Classes | None = None,
    numbered: Numbered = None,
    labels: LabelSource = None,
    extensions: Extensions = None,
    **reader_options: Any,
) -> Any:
    """Opens a zip file in place, as the folder that it holds would be opened.

    Folders that only wrap the data are passed over, and a label file inside is read, so a zipped
    export opens as it is. Every file that the label file lists must be in the archive. An archive
    inside an archive is not read. The options are those of a folder.
    """
    table, options = _table(location), TreeOptions(split, classes, numbered, labels, extensions)

    def members(file: Location) -> tuple[Table, Contents]:
        own = table if file is location else _table(file)
        return own, Contents.of_file(file, file.blob, own["spans"], own["names"])

    archive = ArchiveStorage(location, members)
    if (source := folder.read_label_file_in(archive, options, reader_options)) is not None:
        return source
    folder.check_options(location, reader_options, "zip")
    rows, targets, layout = trees.choose(
        location,
        table,
        options,
        lambda: splits.siblings(location).deferred(_table),
        folder.files_in(archive),
    ).wanted(options, table["names"].texts)
    contents = Contents.of_file(location, location.blob, table["spans"][rows], table["names"])
    compressed = np.count_nonzero(contents.spans["framing"] == COMPRESSED_ZIP_MEMBER)
    inflated = f"{compressed:,} files have to be inflated first" if compressed else ""
    remark = "; ".join(filter(None, ["zip, read in place", inflated, layout.remark()]))
    return Container(location, contents, targets, layout.classes, remark=remark)


def _table(location: Location) -> Table:
    return location.table("zip", partial(_scan, location))


def _scan(location: Location, _: Unpacked) -> Table:
    """Reads only the directory at the file's end."""
    try:
        with location.blob.open() as file, zipfile.ZipFile(file) as archive:
            members, end = archive.infolist(), archive.start_dir
    except zipfile.BadZipFile as error:
        raise unreadable(location, f"the zip file is cut off or damaged ({error})") from error
    names = [archives.plain_path(_name(member)) for member in members]
    offsets = np.array([member.header_offset for member in members], np.int64)
    # Only a member's own header says how long that is, so a span reaches to the next member.
    starts = np.append(np.unique(offsets), max(end, offsets.max(initial=0) + 1))
    lengths = starts[np.searchsorted(starts, offsets, side="right")] - offsets
    spans = make_spans(
        offsets,
        np.minimum(lengths, list(map(archives.zip_span_bound, members))),
        size=[member.file_size for member in members],
        checksum=[member.CRC for member in members],
        framing=[ZIP_MEMBER if _is_stored(m) else COMPRESSED_ZIP_MEMBER for m in members],
    )
    return {"spans": spans, "names": Strings.of(names), **trees.index_tree(names)}


def _is_stored(member: zipfile.ZipInfo) -> bool:
    return member.compress_type == zipfile.ZIP_STORED and not member.flag_bits & _ENCRYPTED


def _name(member: zipfile.ZipInfo) -> str:
    """Returns a member's name. macOS writes UTF-8 without saying so, and Windows backslashes."""
    name = member.filename
    if not member.flag_bits & _UTF_8:
        with contextlib.suppress(UnicodeError):
            name = name.encode("cp437").decode()
    return name.replace("\\", "/")

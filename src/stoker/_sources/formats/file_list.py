"""A text file that lists images and their labels: CSV, TSV, `path label` or JSON Lines."""

import contextlib
import json
import re
from collections.abc import Callable, Sequence
from itertools import chain

from stoker._base.errors import NoImagesError, reading, unreadable
from stoker._base.strings import Strings
from stoker._sources import splits
from stoker._sources.classes import Classes
from stoker._sources.folders.layout import IMAGE_ENDINGS, is_image
from stoker._sources.formats import json_lines, text_table
from stoker._sources.tables import columns
from stoker._sources.tables.columns import Table
from stoker._sources.tables.listed import FileList, RemoteList, Root, listed_source
from stoker._sources.tables.targets import read_targets
from stoker._sources.targets import Selected
from stoker._storage.location import Location
from stoker._storage.patterns import PathLike

_ENDINGS = (".csv", ".tsv", ".txt", ".lst", ".jsonl", ".ndjson")


def detect(location: Location) -> bool:
    text = location.head.decode(json.detect_encoding(location.head), "replace").lower()
    if not location.is_file or location.name.lower().endswith(_ENDINGS):
        return location.is_file
    is_other = re.search(r"[\0-\x08]|\A\s*[\[<]", text.rstrip("\0"))
    return not is_other and any(ending in text for ending in IMAGE_ENDINGS)


def open(
    location: Location,
    *,
    root: PathLike | None = None,
    split: str | None = None,
    classes: Classes | None = None,
    image: str | int | None = None,
    target: columns.Target = None,
    multi_label: bool | str | None = None,
    suffix: str = "",
    encoding: str | None = None,
) -> FileList | RemoteList:
    """Opens a CSV, TSV, text or JSON Lines file that has a row for each image.

    stoker looks for the files of up to 17 rows, spread over the list. Those that exist decide the
    folder, the separator and the image column. The separator may be a tab, a comma, a semicolon,
    `|`, `:` or white space. Backslashes become slashes, a path such as `/a/1.jpg` is also looked
    for below the folder, and a list can hold URLs. In this search, a file that a server refuses
    counts as missing.

    A row whose image exists is a sample, even if it starts with `#`. A row that names a missing
    image is a sample that fails to load. Titles, headers, empty rows and comments that start with
    `#`, `//` or `%` are skipped, and anything else is an error that gives the line. The header is
    the last row above the samples that gives the image column a usual name, or else the last with a
    cell for each column. Above the first file that exists, a bare id counts as a missing sample
    only if it, or the rest of its row, is like the rows below apart from digits.

    Cells are quoted as in CSV, and may span lines. A quote that would swallow the next sample is
    read as text. In a list with spaces, a path may contain spaces up to its extension.

    Args:
        root: The folder that the paths start from. By default stoker tries the list's own, one
            named like the list, and `images/`; for a local list also the working directory, the
            folder above the list, and `images/` in that.
        split: The split to read, from a column named `split`, `subset` or `partition`, or from a
            column of words such as `train` and `val` that has no usual label name.
        classes: The class names in the order of their labels, or the label of each name.
        image: The image column, by name or by number from 0. It is needed if several columns name
            images, and none has a usual name such as `path`, `file_name` or `image`.
        target: A column, a list of columns, "*" for all others, [] for none, or "folder" to take
            each image's class from the name of its folder.
        multi_label: True or a separator for multi-hot rows, or False if every cell is one value. By
            default a cell that may hold several labels is an error.
        suffix: Added to each name, for lists of bare ids.
        encoding: A code page, such as "cp1252" or "gbk". By default UTF-8, UTF-16 or UTF-32.
    """
    folders = Root.near(location, root, suffix)
    table, folder = _read(location, encoding, folders, image)
    paths = Strings.of(chain.from_iterable(folder.paths(table)))
    rows = columns.rows_of_split(table, target, split)

    def read_other_split(file: Location) -> Table:
        with contextlib.suppress(NoImagesError):
            return _read(file, encoding, Root.near(file, root, suffix), image)[0]
        return _read_without_images(file, encoding, image, like=table)

    def find_splits() -> splits.Splits[Callable[[], Table]]:
        return splits.siblings(location).deferred(read_other_split)

    targets, names = read_targets(table, target, multi_label, classes, find_splits)
    sizes = columns.sizes_in(table)
    if rows is not None:
        paths, targets = Strings.of(paths.take(rows)), Selected(targets, rows)
        sizes = None if sizes is None else sizes[rows]
    source = listed_source(location, folder.location, paths, targets, names)
    source.sizes = sizes
    return source


def _read(
    file: Location,
    encoding: str | None,
    folders: Sequence[text_table.Folder],
    image: str | int | None,
    separators: str = text_table.SEPARATORS,
) -> tuple[Table, text_table.Folder]:
    lines = _lines(file, encoding)
    with reading(file):
        if json_lines.detect(lines):
            return json_lines.read(file, lines, folders, image)
        return text_table.read(file, lines, folders, image, separators)


def _read_without_images(
    file: Location, encoding: str | None, image: str | int | None, like: Table
) -> Table:
    """Reads another split for its labels. The opened split shows what its image names are like."""
    if is_image(str(next(iter(like.cells(like.image))))):
        return _read(file, encoding, [is_image], image)[0]

    def is_id(cell: str) -> bool:
        return cell not in like.names and not cell.startswith(text_table.COMMENTS)

    return _read(file, encoding, [is_id], like.names[like.image] or like.image, like.separator)[0]


def _lines(file: Location, encoding: str | None) -> list[str]:
    try:
        text = file.read().decode(encoding or json.detect_encoding(file.head))
    except (UnicodeError, LookupError) as error:
        why = f"{error}; pass encoding= the code page that it was saved in, such as 'cp1252'"
        raise unreadable(file, why) from None
    text = text.replace("\r\n", "\n").replace("\r", "\n").replace("\0", "")
    return text.strip("\ufeff\x1a").split("\n")

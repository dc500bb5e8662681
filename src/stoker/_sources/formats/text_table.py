"""Reads the lines of a file list as a table. The files that exist show how it is laid out."""

import contextlib
import csv
import re
from array import array
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from itertools import chain, compress, count, islice, repeat
from typing import Any, TypeVar

from stoker._base.errors import NoImagesError, printable, some_of, unreadable
from stoker._sources import splits
from stoker._sources.folders.layout import IMAGE_ENDINGS, is_image
from stoker._sources.tables.columns import IMAGE_COLUMNS, Table, image_column, is_number, normalised

NamesFile = Callable[[str], bool]  # Tells whether a cell names a file in one folder.
Folder = TypeVar("Folder", bound=NamesFile)
Rows = Iterator[tuple[int, list[str]]]  # the index of each row's first line, and its cells
Block = tuple[int, Iterable[int], list[Any]]  # the next line, the samples' lines, and their columns

SEPARATORS = "\t,;|: "  # The space stands for any run of white space.
COMMENTS = ("#", "//", "%", "```")
_PATH = re.compile(rf"(.*?(?:{'|'.join(map(re.escape, IMAGE_ENDINGS))}))(?:\s+|$)(.*)", re.I)
_COMMENT_OR_QUOTE = re.compile(rf'\n\s*(?:{"|".join(COMMENTS)}|")')
_TOP_ROWS, _PROBES = 1000, 8
_BLOCK, _ROW_END = 500, "\x01"


def read(
    place: object,
    lines: list[str],
    folders: Sequence[Folder],
    image: str | int | None,
    separators: str = SEPARATORS,
) -> tuple[Table, Folder]:
    """Returns the table, and the one of `folders` that holds its images."""
    probes = some_lines(lines)
    readings = {each: [_possible_names(line, each) for line in probes] for each in separators}
    folder, separator, found = search(place, folders, readings)
    layout = _Layout(place, lines, folder, separator, max(found, key=lambda at: len(found[at])))
    names, start = layout.header()
    column = image_column(Table(place, names), image, found)
    if column not in found:
        raise NoImagesError(f"{printable(place)}: column {image!r} names no file; pass root=")
    endings = tuple({name[name.rfind(".") :] for name in found[column]})
    endings = (*endings, *IMAGE_ENDINGS) if all(map(is_image, endings)) else ()
    return _Body(place, lines, folder, separator, column, names, endings).table(start), folder


def some_lines(lines: list[str]) -> list[str]:
    """Returns the first lines, some that are spread over the list, and the last one."""

    def is_filled(line: str) -> bool:
        return bool(line.strip()) and not line.startswith("# ")

    chosen = list(islice(filter(is_filled, lines), _PROBES))
    for start in range(0, len(lines), len(lines) // _PROBES + 1):
        chosen += islice(filter(is_filled, lines[start : start + _TOP_ROWS]), 1)
    chosen += islice(filter(is_filled, reversed(lines)), 1)
    return list(dict.fromkeys(chosen))


def search(
    place: object, folders: Sequence[Folder], readings: Mapping[str, list[list[str]]]
) -> tuple[Folder, str, dict[int, set[str]]]:
    """Returns the folder and the separator that find the most files, and those files by column."""
    best, result = (0, 0, False), None
    for folder in folders:
        for separator, rows in readings.items():
            found: dict[int, list[str]] = {}
            for column, cell in chain.from_iterable(map(enumerate, rows)):
                if cell and folder(cell):
                    found.setdefault(column, []).append(cell)
            # A whole line passes for a URL, so a tie goes to extensions and then to split rows.
            files = max(found.values(), key=len, default=[])
            is_split = separator != " " and any(len(row) > 1 for row in rows[-1:])
            if files and (score := (len(files), sum(map(is_image, files)), is_split)) > best:
                best, result = score, (folder, separator, {at: set(found[at]) for at in found})
        if result and 2 * best[0] >= len(rows):
            break
    if result:
        return result
    last = [cell for rows in readings.values() for row in rows[-1:] for cell in row]
    example = min(filter(is_image, last), key=len, default="".join(last[:1]))
    remedy = "pass root= the folder that the paths start from, or suffix= a missing extension"
    detail = f" whose file can be reached (the last has {example!r}); {remedy}" if last else ""
    raise NoImagesError(f"{printable(place)}: expected a list of images; found no rows{detail}")


def _possible_names(line: str, separator: str) -> list[str]:
    """Returns, for each column of a line, the name that it would hold as the image column."""
    if separator != " ":
        return [cell.strip() for cell in _cells(line, separator)]
    return [_cell(_words(line, at, bool), at) for at in range(min(len(line.split()), _PROBES))]


def _cell(cells: list[str], column: int) -> str:
    return cells[column].strip() if column < len(cells) else ""


def _csv(lines: Iterable[str], separator: str) -> Any:
    return csv.reader(lines, delimiter=separator, skipinitialspace=True, strict=True)


def _cells(line: str, separator: str) -> list[str]:
    """Splits one line as CSV. If its quotes do not pair up, they are text."""
    unpadded = re.sub(rf'" +(?=[{separator}]|$)', '"', line)
    with contextlib.suppress(csv.Error):
        return list(next(_csv([unpadded], separator)))
    return line.split(separator)


def _columns(lines: list[str], separator: str, width: int) -> list[list[str]]:
    """Splits many lines in one call. Returns nothing unless each has `width` cells."""
    joined = f"{separator}{_ROW_END}{separator}".join([*lines, ""]).removesuffix(separator)
    try:
        if separator == " ":
            cells = joined.split()
        else:
            cells = next(_csv([joined], separator)) if '"' in joined else joined.split(separator)
    except csv.Error:
        return []
    if len(cells) != len(lines) * (width + 1) or set(cells[width :: width + 1]) != {_ROW_END}:
        return []
    return [cells[at :: width + 1] for at in range(width)]


def _words(line: str, column: int, names_file: NamesFile) -> list[str]:
    """Splits a line at white space, except inside the image's path or quotes that start a line."""
    if line[:1] == '"':
        return [quoted or word for quoted, word in re.findall(r'"([^"]*)"|(\S+)', line)]
    words = line.split()
    if len(words) <= column or words[column].lower().endswith(IMAGE_ENDINGS):
        return words
    if not (match := _PATH.fullmatch(line.split(maxsplit=column)[column])):
        bare_id = " ".join(words[column:-1])
        has_spaces = " " in bare_id and not names_file(words[column]) and names_file(bare_id)
        return [*words[:column], bare_id, words[-1]] if has_spaces else words
    before, path, after = words[:column], match[1], match[2].split()
    if before and not names_file(path) and names_file(path.split()[-1]):
        *label_words, path = path.split()
        before[-1] = " ".join([before[-1], *label_words])
    return [*before, path, *after]


@dataclass(frozen=True)
class _Layout:
    """The lines of a list whose separator and image column are known."""

    place: object
    lines: list[str]
    names_file: NamesFile
    separator: str
    column: int

    def header(self) -> tuple[list[str], int]:
        """Returns a name for each column, empty if it has none, and the line where samples start.

        The header is the last row above the samples that gives the image column a usual name, or
        else the last that has a cell for each column.
        """
        filled = (row for row in self._rows(0) if "".join(row[1]).strip())
        top = {line: [cell.strip() for cell in cells] for line, cells in islice(filled, _TOP_ROWS)}
        first = next((n for n in top if self.names_file(_cell(top[n], self.column))), max(top))
        samples = [top[first], *(top[n] for n in top if n > first and not _is_comment(top[n]))]
        width = self._width(samples)
        above = {n: self._as_names(top[n], width, samples) for n in reversed(top) if n < first}
        for line, names in above.items():
            if normalised(_cell(names, self.column)) in IMAGE_COLUMNS:
                return names, line + 1
        for line, names in above.items():
            if self._lacks_only_its_file(top[line], samples):
                first = line
            elif len(names) >= width and not _is_comment(top[line]):
                return names, first
        return [""] * width, first

    def _rows(self, start: int) -> Rows:
        if self.separator != " ":
            return self._csv_rows(start)
        rest = range(start, len(self.lines))
        return ((at, _words(self.lines[at], self.column, self.names_file)) for at in rest)

    def _csv_rows(self, line: int) -> Rows:
        """Reads CSV. A row whose quote is unpaired, or would swallow a sample, is read alone."""
        lines, separator = self.lines, self.separator
        while (start := line) < len(lines):
            reader = _csv((lines[at] + "\n" for at in range(start, len(lines))), separator)
            with contextlib.suppress(csv.Error):
                for cells in reader:
                    end = start + reader.line_num
                    if end > line + 1 and sum(map(self._has_a_file, lines[line:end])) > 1:
                        break
                    yield line, cells
                    line = end
            if line < len(lines):
                yield line, _cells(lines[line], separator)
                line += 1

    def _has_a_file(self, line: str) -> bool:
        return self.names_file(_cell(line.split(self.separator), self.column).strip('"'))

    def _width(self, samples: list[list[str]]) -> int:
        """Counts the columns. After a path, `sea lion` is one; `n01 0` and `cat train` are two."""
        widths = set(map(len, samples))
        after = zip(*(cells[self.column + 1 :] for cells in samples), strict=False)
        are_apart = any(all(map(is_number, c)) or all(map(splits.kind_of, c)) for c in after)
        if self.separator != " " or (are_apart and len(widths) == 1):
            return max(self.column + 1, *widths)
        return min(max(widths), self.column + 2)

    def _as_names(self, cells: list[str], width: int, samples: list[list[str]]) -> list[str]:
        """Returns a row as column names, or nothing if it has the wrong number of cells."""
        names = [cells[0].lstrip("# "), *cells[1:]]
        if self.separator != " ":
            fits = len(names) == width if _is_comment(cells) else len(names) >= min(2, width)
            return names if fits else []
        names = list(filter(None, names))
        if 1 < len(names) == width - 1:  # CelebA and R give the first column no name.
            return ["", *names]
        return names if len(names) == width or set(map(len, samples)) == {len(names)} else []

    def _lacks_only_its_file(self, cells: list[str], samples: list[list[str]]) -> bool:
        """Whether a row above the first file that exists is like the samples below it."""
        name, example = _cell(cells, self.column), _cell(samples[0], self.column)
        is_title = len(cells) < min(2, len(samples[0])) or (" " in name and " " not in example)
        is_numbered_header = cells == [str(at) for at in range(len(cells))]  # as pandas writes
        if is_title or is_numbered_header or _is_comment(cells):
            return False
        if is_image(example) or " " in name or not name:
            return is_image(name)
        if re.search(r"\d", example) and not re.search(r"\d", name):
            return False
        # Among bare ids, either the id or all other cells have to be like those below.
        alike = [_has_a_like(samples, at, cell) for at, cell in enumerate(cells)]
        return alike.pop(self.column) or (bool(alike) and all(alike))


@dataclass(frozen=True)
class _Body(_Layout):
    """The lines below the header, which are samples, comments or empty."""

    names: list[str]
    endings: tuple[str, ...]  # the usual extensions, or none if names may be bare ids

    def table(self, line: int) -> Table:
        # A column is kept as a few long strings, which need a fraction of the memory of its cells.
        chunks, numbers = list[list[str]](), array("q")
        while line < len(self.lines):
            line, own_numbers, columns = self._read_at_once(line) or self._read_by_row(line)
            numbers.extend(own_numbers)
            if columns:
                chunks.append(["\0".join(cells) for cells in columns])
        # Among bare ids, only its missing file tells a last row of totals from a sample.
        last = chunks[-1][self.column].rpartition("\0")[2].strip()
        if not (self.endings or re.search(r"\d", last) or self.names_file(last)):
            raise unreadable(self.place, f"line {numbers[-1]} names no file: {printable(last)}")

        def cells(at: int) -> Iterator[str]:
            return map(str.strip, chain.from_iterable(chunk[at].split("\0") for chunk in chunks))

        rows = len(numbers)
        return Table(self.place, self.names, rows, cells, self.column, numbers, self.separator)

    def _read_at_once(self, start: int) -> Block | None:
        """Does what `_read_by_row` does several times faster, if each line is a plain sample."""
        lines = self.lines[start : start + _BLOCK]
        columns = _columns(list(filter(None, lines)), self.separator, len(self.names))
        if not columns:
            return None
        files = list(map(str.strip, columns[self.column]))
        has_others = not all(files) or self.names[self.column] in files
        if has_others or _COMMENT_OR_QUOTE.search("\n".join(["", *columns[0]])):
            return None
        if self.endings and not all(map(str.endswith, files, repeat(self.endings))):
            return None
        return start + len(lines), compress(count(start + 1), lines), columns

    def _read_by_row(self, start: int) -> Block:
        samples, end = {}, len(self.lines)
        for line, row in self._rows(start):
            if line >= start + _BLOCK:
                end = line
                break
            if self._is_sample(line + 1, cells := [cell.strip() for cell in row]):
                samples[line + 1] = self._fitted(line + 1, cells)
        return end, samples.keys(), list(zip(*samples.values(), strict=True))

    def _is_sample(self, number: int, cells: list[str]) -> bool:
        """Tells a sample from a comment, a repeated header or an empty row. Raises for the rest."""
        name = _cell(cells, self.column)
        if _is_comment(cells) or [*filter(None, cells)] in ([], [*filter(None, self.names)]):
            return bool(name) and self.names_file(name)
        is_id = not self.endings and len(cells) >= len(self.names)
        if name and (is_id or is_image(name) or self.names_file(name)):
            return True
        raise unreadable(self.place, f"line {number} names no file: {some_of(cells)}")

    def _fitted(self, number: int, cells: list[str]) -> list[str]:
        """Returns exactly one cell for each column."""
        last = len(self.names) - 1
        if self.separator == " " and self.column < last < len(cells):
            return [*cells[:last], " ".join(cells[last:])]
        if any(cells[last + 1 :]):
            raise unreadable(self.place, f"line {number} has more cells than others; quote them")
        return (cells + [""] * last)[: last + 1]


def _has_a_like(rows: list[list[str]], column: int, cell: str) -> bool:
    """Whether a column has a cell that differs from this one only in its numbers."""
    pattern = re.compile(r"\d+".join(map(re.escape, re.split(r"\d+", cell))))
    return any(pattern.fullmatch(_cell(row, column)) for row in rows)


def _is_comment(cells: list[str]) -> bool:
    return _cell(cells, 0).startswith(COMMENTS)

"""Reads the text of a file list as a table. The files that exist show how it is laid out."""

import csv
import json
import re
from array import array
from collections.abc import Callable, Iterator, Sequence
from itertools import chain, islice, product
from typing import Any, TypeVar

from stoker._base.errors import NoImagesError, printable, some_of, unreadable
from stoker._sources import splits
from stoker._sources.columns import IMAGE_COLUMNS, Table, image_column, is_number, normalised
from stoker._sources.layout import IMAGE_ENDINGS, is_image

Root = Callable[[str], bool]  # A folder, which tells whether a cell names a file in it.
R = TypeVar("R", bound=Root)
Rows = Iterator[tuple[int, list[str]]]  # line numbers and cells

_SEPARATORS = "\t,;|: "  # The space stands for any run of white space.
_COMMENTS = ("#", "//", "%", "```")
_PATH = re.compile(rf"(.*?(?:{'|'.join(map(re.escape, IMAGE_ENDINGS))}))(?:\s+|$)(.*)", re.I)
_LINE = re.compile(r"^(?!# ).*\S.*", re.MULTILINE)  # neither blank nor clearly a comment
_TOP_ROWS, _PROBES, _CHUNK = 1000, 8, 4096


def read(
    place: object, text: str, roots: Sequence[R], image: str | int | None, separator: str = ""
) -> tuple[Table, int, R]:
    """Returns the table, its image column, and the one of `roots` that holds the images."""
    if re.search(r'^[\s\[]*\{\s*"\w', text[:1024], re.MULTILINE):
        table, values = _json_lines(place, text)
        probes = {
            *range(min(_PROBES, table.count)),
            *range(0, table.count, table.count // _PROBES + 1),
        }
        rows = [[str(cells[row]) for cells in values] for row in sorted(probes)]
        root, _, found = _search(place, roots, {"": rows})
        return table, image_column(table, image, found), root
    spread = (_LINE.search(text, len(text) * part // _PROBES) for part in range(_PROBES))
    lines = dict.fromkeys(m[0] for m in chain(islice(_LINE.finditer(text), _PROBES), spread) if m)
    readings = {
        each: [_candidates(line, each) for line in lines] for each in separator or _SEPARATORS
    }
    root, separator, found = _search(place, roots, readings)
    column = max(found, key=lambda at: len(found[at]))
    names, start = _header(_rows(text, separator, column, root), separator, column, root)
    column = image_column(Table(place, names), image, found)
    if column not in found:
        raise NoImagesError(f"{printable(place)}: column {image!r} names no file; pass root=")
    table = Table(place, names, separator=separator)
    below = _rows(text, separator, column, root, start)
    return _filled(table, below, column, root, found[column]), column, root


def _lines(text: str) -> Iterator[tuple[int, str]]:
    """Yields numbered lines, without holding all of them at once."""
    blocks = re.finditer(r"((?s:.{1,65536}).*)\n?", text)
    return enumerate(chain.from_iterable(block[1].split("\n") for block in blocks), 1)


def _candidates(line: str, separator: str) -> list[str]:
    """Returns, for each column of a line, the name that it would hold as the image column."""
    if separator == " ":
        return [_cell(_words(line, at, bool), at) for at in range(min(len(line.split()), _PROBES))]
    return list(map(str.strip, next(_separated(iter([(0, line)]), separator, any))[1]))


def _search(
    place: object, roots: Sequence[R], readings: dict[str, list[list[str]]]
) -> tuple[R, str, dict[int, set[str]]]:
    """Returns the root and the separator that find the most files, and those files by column."""
    best, result = (0, 0, False), None
    for root, (separator, rows) in product(roots, readings.items()):
        if result and result[0] is not root and 2 * best[0] >= len(rows):
            break
        hits: dict[int, list[str]] = {}
        for at, cell in chain.from_iterable(map(enumerate, rows)):
            if cell and root(cell):
                hits.setdefault(at, []).append(cell)
        # A whole line passes for a URL, so a tie goes to image extensions, and then to split rows.
        cells = max(hits.values(), key=len, default=[])
        is_split = separator != " " and min(map(len, rows[-2:]), default=0) > 1
        if cells and (score := (len(cells), sum(map(is_image, cells)), is_split)) > best:
            best, result = score, (root, separator, {at: set(each) for at, each in hits.items()})
    if result:
        return result
    last = [cell for rows in readings.values() for row in rows[-1:] for cell in row]
    example = min(filter(is_image, last), key=len, default="".join(last[:1]))
    remedy = "pass root= the folder that the paths start from, or suffix= a missing extension"
    detail = f" whose file exists (the last has {example!r}); {remedy}" if last else ""
    raise NoImagesError(f"{printable(place)}: expected a list of images; found no rows{detail}")


def _cell(cells: list[str], column: int) -> str:
    return cells[column].strip() if column < len(cells) else ""


def _rows(text: str, separator: str, column: int, root: Root, start: int = 1) -> Rows:
    lines = islice(_lines(text), start - 1, None)
    if separator == " ":
        return ((number, _words(line, column, root)) for number, line in lines)
    return _separated(lines, separator, lambda cells: root(_cell(cells, column).strip('"')))


def _words(line: str, column: int, root: Root) -> list[str]:
    """Splits a line at white space, except inside the image's path or quotes that start a line."""
    if line.startswith('"'):
        return [quoted or word for quoted, word in re.findall(r'"([^"]*)"|(\S+)', line)]
    words = line.split()
    if len(words) <= column or words[column].lower().endswith(IMAGE_ENDINGS):
        return words
    if not (path := _PATH.fullmatch(line.split(maxsplit=column)[column])):
        return words
    *start, name = path[1].split()
    if column and not root(path[1]) and root(name):  # The spaces are in the label before it.
        return [*words[: column - 1], " ".join([words[column - 1], *start]), name, *path[2].split()]
    return [*words[:column], path[1], *path[2].split()]


def _separated(
    lines: Iterator[tuple[int, str]], separator: str, is_sample: Callable[[list[str]], bool]
) -> Rows:
    """Splits lines as CSV. A quote that would swallow the next sample is text, as in captions."""
    queue: list[str] = []  # The reader fails to pop a second item while a quote is open.
    reader = csv.reader(
        iter(queue.pop, None), delimiter=separator, skipinitialspace=True, strict=True
    )
    padding = re.compile(rf'" +(?=[{separator}]|$)')
    held: dict[int, str] = {}  # the lines since a quote was opened

    def as_plain_text() -> Rows:
        yield from ((number, line.split(separator)) for number, line in held.items())
        held.clear()

    for number, line in lines:
        if held and all(is_sample(each.split(separator)) for each in (held[min(held)], line)):
            yield from as_plain_text()
        if not held and '"' not in line:
            yield number, line.split(separator)
            continue
        row = "\n".join([*held.values(), line]) if held else line
        queue.append(padding.sub('"', row) if '" ' in row else row)
        try:
            yield min(held) if held else number, next(reader)
            held.clear()
        except (IndexError, csv.Error) as error:
            held[number] = line
            yield from as_plain_text() if isinstance(error, csv.Error) else ()
    yield from as_plain_text()


def _header(rows: Rows, separator: str, column: int, root: Root) -> tuple[list[str], int]:
    """Returns a name for each column, empty if it has none, and the line where samples start."""
    filled = ((line, [*map(str.strip, cells)]) for line, cells in rows if "".join(cells).strip())
    top = dict(islice(filled, _TOP_ROWS))
    first = next((line for line in top if root(_cell(top[line], column))), max(top, default=0))
    samples = [top[n] for n in top if n == first or (n > first and top[n][0][:1] != "#")]
    example, width = _cell(samples[0], column), max(column + 1, *map(len, samples))
    above = {n: [top[n][0].lstrip("# "), *top[n][1:]] for n in top if n < first}
    if separator == " ":
        above = {line: list(filter(None, names)) for line, names in above.items()}
        # After the path, `n01 0` and `cat train` are two cells each, and `sea lion` is one.
        rest = zip(*(cells[column + 1 :] for cells in samples), strict=False)
        are_apart = any(all(map(is_number, c)) or all(map(splits.kind_of, c)) for c in rest)
        width = width if are_apart and width == min(map(len, samples)) else min(width, column + 2)
    above = {line: names for line, names in above.items() if len(names) >= min(2, width)}
    usual = [n for n in above if normalised(_cell(above[n], column)) in IMAGE_COLUMNS]
    usual = [n for n in usual if not top[n][0].startswith(_COMMENTS) or len(above[n]) == width]
    if usual:
        return above[usual[-1]], usual[-1] + 1

    def lacks_only_its_file(cells: list[str]) -> bool:
        name, cells = _cell(cells, column), list(filter(None, cells))
        if width == 1 and " " in name and not any(" " in row[0] for row in samples):
            return False
        # pandas calls the columns 0, 1, ... if they have no names.
        if is_image(example) or " " in name or cells == list(map(str, range(len(cells)))):
            return is_image(name)
        if re.search(r"\d", example):
            return bool(re.search(r"\d", name))
        return any(is_number(cell) or cell in chain(*samples) for cell in cells)

    plain = [line for line in above if not top[line][0].startswith(_COMMENTS)]
    start = next((line for line in plain if lacks_only_its_file(top[line])), first)
    shortest = width - (separator == " " and width > 2)  # CelebA gives its first column no name.
    headers = [above[line] for line in plain if line < start and len(above[line]) >= shortest]
    names = headers[-1] if headers else []
    return [""] * (width - len(names)) + names, start


def _filled(table: Table, rows: Rows, column: int, root: Root, files: set[str]) -> Table:
    """Collects the samples. A row with an ordinary name is taken without looking for its file."""
    place, names, separator = table.place, table.names, table.separator
    width, no_names = len(names), ("", names[column])
    has_endings = all(map(is_image, files))
    endings = (*{name[name.rfind(".") :] for name in files}, *IMAGE_ENDINGS) if has_endings else ""

    def fitted(line: int, cells: list[str]) -> list[str]:
        """Fits an unusual row to the columns. Returns no cells if it is not a sample."""
        cells, name = [cell.strip() for cell in cells], _cell(cells, column)
        is_comment = _cell(cells, 0).startswith(_COMMENTS)
        if not (name and ((is_image(name) and not is_comment) or root(name))):
            if is_comment or [*filter(None, cells)] in ([], [*filter(None, names)]):
                return []
            if has_endings or not name or len(cells) < width:
                raise unreadable(place, f"line {line} names no file: {some_of(cells)}")
        if separator == " " and column < width - 1 < len(cells):
            cells[width - 1 :] = [" ".join(cells[width - 1 :])]
        if any(cells[width:]):
            raise unreadable(place, f"line {line} has more cells than the others; quote its text")
        return (cells + [""] * width)[:width]

    # A column is kept as a few long strings, which need a fraction of the memory of its cells.
    chunks, lines = list[list[str]](), array("q")
    for first in rows:
        flat: list[str] = []
        for line, cells in chain([first], islice(rows, _CHUNK)):
            name = cells[column].strip() if len(cells) == width else ""
            is_plain = name not in no_names and name.endswith(endings)
            if (is_plain and not cells[0].startswith(_COMMENTS)) or (cells := fitted(line, cells)):
                flat += cells
                lines.append(line)
        chunks += [["\0".join(flat[at::width]) for at in range(width)]] if flat else []
    # Among bare ids, only its missing file tells a last row of totals from a sample.
    last = chunks[-1][column].rpartition("\0")[2].strip()
    if not (has_endings or re.search(r"\d", last) or root(last)):
        raise unreadable(place, f"line {lines[-1]} names no file: {printable(last)}")

    def cells_of(at: int) -> Iterator[str]:
        return map(str.strip, chain.from_iterable(chunk[at].split("\0") for chunk in chunks))

    return Table(place, names, len(lines), cells_of, lines, separator)


def _json_lines(place: object, text: str) -> tuple[Table, list[list[Any]]]:
    values: dict[str, list[Any]] = {}
    lines, filled = array("q"), (each for each in _lines(text) if each[1].strip())
    filled = (each for each in filled if not each[1].startswith(_COMMENTS))
    while chunk := dict(islice(filled, _CHUNK)):
        try:  # One call for many lines is much faster than a call for each.
            records = json.loads("[" + "\n,".join(chunk.values()) + "]")
        except json.JSONDecodeError as error:
            line = [*chunk][error.lineno - 1]
            raise unreadable(place, f"line {line} is not a JSON object: {error.msg}") from None
        if len(records) != len(chunk) or set(map(type, records)) != {dict}:
            raise unreadable(place, f"lines {min(chunk)} to {max(chunk)} must each hold one object")
        for name in dict.fromkeys(chain(values, *records)):
            values[name] = values.get(name) or [None] * len(lines)
            values[name] += [record.get(name) for record in records]
        lines.extend(chunk)
    cells = list(values.values())
    return Table(place, list(values), len(lines), cells.__getitem__, lines), cells

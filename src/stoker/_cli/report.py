"""What a command has found, for programs and for people."""

import io
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any

from rich import box
from rich.console import Console
from rich.table import Table
from rich.text import Text

# No terminal limits a file or a pipe, and a cell that is wrapped there could not be searched for.
_WIDE = 1000


@dataclass(frozen=True)
class Heading:
    text: str
    style: str = "bold"


@dataclass(frozen=True)
class Columns:
    """The first `left` hold words, and the others numbers."""

    headings: Sequence[str]
    rows: Sequence[Sequence[str]]
    left: int = 1


Block = str | Heading | Columns


@dataclass(frozen=True)
class Report:
    facts: dict[str, Any]
    blocks: Sequence[Block]
    is_fine: bool = True
    errors: Sequence[str] = ()  # about a part of the work; the rest was done


def rendered(blocks: Iterable[Block]) -> str:
    """All text passes through here, so none of it is taken for markup or moves the cursor."""
    stdout, page = Console(), io.StringIO()
    width = stdout.width if stdout.is_terminal else _WIDE
    console = Console(file=page, force_terminal=stdout.is_terminal, width=width)
    lines = box.ASCII if stdout.options.ascii_only else box.SIMPLE_HEAD
    for block in blocks:
        if isinstance(block, Columns):
            console.print(_table(block, lines))
        else:
            text, style = (block, "") if isinstance(block, str) else (block.text, block.style)
            console.print(Text(escaped(text), style), soft_wrap=True)
    return "".join(line.rstrip(" ") + "\n" for line in page.getvalue().splitlines())


def escaped(text: str) -> str:
    """As Python writes control characters, and a name's bytes that are not UTF-8 as `\\xff`."""
    return text if text.isprintable() else "".join(map(_escaped_letter, text))


def counted(count: int, one: str, several: str = "") -> str:
    return f"{count:,} {one if count == 1 else several or one + 's'}"


def percent(part: float, whole: float) -> str:
    """Never 0% or 100% unless it is so."""
    share = 100 * part / whole if whole else 0
    return f"{share:.0f}%" if share in (0, 100) else f"{min(max(share, 0.1), 99.9):.1f}%"


def _escaped_letter(letter: str) -> str:
    if "\udc80" <= letter <= "\udcff":
        return f"\\x{ord(letter) - 0xDC00:02x}"
    return letter if letter.isprintable() else ascii(letter)[1:-1]


def _table(columns: Columns, lines: box.Box) -> Table:
    table = Table(box=lines, show_edge=False, pad_edge=False)
    for number, heading in enumerate(columns.headings):
        justify: Any = "left" if number < columns.left else "right"
        table.add_column(Text(heading), justify=justify, overflow="fold")
    for row in columns.rows:
        table.add_row(*(Text(escaped(cell)) for cell in row))
    return table

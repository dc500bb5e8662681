"""What a command prints: its report, its warnings and errors, and its exit code."""

import io
import json
import os
import re
import sys
import warnings
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager, redirect_stdout, suppress
from dataclasses import dataclass
from typing import Any

import typer
from rich import box
from rich.console import Console
from rich.table import Table
from rich.text import Text

from stoker._base.errors import DataError

# No terminal limits a file or a pipe, and a cell that is wrapped there could not be searched for.
_WIDE = 1000
# As a shell reports a process that SIGINT or SIGPIPE has ended.
_INTERRUPTED, _PIPE_CLOSED = 130, 141
# Any other error is a bug in stoker, and keeps its traceback.
_USER_ERRORS = (DataError, OSError, ValueError, TypeError, ImportError, MemoryError, RuntimeError)
_NAMES_AN_OPTION = re.compile(r"\b(pass|needs) \w+=|\w=True ")
_MAX_WARNINGS = 100


@dataclass(frozen=True)
class Heading:
    text: str
    style: str = "bold"


@dataclass(frozen=True)
class Columns:
    """A table. The first `left` columns hold words, and the others numbers."""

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
    """Formats a report. No text in it is taken for markup or can move the cursor."""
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
    """Escapes control characters as Python does, and bytes that are not UTF-8 as `\\xff`."""
    return text if text.isprintable() else "".join(map(_escaped_letter, text))


def counted(count: int, one: str, several: str = "") -> str:
    return f"{count:,} {one if count == 1 else several or one + 's'}"


def percent(part: float, whole: float) -> str:
    """Formats a share, which is never rounded to 0% or to 100%."""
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


@contextmanager
def running(as_json: bool) -> Iterator[Callable[[Report], None]]:
    """Runs a command's body, and yields the function that takes its report."""
    reports: list[Report] = []
    try:
        # What the user's own code prints is no part of the report.
        with _plain_warnings() as warned, redirect_stdout(sys.stderr):
            try:
                yield reports.append
            except _USER_ERRORS as error:
                _to_stderr("error", message := _message(error))
                reports.append(Report({"error": message}, [], is_fine=False))
        (report,) = reports
        for message in report.errors:
            _to_stderr("error", message)
        facts = report.facts | {"warnings": warned}
        facts |= {"error": "; ".join(report.errors)} if report.errors else {}
        _print(json.dumps(facts, indent=2) + "\n" if as_json else rendered(report.blocks))
    except KeyboardInterrupt:
        _to_stderr("stoker", "interrupted")
        raise typer.Exit(_INTERRUPTED) from None
    raise typer.Exit(0 if report.is_fine and not report.errors else 1)


@contextmanager
def _plain_warnings() -> Iterator[list[str]]:
    warned: list[str] = []

    def show(message: Warning | str, *args: Any, **kwargs: Any) -> None:
        if str(message) not in warned and len(warned) < _MAX_WARNINGS:
            warned.append(str(message))
            _to_stderr("warning", _with_hint(str(message)))

    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", module=r"PIL\.")  # They name no file.
        warnings.showwarning = show
        yield warned


def _message(error: Exception) -> str:
    if isinstance(error, OSError) and error.strerror and error.filename:
        return f"{os.fsdecode(error.filename)}: {error.strerror}"
    text = str(error).strip() or type(error).__name__
    if text.startswith("Caught ") and "Traceback" in text:  # by one of DataLoader's workers
        return text.splitlines()[-1]
    return _with_hint(text)


def _with_hint(message: str) -> str:
    """Adds how to pass an option, since the library's messages name Python's arguments."""
    return message + " (on the command line: -o NAME=VALUE)" * bool(
        _NAMES_AN_OPTION.search(message)
    )


def _to_stderr(kind: str, message: str) -> None:
    # On a terminal the line may hold a progress bar, which draws itself again below.
    with suppress(OSError):
        if sys.stderr is not None:
            start = "\r\x1b[K" if sys.stderr.isatty() else ""
            _write(sys.stderr, f"{start}{kind}: {escaped(message)}\n")


def _print(text: str) -> None:
    try:
        if sys.stdout is not None:
            _write(sys.stdout, text)
    except BrokenPipeError:
        raise typer.Exit(_PIPE_CLOSED) from None
    except OSError as error:
        _to_stderr("error", f"cannot write the output: {error.strerror}")
        raise typer.Exit(1) from None


def _write(stream: Any, text: str) -> None:
    encoding = stream.encoding or "ascii"
    try:
        stream.write(text.encode(encoding, "backslashreplace").decode(encoding))
        stream.flush()
    except OSError:
        # At its exit Python would flush again, and complain.
        with suppress(OSError), open(os.devnull, "w") as nowhere:
            os.dup2(nowhere.fileno(), stream.fileno())
        raise

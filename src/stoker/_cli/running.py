"""How any command starts and ends: its warnings, its errors, its output and its exit code."""

import json
import os
import re
import sys
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from typing import Any

import typer

from stoker._base.errors import DataError
from stoker._cli.report import Report, escaped, rendered

# As a shell reports a process that SIGINT or SIGPIPE has ended.
_INTERRUPTED, _PIPE_CLOSED = 130, 141
# Any other is a fault of stoker's, and keeps its traceback.
_MISTAKES = (DataError, OSError, ValueError, TypeError, ImportError, MemoryError, RuntimeError)
_NAMES_AN_OPTION = re.compile(r"\b(pass|needs) \w+=|\w=True ")
_MAX_WARNINGS = 100


@contextmanager
def running(as_json: bool) -> Iterator[Callable[[Report], None]]:
    """Gives the function that shows the command's result."""
    reports: list[Report] = []
    try:
        with _plain_warnings() as warned:
            try:
                yield reports.append
            except _MISTAKES as error:
                _tell("error", message := _message(error))
                reports.append(Report({"error": message}, [], is_fine=False))
        (report,) = reports
        for message in report.errors:
            _tell("error", message)
        facts = report.facts | {"warnings": warned}
        facts |= {"error": "; ".join(report.errors)} if report.errors else {}
        _print(json.dumps(facts, indent=2) + "\n" if as_json else rendered(report.blocks))
    except KeyboardInterrupt:
        _tell("stoker", "interrupted")
        raise typer.Exit(_INTERRUPTED) from None
    raise typer.Exit(0 if report.is_fine and not report.errors else 1)


@contextmanager
def _plain_warnings() -> Iterator[list[str]]:
    warned: list[str] = []

    def show(message: Warning | str, *args: Any, **kwargs: Any) -> None:
        if str(message) not in warned and len(warned) < _MAX_WARNINGS:
            warned.append(str(message))
            _tell("warning", _with_hint(str(message)))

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
    """The library's messages speak of Python's arguments."""
    return message + " (on the command line: -o NAME=VALUE)" * bool(
        _NAMES_AN_OPTION.search(message)
    )


def _tell(kind: str, message: str) -> None:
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
        _tell("error", f"cannot write the output: {error.strerror}")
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

"""Progress bars, on standard error."""

import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from stoker._base.errors import printable


@contextmanager
def progress(
    title: str, total: int | None, *, in_bytes: bool = False, transient: bool = False
) -> Iterator[Callable[[int], None]]:
    """Yields a function that advances a progress bar. A `transient` bar needs a terminal."""
    if sys.stderr is None or (transient and not sys.stderr.isatty()):
        yield lambda _: None
        return
    from rich import progress as bars
    from rich.console import Console

    columns = (
        bars.TextColumn("{task.description}", markup=False),
        bars.BarColumn(),
        bars.DownloadColumn() if in_bytes else bars.MofNCompleteColumn(),
        bars.TimeRemainingColumn(),
    )
    options = {"transient": transient, "redirect_stdout": False, "redirect_stderr": False}
    with bars.Progress(*columns, console=Console(stderr=True), **options) as bar:  # type: ignore[arg-type]
        task = bar.add_task(printable(title), total=total)
        yield lambda count: bar.advance(task, count)

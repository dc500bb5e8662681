"""The `stoker` command. It is built on the public surface only."""

from pathlib import Path
from typing import Annotated

import typer
from rich.console import Console

import stoker
from stoker.cli.bench import run_bench

app = typer.Typer(add_completion=False, no_args_is_help=True, pretty_exceptions_enable=False)


@app.callback()
def _commands() -> None:
    """A fast PyTorch data loader for images."""


@app.command()
def bench(
    path: Annotated[
        Path | None,
        typer.Argument(help="A folder of images, or of class folders. Default: synthetic JPEGs."),
    ] = None,
    workers: Annotated[
        int | None, typer.Option(min=1, help="For both loaders. Default: the usable cores.")
    ] = None,
    batch_size: Annotated[int, typer.Option(min=1)] = 64,
    images: Annotated[
        int | None,
        typer.Option(min=1, help="Use at most this many. Default: four batches for each worker."),
    ] = None,
    rounds: Annotated[int, typer.Option(min=1, help="Timings to take the median of.")] = 3,
) -> None:
    """Time stoker beside torch's DataLoader on the same files and cores, and compare the pixels."""
    try:
        same_pixels = run_bench(path, workers, batch_size, images, rounds)
    except (stoker.DataError, ValueError) as error:
        Console(stderr=True).print(
            f"error: {error}", markup=False, highlight=False, emoji=False, soft_wrap=True
        )
        raise typer.Exit(1) from None
    raise typer.Exit(0 if same_pixels else 1)


def main() -> None:
    app()

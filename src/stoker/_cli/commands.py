"""The commands' arguments and help. Each imports its work, and torch, only when it runs."""

import enum
from importlib import metadata
from pathlib import Path
from typing import Annotated

import typer

from stoker._base.imports import do_without_torch
from stoker._cli.data import Request
from stoker._cli.report import Report, running

app = typer.Typer(
    add_completion=False,
    no_args_is_help=True,
    rich_markup_mode="markdown",  # It joins the lines of a paragraph.
    pretty_exceptions_enable=False,
    context_settings={"help_option_names": ["--help", "-h"]},
)
cache_app = typer.Typer()

_PATH_HELP = "A dataset in any format, or a URL. Several are its shards."
_DATA_HELP = f"{_PATH_HELP} Or your own Dataset or DataLoader, as module:name."
_RECIPES = "cifar, imagenet, timm or plain"
_OPENING = "Opening the data"

Paths = Annotated[list[str], typer.Argument(metavar="PATH", help=_PATH_HELP, show_default=False)]
Format = Annotated[
    str | None,
    typer.Option("--format", help="Default: the content decides.", rich_help_panel=_OPENING),
]
SplitName = Annotated[
    str | None, typer.Option("--split", help="Such as train or val.", rich_help_panel=_OPENING)
]
Options = Annotated[
    list[str] | None,
    typer.Option(
        "--option",
        "-o",
        metavar="NAME=VALUE",
        help="For stoker.open, such as images=val2017, numbered=true or storage_options.anon=true. "
        "It can be repeated. A value is read as JSON if it can be. Other users can see a "
        "command's arguments, so leave secrets in the environment.",
        rich_help_panel=_OPENING,
    ),
]
Workers = Annotated[int | None, typer.Option(min=1, help="Default: the usable cores.")]
Resolution = Annotated[
    int | None, typer.Option(min=1, help="The side of the images. Default: the recipe's.")
]
Transform = Annotated[
    str | None,
    typer.Option(metavar="MODULE:NAME", help="Your own transform, in place of any other."),
]
Json = Annotated[bool, typer.Option("--json", help="Print one JSON object.")]


class CachePart(enum.Enum):
    index = "index"
    tables = "tables"
    copies = "copies"
    unpacked = "unpacked"


def _show_version(is_asked: bool) -> None:
    if is_asked:
        with running(as_json=False) as show:
            show(Report({}, [f"stoker {metadata.version('stoker')}"]))


@app.callback()
def _commands(
    version: Annotated[
        bool,
        typer.Option("--version", callback=_show_version, is_eager=True, help="Print the version."),
    ] = False,
) -> None:
    """A fast PyTorch data loader for images.

    Without --split, bench and preview take the training split, and the others take every split.

    The exit code is 1 if work could not be done or a fault was found, 2 for a wrong command line,
    130 after Ctrl-C, and 141 if the output's pipe was closed. The object that --json prints has
    "warnings", and "error" if there was one.
    """


@app.command()
def info(
    paths: Paths,
    images: Annotated[int, typer.Option(min=1, help="How many of each split to read.")] = 1000,
    workers: Workers = None,
    as_json: Json = False,
    format: Format = None,
    split: SplitName = None,
    options: Options = None,
) -> None:
    """Describe a dataset: its format, classes and images, with their mean and deviation.

    The labels of all samples are counted, where they can be without reading the images. The rest
    describes a random choice of samples, which is the same every time. The mean and the deviation
    are those of pixels from 0 to 1, as Normalize takes them, and each image counts the same.
    "Fast path" is the share of images that need no Pillow.
    """
    do_without_torch()
    with running(as_json) as show:
        from stoker._cli.info import run_info

        show(run_info(Request.of(paths, format, split, options), images, workers))


@app.command()
def check(
    paths: Paths,
    strict: Annotated[bool, typer.Option("--strict", help="Exit with 1 for any finding.")] = False,
    limit: Annotated[int, typer.Option(min=0, help="Files to print for each finding.")] = 100,
    min_side: Annotated[
        int | None,
        typer.Option(
            min=0,
            help="An image with a shorter side is tiny. "
            "Default: half of the dataset's median, but from 8 to 32.",
        ),
    ] = None,
    workers: Workers = None,
    as_json: Json = False,
    format: Format = None,
    split: SplitName = None,
    options: Options = None,
) -> None:
    """Decode every file, and list what is wrong. Exits with 1 if any cannot be read.

    It also lists files that are damaged, misnamed, rotated by EXIF or tiny; images that have the
    same pixels as another, in their own split or in another; and classes that differ between the
    splits. Damage that Pillow ignores is noticed only where it breaks the coding of a file that
    takes the fast path. --json lists up to 100,000 files for each finding, and counts them all.
    """
    with running(as_json) as show:
        from stoker._cli.check import run_check

        show(run_check(Request.of(paths, format, split, options), strict, limit, min_side, workers))


@app.command()
def index(
    paths: Paths,
    workers: Workers = None,
    as_json: Json = False,
    format: Format = None,
    split: SplitName = None,
    options: Options = None,
) -> None:
    """Build the seek indexes now, so that the first epoch is as fast as the others.

    Run it on the machine that will train, with the same STOKER_CACHE_DIR. If it is interrupted,
    what was built is kept. It exits with 1 if a file cannot be read or the indexes have no room.
    """
    with running(as_json) as show:
        from stoker._cli.prepare import run_index

        show(run_index(Request.of(paths, format, split, options), workers))


@app.command()
def pack(
    paths: Paths,
    destination: Annotated[
        str, typer.Argument(metavar="DEST", help="A new folder.", show_default=False)
    ],
    as_json: Json = False,
    format: Format = None,
    split: SplitName = None,
    options: Options = None,
) -> None:
    """Put a dataset's files, labels and seek indexes into one database for each split.

    Several splits become DEST/train.lmdb and so on, with one class map. Run again, it keeps a pack
    of the same data, and refuses to replace anything else. An interrupted pack is not kept.
    """
    with running(as_json) as show:
        from stoker._cli.prepare import run_pack

        show(run_pack(Request.of(paths, format, split, options), destination))


@app.command()
def preview(
    paths: Annotated[
        list[str], typer.Argument(metavar="PATH", help=_DATA_HELP, show_default=False)
    ],
    out: Annotated[Path, typer.Option(help="The picture to write, such as sheet.png.")],
    transform: Transform = None,
    recipe: Annotated[
        str | None,
        typer.Option(help=f"{_RECIPES}; detection; or none. Default: one that fits the data."),
    ] = None,
    evaluation: Annotated[
        bool, typer.Option("--eval", help="The recipe's evaluation transform.")
    ] = False,
    resolution: Resolution = None,
    images: Annotated[int, typer.Option(min=1, max=1024, help="How many to show.")] = 24,
    seed: Annotated[
        int, typer.Option(min=0, help="Chooses the samples and their augmentation.")
    ] = 0,
    as_json: Json = False,
    format: Format = None,
    split: SplitName = None,
    options: Options = None,
) -> None:
    """Draw a labelled contact sheet of augmented samples, with any boxes and masks.

    "stoker bench --help" says how to name your own code.
    """
    request = Request.of(paths, format, split, options)
    _check_options_apply(request, transform, recipe=recipe, resolution=resolution, eval=evaluation)
    with running(as_json) as show:
        from stoker._cli.preview import PreviewOptions, run_preview

        wanted = PreviewOptions(transform, recipe, not evaluation, resolution, images, seed)
        show(run_preview(request, out, wanted))


@app.command()
def bench(
    paths: Annotated[
        list[str] | None,
        typer.Argument(metavar="PATH", help=f"{_DATA_HELP} Default: synthetic JPEGs."),
    ] = None,
    transform: Transform = None,
    recipe: Annotated[
        str | None, typer.Option(help=f"{_RECIPES}. Default: crop and flip, and a centre crop.")
    ] = None,
    resolution: Resolution = None,
    workers: Annotated[
        int | None, typer.Option(min=1, help="For both loaders. Default: the usable cores.")
    ] = None,
    batch_size: Annotated[
        int | None, typer.Option(min=1, help="Default: your DataLoader's, or 64.")
    ] = None,
    images: Annotated[
        int | None,
        typer.Option(min=1, help="Use at most this many. Default: four batches for each worker."),
    ] = None,
    rounds: Annotated[int, typer.Option(min=1, help="Timings to take the median of.")] = 3,
    as_json: Json = False,
    format: Format = None,
    split: SplitName = None,
    options: Options = None,
) -> None:
    """Time stoker beside torch's DataLoader on the same data and cores, and compare the results.

    The loaders take turns on the same samples, which are spread over the data and read beforehand,
    so that the disk is not timed. A first epoch starts with no seek indexes; yours are not touched.
    It exits with 1 if the results differ.

    Your own code is named as module:name or file.py:name, and imported from the current folder. It
    can be an object, or a class or a function that makes one. Give that literal arguments if it
    needs any: 'train:Birds("data", size=224)'. A transform with no data gets the synthetic JPEGs.

    For a PATH, DataLoader reads local files through ImageFolder, and other formats through
    stoker.open. With a recipe, torchvision redoes up to 256 images from stoker's random parameters.
    """
    request = Request.of(paths or [], format, split, options)
    _check_options_apply(request, transform, recipe=recipe, resolution=resolution)
    with running(as_json) as show:
        from stoker._cli.bench import BenchOptions, run_bench

        wanted = BenchOptions(recipe, resolution, transform, workers, batch_size, images, rounds)
        show(run_bench(request, wanted))


def _check_options_apply(request: Request, transform: str | None, **of_recipes: object) -> None:
    """Refuses the options that the user's own code would leave without effect."""
    if request.names_code and (request.format or request.options):
        raise typer.BadParameter("--format, --split and --option are for a path, not for code")
    for name, value in of_recipes.items():
        if value and (transform or request.names_code):
            raise typer.BadParameter("your own code sets the transform", param_hint=f"--{name}")


@cache_app.callback(invoke_without_command=True)
def cache(context: typer.Context, as_json: Json = False) -> None:
    """Show what the cache folder holds, or clear it."""
    context.obj = as_json
    if context.invoked_subcommand is None:
        with running(as_json) as show:
            from stoker._cli.cache import run_show

            show(run_show())


@cache_app.command()
def clear(
    context: typer.Context,
    parts: Annotated[
        list[CachePart] | None,
        typer.Argument(
            metavar="PART",
            help="index, tables, copies or unpacked. Default: all.",
        ),
    ] = None,
    as_json: Json = False,
) -> None:
    """Delete what is stored, except what a running job uses.

    It is made again when it is next needed. Files that stoker did not name are left alone, and so
    is the directory of a stoker.Cache.
    """
    with running(as_json or context.obj) as show:
        from stoker._cli.cache import run_clear

        show(run_clear([part.value for part in parts or ()]))


app.add_typer(cache_app, name="cache")

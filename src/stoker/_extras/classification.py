"""`get_loaders`: from a path to a training and a validation loader, under one class map."""

import contextlib
import inspect
import math
import os
import warnings
from collections.abc import Sequence
from typing import Any, Literal

import stoker
from stoker._base.errors import ChoiceNeeded, NoSuchSplit, printable, some_of, warn_of
from stoker._base.urls import shown
from stoker._extras.presets import PerChannel, Recipe, transforms_for
from stoker._sources.stored import Stored

Path = str | os.PathLike[str]

_HELD_OUT = ("val", "dev", "eval", "test")
_LABELS_AT_ONCE = 4096
_OF_LOADER = inspect.signature(stoker.Loader).parameters.keys()
_OF_TRAINING = ("shuffle", "drop_last", "repeats", "sampler", "mix")
_DECIDED_HERE = {"transform": "recipe", "split": "mode", "batch_sampler": "sampler"}


def get_loaders(
    data: Path,
    batch_size: int | stoker.AdaptiveBatchSize = 128,
    *,
    recipe: Recipe | None = None,
    mode: Literal["eval", "search"] = "eval",
    resolution: int | None = None,
    resize: int | None = None,
    mean: PerChannel | None = None,
    std: PerChannel | None = None,
    cutout: int = 0,
    train_portion: float = 0.5,
    test_dir: Path | None = None,
    val_batch_size: int | None = None,
    val_recipe: Recipe | None = None,
    augment_val: bool = False,
    shuffle_val: bool = False,
    download: bool = False,
    pack: Path | None = None,
    seed: int | None = None,
    distributed: bool | tuple[int, int] | None = None,
    **options: Any,
) -> tuple[stoker.Loader[Any], stoker.Loader[Any], int]:
    """Returns a shuffled training loader, a validation loader, and the number of classes.

    Validation is the first of the splits `val`, `dev`, `eval` and `test` that exists, and always
    has the training split's class map. A class that it lacks gives a warning. A class that training
    lacks is a DataError unless you pass `classes=`, and so are images with no class folders. No
    sample is dropped.

    Images of 32 x 32 are taken for CIFAR if they are stored as raw pixels, or if all their class
    names are CIFAR's. Under every recipe the resolution is then 32 by default, evaluation crops
    nothing, and the mean and the deviation are CIFAR-10's or CIFAR-100's.

    Args:
        data: A path or a URL in any format that has classes and splits.
        batch_size: For each rank.
        val_batch_size: By default `batch_size`.
        recipe: One of `NAMES`, or a list of ops. By default "cifar" for CIFAR, else "imagenet".
        val_recipe: A name, whose evaluation transform is used, or a list. By default `recipe`. If
            only `recipe` is a list, validation uses the default recipe, and the two must normalise
            alike.
        mode: "eval" validates on the data's own split, or on `test_dir`. "search" opens only the
            training split, or the whole dataset if it has no splits, and divides that.
        train_portion: Under "search", training gets the first floor(`train_portion` x N) samples of
            `stoker.split`'s permutation, and validation gets the rest.
        resolution: As for `preset`, as are `resize`, `mean`, `std` and `cutout`. They do not change
            a list of ops, and `cutout` with one is an error.
        augment_val: Gives validation the training transform.
        shuffle_val: Shuffles validation.
        test_dir: Other data to validate on, in which case `data` needs no splits. If its folders
            are numbered where training's have names, as in ImageNetV2, the number is the label.
        download: Fetches CIFAR into a folder named cifar10 or cifar100, or as `format` says.
        pack: A folder outside the data. The splits are packed there on first use, and read from
            there. Later calls raise FileExistsError if the packs no longer fit the data.
        seed: As for `Loader`; validation has the next one. The search's split uses it too, or 0, so
            all ranks must pass the same.
        **options: Those of `stoker.Loader` go to both loaders, but `shuffle`, `drop_last`,
            `repeats`, `sampler` and `mix` only to training. The rest, such as `format` and
            `classes`, go to `stoker.open`.
    """
    _check_arguments(mode, test_dir, options)
    folder = None if pack is None else _pack_folder(pack, data, test_dir)
    opening = {name: options.pop(name) for name in list(options) if name not in _OF_LOADER}
    sources = _open_splits(data, mode, test_dir, opening | ({"download": True} if download else {}))

    given = {"resolution": resolution, "resize": resize, "mean": mean, "std": std, "cutout": cutout}
    settings = {name: value for name, value in given.items() if value is not None}
    train_ops, val_ops = transforms_for(sources["train"], recipe, val_recipe, augment_val, settings)

    if folder:
        sources = {k: stoker.pack(v, os.path.join(folder, f"{k}.lmdb")) for k, v in sources.items()}
    if mode == "search":
        training, held_out = _search_parts(sources["train"], train_portion, seed or 0)
    else:
        training, held_out = sources.values()
    only_training = {name: options.pop(name) for name in _OF_TRAINING if name in options}
    only_training.setdefault("shuffle", only_training.get("sampler") is None)
    options["distributed"] = distributed
    train: stoker.Loader[Any] = stoker.Loader(
        training, batch_size, transform=train_ops, seed=seed, **options, **only_training
    )
    val: stoker.Loader[Any] = stoker.Loader(
        held_out,
        train.batch_size if val_batch_size is None else val_batch_size,
        shuffle_val,
        transform=val_ops,
        seed=None if seed is None else seed + 1,  # Or both would augment alike.
        **options,
    )
    return train, val, len(training.classes)


def _check_arguments(mode: str, test_dir: Path | None, options: dict[str, Any]) -> None:
    if mode not in ("eval", "search"):
        raise ValueError(f"mode must be 'eval' or 'search', not {mode!r}")
    if mode == "search" and test_dir is not None:
        raise ValueError("mode='search' validates on training data, so test_dir would not be used")
    for name in options.keys() & _DECIDED_HERE:
        raise TypeError(f"get_loaders takes no {name}; see its {_DECIDED_HERE[name]}=")


def _open_splits(
    data: Path, mode: str, test_dir: Path | None, options: dict[str, Any]
) -> dict[str, Any]:
    train = _training_set(data, options, may_be_whole=mode == "search" or test_dir is not None)
    if mode == "search":
        return {"train": train}
    if test_dir is None:
        name, held_out = "val", _own_validation_set(data, train, options)
    else:
        name, held_out = "test", _other_validation_set(test_dir, train, options)
    if options.get("classes") is None:
        _compare_classes(train, held_out)
    return {"train": train, name: held_out}


def _training_set(data: Path, options: dict[str, Any], may_be_whole: bool) -> Any:
    """Opens the training split. With `may_be_whole`, data that is not split is all of it."""
    source = _first_split(data, ["train"], options, may_be_whole)
    if source is None:
        raise stoker.DataError(
            f"{_named(data)} has no training split; give the folder that holds train/ and val/, "
            "or pass test_dir=, or mode='search' to hold a part out"
        )
    return source


def _own_validation_set(data: Path, training: Any, options: dict[str, Any]) -> Any:
    source = _first_split(data, _HELD_OUT, _with_classes(options, training), may_be_whole=False)
    if source is None:
        raise stoker.DataError(
            f"{_named(data)} has no validation or test split; "
            "pass test_dir=, or mode='search' to hold a part out"
        )
    return source


def _other_validation_set(path: Path, training: Any, options: dict[str, Any]) -> Any:
    """Opens `test_dir`. If training has named classes, a folder's number is its label."""
    shared = {
        name: options[name]
        for name in options.keys() & {"storage_options", "classes", "value_range"}
    }
    found = _own_classes(path, shared | {"classes": None})
    if found and all(map(str.isdecimal, found)) and not any(map(str.isdecimal, training.classes)):
        names = {int(name): name for name in found}
        shared["classes"] = [names.get(label, str(label)) for label in range(len(training.classes))]
    source = _first_split(path, _HELD_OUT, _with_classes(shared, training), may_be_whole=True)
    if _identity(source) == _identity(training):
        raise ValueError(f"test_dir is the training data itself: {_named(path)}")
    source.classes = training.classes
    return source


def _own_classes(path: Path, options: dict[str, Any]) -> list[str]:
    """Returns the class names of test data. An error is left to the opening that follows."""
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        for more in ({}, {"numbered": True}):
            with contextlib.suppress(ChoiceNeeded, TypeError):
                return _classes(_first_split(path, _HELD_OUT, options | more, may_be_whole=True))
    return []


def _compare_classes(training: Any, validation: Any) -> None:
    """Raises if validation has a class that training lacks, and warns of those that it lacks."""
    if not isinstance(training, Stored) or not isinstance(validation, Stored):
        return
    names = _classes(training)
    if not (present := _labels_in(validation, range(len(validation)))):
        return
    # Classes that training lacks have the highest labels, and its own last ones tend to come last.
    highest = -1
    for end in range(len(training), 0, -_LABELS_AT_ONCE):
        labels = _labels_in(training, range(max(0, end - _LABELS_AT_ONCE), end))
        if not labels or (highest := max(highest, *labels)) >= max(present):
            break
    else:
        raise ChoiceNeeded(
            f"{printable(validation.root)} has classes that the training split lacks: "
            f"{some_of(names[label] for label in sorted(present) if label > highest)}; "
            "pass classes= if that is meant"
        )
    absent = [name for label, name in enumerate(names) if label not in present]
    warn_of(validation.root, "classes have no images", absent)


def _labels_in(source: Stored, rows: Sequence[int]) -> set[int]:
    return {target for target in source.listing(rows)[1] if type(target) is int}


def _search_parts(training: Any, portion: float, seed: int) -> list[Any]:
    count = math.floor(portion * len(training)) if 0 < portion < 1 else 0
    if not 0 < count < len(training):
        raise ValueError(
            f"train_portion must be between 0 and 1, and leave each part some of the "
            f"{len(training):,} samples; not {portion!r}"
        )
    return stoker.split(training, [count, len(training) - count], seed)


def _pack_folder(folder: Path, *inputs: Path | None) -> str:
    if not isinstance(folder, str | os.PathLike):
        raise TypeError(f"pack must be the folder to keep the packs in, not {folder!r}")
    path = os.path.expanduser(folder)
    for data in filter(None, inputs):
        root = os.path.realpath(os.path.expanduser(data))
        if os.path.commonpath([root, os.path.realpath(path)]) == root:
            raise ValueError(f"pack={_named(folder)} is inside the data; choose a folder elsewhere")
    return path


def _first_split(
    path: Path, names: Sequence[str], options: dict[str, Any], may_be_whole: bool
) -> Any:
    """Opens the first of these splits that exists, or the whole data if allowed, or none."""
    for name in names:
        try:
            source = stoker.open(path, split=name, **options)
        except NoSuchSplit:  # Any other error must not let `test` take the place of `val`.
            continue
        except TypeError as error:
            if "no option 'split'" in str(error):
                continue
            raise
        # A folder that holds images directly may be a class: "train" is also a vehicle.
        if may_be_whole and not _classes(source):
            whole = _whole_or_none(path, options)
            return whole if len(_classes(whole)) > 1 else _labelled(source, path)
        return _labelled(source, path)
    return _labelled(stoker.open(path, **options), path) if may_be_whole else None


def _whole_or_none(path: Path, options: dict[str, Any]) -> Any:
    try:
        return stoker.open(path, **options)
    except stoker.DataError:
        return None


def _labelled(source: Any, path: Path) -> Any:
    if not _classes(source):
        raise stoker.DataError(
            f"{_named(getattr(source, 'root', path))} has no classes; "
            "put its images in a folder for each class, or list them with their labels"
        )
    return source


def _with_classes(options: dict[str, Any], training: Any) -> dict[str, Any]:
    """Adds the class map. The user's may give names one label, which `.classes` cannot show."""
    others = {name: value for name, value in options.items() if name != "numbered"}
    return others | {"classes": options.get("classes") or training.classes}


def _classes(source: Any) -> list[str]:
    return getattr(source, "classes", None) or []


def _identity(source: Any) -> tuple[str, bytes, int]:
    """Identifies a split by its first sample, since the splits of an archive share a root."""
    image, _, name = source.record(0)
    return os.path.realpath(name or getattr(source, "root", "")), bytes(image), len(source)


def _named(path: Path) -> str:
    return repr(shown(str(path)))

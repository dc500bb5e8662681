"""`get_loaders`: from a path to a training and a validation loader."""

import inspect
import os
from typing import Any, Literal

import stoker
from stoker._extras import parts
from stoker._extras.fitting import Recipe, transforms_for
from stoker._extras.parts import Path
from stoker._extras.presets import PerChannel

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
) -> tuple[stoker.Loader, stoker.Loader, int]:
    """A shuffled training loader, a validation loader, and the number of classes.

    Args:
        data: A path or a URL with a training split, and a validation or else a test split.
        recipe: One of `NAMES`, or a list of ops. By default "cifar" for CIFAR, else "imagenet".
        mode: "eval" validates on the data's own split, or on `test_dir`. "search" trains on
            `train_portion` of the training split, and validates on the rest.
        resolution, resize, mean, std, cutout: As for `preset`. CIFAR keeps its size and has its
            own statistics, under every recipe.
        val_recipe: A name, whose evaluation transform is used, or a list. By default `recipe`.
        augment_val, shuffle_val: Validation is then transformed, or shuffled, as training is.
        download: Fetches CIFAR into a folder named cifar10 or cifar100, or as `format` says.
        pack: A folder outside the data. The splits are packed there on first use, and read there.
        seed: Of the loaders, and of the search's split, for which None means 0.
        options: Those of `stoker.Loader` go to both loaders, but `shuffle`, `drop_last`, `repeats`,
            `sampler` and `mix` only to training. The rest, such as `format` and `classes`, go to
            `stoker.open`.
    """
    _check_wishes(mode, test_dir, options)
    folder = None if pack is None else parts.pack_folder(pack, data, test_dir)
    opening = {name: options.pop(name) for name in list(options) if name not in _OF_LOADER}
    sources = _open_splits(data, mode, test_dir, opening | ({"download": True} if download else {}))

    given = {"resolution": resolution, "resize": resize, "mean": mean, "std": std, "cutout": cutout}
    settings = {name: value for name, value in given.items() if value is not None}
    train_ops, val_ops = transforms_for(sources["train"], recipe, val_recipe, augment_val, settings)

    if folder:
        sources = {k: stoker.pack(v, os.path.join(folder, f"{k}.lmdb")) for k, v in sources.items()}
    if mode == "search":
        training, held_out = parts.search_parts(sources["train"], train_portion, seed or 0)
    else:
        training, held_out = sources.values()
    only_training = {name: options.pop(name) for name in _OF_TRAINING if name in options}
    only_training.setdefault("shuffle", only_training.get("sampler") is None)
    options["distributed"] = distributed
    train = stoker.Loader(
        training, batch_size, transform=train_ops, seed=seed, **options, **only_training
    )
    val = stoker.Loader(
        held_out,
        train.batch_size if val_batch_size is None else val_batch_size,
        shuffle_val,
        transform=val_ops,
        seed=None if seed is None else seed + 1,  # Or the two would make the same draws.
        **options,
    )
    return train, val, len(training.classes)


def _check_wishes(mode: str, test_dir: Path | None, options: dict[str, Any]) -> None:
    if mode not in ("eval", "search"):
        raise ValueError(f"mode must be 'eval' or 'search', not {mode!r}")
    if mode == "search" and test_dir is not None:
        raise ValueError("mode='search' validates on training data, so test_dir would not be used")
    for name in options.keys() & _DECIDED_HERE:
        raise TypeError(f"get_loaders takes no {name}; see its {_DECIDED_HERE[name]}=")


def _open_splits(
    data: Path, mode: str, test_dir: Path | None, options: dict[str, Any]
) -> dict[str, Any]:
    train = parts.training_set(data, options, may_be_whole=mode == "search" or test_dir is not None)
    if mode == "search":
        return {"train": train}
    if test_dir is not None:
        return {"train": train, "test": parts.other_validation_set(test_dir, train, options)}
    return {"train": train, "val": parts.own_validation_set(data, train, options)}

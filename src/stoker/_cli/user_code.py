"""Finds the user's own dataset or transform, which the command line names as `module:name`."""

import ast
import difflib
import importlib
import inspect
import os
import sys
import traceback
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple

from torch.utils.data import DataLoader, IterableDataset, Subset

import stoker
from stoker._base.errors import some_of
from stoker._cli.data import REFERENCE
from stoker._sources.source import is_source
from stoker._sources.subsets import has_own
from stoker._transforms.plan.steps import flatten


class UserData(NamedTuple):
    """A dataset, with the settings of the DataLoader that held it, if one did."""

    title: str
    dataset: Any
    batch_size: int | None = None
    collate_fn: Callable[[Any], Any] | None = None
    worker_init_fn: Callable[[int], None] | None = None


class IsTransform(TypeError):
    """A transform has been named in the place of the data."""


def user_data(reference: str, transform: str | None) -> UserData:
    """Returns the dataset that a reference names or makes, with any transform that is named."""
    found = _resolved(reference, _needs_calling)
    data = UserData(reference, found)
    if isinstance(found, DataLoader | stoker.Loader):
        is_batched = found.batch_sampler is not None
        collate_fn = found.collate_fn if is_batched else None
        data = UserData(
            reference, found.dataset, found.batch_size, collate_fn, found.worker_init_fn
        )
    if not _is_dataset(data.dataset):
        fault = f"{reference} gives {_kind(data.dataset)}, and not a dataset"
        if callable(data.dataset) and transform is None:
            raise IsTransform(f"{fault}; give the data's path, and --transform {reference}")
        raise TypeError(fault)
    if not isinstance(data.dataset, IterableDataset):
        if len(data.dataset) == 0:
            raise ValueError(f"{reference} has no samples")
        if not hasattr(data.dataset, "__getitem__"):  # DataLoader cannot read a bare Source.
            data = data._replace(dataset=stoker.repeat(data.dataset, len(data.dataset)))
    return data if transform is None else _with_transform(data, transform)


def user_transform(reference: str) -> Any:
    """Returns the transform that a reference names or makes."""
    found = _resolved(reference, lambda value: inspect.isclass(value) or _takes_nothing(value))
    if not all(map(callable, found if isinstance(found, list | tuple) else [found])):
        raise TypeError(f"{reference} gives {_kind(found)}, and not a transform")
    return found


def user_steps(reference: str) -> list[Any]:
    """Returns a transform as steps that a source can be given, under either loader."""
    return [*flatten(user_transform(reference))]


def check_is_no_transform(image: Any, reference: str) -> None:
    """Raises if a function that makes a transform has been taken for one, and given an image."""
    if callable(image):
        raise TypeError(
            f"{reference} returns {_kind(image)} for an image; if it makes the transform, "
            f"give its arguments: '{reference}(...)'"
        )


def _with_transform(data: UserData, reference: str) -> UserData:
    holder = data.dataset
    while isinstance(holder, Subset):
        holder = holder.dataset
    if has_own(holder, "transform") or "transform" in getattr(holder, "__dict__", ()):
        holder.transform = user_transform(reference)
        return data
    if isinstance(holder, IterableDataset):
        raise ValueError(f"{data.title} has no `transform` for --transform to replace")
    dataset: Any = stoker.repeat(data.dataset, len(data.dataset))
    dataset.transform = user_steps(reference)
    return data._replace(dataset=dataset)


def _is_dataset(value: Any) -> bool:
    if isinstance(value, IterableDataset) or is_source(value):
        return True
    if isinstance(value, str | bytes | tuple | dict):  # Such as a pair of datasets.
        return False
    return hasattr(value, "__len__") and hasattr(value, "__getitem__") and not callable(value)


def _needs_calling(value: Any) -> bool:
    return inspect.isclass(value) or inspect.isroutine(value) or _takes_nothing(value)


def _takes_nothing(value: Any) -> bool:
    """Whether it is a function, or a partial one, that can be called with no arguments."""
    is_function = inspect.isroutine(inspect.unwrap(getattr(value, "func", value)))
    return is_function and not _mismatch(value, (), {})


def _mismatch(function: Any, args: Any, kwargs: dict[str, Any]) -> str:
    """Returns why a function cannot be called with these arguments, or "" if it can."""
    try:
        inspect.signature(function).bind(*args, **kwargs)
    except (TypeError, ValueError) as error:
        return str(error)
    return ""


def _resolved(reference: str, is_factory: Callable[[Any], bool]) -> Any:
    if not (match := REFERENCE.fullmatch(reference)):
        raise ValueError(f"expected module:name, such as train:augment, not {reference!r}")
    args, kwargs = _literal_arguments(reference, match["arguments"] or "()")
    value = _imported(match["module"], reference)
    for name in match["name"].split("."):
        value = _attribute(value, name, reference)
    if not (match["arguments"] or is_factory(value)):
        return value
    if why := _mismatch(value, args, kwargs):
        example = f"'{match['module']}:{match['name']}(\"data\", size=224)'"
        raise TypeError(f"cannot call {reference}: {why}; arguments are given as in {example}")
    with _running(reference, match["module"]):
        return value(*args, **kwargs)


def _literal_arguments(reference: str, text: str) -> tuple[list[Any], dict[str, Any]]:
    try:
        call: Any = ast.parse(f"call{text}", mode="eval").body
        named = {each.arg: ast.literal_eval(each.value) for each in call.keywords}
        return [*map(ast.literal_eval, call.args)], named
    except (SyntaxError, ValueError, AttributeError):
        raise ValueError(
            f'{reference}: the arguments must be literals, such as 224, True or "data" in quotes'
        ) from None


def _imported(module: str, reference: str) -> Any:
    """Imports a module from the current folder, or a file from its own as Python runs a script."""
    folder, name = os.getcwd(), module
    if module.endswith(".py"):
        folder, name = os.path.split(os.path.abspath(os.path.expanduser(module[:-3])))
    sys.path[:0] = [folder, os.getcwd()]
    importlib.invalidate_caches()
    own = os.path.join(folder, f"{name}.py")
    with _running(reference, module):
        try:
            imported = importlib.import_module(name)
        except ModuleNotFoundError as error:
            if not f"{name}.".startswith(f"{error.name}."):
                raise
            imported = None
    if imported is None:
        modules = [file[:-3] for file in os.listdir() if file.endswith(".py")]
        raise ImportError(
            f"{reference}: found nothing at that path, and no module {name!r} in {folder} or "
            f"among the installed ones{_suggestion(name, modules)}"
        )
    found = getattr(imported, "__file__", None) or os.devnull
    is_package = hasattr(imported, "__path__") and found.startswith(own[:-3])
    if os.path.isfile(own) and not is_package and not os.path.samefile(own, found):
        raise ImportError(f"{own} has the name of a module that is already in use; rename it")
    return imported


def _attribute(holder: Any, name: str, reference: str) -> Any:
    if hasattr(holder, name):
        return getattr(holder, name)
    names = [each for each in dir(holder) if not each.startswith("_")]
    own = [each for each in names if not inspect.ismodule(getattr(holder, each, None))]
    hint = _suggestion(name, own) or f"; there are {some_of(own)}" * bool(own)
    raise ImportError(f"{reference}: found nothing called {name!r}{hint}")


def _suggestion(typed: str, names: list[str]) -> str:
    return "".join(f"; did you mean {n}?" for n in difflib.get_close_matches(typed, names, 1))


@contextmanager
def _running(reference: str, script: str) -> Iterator[None]:
    """Runs the user's code with no command line to parse, and says where it fails."""
    arguments, sys.argv = sys.argv, [script]
    try:
        yield
    except SystemExit:
        raise RuntimeError(
            f"{reference} ended the program; "
            "put a script's own work under `if __name__ == '__main__':`"
        ) from None
    except Exception as error:
        frames = traceback.extract_tb(error.__traceback__)
        own = [frame for frame in frames if _is_users(frame.filename)]
        place = f" at {own[-1].filename}:{own[-1].lineno}" if own else ""
        raise RuntimeError(f"{reference} failed{place}: {type(error).__name__}: {error}") from error
    finally:
        sys.argv = arguments


def _is_users(file: str) -> bool:
    libraries = (sys.prefix, sys.base_prefix, os.path.dirname(stoker.__file__))
    return not file.startswith(("<", *(os.path.join(folder, "") for folder in libraries)))


def _kind(value: Any) -> str:
    return f"a value of type {type(value).__name__}"

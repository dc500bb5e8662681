"""Checks that stoker makes the batches that DataLoader makes, as far as a dataset allows."""

import itertools
import pickle
import random
from collections.abc import Callable, Iterable, Iterator
from typing import Any, Literal, NamedTuple

import numpy as np
import torch
from PIL import Image
from torch.utils.data import DataLoader, IterableDataset

import stoker
from stoker._cli.report import counted
from stoker._engine.device.nesting import fields_of

_Batches = list[dict[str, Any]]  # For each batch, its arrays and plain values by their places.


class Agreement(NamedTuple):
    # "batches" are compared with DataLoader's. For a random dataset, "pixels" are compared with
    # Pillow's for the same random numbers. Failing that, there are only the images' "types".
    compared: Literal["batches", "pixels", "types"]
    batches: int
    difference: str  # the first one, or "" if there is none

    def summary(self) -> str:
        batches = counted(self.batches, "batch", "batches")
        if self.difference:
            peer = "Pillow's" if self.compared == "pixels" else "DataLoader's"
            return f"they differ from {peer}: {self.difference}."
        if self.compared == "batches":
            return f"identical to DataLoader's, in the {batches} compared."
        start = "the samples are random, so the two loaders' batches cannot be equal."
        if self.compared == "types":
            return f"{start} Only the type of the images was compared, and it agrees."
        return (
            f"{start} When your code draws the random numbers, stoker's pixels "
            f"are identical to Pillow's, in the {batches} compared."
        )


class _InPython:
    """Hides what a dataset is, so that the loader runs its code and translates none of it."""

    def __init__(self, dataset: Any) -> None:
        self._dataset = dataset

    def __len__(self) -> int:
        return len(self._dataset)

    def __getitem__(self, index: int) -> Any:
        return self._dataset[index]


def agreement(
    dataset: Any,
    dataloader: Callable[..., DataLoader[Any]],
    loader: Callable[..., stoker.Loader[Any]],
    count: int,
) -> Agreement:
    """Compares the first `count` batches. The functions make loaders that do not shuffle."""

    def load(**changes: Any) -> tuple[_Batches, bool]:
        """Returns stoker's batches, and whether the core worked for the user's code."""
        with loader(**changes) as made:
            batches, stats = _taken(made, count), made.stats()
        return batches, bool(stats.lazy_opened or stats.opencv_decoded)

    ours, _ = load()
    before = _random_state()
    theirs = _taken(dataloader(), count)
    if _random_state() == before and not _difference(theirs, _taken(dataloader(), count)):
        return Agreement("batches", len(theirs), _difference(theirs, ours))
    if difference := _difference(_types(theirs), _types(ours)):
        return Agreement("types", len(theirs), difference)
    hidden = dataset if isinstance(dataset, IterableDataset) else _InPython(dataset)
    lazy, used_the_core = load(dataset=hidden, num_workers=0)
    if used_the_core:
        plain, again = (load(dataset=hidden, num_workers=0, lazy_images=False)[0] for _ in range(2))
        if not _difference(plain, again):  # Otherwise no seed decides its samples.
            return Agreement("pixels", len(plain), _difference(plain, lazy))
    return Agreement("types", len(theirs), "")


def _random_state() -> bytes:
    return pickle.dumps((random.getstate(), np.random.get_state(), torch.get_rng_state().tolist()))


def _taken(loader: Iterable[Any], count: int) -> _Batches:
    return [dict(_values(batch, "batch")) for batch in itertools.islice(loader, count)]


def _values(value: Any, place: str) -> Iterator[tuple[str, Any]]:
    if isinstance(value, Image.Image | np.ndarray | np.generic):
        yield place, np.array(value)
    elif isinstance(value, torch.Tensor):
        yield place, value.detach().as_subclass(torch.Tensor).to_dense().clone()
    elif value is None or isinstance(value, str | bytes | int | float):
        yield place, value
    else:
        is_sequence = isinstance(value, list | tuple)
        parts = dict(enumerate(value)) if is_sequence else fields_of(value)
        for key, part in (getattr(value, "__dict__", {}) if parts is None else parts).items():
            yield from _values(part, f"{place}[{key!r}]")


def _types(batches: _Batches) -> _Batches:
    """Keeps what chance does not change: the type of the first array, usually the images."""
    values = (value for batch in batches for value in batch.values())
    first = next((value for value in values if isinstance(value, torch.Tensor | np.ndarray)), None)
    return [{"the first array": first if first is None else f"{first.ndim}-D {first.dtype}"}]


def _difference(expected: _Batches, found: _Batches) -> str:
    if len(expected) != len(found):
        return f"there are {len(found)} batches, and not {len(expected)}"
    for theirs, ours in zip(expected, found, strict=True):
        if theirs.keys() != ours.keys():
            return f"only one has {min(theirs.keys() ^ ours.keys())}"
        for place, value in theirs.items():
            if how := _unequal(value, ours[place]):
                return f"{place} {how}"
    return ""


def _unequal(expected: Any, found: Any) -> str:
    if _form(expected) != _form(found):
        return f"is {_form(found)}, and not {_form(expected)}"
    same = (expected == found) | ((expected != expected) & (found != found))  # NaN equals NaN.
    if same if isinstance(same, bool) else same.all():
        return ""
    if isinstance(expected, torch.Tensor):
        return f"is off by up to {(expected.double() - found.double()).abs().max():.3g}"
    return (
        "has other values"
        if isinstance(expected, np.ndarray)
        else f"is {found!r}, and not {expected!r}"
    )


def _form(value: Any) -> str:
    is_array = isinstance(value, torch.Tensor | np.ndarray)
    return f"{[*value.shape]} of {value.dtype}" if is_array else "a plain value"

"""Class maps: the class names of a dataset, and the label that each name gets.

All splits of a dataset get the same labels and the same `.classes`. That holds under `split=`, and
also when you open `train/` and `val/`, or `train.tar` and `val.tar`, one after the other, since
stoker looks beside the path for names that differ only in the split's word. A list such as
`val.csv` also goes with `train.tsv`, or with the class folders in `train/`. Opening `val.tar`
therefore scans `train.tar` once. Pass `classes=train.classes` to avoid that, or where your
credentials do not reach the other split, as with a signed URL.

The training split's classes come first, sorted as by torchvision, and classes that only other
splits have come after them. Without a training split, all names are sorted together. A split is
refused if it has no class in common with the training split, or spells a class differently, as in
`Cat` and `cat`.

`classes=["cat", "dog"]` gives the names in the order of their labels, and a class that is not in
the list is an error. `classes={"cat": 0, "kitten": 0}` gives the label of each name. Where a format
stores labels as bare numbers, `.classes` has those numbers as text, and `classes=` only names them.
"""

import contextlib
import operator
import unicodedata
from collections import Counter
from collections.abc import Callable, Iterable, Mapping, Sequence
from functools import cached_property
from typing import Any, TypeVar

import numpy as np
from numpy.typing import NDArray

from stoker._base.errors import (
    ChoiceNeeded,
    DataError,
    NoImagesError,
    printable,
    some_of,
    transient_error,
)
from stoker._sources.containers.container import Container
from stoker._sources.splits import Splits, T, kind_in

# Names in the order of their labels, or a dict from names to labels.
Classes = Sequence[str] | Mapping[str, int]
Labels = NDArray[np.int64]
_Item = TypeVar("_Item")

# Larger numbers are dates or ids, and a list of that many names would fill the memory.
MAX_LABEL = 1 << 22


def shared(
    place: object,
    names: Iterable[str],
    splits: Splits[T],
    names_in: Callable[[T], Iterable[str]],
    *,
    keep_order: bool = False,
) -> list[str]:
    """Returns the class names of all splits, in the order of their labels.

    The training split's classes come first, so its labels never depend on another split. Classes
    that only other splits have follow. Without a training split, all names are sorted together.

    Args:
        names: The classes of the split that is being opened.
        names_in: Reads the classes of one of `splits.others`.
        keep_order: The format stores its classes in the order of their labels, so do not sort them.
    """
    found = read_others(place, splits, lambda other: list(dict.fromkeys(names_in(other))))
    own = found[splits.own] = list(dict.fromkeys(names))
    found = {split: found[split] for split in in_order(found) if found[split]}
    training = next((split for split in found if kind_in(split) == "train"), None)
    first = own if training is None else found[training]
    if training is not None and own:
        _check_same_classes(place, own, training, first)
    # A split that has no class in common with the rest, as in Kaggle's test/unknown/, adds none.
    related = [each for each in found.values() if not own or not set(each).isdisjoint(first)]
    every = list(dict.fromkeys(name for each in related for name in each))
    # Another split's misspelling must not become a class, or `classes=` would accept it there.
    exact, spellings = {*first, *own}, set(map(_spelling, first))
    every = [name for name in every if name in exact or _spelling(name) not in spellings]
    if keep_order:
        return every
    trained = set() if training is None else set(first)
    return sorted(every, key=lambda name: (name not in trained, name))


def numbers_of_all(
    place: object, labels: Labels, splits: Splits[T], labels_in: Callable[[T], Labels]
) -> list[str]:
    """Names the classes of a format that stores only numbers, up to the highest of any split.

    No label depends on this, so a split that cannot be read is skipped.
    """
    every = [labels]
    for other in splits.others.values():
        with contextlib.suppress(DataError):
            every.append(labels_in(other))
    return with_classes(place, np.concatenate(every), [], None)[1]


class LazyClassesContainer(Container):
    """A container whose class names take long to find, and are found when first asked for."""

    def __init__(self, *arguments: Any, find_classes: Callable[[], list[str]], **options: Any):
        super().__init__(*arguments, **options)
        self._find_classes = find_classes
        del self.classes

    @cached_property
    def classes(self) -> list[str]:  # type: ignore[override]
        return self._find_classes()

    def __repr__(self) -> str:
        return f"{type(self).__name__}({self.root!r}, {len(self)} images)"


def in_order(splits: Iterable[str]) -> list[str]:
    """Sorts the names of splits, with the training split first."""
    return sorted(splits, key=lambda split: (kind_in(split) != "train", len(split), split))


def read_others(
    place: object, splits: Splits[T], read: Callable[[T], list[_Item]]
) -> dict[str, list[_Item]]:
    """Reads the classes of the other splits. Only the training split has to be readable."""
    found = {}
    for split, other in splits.others.items():
        try:
            found[split] = read(other)
        except DataError as error:
            is_needed = kind_in(split) == "train" and kind_in(splits.own) != "train"
            if transient_error(error):
                raise
            if is_needed and not isinstance(error, NoImagesError):
                raise ChoiceNeeded(
                    f"{printable(place)} takes its labels from the classes of {printable(split)}, "
                    f"which cannot be read; pass classes= to name them yourself ({error})"
                ) from error
    return found


def _check_same_classes(place: object, own: list[str], split: str, trained: list[str]) -> None:
    """Raises if the training split seems to have the same classes under other names."""
    new = sorted(set(own) - set(trained))
    by_spelling = {_spelling(name): name for name in set(trained) - set(own)}
    if respelt := [name for name in new if _spelling(name) in by_spelling]:
        raise ChoiceNeeded(
            f"{printable(place)} has the class {respelt[0]!r} where {printable(split)} has "
            f"{by_spelling[_spelling(respelt[0])]!r}; rename one, or pass classes= a dict that "
            "gives both their label"
        )
    if len(new) == len(own):
        raise ChoiceNeeded(
            f"{printable(place)} has no class in common with {printable(split)}: it has "
            f"{some_of(new)}, and that has {some_of(trained)}; pass classes= to give its labels"
        )


def _spelling(name: str) -> str:
    """Returns the name without differences of case, Unicode form, separators or leading zeros."""
    plain = "".join(unicodedata.normalize("NFKC", name).casefold().replace("_", " ").split())
    return plain.lstrip("0") if plain.isdecimal() else plain


def labels_for(
    place: object, found: Sequence[str], classes: Classes
) -> tuple[list[str], list[int]]:
    """Returns the names of all labels under a class map, and the label of each name in `found`."""
    wanted = as_map(classes)
    if unknown := [name for name in found if name not in wanted]:
        missing = sorted(wanted.keys() - set(found))
        also = f"; and {len(missing)} of those are not here: {some_of(missing)}" if missing else ""
        raise ChoiceNeeded(
            f"{printable(place)}: {len(unknown)} classes are not in classes=: "
            f"{some_of(unknown)}{also}"
        )
    return names_of(wanted), [wanted[name] for name in found]


def with_classes(
    place: object, labels: Labels, own: Sequence[str], classes: Classes | None
) -> tuple[Labels, list[str]]:
    """Applies a class map to labels that are stored as numbers, and returns both.

    `own` has the names that the format stores for those numbers. If it stores none, the labels stay
    as they are, and `classes` only names them.
    """
    highest = int(labels.max(initial=-1))
    if classes is None and not own:
        return labels, list(map(str, range(highest + 1 if highest < MAX_LABEL else 0)))
    # A list may repeat a name here, as ImageNet's does with "crane", since nothing is looked up.
    asked = list(own) if classes is None else as_list(classes)
    if highest >= (count := len(own or asked)):
        raise ChoiceNeeded(
            f"{printable(place)}: sample {labels.argmax()} has label {highest}, "
            f"but there are only {count} classes"
        )
    if classes is None or not own or asked[: len(own)] == list(own):
        return labels, asked
    present = np.unique(labels[labels >= 0])
    names, theirs = labels_for(place, [own[label] for label in present], classes)
    table = np.full(len(own) + 1, -1)
    table[present] = theirs
    return table[np.maximum(labels, -1)], names


def as_map(classes: Classes) -> dict[str, int]:
    """Checks the user's `classes=`, and returns it as a dict from names to labels."""
    if isinstance(classes, Mapping):
        wanted = {str(name): operator.index(label) for name, label in classes.items()}
        if outside := [label for label in wanted.values() if not 0 <= label < MAX_LABEL]:
            raise ValueError(f"a label must be from 0 to {MAX_LABEL - 1:,}, not {outside[0]}")
        return wanted
    names = as_list(classes)
    if twice := [name for name, count in Counter(names).items() if count > 1]:
        raise ValueError(f"classes= has these more than once: {some_of(twice)}")
    return {name: label for label, name in enumerate(names)}


def names_of(labels: Mapping[str, int]) -> list[str]:
    """Lists the names by label. A label that has no name is named by its number."""
    named = {label: name for name, label in reversed(list(labels.items()))}
    return [named.get(label, str(label)) for label in range(max(named, default=-1) + 1)]


def as_list(classes: Classes) -> list[str]:
    if isinstance(classes, Mapping):
        return names_of(as_map(classes))
    if isinstance(classes, str | bytes | set | frozenset):
        raise TypeError(f"classes must be a list of names, or a dict of labels, not {classes!r}")
    return list(map(str, classes))

"""Class names, and the labels that go with them."""

import operator
import warnings
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence

import numpy as np
from numpy.typing import NDArray

from stoker._base.errors import ChoiceNeeded, printable, some_of, warn_of

# Names in the order of their labels, or a map from names to labels.
Classes = Sequence[str] | Mapping[str, int]
Labels = NDArray[np.int64]

# Larger numbers are dates or ids, and a list of that many names would fill the memory.
_MAX_LABEL = 1 << 22


def labels_for(
    place: object, found: Sequence[str], classes: Classes
) -> tuple[list[str], list[int]]:
    """The names of all labels under the user's map, and the label of each name that was found."""
    wanted = as_map(classes)
    missing = sorted(wanted.keys() - set(found))
    if unknown := [name for name in found if name not in wanted]:
        also = f"; and {len(missing)} of those are not here: {some_of(missing)}" if missing else ""
        raise ChoiceNeeded(
            f"{printable(place)}: {len(unknown)} classes are not in classes=: "
            f"{some_of(unknown)}{also}"
        )
    warn_of(place, "classes have no images", missing)
    return _names(wanted), [wanted[name] for name in found]


def labels_of_folders(
    place: object, folders: list[str], numbered: bool | None
) -> tuple[list[str], list[int]]:
    """Without a map. `folders` are sorted as strings, which is torchvision's order."""
    others = [name for name in folders if not (name.isascii() and name.isdigit())]
    if numbered and others:
        raise ChoiceNeeded(f"{printable(place)}: these folders are no numbers: {some_of(others)}")
    if numbered:
        numbers = {name: int(name) for name in folders}
        return _names(as_map(numbers)), list(numbers.values())
    if numbered is None and not others and len(folders) > 1:
        for label, name in enumerate(folders):
            if int(name) != label:
                warnings.warn(
                    f"{printable(place)}: the folders are numbered, but are sorted as text, as by "
                    f"torchvision, so folder {name} has label {label}; pass numbered=True to make "
                    "the number the label, or numbered=False to keep this",
                    stacklevel=2,
                )
                break
    return folders, list(range(len(folders)))


def with_classes(
    place: object, labels: Labels, own: Sequence[str], classes: Classes | None
) -> tuple[Labels, list[str]]:
    """For a format that stores labels as numbers, and perhaps its `own` names for them."""
    highest = int(labels.max(initial=-1))
    if classes is None and not own:
        return labels, list(map(str, range(highest + 1 if highest < _MAX_LABEL else 0)))
    count = len(own or _names(as_map(classes or [])))
    if highest >= count:
        raise ChoiceNeeded(
            f"{printable(place)}: sample {labels.argmax()} has label {highest}, "
            f"but there are only {count} classes"
        )
    if classes is None:
        return labels, list(own)
    if not own:
        return labels, _names(as_map(classes))
    present = np.unique(labels[labels >= 0])
    names, theirs = labels_for(place, [own[label] for label in present], classes)
    table = np.full(len(own) + 1, -1)
    table[present] = theirs
    return table[np.maximum(labels, -1)], names


def from_names(
    place: object, names: Iterable[str | None], classes: Classes | None
) -> tuple[Labels, list[str]]:
    """For a format that stores each sample's class by name. None is no class."""
    names = list(names)
    own = sorted({name for name in names if name is not None})
    numbers: dict[str | None, int] = {None: -1} | {name: i for i, name in enumerate(own)}
    return with_classes(place, np.array([numbers[n] for n in names], np.int64), own, classes)


def as_map(classes: Classes) -> dict[str, int]:
    if isinstance(classes, Mapping):
        wanted = {str(name): operator.index(label) for name, label in classes.items()}
        if outside := [label for label in wanted.values() if not 0 <= label < _MAX_LABEL]:
            raise ValueError(f"a label must be from 0 to {_MAX_LABEL - 1:,}, not {outside[0]}")
        return wanted
    if isinstance(classes, str | bytes | set | frozenset):
        raise TypeError(f"classes must be a list of names, or a dict of labels, not {classes!r}")
    names = list(map(str, classes))
    if twice := [name for name, count in Counter(names).items() if count > 1]:
        raise ValueError(f"classes= has these more than once: {some_of(twice)}")
    return {name: label for label, name in enumerate(names)}


def _names(wanted: dict[str, int]) -> list[str]:
    """A label that has no name goes by its number."""
    named = {label: name for name, label in reversed(wanted.items())}
    return [named.get(label, str(label)) for label in range(max(named, default=-1) + 1)]

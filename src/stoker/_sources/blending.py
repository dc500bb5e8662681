"""Weighted mixtures of datasets."""

import math
import operator
import os
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from itertools import combinations
from typing import Any, NamedTuple

import numpy as np
from torch.utils.data import ConcatDataset, Dataset, IterableDataset, Subset

from stoker._base.errors import printable
from stoker._base.seeding import seeded
from stoker._base.shares import Shares, apportioned
from stoker._sources import opening
from stoker._sources.source import is_source, own_transform, with_own_transforms
from stoker._sources.subsets import Derived, Repeated
from stoker._sources.tables.features import class_names
from stoker._sources.tables.frames import is_frame
from stoker._sources.tables.hugging_face import RowKeys, is_dataset
from stoker._sources.unwrapping import unwrap_dataset


class Blend(Dataset[Any]):
    """What `stoker.blend` returns. Indexing it gives the first epoch of an unshuffled loader."""

    transform: Callable[[Any], Any] | None = None
    target_transform: Callable[[Any], Any] | None = None

    def __init__(self, datasets: list[Any], counts: tuple[int, ...]) -> None:
        self.datasets = datasets
        self.counts = counts
        self.classes = _shared_classes(datasets)
        parts = (part.shares if isinstance(part, Blend) else len(part) for part in datasets)
        self.shares: Shares = Shares(tuple(parts), counts)

    def __len__(self) -> int:
        return self.shares.length

    def __getitem__(self, index: int) -> Any:
        (found,) = self.shares.at(range(len(self))[index], np.zeros(1, np.int64), None)
        return self.joined()[int(found)]

    def __repr__(self) -> str:
        each = zip(self.counts, self.datasets, strict=True)
        return f"Blend({', '.join(f'{n:,} of {len(part):,} samples' for n, part in each)})"

    def joined(self) -> Dataset[Any]:
        """Returns every sample of every part, in order. A loader's indices refer to this."""
        parts: list[Dataset[Any]] = []
        for number, (part, size) in enumerate(zip(self.datasets, self.shares.parts, strict=True)):
            if not isinstance(part, Blend) and len(part) != size:
                raise ValueError(
                    f"sources[{number}] had {size} samples when it was blended, and has "
                    f"{len(part)} now; call stoker.blend again"
                )
            # The wrapper gives a Source the `__getitem__` that ConcatDataset calls.
            parts.append(part.joined() if isinstance(part, Blend) else Repeated(part, len(part)))
        whole = Repeated(ConcatDataset(parts), self.shares.size)
        whole.transform, whole.target_transform = self.transform, self.target_transform
        return whole


def blend(sources: Iterable[Any], weights: Iterable[float], *, length: int | None = None) -> Blend:
    """Returns a mixture of datasets, in which each has its exact share of every epoch.

    A `stoker.Loader` takes each part's samples in rounds: all of them once, in an order that is new
    for each round. The rounds run on across epochs. So a small part goes round many times in an
    epoch, and a large one is covered over several epochs before any of its samples repeats. The
    parts are spread evenly through the epoch, so each batch has nearly their shares too. With
    `shuffle=True` the loader's seed decides the orders, and otherwise they are fixed. A state
    resumes exactly, with any batch size and any number of ranks. What `drop_last` leaves out waits
    for the part's next round.

    Each part keeps its own `transform` and `target_transform`, and the loader's come after those.
    A batch whose samples then differ in form, such as bytes beside floats or captions beside
    labels, is an error unless you pass a `collate_fn`. If one part has a `__getitem__` of your own,
    all parts are loaded through Python. A Hugging Face dataset gives dicts, unless another part
    gives (image, target). It then goes through `stoker.open`.

    A loader's indices, as in `trace`, count through the parts one after another, and
    `blended.joined()[index]` is that sample. A sampler of your own chooses places from 0 to
    `length`, which hold other samples in each epoch. Indexing the blend itself, as DataLoader does,
    always gives the first epoch. So take splits and subsets of the parts, not of the blend.

    Args:
        sources: Paths, URLs, DataFrames, Sources, Datasets with a length, or other blends.
        weights: A positive number for each. Only their proportions matter, whatever the sizes of
            the parts. A share that is no whole number is rounded by the largest remainder.
        length: The number of samples in an epoch. The default is that of all parts together.

    Returns:
        A Dataset with `datasets`, the `counts` that they have in each epoch, and `classes`.

    Raises:
        ValueError: A weight is not positive and finite, a part is empty or gets no sample, or two
            parts give one label to different classes. A part whose labels are only numbers agrees
            with any, and so does one whose `target_transform` changes them.
    """
    is_one = is_frame(sources) or is_dataset(sources) or not isinstance(sources, Iterable)
    if is_one or isinstance(sources, str | os.PathLike | Mapping | Dataset):
        raise TypeError(f"sources must be a list of datasets, not a {type(sources).__name__}")
    if isinstance(weights, Mapping) or not isinstance(weights, Iterable):
        raise TypeError(f"weights must be a list of numbers, not a {type(weights).__name__}")
    given, shares = list(sources), [_weight(*each) for each in enumerate(weights)]
    if not given or len(given) != len(shares):
        raise ValueError(
            f"blend needs one or more sources and a weight for each, and has {len(given)} "
            f"sources and {len(shares)} weights"
        )
    datasets = _in_one_form([_part(*each) for each in enumerate(given)])
    total = sum(map(len, datasets)) if length is None else _length(length)
    counts = apportioned(total, shares)
    if 0 in counts:
        number = counts.index(0)
        raise ValueError(
            f"weights[{number}] is {shares[number]:g}, which gives sources[{number}] no sample in "
            f"an epoch of {total:,}; raise that weight or length="
        )
    return Blend(datasets, counts)


def shares_of(dataset: Any) -> Shares | None:
    return dataset.shares if isinstance(dataset, Blend) else None


def indexed(dataset: Any) -> Any:
    """Returns the dataset that a loader's indices refer to."""
    return dataset.joined() if isinstance(dataset, Blend) else dataset


def _weight(number: int, weight: Any) -> float:
    if not hasattr(weight, "__float__") or getattr(weight, "ndim", 0) > 0:
        raise TypeError(f"weights[{number}] must be a number, not {weight!r}")
    if not 0 < float(weight) < math.inf:
        raise ValueError(f"weights[{number}] is {weight}, and a weight must be positive and finite")
    return float(weight)


def _length(length: Any) -> int:
    if not hasattr(length, "__index__") or isinstance(length, bool):
        raise TypeError(f"length must be a whole number, not {length!r}")
    if length < 1:
        raise ValueError(f"length must be 1 or more, not {length}")
    return operator.index(length)


def _part(number: int, source: Any) -> Any:
    dataset = opening.opened_if_path(source)
    is_indexed = hasattr(dataset, "__getitem__") and hasattr(dataset, "__len__")
    if isinstance(dataset, IterableDataset) or not (is_indexed or is_source(dataset)):
        raise TypeError(
            f"sources[{number}] must be a path, a stoker.Source or a Dataset with a length whose "
            f"samples can be indexed, not {type(dataset).__name__}"
        )
    if len(dataset) == 0:
        raise ValueError(f"sources[{number}] has no samples")
    return dataset


def _in_one_form(datasets: list[Any]) -> list[Any]:
    """Opens the Hugging Face datasets, whose dicts could not share a batch with pairs."""
    gives_rows = [bool(RowKeys.of(part)) and part.format["type"] is None for part in datasets]
    if not any(gives_rows):
        return datasets
    unwrapped = (unwrap_dataset(indexed(part)) for part in datasets)
    if all(data.row_keys or data.why_not for data in unwrapped):
        return datasets
    each = zip(datasets, gives_rows, strict=True)
    return [opening.open(part) if is_opened else part for part, is_opened in each]


class _ClassMap(NamedTuple):
    part: int
    column: str  # It is empty for the main label.
    names: list[str]

    @property
    def is_only_numbers(self) -> bool:
        """Whether these are the names that a format gives to labels which have none."""
        return self.names == list(map(str, range(len(self.names))))


def _shared_classes(datasets: list[Any]) -> list[str]:
    """Returns the longest class map. Raises if two maps name one label differently."""
    found: dict[tuple[str, ...], _ClassMap] = {}
    for number, dataset in enumerate(datasets):
        for column, names in _class_maps(dataset):
            found.setdefault((column, *names), _ClassMap(number, column, names))
    for one, other in combinations(found.values(), 2):
        if one.column != other.column:
            continue
        has_numbers = one.is_only_numbers or other.is_only_numbers
        for label, pair in enumerate(zip(one.names, other.names, strict=False)):
            # Folders named 0, 1, 10 and 2 get the labels 0 to 3, which numbers do contradict.
            if pair[0] != pair[1] and (not has_numbers or all(map(str.isdecimal, pair))):
                raise ValueError(
                    f"the class maps disagree: {printable(one.column) or 'label'} {label} is "
                    f"'{printable(pair[0])}' in sources[{one.part}] and '{printable(pair[1])}' in "
                    f"sources[{other.part}]; open both with the same classes=, or give one a "
                    "target_transform that maps its labels to the other's"
                )
    main = [own for own in found.values() if not own.column]
    ranked = sorted(main, key=lambda own: (len(own.names), not own.is_only_numbers))
    return ranked[-1].names if ranked else []


def _class_maps(dataset: Any) -> Iterator[tuple[str, list[str]]]:
    """Yields the column and the class names, by label, of each dataset inside."""
    if isinstance(dataset, ConcatDataset | Blend):
        maps = [own for inner in dataset.datasets for own in _class_maps(inner)]
    elif isinstance(dataset, Subset | Derived):
        maps = list(_class_maps(dataset.dataset))
    elif is_dataset(dataset):
        each = ((column, class_names(own)) for column, own in dataset.features.to_dict().items())
        maps = [(column, names) for column, names in each if names]
        maps = [("" if len(maps) == 1 or c in ("label", "labels") else c, n) for c, n in maps]
    else:
        maps = [("", _class_names(dataset))]
    return (own for own in maps if own[1] and not _relabels(dataset, len(own[1])))


def _class_names(dataset: Any) -> list[str]:
    # torchvision's ImageNet has its folders' names in `wnids`, and timm keeps its map in a reader.
    classes = getattr(dataset, "wnids", None) or getattr(dataset, "classes", None)
    if isinstance(classes, Sequence | np.ndarray) and not isinstance(classes, str):
        return list(map(str, classes))
    labels = getattr(getattr(dataset, "reader", dataset), "class_to_idx", None)
    if not isinstance(labels, Mapping):
        return []
    names = {label: str(name) for name, label in labels.items()}
    return (
        [names[label] for label in range(len(names))]
        if names.keys() == {*range(len(names))}
        else []
    )


def _relabels(dataset: Any, count: int) -> bool:
    """Whether the dataset's `target_transform` turns some label into another, or into text."""
    if (steps := own_transform(dataset, "target_transform")) is None:
        return False
    for label in range(count):
        try:
            with seeded(0):
                _, target = with_own_transforms(_TargetSteps(steps), None, label)
            if isinstance(target, str | Mapping) or operator.index(target) != label:
                return True
        except Exception:  # It takes no bare label, or makes a vector in which labels still count.
            return False
    return False


class _TargetSteps(NamedTuple):
    target_transform: Any

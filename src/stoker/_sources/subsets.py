"""Parts and repetitions of a dataset."""

import inspect
import operator
from abc import abstractmethod
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch.utils.data import Dataset, Subset, random_split

from stoker._codecs import pillow
from stoker._sources.libraries.classification import is_wrapped
from stoker._sources.opening import opened_if_path
from stoker._sources.source import (
    Record,
    is_source,
    makes_own_samples,
    own_transform,
    serial,
    with_own_transforms,
)
from stoker._sources.tables.hugging_face import RowKeys


class Derived(Dataset[Any]):
    """A dataset made from another. It has that one's `classes`, and is a Source if that is one.

    It can be given a `transform` and a `target_transform`, unless the dataset has its own.
    """

    transform: Callable[[Any], Any] | None = None
    target_transform: Callable[[Any], Any] | None = None

    def __init__(self, dataset: Any) -> None:
        self.dataset = dataset

    def __setattr__(self, name: str, value: Any) -> None:
        if name.endswith("transform") and value is not None and has_own(self.dataset, name):
            raise ValueError(f"the whole dataset already has a {name}; take it off there first")
        super().__setattr__(name, value)

    def __getitem__(self, index: int) -> Any:
        sample = _sample_of(self.dataset, self._inner(index))
        if self.transform is None and self.target_transform is None:
            return sample
        if isinstance(sample, dict) and (keys := RowKeys.of(self.dataset)):
            return keys.joined(*with_own_transforms(self, *keys.split(sample)))
        if not isinstance(sample, tuple | list):
            if self.target_transform is not None:
                raise ValueError("the samples have no target for target_transform")
            return with_own_transforms(self, sample, None)[0]
        image, target, *others = sample
        return (*with_own_transforms(self, image, target), *others)

    @property
    def classes(self) -> Any:
        return self.dataset.classes

    @property
    def record(self) -> Callable[[int], Record]:
        if not is_source(self.dataset):
            raise AttributeError(f"a {type(self.dataset).__name__} has no records")
        return lambda index: serial(self.dataset).record(self._inner(index))

    @abstractmethod
    def _inner(self, index: int) -> int: ...


class Part(Derived):
    def __init__(self, dataset: Any, indices: Sequence[int]) -> None:
        super().__init__(dataset)
        self.indices = indices

    def __len__(self) -> int:
        return len(self.indices)

    def _inner(self, index: int) -> int:
        return self.indices[index]


class Repeated(Derived):
    def __init__(self, dataset: Any, length: int) -> None:
        super().__init__(dataset)
        self._length = length

    def __len__(self) -> int:
        return self._length

    def _inner(self, index: int) -> int:
        return range(self._length)[index] % len(self.dataset)


def split(source: Any, lengths_or_fractions: Sequence[float], seed: int = 0) -> list[Part]:
    """Returns the parts that torch's `random_split` makes with a generator of this seed.

    `source` is a path, a Source or a Dataset. Each part has `.indices`. It gets its transform from
    the loader or from its own `transform` attribute, and the whole dataset must then have none.
    """
    dataset = opened_if_path(source)
    if any(length < 0 for length in lengths_or_fractions):
        raise ValueError(f"a part cannot have a negative length: {lengths_or_fractions}")
    parts = random_split(dataset, lengths_or_fractions, torch.Generator().manual_seed(seed))
    return [Part(dataset, part.indices) for part in parts]


def repeat(source: Any, length: int) -> Repeated:
    """Returns a dataset of `length` samples that cycles through `source`, with no index table."""
    dataset = opened_if_path(source)
    if operator.index(length) < 0 or (length and not len(dataset)):
        raise ValueError(f"{len(dataset)} samples cannot be repeated to a length of {length}")
    return Repeated(dataset, operator.index(length))


def has_own(dataset: Any, name: str) -> bool:
    """Whether a dataset applies a `transform` or a `target_transform` by itself."""
    if isinstance(dataset, Derived) and has_own(dataset.dataset, name):
        return True
    if is_wrapped(dataset):
        return name == "transform" and dataset.transforms is not None
    # In a dataset that makes its own samples, a method of that name may do anything at all.
    is_method = inspect.isroutine(getattr(type(dataset), name, None))
    if is_method and makes_own_samples(dataset):
        return False
    return own_transform(dataset, name) is not None


def has_own_inside(dataset: Any, name: str) -> bool:
    """Like `has_own`, but it also looks inside torch's subsets, as from `random_split`."""
    return has_own(dataset, name) or (
        type(dataset) is Subset and has_own_inside(dataset.dataset, name)
    )


def applied_by(dataset: Any, name: str) -> Any:
    """Returns the transform for which `has_own_inside` is true."""
    own = dataset.transforms if is_wrapped(dataset) else own_transform(dataset, name)
    return applied_by(dataset.dataset, name) if own is None else own


def _sample_of(dataset: Any, index: int) -> Any:
    if makes_own_samples(dataset) or not is_source(dataset):
        return dataset[index]
    image, target, _ = serial(dataset).record(index)
    return with_own_transforms(dataset, pillow.rgb_image(image), target)

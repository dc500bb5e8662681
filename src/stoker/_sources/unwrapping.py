"""Finds, inside a dataset, the sources that the core can read and their transforms.

These datasets are read natively, without calling their `__getitem__`:

- whatever `stoker.open` returns, and the classes in `stoker.sources`;
- torchvision's `ImageFolder`, `ImageNet` and `DatasetFolder` with Pillow's loader, `CIFAR10`,
  `CIFAR100`, `MNIST`, `FashionMNIST`, `KMNIST`, `EMNIST` and `SVHN`;
- torchvision's `CocoDetection`, `VOCSegmentation` and `Cityscapes`, once
  `wrap_dataset_for_transforms_v2` has wrapped them;
- `VOCSegmentation` and `Cityscapes` without that wrapper too, if their `transforms` or `transform`
  has only torchvision's steps. If the loader has the only transform, it moves the masks as if they
  had been wrapped;
- timm's `ImageDataset` of a folder in RGB, where a bad file is an error, though timm would take the
  next one;
- a Hugging Face `Dataset` with one `Image` column and no format, if the loader has the transform.
  That is applied to the image in RGB, and batches are dicts with the dataset's own keys;
- a `stoker.Source` with no `__getitem__`, and a `TensorDataset`;
- `Subset`, `ConcatDataset`, `stoker.split` and `stoker.repeat` of these, where each part keeps its
  own transform;
- a subclass of any of these that does not change how a sample is loaded.

The loader never modifies a dataset, and never bypasses your code. If a known dataset's
`__getitem__`, `__len__` or image loader has been overridden or patched, or Pillow's `open` has, the
dataset runs as it is. So does a subclass that makes a property of something that loading reads,
such as `samples` or `transform`. `loader.explain()` gives the reason.

Changes to `dataset.transform`, to `samples` or to the files take effect in the next epoch, and
batches that were prefetched for it are dropped if they are stale. A transform that the dataset is
given later replaces the loader's.
"""

import io
import pickle
import time
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import reduce
from operator import or_
from types import FunctionType, ModuleType
from typing import Any
from weakref import WeakKeyDictionary

import numpy as np
import torch
from torch.utils.data import ConcatDataset, IterableDataset, Subset, TensorDataset

from stoker._base.errors import sample_error, transient_error
from stoker._base.fields import Boxes, Fields, possible_fields_in
from stoker._base.seeding import seeded
from stoker._sources.arrays import Arrays, NamedArrays, targets_at
from stoker._sources.formats.synthetic import Synthetic, fixed_form
from stoker._sources.index_map import Cycled, IndexMap, Joined, Selected, Whole
from stoker._sources.libraries import classification, detection, segmentation
from stoker._sources.libraries.classification import is_wrapped, loads_as, why_patched
from stoker._sources.libraries.segmentation import LaterSteps
from stoker._sources.source import (
    SerialSource,
    Source,
    is_source,
    makes_own_samples,
    own_transform,
    serial,
)
from stoker._sources.source_set import SourceSet
from stoker._sources.stored import Stored
from stoker._sources.subsets import Part, Repeated
from stoker._sources.tables.hugging_face import RowKeys, is_dataset, source_of_rows

_CONTAINERS = (list, tuple, range, np.ndarray, torch.Tensor)
_NOT_COPIED = (type, FunctionType, ModuleType, np.ndarray, torch.Tensor)
_RETRY_SECONDS = (0.05, 0.25, 1.0)
_RECORDS_TRIED = 8  # to find one that shows the fields of a user's source

_known_fields: WeakKeyDictionary[SerialSource, Fields] = WeakKeyDictionary()


@dataclass(frozen=True)
class Leaf:
    """A dataset that wraps no other."""

    dataset: Any
    source: Source | str  # or the reason why there is none
    transforms: tuple[Any, ...]
    target_transforms: tuple[Any, ...]

    def fields(self, is_sent: bool) -> Fields:
        """Returns the fields that the format declares, or else the first target's possible ones."""
        if isinstance(self.source, Stored):
            return self.source.fields or Fields()
        if isinstance(self.source, Arrays) and len(self.source):
            return possible_fields_in(targets_at(self.source, np.zeros(1, np.int64)))
        if isinstance(self.source, SerialSource):
            if self.source not in _known_fields:
                source = SerialSource(copy_of(self.source.inner)) if is_sent else self.source
                _known_fields[self.source] = _fields_of_first_record(source)
            return _known_fields[self.source]
        return Fields.of(boxes=Boxes) if detection.is_wrapped_coco(self.dataset) else Fields()

    @property
    def is_plain(self) -> bool:
        """Whether it is a list, a tensor or the like, so that indexing it runs no user code."""
        if type(self.dataset) is TensorDataset:
            return not why_patched(self.dataset, "torch")
        return type(self.dataset) in _CONTAINERS

    def then(self, holder: Any) -> "Leaf":
        """Returns the leaf with the transforms of `holder`, if any, after its own."""
        image, target = (own_transform(holder, name) for name in ("transform", "target_transform"))
        return replace(
            self,
            transforms=self.transforms + (() if image is None else (image,)),
            target_transforms=self.target_transforms + (() if target is None else (target,)),
        )


@dataclass(frozen=True)
class Unwrapped:
    """The innermost datasets, and how the outer one's indices lead to them."""

    leaves: list[Leaf]
    index_map: IndexMap | None  # None for an IterableDataset
    row_keys: RowKeys | None = (
        None  # Set if the transform is for one item of samples that are dicts.
    )

    @property
    def why_not(self) -> str:
        """The reason why the dataset has to make its own samples. It is empty if there is none."""
        if self.index_map is None:
            return "it is an IterableDataset"
        return next((leaf.source for leaf in self.leaves if isinstance(leaf.source, str)), "")

    @property
    def is_untransformed(self) -> bool:
        return bool(self.leaves) and not any(
            leaf.transforms or leaf.target_transforms for leaf in self.leaves
        )

    def fields(self, is_sent: bool) -> Fields:
        """Returns the fields that the transform is planned for.

        `is_sent` says that the sources will be pickled for other hosts. A source of the user's is
        then read through a copy, since reading may open a handle that cannot be pickled.
        """
        return reduce(or_, (leaf.fields(is_sent) for leaf in self.leaves), Fields())

    @property
    def source_set(self) -> SourceSet | None:
        sources = tuple(leaf.source for leaf in self.leaves if not isinstance(leaf.source, str))
        return None if self.why_not or not self.index_map else SourceSet(sources, self.index_map)


def unwrap_dataset(
    dataset: Any, make_views: Callable[..., Any] | None = None, later: LaterSteps | None = None
) -> Unwrapped:
    """Opens up subsets and concatenations, and finds a source for each dataset inside.

    `make_views` is `stoker.ops.Views`, which this package cannot import. Only a caller that runs
    the transforms needs it: it stands for the splits of timm's AugMixDataset. Such a caller also
    passes the loader's own steps as `later`. Without any, a Hugging Face dataset gives its own
    images, in the modes that they are stored in.
    """
    if isinstance(dataset, IterableDataset):
        return Unwrapped([], None)
    leaves: list[Leaf] = []
    index_map = _map_indices(dataset, leaves, make_views)
    leaves = [_for_later_steps(leaf, later or LaterSteps()) for leaf in leaves]
    keys = {RowKeys.of(leaf.dataset) for leaf in leaves}
    has_transform = later is None or later.on_image
    if len(keys) != 1 or None in keys or not (has_transform or all(x.transforms for x in leaves)):
        return Unwrapped(leaves, index_map)
    leaves = [replace(leaf, source=source_of_rows(leaf.dataset)) for leaf in leaves]
    return Unwrapped(leaves, index_map, keys.pop())


def _map_indices(dataset: Any, leaves: list[Leaf], make_views: Any) -> IndexMap:
    """Appends the leaves of a dataset, and returns the map from its indices to them."""
    kind, first = type(dataset), len(leaves)
    if loads_as(dataset, ConcatDataset, "torch"):
        return Joined([_map_indices(inner, leaves, make_views) for inner in dataset.datasets])
    if loads_as(dataset, Subset, "torch"):
        return Selected(_map_indices(dataset.dataset, leaves, make_views), dataset.indices)
    if kind in (Part, Repeated) and not why_patched(dataset, "stoker"):
        inner = _map_indices(dataset.dataset, leaves, make_views)
        leaves[first:] = [leaf.then(dataset) for leaf in leaves[first:]]
        return Selected(inner, dataset.indices) if kind is Part else Cycled(inner, len(dataset))
    is_aug_mix = classification.is_aug_mix_dataset(dataset)
    leaves.append(_aug_mix_leaf(dataset, make_views) if is_aug_mix else _leaf(dataset))
    try:
        return Whole(first, len(dataset))
    except (TypeError, NotImplementedError):  # A sampler gives its keys.
        return Whole(first, 0)


def _leaf(dataset: Any) -> Leaf:
    if is_wrapped(dataset):
        reader: Any = detection if detection.is_wrapped_coco(dataset) else segmentation
        own = () if dataset.transforms is None else (dataset.transforms,)
        return Leaf(dataset, reader.view_of(dataset), own, ())
    if segmentation.is_unwrapped(dataset):
        return Leaf(dataset, "", (), ())  # `_for_later_steps` fills it in.
    is_synthetic = type(dataset) is Synthetic and not why_patched(dataset, "stoker")
    if is_synthetic and (fixed := fixed_form(dataset)) is not None:
        return Leaf(fixed, _source(fixed), (), ()).then(dataset)
    return Leaf(dataset, _source(dataset), (), ()).then(dataset)


def _for_later_steps(leaf: Leaf, later: LaterSteps) -> Leaf:
    """Gives a source to a dataset whose masks take a form that depends on all the steps."""
    if not segmentation.is_unwrapped(leaf.dataset):
        return leaf
    on_image, on_target = leaf.transforms, leaf.target_transforms  # They are those of its holders.
    later = later._replace(
        on_image=on_image + later.on_image, on_target=on_target + later.on_target
    )
    if isinstance(view := segmentation.unwrapped_view(leaf.dataset, later), str):
        own = Leaf(leaf.dataset, view, (), ()).then(leaf.dataset)
    else:
        own = Leaf(leaf.dataset, *view)
    return replace(
        own,
        transforms=own.transforms + on_image,
        target_transforms=own.target_transforms + on_target,
    )


def _source(dataset: Any) -> Source | str:
    if isinstance(dataset, Stored | NamedArrays) or type(dataset) is Arrays:
        return why_patched(dataset, "stoker") or dataset
    if isinstance(dataset, Synthetic):
        return "its samples are drawn afresh each time"
    if is_dataset(dataset):
        return (
            "a Hugging Face dataset is native through stoker.open, or if it has one image column "
            "and the transform is given to the loader"
        )
    if not is_source(dataset):
        return classification.as_source(dataset)
    if makes_own_samples(dataset):
        return (
            f"{type(dataset).__name__} has a __getitem__, which may do more than its record "
            "method; a source without one is native"
        )
    return serial(dataset)


def _fields_of_first_record(source: Source) -> Fields:
    """Passes over bad records, which the error policy deals with when their turn comes."""
    for index in range(min(len(source), _RECORDS_TRIED)):
        for pause in (*_RETRY_SECONDS, None):
            try:
                with seeded(0):
                    return possible_fields_in(source.record(index).target)
            except Exception as error:
                if not transient_error(error):
                    break
                if pause is None:  # The plan must not depend on the state of the network.
                    raise sample_error(index, None, error) from error
                time.sleep(pause)
    return Fields()


def copy_of(source: Any) -> Any:
    """Returns a deep copy that shares code and arrays, or the source itself if it has none."""
    shared: list[Any] = []

    class Pickler(pickle.Pickler):
        def persistent_id(self, value: Any) -> int | None:
            if value is source or not issubclass(type(value), _NOT_COPIED):
                return None
            shared.append(value)
            return len(shared) - 1

    class Unpickler(pickle.Unpickler):
        def persistent_load(self, number: int) -> Any:
            return shared[number]

    try:
        Pickler(file := io.BytesIO()).dump(source)
        return Unpickler(io.BytesIO(file.getvalue())).load()
    except Exception:  # If it has to be sent, that fails with an error that names the cause.
        return source


def _aug_mix_leaf(dataset: Any, make_views: Any) -> Leaf:
    inner = _leaf(dataset.dataset)
    if dataset.augmentation is None:
        return Leaf(dataset, "this AugMixDataset has no augmentation", inner.transforms, ())
    if reason := why_patched(dataset, "timm", "_normalize"):
        return Leaf(dataset, reason, inner.transforms, ())
    augmented = [[dataset.augmentation, dataset.normalize]] * (dataset.num_splits - 1)
    views = (make_views(dataset.normalize, *augmented),) if make_views else ()
    return replace(inner, transforms=(*inner.transforms, *views))

"""Finds, inside a user's dataset, the sources that the core can read and their transforms."""

from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from torch.utils.data import ConcatDataset, IterableDataset, Subset

from stoker._base.fields import Geometry, geometry_in
from stoker._sampling.index_sampler import size_of
from stoker._sources import timm, torchvision, wrapped_coco
from stoker._sources.arrays import Arrays, NamedArrays, targets_at
from stoker._sources.formats.synthetic import Synthetic, fixed_form
from stoker._sources.index_map import Cycled, IndexMap, Joined, Selected, Whole
from stoker._sources.serial import serial
from stoker._sources.source import Source, is_source
from stoker._sources.source_set import SourceSet
from stoker._sources.stored import Stored
from stoker._sources.subsets import Part, Repeated
from stoker._transforms.ops.views import Views


@dataclass(frozen=True)
class Leaf:
    """A dataset that wraps no other."""

    dataset: Any
    source: Source | str  # or why there is none
    transforms: tuple[Any, ...]
    target_transforms: tuple[Any, ...]

    @property
    def geometry(self) -> Geometry:
        if isinstance(self.source, Stored):
            return self.source.geometry
        if isinstance(self.source, Arrays) and len(self.source):
            return geometry_in(targets_at(self.source, np.zeros(1, np.int64)))
        return Geometry.ANY if wrapped_coco.is_wrapped_coco(self.dataset) else Geometry.NONE

    def then(self, holder: Any) -> "Leaf":
        """With the transforms that `holder` has, if any, after its own."""
        image, target = (getattr(holder, name, None) for name in ("transform", "target_transform"))
        return replace(
            self,
            transforms=self.transforms + (() if image is None else (image,)),
            target_transforms=self.target_transforms + (() if target is None else (target,)),
        )


@dataclass(frozen=True)
class Unwrapped:
    leaves: list[Leaf]
    index_map: IndexMap | None  # None for an IterableDataset

    @property
    def why_not(self) -> str:
        """Why the dataset has to make its own samples; empty if it does not."""
        if self.index_map is None:
            return "it is an IterableDataset"
        return next((leaf.source for leaf in self.leaves if isinstance(leaf.source, str)), "")

    @property
    def is_untransformed(self) -> bool:
        return bool(self.leaves) and not any(
            leaf.transforms or leaf.target_transforms for leaf in self.leaves
        )

    @property
    def geometry(self) -> Geometry:
        """What is known to be in the targets before any has been read."""
        return max((leaf.geometry for leaf in self.leaves), default=Geometry.NONE)

    @property
    def source_set(self) -> SourceSet | None:
        sources = tuple(leaf.source for leaf in self.leaves if not isinstance(leaf.source, str))
        return None if self.why_not or not self.index_map else SourceSet(sources, self.index_map)


def unwrap_dataset(dataset: Any) -> Unwrapped:
    if isinstance(dataset, IterableDataset):
        return Unwrapped([], None)
    leaves: list[Leaf] = []
    return Unwrapped(leaves, _arrange(dataset, leaves))


def _arrange(dataset: Any, leaves: list[Leaf]) -> IndexMap:
    kind, first = type(dataset), len(leaves)
    if kind is ConcatDataset:
        return Joined([_arrange(inner, leaves) for inner in dataset.datasets])
    if kind is Subset:
        return Selected(_arrange(dataset.dataset, leaves), dataset.indices)
    if kind in (Part, Repeated):
        inner = _arrange(dataset.dataset, leaves)
        leaves[first:] = [leaf.then(dataset) for leaf in leaves[first:]]
        return Selected(inner, dataset.indices) if kind is Part else Cycled(inner, len(dataset))
    leaves.append(_leaf(dataset))
    return Whole(first, size_of(dataset))


def _leaf(dataset: Any) -> Leaf:
    if timm.is_aug_mix_dataset(dataset):
        return _timm_splits(dataset)
    if wrapped_coco.is_wrapped_coco(dataset):
        own = () if dataset.transforms is None else (dataset.transforms,)
        return Leaf(dataset, wrapped_coco.view_of(dataset), own, ())
    if type(dataset) is Synthetic and (fixed := fixed_form(dataset)) is not None:
        return Leaf(fixed, _source(fixed), (), ()).then(dataset)
    return Leaf(dataset, _source(dataset), (), ()).then(dataset)


def _source(dataset: Any) -> Source | str:
    if isinstance(dataset, Stored | NamedArrays) or type(dataset) is Arrays:
        return dataset
    if isinstance(dataset, Synthetic):
        return "its samples are drawn afresh each time"
    # A subclass of Arrays inherits `record`, which would pass over its own __getitem__.
    if is_source(dataset) and not isinstance(dataset, Arrays):
        return serial(dataset)
    return timm.view_of(dataset) if timm.is_image_dataset(dataset) else torchvision.view_of(dataset)


def _timm_splits(dataset: Any) -> Leaf:
    inner = _leaf(dataset.dataset)
    if dataset.augmentation is None:
        return replace(inner, source="this AugMixDataset has no augmentation")
    augmented = [[dataset.augmentation, dataset.normalize]] * (dataset.num_splits - 1)
    return replace(inner, transforms=(*inner.transforms, Views(dataset.normalize, *augmented)))

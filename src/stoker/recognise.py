"""Finds, inside a user's data set, a source that the core can read and the transforms to apply."""

from dataclasses import dataclass, replace
from typing import Any

from stoker.ops import Views
from stoker.plan.settings import full_name
from stoker.sources.arrays import Arrays
from stoker.sources.serial import SerialSource
from stoker.sources.source import FileSource, Source, is_source
from stoker.sources.torchvision import view_of


@dataclass(frozen=True)
class Recognised:
    source: Source | None  # None if the data set has to make its own samples
    why_not: str = ""
    transform: Any = None
    target_transform: Any = None


def own_source(dataset: Any) -> Source | None:
    """For a data set that is a source itself. One of these serves a loader for its whole life."""
    if isinstance(dataset, FileSource) or type(dataset) is Arrays:
        return dataset
    # A subclass of Arrays inherits `record`, which would pass over its own __getitem__.
    return SerialSource(dataset) if is_source(dataset) and not isinstance(dataset, Arrays) else None


def recognise(dataset: Any, source: Source | None) -> Recognised:
    """`source` is the data set's `own_source`."""
    if full_name(type(dataset)) == "timm.data.dataset.AugMixDataset":
        return _timm_splits(dataset)
    found = view_of(dataset) if source is None else source
    transforms = (getattr(dataset, name, None) for name in ("transform", "target_transform"))
    if isinstance(found, str):
        return Recognised(None, found, *transforms)
    return Recognised(found, "", *transforms)


def _timm_splits(dataset: Any) -> Recognised:
    inner = recognise(dataset.dataset, None)
    if dataset.augmentation is None:
        return replace(inner, source=None, why_not="this AugMixDataset has no augmentation")
    augmented = [[dataset.augmentation, dataset.normalize]] * (dataset.num_splits - 1)
    return replace(inner, transform=[inner.transform, Views(dataset.normalize, *augmented)])

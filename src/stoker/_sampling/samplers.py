"""What can be told about a user's sampler."""

from collections.abc import Iterator
from itertools import product
from numbers import Integral
from typing import Any

import numpy as np
from torch.utils.data import DistributedSampler, WeightedRandomSampler

from stoker._base.names import full_name
from stoker._sampling.sharing import Ranks

_NESTING = 4
_RANK_AND_SIZE = (
    ("rank", "num_replicas"),
    ("rank", "world_size"),
    ("process_index", "num_processes"),
)
_TIMM_PADDING = "timm.data.distributed_sampler.OrderedDistributedSampler"


def sharding_layer(sampler: Any) -> Any:
    """The sampler, or the one inside it, that gives each rank its own share; or None."""
    return next(filter(ranks_of, layers_of(sampler)), None)


def is_weighted(sampler: Any) -> bool:
    """Whether only its distribution matters. With a generator, its very indices do."""
    return type(sampler) is WeightedRandomSampler and sampler.generator is None


def is_torchs_own(sampler: Any) -> bool:
    """Whether it runs none of the user's code. A plain list of indices counts too."""
    kinds = map(type, layers_of(sampler))
    return all(
        k in (list, tuple, range, np.ndarray) or k.__module__.startswith("torch") for k in kinds
    )


def holds_generator(sampler: Any) -> bool:
    return any(getattr(layer, "generator", None) is not None for layer in layers_of(sampler))


def real_samples(sampler: Any) -> int | None:
    """For a sampler that pads its ranks to one length: how many come before this rank's repeats."""
    layers = list(layers_of(sampler)) or [None]
    kind, last = type(layers[-1]), layers[-1]
    strided = (
        getattr(kind, "__iter__", None) is DistributedSampler.__iter__
        or full_name(kind) == _TIMM_PADDING
    )
    if not strided or any(type(layer).__name__ != "BatchSampler" for layer in layers[:-1]):
        return None
    size = len(last.dataset)
    return len(range(last.rank, size, last.num_replicas)) if last.total_size > size else None


def layers_of(sampler: Any) -> Iterator[Any]:
    """A sampler and those that it wraps."""
    for _ in range(_NESTING):
        if sampler is None:
            return
        yield sampler
        inner = (getattr(sampler, name, None) for name in ("sampler", "batch_sampler"))
        sampler = next((layer for layer in inner if layer is not None), None)


def ranks_of(sampler: Any) -> Ranks | None:
    for names, prefix in product(_RANK_AND_SIZE, ("", "_")):
        rank, size = (getattr(sampler, prefix + name, None) for name in names)
        if isinstance(rank, Integral) and isinstance(size, Integral):
            return Ranks(int(rank), int(size))
    return None

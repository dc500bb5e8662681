"""What can be told about a user's sampler, and how it is kept in the loader's epoch."""

from collections.abc import Iterator
from contextlib import contextmanager
from numbers import Integral
from typing import Any

import numpy as np
from torch.utils.data import DistributedSampler, WeightedRandomSampler

from stoker.order.sharing import Ranks

_NESTING = 4


class _OurEpoch(int):
    """Tells the epoch that we set from an equal one that the user has set since."""


class Steering:
    """Calls a sampler's `set_epoch`, and notices when the user has."""

    def __init__(self, sampler: Any) -> None:
        layers = list(_layers(sampler))
        self._settable = [layer for layer in layers if callable(getattr(layer, "set_epoch", None))]
        self.sharded = sharding_layer(sampler)
        self.ranks = _ranks_of(self.sharded)
        self._seen = self._epochs()
        first = [getattr(layer, "epoch", 0) for layer in self._settable]
        self._first = next((int(e) for e in first if isinstance(e, Integral) and int(e) > 0), None)

    def set_epoch(self, epoch: int) -> None:
        for layer in self._settable:
            layer.set_epoch(_OurEpoch(epoch))
        self._seen, self._first = self._epochs(), None

    def users_epoch(self) -> int | None:
        """The one that has been set on the sampler itself since we last looked."""
        seen, self._seen = self._seen, self._epochs()
        first, self._first = self._first, None
        changed = (epoch for key, epoch in self._seen.items() if epoch is not seen.get(key))
        return next((int(epoch) for epoch in changed if epoch >= 0), first)

    @contextmanager
    def visiting(self, epoch: int) -> Iterator[None]:
        """Sets an epoch for a while."""
        before, remembered = self._epochs(), (self._seen, self._first)
        self.set_epoch(epoch)
        visited = [key for key, value in self._seen.items() if value is not before.get(key)]
        try:
            yield
        finally:
            for layer, name in filter(before.__contains__, visited):
                self._settable[layer].set_epoch(before[layer, name])
            self._seen, self._first = remembered

    def _epochs(self) -> dict[tuple[int, str], Any]:
        return {
            (number, name): value
            for number, layer in enumerate(self._settable)
            for name, value in getattr(layer, "__dict__", {}).items()
            if name.strip("_") in ("epoch", "current_epoch", "cur_epoch")
            and isinstance(value, Integral)
        }


def sharding_layer(sampler: Any) -> Any:
    """The sampler, or the one inside it, that gives each rank its own share; or None."""
    return next(filter(_ranks_of, _layers(sampler)), None)


def is_weighted(sampler: Any) -> bool:
    """Whether only its distribution matters. With a generator, its very indices do."""
    return type(sampler) is WeightedRandomSampler and sampler.generator is None


def is_torchs_own(sampler: Any) -> bool:
    """Whether it runs none of the user's code. A plain list of indices counts too."""
    kinds = map(type, _layers(sampler))
    return all(
        k in (list, tuple, range, np.ndarray) or k.__module__.startswith("torch") for k in kinds
    )


def holds_generator(sampler: Any) -> bool:
    return any(getattr(layer, "generator", None) is not None for layer in _layers(sampler))


def real_samples(sampler: Any) -> int | None:
    """For a sampler that pads its ranks to one length: how many come before this rank's repeats."""
    layers = list(_layers(sampler)) or [None]
    kind, last = type(layers[-1]), layers[-1]
    strided = (
        getattr(kind, "__iter__", None) is DistributedSampler.__iter__
        or f"{kind.__module__}.{kind.__name__}"
        == "timm.data.distributed_sampler.OrderedDistributedSampler"
    )
    if not strided or any(type(layer).__name__ != "BatchSampler" for layer in layers[:-1]):
        return None
    size = len(last.dataset)
    return len(range(last.rank, size, last.num_replicas)) if last.total_size > size else None


def _layers(sampler: Any) -> Iterator[Any]:
    """A sampler and those that it wraps."""
    for _ in range(_NESTING):
        if sampler is None:
            return
        yield sampler
        inner = (getattr(sampler, name, None) for name in ("sampler", "batch_sampler"))
        sampler = next((layer for layer in inner if layer is not None), None)


def _ranks_of(sampler: Any) -> Ranks | None:
    for names in (
        ("rank", "num_replicas"),
        ("rank", "world_size"),
        ("process_index", "num_processes"),
    ):
        for prefix in ("", "_"):
            rank, size = (getattr(sampler, prefix + name, None) for name in names)
            if isinstance(rank, Integral) and isinstance(size, Integral):
                return Ranks(int(rank), int(size))
    return None

"""A loader's `repr`: one line made from its arguments, with no planning and no sample loaded."""

import inspect
import os
from collections.abc import Iterator
from typing import Any

from torch.utils.data import Subset

from stoker._base.errors import printable
from stoker._base.names import step_name
from stoker._base.urls import shown
from stoker._loader.iterator import LoaderState
from stoker._sampling.index_sampler import size_of
from stoker._sources.subsets import Derived
from stoker._transforms.plan.steps import flatten

_MAX_STEPS = 8


def summary(state: LoaderState, transform: Any) -> str:
    """Returns the dataset, and the main arguments that differ from their defaults."""
    arguments = (f"{name}={value}" for name, value in _arguments(state, transform) if value)
    return ", ".join([_dataset(state.dataset), *arguments])


def _dataset(dataset: Any) -> str:
    """Describes a dataset without its own `repr`, which may be long, slow or hold a password."""
    size, inner = size_of(dataset), dataset
    while isinstance(inner, Subset | Derived):
        inner = inner.dataset
    root = inspect.getattr_static(inner, "root", None)
    parts = [repr(shown(os.fsdecode(root)))] if isinstance(root, str | os.PathLike) else []
    parts += [f"{size:,} sample{'s' * (size > 1)}"] * bool(size)
    kinds = [dataset] if inner is dataset else [dataset, inner]
    return " of ".join(_name(type(kind)) for kind in kinds) + f"({', '.join(parts)})"


def _arguments(state: LoaderState, transform: Any) -> Iterator[tuple[str, object]]:
    """Yields each argument's name, and its value or else something false."""
    sampling, options, sizes = state.sampler.options, state.options, state.sampler.size_controller
    if sizes:
        yield "batch_size", f"{sizes.rule.minimum} to {sizes.rule.maximum}"
    elif buckets := sampling.buckets:
        yield "batch_size", f"{sampling.batch_size} in {len(buckets.sizes)} aspect buckets"
    elif sampling.batch_sampler is None:
        yield "batch_size", str(sampling.batch_size)
    yield "shuffle", sampling.shuffle
    yield "sampler", _name(sampling.sampler)
    yield "batch_sampler", _name(sampling.batch_sampler)
    yield "num_workers", options.workers.count is not None and str(options.workers.count)
    yield "collate_fn", _name(options.output.collate_fn)
    yield "drop_last", sampling.drop_last
    yield "transform", _steps(transform)
    yield "repeats", sampling.repeats > 1 and sampling.repeats
    ranks = sampling.distributed
    yield "distributed", tuple(ranks) if isinstance(ranks, tuple) else ranks
    yield "device", options.transfer and repr(str(options.transfer.device))
    yield "mix", _name(state.mix)
    yield "cache", options.cache and repr(options.cache.level)
    yield "on_error", options.on_error != "raise" and repr(options.on_error)
    yield "executor", options.workers.ray and "'ray'"


def _steps(transform: Any) -> str:
    try:
        names = list(map(_name, flatten(transform)))
    except (TypeError, ValueError):  # A Dataset's own `transform` can be anything.
        return _name(transform)
    if len(names) > _MAX_STEPS:
        names[_MAX_STEPS - 1 : -1] = ["..."]
    return f"[{', '.join(names)}]" if names else ""


def _name(value: object) -> str:
    return "" if value is None else printable(step_name(value))

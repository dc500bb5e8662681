"""Checks the Loader's arguments and fills in their defaults."""

import operator
import os
import warnings
from typing import Any

import torch
from torch.utils.data import IterableDataset

from stoker import sources
from stoker.sources.source import is_source

_DTYPES = (torch.uint8, torch.float16, torch.bfloat16, torch.float32, torch.float64)

# A thread that is held up by a slow file leaves the others this many samples each to go on with.
_SAMPLES_AHEAD = 32
_MIN_DEPTH = 2

_NO_SHARDING = (
    "stoker does not share an epoch out among ranks; "
    "pass distributed=False if every rank is meant to get all the samples"
)


def whole_number(name: str, value: Any, minimum: int) -> int:
    try:
        number = operator.index(value)
    except TypeError:
        raise TypeError(f"{name} must be a whole number, not {value!r}") from None
    if number < minimum or isinstance(value, bool):
        raise ValueError(f"{name} must be {minimum} or more, not {value!r}")
    return number


def opened(dataset: Any) -> Any:
    if isinstance(dataset, str | bytes | os.PathLike):
        return sources.open(os.fsdecode(dataset))
    indexed = hasattr(dataset, "__getitem__") and hasattr(dataset, "__len__")
    if isinstance(dataset, IterableDataset) or not (indexed or is_source(dataset)):
        raise TypeError(
            "dataset must be a path, a stoker.Source, or a Dataset with __len__ and __getitem__, "
            f"not {type(dataset).__name__}"
        )
    return dataset


def chosen_seed(seed: int | None, generator: torch.Generator | None) -> int:
    if seed is None:
        device = "cpu" if generator is None else generator.device
        return int(torch.randint(1 << 53, (), generator=generator, device=device))
    return operator.index(seed) % (1 << 64)


def output_dtype(dtype: torch.dtype | None) -> torch.dtype | None:
    if dtype is not None and dtype not in _DTYPES:
        raise ValueError(f"dtype must be one of {_DTYPES}, not {dtype!r}")
    return dtype


def can_pin(pin_memory: bool) -> bool:
    if pin_memory and not torch.cuda.is_available():
        warnings.warn("pin_memory is ignored, since there is no CUDA device", stacklevel=3)
        return False
    return bool(pin_memory)


def depth(workers: int, batch_size: int, prefetch_factor: int | None) -> int:
    """How many batches are made ahead."""
    if prefetch_factor is not None:
        return whole_number("prefetch_factor", prefetch_factor, 1) * workers
    return max(_MIN_DEPTH, workers * _SAMPLES_AHEAD // batch_size) if workers else 0


def alone_in_group(distributed: Any) -> bool:
    if distributed is not None and distributed is not False:
        raise NotImplementedError(_NO_SHARDING)
    return distributed is False


def refuse_process_group() -> None:
    """Unsharded ranks would all train on the same batches, and nothing would show it."""
    group = torch.distributed
    if group.is_available() and group.is_initialized() and group.get_world_size() > 1:
        raise NotImplementedError(_NO_SHARDING)

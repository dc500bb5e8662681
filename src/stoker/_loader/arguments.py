"""Checks the Loader's arguments and fills in their defaults."""

import multiprocessing
import operator
import warnings
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from multiprocessing.context import BaseContext
from typing import Any

import torch
from torch.utils.data import IterableDataset, IterDataPipe

from stoker._base import host
from stoker._base.errors import import_extra
from stoker._engine.cache.settings import Cache
from stoker._engine.device import memory
from stoker._engine.device.nesting import FieldNames
from stoker._engine.device.transfer import Transfer, checked_device, checked_fields
from stoker._engine.executors.ray.settings import RESERVED_OPTIONS, RayExecutor
from stoker._sampling.adaptive import AdaptiveBatchSize, BatchSizeController
from stoker._sampling.index_sampler import SamplerOptions, draw_loader_seed, size_of
from stoker._sampling.order import Ranks
from stoker._sources.opening import opened_if_path
from stoker._sources.source import is_source

_DTYPES = (torch.uint8, torch.float16, torch.bfloat16, torch.float32, torch.float64)


def whole_number(name: str, value: Any, minimum: int) -> int:
    try:
        number = operator.index(value)
    except TypeError:
        raise TypeError(f"{name} must be a whole number, not {value!r}") from None
    if number < minimum or isinstance(value, bool):
        raise ValueError(f"{name} must be {minimum} or more, not {value!r}")
    return number


def optional_number(name: str, value: Any, minimum: int) -> int | None:
    return None if value is None else whole_number(name, value, minimum)


def opened(dataset: Any) -> Any:
    dataset = opened_if_path(dataset)
    if isinstance(dataset, IterDataPipe):
        raise TypeError(
            "dataset cannot be an IterDataPipe, which only DataLoader knows how to shard"
        )
    if not (
        isinstance(dataset, IterableDataset)
        or hasattr(dataset, "__getitem__")
        or is_source(dataset)
    ):
        raise TypeError(
            f"dataset must be a path, a stoker.Source or a Dataset, not {type(dataset).__name__}"
        )
    return dataset


def ranks(distributed: Any) -> bool | Ranks | None:
    if distributed is None or isinstance(distributed, bool):
        return distributed
    if not isinstance(distributed, tuple | list) or len(distributed) != 2:
        raise TypeError(
            f"distributed must be True, False or (rank, world_size), not {distributed!r}"
        )
    rank, size = (whole_number("each part of distributed", part, 0) for part in distributed)
    if rank >= size:
        raise ValueError(f"distributed names rank {rank} in a world of {size}; ranks count from 0")
    return Ranks(rank, size)


def with_batch_sampler(asked: SamplerOptions) -> SamplerOptions:
    """Drops the default batch size if a batch sampler decides the batches."""
    if asked.batch_sampler is None:
        return asked
    if asked.batch_size != 1 or asked.shuffle or asked.drop_last or asked.sampler is not None:
        raise ValueError(
            "batch_sampler cannot be combined with batch_size, shuffle, sampler or drop_last"
        )
    return replace(asked, batch_size=None)


def chosen_seed(
    seed: int | None, generator: torch.Generator | None, asked: SamplerOptions
) -> tuple[int, bool]:
    """Returns the seed and whether it was drawn. Ranks that cannot compare need a fixed one."""
    if seed is not None:
        return operator.index(seed) % (1 << 64), False
    if generator is None and isinstance(asked.distributed, Ranks):
        return 0, False
    return draw_loader_seed(generator), True


def seconds(timeout: float) -> float:
    if not timeout >= 0:
        raise ValueError(f"timeout must be 0, for none, or more, not {timeout!r}")
    return float(timeout)


def context(chosen: BaseContext | str | None) -> BaseContext | None:
    if chosen is None or isinstance(chosen, BaseContext):
        return chosen
    if chosen not in (methods := multiprocessing.get_all_start_methods()):
        raise ValueError(
            f"multiprocessing_context must be a context or one of {methods}, not {chosen!r}"
        )
    return multiprocessing.get_context(chosen)


def error_policy(on_error: str) -> str:
    if on_error not in ("raise", "skip", "replace"):
        raise ValueError(f"on_error must be 'raise', 'skip' or 'replace', not {on_error!r}")
    return on_error


def output_dtype(dtype: torch.dtype | None) -> torch.dtype | None:
    if dtype is not None and dtype not in _DTYPES:
        raise ValueError(f"dtype must be one of {_DTYPES}, not {dtype!r}")
    return dtype


def can_pin(pin_memory: bool) -> bool:
    if pin_memory and not torch.cuda.is_available():
        warnings.warn("pin_memory is ignored, since there is no CUDA device", stacklevel=3)
        return False
    return bool(pin_memory)


def hook(name: str, function: Any) -> Any:
    if function is not None and not callable(function):
        raise TypeError(f"{name} must be a function, not {function!r}")
    return function


def cache(asked: Any, dataset: Any) -> Cache | None:
    if asked is None:
        return None
    if not isinstance(asked, str | Cache):
        raise TypeError(
            f"cache must be a level such as 'decoded', or a stoker.Cache; not {asked!r}"
        )
    chosen = Cache(asked) if isinstance(asked, str) else asked  # type: ignore[arg-type]
    has_indices = hasattr(dataset, "__len__") and not isinstance(dataset, IterableDataset)
    if chosen.level == "transformed" and not has_indices:
        raise ValueError(
            "a 'transformed' cache needs a dataset with a length, whose samples can be indexed"
        )
    return chosen


def executor(asked: Any, dataset: Any, cache: Cache | None) -> RayExecutor | None:
    if asked is None:
        return None
    if not isinstance(asked, RayExecutor) and not (isinstance(asked, str) and asked == "ray"):
        raise (ValueError if isinstance(asked, str) else TypeError)(
            f"executor must be None, 'ray' or a stoker.integrations.RayExecutor, not {asked!r}"
        )
    if isinstance(dataset, IterableDataset):
        raise ValueError(
            "executor needs samples that can be indexed; "
            "no other actor could make an IterableDataset's batch again"
        )
    if cache and cache.level != "transformed":
        raise ValueError(
            f"executor cannot be combined with the cache level {cache.level!r}: that is kept on "
            "this host, and the actors read the files on theirs; 'transformed' does work"
        )
    import_extra("ray", "ray")
    return _checked_executor(asked) if isinstance(asked, RayExecutor) else RayExecutor()


def _checked_executor(asked: RayExecutor) -> RayExecutor:
    if reserved := sorted(RESERVED_OPTIONS.intersection(asked.options)):
        raise ValueError(f"the loader manages its actors, so options cannot have {reserved}")
    if not asked.start_timeout > 0:
        raise ValueError(f"start_timeout must be above 0, not {asked.start_timeout!r}")
    return replace(
        asked,
        actors=optional_number("actors", asked.actors, 1),
        threads=optional_number("threads", asked.threads, 1),
        options=dict(asked.options),
    )


def transfer(device: Any, on_host: FieldNames, cache: Cache | None) -> Transfer | None:
    kept_on = None if cache is None or cache.device is None else checked_device(cache.device)
    chosen = kept_on if device is None else checked_device(device)
    if chosen is None:
        return None
    if kept_on and (kept_on.type != chosen.type or len({kept_on.index, chosen.index} - {None}) > 1):
        raise ValueError(f"the cache is on {kept_on}, and the batches are to go to {chosen}")
    chosen = kept_on if kept_on and chosen.index is None else chosen
    return Transfer(chosen, checked_fields(on_host))


def size_controller(
    batch_size: Any, dataset: Any, transfer: Transfer | None
) -> BatchSizeController | None:
    if not isinstance(batch_size, AdaptiveBatchSize):
        return None
    if isinstance(dataset, IterableDataset):
        raise ValueError("an adaptive batch size needs samples that can be indexed")
    read_memory: Callable[[], float] = host.used_memory_share
    if callable(batch_size.memory):
        read_memory = batch_size.memory
    elif batch_size.memory == "device":
        read_memory = partial(
            memory.peak_share, transfer.device if transfer else memory.default_device()
        )
    return BatchSizeController(batch_size, read_memory, size_of(dataset))

"""Checks the Loader's arguments and fills in their defaults."""

import multiprocessing
import operator
import warnings
from dataclasses import replace
from multiprocessing.context import BaseContext
from typing import Any

import torch
from torch.utils.data import IterableDataset, IterDataPipe

from stoker.engine import host
from stoker.order import samplers
from stoker.order.course import Ordering
from stoker.order.sharing import Ranks
from stoker.sources.opening import opened_if_path
from stoker.sources.source import is_source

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


def checked_ordering(dataset: Any, asked: Ordering) -> Ordering:
    has_sampler = asked.own_sampler is not None
    if asked.sampler is not None and asked.shuffle:
        raise ValueError("sampler cannot be combined with shuffle")
    if asked.batch_sampler is not None:
        if asked.batch_size != 1 or asked.shuffle or asked.drop_last or asked.sampler is not None:
            raise ValueError(
                "batch_sampler cannot be combined with batch_size, shuffle, sampler or drop_last"
            )
        asked = replace(asked, batch_size=None)
    elif asked.batch_size is None and asked.drop_last:
        raise ValueError("drop_last needs a batch_size")
    if asked.repeats > 1 and has_sampler and not samplers.is_weighted(asked.sampler):
        raise ValueError("repeats cannot be combined with a sampler of your own")
    if isinstance(dataset, IterableDataset):
        _check_for_stream(asked)
    elif not has_sampler and not hasattr(dataset, "__len__"):
        raise TypeError(
            f"dataset needs a __len__ or a sampler, and {type(dataset).__name__} has none"
        )
    return asked


def _check_for_stream(asked: Ordering) -> None:
    used = {
        "shuffle": asked.shuffle,
        "sampler": asked.own_sampler is not None,
        "repeats": asked.repeats > 1,
        "distributed": bool(asked.distributed),
        "on_error": asked.finds_stand_ins,
    }
    if name := next((name for name, is_used in used.items() if is_used), None):
        raise ValueError(
            f"{name} needs samples that can be indexed; "
            "an IterableDataset has to shuffle, shard and skip by itself"
        )


def chosen_seed(
    seed: int | None, generator: torch.Generator | None, asked: Ordering
) -> tuple[int, bool]:
    """The seed, and whether it was drawn. Ranks that will not compare theirs need a fixed one."""
    if seed is not None:
        return operator.index(seed) % (1 << 64), False
    if generator is None and isinstance(asked.distributed, Ranks):
        return 0, False
    device = "cpu" if generator is None else generator.device
    return int(torch.randint(1 << 53, (), generator=generator, device=device)), True


def workers(num_workers: int | None, dataset: Any) -> int:
    if num_workers is not None:
        return whole_number("num_workers", num_workers, 0)
    # Each worker would give all the samples of a stream that does not shard itself.
    return 0 if isinstance(dataset, IterableDataset) else host.default_workers()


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

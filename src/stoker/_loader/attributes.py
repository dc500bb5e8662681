"""The attributes that a Loader shares with DataLoader, and those for its transforms."""

from collections.abc import Callable
from dataclasses import replace
from multiprocessing.context import BaseContext
from typing import Any

import torch
from torch.utils.data import SequentialSampler, default_collate, default_convert

from stoker._base.callers import is_lightning_asking_to_overfit
from stoker._loader import arguments
from stoker._loader.iterator import LoaderState
from stoker._sampling.views import EpochBatchSampler
from stoker._sources.subsets import applied_by, has_own_inside

_DATALOADERS_PREFETCH_FACTOR = 2


def default_collate_fn(batched: bool) -> Callable[[Any], Any]:
    return default_collate if batched else default_convert


class LoaderAttributes:
    """A base of Loader. An assignment is checked at once, and takes effect in the next epoch."""

    def __init__(self, state: LoaderState, generator: torch.Generator | None) -> None:
        self._state = state
        self._generator = generator
        self._batch_sampler = EpochBatchSampler(state.sampler)

    @property
    def dataset(self) -> Any:
        return self._state.dataset

    @property
    def batch_size(self) -> int | None:
        """The batch size of this rank. If it is adaptive, this is the latest one."""
        return self._state.sampler.batch_size

    @property
    def drop_last(self) -> bool:
        return self._state.sampler.options.drop_last

    @property
    def sampler(self) -> Any:
        """The sampler that was given, or else one that yields this rank's indices in this epoch."""
        options = self._state.sampler.options
        if options.shuffle and is_lightning_asking_to_overfit():
            self._state.sampler.overfits = True
            return SequentialSampler(self.dataset)
        return self._batch_sampler.own_sampler if options.sampler is None else options.sampler

    @property
    def batch_sampler(self) -> Any:
        sampler = self._state.sampler
        has_fixed_size = sampler.options.batch_size is not None and not sampler.size_controller
        return self._batch_sampler if has_fixed_size else sampler.options.batch_sampler

    @property
    def generator(self) -> torch.Generator | None:
        return self._generator

    @generator.setter
    def generator(self, generator: torch.Generator | None) -> None:
        self._state.sampler.use_generator(generator)
        self._generator = generator

    @property
    def transform(self) -> Any:
        """The transform that is in use, whether the loader or the dataset holds it."""
        return self._transform("transform")

    @transform.setter
    def transform(self, transform: Any) -> None:
        self._change_transform("transform", transform)

    @property
    def target_transform(self) -> Any:
        return self._transform("target_transform")

    @target_transform.setter
    def target_transform(self, transform: Any) -> None:
        self._change_transform("target_transform", transform)

    @property
    def collate_fn(self) -> Callable[[Any], Any]:
        output = self._state.options.output
        given = output.collate_fn
        return default_collate_fn(output.batched) if given is None else given

    @collate_fn.setter
    def collate_fn(self, collate_fn: Callable[[Any], Any] | None) -> None:
        is_default = collate_fn is default_collate_fn(self._state.options.output.batched)
        self._change_output(collate_fn=None if is_default else collate_fn)

    @property
    def pin_memory(self) -> bool:
        return self._state.options.output.pinned

    @pin_memory.setter
    def pin_memory(self, pin_memory: bool) -> None:
        self._change_output(pinned=arguments.can_pin(pin_memory))

    @property
    def num_workers(self) -> int:
        """The number that was given, or else how many threads the loader has chosen."""
        if (asked := self._state.options.workers.count) is not None:
            return asked
        return self._state.engine.parallelism(self._state.latest_plan()).cores

    @num_workers.setter
    def num_workers(self, count: int | None) -> None:
        self._change_workers(count=arguments.optional_number("num_workers", count, 0))

    @property
    def prefetch_factor(self) -> int | None:
        workers = self._state.options.workers
        return workers.prefetch_factor or (_DATALOADERS_PREFETCH_FACTOR if workers.count else None)

    @prefetch_factor.setter
    def prefetch_factor(self, factor: int | None) -> None:
        checked = arguments.optional_number("prefetch_factor", factor, 1)
        self._change_workers(prefetch_factor=checked)

    @property
    def timeout(self) -> float:
        return self._state.options.workers.timeout

    @timeout.setter
    def timeout(self, timeout: float) -> None:
        self._change_workers(timeout=arguments.seconds(timeout))

    @property
    def worker_init_fn(self) -> Callable[[int], None] | None:
        return self._state.options.workers.init

    @worker_init_fn.setter
    def worker_init_fn(self, function: Callable[[int], None] | None) -> None:
        self._change_workers(init=arguments.hook("worker_init_fn", function))

    @property
    def persistent_workers(self) -> bool:
        return self._state.options.workers.persistent

    @property
    def multiprocessing_context(self) -> BaseContext | None:
        return self._state.options.workers.context

    @multiprocessing_context.setter
    def multiprocessing_context(self, context: BaseContext | str | None) -> None:
        self._change_workers(context=arguments.context(context))

    def _is_the_datasets(self, name: str) -> bool:
        is_given = getattr(self._state.options, name) is not None
        return self._state.is_replaced(name) if is_given else has_own_inside(self.dataset, name)

    def _transform(self, name: str) -> Any:
        if self._is_the_datasets(name):
            return applied_by(self.dataset, name)
        return getattr(self._state.options, name)

    def _change_transform(self, name: str, transform: Any) -> None:
        if self._is_the_datasets(name):
            raise ValueError(
                f"the dataset applies its own {name}, and the loader never modifies a dataset; "
                f"set loader.dataset.{name} instead, or that of the dataset inside a subset"
            )
        self._state.change(**{name: transform})

    def _change_output(self, **changes: Any) -> None:
        self._state.change(output=replace(self._state.options.output, **changes))

    def _change_workers(self, **changes: Any) -> None:
        self._state.change(workers=replace(self._state.options.workers, **changes))

"""The Loader: wires the parts together and holds the position."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import replace
from multiprocessing.context import BaseContext
from typing import Any, Literal

import torch
from PIL import Image
from torch.utils.data import default_collate, default_convert

from stoker._base.errors import DataError
from stoker._codecs.pillow import DecodeOptions
from stoker._engine.cache.settings import Cache, Level
from stoker._engine.executors.ray.settings import RayExecutor
from stoker._engine.plan import ExecutionPlan, OutputOptions, WorkerOptions
from stoker._loader import arguments
from stoker._loader.checks import warn_of_frozen_draws
from stoker._loader.explain import explain_plan
from stoker._loader.iterator import LoaderIterator, LoaderState
from stoker._loader.planning import LoaderOptions
from stoker._loader.preview import preview_batch
from stoker._loader.state import State
from stoker._loader.stats import Stats
from stoker._loader.trace import Trace, trace_batch
from stoker._sampling.adaptive import AdaptiveBatchSize
from stoker._sampling.batch_indices import BatchIndices
from stoker._sampling.index_sampler import IndexSampler, SamplerOptions
from stoker._sampling.paced import recorded_step
from stoker._sampling.progress import checked_epoch
from stoker._sampling.sampler import shown_samplers
from stoker._sampling.streams import StreamOrder
from stoker._sources.fingerprint import Fingerprint, take_fingerprint
from stoker._sources.unwrapping import unwrap_dataset
from stoker._transforms.plan.plan import Transform


class Loader:
    """Batches of images, as torch's DataLoader would give them.

    Each `for` loop is the next epoch. A sample depends only on the data, the seed, the epoch and
    its position in that epoch.

    Args:
        dataset: A path or a URL for `stoker.open`, a `stoker.Source`, or any torch Dataset.
            Sources, known datasets and subsets of these are read natively.
        batch_size: For each rank: a number, or a `stoker.AdaptiveBatchSize`.
        transform: torchvision, timm or `stoker.ops` transforms, any callable, or a list of these,
            for a dataset that has none of its own. `explain` shows which steps are native.
        sample_hook: A function of (image, target) that returns a new target, after the transforms.
        batch_hook: A function of the batch that returns a new one. It runs in this process, once
            the batch is on its device, and may use the model.
        repeats: Repeated augmentation. Each sample comes this many times in a row, with other
            draws, and the epoch keeps its length.
        seed: Decides the order and every draw. None takes one from `generator`, or else from torch.
        distributed: True shares each epoch out among the ranks of the process group, and
            (rank, world_size) does so without one. False gives every rank all the samples.
        num_workers: Threads, or processes if your own code has to run. With None, native work takes
            all the cores allowed, and your code runs in this process. 0 uses the caller's thread.
        device: Batches come on it. Their bytes are copied a batch ahead, and become floats there.
        on_host: Fields that stay off the device: names at any depth, or positions in the batch.
        dtype: Casts float output; uint8 output stays as it is.
        channels_last: Gives images in `torch.channels_last` memory format.
        mix: v2.MixUp, v2.CutMix, a v2.RandomChoice of them, timm's Mixup, or any function of
            (images, labels). It is applied to each batch.
        cache: "encoded", "coefficients", "decoded", "transformed" or a `stoker.Cache`.
        on_error: "skip" leaves a bad sample out, and "replace" puts another in its place.
        allow_truncated: Accepts files that end too soon, as Pillow can.
        exif_orientation: Turns each image upright before the transform.
        executor: "ray" or a `stoker.integrations.RayExecutor` has Ray actors make the batches,
            in place of `num_workers`. None makes them on this host.
        prefetch_factor: Batches made ahead for each worker. By default a process has two and an
            actor three; threads have two in all, or enough for 32 samples each.
        in_order, pin_memory_device: Taken so that any call of DataLoader works, and ignored.
            Batches always come in order, and torch has deprecated the second.

    The other arguments mean what they do for DataLoader.
    """

    def __init__(
        self,
        dataset: Any,
        batch_size: int | AdaptiveBatchSize | None = 1,
        shuffle: bool | None = False,
        *,
        transform: Transform | Sequence[Transform] | None = None,
        target_transform: Transform | None = None,
        sample_hook: Callable[[Any, Any], Any] | None = None,
        batch_hook: Callable[[Any], Any] | None = None,
        drop_last: bool = False,
        repeats: int = 1,
        seed: int | None = None,
        distributed: bool | tuple[int, int] | None = None,
        num_workers: int | None = None,
        device: torch.device | str | int | None = None,
        on_host: Sequence[str | int] = (),
        dtype: torch.dtype | None = None,
        channels_last: bool = False,
        mix: Callable[..., Any] | None = None,
        cache: Level | Cache | None = None,
        on_error: Literal["raise", "skip", "replace"] = "raise",
        allow_truncated: bool = False,
        exif_orientation: bool = False,
        executor: Literal["ray"] | RayExecutor | None = None,
        sampler: Iterable[Any] | None = None,
        batch_sampler: Iterable[Any] | None = None,
        collate_fn: Callable[[Any], Any] | None = None,
        pin_memory: bool = False,
        prefetch_factor: int | None = None,
        worker_init_fn: Callable[[int], None] | None = None,
        generator: torch.Generator | None = None,
        timeout: float = 0,
        persistent_workers: bool = False,
        multiprocessing_context: BaseContext | str | None = None,
        in_order: bool = True,
        pin_memory_device: str = "",
    ) -> None:
        dataset = arguments.opened(dataset)
        cache = arguments.cache(cache, dataset)
        transfer = arguments.transfer(device, on_host, cache)
        size_controller = arguments.size_controller(batch_size, dataset, transfer)
        if size_controller and batch_sampler is not None:
            raise ValueError("batch_sampler cannot be combined with an adaptive batch size")
        asked = SamplerOptions(
            batch_size=size_controller.rule.start
            if size_controller
            else arguments.optional_number("batch_size", batch_size, 1),
            shuffle=bool(shuffle),
            drop_last=bool(drop_last),
            repeats=arguments.whole_number("repeats", repeats, 1),
            sampler=sampler,
            batch_sampler=batch_sampler,
            distributed=arguments.ranks(distributed),
            finds_replacements=arguments.error_policy(on_error) != "raise",
        )
        ordering = arguments.checked_ordering(dataset, asked)
        batched = ordering.batch_size is not None or batch_sampler is not None
        output = OutputOptions(
            batch_size=ordering.batch_size,
            batched=batched,
            collate_fn=None if collate_fn is _default_collate_fn(batched) else collate_fn,
            dtype=arguments.output_dtype(dtype),
            channels_last=bool(channels_last),
            pinned=arguments.can_pin(pin_memory),
        )
        workers = WorkerOptions(
            count=arguments.optional_number("num_workers", num_workers, 0),
            prefetch_factor=arguments.optional_number("prefetch_factor", prefetch_factor, 1),
            timeout=arguments.seconds(timeout),
            persistent=bool(persistent_workers),
            init=worker_init_fn,
            context=arguments.context(multiprocessing_context),
            ray=arguments.executor(executor, dataset, cache),
        )
        options = LoaderOptions(
            transform=transform,
            target_transform=target_transform,
            sample_hook=arguments.hook("sample_hook", sample_hook),
            output=output,
            batch_hook=arguments.hook("batch_hook", batch_hook),
            transfer=transfer,
            cache=cache,
            decoding=DecodeOptions(bool(allow_truncated), bool(exif_orientation)),
            on_error=on_error,
            workers=workers,
        )
        seeds = arguments.chosen_seed(seed, generator, ordering)
        self._index_sampler = IndexSampler(dataset, ordering, size_controller, *seeds)
        self._state = LoaderState(dataset, options, mix, self._index_sampler)
        self._sampler, self._batch_sampler = shown_samplers(self._index_sampler)
        spec = self._state.plan().spec  # A mistake should show here, not at the first batch.
        if spec.fixed_seeds and any(plan.program.is_random for plan in spec.plans):
            warn_of_frozen_draws(self._index_sampler)

    @property
    def dataset(self) -> Any:
        return self._state.dataset

    @property
    def batch_size(self) -> int | None:
        """If it is adaptive, the latest."""
        return self._index_sampler.batch_size

    @property
    def device(self) -> torch.device | None:
        transfer = self._state.options.transfer
        return transfer.device if transfer else None

    @property
    def drop_last(self) -> bool:
        return self._index_sampler.ordering.drop_last

    @property
    def num_workers(self) -> int:
        """The number that was given, or else how many threads the loader has chosen."""
        if (asked := self._state.options.workers.count) is not None:
            return asked
        return self._state.engine.parallelism(self._state.latest_plan()).cores

    @property
    def pin_memory(self) -> bool:
        return self._state.options.output.pinned

    @pin_memory.setter
    def pin_memory(self, pin_memory: bool) -> None:
        self._change_output(pinned=arguments.can_pin(pin_memory))

    @property
    def collate_fn(self) -> Callable[[Any], Any]:
        output = self._state.options.output
        return (
            _default_collate_fn(output.batched) if output.collate_fn is None else output.collate_fn
        )

    @collate_fn.setter
    def collate_fn(self, collate_fn: Callable[[Any], Any] | None) -> None:
        is_default = collate_fn is _default_collate_fn(self._state.options.output.batched)
        self._change_output(collate_fn=None if is_default else collate_fn)

    @property
    def sampler(self) -> Any:
        """The one given; or this rank's indices in this epoch, with the loader's `set_epoch`."""
        return self._sampler

    @property
    def batch_sampler(self) -> Any:
        return self._batch_sampler

    @property
    def epoch(self) -> int:
        """The epoch in progress; once a loop has run to its end, the next one."""
        return self._index_sampler.current_progress().current_epoch

    @property
    def padding(self) -> int:
        """How many samples at the end of the batch just delivered are only repeats."""
        return self._state.padding

    @property
    def mixup_enabled(self) -> bool:
        """Whether the next loop mixes. For timm's mixers this is their own switch."""
        return self._state.mixup_enabled

    @mixup_enabled.setter
    def mixup_enabled(self, enabled: bool) -> None:
        self._state.mix_is_on = bool(enabled)
        if switch := self._state.mix_switch:
            switch.mixup_enabled = bool(enabled)

    def __len__(self) -> int:
        """The steps of a whole epoch, also after a resume."""
        return self._state.count_steps()

    def __bool__(self) -> bool:
        return self._index_sampler.size_controller is not None or len(self) > 0

    def __iter__(self) -> LoaderIterator:
        return LoaderIterator(self._state)

    def __enter__(self) -> "Loader":
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def set_epoch(self, epoch: int, *, step: int | None = None) -> None:
        """Makes the next loop run `epoch`: from its start, or from a loaded state inside it.

        With `step` it starts there, for a checkpoint that counts steps and holds no state.
        """
        if step is not None:
            before = self._plan_and_step(epoch, step - 1)[1].reached if step else 0
            self._index_sampler.load(self._index_sampler.seed(), checked_epoch(epoch), before, None)
        self._index_sampler.set_epoch(epoch)

    def state_dict(self) -> dict[str, Any]:
        """The position after the last batch delivered: small, safe for JSON, equal on all ranks."""
        if (
            self._state.fingerprint is None
            or self._state.fingerprint.size != self._index_sampler.size
        ):
            self._state.fingerprint = self._take_fingerprint()
        index_sampler, progress = self._index_sampler, self._index_sampler.current_progress()
        return State(
            seed=index_sampler.seed(),
            epoch=progress.epoch,
            position=progress.position,
            streams=progress.streams,
            shuffle=index_sampler.ordering.shuffle,
            order=index_sampler.order().name,
            data=self._state.fingerprint,
            sizes=index_sampler.size_controller.to_dict()
            if index_sampler.size_controller
            else None,
        ).to_dict()

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Makes the next loop continue where `state` was taken, with its seed.

        Raises ValueError, with the reason, if the state is damaged or from other data.
        """
        saved, index_sampler = State.from_dict(state), self._index_sampler
        self._state.fingerprint = None
        data = self._take_fingerprint(in_full=state["version"] == 1)
        saved.check_fits(data, index_sampler.ordering.shuffle, index_sampler.order().name)
        index_sampler.check_position(saved.position)
        if saved.streams:
            copies = self._state.engine.parallelism(self._state.plan()).dataset_copies
            saved.check_streams_fit(copies, index_sampler.rank)
        if index_sampler.size_controller:
            index_sampler.size_controller.load(saved.sizes)
        index_sampler.load(saved.seed, saved.epoch, saved.position, saved.streams)

    def batch_at(self, epoch: int, step: int) -> Any:
        """Makes any one batch, at the cost of one batch. The loader's position does not move."""
        result = self._state.engine.make_batch(*self._plan_and_step(epoch, step))
        if result.is_skipped:
            raise DataError(
                f"step {step} has no batch, since all of it is skipped: {result.failures}"
            )
        return result.batch

    def trace(self, epoch: int, step: int) -> list[Trace]:
        """Returns the index, name and random parameters of each sample of a batch."""
        return trace_batch(self._state.engine, *self._plan_and_step(epoch, step))

    def preview(self, epoch: int = 0, step: int = 0) -> Image.Image:
        """Returns a labelled contact sheet of that batch, with its normalising undone."""
        return preview_batch(self._state.engine, *self._plan_and_step(epoch, step), step)

    def stats(self) -> Stats:
        """Returns speed, waiting, caches, memory and failures. Print it, or use `as_dict()`."""
        plan, engine = self._state.latest_plan(), self._state.engine
        return self._state.metrics.stats(
            plan, engine.parallelism(plan), engine.cache_usage(), engine.index_bytes(plan)
        )

    def explain(self) -> str:
        """Says how batches are made: what is native, what is not, and why."""
        state, seed = self._state, self._index_sampler.seed()
        plan = state.plan()
        return explain_plan(plan, state.engine.parallelism(plan), seed, state.metrics.index_problem)

    def close(self) -> None:
        """Stops the workers, and frees their batches and the cache. A later epoch starts anew."""
        self._state.close()

    def _change_output(self, **changes: Any) -> None:
        options = self._state.options
        self._state.options = replace(options, output=replace(options.output, **changes))

    def _plan_and_step(self, epoch: int, step: int) -> tuple[ExecutionPlan, BatchIndices]:
        # The seed comes first: a plan with fixed seeds needs the one that all ranks have.
        place = (self._index_sampler.seed(), checked_epoch(epoch), step)
        plan = self._state.plan()
        if isinstance(plan.order, StreamOrder):
            raise TypeError("an IterableDataset's batches can only be made in order")
        if plan.size_controller:
            return plan, recorded_step(plan.size_controller, plan.order, *place)
        return plan, plan.order.step_at(*place)

    def _take_fingerprint(self, in_full: bool = False) -> Fingerprint:
        data = unwrap_dataset(self.dataset)
        return take_fingerprint(self._index_sampler.size, data.index_map, data.source_set, in_full)


def _default_collate_fn(batched: bool) -> Callable[[Any], Any]:
    return default_collate if batched else default_convert

"""The Loader: wires the parts together and holds the position."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import replace
from functools import partial
from multiprocessing.context import BaseContext
from typing import Any, Literal, TypeVar

import torch
from PIL import Image
from torch.utils.data import default_collate, default_convert

from stoker._base.errors import DataError
from stoker._base.fields import GeometryFound
from stoker._codecs.pillow import DecodeOptions
from stoker._engine.cache.settings import Cache, Level
from stoker._engine.interleaving import count_streams
from stoker._engine.lookahead import make_one_batch
from stoker._engine.ray.settings import RayExecutor
from stoker._engine.work import Crew, Handover, Output, Work
from stoker._loader import arguments
from stoker._loader.explain import explain_work
from stoker._loader.loop import Loop, Run
from stoker._loader.planning import Wishes, plan_work
from stoker._loader.preview import preview_batch
from stoker._loader.state import State
from stoker._loader.stats import Stats
from stoker._loader.trace import Trace, trace_batch
from stoker._loader.unwrapping import unwrap_dataset
from stoker._loader.watch import warn_of_frozen_draws
from stoker._sampling.adaptive import AdaptiveBatchSize
from stoker._sampling.batch_indices import BatchIndices
from stoker._sampling.index_sampler import IndexSampler, SamplerOptions
from stoker._sampling.paced import recorded_step
from stoker._sampling.progress import checked_epoch
from stoker._sampling.sampler import shown_samplers
from stoker._sampling.streams import StreamOrder
from stoker._sources.fingerprint import Fingerprint, take_fingerprint
from stoker._transforms.plan.mixing import plan_mix
from stoker._transforms.plan.plan import Transform

_T = TypeVar("_T")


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
        num_workers: Threads, or processes if Python code has to run. None fits them to the cores
            allowed; 0 uses the caller's thread.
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
        self._dataset = arguments.opened(dataset)
        cache = arguments.cache(cache, self._dataset)
        transfer = arguments.transfer(device, on_host, cache)
        size_controller = arguments.size_controller(batch_size, self._dataset, transfer)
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
        ordering = arguments.checked_ordering(self._dataset, asked)
        batched = ordering.batch_size is not None or batch_sampler is not None
        output = Output(
            batch_size=ordering.batch_size,
            batched=batched,
            collate_fn=None if collate_fn is _default_collate_fn(batched) else collate_fn,
            dtype=arguments.output_dtype(dtype),
            channels_last=bool(channels_last),
            pinned=arguments.can_pin(pin_memory),
        )
        crew = Crew(
            count=arguments.workers(num_workers, self._dataset),
            prefetch_factor=arguments.optional_number("prefetch_factor", prefetch_factor, 1),
            timeout=arguments.seconds(timeout),
            persistent=bool(persistent_workers),
            init=worker_init_fn,
            context=arguments.context(multiprocessing_context),
            executor=arguments.executor(executor, self._dataset, cache),
        )
        self._wishes = Wishes(
            transform=transform,
            target_transform=target_transform,
            sample_hook=arguments.hook("sample_hook", sample_hook),
            output=output,
            handover=Handover(transfer, arguments.hook("batch_hook", batch_hook)),
            cache=cache,
            decoding=DecodeOptions(bool(allow_truncated), bool(exif_orientation)),
            on_error=on_error,
            crew=crew,
        )
        self._mix = mix
        self._mixup_enabled = True
        self._fingerprint: Fingerprint | None = None
        self._index_sampler = IndexSampler(
            self._dataset,
            ordering,
            size_controller,
            *arguments.chosen_seed(seed, generator, ordering),
        )
        self._run = Run(self._index_sampler)
        self._sampler, self._batch_sampler = shown_samplers(self._index_sampler)
        recipe = self._work().recipe  # A mistake should show here, not at the first batch.
        if recipe.frozen and any(plan.program.is_random for plan in recipe.plans):
            warn_of_frozen_draws(self._index_sampler)

    @property
    def dataset(self) -> Any:
        return self._dataset

    @property
    def batch_size(self) -> int | None:
        """If it is adaptive, the latest."""
        return self._index_sampler.batch_size

    @property
    def device(self) -> torch.device | None:
        transfer = self._wishes.handover.transfer
        return transfer.device if transfer else None

    @property
    def drop_last(self) -> bool:
        return self._index_sampler.ordering.drop_last

    @property
    def num_workers(self) -> int:
        return self._wishes.crew.count

    @property
    def pin_memory(self) -> bool:
        return self._wishes.output.pinned

    @pin_memory.setter
    def pin_memory(self, pin_memory: bool) -> None:
        self._change_output(pinned=arguments.can_pin(pin_memory))

    @property
    def collate_fn(self) -> Callable[[Any], Any]:
        output = self._wishes.output
        return (
            _default_collate_fn(output.batched) if output.collate_fn is None else output.collate_fn
        )

    @collate_fn.setter
    def collate_fn(self, collate_fn: Callable[[Any], Any] | None) -> None:
        is_default = collate_fn is _default_collate_fn(self._wishes.output.batched)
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
        return self._run.padding

    @property
    def mixup_enabled(self) -> bool:
        """Whether the next loop mixes. For timm's mixers this is their own switch."""
        if switch := self._mix_switch():
            return bool(switch.mixup_enabled)
        return self._mix is not None and self._mixup_enabled

    @mixup_enabled.setter
    def mixup_enabled(self, enabled: bool) -> None:
        self._mixup_enabled = bool(enabled)
        if switch := self._mix_switch():
            switch.mixup_enabled = bool(enabled)

    def __len__(self) -> int:
        """The steps of a whole epoch, also after a resume."""
        if self._index_sampler.size_controller:
            raise TypeError("with an adaptive batch size, the number of steps is not known ahead")
        return len(self._index_sampler.order())

    def __bool__(self) -> bool:
        return self._index_sampler.size_controller is not None or len(self) > 0

    def __iter__(self) -> Loop:
        return Loop(self._run, self._work_for_loop, self.__len__)

    def __enter__(self) -> "Loader":
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def set_epoch(self, epoch: int, *, step: int | None = None) -> None:
        """Makes the next loop run `epoch`: from its start, or from a loaded state inside it.

        With `step` it starts there, for a checkpoint that counts steps and holds no state.
        """
        if step is not None:
            before = self._step(self._work(), epoch, step - 1).reached if step else 0
            self._index_sampler.load(self._index_sampler.seed(), checked_epoch(epoch), before, None)
        self._index_sampler.set_epoch(epoch)

    def state_dict(self) -> dict[str, Any]:
        """The position after the last batch delivered: small, safe for JSON, equal on all ranks."""
        if self._fingerprint is None or self._fingerprint.size != self._index_sampler.size:
            self._fingerprint = self._take_fingerprint()
        index_sampler, progress = self._index_sampler, self._index_sampler.current_progress()
        return State(
            seed=index_sampler.seed(),
            epoch=progress.epoch,
            position=progress.position,
            streams=progress.streams,
            shuffle=index_sampler.ordering.shuffle,
            order=index_sampler.order().name,
            data=self._fingerprint,
            sizes=index_sampler.size_controller.to_dict()
            if index_sampler.size_controller
            else None,
        ).to_dict()

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Makes the next loop continue where `state` was taken, with its seed.

        Raises ValueError, with the reason, if the state is damaged or from other data.
        """
        saved, index_sampler = State.from_dict(state), self._index_sampler
        self._fingerprint = None
        data = self._take_fingerprint(in_full=state["version"] == 1)
        saved.check_fits(data, index_sampler.ordering.shuffle, index_sampler.order().name)
        index_sampler.check_position(saved.position)
        if saved.streams:
            saved.check_streams_fit(count_streams(self._work()), index_sampler.rank)
        if index_sampler.size_controller:
            index_sampler.size_controller.load(saved.sizes)
        index_sampler.load(saved.seed, saved.epoch, saved.position, saved.streams)

    def batch_at(self, epoch: int, step: int) -> Any:
        """Makes any one batch, at the cost of one batch. The loader's position does not move."""
        made = self._revisit(make_one_batch, epoch, step)
        if made.is_gap:
            raise DataError(
                f"step {step} has no batch, since all of it is skipped: {made.failures}"
            )
        return made.batch

    def trace(self, epoch: int, step: int) -> list[Trace]:
        """The index, name and random draws of each sample of a batch."""
        return self._revisit(trace_batch, epoch, step)

    def preview(self, epoch: int = 0, step: int = 0) -> Image.Image:
        """A labelled contact sheet of that batch, with its normalising undone."""
        return self._revisit(partial(preview_batch, number=step), epoch, step)

    def stats(self) -> Stats:
        """Speed, waiting, caches, memory and failures so far. Print it, or use `as_dict()`."""
        readings = (
            list(self._index_sampler.size_controller.readings)
            if self._index_sampler.size_controller
            else []
        )
        stats = self._run.tally.snapshot(self.num_workers, self._run.cache.usage(), readings)
        troupe = self._run.workforce.troupe
        if troupe.team is None:
            return stats
        return replace(stats, workers=troupe.team.cores, index_bytes=troupe.index_bytes)

    def explain(self) -> str:
        """How batches are made: what is native, what is not, and why."""
        work = replace(self._work(), team=self._run.workforce.troupe.team)
        return explain_work(work, self._index_sampler.seed(), self._run.tally.index_problem)

    def close(self) -> None:
        """Stops the workers, and frees their batches and the cache. A later loop starts anew."""
        self._run.close()

    def _change_output(self, **changes: Any) -> None:
        self._wishes = replace(self._wishes, output=replace(self._wishes.output, **changes))

    def _step(self, work: Work, epoch: int, step: int) -> BatchIndices:
        if isinstance(work.order, StreamOrder):
            raise TypeError("an IterableDataset's batches can only be made in order")
        place = (self._index_sampler.seed(), checked_epoch(epoch), step)
        return (
            recorded_step(work.size_controller, work.order, *place)
            if work.size_controller
            else work.order.step_at(*place)
        )

    def _revisit(self, visit: Callable[[Work, BatchIndices], _T], epoch: int, step: int) -> _T:
        self._index_sampler.seed()  # Frozen draws need the one that all ranks have.
        work = self._run.cache.attached(self._work())
        try:
            return visit(work, self._step(work, epoch, step))
        except GeometryFound as found:
            self._run.geometry = found.kind
        return self._revisit(visit, epoch, step)

    def _mix_switch(self) -> Any:
        mixers = (self._mix, self._wishes.output.collate_fn)
        return next((mixer for mixer in mixers if hasattr(mixer, "mixup_enabled")), None)

    def _take_fingerprint(self, in_full: bool = False) -> Fingerprint:
        data = unwrap_dataset(self._dataset)
        return take_fingerprint(self._index_sampler.size, data.index_map, data.source_set, in_full)

    def _work_for_loop(self) -> Work:
        self._index_sampler.prepare_loop()
        self._fingerprint = None  # The user's dataset may have been edited.
        return self._run.workforce.staffed(self._run.cache.attached(self._work()))

    def _work(self) -> Work:
        """Made anew for every loop, since the dataset or its transform may have been changed."""
        mix = plan_mix(self._mix, self.mixup_enabled)
        wishes = replace(self._wishes, geometry=self._run.geometry)
        return plan_work(self._dataset, wishes, mix, self._index_sampler)


def _default_collate_fn(batched: bool) -> Callable[[Any], Any]:
    return default_collate if batched else default_convert

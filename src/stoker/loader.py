"""The Loader: wires the parts together and holds the position."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import replace
from multiprocessing.context import BaseContext
from typing import Any, Literal

import torch
from torch.utils.data import default_collate, default_convert

from stoker import arguments
from stoker.engine.interleaving import count_streams
from stoker.engine.lookahead import make_one_batch
from stoker.engine.stats import Stats
from stoker.engine.work import Crew, Output, Work
from stoker.errors import DataError
from stoker.explain import explain_work
from stoker.loop import Loop, Run
from stoker.order.course import Course, Ordering
from stoker.order.progress import checked_epoch
from stoker.order.sampler import shown_samplers
from stoker.order.step import Step
from stoker.order.streamed import Streamed
from stoker.pillow import Decoding
from stoker.plan.mixing import plan_mix
from stoker.plan.plan import Transform
from stoker.planning import Wishes, plan_work
from stoker.recognise import recognise
from stoker.sources.fingerprint import Fingerprint, take_fingerprint
from stoker.state import State
from stoker.trace import Trace, trace_batch


class Loader:
    """Batches of images, as torch's DataLoader would give them.

    Each `for` loop is the next epoch. A sample depends only on the data, the seed, the epoch and
    its position in that epoch.

    Args:
        dataset: A path or a URL for `stoker.open`, a `stoker.Source`, or any torch Dataset.
            Sources, known data sets and subsets of these are read natively.
        transform: torchvision, timm or `stoker.ops` transforms, any callable, or a list of these,
            for a data set that has none of its own. `explain` shows which steps are native.
        repeats: Repeated augmentation. Each sample comes this many times in a row, with other
            draws, and the epoch keeps its length.
        seed: Decides the order and every draw. None takes one from `generator`, or else from torch.
        distributed: True shares each epoch out among the ranks of the process group, and
            (rank, world_size) does so without one. False gives every rank all the samples.
        num_workers: Threads, or processes if Python code has to run. None fits them to the cores
            allowed; 0 uses the caller's thread.
        dtype: Casts float output; uint8 output stays as it is.
        channels_last: Gives images in `torch.channels_last` memory format.
        mix: v2.MixUp, v2.CutMix, a v2.RandomChoice of them, timm's Mixup, or any function of
            (images, labels). It is applied to each batch.
        on_error: "skip" leaves a bad sample out, and "replace" puts another in its place.
        allow_truncated: Accepts files that end too soon, as Pillow can.
        exif_orientation: Turns each image upright before the transform.
        prefetch_factor: Batches made ahead for each worker. By default a process has two; threads
            have two in all, or enough for 32 samples each.

    The other arguments mean what they do for DataLoader.
    """

    def __init__(
        self,
        dataset: Any,
        batch_size: int | None = 1,
        shuffle: bool | None = False,
        *,
        transform: Transform | Sequence[Transform] | None = None,
        target_transform: Transform | None = None,
        drop_last: bool = False,
        repeats: int = 1,
        seed: int | None = None,
        distributed: bool | tuple[int, int] | None = None,
        num_workers: int | None = None,
        dtype: torch.dtype | None = None,
        channels_last: bool = False,
        mix: Callable[..., Any] | None = None,
        on_error: Literal["raise", "skip", "replace"] = "raise",
        allow_truncated: bool = False,
        exif_orientation: bool = False,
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
    ) -> None:
        self._dataset = arguments.opened(dataset)
        asked = Ordering(
            batch_size=arguments.optional_number("batch_size", batch_size, 1),
            shuffle=bool(shuffle),
            drop_last=bool(drop_last),
            repeats=arguments.whole_number("repeats", repeats, 1),
            sampler=sampler,
            batch_sampler=batch_sampler,
            distributed=arguments.ranks(distributed),
            finds_stand_ins=arguments.error_policy(on_error) != "raise",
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
        )
        decoding = Decoding(bool(allow_truncated), bool(exif_orientation))
        self._wishes = Wishes(transform, target_transform, output, decoding, on_error, crew)
        self._mix = mix
        self._mixup_enabled = True
        self._fingerprint: Fingerprint | None = None
        self._course = Course(
            self._dataset, ordering, *arguments.chosen_seed(seed, generator, ordering)
        )
        self._run = Run(self._course)
        self._sampler, self._batch_sampler = shown_samplers(self._course)
        self._work()  # A mistake should show here, not at the first batch.

    @property
    def dataset(self) -> Any:
        return self._dataset

    @property
    def batch_size(self) -> int | None:
        return self._course.ordering.batch_size

    @property
    def drop_last(self) -> bool:
        return self._course.ordering.drop_last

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
        return self._course.current_progress().current_epoch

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
        return len(self._course.order())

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
            self._course.load(self._course.seed(), checked_epoch(epoch), before, None)
        self._course.set_epoch(epoch)

    def state_dict(self) -> dict[str, Any]:
        """The position after the last batch delivered: small, safe for JSON, equal on all ranks."""
        if self._fingerprint is None or self._fingerprint.size != self._course.size:
            self._fingerprint = self._take_fingerprint()
        course, progress = self._course, self._course.current_progress()
        return State(
            seed=course.seed(),
            epoch=progress.epoch,
            position=progress.position,
            streams=progress.streams,
            shuffle=course.ordering.shuffle,
            order=course.order().name,
            data=self._fingerprint,
        ).to_dict()

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Makes the next loop continue where `state` was taken, with its seed.

        Raises ValueError, with the reason, if the state is damaged or from other data.
        """
        saved, course = State.from_dict(state), self._course
        self._fingerprint = None
        data = self._take_fingerprint(in_full=state["version"] == 1)
        saved.check_fits(data, course.ordering.shuffle, course.order().name)
        if saved.streams:
            saved.check_streams_fit(count_streams(self._work()), course.rank)
        course.load(saved.seed, saved.epoch, saved.position, saved.streams)

    def batch_at(self, epoch: int, step: int) -> Any:
        """Makes any one batch, at the cost of one batch. The loader's position does not move."""
        work = self._work()
        made = make_one_batch(work, self._step(work, epoch, step))
        if made.is_gap:
            raise DataError(
                f"step {step} has no batch, since all of it is skipped: {made.failures}"
            )
        return made.batch

    def trace(self, epoch: int, step: int) -> list[Trace]:
        """The index, name and random draws of each sample of a batch."""
        work = self._work()
        return trace_batch(work, self._step(work, epoch, step))

    def stats(self) -> Stats:
        """Speed, waiting, failures and time per stage so far. Print it, or use `as_dict()`."""
        return self._run.tally.snapshot(self.num_workers)

    def explain(self) -> str:
        """How batches are made: what is native, what is not, and why."""
        return explain_work(self._work(), self._course.seed(), self.stats().index_problem)

    def close(self) -> None:
        """Stops the workers and frees what they made ahead. A later loop starts new ones."""
        self._run.close()

    def _change_output(self, **changes: Any) -> None:
        self._wishes = replace(self._wishes, output=replace(self._wishes.output, **changes))

    def _step(self, work: Work, epoch: int, step: int) -> Step:
        if isinstance(work.order, Streamed):
            raise TypeError("an IterableDataset's batches can only be made in order")
        return work.order.step_at(self._course.seed(), checked_epoch(epoch), step)

    def _mix_switch(self) -> Any:
        mixers = (self._mix, self._wishes.output.collate_fn)
        return next((mixer for mixer in mixers if hasattr(mixer, "mixup_enabled")), None)

    def _take_fingerprint(self, in_full: bool = False) -> Fingerprint:
        data = recognise(self._dataset)
        return take_fingerprint(self._course.size, data.arrangement, data.catalogue, in_full)

    def _work_for_loop(self) -> Work:
        self._course.prepare_loop()
        self._fingerprint = None  # The user's data set may have been edited.
        return self._work()

    def _work(self) -> Work:
        """Made anew for every loop, since the data set or its transform may have been changed."""
        mix = plan_mix(self._mix, self.mixup_enabled)
        return plan_work(self._dataset, self._wishes, mix, self._course)


def _default_collate_fn(batched: bool) -> Callable[[Any], Any]:
    return default_collate if batched else default_convert

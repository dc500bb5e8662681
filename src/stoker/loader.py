"""The Loader: wires the parts together and holds the position."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, Literal

import torch
from torch.utils.data import BatchSampler

from stoker import arguments
from stoker.engine import host
from stoker.engine.lookahead import make_one_batch
from stoker.engine.stats import Stats
from stoker.engine.work import Output, Work
from stoker.explain import explain_work
from stoker.loop import Loop, Run
from stoker.native.program import instruction_set
from stoker.order.progress import checked_epoch
from stoker.order.sampler import EpochSampler
from stoker.order.schedule import Schedule, Span
from stoker.plan.mixing import plan_mix
from stoker.plan.plan import Transform
from stoker.planning import check_mix_fits, plan_transform
from stoker.recognise import Recognised, own_source, recognise
from stoker.sources.fingerprint import Fingerprint, take_fingerprint
from stoker.sources.source import FileSource, Source
from stoker.state import State
from stoker.trace import Trace, trace_batch


class Loader:
    """Batches of images, as torch's DataLoader would give them.

    Each `for` loop is the next epoch. A sample depends only on the data, the seed, the epoch and
    its position in that epoch.

    Args:
        dataset: A folder's path, a `stoker.Source`, torchvision's ImageFolder, CIFAR, MNIST or
            SVHN, or any Dataset with a length. All but the last are read natively.
        transform: torchvision, timm or `stoker.ops` transforms, any callable, or a list of these,
            for a data set that has none of its own. `explain` shows which steps are native.
        seed: Decides the order and every draw. None takes one from `generator`, or else from torch.
        distributed: False confirms that every rank of a process group is to get all the samples.
        num_workers: Threads. None fits them to the cores allowed; 0 uses the caller's thread.
        dtype: Casts float output; uint8 output stays as it is.
        channels_last: Gives images in `torch.channels_last` memory format.
        mix: v2.MixUp, v2.CutMix, a v2.RandomChoice of them, timm's Mixup, or any function of
            (images, labels). It is applied to each batch.
        prefetch_factor: Batches made ahead for each worker. By default there are two in all, or
            enough for 32 samples a worker.
        persistent_workers: Changes nothing: threads always stay from one epoch to the next.

    The other arguments mean what they do for DataLoader.
    """

    def __init__(
        self,
        dataset: Any,
        batch_size: int = 1,
        shuffle: bool | None = False,
        *,
        transform: Transform | Sequence[Transform] | None = None,
        target_transform: Transform | None = None,
        drop_last: bool = False,
        seed: int | None = None,
        distributed: Literal[False] | None = None,
        num_workers: int | None = None,
        dtype: torch.dtype | None = None,
        channels_last: bool = False,
        mix: Callable[..., Any] | None = None,
        collate_fn: Callable[[list[Any]], Any] | None = None,
        pin_memory: bool = False,
        prefetch_factor: int | None = None,
        generator: torch.Generator | None = None,
        persistent_workers: bool = False,
    ) -> None:
        self._batch_size = arguments.whole_number("batch_size", batch_size, 1)
        self._shuffle = bool(shuffle)
        self._drop_last = bool(drop_last)
        self._alone_in_group = arguments.alone_in_group(distributed)
        workers = host.default_workers() if num_workers is None else num_workers
        self._workers = arguments.whole_number("num_workers", workers, 0)
        self._depth = arguments.depth(self._workers, self._batch_size, prefetch_factor)
        self._output = Output(
            collate_fn,
            arguments.output_dtype(dtype),
            bool(channels_last),
            arguments.can_pin(pin_memory),
        )
        self._given = {"transform": transform, "target_transform": target_transform}
        self._dataset = arguments.opened(dataset)
        self._own_source = own_source(self._dataset)
        self._mix = mix
        self._mixup_enabled = True
        self._fingerprint: Fingerprint | None = None
        self._run = Run(arguments.chosen_seed(seed, generator))
        self._sampler = EpochSampler(self._dataset, self._shuffle, self._run.progress)
        self._batch_sampler = BatchSampler(self._sampler, self._batch_size, self._drop_last)
        self._work()  # A mistake should show here, not at the first batch.

    @property
    def dataset(self) -> Any:
        return self._dataset

    @property
    def batch_size(self) -> int:
        return self._batch_size

    @property
    def drop_last(self) -> bool:
        return self._drop_last

    @property
    def num_workers(self) -> int:
        return self._workers

    @property
    def sampler(self) -> EpochSampler:
        """The current epoch's indices. Its `set_epoch` is the loader's."""
        return self._sampler

    @property
    def batch_sampler(self) -> BatchSampler:
        return self._batch_sampler

    @property
    def epoch(self) -> int:
        """The epoch in progress; once a loop has run to its end, the next one."""
        return self._run.progress.current_epoch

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
        return len(self._schedule())

    def __iter__(self) -> Iterator[Any]:
        return Loop(self._run, self._work_for_loop, self.__len__)

    def __enter__(self) -> "Loader":
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def set_epoch(self, epoch: int) -> None:
        """Makes the next loop run `epoch`: from its start, or from a loaded state inside it."""
        self._run.progress.set_epoch(epoch)

    def state_dict(self) -> dict[str, Any]:
        """The position after the last batch delivered: small, and safe for JSON."""
        progress = self._run.progress
        if self._fingerprint is None or self._fingerprint.size != len(self._dataset):
            self._fingerprint = take_fingerprint(len(self._dataset), self._source())
        state = State(
            progress.seed, progress.epoch, progress.position, self._shuffle, self._fingerprint
        )
        return state.to_dict()

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Makes the next loop continue where `state` was taken, with its seed.

        Raises ValueError, with the reason, if the state is damaged or from other data.
        """
        saved = State.from_dict(state)
        self._fingerprint = take_fingerprint(len(self._dataset), self._source())
        saved.check_fits(self._fingerprint, self._shuffle)
        self._run.progress.load(saved.seed, saved.epoch, saved.position, self._schedule())

    def batch_at(self, epoch: int, step: int) -> Any:
        """Makes any one batch, at the cost of one batch. The loader's position does not move."""
        return make_one_batch(self._work(), self._span(epoch, step))

    def trace(self, epoch: int, step: int) -> list[Trace]:
        """The index, name and random draws of each sample of a batch."""
        return trace_batch(self._work(), self._span(epoch, step))

    def stats(self) -> Stats:
        """Speed, waiting, index hits and time per stage so far. Print it, or use `as_dict()`."""
        return self._run.tally.snapshot(self._workers)

    def explain(self) -> str:
        """How batches are made: what is native, what is not, and why."""
        return explain_work(self._work(), self._run.progress.seed, self.stats().index_problem)

    def close(self) -> None:
        """Stops the threads and frees what they made ahead. A later loop starts new ones."""
        self._run.close()

    def _schedule(self) -> Schedule:
        return Schedule(len(self._dataset), self._batch_size, self._shuffle, self._drop_last)

    def _span(self, epoch: int, step: int) -> Span:
        return self._schedule().span_at(self._run.progress.seed, checked_epoch(epoch), step)

    def _mix_switch(self) -> Any:
        mixers = (self._mix, self._output.collate_fn)
        return next((mixer for mixer in mixers if hasattr(mixer, "mixup_enabled")), None)

    def _source(self) -> Source | None:
        return recognise(self._dataset, self._own_source).source

    def _chosen(self, name: str, data: Recognised) -> Any:
        """The transform or target_transform that the loader has to apply."""
        given, own = self._given[name], getattr(data, name)
        if given is not None and own is not None:
            raise ValueError(f"the data set already has a {name}; give it in one place only")
        # A data set that makes its own samples applies its own.
        return own if given is None and data.source is not None else given

    def _work_for_loop(self) -> Work:
        if not self._alone_in_group:
            arguments.refuse_process_group()
        if not isinstance(self._dataset, FileSource):
            self._fingerprint = None  # The user's data set may have been edited.
        return self._work()

    def _work(self) -> Work:
        """Made anew for every loop, since the data set or its transform may have been changed."""
        data = recognise(self._dataset, self._own_source)
        plan = plan_transform(self._chosen("transform", data), data.source, self._output)
        mix = plan_mix(self._mix, self.mixup_enabled)
        check_mix_fits(mix, plan)
        return Work(
            dataset=self._dataset,
            source=data.source,
            why_no_source=data.why_not,
            plan=plan,
            target_transform=self._chosen("target_transform", data),
            mix=mix,
            schedule=self._schedule(),
            output=self._output,
            workers=self._workers,
            depth=self._depth,
            simd=instruction_set(),
        )

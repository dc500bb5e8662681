"""The Loader: checks its arguments, wires the parts together, and saves and loads its state."""

import copy
import inspect
from collections.abc import Callable, Iterable, Mapping, Sequence
from multiprocessing.context import BaseContext
from typing import TYPE_CHECKING, Any, Generic, Literal, TypeVar

import torch
from PIL import Image

from stoker._base.errors import DataError
from stoker._codecs.pillow import DecodeOptions
from stoker._engine.cache.settings import Cache, Level
from stoker._engine.executors.ray.settings import RayExecutor
from stoker._engine.plan import ExecutionPlan, OutputOptions, WorkerOptions
from stoker._loader import arguments
from stoker._loader.attributes import LoaderAttributes, default_collate_fn
from stoker._loader.checks import warn_of_frozen_draws
from stoker._loader.explain import explain_plan
from stoker._loader.iterator import LoaderIterator, LoaderState
from stoker._loader.planning import LoaderOptions
from stoker._loader.preview import preview_batch
from stoker._loader.state import State
from stoker._loader.stats import Stats
from stoker._loader.summary import summary
from stoker._loader.trace import Trace, trace_batch
from stoker._sampling.adaptive import AdaptiveBatchSize, recorded_step
from stoker._sampling.buckets import AspectBuckets
from stoker._sampling.index_sampler import IndexSampler, SamplerOptions
from stoker._sampling.order import BatchIndices
from stoker._sampling.state import checked_epoch
from stoker._sampling.streams import StreamOrder
from stoker._sources.blending import indexed, shares_of
from stoker._sources.fingerprint import take_digests, take_fingerprint
from stoker._sources.unwrapping import unwrap_dataset
from stoker._transforms.plan.plan import Transform

if TYPE_CHECKING:  # With a default, a bare `Loader` is a complete annotation too.
    import typing_extensions

    _Sample_co = typing_extensions.TypeVar("_Sample_co", covariant=True, default=Any)
else:
    _Sample_co = TypeVar("_Sample_co", covariant=True)


class Loader(LoaderAttributes, Generic[_Sample_co]):
    """Batches of images, as torch's DataLoader would give them.

    It takes DataLoader's arguments in the same positions, and some keywords of its own. Each `for`
    loop is the next epoch. A sample depends only on the data, the seed, the epoch and its position
    in that epoch.

    A batch is what `default_collate` gives, such as `[images, labels]` with images of N x 3 x H x
    W. A transform that ends in a PIL image, or no transform, gives uint8. You may keep or edit a
    batch, since its memory is reused only once nothing refers to it.

    The loader has all of DataLoader's attributes, and assigning to one either takes effect in the
    next epoch or raises. You can set `transform`, `target_transform`, `collate_fn`, `pin_memory`,
    `num_workers`, `prefetch_factor`, `timeout`, `worker_init_fn`, `multiprocessing_context`,
    `generator` and `mixup_enabled`, and the `batch_size`, `drop_last` and `sampler` of
    `batch_sampler`. Without a sampler of yours, `sampler` and `batch_sampler` yield this rank's
    indices in the current epoch. `iter(loader).is_last` says whether the latest batch is known to
    be the epoch's last.

    The loader is a context manager, and `Loader[T]` works in annotations. It is not a subclass of
    DataLoader, because frameworks would rebuild it as a plain DataLoader.

    Args:
        dataset: Any torch Dataset, a `stoker.Source`, or anything that `stoker.open` takes.
        batch_size: The samples in a batch on each rank. None gives samples one by one, uncollated.
            A `stoker.AdaptiveBatchSize` makes the size follow the free memory, and a
            `stoker.AspectBuckets` groups images by their aspect ratios.
        shuffle: Gives each epoch another order of the whole dataset.
        sampler: Any sampler. A `WeightedRandomSampler` with no generator is computed from the seed,
            and any other runs as it is.
        batch_sampler: Any batch sampler.
        num_workers: The number of threads, or of processes if your own code has to run. With None,
            native work takes this rank's share of the cores, and your code runs in this process. 0
            does everything on the caller's thread.
        collate_fn: As for DataLoader. The pixel work before it stays native.
        pin_memory: As for DataLoader.
        drop_last: Leaves out an epoch's last global batch if it is short.
        timeout: As for DataLoader. It is a ValueError if batches would be made on the caller's
            thread, which nothing can interrupt.
        worker_init_fn: As for DataLoader. It is called only in worker processes.
        multiprocessing_context: As for DataLoader.
        generator: Gives the seed if `seed` is None. Seeding it again gives the next epoch a new
            seed, so the same `manual_seed` gives the same shuffle, as with DataLoader.
        transform: torchvision, timm, albumentations or `stoker.ops` transforms, any callable, or a
            list of these. It is an error if the dataset already has a transform.
        target_transform: The same for targets.
        sample_hook: A function of (image, target) that returns a new target. It runs in the worker,
            after the transforms.
        batch_hook: A function of the batch that returns a new one. It runs in this process once the
            batch is on its device and has been asked for, so it sees the model as the last step
            left it. `mix` comes after it.
        repeats: Repeated augmentation. Each sample comes this many times in a row, with different
            random parameters. As in timm, the epoch keeps its length, so it shows only that
            fraction of the samples.
        seed: Decides the order and all random numbers. None draws one from `generator`, or else
            from torch's global generator, when the loader is made.
        distributed: True shares each epoch out among the ranks of the default process group, which
            all use rank 0's seed if you give none. With no group there is one rank. `(rank,
            world_size)` does the same without a group, with a default seed of 0. False gives every
            rank all the samples. None is an error inside a group, unless there is a sampler or an
            IterableDataset.
        device: The device for the batches. Bytes are copied a batch ahead, and become floats there.
            Tensors are found at any depth of lists, tuples, dicts and dataclasses, and any other
            object with a `to` method is moved with that.
        on_host: Fields that stay off the device: names at any depth, or positions in the batch.
        dtype: Casts float output to float16, bfloat16, float32 or float64. uint8 output stays
            uint8, and asking for uint8 from a transform that makes floats is an error.
        channels_last: Gives images in `torch.channels_last` memory format.
        mix: v2.MixUp, v2.CutMix, a v2.RandomChoice of them, timm's Mixup, or any function of
            (images, labels). It is applied to each batch.
        cache: "encoded", "coefficients", "decoded", "transformed" or a `stoker.Cache`.
        on_error: "raise" raises when the bad sample's batch is due, "skip" leaves the sample out,
            and "replace" loads another in its place.
        allow_truncated: Accepts files that end too soon, with the pixels of Pillow's
            `LOAD_TRUNCATED_IMAGES`. It holds for this loader and for its dataset's calls of Pillow.
        exif_orientation: Turns each image upright before the transform, as
            `ImageOps.exif_transpose` does. It does not apply to a Dataset that opens its own files.
        lazy_images: Has the core do the pixel work of your own Pillow, torchvision and OpenCV
            calls. The batches are the same either way.
        executor: "ray" or a `stoker.integrations.RayExecutor` has Ray actors make the batches, in
            place of `num_workers`. None makes them on this host.
        prefetch_factor: Batches made ahead for each worker. By default a process has two and an
            actor three; threads have two in all, or enough for 32 samples each.
        persistent_workers: As for DataLoader, where the workers are processes.
        in_order: Has no effect, since batches always come in order.
        pin_memory_device: Has no effect, since memory is pinned for the current device.
    """

    def __init__(
        self,
        dataset: Any,
        batch_size: int | AdaptiveBatchSize | AspectBuckets | None = 1,
        shuffle: bool | None = False,
        sampler: Iterable[Any] | None = None,
        batch_sampler: Iterable[Any] | None = None,
        num_workers: int | None = None,
        collate_fn: Callable[[Any], Any] | None = None,
        pin_memory: bool = False,
        drop_last: bool = False,
        timeout: float = 0,
        worker_init_fn: Callable[[int], None] | None = None,
        multiprocessing_context: BaseContext | str | None = None,
        generator: torch.Generator | None = None,
        *,
        transform: Transform | Sequence[Transform] | None = None,
        target_transform: Transform | None = None,
        sample_hook: Callable[[Any, Any], Any] | None = None,
        batch_hook: Callable[[Any], Any] | None = None,
        repeats: int = 1,
        seed: int | None = None,
        distributed: bool | tuple[int, int] | None = None,
        device: torch.device | str | int | None = None,
        on_host: Sequence[str | int] = (),
        dtype: torch.dtype | None = None,
        channels_last: bool = False,
        mix: Callable[..., Any] | None = None,
        cache: Level | Cache | None = None,
        on_error: Literal["raise", "skip", "replace"] = "raise",
        allow_truncated: bool = False,
        exif_orientation: bool = False,
        lazy_images: bool = True,
        executor: Literal["ray"] | RayExecutor | None = None,
        prefetch_factor: int | None = None,
        persistent_workers: bool = False,
        in_order: bool = True,
        pin_memory_device: str = "",
    ) -> None:
        dataset = arguments.opened(dataset)
        cache = arguments.cache(cache, dataset)
        transfer = arguments.transfer(device, on_host, cache)
        size_controller = arguments.size_controller(batch_size, dataset, transfer)
        if size_controller and batch_sampler is not None:
            raise ValueError("batch_sampler cannot be combined with an adaptive batch size")
        buckets = batch_size if isinstance(batch_size, AspectBuckets) else None
        batch_size = buckets.batch_size if buckets else batch_size
        sampling = SamplerOptions(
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
            buckets=buckets,
            blend=shares_of(dataset),
        )
        sampling = arguments.with_batch_sampler(sampling)
        batched = sampling.batch_size is not None or batch_sampler is not None
        output = OutputOptions(
            batch_size=sampling.batch_size,
            batched=batched,
            collate_fn=None if collate_fn is default_collate_fn(batched) else collate_fn,
            dtype=arguments.output_dtype(dtype),
            channels_last=bool(channels_last),
            pinned=arguments.can_pin(pin_memory),
            is_blended=sampling.blend is not None,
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
            lazy_images=bool(lazy_images),
            workers=workers,
        )
        seeds = arguments.chosen_seed(seed, generator, sampling)
        self._index_sampler = IndexSampler(dataset, sampling, size_controller, *seeds)
        self._index_sampler.generator = generator if seed is None else None
        super().__init__(LoaderState(dataset, options, mix, self._index_sampler), generator)
        vars(self).update(in_order=in_order, pin_memory_device=pin_memory_device)
        spec = self._state.latest_plan().spec
        if spec.fixed_seeds and any(plan.program.is_random for plan in spec.plans):
            warn_of_frozen_draws(self._index_sampler)

    def __setattr__(self, name: str, value: Any) -> None:
        """Refuses to set an argument that only the constructor reads, as DataLoader does."""
        has_setter = getattr(getattr(type(self), name, None), "fset", None) is not None
        # Either value of in_order holds, since False only permits another order.
        is_fixed = name in ARGUMENTS and not has_setter and name != "in_order"
        if is_fixed and "_state" in vars(self):  # A subclass may keep its own arguments first.
            raise ValueError(f"{name} cannot be set after the Loader is made; make a new one")
        super().__setattr__(name, value)

    def __repr__(self) -> str:
        if "_state" not in vars(self):  # A debugger may look before the constructor has ended.
            return super().__repr__()
        return f"{type(self).__name__}({summary(self._state, self.transform)})"

    def __copy__(self) -> "Loader[_Sample_co]":
        """Returns a loader of the same objects, with its own settings, position and workers."""
        state, sampler = self._state, self._index_sampler
        own = (state, sampler, self._batch_sampler)
        shared = [value for value in vars(self).values() if not any(value is part for part in own)]
        shared += [state.dataset, state.options, state.mix, sampler.options]
        shared += sampler.user_sampler.layers if sampler.user_sampler else []
        return copy.deepcopy(self, {id(value): value for value in shared})

    @property
    def device(self) -> torch.device | None:
        transfer = self._state.options.transfer
        return transfer.device if transfer else None

    @property
    def epoch(self) -> int:
        """The epoch in progress, or the next one once an epoch has run to its end."""
        return self._index_sampler.current_state().show_epoch()

    @property
    def padding(self) -> int:
        """The number of samples at the end of the latest batch that are only repeats."""
        return self._state.padding

    @property
    def mixup_enabled(self) -> bool:
        """Whether the next epoch mixes. For timm's mixers this is their own switch."""
        return self._state.mixup_enabled

    @mixup_enabled.setter
    def mixup_enabled(self, enabled: bool) -> None:
        self._state.mix_is_on = bool(enabled)
        if switch := self._state.mix_switch:
            switch.mixup_enabled = bool(enabled)

    def __len__(self) -> int:
        """Returns the number of steps in a whole epoch, also after a resume."""
        return self._state.count_steps()

    def __bool__(self) -> bool:
        return self._index_sampler.size_controller is not None or len(self) > 0

    def __iter__(self) -> LoaderIterator:
        return LoaderIterator(self._state)

    def __enter__(self) -> "Loader[_Sample_co]":
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def set_epoch(self, epoch: int, *, step: int | None = None) -> None:
        """Makes the next iterator run `epoch`, from its start or from a loaded state inside it.

        With `step` it starts at that step, for a checkpoint that holds no state of the loader.
        """
        if step is None:
            self._index_sampler.set_epoch(epoch)
            return
        if self._index_sampler.user_sampler:
            self._index_sampler.set_epoch(epoch)  # The step is counted in that epoch's order.
        position = self._plan_and_step(epoch, step - 1)[1].reached if step else 0
        self._index_sampler.seek(epoch, position)

    def state_dict(self) -> dict[str, Any]:
        """Returns the position after the latest batch that was delivered.

        It fits JSON and is equal on all ranks, unless it holds the state of an IterableDataset. The
        first call hashes the dataset's paths and labels. A dataset that you can edit, such as an
        `ImageFolder`, is hashed again once in each epoch in which you save.
        """
        sampler, current = self._index_sampler, self._index_sampler.current_state()
        at = (
            current.progress.before
            if self._state.lightning.holds_a_batch
            else current.progress.after
        )
        fingerprint, digests = self._state.fingerprints()
        users, size_controller = sampler.user_sampler, sampler.size_controller
        return State(
            seed=sampler.seed(),
            epoch=at.epoch,
            position=at.samples,
            streams=at.streams,
            shuffle=sampler.options.shuffle,
            order=sampler.order().name,
            data=fingerprint,
            digests=digests,
            sizes=size_controller.to_dict() if size_controller else None,
            sampler=users.saved(at.epoch, at.samples, sampler.rank) if users else None,
            seeded_in_epoch=sampler.seeded_in_epoch,
            peeks=current.peeks_to_save,
        ).to_dict()

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Makes the next iterator continue where `state` was taken, with its seed.

        The state holds at another batch size, worker count or world size, with another transform,
        and after the data has been moved. `len(loader)` remains the length of a whole epoch.

        Labels are compared if they are known without loading the samples. Of a Dataset that makes
        its own samples, only the length and a subset's indices can be checked.

        Raises:
            ValueError: The state is damaged or from a later release; or the number of samples, a
                relative path, a label, their order, a subset's indices or the kind of order
                differs; or four images spread over the dataset all have other contents. The loader
                is then left as it was.
        """
        saved, sampler = State.from_dict(state), self._index_sampler
        data = unwrap_dataset(indexed(self.dataset))
        # A state has no probes if its dataset made its own samples, and then no file names either.
        source_set = data.source_set if saved.data.probes else None
        rows, in_full = (data.index_map, source_set), state["version"] == 1
        fingerprint = take_fingerprint(sampler.size, *rows, in_full)
        saved.check_fits(fingerprint, sampler.options.shuffle, sampler.order().name)
        if saved.digests:
            saved.check_digests(take_digests(*rows))
        sampler.check_position(saved.position)
        if saved.streams:
            copies = self._state.engine.parallelism(self._state.plan()).dataset_copies
            saved.check_streams_fit(copies, sampler.rank)
        sizes = sampler.size_controller.to_dict() if sampler.size_controller else None
        if sampler.size_controller:
            sampler.size_controller.load(saved.sizes)
        try:
            sampler.load(saved.seed, saved.epoch, saved.position, saved.streams, saved.sampler)
        except ValueError:
            if sampler.size_controller:
                sampler.size_controller.load(sizes)
            raise
        sampler.seeded_in_epoch = saved.seeded_in_epoch
        sampler.state.peeks = saved.peeks or sampler.state.peeks
        self._state.forget_fingerprints()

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
        """Returns a labelled contact sheet of the batch that `batch_at` makes.

        Each `Normalize` is undone. Values that still fit no picture are stretched, and the title
        says so; NaN and infinity are magenta. Boxes, masks and keypoints are drawn, and several
        views stand side by side. Mixed labels show their two largest shares, and labels are numbers
        after a `target_transform`. At most 1,024 samples are shown.
        """
        return preview_batch(self._state.engine, *self._plan_and_step(epoch, step), step)

    def stats(self) -> Stats:
        """Returns speed, waiting, caches, memory and failures. Print it, or use `as_dict()`."""
        state, is_iterating = self._state, self._index_sampler.state.is_iterating
        plan, engine = state.latest_plan() if is_iterating else state.plan(), state.engine
        return self._state.metrics.stats(
            plan, engine.parallelism(plan), engine.cache_usage(), engine.index_bytes(plan)
        )

    def explain(self) -> str:
        """Says how batches are made: what is native, what is not, and why."""
        state, seed = self._state, self._index_sampler.seed()
        plan = state.plan()
        return explain_plan(plan, state.engine.parallelism(plan), seed, self.stats())

    def close(self) -> None:
        """Stops the workers, and frees their batches and the cache. A later epoch starts anew."""
        self._state.close()

    def _plan_and_step(self, epoch: int, step: int) -> tuple[ExecutionPlan, BatchIndices]:
        # The seed comes first: a plan with fixed seeds needs the one that all ranks have.
        place = (self._index_sampler.seed(), checked_epoch(epoch), step)
        plan = self._state.plan()
        if isinstance(plan.order, StreamOrder):
            raise TypeError("an IterableDataset's batches can only be made in order")
        if plan.size_controller:
            return plan, recorded_step(plan.size_controller, plan.order, *place)
        return plan, plan.order.step_at(*place)


ARGUMENTS = frozenset(inspect.signature(Loader.__init__).parameters) - {"self"}

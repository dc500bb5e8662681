"""Fits aspect buckets to the user's data: checks the transform, and finds each image's bucket."""

from collections.abc import Iterable, Iterator, Sequence
from contextlib import nullcontext, suppress
from functools import partial
from itertools import takewhile
from typing import Any, NamedTuple

import numpy as np
from PIL import Image
from torchvision import transforms as v1
from torchvision.transforms import v2

from stoker._base.errors import DataError, cause_of, sample_error, transient_error
from stoker._base.indices import Indices
from stoker._base.names import step_name
from stoker._base.paired import parts_of
from stoker._base.progress import progress
from stoker._base.references import walk
from stoker._base.seeding import HeldGenerators, borrowed_generators, seed_generators, seeded
from stoker._codecs import pillow
from stoker._codecs.settings import truncated_files_allowed
from stoker._engine.plan import BatchSpec, Fetch
from stoker._sampling.buckets import AspectBuckets, Assignment, nearest_buckets
from stoker._sources.fingerprint import hash_rows
from stoker._sources.image_sizes import Headers, SizeOptions, read_sizes, stated_sizes
from stoker._sources.index_map import IndexMap
from stoker._sources.source import Source, with_own_transforms
from stoker._sources.stored import Stored
from stoker._sources.unwrapping import Leaf, Unwrapped, copy_of
from stoker._transforms.buckets import (
    NO_BUCKETS,
    ResizeToBucket,
    conditions_natively,
    size_on_arrival,
)
from stoker._transforms.fields import FieldPlan, known_motion
from stoker._transforms.lazy import LazyImages
from stoker._transforms.native import Size, ops
from stoker._transforms.plan.plan import Transform, TransformPlan
from stoker._transforms.plan.steps import flatten, is_fork, is_known, step_identity
from stoker._transforms.render import current_context

_NO_RESIZE = (
    "batch_size is an AspectBuckets, and {} has no stoker.ops.ResizeToBucket(); add that step, "
    "which brings each image to the size of its batch"
)
_MOST_FAIL = (
    "AspectBuckets has to load the dataset's samples in this process to measure them, and most "
    "fail, such as {}; if they load only in a worker, pass their sizes as image_sizes="
)
_LEAST_TRIED = 1024
_FLIPS = tuple(
    getattr(version, name)
    for version in (v1, v2)
    for name in ("RandomHorizontalFlip", "RandomVerticalFlip")
)
_CHUNK = 1 << 16


def check_bucket_steps(
    data: Unwrapped, transform: Any, spec: BatchSpec, buckets: AspectBuckets | None
) -> None:
    """Raises ValueError unless the transforms and the batch size both use buckets, or neither."""
    if buckets is None:
        for plan in {id(plan): plan for plan in spec.plans}.values():
            kinds = map(type, (*plan.steps, *plan.program.all_ops))
            if not {ResizeToBucket, ops.ResizeToBucket}.isdisjoint(kinds):
                raise ValueError(NO_BUCKETS)
        return
    checked: set[tuple[int, ...]] = set()
    conditioning: dict[bool, int] = {}  # The first part that has it, and the first that has not.
    for part, leaf in enumerate(data.leaves):
        steps = _steps_of(leaf, transform)
        if (key := (isinstance(leaf.source, str), *map(id, steps))) in checked:
            continue
        checked.add(key)
        found = _resizes_in(steps) or _resizes_in(r.value for r in walk(steps, lambda _: True))
        # A dataset that makes its own samples shows whether it has the step when it is measured.
        if not (found or isinstance(leaf.source, str)):
            whose = f"the transform of part {part}" if len(data.leaves) > 1 else "the transform"
            raise ValueError(_NO_RESIZE.format(whose))
        if conditions := any(step.conditioning for step in found):
            _check_crop_is_known(steps, None if data.why_not else spec.plans[part])
        if found:
            conditioning.setdefault(conditions, part)
    if len(conditioning) > 1:
        raise ValueError(
            f"ResizeToBucket has conditioning=True in part {conditioning[True]} and not in part "
            f"{conditioning[False]}, so their targets cannot share a batch; give it to both"
        )


def _steps_of(leaf: Leaf, transform: Any) -> list[Transform]:
    own = [step for step in leaf.transforms if callable(step) or isinstance(step, list | tuple)]
    return list(flatten([own, transform]))


def _resizes_in(values: Iterable[Any]) -> list[ResizeToBucket]:
    return [value for value in values if type(value) is ResizeToBucket]


def _before_resize(steps: Sequence[Transform]) -> list[Transform]:
    return list(takewhile(lambda step: type(step) is not ResizeToBucket, steps))


def _check_crop_is_known(steps: list[Transform], plan: TransformPlan | None) -> None:
    """Conditioning can follow flips that the core makes, and no other step that moves pixels."""
    if any(map(is_fork, steps)):
        raise ValueError("conditioning=True describes one crop, and the transform makes several")
    is_native = isinstance(plan, FieldPlan) and conditions_natively(plan)
    native = len(plan.native_steps) if isinstance(plan, FieldPlan) and is_native else 0
    for number in range(len(_before_resize(steps)) + 1, len(steps)):
        for step in parts_of(steps[number]):
            if known_motion(step) and not (number < native and type(step) in _FLIPS):
                raise ValueError(
                    f"{step_name(step)} moves the pixels after ResizeToBucket, which would make "
                    "the crop's corner of conditioning=True wrong; move it before ResizeToBucket"
                )


class _Transforms(NamedTuple):
    """Stands for a dataset in `with_own_transforms`."""

    transform: Any


class Bucketing(NamedTuple):
    """What decides the bucket of each sample."""

    buckets: AspectBuckets
    dataset: Any
    data: Unwrapped
    transform: Any  # the loader's
    decoding: pillow.DecodeOptions
    fetch: Fetch
    lazy_images: bool

    def assignment(self, latest: Assignment | None) -> Assignment:
        """Returns the `latest` one, unless the dataset or the way of loading it has changed."""
        index_map = self.data.index_map
        assert index_map is not None
        unknown = [self._unknown_steps(leaf) for leaf in self.data.leaves]
        made_for = (
            index_map.size,
            hash_rows(index_map, self.data.source_set, in_full=False),
            [step_identity(step) for steps in unknown for step in steps],
        )
        if latest is not None and latest.made_for == made_for:
            return latest
        sizes, is_from_metadata = self._image_sizes(index_map)
        numbers = nearest_buckets(self.buckets.sizes, sizes)
        return Assignment(self.buckets.sizes, numbers, is_from_metadata, made_for)

    def _unknown_steps(self, leaf: Leaf) -> list[Transform]:
        """Returns the steps before ResizeToBucket that may turn an image upright."""
        steps = _before_resize(_steps_of(leaf, self.transform))
        return [step for step in parts_of(steps) if not is_known(type(step))]

    def _image_sizes(self, index_map: IndexMap) -> tuple[Indices, bool]:
        """Also returns whether some of them are only what metadata says."""
        given = self.buckets.image_sizes
        if not isinstance(given, str) and len(given) != index_map.size:
            raise ValueError(
                f"image_sizes has {len(given)} sizes, and the dataset has {index_map.size} samples"
            )
        sizes, is_from_metadata = np.zeros((index_map.size, 2), np.int64), False
        # Metadata has to be checked later against the sizes that the core decodes.
        may_trust = isinstance(given, str) and given == "metadata" and self.fetch is Fetch.NATIVE
        may_trust = may_trust and not any(map(self._unknown_steps, self.data.leaves))
        measured = np.full(index_map.size, -1)  # For a sample of the user's code: its first index.
        for leaf, indices, rows, inverse in _by_leaf(self.data.leaves, index_map):
            if isinstance(source := leaf.source, str):
                firsts = indices[np.unique(inverse, return_index=True)[1]]
                # With given sizes, one sample still has to show that there is a ResizeToBucket.
                measured[indices] = firsts[inverse] if isinstance(given, str) else firsts[0]
            elif isinstance(given, str):
                own, is_stated = self._of_source(leaf, source, rows, may_trust)
                sizes[indices], is_from_metadata = own[inverse], is_from_metadata or is_stated
        if (is_measured := measured >= 0).any():
            firsts, inverse = np.unique(measured[is_measured], return_inverse=True)
            sizes[is_measured] = self._measured(firsts)[inverse]
        return (sizes if isinstance(given, str) else given), is_from_metadata

    def _of_source(
        self, leaf: Leaf, source: Source, rows: Indices, may_trust: bool
    ) -> tuple[Headers, bool]:
        decoding = self.decoding
        decoding = source.decode_options(decoding) if isinstance(source, Stored) else decoding
        may_be_turned = decoding.exif_orientation or bool(self._unknown_steps(leaf))
        options = SizeOptions(decoding, may_be_turned)
        if may_trust and (stated := stated_sizes(source, rows, options)) is not None:
            return stated[:, :2], True
        headers = read_sizes(source, rows, options)
        sizes = headers[:, :2]
        is_turned = (headers[:, 2] == 1) & (sizes[:, 0] != sizes[:, 1])
        if may_be_turned and is_turned.any():
            steps = _Transforms(_steps_of(leaf, self.transform))
            if decoding.exif_orientation or _turns_upright(
                steps, source, rows[is_turned], decoding
            ):
                sizes = np.where(is_turned[:, np.newaxis], sizes[:, ::-1], sizes)
        return sizes, False

    def _measured(self, indices: Indices) -> Indices:
        """Runs a dataset's own code for each sample, until its image reaches ResizeToBucket."""
        sizes, failures = np.zeros((len(indices), 2), np.int64), list[str]()
        gives_up = isinstance(self.buckets.image_sizes, str)
        # Its files and connections would be shared with the workers that are forked later.
        load = partial(_load, copy_of(self.dataset), _Transforms(list(flatten(self.transform))))
        held = HeldGenerators(load)
        lazy = LazyImages(current_context()) if self.lazy_images else nullcontext()
        with (
            progress("Measuring images", len(indices), transient=True) as advance,
            truncated_files_allowed(self.decoding.allow_truncated),
            borrowed_generators(),
            held.borrowed(),
        ):
            for slot, index in enumerate(indices.tolist()):
                seed_generators(index)
                held.seed(index)
                try:
                    with lazy:
                        size = size_on_arrival(partial(load, index))
                except Exception as error:
                    if transient_error(error):
                        raise sample_error(index, None, error) from error
                    size = (0, 0)
                    failures.append(f"sample {index}: {cause_of(error)}")
                if size is None:
                    raise ValueError(_NO_RESIZE.format("the dataset's or the loader's transform"))
                sizes[slot] = size
                advance(1)
                if gives_up and 2 * len(failures) > max(slot + 1, min(len(indices), _LEAST_TRIED)):
                    raise DataError(_MOST_FAIL.format(failures[0]))
        return sizes


def _by_leaf(
    leaves: list[Leaf], index_map: IndexMap
) -> Iterator[tuple[Leaf, Indices, Indices, Indices]]:
    """Yields each leaf with its indices, its distinct rows, and each index's place among those."""
    parts, rows = np.empty((2, index_map.size), np.int64)
    for start in range(0, index_map.size, _CHUNK):
        some = np.arange(start, min(start + _CHUNK, index_map.size))
        parts[some], rows[some] = index_map.resolve(some)
    order = np.argsort(parts, kind="stable")
    each = np.split(order, np.cumsum(np.bincount(parts, minlength=len(leaves)))[:-1])
    for leaf, indices in zip(leaves, each, strict=True):
        if len(indices):
            yield leaf, indices, *np.unique(rows[indices], return_inverse=True)


def _load(dataset: Any, steps: _Transforms, index: int) -> None:
    sample = dataset[index]
    image, *others = sample if isinstance(sample, tuple | list) else (sample,)
    with_own_transforms(steps, image, others[0] if others else None)


def _turns_upright(
    steps: _Transforms, source: Source, rows: Indices, decoding: pillow.DecodeOptions
) -> bool:
    """Whether the steps give one of these turned images another size than its bare pixels."""
    for row in rows.tolist():
        try:
            stored, target, _ = source.record(row)
            image = pillow.rgb_image(stored, decoding)
        except Exception as error:
            if transient_error(error):
                raise
            continue
        sizes: set[Size | None] = set()
        for own in (Image.fromarray(np.asarray(image)), image):
            with seeded(0), suppress(Exception):  # The error policy deals with a step that fails.
                sizes.add(size_on_arrival(partial(with_own_transforms, steps, own, target)))
        return len(sizes) > 1
    return False

"""Aspect buckets: their sizes, the bucket of each image, and an order with one bucket a step."""

import heapq
import math
import operator
import zlib
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any, Literal, NamedTuple

import numpy as np
from numpy.typing import NDArray

from stoker._base.indices import Indices
from stoker._sampling.order import (
    REPLACEMENTS,
    BatchIndices,
    Blended,
    Bucket,
    InSequence,
    Schedule,
    Sharding,
    Shuffled,
    StatedSizes,
    uniform,
)

Size = tuple[int, int]  # height, width

UNREAD = -1  # This is the bucket of an image whose size is not known.
_MAX_SIDE = 1 << 16
_MAX_BUCKETS = (1 << 15) - 1
_MAX_STORED_UNREAD = 1024
_CHUNK = 1 << 16  # Arrays of this length stay in the CPU's cache.
_KEPT_EPOCHS = 2  # The next epoch is started before this one has ended.


class AspectBuckets:
    """A `batch_size` that groups images by aspect ratio, so that each batch has one size.

    Each image goes to the size whose aspect ratio is nearest to its own, as a quotient. Among sizes
    of one ratio it goes to the nearest in area. The transform must have a
    `stoker.ops.ResizeToBucket`, which brings each image to the size of its batch. Steps that crop
    or pad an image before that one do not change its bucket, unless your own Dataset runs them.

    Every sample comes exactly once in an epoch. The last batch of each bucket may be short, and
    `drop_last` leaves those out. All ranks take the same number of steps, in the same bucket at
    each step. If a step has fewer samples than there are ranks, the other ranks repeat one, and
    `loader.padding` says so.

    A state resumes exactly. With another batch size or number of ranks, the rest of the epoch has
    the same samples with the same random parameters, in other batches.

    A blend, `repeats` or a WeightedRandomSampler fills the buckets differently in each epoch, but
    `len(loader)` stays the same, as schedulers and frameworks expect. It is the most steps that an
    epoch could need, and a few of the last batches are halved to reach it. With `drop_last` it is
    the fewest, so an epoch leaves out less than one global batch for each bucket. No other sampler
    can be used.

    A file whose size cannot be read joins the fullest bucket, and `on_error` deals with it there. A
    replacement comes from the same bucket if any sample of that loads.

    Args:
        batch_size: The number of samples for each rank.
        sizes: The (height, width) of each bucket. `AspectBuckets.sizes_for` lists a usual set.
        image_sizes: Where the sizes of the images come from.

            - "headers" reads each file's header once, with a progress bar, and saves the result in
              the cache folder. A size is that of the image as it is decoded, so it follows EXIF
              orientation if the loader or the transform does. A Source or a Dataset of your own is
              read anew for each loader.
            - "metadata" does the same, except that it takes the height and width columns of a large
              table, or the sizes in COCO's JSON, if a sample of the headers agrees with them. An
              image that later proves to belong to another bucket is a bad sample for `on_error`.
            - An array with a (height, width) for each sample is taken as it is. For a blend, it
              has the samples of all parts, one after another.
    """

    def __init__(
        self,
        batch_size: int,
        sizes: Iterable[Sequence[int]],
        *,
        image_sizes: Literal["metadata", "headers"] | Any = "metadata",
    ) -> None:
        self.batch_size = _positive("batch_size", batch_size)
        if not isinstance(sizes, Iterable):
            raise TypeError(f"sizes must be a list of (height, width), not {sizes!r}")
        self.sizes = tuple(dict.fromkeys(map(_checked_size, sizes)))
        if not 0 < len(self.sizes) <= _MAX_BUCKETS:
            raise ValueError(f"sizes must have 1 to {_MAX_BUCKETS} sizes, not {len(self.sizes)}")
        self.image_sizes = _checked_image_sizes(image_sizes)

    def __repr__(self) -> str:
        return f"AspectBuckets({self.batch_size}, {list(self.sizes)})"

    @staticmethod
    def sizes_for(area: int, step: int = 64, *, max_ratio: float = 4.0) -> list[Size]:
        """Lists sizes of at most `area` pixels whose sides are multiples of `step`.

        For each length of one side, the other is as long as the area allows. The sizes run from the
        widest to the tallest, and no side is more than `max_ratio` times the other. For SDXL, the
        area is `1024 * 1024`.
        """
        cells = _positive("area", area) // _positive("step", step) ** 2
        if not max_ratio >= 1:
            raise ValueError(f"max_ratio must be 1 or more, not {max_ratio!r}")
        if cells == 0:
            raise ValueError(
                f"an area of {area} pixels is less than one step of {step} x {step}; for sizes "
                f"of about {area} x {area}, pass {area} * {area}"
            )
        side = math.isqrt(cells)
        longest = int(min(cells, math.sqrt(cells * max_ratio)))
        pairs = ((length, cells // length) for length in range(1, longest + 1))
        sides = {(side, side), *(pair for pair in pairs if max(pair) <= max_ratio * min(pair))}
        sides |= {size[::-1] for size in sides}
        return sorted(((h * step, w * step) for h, w in sides), key=lambda size: size[0] / size[1])


def _positive(name: str, value: Any) -> int:
    if not hasattr(value, "__index__") or isinstance(value, bool):
        raise TypeError(f"{name} must be a whole number, not {value!r}")
    if value < 1:
        raise ValueError(f"{name} must be 1 or more, not {value!r}")
    return operator.index(value)


def _checked_size(size: Any) -> Size:
    try:
        height, width = map(operator.index, size)
    except (TypeError, ValueError):
        raise TypeError(f"each of sizes must be a (height, width), not {size!r}") from None
    if not (0 < height <= _MAX_SIDE and 0 < width <= _MAX_SIDE):
        raise ValueError(f"each side in sizes must be from 1 to {_MAX_SIDE}, not {size!r}")
    return height, width


def _checked_image_sizes(given: Any) -> str | Indices:
    if isinstance(given, str):
        if given not in ("metadata", "headers"):
            raise ValueError(
                f"image_sizes must be 'metadata', 'headers' or an array, not {given!r}"
            )
        return given
    sizes = np.asarray(given, np.float64)
    if sizes.ndim != 2 or sizes.shape[1] != 2:
        raise ValueError(f"image_sizes must have the shape N x 2, not {sizes.shape}")
    if len(bad := np.flatnonzero(~((sizes >= 1) & (sizes < 1 << 31)).all(axis=1))):
        raise ValueError(f"image_sizes[{bad[0]}] is {sizes[bad[0]].tolist()}, which is no size")
    return sizes.astype(np.int64)


def nearest_buckets(sizes: Sequence[Size], images: NDArray[np.integer]) -> NDArray[np.int16]:
    """Returns the bucket of each (height, width), or UNREAD if that has a 0.

    It uses no logarithm, which could round differently on another rank's CPU.
    """
    packed = images[:, 0].astype(np.int64) << 32 | images[:, 1]
    distinct, inverse = np.unique(packed, return_inverse=True)
    numbers = np.empty(len(distinct), np.int16)
    height, width = np.array(sizes, np.float64).T
    for start in range(0, len(distinct), count := _CHUNK // len(sizes)):
        sides = np.divmod(distinct[start : start + count, np.newaxis], 1 << 32)
        heights, widths = (np.maximum(side, 1.0) for side in sides)
        shape = _quotient(heights * width, widths * height)
        area = _quotient(heights * widths, height * width)
        nearest = np.where(shape == shape.min(axis=1, keepdims=True), area, np.inf).argmin(axis=1)
        numbers[start : start + count] = np.where(np.minimum(*sides)[:, 0], nearest, UNREAD)
    return numbers[inverse]


def _quotient(one: Any, other: Any) -> Any:
    return np.maximum(one, other) / np.minimum(one, other)


@dataclass(frozen=True, eq=False)
class Assignment:
    """The bucket of each sample of a dataset."""

    sizes: tuple[Size, ...]
    numbers: NDArray[np.int16]
    is_from_metadata: bool
    made_for: Any = None  # It describes the dataset, so that an edit of that shows.
    # The epochs that were sorted last. The loader makes a new order each time it needs one.
    sorted_epochs: "dict[Any, _SortedEpoch]" = field(default_factory=dict, init=False)

    @cached_property
    def unread(self) -> Indices:
        return np.flatnonzero(self.numbers == UNREAD)

    @cached_property
    def checksum(self) -> int:
        return zlib.crc32(
            self.numbers.astype("<i2").tobytes(), zlib.crc32(repr(self.sizes).encode())
        )

    @cached_property
    def fullest(self) -> int:
        """The bucket that takes the unread files."""
        return int(np.bincount(self.numbers[self.numbers != UNREAD], minlength=1).argmax())

    @cached_property
    def counts(self) -> list[int]:
        return _counts(np.where(self.numbers == UNREAD, self.fullest, self.numbers), self.sizes)


def _counts(numbers: NDArray[np.int16], sizes: Sequence[Size]) -> list[int]:
    counts: list[int] = np.bincount(numbers, minlength=len(sizes)).tolist()
    return counts


class BucketProgress(NamedTuple):
    """What a stored state needs, beside the number of samples, to go on inside an epoch."""

    left: Sequence[int]  # For each bucket, how many of its samples are still to come.
    checksum: int  # of the Assignment
    unread: Sequence[int]  # They keep their places for this epoch, even if they are repaired.


class BucketPosition(int):
    """A number of samples delivered, which also says what is left of each bucket.

    That depends on the batch sizes and the numbers of ranks so far, so it cannot be computed.
    """

    progress: BucketProgress

    @classmethod
    def of(cls, samples: int, progress: BucketProgress) -> "BucketPosition":
        position = cls(samples)
        position.progress = progress
        return position


class _Steps(NamedTuple):
    """Steps in their order. Each is a stretch of a sorted epoch that lies in one bucket."""

    buckets: Indices
    starts: Indices
    counts: Indices


class _SortedEpoch(NamedTuple):
    """An epoch's samples, bucket after bucket. It is the same for any batch size."""

    indices: NDArray[np.signedinteger]
    # In each bucket they rise: where the samples would come with no buckets.
    places: NDArray[np.signedinteger]
    firsts: list[int]
    counts: list[int]
    latest_steps: dict[Any, _Steps]  # `batch_at` asks for the same ones again and again.


@dataclass(frozen=True)
class BucketOrder:
    """Sorts a schedule's epoch into buckets, and cuts each bucket into steps of its own.

    A step comes at the place that one of its samples has in the schedule. So the steps that are
    left depend only on how many samples each bucket has left.
    """

    schedule: Schedule
    assignment: Assignment
    finds_replacements: bool

    @property
    def name(self) -> str:
        return f"{self.schedule.name}, in aspect buckets"

    @property
    def sharding(self) -> Sharding:
        return self.schedule.sharding

    @property
    def ranks(self) -> int:
        return self.sharding.ranks.size

    def __len__(self) -> int:
        sharding, picks, counts = self.sharding, self.schedule.picks, self.assignment.counts
        if not self._varies:
            counts = self._sorted(0, 0).counts if isinstance(picks, Blended) else counts
            return sum(map(sharding.count_steps, counts))
        # The last step of each bucket lacks up to this many samples, or leaves out that many.
        most = sharding.whole - 1
        if not sharding.drop_last:
            return (picks.size + most * min(sum(map(bool, counts)), picks.size)) // sharding.whole
        dropped = sum(min(most, count * self._most_visits) for count in counts)
        return max(0, -((dropped - picks.size) // sharding.whole))

    def steps(self, seed: int, epoch: int, position: int) -> Iterator[BatchIndices]:
        order = self._as_at(position)
        whole = order._sorted(seed, epoch)
        left = list(
            position.progress.left if isinstance(position, BucketPosition) else whole.counts
        )
        if any(map(operator.gt, left, whole.counts)):
            raise ValueError("the state does not fit this epoch: a bucket has too few samples")
        steps = order._steps_left(whole, left)
        for step, (bucket, count) in enumerate(zip(steps.buckets, steps.counts, strict=True)):
            left[bucket] -= int(count)
            yield order._step(seed, epoch, whole, steps, step, left)

    def step_at(self, seed: int, epoch: int, step: int) -> BatchIndices:
        whole = self._sorted(seed, epoch)
        buckets, _, counts = steps = self._steps_left(whole, whole.counts)
        if not 0 <= step < len(buckets):
            raise IndexError(f"there is no step {step} in an epoch of {len(buckets)} steps")
        done = np.bincount(buckets[: step + 1], counts[: step + 1], len(whole.counts))
        left = (whole.counts - done.astype(np.int64)).tolist()
        return self._step(seed, epoch, whole, steps, step, left)

    def is_over(self, position: int) -> bool:
        if not isinstance(position, BucketPosition):
            return False
        return not any(map(self.sharding.count_steps, position.progress.left))

    def check_position(self, position: int) -> None:
        """Raises ValueError if the epoch cannot go on from a stored position."""
        if not isinstance(position, BucketPosition):
            if position:
                raise ValueError("the state is damaged: it has no 'buckets'")
            return
        self._as_at(position)
        left = position.progress.left
        if (len(left), position + sum(left)) != (
            len(self.assignment.sizes),
            self.schedule.picks.size,
        ):
            raise ValueError(f"the state is damaged: 'left' is {list(left)}")

    @property
    def _varies(self) -> bool:
        """Whether a bucket may have other numbers of samples in other epochs."""
        picks = self.schedule.picks
        has_whole_rounds = isinstance(picks, Blended) and picks.shares.has_whole_rounds
        is_fixed = has_whole_rounds or isinstance(picks, InSequence | Shuffled)
        return not is_fixed or self.schedule.repeats > 1

    @property
    def _most_visits(self) -> int:
        """No sample comes more often than this in an epoch."""
        picks, repeats = self.schedule.picks, self.schedule.repeats
        if isinstance(picks, Blended) and repeats == 1:
            return picks.shares.most_visits
        return repeats if isinstance(picks, InSequence | Shuffled) else picks.size

    def _as_at(self, position: int) -> "BucketOrder":
        """Returns the order as it was when a position was reached."""
        now = self.assignment
        if not isinstance(position, BucketPosition) or position.progress.checksum == now.checksum:
            return self
        numbers = now.numbers.copy()
        numbers[[index for index in position.progress.unread if index < len(numbers)]] = UNREAD
        before = Assignment(now.sizes, numbers, now.is_from_metadata)
        if before.checksum != position.progress.checksum:
            raise ValueError(
                "the buckets, or the sizes of some images, are not those that the state was saved "
                "with, so resuming would lose some samples and repeat others. To start an epoch "
                "afresh, use set_epoch"
            )
        return replace(self, assignment=before)

    def _sorted(self, seed: int, epoch: int) -> _SortedEpoch:
        schedule, kept = self.schedule, self.assignment.sorted_epochs
        if (whole := kept.get(key := (schedule.picks, schedule.repeats, seed, epoch))) is None:
            if len(kept) >= _KEPT_EPOCHS:
                del kept[next(iter(kept))]
            size = schedule.picks.size
            indices = np.empty(size, _dtype_below(len(self.assignment.numbers)))
            for start in range(0, size, _CHUNK):
                stop = min(start + _CHUNK, size)
                indices[start:stop] = schedule.indices(seed, epoch, start, stop)
            whole = kept[key] = _by_bucket(indices, self.assignment)
        return whole

    def _steps_left(self, whole: _SortedEpoch, left: Sequence[int]) -> _Steps:
        if (key := (self.sharding, *left)) in whole.latest_steps:
            return whole.latest_steps[key]
        bounds = self._bounds(whole, left)
        if self._varies:
            evened = self._evened_out(whole, bounds)
            # A state from another batch size may lie beyond all of those steps. `is_over` cannot
            # see that, so the steps that it has counted on are taken.
            is_beyond = list(left) != whole.counts and all(len(own) == 1 for own in evened)
            bounds = bounds if is_beyond else evened
        whole.latest_steps.clear()
        return whole.latest_steps.setdefault(key, self._in_order(whole, bounds))

    def _bounds(self, whole: _SortedEpoch, left: Sequence[int]) -> list[Indices]:
        """Returns, for each bucket, where its steps start, and then where the last one ends."""
        each = zip(whole.firsts, whole.counts, left, strict=True)
        return [first + size - rest + self.sharding.bounds(rest) for first, size, rest in each]

    def _evened_out(self, whole: _SortedEpoch, bounds: list[Indices]) -> list[Indices]:
        """Changes the last steps, so that an epoch that is run from its start has `len(self)`."""
        from_start = self._bounds(whole, whole.counts)
        steps = self._in_order(whole, from_start)
        if self.sharding.drop_last:
            kept = np.bincount(steps.buckets[: len(self)], minlength=len(bounds))
            ends = (own[count] for own, count in zip(from_start, kept, strict=True))
            return [own[own <= max(end, own[0])] for own, end in zip(bounds, ends, strict=True)]
        is_cut = np.zeros(len(whole.indices) + 1, bool)
        is_cut[np.concatenate([*from_start, _halves(steps, len(self) - len(steps.counts))])] = True
        cuts = np.flatnonzero(is_cut)
        # After a change of the batch size, a bucket's steps take these cuts once they meet one.
        met = (own[is_cut[own]][0] for own in bounds)
        return [
            np.concatenate([own[own < first], cuts[(first <= cuts) & (cuts <= own[-1])]])
            for own, first in zip(bounds, met, strict=True)
        ]

    def _in_order(self, whole: _SortedEpoch, bounds: list[Indices]) -> _Steps:
        rows = [[np.full(len(own) - 1, n), own[:-1], np.diff(own)] for n, own in enumerate(bounds)]
        _, chosen, counts = table = np.concatenate(rows, axis=1)
        # By their first samples, the rarest buckets would all come at the start of the epoch.
        if not isinstance(self.schedule.picks, InSequence):
            fractions = uniform(0, 0, whole.places[chosen].astype(np.int64))
            chosen = chosen + (fractions * counts).astype(np.int64)
        return _Steps(*table[:, np.argsort(whole.places[chosen])])

    def _step(
        self, seed: int, epoch: int, whole: _SortedEpoch, steps: _Steps, step: int, left: list[int]
    ) -> BatchIndices:
        """`left` has each bucket's number of samples after the step."""
        assignment, (bucket, start, count) = self.assignment, (int(own[step]) for own in steps)
        share = self.sharding.share(start, start + count)
        assert share is not None
        members = whole.indices[whole.firsts[bucket] :][: whole.counts[bucket]]
        indices = whole.indices[share.start : share.stop].astype(np.int64)
        replacements = members[: REPLACEMENTS if self.finds_replacements else 0]
        # What is left after such an epoch's last step might fill another.
        ends_early = self._varies and step == len(steps.counts) - 1
        after = (0,) * len(left) if ends_early else tuple(left)
        unread = assignment.unread[:_MAX_STORED_UNREAD].tolist()
        progress = BucketProgress(after, assignment.checksum, unread)
        stated = None
        if assignment.is_from_metadata:
            loaded = np.concatenate([indices, replacements])
            checked = frozenset(loaded[assignment.numbers[loaded] != UNREAD].tolist())
            stated = StatedSizes(checked, assignment.sizes)
        return BatchIndices(
            seed,
            epoch,
            share.start,
            indices,
            BucketPosition.of(len(whole.indices) - sum(after), progress),
            replacements.tolist(),
            int(share.is_repeat),
            assignment.checksum,
            bucket=Bucket(assignment.sizes[bucket], range(len(assignment.numbers)), stated),
        )


def _halves(steps: _Steps, extra: int) -> Indices:
    """Returns the cuts that make `extra` more steps. Each halves the last of the largest steps."""
    largest = np.argsort(steps.counts, kind="stable")[::-1][:extra].tolist()
    heap = [(-int(steps.counts[step]), -step, int(steps.starts[step])) for step in largest]
    cuts = np.empty(extra, np.int64)
    for number in range(extra):
        negated, step, start = heapq.heappop(heap)
        half = -negated // 2
        cuts[number] = start + half
        heapq.heappush(heap, (-half, step, start))
        heapq.heappush(heap, (negated + half, step, start + half))
    return cuts


def _dtype_below(limit: int) -> type[np.signedinteger]:
    return np.int32 if limit <= 1 << 31 else np.int64


def _by_bucket(indices: NDArray[np.signedinteger], assignment: Assignment) -> _SortedEpoch:
    numbers, fullest = assignment.numbers[indices], assignment.fullest
    numbers[numbers == UNREAD] = fullest
    places, counts = np.argsort(numbers, kind="stable"), _counts(numbers, assignment.sizes)
    firsts, indices = np.cumsum([0, *counts[:-1]]).tolist(), indices[places]
    # Unread files are spread out, and none comes last, so that skipping them leaves no batch empty.
    members = indices[firsts[fullest] :][: counts[fullest]]
    is_unread = assignment.numbers[members] == UNREAD
    if count := int(is_unread.sum()):
        takes_one = np.zeros(len(members), bool)
        takes_one[np.arange(count) * len(members) // count] = True
        members[takes_one], members[~takes_one] = members[is_unread], members[~is_unread]
    return _SortedEpoch(indices, places.astype(_dtype_below(len(places))), firsts, counts, {})

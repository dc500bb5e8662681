"""Cuts an order into steps whose size changes as they go."""

import zlib
from collections import deque
from collections.abc import Iterator
from contextlib import nullcontext
from dataclasses import replace
from functools import partial
from typing import Any

from stoker._sampling.adaptive import Pace
from stoker._sampling.batch_indices import BatchIndices, Order
from stoker._sampling.pacer import BatchSizeController
from stoker._sampling.replay import Replay
from stoker._sampling.schedule import Schedule
from stoker._sampling.sharing import Ranks, Share, Sharing

_CHUNK = 256


class PacedSteps:
    """A batch's size is decided when it is asked for, from what the one before has done.

    Those ahead are planned as if memory stayed as it is, and planned again if that proves wrong.
    """

    def __init__(
        self,
        size_controller: BatchSizeController,
        order: Order,
        seed: int,
        epoch: int,
        position: int,
    ) -> None:
        assert isinstance(order, Schedule | Replay)
        self._size_controller = size_controller
        self._order = order
        self._epoch = epoch
        self._window = _Window(order, seed, epoch, position)
        self._position = position  # of the step that is due
        self._is_decided = False
        self._before = size_controller.pace.size  # of the step before it
        self._planned: deque[Pace] = deque()

    @property
    def position(self) -> int:
        return self._position

    def decide(self) -> bool:
        """For the step that is due. False if the steps planned so far have to be dropped."""
        if not self._is_decided and self._share(self._position, self._before, self._before):
            self._size_controller.decide(self._epoch, self._position, self._order.ranks > 1)
            self._is_decided = True
            if not self._planned or self._planned[0].size != self._size_controller.pace.size:
                self._planned.clear()
                return False
        return True

    def steps(self, position: int) -> Iterator[BatchIndices]:
        """From the step that is due, or from the end of those planned."""
        while True:
            before = self._planned[-1].size if self._planned else self._before
            pace = self._guess()
            if (share := self._share(position, before, pace.size)) is None:
                return
            self._planned.append(pace)
            yield self._window.step(position, share)
            position += share.end

    def pass_on(self, step: BatchIndices) -> None:
        self._size_controller.note(self._epoch, self._position, step.reached)
        self._before, self._is_decided = self._planned.popleft().size, False
        self._window.forget(step.reached)
        self._position = step.reached

    def _guess(self) -> Pace:
        size_controller = self._size_controller
        if not self._planned and (self._is_decided or not size_controller.readings):
            return size_controller.pace
        last = self._planned[-1] if self._planned else size_controller.pace
        return last.after(size_controller.readings[-1], size_controller.rule)

    def _share(self, position: int, before: int, size: int) -> Share | None:
        """With drop_last, the size `before` says whether there is another step."""
        drop_last, ranks = self._order.sharing.drop_last, self._order.sharing.ranks
        left = self._window.fill(position, (max(size, before) + 1) * ranks.size)
        if drop_last and left < before * ranks.size:
            return None
        size = min(size, left // ranks.size) if drop_last else size
        return Sharing(size, drop_last, ranks).share(0, left)


def recorded_step(
    size_controller: BatchSizeController, order: Order, seed: int, epoch: int, step: int
) -> BatchIndices:
    """The global batch is the one on record, also on another number of ranks."""
    assert isinstance(order, Schedule | Replay)
    start, stop = size_controller.bounds(epoch, step)
    ranks, window = order.sharing.ranks, _Window(order, seed, epoch, start)
    with order.steering.visiting(epoch) if isinstance(order, Replay) else nullcontext():
        count = window.fill(start, stop - start)
    if (share := Sharing(-(-count // ranks.size) or 1, False, ranks).share(0, count)) is None:
        raise IndexError(f"there is no step {step} in epoch {epoch} any more")
    return window.step(start, share)


class _Window:
    """On an epoch's indices. Each is taken from the order once, since a sampler may not repeat."""

    def __init__(self, order: Schedule | Replay, seed: int, epoch: int, position: int) -> None:
        self._chunks_from = partial(
            replace(order, sharing=Sharing(_CHUNK, False, Ranks())).steps, seed, epoch
        )
        self._is_compared = isinstance(order, Replay) and order.sharing.ranks.size > 1
        self._chunks: Iterator[BatchIndices] | None = None
        self._first = position
        self._indices: list[Any] = []
        self._last: BatchIndices | None = None
        self._repeats = 0  # at the end of those taken so far

    def fill(self, position: int, count: int) -> int:
        """Returns how many of the `count` indices from there on exist."""
        while (end := self._first + len(self._indices)) < position + count:
            # A generator that has raised would look like the end of the epoch.
            chunks, self._chunks = self._chunks or self._chunks_from(end), None
            chunk, self._chunks = next(chunks, None), chunks
            if chunk is None:
                break
            self._indices += chunk.keys()
            self._last, self._repeats = chunk, self._repeats + chunk.padding
        return max(0, min(count, end - position))

    def step(self, position: int, share: Share) -> BatchIndices:
        assert self._last is not None
        whole = self._indices[position - self._first :][: share.end]
        own = whole[share.start : share.stop]
        surplus = position + share.stop - (self._last.reached - self._repeats)
        return self._last._replace(
            start=position + share.start,
            indices=own,
            reached=position + share.end,
            padding=len(own) if share.is_repeat else min(max(surplus, 0), len(own)),
            mark=zlib.crc32(repr(whole).encode()) if self._is_compared else 0,
        )

    def forget(self, before: int) -> None:
        del self._indices[: before - self._first]
        self._first = before

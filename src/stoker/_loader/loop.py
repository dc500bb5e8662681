"""One pass of a `for` loop over a loader."""

import time
import weakref
from collections.abc import Callable
from typing import Any

from stoker._base import stopwatch
from stoker._base.fields import Geometry, GeometryFound
from stoker._engine.device.transfer import for_any_mode
from stoker._engine.interleaving import Interleaving
from stoker._engine.lookahead import Lookahead
from stoker._engine.made import Delivery
from stoker._engine.staging import Feed, Staging, Stopped
from stoker._engine.work import Work
from stoker._engine.workforce import Workforce
from stoker._loader.caching import CacheHolder
from stoker._loader.tally import Tally
from stoker._loader.watch import FailureWatch, RankWatch, warn_of_frozen_draws
from stoker._sampling.index_sampler import IndexSampler
from stoker._sampling.streams import StreamOrder, StreamState


class Run:
    """What the loops of one loader share."""

    def __init__(self, index_sampler: IndexSampler) -> None:
        self.index_sampler = index_sampler
        self.tally = Tally()
        self.workforce = Workforce()
        self.cache = CacheHolder(index_sampler, self.workforce)
        self.geometry = Geometry.NONE  # the most that has been found in the targets
        self.padding = 0  # of the batch just delivered
        self.loops: weakref.WeakSet[Loop] = weakref.WeakSet()

    def __getstate__(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if name != "loops"}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state, loops=weakref.WeakSet())

    def close(self) -> None:
        for loop in list(self.loops):
            loop.close()
        self.workforce.dismiss()
        self.cache.close()


class Loop:
    """An iterator over one epoch. It binds to the epoch and the plan at its first `next`.

    It owns its workers until its last batch, so leaving it early stops them. After an error, a
    further `next` goes on with the following batch, as DataLoader's iterator does.
    """

    _feed: Feed | None = None
    _ranks: RankWatch
    _failures: FailureWatch | None = None

    def __init__(self, run: Run, prepare: Callable[[], Work], length: Callable[[], int]) -> None:
        self._run = run
        self._progress = run.index_sampler.progress
        self._prepare = prepare
        self._length = length
        self._token = object()  # Stands for this loop without keeping it alive.
        self._epoch = self._position = 0
        self._resumed = False
        self._begun = False
        self._closed = False
        self._last_delivery = 0.0

    def __iter__(self) -> "Loop":
        return self

    def __len__(self) -> int:
        return self._length()

    def __next__(self) -> Any:
        asked = time.perf_counter()
        stopwatch.take_laps()  # What ran since the last batch was the consumer's own.
        # Lightning fetches a batch ahead if there is no length, and only then calls set_epoch.
        if self._progress.has_displaced(self._token) and not self._has_length():
            self._begin()
        while delivery := self._next_delivery(asked):
            self._take(delivery)
            if not delivery.made.is_gap:
                now = time.perf_counter()
                since_last, self._last_delivery = now - self._last_delivery, now
                self._run.tally.count_delivery(delivery, now - asked, since_last)
                self._run.padding = delivery.made.padding
                return delivery.made.batch
        if self._resumed and not self._begun:
            self._begin()  # A resumed epoch with nothing left still has to end.
        assert self._feed is not None
        self._progress.end(self._token, self._epoch, self._feed.carried)
        raise StopIteration

    @property
    def is_last(self) -> bool:
        """Whether it is known that the batch just delivered was the epoch's last."""
        return self._feed is not None and self._feed.is_finished

    def close(self) -> None:
        """The user may keep the iterator, so it lets go of all that leads to batches or a cache."""
        self._closed = True
        if (feed := self._feed) is not None:
            feed.stop()
            self._feed, self._failures = Stopped(feed.is_finished, feed.carried), None

    def _next_delivery(self, now: float) -> Delivery | None:
        feed = self._feed or self._bind(now)
        if feed.is_finished:
            return None
        if self._closed:
            raise RuntimeError("the loader was closed in the middle of this loop")
        try:
            with for_any_mode():
                delivery = feed.next()
        except GeometryFound as found:
            feed.stop()
            self._run.geometry = found.kind
            self._feed = self._new_feed(self._prepare(), None)
            return self._next_delivery(now)
        except StopIteration as error:
            raise RuntimeError("a transform or dataset raised StopIteration") from error
        if (
            delivery is None
            and not self._begun
            and self._progress.pass_over_loaded_epoch(feed.carried)
        ):
            self._feed = None
            return self._next_delivery(now)
        return delivery

    def _bind(self, now: float) -> Feed:
        work, run = self._prepare(), self._run
        self._epoch, self._position, streams = self._progress.next_start()
        self._feed = self._new_feed(work, streams)
        self._ranks = RankWatch(run.index_sampler, work, self._epoch, self._position)
        self._failures = FailureWatch(run.index_sampler, work, self._position)
        self._resumed = self._position > 0
        self._last_delivery = now
        run.loops.add(self)
        return self._feed

    def _new_feed(self, work: Work, streams: StreamState | None) -> Feed:
        self._run.tally.note_work(work)
        start = (self._run.workforce, self._progress.seed, self._epoch)
        feed: Feed
        if isinstance(work.order, StreamOrder):
            feed = Interleaving(work, work.order, *start, streams)
        else:
            feed = Lookahead(work, work.order, *start, self._position)
        return Staging(feed, work.batches_in_flight) if work.handover.transfer else feed

    def _take(self, delivery: Delivery) -> None:
        self._run.tally.count_made(delivery.made, stopwatch.take_laps())
        self._position = delivery.reached
        if delivery.made.was_random:
            warn_of_frozen_draws(self._run.index_sampler)
        try:
            self._ranks.check(delivery, self.is_last)
            if self._failures:
                self._failures.check(delivery.made, self.is_last)
        except BaseException:
            self.close()
            raise
        if not self._begun:
            self._begin()
        self._progress.deliver(self._token, self._epoch, delivery.reached, delivery.streams)

    def _has_length(self) -> bool:
        try:
            return self._length() >= 0
        except TypeError:
            return False

    def _begin(self) -> None:
        self._begun = True
        self._progress.begin(self._token)

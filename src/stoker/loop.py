"""One pass of a `for` loop over a loader."""

import time
import weakref
from collections.abc import Callable
from typing import Any

from stoker.engine.assembly import batch_from_dataset
from stoker.engine.lookahead import Lookahead
from stoker.engine.stats import Tally
from stoker.engine.work import Work
from stoker.order.progress import Progress
from stoker.order.schedule import Span


class Run:
    """What the loops of one loader share."""

    def __init__(self, seed: int) -> None:
        self.progress = Progress(seed)
        self.tally = Tally()
        self.loops: weakref.WeakSet[Loop] = weakref.WeakSet()
        self._parked: Lookahead | None = None

    def __getstate__(self) -> dict[str, Any]:
        return {"progress": self.progress, "tally": self.tally}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state, loops=weakref.WeakSet(), _parked=None)

    def park(self, lookahead: Lookahead | None) -> None:
        """Keeps a finished loop's threads, which are at work on the next epoch."""
        earlier, self._parked = self._parked, lookahead
        if earlier is not None:
            earlier.close()

    def lookahead_for(self, work: Work, first: Span) -> Lookahead:
        if self._parked is not None and self._parked.adopt(work, first):
            adopted, self._parked = self._parked, None
            return adopted
        self.park(None)
        return Lookahead(work, first)

    def close(self) -> None:
        self.park(None)
        for loop in list(self.loops):
            loop.close()


class Loop:
    """An iterator over one epoch. It binds to the epoch and the plan at its first `next`.

    It owns its threads until its last batch, so leaving it early stops them. After an error, a
    further `next` goes on with the following batch, as DataLoader's iterator does.
    """

    def __init__(self, run: Run, prepare: Callable[[], Work], length: Callable[[], int]) -> None:
        self._run = run
        self._prepare = prepare
        self._length = length
        self._token = object()  # Stands for this loop without keeping it alive.
        self._work: Work | None = None
        self._epoch = 0
        self._span: Span | None = None
        self._lookahead: Lookahead | None = None
        self._yielded = False
        self._closed = False
        self._last_delivery = 0.0

    def __iter__(self) -> "Loop":
        return self

    def __len__(self) -> int:
        return self._length()

    def __next__(self) -> Any:
        asked = time.perf_counter()
        work = self._work or self._bind(asked)
        if (span := self._span) is None:
            self._run.progress.end(self._token, self._epoch)
            raise StopIteration
        if self._closed:
            raise RuntimeError("the loader was closed in the middle of this loop")
        batch = self._make(work, span)
        self._count(span, asked)
        return batch

    def close(self) -> None:
        self._closed = True
        self._stop_threads()

    def _bind(self, now: float) -> Work:
        work = self._work = self._prepare()
        progress = self._run.progress
        self._epoch, position = progress.next_start()
        self._span = work.schedule.span_from(progress.seed, self._epoch, position)
        if self._span is None and position > 0:
            progress.begin(self._token)  # A resumed epoch with nothing left still has to end.
        self._last_delivery = now
        self._run.loops.add(self)
        return work

    def _make(self, work: Work, span: Span) -> Any:
        try:
            batch = self._fetch(work, span)
        except BaseException as error:
            # The traceback keeps this loop alive, so dropping it would not stop the threads.
            self._stop_threads()
            if isinstance(error, Exception):  # An interrupted batch is not lost.
                self._span = work.schedule.after(span)
            if isinstance(error, StopIteration):
                raise RuntimeError("a transform or data set raised StopIteration") from error
            raise
        self._span = work.schedule.after(span)
        if self._span is None:
            # Not left until StopIteration: some frameworks never ask for more than len() batches.
            self._run.park(self._lookahead)
            self._lookahead = None
        return batch

    def _fetch(self, work: Work, span: Span) -> Any:
        if work.source is None:
            return batch_from_dataset(work, span)
        if self._lookahead is None or not self._lookahead.running:
            self._lookahead = self._run.lookahead_for(work, span)
        return self._lookahead.next_batch(self._run.tally)

    def _count(self, span: Span, asked: float) -> None:
        if not self._yielded:
            self._yielded = True
            self._run.progress.begin(self._token)
        self._run.progress.deliver(self._token, span)
        now = time.perf_counter()
        self._run.tally.count_delivery(
            span.stop - span.start, now - asked, now - self._last_delivery
        )
        self._last_delivery = now

    def _stop_threads(self) -> None:
        lookahead, self._lookahead = self._lookahead, None
        if lookahead is not None:
            lookahead.close()

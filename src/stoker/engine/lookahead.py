"""Keeps a bounded number of batches in the making, ahead of the consumer."""

import weakref
from collections import deque
from dataclasses import replace
from typing import Any

from stoker.engine.assembly import batch_from_dataset, batch_from_job
from stoker.engine.job import Job
from stoker.engine.stats import Tally
from stoker.engine.threads import Threads
from stoker.engine.work import Work
from stoker.order.schedule import Span
from stoker.sources.source import FileSource


class Lookahead:
    """Delivers the batches from `first` on, in order.

    The threads hold no reference to it, so dropping it stops them, as does the interpreter's exit.
    """

    def __init__(self, work: Work, first: Span) -> None:
        self._work = work
        self._upcoming: Span | None = first
        self._pending: deque[Job] = deque()
        self._threads = Threads(work)
        self.close = weakref.finalize(self, self._threads.stop)
        self._threads.start()

    @property
    def running(self) -> bool:
        return self._threads.running

    def adopt(self, work: Work, first: Span) -> bool:
        """Goes on for a new loop, if what it has made ahead is just what that loop needs."""
        if not self.running or not work.shares_batches_with(self._work):
            return False
        self._work = work
        if not self._pending:
            self._upcoming = first
            return True
        return self._pending[0].span == first and not any(
            map(self._threads.is_stale, self._pending)
        )

    def next_batch(self, tally: Tally) -> Any:
        # One more than the depth: the batch about to be delivered is not ahead.
        while self._upcoming and len(self._pending) <= self._work.depth:
            span = self._upcoming
            self._pending.append(self._threads.submit(self._work, span))
            self._upcoming = self._after(span)
        job = self._pending.popleft()
        self._threads.wait_for(job)
        tally.count_job(job, self._threads.index_problem)
        return batch_from_job(self._work, job)

    def _after(self, span: Span) -> Span | None:
        following = self._work.schedule.after(span)
        # Only files can be checked for changes later, so only they are read across an epoch's end.
        if following is None and isinstance(self._work.source, FileSource):
            return self._work.schedule.span_from(span.seed, span.epoch + 1, 0)
        return following


def make_one_batch(work: Work, span: Span) -> Any:
    if work.source is None:
        return batch_from_dataset(work, span)
    lookahead = Lookahead(replace(work, depth=0), span)
    try:
        return lookahead.next_batch(Tally())
    finally:
        lookahead.close()

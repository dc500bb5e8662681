"""Looks at each step of a loop for what must not pass in silence."""

from collections import deque

from stoker.engine.made import Delivery, Made
from stoker.engine.mending import giving_up
from stoker.engine.work import Work
from stoker.order.course import Course, size_of
from stoker.order.schedule import Schedule
from stoker.order.streamed import Streamed

# Not at the first step, which a rank may look at alone. Again later, if a rank was slow to come.
_MEETINGS = (1, 64)

# "Most samples fail" is judged over this many, so that one bad folder does not end a long run.
_WINDOW = 1024
_MIN_WINDOW = 8


class Watch:
    def __init__(self, course: Course, work: Work, epoch: int, position: int) -> None:
        self._course = course
        self._work = work
        self._start = (epoch, position)
        self._steps = 0
        self._place: str | None = None  # until the ranks have met
        self._recent: deque[tuple[int, int]] = deque()  # the failed and all samples of each step
        self._failed = self._samples = 0
        self._failures: dict[str, str] = {}  # of the latest step that had any

    def check(self, delivery: Delivery) -> None:
        self._compare_ranks(delivery)
        if self._work.recipe.on_error != "raise":
            self._count_failures(delivery.made)
        order = self._work.order
        if delivery.made.padding and isinstance(order, Schedule) and not delivery.made.changes:
            self._course.warn_once(
                "a step has fewer samples than there are ranks, so this rank repeats one; "
                "loader.padding counts the repeats in each batch"
            )
        self._steps += 1

    def _compare_ranks(self, delivery: Delivery) -> None:
        if self._steps == 0:
            self._place = self._course.place_to_compare(*self._start, delivery.mark)
        if self._place is None or self._course.pact is None:
            return
        if self._steps in _MEETINGS or (
            self._steps == 0 and self._work.order.is_over(delivery.reached)
        ):
            if self._course.pact.meet(self._place):
                self._place = None
            elif self._steps == _MEETINGS[-1]:
                self._course.warn_once("the other ranks do not seem to be running this loader")

    def _count_failures(self, made: Made) -> None:
        if made.failures:
            self._failures = made.failures
            label, cause = next(iter(made.failures.items()))
            done = "skipped" if self._work.recipe.on_error == "skip" else "replaced"
            message = f"{label} is {done}: {cause}; loader.stats() lists any further ones"
            self._course.warn_once(message, kind="failure")
        skipped = sum(index is None for index in made.changes.values())
        self._recent.append((len(made.changes), made.samples + skipped))
        self._failed += len(made.changes)
        self._samples += made.samples + skipped
        window = self._window()
        while self._samples - self._recent[0][1] >= window:
            failed, samples = self._recent.popleft()
            self._failed, self._samples = self._failed - failed, self._samples - samples
        if self._samples >= window and 2 * self._failed > self._samples:
            raise giving_up(f"{self._failed} of the last {self._samples} have", self._failures)

    def _window(self) -> int:
        """At most a rank's whole epoch, so that a small data set is judged too."""
        order = self._work.order
        assert not isinstance(order, Streamed)
        size = size_of(self._work.dataset) or _WINDOW * order.ranks
        batch_size = self._work.recipe.output.batch_size or 1
        share = size // order.ranks
        whole_batches = share // batch_size * batch_size or share  # in case the last is dropped
        return min(_WINDOW, max(whole_batches, min(size, _MIN_WINDOW), 1))

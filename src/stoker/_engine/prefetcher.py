"""Keeps a bounded amount of work started ahead of its consumer."""

from collections import deque
from collections.abc import Callable
from typing import Generic, Protocol, TypeVar

from stoker._base.errors import WorkersStopped

_Task = TypeVar("_Task")
_Result = TypeVar("_Result")
_Item = TypeVar("_Item", covariant=True)


class Node(Protocol[_Item]):
    """A sequence of items that goes on after an error, and may know its end ahead."""

    @property
    def is_finished(self) -> bool:
        """Whether it is known that there are no more items."""

    def next(self) -> _Item | None:
        """Returns the next item, or None at the end."""


class Prefetcher(Generic[_Task, _Result]):
    """Starts the tasks of a node ahead, and is a node of their results, in order.

    `start` returns a function that waits for one task's result. Errors are raised in order too:
    that of a task, or of the node, comes only after all the results before it. A task is given up
    when it fails, but not when it is interrupted or its workers stop.
    """

    def __init__(
        self, tasks: Node[_Task], start: Callable[[_Task], Callable[[], _Result]], depth: int
    ) -> None:
        self._tasks = tasks
        self._start = start
        self._depth = depth
        self._due: deque[_Task] = deque()
        self._started: deque[Callable[[], _Result]] = deque()  # For the first of those.
        self._errors: list[Exception] = []  # At most one: the node's, after the tasks that are due.

    @property
    def is_finished(self) -> bool:
        return not (self._due or self._errors) and self._tasks.is_finished

    @property
    def room(self) -> int:
        """How many more tasks it would start. The one about to be delivered is not ahead."""
        return self._depth + 1 - len(self._due)

    def next(self) -> _Result | None:
        self.fill()
        return self.take()

    def fill(self) -> None:
        """Takes as many tasks as there is room for, and starts them."""
        while self.room > 0 and not (self._errors or self._tasks.is_finished):
            try:
                if (task := self._tasks.next()) is None:
                    break
                self._due.append(task)
            except Exception as error:
                self._errors.append(error)
        while len(self._started) < len(self._due):
            self._started.append(self._start(self._due[len(self._started)]))

    def take(self) -> _Result | None:
        """Waits for the oldest task. Call `fill` first."""
        if not self._due:
            if self._errors:
                raise self._errors.pop()
            return None
        try:
            result = self._started[0]()
        except Exception as error:
            if not isinstance(error, WorkersStopped):
                self._pop()
            raise
        self._pop()
        return result

    def restart(self) -> None:
        """Drops the work that has been started. The next `fill` starts the same tasks again."""
        self._started.clear()

    def clear(self) -> None:
        """Drops the tasks too."""
        self._started.clear()
        self._due.clear()
        self._errors.clear()

    def _pop(self) -> None:
        self._started.popleft()
        self._due.popleft()

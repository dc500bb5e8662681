"""Keeps one batch on its way to the device while the one before it is in use."""

from collections import deque
from typing import NamedTuple, Protocol

from stoker._engine.made import Delivery
from stoker._sampling.streams import Carried


class Feed(Protocol):
    """The rest of an epoch."""

    @property
    def is_finished(self) -> bool: ...

    @property
    def carried(self) -> Carried: ...

    def next(self) -> Delivery | None: ...

    def stop(self) -> None: ...


class Stopped(NamedTuple):
    """What is left of a feed once its loader has been closed."""

    is_finished: bool
    carried: Carried

    def next(self) -> None:
        pass

    def stop(self) -> None:
        pass


class Staging:
    """An error is held back until its own batch is asked for."""

    def __init__(self, feed: Feed, ahead: int) -> None:
        self._feed = feed
        self._ahead = ahead
        self._staged: deque[Delivery | Exception] = deque()

    @property
    def is_finished(self) -> bool:
        return not self._staged and self._feed.is_finished

    @property
    def carried(self) -> Carried:
        return self._feed.carried

    def next(self) -> Delivery | None:
        self._fill()
        if not self._staged:
            return None
        try:
            delivery = _arrived(self._staged[0])
        except Exception:
            self._staged.popleft()
            self._feed.stop()  # The traceback would keep the workers alive.
            raise
        self._staged.popleft()
        return delivery

    def stop(self) -> None:
        self._feed.stop()

    def _fill(self) -> None:
        while len(self._staged) <= self._ahead and not self._feed.is_finished:
            if self._staged and isinstance(self._staged[-1], Exception):
                return
            try:
                if delivery := self._feed.next():
                    self._staged.append(delivery)
            except Exception as error:
                self._staged.append(error)


def _arrived(staged: Delivery | Exception) -> Delivery:
    if isinstance(staged, Exception):
        raise staged
    if staged.arrival:
        staged.made.batch = staged.arrival()
    return staged

"""The prefetcher by itself: order, depth, and which errors give a task up."""

import pytest

from stoker._base.errors import WorkersStopped
from stoker._engine.prefetcher import Prefetcher


class Items:
    def __init__(self, *items):
        self.items = list(items)

    @property
    def is_finished(self):
        return not self.items

    def next(self):
        if isinstance(item := self.items.pop(0), Exception):
            raise item
        return item


@pytest.mark.parametrize("depth", [0, 1, 3])
def test_it_starts_as_many_tasks_ahead_as_its_depth(depth):
    started = []
    prefetcher = Prefetcher(Items(*range(6)), lambda n: started.append(n) or n.__neg__, depth)
    for number in range(6):
        assert not prefetcher.is_finished
        assert prefetcher.next() == -number
        assert started == list(range(min(number + 1 + depth, 6)))
    assert (prefetcher.is_finished, prefetcher.next()) == (True, None)


def test_an_error_of_the_tasks_comes_after_the_results_before_it():
    prefetcher = Prefetcher(Items(1, 2, KeyError("third"), 4), lambda n: n.__neg__, 5)
    assert [prefetcher.next(), prefetcher.next()] == [-1, -2]
    with pytest.raises(KeyError, match="third"):
        prefetcher.next()
    assert prefetcher.next() == -4


@pytest.mark.parametrize(
    ("error", "following"), [(ValueError, 2), (WorkersStopped, 1), (KeyboardInterrupt, 1)]
)
def test_only_a_tasks_own_error_gives_it_up(error, following):
    errors = [error]

    def start(number):
        def wait():
            if errors:
                raise errors.pop()
            return number

        return wait

    prefetcher = Prefetcher(Items(1, 2), start, 1)
    with pytest.raises(error):
        prefetcher.next()
    prefetcher.restart()
    assert prefetcher.next() == following

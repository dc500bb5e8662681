"""IterableDataset."""

import itertools

import pytest
import torch
from support import global_draws, ids, plain, resumed
from torch.utils.data import DataLoader, IterableDataset, get_worker_info

import stoker


class Numbers(IterableDataset):
    """Its workers get shares of different lengths."""

    def __init__(self, size=23):
        self.size = size

    def share(self):
        info = get_worker_info()
        number, count = (info.id, info.num_workers) if info else (0, 1)
        return range(self.size * number**2 // count**2, self.size * (number + 1) ** 2 // count**2)

    def __iter__(self):
        return iter(self.share())


class Drawing(Numbers):
    def __iter__(self):
        for index in torch.randperm(len(self.share())):
            yield self.share()[index] + global_draws().sum() / 4


class Stateful(Numbers):
    """It cannot be skipped through: what it passes over, it counts."""

    offset = 0

    def __iter__(self):
        made = 0
        while self.offset < len(self.share()):
            self.offset, made = self.offset + 1, made + 1
            yield self.share()[self.offset - 1], made
        self.offset = 0

    def state_dict(self):
        return {"offset": self.offset}

    def load_state_dict(self, state):
        self.offset = state["offset"]


class WithStatefulIterator(Numbers):
    def __iter__(self):
        class Iterator(Stateful):
            def __next__(self):
                self.items = getattr(self, "items", None) or iter(self)
                return next(self.items)

        return Iterator(self.size)


@pytest.mark.filterwarnings("ignore:This DataLoader will create")
@pytest.mark.parametrize("workers", [0, 1, 3])
@pytest.mark.parametrize(
    "options",
    [
        {"batch_size": 4},
        {"batch_size": 4, "drop_last": True},
        {"batch_size": None},
        {"batch_size": 5, "collate_fn": sum},
    ],
    ids=str,
)
def test_batches_are_dataloaders(workers, options):
    ours = stoker.Loader(Numbers(), num_workers=workers, persistent_workers=True, **options)
    theirs = plain(list(DataLoader(Numbers(), num_workers=workers, **options)))
    assert [plain(list(ours)), plain(list(ours))] == [theirs, theirs]


def test_by_default_no_sample_is_doubled():
    class Unsharded(IterableDataset):
        def __iter__(self):
            return iter(range(5))

    assert ids(stoker.Loader(Unsharded(), 2, transform=lambda n: -n)) == [0, -1, -2, -3, -4]


def test_len_is_dataloaders():
    sized = type("Sized", (Numbers,), {"__len__": lambda self: 23})()
    assert len(stoker.Loader(sized, 4)) == len(DataLoader(sized, 4))
    with pytest.raises(TypeError):
        len(stoker.Loader(Numbers()))


@pytest.mark.slow
@pytest.mark.parametrize("workers", [0, 3])
def test_resuming_by_skipping_is_exact_at_every_step(workers):
    def make():
        return stoker.Loader(Drawing(), 4, num_workers=workers, seed=1)

    loader = make()
    first, second = list(loader), list(loader)
    assert len(torch.cat(first + second).unique()) == 46
    for after in range(len(first) + 1):
        assert plain(resumed(make, after)) == plain(first + second)


@pytest.mark.slow
@pytest.mark.parametrize("workers", [0, 2])
@pytest.mark.parametrize("kind", [Stateful, WithStatefulIterator])
def test_its_own_state_is_used_in_place_of_skipping(workers, kind):
    def make():
        return stoker.Loader(kind(), 4, num_workers=workers)

    expected = [numbers.tolist() for numbers, _ in make()]
    for after in range(len(expected) + 1):
        batches = resumed(make, after)
        assert [numbers.tolist() for numbers, _ in batches] == expected * 2
        assert after == len(expected) or batches[after][1][0] == 1


def test_an_endless_stream():
    class Endless(IterableDataset):
        def __iter__(self):
            return itertools.count()

    first, second = (stoker.Loader(Endless(), 2, num_workers=1) for _ in range(2))
    assert ids(itertools.islice(first, 3)) == [0, 1, 2, 3, 4, 5]
    second.load_state_dict(first.state_dict())
    assert ids(itertools.islice(second, 1)) == [6, 7]


def test_a_state_that_would_lose_samples_is_refused():
    loader = stoker.Loader(Stateful(), 2)
    next(batches := iter(loader))
    state = loader.state_dict()
    batches.close()
    with pytest.raises(ValueError, match="same num_workers"):
        stoker.Loader(Stateful(), 2, num_workers=2).load_state_dict(state)
    state["streams"]["rank"] = 1
    with pytest.raises(ValueError, match="save and load its own"):
        stoker.Loader(Stateful(), 2).load_state_dict(state)


@pytest.mark.parametrize("workers", [0, 1])
def test_an_error_names_the_sample_and_the_stream_goes_on(workers):
    batches = iter(stoker.Loader(Numbers(4), transform=lambda n: 6 // (n - 1), num_workers=workers))
    next(batches)
    with pytest.raises(ZeroDivisionError, match="sample 1 of the stream"):
        next(batches)
    assert ids(batches) == [6, 3]


@pytest.mark.parametrize(
    "options",
    [{"shuffle": True}, {"sampler": [0]}, {"distributed": (0, 2)}, {"on_error": "skip"}],
    ids=str,
)
def test_what_needs_indices_is_refused(options):
    with pytest.raises(ValueError, match=next(iter(options))):
        stoker.Loader(Numbers(), **options)
    with pytest.raises(TypeError, match="in order"):
        stoker.Loader(Numbers()).batch_at(0, 0)


class CountsEpochs(Stateful):
    epoch = 0

    def __iter__(self):
        for number, _ in super().__iter__():
            yield 100 * self.epoch + number
        self.epoch += 1

    def state_dict(self):
        return super().state_dict() | {"epoch": self.epoch}

    def load_state_dict(self, state):
        self.offset, self.epoch = state["offset"], state["epoch"]


class EndsAtItsEnd(Stateful):
    """Its state after an epoch is that of the epoch's end, not of the next one's start."""

    start = 0

    def __iter__(self):
        self.offset, self.start = self.start, 0
        for number in self.share()[self.offset :]:
            self.offset += 1
            yield number

    def load_state_dict(self, state):
        self.start = state["offset"]


@pytest.mark.slow
@pytest.mark.parametrize("workers", [0, 2])
@pytest.mark.parametrize("kind", [CountsEpochs, EndsAtItsEnd])
def test_its_own_state_is_carried_over_an_epochs_end(workers, kind):
    def make():
        return stoker.Loader(kind(), 4, num_workers=workers, persistent_workers=True)

    loader = make()
    first, second = list(loader), list(loader)
    for after in (len(first) - 1, len(first), 99):
        assert ids(resumed(make, after)) == ids(first + second)

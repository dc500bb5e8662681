import asyncio
import contextlib
import functools
import random
import typing

import numpy as np
import pytest
import torch
from torch.utils.data import ConcatDataset, Dataset, IterableDataset, Subset
from torchvision import transforms as T

import stoker
from stoker._base.seeding import HeldGenerators, StreamGenerators

KINDS = {
    "python": (random.Random, lambda g: g.random()),
    "numpy": (np.random.default_rng, lambda g: g.random()),
    "philox": (lambda s: np.random.Generator(np.random.Philox(s)), lambda g: g.random()),
    "legacy": (np.random.RandomState, lambda g: g.randn()),
    "legacy on pcg": (lambda s: np.random.RandomState(np.random.PCG64(s)), lambda g: g.randn()),
    "torch": (
        lambda s: torch.Generator().manual_seed(s),
        lambda g: torch.rand(1, generator=g).item(),
    ),
}
MODULE_LEVEL = random.Random(0)


class Holder(Dataset):
    def __init__(self, **held):
        vars(self).update(held)

    def __len__(self):
        return 1

    @property
    def costly(self):
        raise AssertionError("a property was run")

    def method(self):
        return self


class Slotted:
    __slots__ = ("empty", "held")

    def __init__(self, held):
        self.held = held


def in_module(generator):
    inner = torch.nn.Identity()
    inner.generator = generator
    return torch.nn.Sequential(inner)


@pytest.mark.parametrize("kind", KINDS)
def test_a_seed_decides_the_numbers_and_the_owner_gets_its_state_back(kind):
    make, draw = KINDS[kind]
    first, twin, other = make(0), make(0), make(1)
    held = HeldGenerators(Holder(first=first, twin=twin, other=other))
    numbers = []
    with held.borrowed():
        for seed in (5, 6, 5):
            held.seed(seed)
            assert not held.have_been_used(seed)
            numbers.append(draw(first))
            assert draw(twin) == numbers[-1] != draw(other)
        assert held.have_been_used(5)
    assert numbers[0] == numbers[2] != numbers[1]
    assert draw(first) == draw(make(0))


@pytest.mark.parametrize(
    "hide",
    [
        lambda g: [{"a": (g,)}],
        Slotted,
        lambda g: lambda: g,
        lambda g: lambda rng=g: rng,
        lambda g: functools.partial(print, rng=g),
        lambda g: g.random,
        lambda g: Holder(g=g).method,
        lambda g: type("WithClassAttribute", (), {"R": g})(),
        in_module,
        lambda g: Subset(ConcatDataset([Holder() for _ in range(300)] + [Holder(g=g)]), [0]),
    ],
)
@pytest.mark.parametrize("make", [random.Random, np.random.default_rng])
def test_generators_are_found_wherever_they_are_kept(hide, make):
    assert len(HeldGenerators(Holder(rows=[("a", 1)] * 10**6, kept=hide(make(0))))) == 1


def test_a_global_variable_that_the_dataset_reads_is_found():
    class Reads(Dataset):
        def __getitem__(self, index):
            return [MODULE_LEVEL.random() for _ in range(2)]

    assert len(HeldGenerators(Reads())) == 1


def test_the_global_generators_and_the_systems_are_left_out():
    held = [random, random.random, np.random.rand, torch.default_generator, random.SystemRandom()]
    assert not HeldGenerators(Holder(held=held), None)


def test_copies_of_a_stream_shuffle_alike_and_anew_in_each_epoch():
    class Stream(IterableDataset):
        def __init__(self, seed):
            self.rng, self.transform = random.Random(seed), Holder(rng=random.Random(9))

        def __iter__(self):
            return iter(())

    def order(seed, epoch, sample_seed):
        held = HeldGenerators(stream := Stream(seed))
        assert len(held) == 1
        with StreamGenerators(stream, epoch, held).in_place():
            held.seed(sample_seed)
            return stream.rng.random()

    assert order(0, 0, 1) == random.Random(0).random()
    assert order(0, 1, 1) == order(0, 1, 2)
    assert len({order(0, 0, 1), order(0, 1, 1), order(1, 1, 1)}) == 3


class Drawing(Dataset):
    def __init__(self):
        self.rng = np.random.default_rng()

    def __len__(self):
        return 8

    def __getitem__(self, index):
        return self.rng.random()


def test_a_loader_gives_the_same_new_numbers_at_any_worker_count():
    def two_epochs(workers):
        loader = stoker.Loader(Drawing(), 2, seed=0, num_workers=workers)
        return torch.cat([*loader, *loader]).tolist()

    assert two_epochs(None) == two_epochs(2)
    assert len(set(two_epochs(0))) == 16


def test_objects_that_hide_their_dict_are_passed_over():
    with contextlib.closing(asyncio.new_event_loop()) as loop:
        hiding = [typing.TypeVar("T"), loop.create_future()]  # in Python 3.12, and before it
        assert len(HeldGenerators(Holder(hiding=hiding, rng=random.Random(0)))) == 1


def test_a_streams_transform_is_found_under_any_name():
    class Stream(IterableDataset):
        def __init__(self):
            self.pipeline = T.Compose([random.Random(0).gauss])

        def __iter__(self):
            return iter(())

    assert len(HeldGenerators(Stream())) == 1


def test_workers_that_shuffle_and_then_shard_a_stream_lose_no_row():
    class Shuffling(IterableDataset):
        def __init__(self):
            self.rng, self.transform = random.Random(0), random.Random(1).random

        def __iter__(self):
            rows = self.rng.sample(range(12), 12)[torch.utils.data.get_worker_info().id :: 2]
            return ((row, self.transform()) for row in rows)

    loader = stoker.Loader(Shuffling(), None, num_workers=2)
    (first, numbers), (second, more) = (zip(*loader, strict=True) for _ in range(2))
    assert sorted(first) == sorted(second) == list(range(12))
    assert first != second
    assert len({*numbers, *more}) == 24

"""A stored state means the same order and draws in every release. Never update these values."""

import hashlib

import numpy as np
import pytest
from support import Calling, global_draws
from torch.utils.data import DistributedSampler, IterableDataset, WeightedRandomSampler
from torchvision import transforms as T
from torchvision.transforms import v2

import stoker
from stoker import ops

STATE = {"version": 2, "seed": 1234, "epoch": 5, "position": 4, "shuffle": False, "streams": None}
STATE |= {"samples": 12, "listing": None, "probes": []}
DRAWING = Calling(12, lambda index: (index, global_draws()))


class Lazy:
    def __iter__(self):
        return (int(12 * global_draws().mean()) for _ in range(9))


class Stream(IterableDataset):
    def __iter__(self):
        return ((index, global_draws()) for index in range(8))


def digest_of_rest(loader, **state):
    loader.load_state_dict(STATE | state)
    parts = [part.numpy().tobytes() for batch in loader for part in batch]
    assert parts
    return hashlib.sha256(b"".join(parts)).hexdigest()[:12]


ORDERS = {
    "shuffle, 3 repeats": (lambda: {"shuffle": True, "repeats": 3}, "161909b96c73"),
    "weights": (lambda: {"sampler": WeightedRandomSampler(range(12), 9)}, "9864aa9c19ab"),
    "weights without replacement": (
        lambda: {"sampler": WeightedRandomSampler(range(12), 9, False)},
        "132e53145c4f",
    ),
    "sampler": (lambda: {"sampler": Lazy()}, "d7c933bb5fac"),
    "sampler on each of 2 ranks": (
        lambda: {"sampler": DistributedSampler(DRAWING, 2, 1, False)},
        "11c8c34806db",
    ),
}


@pytest.mark.parametrize("order", ORDERS)
def test_orders_and_the_seeding_of_python_code(order):
    options, expected = ORDERS[order]
    loader = stoker.Loader(DRAWING, 2, num_workers=0, **options())
    assert digest_of_rest(loader, order=order, shuffle="shuffle" in order) == expected


def test_a_state_without_the_samplers_epoch_sets_that_to_the_loaders():
    loader = stoker.Loader(range(12), 2, sampler=DistributedSampler(range(12), 1, 0))
    loader.load_state_dict(STATE | {"order": "sampler"})
    (expected := DistributedSampler(range(12), 1, 0)).set_epoch(5)
    assert [index for batch in loader for index in batch.tolist()] == list(expected)[4:]


def test_a_stream():
    each = [{"samples": 4, "ended": False, "dataset": None, "iterator": None}]
    state = {"order": "stream", "samples": 0, "streams": {"rank": 0, "turn": 0, "each": each}}
    assert digest_of_rest(stoker.Loader(Stream(), 2), **state) == "1bcd1ac286ae"


@pytest.mark.filterwarnings("ignore:.* is replaced")
def test_replacement_samples():
    loader = stoker.Loader(Calling(12, lambda i: (i + 0 // (i % 5),)), 2, on_error="replace")
    assert digest_of_rest(loader, order="sequence") == "3fe9d4baef17"


def test_the_draws_of_augmentations():
    pixels = (np.arange(12 * 30 * 40 * 3).reshape(12, 30, 40, 3) ** 2 % 251).astype(np.uint8)
    steps = [
        ops.RandomResizedCrop(24, interpolation="random"),
        T.RandomCrop(24, 4),
        T.RandomApply([T.ColorJitter(0.4, 0.4, 0.4, 0.2)]),
        T.TrivialAugmentWide(),
        ops.RandAugment("rand-m9-mstd0.5-inc1"),
        ops.Cutout(5),
    ]
    source = stoker.sources.Arrays(pixels, range(12))
    loader = stoker.Loader(source, 4, transform=steps, mix=v2.CutMix(num_classes=12))
    assert digest_of_rest(loader, order="sequence") == "081432cf0995"

"""Sharing epochs out among ranks."""

import itertools
import json
import warnings

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from support import examples, frozen, ids, photo_loader, torchrun
from torch.utils.data import RandomSampler, WeightedRandomSampler

import stoker

pytestmark = pytest.mark.filterwarnings("ignore:a step has fewer samples")

ORDERS = {
    "sequence": lambda size: {},
    "shuffle": lambda size: {"shuffle": True},
    "repeats": lambda size: {"shuffle": True, "repeats": 3},
    "weights": lambda size: {"sampler": WeightedRandomSampler(range(1, size + 1), size)},
    "sampler": lambda size: {"sampler": RandomSampler(range(size))},
}
SIZES, BATCHES, RANKS = st.integers(1, 90), st.integers(1, 7), st.integers(1, 8)


def world(size, batch_size, ranks, order="shuffle", **options):
    return [
        stoker.Loader(
            range(size), batch_size, distributed=(rank, ranks), **ORDERS[order](size), **options
        )
        for rank in range(ranks)
    ]


def steps(loaders, limit=None):
    """For each step, each rank's samples less its repeats. All must take the same steps."""

    def own(loader):
        for batch in itertools.islice(loader, limit):
            assert 0 < len(batch) <= loader.batch_size
            yield batch.tolist()[: len(batch) - loader.padding]

    return list(zip(*map(own, loaders), strict=True))


def joined(step):
    return [number for share in step for number in share]


def flat(found):
    return joined(map(joined, found))


@pytest.mark.slow
@examples(150)
@given(SIZES, BATCHES, RANKS, st.sampled_from(list(ORDERS)))
def test_every_sample_comes_once_in_equal_steps(size, batch_size, ranks, order):
    loaders = world(size, batch_size, ranks, order)
    shown = [list(loader.batch_sampler) for loader in loaders]
    found = steps(loaders)
    assert flat(found) == ids(world(size, size, 1, order)[0])
    assert {len(loader) for loader in loaders} == {len(found)}
    if batch_size > 1 and size >= ranks:  # There are then no repeats.
        assert [list(shares) for shares in zip(*found, strict=True)] == shown
        assert loaders[-1].batch_at(0, len(found) - 1).tolist() == found[-1][-1]


@examples(50)
@given(SIZES, BATCHES, RANKS, st.booleans())
def test_the_sampler_has_this_ranks_indices(size, batch_size, ranks, drop_last):
    loader = world(size, batch_size, ranks, drop_last=drop_last)[-1]
    assert len(loader.sampler) == len(list(loader.sampler))
    assert drop_last or list(loader.sampler) == ids(loader)


@pytest.mark.slow
@examples(150)
@given(
    SIZES,
    st.tuples(BATCHES, RANKS),
    st.tuples(BATCHES, RANKS),
    st.integers(0, 12),
    st.sampled_from(list(ORDERS)),
)
def test_a_state_resumes_on_any_ranks_at_any_batch_size(size, before, after, stop, order):
    first = world(size, *before, order, seed=5)
    done = flat(steps(first, min(stop, len(first[0]))))
    states = [loader.state_dict() for loader in first]
    assert states == states[:1] * len(states)
    second = world(size, *after, order)
    for loader in second:
        loader.load_state_dict(json.loads(json.dumps(states[0])))
    while second[0].epoch < 2:
        done += flat(steps(second))
    (unbroken,) = world(size, size, 1, order, seed=5)
    assert done == ids(unbroken) + ids(unbroken)


@pytest.mark.slow
@examples(60)
@given(st.integers(24, 200), st.integers(0, 3), st.booleans())
def test_global_batches_stay_the_same_from_8_ranks_to_3(size, stop, drop_last):
    eight, three = world(size, 3, 8, drop_last=drop_last), world(size, 8, 3, drop_last=drop_last)
    expected = list(map(joined, steps(world(size, 3, 8, drop_last=drop_last))))
    found = steps(eight, min(stop, len(expected) - 1))
    for loader in three:
        loader.load_state_dict(eight[0].state_dict())
    found = list(map(joined, found + steps(three)))
    last = len(expected) if drop_last else -2
    assert (found[:last], len(found)) == (expected[:last], len(expected))
    assert not drop_last or set(map(len, found)) == {24}


def test_the_ranks_images_together_are_one_ranks(photos):
    shares = [list(photo_loader(photos, 4, distributed=(rank, 3))) for rank in range(3)]
    together = [
        [torch.cat(part) for part in zip(*step, strict=True)] for step in zip(*shares, strict=True)
    ]
    assert frozen(together) == frozen(photo_loader(photos, 12))


def test_five_samples_on_two_ranks():
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        assert steps(world(5, 2, 2, "sequence")) == [([0, 1], [2]), ([3], [4])]
    short = world(5, 1, 2, "sequence")[1]
    with pytest.warns(UserWarning, match="repeats one") as caught:
        found = [[(batch.item(), short.padding) for batch in short] for _ in range(2)]
    assert (found[0], len(caught)) == ([(1, 0), (3, 0), (4, 1)], 1)


def test_true_without_a_group_is_one_rank_unless_a_launcher_expects_more(monkeypatch):
    assert ids(stoker.Loader(range(3), distributed=True)) == [0, 1, 2]
    monkeypatch.setenv("WORLD_SIZE", "2")
    with pytest.raises(RuntimeError, match="init_process_group"):
        list(stoker.Loader(range(3), distributed=True))


@pytest.mark.slow
def test_in_a_real_process_group():
    result = torchrun(3, "group.py")
    assert result.returncode == 0, result.stderr
    assert result.stdout.count("all is well") == 3

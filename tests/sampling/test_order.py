"""Seeds, epochs and steps."""

import itertools
from collections import Counter
from pathlib import Path

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from scipy import stats
from support import PHOTO_ORDERS, examples, frozen, ids, ordered_loader
from torch.utils.data import DataLoader

import stoker


def numbers(size=50, batch_size=4, **options):
    return stoker.Loader(range(size), batch_size, **{"shuffle": True, "seed": 0, **options})


def epoch_ids(epoch, **options):
    loader = numbers(**options)
    loader.set_epoch(epoch)
    return ids(loader)


@pytest.mark.slow
@examples(100)
@given(size=st.integers(0, 300), batch_size=st.integers(1, 40), drop_last=st.booleans())
def test_every_sample_comes_once_in_dataloaders_batches(size, batch_size, drop_last):
    theirs = DataLoader(range(size), batch_size, drop_last=drop_last)
    assert ids(numbers(size, batch_size, drop_last=drop_last, shuffle=False)) == ids(theirs)
    loader = numbers(size, batch_size, drop_last=drop_last)
    batches = list(loader)
    assert len(loader) == len(theirs)
    assert list(map(len, batches)) == list(map(len, theirs))
    assert len(set(ids(batches)) & set(range(size))) == len(ids(theirs))


def test_every_order_of_a_tiny_data_set_is_equally_likely():
    loader, counts = numbers(5), Counter()
    for epoch in range(12000):
        loader.set_epoch(epoch)
        counts[tuple(loader.sampler)] += 1
    assert (
        stats.chisquare([counts[order] for order in itertools.permutations(range(5))]).pvalue > 1e-3
    )


@pytest.mark.parametrize("size", [4096, 70001])
def test_a_shuffle_leaves_no_pattern(size):
    order = np.array(list(numbers(size).sampler))
    assert sorted(order) == list(range(size))
    for a, b in [(np.arange(size), order), (order[1:], order[:-1])]:
        assert stats.chisquare(np.histogram2d(a, b, 8)[0].ravel()).pvalue > 1e-3
        assert stats.chisquare(np.bincount(a % 8 * 8 + b % 8)).pvalue > 1e-3


def test_seeds_and_epochs_never_share_an_order():
    assert (
        len({tuple(epoch_ids(epoch, seed=seed)) for epoch in range(4) for seed in range(4)}) == 16
    )


def test_a_huge_data_set_needs_no_table():
    assert 0 <= numbers(10**15).batch_at(3, 10**14).min() < 10**15


def test_with_no_seed_it_comes_from_torch():
    def order(torch_seed, **options):
        torch.manual_seed(torch_seed)
        return ids(numbers(seed=None, **options))

    assert order(1) == order(1) != order(2)
    assert order(1, generator=torch.Generator().manual_seed(5)) == order(
        2, generator=torch.Generator().manual_seed(5)
    )


def test_each_loop_is_the_next_epoch_also_after_a_break():
    loader = numbers()
    assert (loader.epoch, ids(loader), loader.epoch) == (0, epoch_ids(0), 1)
    for _ in loader:
        break
    assert {loader.epoch for _ in loader} == {2}
    assert ids(loader) == epoch_ids(3)


def test_an_iterator_binds_at_its_first_batch_and_counts_for_nothing_before():
    loader = numbers()
    iter(loader)
    assert ids(loader) == epoch_ids(0)
    batches = iter(loader)
    loader.sampler.set_epoch(7)
    assert ids(batches) == epoch_ids(7)


def test_a_loop_may_stop_at_len_without_exhausting_the_iterator():
    loader = numbers()
    for epoch in range(3):
        assert ids(itertools.islice(loader, len(loader))) == epoch_ids(epoch)


def test_set_epoch_restarts_an_epoch():
    loader = numbers()
    next(iter(loader))
    loader.set_epoch(0)
    assert ids(loader) == epoch_ids(0)


def test_the_samplers_show_the_order_without_moving_the_loader():
    loader = numbers()
    list(loader)
    assert list(loader.sampler) == epoch_ids(1)
    assert list(loader.batch_sampler) == [batch.tolist() for batch in loader]


@pytest.mark.parametrize("order", PHOTO_ORDERS)
def test_batch_at_and_trace_give_any_batch_without_moving_the_loader(photos, order):
    unbroken = ordered_loader(order, photos)
    epochs = [frozen(unbroken) for _ in range(3)]
    loader, delivered = ordered_loader(order, photos), []
    for step, batch in enumerate(loader):
        delivered.append(batch)
        assert frozen([loader.batch_at(2, step)]) == [epochs[2][step]]
        traced = ["abc".index(Path(trace.name).parent.name) for trace in loader.trace(1, step)]
        assert traced == epochs[1][step][1]
    assert frozen(delivered) == epochs[0]


@pytest.mark.parametrize("order", PHOTO_ORDERS)
@pytest.mark.parametrize("drop_last", [False, True])
def test_an_epoch_has_len_steps_and_can_start_at_any(photos, order, drop_last):
    unbroken, loader = (ordered_loader(order, photos, drop_last=drop_last) for _ in range(2))
    epochs = [frozen(unbroken) for _ in range(3)]
    assert [len(epoch) for epoch in epochs] == [len(loader)] * 3
    assert epochs[0] != epochs[1] != epochs[2]
    for step in range(len(loader)):
        loader.set_epoch(1, step=step)
        assert frozen(loader) == epochs[1][step:]
    assert frozen(loader) == epochs[2]


@pytest.mark.parametrize("step", [-1, 13])
def test_a_step_outside_the_epoch_is_refused(step):
    with pytest.raises(IndexError, match="13 steps"):
        numbers().batch_at(0, step)


@pytest.mark.parametrize(
    ("options", "error"),
    [
        ({"batch_size": 0}, ValueError),
        ({"batch_size": 2.5}, TypeError),
        ({"num_workers": -1}, ValueError),
        ({"prefetch_factor": 0}, ValueError),
        ({"dtype": torch.int32}, ValueError),
        ({"transform": "crop"}, TypeError),
        ({"distributed": (2, 2)}, ValueError),
        ({"distributed": "yes"}, TypeError),
        ({"on_error": "ignore"}, ValueError),
        ({"timeout": -1}, ValueError),
        ({"repeats": 0}, ValueError),
        ({"multiprocessing_context": "threads"}, ValueError),
        ({"sampler": [1]}, ValueError),
        ({"batch_sampler": [[1]]}, ValueError),
        ({"drop_last": True, "batch_size": None}, ValueError),
    ],
    ids=str,
)
def test_a_bad_argument_is_refused_at_once_by_name(options, error):
    with pytest.raises(error, match=next(iter(options))):
        numbers(**options)


def test_set_epoch_can_start_at_a_step():
    loader = stoker.Loader(range(20), 3, True, distributed=(0, 2))
    loader.set_epoch(2)
    batches = list(loader)
    loader.set_epoch(2, step=2)
    loader.set_epoch(2)
    assert ids(loader) == ids(batches[2:])

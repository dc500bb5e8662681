"""Samplers, weights and repeats."""

import itertools
import random
import warnings
from collections import Counter

import numpy as np
import pytest
import torch
from scipy import stats
from support import CROP_AND_FLIP, Calling, frozen, global_draws, ids, plain, resumed
from timm.data.distributed_sampler import OrderedDistributedSampler, RepeatAugSampler
from torch.utils import data
from torch.utils.data import BatchSampler, DataLoader, DistributedSampler, WeightedRandomSampler

import stoker

DATA = range(24)
WEIGHTS = [0, 1, 2, 3, 6, 0]


class Lazy:
    """Has no length, and draws from every global generator as it goes."""

    def __iter__(self):
        for _ in range(17):
            yield (random.randrange(24) + np.random.randint(24) + int(torch.randint(24, ()))) % 24


class Ragged:
    """Hands out one list again and again."""

    def __iter__(self):
        batch = []
        for size in (1, 4, 2, 5, 3):
            batch[:] = random.sample(DATA, size)
            yield batch

    def __len__(self):
        return 5


SAMPLERS = {
    "random": lambda: {"sampler": data.RandomSampler(DATA), "batch_size": 5},
    "subset": lambda: {
        "sampler": data.SubsetRandomSampler(DATA[::2]),
        "batch_size": 5,
        "drop_last": True,
    },
    "weighted": lambda: {"sampler": WeightedRandomSampler(WEIGHTS, 20), "batch_size": 5},
    "distributed": lambda: {"sampler": DistributedSampler(DATA, 2, 1), "batch_size": 5},
    "timm": lambda: {"sampler": RepeatAugSampler(DATA, 2, 1, selected_round=0), "batch_size": 5},
    "generator": lambda: {
        "sampler": data.RandomSampler(DATA, generator=torch.Generator().manual_seed(1)),
        "batch_size": 5,
    },
    "lazy": lambda: {"sampler": Lazy(), "batch_size": 5},
    "ragged": lambda: {"batch_sampler": Ragged()},
    "nested": lambda: {"batch_sampler": BatchSampler(DistributedSampler(DATA, 2, 0), 5, False)},
}


@pytest.mark.parametrize(
    "options",
    [
        lambda: {"sampler": [3, 3, -1, 7, 0], "batch_size": 2},
        lambda: {"sampler": torch.tensor([5, 1, 2]), "batch_size": 2, "drop_last": True},
        lambda: {"batch_sampler": [[4], [1, 2, 22], np.array([0, 9])]},
        lambda: {
            "sampler": WeightedRandomSampler(WEIGHTS, 9, generator=torch.Generator().manual_seed(1))
        },
    ],
)
def test_the_order_is_dataloaders(options):
    dataset = stoker.sources.Arrays(np.zeros((24, 2, 2), np.uint8), range(24))
    given, theirs = options(), DataLoader(DATA, **options())
    ours = stoker.Loader(dataset, **given)
    assert (len(ours), ours.batch_size) == (len(theirs), theirs.batch_size)
    assert all(getattr(ours, name) is value for name, value in given.items() if "sampler" in name)
    for _ in range(2):
        assert [labels.tolist() for _, labels in ours] == [batch.tolist() for batch in theirs]


def test_an_index_that_does_not_exist_is_an_error_at_its_batch(photos):
    batches = iter(stoker.Loader(photos, sampler=[0, 23, 22], transform=CROP_AND_FLIP))
    next(batches)
    with pytest.raises(IndexError, match="no sample 23"):
        next(batches)
    assert ids(batches) == [2]


@pytest.mark.slow
@pytest.mark.parametrize("kind", SAMPLERS)
def test_any_sampler_resumes_exactly_at_any_step(kind):
    def make(num_workers=0):
        dataset = Calling(24, lambda index: (index, global_draws()))
        return stoker.Loader(dataset, seed=3, num_workers=num_workers, **SAMPLERS[kind]())

    loader = make(num_workers=2)
    first, second = list(loader), list(loader)
    is_fixed = ids(batch[0] for batch in first) == ids(batch[0] for batch in second)
    assert is_fixed == (kind in ("distributed", "timm", "nested"))  # They wait for set_epoch.
    for after in range(len(first) + 1):
        assert plain(resumed(make, after)) == plain(first + second)
    assert plain([loader.batch_at(1, step) for step in range(len(second))]) == plain(second)
    with pytest.raises(IndexError):
        loader.batch_at(0, len(first))


def test_a_sampler_resumes_at_another_batch_size_and_without_loading_what_is_past():
    loaded = []

    def make(batch_size=5):
        dataset = Calling(24, lambda index: loaded.append(index) or index)
        return stoker.Loader(dataset, batch_size, sampler=Lazy(), seed=3, num_workers=0)

    found = ids(resumed(make, 2, batch_size=3))
    assert loaded == found
    unbroken = make()
    assert found == ids(unbroken) + ids(unbroken)


def test_a_state_from_an_unsized_samplers_last_batch_goes_on_with_the_next_epoch():
    first, second = (stoker.Loader(DATA, 5, sampler=Lazy(), seed=0) for _ in range(2))
    list(itertools.islice(first, 4))
    second.load_state_dict(first.state_dict())
    assert ids(second) == ids(first)


def test_the_callers_generators_are_left_alone():
    loader = stoker.Loader(DATA, 5, sampler=Lazy())
    states = random.getstate(), np.random.get_state()[1].tolist(), torch.get_rng_state().tolist()
    list(loader)
    assert states == (
        random.getstate(),
        np.random.get_state()[1].tolist(),
        torch.get_rng_state().tolist(),
    )


def epoch_of(epoch):
    sampler = DistributedSampler(DATA, 2, 1)
    sampler.set_epoch(epoch)
    return list(sampler)


@pytest.mark.parametrize("distributed", [None, True, False, (1, 2)])
def test_a_distributed_sampler_is_never_sharded_twice_or_moved(distributed):
    before = dict(vars(sampler := DistributedSampler(DATA, 2, 1)))
    loader = stoker.Loader(DATA, 5, sampler=sampler, distributed=distributed)
    assert [ids(loader), ids(loader)] == [epoch_of(0), epoch_of(0)]
    loader.batch_at(7, 0)
    assert vars(sampler) == before


def test_a_sampler_that_may_shard_itself_is_not_sharded_again_or_trusted():
    class Strided(list):
        rank, world_size = 1, 2

    with pytest.raises(ValueError, match="leave distributed= out"):
        stoker.Loader(DATA, sampler=Strided([1, 3]), distributed=(1, 2))
    assert ids(stoker.Loader(DATA, sampler=Strided([1, 3]))) == [1, 3]
    whole = DistributedSampler(DATA, 1, 0, shuffle=False)
    assert ids(stoker.Loader(DATA, sampler=whole, distributed=(1, 2))) == list(DATA[1::2])


def test_set_epoch_on_the_sampler_itself_is_honoured():
    sampler = DistributedSampler(DATA, 2, 1)
    sampler.set_epoch(4)
    loader = stoker.Loader(DATA, 5, sampler=sampler)
    assert ids(loader) == epoch_of(4)
    for epoch in (5, 0, 9):
        sampler.set_epoch(epoch)
        loader.batch_at(2, 0)
        assert (ids(loader), loader.epoch) == (epoch_of(epoch), epoch + 1)
    loader.batch_at(2, 0)
    assert ids(loader) == epoch_of(9)


@pytest.mark.parametrize("calls_set_epoch", [False, True])
def test_a_loaded_position_is_in_the_samplers_epoch(calls_set_epoch):
    first, second = (
        stoker.Loader(DATA, 5, sampler=DistributedSampler(DATA, 2, 1)) for _ in range(2)
    )
    first.set_epoch(3)
    list(itertools.islice(first, 1))
    second.load_state_dict(first.state_dict())
    if calls_set_epoch:
        second.sampler.set_epoch(3)
    assert ids(second) == epoch_of(3)[5:]


@pytest.mark.parametrize("kind", [DistributedSampler, OrderedDistributedSampler])
def test_a_samplers_padding_is_kept_counted_and_warned_of_once(kind):
    real, every = [], []
    for rank in range(2):
        loader = stoker.Loader(range(5), 2, sampler=kind(range(5), 2, rank))
        with pytest.warns(UserWarning, match="repeats some samples") as caught:
            epochs = [[(batch.tolist(), loader.padding) for batch in loader] for _ in range(2)]
        assert len(caught) == 1
        every += [n for batch, _ in epochs[0] for n in batch]
        real += [n for batch, padding in epochs[0] for n in batch[: len(batch) - padding]]
    assert (len(every), sorted(real)) == (6, [0, 1, 2, 3, 4])


def test_ranks_with_their_own_samplers_draw_differently_and_have_one_state(photos):
    one_photo = stoker.repeat(stoker.split(photos, [1, 22])[0], 8)
    loaders = [
        stoker.Loader(
            one_photo,
            4,
            transform=CROP_AND_FLIP,
            seed=0,
            sampler=DistributedSampler(one_photo, 2, rank),
        )
        for rank in range(2)
    ]
    assert frozen([next(iter(loaders[0]))]) != frozen([next(iter(loaders[1]))])
    assert loaders[0].state_dict() == loaders[1].state_dict()


def test_a_samplers_state_cannot_be_resharded_inside_an_epoch():
    two, three = (stoker.Loader(DATA, 2, sampler=DistributedSampler(DATA, n, 0)) for n in (2, 3))
    next(batches := iter(two))
    for other in (three, stoker.Loader(DATA, 2)):
        with pytest.raises(ValueError, match="sampler on each of 2 ranks"):
            other.load_state_dict(two.state_dict())
    list(batches)
    three.load_state_dict(two.state_dict())
    assert three.epoch == 1


def test_another_ranks_sampler_generator_is_refused_inside_an_epoch():
    def make(rank):
        sampler = data.RandomSampler(DATA, generator=torch.Generator().manual_seed(rank))
        sampler.rank, sampler.world_size = rank, 2
        return stoker.Loader(DATA, 2, sampler=sampler)

    list(itertools.islice(first := make(0), 1))
    with pytest.raises(ValueError, match="a state on each rank"):
        make(1).load_state_dict(first.state_dict())


@pytest.mark.parametrize("ranks", [1, 2])
def test_a_sampler_that_never_repeats_itself_cannot_resume_inside_an_epoch(ranks):
    class Unseeded:
        rank, world_size = 0, ranks

        def __iter__(self):
            return iter(np.random.default_rng().permutation(24).tolist())

    list(itertools.islice(loader := stoker.Loader(DATA, 4, sampler=Unseeded()), 2))
    loader.load_state_dict(loader.state_dict())
    with pytest.raises(RuntimeError, match="did not give the same order"):
        list(loader)
    loader.set_epoch(1)
    assert sorted(ids(loader)) == list(DATA)


class Counting:
    """Goes on to another order after each pass, with no call from outside."""

    epoch = 0

    def __iter__(self):
        yield from np.random.default_rng(self.epoch).permutation(24).tolist()
        self.epoch += 1


class CountingAtTheStart(Counting):
    def set_epoch(self, epoch):
        self.epoch = epoch

    def __iter__(self):
        self.epoch += 1
        return iter(np.random.default_rng(self.epoch).permutation(24).tolist())


def test_a_sampler_whose_order_is_not_restored_cannot_resume_inside_an_epoch():
    first, second = (stoker.Loader(DATA, 2, sampler=Counting()) for _ in range(2))
    list(first), list(itertools.islice(first, 3))
    second.load_state_dict(first.state_dict())
    second.load_state_dict(second.state_dict())
    with pytest.raises(RuntimeError, match="did not give the same order"):
        list(second)


@pytest.mark.parametrize("stop", [2, 4, None])
def test_a_sampler_that_counts_its_own_epochs_resumes_and_does_not_move_the_loader(stop):
    first, second, unbroken = (
        stoker.Loader(DATA, 6, sampler=CountingAtTheStart()) for _ in range(3)
    )
    next(iter(first)), next(iter(unbroken))
    seen = ids(first) + ids(itertools.islice(first, stop))
    second.load_state_dict(first.state_dict())
    seen += [index for _ in range(second.epoch, 3) for index in ids(second)]
    assert seen == [index for _ in range(unbroken.epoch, 3) for index in ids(unbroken)]
    assert len(seen) == 72


@pytest.mark.parametrize("kind", ["random", "weighted", "lazy", "ragged"])
def test_other_samplers_are_shared_out_on_request(kind):
    def epoch(**options):
        loader = stoker.Loader(DATA, seed=0, **SAMPLERS[kind](), **options)
        return [batch.tolist()[: len(batch) - loader.padding] for batch in loader]

    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        steps = zip(*(epoch(distributed=(rank, 3)) for rank in range(3)), strict=True)
    assert [n for step in steps for batch in step for n in batch] == [
        n for batch in epoch() for n in batch
    ]


def test_weights_give_torchs_distribution():
    loader = stoker.Loader(range(6), 1000, sampler=WeightedRandomSampler(WEIGHTS, 24_000), seed=0)
    counts = np.bincount(ids(loader), minlength=6)
    assert counts[0] == counts[5] == 0
    assert stats.chisquare(counts[1:5], 2000 * np.array(WEIGHTS[1:5])).pvalue > 1e-3


@pytest.mark.slow
def test_weights_without_replacement_give_torchs_distribution():
    sampler = WeightedRandomSampler(WEIGHTS, 2, replacement=False)
    loader = stoker.Loader(range(6), 2, sampler=sampler, seed=0)
    torch.manual_seed(0)
    ours, theirs = (
        Counter(tuple(draw()) for _ in range(1500))
        for draw in (lambda: ids(loader), lambda: sampler)
    )
    assert ours.keys() == theirs.keys()
    assert stats.chi2_contingency([[ours[pair], theirs[pair]] for pair in ours]).pvalue > 1e-3


def test_weights_need_no_replay_and_may_change_between_epochs():
    sampler = WeightedRandomSampler([1, 0, 0], 10**12)
    loader = stoker.Loader(range(3), 4, sampler=sampler)
    assert loader.batch_at(0, 10**11).tolist() == [0] * 4
    sampler.weights = torch.tensor([0.0, 0, 1])
    assert next(iter(loader)).tolist() == [2] * 4
    with pytest.raises(ValueError, match="weights"):
        stoker.Loader(range(2), sampler=WeightedRandomSampler([0, 0], 2))


def test_repeats_are_neighbours_with_their_own_draws(photos):
    loader = stoker.Loader(photos, 23, True, transform=CROP_AND_FLIP, repeats=3, seed=0)
    indices = [trace.index for trace in loader.trace(0, 0)]
    assert [len(list(run)) for _, run in itertools.groupby(indices)] == [3] * 7 + [2]
    assert len(set(indices)) == 8
    assert len(next(iter(loader))[0].unique(dim=0)) == 23
    assert set(indices) != {trace.index for trace in loader.trace(1, 0)}


def test_set_epoch_is_honoured_wherever_the_sampler_keeps_it():
    class Shifted:
        offset = 0

        def set_epoch(self, epoch):
            self.offset = epoch

        def __iter__(self):
            return iter(range(self.offset, self.offset + 3))

    loader = stoker.Loader(DATA, 3, sampler=Shifted())
    loader.sampler.set_epoch(7)
    assert next(iter(loader.batch_sampler)) == [7, 8, 9]
    assert [ids(loader), ids(loader)] == [[7, 8, 9], [7, 8, 9]]
    with pytest.raises(ValueError, match="no attribute named epoch"):
        loader.batch_at(0, 0)


def test_two_loaders_can_share_a_sampler():
    sampler = DistributedSampler(DATA, 2, 1)
    first, second = (stoker.Loader(DATA, 5, sampler=sampler) for _ in range(2))
    sampler.set_epoch(3)
    assert (first.epoch, second.epoch, ids(first), ids(second)) == (3, 3, *[epoch_of(3)] * 2)


@pytest.mark.parametrize("workers", [0, 1])
def test_the_last_batch_is_known_at_any_worker_count(workers):
    batches = iter(stoker.Loader(Calling(5, int), 2, sampler=range(5), num_workers=workers))
    assert [batches.is_last for _ in batches] == [False, False, True]


@pytest.mark.parametrize("error", [KeyboardInterrupt, OSError])
def test_an_interrupted_sampler_does_not_end_the_epoch_early(error):
    errors = [error]

    class Interrupted:
        def __iter__(self):
            for index in range(9):
                if index == 5 and errors:
                    raise errors.pop()
                yield index

    batches, seen = iter(stoker.Loader(DATA, 2, sampler=Interrupted())), []
    with pytest.raises(error):
        seen.extend(batches)
    assert ids(seen) + ids(batches) == list(range(9))

"""Batches that follow memory."""

import itertools
import json
import random

import pytest
import torch
from support import Calling, global_draws, ids, photo_loader, plain
from torch.utils.data import RandomSampler

import stoker
from stoker import AdaptiveBatchSize
from stoker._base import host


class Machine:
    """Its memory fills with the size of the last batch."""

    def __init__(self, base=0.2, each=0.01, noise=0.0):
        self.base, self.each, self.noise = base, each, noise
        self.size, self.asked, self.random = 0, 0, random.Random(0)

    def __call__(self):
        self.asked += 1
        return min(1, self.base + self.each * self.size + self.random.uniform(0, self.noise))

    def sizes(self, loader, count=None):
        sizes = []
        for batch in itertools.islice(loader, count):
            self.size = len(batch)
            sizes.append(self.size)
        return sizes


def swinging():
    return itertools.cycle([0.1, 0.1, 0.1, 0.95, 0.95, 0.1, 0.99]).__next__


def erratic(root, **options):
    return photo_loader(
        root, AdaptiveBatchSize(3, maximum=6, factor=1.5, memory=swinging()), **options
    )


def samples_of(batches):
    return [plain(torch.cat(field)) for field in zip(*batches, strict=True)]


def test_it_grows_by_the_factor_up_to_the_maximum():
    machine = Machine(each=0)
    loader = stoker.Loader(range(2000), AdaptiveBatchSize(memory=machine))
    sizes = machine.sizes(loader)
    assert sizes[:11] == [32, 38, 45, 54, 64, 76, 91, 109, 128, 128, 128]
    assert (sum(sizes), machine.asked, loader.batch_size) == (2000, len(sizes), 128)
    assert loader.stats().batch_sizes == sizes


def test_it_shrinks_below_the_start_down_to_the_minimum():
    machine = Machine(base=0.9)
    sizes = machine.sizes(stoker.Loader(range(300), AdaptiveBatchSize(8, 2, memory=machine)), 9)
    assert sizes == [8, 7, 6, 5, 4, 3, 2, 2, 2]


def test_it_shrinks_though_an_epoch_is_one_batch():
    loader = stoker.Loader(range(8), AdaptiveBatchSize(8, memory=lambda: 0.9))
    assert [[len(batch) for batch in loader] for _ in range(2)] == [[8], [7, 1]]


@pytest.mark.parametrize("start", [1, 32, 128])
@pytest.mark.parametrize("noise", [0, 0.015])
@pytest.mark.parametrize(("base", "each"), [(0.2, 0.01), (0.0, 0.007), (0.7, 0.02), (0.75, 0.001)])
def test_it_settles_under_the_edge(start, noise, base, each):
    machine = Machine(base, each, noise)
    loader = stoker.Loader(range(10**6), AdaptiveBatchSize(start, memory=machine))
    *settled, size = machine.sizes(loader, 200)[40:]
    # A long run of noise may take it one step further down, but never up again.
    assert len(set(settled)) <= (2 if noise else 1)
    assert settled == sorted(settled, reverse=True)
    assert base + each * size <= 0.8 + 1e-9 < base + noise + each * (size * 1.2 + 1)


def test_it_follows_memory_that_others_take_and_give_back():
    machine = Machine()
    loop = iter(stoker.Loader(range(10**6), AdaptiveBatchSize(memory=machine)))
    settled = []
    for machine.base in (0.2, 0.7, 0.2):
        settled.append(machine.sizes(loop, 40)[-1])
    assert 50 <= settled[0] <= 60
    assert 8 <= settled[1] <= 10
    assert 50 <= settled[2] <= 60


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"num_workers": 0},
        {"target_transform": global_draws},
        {"device": "cpu", "cache": "decoded"},
        {"shuffle": False, "sampler": [5, 3, 3, 22, 0, 9, 8, 7] * 3},
    ],
)
def test_every_sample_comes_once_with_the_same_pixels(photos, options):
    loader, fixed = erratic(photos, **options), photo_loader(photos, **options)
    for _ in range(2):
        assert samples_of(loader) == samples_of(fixed)
    assert len(set(loader.stats().batch_sizes)) > 2


def test_past_batches_are_made_again_from_the_record(photos):
    loader = erratic(photos)
    made = [list(loader), list(loader)]
    later = erratic(photos)
    later.load_state_dict(json.loads(json.dumps(loader.state_dict())))
    for each, (epoch, batches) in itertools.product((loader, later), enumerate(made)):
        assert plain([each.batch_at(epoch, step) for step in range(len(batches))]) == plain(batches)
        assert len(each.trace(epoch, 1)) == len(batches[1][1])
    with pytest.raises(IndexError, match="not on record"):
        loader.batch_at(2, 0)


@pytest.mark.parametrize("after", [1, 4, 9, 14])
@pytest.mark.parametrize("order", [{"shuffle": True}, {"sampler": RandomSampler(range(300))}])
def test_it_resumes_with_its_size(after, order):
    def run(stop):
        machine = Machine(each=0.03)

        def make():
            return stoker.Loader(range(300), AdaptiveBatchSize(4, memory=machine), seed=1, **order)

        loader, batches = make(), []
        while loader.epoch < 2:
            for batch in loader:
                machine.size = len(batch)
                batches.append(batch.tolist())
                if len(batches) == stop:
                    state, loader = json.dumps(loader.state_dict()), make()
                    loader.load_state_dict(json.loads(state))
                    break
        return batches

    assert run(after) == run(None)


def test_states_carry_between_fixed_and_adaptive_sizes():
    loaders = [
        stoker.Loader(range(100), size, shuffle=True, seed=2)
        for size in (7, AdaptiveBatchSize(3, memory=swinging()), 50)
    ]
    taken = ids(itertools.islice(loaders[0], 2))
    loaders[1].load_state_dict(loaders[0].state_dict())
    taken += ids(itertools.islice(loaders[1], 5))
    loaders[2].load_state_dict(loaders[1].state_dict())
    assert sorted(taken + ids(loaders[2])) == list(range(100))


def test_the_state_stays_small():
    loader = stoker.Loader(range(60), AdaptiveBatchSize(2, maximum=4, memory=swinging()))
    for _ in range(100):
        list(loader)
    assert len(json.dumps(loader.state_dict())) < 4000


def test_drop_last_leaves_out_less_than_a_batch():
    size = AdaptiveBatchSize(10, maximum=20, memory=lambda: 0)
    sizes = [len(batch) for batch in stoker.Loader(range(105), size, drop_last=True)]
    assert sizes == [10, 12, 14, 16, 19, 20]


def test_a_bad_batch_loses_no_other():
    data = Calling(30, lambda i: i + 0 // (i - 9))
    loop, taken = (
        iter(stoker.Loader(data, AdaptiveBatchSize(4, memory=lambda: 0.8), num_workers=0)),
        [],
    )
    with pytest.raises(ZeroDivisionError):
        taken.extend(loop)
    assert ids([*taken, *loop]) == [*range(8), *range(12, 30)]


def test_it_has_no_length():
    loader = stoker.Loader(range(9), AdaptiveBatchSize())
    with pytest.raises(TypeError, match="not known"):
        len(loader)
    assert loader
    assert ids(list(loader)) == list(range(9))
    assert 0 < loader.stats().memory_readings[0] < 1


def test_ranks_need_a_process_group():
    with pytest.raises(ValueError, match="process group"):
        list(stoker.Loader(range(9), AdaptiveBatchSize(), distributed=(0, 2)))


@pytest.mark.parametrize("reading", [80, -0.1, float("nan"), None])
def test_a_reading_has_to_be_a_share(reading):
    with pytest.raises(ValueError, match="from 0 to 1"):
        list(stoker.Loader(range(9), AdaptiveBatchSize(memory=lambda: reading)))


@pytest.mark.parametrize(
    "wrong", [{"start": 200}, {"minimum": 0}, {"threshold": 80}, {"factor": 1}, {"memory": "gpu"}]
)
def test_mistakes_are_named(wrong):
    with pytest.raises(ValueError, match=next(iter(wrong))):
        AdaptiveBatchSize(**wrong)


@pytest.mark.parametrize(
    ("line", "folder", "names", "cached"),
    [
        ("0::/job/step", "job", ("memory.max", "memory.current"), "inactive_file"),
        (
            "4:memory:/job/step",
            "memory/job",
            ("memory.limit_in_bytes", "memory.usage_in_bytes"),
            "total_inactive_file",
        ),
    ],
)
def test_a_container_s_limit_counts(tmp_path, line, folder, names, cached):
    (tmp_path / "proc/self").mkdir(parents=True)
    (tmp_path / "proc/self/cgroup").write_text(line + "\n")
    (group := tmp_path / "sys/fs/cgroup" / folder).mkdir(parents=True)
    for name, text in zip((*names, "memory.stat"), ("1000", "1000", f"{cached} 10"), strict=True):
        (group / name).write_text(text + "\n")
    assert (host.free_memory(tmp_path), host.used_memory_share(tmp_path)) == (10, 0.99)

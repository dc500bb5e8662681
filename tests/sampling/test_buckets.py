"""The order under aspect buckets: what shares a batch, on which rank, and after a resume."""

import itertools
import json
import math
import pickle
from collections import Counter

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from support import Records, examples, frozen, ids, make_jpeg, noise
from torch.utils.data import ChainDataset, WeightedRandomSampler

import stoker
from stoker import AspectBuckets
from stoker.ops import ResizeToBucket

SIZES = [(8, 16), (12, 12), (16, 8)]
SHAPES = [(10, 23), (15, 14), (21, 12)]  # one for each of the sizes

pytestmark = pytest.mark.filterwarnings(
    "ignore:a step has fewer", "ignore:drop_last leaves out", "ignore:.* is (skipped|replaced)"
)


def images_in(buckets):
    return Records(noise(*SHAPES[bucket][::-1], seed) for seed, bucket in enumerate(buckets))


def bucketed(dataset, batch_size=3, sizes=SIZES, **options):
    usual = {"shuffle": True, "transform": ResizeToBucket("random"), "seed": 1, "num_workers": 0}
    return stoker.Loader(dataset, AspectBuckets(batch_size, sizes), **usual | options)


def run(loaders, steps=None):
    """Returns each step's size and each sample's pixels, without the ranks' padding."""
    sizes, samples = [], []
    for batches in itertools.islice(zip(*loaders, strict=True), steps):
        (size,) = {tuple(images.shape[2:]) for images, _ in batches}
        sizes.append(size)
        for loader, (images, labels) in zip(loaders, batches, strict=True):
            rows = zip(labels.tolist(), images, strict=True)
            own = [(label, size, image.numpy().tobytes()) for label, image in rows]
            samples += own[: len(own) - loader.padding]
    return sizes, samples


def world(dataset, ranks, batch_size, **options):
    return [bucketed(dataset, batch_size, distributed=(r, ranks), **options) for r in range(ranks)]


@examples(30)
@given(
    buckets=st.lists(st.integers(0, 2), max_size=30),
    batch_size=st.integers(1, 5),
    ranks=st.integers(1, 3),
    drop_last=st.booleans(),
    shuffle=st.booleans(),
)
def test_ranks_take_equal_steps_in_one_bucket_and_every_sample_once(
    buckets, batch_size, ranks, drop_last, shuffle
):
    loaders = world(images_in(buckets), ranks, batch_size, drop_last=drop_last, shuffle=shuffle)
    sizes, samples = run(loaders)
    assert {len(loader) for loader in loaders} == {len(sizes)}
    assert all(size == SIZES[buckets[label]] for label, size, _ in samples)
    assert len({label for label, *_ in samples}) == len(samples)
    dropped = sum(count % (batch_size * ranks) for count in Counter(buckets).values())
    assert len(samples) == len(buckets) - dropped * drop_last


@examples(15)
@given(
    buckets=st.lists(st.integers(0, 2), min_size=25, max_size=40),
    stretches=st.lists(st.tuples(*[st.integers(1, 3)] * 3), min_size=1, max_size=2),
)
def test_resuming_on_other_ranks_and_batch_sizes_gives_the_same_samples(buckets, stretches):
    dataset, samples = images_in(buckets), []
    state = bucketed(dataset).state_dict()
    for ranks, batch_size, steps in [*stretches, (2, 2, None)]:
        loaders = world(dataset, ranks, batch_size, seed=9)
        for loader in loaders:
            loader.load_state_dict(state)
            loader.set_epoch(0)
        samples += run(loaders, steps)[1]
        (text,) = {json.dumps(loader.state_dict()) for loader in loaders}
        if (state := json.loads(text))["epoch"]:
            break
    assert sorted(samples) == sorted(run([bucketed(dataset)])[1])


@pytest.mark.parametrize("drop_last", [False, True])
def test_any_step_can_be_made_alone_or_started_from(drop_last):
    loader = bucketed(images_in([0, 1, 2, 1] * 5), drop_last=drop_last)
    epochs = [frozen(loader) for _ in range(2)]
    assert epochs[0] != epochs[1]
    for step, batch in enumerate(epochs[1]):
        assert frozen([loader.batch_at(1, step)]) == [batch]
        assert [trace.index for trace in loader.trace(1, step)] == batch[1]
    with pytest.raises(IndexError, match=f"of {len(loader)} steps"):
        loader.batch_at(1, len(loader))
    loader.set_epoch(1, step=2)
    assert frozen(pickle.loads(pickle.dumps(loader))) == frozen(loader) == epochs[1][2:]
    assert list(loader.batch_sampler) == [labels for _, labels in frozen(loader)]
    assert len(loader.sampler) == len(list(loader.sampler)) == 20
    assert loader.batch_size == 3


def test_with_no_shuffle_batches_come_in_the_order_of_their_first_samples():
    loader = bucketed(images_in([2, 0, 2, 2, 0, 1]), 2, shuffle=False)
    assert list(loader.batch_sampler) == [[0, 2], [1, 4], [3], [5]]


def test_a_rare_bucket_comes_anywhere_in_the_epoch():
    loader, places = bucketed(images_in([0] * 72 + [1] * 8), 8), []
    for epoch in range(200):
        loader.set_epoch(epoch)
        places += [step for step, batch in enumerate(loader.batch_sampler) if batch[0] >= 72]
    assert set(places) == set(range(10))
    assert 4 < np.mean(places) < 5


@examples(20)
@given(
    images=st.lists(st.tuples(st.integers(1, 99), st.integers(1, 99)), min_size=1, max_size=8),
    sizes=st.lists(st.tuples(st.integers(1, 30), st.integers(1, 30)), min_size=1, max_size=6),
)
def test_each_image_gets_the_nearest_aspect_ratio(images, sizes):
    def distance(size, image):
        return abs(math.log(size[0] / size[1] * image[1] / image[0]))

    dataset = Records(noise(width, height) for height, width in images)
    for label, size, _ in run([bucketed(dataset, sizes=sizes)])[1]:
        assert (
            distance(size, images[label]) <= min(distance(s, images[label]) for s in sizes) + 1e-9
        )


def test_among_sizes_of_one_ratio_the_nearest_area_wins():
    loader = bucketed(Records([noise(9, 9), noise(30, 30)]), sizes=[(8, 8), (32, 32)])
    assert sorted(sample[:2] for sample in run([loader])[1]) == [(0, (8, 8)), (1, (32, 32))]


def test_a_blend_keeps_its_shares_and_its_rounds():
    large = stoker.sources.Arrays(np.stack([noise(23, 10)] * 30), range(100, 130))
    loader = bucketed(stoker.blend([images_in([0, 1, 2, 2, 1]), large], [2, 5], length=14), 2)
    epochs = [ids(loader) for _ in range(6)]
    assert {(len(labels), sum(label < 100 for label in labels)) for labels in epochs} == {(14, 4)}
    visits = Counter(label for labels in epochs for label in labels if label >= 100)
    assert visits == dict.fromkeys(range(100, 130), 2)


def test_a_blend_of_whole_rounds_has_no_more_steps_than_it_needs():
    part = images_in([0, 1, 2] * 4)
    assert len(bucketed(stoker.blend([part, part], [1, 2], length=36), 4)) == 9


@examples(20)
@given(
    buckets=st.lists(st.integers(0, 2), min_size=8, max_size=30),
    length=st.integers(10, 50),
    batch_size=st.integers(1, 4),
    ranks=st.integers(1, 2),
    drop_last=st.booleans(),
)
def test_every_epoch_has_len_steps_however_a_blend_fills_the_buckets(
    buckets, length, batch_size, ranks, drop_last
):
    blended = stoker.blend([images_in(buckets), images_in(buckets[:3])], [3, 1], length=length)
    loaders = world(blended, ranks, batch_size, drop_last=drop_last)
    plain, steps = stoker.Loader(blended, length, True, seed=1), len(loaders[0])
    for epoch in range(4):
        for loader in (*loaders, plain):
            loader.set_epoch(epoch)
        each = [list(loader.batch_sampler) for loader in loaders]
        assert [len(batches) for batches in each] == [len(loaders[0])] * ranks == [steps] * ranks
        wanted, found = Counter(plain.sampler), Counter(itertools.chain(*itertools.chain(*each)))
        if drop_last:
            assert {len(batch) for batch in itertools.chain(*each)} <= {batch_size}
            assert found <= wanted
            assert (wanted - found).total() <= len(SIZES) * (batch_size * ranks - 1)
        else:
            assert found == wanted if ranks == 1 else found >= wanted
            assert found.keys() == wanted.keys()


def test_a_blend_that_drops_samples_never_resumes_into_an_empty_epoch():
    """Only the ranks that had read `loader.epoch` would run it, and the others would wait."""
    blended = stoker.blend([images_in([0, 1, 2] * 4), images_in([0, 1])], [3, 1], length=21)
    loader = bucketed(blended, 2, drop_last=True)
    for _ in itertools.islice(loader, len(loader) - 1):
        for batch_size in range(1, 7):
            told, other = world(blended, 2, batch_size, drop_last=True)
            for own in (told, other):
                own.load_state_dict(loader.state_dict())
            assert told.epoch in (0, 1)
            assert len(list(told)) == len(list(other))


def test_dropping_most_of_an_epoch_is_not_silent():
    loader = bucketed(images_in([0, 1, 2] * 3 + [0]), 4, drop_last=True)
    with pytest.warns(UserWarning, match="leaves out 6 of each epoch's 10 samples"):
        list(loader)


def test_an_epoch_is_the_same_however_it_is_cut_into_chunks(monkeypatch):
    blended = stoker.blend([images_in([0, 1, 2] * 4), images_in([0, 1])], [3, 1], length=21)
    expected = frozen(bucketed(blended))
    monkeypatch.setattr("stoker._sampling.buckets._CHUNK", 4)
    assert frozen(bucketed(blended)) == expected


def test_weights_and_repeats_choose_the_samples_as_they_do_with_no_buckets():
    dataset = images_in([0, 1, 2] * 4)
    weighted = {"sampler": WeightedRandomSampler(torch.arange(12.0), 20), "shuffle": False}
    for options in (weighted, {"repeats": 3, "shuffle": True}):
        plain = stoker.Loader(dataset, 3, seed=1, **options)
        assert sorted(ids(bucketed(dataset, **options))) == sorted(
            itertools.chain(*plain.batch_sampler)
        )


@pytest.fixture
def damaged(tmp_path):
    """Sample 6 has no header, and sample 7, alone in its bucket, is cut short."""
    for label, bucket in enumerate([0, 0, 0, 0, 1, 1, 1, 2]):
        data = make_jpeg(*(3 * side for side in SHAPES[bucket][::-1]), noisy=True, seed=label)
        (folder := tmp_path / "data" / str(label)).mkdir(parents=True)
        (folder / "a.jpg").write_bytes({6: b"damaged", 7: data[:-300]}.get(label, data))
    return tmp_path / "data"


def test_skipping_a_file_with_no_header_leaves_every_step(damaged):
    loader = bucketed(torch.utils.data.Subset(stoker.open(damaged), range(7)), 2, on_error="skip")
    for _ in range(8):
        batches = list(loader)
        assert (len(batches), sorted(ids(batches))) == (len(loader), list(range(6)))


@pytest.mark.parametrize("on_error", ["skip", "replace"])
def test_bad_files_change_neither_the_ranks_steps_nor_a_resume(damaged, on_error):
    unbroken = run(world(damaged, 2, 2, on_error=on_error))
    first, second = (world(damaged, 2, 2, on_error=on_error) for _ in range(2))
    start = run(first, 1)
    for loader in second:
        loader.load_state_dict(first[0].state_dict())
    assert tuple(map(list.__add__, start, run(second))) == unbroken
    assert len(unbroken[0]) == len(first[0])
    assert {label for label, *_ in unbroken[1]} == set(range(6))


@pytest.mark.parametrize("cache", [None, "transformed"])
def test_a_replacement_comes_from_the_same_bucket_if_any_can(damaged, cache):
    loader = bucketed(damaged, 5, on_error="replace", cache=cache, transform=ResizeToBucket())
    plain = bucketed(damaged, 5, on_error="replace", transform=ResizeToBucket())
    for epoch in range(4):
        batches = list(loader)
        assert frozen(batches) == frozen(loader.batch_at(epoch, step) for step in range(3))
        assert frozen(batches) == frozen(plain)
        labels = {tuple(images.shape[2:]): labels.tolist() for images, labels in batches}
        assert (len(labels[8, 16]), set(labels[8, 16])) == (5, {0, 1, 2, 3})
        assert len(labels[16, 8]) == 1


def test_a_run_resumes_exactly_after_a_file_has_been_repaired(damaged):
    (damaged / "7/a.jpg").write_bytes(make_jpeg(12, 21))
    (damaged / "0/a.jpg").write_bytes(make_jpeg(12, 21))
    loader, delivered = bucketed(damaged, 1, shuffle=False), []
    with pytest.raises(stoker.DataError, match=r"6/a\.jpg"):
        delivered.extend(loader)
    (damaged / "6/a.jpg").write_bytes(make_jpeg(12, 21))
    repaired = bucketed(damaged, 1, shuffle=False)
    repaired.load_state_dict(json.loads(json.dumps(loader.state_dict())))
    assert delivered
    assert sorted(ids([*delivered, *repaired])) == list(range(8))
    assert (6, (16, 8)) in [sample[:2] for sample in run([repaired])[1]]


def test_explain_shows_the_buckets_and_the_shares(damaged):
    text = bucketed(stoker.blend([damaged, images_in([0])], [3, 1], length=8), 2).explain()
    assert "a blend of 6 + 2 samples an epoch, shuffled, seed 1, 5 batches of 2" in text
    assert "6 in 8 x 16, 2 in 12 x 12, 1 in 16 x 8" in text
    assert "the sizes of 1 file(s) could not be read" in text
    assert "3 x 8 x 16 uint8 in the fullest bucket" in text


def test_a_state_from_other_buckets_or_a_damaged_one_is_refused():
    loader = bucketed(dataset := images_in([0, 1, 2] * 4))
    run([loader], 2)
    state = loader.state_dict()
    plain = stoker.Loader(dataset, 3, True)
    for other, change, message in [
        (bucketed(dataset, sizes=SIZES[::-1]), {}, "the buckets, or the sizes"),
        (plain, {}, "in aspect buckets"),
        (loader, {"buckets": state["buckets"] | {"left": [1]}}, "damaged"),
        (loader, {"buckets": state["buckets"] | {"unread": [-1]}}, "damaged"),
        (loader, {"buckets": None}, "damaged"),
    ]:
        with pytest.raises(ValueError, match=message):
            other.load_state_dict(state | change)


def test_sizes_for_lists_the_largest_sizes_of_an_area():
    sizes = AspectBuckets.sizes_for(1024 * 1024, 64)
    assert {(1024, 1024), (896, 1152), (1216, 832), (576, 1664), (512, 2048)} <= set(sizes)
    assert sizes == [size[::-1] for size in reversed(sizes)]
    for short, long in map(sorted, sizes):
        assert short * long <= 1024 * 1024 < (short + 64) * long
        assert (short % 64, long % 64, long <= 4 * short) == (0, 0, True)
    assert AspectBuckets.sizes_for(6 * 64 * 64, max_ratio=1) == [(128, 128)]
    with pytest.raises(ValueError, match=r"512 \* 512"):
        AspectBuckets.sizes_for(512)


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda _: AspectBuckets(0, SIZES), "batch_size must be 1"),
        (lambda _: AspectBuckets(2, []), "sizes must have"),
        (lambda _: AspectBuckets(2, (8, 8)), r"\(height, width\), not 8"),
        (lambda _: AspectBuckets(2, [(8, 0)]), "each side"),
        (lambda _: AspectBuckets(2, SIZES, image_sizes="json"), "image_sizes must be"),
        (lambda _: AspectBuckets(2, SIZES, image_sizes=[(1, 2), (3, None)]), r"image_sizes\[1\]"),
        (lambda _: ResizeToBucket("top"), "crop must be"),
        (lambda _: ResizeToBucket(interpolation="area"), "interpolation"),
        (lambda data: bucketed(data, transform=None), "no stoker.ops.ResizeToBucket"),
        (lambda data: stoker.Loader(data, 2, transform=ResizeToBucket()), "AspectBuckets"),
        (lambda _: ResizeToBucket()(torch.zeros(3, 4, 4)), "AspectBuckets"),
        (lambda data: bucketed(data, shuffle=False, sampler=[0]), "sampler of your own"),
        (lambda data: bucketed(data, 1, shuffle=False, batch_sampler=[[0]]), "sampler of your own"),
        (lambda _: bucketed(ChainDataset([])), "AspectBuckets needs samples that can be indexed"),
    ],
)
def test_what_cannot_work_is_refused_at_once(make, message):
    with pytest.raises((TypeError, ValueError), match=message):
        make(images_in([0, 1]))

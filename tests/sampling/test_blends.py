"""Weighted mixtures of datasets."""

import itertools
import json
import pickle
from collections import Counter
from fractions import Fraction

import datasets
import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from support import Calling, Records, examples, frozen, ids, make_jpeg, noise, pillow_image
from torch.utils.data import (
    ConcatDataset,
    DataLoader,
    DistributedSampler,
    Subset,
    WeightedRandomSampler,
)
from torchvision import transforms as T
from torchvision.datasets import ImageFolder
from torchvision.transforms import v2

import stoker

CROP = [T.CenterCrop(16), T.PILToTensor()]


def ranges(*sizes):
    """Parts whose samples show their part in the thousands."""
    return [range(1000 * part, 1000 * part + size) for part, size in enumerate(sizes)]


def of_part(samples, part):
    return [sample % 1000 for sample in samples if sample // 1000 == part]


def rounds(samples, size):
    return [samples[start : start + size] for start in range(0, len(samples), size)]


@examples(25)
@given(
    parts=st.lists(st.tuples(st.integers(1, 60), st.floats(1, 9)), min_size=1, max_size=4),
    length=st.integers(40, 90),
    shuffle=st.booleans(),
)
def test_each_epoch_has_the_shares_and_each_part_comes_in_whole_rounds(parts, length, shuffle):
    sizes, weights = zip(*parts, strict=True)
    blended = stoker.blend(ranges(*sizes), weights, length=length)
    loader = stoker.Loader(blended, 16, shuffle, seed=1)
    epochs = [ids(loader) for _ in range(3)]
    assert (len(blended), len(loader)) == (length, -(-length // 16))
    for part, (size, weight) in enumerate(parts):
        (count,) = {len(of_part(epoch, part)) for epoch in epochs}
        assert abs(count - length * Fraction(weight) / sum(map(Fraction, weights))) < 1
        for own in rounds(of_part(itertools.chain(*epochs), part), size):
            assert len(set(own)) == len(own)
            assert set(own) <= set(range(size))


@pytest.mark.parametrize("shuffle", [False, True])
def test_each_round_has_a_new_order_and_each_batch_nearly_the_shares(shuffle):
    blended = stoker.blend(ranges(10, 500), [0.25, 0.75], length=200)
    loader = stoker.Loader(blended, 20, shuffle, seed=0)
    batches = [*loader, *loader]
    assert len(set(map(tuple, rounds(of_part(ids(batches), 0), 10)))) == 10
    assert {len(of_part(batch.tolist(), 0)) for batch in batches} <= {4, 5, 6}


def test_only_a_shuffle_depends_on_the_seed():
    blended = stoker.blend(ranges(10, 50), [1, 1])

    def epoch(shuffle, seed):
        return ids(stoker.Loader(blended, 8, shuffle, seed=seed))

    assert epoch(True, 1) == epoch(True, 1) != epoch(True, 2)
    assert epoch(False, 1) == epoch(False, 2) == ids(DataLoader(blended, 8)) == list(blended)
    assert len(blended) == 60
    assert blended[-1] == blended[59]


def test_a_huge_blend_needs_no_table():
    blended = stoker.blend([range(10**14), range(-3, 0)], [3, 1], length=10**15)
    batch = stoker.Loader(blended, 400, True).batch_at(10**9, 10**12)
    assert abs((batch < 0).sum() - 100) <= 1


def test_a_blend_inside_a_blend_also_moves_on():
    small, large, other = ranges(5, 60, 20)
    inner = stoker.blend([small, large], [1, 3], length=20)
    loader = stoker.Loader(stoker.blend([inner, other], [2, 1], length=30), 7, True)
    samples = [sample for _ in range(4) for sample in ids(loader)]
    assert sorted(of_part(samples, 1)) == list(range(60))
    assert Counter(of_part(samples, 0)) == dict.fromkeys(range(5), 4)


def test_with_repeats_the_next_epoch_takes_the_samples_that_are_left():
    loader = stoker.Loader(stoker.blend(ranges(30, 30), [1, 1]), 6, True, repeats=3)
    assert Counter(ids([*loader, *loader, *loader])) == dict.fromkeys(
        itertools.chain(*ranges(30, 30)), 3
    )


def test_ranks_with_their_own_samplers_and_seeds_share_each_epoch():
    blended, samples = stoker.blend(ranges(4, 60), [1, 3], length=40), []
    for rank, epoch in itertools.product(range(2), range(2)):
        loader = stoker.Loader(blended, 4, sampler=DistributedSampler(blended, 2, rank), seed=rank)
        loader.sampler.set_epoch(epoch)
        samples += ids(loader)
    assert sorted(of_part(samples, 1)) == list(range(60))
    assert Counter(of_part(samples, 0)) == dict.fromkeys(range(4), 5)


def test_each_part_keeps_its_transform_natively(photos):
    flipped = ImageFolder(photos, T.Compose([T.RandomVerticalFlip(1), T.CenterCrop(16)]))
    resized = stoker.open(photos)
    resized.transform = T.Resize((16, 16))
    blended = stoker.blend([Subset(flipped, [3, 5, 8]), resized], [1, 1], length=12)
    loader = stoker.Loader(blended, 4, True, transform=T.PILToTensor())
    assert "Python" not in loader.explain()
    assert "written in place" in loader.explain()
    for epoch in range(2):
        for step, batch in enumerate(loader):
            assert frozen([loader.batch_at(epoch, step)]) == frozen([batch])
            for image, label, trace in zip(*batch, loader.trace(epoch, step), strict=True):
                expected = (flipped if trace.index < 3 else resized).transform(
                    pillow_image(trace.name)
                )
                assert torch.equal(image, T.PILToTensor()(expected))
                assert blended.joined()[trace.index] == (expected, label)


@pytest.mark.parametrize("workers", [0, 2])
def test_parts_of_every_kind_can_be_mixed(photos, workers):
    own = Calling(3, lambda index: (pillow_image(make_jpeg(20, 20)), 7))
    arrays = stoker.sources.Arrays(np.stack([noise(20, 20)] * 2), [8, 8])
    parts = [photos, own, arrays, Records([make_jpeg(20, 20)])]
    blended = stoker.blend(parts, [1, 2, 3, 4], length=20)
    labels = Counter(ids(stoker.Loader(blended, 5, True, transform=CROP, num_workers=workers)))
    assert (labels[7], labels[8], labels.total()) == (4, 6, 20)
    assert labels[0] >= 8


@pytest.mark.parametrize("level", ["encoded", "decoded", "transformed"])
@pytest.mark.parametrize("steps", [CROP, [*CROP, torch.clone]], ids=["native", "python"])
def test_a_cache_keeps_each_sample_once_and_changes_nothing(photos, level, steps):
    blended = stoker.blend(stoker.split(photos, [3, 20]), [1, 1], length=10)
    cached, plain = (
        stoker.Loader(blended, 5, True, transform=steps, seed=0, cache=cache, num_workers=0)
        for cache in (level, None)
    )
    for _ in range(6):
        assert frozen(cached) == frozen(plain)


@pytest.mark.parametrize("last", [[], [torch.clone]], ids=["native", "python"])
@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"transform": T.ToTensor()}, "tensor of floats"),
        ({"target_transform": str}, "text"),
        ({"target_transform": lambda label: {"label": label}}, "{label: a number}"),
        ({"target_transform": lambda label: torch.eye(9)[label]}, "1-D tensor of floats"),
    ],
)
def test_parts_that_give_samples_of_different_forms_are_named(photos, changes, message, last):
    parts = [ImageFolder(photos, **{"transform": T.PILToTensor()} | own) for own in ({}, changes)]
    for ordered in (parts, parts[::-1]):
        blended, steps = stoker.blend(ordered, [1, 1]), [T.CenterCrop(16), *last]
        with pytest.raises(stoker.DataError, match=rf"one form.*\.jpg.*{message}"):
            stoker.Loader(blended, 4, transform=steps).batch_at(0, 0)
        assert len(stoker.Loader(blended, 4, transform=steps, collate_fn=list).batch_at(0, 0)) == 4


@pytest.mark.parametrize("other", ["a caption", {"a": 1, "b": 2}, 1])
def test_stored_targets_of_different_forms_are_named(photos, other):
    paths = [path for path, _ in ImageFolder(photos).samples[:2]]
    parts = [stoker.sources.Files(paths, [target] * 2) for target in ({"a": 1}, other)]
    with pytest.raises(stoker.DataError, match=r"one form.*\.jpg.*{a: a number}"):
        stoker.Loader(stoker.blend(parts, [1, 1]), 4, transform=CROP).batch_at(0, 0)


@pytest.mark.parametrize("last", [[], [lambda image, target: (image, target)]])
def test_masks_beside_labels_are_named(photos, tmp_path, last):
    paths = [path for path, _ in ImageFolder(photos).samples[:1]]
    pillow_image(paths[0]).convert("L").save(mask := tmp_path / "mask.png")
    parts = [stoker.sources.Files(paths, masks=[mask]), stoker.sources.Files(paths, [3])]
    steps = [v2.CenterCrop(16), v2.ToImage(), *last]
    with pytest.raises(stoker.DataError, match=r"one form.*2-D tensor"):
        stoker.Loader(stoker.blend(parts, [1, 1]), 2, transform=steps).batch_at(0, 0)


def test_a_pickled_loader_goes_on_alike():
    loader = stoker.Loader(stoker.blend(ranges(3, 40), [1, 1], length=10), 4, True)
    list(loader)
    assert ids(pickle.loads(pickle.dumps(loader))) == ids(loader)


def test_a_state_from_other_weights_is_refused():
    def make(*weights):
        return stoker.Loader(stoker.blend(ranges(10, 30), weights), 4, True)

    with pytest.raises(ValueError, match=r"blend of 20 \+ 20.*blend of 10 \+ 30"):
        make(1, 3).load_state_dict(json.loads(json.dumps(make(1, 1).state_dict())))


def named(*classes, target_transform=None):
    dataset = Calling(4, int)
    dataset.classes, dataset.target_transform = list(classes), target_transform
    return dataset


@pytest.mark.parametrize(
    "other",
    [
        named("cat", "fox"),
        named("dog", "cat"),
        Subset(named("cat", "fox"), [0]),
        ConcatDataset([named("cat"), stoker.split(named("cat", "fox"), [2, 2])[0]]),
        named("cat", "fox", target_transform=torch.tensor),
        named("cat", "fox", target_transform=lambda label: torch.eye(2)[label]),
    ],
)
def test_class_maps_that_disagree_are_refused(other):
    with pytest.raises(ValueError, match=r"is '\w+' in sources\[0\] and '\w+' in sources\[1\]"):
        stoker.blend([named("cat", "dog"), other], [1, 1])


def rows(photos, **labels):
    """A Hugging Face dataset with a ClassLabel for each keyword."""
    paths, numbers = zip(*ImageFolder(photos).samples, strict=True)
    kinds = {column: datasets.ClassLabel(names=list(names)) for column, names in labels.items()}
    return datasets.Dataset.from_dict(
        {"image": paths, **dict.fromkeys(labels, numbers)},
        datasets.Features({"image": datasets.Image(), **kinds}),
    )


def test_the_class_labels_of_hugging_face_datasets_must_agree(photos):
    usual = rows(photos, style="xyz", label="abc")
    assert stoker.blend([usual, rows(photos, label="abcd")], [1, 1]).classes == list("abcd")
    for other, message in [
        (rows(photos, kind="acb").with_transform(dict), "label 1 is 'b'.*'c'"),
        (rows(photos, label="abc", style="yxz"), "style 0 is 'x'.*'y'"),
        (stoker.blend([named("b")], [1]), "label 0 is 'a'.*'b'"),
    ]:
        with pytest.raises(ValueError, match=message):
            stoker.blend([usual, other], [1, 1])


def test_a_hugging_face_dataset_gives_dicts_unless_another_part_gives_pairs(photos):
    def first_batch(*parts):
        loader = stoker.Loader(stoker.blend(parts, [1, 1]), 8, transform=CROP)
        assert "Python" not in loader.explain()
        return loader.batch_at(0, 0)

    expected, own = frozen([first_batch(photos, photos)]), rows(photos, label="abc")
    assert frozen([first_batch(own, ImageFolder(photos))]) == expected
    assert frozen([first_batch(own, own).values()]) == expected
    with pytest.raises(TypeError, match="must be a list"):
        stoker.blend(own, [1] * len(own))


def test_class_maps_that_agree_are_accepted():
    moved = named("fox", target_transform=lambda label: label + 2)
    parts = [named("0", "1", "2"), named("cat", "dog", "fox"), named("cat"), moved, range(3)]
    assert stoker.blend(parts, [1] * 5).classes == ["cat", "dog", "fox"]
    with pytest.raises(ValueError, match="label 2 is '2'"):
        stoker.blend([parts[0], named("0", "1", "10", "2")], [1, 1])


@pytest.mark.parametrize("weight", [0, -1, float("nan"), float("inf"), np.float32(-0.5)])
def test_a_weight_that_is_not_positive_is_named(weight):
    with pytest.raises(ValueError, match=rf"weights\[1\] is {weight}, .* positive"):
        stoker.blend(ranges(3, 3), [1, weight])


@pytest.mark.parametrize(
    ("sources", "weights", "length", "message"),
    [
        (ranges(3, 3), [1], None, "2 sources and 1 weights"),
        ([], [], None, "one or more"),
        (ranges(3, 3), [1, "2"], None, r"weights\[1\] must be a number"),
        (ranges(3, 3), np.ones((2, 2)), None, r"weights\[0\] must be a number"),
        (ranges(3, 0), [1, 1], None, r"sources\[1\] has no samples"),
        ([range(3), iter("ab")], [1, 1], None, r"sources\[1\] must be"),
        ("folder", [1], None, "must be a list"),
        (ranges(3, 3), [1, 1], 0, "length must be 1"),
        (ranges(3, 3), [1, 1], 2.5, "length must be a whole"),
        (ranges(3, 3), [1, 1e-3], None, r"gives sources\[1\] no sample"),
    ],
)
def test_a_bad_argument_is_named(sources, weights, length, message):
    with pytest.raises((TypeError, ValueError), match=message):
        stoker.blend(sources, weights, length=length)


def test_what_would_freeze_or_confuse_a_blend_is_refused():
    blended = stoker.blend([part := [1, 2, 3], [4, 5, 6]], [1, 1])
    with pytest.raises(ValueError, match="cannot be split"):
        stoker.Loader(stoker.split(blended, [3, 3])[0])
    with pytest.raises(ValueError, match="give the weights to stoker"):
        stoker.Loader(blended, sampler=WeightedRandomSampler([1] * 6, 6))
    part.pop()
    with pytest.raises(ValueError, match="had 3 samples"):
        stoker.Loader(blended)

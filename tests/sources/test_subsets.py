"""Subset, ConcatDataset, timm's ImageDataset, split and repeat."""

import itertools
import pickle

import numpy as np
import pytest
import torch
from support import CROP_AND_FLIP, Records, check_epoch, frozen, ids, make_jpeg, noise, plain
from timm.data import ImageDataset
from torch.utils.data import ConcatDataset, DataLoader, Subset, TensorDataset, random_split
from torchvision import transforms as T
from torchvision.datasets import ImageFolder

import stoker
from stoker.sources import Arrays

STEPS = T.Compose([T.Resize((9, 9)), T.ToTensor()])


def assert_native_and_dataloaders(dataset, output="written in place", **options):
    loader = stoker.Loader(dataset, 4, **options)
    assert "made in Python" not in loader.explain()
    assert output in loader.explain()
    assert plain(list(loader)) == plain(list(DataLoader(dataset, 4, **options)))


@pytest.mark.parametrize(
    "indices", [[5, -1, 5, 0], range(3, 20, 2), np.array([7, 2]), torch.tensor([1, 8])], ids=type
)
def test_subsets(photos, indices):
    subset = Subset(ImageFolder(photos, STEPS), indices)
    assert_native_and_dataloaders(subset)
    assert_native_and_dataloaders(Subset(subset, [1, 0]))


@pytest.mark.slow
def test_concatenations_of_any_known_parts_each_with_its_own_transform(photos):
    arrays = Arrays(np.stack([noise(20, 20, seed) for seed in range(5)]), range(5))
    (small,) = stoker.split(arrays, [5])
    (jpegs,) = stoker.split(Records(make_jpeg(30, 30, seed=seed) for seed in range(3)), [3])
    small.transform = T.Compose([T.CenterCrop(9), T.ToTensor(), T.Normalize(0.5, 0.2)])
    jpegs.transform = STEPS
    parts = [
        Subset(ImageFolder(photos, STEPS), [3, 1]),
        small,
        Subset(small, []),
        jpegs,
        ImageDataset(str(photos), transform=STEPS),
    ]
    assert_native_and_dataloaders(ConcatDataset(parts))
    assert_native_and_dataloaders(Subset(ConcatDataset(parts), range(32, 0, -1)))

    jpegs.transform, jpegs.target_transform = T.Compose([STEPS, lambda x: -x]), lambda n: n + 100
    assert_native_and_dataloaders(ConcatDataset(parts), "after the Python steps")
    jpegs.transform = T.ToTensor()
    assert_native_and_dataloaders(ConcatDataset(parts), "collate_fn", collate_fn=list)
    with pytest.raises(stoker.DataError, match="different sizes"):
        list(stoker.Loader(ConcatDataset(parts), 9))


def test_one_unknown_part_leaves_it_all_to_python(photos):
    dataset = ImageFolder(photos, STEPS) + [(torch.zeros(3, 9, 9), 7)]  # noqa: RUF005
    assert "made in Python: list" in stoker.Loader(dataset).explain()
    assert plain(list(stoker.Loader(dataset, 5))) == plain(list(DataLoader(dataset, 5)))


def test_traces_name_the_outer_index_and_the_file(photos):
    dataset = Subset(ConcatDataset([stoker.open(photos), ImageFolder(photos)]), range(20, 30))
    loader = stoker.Loader(dataset, 4, transform=CROP_AND_FLIP)
    assert loader.trace(0, 1)[0][:2] == (4, str(photos / "a/003.jpg"))
    check_epoch(loader, CROP_AND_FLIP)


def test_new_indices_take_effect_in_the_next_loop(photos):
    subset = Subset(ImageFolder(photos, STEPS), [0, 1, 2])
    loader = stoker.Loader(subset, 2)
    list(loader)
    subset.indices = [22, 21, 9]
    assert frozen(loader) == frozen(DataLoader(subset, 2))


@pytest.mark.parametrize(
    "options", [{"input_img_mode": "L"}, {"load_bytes": True, "transform": len}]
)
def test_timms_other_modes_run_as_they_are(photos, options):
    dataset = ImageDataset(str(photos), **{"transform": STEPS, **options})
    assert plain(list(stoker.Loader(dataset, 5))) == plain(list(DataLoader(dataset, 5)))


def test_parts_of_a_tensor_dataset_are_gathered():
    part, _ = random_split(TensorDataset(torch.rand(20, 3), torch.arange(20)), [11, 9])
    assert_native_and_dataloaders(part, "the rows of each tensor")


@pytest.mark.parametrize("lengths", [[20, 3], [1, 0, 22], [0.7, 0.2, 0.1]])
@pytest.mark.filterwarnings("ignore:Length of split")
def test_split_gives_torchs_indices(photos, lengths):
    theirs = random_split(range(23), lengths, torch.Generator().manual_seed(42))
    assert [part.indices for part in stoker.split(photos, lengths, 42)] == [
        part.indices for part in theirs
    ]


def test_a_part_is_a_source_and_a_dataset_with_its_own_transform(photos):
    whole = stoker.open(photos)
    train, held_out = pickle.loads(pickle.dumps(stoker.split(whole, [0.8, 0.2])))
    assert isinstance(train, stoker.Source)
    assert (train.classes, train.record(2), train[2]) == (
        whole.classes,
        whole.record(train.indices[2]),
        whole[train.indices[2]],
    )
    check_epoch(stoker.Loader(train, 4, transform=CROP_AND_FLIP), CROP_AND_FLIP)
    held_out.transform = STEPS
    assert_native_and_dataloaders(held_out)


def test_a_part_cannot_get_a_second_transform(photos):
    (part,) = stoker.split(ImageFolder(photos, STEPS), [23])
    with pytest.raises(ValueError, match="already has a transform"):
        stoker.Loader(part, transform=STEPS)
    with pytest.raises(ValueError, match="already has a transform"):
        part.transform = STEPS


@pytest.mark.parametrize(
    "make",
    [
        lambda: stoker.split(range(5), [3, 3]),
        lambda: stoker.split(range(5), [6, -1]),
        lambda: stoker.repeat([], 3),
        lambda: stoker.repeat([1], -1),
    ],
)
def test_impossible_lengths_are_refused(make):
    with pytest.raises(ValueError, match="length"):
        make()


@pytest.mark.parametrize("whole", [range(23), None])
def test_a_state_of_another_split_is_refused(photos, whole):
    first, second = (
        stoker.Loader(stoker.split(whole or photos, [20, 3], seed)[0]) for seed in (0, 1)
    )
    with pytest.raises(ValueError, match="the subset taken"):
        second.load_state_dict(first.state_dict())


def test_repeat_goes_round(photos):
    assert (
        ids(stoker.Loader(stoker.repeat(range(3), 7), 2))
        == list(stoker.repeat(range(3), 7))
        == [0, 1, 2, 0, 1, 2, 0]
    )
    assert_native_and_dataloaders(stoker.repeat(ImageFolder(photos, STEPS), 30))


def test_a_billion_samples_need_no_table(photos):
    def make():
        return stoker.Loader(
            stoker.repeat(photos, 10**12),
            4,
            True,
            transform=CROP_AND_FLIP,
            seed=0,
            distributed=(1, 2),
        )

    loader = make()
    loader.load_state_dict(make().state_dict() | {"position": 9 * 10**11})
    assert frozen(itertools.islice(loader, 1)) == frozen([make().batch_at(0, 9 * 10**11 // 8)])

"""Calls, attributes and assignments that work on DataLoader."""

import copy
import inspect
import pickle

import pytest
import torch
from support import Calling, ids, plain
from torch.utils.data import DataLoader, RandomSampler, SequentialSampler, get_worker_info
from torchvision import transforms as T
from torchvision.datasets import ImageFolder

import stoker

DATA = range(7)
NAMES = list(inspect.signature(DataLoader).parameters)


def test_the_positional_arguments_are_dataloaders():
    def positional(kind):
        parameters = inspect.signature(kind).parameters.values()
        return [p.name for p in parameters if p.kind is p.POSITIONAL_OR_KEYWORD]

    assert positional(stoker.Loader) == positional(DataLoader)
    assert ids(stoker.Loader[int](DATA, 2, False, [3, 1], None, 0)) == [3, 1]


@pytest.mark.parametrize(
    "options",
    [
        {"num_workers": 0},
        {"batch_size": None, "num_workers": 1, "timeout": 9, "worker_init_fn": abs},
        {"num_workers": 2, "prefetch_factor": 3, "persistent_workers": True, "in_order": False},
        {"num_workers": 1, "multiprocessing_context": "spawn", "generator": torch.Generator()},
    ],
)
def test_every_attribute_has_dataloaders_value(options):
    ours, theirs = stoker.Loader(DATA, **options), DataLoader(DATA, **options)
    for name in set(NAMES) - {"shuffle", "sampler", "batch_sampler"}:
        assert getattr(ours, name) == getattr(theirs, name), name


@pytest.mark.parametrize(("shuffle", "kind"), [(False, SequentialSampler), (True, RandomSampler)])
def test_the_sampler_has_dataloaders_type(shuffle, kind):
    sampler = stoker.Loader(DATA, 2, shuffle).sampler
    assert isinstance(sampler, kind)
    assert sampler.data_source is DATA
    with pytest.raises(AttributeError, match="no effect"):
        sampler.data_source = []


@pytest.mark.parametrize(
    ("name", "value"), [("batch_size", 4), ("drop_last", True), ("sampler", [5, 1, 2])]
)
def test_the_batch_sampler_can_be_changed(photos, name, value):
    dataset = ImageFolder(photos, T.Compose([T.CenterCrop(8), T.PILToTensor()]))
    ours, theirs = stoker.Loader(dataset, 2), DataLoader(dataset, 2)
    for loader in (ours, theirs):
        list(loader)
        setattr(loader.batch_sampler, name, value)
    assert (len(ours), plain(list(ours))) == (len(theirs), plain(list(theirs)))


@pytest.mark.parametrize("persistent", [False, True])
def test_worker_options_can_be_changed(persistent):
    def describe(_):
        info = get_worker_info()
        return (info.num_workers, getattr(info.dataset, "mark", 0)) if info else (0, 0)

    loader = stoker.Loader(Calling(1, describe), None, num_workers=1, persistent_workers=persistent)
    assert list(loader) == [[1, 0]]
    loader.worker_init_fn = lambda _: setattr(get_worker_info().dataset, "mark", 5)
    assert list(loader) == [[1, 5]]
    loader.num_workers = 0
    assert list(loader) == [[0, 0]]
    with pytest.raises(ValueError, match="num_workers"):
        loader.num_workers = -1


def test_no_argument_can_be_assigned_in_vain():
    loader = stoker.Loader(DATA, 2)
    for name in inspect.signature(stoker.Loader).parameters.keys() - {"in_order"}:
        if getattr(getattr(stoker.Loader, name, None), "fset", None) is None:
            with pytest.raises((ValueError, AttributeError), match=name):
                setattr(loader, name, 1)
    loader.name_of_my_own = "train"
    assert loader.name_of_my_own == "train"


def test_a_generator_that_is_seeded_again_repeats_the_shuffle_and_resumes():
    def make():
        return stoker.Loader(range(40), 4, True, generator=torch.Generator().manual_seed(1))

    loader = make()
    first, second = ids(loader), ids(loader)
    loader.generator.manual_seed(1)
    assert [ids(loader), ids(loader)] == [first, second] != [first, first]
    next(batches := iter(loader))
    (other := make()).load_state_dict(loader.state_dict())
    assert ids(other) == ids(batches)


def test_timeout_without_workers_is_refused():
    with pytest.raises(ValueError, match="timeout"):
        stoker.Loader(DATA, timeout=1, num_workers=0)


def test_the_transform_can_be_changed_however_it_was_given(photos):
    def side(loader):
        return next(iter(loader))[0].shape[-1]

    loader = stoker.Loader(photos, 4, transform=T.CenterCrop(4))
    loader.transform = T.CenterCrop(5)
    assert side(loader) == 5
    loader.dataset.transform = T.CenterCrop(6)
    assert side(loader) == 6
    with pytest.raises(ValueError, match=r"loader\.dataset\.transform"):
        loader.transform = T.CenterCrop(7)

    loader = stoker.recipes.create_loader(ImageFolder(photos), 8, 4, is_training=True)
    loader.dataset.transform = T.CenterCrop(9)
    assert side(loader) == 9


def test_a_copy_shares_the_dataset_and_the_sampler_but_no_settings():
    loader = stoker.Loader([0, 1, 2], 2, sampler=[2, 1, 0])
    other = copy.copy(loader)
    other.collate_fn = len
    assert (other.dataset is loader.dataset, other.sampler is loader.sampler) == (True, True)
    assert (list(other), loader.epoch, ids(loader)) == ([2, 1], 0, [2, 1, 0])


def test_a_loader_holds_nothing_that_python_3_14_cannot_copy():
    loader = stoker.Loader([0, 1, 2], 2, shuffle=True)
    list(loader)
    assert b"itertools" not in pickle.dumps(loader)


def test_a_subclass_may_keep_its_arguments():
    class Own(stoker.Loader):
        def __init__(self, dataset, shuffle):
            self.shuffle = shuffle
            super().__init__(dataset, shuffle=shuffle)

    assert Own(range(3), False).shuffle is False


def test_a_transform_inside_a_subset_is_never_applied_on_top_of_the_loaders(photos):
    whole, crop = ImageFolder(photos), T.Compose([T.CenterCrop(6), T.ToTensor()])
    loader = stoker.Loader(torch.utils.data.Subset(whole, [0]), transform=T.CenterCrop(4))
    whole.transform = crop
    assert (loader.transform, next(iter(loader))[0].shape[-1]) == (crop, 6)
    for each in (loader, stoker.Loader(loader.dataset)):
        with pytest.raises(ValueError, match="inside a subset"):
            each.transform = T.CenterCrop(2)

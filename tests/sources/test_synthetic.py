"""Synthetic sources."""

import pickle

import pytest
import torch
from support import plain, resumed
from torch.utils.data import DataLoader

import stoker
from stoker.sources import Synthetic


@pytest.mark.parametrize("fresh", [False, True])
@pytest.mark.parametrize(
    ("name", "options", "shape", "dtype", "labels"),
    [
        ("dummy-3072", {}, (3072,), torch.float32, {-1}),
        ("dummy-labeled-3072", {}, (3072,), torch.float32, set(range(10))),
        ("dummy-labeled-3x20x30", {"classes": 2}, (3, 20, 30), torch.uint8, {0, 1}),
        ("dummy-20x30x1", {}, (1, 20, 30), torch.uint8, {-1}),
        ("dummy-3x20x30", {"dtype": torch.float32}, (3, 20, 30), torch.float32, {-1}),
        ("dummy-4x5x6x7", {}, (4, 5, 6, 7), torch.float32, {-1}),
    ],
)
def test_shapes_and_labels(name, options, shape, dtype, labels, fresh):
    source = stoker.open(name, length=200, fresh=fresh, **options)
    ((values, found),) = stoker.Loader(source, 200, seed=0, num_workers=0)
    assert (values.shape, values.dtype, found.dtype) == ((200, *shape), dtype, torch.int64)
    assert set(found.tolist()) == labels
    assert len(values.flatten(1).unique(dim=0)) > 195
    assert 0.45 < values.float().mean() / (255 if dtype is torch.uint8 else 1) < 0.55


def test_fixed_samples_depend_on_the_seed_alone():
    source = Synthetic(7, 10, classes=3)
    loader = stoker.Loader(source, 4)
    assert "gathered a batch at a time" in loader.explain()
    first = list(loader)
    expected = plain(list(DataLoader(pickle.loads(pickle.dumps(source)), 4)))
    assert plain(first) == expected
    first[0][0].zero_(), source[0][0].zero_()
    assert plain(list(loader)) == expected
    assert plain(list(stoker.Loader(Synthetic(7, 10, classes=3, seed=1), 4))) != expected


@pytest.mark.slow
@pytest.mark.parametrize("shape", [5, (3, 4, 4)])
def test_fresh_samples_change_every_epoch_and_still_resume(shape):
    def make(workers=0):
        return stoker.Loader(Synthetic(shape, 8, fresh=True), 4, seed=1, num_workers=workers)

    loader = make()
    first, second = list(loader), list(loader)
    assert plain(first) != plain(second)
    assert plain(resumed(make, 1, workers=2)) == plain(first + second)


def test_a_real_folder_of_that_name_wins(photos, tmp_path, monkeypatch):
    (tmp_path / "dummy-3").symlink_to(photos)
    monkeypatch.chdir(tmp_path)
    assert len(stoker.open("dummy-3")) == 23


@pytest.mark.parametrize(
    "options", [{"shape": 0}, {"shape": ()}, {"classes": 0}, {"dtype": torch.uint8}]
)
def test_nonsense_is_refused(options):
    with pytest.raises(ValueError, match="must be"):
        Synthetic(**{"shape": 3, **options})

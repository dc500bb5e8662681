"""Images and features in memory."""

import pickle
import struct
import sys
import zipfile

import numpy as np
import pytest
import scipy.io
import torch
from PIL import Image
from support import MEAN, STD, check_native, frozen, native_loader
from torch.utils.data import DataLoader, TensorDataset
from torchvision import datasets
from torchvision import transforms as T
from torchvision.transforms import v2

import stoker
from stoker.sources import Arrays

CIFAR_RECIPE = [T.RandomCrop(32, 4), T.RandomHorizontalFlip(), T.ToTensor(), T.Normalize(MEAN, STD)]


def pixels(*shape):
    return np.random.default_rng(0).integers(0, 256, shape, np.uint8)


def mapped(array, folder):
    np.save(folder / "images.npy", array)
    return np.load(folder / "images.npy", mmap_mode="r")


def assert_same_as_dataloader(loader, dataset):
    for ours, theirs in zip(loader, DataLoader(dataset, loader.batch_size), strict=True):
        torch.testing.assert_close(ours, theirs, rtol=0, atol=0)


@pytest.mark.parametrize("holder", [lambda a, _: a, lambda a, _: torch.from_numpy(a), mapped])
@pytest.mark.parametrize("shape", [(9, 40, 3), (3, 9, 40), (9, 40, 1), (1, 9, 40), (9, 40)])
def test_every_layout_and_holder(shape, holder, tmp_path, simd):
    array = pixels(70, *shape)
    expected = array.transpose(0, 3, 1, 2) if shape[-1] < 9 else array.reshape(70, -1, 9, 40)
    ((images, labels),) = native_loader(Arrays(holder(array, tmp_path)), None, 70)
    assert np.array_equal(images, expected)
    assert labels.tolist() == [-1] * 70


@pytest.mark.slow
@pytest.mark.parametrize("workers", [0, 3])
def test_the_cifar_recipe_on_cifar_images(shared_data, workers, simd):
    with zipfile.ZipFile(shared_data / "cifar10-sample.zip") as archive:
        names = [name for name in archive.namelist() if name.endswith(".jpg")][::12]
        images = np.stack([np.asarray(Image.open(archive.open(name))) for name in names])
    steps = [*CIFAR_RECIPE, stoker.ops.Cutout(16)]
    check_native(Arrays(images), steps, batch_size=128, shuffle=True, num_workers=workers)


@pytest.mark.parametrize(
    ("targets", "expected"),
    [
        ([3, 1, 2], torch.tensor([3, 1, 2])),
        (np.uint8([3, 1, 2]), torch.tensor([3, 1, 2])),
        (torch.tensor([3, 1, 2], dtype=torch.int32), torch.tensor([3, 1, 2])),
        ([0.5, 1.0, 2.0], torch.tensor([0.5, 1, 2], dtype=torch.float64)),
        ([True, False, True], torch.tensor([True, False, True])),
        (np.eye(3, dtype=np.float32), torch.eye(3)),
        (torch.eye(3, dtype=torch.bfloat16), torch.eye(3, dtype=torch.bfloat16)),
        (np.array(["a", "b", "c"]), ["a", "b", "c"]),
    ],
)
@pytest.mark.parametrize("steps", [[], [lambda x: x]])
def test_kinds_of_target(targets, expected, steps):
    ((_, labels),) = stoker.Loader(Arrays(pixels(3, 4, 4), targets), 3, transform=steps)
    if isinstance(expected, list):
        assert list(labels) == expected
    else:
        torch.testing.assert_close(labels, expected)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ((np.zeros((2, 8, 8, 3)),), "uint8 pixels, not float64"),
        ((torch.zeros(2, 3, 8, 8),), "TensorDataset"),
        (([pixels(8, 8, 3)],), "not list"),
        ((pixels(2, 8, 8, 4),), "one or three channels"),
        ((pixels(2, 0, 8),), "not N x H x W"),
        ((pixels(2, 3, 8, 3),), "pass layout="),
        ((pixels(2, 8, 8), [1]), "2 images, but 1 targets"),
    ],
)
def test_mistakes_are_named(arguments, message):
    with pytest.raises((TypeError, ValueError), match=message):
        Arrays(*arguments)


@pytest.mark.parametrize("shape", [(28, 28), (9, 40), (33, 7)])
def test_a_known_size_lets_a_resize_write_in_place(shape):
    for step in (None, T.Resize(20), T.Resize(20, max_size=31), v2.Resize(None, max_size=50)):
        assert "in place" in stoker.Loader(Arrays(pixels(2, *shape)), transform=step).explain()
        check_native(Arrays(pixels(2, *shape)), step)


def test_the_layout_can_be_named():
    assert Arrays(pixels(2, 3, 8, 1), layout="NCHW")[0][0].size == (1, 8)


def test_a_failing_sample_is_named_and_the_next_batch_comes():
    risky = T.RandomApply([T.RandomCrop(9), T.Resize((8, 8))], 0.02)
    loader = stoker.Loader(Arrays(pixels(400, 8, 8)), 50, transform=risky, seed=1)
    batches, outcomes = iter(loader), []
    for step in range(len(loader)):
        try:
            outcomes.append(len(next(batches)[0]))
        except stoker.DataError as error:
            outcomes.append(str(error))
            with pytest.raises(stoker.DataError) as again:
                loader.trace(0, step)
            assert str(again.value) == outcomes[-1]
    assert 50 in outcomes
    assert any("does not fit" in str(outcome) for outcome in outcomes)


def write_cifar(kind, root, monkeypatch):
    (root / kind.base_folder).mkdir()
    rows, labels = pixels(30, 3072), list(range(30))
    contents = {"data": rows, "labels": labels, kind.meta["key"]: [*map(str, labels)]}
    for name in (kind.test_list[0][0], kind.meta["filename"]):
        (root / kind.base_folder / name).write_bytes(pickle.dumps(contents))
    monkeypatch.setattr(datasets.cifar, "check_integrity", lambda *_: True)
    return kind(root, train=False)


def write_mnist(kind, root, monkeypatch):
    (raw := root / kind.__name__ / "raw").mkdir(parents=True)
    for split in ("train", "t10k"):
        images = struct.pack(">4i", 0x803, 30, 28, 28) + pixels(30, 28, 28).tobytes()
        (raw / f"{split}-images-idx3-ubyte").write_bytes(images)
        (raw / f"{split}-labels-idx1-ubyte").write_bytes(
            struct.pack(">2i", 0x801, 30) + bytes(range(30))
        )
    return kind(root)


def write_svhn(kind, root, monkeypatch):
    contents = {"X": pixels(32, 32, 3, 30), "y": np.arange(30).reshape(30, 1) % 10 + 1}
    scipy.io.savemat(root / "train_32x32.mat", contents)
    monkeypatch.setattr(datasets.svhn, "check_integrity", lambda *_: True)
    return kind(root)


@pytest.mark.parametrize(
    ("kind", "write"),
    [
        (datasets.CIFAR10, write_cifar),
        (datasets.CIFAR100, write_cifar),
        (datasets.MNIST, write_mnist),
        (datasets.FashionMNIST, write_mnist),
        (datasets.SVHN, write_svhn),
    ],
)
def test_torchvisions_datasets(kind, write, tmp_path, monkeypatch):
    dataset = write(kind, tmp_path, monkeypatch)
    dataset.transform = T.Compose([T.Pad(2, 9), T.Resize(20), T.ToTensor(), T.Normalize(0.5, 0.2)])
    loader = native_loader(dataset, None, 8)
    assert "in an array" in loader.explain()
    assert_same_as_dataloader(loader, dataset)

    dataset.data, dataset.target_transform = dataset.data[10:], lambda label: label + 1
    assert_same_as_dataloader(loader, dataset)
    dataset.transform = T.Compose([lambda image: image.rotate(9), T.ToTensor()])
    assert_same_as_dataloader(loader, dataset)


def test_subclasses_make_their_own_samples(tmp_path, monkeypatch):
    def with_index(base):
        return type("WithIndex", (base,), {"__getitem__": lambda _, index: (torch.ones(1), index)})

    cifar = write_cifar(with_index(datasets.CIFAR10), tmp_path, monkeypatch)
    for dataset in (
        cifar,
        with_index(Arrays)(pixels(5, 4, 4)),
        with_index(TensorDataset)(torch.zeros(5)),
    ):
        assert "made in Python" in stoker.Loader(dataset).explain()
        assert_same_as_dataloader(stoker.Loader(dataset, 4), dataset)


def test_edits_between_loops_are_seen():
    array, targets = pixels(40, 8, 8), np.arange(40)
    loader = stoker.Loader(Arrays(array, targets), 10)
    list(loader)
    array[:], targets[:] = 7, 1
    assert all((images == 7).all() and (labels == 1).all() for images, labels in loader)


def test_resuming_and_pickling():
    source = Arrays(pixels(100, 32, 32, 3), range(100))
    loader = stoker.Loader(source, 16, True, transform=CIFAR_RECIPE)
    batches = iter(loader)
    next(batches)
    other = stoker.Loader(pickle.loads(pickle.dumps(source)), 16, True, transform=CIFAR_RECIPE)
    other.load_state_dict(loader.state_dict())
    assert frozen(other) == frozen(batches)
    with pytest.raises(ValueError, match="other data"):
        stoker.Loader(Arrays(~pixels(100, 32, 32, 3)), 16, True).load_state_dict(
            loader.state_dict()
        )


def test_tensors_are_gathered_as_dataloader_would():
    dataset = TensorDataset(torch.rand(23, 5), torch.arange(23).int(), torch.rand(5, 23).T > 0.5)
    assert_same_as_dataloader(stoker.Loader(dataset, 4), dataset)
    ((features, labels, _),) = stoker.Loader(dataset, 23, True, dtype=torch.float64)
    assert torch.equal(features, dataset.tensors[0][labels.long()].double())
    assert labels.tolist() != sorted(labels.tolist())


@pytest.mark.parametrize("kind", ["arrays", "tensors"])
def test_python_does_no_work_for_each_sample(kind):
    def calls(batch_size):
        if kind == "arrays":
            dataset, steps = (
                Arrays(pixels(batch_size, 32, 32, 3), np.arange(batch_size)),
                CIFAR_RECIPE,
            )
        else:
            dataset, steps = TensorDataset(torch.zeros(batch_size, 3)), None
        loader, events = (
            stoker.Loader(dataset, batch_size, True, transform=steps, num_workers=0),
            [],
        )
        sys.setprofile(lambda *event: events.append(None))
        try:
            loader.batch_at(0, 0)
        finally:
            sys.setprofile(None)
        return len(events)

    calls(100)
    assert calls(2000) < calls(100) + 500


@pytest.mark.parametrize(
    "targets",
    [
        torch.arange(8) % 2 == 0,
        torch.arange(8.0),
        torch.arange(8),
        torch.arange(8).view(8, 1),
        list(torch.arange(8).view(8, 1)),
        np.arange(8, dtype=np.int32),
    ],
)
@pytest.mark.parametrize("kind", [datasets.MNIST, datasets.CIFAR10])
@pytest.mark.parametrize("target_transform", [None, lambda target: type(target).__name__])
def test_replaced_targets_come_as_from_dataloader(kind, targets, target_transform):
    dataset = kind.__new__(kind)
    dataset.data = (
        torch.from_numpy(pixels(8, 6, 6)) if kind is datasets.MNIST else pixels(8, 6, 6, 3)
    )
    dataset.targets, dataset.transform = targets, T.ToTensor()
    dataset.target_transform = target_transform
    ours, theirs = (
        stoker.Loader(dataset, 8).batch_at(0, 0)[1],
        next(iter(DataLoader(dataset, 8)))[1],
    )
    assert repr(list(ours)) == repr(list(theirs))

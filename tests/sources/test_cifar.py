"""CIFAR and MNIST, and their download. torchvision's readers are the oracle."""

import functools
import gzip
import hashlib
import pickle
import shutil
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import writers as w
from cifar_data import LABELS, PIXELS, write_cifar100
from support import records, targets
from torchvision import datasets

import stoker
from stoker._sources.formats.cifar import CIFAR_10_CLASSES


def pixels(source):
    return np.stack([record.image for record in records(source)])


@pytest.mark.parametrize("split", [None, "train", "test"])
@pytest.mark.parametrize("kind", [datasets.CIFAR10, datasets.CIFAR100])
def test_the_samples_are_torchvisions(tmp_path, monkeypatch, kind, split):
    folder = tmp_path / kind.base_folder
    w.write_cifar10(folder, PIXELS, LABELS) if kind is datasets.CIFAR10 else write_cifar100(folder)
    monkeypatch.setattr(datasets.cifar, "check_integrity", lambda *_: True)
    theirs = kind(tmp_path, train=split != "test")
    for path in (tmp_path, folder, w.tar_of(folder, tmp_path / "archive", "w:gz")):
        ours = stoker.open(path, split=split)
        assert np.array_equal(pixels(ours), theirs.data)
        assert (targets(ours), ours.classes) == (theirs.targets, theirs.classes)


@pytest.mark.parametrize("binary", [False, True])
def test_cifar_100_has_coarse_labels_too(tmp_path, binary):
    folder = write_cifar100(tmp_path / "cifar-100-binary", binary)
    for path in (folder, w.tar_of(folder, tmp_path / "archive", "w:gz")):
        fine, coarse = stoker.open(path), stoker.open(path, target="coarse")
        assert np.array_equal(pixels(coarse), PIXELS)
        assert (targets(fine), fine.classes[-1]) == (list(range(10)), "j")
        assert (targets(coarse), coarse.classes) == ([0] * 5 + [1] * 5, ["x", "y"])


def test_what_is_missing_or_unclear_is_named(tmp_path):
    folder = w.write_cifar10(tmp_path / "cifar-10-batches-py", PIXELS, LABELS)
    write_cifar100(tmp_path / "cifar-100-python")
    with pytest.raises(stoker.DataError, match="format= one of cifar10, cifar100"):
        stoker.open(tmp_path)
    with pytest.raises(stoker.DataError, match="no split 'val'; it has train, test"):
        stoker.open(tmp_path, "cifar100", split="val")
    (folder / "data_batch_3").unlink()
    with pytest.raises(stoker.DataError, match="lacks data_batch_3,"):
        stoker.open(tmp_path, "cifar10")
    with pytest.raises(FileNotFoundError, match="download=True"):
        stoker.open(tmp_path / "nowhere", "cifar10")


def test_a_pack_of_the_fine_labels_is_none_of_the_coarse(tmp_path):
    folder = write_cifar100(tmp_path / "data")
    stoker.pack(folder, tmp_path / "x")
    with pytest.raises(FileExistsError):
        stoker.pack(stoker.open(folder, target="coarse"), tmp_path / "x")


@pytest.mark.parametrize("binary", [False, True])
@pytest.mark.parametrize("number", [1, 5])
def test_a_missing_first_or_last_batch_is_named(tmp_path, number, binary):
    w.write_cifar10(tmp_path, PIXELS, LABELS, binary, CIFAR_10_CLASSES)
    (file,) = tmp_path.glob(f"data_batch_{number}*")
    file.rename(f"{file}.bak")
    assert len(stoker.open(tmp_path, allow_missing=True)) == 8
    with pytest.raises(stoker.DataError, match=f"lacks data_batch_{number}"):
        stoker.open(tmp_path)


def test_the_test_batch_does_not_pass_for_the_training_data(tmp_path):
    (write_cifar100(tmp_path / "cifar-100-python") / "train").unlink()
    assert len(stoker.open(tmp_path, split="test"))
    with pytest.raises(stoker.DataError, match="no training batches; pass split='test'"):
        stoker.open(tmp_path)


def test_real_files_in_cifars_layout(shared_data, tmp_path):
    folder = shared_data / "containers" / "cifar"
    for name, batch, meta in [
        ("vehicles_py", "data_batch_1", "batches.meta"),
        ("custom_bin", "test_batch.bin", "batches.meta.txt"),
    ]:
        raw = (folder / name / batch).read_bytes()
        if name == "vehicles_py":
            data, labels = (pickle.loads(raw)[key] for key in ("data", "labels"))
        else:
            table = np.frombuffer(raw, np.uint8).reshape(-1, 3073)
            data, labels = table[:, 1:], table[:, 0].tolist()
        named = w.write_files(
            tmp_path / name, {batch: raw, meta: (folder / "official_meta" / meta).read_bytes()}
        )
        for path in (folder / name, folder / name / batch, named):
            assert np.array_equal(w.rows(pixels(stoker.open(path))), data)
            assert targets(stoker.open(path)) == labels
        assert stoker.open(named).classes[::9] == ["airplane", "truck"]

    ten = stoker.open(folder / "datumaro_cifar10_dataset", split="test")
    assert (targets(ten), ten.classes[-1]) == ([1, 3, 2, 3], "cat")
    assert (
        pixels(stoker.open(folder / "datumaro_cifar10_dataset")).tolist()
        == np.ones((1, 32, 32, 3)).tolist()
    )
    shapes = [images.shape[2:] for images, _ in stoker.Loader(folder / "datumaro_cifar100_dataset")]
    assert shapes == [(7, 8), (4, 5), (4, 5)]


def test_real_mnist(shared_data, tmp_path):
    folder, raw = shared_data / "containers" / "mnist", tmp_path / "MNIST" / "raw"
    w.write_files(raw, {file.stem: gzip.decompress(file.read_bytes()) for file in folder.iterdir()})
    images = datasets.mnist.read_image_file(raw / "t10k-images-idx3-ubyte")
    labels = datasets.mnist.read_label_file(raw / "t10k-labels-idx1-ubyte")
    for path in (folder, folder / "t10k-images-idx3-ubyte.gz", tmp_path):
        ((ours, our_labels),) = stoker.Loader(path, 10_000)
        assert ours[:, 0].equal(images)
        assert our_labels.equal(labels)
    (raw / "t10k-images-idx3-ubyte").write_bytes(
        (raw / "t10k-images-idx3-ubyte").read_bytes()[:8000]
    )
    with pytest.raises(stoker.DataError, match="idx3-ubyte: it is cut off in record 10 of 10,000"):
        stoker.open(tmp_path)


def publish(folder):
    batches = w.write_cifar10(folder / "cifar-10-batches-py", PIXELS, LABELS)
    archive = w.tar_of(batches, folder / "cifar-10-python.tar.gz", "w:gz")
    return hashlib.md5(archive.read_bytes()).hexdigest()


def test_all_ranks_at_once_download_once(site, tmp_path, capsys):
    folder, url, asked = site
    fetch = functools.partial(stoker.open, download=True, url=url, md5=publish(folder))
    with ThreadPoolExecutor(6) as pool:  # Each takes the lock through a descriptor of its own.
        sources = list(pool.map(fetch, [tmp_path / "new" / "CIFAR-10"] * 6))
    assert all(np.array_equal(pixels(source), PIXELS) for source in sources)
    assert asked == ["/cifar-10-python.tar.gz"]
    assert "Downloading cifar-10-python.tar.gz" in capsys.readouterr().err


@pytest.mark.parametrize("harm", [None, "data_batch_5", "test_batch", "batches.meta", "cut"])
def test_a_folder_that_is_half_unpacked_is_downloaded(site, tmp_path, harm):
    folder, url, asked = site
    home = w.write_cifar10(tmp_path / "data" / "cifar-10-batches-py", PIXELS, LABELS)
    if harm == "cut":
        (home / "data_batch_2").write_bytes((home / "data_batch_2").read_bytes()[:999])
    elif harm:
        (home / harm).unlink()
    md5 = publish(folder)
    for _ in range(2):
        source = stoker.open(home.parent, "cifar10", download=True, url=url, md5=md5)
        assert (targets(source), source.classes) == (LABELS, ["a", "b", "c"])
        assert len(asked) == bool(harm)


def test_a_wrong_download_is_never_kept_and_nothing_is_replaced(site, tmp_path):
    folder, url, asked = site
    md5, root = publish(folder), tmp_path / "data"
    with pytest.raises(
        stoker.DataError, match=f"is {md5}, and should be {datasets.CIFAR10.tgz_md5}"
    ):
        stoker.open(root, "cifar10", download=True, url=url)
    assert len(asked) == 3
    with pytest.raises(stoker.DataError, match="404"):
        stoker.open(root, "cifar100", download=True, url=url)
    assert [file for file in root.iterdir() if file.suffix != ".lock"] == []
    w.write_files(root, {"cifar-10-python.tar.gz": b"mine"})
    with pytest.raises(stoker.DataError, match="delete it to download it again"):
        stoker.open(root, "cifar10", download=True, url=url, md5=md5)
    assert (root / "cifar-10-python.tar.gz").read_bytes() == b"mine"


def test_mnist_passes_its_published_checksums(site, shared_data, tmp_path):
    folder, url, asked = site
    for file in (shared_data / "containers" / "mnist").iterdir():
        shutil.copy(file, folder)
    for _ in range(2):
        source = stoker.open(tmp_path / "data", "mnist", split="test", download=True, url=url)
        assert (len(source), len(asked), len(source.classes)) == (10_000, 2, 10)


@pytest.mark.slow
def test_a_server_that_knows_no_ranges(site, photos):
    folder, url, asked = site
    w.zip_of(photos, folder / "x.zip")
    shutil.copytree(photos, folder / "tree #1")
    expected = [record[:2] for record in records(stoker.open(photos))]
    for name in ("x.zip", "tree%20%231"):
        assert [record[:2] for record in records(stoker.open(url + name))] == expected
    assert asked.count("/x.zip") == 2  # one look, and one download

"""Folders, and sources in general."""

import os
import pickle
import time
import tracemalloc
import warnings

import numpy as np
import pytest
import torch
from support import Records, frozen, make_jpeg, noise, photo_loader, targets
from torch.utils.data import DataLoader
from torchvision import transforms as T
from torchvision.datasets import ImageFolder

import stoker
from stoker._sources.folders import listing

JPEG = make_jpeg(16, 16)


def tree(root, *names):
    for name in names:
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).write_bytes(JPEG)
    return root


def samples(source):
    return [(source.record(i).name, source.record(i).target) for i in range(len(source))]


def test_classes_and_order_are_torchvisions(tmp_path):
    names = [
        "10/x.jpg",
        "2/b.JPEG",
        "2/a.png",
        "2/B.jpg",
        "2/notes.txt",
        "2/a/z.jpg",
        "2/a-b/y.jpg",
    ]
    names += ["2/a/deep/w.webp", "Z/é ü.jpg", "猫/写真.jpg", os.fsdecode(b"Z/\xff.jpg")]
    root = tree(tmp_path / "data", *names)
    (root / "linked").symlink_to(tree(tmp_path / "elsewhere", "q.jpg"))
    ours, theirs = stoker.open(root), ImageFolder(root)
    assert ours.classes == theirs.classes
    assert samples(ours) == theirs.samples
    assert len(list(stoker.Loader(root))) == len(theirs)


def test_a_flat_folder_has_no_labels(tmp_path):
    source = stoker.open(tree(tmp_path, "b.jpg", "a.jpg", "docs/readme.txt"))
    assert source.classes == []
    _, labels = next(iter(stoker.Loader(source, 2)))
    assert labels.dtype == torch.int64
    assert labels.tolist() == [-1, -1]


def test_hidden_files_and_folders_are_ignored(tmp_path):
    hidden = ["a/._x.jpg", ".ipynb_checkpoints/x.jpg", "a/.thumbs/x.jpg", "__MACOSX/a/._x.jpg"]
    source = stoker.open(tree(tmp_path / ".dotted root", "a/x.jpg", *hidden))
    assert (source.classes, len(source)) == (["a"], 1)
    assert "4 hidden" in stoker.Loader(source).explain()


def test_a_link_that_leads_back_up_is_not_followed(tmp_path):
    (tree(tmp_path, "a/x.jpg") / "a/up").symlink_to(tmp_path)
    assert len(stoker.open(tmp_path)) == 1


@pytest.mark.parametrize(
    ("extra", "warning"),
    [
        ("stray.jpg", "outside the class folders.*stray.jpg"),
        ("b/x.txt", "no images: b"),
    ],
)
def test_what_is_left_out_is_said(tmp_path, extra, warning):
    with pytest.warns(UserWarning, match=warning):
        assert len(stoker.open(tree(tmp_path, "a/x.jpg", extra))) == 1


@pytest.mark.parametrize(
    ("files", "path", "found"),
    [
        ([], "missing", "nothing at that path"),
        ([], "", "an empty folder"),
        (["x.jpg"], "x.jpg", "a file"),
        (
            ["a/1.txt", "a/2.txt", ".x.jpg"],
            "",
            "1 folder(s) without images, 2 .txt file(s), 1 hidden",
        ),
    ],
)
def test_a_folder_without_images_says_what_was_expected_and_found(tmp_path, files, path, found):
    with pytest.raises(stoker.DataError) as caught:
        stoker.Loader(tree(tmp_path, *files) / path)
    assert isinstance(caught.value, FileNotFoundError)
    for part in (str(tmp_path), "expected", ".jpg", f"found {found}"):
        assert part in str(caught.value)


def test_numbered_folders_out_of_order_need_an_option(tmp_path):
    root = tree(tmp_path, *(f"{n}/x.jpeg" for n in (0, 1, 2, 10)))
    with pytest.raises(stoker.DataError, match=r"folder 10 would get label 2.*numbered=True"):
        stoker.open(root)
    assert samples(stoker.open(root, numbered=False)) == ImageFolder(root).samples
    assert targets(stoker.open(root, numbered="natural")) == [0, 1, 3, 2]
    assert next(iter(stoker.Loader(ImageFolder(root), 4)))[1].tolist() == [0, 1, 2, 3]
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        assert targets(stoker.open(root, numbered=False)) == [0, 1, 2, 3]
        source = stoker.open(root, numbered=True)
    assert (targets(source), len(source.classes)) == ([0, 1, 10, 2], 11)
    with pytest.raises(stoker.DataError, match="no numbers: cat"):
        stoker.open(tree(root, "cat/x.jpg"), numbered=True)


def test_no_kind_of_image_is_left_out(tmp_path):
    assert targets(stoker.open(tree(tmp_path, "a/x.jpg", "a/y.jfif", "b/z.gif"))) == [0, 0, 1]


def test_a_flat_folder_is_not_lost_for_one_folder_inside_it(tmp_path):
    root = tree(tmp_path, "1.jpg", "2.jpg", "thumbnails/1.jpg")
    with pytest.raises(stoker.DataError, match=r"2 images of its own.*labels='none'"):
        stoker.open(root)
    assert targets(stoker.open(root, labels="none")) == [-1] * 3


def test_splits_are_not_taken_for_classes(tmp_path):
    root = tree(tmp_path / "x", "train/a/x.jpg", "train/b/x.jpg", "val/a/x.jpg", "devkit/x.txt")
    with pytest.raises(stoker.DataError, match="split='train' or split='val'"):
        stoker.Loader(root)
    with pytest.raises(stoker.DataError, match="no split 'test'"):
        stoker.open(root, split="test")
    assert samples(stoker.open(root, split="train")) == ImageFolder(root / "train").samples
    vehicles = tree(tmp_path / "y", "bus/x.jpg", "train/x.jpg", "test/x.jpg")
    assert stoker.open(vehicles).classes == ["bus", "test", "train"]
    flat = tree(tmp_path / "z", "train/x.jpg", "val/x.jpg")
    assert targets(stoker.open(flat, classes=["train", "val"])) == [0, 1]


@pytest.mark.parametrize("beside", ["annotations/x.json", "runs/exp/plot.jpg"])
@pytest.mark.parametrize("inside", [["x.jpg"], ["a/x.jpg", "b/x.jpg"]])
@pytest.mark.parametrize("form", ["{}", "{}2017", "seg_{}"])
def test_splits_beside_other_folders_are_not_classes(tmp_path, form, inside, beside):
    train, val = form.format("train"), form.format("val")
    tree(tmp_path, beside, *(f"{split}/{name}" for split in (train, val) for name in inside))
    with pytest.raises(stoker.DataError, match=f"split='{train}' or split='{val}'"):
        stoker.open(tmp_path)
    assert len(stoker.open(tmp_path, split="val", labels="none")) == len(inside)


def test_splits_whose_names_say_more(tmp_path):
    names = [f"seg_{split}/seg_{split}/{c}/x.jpg" for split in ("train", "test") for c in "ab"]
    intel = tree(tmp_path / "intel", "seg_pred/seg_pred/x.jpg", *names)
    with pytest.raises(stoker.DataError, match="split='seg_test' or split='seg_train'"):
        stoker.open(intel)
    for split in ("test", "seg_train"):
        assert stoker.open(intel, split=split).classes == ["a", "b"]
    with pytest.raises(stoker.DataError, match="split='test1' or split='train'"):
        stoker.open(tree(tmp_path / "kaggle", "train/x.jpg", "test1/x.jpg"))
    things = tree(tmp_path / "things", "bullet_train/x.jpg", "cat/x.jpg", "test_tube/x.jpg")
    assert targets(stoker.open(things)) == [0, 1, 2]


@pytest.mark.parametrize("stray", ["data.tar", "labels.csv", "x.parquet", "old.lmdb", "meta"])
def test_other_files_lying_about_leave_it_a_folder(tmp_path, stray):
    root = tree(tmp_path, "a/x.jpg", "b/x.jpg")
    (root / stray).write_bytes(bytes(1024))
    assert samples(stoker.open(root)) == ImageFolder(root).samples


@pytest.fixture
def read_folders(monkeypatch):
    """Opens a tree once it has settled, and gives the folders that had to be read."""
    monkeypatch.setattr(listing, "_WORTH_SAVING", 1)
    read, calls = listing.Lister._read, []
    monkeypatch.setattr(listing.Lister, "_read", lambda *a: calls.append(a[1]) or read(*a))

    def check(root):
        time.sleep(listing.seconds_to_settle(os.stat(tree(root.parent, "clock"))) + 0.03)
        calls.clear()
        source = stoker.open(root)
        assert samples(source) == ImageFolder(root).samples
        return sorted(os.path.relpath(path, root) for path in calls)

    return check


def test_a_saved_listing_notices_every_kind_of_change(tmp_path, read_folders):
    root = tree(tmp_path / "data", "a/1.jpg", "a/deep/2.jpg", "b/3.JPG", "b/\udcff.jpg", "é/4.jpg")
    assert read_folders(root) == [".", "a", "a/deep", "b", "é"]
    assert read_folders(root) == []
    before = (root / "a/deep").stat()
    (root / "a/deep/2.jpg").rename(root / "a/deep/5.jpg")
    os.utime(root / "a/deep", ns=(before.st_atime_ns, before.st_mtime_ns))
    assert read_folders(root) == ["a/deep"]
    (root / "b/3.JPG").unlink()
    assert read_folders(tree(root, "0/6.jpg")) == [".", "0", "b"]
    (root / "later").symlink_to(tmp_path / "mount")
    read_folders(root)
    tree(tmp_path, "mount/7.jpg")
    assert read_folders(root) == [".", "later"]


@pytest.mark.slow
def test_a_change_in_the_same_instant_is_noticed(tmp_path, monkeypatch):
    monkeypatch.setattr(listing, "_WORTH_SAVING", 1)
    for count in range(1, 30):
        assert len(stoker.open(tree(tmp_path, f"a/{count}.jpg"))) == count


def test_a_damaged_listing_is_made_again(tmp_path, cache, read_folders):
    read_folders(root := tree(tmp_path / "data", "a/first.jpg"))
    (file,) = cache.glob("tables/*")
    file.write_bytes(file.read_bytes().replace(b"first", b"wrong"))
    assert read_folders(root) == [".", "a"]
    assert read_folders(root) == []


def test_no_listing_is_trusted_where_folders_keep_no_times(tmp_path, read_folders, monkeypatch):
    monkeypatch.setattr(listing, "_file_system", lambda device: "fuse.gcsfuse")
    root = tree(tmp_path / "data", "a/1.jpg")
    assert read_folders(root) == read_folders(root) == [".", "a"]


def test_names_take_little_more_than_their_bytes(tmp_path):
    (tmp_path / "a").mkdir()
    for i in range(5000):
        (tmp_path / "a" / f"{i:08}.jpg").touch()
    tracemalloc.start()
    source = stoker.open(tmp_path)
    held, _ = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert held / len(source) < 40  # A Python string alone takes over 60.


def test_an_opened_folder_is_also_a_dataset(photos):
    ours, theirs = pickle.loads(pickle.dumps(stoker.open(photos))), ImageFolder(photos)
    assert isinstance(ours, stoker.Source)
    for index in (0, 22, -1):
        assert np.array_equal(ours[index][0], theirs[index][0])
        assert ours[index][1] == theirs[index][1]
    assert sum(DataLoader(ours, 5, collate_fn=len)) == len(list(ours)) == 23


def test_a_relative_path_survives_a_change_of_directory(photos, monkeypatch, tmp_path):
    monkeypatch.chdir(photos.parent)
    loader = photo_loader(os.fsencode(photos.name))
    monkeypatch.chdir(tmp_path)
    assert frozen(loader) == frozen(photo_loader(photos))


def test_two_methods_make_a_source():
    class Captioned:
        def __len__(self):
            return 3

        def record(self, index):
            return stoker.Record(
                [JPEG, bytearray(JPEG), noise(20, 9)[::-1]][index], f"caption {index}"
            )

    images, captions = next(iter(stoker.Loader(Captioned(), 3, transform=T.CenterCrop(8))))
    assert images.shape == (3, 3, 8, 8)
    assert list(captions) == ["caption 0", "caption 1", "caption 2"]


@pytest.mark.parametrize(
    "image", [np.zeros((4, 4, 3)), np.zeros((3, 4, 4), np.uint8), noise(0, 4), "x"]
)
def test_a_record_of_the_wrong_kind_is_named(image):
    with pytest.raises(stoker.DataError, match="record 0"):
        list(stoker.Loader(Records([image])))

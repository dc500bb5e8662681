"""Tar files that `tar` made of ordinary folders, which follow no WebDataset rules."""

import pytest
import writers as w
from support import make_jpeg, records, targets

import stoker

JPEG, OTHER = make_jpeg(16, 16), make_jpeg(16, 16, seed=1)
KAGGLE = ["cat.0", "cat.1", "cat.2", "dog.0", "dog.1"]

pytestmark = pytest.mark.filterwarnings("error")


def tars(folder, **members):
    folder.mkdir(exist_ok=True)
    for name, names in members.items():
        w.write_tar(folder / f"{name}.tar", dict.fromkeys(names, JPEG))
    return folder


def test_dots_in_names_lose_no_image(tmp_path):
    names = [f"{name}.jpg" for name in KAGGLE]
    tars(tmp_path, x0=names, x1=names)
    assert (len(stoker.open(tmp_path / "x0.tar")), len(stoker.open(tmp_path))) == (5, 10)
    with pytest.warns(UserWarning, match=r"3 images share a sample.*cat\.1\.jpg"):
        assert len(stoker.open(tmp_path / "x0.tar", "webdataset")) == 2


def test_dots_in_names_with_labels(tmp_path):
    members = {}
    for label, name in enumerate(KAGGLE):
        members |= {f"{name}.jpg": JPEG, f"{name}.cls": b"%d" % label}
    path = w.write_tar(tmp_path / "x.tar", members)
    assert targets(stoker.open(path)) == [0, 1, 2, 3, 4]
    assert [fields["__key__"] for fields in targets(stoker.open(path, target="*"))] == KAGGLE


def test_class_folders_with_other_files_beside_the_images(tmp_path):
    tars(tmp_path, x=["a/0.jpg", "a/0.xml", "b/0.jpg", "b/0.xml"], y=["d/0.jpg", "d/0.xml"])
    source = stoker.open(tmp_path / "x.tar")
    assert (source.classes, targets(source)) == (["a", "b"], [0, 1])
    with pytest.warns(UserWarning, match="labels are -1; pass target=: xml"):
        assert targets(stoker.open(tmp_path / "y.tar")) == [-1]


@pytest.mark.parametrize(
    "members",
    [
        {"x0": ["n01/0.jpg", "n02/0.jpg"], "x1": ["n02/1.jpg"]},
        {"x0": ["p0/n01/0.jpg", "p0/n02/0.jpg"], "x1": ["p1/n02/0.jpg"]},
        {"x0": ["n01/0.jpg"], "x1": ["n02/0.jpg"], "x2": ["n02/1.jpg"]},
        {"n01": ["0.jpg"], "n02": ["0.jpg", "1.jpg"]},
        {"n01": ["n01/0.jpg", "n01/0.xml"], "n02": ["n02/0.jpg", "n02/1.jpg"]},
    ],
)
def test_several_files_make_one_tree(tmp_path, members):
    for path in (tars(tmp_path, **members), tmp_path / "*.tar"):
        source = stoker.open(path)
        assert (source.classes, targets(source)) == (["n01", "n02"], [0, 1, 1])
        assert [record.image for record in records(source)] == [JPEG] * 3


def test_splits_around_or_inside_several_files(tmp_path):
    inside = {f"x{i}": [f"train/a/{i}.jpg", f"train/b/{i}.jpg", f"val/a/{i}.jpg"] for i in range(2)}
    assert targets(stoker.open(tars(tmp_path / "x", **inside), split="train")) == [0, 0, 1, 1]
    with pytest.raises(stoker.DataError, match="split='train' or split='val'"):
        stoker.open(tmp_path / "x")
    (tmp_path / "y").mkdir()
    for split in ("train", "val"):
        tars(tmp_path / "y" / split, cat=["0.jpg"], strainer=["0.jpg"])
    assert stoker.open(tmp_path / "y", split="train").classes == ["cat", "strainer"]
    tars(tmp_path / "y" / "train", test_tube=["0.jpg"])
    with pytest.warns(UserWarning, match="left out: train/test_tube.tar"):
        stoker.open(tmp_path / "y", split="train")


def test_shards_without_labels_stay_so(tmp_path):
    assert targets(stoker.open(tars(tmp_path / "x", s0=["0.jpg"], s1=["1.jpg"]))) == [-1, -1]
    folder = tars(tmp_path / "y", s0=["c1/0.jpg"], s1=["c2/0.jpg"])
    with pytest.warns(UserWarning, match="if they are classes, pass classes=: c1, c2"):
        assert targets(stoker.open(folder)) == [-1, -1]
    assert targets(stoker.open(folder, classes=["c2", "c1"])) == [1, 0]


@pytest.mark.parametrize("mode", ["w", "w:gz"])
@pytest.mark.parametrize(("field", "expected"), [("cls", [1, 2]), ("txt", ["1", "2"])])
def test_a_samples_files_need_not_be_adjacent(tmp_path, mode, field, expected):
    members = {"a.jpg": JPEG, f"b.{field}": b"2", f"a.{field}": b"1", "b.jpg": OTHER}
    source = stoker.open(w.write_tar(tmp_path / "x", members, mode))
    assert [record.image for record in records(source)] == [JPEG, OTHER]
    assert targets(source) == expected

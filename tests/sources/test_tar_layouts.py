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
    with pytest.raises(stoker.DataError, match=r"share their sample.*cat\.1\.jpg.*image="):
        stoker.open(tmp_path / "x0.tar", "webdataset")


@pytest.mark.slow
@pytest.mark.parametrize("ending", ["cls", "jpg.cls"])
@pytest.mark.parametrize(
    "keys",
    [
        KAGGLE,
        ["a.b", "a.c", "www.site.com_x", "x_jpg.rf.ab"],
        ["cat", "cat.v2", "cat.v2.final"],
        ["v1.0/a", "v1.1/a", "__a__", "a b", "é.ü", "A.X", "A.x"],
    ],
)
def test_a_samples_files_find_each_other_whatever_the_key(tmp_path, keys, ending):
    members = {f"{key}.jpg": JPEG for key in keys}
    members |= {f"{key}.{ending}": b"%d" % label for label, key in enumerate(keys)}
    path = w.write_tar(tmp_path / "x.tar", members)
    assert targets(stoker.open(path)) == list(range(len(keys)))
    assert [fields["__key__"] for fields in targets(stoker.open(path, target="*"))] == keys


def test_a_field_with_a_dot_can_still_be_named(tmp_path):
    members = {}
    for key in "ab":
        members |= {f"{key}.left.jpg": JPEG, f"{key}.left.txt": key.encode()}
        members |= {f"{key}.right.jpg": OTHER, f"{key}.right.txt": b"right"}
    source = stoker.open(w.write_tar(tmp_path / "x", members), image="right.jpg", target="left.txt")
    assert [record[:2] for record in records(source)] == [(OTHER, "a"), (OTHER, "b")]


def test_class_folders_with_other_files_beside_the_images(tmp_path):
    tars(tmp_path, x=["a/0.jpg", "a/0.xml", "b/0.jpg", "b/0.xml"], y=["d/0.jpg", "d/0.pts"])
    source = stoker.open(tmp_path / "x.tar")
    assert (source.classes, targets(source)) == (["a", "b"], [0, 1])
    with pytest.raises(stoker.DataError, match=r"fields pts.*pass target=.*labels='none'"):
        stoker.open(tmp_path / "y.tar")
    assert targets(stoker.open(tmp_path / "y.tar", labels="none")) == [-1]


@pytest.mark.slow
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
    with pytest.raises(stoker.DataError, match="cat, strainer could be classes or shards"):
        stoker.open(tmp_path / "y", split="train")
    assert targets(stoker.open(tmp_path / "y", split="train", labels="none")) == [-1, -1]
    (tmp_path / "y/val/cat.tar").unlink()
    for split, expected in (("train", [0, 1]), ("val", [1])):
        source = stoker.open(tmp_path / "y", split=split, labels="folders")
        assert (source.classes, targets(source)) == (["cat", "strainer"], expected)
    tars(tmp_path / "y" / "train", test_tube=["0.jpg"])
    with pytest.raises(stoker.DataError, match=r"another split: train/test_tube.tar"):
        stoker.open(tmp_path / "y", split="train")


def test_shards_without_labels_stay_so(tmp_path):
    assert targets(stoker.open(tars(tmp_path / "x", s0=["0.jpg"], s1=["1.jpg"]))) == [-1, -1]
    folder = tars(tmp_path / "y", s0=["c1/0.jpg"], s1=["c2/0.jpg"])
    with pytest.raises(stoker.DataError, match="folders c1, c2 could be classes or shards"):
        stoker.open(folder)
    assert targets(stoker.open(folder, classes=["c2", "c1"])) == [1, 0]


@pytest.mark.parametrize("mode", ["w", "w:gz"])
@pytest.mark.parametrize(("field", "expected"), [("cls", [1, 2]), ("txt", ["1", "2"])])
def test_a_samples_files_need_not_be_adjacent(tmp_path, mode, field, expected):
    members = {"a.jpg": JPEG, f"b.{field}": b"2", f"a.{field}": b"1", "b.jpg": OTHER}
    source = stoker.open(w.write_tar(tmp_path / "x", members, mode))
    assert [record.image for record in records(source)] == [JPEG, OTHER]
    assert targets(source) == expected


@pytest.mark.parametrize(
    ("numbers", "others", "lost"),
    [
        ((2, 3), {}, "s-001.tar"),
        ((1, 2), {"s-000_stats.json": b"{}"}, "s-000.tar"),
        ((0, 1), {"s-002.tar.part": b""}, "s-002.tar"),
        ((0, 1), {"sizes.json": b'{"s-001.tar": 1, "s-002.tar": 1}'}, "s-002.tar"),
        ((1, 2), {"s-001_stats.json": b"{}", "sizes.json": b'{"s-002.tar": 1}'}, None),
        ((2, 3), {"../train/s-001.tar": b""}, None),
    ],
)
def test_a_lost_first_or_last_shard(tmp_path, numbers, others, lost):
    folder = tars(tmp_path / "val", **{f"s-{number:03}": ["0.jpg"] for number in numbers})
    w.write_files(folder, others)
    for path in (folder, folder / "*.tar"):
        if lost:
            with pytest.raises(stoker.DataError, match=f"lacks {lost};.*allow_missing=True"):
                stoker.open(path, labels="none")
        assert len(stoker.open(path, labels="none", allow_missing=bool(lost))) == 2

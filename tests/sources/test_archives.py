"""Tar, WebDataset and zip. The webdataset package is the oracle for shards."""

import io
import os
import shutil
import subprocess
import tarfile
import zipfile

import numpy as np
import pytest
import webdataset
import writers as w
from support import CROP_AND_FLIP, frozen, ids, make_jpeg, photo_loader, records, targets
from torch.utils.data import DataLoader
from torchvision.datasets import ImageFolder

import stoker
from stoker._sources.containers import archives

JPEG, OTHER = make_jpeg(16, 16), make_jpeg(16, 16, seed=1)


def upstream(urls):
    return list(webdataset.WebDataset(str(urls), shardshuffle=False))


def test_real_shards(shared_data):
    folder = shared_data / "containers" / "webdataset"
    expected = [(sample["png"], int(sample["cls"])) for sample in upstream(folder / "sample.tgz")]
    source = stoker.open(folder / "sample.tgz")
    assert [record[:2] for record in records(source)] == expected
    assert "unpacked once into the cache" in stoker.Loader(source).explain()
    clip = folder / "clip_retrieval"
    expected = [(sample["jpg"], -1) for sample in upstream(clip / "image{1..4}.tar")]
    for path in (
        clip,
        clip / "image{1..4}.tar",
        clip / "*.tar",
        f"{clip}/image{{1,2}}.tar::{clip}/image[34].tar",
        sorted(clip.iterdir()),
    ):
        assert [record[:2] for record in records(stoker.open(path))] == expected


@pytest.fixture
def rich(tmp_path):
    samples = [
        {
            "__key__": f"{'long/' * 30}{key}",
            "jpg": JPEG,
            "cls": i,
            "txt": f"café {i}",
            "json": {"boxes": [[1, 2]] * i, f"only {i}": None},
            "SEG.npy": np.arange(i),
            "extra.pyd": [i],
            "bin": b"\xff",
        }
        for i, key in enumerate("aba")
    ]
    return w.write_shard(tmp_path / "x.tar", samples)


def test_all_fields_are_upstreams(rich):
    theirs = webdataset.WebDataset(str(rich), shardshuffle=False).decode()
    for ours, sample in zip(targets(stoker.open(rich, target="*")), theirs, strict=True):
        assert ours.pop("seg.npy").tolist() == sample.pop("seg.npy").tolist()
        assert ours == {key: value for key, value in sample.items() if key != "__local_path__"}


@pytest.mark.parametrize("steps", [CROP_AND_FLIP, [], [lambda image: image]], ids=range(3))
def test_captions_and_json_come_as_lists(rich, steps):
    def batch(target):
        return next(iter(stoker.Loader(stoker.open(rich, target=target), 3, transform=steps)))[1]

    assert batch(None).tolist() == [0, 1, 2]
    assert batch("txt") == ["café 0", "café 1", "café 2"]
    assert batch("json") == [{"boxes": [[1, 2]] * i, f"only {i}": None} for i in range(3)]
    assert [(type(f), f["cls"], f["txt"]) for f in batch(["cls", "txt"])][2] == (dict, 2, "café 2")


def test_json_under_a_target_transform_and_under_dataloader(rich):
    source = stoker.open(rich, target="json")
    loader = stoker.Loader(source, 3, target_transform=lambda json: len(json["boxes"]))
    assert ids(loader) == [0, 1, 2]
    pairs = [(0, target) for _, target in source]
    assert next(iter(DataLoader(pairs, 3)))[1] == targets(source)


def test_fields_may_differ_between_samples(tmp_path):
    members = {"README.md": b"", "__meta__/x.jpg": JPEG, "d/._a.jpg": b"junk", "d/a.seg.png": OTHER}
    members |= {
        "d/a.jpg": JPEG,
        "d/a.txt": b"a",
        "d/b.txt": b"b",
        "d/b.PNG": OTHER,
        "d/c.webp": JPEG,
    }
    with pytest.raises(stoker.DataError, match=r"no 'txt': d/c.webp; pass allow_missing=True"):
        stoker.open(w.write_tar(tmp_path / "x", members))
    source = stoker.open(tmp_path / "x", allow_missing=True)
    assert [record[:2] for record in records(source)] == [(JPEG, "a"), (OTHER, "b"), (JPEG, "")]
    assert "1 hidden" in stoker.Loader(source).explain()
    with pytest.raises(stoker.DataError, match=r"lack the image: d/b.txt"):
        stoker.open(tmp_path / "x", image="seg.png")
    (mask,) = records(stoker.open(tmp_path / "x", image="seg.png", allow_missing=True))
    assert mask.image == OTHER


@pytest.mark.parametrize(
    ("members", "options", "message"),
    [
        ([("a.jpg", JPEG), ("a.JPG", JPEG)], {}, "'a.JPG' twice"),
        ({"a.jpg": JPEG, "a.cls": b"cat"}, {}, "'a.cls' is no whole number"),
        ({"a.jpg": JPEG, "a.json": b"{"}, {}, r"a.jpg \(sample 0\).*field 'json'"),
        ({"a.jpg": JPEG}, {"target": "txt"}, "no field txt; it has jpg"),
        ({"a.wav": b""}, {}, "expected images; found the fields wav"),
    ],
)
def test_what_cannot_be_read_says_why(tmp_path, members, options, message):
    with pytest.raises(stoker.DataError, match=f"x.tar.*{message}"):
        records(stoker.open(w.write_tar(tmp_path / "x.tar", members), **options))


@pytest.mark.parametrize(
    "harm",
    [
        lambda data, at: data[:at],
        lambda data, at: data[: at + 100],
        lambda data, at: data[:at] + bytes(512) + data[at + 512 :],
        lambda data, at: data[:at] + b"?" + data[at + 1 :],
    ],
)
def test_a_lost_header_does_not_pass_for_the_end(tmp_path, harm):
    path = w.write_tar(tmp_path / "x.tar", {"a.jpg": JPEG, "b.jpg": JPEG, "c.jpg": JPEG})
    with tarfile.open(path) as archive:
        at = archive.getmember("b.jpg").offset
    path.write_bytes(harm(path.read_bytes(), at))
    with pytest.raises(stoker.DataError, match=r"x.tar.*after 'a.jpg'"):
        stoker.open(path)


def test_shards_by_split_and_missing_ones(tmp_path):
    for label, name in enumerate(["in-train-10", "in-train-9", "in-validation-0"]):
        w.write_shard(
            tmp_path / "data" / f"{name}.tar", [{"__key__": "x", "jpg": JPEG, "cls": label}]
        )
    assert targets(stoker.open(tmp_path, split="train")) == [1, 0]
    assert stoker.open(tmp_path, split="val", classes=list("abc")).classes == list("abc")
    with pytest.raises(stoker.DataError, match="split='train' or split='validation'"):
        stoker.open(tmp_path)
    with pytest.raises(FileNotFoundError, match=r"in-train-11\.tar"):
        stoker.open(tmp_path / "data" / "in-train-{9..11}.tar")


def test_one_shard_on_two_ranks(tmp_path):
    shards = w.write_shards(tmp_path, [(JPEG, i) for i in range(9)])
    ranks = [list(photo_loader(shards, 2, distributed=(rank, 2))) for rank in range(2)]
    assert len(ranks[0]) == len(ranks[1])
    assert sorted(ids(ranks[0] + ranks[1])) == list(range(9))


def test_a_shard_is_scanned_once_for_each_version(tmp_path, cache, monkeypatch):
    members, scans = archives.tar_members, []
    monkeypatch.setattr(archives, "tar_members", lambda file: scans.append(1) or members(file))
    for label in range(3):
        path = w.write_tar(tmp_path / "x", {"a.jpg": JPEG, "a.cls": b"%d" % label}, "w:gz")
        os.utime(path, (0, 0))
        assert targets(stoker.open(path)) == targets(stoker.open(path)) == [label]
        assert len(scans) == label + 1
    (unpacked,) = cache.glob("tables/*.unpacked")
    os.truncate(unpacked, 100)
    assert records(stoker.open(path))[0].image == JPEG


@pytest.mark.parametrize("mode", ["w", "w:bz2", "w:xz"])
def test_a_tar_of_numbered_folders_with_links(tmp_path, mode):
    root = w.write_files(tmp_path / "v2", {"10/a.jpeg": JPEG, "2/b.jpeg": OTHER, "2/._b.jpeg": b""})
    os.link(root / "10/a.jpeg", root / "2/c.jpeg")
    (root / "10/d.jpeg").symlink_to("../2/b.jpeg")
    source = stoker.open(w.tar_of(root, tmp_path / "x", mode), numbered=True)
    assert [r[:2] for r in records(source)] == [(JPEG, 10), (OTHER, 10), (OTHER, 2), (JPEG, 2)]


def test_the_systems_tar(photos, tmp_path):
    subprocess.run(["tar", "-cf", tmp_path / "x.tar", "-C", photos, "."], check=True)
    assert frozen(photo_loader(tmp_path / "x.tar")) == frozen(photo_loader(photos))


@pytest.mark.slow
def test_a_real_zip_file(shared_data, tmp_path):
    path = shared_data / "cifar10-sample.zip"
    with pytest.raises(stoker.DataError, match="split='test' or split='train'"):
        stoker.open(path)
    shutil.unpack_archive(path, tmp_path)
    ours, theirs = stoker.open(path, split="test"), ImageFolder(tmp_path / "test")
    assert ours.classes == theirs.classes
    assert [record[:2] for record in records(ours)] == w.files_and_labels(tmp_path / "test")


def test_zip_files_from_other_systems(tmp_path):
    file = io.BytesIO()
    with zipfile.ZipFile(file, "w") as archive:
        archive.writestr("__MACOSX/birds/._x.jpg", b"junk")
        archive.writestr("birds\\a\\x.jpg", JPEG, zipfile.ZIP_BZIP2)
        archive.writestr("birds/XXX/x.jpg", OTHER, zipfile.ZIP_LZMA)
        with archive.open("birds/b/x.jpg", "w", force_zip64=True) as member:
            member.write(JPEG)
    source = stoker.open(
        w.write_files(tmp_path, {"x": file.getvalue().replace(b"XXX", "猫".encode())}) / "x"
    )
    assert source.classes == ["a", "b", "猫"]
    assert [record.image for record in records(source)] == [JPEG, JPEG, OTHER]
    assert len(list(stoker.Loader(source))) == 3


@pytest.mark.parametrize(
    "write", [w.zip_of, lambda root, path: stoker.pack(root, path) and path / "data.mdb"]
)
@pytest.mark.parametrize("warm", [False, True])
def test_damage_that_still_decodes_is_caught_by_the_checksum(photos, tmp_path, write, warm):
    path = write(photos, tmp_path / "x")
    list(photo_loader(path)) if warm else None
    data = bytearray(path.read_bytes())
    data[data.index((photos / "a" / "003.jpg").read_bytes()) + 40] ^= 1  # in a quantisation table
    path.write_bytes(data)
    with pytest.raises(stoker.DataError, match=f"a/003.jpg .sample 1.*checksum.*{path}"):
        list(photo_loader(path))
    with pytest.warns(UserWarning, match="003.jpg"):
        assert len(ids(photo_loader(path, on_error="skip"))) == 22

"""stoker.pack."""

import itertools
import json
import multiprocessing
import os
import shutil
import signal
import zlib

import lmdb
import numpy as np
import pytest
import writers as w
from PIL import Image
from support import Records, frozen, make_jpeg, noise, photo_loader, records, targets
from torch.utils.data import ConcatDataset, Subset
from torchvision.datasets import ImageFolder

import stoker
from stoker._sources.formats import packed
from stoker._sources.packing import database

JPEG = make_jpeg(16, 16)


def forked(function, *arguments):
    process = multiprocessing.get_context("fork").Process(target=function, args=arguments)
    process.start()
    return process


def test_it_holds_everything_and_needs_no_first_visit(photos, tmp_path, monkeypatch, capsys):
    monkeypatch.setattr(packed, "SAMPLES_IN_A_CHUNK", 10)
    monkeypatch.setattr(database, "_FIRST_MAP_BYTES", 1 << 16)
    monkeypatch.setenv("STOKER_INDEX_BUDGET", "0")
    stoker.pack(ImageFolder(photos, transform=lambda _: 1 / 0), tmp_path / "x")
    assert "23/23" in capsys.readouterr().err
    assert os.listdir(tmp_path) == ["x"]
    source = stoker.open((tmp_path / "x").rename(tmp_path / "moved"))
    assert (records(source), source.classes) == (records(stoker.open(photos)), ["a", "b", "c"])
    loader = photo_loader(source)
    assert frozen(loader) == frozen(photo_loader(photos))
    assert (loader.stats().index_hits, loader.stats().index_misses) == (23, 0)


def test_a_run_on_the_folder_resumes_on_its_pack(photos, tmp_path):
    first, second = photo_loader(photos), photo_loader(stoker.pack(photos, tmp_path / "x"))
    batches = list(itertools.islice(first, 2))
    second.load_state_dict(first.state_dict())
    assert frozen([*batches, *second]) == frozen(photo_loader(photos))


def write_version_1(path, version=1):
    """The format as it is documented. Packs that users have stored look like this: never update."""
    chunk = json.dumps(
        {
            "names": ["/x/a.jpg"],
            "targets": [1],
            "sizes": [len(JPEG)],
            "checksums": [zlib.crc32(JPEG)],
        }
    ).encode()
    facts = {
        **{"version": version, "samples": 1, "classes": ["a", "b"], "shape": None, "origin": "/x/"},
        **{"chunks": [zlib.crc32(chunk)], "targets_stay_whole": False},
        "source": {"size": 1, "listing": None, "probes": []},
    }
    items = {"image/000000000000": JPEG + b"any index", "chunk/000000000000": chunk}
    return w.write_lmdb(path, items | {"stoker": json.dumps(facts).encode()})


def test_version_1_opens_and_a_later_one_is_refused(tmp_path):
    source = stoker.open(write_version_1(tmp_path / "one"))
    assert (records(source), source.classes) == ([(JPEG, 1, "/x/a.jpg")], ["a", "b"])
    assert len(list(stoker.Loader(source))) == 1
    with pytest.raises(stoker.DataError, match="version 2 of the format; upgrade"):
        stoker.open(write_version_1(tmp_path / "two", 2))


def test_a_damaged_index_changes_nothing_and_damaged_labels_are_caught(photos, tmp_path):
    stoker.pack(photos, tmp_path / "x")
    with lmdb.open(str(tmp_path / "x"), 1 << 26) as env, env.begin(write=True) as txn:
        txn.put(key := b"image/000000000000", txn.get(key)[:-16] + bytes(16))
    loader = photo_loader(tmp_path / "x", num_workers=0)
    assert frozen(loader) == frozen(photo_loader(photos))
    assert loader.stats().index_misses == 1
    file = tmp_path / "x" / "data.mdb"
    file.write_bytes(file.read_bytes().replace(b'"targets": [0', b'"targets": [1'))
    with pytest.raises(stoker.DataError, match=r"chunk/0+' is missing or damaged"):
        stoker.open(tmp_path / "x")


class Given(Records):
    def __init__(self, images, targets):
        super().__init__(images)
        self.targets = targets

    def record(self, index):
        return super().record(index)._replace(target=self.targets[index])


def test_other_images_and_targets(tmp_path):
    given = Given([noise(9, 5), b"no image", JPEG], [np.float32(0.5), "text", {"k": [None]}])
    source = stoker.pack(given, tmp_path / "x")
    assert targets(source) == [0.5, "text", {"k": [None]}]
    assert np.array_equal(source[0][0], noise(9, 5))
    assert source.record(1).image == b"no image"
    shard = w.write_shard(tmp_path / "x.tar", [{"__key__": "a", "jpg": JPEG, "json": {"k": 1}}])
    assert next(iter(stoker.Loader(stoker.pack(shard, tmp_path / "y"))))[1] == [{"k": 1}]


def test_a_failure_leaves_nothing(photos, tmp_path):
    root, out = shutil.copytree(photos, tmp_path / "data"), tmp_path / "out"
    source = stoker.open(root)
    (root / "c/020.jpg").unlink()
    for bad, message in [(source, "020.jpg .sample 22"), (Given([JPEG], [object()]), "JSON")]:
        with pytest.raises(stoker.DataError, match=message):
            stoker.pack(bad, out / "x")
        assert [name for name in os.listdir(out) if not name.endswith(".lock")] == []


@pytest.mark.slow
def test_nothing_that_is_there_is_overwritten(photos, tmp_path):
    root = shutil.copytree(photos, tmp_path / "data")
    stoker.pack(root, tmp_path / "x")
    before = (tmp_path / "x/data.mdb").stat()
    assert len(stoker.pack(root, tmp_path / "x")) == 23
    (root / "a/000.jpg").rename(root / "b/000.jpg")
    for taken in (tmp_path / "x", root, w.write_lmdb(tmp_path / "theirs", {"k": JPEG})):
        with pytest.raises(FileExistsError, match=str(taken)):
            stoker.pack(root, taken)
    with pytest.raises(ValueError, match="would become a class"):
        stoker.pack(root, root / "packed")
    assert (tmp_path / "x/data.mdb").stat().st_mtime_ns == before.st_mtime_ns


def test_a_killed_build_leaves_nothing_that_looks_complete(photos, tmp_path):
    def die_at_the_last_moment():
        os.rename = lambda *_: os.kill(os.getpid(), signal.SIGKILL)
        stoker.pack(photos, tmp_path / "x")

    (process := forked(die_at_the_last_moment)).join()
    assert process.exitcode == -signal.SIGKILL
    for path in (tmp_path / "x", tmp_path):
        with pytest.raises(FileNotFoundError):
            stoker.open(path)
    assert len(stoker.pack(photos, tmp_path / "x")) == 23
    assert os.listdir(tmp_path) == ["x"]


@pytest.mark.slow
def test_one_of_several_ranks_builds_it(photos, tmp_path):
    barrier = multiprocessing.get_context("fork").Barrier(4)

    def rank():
        start = database.Database.__init__
        database.Database.__init__ = lambda *a: (start(*a), (tmp_path / str(os.getpid())).touch())[
            0
        ]
        barrier.wait()
        assert len(stoker.pack(photos, tmp_path / "out" / "x")) == 23

    ranks = [forked(rank) for _ in range(4)]
    assert [process.join() or process.exitcode for process in ranks] == [0] * 4
    assert len([name for name in os.listdir(tmp_path) if name.isdigit()]) == 1


def backdated(root):
    for path in [root, *root.rglob("*")]:
        os.utime(path, (1e9, 1e9))


@pytest.mark.slow
@pytest.mark.parametrize(
    ("old", "new"), [("label\n{}0.5", "label\n{}0.25"), ("caption\n{}a cat", "caption\n{}a dog")]
)
def test_a_pack_is_stale_once_any_target_changes(tmp_path, old, new):
    def write(last):
        rows = "x.jpg,1.5\n" * 199 + "x.jpg,"
        files = {"x.jpg": JPEG, "list.csv": f"path,{last.format(rows)}".encode()}
        backdated(w.write_files(tmp_path / "data", files))
        return tmp_path / "data/list.csv"

    for _ in range(2):
        assert len(stoker.pack(write(old), tmp_path / "x")) == 200
    with pytest.raises(FileExistsError, match=r"target of .*x.jpg \(sample 199\) differs"):
        stoker.pack(write(new), tmp_path / "x")


@pytest.mark.slow
@pytest.mark.parametrize("change", ["size", "time"])
def test_a_pack_is_stale_once_any_file_changes(tmp_path, change):
    root = w.write_files(tmp_path / "data", {f"a/{i:03}.jpg": JPEG + b"1" for i in range(200)})
    backdated(root)
    stoker.pack(root, tmp_path / "x")
    (root / "a/198.jpg").write_bytes(JPEG + b"1")
    assert len(stoker.pack(root, tmp_path / "x")) == 200
    (root / "a/199.jpg").write_bytes(JPEG + (b"22" if change == "size" else b"2"))
    backdated(root) if change == "size" else None
    with pytest.raises(FileExistsError, match=r"image of .*199.jpg"):
        stoker.pack(root, tmp_path / "x")


@pytest.mark.slow
def test_a_pack_is_stale_once_older_files_take_the_place_of_its_own(tmp_path):
    for name, last in {"data": b"1", "other": b"2"}.items():
        files = {f"a/{i:03}.jpg": JPEG + (last if i == 199 else b"1") for i in range(200)}
        w.write_files(tmp_path / name, files)
    stoker.pack(tmp_path / "data", tmp_path / "x")
    (tmp_path / "data").rename(tmp_path / "old")
    (tmp_path / "other").rename(tmp_path / "data")
    with pytest.raises(FileExistsError, match=r"image of .*199.jpg"):
        stoker.pack(tmp_path / "data", tmp_path / "x")


def test_a_run_on_several_shards_resumes_on_their_pack(tmp_path):
    samples = [{"__key__": str(i), "jpg": JPEG, "cls": i} for i in range(4)]
    for number in range(2):
        w.write_shard(tmp_path / f"x-{number}.tar", samples[2 * number : 2 * number + 2])
    loader = stoker.Loader(source := stoker.open(tmp_path / "x-*.tar"), 1)
    next(batches := iter(loader))
    resumed = stoker.Loader(stoker.pack(source, tmp_path / "pack"), 1)
    resumed.load_state_dict(loader.state_dict())
    assert [int(label) for _, label in resumed] == [int(label) for _, label in batches] == [1, 2, 3]


def shard_with(folder, last):
    samples = [{"__key__": str(i), "jpg": JPEG, "txt": str(y)} for i, y in enumerate(last)]
    return w.write_shard(folder / "x.tar", samples)


CHANGING = {
    "captions in a shard": shard_with,
    "folder2lmdb": lambda to, labels: w.write_folder2lmdb(to / "db", [(JPEG, y) for y in labels]),
    "a source of one's own": lambda _, labels: Given([JPEG] * 200, labels),
    "its pixels": lambda _, labels: Given([noise(4, 4, y) for y in labels], [0] * 200),
    "arrays": lambda _, labels: stoker.sources.Arrays(
        np.stack([noise(4, 4, y) for y in labels]), [0] * 200
    ),
}


@pytest.mark.slow
@pytest.mark.parametrize("kind", CHANGING)
def test_a_change_that_only_reading_shows_is_found(tmp_path, kind):
    source = CHANGING[kind](tmp_path, [1] * 200)
    for _ in range(2):
        assert len(stoker.pack(source, tmp_path / "pack")) == 200
    with pytest.raises(FileExistsError, match="sample 199"):
        stoker.pack(CHANGING[kind](tmp_path, [1] * 199 + [0]), tmp_path / "pack")


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["captions in a shard", "folder2lmdb"])
def test_unchanged_files_are_not_all_read_again(tmp_path, kind, monkeypatch):
    path = CHANGING[kind](tmp_path, [1] * 200)
    backdated(tmp_path)
    stoker.pack(source := stoker.open(path), tmp_path / "pack")
    record, read = source.record, []
    monkeypatch.setattr(source, "record", lambda index: read.append(index) or record(index))
    stoker.pack(source, tmp_path / "pack")
    assert 0 < len(read) < 70


def test_a_pack_is_stale_under_other_class_names(tmp_path):
    path = w.write_shards(tmp_path / "data", [(JPEG, 0), (JPEG, 1)])
    stoker.pack(stoker.open(path, classes=["a", "b"]), tmp_path / "x")
    with pytest.raises(FileExistsError, match="the classes differ"):
        stoker.pack(stoker.open(path, classes=["b", "a"]), tmp_path / "x")


def test_joined_datasets_keep_the_classes_that_they_share(photos, tmp_path):
    joined = ConcatDataset([Subset(ImageFolder(photos), [1]), stoker.open(photos)])
    assert stoker.pack(joined, tmp_path / "x").classes == ["a", "b", "c"]
    with pytest.raises(ValueError, match="different classes"):
        stoker.pack(joined + stoker.open(photos, classes=list("cba")), tmp_path / "y")


def test_a_dataset_with_a_record_method_of_its_own_is_packed_by_that(tmp_path):
    class Both(Records):
        def __getitem__(self, index):
            raise AssertionError("transforms are not applied")

    assert stoker.pack(Both([make_jpeg(8, 8)]), tmp_path / "x").record(0).image == make_jpeg(8, 8)


def test_a_pack_keeps_the_value_range(tmp_path):
    (tmp_path / "data/a").mkdir(parents=True)
    Image.fromarray(np.full((4, 4), 500, np.uint16)).save(tmp_path / "data/a/0.png")
    source = stoker.open(tmp_path / "data", value_range=(0, 1000))
    assert frozen(stoker.Loader(stoker.pack(source, tmp_path / "x"))) == frozen(
        stoker.Loader(source)
    )
    with pytest.raises(FileExistsError, match="value range"):
        stoker.pack(stoker.open(tmp_path / "data", value_range=(0, 600)), tmp_path / "x")

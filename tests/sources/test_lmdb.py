"""LMDB databases. The lmdb package is the oracle for the pages."""

import pickle
import random
import shutil

import lmdb
import numpy as np
import pytest
import writers as w
from support import finish, frozen, make_jpeg, noise, photo_loader, records, start_python, targets
from torch.utils.data import Dataset

import stoker
from stoker._sources.containers import lmdb_pages
from stoker._storage.local import LocalStorage
from stoker._storage.location import Location

JPEG = make_jpeg(24, 16)


def contents(path):
    with lmdb.open(str(path), readonly=True, lock=False) as env, env.begin() as txn:
        return list(txn.cursor())


# Before release 3, the lmdb package writes one version of the format and has no choice of it.
@pytest.mark.parametrize(
    "options", [{"lib_version": 0}, {"lib_version": 1}] if lmdb.__version__ >= "3" else [{}]
)
@pytest.mark.parametrize("seed", range(4))
def test_every_value_is_found_where_lmdb_has_it(tmp_path, options, seed):
    rng, keys = random.Random(seed), []
    with lmdb.open(str(tmp_path), 1 << 28, sync=False, **options) as env:
        for _ in range(seed + 1):  # Either meta page may be the later one, and pages get reused.
            with env.begin(write=True) as txn:
                for key in rng.sample(keys, len(keys) // 3):
                    txn.delete(key)
                for _ in range(1500):
                    keys.append(rng.randbytes(rng.choice([1, 2, 9, 200])))
                    txn.put(keys[-1], rng.randbytes(rng.choice([0, 1, 50, 2000, 2030, 4081, 9000])))
        assert env.stat()["depth"] >= 3
    data, found = (
        (tmp_path / "data.mdb").read_bytes(),
        lmdb_pages.values(Location.of(f"{tmp_path}/data.mdb").blob),
    )
    assert [(v.key, data[v.offset : v.offset + v.size]) for v in found] == contents(tmp_path)


@pytest.mark.parametrize("old_torch", [False, True])
def test_an_imagefolder_database_opens_after_the_tree_has_gone(photos, tmp_path, old_torch):
    root = shutil.copytree(photos, tmp_path / "old" / "train")
    path = root.with_name("train_faster_imagefolder.lmdb")
    w.write_faster_imagefolder(root, path, _use_new_zipfile_serialization=not old_torch)
    shutil.rmtree(root)
    moved = root.parent.rename(tmp_path / "new")
    expected, database = frozen(photo_loader(photos)), moved / path.name
    for way in (database, database / "data.mdb", f"{database}.pt", moved / "train", moved):
        assert stoker.open(way).classes == ["a", "b", "c"]
        assert frozen(photo_loader(way)) == expected
    (moved / f"{path.name}.pt").unlink()
    assert stoker.open(database).classes == ["a", "b", "c"]
    assert frozen(photo_loader(database)) == expected


@pytest.mark.parametrize(
    "record",
    [(JPEG, 7), [[JPEG], np.array([7])], (JPEG, np.int32(7)), (np.frombuffer(JPEG, np.uint8), [7])],
    ids=range(4),
)
@pytest.mark.parametrize("protocol", [2, 5])
def test_the_forks_of_folder2lmdb(tmp_path, record, protocol):
    path = w.write_folder2lmdb(
        tmp_path / "x", [record], lambda value: pickle.dumps(value, protocol)
    )
    assert stoker.open(path).record(0)[:2] == (JPEG, 7)


def test_decoded_arrays_in_folder2lmdb(tmp_path):
    pixels = noise(5, 4)
    path = w.write_folder2lmdb(
        tmp_path / "x", [(pixels, 1), (pixels[None], 1), (pixels[..., 0], 1)]
    )
    first, second, grey = (record.image for record in records(stoker.open(path)))
    assert np.array_equal(first, pixels)
    assert np.array_equal(second, pixels)
    assert np.array_equal(grey, pixels[..., [0, 0, 0]])


def test_datums_of_every_kind(tmp_path):
    pixels = noise(5, 4)
    planes, size = pixels.transpose(2, 0, 1), {"channels": 3, "height": 4, "width": 5}
    datums = [
        w.Datum(**size, data=planes.tobytes(), label=-1),
        w.Datum(**size, float_data=planes.ravel().tolist(), label=300),
        w.Datum(**size, data=b"short"),
    ]
    for source, order in [
        (stoker.open(w.write_datums(tmp_path / "caffe", datums)), -1),
        (stoker.open(tmp_path / "caffe", channels="RGB"), 1),
        (stoker.open(w.write_datums(tmp_path / "other", datums, "{:05}"), channels="RGB"), 1),
    ]:
        for index, label in enumerate((-1, 300)):
            assert np.array_equal(source.record(index).image, pixels[..., ::order])
            assert source.record(index).target == label
        with pytest.raises(stoker.DataError, match=r"0002.*\(sample 2\).*has 5 values"):
            source.record(2)
    with pytest.raises(stoker.DataError, match="pass channels='BGR'"):
        stoker.open(tmp_path / "other")


def test_real_databases(shared_data):
    folder = shared_data / "containers" / "lmdb"
    caffe = records(stoker.open(folder / "caffe_datum_rgb"))
    lines = (folder / "caffe_datum_rgb_labels.txt").read_text().split()
    assert [record.target for record in caffe] == list(map(int, lines[1::2]))
    for record, (_, value) in zip(caffe, contents(folder / "caffe_datum_rgb"), strict=True):
        assert (
            record.image[..., ::-1].transpose(2, 0, 1).tobytes() == w.Datum.FromString(value).data
        )
    stored = dict(contents(folder / "mmocr_imgs.lmdb"))
    assert [record[:2] for record in records(stoker.open(folder / "mmocr_imgs.lmdb"))] == [
        (stored[b"image-%09d" % n], stored[b"label-%09d" % n].decode()) for n in range(1, 11)
    ]
    ((images, labels),) = stoker.Loader(folder / "mmagic_lq.lmdb")
    assert (images.shape, labels.tolist()) == ((1, 3, 120, 125), [-1])


def test_lsun_has_a_database_for_each_class(tmp_path):
    for name in ("tower_train", "church_outdoor_train", "tower_val"):
        w.write_lmdb(tmp_path / f"{name}_lmdb", {"ff": JPEG, "0a": JPEG})
    source = stoker.open(tmp_path, split="train")
    assert (source.classes, targets(source)) == (["church_outdoor", "tower"], [0, 0, 1, 1])
    val = stoker.open(tmp_path, split="val")
    assert (val.classes, targets(val)) == (source.classes, [1, 1])
    assert targets(stoker.open(tmp_path / "tower_val_lmdb")) == [-1, -1]
    with pytest.raises(stoker.DataError, match="split='train' or split='val'"):
        stoker.open(tmp_path)


def test_notes_among_bare_images_are_left_out_but_labels_are_not(tmp_path):
    assert len(stoker.open(w.write_lmdb(tmp_path / "x", {"256-0": JPEG, "length": b"1"}))) == 1
    path = w.write_lmdb(tmp_path / "y", {"0_image": JPEG, "0_y": b"1"})
    with pytest.raises(stoker.DataError, match=r"may be labels.*0_y; pass labels='none'"):
        stoker.open(path)
    assert targets(stoker.open(path, labels="none")) == [-1]


@pytest.mark.parametrize(
    ("items", "message"),
    [
        ({}, "empty"),
        ({"k": b"text"}, "not images in any known layout"),
        ({"0": bytes(64), "__len__": bytes(64)}, "pyarrow.serialize"),
        ({"0": pickle.dumps((JPEG, 0)), "__len__": pickle.dumps(2)}, "b'1' is missing"),
    ],
)
def test_what_cannot_be_read_says_why(tmp_path, items, message):
    with pytest.raises(stoker.DataError, match=f"{tmp_path}.*{message}"):
        stoker.open(w.write_lmdb(tmp_path, items))


class OpenedInInit(Dataset):
    def __init__(self, path):
        self.env = lmdb.open(str(path), readonly=True, lock=False)

    def __len__(self):
        return 4

    def __getitem__(self, index):
        with self.env.begin() as txn:
            return pickle.loads(txn.get(b"%d" % index))[1]


def test_two_loaders_and_the_users_own_handle_share_a_database(tmp_path):
    path = w.write_lmdb(tmp_path, {str(i): pickle.dumps((JPEG, i)) for i in range(4)})
    theirs = stoker.Loader(OpenedInInit(path), 2, num_workers=2)
    steps = zip(stoker.Loader(path, 2), stoker.Loader(path, 2), theirs, strict=True)
    assert [(a[1].tolist(), b[1].tolist(), c.tolist()) for a, b, c in steps] == [
        ([0, 1],) * 3,
        ([2, 3],) * 3,
    ]


@pytest.mark.slow
def test_read_only_disks_for_the_data_and_the_cache(photos, tmp_path, cache):
    w.write_faster_imagefolder(photos, tmp_path / "x.lmdb")
    w.tar_of(photos, tmp_path / "x.tgz", "w:gz")
    for path in (cache, tmp_path, *tmp_path.rglob("*")):
        path.chmod(0o555)
    code = """
        support.obey_permissions()
        for name in ("x.lmdb", "x.tgz"):
            print(len(list(support.photo_loader(f"{sys.argv[1]}/{name}"))))
    """
    assert finish(start_python(code, tmp_path)) == "6\n6\n"
    assert not list(cache.iterdir())


@pytest.mark.parametrize("name", ["all", "train.lmdb"])
def test_keys_may_start_with_a_split(tmp_path, name):
    keys = ["train/a/1.jpg", "train/b/1.jpg", "train/b/2.jpg", "val/a/1.jpg", "val/b/1.jpg"]
    path = w.write_lmdb(tmp_path / name, dict.fromkeys(keys, JPEG))
    assert targets(stoker.open(path, split="train")) == [0, 1, 1]
    assert targets(stoker.open(path, split="validation")) == [0, 1]
    with pytest.raises(stoker.DataError, match="split='train' or split='val'"):
        stoker.open(path)
    path = w.write_lmdb(tmp_path / f"only {name}", dict.fromkeys(keys[:3], JPEG))
    assert targets(stoker.open(path, split="train")) == [0, 1, 1]
    with pytest.raises(stoker.DataError, match="no split 'val'"):
        stoker.open(path, split="val")


WRAPPED = {
    "pickles": w.write_folder2lmdb,
    "msgpack": w.write_msgpack_lmdb,
    "datums": lambda to, samples: w.write_datums(
        to, [w.Datum(data=data, label=y, encoded=True) for data, y in samples]
    ),
}


@pytest.mark.parametrize("layout", WRAPPED)
def test_labels_inside_records_give_classes(tmp_path, layout):
    path = WRAPPED[layout](tmp_path / "x", [(JPEG, 0), (JPEG + bytes(9000), 2), (JPEG, 1)])
    assert stoker.open(path).classes == ["0", "1", "2"]
    named = stoker.open(path, classes=list("xyz"))
    assert (named.classes, targets(named)) == (list("xyz"), [0, 2, 1])
    with pytest.raises(stoker.DataError, match="sample 1 has label 2, but there are only 2"):
        stoker.open(path, classes=list("xy"))


def test_states_saved_for_labels_inside_records_still_load(tmp_path):
    path = w.write_folder2lmdb(tmp_path / "x", [(JPEG, 3), (JPEG, 4)])
    assert stoker.Loader(path).state_dict()["listing"] == "61f0605ee5f8c29098cabafcb64222af"


def test_targets_that_are_no_labels_have_no_classes(tmp_path):
    path = w.write_folder2lmdb(tmp_path / "x", [(JPEG, 1), (JPEG, 0.5)])
    assert (stoker.open(path).classes, targets(stoker.open(path))) == ([], [1, 0.5])
    with pytest.raises(stoker.DataError, match="classes= needs labels"):
        stoker.open(path, classes=["a", "b"])


@pytest.mark.slow
@pytest.mark.parametrize("layout", WRAPPED)
def test_labels_inside_records_are_read_only_for_the_classes(tmp_path, layout, monkeypatch):
    path = WRAPPED[layout](tmp_path / "x", [(JPEG + bytes(9000), n % 3) for n in range(50)])
    reads, read = [], LocalStorage.read
    monkeypatch.setattr(LocalStorage, "read", lambda *a: reads.append(a) or read(*a))
    source = stoker.open(path)
    assert "50 images" in repr(source) + stoker.Loader(source).explain()
    assert len(reads) < 25
    assert pickle.loads(pickle.dumps(source)).classes == ["0", "1", "2"]
    assert len(reads) >= 50
    reads.clear()
    assert (source.classes, reads) == (["0", "1", "2"], [])

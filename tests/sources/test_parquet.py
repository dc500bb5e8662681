"""Parquet files, checked against what pyarrow and `datasets` read."""

import io
import json

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import writers as w
from PIL import Image
from support import CROP_AND_FLIP, make_jpeg, records, targets

import stoker

JPEGS = [make_jpeg(40, 30, seed=seed, noisy=True) for seed in range(5)]


def table(path, **columns):
    pq.write_table(pa.table(columns), path, compression="none")
    return path


@pytest.mark.parametrize("dictionary", [False, True])
@pytest.mark.parametrize("pages", ["1.0", "2.0"])
@pytest.mark.parametrize("compression", ["none", "snappy", "gzip"])
def test_every_encoding(tmp_path, cache, compression, pages, dictionary):
    samples = [(JPEGS[i * i % 5] + bytes(i % 2), i % 3) for i in range(40)]
    options = {"use_dictionary": dictionary, "data_page_version": pages, "data_page_size": 3000}
    path = w.write_parquet(
        tmp_path / "x", samples, compression=compression, write_batch_size=2, **options
    )
    source = stoker.open(path)
    assert ([r[:2] for r in records(source)], source.classes) == (samples, ["a", "b", "c"])
    if compression == "none":
        assert not list(cache.glob("tables/*.unpacked"))
        assert "read in place" in stoker.Loader(source).explain()


def test_a_real_file_with_captions(shared_data):
    path = shared_data / "containers" / "parquet" / "pandas_pokemon.parquet"
    rows = pq.read_table(path).to_pylist()
    assert [r[:2] for r in records(stoker.open(path))] == [
        (r["image"]["bytes"], r["text"]) for r in rows
    ]
    ((_, captions),) = stoker.Loader(path, 49, transform=CROP_AND_FLIP)
    assert captions == [row["text"] for row in rows]


def test_a_repository_with_splits_and_columns_of_any_name(tmp_path):
    for label, name in enumerate(
        ["train-00001-of-00002", "train-00000-of-00002", "test-00000-of-00001"]
    ):
        w.write_parquet(
            tmp_path / "data" / f"{name}.parquet", [(JPEGS[0], label)], columns=("scan", "kind")
        )
    w.write_files(tmp_path, {"README.md": b"", "banner.png": JPEGS[0]})
    assert targets(stoker.open(tmp_path, split="train")) == [1, 0]
    assert targets(stoker.open(tmp_path, split="test", classes={"c": 7})) == [7]
    with pytest.raises(stoker.DataError, match="split='test' or split='train'"):
        stoker.open(tmp_path)
    w.write_parquet(tmp_path / "data" / "test-1.parquet", [(JPEGS[0], 0)], names="cba")
    with pytest.raises(stoker.DataError, match=r"test-1\.parquet has other classes"):
        stoker.open(tmp_path, split="test")


def test_paths_and_nulls(tmp_path):
    w.write_files(tmp_path, {"pictures/1.jpg": JPEGS[1], "pictures/2.jpg": JPEGS[2]})
    for shard in (1, 2):
        cells = [
            {"bytes": JPEGS[0], "path": None},
            {"bytes": None, "path": f"pictures/{shard}.jpg"},
            None,
        ]
        table(tmp_path / f"{shard}.parquet", image=cells, label=[None, -1, 0])
    source = stoker.open(tmp_path / "{1,2}.parquet")
    assert [source.record(i)[:2] for i in (0, 1, 4)] == [(JPEGS[i], -1) for i in range(3)]
    with pytest.raises(stoker.DataError, match=r"1.parquet/row 2 \(sample 2\)"):
        list(stoker.Loader(source))


def test_targets_and_choices(tmp_path):
    columns = {"left": JPEGS[:2], "right": JPEGS[2:4], "class": ["dog", "cat"], "score": [0.5, 1.0]}
    path = table(tmp_path / "x", **columns, objects=[{"boxes": []}, {"boxes": [1]}])

    def batch(target):
        return next(iter(stoker.Loader(stoker.open(path, image="right", target=target), 2)))[1]

    assert stoker.open(path, image="left").classes == ["cat", "dog"]
    assert (batch(None).tolist(), batch("score").tolist()) == ([1, 0], [0.5, 1.0])
    assert batch("objects") == [{"boxes": []}, {"boxes": [1]}]
    assert batch(["class", "score"])[0] == {"class": "dog", "score": 0.5}
    with pytest.raises(stoker.DataError, match="image= one of 'left', 'right'"):
        stoker.open(path)
    with pytest.raises(stoker.DataError, match="no column 'y'"):
        batch("y")
    with pytest.raises(stoker.DataError, match="expected a column of images; found x"):
        stoker.open(table(tmp_path / "y", x=[1]))


def repository(root, *names):
    """Each file has one row, whose label is the file's place among the names."""
    for label, name in enumerate(names):
        w.write_parquet(root / f"{name}.parquet", [(JPEGS[0], label)])
    return root


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("form", ["data/{}-00000-of-00001", "{}", "default/{}/0000"])
@pytest.mark.parametrize("names", [("test", "test_hard"), ("train", "extra")])
def test_splits_of_any_name_stay_apart(tmp_path, form, names):
    repository(tmp_path, *map(form.format, names))
    assert [targets(stoker.open(tmp_path, split=name)) for name in names] == [[0], [1]]
    with pytest.raises(stoker.DataError, match=f"several splits.*{names[1]}"):
        stoker.open(tmp_path)


@pytest.mark.parametrize("form", ["{}/train-00000-of-00001", "{}/train/0000"])
@pytest.mark.parametrize("split", [None, "train"])
def test_configurations_stay_apart(tmp_path, form, split):
    repository(tmp_path, form.format("cropped"), form.format("full"))
    with pytest.raises(stoker.DataError, match=r"configurations.*cropped, full"):
        stoker.open(tmp_path, split=split)
    assert targets(stoker.open(tmp_path / "full", split=split)) == [1]


def test_a_missing_file_is_an_error_unless_allowed(tmp_path):
    repository(tmp_path, "train-00000-of-00003", "train-00001-of-00003")
    with pytest.raises(stoker.DataError, match="train-00002-of-00003"):
        stoker.open(tmp_path)
    assert len(stoker.open(tmp_path, allow_missing=True)) == 2


@pytest.mark.parametrize("target", ["mask", ["label", "mask"]])
def test_a_binary_target_is_refused_by_name(tmp_path, target):
    path = table(tmp_path / "x", image=JPEGS[:1], mask=JPEGS[:1], label=[0])
    with pytest.raises(stoker.DataError, match=r"mask holds bytes values; pass target="):
        stoker.open(path, image="image", target=target)


@pytest.mark.skipif(int(pa.__version__.split(".")[0]) < 21, reason="pyarrow cannot write them")
def test_arrows_view_types(tmp_path):
    images, labels = pa.array(JPEGS, pa.binary_view()), pa.array("babab", pa.string_view())
    source = stoker.open(table(tmp_path / "x.parquet", image=images, label=labels))
    assert [record.image for record in records(source)] == JPEGS
    assert (source.classes, targets(source)) == (["a", "b"], [1, 0, 1, 0, 1])


def test_the_label_column_follows_the_rule_of_file_lists(tmp_path):
    def opened(options=(), **columns):
        return stoker.open(table(tmp_path / "x", image=JPEGS[:3], **columns), **dict(options))

    assert targets(opened(id=[5, 6, 7], species=[2, 0, 2])) == [2, 0, 2]
    assert opened(species=["b", "a", "b"]).classes == ["a", "b"]
    assert repr(targets(opened(label=[1.0, 0.0, 2.0]))) == "[1.0, 0.0, 2.0]"
    assert targets(opened(id=[5, 6, 7])) == [-1] * 3
    assert targets(opened({"target": []}, width=[1] * 3, height=[1] * 3)) == [-1] * 3
    with pytest.raises(stoker.DataError, match="target= one of the columns 'width', 'height'"):
        opened(width=[1] * 3, height=[1] * 3)
    with pytest.raises(stoker.DataError, match=r"row 2.*'x' is a word"):
        opened(label=["1", "2", "x"])


def test_a_list_of_class_labels_becomes_multi_hot(tmp_path):
    feature = {"_type": "List", "feature": {"_type": "ClassLabel", "names": ["c", "b", "a"]}}
    metadata = {"huggingface": json.dumps({"info": {"features": {"tags": feature}}})}
    data = pa.table({"image": JPEGS[:2], "tags": [[0, 1], []]}, metadata=metadata)
    pq.write_table(data, tmp_path / "x")
    assert targets(stoker.open(tmp_path / "x")) == [[0, 1], []]
    source = stoker.open(tmp_path / "x", multi_label=True)
    assert source.classes == ["c", "b", "a"]
    np.testing.assert_array_equal(targets(source), [[1, 1, 0], [0, 0, 0]])


@pytest.mark.parametrize("are_declared", [False, True])
def test_splits_share_their_classes(tmp_path, are_declared):
    paths = {name: tmp_path / f"{name}-00000-of-00001.parquet" for name in ("train", "val")}
    for path, names in zip(paths.values(), ("bcd", "ac"), strict=True):
        if are_declared:
            w.write_parquet(path, [(JPEGS[0], n) for n in range(len(names))], names=names)
        else:
            table(path, image=JPEGS[: len(names)], label=list(names))
    for name, labels in (("train", [0, 1, 2]), ("val", [3, 1])):
        for source in (stoker.open(tmp_path, split=name), stoker.open(paths[name])):
            assert (source.classes, targets(source)) == (list("bcda"), labels)


@pytest.mark.slow
def test_images_come_upright_as_in_datasets(tmp_path):
    datasets = pytest.importorskip("datasets")
    cells = []
    for orientation in range(1, 9):
        exif, file = Image.Exif(), io.BytesIO()
        exif[0x0112] = orientation
        Image.open(io.BytesIO(JPEGS[0])).save(
            file, "PNG" if orientation == 8 else "JPEG", exif=exif
        )
        cells.append({"bytes": file.getvalue(), "path": None})
    theirs = datasets.Dataset.from_dict({"image": cells}).cast_column("image", datasets.Image())
    theirs.to_parquet(tmp_path / "x.parquet")
    source = stoker.open(tmp_path / "x.parquet")
    for row, (batch, _) in enumerate(stoker.Loader(source, 1)):
        expected = np.asarray(theirs[row]["image"])
        np.testing.assert_array_equal(batch[0].permute(1, 2, 0), expected)
        np.testing.assert_array_equal(source[row][0], expected)
    assert row == 7

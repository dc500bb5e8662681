"""Parquet. pyarrow's own reading is the oracle."""

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import writers as w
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
    with pytest.raises(stoker.DataError, match="image= one of left, right"):
        stoker.open(path)
    with pytest.raises(stoker.DataError, match="no column y"):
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


def test_groups_that_only_share_a_word_are_joined_with_a_warning(tmp_path):
    repository(tmp_path, "test_easy", "test_hard", "train")
    with pytest.warns(UserWarning, match="read as one split.*test_easy, test_hard"):
        assert targets(stoker.open(tmp_path, split="test")) == [0, 1]
    assert targets(stoker.open(tmp_path, split="test_hard")) == [1]


@pytest.mark.parametrize("form", ["{}/train-00000-of-00001", "{}/train/0000"])
@pytest.mark.parametrize("split", [None, "train"])
def test_configurations_stay_apart(tmp_path, form, split):
    repository(tmp_path, form.format("cropped"), form.format("full"))
    with pytest.raises(stoker.DataError, match=r"configurations.*cropped, full"):
        stoker.open(tmp_path, split=split)
    assert targets(stoker.open(tmp_path / "full", split=split)) == [1]


@pytest.mark.parametrize(
    ("names", "message"),
    [
        (["00000-of-00003", "00001-of-00003"], "lacks train-00002-of-00003"),
        (["00001-of-00003-9f", "00002-of-00003-1c"], "lacks train-00000-of-00003"),
        (["00000-of-00001", "00000-of-00001.bak"], "two versions"),
        (["00000-of-00001", "00001-of-00002"], "two versions"),
    ],
)
def test_a_file_too_few_or_too_many_is_named(tmp_path, names, message):
    repository(tmp_path, *(f"train-{name}" for name in names))
    with pytest.raises(stoker.DataError, match=message):
        stoker.open(tmp_path)
    assert len(stoker.open(tmp_path / "*.parquet")) == 2


def test_a_gap_among_numbered_files_is_named(tmp_path):
    with pytest.warns(UserWarning, match=r"missing.*train/0001\.parquet"):
        stoker.open(repository(tmp_path, "train/0000", "train/0002"))


@pytest.mark.parametrize("target", ["mask", ["label", "mask"]])
def test_a_binary_target_is_refused_by_name(tmp_path, target):
    path = table(tmp_path / "x", image=JPEGS[:1], mask=JPEGS[:1], label=[0])
    with pytest.raises(stoker.DataError, match=r"mask holds bytes values; pass target="):
        stoker.open(path, image="image", target=target)


def test_arrows_view_types(tmp_path):
    images, labels = pa.array(JPEGS, pa.binary_view()), pa.array("babab", pa.string_view())
    source = stoker.open(table(tmp_path / "x.parquet", image=images, label=labels))
    assert [record.image for record in records(source)] == JPEGS
    assert (source.classes, targets(source)) == (["a", "b"], [1, 0, 1, 0, 1])

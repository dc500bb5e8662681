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

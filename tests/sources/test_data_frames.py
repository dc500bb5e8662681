"""Tables of pandas, Polars and Arrow, as people have them."""

import io
import os
import shutil
import sys
from pathlib import Path

import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest
import torch
from PIL import Image
from support import frozen, photo_loader, plain
from torchvision.datasets import ImageFolder

import stoker


@pytest.fixture
def frame(photos):
    samples = ImageFolder(photos).samples
    paths = [os.path.relpath(path, photos) for path, _ in samples]
    return pd.DataFrame({"path": paths, "label": [path[0] for path in paths]})


def rows_of(source):
    return [source.record(row)[1:] for row in range(len(source))]


def expected(frame, photos, classes="abc"):
    pairs = zip(frame["path"], frame["label"], strict=True)
    return [(classes.index(label), str(photos / path)) for path, label in pairs]


def in_pieces(frame):
    """Chunks of several lengths, none of which starts where its buffers do."""
    table = pa.table(pd.concat([frame[:2], frame], ignore_index=True))
    return pa.concat_tables([table[2:5], table[5:5], table[5:6], table[6:]])


FORMS = {
    "pandas": lambda frame: frame,
    "objects": lambda frame: frame.astype(object),
    "python strings": lambda frame: frame.astype("string[python]"),
    "arrow dtypes": lambda frame: frame.convert_dtypes(dtype_backend="pyarrow"),
    "categoricals": lambda frame: frame.astype("category"),
    "Path objects": lambda frame: frame.assign(path=frame["path"].map(Path)),
    "dots": lambda frame: frame.assign(path="./" + frame["path"]),
    "backslashes": lambda frame: frame.assign(path=frame["path"].str.replace("/", "\\")),
    "paths as the index": lambda frame: frame.set_index("path"),
    "no header": lambda frame: frame.set_axis([0, 1], axis=1),
    "polars": pl.from_pandas,
    "lazy polars": lambda frame: pl.from_pandas(frame).lazy(),
    "polars categoricals": lambda frame: pl.from_pandas(frame).cast(pl.Categorical),
    "arrow": pa.table,
    "record batch": pa.RecordBatch.from_pandas,
    "chunks": in_pieces,
    "string views": lambda frame: in_pieces(frame).cast(
        pa.schema({"path": pa.string_view(), "label": pa.string_view()})
    ),
    "dictionaries": lambda frame: pa.table(
        {name: pa.array(list(frame[name])).dictionary_encode() for name in frame}
    ),
}


@pytest.mark.parametrize("form", FORMS)
def test_every_form_gives_the_rows_by_position(form, frame, photos):
    frame = frame.sample(frac=1, random_state=0).iloc[3:]
    source = stoker.open(FORMS[form](frame), root=photos)
    assert (rows_of(source), source.classes) == (expected(frame, photos), ["a", "b", "c"])


@pytest.mark.parametrize("form", ["objects", "categoricals", "polars"])
def test_pyarrow_is_not_needed(form, frame, photos, monkeypatch):
    data = FORMS[form](frame.astype(object))
    monkeypatch.setitem(sys.modules, "pyarrow", None)
    assert rows_of(stoker.open(data, root=photos)) == expected(frame, photos)


def test_the_loader_opens_a_table_itself(frame, photos, monkeypatch):
    monkeypatch.chdir(photos)
    for data in (frame, pl.from_pandas(frame), pa.table(frame)):
        assert frozen(photo_loader(data)) == frozen(photo_loader(photos))
    assert [len(part) for part in stoker.split(frame, [20, 3])] == [20, 3]


CELLS = {
    "numbers": [2, 0, 5, 2],
    "floats": [0.5, 1.0, 2.0, 1.0],
    "names": ["sea lion", "dog", "cat", "dog"],
    "numbers as text": ["10", "2", "2", "1"],
    "captions": [f"a small bird on branch number {i}" for i in range(4)],
    "bools": [True, False, True, True],
    "lists": [[1], [0, 2], [], [1]],
    "tags": ["a|b", "b", "c|a", "a"],
}
OPTIONS = [
    {},
    {"target": "y"},
    {"target": ["y", "z"]},
    {"target": "*"},
    {"target": []},
    {"target": "folder"},
    {"target": "y", "multi_label": True},
    {"target": "y", "multi_label": False},
    {"target": ["y", "z"], "multi_label": True},
    {"target": "y", "classes": ["cat", "dog", "emu", "sea lion", "x", "y"]},
]


@pytest.mark.parametrize("cells", CELLS)
def test_the_rules_are_those_of_a_file_list(cells, frame, photos, tmp_path):
    def outcome(data, options):
        try:
            source = stoker.open(data, root=photos, **options)
        except stoker.DataError as error:
            return type(error)
        return plain(rows_of(source)), source.classes

    frame = frame[::7].drop(columns="label").assign(y=CELLS[cells], z=[7, 7, 8, 8])
    frame.to_json(tmp_path / "list.jsonl", orient="records", lines=True)
    for options in OPTIONS:
        theirs = outcome(tmp_path / "list.jsonl", options)
        for data in (frame, pl.from_pandas(frame)):
            assert outcome(data, options) == theirs, options


@pytest.mark.parametrize("kind", ["uint8", "Int64", "int32[pyarrow]", "category", object])
def test_whole_numbers_of_any_type_are_labels(kind, frame, photos):
    source = stoker.open(frame[:3].assign(label=[4, 0, 4]).astype({"label": kind}), root=photos)
    assert [(label, type(label)) for label, _ in rows_of(source)] == [(4, int), (0, int), (4, int)]


def test_ids_and_labels_that_nan_has_made_floats(photos, tmp_path):
    for number in (7, 12):
        shutil.copy(photos / "a/000.jpg", tmp_path / f"{number}.jpg")
    frame = pd.read_csv(io.StringIO("id,label\n12,1\n,\n7,0\n")).dropna()
    source = stoker.open(frame, root=tmp_path, suffix=".jpg", classes=["no", "yes"])
    assert plain(rows_of(source)) == plain([(1, f"{tmp_path}/12.jpg"), (0, f"{tmp_path}/7.jpg")])
    assert type(source[0][1]) is int
    with pytest.raises(stoker.DataError, match="suffix= a missing extension"):
        stoker.open(frame, root=tmp_path)


def test_the_parts_of_a_table_share_their_labels(frame, photos):
    is_held_out = (frame.index % 4 == 0) & (frame["label"] != "a")
    val, right = frame[is_held_out], expected(frame[is_held_out], photos)
    train = stoker.open(frame[~is_held_out], root=photos)
    with pytest.raises(ValueError, match=r"'b' would get the label 0 .* classes=train.classes"):
        stoker.open(val, root=photos)
    sources = [
        stoker.open(val, root=photos, classes=train.classes),
        stoker.open(frame.astype({"label": "category"})[is_held_out], root=photos),
        stoker.open(pl.from_pandas(val).cast({"label": pl.Enum(list("abc"))}), root=photos),
        stoker.open({"train": frame[~is_held_out], "valid": val}, root=photos, split="val"),
        stoker.open(
            frame.assign(split=np.where(is_held_out, "val", "train")), root=photos, split="val"
        ),
    ]
    assert [(rows_of(own), own.classes) for own in sources] == [(right, ["a", "b", "c"])] * 5


def test_a_new_selection_of_the_same_rows_has_its_own_classes(frame, photos):
    whole = stoker.open(frame, root=photos)
    assert stoker.open(frame[frame["label"] != "a"], root=photos).classes == whole.classes[1:]


def test_unrelated_tables_may_number_a_class_differently(frame, photos, tmp_path):
    def opened(paths, labels, root=tmp_path):
        return stoker.open(pd.DataFrame({"path": paths, "label": labels}), root=root)

    for name in ("one", "two"):
        shutil.copytree(photos, tmp_path / name)
    paths = frame["path"]
    in_use = [opened("one/" + paths[:3], ["a", "b", "other"])]
    in_use += [
        opened("two/" + paths[:2], ["b", "other"]),
        opened("one/" + paths[3:5], ["other", "z"]),
    ]
    assert [own.classes.index("other") for own in in_use] == [2, 1, 0]


def test_a_part_of_one_class_folder_is_noticed_while_the_other_is_in_use(frame, photos):
    frame = frame.assign(path=f"{photos}/" + frame["path"])
    train = stoker.open(frame[:-2])
    with pytest.raises(ValueError, match="'c' would get the label 0 here, and has 2"):
        stoker.open(frame[-2:])
    train.itself = train
    del train
    assert stoker.open(frame[-2:]).classes == ["c"]


@pytest.mark.parametrize("make", [pd.DataFrame, pl.from_pandas])
def test_blanks_and_split_words_count_as_in_a_text_file(make, frame, photos, tmp_path):
    frame["set"] = ["train"] * 19 + ["train "] + ["test"] * 3
    frame.loc[1::2, "label"] = " " + frame["label"]
    frame.loc[5, "path"] += " "
    frame.to_csv(file := tmp_path / "list.csv", index=False)
    for split in ("train", "test"):
        ours, theirs = (stoker.open(own, root=photos, split=split) for own in (make(frame), file))
        assert (rows_of(ours), ours.classes) == (rows_of(theirs), theirs.classes)
    with pytest.raises(ValueError, match="split='train', or drop the column 'set'"):
        stoker.open(make(frame), root=photos)


@pytest.mark.parametrize(
    ("cells", "multi_label"),
    [
        (["0 4", "2", "3", "1 2", "0"], True),
        (["sea lion|dog", "dog", "dog", "sea lion", "dog"], True),
        (["0 1", "2", "2", "0 1", "0 1"], True),
        (["a", "b", "c", "7", "7"], None),
        (["the big red old ship"] * 4 + ["one small blue new van"], None),
        (["0.5", "1", "1", "2", "1"], None),
    ],
)
def test_a_split_is_read_in_the_light_of_all_rows(cells, multi_label, frame, photos, tmp_path):
    frame = frame[["path"]][:5].assign(kind=cells, split=["train"] * 3 + ["val"] * 2)
    frame.to_csv(file := tmp_path / "list.csv", index=False)
    options = {"root": photos, "split": "val", "multi_label": multi_label}
    ours, theirs = stoker.open(frame, **options), stoker.open(file, **options)
    assert (plain(rows_of(ours)), ours.classes) == (plain(rows_of(theirs)), theirs.classes)


def test_all_rows_decide_which_column_has_the_labels(frame, photos):
    frame = frame[:4].assign(label=list("abcb"), class_id=[2, 0, 1, 0], split=list("xxxy"))
    source = stoker.open(frame, root=photos, split="y")
    assert (source[0][1], source.classes) == (0, ["b", "c", "a"])
    frame = frame.drop(columns="label").assign(site=[1, 1, 1, 2], split=list("xxyy"))
    with pytest.raises(ValueError, match="not clear which column"):
        stoker.open(frame.rename(columns={"class_id": "grade"}), root=photos, split="x")


def test_blanks_that_are_meant_stay(photos, tmp_path):
    for name in ("1.jpg", " 1.jpg", "é.jpg", "猫.jpg"):
        shutil.copy(photos / "a/000.jpg", tmp_path / name)
    paths = [" 1.jpg", "./1.jpg", "e\u0301.jpg\t", "猫.jpg"]
    frame = pd.DataFrame({"path": paths, "label": [" a", "a", "a ", "a"]})
    source = stoker.open(frame, root=tmp_path, classes=["a", " a"])
    names = [(label, os.path.basename(path)) for label, path in rows_of(source)]
    assert names == [(1, " 1.jpg"), (0, "1.jpg"), (0, "é.jpg"), (0, "猫.jpg")]


def test_parquet_files_of_paths_open_as_their_rows_do(frame, photos, tmp_path):
    shutil.copytree(photos, tmp_path / "images")
    val = frame[-3:]
    frame[:-3].assign(hash=b"x").to_parquet(tmp_path / "train.parquet")
    val.to_parquet(tmp_path / "val-0.parquet")
    val.to_parquet(tmp_path / "val-1.parquet")
    source = stoker.open(tmp_path / "val-*.parquet")
    assert (rows_of(source), source.classes) == (expected(val, tmp_path / "images") * 2, [*"abc"])
    source = stoker.open(tmp_path / "train.parquet", image="path", root=photos)
    assert rows_of(source) == expected(frame[:-3], photos)
    frame.assign(split=["train"] * 20 + ["val"] * 3).to_parquet(file := tmp_path / "all.parquet")
    assert rows_of(stoker.open(file, root=photos, split="val")) == expected(val, photos)
    frame.assign(label=frame["label"].where(frame.index != 4)).to_parquet(file)
    with pytest.raises(ValueError, match=r"all\.parquet, row 4, column 'label': the cell is null"):
        stoker.open(file)
    pd.DataFrame({"image": [b"x"]}).to_parquet(file)
    with pytest.raises(TypeError, match="are for Parquet files that list paths"):
        stoker.open(file, masks="image")


def test_numbers_beyond_int64_keep_their_values(frame, photos):
    frame = frame[:1].assign(label=np.array([2**63 + 1], np.uint64))
    assert stoker.open(frame, root=photos)[0][1] == 2**63 + 1


def test_categories_keep_their_order(frame, photos):
    frame["label"] = pd.Categorical(frame["label"], list("cxab"))
    for data in (frame, pa.table(frame)):
        assert rows_of(stoker.open(data, root=photos)) == expected(frame, photos, "cxab")


def test_a_split_column_has_to_be_chosen_from_and_may_hide_nulls(frame, photos):
    frame["split"] = ["train"] * 20 + ["test"] * 3
    frame.loc[20:, "label"] = None
    assert rows_of(stoker.open(frame, root=photos, split="train")) == expected(frame[:20], photos)
    assert len(stoker.open(frame, root=photos, split="test", target=[])) == 3
    with pytest.raises(ValueError, match="pass split='test' or split='train'"):
        stoker.open(frame, root=photos)


@pytest.mark.parametrize("form", ["pandas", "objects", "categoricals", "polars", "string views"])
@pytest.mark.parametrize("column", ["path", "label"])
def test_a_null_cell_is_named(form, column, frame, photos):
    frame.loc[[11, 13], column] = None
    with pytest.raises(ValueError, match=f"row 11, column '{column}': the cell is null.* 1 more"):
        stoker.open(FORMS[form](frame), root=photos)


@pytest.mark.parametrize("kind", [float, "Int64", "Float32", "double[pyarrow]", object])
def test_a_missing_number_is_named_with_its_index(kind, frame, photos):
    frame = frame[5:8].assign(label=[1, np.nan, 0]).astype({"label": kind})
    with pytest.raises(ValueError, match=r"row 1 \(index 6\), column 'label': the cell is null"):
        stoker.open(frame, root=photos)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"image": "file"}, "has no column 'file'; it has 'path', 'label'"),
        ({"target": "breed"}, "has no column 'breed'"),
        ({"target": ["label", "age"]}, "has no column 'age'"),
        ({"masks": "mask"}, "has no column 'mask'"),
        ({"root": "/nowhere"}, "pass root="),
        ({"split": "train"}, "no split 'train'"),
        ({"lable": "x"}, "no option 'lable'"),
    ],
)
def test_bad_options_are_named(options, message, frame, photos):
    with pytest.raises((stoker.DataError, TypeError), match=message):
        stoker.open(frame, **{"root": photos} | options)


def test_text_that_cannot_be_class_names_is_refused(frame, photos):
    with pytest.raises(ValueError, match="row 1, column 'label': the cell is empty"):
        stoker.open(frame[:2].assign(label=["a", " "]), root=photos)
    with pytest.raises(ValueError, match="pass masks='mask'"):
        stoker.open(frame.assign(mask=frame["path"]), root=photos, target="mask")


def test_targets_may_be_a_slice_of_the_columns_or_tensors(frame, photos):
    frame = frame[:2].assign(healthy=[1, 0], rust=[False, True])
    source = stoker.open(frame, root=photos, target=frame.columns[2:], multi_label=True)
    assert (source[1][1].tolist(), source.classes) == ([0, 1], ["healthy", "rust"])
    frame["label"] = pd.Series(list(torch.eye(2)), dtype=object)
    _, rows = next(iter(photo_loader(stoker.open(frame, root=photos), shuffle=False)))
    assert torch.equal(rows, torch.eye(2))


def test_a_table_with_no_images_says_so(frame):
    with pytest.raises(stoker.DataError, match="has no rows"):
        stoker.open(frame[:0])
    with pytest.raises(stoker.DataError, match=r"expected a column of paths.* 'x' \(list\)"):
        stoker.open(pd.DataFrame({"x": [[1], [2]]}))
    with pytest.raises(stoker.DataError, match=r"expected a column of paths.* 'x' \(Image\)"):
        stoker.open(pd.DataFrame({"x": [Image.new("L", (2, 2))], "label": [0]}))


@pytest.mark.parametrize("make", [pd.DataFrame, pl.DataFrame, pa.table])
def test_cells_may_hold_the_images(make, frame, photos):
    files = [(photos / path).read_bytes() for path in frame["path"]]
    for cells in (files, [{"bytes": file, "path": "x.jpg"} for file in files]):
        source = stoker.open(make({"image": cells, "label": list(frame["label"])}))
        assert frozen(photo_loader(source)) == frozen(photo_loader(photos))


def test_a_column_of_masks(frame, photos, tmp_path):
    mask = np.full(Image.open(photos / "a/000.jpg").size[::-1], 3, np.uint8)
    Image.fromarray(mask).save(tmp_path / "mask.png")
    frame = frame[:1].assign(mask=tmp_path / "mask.png")
    assert np.array_equal(stoker.open(frame, root=photos, masks="mask")[0][1], mask)
    assert stoker.open(frame, root=photos, masks="mask", target="label")[0][1]["label"] == 0


@pytest.mark.slow
def test_a_column_of_urls(frame, photos, site):
    folder, url, _ = site
    shutil.copytree(photos, folder, dirs_exist_ok=True)
    frame.assign(path=url + frame["path"]).to_parquet(folder / "urls.parquet")
    frame.to_parquet(folder / "paths.parquet")
    for source in (
        stoker.open(frame.assign(path=url + frame["path"])),
        stoker.open(folder / "urls.parquet"),
        stoker.open(url + "paths.parquet"),
        stoker.open(frame, root=url),
    ):
        assert frozen(photo_loader(source)) == frozen(photo_loader(photos))


def test_later_edits_do_not_reach_the_source(frame, photos):
    frame = frame.assign(label=np.arange(23))
    source = stoker.open(frame, root=photos)
    frame.loc[0, ["path", "label"]] = "other.jpg", 9
    assert rows_of(source)[0] == (0, str(photos / "a/000.jpg"))


def test_columns_give_the_sizes_for_buckets(frame, photos, tmp_path):
    frame = frame[:3].assign(
        width=[30, np.nan, 10], height=[5, 6, 7], split=["val", *["train"] * 2]
    )
    frame.to_csv(tmp_path / "list.csv")
    for data in (frame, pl.from_pandas(frame), tmp_path / "list.csv"):
        source = stoker.open(data, root=photos, split="train")
        assert source.stated_sizes().tolist() == [[6, 0], [7, 10]]
